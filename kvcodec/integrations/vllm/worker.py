"""The connector's half in each of vLLM's workers: it moves one shard between pages and store.

Look-ups and loads run beside the model, and a request waits for its own only. Saves are encoded
before the step ends, since vLLM may reuse the pages after it; the store writes them out later.
"""

import logging
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from kvcodec import codec
from kvcodec.cache import KVCache
from kvcodec.integrations.vllm.pages import NULL_BLOCK, slots_of
from kvcodec.integrations.vllm.scheduling import Answer, Load, Lookup, Save
from kvcodec.integrations.vllm.settings import CODING_OPTIONS, Settings
from kvcodec.profile import Profile
from kvcodec.store.prefix_store import PrefixStore

logger = logging.getLogger("kvcodec.vllm")
_ANY_KL = 1e6


class Loaded(NamedTuple):
    request_id: str
    bad_blocks: list[int]  # vLLM is to recompute from the first of these
    start_over: bool  # or else all of the request


class Worker:
    """`adapt` turns a profile, which is of transformers' cache, into one of these pages."""

    def __init__(
        self,
        settings: Settings,
        pages: KVCache,
        namespace: str,
        shard: str,
        adapt: Callable[[Profile], Profile] = lambda profile: profile,
    ) -> None:
        options = dict(settings.store)
        if "profile" in options:
            options["profile"] = adapt(Profile.load(options["profile"]))
        self._pages, self._block_size = pages, settings.block_size
        self._device = pages.keys[0].device
        self._rehearse(settings.chunk_tokens, options)
        self.store = PrefixStore(
            options.pop("url"),
            namespace,
            chunk_tokens=settings.chunk_tokens,
            shard=shard,
            **options,
        )
        self._stream = torch.cuda.Stream(self._device) if self._device.type == "cuda" else None
        self._looking = ThreadPoolExecutor(1, "kvcodec-lookup")
        self._loading = ThreadPoolExecutor(1, "kvcodec-load")
        self._answers: deque[Answer] = deque()
        self._loaded: deque[Loaded] = deque()

    def look_up(self, lookups: Iterable[Lookup]) -> None:
        for lookup in lookups:
            self._looking.submit(self._look_up, lookup)

    def take_answers(self) -> list[Answer]:
        return [self._answers.popleft() for _ in range(len(self._answers))]

    def load(self, loads: Iterable[Load]) -> None:
        for load in loads:
            # Work that is already queued may still touch these pages, for their last owner.
            free = self._stream and torch.cuda.current_stream(self._device).record_event()
            self._loading.submit(self._load, load, free)

    def take_loaded(self) -> list[Loaded]:
        return [self._loaded.popleft() for _ in range(len(self._loaded))]

    def save(self, saves: Iterable[Save]) -> None:
        for (tokens, salt), blocks in saves:
            try:
                slots = slots_of(blocks, self._block_size)
                self.store.put(tokens, self._pages, salt=salt, slots=slots)
            except Exception:
                logger.exception("a prompt of %d tokens was not saved", len(tokens))

    def close(self) -> None:
        self._looking.shutdown(cancel_futures=True)
        self._loading.shutdown(cancel_futures=True)
        self.store.close()

    def _look_up(self, lookup: Lookup) -> None:
        try:
            tokens = self.store.lookup(lookup.prompt.tokens, salt=lookup.prompt.salt)
        except Exception:  # the request waits for an answer, whatever happens
            logger.exception("a look-up failed")
            tokens = 0
        self._answers.append(Answer(lookup.ticket, tokens))

    def _load(self, load: Load, free: Any) -> None:
        try:
            if self._stream is None:
                end = self._restore(load)
            else:
                with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
                    self._stream.wait_event(free)
                    try:
                        end = self._restore(load)
                    finally:
                        self._stream.synchronize()
        except Exception:
            logger.exception("a load failed")
            end = load.start
        bad = load.blocks[end // self._block_size :]
        # A window's earlier blocks are gone, so computing cannot resume in the middle.
        start_over = bool(bad) and NULL_BLOCK in load.blocks
        self._loaded.append(Loaded(load.request_id, [] if start_over else bad, start_over))

    def _restore(self, load: Load) -> int:
        (tokens, salt), pages = load.prompt, self._pages
        slots = slots_of(load.blocks, self._block_size)
        return load.start + self.store.get_into(
            tokens, pages.keys, pages.values, slots=slots, salt=salt, start=load.start
        )

    def _rehearse(self, tokens: int, options: dict[str, Any]) -> None:
        """Codes an empty chunk, so that kernels compile and bad settings show at start-up."""
        chunk = KVCache.assemble(
            self._pages.layout(slots=tokens),
            lambda a: torch.zeros(a.shape, dtype=getattr(torch, a.dtype), device=self._device),
        )
        coding = {name: options[name] for name in CODING_OPTIONS if name in options}
        if "profile" in coding:  # zeros are far from a model's keys, and need a coarse step
            coding |= {"kl": _ANY_KL, "bits": None}
        data = codec.compress(chunk, **coding)
        codec.decompress_into(data, chunk.keys, chunk.values, profile=options.get("profile"))
