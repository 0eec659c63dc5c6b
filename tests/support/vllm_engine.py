"""Drives the connector's scheduler and workers as vLLM does. tests/engines has the real engine."""

import pickle
import time

import torch

from kvcodec.integrations.vllm.holds import Holds
from kvcodec.integrations.vllm.identity import Prompts
from kvcodec.integrations.vllm.scheduling import Scheduler
from support.caches import real, same_bits
from support.vllm import BlockPool, engine_config, pool, settings, shard_of, start_worker

# Prompts are computed in the first of these lists of blocks, and loaded into the second.
FROM, TO = list(range(1, 8)), list(range(14, 7, -1))


class Engine:
    """Drives the connector as vLLM does, with blocks of 16 tokens and chunks of 32.

    Each rank has its own numbers, its own weights and its own tier.
    """

    def __init__(self, directory, ranks=1, role="kv_both", namespace="model", local=False):
        self.layers, self.workers, self.pool, self.local = [], [], BlockPool(16), local
        self.models = [torch.nn.LayerNorm(4) for _ in range(ranks)]
        for rank in range(ranks):
            url = (directory / f"rank{rank}").as_uri()
            chosen = settings(engine_config(ranks, role, url=url, chunk_tokens=32, lossless=True))
            _, layers = pool("LBNHC", (3, 16, 3, 16, 128), torch.bfloat16, "cpu")
            for index, pages in enumerate(layers.values()):
                pages[FROM] = real(7, 3, 16, 128, skip=index + 5 * rank).bfloat16()
            cache = shard_of(layers)
            self.layers.append(list(layers.values()))
            shard = chosen.shard(rank, ranks, stage=0, stages=1)
            model = self.models[rank]
            self.workers.append(start_worker(chosen, cache, namespace, shard, model, rank))
        self.holds = Holds(self.pool, ranks)
        self.scheduler = Scheduler(chosen, Prompts(media_are_hashed=True), self.holds)
        self.scheduler.local_worker = self.workers[0] if local else None

    def blocks(self, numbers):
        """Returns a request's block tables, of which there is one."""
        return [[self.pool.blocks[number] for number in numbers]]

    def step(self, scheduled=None, blocks=FROM):
        jobs = self.scheduler.take_jobs(scheduled or {}, lambda _: self.blocks(blocks))
        jobs = pickle.loads(pickle.dumps(jobs))  # as on their way to other processes
        for worker in self.workers:
            worker.before_forward(jobs)
            worker.after_forward(jobs)
            if not self.local:
                self.scheduler.receive(worker.take_report())
        return jobs

    def settle(self):
        """Steps until no save holds a block, and waits for the tiers."""
        self.until(lambda: None if self.holds else True)
        for worker in self.workers:
            worker.store.flush()

    def until(self, result):
        for _ in range(30_000):
            if (found := result()) is not None:
                return found
            self.step()
            time.sleep(0.001)
        raise TimeoutError

    def match(self, asking, held=0):
        return self.until(lambda: self.scheduler.match(asking, held))

    def compute(self, asking, blocks=FROM):
        self.match(asking)
        self.scheduler.allocated(asking.request_id, self.blocks(blocks), 0)
        self.step({asking.request_id: asking.num_tokens}, blocks)
        self.scheduler.finished(asking.request_id)
        self.settle()

    def load(self, asking, tokens, blocks=TO):
        self.scheduler.allocated(asking.request_id, self.blocks(blocks), tokens)
        return [self.until(lambda w=w: next(iter(w.take_loaded()), None)) for w in self.workers]

    def restored(self, rank=0):
        """Returns the indices of the blocks in TO that hold what was computed."""
        return [
            index
            for index, (source, block) in enumerate(zip(FROM, TO, strict=True))
            if all(same_bits(pages[block], pages[source]) for pages in self.layers[rank])
        ]
