"""Chunks of a pool on a GPU as stored pieces alone (stored.py), without an attempt to code them.

The encoder stores a piece too if it has come out larger, but only after two attempts, and by way of
the host. For elements that never shrink, this gives the same pieces at about the cost of a copy.
"""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from kvcodec.coding.checksums import checksums_on_gpu
from kvcodec.coding.options import CodingOptions
from kvcodec.coding.placement import Slots
from kvcodec.coding.sources import Source
from kvcodec.container import EMPTY_TABLE, Header, Run
from kvcodec.runtime.arrays import as_tensor
from kvcodec.runtime.device import DeviceBytes, DeviceWork
from kvcodec.runtime.native import lib
from kvcodec.tkv2.jobs import padded

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Incompressible(CodingOptions):
    """Lossless options for pools whose elements no coder shrinks, such as quantised pages."""

    lossless: bool = True


class _Piece(NamedTuple):
    pool: "Tensor"  # as integers, which every device can gather
    pages: "Tensor"  # [chunks, tokens]: the page of each of the piece's tokens
    rows: "Tensor"  # likewise, the row within that page
    offset: int  # of the elements, within a chunk's pieces


class StoredChunks:
    """The chunks at the positions `starts`. `header` is that of any one, and `sources` are pools.

    Attributes:
        sizes: those of one chunk's pieces.
    """

    def __init__(self, header: Header, sources: Sequence[Source], starts: Sequence[int]) -> None:
        import torch

        integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
        tokens = header.layout.tokens
        positions = np.add.outer(np.array(starts) - sources[0].layout.start, np.arange(tokens))
        found: dict[tuple[int, int], tuple[Slots, Tensor, Tensor]] = {}  # many layers share one
        self._pieces: list[_Piece] = []
        self.sizes: list[int] = []
        for source in sources:
            assert source.slots is not None
            pool, layer = as_tensor(source.array).detach(), source.layout.layer
            _, heads, page_size, dim = pool.shape
            if (key := (source.slots.shift(layer), page_size)) not in found:
                own = as_tensor(source.slots.of_layer(layer).array).cpu().numpy()[positions]
                checked = Slots.on("cpu", own.ravel(), lowest=0)
                slots = torch.tensor(own, dtype=torch.int64, device=pool.device)
                found[key] = checked, slots // page_size, slots % page_size
            checked, pages, rows = found[key]
            checked.check_within(pool, source.layout.name)
            self.sizes.append(len(EMPTY_TABLE))
            for first in range(0, tokens, header.piece_tokens):
                cut = slice(first, min(first + header.piece_tokens, tokens))
                offset = sum(self.sizes) + lib.TKV2_STORED_HEAD
                elements = pool.view(integers[pool.itemsize])
                self._pieces.append(_Piece(elements, pages[:, cut], rows[:, cut], offset))
                size = heads * (cut.stop - first) * dim * pool.itemsize
                self.sizes.append(lib.TKV2_STORED_HEAD + padded(size))

    def gather(self, first: int, out: "Tensor") -> None:
        """Writes the chunks from number `first` on to the rows of `out`, which was zeroed once."""
        chunks = slice(first, first + len(out))
        for pool, pages, rows, offset in self._pieces:
            elements = pool[pages[chunks], :, rows[chunks]].transpose(1, 2)
            target = out[:, offset : offset + elements.nbytes // len(out)]
            target.view(pool.dtype).view(elements.shape).copy_(elements)


def stored_batches(
    header: Header, sources: Sequence[Source], starts: Sequence[int], device: str, gpu_bytes: int
) -> Generator[list[Run | None], None, None]:
    """Yields batches as `Coder.chunk_batches` describes, each of at least one chunk."""
    import torch

    chunks, gpu = StoredChunks(header, sources, starts), DeviceWork(device, len(sources))
    size = sum(chunks.sizes)
    count = min(len(starts), max(gpu_bytes // (size + max(chunks.sizes)), 1))
    buffer = gpu.temporary(count * size).view(torch.uint8).view(count, size).zero_()
    try:
        for first in range(0, len(starts), count):
            batch = buffer[: len(starts) - first]
            chunks.gather(first, batch)
            sizes = np.tile(chunks.sizes, len(batch))
            addresses = batch.data_ptr() + sizes.cumsum() - sizes
            checksums = checksums_on_gpu(gpu, addresses, sizes).reshape(len(batch), -1)
            yield [
                Run(DeviceBytes(buffer, size, gpu.stream, number * size), chunks.sizes, own)
                for number, own in enumerate(checksums.tolist())
            ]
    finally:
        gpu.stream.synchronize()  # The caller may reuse the cache, even after an early end.
