"""Tells from a file's name and first bytes whether a command is meant to read it.

A file that cannot be read counts as an input, so that it is reported and never overwritten.
"""

from pathlib import Path

from kvcodec.container import MAGIC
from kvcodec.errors import KVCodecError
from kvcodec.profile.file import NoProfileError, ProfileFile
from kvcodec.runtime.inputs import first_bytes, read_errors
from kvcodec.runtime.paths import opened
from kvcodec.runtime.safetensors_index import header_only
from kvcodec.runtime.workspace import START_BYTES


def may_be_cache(path: str) -> bool:
    """Says whether a named file could be meant as an input, even if it is unsupported."""
    from kvcodec.files.formats import is_known, suffix_of

    try:
        start = first_bytes(path, START_BYTES)
    except KVCodecError:
        return True
    has_other_suffix = suffix_of(path) not in ("", "kvc")
    return not start.startswith(MAGIC) and (is_known(start) or has_other_suffix)


def may_be_kvc(path: str) -> bool:
    try:
        return first_bytes(path, len(MAGIC)) == MAGIC
    except KVCodecError:
        return True


def is_to_compress(path: str) -> bool:
    """Says whether `compress -r` takes a file: it is of a supported type, and is no profile."""
    from kvcodec.files.formats import is_supported

    try:
        return is_supported(first_bytes(path, START_BYTES)) and not _is_profile(path)
    except KVCodecError:
        return True


def is_to_decompress(path: str) -> bool:
    """Goes by the name, so that a .kvc with a damaged start is reported and not passed over."""
    return Path(path).suffix.lower() == ".kvc"


def is_to_inspect(path: str) -> bool:
    """Says whether `info -r` and `verify -r` take a file: it is a .kvc or a profile."""
    try:
        return is_to_decompress(path) or _is_profile(path)
    except KVCodecError:
        return True


def _is_profile(path: str) -> bool:
    """Raises for a safetensors file that is too damaged to tell."""
    from kvcodec.files.formats import is_safetensors

    if not is_safetensors(first_bytes(path, START_BYTES)):
        return False
    try:
        with opened(path) as file, read_errors():
            ProfileFile(header_only(file))
    except NoProfileError:
        return False
    return True
