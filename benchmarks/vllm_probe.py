"""The part of the vLLM benchmarks that runs inside vLLM's worker."""

import faulthandler
import itertools
import signal
import sys
from collections import defaultdict

import torch
from torch.utils._pytree import tree_leaves
from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.model_executor.models.utils import extract_layer_index

from kvcodec import KVCache, Profile
from kvcodec.attention import PagedCache
from kvcodec.calibration.calibrating import PRESETS
from kvcodec.coding.options import CodingOptions
from kvcodec.integrations.vllm import worker as kvcodec_worker
from kvcodec.integrations.vllm.gpu_memory import bytes_per_transfer
from kvcodec.mixing.encoding import sampled_layers
from kvcodec.runtime.arithmetic import ceil_div
from kvcodec.store import PrefixStore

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
            if name.endswith((".A_log", ".A")):  # A recurrent state should fade slowly.
                weight.fill_(-5 if name.endswith("log") else -0.005)
            elif "conv" in name and weight.ndim == 3:
                weight.normal_(0, 0.5, generator=seeded)
            elif weight.ndim == 1:
                weight.fill_(1)
            else:
                weight.normal_(0, 1 if "embed" in name else spread, generator=seeded)


class RememberingStore(PrefixStore):
    """Keeps the arguments that the connector gave it, for `Probe.reopen_store`."""

    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.arguments = arguments


kvcodec_worker.PrefixStore = RememberingStore


def _store():
    connector = get_kv_transfer_group() if has_kv_transfer_group() else None
    worker = getattr(connector, "_worker", None)
    return worker.store if isinstance(worker, kvcodec_worker.Worker) else None


def _bytes_behind(tensors):
    """Counts the memory that several tensors share only once."""
    storages = (tensor.untyped_storage() for tensor in tensors)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def random_profile(pages, preset):
    """Returns a profile of a preset's size. It keeps every axis, which takes the most memory."""
    depth, share = PRESETS[preset]
    layers, (_, heads, _, dim) = len(pages.keys), pages.keys[0].shape
    features, seeded = 2 * heads * dim, torch.Generator().manual_seed(0)

    def noise(rows, columns):
        return (0.1 * torch.randn(rows, columns, generator=seeded) / max(rows, 1) ** 0.5).half()

    tensors = {"mean": torch.zeros(layers * features)}
    for layer in range(layers):
        rank = int(share * features) // 8 * 8 if layer else 0
        axes = torch.eye(features).half()
        tensors[f"layers.{layer}.reduce"] = noise(min(layer, depth) * features, rank)
        tensors[f"layers.{layer}.expand"] = torch.cat([noise(rank, features), axes])
    empty = [torch.empty(heads, 0, dim)] * layers
    sampled, hidden = list(sampled_layers(layers)), 64
    tensors["importance.first"] = noise(len(sampled) * features, hidden)
    tensors |= {"importance.bias": torch.zeros(hidden).half(), "importance.last": noise(hidden, 1)}
    description = {"version": 2, "model": "random", "preset": preset, "depth": depth}
    description |= {"weights": [], "shard": [0, 1], "sampled_layers": sampled, "windows": [32, 8]}
    description |= {"cache": KVCache(empty, empty, rope=pages.rope).layout().to_json()}
    return Profile(description | {"curve": [[0.5, 0.004]]}, tensors)


class PageRecorder:
    """Wraps a runner's `execute_model`, and copies each request's pages as its steps write them.

    They cannot be read afterwards, since sliding layers and preempted requests give theirs up. A
    preempted request comes back as a new one, and so has several runs. A block must be one page.
    """

    def __init__(self, runner):
        self.execute_model = runner.execute_model
        layers = runner.vllm_config.compilation_config.static_forward_context
        self._groups = [
            {extract_layer_index(name): layers[name].kv_cache for name in group.layer_names}
            for group in runner.kv_cache_config.kv_cache_groups
        ]
        self._runs, self._prompts, self._tables = defaultdict(list), {}, {}

    def __call__(self, step, *arguments, **keywords):
        cached = step.scheduled_cached_reqs
        starts = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        for name, blocks in zip(cached.req_ids, cached.new_block_ids, strict=True):
            for table, more in zip(self._tables[name], blocks or (), strict=False):
                table.extend(more)
        for new in step.scheduled_new_reqs:
            name, starts[new.req_id] = new.req_id, new.num_computed_tokens
            self._prompts[name] = tuple(new.prompt_token_ids)
            self._tables[name] = [list(blocks) for blocks in new.block_ids]
            for run in self._runs[name]:  # vLLM may have dropped a token that was under way.
                run["end"] = min(run["end"], len(new.prefill_token_ids) - 1)
            self._runs[name].append({"start": starts[name], "pages": defaultdict(dict)})
        output = self.execute_model(step, *arguments, **keywords)
        for name, count in step.num_scheduled_tokens.items():
            run = self._runs[name][-1]
            first = starts[name] // PagedCache.PAGE_TOKENS if run["pages"] else 0
            run["end"] = starts[name] + count
            for layers, table in zip(self._groups, self._tables[name], strict=True):
                for index in range(first, ceil_div(run["end"], PagedCache.PAGE_TOKENS)):
                    for layer, pages in layers.items():  # These copies do not wait for the GPU.
                        run["pages"][layer][index] = pages[table[index]].flatten(1).clone()
        return output

    def runs_by_prompt(self):
        """A run computed the positions from `start` to `end`, and has `pages` for each layer."""
        for run in itertools.chain(*self._runs.values()):
            run["pages"] = {at: torch.stack([*x.values()]).cpu() for at, x in run["pages"].items()}
        return {self._prompts[name]: runs for name, runs in self._runs.items()}


class Probe:
    """vLLM adds these methods to its worker, and `collective_rpc` calls them."""

    def reopen_store(self, url, max_bytes, setting, warm_up):
        """Lets one idle engine serve every setting, since a start takes a minute or two.

        It makes the store as the connector would have.
        """
        worker = get_kv_transfer_group()._worker
        worker.store.close()
        coding = setting.partition("-")[2]
        profile = random_profile(worker._pages.cache, coding) if coding in PRESETS else None
        options = CodingOptions(lossless=coding == "lossless", mix=coding == "mix", profile=profile)
        options = worker._pages.fitting(options)
        changes = {"url": url, "max_bytes": max_bytes, "options": options}
        changes["gpu_bytes"] = bytes_per_transfer(options)
        worker.store = RememberingStore(**worker.store.arguments | changes)
        if self.device.type == "cuda":
            torch.cuda.empty_cache()  # or the buffers of each earlier store's stream would add up
        if warm_up:
            worker.warm_up()

    def finish_saves(self):
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        if (store := _store()) is not None:
            store.flush()

    def store_stats(self):
        return None if (store := _store()) is None else store.stats().to_dict()

    @torch.inference_mode()
    def wipe_pages(self):
        for layer in self.vllm_config.compilation_config.static_forward_context.values():
            for pages in tree_leaves(getattr(layer, "kv_cache", [])):
                pages.zero_()
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def record_pages(self):
        self.model_runner.execute_model = PageRecorder(self.model_runner)

    def save_recorded_pages(self, path):
        """Ends the recording. It goes to a file, since `collective_rpc` returns no tensors."""
        recorder = self.model_runner.execute_model
        self.model_runner.execute_model = recorder.execute_model
        torch.save(recorder.runs_by_prompt(), path)

    def latest_state(self):
        """Returns the size of the last state that is in the memory tier, raw and as stored."""
        entries = _store()._stack.memories[0]._entries.values()
        states = [each for each in entries if each.raw_bytes and not each.tokens]
        return {"raw_bytes": states[-1].raw_bytes, "bytes": states[-1].size} if states else {}

    def page_digests(self):
        """Returns each layer's tokens in a page, and a weighted sum of the bytes of each page."""
        found = []
        for layer in self.vllm_config.compilation_config.static_forward_context.values():
            for pages in tree_leaves(getattr(layer, "kv_cache", [])):
                data = pages.contiguous().view(torch.uint8).flatten(1)
                weights = torch.arange(1, data.shape[1] + 1, device=data.device)
                sums = torch.cat([(part * weights).sum(1) for part in data.split(256)])
                found.append((pages.shape[-2], sums.tolist()))
        return found

    def connector_gpu_memory(self):
        """Returns the MB that torch has reserved for the connector's streams, less any matrices.

        torch keeps what a stream has freed, so this is also the peak.
        """
        if self.device.type != "cuda" or (store := _store()) is None:
            return None
        streams = [get_kv_transfer_group()._worker._stream, *store._background._streams.values()]
        own = {stream.cuda_stream for stream in streams}
        segments = torch.cuda.memory_snapshot()
        size = sum(each["total_size"] for each in segments if each["stream"] in own)
        if profile := store.options.profile:
            size -= profile.nbytes + sum(each.nbytes for each in profile.analysis(str(self.device)))
        return round(size / 1e6)

    def memory_use(self):
        """Returns the bytes of the pages, of the weights, and of all else at its peak.

        The last counts what torch's allocator has handed out, and what it has reserved for that.
        """
        layers = self.vllm_config.compilation_config.static_forward_context.values()
        pages = _bytes_behind(tree_leaves([getattr(layer, "kv_cache", []) for layer in layers]))
        weights = _bytes_behind(self.get_model().parameters())
        allocated = reserved = pages + weights
        if self.device.type == "cuda":
            allocated = torch.cuda.max_memory_allocated()
            reserved = torch.cuda.max_memory_reserved()
        others = {"allocated": allocated - pages - weights, "reserved": reserved - pages - weights}
        return {"pages": pages, "weights": weights} | others

    def start_kernel_profile(self):
        kinds = torch.profiler.ProfilerActivity
        kind = kinds.CUDA if self.device.type == "cuda" else kinds.CPU
        self._kernel_profile = torch.profiler.profile(activities=[kind])
        self._kernel_profile.start()

    def end_kernel_profile(self):
        """Returns each kernel's microseconds in all, its launches and its name, longest first."""
        self._kernel_profile.stop()
        clock = "self_device_time_total" if self.device.type == "cuda" else "self_cpu_time_total"
        events = self._kernel_profile.key_averages()
        rows = [(getattr(each, clock), each.count, each.key) for each in events]
        return sorted((row for row in rows if row[0]), reverse=True)

    def describe_engine(self):
        config = self.vllm_config
        layers = config.compilation_config.static_forward_context.values()
        attention = (layer for layer in layers if hasattr(layer, "get_attn_backend"))
        backends = dict.fromkeys(layer.get_attn_backend().get_name() for layer in attention)
        return {
            "device": torch.cuda.get_device_name() if self.device.type == "cuda" else "CPU",
            "backend": " and ".join(backends),
            "graphs": str(config.compilation_config.cudagraph_mode),
            "async_scheduling": config.scheduler_config.async_scheduling,
            "step_tokens": config.scheduler_config.max_num_batched_tokens,
            "extensible_pages": getattr(config.cache_config, "enable_extensible_kv_cache", None),
        }
