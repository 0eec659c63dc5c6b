"""Packs GPU-layout streams into the flat tables that the lane decoder reads (gpu/tkv1/tables.h)."""

from functools import cache
from typing import NamedTuple

import numpy as np

from kvcodec.coding.placement import PAIR
from kvcodec.errors import KVCodecError
from kvcodec.runtime.arrays import Bytes, Integers, Records, Words
from kvcodec.runtime.native import lib, struct_dtype
from kvcodec.tkv1.prior import CLASSES, LEVELS, prior, spread_of_class
from kvcodec.tkv1.settings import MAX_TOKENS
from kvcodec.tkv1.stream import Header, Stream

LANE_WORDS = 16
MAX_WIDTH = 128
LANE, CHAN = struct_dtype("Tkv1Lane"), struct_dtype("Tkv1Chan")
SIDE, HOT = struct_dtype("Tkv1LaneSide"), struct_dtype("Tkv1Hot")
ENTRY = struct_dtype("Tkv1Entry")

HOT_SPREADS = 3.0  # residuals up to this many times a class's spread use hot models only
# A warp's hot words must fit the 99 KB that the smallest supported GPUs give a block.
MAX_HOT_WORDS = 768


class Rows(NamedTuple):
    """Row numbers for the blocks of `blocks_in`."""

    first: Integers  # [blocks, heads], or whatever broadcasts to that
    step: Integers
    listed: Integers | None = None  # [heads, t1 - t0], if they are not evenly spaced


class Target(NamedTuple):
    """What is to become of a stream's tokens."""

    t0: int
    t1: int
    rows: Rows
    pairs: Records
    rope: bool
    start: int = 0
    place: int = 0
    theta: float = 0.0
    decode_only: bool = False


class Packed(NamedTuple):
    """In the order of `Tkv1Tables`, but with the stream still in segments."""

    segments: list[Bytes]  # each starts on a multiple of 4 bytes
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

    @property
    def small_tables(self) -> tuple[Records, ...]:
        return self[1:9]

    def stream(self) -> Words:
        out, at = np.zeros(self.stream_bytes, np.uint8), 0
        for segment in self.segments:
            out[at : at + len(segment)] = segment
            at += padded(len(segment))
        return out.view(np.uint32)


def padded(size: int) -> int:
    return (size + 3) // 4 * 4


def blocks_in(header: Header, t0: int, t1: int) -> range:
    if t0 >= header.tokens:
        return range(0)
    return range(t0 // header.settings.block, header.settings.blocks(t1))


class Tables:
    """Collects streams. Adding one takes no longer for those before it."""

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
        if s.width > MAX_WIDTH:
            raise KVCodecError(
                f"a batch takes lanes of at most {MAX_WIDTH} channels, not {s.width}; "
                "encode with a smaller lane_ch"
            )
        chans, hot, classes, hot_words = _channel_tables(stream.header)
        if sizes["chans"] + len(chans) >= 2**32:
            raise KVCodecError("a batch holds fewer than 2^32 channels; start another")
        lanes, sides, scratch = self._lane_tables(stream, target, classes, hot_words)
        listed = target.rows.listed
        runs = _in_runs(target.pairs, s.width)
        entry = (target.start, -1 if listed is None else sizes["rows"], target.t0, target.t1)
        entry_rest = (sizes["pairs"], target.place, runs, 0)
        parts = {"lanes": lanes, "chans": chans, "sides": sides, "hot": hot, "pairs": target.pairs}
        parts["entries"] = np.array([entry + entry_rest], ENTRY)
        if listed is not None:
            parts["rows"] = listed.reshape(-1)

        # Nothing has changed so far, and nothing can fail from here on.
        for name, part in parts.items():
            self._parts[name].append(part)
            sizes[name] += len(part)
        self._segments.append(stream.data)
        sizes["stream"] += padded(len(stream.data))
        sizes["scratch"] += scratch

    def packed(self) -> Packed:
        padded_parts = self._parts | {"hot": [*self._parts["hot"], np.zeros(1, HOT)]}
        # Joined as bytes: NumPy copies records field by field.
        tables = {
            name: np.concatenate([part.view(np.uint8) for part in parts]).view(parts[0].dtype)
            for name, parts in padded_parts.items()
        }
        for table in tables.values():
            table.flags.writeable = False  # the decoders trust them
        sizes = {"stream_bytes": self.sizes["stream"], "scratch_words": self.sizes["scratch"]}
        return Packed(list(self._segments), prior=prior(), **tables, **sizes)  # type: ignore[arg-type]

    def _lane_tables(
        self, stream: Stream, target: Target, classes: Integers, hot_words: Integers
    ) -> tuple[Records, Records, int]:
        s, blocks = stream.header.settings, blocks_in(stream.header, target.t0, target.t1)
        shape = (len(blocks), s.heads, s.hd // s.width)
        skipped = (blocks.start - stream.first_block) * s.substreams_per_block
        listed = slice(skipped, skipped + len(blocks) * s.substreams_per_block)
        first = np.arange(blocks.start, blocks.stop)[:, None, None] * s.span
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
            lanes[name], sides[name] = value, value >> 32
        lanes["length"] = stream.lengths[listed].reshape(shape)
        lanes["first"], lanes["tokens"] = first, np.minimum(stream.header.tokens - first, s.span)
        lanes["chan"] = self.sizes["chans"] + groups * s.width
        lanes["unit"], lanes["theta"] = s.unit, target.theta
        lanes["sink"], lanes["sink_div"] = min(s.sink, MAX_TOKENS), s.sink_div
        lanes["width"], lanes["hd"], lanes["first_pair"] = s.width, s.hd, groups[0] * s.width // 2
        lanes["flags"] = lib.TKV1_ROPE * target.rope | lib.TKV1_DECODE_ONLY * target.decode_only
        sides["entry"], sides["head"] = self.sizes["entries"], np.arange(s.heads)[:, None]
        sides["hot_words"] = hot_words.reshape(shape[1:])
        return lanes.reshape(-1), sides.reshape(-1), int(needs.sum())


@cache
def _hot_depths() -> Integers:
    reach = [HOT_SPREADS * spread_of_class(cls) + 2 for cls in range(CLASSES)]
    return np.minimum(np.ceil(np.log2(reach)), LEVELS - 1).astype(np.int64)


def _channel_tables(header: Header) -> tuple[Records, Records, Integers, Integers]:
    """`chans` and `hot`; and for each head and group, its classes and its hot words."""
    s = header.settings
    halves = np.arange(s.heads * s.hd).reshape(s.heads, 2, -1, s.width // 2)
    channel = halves.transpose(0, 2, 1, 3).reshape(-1, s.width)
    chans, hot = np.empty(channel.shape, CHAN), np.empty(channel.shape, HOT)
    chans["mu"], chans["rho"], chans["cls"] = (table[channel] for table in header.channels)

    cls, slots = header.channels.cls[channel], np.arange(s.width)
    groups = np.arange(len(channel))[:, None]
    first_slot, kinds = np.full(len(channel) * CLASSES, s.width), groups * CLASSES + cls
    np.minimum.at(first_slot, kinds.reshape(-1), np.tile(slots, len(channel)))
    leader = first_slot[kinds]  # the first slot with the same class
    leads = leader == slots
    chans["dense"] = (leads.cumsum(1) - 1)[groups, leader]

    depth = _hot_depths()[cls]
    while (over := 6 * (depth * leads).sum(1) + s.width > MAX_HOT_WORDS).any():
        depth[over] = np.minimum(depth[over], depth[over].max(1, keepdims=True) - 1)
    words = 6 * depth * leads
    hot["offset"], hot["depth"] = (words.cumsum(1) - words)[groups, leader], depth
    return chans.reshape(-1), hot.reshape(-1), leads.sum(1), words.sum(1) + s.width


def _in_runs(pairs: Records, width: int) -> bool:
    if width % 16:
        return False
    runs = np.concatenate([pairs["first"], pairs["second"]]).reshape(-1, 8)
    return bool((runs == runs[:, :1] // 8 * 8 + np.arange(8)).all())
