"""Caches in safetensors files."""

from pathlib import Path
from typing import BinaryIO

from kvcodec.cache import KVCache
from kvcodec.errors import KVCodecError
from kvcodec.files.names import from_named, to_strings, to_tensors


def read(path: Path) -> KVCache:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            strings = file.metadata() or {}
    except (SafetensorError, OSError, RuntimeError, TypeError, ValueError) as error:
        raise KVCodecError(f"not a valid safetensors file ({str(error)[:200]})") from None
    return from_named(tensors, strings)


def write(cache: KVCache, file: BinaryIO) -> None:
    from safetensors.torch import save

    tensors, storages = to_tensors(cache), set()
    for name, tensor in tensors.items():  # safetensors refuses tensors that share memory
        if tensor.untyped_storage().data_ptr() in storages:
            tensors[name] = tensor.clone()
        storages.add(tensor.untyped_storage().data_ptr())
    file.write(save(tensors, to_strings(cache)))
