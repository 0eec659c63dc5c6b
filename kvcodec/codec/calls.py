"""The public calls: they pick a coder and a device, and put the container around them."""

import io
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Unpack

from kvcodec.cache import KVCache, keys_and_values
from kvcodec.codec.coders import decoder_for
from kvcodec.codec.compression import Compression, Options
from kvcodec.codec.planning import Plan
from kvcodec.coding.options import CodingOptions
from kvcodec.coding.outputs import BufferOutput, FileOutput
from kvcodec.coding.small_rows import SmallRows
from kvcodec.container.selection import Selection
from kvcodec.errors import KVCodecError
from kvcodec.runtime.arrays import Array, Buffer, device_of, dtype_name, is_array, resolve_device
from kvcodec.runtime.threads import Progress, thread_count

if TYPE_CHECKING:  # importing it imports torch
    import torch

    from kvcodec.profile import Profile


def compress(
    cache: KVCache, options: CodingOptions | None = None, **keywords: Unpack[Options]
) -> bytes:
    """Compresses a cache, by default with loss, into the bytes of a .kvc file.

    Give at most one of `error`, `bits`, `max_error`, `kl` and `lossless`. With none, `error` is
    0.07; or with a profile, `kl` is 0.004.

    Args:
        codec: "tkv2", or "tkv1".
        error: bounds the RMS error of each layer's keys, and of its values, as a share of their
            spread.
        bits: the most bits per value, counting every byte.
        max_error: the largest error of any value, before it is rounded to the output type.
        kl: the divergence of the model's predictions, in nats, by the profile's estimate.
        profile: the model's, from `calibrate`. It goes with `kl` or `bits`.
        lossless: keep every bit.
        slots: the arrays are `[pages, heads, page_size, dim]`, and token `t` is at `slots[t]`.
        lane_ch: channels per TKV1 lane. Narrower lanes decode faster on a GPU, and take more room.
        threads: CPU threads; by default, all.
        progress: called with how much of a pass is done, and of how much.
    """
    out = io.BytesIO()
    Compression(cache, options, **keywords).write(FileOutput(out))
    return out.getvalue()


def compress_into(
    out: Buffer, cache: KVCache, options: CodingOptions | None = None, **keywords: Unpack[Options]
) -> int:
    """Like `compress`, into a buffer of at least `max_size` bytes. Returns how many it used."""
    return Compression(cache, options, **keywords).write(BufferOutput(out))


def max_size(
    cache: KVCache, options: CodingOptions | None = None, **keywords: Unpack[Options]
) -> int:
    """The most bytes that `compress` needs for any cache of these shapes, with these options."""
    return Compression(cache, options, **keywords).max_size()


def plan(
    data: Any,
    *,
    device: object = None,
    tokens: tuple[int | None, int | None] | None = None,
    layers: Sequence[int] | None = None,
    profile: "Profile | None" = None,
    verify: bool = True,
    threads: int | None = None,
) -> Plan:
    """Parses, checks and uploads compressed bytes, so that decoding them is one launch.

    Args:
        data: any buffer, or a list of consecutive chunks. It is not needed after this call.
        device: where to decode; by default the current GPU, or the CPU if there is none.
        tokens: `(t0, t1)`, counted from the cache's first token. Other tokens are not read.
        layers: the layers to decode. Others are not read.
        profile: the one that the bytes were compressed with, if any.
        verify: check the pieces' checksums. Turn it off only for bytes that were checked before.
    """
    return _plan(
        Selection(data, tokens, layers), profile, resolve_device(device), verify, threads, True
    )


def decompress(
    data: Any,
    *,
    device: object = "cpu",
    dtype: object = None,
    tokens: tuple[int | None, int | None] | None = None,
    layers: Sequence[int] | None = None,
    profile: "Profile | None" = None,
    verify: bool = True,
    threads: int | None = None,
    progress: Progress | None = None,
) -> "KVCache[torch.Tensor]":
    """A cache of new torch tensors, of their first types or of `dtype`. See `plan` for the rest."""
    import torch

    selection = Selection(data, tokens, layers)
    layout = selection.extent.result(None if dtype is None else dtype_name(dtype))
    ready = _plan(selection, profile, resolve_device(device), verify, threads, False)
    try:
        keys, values = keys_and_values(
            layout,
            lambda a: torch.empty(a.shape, dtype=getattr(torch, a.dtype), device=ready.device),
        )
    except RuntimeError:
        raise KVCodecError(
            f"{layout.nbytes:,} bytes do not fit on {ready.device}; decode fewer tokens or layers"
        ) from None
    ready.run(keys, values, progress=progress)
    cache = KVCache(keys, values, **layout.attributes._asdict())  # while a GPU is busy
    ready.check()
    return cache


def decompress_into(
    data: Any,
    keys: Sequence[Array],
    values: Sequence[Array | None] | None = None,
    *,
    slots: Any = None,
    tokens: tuple[int | None, int | None] | None = None,
    layers: Sequence[int] | None = None,
    profile: "Profile | None" = None,
    verify: bool = True,
    threads: int | None = None,
) -> None:
    """Decodes into the caller's tensors, on their device. See `plan` and `Plan.run`."""
    first = next(filter(is_array, keys), None) if hasattr(keys, "__iter__") else None
    if first is None:
        raise KVCodecError("keys must be a list of tensors, one for each layer")
    device = resolve_device(device_of(first))
    ready = _plan(Selection(data, tokens, layers), profile, device, verify, threads, False)
    ready.run(keys, values, slots=slots)
    ready.check()


def verify(data: Any, *, threads: int | None = None, progress: Progress | None = None) -> None:
    """Checks every checksum, and decodes every stream without keeping the result.

    Bytes that were made with a profile can be checked without it.
    """
    selection = Selection(data, None, None)
    for stored in selection.containers:
        if stored.header.origin:
            stored.frame()
    if selection.extent.headers[0].transform:
        selection.first_position(verify=True)
        SmallRows(selection, "cpu", verify=True, lasting=True)
        selection = selection.coefficients(len(selection.extent.layers))
    ready = _plan(selection, None, "cpu", True, threads, False)
    ready.run(decode_only=True, progress=progress)
    ready.check()


def _plan(
    selection: Selection,
    profile: "Profile | None",
    device: str,
    verify: bool,
    threads: int | None,
    lasting: bool,
) -> Plan:
    decoder = decoder_for(selection, profile, device, verify, thread_count(threads), lasting)
    return Plan(selection, decoder, device)
