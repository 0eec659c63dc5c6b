"""Runs one vLLM through the steps of a JSON job, and writes each step's result over that file.

A step is a batch of requests, or the name of a function below and its arguments.
"""

import itertools
import json
import os
import sys
import threading
import time
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves
from vllm import LLM, SamplingParams
from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group
from vllm.lora.request import LoRARequest
from vllm.platforms.cpu import CpuPlatform

from kvcodec.store.tiers.disk import DiskTier

# The CPU build turns asynchronous scheduling off, although it works there.
if os.environ.get("TEST_ASYNC_SCHEDULING"):
    check = CpuPlatform.check_and_update_config

    def check_and_keep_async(config):
        check(config)
        config.scheduler_config.async_scheduling = True

    CpuPlatform.check_and_update_config = staticmethod(check_and_keep_async)


class Probe:
    """Methods that vLLM adds to its workers."""

    def flush_store(self):
        if has_kv_transfer_group():
            connector = get_kv_transfer_group()
            getattr(connector, "_connectors", [connector])[0].store.flush()

    @torch.inference_mode()
    def wipe_pages(self):
        """A block that a load has skipped must not be right by chance."""
        for module in self.vllm_config.compilation_config.static_forward_context.values():
            for pages in tree_leaves(getattr(module, "kv_cache", [])):
                pages.zero_()

    def slow_down_saves(self, seconds):
        holds = DiskTier.holds

        def slowly(tier, keys):
            if "lookup" not in threading.current_thread().name:
                time.sleep(seconds * (self.rank + 1))
            return holds(tier, keys)

        DiskTier.holds = slowly

    def is_async(self):
        return self.vllm_config.scheduler_config.async_scheduling

    def fail_in_pass(self, number):
        passes = itertools.count(1)

        def fail(*_):
            if next(passes) == number:
                raise torch.OutOfMemoryError

        self.get_model().model.layers[0].register_forward_pre_hook(fail)

    @torch.inference_mode()
    def scale_a_weight(self, factor):
        self.get_model().model.layers[0].input_layernorm.weight.mul_(factor)


def sampling(request):
    tokens = request.get("tokens", 4)
    return SamplingParams(temperature=0, max_tokens=tokens, logprobs=5, ignore_eos=True)


def generate(llm, batch):
    outputs = llm.generate(
        [{k: v for k, v in r.items() if k in ("prompt_token_ids", "cache_salt")} for r in batch],
        [sampling(r) for r in batch],
        lora_request=[LoRARequest(*r["lora"]) if "lora" in r else None for r in batch],
        use_tqdm=False,
    )
    return [
        {
            "cached": output.num_cached_tokens,
            "tokens": list(output.outputs[0].token_ids),
            "logprob": output.outputs[0].cumulative_logprob,
            "best": [
                sorted(p.logprob for p in step.values()) for step in output.outputs[0].logprobs
            ],
        }
        for output in outputs
    ]


def answer(llm, batch):
    """Generates, and makes sure that any later hit is the store's."""
    results = generate(llm, batch)
    assert llm.reset_prefix_cache()
    llm.collective_rpc("flush_store")
    return results


def conversation(llm, first, turns):
    """Asks each of the `turns` after all that came before, with only the store to remember it."""
    ids, results = first["prompt_token_ids"], []
    for turn in [{"prompt_token_ids": []}, *turns]:
        ids = ids + turn["prompt_token_ids"]
        results += alone(llm, [first | {"prompt_token_ids": ids}])
        ids = ids + results[-1]["tokens"]
    return results


def alone(llm, batch):
    """Answers one request after the other, and leaves nothing of each in the engine."""
    results = []
    for request in batch:
        results += generate(llm, [request])
        generate(llm, [{"prompt_token_ids": [1], "tokens": 1}])  # An answer is saved a step later.
        assert llm.reset_prefix_cache()
        llm.collective_rpc("flush_store")
        llm.collective_rpc("wipe_pages")
    return results


def abort(llm, batch):
    """Aborts the requests as soon as one has a token, while others still compute or load."""
    engine, names = llm.llm_engine, [f"aborted {index}" for index in range(len(batch))]
    for name, request in zip(names, batch, strict=True):
        prompt = {"prompt_token_ids": request["prompt_token_ids"]}
        engine.add_request(name, prompt, sampling(request))
    while not engine.step():
        pass
    engine.abort_request(names)


def pause(llm, factor):
    """Pauses as `/pause` and `sleep` do, and multiplies a weight by `factor` meanwhile."""
    client = llm.llm_engine.engine_core
    client.call_utility("pause_scheduler", "abort", True)
    llm.collective_rpc("scale_a_weight", args=(factor,))
    client.call_utility("resume_scheduler")


def retrain(llm, factor):
    """Changes a weight without a pause, and then resets only vLLM's own cache."""
    llm.collective_rpc("scale_a_weight", args=(factor,))
    assert llm.reset_prefix_cache()


def crash(llm, batch, number):
    llm.collective_rpc("fail_in_pass", args=(number,))
    try:
        generate(llm, batch)
    except Exception as error:
        return type(error).__name__


def slow_down(llm, seconds):
    llm.collective_rpc("slow_down_saves", args=(seconds,))


def take(llm, step):
    name, *arguments = step if isinstance(step[0], str) else ("answer", step)
    return globals()[name](llm, *arguments)


if __name__ == "__main__":
    path = Path(sys.argv[1])
    job = json.loads(path.read_text())
    llm = LLM(**job["engine"], worker_extension_cls="vllm_driver.Probe")
    assert llm.collective_rpc("is_async")[0] == job["engine"].get("async_scheduling", False)
    results = {name: take(llm, step) for name, step in job["steps"].items()}
    if not job["engine"].get("disable_log_stats", True):
        counters = {metric.name: getattr(metric, "value", None) for metric in llm.get_metrics()}
        results["preemptions"] = counters["vllm:num_preemptions"]
        restored = [m for m in llm.get_metrics() if m.name == "vllm:kvcodec_restored_tokens"]
        results["restored_tokens"] = sum(metric.value for metric in restored)
    if os.environ.get("RANK", "0") == "0":
        path.write_text(json.dumps(results))
