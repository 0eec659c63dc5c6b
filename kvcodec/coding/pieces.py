"""Brings the pieces that a decoder needs to its device, and has their checksums checked."""

import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from kvcodec.coding.options import DecodingOptions
from kvcodec.coding.uploads import Upload, copies_of, is_one_upload
from kvcodec.container.pieces import NeededPieces, StoredRun, require_checksums, verify_pieces
from kvcodec.container.selection import Selection
from kvcodec.runtime import cuda
from kvcodec.runtime.arrays import Bytes, Integers, Records
from kvcodec.runtime.device import CHECKSUM_THREADS, DeviceWork, copy_stream, on_device

if TYPE_CHECKING:
    import torch

PIECE_ALIGNMENT = 8
UPLOAD_BUFFERS = 3  # one is being decoded, one is being filled, and one keeps the bus busy


class HostPieces:
    """Leaves the pieces where they lie.

    Args:
        offsets: where each piece would start if they lay back to back, and lastly their size.

    Attributes:
        offsets: where each does start, counted from `base`.
    """

    gpu_bytes = 0

    def __init__(
        self,
        selection: Selection,
        needed: NeededPieces,
        offsets: Integers,
        options: DecodingOptions,
    ) -> None:
        if options.verify:
            verify_pieces(selection, needed, options.threads)
        self._runs = [_held(selection, run, options.reusable) for run in needed.runs]
        addresses = np.array([run.ctypes.data for run in self._runs], np.int64)
        self.base = int(addresses[0]) if self._runs else 0
        shifts = addresses - self.base - offsets[needed.run_starts[:-1]]
        self.offsets: Integers = offsets[:-1] + np.repeat(shifts, np.diff(needed.run_starts))

    def arrivals(self) -> Iterator[int]:
        """Does what `PieceUploads.arrivals` does. All pieces are there at once."""
        yield self.base


def _held(selection: Selection, run: StoredRun, reusable: bool) -> Bytes:
    """Returns the run's pieces; as a copy if they are misaligned, or could change under a plan."""
    stored = selection.containers[run.chunk]
    pieces = stored.pieces(run.first, run.end)
    is_misaligned = pieces.ctypes.data % PIECE_ALIGNMENT
    return pieces.copy() if is_misaligned or (reusable and not stored.frozen) else pieces


class PieceUploads:
    """Copies the pieces to a GPU, where they lie back to back.

    A reusable decoder keeps them all there. Otherwise large bytes pass through a ring of buffers,
    in parts, so that each upload overlaps the decoding of the one before it.
    The first copy starts at once. Upload the decoder's tables next, and then call `settle`.

    Args:
        offsets: where each piece starts, and lastly their size.
        cut: cuts the decoder's `jobs` into uploads, if there are to be several.
    """

    def __init__(
        self,
        gpu: DeviceWork,
        selection: Selection,
        needed: NeededPieces,
        offsets: Integers,
        cut: Callable[[], list[Upload]],
        jobs: int,
        options: DecodingOptions,
    ) -> None:
        # A decoder owns its uploads. A cycle would keep their buffers until the collector runs.
        self._gpu: DeviceWork = weakref.proxy(gpu)
        self._needed, self._offsets, self._options = needed, offsets, options
        self._sources = [selection.containers[run.chunk].address(run.first) for run in needed.runs]
        self._run_offsets = offsets[needed.run_starts].tolist()
        size, raw_size = self._run_offsets[-1], selection.result(None).nbytes
        if is_one_upload(size, raw_size, verify=options.verify, reusable=options.reusable):
            self.uploads = [Upload(0, jobs, start=0, end=size)]
        else:
            self.uploads = cut()
        self._is_whole = len(self.uploads) == 1
        if options.verify and not self._is_whole:
            verify_pieces(selection, needed, options.threads)
        room = max(upload.end - upload.start for upload in self.uploads)
        self._ring = [gpu.allocate(room).data_ptr() for _ in self.uploads[:UPLOAD_BUFFERS]]
        self.gpu_bytes = room * len(self._ring)
        self._arrived: list[torch.cuda.Event] = []  # one for each upload on the copy stream
        if self._is_whole:
            self._copy(0, gpu.stream.cuda_stream)
        else:
            self._copying = copy_stream(gpu.device, "upload")
            self._copying.wait_stream(gpu.stream)
            gpu.lend_to(self._copying)
            self._send(0)  # the others wait, or the small tables would queue up behind them

    def settle(self, selection: Selection) -> None:
        """Checks what was uploaded whole. After it, a reusable decoder needs the bytes no more."""
        if len(self.uploads) > UPLOAD_BUFFERS:
            self._fill_ring()  # The bus stays busy while the destinations are checked.
        if self._options.verify and self._is_whole and self._run_offsets[-1]:
            checksums = checksums_on_gpu(self._gpu, self._ring[0], self._offsets)
            require_checksums(selection, self._needed, checksums)
        elif self._options.reusable:
            self._gpu.wait()

    def arrivals(self) -> Iterator[int]:
        """For each upload, makes the stream wait for it, and yields where offset 0 would then lie.

        The work on an upload must be queued before the next is asked for.
        """
        for index, upload in enumerate(self.uploads):
            if self._arrived:
                self._gpu.stream.wait_event(self._arrived[index])
            yield self._ring[index % UPLOAD_BUFFERS] - upload.start
            self._fill_ring()
            if index + UPLOAD_BUFFERS < len(self.uploads):
                self._copying.wait_stream(self._gpu.stream)
                self._send(index + UPLOAD_BUFFERS)

    def _copy(self, index: int, stream: int) -> None:
        buffer = self._ring[index % UPLOAD_BUFFERS]
        with cuda.Current(self._gpu.device):
            for run, source, target, size in copies_of(self.uploads[index], self._run_offsets):
                cuda.copy(
                    self._gpu.device, buffer + target, self._sources[run] + source, size, stream
                )

    def _send(self, index: int) -> None:
        self._copy(index, self._copying.cuda_stream)
        self._arrived.append(self._copying.record_event())

    def _fill_ring(self) -> None:
        for index in range(max(len(self._arrived), 1), len(self._ring)):
            self._send(index)


def checksums_on_gpu(gpu: DeviceWork, address: int, offsets: Integers) -> Records:
    """Returns the checksums of the pieces between these offsets, once the work so far is done."""
    # The kernel takes each piece's offset and size, and puts its checksum over the size.
    sizes = np.diff(offsets)
    pieces = on_device(gpu.device, np.stack([offsets[:-1], sizes], 1))
    addresses = np.array([[address], [pieces.data_ptr()]], np.uint64)
    kernel = cuda.kernel(gpu.device, "common/checksums.cu", "checksums")
    kernel.launch(cuda.Grid(len(sizes), CHECKSUM_THREADS), gpu.enter_stream(), *addresses)
    return pieces.cpu().numpy().view(np.uint64)[1::2]
