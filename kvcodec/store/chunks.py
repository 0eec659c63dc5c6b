"""Cuts a cache into chunks, and decodes stored ones."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, TypedDict, TypeVar

import numpy as np

from kvcodec import codec
from kvcodec.arrays import is_array
from kvcodec.cache import KVCache
from kvcodec.coders import checked_profile
from kvcodec.container import Container
from kvcodec.errors import KVCodecError, brief, damaged
from kvcodec.layout import each_layer
from kvcodec.rate import DEFAULT_KL, Setting
from kvcodec.selection import Selection
from kvcodec.store.entry import Entry
from kvcodec.store.stack import Found, Stack

Result = TypeVar("Result")


class CodingOptions(TypedDict, total=False):
    """See `compress`."""

    codec: str
    profile: Any
    error: float | None
    bits: float | None
    max_error: float | None
    kl: float | None
    lossless: bool
    lane_ch: int | None
    threads: int | None


class Coding:
    """A store's options for `compress`, checked.

    Attributes:
        method: all of them that decide the bytes, with defaults filled in.
        decoding: the options for decoding entries, which were checked on their way in.
    """

    def __init__(self, options: CodingOptions) -> None:
        for name in options.keys() - CodingOptions.__annotations__.keys():
            raise KVCodecError(f"a store has no option {brief(name)}")
        self._options, self.profile = options, checked_profile(options.get("profile"))
        empty = KVCache([np.empty((1, 0, 2), np.float32)])
        if self.profile:
            empty = KVCache.assemble(self.profile.layout, lambda a: np.empty(a.shape, np.float32))
        codec.max_size(empty, **options)  # refuses what `compress` would

        given: dict[str, Any] = {n: options.get(n) for n in ("error", "bits", "max_error", "kl")}
        if self.profile and given["bits"] is None and given["kl"] is None:
            given["kl"] = DEFAULT_KL
        self.method = {
            "codec": options.get("codec", "tkv2"),
            "setting": Setting.one_of(options.get("lossless", False), **given),
            "lane_ch": options.get("lane_ch"),
            "profile": self.profile.hash if self.profile else None,
        }
        self.decoding: dict[str, Any] = {"profile": self.profile, "verify": False}
        self.decoding["threads"] = options.get("threads")

    def entry(self, key: bytes, cache: KVCache, tokens: int, slots: Any = None) -> Entry:
        return Entry.coded(key, cache, tokens, {**self._options, "slots": slots})


def cut(cache: KVCache, t0: int, t1: int, layers: Sequence[int], paged: bool = False) -> KVCache:
    """A view of positions `[t0, t1)` of some layers. Only the first chunk takes the metadata."""
    count = len(cache.keys)
    starts = each_layer(cache.start, count)

    def rows(arrays: Any) -> Any:
        if arrays is None or paged:
            return arrays
        spans = ((arrays[i], slice(t0 - starts[i], t1 - starts[i])) for i in layers)
        return [None if array is None else array[..., span, :] for array, span in spans]

    def chosen(value: Any) -> Any:
        return [value[layer] for layer in layers] if isinstance(value, list) else value

    view = copy.copy(cache)  # `compress` checks it, so a constructor need not
    view.keys, view.values, view.rope = rows(cache.keys), rows(cache.values), chosen(cache.rope)
    view.key_scale, view.value_scale = chosen(cache.key_scale), chosen(cache.value_scale)
    view.start, view.metadata = t0, {} if t0 else cache.metadata
    return view


def rows_between(arrays: Any, t0: int, t1: int) -> Any:
    """Of destinations in which token `t` has row `t`."""
    if arrays is None:
        return None
    if not hasattr(arrays, "__iter__"):
        raise KVCodecError("keys and values must be lists of tensors, one for each layer")
    arrays = list(arrays)
    for array in arrays:
        if array is not None and not (is_array(array) and array.ndim > 2 and array.shape[-2] >= t1):
            raise KVCodecError(
                f"destinations must be [heads, tokens, dim] with room for the {t1} tokens that "
                "are stored; pass end= to take fewer, or slots= for pages"
            )
    return [None if array is None else array[..., t0:t1, :] for array in arrays]


def flat_slots(slots: Any) -> Any:
    try:
        slots = slots if is_array(slots) else np.asarray(slots)
    except (TypeError, ValueError):
        slots = np.empty(())
    if slots.ndim != 1:
        raise KVCodecError("slots must be a flat array of integers")
    return slots


def decode_leading(
    stack: Stack,
    found: list[Found],
    positions: range,
    decode: Callable[[list[Container]], Result],
) -> Result | None:
    """Decodes chunks that are to start at `positions`. Cuts `found` short at one that is unsound.

    Only a faulty writer makes such chunks, since their checksums are right. So they are looked for
    only after a failure, which is the caller's fault if there is none.
    """
    while found:
        try:
            chunks = map(_chunk, found, positions, [positions.step] * len(found))
            return decode(list(chunks))
        except KVCodecError:
            if not _cut_at_fault(stack, found, positions):
                raise
    return None


def _chunk(found: Found, start: int, tokens: int) -> Container:
    stored = found.entry.container
    if not stored or (stored.header.layout.origin, stored.header.layout.tokens) != (start, tokens):
        raise damaged("it holds other positions than its key stands for")
    return stored


def _cut_at_fault(stack: Stack, found: list[Found], positions: range) -> bool:
    sound: list[Container] = []
    for each, start in zip(found, positions, strict=False):
        try:
            stored = _chunk(each, start, positions.step)
            Selection([*sound[-1:], stored], None, None)
            codec.verify(stored)
        except KVCodecError as error:
            stack.discard(each.key, each.tier, error)
            del found[len(sound) :]
            return True
        sound.append(stored)
    return False
