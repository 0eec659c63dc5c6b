"""What a .kvc's header says of the file that it was made from (docs/formats/container.md)."""

import re
from typing import Any, NamedTuple

from kvcodec.errors import KVCodecError, brief, whole_number
from kvcodec.runtime.inputs import MAX_FILE_BYTES

_ZSTD_RATIO = 1 << 15  # the most that zstd can expand
_WIDENING = 8  # from fp8 in the cache to f64 in the file


class Origin(NamedTuple):
    """The original file. Its *frame*, which is all of it but the cache's numbers, ends the .kvc."""

    format: str
    size: int
    frame_bytes: int
    frame_checksum: str
    suffix: str = ""  # of the file's name. It is only ever compared
    deflated: bool = False  # a zip file's entries were; `size` and the frame are without that
    caveat: str = ""  # why the cache, taken out of the file, would not serve the model

    def to_json(self) -> dict[str, object]:
        return {name: value for name, value in self._asdict().items() if value}

    @staticmethod
    def from_json(entries: Any, cache_bytes: int) -> "Origin":
        try:
            origin = Origin(**entries)
        except TypeError:
            origin = None
        if (
            origin is None
            or tuple(map(type, origin)) != (str, int, int, str, str, bool, str)
            or not re.fullmatch("[0-9a-f]{16}", origin.frame_checksum)
        ):
            raise KVCodecError(f"{brief(entries)} does not describe a file")
        frame_bytes = whole_number("the frame's size", origin.frame_bytes, 1, MAX_FILE_BYTES)
        max_size = min(_WIDENING * cache_bytes + _ZSTD_RATIO * frame_bytes, MAX_FILE_BYTES)
        whole_number("the size of the original file", origin.size, 1, max_size)
        return origin


def require_no_caveat(caveat: str) -> None:
    if caveat:
        raise KVCodecError(
            f"its cache cannot be taken out of the file, since {caveat[:200]}; "
            "it can only be compressed, and decompressed to its own format"
        )
