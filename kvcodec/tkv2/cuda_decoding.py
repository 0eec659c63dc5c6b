"""TKV2 decoding on a GPU: a launch for each upload."""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from kvcodec.coding.decoder import CudaDecoder, Destination
from kvcodec.coding.options import DecodingOptions
from kvcodec.coding.pieces import PieceUploads
from kvcodec.coding.placement import slot_map
from kvcodec.coding.uploads import cut_uploads
from kvcodec.container.pieces import needed_pieces, piece_sizes
from kvcodec.container.selection import Selection
from kvcodec.runtime import cuda
from kvcodec.runtime.device import on_device
from kvcodec.runtime.native import new_struct
from kvcodec.runtime.threads import Progress, made_once
from kvcodec.tkv2 import family
from kvcodec.tkv2.batching import decoding_grid, window_bytes
from kvcodec.tkv2.decoding import checked_offsets, decoding_jobs

if TYPE_CHECKING:
    import torch


@made_once
def family_on(device: str, lossless: bool) -> "torch.Tensor":
    return on_device(device, family.cuda_decoding_table(lossless))


class CudaTileDecoder(CudaDecoder):
    def __init__(self, selection: Selection, options: DecodingOptions, max_uploads: int) -> None:
        super().__init__(options.device, len(selection.arrays))
        decoding, needed = decoding_jobs(selection), needed_pieces(selection)
        self._pieces = PieceUploads(self, selection, needed, options)
        self._jobs, self._lossless = decoding.jobs, decoding.lossless
        self._reusable, sizes = options.reusable, piece_sizes(selection, needed)
        offsets = checked_offsets(sizes, decoding.min_sizes)
        cut = partial(cut_uploads, offsets[decoding.tables], int(offsets[-1]), max_uploads)
        self._pieces.start(offsets, cut, len(decoding.tables))
        jobs, pairs = self.upload([decoding.table_for(offsets, sizes), self._jobs.pairs])
        self._work = {
            "jobs": jobs,
            "pairs": pairs,
            "family": family_on(self.device, self._lossless).data_ptr(),
            "setting": {"lossless": self._lossless},
        }
        self._table_bytes = family.decoding_table(self._lossless).nbytes
        self._window = window_bytes(self._table_bytes, cuda.gpu(self.device))
        defines = (*self.defines, f"WINDOW_BYTES={self._window}")
        self._kernel = cuda.kernel(self.device, "tkv2/decode.cu", "tkv2_decode", defines)
        self._pieces.settle(selection)
        if options.verify:  # Most uploads have arrived by now, and one launch beats many.
            self._pieces.join_arrived()

    def run(self, destination: Destination, progress: Progress | None = None) -> None:
        for _ in self._launches(destination):
            pass

    def stages(self, destination: Destination) -> Iterator[int]:
        """Queues an upload's jobs at a time, and yields how many leading arrays are then done."""
        for end_job in self._launches(destination):
            yield int(self._jobs.table["place"][end_job:].min(initial=len(destination.places)))

    def _launches(self, destination: Destination) -> Iterator[int]:
        stream = self.enter_stream() if self._reusable else self.stream.cuda_stream
        gpu = cuda.gpu(self.device)
        places, slots, decode_only = destination
        work = self._work | {"slots": slot_map(slots), "decode_only": decode_only}
        uploads = zip(self._pieces.arrivals(), self._pieces.uploads, strict=True)
        for base, (first_job, end_job, _, _) in uploads:
            first_tile, end_tile = (int(self._jobs.first_tiles[j]) for j in (first_job, end_job))
            if first_tile == end_tile:
                continue
            launch = new_struct(
                "Tkv2Launch",
                work=work | {"bytes": base},
                first_job=first_job,
                end_job=end_job,
                first_tile=first_tile,
                end_tile=end_tile,
                status=self.status_address,
            )
            grid = decoding_grid(end_tile - first_tile, self._table_bytes, gpu, self._window)
            self.launch_for(places, self._kernel, grid, stream, launch)
            yield end_job
