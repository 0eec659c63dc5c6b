"""A cache as named tensors and string metadata, which is how most files hold one."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping

from kvcodec.errors import KVCodecError, brief, whole_number
from kvcodec.files import axes, name_matching
from kvcodec.files.axis_guessing import Clues, Guess, guess, hidden_values
from kvcodec.files.axis_statistics import KEY_LIKENESS, Sample
from kvcodec.files.contents import Contents, Hints, Layer
from kvcodec.files.regions import FLOAT_SIZES, Region
from kvcodec.layout import ArrayLayout, Attributes, Layout
from kvcodec.rope import Rope
from kvcodec.rope.layers import MAX_LAYERS
from kvcodec.runtime.arrays import ITEM_SIZES, Bytes
from kvcodec.runtime.json_limits import parse_json

ATTRIBUTES = "kvcodec"  # the metadata entry that holds RoPE, start and scales, as JSON
_OWN_AXES = ("batch", "heads", "tokens", "dim")
Tensors = Mapping[str, Region | None]  # None for a type that nothing here reads


def name_of(array: ArrayLayout) -> str:
    return f"layers.{array.layer}.{array.kind}"


def to_strings(layout: Layout) -> dict[str, str]:
    """Metadata that is plain text stays where other programs can see it; the rest goes in JSON."""
    attributes = layout.attributes
    plain = {
        key: value
        for key, value in attributes.metadata.items()
        if isinstance(value, str) and key != ATTRIBUTES and _is_unicode(key + value)
    }
    rest = {key: value for key, value in attributes.metadata.items() if key not in plain}
    return plain | {ATTRIBUTES: json.dumps(attributes._replace(metadata=rest).to_json())}


def _is_unicode(text: str) -> bool:
    return not re.search("[\ud800-\udfff]", text)


def read(
    format: str,
    data: Bytes,
    tensors: Tensors,
    strings: Mapping[str, str],
    hints: Hints,
    *,
    nested: bool = False,
) -> tuple[Contents, list[name_matching.Match]]:
    """Also gives the names that each layer came from. See `name_matching.match` for `nested`."""
    ours = ATTRIBUTES in strings
    told = None if hints.axes is None else axes.checked(hints.axes)
    if not told and not ours:
        told = axes.parse(strings.get("axes")) or axes.parse(strings.get("layout"))
    floats = _candidates(tensors, told, ours)
    shapes = {name: region.shape for name, region in floats.items()}
    found = name_matching.match(shapes, hints.keys, hints.values, nested=nested)
    found = _without_repeats(found, floats)
    if told:
        guesses = {len(shape): Guess(told, "") for shape in shapes.values()}
    elif ours:
        guesses = {len(shape): Guess(_OWN_AXES[-len(shape) :], "") for shape in shapes.values()}
    else:
        found, guesses = _guessed(_as_two_lists(found, floats, data), floats, data)

    contents, sources = Contents(format, data, [], ""), []
    readings: dict[Guess, list[Region]] = {}
    for match in found.matches:
        keys, values = floats[match.keys], None if match.values is None else floats[match.values]
        reading = guesses[len(keys.shape)]
        readings.setdefault(reading, []).append(keys)
        if ours and not told:  # as `save` wrote them, whatever shapes they have
            layers = [Layer((keys,), (values,) if values else None)]
        else:
            layers = axes.layers_of(reading.axes, keys, values)
        contents.layers += layers
        sources += [match] * len(layers)
        whole_number("the number of layers", len(sources), 1, MAX_LAYERS)
        if axes.has(reading.axes, "layers") or axes.has(reading.axes, "kv"):
            contents.stacks += filter(None, (keys, values))

    first, alone = found.matches[0], len(found.matches) == 1
    used = {name for match in found.matches for name in match}
    others = [name for name in tensors if name not in used]
    taken = " and ".join(brief(name) for name in first if name) or "the array"
    phrases = " or ".join(axes.phrase(reading.axes) for reading in readings)
    contents.reading = (
        f"{taken}{'' if alone else ' etc.'} as {phrases}"
        + ("" if contents.layers[0].values else ", without values")
        + (f"; {len(others):,} other tensor{'s' * (len(others) > 1)} kept exactly" * bool(others))
    )
    doubts = [found.doubt, *(reading.doubt for reading in readings)]
    if (told or hints.keys) and not ours and not any(layer.values for layer in contents.layers):
        doubts += [hidden_values(each, reading.axes, data) for reading, each in readings.items()]
    contents.doubts = [] if ours else list(filter(None, doubts))
    contents.merged_heads = not any(axes.has(reading.axes, "heads") for reading in readings)
    contents.attributes = _attributes(strings, len(sources))
    if found.several:
        contents.caveat = "it holds several caches, of which --keys and --values can pick one"
    if ITEM_SIZES.get(floats[first.keys].dtype) == 1:
        for name in others:
            if {"scale", "scales"} & set(name_matching.words_of(name)):
                contents.caveat = f"its fp8 numbers need scales, such as {brief(name)}"
                break
    return contents, sources


def _candidates(tensors: Tensors, told: axes.Axes | None, ours: bool) -> dict[str, Region]:
    """The tensors that could be a cache's. Two axes do if the user says so, or else their names."""
    floats = {name: x for name, x in tensors.items() if x and x.dtype in FLOAT_SIZES}
    fewest_axes = 2 if told and len(told) == 2 else 3
    found = {name: x for name, x in floats.items() if len(x.shape) >= fewest_axes}
    if not (found or ours):
        found = {
            n: x for n, x in floats.items() if len(x.shape) == 2 and name_matching.is_telling(n)
        }
    if not found:
        raise KVCodecError(
            "it holds no cache: that takes floating-point tensors of three axes or more, "
            "as in [batch, heads, tokens, dim], or --axes"
        )
    return found


def _without_repeats(
    found: name_matching.Matching, floats: Mapping[str, Region]
) -> name_matching.Matching:
    """Caches that share tensors, such as a common prefix, need them only once."""
    if not found.several:
        return found
    by_place = {tuple(floats[name] for name in match if name): match for match in found.matches}
    return found._replace(matches=list(by_place.values()))


def _as_two_lists(
    found: name_matching.Matching, floats: Mapping[str, Region], data: Bytes
) -> name_matching.Matching:
    """Two pairs have the same names as two layers' keys and their values, but other numbers."""
    match found.matches:
        case [(str(a), str(b)), (str(c), str(d))] if a.endswith("0.0") and d.endswith("1.1"):
            second, third = (Sample.of([floats[name]], data).likeness(-2) for name in (b, c))
            if second > KEY_LIKENESS > third and floats[a].shape[:-1] == floats[c].shape[:-1]:
                return found._replace(
                    matches=[name_matching.Match(a, c), name_matching.Match(b, d)]
                )
    return found


def _guessed(
    found: name_matching.Matching, floats: Mapping[str, Region], data: Bytes
) -> tuple[name_matching.Matching, dict[int, Guess]]:
    """A guess for each number of axes, and the matching that it goes with."""
    shapes = [floats[match.keys].shape for match in found.matches]
    if found.may_be_paired and len(shapes) == 2 and len(shapes[0]) == 5 and shapes[0][0] != 2:
        found = found.paired()  # all layers' keys, and all layers' values
    by_rank = defaultdict(list)
    for match in found.matches:
        by_rank[len(floats[match.keys].shape)].append(match)
    alone, guesses = len(found.matches) == 1, {}
    for rank, matches in by_rank.items():
        keys = [floats[match.keys] for match in matches]
        values = [floats[match.values] for match in matches if match.values is not None]
        clues = Clues(
            keys_only=found.named,
            both="kv" in name_matching.words_of(matches[0].keys),
            stacked=alone or rank > (4 if found.named else 5),
            may_be_paired=found.may_be_paired,
        )
        guesses[rank] = guess(keys, values, data, clues)
        if not (found.named or alone or axes.has(guesses[rank].axes, "kv")):
            if found.may_be_paired:
                return _guessed(found.paired(), floats, data)
            raise KVCodecError(
                f"the names are ambiguous: {brief(matches[0].keys)} could hold keys, values or "
                "both; say which with --keys PATTERN and --values PATTERN, or with --axes "
                "kv,heads,tokens,dim"
            )
        if not alone and axes.has(guesses[rank].axes, "layers"):
            found = found._replace(several=True)
    return found, guesses


def _attributes(strings: Mapping[str, str], layers: int) -> Attributes:
    plain = {key: value for key, value in strings.items() if key != ATTRIBUTES}
    attributes = Attributes.from_json(parse_json(strings.get(ATTRIBUTES, "{}")), layers)
    attributes = attributes._replace(metadata=dict(sorted(plain.items())) | attributes.metadata)
    if ATTRIBUTES not in strings and "rope_theta" in strings:
        try:
            return attributes._replace(rope=Rope(float(strings["rope_theta"])))
        except ValueError:  # such as "None"; it is only a hint
            pass
    return attributes
