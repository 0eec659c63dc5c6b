"""TKV2 decoding on a GPU: uploads, checksums and launches. batching.py has their arithmetic."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from kvcodec.coding.decoder import CudaDecoder, Destination
from kvcodec.coding.options import DecodingOptions
from kvcodec.coding.placement import slot_map
from kvcodec.container.pieces import needed_pieces, piece_sizes, require_checksums, verify_pieces
from kvcodec.container.selection import Selection
from kvcodec.runtime import cuda
from kvcodec.runtime.arrays import Integers, Records
from kvcodec.runtime.device import CHECKSUM_THREADS, copy_stream, on_device
from kvcodec.runtime.native import new_struct
from kvcodec.runtime.threads import Progress, made_once
from kvcodec.tkv2 import family
from kvcodec.tkv2.batching import Upload, copies_of, cut_uploads, decoding_grid, is_one_upload
from kvcodec.tkv2.decoding import decoding_jobs

if TYPE_CHECKING:
    import torch

UPLOAD_BUFFERS = 3  # one is being decoded, one is being filled, and one keeps the bus busy


@made_once
def _family_on(device: str, lossless: bool) -> "torch.Tensor":
    return on_device(device, family.decoding_table(lossless))


class CudaTileDecoder(CudaDecoder):
    """A reusable decoder keeps all its bytes on the GPU, and decodes them in one launch.

    Otherwise large bytes pass through a ring of buffers, in up to `max_uploads` parts, so that
    each upload overlaps the decoding of the one before it.
    """

    def __init__(self, selection: Selection, options: DecodingOptions, max_uploads: int) -> None:
        device, verify, self._reusable = options.device, options.verify, options.reusable
        super().__init__(device, len(selection.arrays))
        decoding, needed = decoding_jobs(selection), needed_pieces(selection)
        self._jobs, self._lossless, sizes = decoding.jobs, decoding.lossless, piece_sizes(selection)
        offsets = decoding.offsets_for(sizes)
        self._sources = [selection.containers[run.chunk].address(run.first) for run in needed.runs]
        self._run_offsets = offsets[needed.run_starts].tolist()
        size, raw_size = self._run_offsets[-1], selection.result(None).nbytes
        if is_whole := is_one_upload(size, raw_size, verify=verify, reusable=self._reusable):
            self._uploads = [Upload(0, len(self._jobs.table), start=0, end=size)]
        else:
            self._uploads = cut_uploads(offsets[decoding.tables], size, max_uploads)
            if verify:
                verify_pieces(selection, options.threads)
        room = max(upload.end - upload.start for upload in self._uploads)
        self._ring = [self.allocate(room).data_ptr() for _ in self._uploads[:UPLOAD_BUFFERS]]
        self._arrivals: list[torch.cuda.Event] = []  # one for each upload on the copy stream
        if is_whole:
            self._copy(0, self.stream.cuda_stream)
        else:
            self._copying = copy_stream(device, "upload")
            self._copying.wait_stream(self.stream)
            self.lend_to(self._copying)
            self._send(0)  # the others wait, or the small tables would queue up behind them

        jobs, pairs = self.upload([decoding.table_for(offsets, sizes), self._jobs.pairs])
        self._work = {
            "jobs": jobs,
            "pairs": pairs,
            "family": _family_on(device, self._lossless).data_ptr(),
            "setting": {"lossless": self._lossless},
        }
        self._kernel = cuda.kernel(device, "tkv2/decode.cu", "tkv2_decode", self.defines)
        if len(self._uploads) > UPLOAD_BUFFERS:
            self._fill_ring()  # The bus stays busy while the destinations are checked.
        if verify and is_whole and size:
            require_checksums(selection, self._checksums(offsets[:-1], sizes))
        elif self._reusable:
            self.wait()  # the caller may now change or free its bytes

    def _copy(self, index: int, stream: int) -> None:
        buffer = self._ring[index % UPLOAD_BUFFERS]
        for run, source, target, size in copies_of(self._uploads[index], self._run_offsets):
            cuda.copy(self.device, buffer + target, self._sources[run] + source, size, stream)

    def _send(self, index: int) -> None:
        self._copy(index, self._copying.cuda_stream)
        self._arrivals.append(self._copying.record_event())

    def _fill_ring(self) -> None:
        for index in range(max(len(self._arrivals), 1), len(self._ring)):
            self._send(index)

    def _checksums(self, offsets: Integers, sizes: Integers) -> Records:
        """The kernel takes each piece's offset and size, and puts its checksum over the size."""
        pieces = on_device(self.device, np.stack([offsets, sizes], 1))
        addresses = np.array([[self._ring[0]], [pieces.data_ptr()]], np.uint64)
        kernel = cuda.kernel(self.device, "common/checksums.cu", "checksums")
        kernel.launch(cuda.Grid(len(sizes), CHECKSUM_THREADS), self.enter_stream(), *addresses)
        return pieces.cpu().numpy().view(np.uint64)[1::2]

    def run(self, destination: Destination, progress: Progress | None = None) -> None:
        for _ in self._launches(destination):
            pass

    def stages(self, destination: Destination) -> Iterator[int]:
        """Queues an upload's jobs at a time, and yields how many leading arrays are then done."""
        for end_job in self._launches(destination):
            yield int(self._jobs.table["place"][end_job:].min(initial=len(destination.places)))

    def _launches(self, destination: Destination) -> Iterator[int]:
        stream = self.enter_stream() if self._reusable else self.stream.cuda_stream
        gpu, table_bytes = cuda.gpu(self.device), family.decoding_table(self._lossless).nbytes
        places, slots, decode_only = destination
        work = self._work | {"slots": slot_map(slots), "decode_only": decode_only}
        self._fill_ring()
        for index, (first_job, end_job, start, _) in enumerate(self._uploads):
            first_tile, end_tile = (int(self._jobs.first_tiles[j]) for j in (first_job, end_job))
            if first_tile == end_tile:
                continue
            launch = new_struct(
                "Tkv2Launch",
                work=work | {"bytes": self._ring[index % UPLOAD_BUFFERS] - start},
                first_job=first_job,
                end_job=end_job,
                first_tile=first_tile,
                end_tile=end_tile,
                status=self.status_address,
            )
            if self._arrivals:
                self.stream.wait_event(self._arrivals[index])
            grid = decoding_grid(end_tile - first_tile, table_bytes, gpu)
            self.launch_for(places, self._kernel, grid, stream, launch)
            if index + UPLOAD_BUFFERS < len(self._uploads):
                self._copying.wait_stream(self.stream)
                self._send(index + UPLOAD_BUFFERS)
            yield end_job
