"""Decodes any number of GPU-layout streams together into one flat tensor."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

import numpy as np
import numpy.typing as npt

from kvcodec.coding.decoder import Decoder, Destination
from kvcodec.coding.placement import PLACE, check_destination, pairs_of, place_of
from kvcodec.errors import KVCodecError, token_range, whole_number
from kvcodec.layout import MAX_START
from kvcodec.rope import Rope
from kvcodec.runtime import arrays
from kvcodec.runtime.arrays import Array, Buffer, Integers, Words
from kvcodec.runtime.threads import thread_count
from kvcodec.tkv1.lanes import lane_decoder
from kvcodec.tkv1.prior import prior
from kvcodec.tkv1.stream import Stream, parse
from kvcodec.tkv1.tables import Packed, Rows, Tables, Target, blocks_in

# Planning takes some 40 bytes for each row, and one byte of a stream can claim 5,700 rows. This
# limit keeps a small, hostile stream from taking gigabytes.
_MAX_ROWS_PER_BYTE = 256
_FREE_ROWS = 1 << 22  # this many are allowed in a stream of any size


@dataclass(frozen=True)
class Placement:
    """Says where a stream's rows go in the destination of a `Batch`.

    Attributes:
        row: gives the element offset of channel 0 for integer arrays `head` and `token`, or -1 to
            skip a row. Rows need not be evenly spaced, so it may look tokens up in a slot map.
            It is asked about every token of the blocks that the range touches.
        rope_theta: if given, each row is rotated by its position.
        decode_only: do all the work, but store nothing.
        start: the position of the stream's token 0.
    """

    row: Callable[[Integers, Integers], npt.ArrayLike]
    rope_theta: float | None = None
    decode_only: bool = False
    _: KW_ONLY
    start: int = 0


class Batch:
    """Collects GPU-layout streams, and decodes them all in one call, on the CPU or a GPU.

    `stream`, `lanes`, `chans` and `prior()` are the batch's tables as flat u32 arrays, laid out as
    in the crate (docs/formats/tkv1.md).
    """

    def __init__(self) -> None:
        self._tables = Tables()
        self._packed: Packed | None = None
        self._decoders: dict[tuple[str, int], Decoder] = {}
        self._extent = 0  # how many elements the destination needs

    def add(self, stream: Buffer, placement: Placement, t0: int = 0, t1: int | None = None) -> None:
        """Adds tokens `[t0, t1)` of a stream. If it is refused, the batch stays as it was."""
        parsed = parse(stream if isinstance(stream, bytes) else arrays.as_bytes(stream).copy())
        hd = parsed.header.settings.hd
        t0, t1 = token_range(t0, t1, parsed.header.tokens)
        rope = None if placement.rope_theta is None else Rope(placement.rope_theta)
        rows, wanted = _rows(parsed, placement, t0, t1)
        extent = int(wanted.max(initial=-1))
        target = Target(
            t0=t0,
            t1=t1,
            rows=rows,
            pairs=pairs_of(rope, hd),
            rope=rope is not None,
            start=whole_number("start", placement.start, 0, MAX_START),
            theta=min(placement.rope_theta or 0.0, float(np.finfo(np.float32).max)),
            decode_only=bool(placement.decode_only),
        )
        self._tables.add(parsed, target)
        self._packed, self._decoders = None, {}
        if extent >= 0 and not placement.decode_only:
            self._extent = max(self._extent, extent + hd)

    @staticmethod
    def prior() -> Words:
        """The models that every lane starts from, as `[class][activity][model]`."""
        return prior()

    @property
    def stream(self) -> Words:
        """The bytes of all the streams, each padded to a whole word."""
        return self._pack().stream()

    @property
    def lanes(self) -> Words:
        """`LANE_WORDS` words for each substream that holds any of the tokens that were added."""
        return self._pack().lanes.view(np.uint32)

    @property
    def upper_words(self) -> Words:
        """The upper 32 bits of words 0, 5, 6 and 7 of `lanes`, as four words for each lane."""
        sides = self._pack().sides
        return np.stack([sides[n] for n in ("offset", "row", "row_step", "scratch")], 1).reshape(-1)

    @property
    def chans(self) -> Words:
        """Four words for each channel: its mean, AR(1) coefficient, class and dense class."""
        return self._pack().chans.view(np.uint32)

    @property
    def scratch_words(self) -> int:
        """The number of words that a GPU needs for the models of all the lanes."""
        return self._tables.sizes["scratch"]

    @property
    def n_lanes(self) -> int:
        """The number of substreams that `decode` will decode."""
        return self._tables.sizes["lanes"]

    def decode(self, out: Array, *, threads: int | None = None) -> None:
        """Decodes into a flat tensor or array, on its device, and raises if a stream is damaged."""
        if not arrays.is_array(out) or out.ndim != 1:
            raise KVCodecError("the destination must be a flat tensor or array")
        device = arrays.resolve_device(arrays.device_of(out))
        check_destination(out, device, "the destination")
        if len(out) < self._extent:
            raise KVCodecError(
                f"the destination has {len(out):,} elements, but the rows need {self._extent:,}"
            )
        # A row's number is its offset, so tokens are as far apart as channels.
        places = np.array([place_of(out[None, None])], PLACE)
        places["token_stride"] = places["channel_stride"]
        places["head_stride"] = 0
        key = (device, thread_count(threads))
        if key not in self._decoders:
            self._decoders[key] = lane_decoder(self._pack(), 1, *key)
        self._decoders[key].run(Destination(places))
        self._decoders[key].check()

    def _pack(self) -> Packed:
        if self._packed is None:
            self._packed = self._tables.packed()
        return self._packed


def _rows(stream: Stream, placement: Placement, t0: int, t1: int) -> tuple[Rows, Integers]:
    """Gives the lanes' rows, and the `[heads, t1 - t0]` rows that will be written."""
    header = stream.header
    s, blocks = header.settings, blocks_in(header, t0, t1)
    if not blocks:
        nothing = np.zeros((0, s.heads), np.int64)
        return Rows(first=nothing, step=nothing), nothing
    base, end = blocks.start * s.block_tokens, min(blocks.stop * s.block_tokens, header.tokens)
    if (count := s.heads * (end - base)) > max(_MAX_ROWS_PER_BYTE * len(stream.data), _FREE_ROWS):
        raise KVCodecError(
            f"a batch takes at most {_MAX_ROWS_PER_BYTE} rows for each byte of a stream, and this "
            f"has {count:,} in {len(stream.data):,}; add fewer tokens, or use tkv1.decode"
        )
    tokens = np.arange(base, end)
    grid = np.broadcast_arrays(np.arange(s.heads)[:, None], tokens[None])
    rows = np.asarray(placement.row(*grid))
    sizes = zip(rows.shape[::-1], grid[0].shape[::-1], strict=False)  # as broadcasting pairs them
    if rows.dtype.kind not in "iu" or rows.ndim > 2 or any(n not in (1, full) for n, full in sizes):
        raise KVCodecError("a placement's row(head, token) must give an integer for each of them")
    rows = np.broadcast_to(rows.astype(np.int64, copy=False), grid[0].shape)
    wanted = rows[:, t0 - base : t1 - base]
    if wanted.min(initial=0) < -1:
        raise KVCodecError(f"a placement's row is at offset {wanted.min()}; only -1 skips a row")

    # A lane's words hold its first row and a step. Rows that do not follow those are listed.
    starts = np.arange(0, len(tokens), s.block_tokens)
    counts = np.minimum(len(tokens) - starts, s.block_tokens)
    first = rows[:, starts]
    step = np.where(counts > 1, rows[:, np.minimum(starts + 1, len(tokens) - 1)] - first, s.hd)
    gaps = np.diff(rows, axis=1)
    gaps[:, starts[1:] - 1] = step[:, :-1]  # a new block may start anywhere
    even = np.array_equal(gaps, np.repeat(step, counts, 1)[:, :-1])
    return Rows(first=first.T, step=step.T, listed=None if even else wanted.copy()), wanted
