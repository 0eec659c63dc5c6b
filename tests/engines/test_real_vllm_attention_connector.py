"""The connector in a real vLLM whose pages are kvcodec's own."""

import importlib.util

import pytest
from support import offline  # noqa: F401
from support.hybrids import hybrid
from support.real_vllm import CHUNK, prompt, run

if not importlib.util.find_spec("vllm"):
    pytest.skip("no vLLM here; `make test-engines` installs it", allow_module_level=True)

VOCABULARY = 512
SHAPE = {"hidden_size": 128, "head_dim": 64, "vocab_size": VOCABULARY, "tie_word_embeddings": False}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "sliding_window": 80}
# One prompt ends within a page, and the other with one.
PROMPTS = [prompt(0, 4 * CHUNK + 20, VOCABULARY), prompt(1, 5 * CHUNK, VOCABULARY)]
LOSSY = {"error": 0.5}


def test_two_ranks_restore_full_and_sliding_pages_to_the_bit_but_not_for_another_cache(tmp_path):
    hybrid("gemma3_text", **SHAPE).save_pretrained(tmp_path / "model")
    engine = {"model": str(tmp_path / "model"), "skip_tokenizer_init": True, "setting": LOSSY}
    engine |= {"block_size": 64, "num_gpu_blocks_override": 128, "tensor_parallel_size": 2}
    steps = {}
    for number, request in enumerate(PROMPTS):
        steps[f"miss {number}"] = ["generate", [request]]
        steps[f"own hit {number}"] = ["alone", [request]]  # It then empties vLLM's pages.
        steps[f"hit {number}"] = ["alone", [request]]
    found = run(tmp_path, steps, kv_cache_dtype="kvcodec", disable_log_stats=False, **engine)
    for number in range(len(PROMPTS)):
        [miss], [own], [hit] = (found[f"{step} {number}"] for step in ("miss", "own hit", "hit"))
        assert (miss["cached"], hit["cached"]) == (0, 4 * CHUNK)
        assert hit == own
    assert found["restored_tokens"] == 2 * 4 * CHUNK
    assert "without loss, as they are quantised already: model.layers.0." in found["log"]

    [unquantised] = run(tmp_path, {"first": PROMPTS[:1]}, **engine)["first"]
    assert unquantised["cached"] == 0
