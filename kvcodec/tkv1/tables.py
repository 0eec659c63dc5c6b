"""Packs GPU-layout streams into the flat tables that the lane decoder reads (gpu/tkv1/tables.h)."""

from typing import NamedTuple

import numpy as np

from kvcodec.coding.options import MAX_LANE_CH
from kvcodec.coding.placement import PAIR
from kvcodec.errors import KVCodecError
from kvcodec.runtime.arithmetic import round_up
from kvcodec.runtime.arrays import Bytes, Integers, Records, Words
from kvcodec.runtime.native import joined, lib, struct_dtype
from kvcodec.tkv1.layout import CHAN, HOT, Groups, in_runs
from kvcodec.tkv1.prior import prior
from kvcodec.tkv1.settings import MAX_TOKENS
from kvcodec.tkv1.stream import Header, Stream

LANE_WORDS = 16  # the size of a Tkv1Lane
LANE, SIDE, ENTRY = map(struct_dtype, ("Tkv1Lane", "Tkv1LaneSide", "Tkv1Entry"))


class Rows(NamedTuple):
    """The destination's rows for the blocks that `blocks_in` gives.

    Token t of a block and head goes to row `first + t * step`, unless the rows are listed.
    """

    first: Integers  # [blocks, heads], or whatever broadcasts to that
    step: Integers
    listed: Integers | None = None  # [heads, t1 - t0], if they are not evenly spaced


class Target(NamedTuple):
    """Says which tokens of a stream to decode, and where and how to store them."""

    t0: int
    t1: int
    rows: Rows
    pairs: Records  # which channels of the destination the stream's pairs are
    rope: bool
    start: int = 0  # the RoPE position of the stream's token 0
    place: int = 0  # the number of the destination
    theta: float = 0.0  # this only fills a word of the crate's layout; `pairs` has the frequencies
    decode_only: bool = False


class Packed(NamedTuple):
    """The arrays behind a `Tkv1Tables`. The streams' bytes are still apart, to save a copy."""

    segments: list[Bytes]  # each will start on a multiple of 4 bytes
    lanes: Records
    chans: Records
    prior: Words
    sides: Records
    hot: Records
    entries: Records
    pairs: Records
    rows: Integers
    stream_bytes: int
    scratch_words: int

    def stream(self) -> Words:
        """Joins the segments into one array."""
        out, at = np.zeros(self.stream_bytes, np.uint8), 0
        for segment in self.segments:
            out[at : at + len(segment)] = segment
            at += padded(len(segment))
        return out.view(np.uint32)


def padded(size: int) -> int:
    """Rounds a segment's size up to whole words, in which the GPU reads it."""
    return round_up(size, 4)


def blocks_in(header: Header, t0: int, t1: int) -> range:
    """Gives the blocks that a batch decodes for tokens `[t0, t1)`."""
    if t0 >= header.tokens:
        return range(0)
    return range(t0 // header.settings.block, header.settings.blocks(t1))


class Tables:
    """Collects streams. The time to add one does not grow with the number already added."""

    def __init__(self) -> None:
        self._segments: list[Bytes] = []
        kinds = {"lanes": LANE, "chans": CHAN, "sides": SIDE, "hot": HOT, "entries": ENTRY}
        kinds |= {"pairs": PAIR, "rows": np.dtype(np.int64)}
        self._parts = {name: [np.empty(0, dtype)] for name, dtype in kinds.items()}
        self.sizes = dict.fromkeys([*kinds, "stream", "scratch"], 0)

    def add(self, stream: Stream, target: Target) -> None:
        s, sizes = stream.header.settings, self.sizes
        if not s.gpu:
            raise KVCodecError("a batch takes GPU-layout streams; encode with gpu=True")
        if s.width > MAX_LANE_CH:
            raise KVCodecError(
                f"a batch takes lanes of at most {MAX_LANE_CH} channels, not {s.width}; "
                "encode with a smaller lane_ch"
            )
        chans, hot, classes, hot_words = Groups.for_decoding(s, stream.header.channels)
        if sizes["chans"] + len(chans) >= 2**32:
            raise KVCodecError("a batch holds fewer than 2^32 channels; start another")
        lanes, sides, scratch = self._lane_tables(stream, target, classes, hot_words)
        entry = np.zeros(1, ENTRY)
        entry["start"], entry["t0"], entry["t1"] = target.start, target.t0, target.t1
        entry["pairs"], entry["place"] = sizes["pairs"], target.place
        entry["listed_rows"], entry["runs"] = -1, in_runs(target.pairs, s.width)
        parts = {"lanes": lanes, "chans": chans, "sides": sides, "hot": hot, "entries": entry}
        parts["pairs"] = target.pairs
        if target.rows.listed is not None:
            entry["listed_rows"], parts["rows"] = sizes["rows"], target.rows.listed.reshape(-1)

        # Nothing has changed so far, and nothing can fail from here on.
        for name, part in parts.items():
            self._parts[name].append(part)
            sizes[name] += len(part)
        self._segments.append(stream.data)
        sizes["stream"] += padded(len(stream.data))
        sizes["scratch"] += scratch

    def packed(self) -> Packed:
        """Joins the tables of all the streams so far."""
        padded_parts = self._parts | {
            "hot": [*self._parts["hot"], np.zeros(lib.TKV1_SPARE_HOT, HOT)]
        }
        tables = {name: joined(parts) for name, parts in padded_parts.items()}
        for table in tables.values():
            table.flags.writeable = False  # the decoders trust them
        segments, size, scratch = list(self._segments), self.sizes["stream"], self.sizes["scratch"]
        return Packed(segments, prior=prior(), stream_bytes=size, scratch_words=scratch, **tables)

    def _lane_tables(
        self, stream: Stream, target: Target, classes: Integers, hot_words: Integers
    ) -> tuple[Records, Records, int]:
        """Makes a stream's `lanes` and `sides`, and counts the words of scratch that they need."""
        s, blocks = stream.header.settings, blocks_in(stream.header, target.t0, target.t1)
        shape = (len(blocks), s.heads, s.hd // s.width)
        skipped = (blocks.start - stream.first_block) * s.substreams_per_block
        listed = slice(skipped, skipped + len(blocks) * s.substreams_per_block)
        first = np.arange(blocks.start, blocks.stop)[:, None, None] * s.block_tokens
        needs = np.tile(lib.TKV1_CLASS_WORDS * classes, len(blocks))
        groups = np.arange(s.substreams_per_block).reshape(shape[1:])

        lanes, sides = np.empty(shape, LANE), np.empty(shape, SIDE)
        wide = {
            "offset": self.sizes["stream"] + stream.offsets[listed].reshape(shape),
            "row": target.rows.first[..., None],
            "row_step": target.rows.step[..., None],
            "scratch": (self.sizes["scratch"] + needs.cumsum() - needs).reshape(shape),
        }
        for name, value in wide.items():
            # A lane gets the lower 32 bits, and its side the upper ones.
            lanes[name], sides[name] = value, value >> 32
        lanes["length"] = stream.lengths[listed].reshape(shape)
        lanes["first"], lanes["tokens"] = (
            first,
            np.minimum(stream.header.tokens - first, s.block_tokens),
        )
        lanes["chan"] = self.sizes["chans"] + groups * s.width
        lanes["unit"], lanes["theta"] = s.unit, target.theta
        lanes["sink"], lanes["sink_div"] = min(s.sink, MAX_TOKENS), s.sink_div
        lanes["width"], lanes["hd"], lanes["first_pair"] = s.width, s.hd, groups[0] * s.width // 2
        lanes["flags"] = lib.TKV1_ROPE if target.rope else 0
        if target.decode_only:
            lanes["flags"] |= lib.TKV1_DECODE_ONLY
        sides["entry"], sides["head"] = self.sizes["entries"], np.arange(s.heads)[:, None]
        sides["hot_words"] = hot_words.reshape(shape[1:])
        return lanes.reshape(-1), sides.reshape(-1), int(needs.sum())
