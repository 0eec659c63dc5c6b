"""Compresses chunks of one cache, each into a .kvc of its own, in buffers that the caller gives."""

import contextlib
import copy
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from kvcodec.cache import KVCache
from kvcodec.codec.coders import coder_for_writing
from kvcodec.codec.compression import Compression
from kvcodec.coding.options import CodingOptions
from kvcodec.coding.outputs import BufferOutput
from kvcodec.coding.placement import cut_slots
from kvcodec.coding.sources import sources_of
from kvcodec.container import Header, Run, write
from kvcodec.container.header import shared
from kvcodec.container.transforms import TransformRecord
from kvcodec.layout import Layout
from kvcodec.runtime.arrays import Bytes, SlotMap, device_of
from kvcodec.runtime.device import DeviceBytes

if TYPE_CHECKING:
    import torch


class Room(NamedTuple):
    """The memory that compression may use.

    Attributes:
        allocate: gives a host buffer of some size, or None if there is no more room.
        margin: how many bytes to leave to the caller at the start of each buffer.
        gpu_bytes: about the most that chunks may take of the GPU by being coded together.
    """

    allocate: Callable[[int], Bytes | None]
    margin: int
    gpu_bytes: int


class _Arriving(NamedTuple):
    """A chunk of a batch. Without a buffer, it has yet to be compressed alone."""

    start: int
    buffer: Bytes | None = None
    header: Header | None = None  # While it is held, whoever opens the buffer shares it.


def compress_whole(
    cache: KVCache, options: CodingOptions, room: Room, slots: SlotMap | None = None
) -> Bytes | None:
    """Returns a buffer that has the margin and then the .kvc, or None if there is no room."""
    header, coded = Compression(cache, options, slots=slots).coding()
    runs, pieces = [], 0
    for run in coded:  # The buffer's size is known only after the last.
        pieces += len(run.sizes)
        if isinstance(run.data, DeviceBytes) and pieces < header.piece_count:
            run = run._replace(data=run.data.kept())
        runs.append(run)
    buffer = room.allocate(room.margin + header.front_bytes + sum(sum(r.sizes) for r in runs))
    if buffer is not None:
        write(BufferOutput(buffer[room.margin :]), header, runs)
    return buffer


class ChunkCompression:
    """The chunks of `size` tokens of a cache whose layers all start at the same position.

    Each chunk gets the bytes that `compress` would give it, except that a GPU's matrix products may
    round otherwise in a batch. Only position 0 takes the metadata, and none takes the states.

    Args:
        known: headers by their chunks' positions. One that fits is used again, since a header
            takes longer to make than a GPU needs for its chunk.
    """

    def __init__(
        self,
        cache: KVCache,
        slots: SlotMap | None,
        size: int,
        options: CodingOptions,
        known: Mapping[int, Header],
    ) -> None:
        self._cache, self._slots, self._size = cache, slots, size
        self._options, self._known, self._coder = options, known, coder_for_writing(options)
        self._whole, self._sources = sources_of(cache, slots)
        forms = {(array.kind, array.layer): array.form(size) for array in self._whole.arrays}
        layers = range(len(self._whole.keys))
        self._keys = tuple(forms["keys", layer] for layer in layers)
        values = tuple(forms.get(("values", layer)) for layer in layers)
        self._values = None if self._whole.values is None else values

    def buffers(self, starts: Sequence[int], room: Room) -> Generator[Bytes, None, None]:
        """Yields the chunks at these positions, as `compress_whole` does, while there is room."""
        with contextlib.closing(self._arrived(starts, room)) as chunks:
            for start, buffer, _header in chunks:
                if buffer is None and (buffer := self._alone(start, room)) is None:
                    return
                yield buffer

    def _arrived(self, starts: Sequence[int], room: Room) -> Generator[_Arriving, None, None]:
        """Has the coder do batches, if it can, and yields each while the next is copied out."""
        batches = None
        if device_of(self._cache.keys[0]) != "cpu" and not self._cache.exact_rows:
            given = (self._header(starts[0]), self._sources, starts, self._options, room.gpu_bytes)
            batches = self._coder.chunk_batches(*given)
        if batches is None:
            yield from map(_Arriving, starts)
            return
        waiting = iter(starts)
        copying: deque[tuple[list[_Arriving], torch.cuda.Event | None]] = deque()

        def oldest() -> list[_Arriving]:
            if copied := copying[0][1]:
                copied.synchronize()
            return copying.popleft()[0]

        try:
            for runs in batches:
                copying.append(self._copy_out(runs, waiting, room))
                is_out_of_room = len(copying[-1][0]) < len(runs)
                if len(copying) > 1:
                    yield from oldest()
                if is_out_of_room:
                    break
            yield from oldest()
        finally:
            batches.close()  # This waits for the copies, which must not outlast their buffers.

    def _copy_out(
        self, runs: list[Run | None], starts: Iterator[int], room: Room
    ) -> "tuple[list[_Arriving], torch.cuda.Event | None]":
        """Queues the copies of a batch's chunks while there is room, and writes their fronts."""
        chunks, fronts, stream, coding = [], [], None, None
        try:
            for run, start in zip(runs, starts, strict=False):
                buffer = header = None
                if run is not None:
                    header, data = self._header(start), run.data
                    assert isinstance(data, DeviceBytes)
                    end_of_front = room.margin + header.front_bytes
                    if (buffer := room.allocate(end_of_front + data.size)) is None:
                        break
                    stream = data.copy_to(buffer.ctypes.data + end_of_front, 0, data.size)
                    coding = data.stream
                    fronts.append((buffer[room.margin : end_of_front], header, run))
                chunks.append(_Arriving(start, buffer, header))
            for front, header, run in fronts:
                front[:] = np.frombuffer(header.front(run.sizes, run.checksums), np.uint8)
        except BaseException:
            if stream:
                stream.synchronize()
            raise
        if stream is None or coding is None:
            return chunks, None
        copied = stream.record_event()
        coding.wait_event(copied)
        return chunks, copied

    def _header(self, start: int) -> Header:
        given = self._whole.attributes
        attributes = given._replace(start=start, metadata={} if start else given.metadata)
        # Metadata that compares equal may still differ, as 1 does from true.
        if (known := self._known.get(start)) and not attributes.metadata:
            layout, options = known.layout, self._options
            same_cache = (layout.keys, layout.values, known.exact) == (self._keys, self._values, ())
            same_coding = (known.codec, known.setting) == (options.codec, dict([options.setting]))
            same_coding = same_coding and known.transform == self._record
            if same_cache and same_coding and layout.attributes == attributes:
                return known
        layout = Layout(self._keys, self._values, attributes)
        return shared(self._coder.header(layout, self._options))

    @cached_property
    def _record(self) -> TransformRecord | None:
        """That of every chunk in a batch. A known header may be of a chunk that was not mixed."""
        if not self._options.mixes:
            return None
        layout = Layout(self._keys, self._values, self._whole.attributes)
        return self._coder.header(layout, self._options).transform

    def _alone(self, start: int, room: Room) -> Bytes | None:
        cache, slots, row = self._cache, self._slots, start - self._whole.start
        rows = slice(row, row + self._size)
        view = copy.copy(cache)  # This skips the constructor's checks, which compression repeats.
        view.start, view.metadata = start, {} if start else cache.metadata
        view.states = {}
        view.exact_rows = cache.exact_rows_within(row, rows.stop, self._whole.tokens)
        if slots is not None:  # Pages stay whole, since the slots pick the rows.
            return compress_whole(view, self._options, room, cut_slots(slots, row, rows.stop))
        view.keys = [keys[..., rows, :] for keys in cache.keys]
        if cache.values is not None:
            view.values = [None if each is None else each[..., rows, :] for each in cache.values]
        return compress_whole(view, self._options, room)
