"""What a real vLLM is refused when it builds its layers, and what the plugin leaves alone."""

import contextlib

import pytest
import torch
from support import offline  # noqa: F401
from support.families import tiny_config

from kvcodec import KVCodecError

pytest.importorskip("vllm", reason="no vLLM here; `make test-engines` installs it")

from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.model_executor.layers import attention
from vllm.model_executor.layers.attention.prefill_prefix_lm_attention import (
    PrefillPrefixLMAttention,
)
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.attention.selector import get_attn_backend
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs

OURS = "--kv-cache-dtype=kvcodec"


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    """Returns a context in which vLLM's config is that of some flags of `vllm serve`."""
    folder = tmp_path_factory.mktemp("model")
    tiny_config("llama", architectures=["LlamaForCausalLM"]).save_pretrained(folder)
    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())

    @contextlib.contextmanager
    def configured(*flags):
        common = [f"--model={folder}", "--skip-tokenizer-init", "--enforce-eager"]
        arguments = AsyncEngineArgs.from_cli_args(parser.parse_args([*common, *flags]))
        config = arguments.create_engine_config()
        with set_current_vllm_config(config):
            yield config

    return configured


def build(config, kind=attention.Attention, head_size=64, **options):
    """Takes one layer through vLLM's start: its backend, its pages' size, and its builder."""
    layer = kind(2, head_size, 1.0, cache_config=config.cache_config, prefix="layers.0", **options)
    spec = get_kv_cache_layer_configs(config)["layers.0"].spec
    layer.attn_backend.get_builder_cls()(spec, ["layers.0"], config, torch.device("cpu"))
    return layer.attn_backend.get_name()


@pytest.mark.parametrize(
    ("flags", "backend"),
    [
        ([], "CPU_ATTN"),
        ([OURS], "KVCODEC"),
        (["--kv-cache-dtype", "kvcodec_k8v8", "--block-size=128"], "KVCODEC"),
        ([OURS, "--attention-backend=CUSTOM"], "KVCODEC"),
    ],
)
def test_the_cache_dtype_alone_picks_the_backend(engine, flags, backend):
    with engine(*flags) as config:
        assert build(config) == backend


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--block-size=32", "multiple of 64"),
        ("--prefix-match-unit=16", "multiple of 64"),
        ("--kv-cache-dtype-skip-layers=3", "skip-layers"),
        ("--kv-offloading-size=1", "OffloadingConnector"),
        ("--attention-config.use_non_causal=true", "non-causal"),
    ],
)
def test_settings_are_refused(engine, flag, message):
    with engine(OURS, flag) as config, pytest.raises(KVCodecError, match=message):
        build(config)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"alibi_slopes": [0.5, 0.25]}, "ALiBi"),
        ({"head_size": 72}, "multiple of 16"),
        ({"head_size": 512}, "256"),
        ({"head_size_v": 32}, "keys have 64 channels, but values 32"),
        ({"dual_chunk_attention_config": {}}, "dual_chunk_attention_config"),
        ({"kind": attention.EncoderOnlyAttention}, "encoder_only"),
        ({"kind": attention.CrossAttention}, "encoder_decoder"),
        ({"kind": PrefillPrefixLMAttention}, "kind of attention"),
        ({"kind": attention.StaticSinkAttention, "sink_len": 64}, "kind of attention"),
    ],
)
def test_layers_are_refused(engine, options, message):
    with engine(OURS) as config, pytest.raises(KVCodecError, match=message):
        build(config, **options)


def test_latent_attention_is_refused(engine):
    with engine(OURS), pytest.raises(KVCodecError, match="MLA"):
        get_attn_backend(576, torch.bfloat16, "kvcodec", use_mla=True)


def test_batch_invariance_is_refused(engine, monkeypatch):
    with engine(OURS) as config, pytest.raises(KVCodecError, match="batch invariance"):
        monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
        build(config)


def test_context_parallelism_is_refused(engine):
    with engine(OURS) as config, pytest.raises(KVCodecError, match="DCP"):
        config.parallel_config.decode_context_parallel_size = 2
        build(config)
