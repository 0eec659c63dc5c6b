"""The JSON that describes a profile, in each of its versions. It needs no torch."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate, pairwise

from kvcodec.errors import KVCodecError, UnknownFormatError, positive_number, whole_number
from kvcodec.layout import Form, Layout
from kvcodec.profile.fingerprint import Fingerprint
from kvcodec.rope.layers import MAX_LAYERS

VERSION = 2  # the one that `calibrate` writes
MAX_RANKS = 4096
# Each version has these fields, and those of the versions before it.
_NEW_FIELDS = {
    1: {"version", "model", "preset", "cache", "depth", "curve"},
    2: {"weights", "shard"},
}


@dataclass(frozen=True)
class Description:
    """A profile's description, checked. A field that its version lacks is None.

    Attributes:
        text: the JSON as it is hashed and stored.
        curve: pairs of a step and the KL divergence expected of it, both rising.
        shard: the tensor-parallel rank whose heads it is for, and the number of ranks.
    """

    text: str
    version: int
    model: str
    preset: str
    layout: Layout
    depth: int
    curve: list[list[float]]
    weights: Fingerprint | None
    shard: tuple[int, int] | None

    @staticmethod
    def from_json(fields: object) -> "Description":
        if not isinstance(fields, dict):
            raise KVCodecError("its description is not a JSON object")
        version = whole_number("its version", fields.get("version"), 1, 1 << 31)
        if version > VERSION:
            raise UnknownFormatError(
                f"the profile is of version {version}, which needs a newer kvcodec"
            )
        names = {name for since, new in _NEW_FIELDS.items() if since <= version for name in new}
        if fields.keys() != names or not all(type(fields[n]) is str for n in ("model", "preset")):
            raise KVCodecError(f"its description is not that of a profile of version {version}")
        return Description(
            version=version,
            model=fields["model"],
            preset=fields["preset"],
            layout=Layout.from_json(fields["cache"]),
            depth=whole_number("its depth", fields["depth"], 1, MAX_LAYERS),
            curve=_checked_curve(fields["curve"]),
            weights=Fingerprint.from_json(fields["weights"]) if "weights" in names else None,
            shard=_checked_shard(fields["shard"]) if "shard" in names else None,
            text=json.dumps(fields, sort_keys=True),
        )

    def columns(self) -> list[int]:
        """Returns where each layer's features start among all layers', and lastly their number."""
        widths = [0] * len(self.layout.keys)
        for array in self.layout.arrays:
            widths[array.layer] += array.heads * array.dim
        return [0, *accumulate(widths)]

    def require_tensors(self, forms: Mapping[str, Form]) -> None:
        """Refuses tensors of other names, shapes or types than such a profile has."""
        columns = self.columns()
        expected = {"mean": Form((columns[-1],), "float32")}
        for layer, (first, end) in enumerate(pairwise(columns)):
            width, earlier = end - first, first - columns[max(layer - self.depth, 0)]
            reduce = forms.get(f"layers.{layer}.reduce")
            rank = min(reduce.shape[1], width) if reduce and len(reduce.shape) == 2 else 0
            expected[f"layers.{layer}.reduce"] = Form((earlier, rank), "float16")
            expected[f"layers.{layer}.expand"] = Form((rank + width, width), "float16")
        if forms != expected:
            raise KVCodecError("its tensors do not fit its description")


def _checked_curve(curve: object) -> list[list[float]]:
    if not (curve and isinstance(curve, list) and all(map(_is_pair, curve))):
        raise KVCodecError("its curve is not a list of pairs")
    points = [[positive_number("a point of its curve", x) for x in point] for point in curve]
    if any(a[0] >= b[0] or a[1] >= b[1] for a, b in pairwise(points)):
        raise KVCodecError("its curve does not rise")
    return points


def _is_pair(value: object) -> bool:
    return isinstance(value, list) and len(value) == 2


def _checked_shard(shard: object) -> tuple[int, int]:
    match shard:
        case [rank, ranks]:
            ranks = whole_number("its number of ranks", ranks, 1, MAX_RANKS)
            return whole_number("its rank", rank, 0, ranks - 1), ranks
    raise KVCodecError("its shard is not a pair")
