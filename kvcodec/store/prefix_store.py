"""The store that finds caches by their prompts' token ids."""

import contextlib
import operator
import struct
from collections.abc import Mapping, Sequence
from typing import SupportsIndex, TypeAlias

import numpy as np

from kvcodec.cache import ExactArray, KVCache
from kvcodec.errors import KVCodecError, brief
from kvcodec.runtime.arrays import Array, Integers, SlotMap, is_tensor
from kvcodec.store.background import PendingPut
from kvcodec.store.chunk_store import ChunkStore, Shards
from kvcodec.store.explaining import Explanation
from kvcodec.store.keys import Chain
from kvcodec.store.loading import Restored

Ids: TypeAlias = Sequence[int] | Array  # one prompt's token ids, perhaps with a batch axis of 1


class PrefixStore(ChunkStore[Ids]):
    """Keeps the caches of prompts' prefixes, compressed, and finds them by their token ids.

    Threads may share a store. A tier that is damaged, full or down gives misses, never an
    exception. An engine that hashes its own blocks can use `kvcodec.store.ChunkStore` instead.

    Args:
        url: `memory://`, `file:///dir`, `redis://host:port` or `s3://bucket/prefix`, or a list of
            them, nearest first.
        namespace: stands for all that decides a cache's numbers: the weights, type and config.
        max_bytes: the budget of each memory and disk tier, unless its URL has `?max_bytes=`.
        chunk_tokens: prefixes are stored and found in whole chunks of this many tokens.
        shard: which part of the cache this is, such as `(rank, ranks)`.
        timeout: the seconds to wait for a server, for another writer, or for room in the queue.
        queue_bytes: how much may be waiting to be written, which the tiers outside memory share.
        gpu_bytes: about the most GPU memory that one save or one load takes, beside the cache.
        options: how chunks are compressed. The default is lossy. The fields of a `CodingOptions`,
            such as `error=0.1` or `lossless=True`, may be given as keywords instead.
        has_states: says that the model has states even where a cache that is put has none. Such a
            cache then only adds its chunks, and no hit ends there.
        model_name: what `kvcodec store list` calls the model. It is no part of the keys. The
            default is the namespace, if that is text.

    `namespace`, `shard` and a call's `salt` are text, bytes, numbers, or lists and dicts of those.
    A `salt` stands for whatever else changes a cache or must not share it, such as an adapter.
    """

    def _chain(self, token_ids: Ids, salt: object, /) -> Chain:
        return Chain(self._root, salt, self.chunk_tokens, _checked_ids(token_ids))

    # These methods only give ChunkStore's the names and the help that fit token ids.

    def put(
        self,
        token_ids: Ids,
        cache: KVCache,
        *,
        salt: object = None,
        slots: SlotMap | None = None,
        tail: bool = False,
    ) -> int:
        """Compresses the whole chunks that are missing or damaged, and queues them for writing.

        The cache holds positions `[cache.start, len(token_ids))`. With `slots`, its arrays are
        pools of pages, and `slots` has a row for each of those positions. It may be a list with one
        such map for each layer, in which -1 stands for a token that has left the layer's window.

        With `tail`, the tokens after the last whole chunk are stored too. They always are if the
        cache has states, or windows that have slid past what the last chunk's end needs.

        Returns how many tokens were compressed. The tensors may be reused from then on.
        """
        return self._put(token_ids, cache, salt, slots, tail=tail)

    def put_async(
        self,
        token_ids: Ids,
        cache: KVCache,
        *,
        salt: object = None,
        slots: SlotMap | None = None,
        tail: bool = False,
    ) -> PendingPut:
        """Does what `put` does, but in the background, and returns at once.

        The save follows the work that is queued on the current CUDA stream. Leave the cache's rows
        alone until the result's `done()` is true. Its `wait()` returns or raises what `put` would.
        """
        return self._put_async(token_ids, cache, salt, slots, tail=tail)

    def lookup(
        self, token_ids: Ids, *, salt: object = None, end: int | None = None, shards: Shards = None
    ) -> int:
        """Returns the length of the longest hit, up to `end`.

        With `shards`, it is the longest that all of those shards have. Chunks are not read or
        checked, so a load may still give fewer.
        """
        return super().lookup(token_ids, salt=salt, end=end, shards=shards)

    def branch_point(self, token_ids: Ids, *, salt: object = None, end: int | None = None) -> int:
        """Returns how many leading tokens, in whole chunks, some stored prompt has in common.

        For a model with states, a hit may be shorter. States that are put at this length then serve
        the next prompt that branches off here.
        """
        return super().branch_point(token_ids, salt=salt, end=end)

    def explain(
        self, token_ids: Ids, *, salt: object = None, end: int | None = None
    ) -> Explanation:
        """Says how far a prompt hits, and why no further. It loads no chunk and counts no miss.

        This takes far longer than `lookup`, since it may search the tiers for other settings.
        """
        return super().explain(token_ids, salt=salt, end=end)

    def get(
        self, token_ids: Ids, *, salt: object = None, device: object = "cpu", end: int | None = None
    ) -> Restored | None:
        """Returns the longest stored prefix of at most `end` tokens in new tensors, or None."""
        return super().get(token_ids, salt=salt, device=device, end=end)

    def get_into(
        self,
        token_ids: Ids,
        keys: Sequence[Array],
        values: Sequence[Array | None] | None = None,
        *,
        slots: SlotMap | None = None,
        salt: object = None,
        start: int = 0,
        end: int | None = None,
        window: int | Sequence[int | None] | None = None,
        states: Mapping[str, ExactArray] | None = None,
        exact_rows: Mapping[str, ExactArray] | None = None,
    ) -> int:
        """Restores the stored tokens of `[start, end)` into the caller's tensors.

        Token `t` goes to row `t`, or to `slots[t]`. Returns how many were restored: the caller
        must compute those from `start` plus that number on. With `window`, as in `KVCache`, a
        sliding layer gets only the chunks that its window reaches into. A cache with `states` or
        `exact_rows` needs a tensor for each, the latter with rows from position 0 on.
        """
        return super().get_into(
            token_ids,
            keys,
            values,
            slots=slots,
            salt=salt,
            start=start,
            end=end,
            window=window,
            states=states,
            exact_rows=exact_rows,
        )


def _checked_ids(token_ids: object) -> Integers:
    """Returns flat int64 ids. An id from 2^63 on becomes the negative one with the same bits."""
    if isinstance(token_ids, list):
        # struct is three times as fast as NumPy. A tensor that overflows raises the RuntimeError.
        with contextlib.suppress(struct.error, RuntimeError):
            return np.frombuffer(struct.pack(f"<{len(token_ids)}q", *token_ids), "<i8")
        token_ids = [each.tolist() if is_tensor(each) else each for each in token_ids]
    try:
        ids = np.asarray(token_ids.cpu() if is_tensor(token_ids) else token_ids)
        if ids.size and ids.dtype.kind in "fO":  # NumPy makes these of signed and unsigned ids.
            ids = np.vectorize(_unsigned, [np.uint64])(np.array(token_ids, object))
    except (TypeError, ValueError, RuntimeError, OverflowError):
        ids = np.empty(())  # It is refused below.
    if ids.ndim == 2 and len(ids) == 1:
        ids = ids[0]
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise KVCodecError(
            f"token_ids must be one sequence of 64-bit integers, not {brief(token_ids)}"
        )
    return np.ascontiguousarray(ids, "<i8")


def _unsigned(token_id: SupportsIndex) -> int:
    number = operator.index(token_id)
    if not -(2**63) <= number < 2**64:
        raise OverflowError
    return number % 2**64
