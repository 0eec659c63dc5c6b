"""Decodes a .kvc of version 1 that has a profile, in which the tokens are not mixed.

TKV2 decodes the coefficients straight into each layer's inputs (prediction.py), and the products
give its features. A last kernel scales those, adds the mean, applies RoPE and stores them.
"""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from kvcodec.coding.decoder import Decoder, Destination
from kvcodec.coding.options import DecodingOptions
from kvcodec.coding.placement import nowhere, slot_map
from kvcodec.container import Header
from kvcodec.container.selection import Selection, derived
from kvcodec.container.spans import Spans
from kvcodec.container.transforms import FIRST_POSITION, ProfileRecord
from kvcodec.errors import KVCodecError, damaged
from kvcodec.layout import MAX_TOKENS, Layout
from kvcodec.mixing.stages import Matrix, as_matrix
from kvcodec.profile.prediction import LayerRows, rows_width
from kvcodec.runtime import cuda
from kvcodec.runtime.arrays import Floats, Integers, Records, dtype_code
from kvcodec.runtime.device import DeviceWork
from kvcodec.runtime.native import fill, lib, new_struct, pointer
from kvcodec.runtime.threads import Progress
from kvcodec.tkv2 import coder as tkv2
from kvcodec.tkv2.cpu import CpuTileDecoder, chosen_path
from kvcodec.tkv2.jobs import BLOCK, Jobs, make_jobs

if TYPE_CHECKING:  # a profile makes its coder
    from kvcodec.profile.profile import Profile

# A group is the layers whose features are made before any is stored.
_GROUP_LAYERS, _GROUP_BYTES = 8, 256 << 20
_PADDED_AXES = 8  # a layer's count of axes is a multiple of this
_MAX_UPLOADS = 2  # the second upload hides behind the first one's products


class _RowJobs(NamedTuple):
    """What the kernel that stores the rows needs, as far as it follows from the headers."""

    jobs: Jobs  # one for each selected array, by layer
    layers: list[int]  # the layer of each job
    axes: Integers  # [chunks, layers that are needed]: how many coefficients there are
    steps: Floats  # the step of each selected token


@derived
def _row_jobs(selection: Selection, own: Layout) -> _RowJobs:
    """`own` is the profile's layout, whose RoPE its matrices were made for."""
    t0, t1, headers = selection.t0, selection.t1, selection.headers
    records = [h.transform for h in headers if isinstance(h.transform, ProfileRecord)]
    axes = np.array([record.axes for record in records])[:, : max(selection.layers) + 1]
    indices = sorted(selection.indices) if t0 < t1 else []
    arrays = [selection.whole.arrays[i]._replace(rope=own.arrays[i].rope) for i in indices]
    spans = Spans.whole(arrays, piece_tokens=MAX_TOKENS)  # one job for each array
    fill(spans.table, t0=t0, t1=t1, place=np.argsort(selection.indices)[: len(indices)])
    jobs = make_jobs(spans, with_tables=False, rotate=True)
    columns = np.cumsum([0] + [array.heads * array.dim for array in own.arrays])
    jobs.table["first_channel"] = columns[indices]
    ends = np.cumsum([header.layout.tokens for header in headers]).clip(t0, t1)
    steps = np.repeat(np.array([r.step for r in records], np.float32), np.diff(ends, prepend=t0))
    return _RowJobs(jobs, [array.layer for array in arrays], axes, steps)


def product_bytes(profile: "Profile", header: Header) -> int:
    """Returns the most that the fp16 inputs and features of one chunk take."""
    axes = sum(array.dim for array in header.coded.layout.arrays)
    rows = header.layout.arrays[0].sequences * header.layout.tokens
    features = rows_width(profile, max(_GROUP_LAYERS, profile.depth), len(profile.ranks))
    return 2 * rows * (sum(profile.ranks) + axes + features)


class UnmixedDecoder(Decoder):
    """The products are in fp16 on a GPU, and in f32 on the CPU."""

    def __init__(self, profile: "Profile", selection: Selection, options: DecodingOptions) -> None:
        self._profile, device, features = profile, options.device, np.diff(profile.columns)
        self._row_jobs = row_jobs = _row_jobs(selection, profile.layout)
        axes = row_jobs.axes.max(0)
        if (axes >= features[: len(axes)] + _PADDED_AXES).any():
            raise damaged("it has more axes than its profile")
        self._is_ragged = bool((row_jobs.axes != axes).any())
        self._tiles = tiles = tkv2.decoder(selection.coded(len(axes)), options, _MAX_UPLOADS)
        self._dtype = torch.float32 if device == "cpu" else torch.float16
        self._device = device
        profile.products(device)  # A run must not allocate.
        sequences, item = selection.arrays[0].sequences, self._dtype.itemsize
        count = sequences * selection.tokens

        ranks = np.array(profile.ranks[: len(axes)])
        widths = ranks + axes
        starts = count * (widths.cumsum() - widths)
        self._inputs = self._empty(count * int(widths.sum()))
        self._input_starts, self._input_widths = starts.tolist(), widths.tolist()
        self._coefficient_places = fill(
            nowhere(len(axes)),
            data=self._inputs.data_ptr() + item * (starts + ranks),
            head_stride=item * selection.tokens * widths,
            token_stride=item * widths,
            channel_stride=item,
            heads=sequences,
            shift=-selection.t0,
            dtype=dtype_code(self._dtype),
        )
        fitting = _GROUP_BYTES // max(count * int(features.max()) * item, 1)
        self._group = max(min(fitting, _GROUP_LAYERS), profile.depth)
        width = rows_width(profile, self._group, len(axes))
        self._rows = self._empty(count * width).view(count, width)

        first_rows = _first_rows(selection, sequences * profile.columns[-1], options.verify)
        self._tables = [row_jobs.jobs.table, row_jobs.jobs.pairs, row_jobs.steps, first_rows]
        if isinstance(tiles, CpuTileDecoder):
            jobs, pairs, steps, first = (table.ctypes.data for table in self._tables)
        else:
            jobs, pairs, steps, first = tiles.upload(self._tables)
            self._gpu = DeviceWork(device, len(selection.arrays))
            self._kernel = cuda.kernel(device, "profile/rows.cu", "profile_rows", self._gpu.defines)
            if options.reusable:
                tiles.wait()
        self._launch = new_struct("Tkv2Launch", work={"jobs": jobs, "pairs": pairs})
        self._scales = np.array([array.scale or 1 for array in selection.arrays], np.float32)
        self._source = new_struct(
            "ProfileRows",
            rows=self._rows.data_ptr(),
            mean=profile.mean(device).data_ptr(),
            first_rows=first,
            steps=steps,
            row_stride=width,
            sequences=sequences,
            features=profile.columns[-1],
        )

    def _empty(self, count: int) -> torch.Tensor:
        try:
            if isinstance(self._tiles, CpuTileDecoder):
                return torch.empty(count, dtype=self._dtype, device="cpu")
            return self._tiles.allocate(self._dtype.itemsize * count).view(self._dtype)[:count]
        except RuntimeError:
            raise KVCodecError("the products do not fit in memory; decode fewer tokens") from None

    @torch.inference_mode()  # in which the plan may have been made
    def run(self, destination: Destination, progress: Progress | None = None) -> None:
        if not len(self._rows):
            return
        launch, source, places = self._launch.copy(), self._source.copy(), destination.places.copy()
        fill(launch["work"], slots=slot_map(destination.slots), decode_only=destination.decode_only)
        if not destination.decode_only:
            places["gain"] /= self._scales  # the features already have an fp8 array's scale in them
        if not isinstance(self._tiles, CpuTileDecoder):
            self._tiles.enter_stream()
        if self._is_ragged:  # a chunk with fewer axes leaves the other coefficients unwritten
            self._inputs.zero_()
        stages, decoded = self._tiles.stages(Destination(self._coefficient_places)), 0
        held, layers = (
            LayerRows(self._profile, self._device, as_matrix(self._rows)),
            len(self._input_widths),
        )
        for first in range(0, layers, self._group):
            held.begin(first)
            end = min(first + self._group, layers)
            for layer in range(first, end):
                while decoded <= layer:
                    decoded = next(stages, layers)
                held.predict(layer, inputs := self._inputs_of(layer))
                held.expand(layer, inputs)
            fill(source, first_column=held.first_column)
            self._store(launch, source, places, range(first, end))
            if progress:
                progress(end, layers)
        list(stages)

    def _inputs_of(self, layer: int) -> Matrix:
        """Leaves out the axes that are padding."""
        width, profile = self._input_widths[layer], self._profile
        shape = (len(self._rows), min(width, profile.ranks[layer] + profile.layout.features[layer]))
        return as_matrix(self._inputs.as_strided(shape, (width, 1), self._input_starts[layer]))

    def _store(self, launch: Records, source: Records, places: Records, layers: range) -> None:
        """Runs the row jobs of some layers."""
        first, end = np.searchsorted(self._row_jobs.layers, [layers.start, layers.stop]).tolist()
        decoder, tiles = self._tiles, self._row_jobs.jobs.first_tiles
        if isinstance(decoder, CpuTileDecoder):
            given = (chosen_path(), pointer(launch["work"]), pointer(source), pointer(places))
            decoder.run_once(lambda status: lib.profile_rows(*given, first, end, pointer(status)))
        elif first < end:
            fill(launch, first_job=first, end_job=end, first_tile=tiles[first])
            fill(launch, status=decoder.status_address)
            grid = cuda.Grid(int(tiles[end] - tiles[first]), threads=BLOCK)
            self._gpu.launch_for(places, self._kernel, grid, decoder.enter_stream(), launch, source)

    def take_status(self) -> list[int]:
        return self._tiles.take_status()


def _first_rows(selection: Selection, count: int, verify: bool) -> Floats:
    """Returns the `count` features of position 0, or a dummy if that is not selected."""
    holders = [each for each in selection.containers if each.header.side_pieces[FIRST_POSITION]]
    if selection.t0 or not holders:
        return np.zeros(1, np.float32)
    piece = holders[0].side_piece(FIRST_POSITION, 0, verify=verify)
    if len(piece) != 2 * count:
        raise damaged("its first position has the wrong size")
    return piece.copy().view(np.float16).astype(np.float32)
