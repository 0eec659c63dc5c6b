"""The store that saves, finds and loads chunks by key. It owns the tiers and their life cycle."""

import contextlib
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Generic, Self, TypeAlias, Unpack

from typing_extensions import TypeVar

from kvcodec.cache import ExactArray, KVCache, require_cache
from kvcodec.coding.options import CodingKeywords, CodingOptions
from kvcodec.errors import KVCodecError, brief, positive_number, token_range, whole_number
from kvcodec.runtime.arrays import Array, SlotMap, device_of, resolve_device
from kvcodec.runtime.paths import StrPath
from kvcodec.store.background import Background, PendingPut, gpus_of, snapshot
from kvcodec.store.cutting import Chunker
from kvcodec.store.explaining import Explainer, Explanation
from kvcodec.store.groups import Groups
from kvcodec.store.keys import CHUNK, Chain, Method, label
from kvcodec.store.labels import Label, Model, salt_tag
from kvcodec.store.loading import Destinations, Restored
from kvcodec.store.monitor import Monitor
from kvcodec.store.needs import Needs
from kvcodec.store.profile_keeper import keepers_for
from kvcodec.store.reading import PrefixReader
from kvcodec.store.restoring import CallersTensors
from kvcodec.store.saving import Inventory
from kvcodec.store.series import Metrics
from kvcodec.store.sources import Sources
from kvcodec.store.stack import TierStack
from kvcodec.store.statistics import Statistics, log
from kvcodec.store.tiers import open_tier
from kvcodec.store.units import byte_count
from kvcodec.store.warm_up import rehearse
from kvcodec.store.windows import Windows, has_undeclared_windows
from kvcodec.store.writing import TierWriter

# What a call names its prefix by. A subclass that overrides `_chain` may choose another type.
K = TypeVar("K", default=Sequence[bytes])
Shards: TypeAlias = Sequence[object] | None  # None stands for the store's own shard.
_MAX_CHUNK_TOKENS = 1 << 20
_MAX_TIMEOUT = 86400  # Longer timeouts are cut to a day, since locks and sockets refuse huge ones.


class ChunkStore(Generic[K]):
    """Keeps the caches of prefixes, compressed, under the caller's own hashes of their chunks.

    It is for an engine that already hashes its blocks of tokens:

        store = ChunkStore("file:///var/cache/kv", "my model, bf16", chunk_tokens=256)
        store.put(hashes, KVCache(key_pages, value_pages), slots=slots)
        tokens = store.get_into(hashes, key_pages, value_pages, slots=slots)

    Each call takes `hashes`, a list with one `bytes` of any length for each whole chunk from
    position 0 on. A hash must stand for its chunk's tokens. The chunk's key is made from it, the
    hashes before it, the salt, the namespace, the shard and the options, so a chunk hits only in
    its own place in a prefix.

    All lengths and positions count tokens. The arguments, the threading and the handling of faults
    are those of `PrefixStore`. The two may share a tier, but do not find each other's chunks.
    """

    def __init__(
        self,
        url: StrPath | Sequence[StrPath],
        namespace: object,
        *,
        max_bytes: int | str | None = None,
        chunk_tokens: int = 256,
        shard: object = None,
        timeout: float = 2.0,
        queue_bytes: int | str = 1 << 30,
        gpu_bytes: int | str = 1 << 30,
        options: CodingOptions | None = None,
        has_states: bool = False,
        model_name: str | None = None,
        **keywords: Unpack[CodingKeywords],
    ) -> None:
        if namespace is None or (isinstance(namespace, str | bytes) and not namespace):
            raise KVCodecError("a store needs a namespace, which tells one model from another")
        self.chunk_tokens = whole_number("chunk_tokens", chunk_tokens, 1, _MAX_CHUNK_TOKENS)
        for name in keywords.keys() - CodingKeywords.__optional_keys__:
            raise KVCodecError(f"a store has no option {brief(name)}")
        self.options = CodingOptions.of(options, **keywords)
        self._method = Method.of(self.options, self.chunk_tokens)
        self._root, self._model = self._method.root(namespace), Model.of(namespace, model_name)
        self._shard, self._has_states = label("the shard", shard), bool(has_states)
        budget = None if max_bytes is None else byte_count("max_bytes", max_bytes)
        timeout = min(positive_number("timeout", timeout), _MAX_TIMEOUT)
        queue_bytes = byte_count("queue_bytes", queue_bytes)
        self._gpu_bytes = byte_count("gpu_bytes", gpu_bytes)
        urls = url if isinstance(url, list | tuple) and url else [url]
        tiers = [open_tier(each, budget, timeout) for each in urls]
        self._stack = TierStack(tiers, timeout, queue_bytes, self.chunk_tokens)
        self._writer, self._background = TierWriter(self._stack), Background()
        self._monitor = Monitor(self._stack)
        self._keepers = keepers_for(self.options.profile, self._stack)
        self._explainer = Explainer(
            self._stack, snapshot(namespace), self._shard, self._model, self._method
        )
        self._pid, self._closed = os.getpid(), False
        self._callers: list[int] = []  # the thread of each call in progress
        self._call_ended = threading.Condition()

    def put(
        self, hashes: K, /, cache: KVCache, *, salt: object = None, slots: SlotMap | None = None
    ) -> int:
        """Compresses the chunks that are missing or damaged, and queues them for writing.

        The cache holds the positions from `cache.start` to the end of the last hash's chunk, so a
        later `start` offers only the new chunks of a prefix. With `slots`, its arrays are pools of
        pages, and `slots` has a row for each of those positions.

        Returns how many tokens were compressed. The tensors may be reused from then on.
        """
        return self._put(hashes, cache, salt, slots, tail=False)

    def put_async(
        self, hashes: K, /, cache: KVCache, *, salt: object = None, slots: SlotMap | None = None
    ) -> PendingPut:
        """Does what `put` does, but in the background, and returns at once.

        The save follows the work that is queued on the current CUDA stream. Leave the cache's rows
        alone until the result's `done()` is true. Its `wait()` returns or raises what `put` would.
        """
        return self._put_async(hashes, cache, salt, slots, tail=False)

    def _put(
        self, hashes: K, cache: KVCache, salt: object, slots: SlotMap | None, *, tail: bool
    ) -> int:
        with self._call("put", hashes, salt) as chain:
            return self._save(chain, cache, slots, tail=tail, may_wait=True)

    def _put_async(
        self, hashes: K, cache: KVCache, salt: object, slots: SlotMap | None, *, tail: bool
    ) -> PendingPut:
        def put() -> int:
            with self._stack.counters.timing("put"):
                chain = self._chain(hashes, salt)
                return self._save(chain, cache, slots, tail=tail, may_wait=False)

        with self._in_use():
            hashes, salt, slots = snapshot(hashes), snapshot(salt), snapshot(slots)
            cache = snapshot(cache)
            return self._background.submit(put, gpus_of(cache, hashes, slots))

    def _save(
        self, chain: Chain, cache: KVCache, slots: SlotMap | None, *, tail: bool, may_wait: bool
    ) -> int:
        chunker = Chunker(cache, slots, chain, self.options, self._stack)
        layout = chunker.layout
        groups = Groups.of(cache, layout.tokens, self.chunk_tokens, has_states=self._has_states)
        self._explainer.groups = groups
        if has_undeclared_windows(cache) and slots is None and not groups.has_states:
            inventory = Windows(self._writer, self.options, chain, self._shard).inventory(chunker)
        elif groups.is_plain and not tail:
            keys = chain.keys(CHUNK, self._shard)
            needed = chunker.needed(keys, start=max(layout.starts), layers=None)
            inventory = Inventory(self._writer, needed, chunker.prefix_bytes)
        elif chain.tokens:
            given = (self._writer, self.options, chain, self._shard, chunker, groups)
            inventory = Needs(*given, tail=tail).inventory()
        else:
            return 0
        device = resolve_device(device_of(cache.keys[0]))
        if chain.chunks or tail or not groups.is_plain:
            self._keep_profile()  # It comes first, as a save that fails halfway leaves entries too.

        def label_for(key: bytes) -> Label:
            return Label(self._model, self._method, salt_tag(key, chain.tenant))

        return inventory.complete(label_for, device, self._gpu_bytes, may_wait=may_wait)

    def _keep_profile(self) -> None:
        for keeper in self._keepers:
            keeper.note_use()

    def warm_up(self, cache: KVCache) -> None:
        """Does now what would slow the first saves and loads of caches like this one.

        It compiles the kernels. For a cache on a GPU it also takes and pins all the host memory
        that the store may use. Only the cache's shapes are looked at, and nothing is stored.
        """
        with self._in_use():
            require_cache(cache)
            settings = (self.chunk_tokens, self.options, self._gpu_bytes)
            self._background.submit(partial(rehearse, cache, *settings), gpus_of(cache)).wait()
            if (device := resolve_device(device_of(cache.keys[0]))) != "cpu":
                self._stack.pool.pin(device)
                self._stack.pool.fill()

    def lookup(
        self, hashes: K, /, *, salt: object = None, end: int | None = None, shards: Shards = None
    ) -> int:
        """Returns the length of the longest hit, up to `end`.

        With `shards`, it is the longest that all of those shards have. Chunks are not read or
        checked, so a load may still give fewer.
        """
        with self._call("lookup", hashes, salt) as chain:
            _, end = token_range(0, end, chain.tokens)
            if shards is not None and not (isinstance(shards, list | tuple | range) and shards):
                raise KVCodecError("shards must be a list of at least one shard")
            labels = [self._shard] if shards is None else [label("a shard", s) for s in shards]
            return self._reader(chain, 0, end).lookup(labels)

    def locate(self, hashes: K, /, *, salt: object = None, end: int | None = None) -> Sources:
        """Does a `lookup`, whose length is the result's `tokens`, and tells the hit's tiers too."""
        with self._call("lookup", hashes, salt) as chain:
            return self._reader(chain, *token_range(0, end, chain.tokens)).locate(self._shard)

    def branch_point(self, hashes: K, /, *, salt: object = None, end: int | None = None) -> int:
        """Returns how many leading tokens, in whole chunks, some stored prefix has in common.

        For a model with states, a hit may be shorter. States that are put at this length then serve
        the next prompt that branches off here.
        """
        with self._call("lookup", hashes, salt) as chain:
            return self._reader(chain, *token_range(0, end, chain.tokens)).branch_point(self._shard)

    def explain(self, hashes: K, /, *, salt: object = None, end: int | None = None) -> Explanation:
        """Says how far a prefix hits, and why no further. It loads no chunk and counts no miss.

        This takes far longer than `lookup`, since it may search the tiers for other settings.
        """
        with self._in_use():
            chain = self._chain(hashes, salt)
            return self._explainer.explain(self._reader(chain, *token_range(0, end, chain.tokens)))

    def get(
        self, hashes: K, /, *, salt: object = None, device: object = "cpu", end: int | None = None
    ) -> Restored | None:
        """Returns the longest stored prefix of at most `end` tokens in new tensors, or None."""
        with self._call("get", hashes, salt) as chain:
            device = resolve_device(device)
            reader = self._reader(chain, *token_range(0, end, chain.tokens))
            cache, reached = reader.get(self._shard, device)
            self._note_load(reader, reached)
            return cache

    def get_into(
        self,
        hashes: K,
        /,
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
        """Restores the stored tokens of `[start, end)` into the caller's `keys` and `values`.

        Token `t` goes to row `t`, or to `slots[t]`. Returns how many were restored: the caller
        must compute those from `start` plus that number on. With `window`, as in `KVCache`, a
        sliding layer gets only the chunks that its window reaches into. A cache with `states` or
        `exact_rows` needs a tensor for each, the latter with rows from position 0 on.
        """
        with self._call("get", hashes, salt) as chain:
            reader = self._reader(chain, *token_range(start, end, chain.tokens))
            tensors = CallersTensors(Destinations(keys, values, slots), window, states, exact_rows)
            reached = reader.get_into(self._shard, tensors)
            self._note_load(reader, reached)
            return reached - reader.start

    def _reader(self, chain: Chain, start: int, end: int) -> PrefixReader:
        return PrefixReader(self._writer, self.options, self._gpu_bytes, chain, start, end)

    def _note_load(self, reader: PrefixReader, reached: int) -> None:
        start, end, counters = reader.start, reader.end, self._stack.counters
        restored = reader.sources.by_tier(start, reached)
        counters.add_load(end - start, restored, has_failed=reached < reader.expected)
        if restored:
            self._keep_profile()
        if reached < min(reader.chain.chunks * self.chunk_tokens, end):
            counters.add(missing=1)
            log.info("the chunk at token %d of %d is missing or evicted", reached, end)

    @contextlib.contextmanager
    def _call(self, name: str, hashes: K, salt: object) -> Iterator[Chain]:
        """Makes a public call's chain, and times the call."""
        with self._in_use(), self._stack.counters.timing(name):
            yield self._chain(hashes, salt)

    @contextlib.contextmanager
    def _in_use(self) -> Iterator[None]:
        """Refuses a store that cannot be used, and keeps `close` waiting."""
        if os.getpid() != self._pid:
            raise KVCodecError(
                "this store belongs to the parent process; open another in the child"
            )
        with self._call_ended:
            if self._closed:
                raise KVCodecError("this store is closed; open another")
            self._callers.append(threading.get_ident())
        try:
            yield
        finally:
            with self._call_ended:
                self._callers.remove(threading.get_ident())
                self._call_ended.notify_all()

    def _chain(self, hashes: K, salt: object, /) -> Chain:
        """Checks what a call names its prefix by, and makes the chain of its keys."""
        if not isinstance(hashes, list | tuple) or not all(isinstance(h, bytes) for h in hashes):
            raise KVCodecError("hashes must be a list with one bytes object for each chunk")
        return Chain(self._root, salt, self.chunk_tokens, hashes)

    def stats(self) -> Statistics:
        """Returns what this store object has done since it was opened."""
        return self._stack.statistics()

    def metrics(self) -> Metrics:
        """Returns the series that vLLM and a `StoreCollector` report. It waits for no tier."""
        if os.getpid() != self._pid:  # A fork's child has neither the threads nor the connections.
            return Metrics({}, is_settled=True)
        return self._monitor.metrics(pending_saves=len(self._background))

    def flush(self) -> None:
        """Waits until all that was put so far is written, or has been given up."""
        if os.getpid() == self._pid:
            self._background.flush()
            self._writer.flush()
            for keeper in self._keepers:
                keeper.flush()

    def close(self) -> None:
        """Waits for other threads' calls and for the saves, then frees memory and connections."""
        if os.getpid() != self._pid:
            return
        own = {threading.get_ident()}  # A signal handler may have interrupted this thread's call.
        with self._call_ended:
            self._closed = True
            self._call_ended.wait_for(lambda: own.issuperset(self._callers))
        self.flush()
        for keeper in self._keepers:
            keeper.close()
        self._monitor.close()
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
