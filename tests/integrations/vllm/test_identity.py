"""What goes into the connector's keys. Each ingredient has a case in which only it differs."""

import os
from types import SimpleNamespace as Fields

import numpy as np
import pytest
import torch
from support.vllm import adapter, image, names, request, settings, spec

from kvcodec import KVCache, KVCodecError
from kvcodec.integrations.vllm.identity import Prompts, namespace_of


def namespace(
    directory,
    weights=b"w",
    config=(),
    load_format="auto",
    name=None,
    scale=1,
    version="0.32.0",
    draft=None,
    downloads=None,
    **more,
):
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
        load_config=Fields(load_format=load_format, download_dir=downloads),
        speculative_config=draft,
    )
    pages = KVCache([torch.zeros(2, 3, 16, 64).to(torch.float8_e4m3fn)], key_scale=scale)
    return namespace_of(engine, version, pages, name)


def media(options=None, pruning=None):
    return {"multimodal_config": Fields(mm_processor_kwargs=options, video_pruning_rate=pruning)}


def test_the_namespace_follows_all_that_changes_the_numbers(tmp_path):
    changes = [
        {},
        {"weights": b"x"},
        {"name": "v1"},
        {"name": "v2", "load_format": "dummy"},
        {"config": {"rope_theta": 1e5}},
        {"version": "0.35.0"},
        {"model_impl": "transformers"},
        {"dtype": torch.float16},
        {"quantization": "fp8"},
        {"quantization_config": {"ignore": ["k_proj"]}},
        {"scale": 2},
        media(),
        media(options={"size": 224}),
        media(pruning=0.5),
        {"draft": Fields(method="eagle", model="a")},
        {"draft": Fields(method="eagle3", model="a")},
        {"draft": Fields(method="eagle", model="b")},
        *(
            {"config": {"rope_parameters": {"rope_type": kind}}, "max_model_len": length}
            for kind in ("longrope", "su", "dynamic")
            for length in (512, 4096)
        ),
    ]
    assert len({namespace(tmp_path, **change) for change in changes}) == len(changes)


def test_the_namespace_follows_neither_names_nor_a_length_that_changes_nothing(tmp_path):
    def inner(name):
        fields = ("_name_or_path", "_commit_hash", "transformers_version")
        return {"text_config": dict.fromkeys(fields, name)}

    usual = namespace(tmp_path / "a", config=inner("a"))
    assert namespace(tmp_path / "b", config=inner("b"), max_model_len=512) == usual


@pytest.mark.parametrize(
    ("file", "how", "is_hashed"),
    [
        ("shard-2.safetensors", {}, True),
        ("model.bin", {}, False),
        ("model.bin", {"load_format": "pt"}, True),
        ("model.bin", {"weights": None}, True),
    ],
)
def test_the_files_that_vllm_loads_are_hashed(tmp_path, file, how, is_hashed):
    found = set()
    for weights in (b"1", b"2"):
        (tmp_path / file).write_bytes(weights)
        found.add(namespace(tmp_path, **how))
    assert len(found) == (2 if is_hashed else 1)


def test_a_model_that_is_one_file_is_hashed(tmp_path):
    file = str(tmp_path / "model.safetensors")
    assert namespace(tmp_path, b"1", model=file) != namespace(tmp_path, b"2", model=file)


def test_a_downloaded_model_is_hashed_at_its_revision(tmp_path):
    found = set()
    for revision in ("a" * 40, "b" * 40):
        snapshot = tmp_path / "models--some--model/snapshots" / revision
        snapshot.mkdir(parents=True)
        (snapshot / "model.safetensors").write_text(revision)
        found.add(
            namespace(tmp_path, None, model="some/model", revision=revision, downloads=tmp_path)
        )
    assert len(found) == 2


def test_weights_that_an_index_puts_in_a_folder_count(tmp_path):
    index = '{"weight_map": {"x": "more/model.safetensors"}}'
    (tmp_path / "model.safetensors.index.json").write_text(index)
    found = set()
    for weights in (b"1", b"2"):
        namespace(tmp_path / "more", weights)
        found.add(namespace(tmp_path))
    assert len(found) == 2


def test_weights_that_cannot_be_read_must_be_named(tmp_path):
    formats = [{"load_format": "dummy"}, {"load_format": "tensorizer"}]
    for how in ({"weights": None}, *formats, {"model_weights": "s3://b/model"}):
        with pytest.raises(KVCodecError, match='set "weights"'):
            namespace(tmp_path, **how)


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


def test_an_image_changes_its_own_tokens_into_numbers_that_no_token_has():
    def tokens(**inputs):
        return Prompts(media_are_hashed=True).of(request(mm_features=image("cat"), **inputs)).tokens

    usual, other_markers = tokens(), [*range(50), 7, *range(51, 100)]
    assert np.flatnonzero(usual != np.arange(100)).tolist() == list(range(40, 70))
    assert usual[40:70].min() >= 1 << 62
    assert tokens(prompt_token_ids=other_markers)[40] != usual[40]


def test_an_adapter_is_known_by_its_settings_too(tmp_path):
    prompts, one, two = (
        Prompts(media_are_hashed=True),
        adapter(tmp_path / "1", b"1"),
        adapter(tmp_path / "2", b"1", number=2),
    )
    (tmp_path / "2/adapter_config.json").write_text('{"lora_alpha": 2}')
    assert prompts.of(request(lora_request=one)).salt != prompts.of(request(lora_request=two)).salt


def test_an_adapter_that_is_rewritten_in_place_needs_a_new_number(tmp_path):
    prompts, lora = Prompts(media_are_hashed=True), adapter(tmp_path, b"1")
    salt, weights = (
        prompts.of(request(lora_request=lora)).salt,
        tmp_path / "adapter_model.safetensors",
    )
    before = weights.stat()
    while weights.stat().st_ctime_ns == before.st_ctime_ns:  # the clock of files is coarse
        weights.write_bytes(b"2")
        os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert prompts.of(request(lora_request=lora)) is None
    renumbered = Fields(**vars(lora) | {"lora_int_id": 2})
    assert prompts.of(request(lora_request=renumbered)).salt != salt


def test_ranks_that_hold_the_same_latent_share_a_shard():
    mla, split = settings(layer=spec("MLAAttentionSpec", max_tp_shards=1)), settings()
    assert len({mla.shard(rank, 4, stage, 2) for rank in range(4) for stage in range(2)}) == 2
    assert len({split.shard(rank, ranks, 0, 1) for ranks in (2, 4) for rank in range(ranks)}) == 6


def test_a_shard_follows_its_layers_and_its_stage():
    usual, later = settings(), settings()
    del later.groups[0].specs[names(1)[0]]
    places = [(usual, 0, 1), (usual, 0, 2), (usual, 1, 2), (later, 1, 2)]
    assert len({each.shard(0, 1, stage, stages) for each, stage, stages in places}) == 4


def test_ranks_that_cannot_share_heads_evenly_each_have_their_own_shard():
    uneven = settings(layer=spec(max_tp_shards=2))
    assert len({uneven.shard(rank, 5, 0, 1) for rank in range(5)}) == 5
