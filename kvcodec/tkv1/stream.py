"""Writes and parses a stream's header, and finds its substreams. No byte of a stream is trusted."""

import struct
from typing import NamedTuple

import numpy as np

from kvcodec.errors import DamagedDataError, KVCodecError, damaged
from kvcodec.runtime.arrays import Buffer, Bytes, Integers, as_bytes
from kvcodec.runtime.native import lib, pointer
from kvcodec.tkv1.prior import CLASSES
from kvcodec.tkv1.settings import LIMIT, MAX_TOKENS, Channels, Settings

MAGIC = b"TKV1"
_V, _PRE_ROPE, _AR, _GPU, _GROUPS = 1, 2, 4, 8, 16  # the bits of the flags
# At most the magic and the flags, seven varints of 10 bytes, and two f64 precede the channels.
_FIXED_BYTES = 5 + 7 * 10 + 16
_MIN_CHANNEL_BYTES, MAX_CHANNEL_BYTES = 2, 12  # a varint for `mu`, the class, and perhaps `rho`
_MIN_SUBSTREAM_BYTES = 5  # a byte for its length, and the four that the range coder ends with
# A value costs at least -log2(65504 / 65536) bits, and the coder flushes 3 to 4 bytes more.
_MAX_VALUES_PER_BYTE = 11_400


class Header(NamedTuple):
    """Everything in a stream before its first substream."""

    settings: Settings
    tokens: int
    channels: Channels

    def to_bytes(self) -> bytes:
        s = self.settings
        table = np.empty(MAX_CHANNEL_BYTES * s.heads * s.hd, np.uint8)
        size = lib.tkv1_write_channels(s.for_c(self.channels), bool(s.ar), pointer(table))
        return settings_bytes(s, self.tokens) + table[:size].tobytes()


def settings_bytes(s: Settings, tokens: int) -> bytes:
    """Returns a header up to its channels."""
    switches = {_V: s.kind == "v", _PRE_ROPE: s.pre_rope, _AR: s.ar, _GPU: s.gpu}
    flags = sum(flag for flag, on in switches.items() if on)
    counts = [s.sink, s.sink_div, s.block, tokens]
    if s.width != s.hd:
        flags, counts = flags | _GROUPS, [*counts, s.width]
    fixed = _varints([s.heads, s.hd]) + struct.pack("<dd", s.theta, s.step) + _varints(counts)
    return MAGIC + bytes([flags]) + fixed


class Stream(NamedTuple):
    """A parsed stream, or a run of whole blocks of one from `first_block` on."""

    header: Header
    data: Bytes
    first_block: int
    offsets: Integers  # where each substream's bytes start in `data`
    lengths: Integers


def parse(stream: Buffer) -> Stream:
    data = as_bytes(stream)
    header, at = parse_header(data)
    return find_substreams(header, data, at, range(header.settings.blocks(header.tokens)))


def require_magic(start: bytes) -> None:
    if not MAGIC.startswith(start[:4]):
        raise DamagedDataError("this is not a TKV1 stream: it does not start with TKV1")


def parse_header(data: Bytes) -> tuple[Header, int]:
    """Parses the header at the start of `data`, and gives it with the offset at which it ends."""
    fields = _Fields(data[:_FIXED_BYTES].tobytes())
    require_magic(fields.data)
    flags = fields.take(5)[4]
    if flags >= 2 * _GROUPS or flags & (_GROUPS | _GPU) == _GROUPS:
        raise damaged(f"the TKV1 flags {flags:#04x} are unknown or contradict each other")
    heads, hd = fields.varint(), fields.varint()
    theta, step = struct.unpack("<dd", fields.take(16))
    sink, sink_div, block, tokens = (fields.varint() for _ in range(4))
    lane_ch = fields.varint() if flags & _GROUPS else 0
    try:
        settings = Settings(
            kind="v" if flags & _V else "k",
            heads=heads,
            hd=hd,
            step=step,
            theta=theta,
            pre_rope=bool(flags & _PRE_ROPE),
            sink=sink,
            sink_div=sink_div,
            block=block,
            ar=bool(flags & _AR),
            gpu=bool(flags & _GPU),
            lane_ch=lane_ch,
        )
    except KVCodecError as error:
        raise damaged(f"the TKV1 header is not valid ({error})") from None
    if flags & _GROUPS and settings.width == hd:
        raise damaged("the TKV1 flags promise several groups, but there is one")
    if tokens > MAX_TOKENS or (settings.gpu and not settings.unit):
        raise damaged("the TKV1 header's token count or step is out of range")
    channels, at = _read_channels(settings, data, fields.at)
    return Header(settings, tokens, channels), at


def _read_channels(settings: Settings, data: Bytes, at: int) -> tuple[Channels, int]:
    count = settings.heads * settings.hd
    if _MIN_CHANNEL_BYTES * count > len(data) - at:
        raise _cut_short()
    mu, rho, cls = np.empty(count, np.int64), np.empty(count, np.uint8), np.empty(count, np.uint8)
    tables = (pointer(mu), pointer(rho), pointer(cls))
    at = lib.tkv1_read_channels(pointer(data), len(data), at, count, settings.ar, *tables)
    if at < 0:
        raise _cut_short()
    far = settings.gpu and (mu.min() <= -LIMIT or mu.max() >= LIMIT)
    if far or cls.max() >= CLASSES or rho.max() > 15:
        raise damaged("a TKV1 channel's mu, class or rho is out of range")
    return Channels(mu=mu, rho=rho, cls=cls), at


def find_substreams(header: Header, data: Bytes, at: int, blocks: range) -> Stream:
    """Finds the substreams of `blocks`, which must fill `data` exactly from offset `at` on."""
    s = header.settings
    count = len(blocks) * s.substreams_per_block
    if _MIN_SUBSTREAM_BYTES * count > len(data) - at:
        raise _cut_short()
    offsets, lengths = np.empty(count, np.int64), np.empty(count, np.int64)
    found = (pointer(offsets), pointer(lengths))
    end = lib.tkv1_find_substreams(pointer(data), len(data), at, count, *found)
    if end < 0:
        raise _cut_short()
    if end < len(data):
        raise damaged(f"{len(data) - end:,} bytes follow the end of the TKV1 stream")
    if count:
        tokens = np.minimum(
            header.tokens - np.arange(blocks.start, blocks.stop) * s.block_tokens, s.block_tokens
        )
        values = tokens * (s.heads * s.hd // s.substreams_per_block)
        shortest = lengths.reshape(len(blocks), -1).min(1)
        too_long = s.gpu and lengths.max() >= 2**32
        if too_long or (values > (shortest - 3) * _MAX_VALUES_PER_BYTE).any():
            raise damaged("a TKV1 substream's length cannot be that of the values it claims")
    return Stream(header, data, blocks.start, offsets, lengths)


def _cut_short() -> KVCodecError:
    return damaged("the TKV1 stream is cut short, or its header claims more than is there")


def _varints(numbers: list[int]) -> bytes:
    out = bytearray()
    for number in numbers:
        while number >= 128:
            out.append(number & 127 | 128)
            number >>= 7
        out.append(number)
    return bytes(out)


class _Fields:
    """Reads the fields of a header one after another."""

    def __init__(self, data: bytes) -> None:
        self.data, self.at = data, 0

    def take(self, count: int) -> bytes:
        self.at += count
        if self.at > len(self.data):
            raise _cut_short()
        return self.data[self.at - count : self.at]

    def varint(self) -> int:
        number = 0
        for shift in range(0, 70, 7):
            (byte,) = self.take(1)
            number |= (byte & 127) << shift
            if byte < 128:
                return number
        raise damaged("a number in the TKV1 header has more than 64 bits")
