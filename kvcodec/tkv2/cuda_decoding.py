"""TKV2 decoding on a GPU: uploads, checksums and launches."""

from bisect import bisect_right
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from kvcodec.coding.decoder import CudaDecoder
from kvcodec.coding.placement import Slots, slot_map
from kvcodec.container.selection import Selection
from kvcodec.runtime import cuda
from kvcodec.runtime.arrays import Records
from kvcodec.runtime.device import CHECKSUM_THREADS, copy_stream, on_device
from kvcodec.runtime.threads import Progress, made_once
from kvcodec.tkv2 import family
from kvcodec.tkv2.jobs import LAUNCH, WORK
from kvcodec.tkv2.reading import Reading

_WARP_BYTES = 1024 + 32 * 8  # of shared memory: a ring of words, and row addresses
_BUFFERS = 3
# The last fields of a Tkv2Work, which a decoder leaves null.
_ENCODERS_FIELDS = (0,) * list(WORK.fields or ())[::-1].index("setting")
_LEAST_WINDOW_BYTES = 12 << 20
_HELD_SHARE = 0.25  # of the raw size; more bytes than that are checked on the host


class _Window(NamedTuple):
    """Jobs, and the bytes that they need."""

    first_job: int
    end_job: int
    start: int
    end: int


@made_once
def _family_on(device: str, lossless: bool) -> Any:
    return on_device(device, family.decoding_table(lossless))


class CudaTiles(CudaDecoder):
    """A lasting plan keeps all its bytes on the GPU, and decodes in one launch.

    Otherwise they pass through a few buffers, in up to `windows` parts, so that uploads overlap
    decoding.
    """

    def __init__(
        self,
        selection: Selection,
        device: str,
        verify: bool,
        threads: int,
        lasting: bool,
        windows: int,
    ) -> None:
        super().__init__(device, len(selection.extent.indices))
        self._lasting = lasting
        self._reading = reading = Reading(selection)
        self._sources = [
            selection.containers[chunk].address(first) for chunk, first, _ in reading.runs
        ]
        self._run_offsets = reading.offsets[reading.run_starts].tolist()
        size = self._run_offsets[-1]
        # Checksums precede all writes, so checking them here means holding everything.
        whole = lasting or size < 2 * _LEAST_WINDOW_BYTES
        whole = whole or (verify and size <= _HELD_SHARE * selection.extent.nbytes)
        self._windows = (
            [_Window(0, len(reading.jobs.table), 0, size)] if whole else self._cut(size, windows)
        )
        if verify and not whole:
            selection.verify(threads)
        room = max(window.end - window.start for window in self._windows)
        self._rooms = [self.allocate(room).data_ptr() for _ in self._windows[:_BUFFERS]]
        self._arrived: list[Any] = []
        if whole:
            self._copy(0, self.stream.cuda_stream)
        else:
            self._copying = copy_stream(device)
            self._copying.wait_stream(self.stream)
            self.lend_to(self._copying)
            self._send(0)  # the others wait, or the small tables would queue up behind them

        jobs, pairs = self.upload([reading.job_table(reading.offsets), reading.jobs.pairs])
        self._addresses = jobs, pairs, _family_on(device, reading.lossless).data_ptr()
        self._kernel = cuda.kernel(device, "tkv2/decode.cu", "tkv2_decode", self.defines)
        if len(self._windows) > _BUFFERS:  # the bus stays busy while the caller finds destinations
            self._fill_rooms()
        if verify and whole and size:
            selection.require_checksums(self._checksums())
        elif lasting:
            self.wait()  # the caller may now change or free its bytes

    def _cut(self, size: int, windows: int) -> list[_Window]:
        """Between arrays, since each job needs its array's table."""
        starts = self._reading.offsets[self._reading.tables]
        wanted = np.arange(0, size, max(-(-size // windows), _LEAST_WINDOW_BYTES))
        cuts = sorted({*np.searchsorted(starts, wanted).tolist(), len(starts)})
        bounds = [*starts[cuts[:-1]].tolist(), size]
        return list(map(_Window, cuts, cuts[1:], bounds, bounds[1:]))

    def _copy(self, index: int, stream: int) -> None:
        window, offsets = self._windows[index], self._run_offsets
        target = self._rooms[index % _BUFFERS] - window.start
        for run in range(bisect_right(offsets, window.start) - 1, len(self._sources)):
            start, end = max(offsets[run], window.start), min(offsets[run + 1], window.end)
            if start >= end:
                break
            source = self._sources[run] + start - offsets[run]
            cuda.copy(self.device, target + start, source, end - start, stream)

    def _send(self, index: int) -> None:
        self._copy(index, self._copying.cuda_stream)
        self._arrived.append(self._copying.record_event())

    def _fill_rooms(self) -> None:
        for index in range(max(len(self._arrived), 1), len(self._rooms)):
            self._send(index)

    def _checksums(self) -> Records:
        reading = self._reading
        spans = on_device(self.device, np.stack([reading.offsets[:-1], reading.sizes], 1))
        arguments = np.array([[self._rooms[0]], [spans.data_ptr()]], np.uint64)
        kernel = cuda.kernel(self.device, "common/checksums.cu", "checksums")
        kernel.launch(len(reading.sizes), CHECKSUM_THREADS, 0, self.enter_stream(), *arguments)
        return spans.cpu().numpy().view(np.uint64)[1::2]

    def run(
        self, places: Records, slots: Slots | None, decode_only: bool, progress: Progress | None
    ) -> None:
        list(self.stages(places, slots, decode_only))

    def stages(self, places: Records, slots: Slots | None, decode_only: bool) -> Iterator[int]:
        """Queues a window at a time. After each, tells how many leading arrays are complete."""
        stream = self.enter_stream() if self._lasting else self.stream.cuda_stream
        gpu = cuda.gpu(self.device)
        table_bytes = family.decoding_table(self._reading.lossless).nbytes
        most_warps = min((gpu.shared_per_block - table_bytes) // _WARP_BYTES, 32)
        first_tiles = self._reading.jobs.first_tiles
        setting = (0, 0, self._reading.lossless)
        work = (*self._addresses, slot_map(slots), decode_only, setting, *_ENCODERS_FIELDS)
        self._fill_rooms()
        destinations = list(self.windows(places))
        for index, (first_job, end_job, start, _) in enumerate(self._windows):
            first_tile, end_tile = int(first_tiles[first_job]), int(first_tiles[end_job])
            blocks = min(end_tile - first_tile, gpu.processors)
            if not blocks:
                continue
            # At least a few warps, which load the tables sooner.
            warps = min(max(-(-(end_tile - first_tile) // blocks), 8), most_warps)
            if self._arrived:
                self.stream.wait_event(self._arrived[index])
            for first_place, window in destinations:
                ranges = (first_job, end_job, first_tile, end_tile, first_place)
                own = (self._rooms[index % _BUFFERS] - start, *work)
                launch = np.array([(own, *ranges, 0, self.status_address, 0, 0, 0, 0)], LAUNCH)
                shared = table_bytes + warps * _WARP_BYTES
                self._kernel.launch(blocks, 32 * warps, shared, stream, launch, window)
            if index + _BUFFERS < len(self._windows):
                self._copying.wait_stream(self.stream)
                self._send(index + _BUFFERS)
            yield int(self._reading.jobs.table["place"][end_job:].min(initial=len(places)))
