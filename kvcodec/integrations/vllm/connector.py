"""Implements vLLM's connector interface by handing each call to a `Scheduler` or a `Worker`."""

import sys
from dataclasses import dataclass
from typing import Any

import torch
import vllm
from vllm.distributed import get_pp_group, get_tp_group
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    KVConnectorRole,
    KVConnectorTransferResults,
    KVConnectorWorkerMetadata,
)
from vllm.logger import init_logger

from kvcodec.integrations.vllm.identity import Prompts
from kvcodec.integrations.vllm.registration import Registration
from kvcodec.integrations.vllm.scheduling import Answer, Jobs, Scheduler
from kvcodec.integrations.vllm.settings import ConnectorSettings
from kvcodec.integrations.vllm.worker import Worker

logger = init_logger("vllm.kvcodec")  # vLLM shows information from its own loggers only


@dataclass
class ToWorkers(KVConnectorMetadata):  # type: ignore[misc]
    """Carries one step's jobs from the scheduler to every worker."""

    jobs: Jobs


@dataclass
class ToScheduler(KVConnectorWorkerMetadata):  # type: ignore[misc]
    """Carries the answers to look-ups back. vLLM aggregates those of all its workers."""

    answers: list[Answer]

    def aggregate(self, other: "ToScheduler") -> "ToScheduler":
        return ToScheduler(self.answers + other.answers)


class KVCodecConnector(KVConnectorBase_V1):  # type: ignore[misc]
    """Loads the caches of prompts from a `PrefixStore`, and saves new ones there.

    vLLM makes one of these in its scheduler, and one in each worker. The base class documents the
    methods and their arguments.

    Loads are always asynchronous: vLLM then keeps the blocks out of its prefix cache until they
    are reported whole, so no other request can pick up a load that failed.
    """

    requires_kv_delivery = False  # a save that is dropped only causes a miss later

    def __init__(self, vllm_config: Any, role: KVConnectorRole, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._settings = ConnectorSettings(vllm_config, kv_cache_config)
        self._worker: Worker | None = None
        self._jobs = Jobs()
        self._bad_blocks: set[int] = set()
        if role == KVConnectorRole.SCHEDULER:
            # With both of its caches off, vLLM names images by a counter and not by their content.
            media = vllm_config.model_config.multimodal_config
            caches_media = bool(media and media.mm_processor_cache_gb)
            hashed = vllm_config.cache_config.enable_prefix_caching or caches_media
            self._scheduler = Scheduler(self._settings, Prompts(media_are_hashed=hashed))

    @classmethod
    def supports_lookahead_block_hashes(cls, kv_transfer_config: object) -> bool:
        return False

    # vLLM calls these methods in its scheduler.

    def may_load_async(self, request: Any) -> bool:
        return self._settings.loads and request.num_prompt_tokens >= self._settings.chunk_tokens

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._scheduler.match(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler.allocated(request, blocks.get_block_ids()[0], num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> ToWorkers:
        def blocks_of(request_id: str) -> list[int]:
            return self._kv_cache_manager.get_block_ids(request_id)[0]

        jobs = self._scheduler.take_jobs(scheduler_output.num_scheduled_tokens, blocks_of)
        return ToWorkers(jobs)

    def update_connector_output(self, connector_output: Any) -> None:
        if reply := connector_output.kv_connector_worker_meta:
            self._scheduler.answered(reply.answers)

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, None]:
        self._scheduler.finished(request.request_id)
        return False, None

    def reset_cache(self) -> bool:
        self._scheduler.reset()
        return True

    # vLLM calls these methods in each worker.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        settings, tensor, pipeline = self._settings, get_tp_group(), get_pp_group()
        rank, stage = tensor.rank_in_group, pipeline.rank_in_group
        registration = Registration(self._vllm_config, vllm.__version__, kv_caches, settings, rank)
        shard = settings.shard(rank, tensor.world_size, stage, pipeline.world_size)
        self.shutdown()  # in case pages were registered before
        self._worker = Worker(settings, registration, shard)
        logger.info("kvcodec stores %s in namespace %s", shard, registration.namespace)

    def bind_connector_metadata(self, connector_metadata: ToWorkers) -> None:
        super().bind_connector_metadata(connector_metadata)
        self._jobs = connector_metadata.jobs
        # Look-ups start before the model runs, so the answers can go back with this step's output.
        self._registered.look_up(self._jobs.lookups)

    def start_load_kv(self, forward_context: object, **kwargs: object) -> None:
        self._registered.load(self._jobs.loads)

    def wait_for_layer_load(self, layer_name: str) -> None:
        """Does nothing, since a request runs only once all its layers are loaded."""

    def save_kv_layer(self, *arguments: object, **keywords: object) -> None:
        """Does nothing. All layers are saved together, which also works with full CUDA graphs."""

    def wait_for_save(self) -> None:
        jobs, self._jobs = self._jobs, Jobs()
        if sys.exception() is None:  # vLLM also calls this when the model has raised half-way
            self._registered.save(jobs.saves)

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        loaded = self._registered.take_loaded()
        self._bad_blocks.update(block for load in loaded for block in load.bad_blocks)
        return KVConnectorTransferResults(
            finished_recving={load.request_id for load in loaded},
            failed_recving={load.request_id for load in loaded if load.start_over},
        )

    def get_block_ids_with_load_errors(self) -> set[int]:
        blocks, self._bad_blocks = self._bad_blocks, set()
        return blocks

    def build_connector_worker_meta(self) -> ToScheduler | None:
        answers = self._registered.take_answers()
        return ToScheduler(answers) if answers else None

    def shutdown(self) -> None:
        if self._worker is not None:
            worker, self._worker = self._worker, None
            worker.close()

    @property
    def _registered(self) -> Worker:
        assert self._worker is not None, "vLLM has not registered its pages"
        return self._worker
