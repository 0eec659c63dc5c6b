"""Decodes a hit of a cache with layer groups or a tail, into new tensors or the caller's."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import groupby, pairwise
from typing import Any, Protocol

from kvcodec import codec
from kvcodec.cache import ExactArray, KVCache, exact_rows_of, keys_and_values, named_arrays
from kvcodec.codec.exact import ExactSelection
from kvcodec.coding.destinations import new_tensor
from kvcodec.coding.options import CodingOptions, DecodingOptions
from kvcodec.container import Container
from kvcodec.container.selection import Selection
from kvcodec.errors import DamagedDataError, KVCodecError, brief
from kvcodec.layout import EXACT_ROWS, STATES, ArrayLayout, Attributes, ExactLayout, Layout
from kvcodec.rope.layers import each_layer, one_if_alike
from kvcodec.runtime.arrays import Array
from kvcodec.runtime.threads import thread_count
from kvcodec.store import loading
from kvcodec.store.entry import Entry
from kvcodec.store.groups import Groups
from kvcodec.store.hits import Hit, Stretch, covers, firsts_in, states_in, stretch_in
from kvcodec.store.keys import CHUNK, PART
from kvcodec.store.loading import (
    Decode,
    Destinations,
    Restored,
    Target,
    decode_keywords,
    decode_leading,
)
from kvcodec.store.statistics import log
from kvcodec.store.tiers.protocol import PrefixUse
from kvcodec.store.writing import TierWriter


class Receiver(Protocol):
    """Says where the parts of one hit go."""

    device: str

    def at(self, t0: int, t1: int, layers: Mapping[int, int], stored: Layout) -> Target:
        """`layers` maps the model's layers to their numbers in the `stored` cache."""

    def exact(self, array: ExactLayout) -> ExactArray:
        """Returns the destination of these exact rows, from position 0 on."""

    def states(self, arrays: Sequence[ExactLayout]) -> Mapping[str, ExactArray]:
        """Returns the destinations of the states, which are stored in these forms."""


class CallersTensors:
    """The arguments of `get_into`."""

    def __init__(
        self,
        destinations: Destinations,
        window: int | Sequence[int | None] | None,
        states: Mapping[str, ExactArray] | None,
        exact_rows: Mapping[str, ExactArray] | None,
    ) -> None:
        self.destinations, self.device = destinations, destinations.device
        checked = Attributes.from_json({"window": window}, destinations.layers)
        self.windows = each_layer(checked.window, destinations.layers)
        self._exact = {
            STATES: named_arrays(STATES, states),
            EXACT_ROWS: named_arrays(EXACT_ROWS, exact_rows),
        }

    @property
    def wants_exact(self) -> bool:
        return any(self._exact.values())

    def check(self, groups: Groups) -> None:
        """Refuses destinations that a hit would leave unfilled, or that cannot take all of it."""
        if self.destinations.layers != len(groups.windows):
            raise KVCodecError(
                f"keys must be a list of {len(groups.windows)} tensors, one for each layer"
            )
        if bool(self._exact[STATES]) != groups.has_states:
            fact = "has states, so pass" if groups.has_states else "has no states, so leave out"
            raise KVCodecError(f"the stored cache {fact} states=")
        if self._exact[EXACT_ROWS].keys() != {array.name for array in groups.rows}:
            names = [array.name for array in groups.rows]
            raise KVCodecError(f"exact_rows must have a tensor for each of {brief(names)}")

    def at(self, t0: int, t1: int, layers: Mapping[int, int], stored: Layout) -> Target:
        return self.destinations.at(t0, t1, list(layers))

    def exact(self, array: ExactLayout) -> ExactArray:
        return self._exact[array.kind][array.name]

    def states(self, arrays: Sequence[ExactLayout]) -> Mapping[str, ExactArray]:
        return self._exact[STATES]


class NewCache:
    """The tensors that a `get` returns. Each is made when the first entry tells its shape."""

    def __init__(self, groups: Groups, length: int, chunk_tokens: int, device: str) -> None:
        self.device, self._groups, self._length, self._size = device, groups, length, chunk_tokens
        self._origins = restored_from(groups, length, chunk_tokens)
        self._arrays: dict[tuple[int, str], Array] = {}
        self._exact: dict[str, dict[str, Any]] = {STATES: {}, EXACT_ROWS: {}}

    def at(self, t0: int, t1: int, layers: Mapping[int, int], stored: Layout) -> Target:
        models = {number: layer for layer, number in layers.items()}
        rows = {}
        for array in stored.arrays:
            if (layer := models.get(array.layer)) is not None:
                origin, name = self._origins[layer], (layer, array.kind)
                if name not in self._arrays:
                    shape, dtype = array.form(self._length - origin)
                    self._arrays[name] = new_tensor(shape, dtype, self.device)
                rows[name] = self._arrays[name][..., t0 - origin : t1 - origin, :]
        keys = [rows[layer, "keys"] for layer in layers]
        return Target(keys, [rows.get((layer, "values")) for layer in layers], None)

    def exact(self, array: ExactLayout) -> ExactArray:
        named = self._exact[EXACT_ROWS]
        if array.name not in named:
            shape = array.with_rows(self._length // array.tokens_per_row(self._size)).shape
            named[array.name] = new_tensor(shape, array.dtype, self.device)
        return named[array.name]

    def states(self, arrays: Sequence[ExactLayout]) -> Mapping[str, ExactArray]:
        self._exact[STATES] = {a.name: new_tensor(a.shape, a.dtype, self.device) for a in arrays}
        return self._exact[STATES]

    def cache(self, last: Layout, metadata: dict[str, Any]) -> Restored:
        """Returns the cache, with just the windows' rows. `last` describes its last entry."""
        firsts = self._groups.firsts_needed(self._length)

        def rows(array: ArrayLayout) -> Any:
            skipped = firsts[array.layer] - self._origins[array.layer]
            return self._arrays[array.layer, array.kind][..., skipped:, :]

        start = firsts if any(firsts) else 0
        window = one_if_alike(list(self._groups.windows))
        attributes = last.attributes._replace(start=start, window=window, metadata=metadata)
        cache = KVCache(*keys_and_values(last, rows), **attributes._asdict())
        cache.states, cache.exact_rows = self._exact[STATES], self._exact[EXACT_ROWS]
        return cache


def restored_from(groups: Groups, length: int, chunk_tokens: int) -> list[int]:
    """Returns the position from which on each layer is restored.

    That is the start of a chunk, so that an engine's page in which a window begins is filled whole.
    """
    return [first - first % chunk_tokens for first in groups.firsts_needed(length)]


class Restoring:
    """One attempt to decode positions `[start, hit.length)`.

    Attributes:
        last: the layout of the last entry that was decoded, which in the end has every layer.
        metadata: the cache's.
    """

    last: Layout

    def __init__(
        self,
        writer: TierWriter,
        options: CodingOptions,
        gpu_bytes: int,
        groups: Groups,
        chunk_tokens: int,
        hit: Hit,
        start: int,
        receiver: Receiver,
    ) -> None:
        self._writer, self._stack, self._options = writer, writer.stack, options
        self._gpu_bytes, self._groups, self._size = gpu_bytes, groups, chunk_tokens
        self._hit, self._start, self._receiver = hit, start, receiver
        origins = restored_from(groups, hit.length, chunk_tokens)
        self._origins = [max(origin, start) for origin in origins]
        self._traits: dict[int, list[tuple[object, ...]]] = {}  # by the model's layer
        self.length = hit.length
        self.metadata: dict[str, Any] = {}

    def run(self, use: PrefixUse) -> bytes | None:
        """Returns the key of an entry that could not serve, or None if the hit is restored."""
        if self._receiver.device != "cpu":
            self._stack.pool.pin(self._receiver.device)
        for kind, alike in groupby(self._hit.stretches, lambda each: each.kind):
            decode = self._decode_chunks if kind in (CHUNK, PART) else self._decode_stretches
            if failed := decode(list(alike), use):
                return failed
        # States come last, since after a failed load the caller goes on from its own.
        if (key := self._hit.state) and not self._decode_states(key, use):
            return key
        return None

    def _decode_states(self, key: bytes, use: PrefixUse) -> bool:
        def decode(chunks: list[Container]) -> bool:
            exact, device = ExactSelection(Selection(chunks)), self._receiver.device
            outs = {
                (STATES, name): out for name, out in self._receiver.states(exact.arrays).items()
            }
            exact.check(outs, device)
            threads = thread_count(self._options.threads)
            exact.decode(outs, DecodingOptions(device, False, threads, reusable=False))
            return True

        return self._decode_one(key, partial(states_in, length=self._hit.length), decode, use)

    def _decode_stretches(self, stretches: list[Stretch], use: PrefixUse) -> bytes | None:
        for each in stretches:
            boundary = each.start - each.start % self._size
            opener = partial(stretch_in, layers=len(self._origins), boundary=boundary, end=each.end)
            if not self._decode_one(each.key, opener, partial(self._decode_stretch, each), use):
                return each.key
        return None

    def _decode_stretch(self, stretch: Stretch, chunks: list[Container]) -> bool:
        firsts = firsts_in(chunks[0])
        needed = [max(n, self._start) for n in self._groups.firsts_needed(self._hit.length)]
        if not covers(stretch._replace(firsts=firsts), needed):  # It has just been replaced.
            return False
        self.metadata = chunks[0].header.layout.attributes.metadata["metadata"] or self.metadata
        return self._decode(chunks, {n: n for n in range(len(firsts))}, firsts, stretch.end)

    def _decode_one(
        self, key: bytes, opener: Callable[[Entry], Container], decode: Decode[bool], use: PrefixUse
    ) -> bool:
        for fetched in self._stack.fetch([key]):
            try:
                layout = opener(fetched.entry).header.layout
            except DamagedDataError as error:
                self._stack.discard(fetched, error)
                return False
            if decode_leading(self._stack, [fetched], layout.start, layout.tokens, decode):
                self._writer.record_hits([fetched], use)
                return True
        return False

    def _decode_chunks(self, stretches: list[Stretch], use: PrefixUse) -> bytes | None:
        """Decodes whole chunks, or parts, in groups as they arrive."""
        size, done, first = self._size, 0, stretches[0].start // self._size
        layers = range(len(self._origins))
        numbers = {layer: layer for layer in layers}
        if stretches[0].kind == PART:
            full = self._groups.full_layers
            numbers = dict(zip(full, full if self._options.profile else layers, strict=False))
        count = len(layers) if self._options.profile else len(numbers)

        def decode(chunks: list[Container]) -> bool:
            layout = chunks[0].header.layout
            self.metadata = self.metadata if layout.start else layout.attributes.metadata
            end = layout.start + len(chunks) * size
            return len(layout.keys) == count and self._decode(
                chunks, numbers, [layout.start] * len(layers), end
            )

        gpu_bytes = None if self._receiver.device == "cpu" else self._gpu_bytes
        with contextlib.closing(self._stack.fetch([each.key for each in stretches])) as fetched:
            for group in loading.groups(fetched, first, self._options, gpu_bytes):
                length = len(group)
                if not decode_leading(self._stack, group, (first + done) * size, size, decode):
                    break
                self._writer.record_hits(group, use)
                done += len(group)
                if len(group) < length:
                    break
                group.clear()  # The next reads can have its buffers.
        return stretches[done].key if done < len(stretches) else None

    def _decode(
        self, chunks: list[Container], numbers: dict[int, int], firsts: list[int], end: int
    ) -> bool:
        """Decodes what the hit needs of consecutive entries. Returns False if they do not fit it.

        Args:
            numbers: maps the model's layers that the entries hold to their numbers there.
            firsts: where each of the model's layers begins in the entries.
        """
        layout, end = chunks[0].header.layout, min(end, self._hit.length)
        if not self._fits(chunks[0], numbers):
            log.warning(
                "the entry at token %d differs from those before it in shape, dtype or fp8 scale, "
                "so the hit ends there",
                layout.start,
            )
            return False
        origins = {layer: max(self._origins[layer], firsts[layer]) for layer in numbers}
        cuts = sorted({origin for origin in origins.values() if origin < end})
        for t0, t1 in pairwise([*cuts, end]):
            layers = {layer: numbers[layer] for layer, origin in origins.items() if origin <= t0}
            keys, values, slots = self._receiver.at(t0, t1, layers, layout)
            rows = {
                array.name: exact_rows_of(
                    self._receiver.exact(array), *array.rows_for(t0, t1, self._size)
                )
                for array in self._groups.rows
            }
            codec.decompress_into(
                chunks,
                keys,
                values,
                slots=slots,
                tokens=(t0 - layout.start, t1 - layout.start),
                layers=layers.values(),
                exact_rows=rows,
                gpu_bytes=self._gpu_bytes,
                **decode_keywords(self._options),
            )
        self.last = layout
        return True

    def _fits(self, stored: Container, numbers: dict[int, int]) -> bool:
        """Tells whether an entry agrees with the description, and with the entries before it."""
        traits = defaultdict(list)
        for number, *rest in stored.header.layout.traits:
            traits[number].append(tuple(rest))
        rows = [array.row_traits for array in self._groups.rows]
        return (
            len(stored.header.exact) == len(rows)
            and stored.header.row_traits == rows
            and all(
                self._traits.setdefault(layer, traits[number]) == traits[number]
                for layer, number in numbers.items()
            )
        )
