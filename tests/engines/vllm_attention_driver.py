"""Runs one vLLM through a JSON job's batches of requests, and writes the results over that file."""

import json
import os
import sys
from functools import partial
from pathlib import Path

import torch
from support.paged_reference import varlen_attention
from triton.runtime.interpreter import InterpreterBuilder
from vllm import LLM, SamplingParams
from vllm.forward_context import set_forward_context
from vllm.model_executor.warmup.jit_warmup import JitWarmupRegistry
from vllm.v1.worker.gpu.cudagraph_utils import prepare_inputs_to_capture


def with_any_mask(access, position):
    """Triton's interpreter makes integers of some masks, and then refuses them."""

    def call(*arguments):
        arguments[position].data = arguments[position].data.astype(bool)
        return access(*arguments)

    return call


InterpreterBuilder.create_masked_load = with_any_mask(InterpreterBuilder.create_masked_load, 2)
InterpreterBuilder.create_masked_store = with_any_mask(InterpreterBuilder.create_masked_store, 3)
JitWarmupRegistry.warmup = lambda _: None  # The interpreter has nothing to compile ahead.
SamplingParams.for_sampler_warmup = lambda: SamplingParams(temperature=0)  # Nor can it run top-k.
expanded_tokens = []


def counting_attention(**arguments):
    expanded_tokens.append(len(arguments["q"]))
    varlen_attention(**arguments)


# The CPU has no FlashAttention, so a plain function takes its place. Workers import this too.
if os.environ.get("TEST_EXPAND_PAGES"):
    from kvcodec.integrations.vllm_attention import layer

    layer.find_flash_attention = lambda *_: counting_attention


class Probe:
    """Methods that vLLM adds to its workers."""

    def take_expanded_tokens(self):
        """Returns the number of queries that the stand-in has had since the last call."""
        total = sum(expanded_tokens)
        expanded_tokens.clear()
        return total

    def attention_layers(self):
        layers = self.vllm_config.compilation_config.static_forward_context.values()
        return [each for each in layers if hasattr(each, "kv_cache_dtype")]

    def describe_layers(self):
        return [
            {"backend": each.attn_backend.get_name(), "shape": list(each.kv_cache.shape)}
            for each in self.attention_layers()
        ]

    def describe_groups(self):
        groups = self.model_runner.kv_cache_config.kv_cache_groups
        return {each.manager_config.manager_cls.__name__: each.block_size for each in groups}

    @torch.inference_mode()
    def rehearse_capture(self, tokens):
        """Runs the dummy step that a full CUDA graph records. Returns whether all of its batch
        lies in the buffers that vLLM refills before each replay."""
        runner = self.model_runner
        inputs, tables = runner.input_buffers, runner.block_tables
        state = runner.model_state, inputs, tables, runner.attn_groups, runner.kv_cache_config
        steps, slots = prepare_inputs_to_capture(1, tokens, *state, full_cudagraph=True)
        with set_forward_context(steps, self.vllm_config, num_tokens=tokens, slot_mapping=slots):
            runner.model(input_ids=inputs.input_ids[:tokens], positions=inputs.positions[:tokens])
        refilled = inputs.query_start_loc, inputs.seq_lens, tables.slot_mappings
        addresses = {each.data_ptr() for each in (*refilled, *tables.input_block_tables)}
        used = [each for step in steps.values() for each in step.batch if torch.is_tensor(each)]
        return {each.data_ptr() for each in used} == addresses

    def record_rows(self):
        """From now on, keeps the keys and values that each layer is given."""
        self.rows = [[] for _ in self.attention_layers()]
        for each, rows in zip(self.attention_layers(), self.rows, strict=True):
            each.impl.forward = partial(recording, rows, each.impl.forward)

    def save_rows(self, path):
        torch.save([torch.cat(rows) for rows in self.rows], path)


def recording(rows, forward, layer, q, k, v, *args, **kwargs):
    rows.append(torch.stack([k, v], 1))
    return forward(layer, q, k, v, *args, **kwargs)


def generate(llm, batch):
    outputs = llm.generate(
        [{"prompt_token_ids": request["prompt_token_ids"]} for request in batch],
        [
            SamplingParams(temperature=0, max_tokens=request["tokens"], logprobs=5, ignore_eos=True)
            for request in batch
        ],
        use_tqdm=False,
    )
    return [
        {
            "prompt": output.prompt_token_ids,
            "cached": output.num_cached_tokens,
            "tokens": list(output.outputs[0].token_ids),
            "logprobs": [
                [[token, each.logprob] for token, each in step.items()]
                for step in output.outputs[0].logprobs
            ],
        }
        for output in outputs
    ]


if __name__ == "__main__":
    path = Path(sys.argv[1])
    job = json.loads(path.read_text())
    llm = LLM(**job["engine"], worker_extension_cls="vllm_attention_driver.Probe")
    results = {"layers": llm.collective_rpc("describe_layers")[0], "answers": {}}
    results["block sizes"] = llm.collective_rpc("describe_groups")[0]
    results["expanded at start"] = llm.collective_rpc("take_expanded_tokens")[0]
    if job["record"]:
        results["capturable"] = llm.collective_rpc("rehearse_capture", args=(260,))[0]
        results["expanded in capture"] = llm.collective_rpc("take_expanded_tokens")[0]
        llm.collective_rpc("record_rows")
    for name, batch in job["batches"].items():
        results["answers"][name] = generate(llm, batch)
    if job["record"]:
        llm.collective_rpc("save_rows", args=(str(path.with_name("rows.pt")),))
    results["expanded"] = llm.collective_rpc("take_expanded_tokens")[0]
    results["counters"] = {each.name: getattr(each, "value", None) for each in llm.get_metrics()}
    path.write_text(json.dumps(results))
