"""The connector's two halves, with the test in vLLM's part. tests/engines has the real one."""

import pickle
import shutil
import time
from types import SimpleNamespace as Fields

import pytest
import torch
from support import real, same_bits
from vllm_support import attention, engine_config, names, pool, settings, spec

from kvcodec import KVCache, KVCodecError
from kvcodec.integrations.vllm.identity import Prompts, namespace_of
from kvcodec.integrations.vllm.pages import paged_cache
from kvcodec.integrations.vllm.scheduling import Scheduler
from kvcodec.integrations.vllm.settings import Settings
from kvcodec.integrations.vllm.worker import Loaded, Worker

FROM, TO = list(range(1, 8)), list(range(14, 7, -1))


def request(name="a", length=100, **changes):
    fields = {
        "request_id": name,
        "prompt_token_ids": list(range(length)),
        "num_prompt_tokens": length,
        "num_tokens": length,
        "num_computed_tokens": 0,
        "num_preemptions": 0,
        "mm_features": [],
        "resumable": False,
        **dict.fromkeys(["prompt_embeds", "lora_request", "cache_salt"]),
    }
    return Fields(**fields | changes)


def image(identifier, offset=40):
    return [Fields(identifier=identifier, mm_position=Fields(offset=offset, length=30))]


def adapter(directory, weights, number=1):
    directory.mkdir(exist_ok=True)
    (directory / "adapter_config.json").write_text("{}")
    (directory / "adapter_model.safetensors").write_bytes(weights)
    return Fields(lora_name="same", lora_int_id=number, lora_path=str(directory))


class Engine:
    """Blocks of 16 tokens and chunks of 32. Each rank has its own numbers, and its own tier."""

    def __init__(self, directory, ranks=1, role="kv_both"):
        self.layers, self.workers = [], []
        for rank in range(ranks):
            url = (directory / f"rank{rank}").as_uri()
            chosen = settings(engine_config(ranks, role, url=url, chunk_tokens=32, lossless=True))
            _, layers = pool("LBNHC", (3, 16, 3, 16, 128), torch.bfloat16, "cpu")
            for index, pages in enumerate(layers.values()):
                pages[FROM] = real(7, 3, 16, 128, skip=index + 5 * rank).bfloat16()
            cache = paged_cache(layers, chosen.specs, dict.fromkeys(layers, attention()), None)
            self.layers.append(list(layers.values()))
            self.workers.append(Worker(chosen, cache, "model", chosen.shard(rank, ranks, 0, 1)))
        self.scheduler = Scheduler(chosen, Prompts(media_are_hashed=True))

    def step(self, scheduled=None, blocks=FROM):
        step = pickle.loads(pickle.dumps(self.scheduler.step(scheduled or {}, lambda _: blocks)))
        for worker in self.workers:
            worker.look_up(step.lookups)
            worker.load(step.loads)
            worker.save(step.saves)
            worker.store.flush()
            self.scheduler.answered(worker.take_answers())
        return step

    def until(self, result):
        for _ in range(30_000):
            if (found := result()) is not None:
                return found
            self.step()
            time.sleep(0.001)
        raise TimeoutError

    def match(self, asking, held=0):
        return self.until(lambda: self.scheduler.match(asking, held))

    def compute(self, asking, blocks=FROM):
        self.match(asking)
        self.scheduler.allocated(asking, blocks, 0)
        self.step({asking.request_id: asking.num_tokens}, blocks)
        self.scheduler.finished(asking.request_id)

    def load(self, asking, tokens, blocks=TO):
        self.scheduler.allocated(asking, blocks, tokens)
        return [self.until(lambda w=w: next(iter(w.take_loaded()), None)) for w in self.workers]

    def restored(self, rank=0):
        """Which of the blocks in TO hold what was computed."""
        return [
            index
            for index, (source, block) in enumerate(zip(FROM, TO, strict=True))
            if all(same_bits(pages[block], pages[source]) for pages in self.layers[rank])
        ]


@pytest.fixture
def start(tmp_path):
    engines = []

    def start(**options):
        engines.append(Engine(tmp_path, **options))
        return engines[-1]

    yield start
    for engine in engines:
        for worker in engine.workers:
            worker.close()


def chunk_files(directory):
    return {path for path in directory.rglob("*") if path.stat().st_size > 40_000}


def test_after_a_restart_each_rank_loads_its_own_shard_beyond_what_vllm_holds(start):
    start(ranks=2).compute(request())
    engine, again = start(ranks=2), request("b")
    assert engine.scheduler.match(again, 0) is None
    assert engine.match(again) == 96
    assert engine.match(again, held=48) == 48
    assert engine.load(again, 48) == [Loaded("b", [], False)] * 2
    assert engine.restored(0) == engine.restored(1) == [3, 4, 5]


def test_a_hit_needs_every_rank(start, tmp_path):
    start(ranks=2).compute(request(length=64))
    shutil.copytree(tmp_path / "rank1", tmp_path / "shorter")
    start(ranks=2).compute(request())
    shutil.rmtree(tmp_path / "rank1")
    (tmp_path / "shorter").rename(tmp_path / "rank1")
    assert start(ranks=2).match(request()) == 64


def test_ranks_do_not_take_each_others_chunks(start, tmp_path):
    start(ranks=2).compute(request())
    shutil.rmtree(tmp_path / "rank1")
    shutil.copytree(tmp_path / "rank0", tmp_path / "rank1")
    assert start(ranks=2).match(request()) == 0


def test_a_damaged_chunk_is_reported_recomputed_and_stored_again(start, tmp_path):
    engine = start()
    engine.compute(request(length=32))
    first = chunk_files(tmp_path)
    engine.compute(request(length=64))
    [second] = chunk_files(tmp_path) - first
    engine.compute(request())
    second.write_bytes(second.read_bytes()[:-100] + bytes(100))

    again = request("b")
    assert engine.load(again, engine.match(again)) == [Loaded("b", TO[2:6], False)]
    assert engine.restored() == [0, 1]
    assert engine.scheduler.match(again, 0) == 0  # or the request would try for ever
    again.num_computed_tokens = 32
    engine.step({"b": 68})
    again.num_preemptions = 1
    assert engine.match(again) == 96


def test_a_store_that_raises_fails_no_request(start, monkeypatch, caplog):
    engine = start()
    engine.compute(request())
    again = request("b")
    assert engine.match(again, held=16) == 80
    for method in ("lookup", "get_into", "put"):
        monkeypatch.setattr(engine.workers[0].store, method, lambda *_, **__: 1 / 0)
    assert engine.load(again, 80) == [Loaded("b", TO[1:6], False)]
    assert engine.match(request("c")) == 0
    engine.compute(request("c"))
    assert caplog.text.count("ZeroDivisionError") == 3


def test_only_computed_chunks_of_the_prompt_are_saved(start):
    engine, asking = start(), request(num_tokens=140)
    engine.match(asking)
    saved = []
    for count in (20, 30, 10, 39, 1, 40):
        saved.append([len(save.prompt.tokens) for save in engine.step({"a": count}).saves])
        asking.num_computed_tokens += count
    assert saved == [[], [32], [], [96], [], []]


def test_blocks_that_left_a_window_are_neither_saved_nor_filled(start, tmp_path):
    engine = start()
    engine.compute(request(), [0, 0, *FROM[2:]])
    assert not chunk_files(tmp_path)
    engine.compute(request())
    null, again, late = engine.layers[0][0][0].clone(), request("b"), request("c")
    assert engine.match(late) == 96
    assert engine.load(again, engine.match(again), [0, 0, *TO[2:]]) == [Loaded("b", [], False)]
    assert engine.restored() == [2, 3, 4, 5]
    assert same_bits(engine.layers[0][0][0], null)
    for path in chunk_files(tmp_path):
        path.unlink()
    assert engine.load(late, 96, [0, 0, *TO[2:]]) == [Loaded("c", [], True)]


def test_nothing_waits_for_a_look_up_that_cannot_help(start):
    engine = start()
    assert engine.scheduler.match(request("short", 31), 0) == 0
    assert engine.scheduler.match(request("held"), 96) == 0
    assert engine.scheduler.match(request("all but a block", 96), 80) == 0
    assert not engine.step().lookups


def test_the_answer_for_an_aborted_request_is_not_given_to_its_namesake(start):
    engine = start()
    engine.compute(request())
    engine.scheduler.match(request("b"), 0)
    engine.scheduler.finished("b")
    assert engine.match(request("b", cache_salt="other")) == 0


def test_roles(start):
    start(role="kv_consumer").compute(request())
    assert start().match(request()) == 0
    start(role="kv_producer").compute(request())
    assert start(role="kv_producer").match(request()) == 0
    assert start(role="kv_consumer").match(request()) == 96


def test_after_a_reset_old_chunks_miss_and_running_requests_save_nothing(start):
    engine = start()
    engine.compute(request(length=64))
    engine.match(request("running"))
    engine.scheduler.reset()
    assert not engine.step({"running": 100}).saves
    assert engine.match(request("b")) == 0
    engine.compute(request("b"))
    assert engine.match(request("c")) == 96


def test_tenants_images_and_adapters_are_in_the_key(start, tmp_path):
    engine, one = start(), adapter(tmp_path / "one", b"1")
    for inputs in ({"cache_salt": "x"}, {"mm_features": image("cat")}, {"lora_request": one}):
        engine.compute(request(**inputs))
    cases = [
        ({"cache_salt": "x"}, 96),
        ({"cache_salt": "y"}, 0),
        ({"mm_features": image("cat")}, 96),
        ({"mm_features": image("dog")}, 32),
        ({"mm_features": image("cat", offset=41)}, 32),
        ({}, 32),
        ({"lora_request": adapter(tmp_path / "copy", b"1", 2)}, 96),
        ({"lora_request": adapter(tmp_path / "two", b"2", 3)}, 0),
    ]
    hits = [engine.match(request(str(i), **inputs)) for i, (inputs, _) in enumerate(cases)]
    assert hits == [hit for _, hit in cases]
    assert start().match(request(lora_request=adapter(tmp_path / "one", b"retrained"))) == 0


def test_inputs_that_cannot_be_told_apart_get_no_key(tmp_path, caplog):
    prompts, lora = Prompts(media_are_hashed=False), adapter(tmp_path, b"1")
    assert prompts.of(request(lora_request=lora)) is not None
    adapter(tmp_path, b"retrained")
    missing = Fields(lora_name="gone", lora_int_id=2, lora_path=str(tmp_path / "gone"))
    for inputs in (
        {"prompt_embeds": torch.zeros(100, 8)},
        {"resumable": True},
        {"mm_features": image("0-image-0")},
        *[{"lora_request": lora}, {"lora_request": missing}] * 2,
    ):
        assert prompts.of(request(**inputs)) is None
    assert caplog.text.count("is not cached") == 2


def namespace(directory, weights=b"w", config=(), load_format="auto", name=None, scale=1, **more):
    if weights:
        directory.mkdir(exist_ok=True)
        (directory / "model.safetensors").write_bytes(weights)
    described = {"_name_or_path": str(directory), "rope_theta": 1e4, **dict(config)}
    model = {
        "model": str(directory),
        "hf_config": Fields(to_dict=lambda: described),
        "dtype": torch.bfloat16,
        "max_model_len": 4096,
        **dict.fromkeys(["model_weights", "revision", "model_impl", "multimodal_config"]),
        **dict.fromkeys(["quantization", "quantization_config"]),
    }
    engine = Fields(
        model_config=Fields(**model | more),
        load_config=Fields(load_format=load_format, download_dir=None),
        speculative_config=None,
    )
    pages = KVCache([torch.zeros(2, 3, 16, 64).to(torch.float8_e4m3fn)], key_scale=scale)
    return namespace_of(engine, "0.32.0", pages, name)


def test_the_namespace_follows_weights_dtype_and_config_but_not_the_name(tmp_path):
    usual, long = namespace(tmp_path / "a"), {"rope_parameters": {"rope_type": "longrope"}}
    assert namespace(tmp_path / "b") == namespace(tmp_path / "a", max_model_len=512) == usual
    changes = [
        {"weights": b"x"},
        {"dtype": torch.float16},
        {"config": {"rope_theta": 1e5}},
        {"quantization": "fp8"},
        {"scale": 2},
        {"config": long},
        {"config": long, "max_model_len": 512},
        {"name": "v2", "load_format": "dummy"},
    ]
    assert len({usual, *(namespace(tmp_path / "a", **change) for change in changes)}) == 9


def test_weights_that_an_index_puts_in_a_folder_count(tmp_path):
    index = '{"weight_map": {"x": "more/model.safetensors"}}'
    (tmp_path / "model.safetensors.index.json").write_text(index)
    found = set()
    for weights in (b"1", b"2"):
        namespace(tmp_path / "more", weights)
        found.add(namespace(tmp_path))
    assert len(found) == 2


def test_weights_that_cannot_be_read_must_be_named(tmp_path):
    for how in ({"weights": None}, {"load_format": "dummy"}, {"model_weights": "s3://b/model"}):
        with pytest.raises(KVCodecError, match='set "weights"'):
            namespace(tmp_path, **how)


def test_each_rank_reads_its_own_profile():
    chosen = settings(engine_config(2, url="memory://", profile="{model}/{rank}.profile"))
    paths = [chosen.for_rank(rank).store["profile"] for rank in range(2)]
    assert paths == ["{model}/0.profile", "{model}/1.profile"]


def test_ranks_that_hold_the_same_latent_share_a_shard():
    mla, split = settings(layer=spec("MLAAttentionSpec", max_tp_shards=1)), settings()
    assert len({mla.shard(rank, 4, stage, 2) for rank in range(4) for stage in range(2)}) == 2
    assert len({split.shard(rank, ranks, 0, 1) for ranks in (2, 4) for rank in range(ranks)}) == 6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"url": None}, 'needs a "url"'),
        ({"eror": 0.1}, "has 'eror'; known are"),
        ({"chunk_tokens": 24}, "multiple of the block size, 16"),
        ({"lossless": "false"}, "true or false"),
        ({"kl": 0.01}, "only a profile"),
        ({"bits": 0.001}, "cannot be met"),
        ({"profile": "/no/such/profile"}, "no/such/profile"),
    ],
)
def test_bad_options_are_refused_at_start_up(options, message):
    pages = KVCache([torch.zeros(2, 3, 16, 64)])
    with pytest.raises((KVCodecError, FileNotFoundError), match=message):
        Worker(settings(engine_config(**options)), pages, "model", "shard")


@pytest.mark.parametrize(
    ("part", "name", "value", "message"),
    [
        ("kv_transfer_config", "kv_load_failure_policy", "fail", '"recompute"'),
        ("parallel_config", "decode_context_parallel_size", 2, "context parallelism"),
        ("model_config", "is_prefix_caching_supported", False, "cannot reuse"),
        (None, "weight_transfer_config", {}, "weights that change"),
    ],
)
def test_engines_that_it_cannot_serve_are_refused(part, name, value, message):
    config = engine_config()
    setattr(getattr(config, part) if part else config, name, value)
    with pytest.raises(KVCodecError, match=message):
        settings(config)


def test_cache_groups_of_both_versions():
    def newer(manager, groups=1):
        specs = dict.fromkeys(names(2), spec("AttentionSpec", block_size=96))
        group = Fields(kv_cache_specs=specs, manager_cls=type(manager, (), {}))
        return Settings.of(engine_config(), Fields(kv_cache_groups=[group] * groups))

    assert newer("FullAttentionManager").chunk_tokens == 288
    for refused, message in [
        (lambda: newer("CircularBufferManager"), "CircularBufferManager"),
        (lambda: newer("FullAttentionManager", 2), "this model has 2"),
        (lambda: settings(layer=spec("MambaSpec")), "MambaSpec"),
        (lambda: settings(layer=spec("MLAAttentionSpec", tokens_per_state=4)), "for each token"),
    ]:
        with pytest.raises(KVCodecError, match=message):
            refused()
