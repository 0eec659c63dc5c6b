"""Decompressing with a profile: TKV2 gives coefficients, and matrix products give rows."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from kvcodec.coding.decoder import Decoder
from kvcodec.coding.placement import DTYPE_CODES, NOWHERE, PLACE, Slots, slot_map
from kvcodec.coding.small_rows import SmallRows
from kvcodec.container.selection import Extent, Selection
from kvcodec.errors import KVCodecError, damaged
from kvcodec.profile.profile import Profile
from kvcodec.profile.quantising import AXES_AT_A_TIME
from kvcodec.runtime import cuda
from kvcodec.runtime.arrays import Records, dtype_name
from kvcodec.runtime.device import DeviceWork
from kvcodec.runtime.native import ffi, lib, pointer, struct_dtype
from kvcodec.runtime.threads import Progress
from kvcodec.tkv2 import coder as tkv2
from kvcodec.tkv2.cpu import chosen_path
from kvcodec.tkv2.jobs import BLOCK, LAUNCH, Jobs, Stretch, make_jobs

ROWS = struct_dtype("ProfileRows")
_GROUP_BYTES = 256 << 20  # of rows that are made before any is stored
_WINDOWS = 2  # the second upload hides behind the first one's products
_WHOLE_ARRAY = 1 << 31  # as a span of tokens


class _Outline(NamedTuple):
    """All that follows from the headers and the profile."""

    jobs: Jobs  # one for each selected array, by layer
    layers: Any  # each job's
    axes: list[int]  # the most that any chunk has, for each layer that is needed
    ragged: bool  # whether some chunk has fewer
    steps: Records  # each token's
    widest: int  # the most features in a layer


@lru_cache(maxsize=16)
def _outline(extent: Extent, profile: Profile) -> _Outline:
    profile.require_fits(extent.whole)
    transforms = [header.transform for header in extent.headers if header.transform]
    axes = np.array([transform.axes for transform in transforms])[:, : max(extent.layers) + 1]
    if (axes >= np.diff(profile.columns)[: axes.shape[1]] + AXES_AT_A_TIME).any():
        raise damaged("it has more axes than its profile")
    own = profile.layout.arrays
    columns = np.cumsum([0] + [array.heads * array.dim for array in own])
    chosen = sorted(zip(extent.indices, range(len(extent.indices)), strict=True))
    chosen = chosen if extent.t0 < extent.t1 else []
    stretches = [
        Stretch(
            extent.arrays[place]._replace(rope=own[i].rope),
            extent.t0,
            extent.t1,
            _WHOLE_ARRAY,
            place,
            0,
        )
        for i, place in chosen
    ]
    jobs = make_jobs(stretches, with_tables=False, rotate=True)
    jobs.table["first_channel"] = [columns[index] for index, _ in chosen]
    ends = np.cumsum([header.layout.tokens for header in extent.headers]).clip(extent.t0, extent.t1)
    steps = np.repeat(
        np.array([t.step for t in transforms], np.float32), np.diff(ends, prepend=extent.t0)
    )
    layers = [own[index].layer for index, _ in chosen]
    return _Outline(
        jobs,
        layers,
        axes.max(0).tolist(),
        bool((axes != axes[0]).any()),
        steps,
        int(np.diff(profile.columns).max()),
    )


def _product(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> None:
    if out.is_cpu:  # torch's f32 products are in bf16 if the process has asked for less precision
        with np.errstate(all="ignore"):  # an overflow is reported when the rows are stored
            np.matmul(a.numpy(), b.numpy(), out=out.numpy())
    elif torch.backends.cuda.matmul.allow_fp16_accumulation:  # too coarse for such long sums
        sums = torch.empty_like(out, dtype=torch.float32)
        out.copy_(torch.mm(a.float(), b.float(), out=sums))  # with `out`, autocast keeps away
    else:
        torch.mm(a, b, out=out)


class ProfileDecoder(Decoder):
    """The products are in fp16 on a GPU, and in f32 on the CPU."""

    def __init__(
        self,
        selection: Selection,
        profile: Profile,
        device: str,
        verify: bool,
        threads: int,
        lasting: bool,
    ) -> None:
        self._extent = extent = selection.extent
        self._profile, self._device = profile, device
        self._outline = outline = _outline(extent, profile)
        tiles: Any = tkv2.decoder(
            selection.coefficients(len(outline.axes)), device, verify, threads, lasting, _WINDOWS
        )
        self._tiles = tiles
        self._small = SmallRows(selection, device, verify, lasting)
        self._dtype = torch.float32 if device == "cpu" else torch.float16
        self._matrices = profile.matrices(device, self._dtype)
        array, tokens = extent.arrays[0], extent.t1 - extent.t0
        self._sequences = array.heads // array.shape[-3]
        count = self._sequences * tokens

        # A layer's inputs are its reduced prediction, and beside that its coefficients.
        ranks = np.array([matrices.rank for matrices in self._matrices[: len(outline.axes)]])
        widths, item = ranks + outline.axes, self._dtype.itemsize
        starts = count * (widths.cumsum() - widths)
        self._inputs = self._empty(count * int(widths.sum()))
        self._layouts = list(zip(starts.tolist(), widths.tolist(), strict=True))
        self._places = np.array([NOWHERE], PLACE).repeat(len(widths))
        fields = {
            "data": self._inputs.data_ptr() + item * (starts + ranks),
            "head_stride": item * tokens * widths,
            "token_stride": item * widths,
            "channel_stride": item,
            "heads": self._sequences,
            "shift": -extent.t0,
            "dtype": DTYPE_CODES[dtype_name(self._dtype)],
        }
        for name, value in fields.items():
            self._places[name] = value
        widest = outline.widest
        self._group = max(
            _GROUP_BYTES // max(count * widest * self._dtype.itemsize, 1), profile.depth
        )
        width = min((self._group + profile.depth) * widest, profile.columns[len(outline.axes)])
        self._rows = self._empty(count * width).view(count, width)

        self._tables = [
            outline.jobs.table,
            outline.jobs.pairs,
            outline.steps,
            self._first_rows(selection, verify),
        ]
        if device == "cpu":
            jobs, pairs, steps, first_rows = (table.ctypes.data for table in self._tables)
        else:
            jobs, pairs, steps, first_rows = self._tiles.upload(self._tables)
            self._gpu = DeviceWork(device, len(extent.arrays))
            self._kernel = cuda.kernel(device, "profile/rows.cu", "profile_rows", self._gpu.defines)
            if lasting:
                self._tiles.wait()
        self._launch = np.zeros(1, LAUNCH)
        self._launch["work"]["jobs"], self._launch["work"]["pairs"] = jobs, pairs
        self._scales = np.array([array.scale or 1 for array in extent.arrays], np.float32)
        addresses = (self._rows.data_ptr(), profile.mean(device).data_ptr(), first_rows, steps)
        self._source = np.array(
            [(*addresses, width, 0, self._sequences, profile.columns[-1], (0, 0))], ROWS
        )

    def _empty(self, count: int) -> Any:
        try:
            if self._device == "cpu":
                return torch.empty(count, dtype=self._dtype, device="cpu")
            return self._tiles.allocate(2 * count).view(self._dtype)[:count]
        except RuntimeError:
            raise KVCodecError("the products do not fit in memory; decode fewer tokens") from None

    def _first_rows(self, selection: Selection, verify: bool) -> Records:
        piece = selection.first_position(verify)
        if piece is None:
            return np.zeros(1, np.float32)
        if len(piece) != 2 * self._sequences * self._profile.columns[-1]:
            raise damaged("its first position has the wrong size")
        return piece.copy().view(np.float16).astype(np.float32)

    @torch.inference_mode()  # in which the plan may have been made
    def run(
        self, places: Records, slots: Slots | None, decode_only: bool, progress: Progress | None
    ) -> None:
        if not len(self._rows):
            return
        scaled = places.copy()
        scaled["gain"] /= 1 if decode_only else self._scales  # the rows have the scale in them
        launch, source = self._launch.copy(), self._source.copy()
        launch["work"]["slots"], launch["work"]["decode_only"] = slot_map(slots), decode_only
        if decode_only:
            source["small"] = self._small.table()
        if self._device != "cpu":
            self._tiles.enter_stream()
        if self._outline.ragged:
            self._inputs.zero_()
        arrivals, arrived = self._tiles.stages(self._places, None, False), 0
        columns, depth, layers = self._profile.columns, self._profile.depth, len(self._layouts)
        origin = 0  # the column that `_rows` starts at
        for first in range(0, layers, self._group):
            kept = columns[max(first - depth, 0)]
            if kept > origin:  # what the next layers are predicted from moves to the front
                self._shift_left(kept - origin, columns[first] - kept)
                origin = kept
            end = min(first + self._group, layers)
            for layer in range(first, end):
                while arrived <= layer:
                    arrived = next(arrivals, layers)
                self._multiply(layer, origin)
            source["first_column"] = origin
            self._store(
                launch,
                source,
                scaled,
                *np.searchsorted(self._outline.layers, [first, end]).tolist(),
            )
            if progress:
                progress(end, layers)
        list(arrivals)
        self._small.restore(self._tiles, places, slots, decode_only)

    def _shift_left(self, distance: int, count: int) -> None:
        """Moves `count` columns to the front, in parts: a copy must not overlap its source."""
        for first in range(0, count, distance):
            end = min(first + distance, count)
            self._rows[:, first:end] = self._rows[:, first + distance : end + distance]

    def _multiply(self, layer: int, origin: int) -> None:
        (reduce, expand), (offset, width) = self._matrices[layer], self._layouts[layer]
        (earlier, rank), (most, features) = reduce.shape, expand.shape
        start, count = self._profile.columns[layer] - origin, len(self._rows)
        inputs = self._inputs.as_strided((count, min(width, most)), (width, 1), offset)
        if rank:
            _product(self._rows[:, start - earlier : start], reduce, inputs[:, :rank])
        _product(inputs, expand[:width], self._rows[:, start : start + features])

    def _store(
        self, launch: Records, source: Records, places: Records, first: int, end: int
    ) -> None:
        if self._device == "cpu":
            status = ffi.new("uint32_t[2]")
            lib.profile_rows(
                chosen_path(), pointer(launch), pointer(source), pointer(places), first, end, status
            )
            self._tiles.record(*status)
        elif first < end:
            tiles = self._outline.jobs.first_tiles
            launch["first_job"], launch["end_job"], launch["first_tile"] = first, end, tiles[first]
            launch["status"] = self._tiles.status_address
            for launch["first_place"], window in self._gpu.windows(places):
                blocks, stream = int(tiles[end] - tiles[first]), self._tiles.enter_stream()
                self._kernel.launch(blocks, BLOCK, 0, stream, launch, source, window)

    def take_status(self) -> list[int]:
        return self._tiles.take_status()
