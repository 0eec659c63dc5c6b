"""The public calls: they pick a coder and a device, and put the container around them."""

import io
from collections.abc import Iterator, Sequence
from typing import Any, TypedDict, Unpack

from kvcodec import container
from kvcodec.arrays import (
    Array,
    device_of,
    dtype_name,
    is_array,
    resolve_device,
)
from kvcodec.cache import KVCache
from kvcodec.errors import KVCodecError, brief
from kvcodec.outputs import BufferOutput, FileOutput, Output
from kvcodec.planning import Plan
from kvcodec.rate import Setting, error_for_bits
from kvcodec.selection import Selection
from kvcodec.sources import sources_of
from kvcodec.threads import Progress, thread_count
from kvcodec.tkv1 import coder as tkv1
from kvcodec.tkv2 import coder as tkv2

_CODERS = {"tkv2": tkv2, "tkv1": tkv1}


class Options(TypedDict, total=False):
    """See `compress`."""

    codec: str
    error: float | None
    bits: float | None
    max_error: float | None
    lossless: bool
    slots: Any
    lane_ch: int | None
    threads: int | None
    progress: Progress | None


class Compression:
    """A cache and its options, checked and ready to be written."""

    def __init__(
        self,
        cache: KVCache,
        *,
        codec: str = "tkv2",
        error: float | None = None,
        bits: float | None = None,
        max_error: float | None = None,
        lossless: bool = False,
        slots: Any = None,
        lane_ch: int | None = None,
        threads: int | None = None,
        progress: Progress | None = None,
    ) -> None:
        self._coder = _coder(codec)
        self._setting = Setting.one_of(lossless, error=error, bits=bits, max_error=max_error)
        layout, self._sources = sources_of(cache, slots)
        self._header = container.Header(
            codec, dict([self._setting]), self._coder.piece_tokens(layout), layout
        )
        self._lane_ch, self._threads, self._progress = lane_ch, thread_count(threads), progress

    def max_size(self) -> int:
        arrays = self._header.layout.arrays
        most: int = self._header.front_bytes + sum(map(self._coder.most_bytes, arrays))
        if self._setting.name == "bits" and (values := self._header.layout.size):
            return min(most, int(self._setting.value * values / 8))
        return most

    def write(self, out: Output) -> int:
        return container.write(out, self._header, self.runs())

    def runs(self) -> Iterator[container.Run]:
        """The pieces, on the device that coded them."""
        header, setting = self._header, self._setting
        encoder = self._coder.Encoder(
            self._sources, header.piece_tokens, setting, self._threads, self._lane_ch
        )

        def size_at(error: float) -> int:
            runs = self._reported(encoder.runs(Setting("error", error)))
            return header.front_bytes + sum(sum(run.sizes) for run in runs)

        if setting.name == "bits":
            setting = Setting("error", error_for_bits(size_at, setting.value, header.layout.size))
        return self._reported(encoder.runs(setting))

    def _reported(self, runs: Iterator[container.Run]) -> Iterator[container.Run]:
        done = 0
        for run in runs:
            yield run
            done += len(run.sizes)
            if self._progress:
                self._progress(done, self._header.first_pieces[-1])


def compress(cache: KVCache, **options: Unpack[Options]) -> bytes:
    """Compresses a cache, by default with loss, into the bytes of a .kvc file.

    Give at most one of `error`, `bits`, `max_error` and `lossless`; with none, `error` is 0.07.

    Args:
        codec: "tkv2", or "tkv1".
        error: the RMS error of each layer's keys, and of its values, as a share of their spread.
        bits: the most bits per value, counting every byte.
        max_error: the largest error of any value, before it is rounded to the output type.
        lossless: keep every bit.
        slots: the arrays are `[pages, heads, page_size, dim]`, and token `t` is at `slots[t]`.
        lane_ch: channels per TKV1 lane. Narrower lanes decode faster on a GPU, and take more room.
        threads: CPU threads; by default, all.
        progress: called with how much of a pass is done, and of how much.
    """
    out = io.BytesIO()
    Compression(cache, **options).write(FileOutput(out))
    return out.getvalue()


def compress_into(out: Any, cache: KVCache, **options: Unpack[Options]) -> int:
    """Like `compress`, into a buffer of at least `max_size` bytes. Returns how many it used."""
    return Compression(cache, **options).write(BufferOutput(out))


def max_size(cache: KVCache, **options: Unpack[Options]) -> int:
    """The most bytes that `compress` needs for any cache of these shapes, with these options."""
    return Compression(cache, **options).max_size()


def plan(
    data: Any,
    *,
    device: object = None,
    tokens: tuple[int | None, int | None] | None = None,
    layers: Sequence[int] | None = None,
    verify: bool = True,
    threads: int | None = None,
) -> Plan:
    """Parses, checks and uploads compressed bytes, so that decoding them is one launch.

    Args:
        data: any buffer, or a list of consecutive chunks. It is not needed after this call.
        device: where to decode; by default the current GPU, or the CPU if there is none.
        tokens: `(t0, t1)`, counted from the cache's first token. Other tokens are not read.
        layers: the layers to decode. Others are not read.
        verify: check the pieces' checksums. Turn it off only for bytes that were checked before.
    """
    return _plan(Selection(data, tokens, layers), resolve_device(device), verify, threads, True)


def decompress(
    data: Any,
    *,
    device: object = "cpu",
    dtype: object = None,
    tokens: tuple[int | None, int | None] | None = None,
    layers: Sequence[int] | None = None,
    verify: bool = True,
    threads: int | None = None,
    progress: Progress | None = None,
) -> KVCache:
    """A cache of new torch tensors, of their first types or of `dtype`. See `plan` for the rest."""
    import torch

    selection = Selection(data, tokens, layers)
    layout = selection.extent.result(None if dtype is None else dtype_name(dtype))
    ready = _plan(selection, resolve_device(device), verify, threads, False)
    try:
        cache = KVCache.assemble(
            layout,
            lambda a: torch.empty(a.shape, dtype=getattr(torch, a.dtype), device=ready.device),
        )
    except RuntimeError:
        raise KVCodecError(
            f"{layout.nbytes:,} bytes do not fit on {ready.device}; decode fewer tokens or layers"
        ) from None
    ready.run(cache.keys, cache.values, progress=progress)
    ready.check()
    return cache


def decompress_into(
    data: Any,
    keys: Sequence[Array],
    values: Sequence[Array] | None = None,
    *,
    slots: Any = None,
    tokens: tuple[int | None, int | None] | None = None,
    layers: Sequence[int] | None = None,
    verify: bool = True,
    threads: int | None = None,
) -> None:
    """Decodes into the caller's tensors, on their device. See `plan` and `Plan.run`."""
    first = next(filter(is_array, keys), None) if hasattr(keys, "__iter__") else None
    if first is None:
        raise KVCodecError("keys must be a list of tensors, one for each layer")
    device = resolve_device(device_of(first))
    ready = _plan(Selection(data, tokens, layers), device, verify, threads, False)
    ready.run(keys, values, slots=slots)
    ready.check()


def verify(data: Any, *, threads: int | None = None, progress: Progress | None = None) -> None:
    """Checks every checksum, and decodes every stream without keeping the result."""
    ready = _plan(Selection(data, None, None), "cpu", True, threads, False)
    ready.run(decode_only=True, progress=progress)
    ready.check()


def _coder(name: object) -> Any:
    if not isinstance(name, str) or name not in _CODERS:
        raise KVCodecError(f"codec {brief(name)} is unknown; this kvcodec has {', '.join(_CODERS)}")
    return _CODERS[name]


def _plan(
    selection: Selection, device: str, verify: bool, threads: int | None, lasting: bool
) -> Plan:
    """Unless `lasting`, it is for one run, and needs the caller's bytes until that is checked."""
    decoder = _coder(selection.codec).decoder(
        selection, device, verify, thread_count(threads), lasting
    )
    return Plan(selection.extent, decoder, device)
