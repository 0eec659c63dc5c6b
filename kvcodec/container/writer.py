"""Writes a .kvc while its pieces are still being coded."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol, TypeAlias

from kvcodec.container.header import Header, checksum
from kvcodec.runtime.arrays import HostBytes
from kvcodec.runtime.device import DeviceBytes

Payload: TypeAlias = HostBytes | DeviceBytes


class Run(NamedTuple):
    """Consecutive pieces, back to back."""

    data: Payload
    sizes: list[int]
    checksums: list[int]

    @staticmethod
    def of(pieces: Sequence[bytes | memoryview]) -> "Run":
        return Run(b"".join(pieces), list(map(len, pieces)), list(map(checksum, pieces)))


class Output(Protocol):
    """Where the bytes go. coding/outputs.py has a file and a buffer."""

    def write(self, offset: int, data: Payload) -> None: ...

    def finish(self) -> None:
        """Returns once all that was written has arrived."""


def write(out: Output, header: Header, runs: Iterable[Run]) -> int:
    """Writes the pieces as they come, and then the front, which lists them. Returns the size."""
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
