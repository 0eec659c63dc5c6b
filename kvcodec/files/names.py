"""Tells from tensors' names which are a cache's keys and values, and of which layer."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from itertools import zip_longest
from typing import NamedTuple

from kvcodec.errors import KVCodecError, brief

_MAX_NAME = 1024
_KINDS = dict.fromkeys(["k", "key", "keys"], "keys")
_KINDS |= dict.fromkeys(["v", "val", "vals", "value", "values"], "values")
_NO_CACHE = {"bias", "biases", "mask", "scale", "scales", "weight", "zero", "zeros"}
_BOTH = re.compile(r"(?<![a-z])(past)?(keys?[^a-z0-9]?values?|k_v)(?![a-z])")
_WORDS = re.compile(r"[0-9]{1,18}|[kv](?=cache)|(?:key|value)(?=cache|states)|[^\W0-9_]+")
_REMEDY = "say which with --keys PATTERN and --values PATTERN"


class Match(NamedTuple):
    """A layer's tensors, or those that hold all layers."""

    keys: str
    values: str | None = None


class Matching(NamedTuple):
    matches: list[Match]
    named: bool  # whether the names say that `keys` holds keys only
    doubt: str = ""


class _Name(NamedTuple):
    text: str
    words: tuple[str, ...]  # with "#" for a number, and without the one that gave `kind`
    numbers: tuple[int, ...]
    kind: str | None


def words_of(name: str) -> list[str]:
    spaced = re.sub("(?<=[a-z])(?=[A-Z][a-z])", "_", name[-_MAX_NAME:])
    return _WORDS.findall(_BOTH.sub("kv", spaced.lower()))


def match(names: Sequence[str], keys: str | None, values: str | None) -> Matching:
    """`names` are those of the tensors whose type and shape could be a cache's."""
    if keys is not None or values is not None:
        return _by_patterns(names, keys, values)
    families = defaultdict(list)
    for name in map(_parsed, names):
        if _NO_CACHE.isdisjoint(name.words):
            families[name.words, name.kind is not None].append(name)
    found = list(families.values())
    telling = [family for family in found if family[0].kind]
    if not any(name.kind == "keys" for family in telling for name in family):
        telling = telling or [family for family in found if _are_pairs(family)]
    found = telling or [family for family in found if "kv" in family[0].words] or found
    if not found:
        raise KVCodecError(f"no tensor's name looks like a cache's; {_REMEDY}")
    if len(found) > 1:
        raise _ambiguous(family[0].text for family in found)
    (family,) = found
    if not family[0].kind and _are_pairs(family):
        family = [
            name._replace(numbers=name.numbers[:-1], kind=("keys", "values")[name.numbers[-1]])
            for name in family
            if name.numbers[-1] < 2
        ]
    return _by_layer(family)


def _parsed(text: str) -> _Name:
    words = words_of(text)
    numbers = tuple(int(word) for word in words if word[0] in "0123456789")
    words = ["#" if word[0] in "0123456789" else word for word in words]
    at = max((i for i, word in enumerate(words) if word in _KINDS), default=None)
    kind = None if at is None else _KINDS[words.pop(at)]
    return _Name(text, tuple(words), numbers, kind)


def _are_pairs(family: list[_Name]) -> bool:
    """As in `past.3.0` and `past.3.1`. An encoder-decoder's have a 2 and a 3 as well."""
    if len(family[0].numbers) < 2 or family[0].words[-1] != "#":
        return False
    return {name.numbers[-1] for name in family} in ({0, 1}, {0, 1, 2, 3})


def _by_layer(family: list[_Name]) -> Matching:
    columns = [set(each) for each in zip(*(name.numbers for name in family), strict=True)]
    varying = [column for column in columns if len(column) > 1]
    if len(varying) > 1:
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
    numbers, doubt = varying[0] if varying else {0}, ""
    if max(numbers) - min(numbers) >= len(numbers) or min(numbers) > 1:
        doubt = (
            f"the names number {len(numbers)} layers from {min(numbers)} to {max(numbers)}; "
            "they are taken in order, from 0"
        )
    return Matching([Match(**layer) for layer in layers.values()], bool(family[0].kind), doubt)


def _by_patterns(names: Sequence[str], keys: str | None, values: str | None) -> Matching:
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
    return Matching([Match(*pair) for pair in zip_longest(firsts, seconds)], True)


def _ambiguous(names: Iterable[str]) -> KVCodecError:
    return KVCodecError(f"the names are ambiguous: the cache could be {_some(names)}; {_REMEDY}")


def _some(names: Iterable[str]) -> str:
    listed = list(names)
    more = f" and {len(listed) - 4:,} more" if len(listed) > 4 else ""
    return ", ".join(map(brief, listed[:4])) + more
