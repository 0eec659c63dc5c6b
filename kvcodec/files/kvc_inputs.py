"""Opens a .kvc file or pipe, either whole or just far enough to describe it."""

from kvcodec.container.header import INDEX_ENTRY_BYTES, MAGIC, MAX_HEADER_BYTES, PREFIX
from kvcodec.errors import KVCodecError
from kvcodec.runtime.arrays import Bytes
from kvcodec.runtime.inputs import checked_size, front_only, read_errors
from kvcodec.runtime.paths import STREAM, StrPath, is_pipe, naming, opened
from kvcodec.runtime.workspace import START_BYTES, Workspace


def require_kvc(start: bytes) -> None:
    """Refuses a file whose first bytes are not those of a .kvc."""
    if not start.startswith(MAGIC):
        raise KVCodecError("it is not .kvc data" if start else "it is empty")


def kvc_header(workspace: Workspace, path: StrPath) -> Bytes:
    """Returns a .kvc with zeros in place of its pieces, having read only its header and index."""
    if path == STREAM or is_pipe(path):
        return workspace.input(path, require_kvc)
    with opened(path) as file, naming(path), read_errors():
        require_kvc(start := file.read(START_BYTES))
        *_, header_bytes, pieces = PREFIX.unpack_from(start.ljust(START_BYTES))
        size, front = checked_size(file), START_BYTES + header_bytes + INDEX_ENTRY_BYTES * pieces
        if header_bytes > MAX_HEADER_BYTES or front > size + START_BYTES:
            front = START_BYTES  # The prefix is enough for `Container` to refuse the file.
        return front_only(file, front)
