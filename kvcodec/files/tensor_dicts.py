"""Finds a cache in a dict of named tensors with text metadata, which is what most files hold.

`name_matching` picks the tensors, and `axis_guessing` names their axes if nothing else does.
"""

import contextlib
import json
import re
from collections import defaultdict
from collections.abc import Mapping

from kvcodec.cache import KVCache
from kvcodec.errors import KVCodecError, brief, whole_number
from kvcodec.files import axes
from kvcodec.files.axis_guessing import Clues, Guess, guess, hidden_values
from kvcodec.files.axis_statistics import KEY_LIKENESS, Sample
from kvcodec.files.contents import Contents, Hints, Layer
from kvcodec.files.name_matching import Match, Matching, is_telling, match_names, words_of
from kvcodec.files.regions import FLOAT_TYPES, Region
from kvcodec.layout import EXACT_ROWS, STATES, ArrayLayout, Attributes, ExactLayout, Layout
from kvcodec.rope import Rope
from kvcodec.rope.layers import MAX_LAYERS
from kvcodec.runtime.arrays import Array, Bytes
from kvcodec.runtime.json_limits import parse_json
from kvcodec.runtime.picked import PickedRows

ATTRIBUTES = "kvcodec"  # the metadata entry that holds RoPE, start and scales, as JSON
_SURROGATE = re.compile("[\ud800-\udfff]")  # UTF-8 cannot hold one.
_OWN_AXES = ("batch", "heads", "tokens", "dim")
Metadata = Mapping[str, str]
Tensors = Mapping[str, Region | None]  # None for a type that nothing here reads


def tensors_to_save(cache: KVCache) -> dict[str, tuple[ArrayLayout | ExactLayout, Array]]:
    """Returns each array and its description, under the name that `save` gives it."""
    named: dict[str, tuple[ArrayLayout | ExactLayout, Array]] = {
        f"layers.{array.layer}.{array.kind}": (array, cache.array(array))
        for array in cache.layout().arrays
    }
    for each in cache.exact_layouts():
        held = cache.exact_array(each)
        named[f"{each.kind}.{each.name}"] = (
            each,
            held.read() if isinstance(held, PickedRows) else held,
        )
    return named


def metadata_of(layout: Layout) -> dict[str, str]:
    """Returns the metadata that `save` writes.

    Plain text stays where other programs can see it, and the rest goes in JSON.
    """
    attributes = layout.attributes
    plain = {
        key: value
        for key, value in attributes.metadata.items()
        if isinstance(value, str) and key != ATTRIBUTES and not _SURROGATE.search(key + value)
    }
    rest = {key: value for key, value in attributes.metadata.items() if key not in plain}
    return plain | {ATTRIBUTES: json.dumps(attributes._replace(metadata=rest).to_json())}


def fill(
    contents: Contents, tensors: Tensors, metadata: Metadata, hints: Hints, *, nested: bool = False
) -> Contents:
    """Fills in a reader's empty contents, and returns them. See `match_names` for `nested`."""
    data, ours = contents.data, ATTRIBUTES in metadata  # Only `save` writes that entry.
    if ours and not (hints.keys or hints.values):
        tensors = _without_exact(contents, tensors)
    told = None if hints.axes is None else axes.checked(hints.axes)
    if not told and not ours:
        told = axes.parse(metadata.get("axes")) or axes.parse(metadata.get("layout"))
    floats = _candidates(tensors, told, ours)
    shapes = {name: region.shape for name, region in floats.items()}
    found = match_names(shapes, hints.keys, hints.values, nested=nested)
    found = _without_repeats(found, floats)
    if told:
        guesses = {len(shape): Guess(told) for shape in shapes.values()}
    elif ours:
        guesses = {len(shape): Guess(_OWN_AXES[-len(shape) :]) for shape in shapes.values()}
    else:
        found, guesses = _guessed(_as_two_lists(found, floats, data), floats, data)

    readings: dict[Guess, list[Region]] = {}
    for match in found.matches:
        keys, values = floats[match.keys], None if match.values is None else floats[match.values]
        reading = guesses[len(keys.shape)]
        readings.setdefault(reading, []).append(keys)
        if ours and not told:  # They are one layer, whatever shapes they have.
            layers = [Layer.of(keys, values)]
        else:
            layers = axes.layers_of(reading.axes, keys, values)
        contents.layers += layers
        contents.tensor_names += [match] * len(layers)
        whole_number("the number of layers", len(contents.layers), 1, MAX_LAYERS)
        if axes.has(reading.axes, "layers") or axes.has(reading.axes, "kv"):
            contents.stacks += filter(None, (keys, values))

    first, alone = found.matches[0], len(found.matches) == 1
    used = {name for match in found.matches for name in match}
    others = [name for name in tensors if name not in used]
    taken = " and ".join(brief(name) for name in first if name) or "the array"
    phrases = " or ".join(axes.phrase(reading.axes) for reading in readings)
    contents.reading = f"{taken}{'' if alone else ' etc.'} as {phrases}"
    if not contents.layers[0].values:
        contents.reading += ", without values"
    if contents.exact:
        contents.reading += f"; {len(contents.exact):,} kept exactly as states or exact rows"
    if others:
        noun = "tensors" if len(others) > 1 else "tensor"
        contents.reading += f"; {len(others):,} other {noun} kept exactly"
    doubts = [found.doubt, *(reading.doubt for reading in readings)]
    if (told or hints.keys) and not ours and not any(layer.values for layer in contents.layers):
        doubts += [hidden_values(each, reading.axes, data) for reading, each in readings.items()]
    contents.doubts = [] if ours else list(filter(None, doubts))
    contents.merged_heads = not any(axes.has(reading.axes, "heads") for reading in readings)
    contents.attributes = _attributes(metadata, len(contents.layers))
    if found.several:
        contents.caveat = "it holds several caches, of which --keys and --values can pick one"
    scales = (name for name in others if {"scale", "scales"} & set(words_of(name)))
    if floats[first.keys].dtype.startswith("float8") and (scale := next(scales, None)):
        contents.caveat = f"its fp8 numbers need scales, such as {brief(scale)}"
    return contents


def _without_exact(contents: Contents, tensors: Tensors) -> Tensors:
    """Moves the states and exact rows that `save` wrote into the contents."""
    rest = dict(tensors)
    for kind in (EXACT_ROWS, STATES):
        for name, region in tensors.items():
            if name.startswith(f"{kind}."):
                if region is None:
                    raise KVCodecError(f"{brief(name)} is of a type that kvcodec does not read")
                contents.add_exact(kind, name.removeprefix(f"{kind}."), region)
                del rest[name]
    return rest


def _candidates(tensors: Tensors, told: axes.Axes | None, ours: bool) -> dict[str, Region]:
    """Returns the tensors that could be a cache's.

    They need three axes. Two do if the user says so, or if no tensor has more and the name tells.
    """
    floats = {name: x for name, x in tensors.items() if x and x.dtype in FLOAT_TYPES}
    fewest_axes = 2 if told and len(told) == 2 else 3
    found = {name: x for name, x in floats.items() if len(x.shape) >= fewest_axes}
    if not (found or ours):
        found = {n: x for n, x in floats.items() if len(x.shape) == 2 and is_telling(n)}
    if not found:
        raise KVCodecError(
            "it holds no cache: that takes floating-point tensors of three axes or more, "
            "as in [batch, heads, tokens, dim], or --axes"
        )
    return found


def _without_repeats(found: Matching, floats: Mapping[str, Region]) -> Matching:
    """Takes the tensors that several caches share, such as a common prefix, only once."""
    if not found.several:
        return found
    by_place = {tuple(floats[name] for name in match if name): match for match in found.matches}
    return found._replace(matches=list(by_place.values()))


def _as_two_lists(found: Matching, floats: Mapping[str, Region], data: Bytes) -> Matching:
    """Tells `[[k0, k1], [v0, v1]]` from `[[k0, v0], [k1, v1]]`, whose names are the same."""
    match found.matches:
        case [(str(a), str(b)), (str(c), str(d))] if a.endswith("0.0") and d.endswith("1.1"):
            second, third = (Sample.of([floats[name]], data).likeness(-2) for name in (b, c))
            if second > KEY_LIKENESS > third and floats[a].shape[:-1] == floats[c].shape[:-1]:
                return found._replace(matches=[Match(a, c), Match(b, d)])
    return found


def _guessed(
    found: Matching, floats: Mapping[str, Region], data: Bytes
) -> tuple[Matching, dict[int, Guess]]:
    """Returns the matching, which may have changed, and a guess for each number of axes."""
    shapes = [floats[match.keys].shape for match in found.matches]
    if found.may_be_paired and len(shapes) == 2 and len(shapes[0]) == 5 and shapes[0][0] != 2:
        found = found.paired()  # They are all layers' keys, and all layers' values.
    by_rank = defaultdict(list)
    for match in found.matches:
        by_rank[len(floats[match.keys].shape)].append(match)
    alone, guesses = len(found.matches) == 1, {}
    for rank, matches in by_rank.items():
        keys = [floats[match.keys] for match in matches]
        values = [floats[match.values] for match in matches if match.values is not None]
        clues = Clues(
            keys_only=found.keys_only,
            both="kv" in words_of(matches[0].keys),
            stacked=alone or rank > (4 if found.keys_only else 5),
            may_be_paired=found.may_be_paired,
        )
        guesses[rank] = guess(keys, values, data, clues)
        if not (found.keys_only or alone or axes.has(guesses[rank].axes, "kv")):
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


def _attributes(metadata: Metadata, layers: int) -> Attributes:
    """Reads what `metadata_of` wrote, or else another program's `rope_theta`."""
    plain = {key: value for key, value in metadata.items() if key != ATTRIBUTES}
    attributes = Attributes.from_json(parse_json(metadata.get(ATTRIBUTES, "{}")), layers)
    attributes = attributes._replace(metadata=dict(sorted(plain.items())) | attributes.metadata)
    if ATTRIBUTES not in metadata and "rope_theta" in metadata:
        with contextlib.suppress(ValueError):  # It is only a hint, and may be "None".
            return attributes._replace(rope=Rope(float(metadata["rope_theta"])))
    return attributes
