"""Checks lossless TKV2 on the CPU as its pieces are coded, by decoding each again.

`quality.measure_errors` makes the same check for all other ways of coding. This one needs neither
torch nor another pass over the cache and the bytes.
"""

from collections.abc import Iterator

import numpy as np

from kvcodec.cache import KVCache
from kvcodec.codec.quality import not_exact
from kvcodec.coding.placement import PLACE, place_of
from kvcodec.container import Header, Run
from kvcodec.errors import KVCodecError
from kvcodec.runtime.arrays import as_bytes
from kvcodec.runtime.device import DeviceBytes
from kvcodec.runtime.native import checked, fill, lib, pointer
from kvcodec.runtime.threads import Crew, Job, split
from kvcodec.tkv2.cpu import chosen_path, decoding_work
from kvcodec.tkv2.jobs import TILE_VALUES, make_jobs


class RoundTrip:
    """Compares a cache, whose arrays are on the host and aligned, with its lossless pieces."""

    def __init__(self, cache: KVCache, threads: int) -> None:
        self._cache, self._threads = cache, threads  # C reads the cache by its addresses.
        self._arrays = cache.layout().arrays
        self._originals = np.array([place_of(cache.array(each)) for each in self._arrays], PLACE)

    def watch(self, header: Header, runs: Iterator[Run]) -> Iterator[Run]:
        """Passes all of the cache's runs on, each after it has been decoded and compared."""
        self._jobs = jobs = make_jobs(header.spans, with_tables=False, rotate=True)
        self._changed = np.zeros(len(jobs.table), np.uint8)
        self._work = decoding_work(jobs, lossless=True)
        # For each job, the numbers of its table piece and of its own piece.
        tables = header.spans.table["table_piece"][jobs.spans]
        pieces = tables + jobs.numbers
        addresses, sizes = np.zeros((2, header.piece_count), np.int64)
        crew, end = Crew(self._threads), 0
        with crew:
            for run in runs:
                assert not isinstance(run.data, DeviceBytes)
                data, first, end = as_bytes(run.data), end, end + len(run.sizes)
                base, starts = data.ctypes.data, np.cumsum([0, *run.sizes[:-1]])
                addresses[first:end], sizes[first:end] = base + starts, run.sizes
                own = slice(*np.searchsorted(pieces, [first, end]).tolist())
                if own.start < own.stop:
                    fill(self._work, bytes=base)
                    for name, numbers in (("piece", pieces[own]), ("table", tables[own])):
                        jobs.table[name][own] = addresses[numbers] - base
                        jobs.table[f"{name}_bytes"][own] = sizes[numbers]
                    tiles = int(jobs.first_tiles[own.stop] - jobs.first_tiles[own.start])
                    shares = split(own.start, own.stop, tiles * TILE_VALUES, self._threads)
                    crew.run(self._compare, shares)
                    # The last array may go on in the next run, when these bytes are gone.
                    if (last := tables[own.stop - 1]) >= first:
                        kept_table = data[starts[last - first] :][: sizes[last]].copy()
                        addresses[last] = kept_table.ctypes.data
                yield run

    def _compare(self, share: Job) -> None:
        work, originals, changed = map(pointer, (self._work, self._originals, self._changed))
        if checked(lib.tkv2_round_trip(chosen_path(), work, originals, *share, changed)):
            raise KVCodecError("a piece that was just coded does not decode; this is a bug")
        for index in np.flatnonzero(self._changed[slice(*share)]):
            raise not_exact(self._arrays[self._jobs.spans[share[0] + index]])
