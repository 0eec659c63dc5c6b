"""Joins the caches of single prompts into the cache of a padded batch, and takes that apart.

A store holds each prompt without padding, from position 0 on. In a batch, a row's position `p` is
column `lead + p`. Here two rows with leads 0 and 3 are joined up to column 6:

    column   0 1 2 3 4 5 | 6 7
    row 0    a b c d e f | g h      The model computes the columns from 6 on.
    row 1    . . . u v w | x y      Padding is zeros, which the mask hides.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, NamedTuple, Protocol

import torch
from torch import Tensor

from kvcodec.cache import KVCache
from kvcodec.integrations import hf, hf_calls, hf_layers
from kvcodec.layout import ArrayLayout
from kvcodec.rope import Rope
from kvcodec.rope.layers import each_layer, of_layers

if TYPE_CHECKING:
    from transformers import Cache, PreTrainedModel
    from transformers.utils import ModelOutput

    from kvcodec.integrations.hf_attention import QuantizedModelCache


class Prefix(NamedTuple):
    """What is computed of one row, if anything, and how much padding comes before it."""

    cache: KVCache[Tensor] | None
    lead: int = 0


class Batch(Protocol):
    """A transformers cache, `past`, that begins with the rows' prefixes and gives the rows back."""

    past: Cache

    def recorded(self) -> AbstractContextManager[object]:
        """Returns the context in which the model must run, for `rows` to have all tokens."""

    def follow(self, output: ModelOutput) -> None:
        """Takes note of the cache that `generate` ended with."""

    def rows(self, indices: Sequence[int]) -> Iterator[KVCache[Tensor]]:
        """Yields these rows' caches as they are now, without their padding."""


class PlainBatch:
    """A `Batch` in a `DynamicCache`, which begins with a copy of what `stacked` has made.

    `into` is the caller's empty cache, if that is to be the one.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        cache: KVCache[Tensor] | None,
        leads: Sequence[int],
        into: Cache | None = None,
    ) -> None:
        self._config, self._leads = model.config, leads
        self.past = hf_calls.restored_cache(model, cache) if cache else hf_calls.empty_cache(model)
        if into is not None:
            into.layers, self.past = self.past.layers, into
        self._recording = hf.Recording(self.past)

    def recorded(self) -> AbstractContextManager[object]:
        return self._recording

    def follow(self, output: ModelOutput) -> None:
        self.past = hf_calls.cache_in(output)

    def rows(self, indices: Sequence[int]) -> Iterator[KVCache[Tensor]]:
        batch = hf.from_transformers(self.past, self._config, recording=self._recording)
        return (_row_of(batch, index, self._leads[index]) for index in indices)


class QuantizedBatch:
    """A `Batch` in an empty `QuantizedModelCache`. `mask` covers the columns that it is given.

    Its rows are the keys and values as they were before quantising. Quantising those again gives
    the same blocks, so no loss adds up over turns. They are kept in host memory, since the caller
    chose this cache to save the GPU's.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        prefixes: Sequence[Prefix],
        mask: Tensor,
        past: QuantizedModelCache,
    ) -> None:
        self.past, self._config, self._prefixes = past, model.config, prefixes
        self._columns = mask.shape[1]
        self._given: list[list[tuple[Tensor, Tensor]]] = [[] for _ in past.own_layers]
        if not self._columns:
            return
        devices = hf_calls.layer_devices(model)
        for index, layer in enumerate(past.own_layers):
            rows = [_pair(prefix.cache, index) for prefix in prefixes]
            start = max(_starts(cache)[index] for cache, _ in prefixes if cache)
            layer.fill(rows, mask, start=start, device=devices.get(layer.index, model.device))

    @contextmanager
    def recorded(self) -> Iterator[None]:
        for layer, given in zip(self.past.own_layers, self._given, strict=True):
            layer.unquantized = given
        try:
            yield
        finally:
            for layer in self.past.own_layers:
                layer.unquantized = None

    def follow(self, output: ModelOutput) -> None:
        """Keeps the caller's cache, since one that a model puts in its place is not recorded."""

    def rows(self, indices: Sequence[int]) -> Iterator[KVCache[Tensor]]:
        for index in indices:
            cache, lead = self._prefixes[index]
            padding, keys, values = max(lead - self._columns, 0), [], []
            for layer, given in enumerate(self._given):
                new = [torch.cat([pair[n][index] for pair in given], -2) for n in range(2)]
                pair = [x[:, padding:] for x in new]
                if old := _pair(cache, layer):
                    pair = [torch.cat(parts, -2) for parts in zip(old, pair, strict=True)]
                keys.append(pair[0][None])
                values.append(pair[1][None])
            rope = Rope.from_config(self._config, tokens=self.past.get_seq_length())
            rope = of_layers(rope, [layer.index for layer in self.past.own_layers])
            yield KVCache(keys, values, rope=rope, start=cache.start if cache else 0)


def stacked(prefixes: Sequence[Prefix], columns: int) -> KVCache[Tensor]:
    """Returns one cache for a batch's first `columns`. At least one prefix must have a cache."""
    held = [(row, cache, lead) for row, (cache, lead) in enumerate(prefixes) if cache]
    like, layouts = held[0][1], [cache.layout() for _, cache, _ in held]
    if len(prefixes) == 1 and max(layouts[0].ends) == columns:
        return like
    # A layer begins where the window that has slid furthest does. No row needs what is before.
    firsts = [[lead + start if start else 0 for start in _starts(cache)] for _, cache, lead in held]
    starts = list(map(max, zip(*firsts, strict=True)))

    def joined(parts: list[Tensor], begins: list[int], first: int) -> Tensor:
        """Lays each part from the column where it begins, in zeros for those from `first` on."""
        *axes, _, dim = parts[0].shape[1:]
        batch = parts[0].new_zeros(len(prefixes), *axes, columns - first, dim)
        for (row, _, _), part, begin in zip(held, parts, begins, strict=True):
            kept, at = part[0, ..., max(first - begin, 0) :, :], max(begin - first, 0)
            batch[row, ..., at : at + kept.shape[-2], :] = kept
        return batch

    def array(which: ArrayLayout) -> Tensor:
        parts = [_batched(cache.array(which)) for _, cache, _ in held]
        begins = [lead + _starts(cache)[which.layer] for _, cache, lead in held]
        return joined(parts, begins, first=starts[which.layer])

    batch = like.converted(array)
    batch.start = starts if any(starts) else 0
    for name in like.exact_rows:
        parts = [cache.exact_rows[name] for _, cache, _ in held]
        begins = [0 if hf_layers.skips_padding(name) else lead for _, _, lead in held]
        batch.exact_rows[name] = joined(parts, begins, first=0)
    for name, state in like.states.items():  # Zeros are the state before a row's first token.
        batch.states[name] = state.new_zeros(len(prefixes), *state.shape[1:])
        for row, cache, _ in held:
            batch.states[name][row] = cache.states[name][0]
    return batch


def leading(cache: KVCache[Tensor], tokens: int) -> KVCache[Tensor]:
    """Returns a view of the positions before `tokens`, in a cache without states."""
    cut = cache.converted(lambda array: cache.array(array)[..., : tokens - array.start, :])
    cut.exact_rows = {name: rows[..., :tokens, :] for name, rows in cache.exact_rows.items()}
    return cut


def _row_of(batch: KVCache[Tensor], index: int, lead: int) -> KVCache[Tensor]:
    """Returns a view of one row, with positions that count from its first real token."""
    row = batch.converted(
        lambda array: batch.array(array)[index : index + 1, :, max(lead - array.start, 0) :]
    )
    starts = [max(start - lead, 0) for start in _starts(batch)]
    row.start = starts if any(starts) else 0
    row.states = {name: x[index : index + 1] for name, x in batch.states.items()}
    for name, rows in batch.exact_rows.items():
        begin = 0 if hf_layers.skips_padding(name) else lead
        row.exact_rows[name] = rows[index : index + 1].narrow(-2, begin, rows.shape[-2] - lead)
    return row


def _starts(cache: KVCache[Tensor]) -> list[int]:
    return list(each_layer(cache.start, len(cache.keys)))


def _batched(array: Tensor) -> Tensor:
    return array if array.ndim == 4 else array[None]


def _pair(cache: KVCache[Tensor] | None, layer: int) -> tuple[Tensor, Tensor] | None:
    """Returns a layer's keys and values as `[heads, tokens, dim]`, if there is a cache."""
    if cache is None:
        return None
    keys, values = cache.layout().arrays[2 * layer : 2 * layer + 2]
    return _batched(cache.array(keys))[0], _batched(cache.array(values))[0]
