"""TKV2 encoding of many chunks of one cache on a GPU, each into the pieces of a .kvc of its own.

A batch of chunks takes one launch of each kernel. All batches use the same buffers and the same
job table, in which only the positions change.
"""

from collections.abc import Generator, Sequence

import numpy as np

from kvcodec.coding.rate import DEFAULT_SETTING, Setting
from kvcodec.coding.sources import Source
from kvcodec.container import Run
from kvcodec.runtime.arrays import Floats, Records
from kvcodec.runtime.device import DeviceBytes, Download
from kvcodec.runtime.native import fill
from kvcodec.tkv2.cuda_encoding import CudaStages
from kvcodec.tkv2.encoding import SUMMARY, Mode, setting_fields
from kvcodec.tkv2.stored import outgrown


class CudaChunkEncoding(CudaStages):
    """The `sources` hold the whole cache, whose first position is `origin`.

    Their layouts describe one chunk, and `mode.chunks` is the number of chunks in a batch.
    """

    def __init__(self, sources: Sequence[Source], mode: Mode, device: str, origin: int) -> None:
        super().__init__(sources, mode, device)
        self._origin, self._chunks = origin, mode.chunks
        self._jobs_each = len(self.jobs.table) // mode.chunks
        self._table = self._gpu.allocate(self.jobs.table.nbytes)
        setting = setting_fields(DEFAULT_SETTING)
        fill(self._launch["work"], jobs=self._table.data_ptr(), setting=setting)

    def batches(
        self, starts: Sequence[int], setting: Setting, room: int
    ) -> Generator[list[Run | None], None, None]:
        """Codes the chunks at these positions, as `Coder.chunk_batches` describes."""
        gpu, size = self._gpu, self._chunks
        fill(self._launch["work"], setting=setting_fields(setting))
        buffers = self._batch_buffers([(0, len(self.jobs.table))], room)
        batches = [starts[first : first + size] for first in range(0, len(starts), size)]
        try:
            self._encode(batches[0])
            for batch, following in zip(batches, [*batches[1:], None], strict=True):
                jobs = len(batch) * self._jobs_each
                self._start("pack", 0, jobs)
                summaries = self._fetch("summaries")
                if following:  # it runs while this batch is copied out
                    self._encode(following)
                peaks = summaries.result().view(SUMMARY)["peak"]  # `pack` is then done too.
                index = buffers["index"].numpy().view(np.uint64)[: 1 + 2 * jobs]
                self.require_slots(index.view(np.uint32))
                yield self._runs(DeviceBytes(buffers["packed"], 0, gpu.stream), index, peaks)
        finally:
            self.wait()  # The caller may reuse the cache, even after an early end.

    def measure(self, starts: Sequence[int]) -> None:
        """Queues the first two stages for the chunks at these positions."""
        table = self.jobs_at(starts, self._origin)
        self._gpu.overwrite(self._table, table)
        for stage in ("measure", "tabulate"):
            self._start(stage, 0, len(table))

    def fetch_status(self) -> Download:
        return self._gpu.fetch(self._gpu.status)

    def wait(self) -> None:
        self._gpu.stream.synchronize()

    def _encode(self, starts: Sequence[int]) -> None:
        self.measure(starts)
        self._start("encode", 0, len(starts) * self._jobs_each)

    def _runs(self, packed: DeviceBytes, index: Records, peaks: Floats) -> list[Run | None]:
        """Cuts a batch into its chunks, and leaves out those that need more than one attempt."""
        sizes, checksums = index[1:].reshape(-1, 2).T
        is_unfit = (sizes == 0) | outgrown(sizes.astype(np.int64), self.jobs, first_job=0)
        sizes, checksums = (each.reshape(-1, self._jobs_each) for each in (sizes, checksums))
        is_unfit = is_unfit.reshape(sizes.shape).any(1)
        if not self.lossless:
            is_unfit |= ~np.isfinite(peaks.reshape(self._chunks, -1)[: len(sizes)]).all(1)
        # The pieces after a tile that did not fit lie where the sizes do not tell.
        is_unfit |= np.logical_or.accumulate((sizes == 0).any(1))
        runs: list[Run | None] = []
        offset = 0
        for unfit, own, sums in zip(is_unfit, sizes.tolist(), checksums.tolist(), strict=True):
            data = packed._replace(size=sum(own), offset=offset)
            runs.append(None if unfit else Run(data, own, sums))
            offset += data.size
        return runs
