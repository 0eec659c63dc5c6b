"""The store as its users see it: token ids in, caches out."""

import contextlib
import logging
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Self, TypeVar, Unpack

from kvcodec import codec
from kvcodec.cache import KVCache
from kvcodec.coding.options import CodingKeywords, CodingOptions
from kvcodec.container import Container
from kvcodec.errors import KVCodecError, brief, positive_number, token_range, whole_number
from kvcodec.layout import Layout
from kvcodec.runtime.arrays import Array, device_of, resolve_device
from kvcodec.store.chunks import chunk_in, cut, decode_leading, signature_of
from kvcodec.store.destinations import Destinations, flat_slots
from kvcodec.store.entry import Entry
from kvcodec.store.keys import CHUNK, Chain, label, root
from kvcodec.store.stack import Stack
from kvcodec.store.statistics import Statistics
from kvcodec.store.survey import Survey, Wanted
from kvcodec.store.tiers import open_tier
from kvcodec.store.tiers.protocol import Use
from kvcodec.store.units import byte_count
from kvcodec.store.windows import Windows, has_wrapped

Result = TypeVar("Result")
_log = logging.getLogger("kvcodec.store")


class PrefixStore:
    """Keeps the caches of prompts' prefixes, compressed, and finds them by their token ids.

    Threads may share one. A tier that is damaged, full or down gives misses, never an exception.

    Args:
        url: `memory://`, `file:///dir` or `redis://host:port`, or a list of them, nearest first.
        namespace: stands for all that decides a cache's numbers: the weights, type and config.
        max_bytes: the budget of each memory and disk tier, unless its URL has `?max_bytes=`.
        chunk_tokens: prefixes are stored and found in whole chunks of this many tokens.
        shard: which part of the cache this is, such as `(rank, ranks)`.
        timeout: the seconds to wait for a server, for another writer, or for room in the queue.
        queue_bytes: how much may be waiting to be written.
        options: how chunks are compressed; its fields may be given as keywords instead.

    `namespace`, `shard` and a call's `salt` are text, bytes, numbers, or lists and dicts of those.
    """

    def __init__(
        self,
        url: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
        namespace: Any,
        *,
        max_bytes: int | str | None = None,
        chunk_tokens: int = 256,
        shard: Any = None,
        timeout: float = 2.0,
        queue_bytes: int | str = 1 << 30,
        options: CodingOptions | None = None,
        **keywords: Unpack[CodingKeywords],
    ) -> None:
        if namespace is None or (isinstance(namespace, str | bytes) and not namespace):
            raise KVCodecError("a store needs a namespace, which tells one model from another")
        self.chunk_tokens = whole_number("chunk_tokens", chunk_tokens, 1, 1 << 20)
        for name in keywords.keys() - CodingKeywords.__optional_keys__:
            raise KVCodecError(f"a store has no option {brief(name)}")
        self.options = CodingOptions.of(options, **keywords)
        self._root = root(namespace, self.chunk_tokens, self.options)
        self._shard = label("the shard", shard)
        budget = None if max_bytes is None else byte_count("max_bytes", max_bytes)
        timeout = min(positive_number("timeout", timeout), 86400)
        queue_bytes = byte_count("queue_bytes", queue_bytes)
        urls = url if isinstance(url, list | tuple) and url else [url]
        self._stack = Stack([open_tier(u, budget, timeout) for u in urls], timeout, queue_bytes)
        self._counters = self._stack.counters
        self._pid, self._closed = os.getpid(), False
        self._callers: list[int] = []  # the thread of each call in progress
        self._call_ended = threading.Condition()

    def put(self, token_ids: Any, cache: KVCache, *, salt: Any = None, slots: Any = None) -> int:
        """Codes the whole chunks that are missing or damaged, to be written in the background.

        The cache holds positions `[cache.start, len(token_ids))`; with `slots`, in pages. If
        `start` is a list, the layers that start after 0 are sliding windows that have wrapped.
        The tensors may be reused once this returns. Returns how many tokens were coded.
        """
        with self._call("put"):
            chain = self._chain(token_ids, salt)
            slots = None if slots is None else flat_slots(slots)
            layout = _checked_layout(cache, slots, chain.tokens)
            wrapped = has_wrapped(cache) and slots is None
            if wrapped:
                plan = partial(self._windows(chain, self._shard).wanted, cache)
            else:
                plan = partial(self._chunks, chain, cache, layout, slots)
            survey = Survey(self._stack, wanted := plan(), layout.nbytes)
            if wrapped and not all(each.make for each in survey.lacking):
                # A whole chunk turned out to be lost, so parts must serve from there on.
                survey = Survey(self._stack, wanted := plan(), layout.nbytes)
            use = Use([each.key for each in wanted], device_of(cache.keys[0]))
            self._stack.refresh(use, survey.held)
            return self._save(survey.lacking, use)

    def _save(self, lacking: Sequence[Wanted], use: Use) -> int:
        coded = 0
        for each in lacking:
            if each.make is None:
                continue
            entry = each.make()
            if not self._stack.save(each.key, entry, use):
                break
            _, _, tokens, raw = entry.head
            self._counters.add(tokens_stored=tokens, bytes_stored=entry.size, raw_bytes_stored=raw)
            coded += tokens
        return coded

    def _chunks(self, chain: Chain, cache: KVCache, layout: Layout, slots: Any) -> list[Wanted]:
        span, layers, origin = self.chunk_tokens, range(len(cache.keys)), layout.start

        def make(key: bytes, t0: int) -> Entry:
            own = None if slots is None else slots[t0 - origin : t0 - origin + span]
            chunk = cut(cache, t0, t0 + span, layers, paged=slots is not None)
            return Entry.coded(key, chunk, span, self.options, own)

        signature, wanted = signature_of(layout), []
        for chunk, key in enumerate(chain.keys(CHUNK, self._shard, 0, chain.chunks)):
            t0 = chunk * span
            maker = partial(make, key, t0) if t0 >= origin else None
            wanted.append(Wanted(key, maker, partial(chunk_in, start=t0, tokens=span), signature))
        return wanted

    def lookup(
        self,
        token_ids: Any,
        *,
        salt: Any = None,
        end: int | None = None,
        shards: Sequence[Any] | None = None,
    ) -> int:
        """How many leading tokens are stored, up to `end`; with `shards`, for every one of those.

        Chunks are not read or checked, so a load may still give fewer.
        """
        with self._call("lookup"):
            chain = self._chain(token_ids, salt)
            _, end = token_range(0, end, chain.tokens)
            if shards is not None and not (isinstance(shards, list | tuple | range) and shards):
                raise KVCodecError("shards must be a list of at least one shard")
            labels = [self._shard] if shards is None else [label("a shard", s) for s in shards]
            each = [chain.keys(CHUNK, shard, 0, self._chunks_to(chain, end)) for shard in labels]
            keys = [key for chunk in zip(*each, strict=True) for key in chunk]
            stored = min(self._stack.leading(keys) // len(labels) * self.chunk_tokens, end)
            first, *others = windows = [self._windows(chain, shard) for shard in labels]
            for length in first.lengths(stored, end):
                everywhere = all(length in w.lengths(length - 1, length) for w in others)
                if everywhere and all(w.is_complete(length) for w in windows):
                    return length
            return stored

    def get(
        self, token_ids: Any, *, salt: Any = None, device: object = "cpu", end: int | None = None
    ) -> KVCache | None:
        """The longest stored prefix, of at most `end` tokens, in new tensors."""
        with self._call("get"):
            chain, device = self._chain(token_ids, salt), resolve_device(device)
            _, end = token_range(0, end, chain.tokens)

            def decode(chunks: list[Container], tokens: tuple[int, int], _: int) -> KVCache:
                return codec.decompress(
                    chunks,
                    device=device,
                    tokens=tokens,
                    profile=self.options.profile,
                    verify=False,
                    threads=self.options.threads,
                )

            cache, reached = self._load(chain, 0, end, device, decode)
            windows = self._windows(chain, self._shard)
            for length in windows.lengths(reached, end):
                if restored := windows.restore(length, device):
                    (cache, found), reached = restored, length
                    self._stack.served(found, Use([each.key for each in found], device))
                    break
            self._count(0, reached, end, chain)
            return cache

    def get_into(
        self,
        token_ids: Any,
        keys: Sequence[Array],
        values: Sequence[Array] | None = None,
        *,
        slots: Any = None,
        salt: Any = None,
        start: int = 0,
        end: int | None = None,
    ) -> int:
        """Restores tokens from `start` on, up to `end`, into the caller's tensors.

        Token `t` goes to row `t`, or to `slots[t]`. Returns how many were restored: the caller
        must compute those from `start` plus that number on. Wrapped windows come only from `get`.
        """
        with self._call("get"):
            chain = self._chain(token_ids, salt)
            start, end = token_range(start, end, chain.tokens)
            destinations = Destinations(keys, values, slots)

            def decode(chunks: list[Container], tokens: tuple[int, int], stop: int) -> None:
                destinations.require_filled_by(chunks[0].header.layout)
                outs = destinations.between(start, stop)
                codec.decompress_into(
                    chunks,
                    **outs,
                    tokens=tokens,
                    profile=self.options.profile,
                    verify=False,
                    threads=self.options.threads,
                )

            _, reached = self._load(chain, start, end, destinations.device, decode)
            self._count(start, reached, end, chain)
            return reached - start

    def _load(
        self,
        chain: Chain,
        start: int,
        end: int,
        device: str,
        decode: Callable[[list[Container], tuple[int, int], int], Result],
    ) -> tuple[Result | None, int]:
        """`decode` gets chunks, the range of their tokens to take, and the position of its end."""
        span, first = self.chunk_tokens, start // self.chunk_tokens
        keys = chain.keys(CHUNK, self._shard, 0, self._chunks_to(chain, end))
        found = self._stack.fetch(keys[first:] if start < end else [])
        for each in found if device != "cpu" else ():
            each.entry.pin(device)

        def reach() -> int:
            return max(min((first + len(found)) * span, end), start)

        def run(chunks: list[Container]) -> Result:
            return decode(chunks, (start - first * span, reach() - first * span), reach())

        result = decode_leading(self._stack, found, range(first * span, end, span), run)
        if found:
            self._stack.served(found, Use(keys[: first + len(found)], device))
        return result, reach()

    def _count(self, start: int, reached: int, end: int, chain: Chain) -> None:
        hit, short = reached > start, reached < min(chain.chunks * self.chunk_tokens, end)
        counts = {"tokens_asked": end - start, "tokens_restored": reached - start}
        self._counters.add(hits=int(hit), misses=int(not hit), missing=int(short), **counts)
        if short:
            _log.info("the chunk at token %d of %d is missing or evicted", reached, end)

    def _chunks_to(self, chain: Chain, end: int) -> int:
        return min(-(-end // self.chunk_tokens), chain.chunks)

    def _windows(self, chain: Chain, shard: bytes) -> Windows:
        return Windows(self._stack, self.options, chain, shard)

    def _chain(self, token_ids: Any, salt: Any) -> Chain:
        return Chain(self._root, salt, token_ids, self.chunk_tokens)

    @contextlib.contextmanager
    def _call(self, name: str) -> Iterator[None]:
        """Times a public call, and keeps `close` from taking the tiers away under it."""
        if os.getpid() != self._pid:
            raise KVCodecError(
                "this store belongs to the parent process; open another in the child"
            )
        with self._call_ended:
            if self._closed:
                raise KVCodecError("this store is closed; open another")
            self._callers.append(threading.get_ident())
        try:
            with self._counters.timing(name):
                yield
        finally:
            with self._call_ended:
                self._callers.remove(threading.get_ident())
                self._call_ended.notify_all()

    def stats(self) -> Statistics:
        return self._stack.statistics()

    def flush(self) -> None:
        """Waits until all that was put so far is written, or has been given up."""
        if os.getpid() == self._pid:
            self._stack.flush()

    def close(self) -> None:
        """Waits for other threads' calls and for the saves, then frees memory and connections."""
        if os.getpid() != self._pid:
            return
        own = {threading.get_ident()}  # a signal handler may have interrupted a call of this thread
        with self._call_ended:
            self._closed = True
            self._call_ended.wait_for(lambda: own.issuperset(self._callers))
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _checked_layout(cache: KVCache, slots: Any, tokens: int) -> Layout:
    if not isinstance(cache, KVCache):
        raise KVCodecError(
            f"expected a KVCache, not {type(cache).__name__}; "
            "for a transformers cache, see kvcodec.integrations.hf"
        )
    layout = cache.layout(None if slots is None else len(slots))
    for array in layout.arrays:
        if array.heads != array.shape[-3]:
            raise KVCodecError(
                "a store takes one sequence at a time, but the cache is a batch; "
                "for pages, pass slots"
            )
        if array.start + array.tokens != tokens:
            raise KVCodecError(
                f"{array.name} end at position {array.start + array.tokens}, but there are "
                f"{tokens} token ids; pass the ids from position 0 to the cache's end"
            )
    return layout
