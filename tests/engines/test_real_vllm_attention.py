"""The attention backend in a real vLLM, against transformers attending over a `PagedCache`."""

import importlib.util
import json
import os
import subprocess
import sys

import pytest
import torch
import transformers
from support import offline  # noqa: F401
from support.caches import ROOT
from support.families import tiny_config
from support.hybrids import hybrid
from support.paged_reference import reference_logprobs
from support.real_vllm import SMOLLM, VARIABLES, prompt

from kvcodec.attention import PagedCache

if not importlib.util.find_spec("vllm"):
    pytest.skip("no vLLM here; `make test-engines` installs it", allow_module_level=True)

ENGINE = {
    "kv_cache_dtype": "kvcodec",
    "dtype": "float32",
    "block_size": 64,
    "max_model_len": 640,
    "max_num_batched_tokens": 320,
    "max_num_seqs": 8,
    "kv_cache_memory_bytes": 64 << 20,
    "gpu_memory_utilization": 0.1,
    "enforce_eager": True,
    "disable_log_stats": False,
}
VOCABULARY = 512
SHAPE = {"hidden_size": 128, "head_dim": 64, "vocab_size": VOCABULARY}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2}


def start(directory, batches, expand=False, **engine):
    """Runs the driver in a process of its own, and returns that process."""
    (directory / "job.json").write_text(json.dumps({"engine": ENGINE | engine, "batches": batches}))
    variables = VARIABLES | os.environ | {"TEST_EXPAND_PAGES": "1" * expand}
    variables["PYTHONPATH"] = os.pathsep.join([os.environ["PYTHONPATH"], str(ROOT / "tests")])
    if "tensor_parallel_size" not in engine:
        variables["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    driver = ROOT / "tests/engines/vllm_attention_driver.py"
    command = [sys.executable, driver, directory / "job.json"]
    return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=900)


def run(directory, batches, **engine):
    done = start(directory, batches, **engine)
    assert done.returncode == 0, done.stdout[-10_000:] + done.stderr[-10_000:]
    return json.loads((directory / "job.json").read_text())


def errors(model, answers, **reference):
    """Returns the mean error of each answer's listed logprobs."""
    found = []
    for answer in answers:
        ids = answer["prompt"] + answer["tokens"][:-1]
        expected = reference_logprobs(model, ids, len(answer["tokens"]), **reference)
        listed = zip(expected, answer["logprobs"], strict=True)
        differences = [row[token] - logprob for row, step in listed for token, logprob in step]
        found.append(torch.stack(differences).abs().mean())
    return torch.stack(found)


def assert_follows_the_reference(model, answers, share=0.1, **reference):
    """The logprobs must be closer to the reference than a `share` of quantisation's own effect.

    They are not equal, since the least difference in a key can round it to another code. That
    changes more keys in the next layer, so a deep model needs a larger share.
    """
    own = errors(model, answers, **reference)
    plain = errors(model, answers, unquantised=range(model.config.num_hidden_layers))
    print("ERRORS", own, plain)
    assert own.mean() < share * plain.mean(), (own, plain)


def everything(results):
    return [answer for answers in results["answers"].values() for answer in answers]


@pytest.fixture(scope="module")
def smollm(tmp_path_factory):
    """Returns the real model, and the results of an engine with 10 usable pages."""
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    text = tokenizer.encode((ROOT / "samples/prompt.txt").read_text())

    def part(*ranges):
        return {"prompt_token_ids": [t for a, b in ranges for t in text[a:b]], "tokens": 6}

    batches = {
        "chunked": [part((0, 350))],
        "hits": [part((0, 150), (200, 230)), part((0, 350)), part((0, 20))],
        "crowded": [part((n, n + 190)) for n in (5, 60, 130)] + [part((300, 340))],
    }
    engine = {"model": SMOLLM, "num_gpu_blocks_override": 11}
    return model, run(tmp_path_factory.mktemp("smollm"), batches, expand=True, **engine)


def test_the_flag_alone_gives_every_layer_our_pages(smollm):
    shape = [11, 3, 64, PagedCache.page_bytes(64) // 64]
    assert smollm[1]["layers"] == [{"backend": "KVCODEC", "shape": shape}] * 30


def test_a_chunked_prefill_gives_the_references_logprobs(smollm):
    model, results = smollm
    assert_follows_the_reference(model, results["answers"]["chunked"], share=1)
    assert results["expanded at start"] > 0 and results["expanded"] >= 320 * 30


def test_prefixes_hit(smollm):
    model, results = smollm
    assert [answer["cached"] for answer in results["answers"]["hits"]] == [128, 320, 0]
    assert_follows_the_reference(model, results["answers"]["hits"], share=1)


def test_preempted_requests_go_on(smollm):
    model, results = smollm
    assert results["counters"]["vllm:num_preemptions"] > 0
    assert_follows_the_reference(model, results["answers"]["crowded"], share=1)


def text(seed, length, tokens=6):
    return prompt(seed, length, VOCABULARY, tokens=tokens)


def continued(request, kept, seed):
    more = text(seed, 30)["prompt_token_ids"]
    return request | {"prompt_token_ids": request["prompt_token_ids"][:kept] + more}


LONG = text(0, 600)
BATCHES = {
    "mixed": [text(1, 3, tokens=9), LONG, text(2, 61)],
    "again": [LONG, continued(LONG, 300, 3)],
    "twins": [continued(text(4, 130), 130, seed) for seed in (5, 6)],  # a hit within one step
}


def run_tiny(directory, model, batches=BATCHES, **engine):
    model.save_pretrained(directory / "model")
    results = run(
        directory, batches, model=str(directory / "model"), skip_tokenizer_init=True, **engine
    )
    if batches is BATCHES:
        assert results["answers"]["again"][0]["cached"] >= 512
    return results


def random_model(family, **settings):
    torch.manual_seed(0)
    config = tiny_config(family, initializer_range=0.2, eos_token_id=None, **SHAPE | settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def test_windows_and_sinks_with_tensor_parallelism(tmp_path):
    model = hybrid("gpt_oss", **SHAPE, sliding_window=80, intermediate_size=64)
    for layer in model.model.layers:
        layer.self_attn.sinks.data = torch.tensor([4.0, 8.0, 6.0, 10.0])
    results = run_tiny(tmp_path, model, expand=True, tensor_parallel_size=2)
    assert {layer["shape"][1] for layer in results["layers"]} == {1} and results["expanded"]
    assert_follows_the_reference(model, everything(results))


def test_soft_caps_with_another_format_and_larger_blocks(tmp_path):
    format = next(name for name in PagedCache.FORMATS if name != PagedCache.DEFAULT_FORMAT)
    model = random_model("gemma2", sliding_window=80, attn_logit_softcapping=2.0)
    results = run_tiny(tmp_path, model, kv_cache_dtype=f"kvcodec_{format}", block_size=128)
    assert_follows_the_reference(model, everything(results), format=format)


def test_layers_that_share_a_cache(tmp_path):
    settings = {"sliding_window": 80, "global_head_dim": 128, "num_kv_shared_layers": 2}
    settings |= {"num_experts": None}
    model = hybrid("gemma4_text", **SHAPE, **settings)
    results = run_tiny(tmp_path, model, expand=True)
    assert_follows_the_reference(model, everything(results))


def test_a_model_with_states(tmp_path):
    sizes = {"conv_dim": 256, "block_dim": 256, "block_ff_dim": 64, "hidden_size": 256}
    model = hybrid("lfm2", **SHAPE | sizes, block_auto_adjust_ff_dim=False)
    assert_follows_the_reference(model, everything(run_tiny(tmp_path, model)))


def test_rejected_drafts_leave_nothing_in_a_page(tmp_path):
    model = random_model("llama", num_hidden_layers=2)
    # Every token is in the prompt, so each step has a draft. The answer crosses a page's end.
    request = {"prompt_token_ids": [*range(VOCABULARY), *range(58)], "tokens": 14}
    speculation = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
    speculation["prompt_lookup_max"] = 2
    results = run_tiny(tmp_path, model, {"only": [request]}, speculative_config=speculation)
    counters = results["counters"]
    drafted = counters["vllm:spec_decode_num_draft_tokens"]
    assert drafted - counters["vllm:spec_decode_num_accepted_tokens"] > 20
    assert_follows_the_reference(model, everything(results))
