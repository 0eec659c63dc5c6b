"""Tells from tensors' names which are a cache's keys and values, and of which layer."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import zip_longest
from typing import NamedTuple

from kvcodec.errors import KVCodecError, brief

MAX_NAME = 1024  # Only this many of a name's last characters count.
_KINDS = dict.fromkeys(["k", "key", "keys"], "keys")
_KINDS |= dict.fromkeys(["v", "val", "vals", "value", "values"], "values")
# A tensor with one of these words in its name is no part of a cache.
_NO_CACHE = {"bias", "biases", "mask", "scale", "scales", "weight", "zero", "zeros"}
_CACHE_WORDS = {"cache", "caches", "past", "present", "presents"}
# This matches "past_key_values" and the like, which stand for both kinds.
_BOTH = re.compile(r"(?<![a-z])(past)?(keys?[^a-z0-9]?values?|k_v)(?![a-z])")
# A word is a number or a run of letters, but "kcache" and "keystates" are two words each.
_WORDS = re.compile(r"[0-9]{1,18}|[kv](?=cache)|(?:key|value)(?=cache|states)|[^\W0-9_]+")
_REMEDY = "say which with --keys PATTERN and --values PATTERN"


class Match(NamedTuple):
    """The names of a layer's tensors, or of those that hold all layers."""

    keys: str
    values: str | None = None


class Matching(NamedTuple):
    """The tensors that make up the cache, in the order of its layers."""

    matches: list[Match]
    keys_only: bool = True  # whether the names say that a match's `keys` holds no values
    doubt: str = ""
    several: bool = False  # whether the layers are those of more than one cache

    @property
    def may_be_paired(self) -> bool:
        """Whether tensors without telling names may be keys and values by turns.

        That is so for two tensors, and for the entries of a flat list.
        """
        is_list = all(re.search(r"(^|\.)[0-9]+$", match.keys) for match in self.matches)
        count = len(self.matches)
        return not self.keys_only and (count == 2 or (is_list and not count % 2))

    def paired(self) -> "Matching":
        """Takes the tensors for keys and values by turns, with a doubt."""
        names = [match.keys for match in self.matches]
        doubt = (
            f"the names do not say that {brief(names[0])} holds keys and {brief(names[1])} values; "
            "--keys and --values settle it"
        )
        pairs = list(map(Match, names[::2], names[1::2]))
        return Matching(pairs, doubt=doubt, several=self.several)


class _Name(NamedTuple):
    """A parsed name: "layers.3.keys" has the words ("layers", "#"), the number 3 and a kind."""

    text: str
    words: tuple[str, ...]  # with "#" for a number, and without the one that gave `kind`
    numbers: tuple[int, ...]
    kind: str | None  # "keys" or "values"
    by_number: bool = False  # whether a 0 or a 1 gave `kind`, for want of a word


_Family = list[_Name]  # names that differ only in their numbers and their kind


def words_of(name: str) -> list[str]:
    """Splits a name into words in lower case: "pastKeyValues.0" gives "past", "kv" and "0"."""
    spaced = re.sub("(?<=[a-z])(?=[A-Z][a-z])", "_", name[-MAX_NAME:])
    return _WORDS.findall(_BOTH.sub("kv", spaced.lower()))


def is_telling(name: str) -> bool:
    """Tells whether a name has a word for keys, for values or for both."""
    words = words_of(name)
    return _NO_CACHE.isdisjoint(words) and any(word in _KINDS or word == "kv" for word in words)


def match_names(
    shapes: Mapping[str, tuple[int, ...]], keys: str | None, values: str | None, *, nested: bool
) -> Matching:
    """Picks the cache's tensors.

    Args:
        shapes: the shape of each tensor that could be a cache's, by its name.
        keys, values: the user's patterns, if any.
        nested: the names are paths through containers. Each container then holds its own cache,
            where flat names that differ in some word leave it open which the cache is.
    """
    if keys is not None or values is not None:
        return _by_patterns(list(shapes), keys, values)
    by_words = defaultdict(list)
    for name in map(_parsed, shapes):
        if _NO_CACHE.isdisjoint(name.words):
            by_words[name.words, name.kind is not None].append(name)
    families = _likeliest([_with_kinds(family, shapes) for family in by_words.values()])
    if not families:
        raise KVCodecError(f"no tensor's name looks like a cache's; {_REMEDY}")
    if len(families) > 1 and not (nested and all(map(_is_complete, families))):
        raise _ambiguous([family[0].text for family in families])
    each = [_by_layer(family) for family in families]
    if len(each) == 1:
        return each[0]
    return Matching([match for found in each for match in found.matches], several=True)


def _likeliest(families: list[_Family]) -> list[_Family]:
    """Returns the families that are most likely a cache.

    Words for keys count most. Those for values alone may be anything, as in `pixel_values`.
    """
    worded = [family for family in families if family[0].kind and not family[0].by_number]
    if any(map(_is_complete, worded)):
        return [family for family in worded if any(name.kind == "keys" for name in family)]
    if any(name.kind == "keys" for family in worded for name in family):
        return worded
    return (
        [family for family in families if family[0].by_number]
        or [family for family in families if "kv" in family[0].words]
        or [family for family in families if not _CACHE_WORDS.isdisjoint(family[0].words)]
        or worded
        or families
    )


def _is_complete(family: _Family) -> bool:
    return {name.kind for name in family} == {"keys", "values"}


def _parsed(text: str) -> _Name:
    words = words_of(text)
    numbers = tuple(int(word) for word in words if word[0] in "0123456789")
    words = ["#" if word[0] in "0123456789" else word for word in words]
    at = max((i for i, word in enumerate(words) if word in _KINDS), default=None)
    kind = None if at is None else _KINDS[words.pop(at)]
    return _Name(text, tuple(words), numbers, kind)


def _with_kinds(family: _Family, shapes: Mapping[str, tuple[int, ...]]) -> _Family:
    """Tells keys from values by a 0 or a 1 among the last two numbers, where no word does.

    It is the last in `past.3.0`, where an encoder-decoder's cross-attention has a 2 and a 3 as
    well. It is the one before if there is a list of all keys and a list of all values.
    A word such as the "v" of a document "v1" tells nothing, if the other kind is nowhere.
    """
    if _is_complete(family) or len(family[0].numbers) < 2 or family[0].words[-1] != "#":
        return family
    outer, inner = ({name.numbers[at] for name in family} for at in (-2, -1))
    if family[0].kind and not (len(outer) > 1 and inner == {0, 1} and _is_title(family[0])):
        return family
    are_two_lists = outer == {0, 1} and family[0].words[-2] == "#"
    first = [shapes[name.text] for name in sorted(family, key=lambda name: name.numbers)[:4]]
    has_cross_attention = inner == {0, 1, 2, 3} and (
        not are_two_lists or first[0] == first[1] != first[2] == first[3]
    )
    is_last = inner == {0, 1} or has_cross_attention
    if not (is_last or are_two_lists):
        return family
    at = len(family[0].numbers) - (1 if is_last else 2)
    return [
        name._replace(
            numbers=name.numbers[:at] + name.numbers[at + 1 :],
            kind=("keys", "values")[name.numbers[at]],
            by_number=True,
        )
        for name in family
        if name.numbers[at] < 2
    ]


def _is_title(name: _Name) -> bool:
    """Tells whether what comes before its two indices is more than a term such as `key_cache`."""
    ends_in_indices = all(part.isdecimal() for part in name.text.split(".")[-2:])
    return ends_in_indices and bool(set(name.words[:-2]) - _CACHE_WORDS - {"states"})


def _by_layer(family: _Family) -> Matching:
    """Pairs a family's keys and values, in the order of their numbers."""
    columns = [set(each) for each in zip(*(name.numbers for name in family), strict=True)]
    varying = [column for column in columns if len(column) > 1]
    if len(varying) > 1 and not _is_complete(family):
        raise KVCodecError(
            f"names such as {brief(family[0].text)} have several numbers that could be the "
            f"layer's; {_REMEDY}"
        )
    layers: dict[tuple[int, ...], dict[str, str]] = defaultdict(dict)
    for name in sorted(family, key=lambda name: name.numbers):
        if (other := layers[name.numbers].setdefault(name.kind or "keys", name.text)) != name.text:
            raise _ambiguous([other, name.text])
    for layer in layers.values():
        if "keys" not in layer:
            raise KVCodecError(f"the values {brief(layer['values'])} have no keys; {_REMEDY}")
    matches = [Match(**layer) for layer in layers.values()]
    if len(varying) > 1:
        return Matching(matches, several=True)
    numbers, doubt = varying[0] if varying else {0}, ""
    if max(numbers) - min(numbers) >= len(numbers) or min(numbers) > 1:
        doubt = (
            f"the names number {len(numbers)} layers from {min(numbers)} to {max(numbers)}; "
            "they are taken in order, from 0"
        )
    return Matching(matches, keys_only=bool(family[0].kind), doubt=doubt)


def _by_patterns(names: Sequence[str], keys: str | None, values: str | None) -> Matching:
    """Pairs the matches of the user's two patterns, in the order of their numbers."""

    def chosen(flag: str, pattern: object) -> list[str]:
        if not isinstance(pattern, str):
            raise KVCodecError(f"{flag} needs a pattern too, such as 'k_*'")
        found = [n for n in names if n == pattern or fnmatchcase(n.lower(), pattern.lower())]
        if not found:
            raise KVCodecError(f"{flag} {brief(pattern)} matches none of {_some(names)}")
        return sorted(found, key=lambda name: _parsed(name).numbers)

    firsts, seconds = chosen("--keys", keys), [] if values is None else chosen("--values", values)
    if seconds and (len(firsts) != len(seconds) or not set(firsts).isdisjoint(seconds)):
        raise KVCodecError(
            f"--keys matches {_some(firsts)} and --values {_some(seconds)}; "
            "each layer needs one tensor of each"
        )
    return Matching([Match(*pair) for pair in zip_longest(firsts, seconds)])


def _ambiguous(names: Sequence[str]) -> KVCodecError:
    return KVCodecError(f"the names are ambiguous: the cache could be {_some(names)}; {_REMEDY}")


def _some(names: Sequence[str], shown: int = 4) -> str:
    more = f" and {len(names) - shown:,} more" if len(names) > shown else ""
    return ", ".join(map(brief, names[:shown])) + more
