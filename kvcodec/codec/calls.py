"""The public calls. docs/architecture.md follows one of them through the files."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Unpack

from kvcodec.cache import ExactArray, KVCache, named_arrays
from kvcodec.codec.coders import check_streams
from kvcodec.codec.compression import Compression, Options
from kvcodec.codec.exact import ExactSelection
from kvcodec.codec.parts import parts_of
from kvcodec.codec.planning import Plan
from kvcodec.coding.destinations import Layers, new_tensors
from kvcodec.coding.options import DEFAULT_GPU_BYTES, CodingOptions, DecodingOptions
from kvcodec.coding.profile_argument import ProfileArgument, checked_transform
from kvcodec.container.selection import Compressed, Selection, TokenRange
from kvcodec.errors import KVCodecError, whole_number
from kvcodec.layout import EXACT_ROWS, STATES
from kvcodec.runtime.arrays import Buffer, SlotMap, device_of, dtype_name, is_array, resolve_device
from kvcodec.runtime.threads import Progress, thread_count

if TYPE_CHECKING:
    import torch


def compress(
    cache: KVCache,
    options: CodingOptions | None = None,
    *,
    codec: str = "tkv2",
    profile: ProfileArgument = None,
    error: float | None = None,
    bits: float | None = None,
    max_error: float | None = None,
    kl: float | None = None,
    lossless: bool = False,
    mix: bool = False,
    lane_ch: int | None = None,
    threads: int | None = None,
    slots: SlotMap | None = None,
    progress: Progress | None = None,
) -> bytes:
    """Compresses a cache, by default with loss, into the bytes of a .kvc file.

    Give at most one of `error`, `bits`, `max_error`, `kl` and `lossless`. With none, `error` is
    0.07; or with a profile, `kl` is 0.004. The setting is that of the keys and values: states and
    exact rows are always kept without loss, and their bytes come on top of `bits`.

    Args:
        options: a `CodingOptions`, in place of the keywords from `codec` to `threads`.
        codec: "tkv2", or "tkv1".
        profile: the model's `Profile`, or its file's path. It goes with `kl` or `bits`.
        error: bounds the RMS error of each layer's keys, and of its values, as a share of their
            spread.
        bits: the most bits per value, counting every byte.
        max_error: the largest error of any value, before it is rounded to the output type.
        kl: the divergence of the model's predictions, in nats, by the profile's estimate.
        lossless: keep every bit.
        mix: code each 256 tokens together, which is smaller and takes more work. It goes with
            `error` or `bits`. A profile always does so.
        lane_ch: channels per TKV1 lane. Narrower lanes decode faster on a GPU, and take more room.
        threads: how many CPU threads to use; by default, all.
        slots: the arrays are `[pages, heads, page_size, dim]`, and token `t` is at `slots[t]`.
            It may also be a list with such a map for each layer.
        progress: is called as `progress(done, total)` while the pieces are coded.
    """
    # The keywords are spelt out above for `help`, and are passed on by their names.
    keywords = {name: value for name, value in locals().items() if name in Options.__annotations__}
    return Compression(cache, options, **keywords).to_bytes()


def compress_into(
    out: Buffer, cache: KVCache, options: CodingOptions | None = None, **keywords: Unpack[Options]
) -> int:
    """Compresses into a buffer of at least `max_size` bytes, and returns how many it used.

    The buffer may be a uint8 tensor on a GPU. The options are those of `compress`.
    """
    return Compression(cache, options, **keywords).write_into(out)


def max_size(
    cache: KVCache, options: CodingOptions | None = None, **keywords: Unpack[Options]
) -> int:
    """Returns the most bytes that `compress` needs for any cache of these shapes and options."""
    return Compression(cache, options, **keywords).max_size()


def plan(
    data: Compressed,
    *,
    device: "str | int | torch.device | None" = None,
    tokens: TokenRange | None = None,
    layers: Iterable[int] | None = None,
    profile: ProfileArgument = None,
    verify: bool = True,
    threads: int | None = None,
) -> Plan:
    """Parses, checks and uploads compressed bytes, so that decoding them is one launch.

    Args:
        data: any buffer, or a list of consecutive chunks. It is not needed after this call.
        device: where to decode; by default the current GPU, or the CPU if there is none.
        tokens: `(t0, t1)`, counted from the cache's first token. Other tokens are not read.
        layers: the layers to decode. Others are not read, and neither are states and exact rows.
            A plan takes keys and values only, so it needs this for a cache that has those.
        profile: the `Profile` that the bytes were compressed with, if any, or its file's path.
        verify: check the pieces' checksums. Turn it off only for bytes that were checked before.
        threads: how many CPU threads to use; by default, all.
    """
    selection = Selection(data, tokens, layers)
    options = DecodingOptions(resolve_device(device), verify, thread_count(threads), reusable=True)
    ExactSelection(selection, wanted=layers is None).check({}, options.device)
    return Plan(selection, checked_transform(profile), options)


def decompress(
    data: Compressed,
    *,
    device: "str | int | torch.device | None" = "cpu",
    dtype: object = None,
    tokens: TokenRange | None = None,
    layers: Iterable[int] | None = None,
    profile: ProfileArgument = None,
    verify: bool = True,
    threads: int | None = None,
    progress: Progress | None = None,
) -> "KVCache[torch.Tensor]":
    """Decodes into new tensors, of the types that the cache had or of `dtype`. See `plan`.

    `dtype` is that of the keys and values. States come only if `tokens` reaches the cache's end.
    """
    selection = Selection(data, tokens, layers)
    layout = selection.result(None if dtype is None else dtype_name(dtype))
    options = DecodingOptions(resolve_device(device), verify, thread_count(threads), reusable=False)
    exact = ExactSelection(selection, wanted=layers is None)
    ready = Plan(selection, checked_transform(profile), options)
    keys, values = new_tensors(layout, ready.device)
    ready.run(keys, values, progress=progress)
    cache = KVCache(keys, values, **layout.attributes._asdict())  # while a GPU is busy
    ready.check()
    exact.decode(tensors := exact.new_tensors(options.device), options)
    for (kind, name), tensor in tensors.items():
        getattr(cache, kind)[name] = tensor
    return cache


def decompress_into(
    data: Compressed,
    keys: Layers,
    values: Layers | None = None,
    *,
    slots: SlotMap | None = None,
    tokens: TokenRange | None = None,
    layers: Iterable[int] | None = None,
    profile: ProfileArgument = None,
    verify: bool = True,
    threads: int | None = None,
    gpu_bytes: int = DEFAULT_GPU_BYTES,
    states: Mapping[str, ExactArray] | None = None,
    exact_rows: Mapping[str, ExactArray] | None = None,
) -> None:
    """Decodes into the caller's tensors, on their device. See `plan` and `Plan.run`.

    Args:
        gpu_bytes: about the most GPU memory for the matrices of `mix` or of a profile, and for
            bytes that wait for their checksums. With less, fewer tokens are decoded at a time, and
            the host checks more.
        states, exact_rows: a tensor for each of the cache's, of its shape and type. The latter
            hold just the selected tokens' rows.
    """
    first = next(filter(is_array, keys), None) if hasattr(keys, "__iter__") else None
    if first is None:
        raise KVCodecError("keys must be a list of tensors, one for each layer")
    device = resolve_device(device_of(first))
    options = DecodingOptions(device, verify, thread_count(threads), reusable=False)
    options = options._replace(gpu_bytes=whole_number("gpu_bytes", gpu_bytes, 0, 1 << 62))
    selection = Selection(data, tokens, layers)
    given = {STATES: named_arrays(STATES, states), EXACT_ROWS: named_arrays(EXACT_ROWS, exact_rows)}
    outs = {(kind, name): out for kind, named in given.items() for name, out in named.items()}
    exact = ExactSelection(selection, wanted=layers is None or bool(outs))
    exact.check(outs, device)
    ready = Plan(selection, checked_transform(profile), options)
    ready.run(keys, values, slots=slots)
    ready.check()
    exact.decode(outs, options)


def verify(
    data: Compressed, *, threads: int | None = None, progress: Progress | None = None
) -> str | None:
    """Checks every checksum, and decodes every stream without keeping the result.

    Bytes that were made with a profile can be checked without it. For those, it returns the hash
    of the profile that restoring them needs, and otherwise None.
    """
    selection = Selection(data)
    options = DecodingOptions("cpu", verify=True, threads=thread_count(threads), reusable=False)
    for stored in selection.containers:
        stored.frame()
        if stored.header.exact:
            check_streams(Selection(stored.exact()), options, None)
    for part in parts_of(selection):
        check_streams(part.selection, options, progress)
    transform = selection.headers[0].transform
    return transform.hash if transform else None
