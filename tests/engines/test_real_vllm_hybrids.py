"""Models with windows and states in a real vLLM, beside the same engine without the connector."""

import importlib.util

import numpy as np
import pytest
from support import offline  # noqa: F401
from support.hybrids import hybrid
from support.real_vllm import CHUNK, prompt, run
from support.stores import flip

import kvcodec
from kvcodec.store.entry import HEADER_BYTES

if not importlib.util.find_spec("vllm"):
    pytest.skip("no vLLM here; `make test-engines` installs it", allow_module_level=True)

VOCABULARY, BLOCK = 512, 32
SHAPE = {"hidden_size": 128, "vocab_size": VOCABULARY, "tie_word_embeddings": False}
# vLLM's CPU build has the gated delta net only in bf16, and its Mamba2 fails with a prefix cache.
CASES = {
    "gemma3_text": {"sliding_window": 80},
    "gpt_oss": {"sliding_window": 48, "intermediate_size": 64},
    "llama4_text": {"attention_chunk_size": 96, "interleave_moe_layer_step": 9, "moe_layers": []},
    "lfm2": {
        "conv_dim": 128,
        "block_dim": 128,
        "block_ff_dim": 64,
        "block_auto_adjust_ff_dim": False,
    },
    "qwen3_next": {
        "linear_key_head_dim": 64,
        "linear_value_head_dim": 64,
        "moe_intermediate_size": 32,
        "linear_num_value_heads": 2,
        "head_dim": 256,
    },
}
WITH_STATES = ("lfm2", "qwen3_next")


def text(seed, length, **more):
    return prompt(seed, length, VOCABULARY, **more)


DOCUMENT = text(0, 4 * CHUNK + 20)["prompt_token_ids"]
QUESTIONS = [{"prompt_token_ids": DOCUMENT + text(n, 90)["prompt_token_ids"]} for n in (1, 2, 3)]
SAME, WHOLE_BLOCKS = text(4, 3 * CHUNK + BLOCK + 5), text(5, 4 * CHUNK)
STEPS = {
    "same": ["alone", [SAME, SAME]],
    "whole blocks": ["alone", [WHOLE_BLOCKS, WHOLE_BLOCKS]],
    "turns": ["conversation", text(6, 2 * CHUNK + 10, tokens=2 * BLOCK), [text(7, 20)]],
    "document": ["alone", QUESTIONS],
}
LATER = {"restart": ["alone", [QUESTIONS[0]]], "damaged": ["alone", [SAME, SAME]]}


@pytest.fixture(scope="module", params=CASES)
def runs(request, tmp_path_factory):
    """Returns the family, the results with the connector, and those of the plain engine."""
    family, directory = request.param, tmp_path_factory.mktemp("hybrid")
    hybrid(family, **SHAPE | CASES[family]).save_pretrained(directory / "model")
    engine = {"model": str(directory / "model"), "skip_tokenizer_init": True}
    engine |= {"num_gpu_blocks_override": 128, "in_process": True}
    engine |= {"dtype": "bfloat16" if family == "qwen3_next" else "float32"}
    # With the CPU's own kernel for RoPE, LFM2's answers depend on where a prefill is split.
    engine |= {"compilation_config": {"custom_ops": ["all", "-rotary_embedding"]}}
    plain = run(directory, STEPS | LATER, kv_transfer_config=None, **engine)
    found = run(directory, {"same": STEPS["same"]}, **engine)
    flip(last_entry_of(directory))
    # The damaged prompt is the only one so far, and all the others are stored after it.
    found |= run(directory, {"damaged": LATER["damaged"]} | without(STEPS, "same"), **engine)
    found |= run(directory, {"restart": LATER["restart"]}, async_scheduling=True, **engine)
    return family, found, plain


def without(steps, name):
    return {key: step for key, step in steps.items() if key != name}


def last_entry_of(directory):
    """Returns the file of the state, or else of the last chunk."""

    def position(path):
        stored = kvcodec.info(path.read_bytes()[HEADER_BYTES:])
        return bool(stored.states), stored.start

    return max(
        (each for each in directory.rglob("*.kvs") if each.stat().st_size > HEADER_BYTES),
        key=position,
    )


def cached(runs, step):
    """Checks that the answers are the plain engine's, and returns the tokens that each reused."""
    family, found, plain = runs
    for own, expected in zip(found[step], plain[step], strict=True):
        assert expected["cached"] == 0
        if family == "qwen3_next":  # In bf16, a prefill in other parts rounds otherwise.
            assert np.allclose(own["best"][0], expected["best"][0], atol=0.2)
        else:
            assert own["tokens"] == expected["tokens"]
            assert np.allclose(own["best"], expected["best"], atol=1e-3)
    return [own["cached"] for own in found[step]]


def test_the_same_prompt_hits(runs):
    has_states = runs[0] in WITH_STATES
    assert cached(runs, "same") == [0, 3 * CHUNK + BLOCK * has_states]
    if has_states:  # The prefill was split where the hit ends, so not even rounding differs.
        assert runs[1]["same"][0]["best"] == runs[1]["same"][1]["best"]
    assert cached(runs, "whole blocks") == [0, 4 * CHUNK - BLOCK]


def test_a_next_turn_starts_from_the_answers_state_or_else_the_last_prompts_chunks(runs):
    assert cached(runs, "turns") == [0, 3 * CHUNK if runs[0] in WITH_STATES else 2 * CHUNK]


def test_a_document_is_a_hit_by_the_third_question(runs):
    assert cached(runs, "document") == [0, 0 if runs[0] in WITH_STATES else 4 * CHUNK, 4 * CHUNK]


def test_hits_outlast_a_restart(runs):
    assert cached(runs, "restart") == [5 * CHUNK + BLOCK * (runs[0] in WITH_STATES)]


def test_a_damaged_entry_is_computed_and_stored_again(runs):
    assert cached(runs, "damaged")[1] == cached(runs, "same")[1]


def test_the_log_names_the_layers_that_are_stored_without_loss(runs):
    family, found, _ = runs
    assert ("without loss, as they hold states: model.layers.0." in found["log"]) == (
        family in WITH_STATES
    )
