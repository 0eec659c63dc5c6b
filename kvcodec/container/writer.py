"""The .kvc bytes: prefix, header, index and checksummed pieces (docs/formats/container.md)."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from kvcodec.coding.outputs import Output
from kvcodec.container.header import Header, checksum


class Run(NamedTuple):
    """Consecutive pieces."""

    data: Any  # a host buffer, or `DeviceBytes`
    sizes: list[int]
    checksums: list[int]

    @staticmethod
    def of(pieces: Sequence[Any]) -> "Run":
        return Run(b"".join(pieces), list(map(len, pieces)), list(map(checksum, pieces)))


def write(out: Output, header: Header, runs: Iterable[Run]) -> int:
    """Writes the pieces as they come, then what precedes them. Returns the size."""
    sizes: list[int] = []
    checksums: list[int] = []
    size = header.front_bytes
    try:
        for run in runs:
            out.write(size, run.data)
            size += sum(run.sizes)
            sizes += run.sizes
            checksums += run.checksums
        out.write(0, header.front(sizes, checksums))
    finally:
        out.finish()
    return size
