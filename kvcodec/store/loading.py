"""Decodes stored chunks, up to the first that cannot serve, into new tensors or the caller's."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np

from kvcodec import codec
from kvcodec.cache import KVCache
from kvcodec.codec.coders import coder_for_reading
from kvcodec.coding.destinations import new_tensors
from kvcodec.coding.options import CodingOptions
from kvcodec.coding.placement import cut_slots, is_for_each_layer
from kvcodec.container import Container
from kvcodec.container.selection import Selection, require_consecutive
from kvcodec.errors import DamagedDataError, KVCodecError, damaged
from kvcodec.layout import Form, Layout
from kvcodec.rope.layers import map_shared
from kvcodec.runtime.arrays import Array, SlotMap, device_of, is_array, resolve_device
from kvcodec.store.entry import Entry
from kvcodec.store.stack import Fetched, TierStack
from kvcodec.store.statistics import log

if TYPE_CHECKING:
    import torch

Restored: TypeAlias = KVCache["torch.Tensor"]
T = TypeVar("T")
Decode: TypeAlias = Callable[[list[Container]], T]
# Entries that are being read are decoded in groups of about as many as there are readers, but
# within these sizes. Each group costs the host a millisecond or two, and the last overlaps nothing.
_GROUP_ENTRIES, _MIN_GROUP_BYTES, _MAX_GROUP_BYTES = 8, 32 << 20, 192 << 20


class Fill(Protocol):
    """Decodes what consecutive chunks have of positions `[start, end)`."""

    def __call__(self, chunks: list[Container], start: int, end: int) -> None: ...


class Signature(NamedTuple):
    """What the entries of one prefix must agree in, array by array, to be joined in one cache."""

    shapes: list[tuple[int, str, int, int]]  # layer, kind, heads, dim
    types: list[tuple[str, float | None]]  # dtype, fp8 scale


def signature_of(layout: Layout, layers: Sequence[int] | None = None) -> Signature:
    """Returns the signature of a cache, or of a cache that has only some of its `layers`."""
    chosen = range(len(layout.keys)) if layers is None else layers
    rank = {layer: index for index, layer in enumerate(chosen)}
    arrays = [array for array in layout.arrays if array.layer in rank]
    return Signature(
        shapes=[(rank[array.layer], array.kind, array.heads, array.dim) for array in arrays],
        types=[(array.dtype, array.scale) for array in arrays],
    )


def chunk_in(entry: Entry, start: int, tokens: int) -> Container:
    """Returns the entry's .kvc, which is damaged unless it has `tokens` positions from `start`."""
    stored = entry.container
    if not stored or (stored.header.layout.start, stored.header.layout.tokens) != (start, tokens):
        raise damaged("it holds other positions than its key stands for")
    return stored


def decode_keywords(options: CodingOptions) -> dict[str, Any]:
    """Returns the keywords for decoding entries, whose checksums were verified on their way in."""
    return {"profile": options.profile, "threads": options.threads, "verify": False}


def groups(
    fetched: Iterable[Fetched], first: int, options: CodingOptions, gpu_bytes: int | None
) -> Iterator[list[Fetched]]:
    """Cuts a prefix, from chunk number `first` on, into the groups that are decoded together.

    Groups end at multiples of a power of two. Prompts of any length therefore share most of them,
    and with them the decoder's tables.
    """
    group: list[Fetched] = []
    coder = None
    for number, each in enumerate(fetched, first + 1):
        group.append(each)
        size, limits = each.entry.size, []
        if each.was_read:
            limits += [max(_GROUP_ENTRIES, _MIN_GROUP_BYTES // size), _MAX_GROUP_BYTES // size]
        if gpu_bytes is not None and (stored := each.entry.container):
            with contextlib.suppress(KVCodecError):  # Decoding will say what is wrong.
                coder = coder or coder_for_reading(stored.header, options.profile)
                limits.append(gpu_bytes // max(coder.decoding_bytes(stored.header, stored.size), 1))
        if limits:
            count = 1 << max(min(limits).bit_length() - 1, 0)
            if number % count == 0 or len(group) >= count:
                yield group
                group = []
    if group:
        yield group


def decode_leading(
    stack: TierStack,
    fetched: list[Fetched],
    start: int,
    size: int,
    decode: Decode[T],
    after: Container | None = None,
) -> T | None:
    """Decodes consecutive chunks of `size` tokens from `start` on. Returns None if none can serve.

    It cuts `fetched` short, in place, at the first chunk that cannot serve. Such chunks are rare,
    since their checksums are right, so it looks for them only after `decode` has failed. If it
    finds none, the fault is the caller's or the machine's, and is raised.

    `after` is the chunk before the first, if that was decoded as a part of the same cache.
    """
    while fetched:
        try:
            chunks = [chunk_in(f.entry, start + i * size, size) for i, f in enumerate(fetched)]
            if after:
                require_consecutive([after.header, chunks[0].header])
            return decode(chunks)
        except KVCodecError:
            if (usable := _count_usable(stack, fetched, start, size, after)) == len(fetched):
                raise
            del fetched[usable:]
    return None


def _count_usable(
    stack: TierStack, fetched: list[Fetched], start: int, size: int, last: Container | None
) -> int:
    """Counts the leading chunks that can follow `last`, and discards all that are damaged."""
    usable = 0
    for index, each in enumerate(fetched):
        try:
            stored = chunk_in(each.entry, start + index * size, size)
            if damage := each.entry.find_damage():
                raise damage
            if usable < index:  # The hit has already ended.
                continue
            if not last or _can_follow(last, stored):
                usable, last = usable + 1, stored
            else:
                stack.suspects.remember(each.key)
                log.warning(
                    "the chunk at token %d differs from those before it in dtype or fp8 scale, "
                    "so the hit ends there",
                    stored.header.layout.start,
                )
        except DamagedDataError as error:
            stack.discard(each, error)
    return usable


def _can_follow(earlier: Container, later: Container) -> bool:
    """Returns False for another dtype or scale, which a sound writer may have chosen.

    Any other difference is damage, and is raised.
    """
    first, second = signature_of(earlier.header.layout), signature_of(later.header.layout)
    if first.shapes == second.shapes and first.types != second.types:
        return False
    try:
        require_consecutive([earlier.header, later.header])
    except KVCodecError as error:
        raise damaged(f"it does not fit the chunk before it ({error})") from None
    return True


class Target(NamedTuple):
    """The arguments with which `decompress_into` puts some tokens in their places."""

    keys: Sequence[Array]
    values: Sequence[Array | None] | None
    slots: SlotMap | None


class Destinations:
    """Token `t` belongs in row `t` of each tensor, or with `slots` in slot `slots[t]`."""

    def __init__(
        self, keys: Sequence[Array], values: Sequence[Array | None] | None, slots: SlotMap | None
    ) -> None:
        self._keys = list(keys) if _is_iterable(keys) else []
        if not self._keys or not all(map(is_array, self._keys)):
            raise KVCodecError("keys must be a list of tensors, one for each layer")
        if values is not None and not _is_iterable(values):
            raise KVCodecError("values must be a list of tensors, one for each layer")
        self._values = None if values is None else list(values)
        self._slots, self._slot_count = None, 0
        if slots is not None:
            self._slots, self._slot_count = checked_slots(slots, len(self._keys))
        self.device = resolve_device(device_of(self._keys[0]))

    def fill(
        self, chunks: list[Container], start: int, end: int, options: CodingOptions, gpu_bytes: int
    ) -> None:
        """Decodes what consecutive chunks have of positions `[start, end)`."""
        layout = chunks[0].header.layout
        t0, t1 = max(layout.start, start), min(layout.start + len(chunks) * layout.tokens, end)
        keys, values, slots = self.at(t0, t1)
        tokens, keywords = (t0 - layout.start, t1 - layout.start), decode_keywords(options)
        keywords["gpu_bytes"] = gpu_bytes
        codec.decompress_into(chunks, keys, values, slots=slots, tokens=tokens, **keywords)

    @property
    def layers(self) -> int:
        return len(self._keys)

    def at(self, t0: int, t1: int, layers: Sequence[int] | None = None) -> Target:
        """Returns where positions `[t0, t1)` go, for some layers or for all."""
        keys, values, slots = self._keys, self._values, self._slots
        if layers is not None:
            if values is not None and len(values) != len(keys):
                raise KVCodecError(f"values must be a list of {len(keys)} tensors, as keys is")
            keys, values = [keys[n] for n in layers], values and [values[n] for n in layers]
            slots = [slots[n] for n in layers] if is_for_each_layer(slots) else slots
        if slots is None:
            values = values and [None if each is None else _rows(each, t0, t1) for each in values]
            return Target([_rows(each, t0, t1) for each in keys], values, None)
        if self._slot_count < t1:
            raise KVCodecError(
                f"there are {self._slot_count} slots, but {t1} tokens are stored; slots count "
                "from the first token, and end= takes fewer"
            )
        return Target(keys, values, cut_slots(slots, t0, t1))


class NewTensors:
    """The tensors that a `get` returns, which are made once the first chunks tell their shapes."""

    def __init__(self, device: str, options: CodingOptions, gpu_bytes: int) -> None:
        self._device, self._options, self._gpu_bytes = device, options, gpu_bytes
        self._cache: Restored | None = None

    def fill(self, chunks: list[Container], start: int, end: int) -> None:
        """Decodes the next chunks of positions `[start, end)`, where `start` is 0."""
        first = chunks[0].header.layout
        if not first.start:
            if len(chunks) * first.tokens >= end:
                keywords = {"device": self._device, **decode_keywords(self._options)}
                self._cache = codec.decompress(chunks, tokens=(start, end), **keywords)
                return
            layout = _lengthened(Selection(chunks[0]).result(None), end)
            self._cache = KVCache(*new_tensors(layout, self._device), **layout.attributes._asdict())
        assert self._cache is not None
        Destinations(self._cache.keys, self._cache.values, None).fill(
            chunks, start, end, self._options, self._gpu_bytes
        )

    def first(self, tokens: int) -> Restored | None:
        """Returns the cache, cut to the tokens that were filled."""
        if not (cache := self._cache) or not tokens:
            return None
        if cache.keys[0].shape[-2] == tokens:
            return cache
        return KVCache.assemble(cache.layout(), lambda a: cache.array(a)[..., :tokens, :].clone())


def _lengthened(layout: Layout, tokens: int) -> Layout:
    def longer(form: Form) -> Form:
        return form._replace(shape=(*form.shape[:-2], tokens, form.shape[-1]))

    values = layout.values and tuple(form and longer(form) for form in layout.values)
    return replace(layout, keys=tuple(map(longer, layout.keys)), values=values)


def _is_iterable(layers: object) -> bool:
    """An array without axes claims to be iterable, but is not."""
    return isinstance(layers, Iterable) and getattr(layers, "ndim", 1) > 0


def _rows(array: Array, t0: int, t1: int) -> Array:
    if not (is_array(array) and array.ndim > 2 and array.shape[-2] >= t1):
        raise KVCodecError(
            f"destinations must be [heads, tokens, dim] with room for the {t1} tokens that "
            "are stored; pass end= to take fewer, or slots= for pages"
        )
    return array[..., t0:t1, :]


def checked_slots(slots: SlotMap, layers: int) -> tuple[SlotMap, int]:
    """Returns slots as arrays that can be cut into chunks, and the number of their tokens.

    The codec checks their values.
    """
    if not is_for_each_layer(slots):
        return (flat := _flat_slots(slots)), len(flat)
    maps = map_shared(_flat_slots, slots)
    lengths = set(map(len, maps))
    if len(slots) != layers or len(lengths) > 1:
        raise KVCodecError(f"slots must be one flat array, or {layers} that are equally long")
    return maps, lengths.pop()


def _flat_slots(slots: SlotMap) -> Array:
    with contextlib.suppress(TypeError, ValueError):
        if (array := slots if is_array(slots) else np.asarray(slots)).ndim == 1:
            return array
    raise KVCodecError("slots must be a flat array of integers")
