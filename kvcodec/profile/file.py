"""Reads the safetensors file that holds a profile."""

from pathlib import Path

import torch

from kvcodec.errors import KVCodecError
from kvcodec.files import safetensors_files
from kvcodec.files.workspace import Workspace
from kvcodec.runtime.atomic import StrPath
from kvcodec.runtime.paths import naming

DESCRIPTION, HASH = "kvcodec.profile", "kvcodec.hash"  # keys of the file's metadata


def read(path: StrPath) -> tuple[dict[str, str], dict[str, torch.Tensor]]:
    """The file's metadata, which has a `DESCRIPTION`, and its tensors."""
    with Workspace() as workspace:
        data = workspace.input(Path(path))
        with naming(path):
            try:
                regions, strings = safetensors_files.index(data)
            except KVCodecError as error:
                raise KVCodecError(f"this is no profile, or a damaged one ({error})") from None
            if DESCRIPTION not in strings:
                raise KVCodecError("this is no profile; `kvcodec calibrate` makes one")
            tensors = {name: r.tensor(data).clone() for name, r in regions.items() if r}
    return strings, tensors
