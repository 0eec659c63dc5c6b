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
from support.paged_reference import EngineRows, reference_logprobs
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


def run(directory, batches, expand=False, record=False, **engine):
    """Runs the driver in a process of its own, and returns its results."""
    job = directory / "job.json"
    job.write_text(json.dumps({"engine": ENGINE | engine, "batches": batches, "record": record}))
    variables = VARIABLES | os.environ | {"TEST_EXPAND_PAGES": "1" * expand}
    variables["VLLM_CPU_CI_ENV"] = "1"  # A compiled model is only traced, which saves minutes.
    variables["PYTHONPATH"] = os.pathsep.join([os.environ["PYTHONPATH"], str(ROOT / "tests")])
    if "tensor_parallel_size" not in engine:
        variables["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    command = [sys.executable, ROOT / "tests/engines/vllm_attention_driver.py", job]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout[-10_000:] + done.stderr[-10_000:]
    return json.loads(job.read_text())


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


def assert_follows_the_reference(model, answers, **reference):
    """The error must be small beside quantisation's effect. `EngineRows` says why it is not 0."""
    own, plain = errors(model, answers, **reference), errors(model, answers, format=None)
    assert own.mean() < 0.1 * plain.mean(), (own, plain)


def everything(results):
    return [answer for answers in results["answers"].values() for answer in answers]


@pytest.fixture(scope="module")
def smollm(tmp_path_factory):
    """Returns the results of an engine with 10 usable pages, and a check of a batch's logprobs."""
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    text = tokenizer.encode((ROOT / "samples/prompt.txt").read_text())

    def part(*ranges):
        return {"prompt_token_ids": [t for a, b in ranges for t in text[a:b]], "tokens": 6}

    batches = {
        "chunked": [part((0, 350))],
        "hits": [part((0, 128), (200, 250)), part((0, 320), (9, 12)), part((7, 27))],
        "crowded": [part((n, n + 190)) for n in (5, 60, 130)] + [part((300, 340))],
    }
    directory, engine = tmp_path_factory.mktemp("smollm"), {"num_gpu_blocks_override": 11}
    results = run(directory, batches, expand=True, record=True, model=SMOLLM, **engine)

    def check(batch):
        rows = EngineRows(torch.load(directory / "rows.pt"))
        own = errors(model, results["answers"][batch], engine_rows=rows)
        assert own.max() < 1e-3 and rows.largest_change < 1e-2

    return results, check


def test_the_flag_alone_gives_every_layer_our_pages(smollm):
    shape = [11, 3, 64, PagedCache.page_bytes(64) // 64]
    assert smollm[0]["layers"] == [{"backend": "KVCODEC", "shape": shape}] * 30


def test_a_graph_would_record_nothing_of_one_batch(smollm):
    assert smollm[0]["capturable"] and smollm[0]["expanded in capture"] == 0


def test_a_chunked_prefill_gives_the_references_logprobs(smollm):
    results, check = smollm
    check("chunked")
    assert results["expanded at start"] > 0 and results["expanded"] >= 320 * 30


def test_prefixes_hit(smollm):
    results, check = smollm
    assert [answer["cached"] for answer in results["answers"]["hits"]] == [128, 320, 0]
    check("hits")


def test_preempted_requests_go_on(smollm):
    results, check = smollm
    assert results["counters"]["vllm:num_preemptions"] > 0
    check("crowded")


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
    assert results["block sizes"] == {"FullAttentionManager": 64, "SlidingWindowManager": 64}
    assert_follows_the_reference(model, everything(results))


def test_soft_caps_with_another_format_and_larger_blocks(tmp_path):
    format = next(name for name in PagedCache.FORMATS if name != PagedCache.DEFAULT_FORMAT)
    model = random_model("gemma2", sliding_window=80, attn_logit_softcapping=2.0)
    results = run_tiny(tmp_path, model, kv_cache_dtype=f"kvcodec_{format}", block_size=128)
    assert_follows_the_reference(model, everything(results), format=format)


def test_layers_that_share_a_cache(tmp_path):
    settings = {"sliding_window": 80, "global_head_dim": 128, "num_kv_shared_layers": 2}
    settings |= {"num_experts": None, "vocab_size_per_layer_input": VOCABULARY}
    model = hybrid("gemma4_text", **SHAPE, **settings)
    results = run_tiny(tmp_path, model, expand=True, kv_sharing_fast_prefill=True)
    assert_follows_the_reference(model, everything(results))


def test_a_model_with_states(tmp_path):
    sizes = {"conv_dim": 256, "block_dim": 256, "block_ff_dim": 64, "hidden_size": 256}
    model = hybrid("lfm2", **SHAPE | sizes, block_auto_adjust_ff_dim=False, conv_L_cache=16)
    # The CPU's own kernel for RoPE gives LFM2 wrong answers, with any cache.
    results = run_tiny(
        tmp_path, model, compilation_config={"custom_ops": ["all", "-rotary_embedding"]}
    )
    assert results["block sizes"]["FullAttentionManager"] == 128  # A state exceeds one page.
    assert_follows_the_reference(model, everything(results))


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


def test_a_draft_model_with_compilation_and_vllms_own_warm_up(tmp_path):
    """The model drafts for itself, so a draft is rejected only if the two caches differ."""
    model = random_model("llama", num_hidden_layers=2)
    speculation = {"model": str(tmp_path / "model"), "num_speculative_tokens": 3}
    engine = {"speculative_config": speculation | {"method": "draft_model"}, "enforce_eager": False}
    batches = {"only": [text(1, 60, tokens=13), text(2, 300, tokens=13)]}
    results = run_tiny(tmp_path, model, batches, expand=True, **engine)
    counters = results["counters"]
    drafted = counters["vllm:spec_decode_num_draft_tokens"]
    assert counters["vllm:spec_decode_num_accepted_tokens"] > 0.8 * drafted
    assert_follows_the_reference(model, everything(results))


def test_chunked_local_attention(tmp_path):
    """vLLM reorders Llama 4's key channels, which then round otherwise. 8 bits keep that small."""
    settings = {"attention_chunk_size": 256, "interleave_moe_layer_step": 9, "moe_layers": []}
    model = hybrid("llama4_text", **SHAPE, **settings)
    answers = everything(run_tiny(tmp_path, model, expand=True, kv_cache_dtype="kvcodec_k8v8"))
    own = errors(model, answers, format=None)
    model.config.attention_chunk_size += 64
    assert own.mean() < 0.1 * errors(model, answers, format=None).mean()
