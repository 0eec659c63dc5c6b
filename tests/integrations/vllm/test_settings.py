"""The settings and engines that the connector refuses, and when it does."""

import os
from types import SimpleNamespace as Fields

import pytest
import torch
from support.vllm import engine_config, names, settings, shard_of, start_worker

from kvcodec import KVCodecError, Profile
from kvcodec.integrations.vllm import startup

GRACE = "VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS"
# The calls through which vLLM's factory asks for the class, of a MultiConnector's child too.
FACTORY = """
def get_connector_class(kv_transfer_config):
    prepare_engine()

def supports_hma_config(kv_transfer_config, child=None):
    supports_hma_config(child) if child else get_connector_class(kv_transfer_config)
"""


@pytest.fixture
def factory(monkeypatch):
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if k != GRACE})
    functions = {"__name__": startup._FACTORY, "prepare_engine": startup.prepare_engine}
    exec(FACTORY, functions)
    return Fields(**functions)


def transfer(policy="recompute", role="kv_both", **options):
    config = engine_config(role=role, **options).kv_transfer_config
    config.kv_load_failure_policy = policy
    return config


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eror": 0.1}, "has 'eror'; known are"),
        ({"error": "0.1"}, "error"),
        ({"error": 0.1, "bits": 4}, "error"),
        ({"url": "fille:///kv"}, "'fille' is not known"),
        ({"url": "/var/kv"}, "a store's url is"),
        ({"url": ["memory://", "file://kv"]}, "absolute path"),
        ({"url": "file:///kv?max_byte=1GB"}, "only the option max_bytes"),
        ({"url": "file:///kv?max_bytes=lots"}, "max_bytes"),
        ({"url": "redis://127.0.0.1:port"}, "port"),
        ({"max_bytes": "1OGB"}, "max_bytes"),
        ({"timeout": "soon"}, "timeout"),
        ({"chunk_tokens": "256"}, "chunk_tokens"),
        ({"profile": "/no/such/{rank}"}, "no/such/0"),
    ],
)
def test_typos_are_refused_when_vllm_asks_for_the_class(factory, options, message):
    with pytest.raises((KVCodecError, FileNotFoundError), match=message):
        factory.get_connector_class(transfer(**options))


def test_good_settings_make_no_directory_and_give_the_engine_time_to_stop(factory, tmp_path):
    factory.supports_hma_config(transfer(url=[(tmp_path / "a").as_uri(), tmp_path / "b"]))
    assert not list(tmp_path.iterdir()) and os.environ[GRACE] == "30"
    os.environ[GRACE] = "2"
    factory.supports_hma_config(transfer())
    assert os.environ[GRACE] == "2"


def test_the_failure_policy_is_the_outermost_connectors(factory):
    factory.supports_hma_config(transfer("recompute"), child=transfer("fail"))
    factory.supports_hma_config(transfer("fail"), child=transfer("fail", "kv_producer"))
    factory.get_connector_class(transfer("fail"))  # this may be a child
    for child in (None, transfer("recompute")):
        with pytest.raises(KVCodecError, match='"recompute" at the top level'):
            factory.supports_hma_config(transfer("fail"), child)


def test_an_external_launcher_may_have_tensor_but_not_pipeline_parallelism():
    config = engine_config(workers=2)
    assert not settings(config).in_lockstep
    config.parallel_config.distributed_executor_backend = "external_launcher"
    assert settings(config).in_lockstep
    config.parallel_config.pipeline_parallel_size = 2
    with pytest.raises(KVCodecError, match="pipeline parallelism under external_launcher"):
        settings(config)


def test_each_rank_reads_its_own_profile(monkeypatch):
    chosen, paths = settings(engine_config(2, profile="{model}/{rank}.profile")), []
    monkeypatch.setattr(Profile, "load", paths.append)
    for rank in range(2):
        chosen.coding_options(rank, adapt=lambda profile: profile)
    assert paths == ["{model}/0.profile", "{model}/1.profile"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"url": None}, 'needs a "url"'),
        ({"eror": 0.1}, "has 'eror'; known are"),
        ({"codec": "tkv1"}, "has 'codec'; known are"),
        ({"chunk_tokens": 24}, "multiple of the block size, 16"),
        ({"chunk_tokens": 0}, "chunk_tokens must be a whole number"),
        ({"chunk_tokens": (1 << 16) + 16}, "chunk_tokens must be a whole number"),
        ({"state_interval": 0}, "state_interval must be a whole number"),
        ({"weights": 5}, "must be a string"),
        ({"lossless": "false"}, "true or false"),
        ({"kl": 0.01}, "only a profile"),
        ({"bits": 0.001}, "cannot be met"),
        ({"profile": "/no/such/profile"}, "no/such/profile"),
    ],
)
def test_bad_options_are_refused_at_start_up(options, message):
    pages = shard_of({names(1)[0]: torch.zeros(2, 3, 16, 128)})
    with pytest.raises((KVCodecError, FileNotFoundError), match=message):
        start_worker(settings(engine_config(**options)), pages)


@pytest.mark.parametrize(
    ("part", "name", "value", "message"),
    [
        ("parallel_config", "decode_context_parallel_size", 2, "context parallelism"),
        ("parallel_config", "prefill_context_parallel_size", 2, "context parallelism"),
        ("model_config", "is_prefix_caching_supported", False, "cannot reuse"),
        (None, "weight_transfer_config", {}, "weights that change"),
    ],
)
def test_engines_that_it_cannot_serve_are_refused(part, name, value, message):
    config = engine_config()
    setattr(getattr(config, part) if part else config, name, value)
    with pytest.raises(KVCodecError, match=message):
        settings(config)
