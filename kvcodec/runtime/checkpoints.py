"""Finds the files of a model on this machine's disks. Nothing is downloaded."""

import json
from pathlib import Path

from kvcodec.errors import KVCodecError, brief
from kvcodec.runtime.paths import StrPath

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".tensors")
# The weights go by their usual names here, since a profile beside them may end in .safetensors.
_LOADED_FILES = (
    *("*.json", "*.txt", "*.model", "*.jinja"),
    *("*model.safetensors", "model*-of-*.safetensors", "*model*.bin"),
)


def model_directory(source: str, revision: str | None = None, downloads: str | None = None) -> Path:
    """Returns `source` if it is a directory, or else the snapshot downloaded under that name."""
    if Path(source).expanduser().is_dir():
        return Path(source).expanduser()
    try:
        from huggingface_hub import snapshot_download

        # An engine downloads only some of a snapshot's files, so no file may be required here.
        snapshot = snapshot_download(
            source, revision=revision, cache_dir=downloads, allow_patterns=[], local_files_only=True
        )
    except (ImportError, OSError, ValueError):
        raise KVCodecError(f"{brief(source)} is not on this machine's disks") from None
    return Path(snapshot)


def model_files(source: StrPath | None) -> list[Path]:
    """Returns a model's config, tokenizer and weights, or just `source` if that is a file."""
    if source is None:
        return []
    if Path(source).is_file():
        return [Path(source)]
    try:
        directory = model_directory(str(source))
    except KVCodecError:
        return []
    return [path for pattern in _LOADED_FILES for path in directory.glob(pattern)]


def weight_files(directory: Path, *, prefer_safetensors: bool = True) -> list[Path]:
    files = {path for path in directory.iterdir() if path.suffix in _WEIGHT_SUFFIXES}
    if (index := directory / "model.safetensors.index.json").exists():  # it may name subfolders
        files |= {directory / name for name in json.loads(index.read_text())["weight_map"].values()}
    if prefer_safetensors:
        files = {path for path in files if path.suffix == ".safetensors"} or files
    if not files:
        raise KVCodecError(f"there are no weights in {directory}")
    return sorted(files)
