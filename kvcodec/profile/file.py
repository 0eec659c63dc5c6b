"""Reads the safetensors file that holds a profile."""

from pathlib import Path

import torch

from kvcodec.errors import KVCodecError
from kvcodec.runtime.arrays import Bytes
from kvcodec.runtime.paths import StrPath, naming
from kvcodec.runtime.safetensors_index import StoredTensor, read_index
from kvcodec.runtime.workspace import Workspace

DESCRIPTION, HASH = "kvcodec.profile", "kvcodec.hash"  # keys of the file's metadata


def read(path: StrPath) -> tuple[dict[str, str], dict[str, torch.Tensor]]:
    """Returns the file's metadata, which has a `DESCRIPTION`, and copies of its tensors."""
    with Workspace() as workspace:
        data = workspace.input(Path(path))  # As a Path, "-" is just a name.
        with naming(path):
            try:
                stored, metadata = read_index(data)
            except KVCodecError as error:
                raise KVCodecError(f"this is no profile, or a damaged one ({error})") from None
            if DESCRIPTION not in metadata:
                raise KVCodecError("this is no profile; `kvcodec calibrate` makes one")
            return metadata, {name: _copy(each, data) for name, each in stored.items() if each}


def _copy(stored: StoredTensor, data: Bytes) -> torch.Tensor:
    tensor = torch.empty(stored.shape, dtype=getattr(torch, stored.dtype), device="cpu")
    tensor.view(-1).view(torch.uint8).numpy()[:] = data[stored.offset :][: tensor.nbytes]
    return tensor
