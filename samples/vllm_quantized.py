"""Starts vLLM with kvcodec's quantised cache, and continues a text.

Usage: python samples/vllm_quantized.py [CACHE_DTYPE]     (needs vLLM 0.35 or later)

Give `auto` to compare with vLLM's own cache in the same memory.
"""

import sys

from vllm import LLM, SamplingParams

MODEL, CACHE_MIB = "HuggingFaceTB/SmolLM2-135M", 256


def main(cache_dtype="kvcodec"):
    llm = LLM(
        MODEL,
        kv_cache_dtype=cache_dtype,  # what `vllm serve` takes as --kv-cache-dtype
        max_model_len=2048,
        kv_cache_memory_bytes=CACHE_MIB << 20,
        gpu_memory_utilization=0.2,
        enforce_eager=True,
    )
    sampling = SamplingParams(temperature=0, max_tokens=20)
    [answer] = llm.generate("The tallest mountain on Earth is", sampling, use_tqdm=False)
    tokens = llm.llm_engine.vllm_config.cache_config.kv_cache_size_tokens
    print(f"{tokens:,} tokens fit in {CACHE_MIB} MiB; the text goes on {answer.outputs[0].text!r}")


if __name__ == "__main__":
    main(*sys.argv[1:])
