"""A cache as named tensors and string metadata, which is how safetensors and npz hold one."""

import json
import re
from collections.abc import Mapping
from typing import Any

from kvcodec.arrays import Array, as_tensor
from kvcodec.cache import KVCache
from kvcodec.errors import KVCodecError, brief
from kvcodec.layout import MAX_LAYERS, Attributes, parse_json
from kvcodec.rope import Rope

ATTRIBUTES = "kvcodec"  # the metadata entry that holds RoPE, start and scales, as JSON
_NAME = re.compile(r"layers\.(0|[1-9][0-9]{0,8})\.(keys|values)")


def to_tensors(cache: KVCache) -> dict[str, Any]:
    """Contiguous torch tensors on the CPU."""
    return {
        f"layers.{array.layer}.{array.kind}": as_tensor(cache.array(array)).cpu().contiguous()
        for array in cache.layout().arrays
    }


def to_strings(cache: KVCache) -> dict[str, str]:
    """Metadata that is plain text stays where other programs can see it; the rest goes in JSON."""
    attributes = cache.layout().attributes
    plain = {
        key: value
        for key, value in attributes.metadata.items()
        if isinstance(value, str) and key != ATTRIBUTES and _is_unicode(key + value)
    }
    rest = {key: value for key, value in attributes.metadata.items() if key not in plain}
    return plain | {ATTRIBUTES: json.dumps(attributes._replace(metadata=rest).to_json())}


def _is_unicode(text: str) -> bool:
    return not re.search("[\ud800-\udfff]", text)


def from_named(tensors: Mapping[str, Array], strings: Mapping[str, str]) -> KVCache:
    found: dict[str, dict[int, Array]] = {"keys": {}, "values": {}}
    for name, tensor in tensors.items():
        if not (match := _NAME.fullmatch(name)):
            raise KVCodecError(
                f"the tensor {brief(name)} is not named layers.N.keys or layers.N.values; "
                "rename or remove it"
            )
        found[match[2]][int(match[1])] = tensor
    layers = 1 + max([0, *found["keys"], *found["values"]])
    for layer in range(min(layers, MAX_LAYERS + 1)):
        if layer not in found["keys"]:
            raise KVCodecError(f"the tensor layers.{layer}.keys is missing")
    plain = {key: value for key, value in strings.items() if key != ATTRIBUTES}
    attributes = Attributes.from_json(parse_json(strings.get(ATTRIBUTES, "{}")), layers)
    attributes = attributes._replace(metadata=dict(sorted(plain.items())) | attributes.metadata)
    if ATTRIBUTES not in strings and "rope_theta" in strings:
        attributes = attributes._replace(rope=_rope_from_text(strings["rope_theta"]))
    keys, values = ([each.get(layer) for layer in range(layers)] for each in found.values())
    return KVCache(keys, values if found["values"] else None, **attributes._asdict())


def _rope_from_text(theta: str) -> Rope:
    try:
        return Rope(float(theta))
    except ValueError:
        raise KVCodecError(f"rope_theta must be a positive number, not {brief(theta)}") from None
