"""Implements vLLM's connector interface by handing each call to a `Scheduler` or a `Worker`."""

import contextlib
import logging
from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import torch
import vllm
import vllm.envs
from vllm.distributed import get_pp_group, get_tp_group
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    KVConnectorRole,
    KVConnectorTransferResults,
    KVConnectorWorkerMetadata,
    SupportsHMA,
)
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from kvcodec.integrations.vllm.gpu_memory import GPUAllowance
from kvcodec.integrations.vllm.holds import Holds
from kvcodec.integrations.vllm.identity import Prompts
from kvcodec.integrations.vllm.lockstep import Lockstep, Results
from kvcodec.integrations.vllm.logs import log_through_vllm
from kvcodec.integrations.vllm.messages import Jobs, Report
from kvcodec.integrations.vllm.metrics import ConnectorMetrics, ConnectorStats, hit_source
from kvcodec.integrations.vllm.ranges import Tables
from kvcodec.integrations.vllm.registration import Registration
from kvcodec.integrations.vllm.scheduling import Scheduler
from kvcodec.integrations.vllm.settings import ConnectorSettings, check_failure_policy
from kvcodec.integrations.vllm.startup import outermost_config
from kvcodec.integrations.vllm.steps import StepWatch
from kvcodec.integrations.vllm.weights import Weights, models_with
from kvcodec.integrations.vllm.worker import Worker
from kvcodec.store import PrefixStore

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.block_pool import BlockPool
    from vllm.v1.core.kv_cache_manager import KVCacheBlocks
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.kv_cache_interface import KVCacheConfig
    from vllm.v1.outputs import KVConnectorOutput
    from vllm.v1.request import Request

logger = logging.getLogger("kvcodec.vllm")

# vLLM makes the connector's halves apart, with nothing in common but their settings. An engine's
# only worker waits here, by those settings, in case its scheduler is made in the same process.
_unclaimed: "WeakValueDictionary[str, KVCodecConnector]" = WeakValueDictionary()

# Whether a request's blocks are kept, and the `kv_transfer_params` of its response.
_Finished = tuple[bool, dict[str, object] | None]


@dataclass
class ToWorkers(KVConnectorMetadata):  # type: ignore[misc]
    """Carries one step's jobs from the scheduler to every worker."""

    jobs: Jobs


@dataclass
class ToScheduler(KVConnectorWorkerMetadata):  # type: ignore[misc]
    """Carries a report back. vLLM aggregates those of all its workers."""

    report: Report

    def aggregate(self, other: "ToScheduler") -> "ToScheduler":
        return ToScheduler(self.report + other.report)


class KVCodecConnector(KVConnectorBase_V1, SupportsHMA):  # type: ignore[misc]
    """Loads the caches of prompts from a `PrefixStore`, and saves new ones there.

    vLLM makes one of these in its scheduler, and one in each worker. The base class documents the
    methods and their arguments.

    Loads are always asynchronous: vLLM then keeps the blocks out of its prefix cache until they
    are reported whole, so no other request can pick up a load that failed.
    """

    requires_kv_delivery = False  # a save that is dropped only causes a miss later
    # In a worker, these two outlast its store, which is replaced if pages are registered again.
    _allowance: GPUAllowance | None = None
    _local_scheduler: Scheduler | None = None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        _make_known(cls)

    def __init__(
        self, vllm_config: "VllmConfig", role: KVConnectorRole, kv_cache_config: "KVCacheConfig"
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        log_through_vllm()  # Each of vLLM's processes sets up its logging anew.
        self._settings = ConnectorSettings(vllm_config, kv_cache_config)
        transfer = vllm_config.kv_transfer_config
        check_failure_policy(transfer, outermost_config() or transfer)
        self._in_scheduler = role == KVConnectorRole.SCHEDULER
        self._name = repr((transfer.engine_id, transfer.kv_connector_extra_config))
        self._worker: Worker | None = None
        self._lockstep: Lockstep | None = None
        self._jobs, self._steps = Jobs(), StepWatch()
        self._bad_blocks: set[int] = set()
        # An engine in its caller's process goes to sleep without finishing its steps, and vLLM 0.32
        # does not tell the workers before it unmaps their pages.
        self._sleeps_unannounced = (
            vllm_config.model_config.enable_sleep_mode
            and not vllm.envs.VLLM_ENABLE_V1_MULTIPROCESSING
            and not hasattr(KVConnectorBase_V1, "unregister_kv_caches")
        )

    @property
    def supports_transfer_polling(self) -> bool:
        return not self._settings.in_lockstep  # ranks would poll at different times

    @classmethod
    def supports_lookahead_block_hashes(cls, kv_transfer_config: object) -> bool:
        return False

    # vLLM calls these methods in the process that has its loggers of statistics.

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> ConnectorStats:
        return ConnectorStats(data or {})

    @classmethod
    def build_prom_metrics(cls, *arguments: Any, **keywords: Any) -> ConnectorMetrics:
        return ConnectorMetrics(*arguments, **keywords)

    # vLLM calls these methods in its scheduler.

    def bind_gpu_block_pool(self, gpu_block_pool: "BlockPool") -> None:
        config, pool = self._vllm_config, gpu_block_pool
        holds = Holds(pool, self._settings.workers)
        # With both of its caches off, vLLM names images by a counter and not by their content.
        media = config.model_config.multimodal_config
        caches_media = bool(media and media.mm_processor_cache_gb)
        hashed = config.cache_config.enable_prefix_caching or caches_media
        self._scheduler = Scheduler(self._settings, Prompts(media_are_hashed=hashed), holds)
        # vLLM has no hook for a reset of its own cache, which would fail during any save.
        pool.reset_prefix_cache = partial(self._scheduler.reset_pool, pool.reset_prefix_cache)
        if other_half := _unclaimed.pop(self._name, None):
            other_half._local_scheduler = self._scheduler
            self._scheduler.local_worker = other_half._worker

    def may_load_async(self, request: "Request") -> bool:
        settings = self._settings
        shortest = settings.alignment if settings.has_states else settings.chunk_tokens
        return settings.loads and request.num_prompt_tokens >= shortest

    def get_num_new_matched_tokens(
        self, request: "Request", num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._scheduler.match(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(
        self, request: "Request", blocks: "KVCacheBlocks", num_external_tokens: int
    ) -> None:
        self._scheduler.allocated(request.request_id, blocks.blocks, num_external_tokens)

    def get_external_cache_hit_sources(
        self, request: "Request", num_external_tokens: int
    ) -> dict[CacheHitSource, int]:
        tokens: Counter[CacheHitSource] = Counter()
        for tier, own in self._scheduler.hit_by_tier(
            request.request_id, num_external_tokens
        ).items():
            tokens[hit_source(tier)] += own
        return dict(tokens) or super().get_external_cache_hit_sources(request, num_external_tokens)

    def build_connector_meta(self, scheduler_output: "SchedulerOutput") -> ToWorkers:
        def tables_of(request_id: str) -> Tables:
            return self._kv_cache_manager.get_blocks(request_id).blocks

        step, block_state = scheduler_output, scheduler_output.kv_connector_block_state
        offers = block_state.boundary_state_offloads if block_state else None
        jobs = self._scheduler.take_jobs(
            step.num_scheduled_tokens, tables_of, offers, step.preempted_req_ids or ()
        )
        return ToWorkers(jobs)

    def update_connector_output(self, connector_output: "KVConnectorOutput") -> None:
        if reply := connector_output.kv_connector_worker_meta:
            self._scheduler.receive(reply.report)

    def has_pending_push_work(self) -> bool:
        """Keeps the engine stepping until the saves end, also before it pauses or shuts down.

        Only a step carries statistics, so it also steps while those are still to change.
        """
        return self._scheduler.has_work() or self._scheduler.tally.is_settling()

    def has_pending_block_frees(self) -> bool:
        return self._scheduler.frees_blocks_soon()

    def request_finished(self, request: "Request", block_ids: list[int]) -> _Finished:
        self._scheduler.finished(request.request_id)
        return False, self._scheduler.inquiries.take_reply(request)

    def request_finished_all_groups(
        self, request: "Request", block_ids: tuple[list[int], ...]
    ) -> _Finished:
        return self.request_finished(request, [])

    def reset_cache(self) -> bool:
        self._scheduler.reset()
        return True

    # vLLM calls these methods in each worker.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        from vllm.model_executor.model_loader.reload.layerwise import LAYERWISE_INFO

        settings, tensor, pipeline = self._settings, get_tp_group(), get_pp_group()
        rank, stage = tensor.rank_in_group, pipeline.rank_in_group
        registration = Registration(self._vllm_config, vllm.__version__, kv_caches, settings, rank)
        shard = settings.shard(rank, tensor.world_size, stage, pipeline.world_size)
        self.shutdown()  # in case pages were registered before
        # vLLM does not show a connector the model, but lists the modules of all that it has made.
        layers = self._vllm_config.compilation_config.static_forward_context
        weights = Weights(models_with([layers[name] for name in kv_caches], list(LAYERWISE_INFO)))
        device = registration.pages.cache.keys[0].device
        if device.type == "cuda" and self._allowance is None:
            share = self._vllm_config.cache_config.gpu_memory_utilization
            exact = registration.pages.sample(settings.chunk_tokens).exact_layouts()
            self._allowance = GPUAllowance(
                device,
                registration.options,
                sum(array.nbytes for array in exact),
                fills_device=share in (None, 1),
            )
        self._worker = Worker(
            settings, registration, shard, weights, stage * tensor.world_size + rank
        )
        if settings.in_lockstep:
            self._lockstep = Lockstep(self._worker, settings.workers, _all_gather)
        self.restore_kv_caches()
        if self._local_scheduler is not None:
            self._local_scheduler.local_worker = self._worker
        elif settings.workers == 1:
            _unclaimed[self._name] = self
        logger.info("kvcodec stores %s in namespace %s", shard, registration.namespace)
        for reason, names in registration.pages.exact_layers.items():
            logger.info(
                "kvcodec stores these layers without loss, as %s: %s", reason, ", ".join(names)
            )

    def unregister_kv_caches(self) -> None:
        if self._worker is not None:
            self._worker.leave_pages()

    def restore_kv_caches(self) -> None:
        if self._allowance is not None:
            self._allowance.claim()

    def bind_connector_metadata(self, connector_metadata: ToWorkers) -> None:
        self._steps.begin()
        self._start_saves()  # in case vLLM did not finalise the last step, whose blocks are held
        super().bind_connector_metadata(connector_metadata)
        self._jobs = connector_metadata.jobs
        if self._lockstep is not None:
            self._lockstep.expect(self._jobs)
        self._registered.before_forward(self._jobs)

    def start_load_kv(self, forward_context: object, **kwargs: object) -> None:
        """Does nothing. vLLM calls it after the forward pass, and the loads have begun before."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        """Does nothing, since a request runs only once all its layers are loaded."""

    def save_kv_layer(self, *arguments: object, **keywords: object) -> None:
        """Does nothing. All layers are saved together, which also works with full CUDA graphs."""

    def wait_for_save(self) -> None:
        self._steps.end_forward()
        self._start_saves()

    def get_kv_connector_stats(self) -> ConnectorStats | None:
        """vLLM also calls this in its scheduler, which alone answers, for all the workers."""
        if self._in_scheduler:
            update = self._scheduler.tally.take_update()
            return ConnectorStats(update._asdict()) if update else None
        self._steps.end_forward()  # With a draft model, `wait_for_save` comes later or not at all.
        return None

    def _start_saves(self) -> None:
        jobs, self._jobs = self._jobs, Jobs()
        self._registered.after_forward(jobs, computed=self._steps.all_sound)
        if self._sleeps_unannounced and jobs.saves:
            self._registered.leave_pages()

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        loaded = (self._lockstep or self._registered).take_loaded()
        self._bad_blocks.update(block for load in loaded for block in load.bad_blocks)
        return KVConnectorTransferResults(
            finished_recving={load.request_id for load in loaded},
            failed_recving={load.request_id for load in loaded if load.start_over},
        )

    def get_block_ids_with_load_errors(self) -> set[int]:
        blocks, self._bad_blocks = self._bad_blocks, set()
        return blocks

    def build_connector_worker_meta(self) -> ToScheduler | None:
        if self._local_scheduler is not None:  # it takes the reports itself
            return None
        report = (self._lockstep or self._registered).take_report()
        return ToScheduler(report) if report else None

    def shutdown(self) -> None:
        if self._worker is not None:
            worker, self._worker, self._lockstep = self._worker, None, None
            worker.close()
            if self._local_scheduler is not None:
                self._local_scheduler.receive(worker.take_report())
                self._local_scheduler.local_worker = None

    @property
    def store(self) -> PrefixStore:
        """A worker's store, for a `worker_extension_cls` to `flush` it or read its `stats`."""
        return self._registered.store

    @property
    def _registered(self) -> Worker:
        assert self._worker is not None, "vLLM has not registered its pages"
        return self._worker


def _make_known(connector: type) -> None:
    """A `MultiConnector` finds the class for a child's statistics by its bare name, or raises."""
    with contextlib.suppress(ValueError):  # It is registered already.
        name = connector.__name__
        KVConnectorFactory.register_connector(name, connector.__module__, name)


_make_known(KVCodecConnector)


def _all_gather(own: Results) -> list[Results]:
    group = get_tp_group()
    gathered = [own] * group.world_size
    torch.distributed.all_gather_object(gathered, own, group=group.cpu_group)
    return gathered
