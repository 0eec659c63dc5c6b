"""Decodes mixed blocks, a batch at a time.

A batch's bases are decoded and built first. Then, for each group of layers, the tiles are decoded,
the mix is undone, and the rows are stored. A profile's subclass puts its products in between.
"""

from functools import partial

import numpy as np

from kvcodec.coding.decoder import Decoder, Destination
from kvcodec.coding.options import DecodingOptions
from kvcodec.coding.pieces import HostPieces, PieceUploads
from kvcodec.coding.placement import slot_map
from kvcodec.coding.uploads import Upload, cut_uploads, held_bytes
from kvcodec.container.pieces import piece_sizes
from kvcodec.container.selection import Selection
from kvcodec.container.transforms import MixRecord
from kvcodec.layout import Layout
from kvcodec.mixing.cpu import CpuStages
from kvcodec.mixing.selecting import selected
from kvcodec.mixing.stages import Batch, BatchRoom, Matrix, Stages
from kvcodec.mixing.tables import BLOCK, REFLECTORS, STRIP, groups_of
from kvcodec.runtime.arithmetic import even_share
from kvcodec.runtime.arrays import Integers, Records, address_of
from kvcodec.runtime.device import DeviceWork
from kvcodec.runtime.native import copied, fill, lib, new_struct, struct_dtype
from kvcodec.runtime.threads import Progress
from kvcodec.tkv2 import family
from kvcodec.tkv2.cuda_decoding import family_on
from kvcodec.tkv2.decoding import checked_offsets

# On a GPU, each of the two matrices holds this share of the selected values, within these bounds.
_GPU_SHARE, _MIN_GPU_VALUES, _MAX_GPU_VALUES = 1 / 8, 1 << 23, 1 << 26
_THREAD_VALUES = 1 << 19  # On the CPU, so many for each thread, which then stay near the processor.
_MAX_UPLOADS = 11  # The last one's decoding overlaps nothing, but small ones leave a GPU idle.
_STAGES = (
    lib.MIX_DECODE_TILES,
    lib.MIX_BUILD_BASIS,
    lib.MIX_STORE,
    lib.MIX_BUILD_FACTORS,
    lib.MIX_UNMIX_AND_STORE,
)
# The tokens of a task of MIX_UNMIX_AND_STORE, and the reflectors of one of MIX_BUILD_FACTORS.
_FUSED_TOKENS = 32
_PIECE_BYTES = struct_dtype("MixPiece").itemsize


class BlockDecoder(Decoder):
    by_row = False  # as for a `Batch`

    def __init__(
        self, selection: Selection, options: DecodingOptions, profile: Layout | None = None
    ) -> None:
        self.chosen = chosen = selected(selection, profile)
        self.layers, self._reusable = chosen.layers, options.reusable
        sizes, each = piece_sizes(selection, chosen.needed), len(chosen.layers.table)
        offsets = checked_offsets(sizes, chosen.min_sizes)
        self._gpu: DeviceWork | None = None
        self._ranges = [range(len(chosen.blocks))]  # of the blocks in each upload
        self.stages: Stages
        self._pieces: HostPieces | PieceUploads
        if options.device == "cpu":
            self.stages = self._cpu = CpuStages(options.threads)
            self._pieces = HostPieces(selection, chosen.needed, offsets, options)
            offsets, table = self._pieces.offsets, family.decoding_table(False).ctypes.data
        else:
            from kvcodec.mixing.cuda import CudaStages

            self._gpu = gpu = DeviceWork(options.device, len(selection.arrays))
            self.stages = self._cuda = CudaStages(gpu, lasting=True)
            offsets, table = (
                self._upload(gpu, selection, offsets, options),
                family_on(options.device, False).data_ptr(),
            )
        self.is_fused = self.stages.can_fuse(self.layers, chosen.height)
        self._batch_blocks = 1
        self.groups: list[range] = []
        if len(chosen.blocks):
            budget = max(options.gpu_bytes - self._pieces.gpu_bytes, options.gpu_bytes // 2)
            self._batch_blocks = self._make_room(selection, max(map(len, self._ranges)), budget)
        self._room = BatchRoom(self.stages, self._batch_blocks)
        pieces = np.stack([offsets, sizes], 1)
        addresses = self.stages.upload(
            [chosen.blocks, self.layers.table, self.layers.pairs, pieces]
        )
        self.launch = new_struct(
            "MixLaunch",
            work={"pairs": addresses[2], "family": table},
            blocks=addresses[0],
            layers=addresses[1],
            pieces=addresses[3],
            block_pieces=each,
            height=chosen.height,
            tile_strips=MixRecord.of(selection.headers[0].transform).tile_strips,
        )
        if isinstance(self._pieces, PieceUploads) and self._gpu:
            self.launch["status"] = self._gpu.status_address
            for stage in _STAGES if options.reusable else ():
                self._cuda.kernel(stage)  # A CUDA graph cannot load one.
            self._pieces.settle(selection)

    def _upload(
        self, gpu: DeviceWork, selection: Selection, offsets: Integers, options: DecodingOptions
    ) -> Integers:
        """Starts the uploads. Returns where each piece lies, counted from its upload's base."""
        blocks, needed = len(self.chosen.blocks), self.chosen.needed
        block_offsets, size = offsets[: -1 : len(self.layers.table)], int(offsets[-1])
        options = options._replace(gpu_bytes=options.gpu_bytes // 2)  # The matrices need the rest.
        # Decoding takes about as long as the upload, so it gains little by starting just before
        # that ends, and large batches are faster.
        if options.verify and size <= held_bytes(selection.result(None).nbytes, options.gpu_bytes):
            cut = partial(cut_uploads, block_offsets, size, max_uploads=1)
        else:
            cut = partial(self._cut, block_offsets, size)
        self._pieces = pieces = PieceUploads(gpu, selection, needed, options)
        pieces.start(offsets, cut, blocks)
        self._ranges = [range(each.first_job, each.end_job) for each in pieces.uploads]
        return offsets[:-1]

    def _cut(self, block_offsets: Integers, size: int) -> list[Upload]:
        return cut_uploads(block_offsets, size, _MAX_UPLOADS)

    def _make_room(self, selection: Selection, most_blocks: int, budget: int) -> int:
        """Sets `groups`, and makes the matrices. Returns how many blocks a batch can have.

        On a GPU, the matrices are to take at most `budget` bytes.
        """
        chosen, stages = self.chosen, self.stages
        columns = STRIP * int(self.layers.table["strips"][1:].max())
        plane = chosen.height * columns
        if isinstance(stages, CpuStages):
            values = stages.threads * _THREAD_VALUES
        else:
            share = int(_GPU_SHARE * len(chosen.blocks) * self.layers.count * plane)
            values = min(
                max(share, _MIN_GPU_VALUES),
                _MAX_GPU_VALUES,
                budget // ((2 - self.is_fused) * stages.item),
            )
        # A basis takes room too, so narrow layers do not come in any number.
        blocks = min(max(values // max(self.layers.count * plane, BLOCK * BLOCK), 1), most_blocks)
        blocks = even_share(most_blocks, blocks)
        self.groups = groups_of(self.layers.count, max(values // (blocks * plane), 1))
        elements = blocks * chosen.height * stages.stride_for(len(self.groups[0]) * columns)
        self._coefficients = stages.elements(elements)
        if not self.is_fused:
            self.unmixed = stages.elements(elements)
        return blocks

    def run(self, destination: Destination, progress: Progress | None = None) -> None:
        if not len(self.chosen.blocks):
            return
        places, slots, decode_only = destination
        launch = fill(
            copied(self.launch), work={"slots": slot_map(slots), "decode_only": decode_only}
        )
        if self._gpu and self._reusable:
            self._cuda.stream = self._gpu.enter_stream()
        with self.stages.working():
            self._run(launch, places, progress)

    def _run(self, launch: Records, places: Records, progress: Progress | None) -> None:
        done, total = 0, len(self.groups) * len(self.chosen.blocks)
        for base, blocks in zip(self._pieces.arrivals(), self._ranges, strict=True):
            fill(launch, work={"bytes": base})
            for first in range(0, len(blocks), self._batch_blocks):
                own = blocks[first : first + self._batch_blocks]
                batch = Batch(self.stages, self._room, self.layers, launch, own, by_row=self.by_row)
                batch.launch["pieces"] += own.start * len(self.layers.table) * _PIECE_BYTES
                for group in self.groups:
                    self._restore(batch, group, places)
                    done += batch.count
                    if progress:
                        progress(done, total)

    def _restore(self, batch: Batch, group: range, places: Records) -> None:
        self.store(batch, group, self._coefficients_of(batch, group), places)

    def _coefficients_of(self, batch: Batch, group: range) -> Matrix:
        matrix = batch.matrix(self._coefficients, self.layers.columns(group))
        column = self.layers.table["coefficient_column"][group.start]
        self.decode_tiles(batch, group, batch.described(matrix, column))
        return matrix

    def decode_tiles(self, batch: Batch, group: range, target: dict[str, int]) -> None:
        """The first group brings the bases along, since a launch for them would take as long."""
        is_first = group.start == 1
        entries = range(group.stop) if is_first else group
        batch.run(lib.MIX_DECODE_TILES, entries, batch.tiles(entries), target=target)
        if is_first and self.is_fused:
            units, bases = REFLECTORS // _FUSED_TOKENS, {"data": address_of(batch.bases)}
            batch.run(lib.MIX_BUILD_FACTORS, units=units, target=bases)
        elif is_first:
            self.stages.build_bases(batch)

    def store(self, batch: Batch, group: range, mixed: Matrix, places: Records) -> None:
        """Undoes the mix of a group's rows, and stores them."""
        column = self.layers.table["row_column"][group.start]
        if self.is_fused:
            batch.run(
                lib.MIX_UNMIX_AND_STORE,
                group,
                self.layers.lane_strips * BLOCK // _FUSED_TOKENS,
                places,
                task_tokens=_FUSED_TOKENS,
                source=batch.described(mixed, column),
                target={"data": address_of(batch.bases)},
            )
            return
        rows = batch.matrix(self.unmixed, mixed.shape[1])
        self.stages.mix(batch, mixed, rows, inverse=True)
        source = batch.described(rows, column)
        batch.run_on_rows(lib.MIX_STORE, group, places, source=source)

    def take_status(self) -> list[int]:
        return self._gpu.take_status() if self._gpu else self._cpu.take_status()


class BlockChecker(BlockDecoder):
    """Decodes every tile and checks the notes, which needs no profile. It stores nothing."""

    def _restore(self, batch: Batch, group: range, places: Records) -> None:
        self._coefficients_of(batch, group)
