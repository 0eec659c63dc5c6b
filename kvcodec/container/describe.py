"""What a .kvc holds, from its header alone."""

import copy
import math
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

from kvcodec.container import Container
from kvcodec.container.origin import Origin
from kvcodec.container.transforms import MixRecord
from kvcodec.layout import EXACT_ROWS, STATES, Form, Ropes, Scales, Windows
from kvcodec.rope.rotation import Rope, rope_to_json
from kvcodec.runtime.arrays import Buffer

if TYPE_CHECKING:
    from _typeshed import DataclassInstance


@dataclass(frozen=True)
class Info:
    """What `kvcodec.info` returns.

    `keys` and `values` have each layer's shape and dtype. `states` and `exact_rows` have the
    same by name. `rope`, `start`, `window`, the scales and `metadata` are as in `KVCache`.
    """

    version: int
    codec: str
    setting: dict[str, float]
    profile: str | None  # the hash of the profile that restoring needs
    layers: int
    tokens: int
    keys: list[Form]
    values: list[Form | None] | None
    rope: Ropes
    start: int | list[int]
    key_scale: Scales
    value_scale: Scales
    metadata: dict[str, Any]
    origin: Origin | None  # the file that it was made from
    size: int
    raw_size: int  # of that file, or else of the cache
    ratio: float
    bits_per_value: float | None  # None for zero tokens
    mixed: bool = False  # whether its tokens were coded together, by `mix` or by a profile
    window: Windows = None
    states: dict[str, Form] = field(default_factory=dict)
    exact_rows: dict[str, Form] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        """Returns the fields as plain JSON values."""
        return plain_fields(self)


def plain_fields(record: "DataclassInstance") -> dict[str, Any]:
    return {each.name: _plain(getattr(record, each.name)) for each in fields(record)}


def _plain(value: object) -> object:
    if isinstance(value, Rope):
        return rope_to_json(value)
    if isinstance(value, Origin):
        return value.to_json()
    if isinstance(value, Form):
        return {"shape": list(value.shape), "dtype": value.dtype}
    if isinstance(value, dict):
        return {name: _plain(entry) for name, entry in value.items()}
    return [_plain(entry) for entry in value] if isinstance(value, list | tuple) else value


def info(data: Buffer) -> Info:
    """Describes compressed bytes. Checks their header and length, but reads none of the pieces."""
    stored = Container(data)
    header, layout, size = stored.header, stored.header.layout, stored.size
    raw_size = header.origin.size if header.origin else header.raw_bytes
    values = layout.size + sum(math.prod(array.shape) for array in header.exact)

    def forms(kind: str) -> dict[str, Form]:
        return {a.name: Form(a.shape, a.dtype) for a in header.exact if a.kind == kind}

    return Info(
        version=stored.version,
        codec=header.codec,
        setting=dict(header.setting),
        profile=header.transform.hash if header.transform else None,
        layers=len(layout.keys),
        tokens=layout.tokens,
        keys=list(layout.keys),
        values=None if layout.values is None else list(layout.values),
        **copy.deepcopy(layout.attributes._asdict()),
        origin=header.origin,
        size=size,
        raw_size=raw_size,
        ratio=raw_size / size,
        bits_per_value=8 * size / values if values else None,
        mixed=isinstance(header.transform, MixRecord),
        states=forms(STATES),
        exact_rows=forms(EXACT_ROWS),
    )
