"""A profile's contents, its file, and the caches that it fits."""

import json
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
import torch

from kvcodec.coding.rate import DEFAULT_KL, Setting
from kvcodec.container.transforms import ProfileRecord
from kvcodec.errors import KVCodecError, brief
from kvcodec.layout import Form, Layout
from kvcodec.mixing.stages import Matrix, as_matrix
from kvcodec.profile import weights
from kvcodec.profile.coder import ProfileCoder
from kvcodec.profile.description import Description
from kvcodec.profile.file import Arrays, ProfileFile, file_buffers, hash_of
from kvcodec.profile.summary import ProfileInfo
from kvcodec.runtime.access import Access
from kvcodec.runtime.arithmetic import round_up
from kvcodec.runtime.atomic import atomic_file
from kvcodec.runtime.paths import StrPath, naming
from kvcodec.runtime.workspace import Workspace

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


class Products(NamedTuple):
    """A layer's `Matrices`, in the form that one device multiplies."""

    reduce: Matrix
    expand: Matrix


class Importance(NamedTuple):
    """A token's weight is 2^(code / 2), where the code is `relu(rows @ first + bias) @ last`."""

    first: Matrix  # [features of the sampled layers, hidden]
    bias: Matrix
    last: Matrix  # [hidden, 1]


class Profile:
    """What `calibrate` learnt about one model's caches. It is a `ModelTransform`.

    Attributes:
        hash: identifies the contents. A .kvc names its profile by it.
        model: the name that the model had, for people to read.
        layout: describes a cache of no tokens, with the model's RoPE.
        depth: how many earlier layers predict a layer.
        columns: where each layer's features start among all layers', and lastly their number.
        widest: the most features that a layer has.
        ranks: how many directions the prediction of each layer has.
        sampled_layers: those from which it guesses a token's importance; None in version 1.
    """

    kind: ClassVar[str] = ProfileRecord.kind
    couples_arrays: ClassVar[bool] = ProfileRecord.couples_arrays

    def __init__(self, description: object, tensors: Mapping[str, torch.Tensor]) -> None:
        described = Description.from_json(description)
        self.model, self.preset = described.model, described.preset
        self.layout, self.depth = described.layout, described.depth
        self.sampled_layers = described.sampled_layers
        self.columns, self.widest = described.columns(), max(self.layout.features)
        self._description, self._tensors = described, dict(tensors)
        self._check_tensors()
        layers = range(len(self.layout.keys))
        self.ranks = [tensors[f"layers.{layer}.reduce"].shape[1] for layer in layers]
        self.hash = hash_of(described, self._arrays())
        self._copies: dict[tuple[str, str], Any] = {}
        self._has_warned_of_pairing = False

    def _check_tensors(self) -> None:
        forms = {
            name: Form(tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."))
            for name, tensor in self._tensors.items()
        }
        self._description.require_tensors(forms)
        if not all(tensor.isfinite().all() for tensor in self._tensors.values()):
            raise KVCodecError("a profile's numbers must be finite, and within fp16's range")

    def _arrays(self) -> Arrays:
        return {name: tensor.numpy() for name, tensor in self._tensors.items()}

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors.values())

    def __repr__(self) -> str:
        return f"Profile({self.hash}, {self.model!r}, {self.preset!r}, {self.nbytes / 1e6:.1f} MB)"

    def info(self) -> ProfileInfo:
        """Returns what `kvcodec info` says of its file."""
        return ProfileInfo.of(self._description, self.hash, self.nbytes)

    def check_weights(
        self, model: torch.nn.Module | StrPath, *, any_weights: bool = False
    ) -> str | None:
        """Refuses a model whose weights are not those that the profile was calibrated on.

        Args:
            model: a transformers model in any float type, or its folder or name, if its weights are
                on this machine. Only a few numbers of each matrix are read.
            any_weights: gives a warning in place of the refusal.

        Returns None if the weights are the same. Otherwise it returns a warning for the caller to
        show, such as why they could not be compared.
        """
        if not isinstance(any_weights, bool):  # The string "false" would count as true.
            raise KVCodecError(f"any_weights must be true or false, not {brief(any_weights)}")
        return weights.check(self._description, model, any_weights=any_weights)

    def file_buffers(self) -> list[memoryview]:
        """Returns the bytes of its file, in order, without copying the tensors."""
        return file_buffers(self._description, self._arrays(), self.hash)

    def save(
        self, path: StrPath, *, overwrite: bool = True, sources: Sequence[Access] = ()
    ) -> None:
        """The file is as private as each of `sources`, such as the texts that were learnt from."""
        with atomic_file(path, overwrite=overwrite, sources=sources) as file:
            file.writelines(self.file_buffers())

    @staticmethod
    def load(path: StrPath) -> "Profile":
        with Workspace() as workspace:
            data = workspace.input(Path(path))  # As a Path, "-" is just a name.
            with naming(Path(path)):
                return Profile.of_file(ProfileFile(data))

    @staticmethod
    def of_file(file: ProfileFile) -> "Profile":
        """Copies the tensors out of a file, and checks them against its hash."""
        tensors = {name: torch.from_numpy(array.copy()) for name, array in file.arrays.items()}
        profile = Profile(json.loads(file.description.text), tensors)
        file.require_hash(profile.hash)
        return profile

    def setting_for(self, given: Setting | None, codec: str) -> Setting:
        if codec != "tkv2" or (given and given.name not in ("kl", "bits")):
            raise KVCodecError("a profile goes with codec tkv2, and with kl or bits as the setting")
        return given or Setting("kl", DEFAULT_KL)

    def coder(self) -> ProfileCoder:
        return ProfileCoder(self)

    def step_for(self, kl: float) -> float:
        """Reads the step off calibration's curve. Beyond its ends, the KL goes as `step²`."""
        steps, divergences = np.log(self._description.curve).T
        within = min(max(math.log(kl), divergences[0]), divergences[-1])
        return math.exp(np.interp(within, divergences, steps) + (math.log(kl) - within) / 2)

    def require_fits(self, layout: Layout) -> None:
        """Refuses a cache that this profile cannot code."""
        ours, theirs = self.layout.head_shapes, layout.head_shapes
        if ours != theirs:
            unlike = (pair for pair in zip(ours, theirs, strict=False) if pair[0] != pair[1])
            (name, *own), (_, *other) = next(unlike, (ours[0], theirs[0]))
            raise KVCodecError(
                f"the profile is for {len(ours)} arrays, with [heads, dim] {own} in {name}, but "
                f"the cache has {len(theirs)}, with {other}; calibrate one for this model and rank"
            )
        if not layout.is_aligned:
            raise KVCodecError(
                "a profile needs the same tokens in every layer, which a sliding window that has "
                "wrapped does not leave; keep all tokens with hf.Recording, or compress without one"
            )

    def warn_of_other_pairing(self, layout: Layout) -> None:
        """Says once that a cache which fits declares its RoPE's pairs in the other order."""
        if self._has_warned_of_pairing:
            return
        for own, other in zip(self.layout.arrays, layout.arrays, strict=True):
            if own.rope and other.rope and own.rope.interleaved != other.rope.interleaved:
                self._has_warned_of_pairing = True
                logging.getLogger("kvcodec").warning(
                    "the cache's RoPE is %s, but profile %s pairs channels the other way, so "
                    "expect several times the size; put the keys' channels in the order of the "
                    "profile's model, or compress without the profile",
                    "interleaved" if other.rope.interleaved else "half-split",
                    self.hash,
                )
                return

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

    def products(self, device: str) -> list[Products]:
        """Returns the matrices as the coders multiply by them: in f32 on the CPU, else in f16."""
        matrices = self.matrices(device, _dtype_on(device))
        return self._kept(
            "products", device, lambda: [Products(*map(as_matrix, m)) for m in matrices]
        )

    def analysis(self, device: str) -> list[Matrix]:
        """Returns the inverse of each layer's axes, as they were rounded for the file."""

        def invert() -> list[Matrix]:
            axes = [each.axes for each in self.matrices(device, torch.float16)]
            inverses = _side_by_side(axes, device, _dtype_on(device))
            return [
                as_matrix(out.copy_(_inverse(a))) for out, a in zip(inverses, axes, strict=True)
            ]

        return self._kept("analysis", device, invert)

    def importance(self, device: str) -> Importance | None:
        """Returns the network that weighs tokens, which a profile of version 1 lacks."""

        def convert() -> Importance:
            each = (self._tensors[f"importance.{name}"] for name in Importance._fields)
            return Importance(*(as_matrix(x.to(device, _dtype_on(device))) for x in each))

        return self._kept("importance", device, convert) if self.sampled_layers else None

    def _kept(self, name: str, device: str, make: Callable[[], Copy]) -> Copy:
        if (name, device) not in self._copies:
            made = make()
            if device != "cpu":  # ready for any stream
                torch.cuda.current_stream(device).synchronize()
            self._copies.setdefault((name, device), made)  # another thread's may be in use
        return self._copies[name, device]


def _dtype_on(device: str) -> torch.dtype:
    return torch.float32 if device == "cpu" else torch.float16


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
