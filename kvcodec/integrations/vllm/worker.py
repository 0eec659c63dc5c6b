"""The connector's half in each of vLLM's workers: it moves one shard between pages and store.

Look-ups and loads run on threads beside the model, and a request waits only for its own. Saves are
encoded before the engine's step ends, since vLLM may then reuse the pages. The store writes them
out in the background.
"""

import logging
from collections import deque
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import torch

from kvcodec import codec
from kvcodec.cache import KVCache
from kvcodec.coding.options import CodingOptions
from kvcodec.integrations.vllm.pages import NULL_BLOCK, slots_of
from kvcodec.integrations.vllm.registration import Registration
from kvcodec.integrations.vllm.scheduling import Answer, Load, Lookup, Save
from kvcodec.integrations.vllm.settings import ConnectorSettings
from kvcodec.store import PrefixStore

logger = logging.getLogger("kvcodec.vllm")
# Zeros are far from what a profile predicts, so the warm-up needs a very coarse step to code them.
_WARM_UP_KL = 1e6


class Loaded(NamedTuple):
    """How a load ended. It restored everything unless one of the last two fields says otherwise."""

    request_id: str
    bad_blocks: list[int]  # vLLM must recompute from the first of these
    start_over: bool  # vLLM must recompute the whole request


class Worker:
    """Carries out the scheduler's jobs for one shard. A store that fails never fails a request."""

    def __init__(self, settings: ConnectorSettings, registration: Registration, shard: str) -> None:
        self._pages, self._block_size = registration.pages, settings.block_size
        self._device = self._pages.keys[0].device
        self._warm_up(settings.chunk_tokens, registration.options)
        self.store = PrefixStore(
            namespace=registration.namespace,
            chunk_tokens=settings.chunk_tokens,
            shard=shard,
            options=registration.options,
            **settings.store_arguments,
        )
        self._stream = torch.cuda.Stream(self._device) if self._device.type == "cuda" else None
        self._lookup_thread = ThreadPoolExecutor(1, thread_name_prefix="kvcodec-lookup")
        self._load_thread = ThreadPoolExecutor(1, thread_name_prefix="kvcodec-load")
        self._answers: deque[Answer] = deque()
        self._loaded: deque[Loaded] = deque()

    def look_up(self, lookups: Iterable[Lookup]) -> None:
        """Starts the look-ups, whose results come from `take_answers`."""
        for lookup in lookups:
            self._lookup_thread.submit(self._look_up, lookup)

    def take_answers(self) -> list[Answer]:
        return [self._answers.popleft() for _ in range(len(self._answers))]

    def load(self, loads: Iterable[Load]) -> None:
        """Starts the loads, whose results come from `take_loaded`."""
        for load in loads:
            pages_free = None
            if self._stream is not None:
                # Kernels that are already queued may still touch the pages for their last owner.
                pages_free = torch.cuda.current_stream(self._device).record_event()
            self._load_thread.submit(self._load, load, pages_free)

    def take_loaded(self) -> list[Loaded]:
        return [self._loaded.popleft() for _ in range(len(self._loaded))]

    def save(self, saves: Iterable[Save]) -> None:
        """Encodes the chunks that the store lacks. The pages may be reused once this returns."""
        for (tokens, salt), blocks in saves:
            try:
                slots = slots_of(blocks, self._block_size)
                self.store.put(tokens, self._pages, salt=salt, slots=slots)
            except Exception:
                logger.exception("a prompt of %d tokens was not saved", len(tokens))

    def close(self) -> None:
        self._lookup_thread.shutdown(cancel_futures=True)
        self._load_thread.shutdown(cancel_futures=True)
        self.store.close()

    def _look_up(self, lookup: Lookup) -> None:
        try:
            tokens = self.store.lookup(lookup.prompt.tokens, salt=lookup.prompt.salt)
        except Exception:  # the request waits for an answer, whatever happens
            logger.exception("a look-up failed")
            tokens = 0
        self._answers.append(Answer(lookup.ticket, tokens))

    def _load(self, load: Load, pages_free: torch.cuda.Event | None) -> None:
        try:
            if self._stream is None or pages_free is None:
                end = self._restore(load)
            else:
                with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
                    self._stream.wait_event(pages_free)
                    try:
                        end = self._restore(load)
                    finally:
                        self._stream.synchronize()
        except Exception:
            logger.exception("a load failed")
            end = load.start
        bad = load.blocks[end // self._block_size :]
        if bad and NULL_BLOCK in load.blocks:
            # Earlier blocks have left a sliding window, so computing cannot resume in the middle.
            self._loaded.append(Loaded(load.request_id, bad_blocks=[], start_over=True))
        else:
            self._loaded.append(Loaded(load.request_id, bad_blocks=bad, start_over=False))

    def _restore(self, load: Load) -> int:
        """Decodes into the load's blocks, and returns the position up to which they are filled."""
        (tokens, salt), pages = load.prompt, self._pages
        slots = slots_of(load.blocks, self._block_size)
        return load.start + self.store.get_into(
            tokens, pages.keys, pages.values, slots=slots, salt=salt, start=load.start
        )

    def _warm_up(self, tokens: int, options: CodingOptions) -> None:
        """Codes a chunk of zeros, so that kernels compile and unmet settings show at start-up."""
        chunk = KVCache.assemble(
            self._pages.layout(slots=tokens),
            lambda a: torch.zeros(a.shape, dtype=getattr(torch, a.dtype), device=self._device),
        )
        if options.profile is not None:
            options = replace(options, kl=_WARM_UP_KL, bits=None)
        data = codec.compress(chunk, options)
        codec.decompress_into(data, chunk.keys, chunk.values, profile=options.profile)
