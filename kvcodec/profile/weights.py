"""Reads a model's matrices, in memory or in its files, and holds them against a `Fingerprint`.

Of a quantised model, only the matrices outside its layers count, which are the embeddings. Methods
such as AWQ also rescale the layers' matrices that they leave unquantised, so a difference in those
would prove nothing.
"""

import contextlib
import os
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch.nn import Module

from kvcodec.errors import KVCodecError, brief
from kvcodec.profile.description import Description
from kvcodec.profile.fingerprint import Fingerprint, Matrix, is_in_a_layer, short_name
from kvcodec.runtime.checkpoints import model_directory, weight_files
from kvcodec.runtime.paths import StrPath

_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_FLOATS_IN_FILES = ("F64", "F32", "F16", "BF16")
# transformers renames the routers of experts as it loads them, so their files could not be checked.
_ROUTERS = {"gate", "router"}
_HOW_TO_INSIST = 'pass --any-weights (in Python, any_weights=True; in vLLM, "any_weights": true)'


class _Sliceable(Protocol):
    """A tensor, in memory or in a safetensors file."""

    def __getitem__(self, index: tuple[slice, slice], /) -> torch.Tensor: ...


def fingerprint_of(model: Module) -> Fingerprint:
    """Samples a transformers model's decoder. Its head and any vision tower are left out."""
    decoder = getattr(model, "get_decoder", lambda: model)()
    # A profile that is learnt through an adapter is also right for the model with it merged.
    has_adapter = any(hasattr(module, "merged_adapters") for module in model.modules())
    matrices = _in_memory(decoder, layers=not (has_adapter or _is_quantised(model)))
    return Fingerprint.of([m for m in matrices if _ROUTERS.isdisjoint(m.name.split("."))])


def check(profile: Description, model: Module | StrPath, *, any_weights: bool) -> str | None:
    """Does the work of `Profile.check_weights`."""
    if not isinstance(model, Module | str | os.PathLike):
        raise KVCodecError(f"expected a transformers model, its name or folder, not {brief(model)}")
    if profile.weights is None:
        return unchecked(profile.model, "it is of version 1, and knows no weights")
    if isinstance(model, Module):
        found = profile.weights.compare(_in_memory(model, layers=not _is_quantised(model)))
    else:
        try:
            with contextlib.ExitStack() as open_files:
                found = profile.weights.compare(_in_files(_safetensors_files(model), open_files))
        except (OSError, KeyError, ValueError, RuntimeError, SafetensorError) as error:
            return unchecked(profile.model, str(error))
    total = len(profile.weights.samples)
    if found.different:
        finding = (
            f"the profile was calibrated on other weights, those of {brief(profile.model)}: "
            f"{len(found.different)} of {total} matrices differ, "
            f"such as {brief(found.different[0])}"
        )
        if any_weights:
            return f"{finding}; expect larger caches, and a higher KL than you asked for"
        raise KVCodecError(
            f"{finding}; calibrate one for this model, or, if both models' caches have the same "
            f"shapes, {_HOW_TO_INSIST}"
        )
    if found.unknown:
        reason = f"{len(found.unknown)} of {total} matrices are quantised, offloaded or missing"
        return unchecked(profile.model, reason)
    if not any(map(is_in_a_layer, found.same)):
        return unchecked(profile.model, "it knows none of the layers' weights")
    return None


def unchecked(calibrated_on: str, reason: str) -> str:
    """Returns the warning for weights that could not be compared."""
    return (
        f"cannot tell whether the profile fits these weights ({reason}); "
        f"it was calibrated on {brief(calibrated_on)}"
    )


def _is_quantised(model: Module) -> bool:
    declared = getattr(getattr(model, "config", None), "quantization_config", None)
    return bool(declared) or not all(map(_is_plain, model.parameters()))


def _is_plain(tensor: torch.Tensor) -> bool:
    """A quantised or sharded weight may have a float's type, but wrap other tensors."""
    return tensor.dtype in _FLOATS and not hasattr(tensor, "__tensor_flatten__")


def _in_memory(model: Module, *, layers: bool) -> list[Matrix]:
    matrices = [
        _matrix(name, tensor.shape, tensor.detach())
        for name, tensor in model.named_parameters(remove_duplicate=False)
        if tensor.ndim == 2 and tensor.numel() and _is_plain(tensor) and not tensor.is_meta
    ]
    return matrices if layers else _outside_layers(matrices)


def _safetensors_files(model: StrPath) -> list[Path]:
    files = [Path(model)] if Path(model).is_file() else weight_files(model_directory(str(model)))
    if not all(path.suffix == ".safetensors" and path.is_file() for path in files):
        raise KVCodecError("the model is not in safetensors files")
    return files


def _in_files(files: Iterable[Path], open_files: contextlib.ExitStack) -> list[Matrix]:
    """The files are mapped, so only the sampled numbers are read."""
    matrices, is_quantised = [], False
    for path in files:
        file = open_files.enter_context(safe_open(path, "pt", device="cpu"))
        for name in file.keys():  # noqa: SIM118
            tensor = file.get_slice(name)
            if tensor.get_dtype() not in _FLOATS_IN_FILES:
                is_quantised |= "weight" in name  # as in "qweight", but not in a mask's name
            elif len(shape := tensor.get_shape()) == 2 and all(shape):
                matrices.append(_matrix(name, shape, tensor))
    return _outside_layers(matrices) if is_quantised else matrices


def _outside_layers(matrices: list[Matrix]) -> list[Matrix]:
    return [matrix for matrix in matrices if not is_in_a_layer(matrix.name)]


def _matrix(name: str, shape: Iterable[int], tensor: _Sliceable) -> Matrix:
    rows, columns = shape
    return Matrix(short_name(name), (rows, columns), partial(_read, tensor, columns))


def _read(tensor: _Sliceable, columns: int, positions: list[int]) -> list[float]:
    def cells() -> Iterator[torch.Tensor]:
        for row, column in (divmod(position, columns) for position in positions):
            yield tensor[row : row + 1, column : column + 1]

    return torch.cat(list(cells())).flatten().tolist()  # One copy leaves a GPU.
