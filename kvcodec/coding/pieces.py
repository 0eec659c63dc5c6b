"""Brings the pieces that a decoder needs to its device, and has their checksums checked."""

import weakref
from bisect import bisect_left
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from kvcodec.coding.checksums import checksums_on_gpu, last_checksums
from kvcodec.coding.options import DecodingOptions
from kvcodec.coding.uploads import (
    Upload,
    buffers_for,
    copies_of,
    count_within,
    gpu_checked_bytes,
    held_bytes,
    is_one_upload,
    with_leading_joined,
)
from kvcodec.container.pieces import NeededPieces, StoredRun, require_checksums, verify_pieces
from kvcodec.container.selection import Selection
from kvcodec.errors import KVCodecError
from kvcodec.runtime import cuda, staging
from kvcodec.runtime.arithmetic import round_up
from kvcodec.runtime.arrays import Bytes, Integers, Records
from kvcodec.runtime.device import DeviceWork, copy_stream

if TYPE_CHECKING:
    import torch

PIECE_ALIGNMENT = 8
_WIDEST_LOAD = 16  # A decoder may read all of the aligned 16 bytes around one that it needs.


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
    in parts, so that each upload overlaps the decoding of the one before it. If their checksums are
    to be checked, the ring holds as many as it may, and mostly all.

    The bus is kept busy while the decoder is set up, in this order: make this object, call `start`,
    upload the decoder's tables, and call `settle`.
    """

    def __init__(
        self, gpu: DeviceWork, selection: Selection, needed: NeededPieces, options: DecodingOptions
    ) -> None:
        # A decoder owns its uploads. A cycle would keep their buffers until the collector runs.
        self._gpu: DeviceWork = weakref.proxy(gpu)
        self._needed, self._options = needed, options
        self._sources, self._run_offsets = [], [0]
        for chunk, first, end in needed.runs:
            stored = selection.containers[chunk]
            self._sources.append(stored.address(first))
            run_size = stored.bounds[end] - stored.bounds[first]
            self._run_offsets.append(self._run_offsets[-1] + run_size)
        size, raw_size = self._run_offsets[-1], selection.result(None).nbytes
        self._is_one = is_one_upload(size, reusable=options.reusable)
        self._held = held_bytes(raw_size, options.gpu_bytes) if options.verify else 0
        self._sent_ahead = 0  # how many of the first bytes are on their way before `start`
        if not self._is_one and size <= self._held:
            try:
                self._allocate(size)
            except KVCodecError:  # The GPU is short of memory, so the host checks more.
                self._held = 0
                return
            self._sent_ahead = gpu_checked_bytes(size)
            self._copy(self._between(0, self._sent_ahead, self._address), gpu.stream)

    def start(self, offsets: Integers, cut: Callable[[], list[Upload]], jobs: int) -> None:
        """Sets `uploads`, and sends the first.

        Args:
            offsets: where each piece starts, and lastly their size.
            cut: cuts the decoder's `jobs` into uploads, if there are to be several.
        """
        gpu, size, self._offsets = self._gpu, self._run_offsets[-1], offsets
        self.uploads = [Upload(0, jobs, start=0, end=size)] if self._is_one or not jobs else cut()
        self._for_gpu = count_within(self.uploads, gpu_checked_bytes(size))
        if self._sent_ahead:
            self.uploads, self._for_gpu = with_leading_joined(self.uploads, self._for_gpu), 1
        try:
            self._make_ring(self._held)
        except KVCodecError:
            self._make_ring(held=0)
        self._arrived: list[torch.cuda.Event] = []  # one for each of several uploads
        self._copy(self._transfers(0), gpu.stream)
        if len(self.uploads) > 1:
            # The others are not sent yet, or the small tables would queue up behind them.
            self._copying = copy_stream(gpu.device, "upload")
            self._arrived.append(gpu.stream.record_event())
            self._copying.wait_event(self._arrived[0])
            gpu.lend_to(self._copying)

    def settle(self, selection: Selection) -> None:
        """Checks the checksums. After it, a reusable decoder needs the bytes no more."""
        gpu, needed, offsets = self._gpu, self._needed, self._offsets
        if len(self.uploads) > 1:
            self._send_up_to(len(self._ring))  # The bus stays busy while the host goes on.
        if not self._options.verify or not self._run_offsets[-1]:
            if self._options.reusable:
                gpu.wait()
            return
        if len(self.uploads) > 1 and all(stored.is_on_host for stored in selection.containers):
            require_checksums(selection, needed, self._checksums_in_transit())
        elif len(self._ring) == len(self.uploads):
            if self._arrived:
                gpu.stream.wait_event(self._arrived[-1])
            found = checksums_on_gpu(gpu, self._base(0) + offsets[:-1], np.diff(offsets))
            require_checksums(selection, needed, found)
        else:
            verify_pieces(selection, needed, self._options.threads)

    def join_arrived(self) -> None:
        """Makes one upload of the leading ones that have arrived, if they lie back to back."""
        if len(self._ring) < len(self.uploads):
            return
        if (count := self._count_arrived()) > 1:
            self.uploads = with_leading_joined(self.uploads, count)
            del self._ring[1:count], self._arrived[: count - 1]

    def arrivals(self) -> Iterator[int]:
        """For each upload, makes the stream wait for it, and yields where offset 0 would then lie.

        The work on an upload must be queued before the next is asked for.
        """
        for index in range(len(self.uploads)):
            if self._arrived:
                self._gpu.stream.wait_event(self._arrived[index])
            yield self._base(index)
            if index + len(self._ring) < len(self.uploads):
                self._copying.wait_stream(self._gpu.stream)
                self._send_up_to(index + len(self._ring) + 1)

    def _allocate(self, size: int) -> None:
        self._address = self._gpu.allocate(round_up(size, _WIDEST_LOAD)).data_ptr()
        self.gpu_bytes = size

    def _make_ring(self, held: int) -> None:
        self._ring, size = buffers_for(self.uploads, held)
        if not self._sent_ahead:  # or else there is room for all of them already
            self._allocate(size)

    def _base(self, index: int) -> int:
        return self._address + self._ring[index % len(self._ring)] - self.uploads[index].start

    def _transfers(self, index: int) -> list[staging.Transfer]:
        upload = self.uploads[index]
        return self._between(max(upload.start, self._sent_ahead), upload.end, self._base(index))

    def _between(self, start: int, end: int, base: int) -> list[staging.Transfer]:
        """Returns the transfers of bytes `[start, end)`, such that byte 0 would lie at `base`."""
        return [
            staging.Transfer(base + start + target, self._sources[run] + source, size)
            for run, source, target, size in copies_of(start, end, self._run_offsets)
        ]

    def _copy(self, transfers: list[staging.Transfer], stream: "torch.cuda.Stream") -> None:
        device, threads = self._gpu.device, self._options.threads
        staging.copy(device, transfers, stream.cuda_stream, threads, to_gpu=True)

    def _send_up_to(self, end: int) -> None:
        """Starts the uploads before number `end` that have not been started yet."""
        indices = range(len(self._arrived), end)
        if len(indices) > 1 and cuda.is_pageable(self._gpu.device, self._sources[0]):
            # The host copies these itself, and its threads are to be started only once.
            self._copy([each for i in indices for each in self._transfers(i)], self._copying)
            self._arrived += [self._copying.record_event()] * len(indices)
            return
        for index in indices:
            self._copy(self._transfers(index), self._copying)
            self._arrived.append(self._copying.record_event())

    def _count_arrived(self) -> int:
        """Counts the uploads that have arrived. They do so in order."""
        return bisect_left(self._arrived, True, key=lambda event: not event.query())

    def _checksums_in_transit(self) -> Records:
        offsets, held = self._offsets, range(len(self._ring))
        # The number of each held upload's first piece, and of the piece after them.
        firsts = offsets.searchsorted([0, *(self.uploads[index].end for index in held)]).tolist()
        shifts = np.array(self._sources) - self._run_offsets[:-1]
        on_host = offsets[:-1] + np.repeat(shifts, np.diff(self._needed.run_starts))
        last = last_checksums(
            on_host,
            offsets,
            firsts[-1],
            lambda: firsts[min(max(self._count_arrived(), self._for_gpu), len(held))],
            self._options.threads,
        )
        count = len(on_host) - len(last)
        bases = np.repeat([self._base(index) for index in held], np.diff(firsts))
        self._gpu.stream.wait_event(self._arrived[bisect_left(firsts, count) - 1])
        first = checksums_on_gpu(
            self._gpu, bases[:count] + offsets[:count], np.diff(offsets)[:count]
        )
        return np.concatenate([first, last])
