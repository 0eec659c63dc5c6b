"""Runs one vLLM through batches of requests. Reads a JSON job, and writes the results over it."""

import json
import sys
from pathlib import Path

from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest


def answer(llm, batch):
    outputs = llm.generate(
        [{k: v for k, v in r.items() if k in ("prompt_token_ids", "cache_salt")} for r in batch],
        [
            SamplingParams(
                temperature=0, max_tokens=r.get("tokens", 4), logprobs=0, ignore_eos=True
            )
            for r in batch
        ],
        lora_request=[LoRARequest(*r["lora"]) if "lora" in r else None for r in batch],
        use_tqdm=False,
    )
    llm.reset_prefix_cache()  # so that any later hit is the store's
    return [
        {
            "cached": output.num_cached_tokens,
            "tokens": list(output.outputs[0].token_ids),
            "logprob": output.outputs[0].cumulative_logprob,
        }
        for output in outputs
    ]


if __name__ == "__main__":
    path = Path(sys.argv[1])
    job = json.loads(path.read_text())
    llm = LLM(**job["engine"])
    results = {name: answer(llm, batch) for name, batch in job["batches"].items()}
    if not job["engine"].get("disable_log_stats", True):
        counters = {metric.name: getattr(metric, "value", None) for metric in llm.get_metrics()}
        results["preemptions"] = counters["vllm:num_preemptions"]
    path.write_text(json.dumps(results))
