"""Reads one TKV1 stream, of either layout."""

import numpy as np

from kvcodec.errors import KVCodecError, damaged, token_range
from kvcodec.runtime.arrays import Buffer, Floats
from kvcodec.runtime.native import checked, lib, pointer
from kvcodec.runtime.threads import in_order, thread_count
from kvcodec.tkv1.bundles import split_lanes
from kvcodec.tkv1.stream import parse
from kvcodec.tkv2.cpu import chosen_path


def decode(
    stream: Buffer, t0: int = 0, t1: int | None = None, *, threads: int | None = None
) -> Floats:
    """Decodes tokens `[t0, t1)` of a stream, as f32 `[heads, tokens, hd]`.

    Only the blocks that hold those tokens are decoded. A damaged one raises `DamagedDataError`.
    """
    header, data, _, offsets, lengths = parse(stream)
    s, threads = header.settings, thread_count(threads)
    t0, t1 = token_range(t0, t1, header.tokens)
    try:
        out = np.empty((s.heads, t1 - t0, s.hd), np.float32)
    except MemoryError:
        raise KVCodecError(
            f"{s.heads} × {t1 - t0} × {s.hd} values do not fit in memory; decode a token range"
        ) from None
    if t0 == t1:
        return out
    substreams = (pointer(data), pointer(offsets), pointer(lengths))
    given = (chosen_path(), s.for_c(header.channels), *substreams)

    def run(job: tuple[int, int]) -> None:
        if checked(lib.tkv1_decode(*given, *job, header.tokens, t0, t1, pointer(out))):
            raise damaged("a TKV1 substream is inconsistent")

    first, end = (block * s.substreams_per_block for block in (t0 // s.block, s.blocks(t1)))
    list(in_order(run, split_lanes(first, end, out.size, threads, gpu=s.gpu), threads))
    return out
