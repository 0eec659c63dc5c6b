"""One layer of a `QuantizedModelCache`. `hf_attention` explains how a forward pass reaches it.

With `windows_only`, a sliding layer drops its oldest tokens. That waits for the GPU, so it is done
only when the layer is full, which is every `_MIN_GROWTH` tokens or a few more:

    dropped | under a page | _CROP_MARGIN | window - 1 | room for _MIN_GROWTH new tokens

A longer pass makes the layer grow, and it shrinks again as soon as that pass has attended.
"""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kvcodec.attention import QuantizedCache
from kvcodec.attention.smoothing import PAGE_TOKENS
from kvcodec.errors import KVCodecError
from kvcodec.integrations.hf import import_transformers
from kvcodec.integrations.hf_masks import PaddingMask

_MIN_GROWTH = 256  # A cache grows by this many tokens, or by an eighth if that is more.
_CROP_MARGIN = 64  # So many tokens can always be cropped from a sliding layer.
_transformers: Any = import_transformers()


class QuantizedLayer(_transformers.cache_utils.CacheLayerMixin):  # type: ignore[misc]
    """A `QuantizedCache` as a layer of a transformers cache.

    Attributes:
        index: the layer's number in the model.
        readers: how many of the model's layers attend over this one in a pass, itself included.
        awaited: how many of those have yet to attend in this pass.
        new: this pass's keys and values, until the last reader has attended.
        seen: the tokens as transformers counts them, with padding and with those that have left
            the window. A sequence's real tokens among them number its start plus its length.
        real: the mask that those tokens came with, on the CPU, or None if all are real.
        record_past: transformers' name for keeping all tokens until the next `crop`.
        unquantized: while it is a list, each pass adds its keys and values to it, in host memory.
    """

    is_sliding, is_croppable, supports_early_init = False, True, False

    def __init__(
        self,
        index: int,
        *,
        window: int | None,
        windows_only: bool,
        readers: int,
        capacity: int | None,
        settings: dict[str, Any],
    ) -> None:
        super().__init__()
        self.index, self.window, self.readers = index, window, readers
        self._capacity, self._settings = capacity, settings
        self._tokens_to_keep = (window or 0) - 1 + _CROP_MARGIN
        self._sliding_capacity = self._tokens_to_keep + PAGE_TOKENS + _MIN_GROWTH
        # A capacity that is smaller than that is the better bound.
        is_larger = capacity is None or capacity > self._sliding_capacity
        self._slides = windows_only and bool(window) and is_larger
        self.record_past = False
        self.unquantized: list[tuple[Tensor, Tensor]] | None = None
        self.reset()

    def reset(self) -> None:
        self.quantized: QuantizedCache | None = None
        self.real: Tensor | None = None
        self.new: tuple[Tensor, Tensor] | None = None
        self.seen, self.awaited, self.is_initialized = 0, 0, False
        self._seen_before = 0  # `seen` at the start of this pass
        self._longest = 0  # No sequence holds more. Asking the device would wait for it.
        self._backup: QuantizedCache | None = None  # the window from before a long pass

    @property
    def tokens_to_keep(self) -> int | None:
        """How many of a sequence's last tokens the layer must hold, or None for all."""
        return self._tokens_to_keep if self._slides and not self.record_past else None

    @property
    def settled(self) -> int:
        """`seen`, without the tokens of a pass that some reader has yet to attend in."""
        return min(self._seen_before, self.seen) if self.awaited else self.seen

    def activate_past_recording(self, **_: object) -> None:
        self.record_past = True

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        batch, heads, _, dim = key_states.shape
        capacity = 0 if self._slides else self._capacity or 0
        self.quantized = QuantizedCache(
            batch, heads, dim, capacity, device=key_states.device, **self._settings
        )
        self.is_initialized = True

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        """Stores nothing yet. The tag keeps these keys from being taken for the whole cache."""
        keys.kvcodec_is_cached = True  # type: ignore[attr-defined]
        self.new, self.awaited, self._seen_before = (keys, values), self.readers, self.seen
        return keys, values

    def attend(self, q: Tensor, mask: PaddingMask, **options: Any) -> Tensor:
        """Attends for one reader. The last one appends the real ones of the new tokens."""
        assert self.new is not None
        (k, v), window, is_last = self.new, self.window, self.awaited == 1
        is_first = self.awaited == self.readers
        if not is_first and (appended := self.seen - mask.seen):
            k, v = k[:, :, appended:], v[:, :, appended:]
        tokens = k.shape[2]
        seen = self.seen + tokens
        if window != mask.window and min(window or seen, seen) != min(mask.window or seen, seen):
            raise KVCodecError(
                f"the config gives a layer the sliding window {window}, but the model's mask "
                f"has {mask.window}; correct the config's sliding_window"
            )
        quantized = self.quantized
        if quantized is None or self._longest + tokens > quantized.capacity:
            quantized = self._with_room(k, v)
        if self.unquantized is not None and is_first:
            self.unquantized.append((k.to("cpu", copy=True), v.to("cpu", copy=True)))
        if not is_first and q.shape[2] < tokens:
            # Gemma 4's sharing layers skip the tokens whose logits are not wanted.
            skipped, tokens = tokens - q.shape[2], q.shape[2]
            self._append(k[:, :, :skipped], v[:, :, :skipped], mask)
            k, v = k[:, :, skipped:], v[:, :, skipped:]
        if (packing := mask.packing(self.seen, seen, k.device)) is None:
            out = quantized.attend(q, k, v, window=window, keep=is_last, **options)
        else:
            q, k, v = map(packing.packed, (q, k, v))
            options["lengths"] = packing.counts
            out = packing.unpacked(
                quantized.attend(q, k, v, window=window, keep=is_last, **options)
            )
        if is_last:
            self._longest += tokens
            if self.tokens_to_keep:
                self._shrink()
            self.seen, self.real, self.new = seen, mask.real, None
        self.awaited -= 1
        return out

    def _append(self, k: Tensor, v: Tensor, mask: PaddingMask) -> None:
        """Appends the first of the new tokens, for which no reader has queries any more."""
        assert self.quantized is not None
        seen = self.seen + k.shape[2]
        if packing := mask.packing(self.seen, seen, k.device):
            k, v = map(packing.packed, (k, v))
        self.quantized.append(k, v, lengths=packing.counts if packing else None)
        self.seen, self._longest = seen, self._longest + k.shape[2]
        self.real = None if mask.real is None else mask.real[:, :seen]

    def fill(
        self,
        rows: Sequence[tuple[Tensor, Tensor] | None],
        real: Tensor,
        *,
        start: int,
        device: torch.device,
    ) -> None:
        """Gives an empty layer the tokens that the mask `real` covers, from position `start` on.

        `rows` has each sequence's keys and values as `[heads, tokens, dim]`, without padding, or
        None if it has no real token yet.
        """
        lengths = [row[0].shape[1] if row else 0 for row in rows]
        like = next(filter(None, rows))[0]
        k, v = like.new_zeros(2, len(rows), len(like), max(lengths), like.shape[2], device=device)
        for sequence, row in enumerate(rows):
            if row:
                k[sequence, :, : lengths[sequence]], v[sequence, :, : lengths[sequence]] = row
        quantized = self._with_room(k, v)
        quantized.append(k, v, lengths=lengths)
        quantized.start = start
        self.hold(quantized, real.shape[1], real.to("cpu", torch.bool, copy=True))

    def hold(self, quantized: QuantizedCache, seen: int, real: Tensor | None = None) -> None:
        """Replaces the contents."""
        self.reset()
        self.quantized, self.is_initialized = quantized, True
        self.seen, self.real, self._longest = seen, real, max(quantized.lengths)
        if self.tokens_to_keep:
            self._shrink()

    def _with_room(self, k: Tensor, v: Tensor) -> QuantizedCache:
        """Returns the cache, made for such keys and values, and with room for them if it may."""
        if self.quantized is None:
            self.lazy_initialization(k, v)
        assert self.quantized is not None
        quantized, tokens = self.quantized, k.shape[2]
        if self._capacity is not None and not self._slides:
            return quantized
        if self.tokens_to_keep and self._longest + tokens > self._sliding_capacity:
            self._drop_oldest()
        needed = self._longest + tokens
        capacity = needed + max(_MIN_GROWTH, needed // 8)
        if self.tokens_to_keep:
            capacity = max(min(capacity, self._sliding_capacity), needed)
            if needed > self._sliding_capacity and self._longest:
                # `_shrink` will drop what is needed to undo this pass, should a later layer fail.
                with torch.inference_mode(False):
                    self._backup = copy.deepcopy(quantized)
        quantized.reserve(capacity)
        return quantized

    def _shrink(self) -> None:
        """Gives back the memory that a sliding layer took for a long pass, or for `record_past`."""
        if self.quantized is not None and self.quantized.capacity > self._sliding_capacity:
            self._drop_oldest(capacity=self._sliding_capacity)

    def _drop_oldest(self, capacity: int | None = None) -> None:
        assert self.quantized is not None
        self.quantized.keep_last(self._tokens_to_keep, capacity=capacity)
        self._longest = max(self.quantized.lengths)

    def take_refusal(self) -> KVCodecError | None:
        """Waits for the device, and returns the error of a call that it refused, if any."""
        try:
            if self.quantized is not None:
                self.quantized.check()
        except KVCodecError as error:
            return error
        return None

    def undo(self, seen: int) -> None:
        """Goes back to where a pass that did not finish began, whatever it did to this layer."""
        self.new, self.awaited = None, 0
        self.quantized, self._backup = self._backup or self.quantized, None
        self.take_refusal()
        self._truncate(seen)

    def finish_pass(self) -> None:
        self._backup = None

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.seen + query_length, 0

    def get_seq_length(self) -> int:
        return self.seen

    def get_max_length(self) -> int:
        return self._capacity or -1

    def crop(self, tokens: int) -> None:
        """Removes the last `-tokens`. If positive, keeps that many, as in transformers 5.17."""
        if (seen := self._seen_after_crop(tokens)) < self.seen:
            self._truncate(seen)
        if self._slides:
            self._shrink()

    def require_croppable(self, tokens: int) -> None:
        """Raises if `crop` would."""
        if 0 < (seen := self._seen_after_crop(tokens)) < self.seen:
            self._lengths_at(seen)

    def _seen_after_crop(self, tokens: int) -> int:
        tokens = int(tokens)
        return min(tokens, self.seen) if tokens > 0 else max(self.seen + tokens, 0)

    def _truncate(self, seen: int) -> None:
        if self.quantized is None:
            return
        if not seen and any(self.quantized.starts):  # It needs none of the tokens that it dropped.
            self.reset()
            return
        lengths = self._lengths_at(seen)
        self.quantized.truncate(lengths)
        self.seen, self._longest = seen, max(lengths)
        self.real = None if self.real is None else self.real[:, :seen]

    def _lengths_at(self, seen: int) -> list[int]:
        """Returns what each sequence holds of the first `seen` tokens, if it can go on from it."""
        assert self.quantized is not None
        starts = self.quantized.starts
        ends = [seen] * len(starts) if self.real is None else self.real[:, :seen].sum(1).tolist()
        for start, end in zip(starts, ends, strict=True):
            if start > (max(end - self.window + 1, 0) if self.window else 0):
                raise KVCodecError(
                    f"cannot go back to {seen} tokens: sliding layer {self.index} has dropped "
                    f"those before position {start}; call activate_past_recording() on the cache "
                    "before it takes tokens that you may crop"
                )
        return [end - start for start, end in zip(starts, ends, strict=True)]

    def batch_select_indices(self, indices: Tensor | Sequence[int]) -> None:
        if self.quantized is not None:
            sequences = torch.arange(self.quantized.batch, device="cpu")
            chosen = sequences[torch.as_tensor(indices, device="cpu")]
            for each in filter(None, (self.quantized, self._backup)):
                each.select(chosen)
            self.real = None if self.real is None else self.real[chosen]

    reorder_cache = batch_select_indices

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.quantized is not None:
            sequences = torch.arange(self.quantized.batch, device="cpu")
            self.batch_select_indices(sequences.repeat_interleave(repeats))
