"""The part of vllm_offloading.py that runs inside vLLM's worker. It is on no request's path."""

import faulthandler
import signal
import sys

import torch
from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

from kvcodec.integrations import vllm as integration

# A stalled worker prints its threads' stacks on this signal, which is otherwise ignored.
faulthandler.register(signal.SIGURG, sys.__stderr__)


@register_model_loader("dummy")
class RandomWeights(DummyModelLoader):
    """vLLM's dummy weights are so small that the cache hardly sways the output. These are not."""

    @torch.no_grad()
    def load_weights(self, model, model_config):
        seeded = torch.Generator(next(model.parameters()).device).manual_seed(0)
        spread = 1.28 / model_config.get_hidden_size() ** 0.5  # 0.02 at Llama-3-8B's width
        for name, weight in sorted(model.named_parameters()):
            if weight.ndim == 1:
                weight.fill_(1)
            else:
                weight.normal_(0, 1 if "embed" in name else spread, generator=seeded)


class KVCodecConnector(integration.KVCodecConnector):
    """Lets one engine serve every setting, since a start takes a minute or two.

    `reopen` repeats what vLLM does at start-up. The scheduler's connector stays as it is, because
    it opens no store and codes nothing.
    """

    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        self._made_with = (vllm_config, role, kv_cache_config)

    def register_kv_caches(self, kv_caches):
        super().register_kv_caches(kv_caches)
        self._registered_with = kv_caches

    def reopen(self, settings):
        config, pages = self._made_with[0], self._registered_with
        self.shutdown()
        config.kv_transfer_config.kv_connector_extra_config = settings
        self.__init__(*self._made_with)
        self.register_kv_caches(pages)


def _store():
    connector = get_kv_transfer_group() if has_kv_transfer_group() else None
    return connector._worker.store if isinstance(connector, integration.KVCodecConnector) else None


class Probe:
    """vLLM adds these methods to its worker, and `collective_rpc` calls them."""

    def reopen_store(self, settings):
        get_kv_transfer_group().reopen(settings)

    def finish_saves(self):
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        if (store := _store()) is not None:
            store.flush()

    def store_stats(self):
        return None if (store := _store()) is None else store.stats().to_dict()

    @torch.inference_mode()
    def wipe_pages(self):
        for pages in self.model_runner.kv_caches:
            pages.view(torch.uint8).zero_()
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def take_gpu_memory(self):
        """Returns the MB that torch has allocated now, and its peaks since the last call."""
        if self.device.type != "cuda":
            return None
        sizes = {
            "idle": torch.cuda.memory_allocated(),
            "allocated": torch.cuda.max_memory_allocated(),
            "reserved": torch.cuda.max_memory_reserved(),
        }
        torch.cuda.reset_peak_memory_stats()
        return {name: round(size / 1e6) for name, size in sizes.items()}

    def describe_engine(self):
        config = self.vllm_config
        layers = config.compilation_config.static_forward_context.values()
        attention = next(layer for layer in layers if hasattr(layer, "get_attn_backend"))
        return {
            "device": torch.cuda.get_device_name() if self.device.type == "cuda" else "CPU",
            "backend": attention.get_attn_backend().get_name(),
            "graphs": str(config.compilation_config.cudagraph_mode),
            "async_scheduling": config.scheduler_config.async_scheduling,
            "step_tokens": config.scheduler_config.max_num_batched_tokens,
            "extensible_pages": getattr(config.cache_config, "enable_extensible_kv_cache", None),
        }
