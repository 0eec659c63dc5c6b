"""vLLM's connector interface, in terms of `Scheduler` and `Worker`."""

import sys
from dataclasses import dataclass
from typing import Any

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
from kvcodec.integrations.vllm.registration import register
from kvcodec.integrations.vllm.scheduling import Answer, Scheduler, Step
from kvcodec.integrations.vllm.settings import Settings
from kvcodec.integrations.vllm.worker import Worker

logger = init_logger("vllm.kvcodec")  # vLLM shows information from its own loggers only


@dataclass
class ToWorkers(KVConnectorMetadata):  # type: ignore[misc]
    step: Step


@dataclass
class ToScheduler(KVConnectorWorkerMetadata):  # type: ignore[misc]
    answers: list[Answer]

    def aggregate(self, other: "ToScheduler") -> "ToScheduler":
        return ToScheduler(self.answers + other.answers)


class KVCodecConnector(KVConnectorBase_V1):  # type: ignore[misc]
    """vLLM makes one of these in its scheduler, and one in each worker.

    Loads are always asynchronous: vLLM then keeps the blocks out of its prefix cache until they
    are reported whole, so no other request can pick up a load that failed.
    """

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._settings = Settings.of(vllm_config, kv_cache_config)
        self._worker: Worker | None = None
        self._step = Step()
        self._bad_blocks: set[int] = set()
        if role == KVConnectorRole.SCHEDULER:
            # With both of its caches off, vLLM names images by a counter and not by their content.
            media = vllm_config.model_config.multimodal_config
            hashed = vllm_config.cache_config.enable_prefix_caching or bool(
                media and media.mm_processor_cache_gb
            )
            self._scheduler = Scheduler(self._settings, Prompts(media_are_hashed=hashed))

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    @classmethod
    def supports_lookahead_block_hashes(cls, kv_transfer_config: Any) -> bool:
        return False

    # In the scheduler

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

        return ToWorkers(self._scheduler.step(scheduler_output.num_scheduled_tokens, blocks_of))

    def update_connector_output(self, connector_output: Any) -> None:
        if reply := connector_output.kv_connector_worker_meta:
            self._scheduler.answered(reply.answers)

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, None]:
        self._scheduler.finished(request.request_id)
        return False, None

    def reset_cache(self) -> bool:
        self._scheduler.reset()
        return True

    # In a worker

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        config, settings = self._vllm_config, self._settings
        pages, namespace, adapt = register(config, vllm.__version__, kv_caches, settings)
        tensor, pipeline = get_tp_group(), get_pp_group()
        shard = settings.shard(
            tensor.rank_in_group, tensor.world_size, pipeline.rank_in_group, pipeline.world_size
        )
        self.shutdown()
        own = settings.for_rank(tensor.rank_in_group)
        self._worker = Worker(own, pages, namespace, shard, adapt)
        logger.info("kvcodec stores %s in namespace %s", shard, namespace)

    def bind_connector_metadata(self, connector_metadata: ToWorkers) -> None:
        super().bind_connector_metadata(connector_metadata)
        self._step = connector_metadata.step
        # Before the model runs, so that the answers can go back with this step's output.
        self._registered.look_up(self._step.lookups)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        self._registered.load(self._step.loads)

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only once all its layers are loaded."""

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **_: Any) -> None:
        """All layers are saved together, which also works with full CUDA graphs."""

    def wait_for_save(self) -> None:
        step, self._step = self._step, Step()
        if sys.exception() is None:  # vLLM also calls this when the model has raised half-way
            self._registered.save(step.saves)

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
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
