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
_MAX_HIDDEN, _MAX_WINDOWS = 1024, 1 << 21
# Each version has these fields, and those of the versions before it.
_NEW_FIELDS = {
    1: {"version", "model", "preset", "cache", "depth", "curve"},
    2: {"weights", "shard", "sampled_layers", "windows"},
}


@dataclass(frozen=True)
class Description:
    """A profile's description, checked. A field that its version lacks is None.

    Attributes:
        text: the JSON as it is hashed and stored.
        curve: pairs of a step and the KL divergence expected of it, both rising.
        shard: the tensor-parallel rank whose heads it is for, and the number of ranks.
        sampled_layers: those whose rows the network of importance reads.
        windows: how many text windows it was fitted on, and how many that measured `curve`
            were mostly new.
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
    sampled_layers: list[int] | None
    windows: tuple[int, int] | None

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
        layout, is_weighing = Layout.from_json(fields["cache"]), "sampled_layers" in names
        return Description(
            version=version,
            model=fields["model"],
            preset=fields["preset"],
            layout=layout,
            depth=whole_number("its depth", fields["depth"], 1, MAX_LAYERS),
            curve=_checked_curve(fields["curve"]),
            weights=Fingerprint.from_json(fields["weights"]) if "weights" in names else None,
            shard=_checked_shard(fields["shard"]) if "shard" in names else None,
            sampled_layers=_checked_layers(fields["sampled_layers"], layout)
            if is_weighing
            else None,
            windows=_checked_windows(fields["windows"]) if "windows" in names else None,
            text=json.dumps(fields, sort_keys=True),
        )

    def columns(self) -> list[int]:
        """Returns where each layer's features start among all layers', and lastly their number."""
        return [0, *accumulate(self.layout.features)]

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
        if self.sampled_layers:
            features = sum(self.layout.features[layer] for layer in self.sampled_layers)
            bias = forms.get("importance.bias")
            hidden = min(max(bias.shape[0], 1), _MAX_HIDDEN) if bias and bias.shape else 1
            shapes = {"first": (features, hidden), "bias": (hidden,), "last": (hidden, 1)}
            expected |= {f"importance.{n}": Form(shape, "float16") for n, shape in shapes.items()}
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


def _checked_layers(layers: object, layout: Layout) -> list[int]:
    if not (layers and isinstance(layers, list)):
        raise KVCodecError("its sampled layers are not a list")
    numbers = [whole_number("a sampled layer", n, 0, len(layout.keys) - 1) for n in layers]
    if any(a >= b for a, b in pairwise(numbers)):
        raise KVCodecError("its sampled layers do not rise")
    return numbers


def _checked_windows(windows: object) -> tuple[int, int]:
    match windows:
        case [fitted, measured]:
            fitted = whole_number("its windows", fitted, 1, _MAX_WINDOWS)
            return fitted, whole_number("its unseen windows", measured, 0, _MAX_WINDOWS)
    raise KVCodecError("its windows are not a pair")
