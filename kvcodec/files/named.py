"""A cache as named tensors and string metadata, which is how most files hold one."""

import json
import re
from collections.abc import Mapping

from kvcodec.arrays import ITEM_SIZES, Bytes
from kvcodec.errors import KVCodecError, brief, whole_number
from kvcodec.files import axes, names
from kvcodec.files.contents import Contents, Hints, Layer
from kvcodec.files.regions import FLOAT_SIZES, Region
from kvcodec.layout import MAX_LAYERS, ArrayLayout, Attributes, Layout, parse_json
from kvcodec.rope import Rope

ATTRIBUTES = "kvcodec"  # the metadata entry that holds RoPE, start and scales, as JSON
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
    format: str, data: Bytes, tensors: Tensors, strings: Mapping[str, str], hints: Hints
) -> tuple[Contents, list[names.Match]]:
    """Also gives the names that each layer came from."""
    ours = ATTRIBUTES in strings
    told = None if hints.axes is None else axes.checked(hints.axes)
    if not told and not ours:
        told = axes.parse(strings.get("axes")) or axes.parse(strings.get("layout"))
    fewest_axes = 2 if told and len(told) == 2 else 3
    floats = {
        name: region
        for name, region in tensors.items()
        if region and region.dtype in FLOAT_SIZES and len(region.shape) >= fewest_axes
    }
    if not floats:
        raise KVCodecError(
            "it holds no cache: that takes floating-point tensors of three axes or more, "
            "as in [batch, heads, tokens, dim], or --axes"
        )
    found = names.match(list(floats), hints.keys, hints.values)
    first, alone = found.matches[0], len(found.matches) == 1
    if not (found.named or alone or told) and len(floats[first.keys].shape) != 5:
        raise KVCodecError(
            f"the names are ambiguous: {brief(first.keys)} could hold keys, values or both; say "
            "which with --keys PATTERN and --values PATTERN, or with --axes kv,heads,tokens,dim"
        )
    contents, sources = Contents(format, data, [], ""), []
    readings: dict[axes.Axes, str] = {}
    for match in found.matches:
        keys, values = floats[match.keys], None if match.values is None else floats[match.values]
        meaning, doubt = (
            (told, "") if told else axes.assumed(keys.shape, named=found.named, alone=alone)
        )
        readings.setdefault(meaning, doubt)
        if ours and not told:  # as `save` wrote them, whatever shapes they have
            layers = [Layer((keys,), (values,) if values else None)]
        else:
            layers = axes.layers_of(meaning, keys, values)
        contents.layers += layers
        sources += [match] * len(layers)
        whole_number("the number of layers", len(sources), 1, MAX_LAYERS)
        if "layers" in meaning or "kv" in meaning:
            contents.stacks += filter(None, (keys, values))
    used = {name for match in found.matches for name in match}
    others = [name for name in tensors if name not in used]
    taken = " and ".join(brief(name) for name in first if name) or "the array"
    contents.reading = (
        f"{taken}{'' if alone else ' etc.'} as {' or '.join(map(axes.phrase, readings))}"
        + ("" if contents.layers[0].values else ", without values")
        + (f"; {len(others):,} other tensor{'s' * (len(others) > 1)} kept exactly" * bool(others))
    )
    contents.merged_heads = told is not None and "heads" not in told
    contents.doubts = [] if ours else list(filter(None, [found.doubt, *readings.values()]))
    contents.attributes = _attributes(strings, len(sources))
    if ITEM_SIZES.get(floats[first.keys].dtype) == 1:
        for name in others:
            if {"scale", "scales"} & set(names.words_of(name)):
                contents.caveat = f"its fp8 numbers need scales, such as {brief(name)}"
                break
    return contents, sources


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
