"""A profile's contents, its file, and the caches that it fits."""

import hashlib
import json
import math
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, pairwise, product
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
import torch
from safetensors.torch import save

from kvcodec.coding.rate import DEFAULT_KL, Setting
from kvcodec.container.transforms import ProfileRecord
from kvcodec.errors import KVCodecError, positive_number, whole_number
from kvcodec.layout import Layout
from kvcodec.profile.coder import ProfileCoder
from kvcodec.profile.file import DESCRIPTION, HASH, read
from kvcodec.rope.layers import MAX_LAYERS
from kvcodec.runtime.access import Access
from kvcodec.runtime.arithmetic import round_up
from kvcodec.runtime.atomic import atomic_file
from kvcodec.runtime.json_limits import parse_json
from kvcodec.runtime.paths import StrPath, naming

VERSION = 1
_ALIGNED_VALUES = 128  # cuBLAS is fastest on matrices that start at a multiple of 256 bytes
Copy = TypeVar("Copy")


class Matrices(NamedTuple):
    """A layer's rows, less their mean, are `[earlier rows @ reduce, coefficients] @ expand`."""

    reduce: torch.Tensor  # [features of the earlier layers, rank]
    expand: torch.Tensor  # [rank + features, features]: the prediction's directions, then the axes

    @property
    def rank(self) -> int:
        return int(self.reduce.shape[1])

    @property
    def axes(self) -> torch.Tensor:
        """The directions that coefficients stand for. Those that vary most come first."""
        return self.expand[self.rank :]


class Profile:
    """What `calibrate` learnt about one model's caches. It is a `Transform` in front of TKV2.

    Attributes:
        hash: identifies the contents. A .kvc names its profile by it.
        model: the name that the model had, for people to read.
        layout: describes a cache of no tokens, with the model's RoPE.
        depth: how many earlier layers predict a layer.
        columns: where each layer's features start among all layers', and lastly their number.
        ranks: how many directions the prediction of each layer has.
    """

    kind: ClassVar[str] = ProfileRecord.kind
    couples_arrays: ClassVar[bool] = ProfileRecord.couples_arrays

    def __init__(self, description: object, tensors: Mapping[str, torch.Tensor]) -> None:
        match description:
            case {
                "version": 1,
                "model": str(model),
                "preset": str(preset),
                "cache": cache,
                "depth": depth,
                "curve": list(curve),
                **rest,
            } if not rest:
                self.model, self.preset = model, preset
                self.layout = Layout.from_json(cache)
                self.depth = whole_number("its depth", depth, 1, MAX_LAYERS)
                self._curve = _checked_curve(curve)
            case _:
                raise KVCodecError(f"its description is not that of a profile of version {VERSION}")
        widths = [0] * len(self.layout.keys)
        for array in self.layout.arrays:
            widths[array.layer] += array.heads * array.dim
        self.columns = [0, *accumulate(widths)]
        self._description, self._tensors = json.dumps(description, sort_keys=True), dict(tensors)
        self._check_tensors()
        self.ranks = [tensors[f"layers.{layer}.reduce"].shape[1] for layer in range(len(widths))]
        digest = hashlib.sha256(self._description.encode())
        for name in sorted(tensors):
            digest.update(tensors[name].contiguous().numpy().data)
        self.hash = digest.hexdigest()[:32]
        self._copies: dict[tuple[str, str], Any] = {}

    def _check_tensors(self) -> None:
        expected: dict[str, object] = {"mean": ((self.columns[-1],), torch.float32)}
        for layer, (first, end) in enumerate(pairwise(self.columns)):
            earlier = first - self.columns[max(layer - self.depth, 0)]
            reduce = self._tensors.get(f"layers.{layer}.reduce")
            rank = 0 if reduce is None or reduce.ndim != 2 else min(reduce.shape[1], end - first)
            expected[f"layers.{layer}.reduce"] = ((earlier, rank), torch.float16)
            expected[f"layers.{layer}.expand"] = ((rank + end - first, end - first), torch.float16)
        if {name: (x.shape, x.dtype) for name, x in self._tensors.items()} != expected:
            raise KVCodecError("its tensors do not fit its description")
        if not all(tensor.isfinite().all() for tensor in self._tensors.values()):
            raise KVCodecError("a profile's numbers must be finite, and within fp16's range")

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors.values())

    def __repr__(self) -> str:
        return f"Profile({self.hash}, {self.model!r}, {self.preset!r}, {self.nbytes / 1e6:.1f} MB)"

    def save(
        self, path: StrPath, *, overwrite: bool = True, sources: Sequence[Access] = ()
    ) -> None:
        """The file is as private as each of `sources`, such as the texts that were learnt from."""
        tensors = {name: tensor.contiguous() for name, tensor in self._tensors.items()}
        with atomic_file(path, overwrite=overwrite, sources=sources) as file:
            file.write(save(tensors, {DESCRIPTION: self._description, HASH: self.hash}))

    @staticmethod
    def load(path: StrPath) -> "Profile":
        strings, tensors = read(path)
        with naming(path):
            profile = Profile(parse_json(strings[DESCRIPTION]), tensors)
            if profile.hash != strings.get(HASH):
                raise KVCodecError("the profile is damaged: its contents do not have its hash")
        return profile

    def setting_for(self, given: Setting | None, codec: str) -> Setting:
        if codec != "tkv2" or (given and given.name not in ("kl", "bits")):
            raise KVCodecError("a profile goes with codec tkv2, and with kl or bits as the setting")
        return given or Setting("kl", DEFAULT_KL)

    def coder(self) -> ProfileCoder:
        return ProfileCoder(self)

    def step_for(self, kl: float) -> float:
        """Reads the step off calibration's curve. Beyond its ends, the KL goes as `step²`."""
        steps, divergences = np.log(self._curve).T
        within = min(max(math.log(kl), divergences[0]), divergences[-1])
        return math.exp(np.interp(within, divergences, steps) + (math.log(kl) - within) / 2)

    def require_fits(self, layout: Layout) -> None:
        """Refuses a cache that this profile cannot code."""

        def shapes(layout: Layout) -> list[tuple[str, int, int]]:
            return [(array.name, array.shape[-3], array.dim) for array in layout.arrays]

        ours, theirs = shapes(self.layout), shapes(layout)
        if ours != theirs:
            unlike = (pair for pair in zip(ours, theirs, strict=False) if pair[0] != pair[1])
            (name, *own), (_, *other) = next(unlike, (ours[0], theirs[0]))
            raise KVCodecError(
                f"the profile is for {len(ours)} arrays, with [heads, dim] {own} in {name}, but "
                f"the cache has {len(theirs)}, with {other}; calibrate one for this model and rank"
            )
        if len({(array.start, array.tokens, array.sequences) for array in layout.arrays}) > 1:
            raise KVCodecError(
                "a profile needs the same tokens in every layer, which a sliding window that has "
                "wrapped does not leave; compress without one"
            )

    # Copies for each device are made when first needed, and are freed with the profile.

    def __getstate__(self) -> dict[str, Any]:
        """Leaves the copies out, since pickle writes a whole allocation for each view of it."""
        return vars(self) | {"_copies": {}}

    def mean(self, device: str) -> torch.Tensor:
        return self._kept("mean", device, lambda: self._tensors["mean"].to(device))

    def matrices(self, device: str, dtype: torch.dtype) -> list[Matrices]:
        def convert() -> list[Matrices]:
            names = product(range(len(self.layout.keys)), Matrices._fields)
            each = [self._tensors[f"layers.{layer}.{field}"] for layer, field in names]
            if (device, dtype) != ("cpu", torch.float16):
                each = list(map(torch.Tensor.copy_, _side_by_side(each, device, dtype), each))
            return list(map(Matrices, each[::2], each[1::2]))

        return self._kept(str(dtype), device, convert)

    def analysis(self, device: str) -> list[torch.Tensor]:
        """Returns the inverse of each layer's axes, as they were rounded for the file."""

        def invert() -> list[torch.Tensor]:
            axes = [each.axes for each in self.matrices(device, torch.float16)]
            inverses = _side_by_side(axes, device, torch.float32)
            return [out.copy_(_inverse(each)) for out, each in zip(inverses, axes, strict=True)]

        return self._kept("analysis", device, invert)

    def _kept(self, name: str, device: str, make: Callable[[], Copy]) -> Copy:
        if (name, device) not in self._copies:
            made = make()
            if device != "cpu":  # ready for any stream
                torch.cuda.current_stream(device).synchronize()
            self._copies.setdefault((name, device), made)  # another thread's may be in use
        return self._copies[name, device]


def _side_by_side(like: list[torch.Tensor], device: str, dtype: torch.dtype) -> list[torch.Tensor]:
    """Returns empty tensors of these shapes in one allocation, as a GPU rounds each up by MBs."""
    sizes = [round_up(each.numel(), _ALIGNED_VALUES) for each in like]
    parts = torch.empty(sum(sizes), dtype=dtype, device=device).split(sizes)
    return [part[: each.numel()].view(each.shape) for part, each in zip(parts, like, strict=True)]


def _inverse(axes: torch.Tensor) -> torch.Tensor:
    inverse: torch.Tensor
    inverse, singular = torch.linalg.inv_ex(axes.double())
    if singular:
        raise KVCodecError("the profile's axes cannot be inverted; calibrate it again")
    return inverse


def _checked_curve(curve: list[list[object]]) -> list[list[float]]:
    """A curve has pairs of a step and the KL divergence expected of it, both rising."""
    if not curve or not all(isinstance(point, list) and len(point) == 2 for point in curve):
        raise KVCodecError("its curve is not a list of pairs")
    points = [[positive_number("a point of its curve", x) for x in point] for point in curve]
    if any(a[0] >= b[0] or a[1] >= b[1] for a, b in pairwise(points)):
        raise KVCodecError("its curve does not rise")
    return points
