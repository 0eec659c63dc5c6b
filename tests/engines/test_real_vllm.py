"""The connector in a real vLLM. Each start takes a minute or more, so tests share them."""

import importlib.util
import json
import socket

import pytest
import safetensors.torch
import torch
import transformers
from support import offline  # noqa: F401
from support.caches import ROOT, SAMPLE
from support.profiles import random_profile
from support.real_vllm import CHUNK, PYTHIA, SMOLLM, prompt, run, transfer_config

import kvcodec
from kvcodec import cli
from kvcodec.integrations import hf

if not importlib.util.find_spec("vllm"):
    pytest.skip("no vLLM here; `make test-engines` installs it", allow_module_level=True)

pytestmark = pytest.mark.model


def under_multi_connector(directory, parents_policy, childs_policy):
    child = transfer_config(directory) | {"kv_load_failure_policy": childs_policy}
    other = {"url": "memory://", "chunk_tokens": 2 * CHUNK, "lossless": True}
    children = [child, child | {"kv_connector_extra_config": other}]
    return {
        "kv_connector": "MultiConnector",
        "kv_role": "kv_both",
        "kv_load_failure_policy": parents_policy,
        "kv_connector_extra_config": {"connectors": children},
    }


def lora(directory, number, seed):
    """Writes a random adapter, and returns the arguments of vLLM's `LoRARequest` for it."""
    directory.mkdir(exist_ok=True)
    config = {"r": 8, "lora_alpha": 8, "target_modules": ["v_proj"], "peft_type": "LORA"}
    (directory / "adapter_config.json").write_text(json.dumps(config))
    seeded, name = torch.Generator().manual_seed(seed), "base_model.model.model.layers.3.self_attn"
    weights = {
        f"{name}.v_proj.lora_{part}.weight": torch.randn(shape, generator=seeded) / 4
        for part, shape in (("A", (8, 576)), ("B", (192, 8)))
    }
    safetensors.torch.save_file(weights, directory / "adapter_model.safetensors")
    return [directory.name, number, str(directory)]


def chunks_at(directory, position):
    files = [path for path in (directory / "store").rglob("*") if path.stat().st_size > 100_000]
    return [path for path in files if f'"start":{position}'.encode() in path.read_bytes()[:4096]]


def assert_same_answers(again, first):
    assert [r["tokens"] for r in again] == [r["tokens"] for r in first]
    assert [r["logprob"] for r in again] == pytest.approx([r["logprob"] for r in first], abs=2e-3)


def cached(results):
    return [result["cached"] for result in results]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Returns the results before and after a restart, between which a chunk is damaged."""
    directory = tmp_path_factory.mktemp("vllm")
    before = {
        "damaged": [prompt(0, 330)],  # the only one with a chunk at 256
        "plain": [prompt(1), prompt(2, 3 * CHUNK)],
        "salted": [prompt(3, 70, cache_salt="a")],
        "crowd": [prompt(4 + i, 3 * CHUNK - 2, tokens=40) for i in range(4)],
    }
    first = run(directory, before)
    [path] = chunks_at(directory, 256)
    path.write_bytes(path.read_bytes()[:-100] + bytes(100))
    after = before | {
        "damaged": before["damaged"] * 2,
        "repaired": before["damaged"],
        "longer": [{"prompt_token_ids": prompt(1)["prompt_token_ids"][:150] + [500] * 50}],
        "salted": [prompt(3, 70, cache_salt=salt) for salt in "ab"] + [prompt(3, 70)],
    }
    return first, run(directory, after, disable_log_stats=False, async_scheduling=True)


def test_after_a_restart_prompts_come_from_the_store(runs):
    first, again = runs
    assert cached(first["plain"]) == [0, 0]
    assert cached(again["plain"]) == [3 * CHUNK, 3 * CHUNK]
    assert_same_answers(again["plain"], first["plain"])
    assert cached(again["longer"]) == [2 * CHUNK]


def test_a_damaged_chunk_is_recomputed_and_stored_again(runs):
    first, again = runs
    assert "Recovered from KV load failure" in again["log"]
    assert_same_answers(again["damaged"] + again["repaired"], first["damaged"] * 3)
    assert cached(again["repaired"]) == [5 * CHUNK]


def test_another_tenant_misses(runs):
    assert cached(runs[1]["salted"]) == [CHUNK, 0, 0]


def test_requests_that_are_preempted_answer_alike(runs):
    first, again = runs
    assert again["preemptions"]
    assert cached(again["crowd"]) == [2 * CHUNK] * 4
    assert_same_answers(again["crowd"], first["crowd"])


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Returns the arguments for a small model, whose answers depend much on its cache."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        **dict.fromkeys(["hidden_size", "intermediate_size"], 128),
        **dict.fromkeys(["num_hidden_layers", "num_attention_heads", "num_key_value_heads"], 2),
        **{"vocab_size": 20_000, "max_position_embeddings": 512, "initializer_range": 0.15},
    )
    directory = tmp_path_factory.mktemp("tiny")
    transformers.LlamaForCausalLM(config).save_pretrained(directory)
    return {"model": str(directory), "skip_tokenizer_init": True}


@pytest.fixture(
    scope="module",
    params=["one worker", "in process", "MultiConnector on two", "external_launcher"],
)
def crowded(request, tiny, tmp_path_factory):
    """Returns the results of an engine whose saves are slow, and whose blocks are all in demand."""
    directory, one = tmp_path_factory.mktemp("crowded"), [prompt(0)]
    # Any two of these outgrow the blocks, so some are preempted however the saves stagger them.
    crowd = [prompt(1 + i, 3 * CHUNK - 2, tokens=200) for i in range(6)]
    steps = {
        "slow": ["slow_down", 0.3],
        "miss": ["generate", one],
        "own hit": ["generate", one],
        "aborted saves": ["abort", [prompt(10 + i, tokens=100) for i in range(3)]],
        "crowd": crowd,
        "crowd once more": crowd,  # its saves may have found no room so far
        "hit": one,
        "aborted loads": ["abort", crowd],
        "crowd again": crowd,
        "after abort": [prompt(10)],
        "recomputed": [prompt(10, cache_salt="new")],
    }
    engine = tiny | {"disable_log_stats": False, "async_scheduling": True}
    engine["in_process"] = request.param == "in process"
    if request.param == "MultiConnector on two":
        transfer = under_multi_connector(directory, "recompute", "fail")
        engine |= {"kv_transfer_config": transfer, "tensor_parallel_size": 2}
    if request.param == "external_launcher":
        with socket.create_server(("127.0.0.1", 0)) as unused:
            address = ["--master-addr=127.0.0.1", f"--master-port={unused.getsockname()[1]}"]
        engine["launcher"] = ["-m", "torch.distributed.run", "--nproc-per-node=2", *address]
        engine |= {"distributed_executor_backend": request.param, "tensor_parallel_size": 2}
    return run(directory, steps, seed=0, **engine)


def test_a_slow_save_keeps_its_pages_so_that_its_hit_is_vllms_own_to_the_bit(crowded):
    assert cached(crowded["miss"] + crowded["hit"]) == [0, 3 * CHUNK]
    assert crowded["hit"] == crowded["own hit"]
    assert crowded["restored_tokens"] >= 3 * CHUNK + 2 * CHUNK  # that hit, and the one after aborts


def test_what_preempted_and_aborted_requests_saved_is_sound(crowded):
    assert crowded["preemptions"]
    assert sum(cached(crowded["crowd again"])) >= 3 * 2 * CHUNK
    assert_same_answers(crowded["crowd again"], crowded["crowd"])
    assert cached(crowded["after abort"]) >= [2 * CHUNK]
    assert_same_answers(crowded["after abort"], crowded["recomputed"])


def test_hits_outlast_a_pause_unless_the_weights_change_and_saves_outlast_a_shutdown(
    tiny, tmp_path
):
    one, last = [prompt(0)], [prompt(1, tokens=1)]
    steps = {"slow": ["slow_down", 0.5], "first": ["generate", one]}
    for name, factor in {"same": 1, "changed": 2, "still changed": 1, "changed back": 0.5}.items():
        steps |= {f"pause before {name}": ["pause", factor], name: one}
    steps |= {"retrain": ["retrain", 4], "retrained": one, "restore": ["retrain", 0.25]}
    results = run(tmp_path, steps | {"last": ["generate", last]}, **tiny)
    for name in ("same", "still changed", "changed back"):
        assert cached(results[name]) == [3 * CHUNK]
    assert cached(results["changed"] + results["retrained"]) == [0, 0]
    assert_same_answers(results["same"] + results["changed back"], results["first"] * 2)
    assert_same_answers(results["still changed"], results["changed"])
    assert len(list(tmp_path.rglob("*.kvs"))) == 4 * 3  # three versions of one prompt, and the last


def test_nothing_that_follows_a_failed_forward_pass_is_saved(tiny, tmp_path):
    steps = {"crash": ["crash", [prompt(0, 470)], 2]}
    assert run(tmp_path, steps, async_scheduling=True, **tiny)["crash"] == "EngineDeadError"
    starts = [b'"start"' in path.read_bytes()[:4096] for path in tmp_path.rglob("*.kvs")]
    assert sorted(starts) == [False, True]  # the two chunks of the first pass


def test_bad_settings_are_refused_with_the_config_before_any_model_is_loaded(tiny, tmp_path):
    from vllm import EngineArgs
    from vllm.config import KVTransferConfig

    for transfer, message in [
        (transfer_config(tmp_path, {"url": "fille:///kv"}), "'fille' is not known"),
        (under_multi_connector(tmp_path, "fail", "recompute"), "at the top level"),
    ]:
        config = KVTransferConfig(**transfer)
        with pytest.raises(ValueError, match=message):
            EngineArgs(**tiny, enforce_eager=True, kv_transfer_config=config).create_engine_config()


def test_an_adapter_is_known_by_its_weights(tmp_path):
    def batches(seed):
        adapters = lora(tmp_path / "kept", 1, seed=0), lora(tmp_path / "retrained", 2, seed=seed)
        return {"all": [prompt(0, 70, lora=adapter) for adapter in adapters]}

    engine = {"enable_lora": True, "max_lora_rank": 8, "dtype": "bfloat16"}
    first = run(tmp_path, batches(1), **engine)
    again = run(tmp_path, batches(2) | {"base": [prompt(0, 70)]}, **engine)
    assert cached(first["all"]) == [0, 0]
    assert cached(again["all"] + again["base"]) == [CHUNK, 0, 0]
    assert again["all"][0]["tokens"] == first["all"][0]["tokens"]


def test_two_ranks_restore_their_own_shards(tmp_path):
    batches = {"first": [prompt(0)], "again": [prompt(0)]}
    results = run(tmp_path, batches, PYTHIA, tensor_parallel_size=2)
    assert cached(results["first"] + results["again"]) == [0, 3 * CHUNK]
    assert_same_answers(results["again"], results["first"])
    assert len(chunks_at(tmp_path, CHUNK)) == 2


def test_two_ranks_use_their_own_profiles(tmp_path):
    for rank in range(2):
        options = ["--model", PYTHIA, "--windows", "3", "--shard", f"{rank}/2"]
        assert cli.main(["calibrate", *options, f"{tmp_path}/{rank}.profile"]) == 0
    text = (ROOT / "samples/prompt.txt").read_text()
    # Here the likeliest next token leads by 1.5 nats, so a small error cannot change it.
    ids = transformers.AutoTokenizer.from_pretrained(PYTHIA).encode(text)[:205]
    batches = {name: [{"prompt_token_ids": ids, "tokens": 1}] for name in ("first", "again")}
    setting = {"profile": f"{tmp_path}/{{rank}}.profile"}
    results = run(tmp_path, batches, PYTHIA, setting, tensor_parallel_size=2)
    [first], [again] = results["first"], results["again"]
    assert (again["cached"], again["tokens"]) == (3 * CHUNK, first["tokens"])
    assert again["logprob"] == pytest.approx(first["logprob"], abs=0.3)
    assert "cannot tell whether the profile fits" not in results["log"]
    assert len(list(tmp_path.glob("store/profiles/*.profile"))) == 2
    bf16_bytes = 3 * CHUNK * 12 * 2 * 768 * 2
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.kvs")) < bf16_bytes / 5


def test_another_models_profile_is_refused(tmp_path):
    tuned = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    tuned.model.layers[3].self_attn.v_proj.weight.data *= 1.05
    random_profile(kvcodec.load(SAMPLE), model=tuned).save(tmp_path / "profile")
    with pytest.raises(AssertionError, match="1 of 211 matrices differ"):  # `run` quotes the log
        run(tmp_path, {}, setting={"profile": str(tmp_path / "profile")}, dtype="bfloat16")


def test_llama_4s_keys_are_transformers_in_halves_and_stored_with_that_rope(tmp_path):
    torch.manual_seed(0)
    config = transformers.Llama4TextConfig(
        **dict.fromkeys(["hidden_size", "intermediate_size", "intermediate_size_mlp"], 128),
        **dict.fromkeys(["num_hidden_layers", "num_attention_heads", "num_key_value_heads"], 2),
        **{"head_dim": 64, "vocab_size": 256, "max_position_embeddings": 512},
        **{"no_rope_layers": [1, 0], "interleave_moe_layer_step": 3},
    )
    model, ids = transformers.Llama4ForCausalLM(config).eval(), list(range(3, CHUNK + 9))
    model.save_pretrained(tmp_path / "model")
    batches = {"one": [{"prompt_token_ids": ids}]}
    engine = {"skip_tokenizer_init": True, "num_gpu_blocks_override": 48}  # for two groups
    run(tmp_path, batches, str(tmp_path / "model"), **engine)
    _description, entry = sorted((path.read_bytes() for path in tmp_path.rglob("*.kvs")), key=len)
    stored = kvcodec.decompress(entry[entry.index(b"\x89KVC") :])
    past = transformers.DynamicCache(config=config)
    with torch.no_grad():
        model(torch.tensor([ids[:CHUNK]]), **{hf.cache_keyword(model): past})
    assert stored.rope == [kvcodec.Rope(5e5), None]
    for keys, layer in zip(stored.keys, past.layers, strict=True):
        halves = torch.cat([layer.keys[0, ..., 0::2], layer.keys[0, ..., 1::2]], -1)
        assert torch.allclose(keys, halves, atol=1e-3)
