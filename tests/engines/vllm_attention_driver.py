"""Runs one vLLM through a JSON job's batches of requests, and writes the results over that file."""

import json
import os
import sys
from pathlib import Path

from support.paged_reference import varlen_attention
from triton.runtime.interpreter import InterpreterBuilder
from vllm import LLM, SamplingParams

masked_load = InterpreterBuilder.create_masked_load


def load_with_any_mask(builder, pointers, mask, *more):
    """Triton's interpreter makes integers of some masks, as in vLLM's n-gram drafter."""
    mask.data = mask.data.astype(bool)
    return masked_load(builder, pointers, mask, *more)


InterpreterBuilder.create_masked_load = load_with_any_mask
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

    def describe_layers(self):
        layers = self.vllm_config.compilation_config.static_forward_context.values()
        return [
            {"backend": each.attn_backend.get_name(), "shape": list(each.kv_cache.shape)}
            for each in layers
            if hasattr(each, "kv_cache_dtype")
        ]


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
    results["expanded at start"] = llm.collective_rpc("take_expanded_tokens")[0]
    for name, batch in job["batches"].items():
        results["answers"][name] = generate(llm, batch)
    results["expanded"] = llm.collective_rpc("take_expanded_tokens")[0]
    results["counters"] = {each.name: getattr(each, "value", None) for each in llm.get_metrics()}
    path.write_text(json.dumps(results))
