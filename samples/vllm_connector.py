"""Starts vLLM with the connector and answers one long prompt. Run it twice: the second time, the
prompt's cache comes from the store.

Usage: python samples/vllm_connector.py DIRECTORY [DTYPE]     (needs vllm; the CPU build will do)
"""

import sys
import time
from pathlib import Path

from vllm import LLM, SamplingParams

MODEL, TOKENS = "HuggingFaceTB/SmolLM2-135M", 4096


def main(directory, dtype="auto"):
    llm = LLM(
        MODEL,
        kv_transfer_config={  # what `vllm serve` takes as --kv-transfer-config
            "kv_connector": "KVCodecConnector",
            "kv_connector_module_path": "kvcodec.integrations.vllm",
            "kv_role": "kv_both",
            "kv_load_failure_policy": "recompute",
            "kv_connector_extra_config": {"url": Path(directory).resolve().as_uri()},
        },
        dtype=dtype,
        max_model_len=TOKENS + 256,
        kv_cache_memory_bytes=512 << 20,
        gpu_memory_utilization=0.2,
        enforce_eager=True,
    )
    text = llm.get_tokenizer().encode((Path(__file__).parent / "prompt.txt").read_text())
    prompt = {"prompt_token_ids": (text * (TOKENS // len(text) + 1))[:TOKENS]}
    llm.generate("Warm up.", SamplingParams(max_tokens=1), use_tqdm=False)

    began = time.perf_counter()
    [first] = llm.generate(prompt, SamplingParams(max_tokens=1), use_tqdm=False)
    seconds = time.perf_counter() - began
    [answer] = llm.generate(prompt, SamplingParams(temperature=0, max_tokens=20), use_tqdm=False)
    print(f"{first.num_cached_tokens} of {TOKENS} tokens came from the store")
    print(f"first token after {seconds:.2f} s; the text goes on {answer.outputs[0].text!r}")


if __name__ == "__main__":
    main(*sys.argv[1:])
