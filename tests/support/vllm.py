"""Stand-ins for the tensors and objects that vLLM hands to a connector."""

from types import SimpleNamespace as Fields

import torch

from kvcodec.integrations.vllm.groups import groups_of
from kvcodec.integrations.vllm.settings import ConnectorSettings
from kvcodec.integrations.vllm.shard import Shard
from kvcodec.integrations.vllm.weights import Weights
from kvcodec.integrations.vllm.worker import Worker

# The axes from the outermost in: Layers, Blocks, Heads, the N tokens of a page, and Channels.
MEMORY_ORDERS = ["LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"]
UNTOUCHED = 0x7F  # repeated, this byte is NaN in f16 and fp8, and huge in bf16 and f32


def names(layers):
    return [f"model.layers.{index}.self_attn.attn" for index in range(layers)]


def pool(order, shape, dtype, device, padding=0):
    """Returns a pool's bytes, and each layer's view of them by its name.

    `shape` is `(layers, blocks, heads, page_size, width)`, and `padding` follows each block.
    """
    sizes, strides, stride = dict(zip("LBHNC", shape, strict=True)), {}, 1
    for axis in reversed(order):
        if axis == "B":
            stride += padding
        strides[axis] = stride
        stride *= sizes[axis]
    raw = torch.full((stride * dtype.itemsize,), UNTOUCHED, dtype=torch.uint8, device=device)
    views = raw.view(dtype).as_strided(shape, [strides[axis] for axis in "LBHNC"])
    return raw, dict(zip(names(shape[0]), views, strict=True))


class BlockPool:
    """Counts the references on vLLM's blocks, apart from those of requests."""

    def __init__(self, count):
        self.num_gpu_blocks = count
        self.blocks = [Fields(block_id=number, ref_cnt=0) for number in range(count)]

    def touch(self, blocks):
        for block in blocks:
            block.ref_cnt += 1

    def free_blocks(self, blocks):
        for block in blocks:
            assert block.ref_cnt > 0
            block.ref_cnt -= 1

    def held(self):
        return [block.block_id for block in self.blocks if block.ref_cnt]


def spec(kind="FullAttentionSpec", **changes):
    """Returns a layer's cache spec, whose class is called `kind`."""
    fields = {"block_size": 16, "num_kv_heads": 3, "head_size": 64, "head_size_v": 64}
    fields |= {"dtype": torch.bfloat16}
    return type(kind, (), {**fields, "tokens_per_state": 1, "max_tp_shards": None, **changes})()


def attention(backend="FLASH_ATTN", kv_cache_dtype="auto", **more):
    return Fields(
        get_attn_backend=lambda: Fields(get_name=lambda: backend),
        kv_cache_dtype=kv_cache_dtype,
        **more,
    )


def engine_config(workers=1, role="kv_both", **options):
    return Fields(
        kv_transfer_config=Fields(
            kv_connector_extra_config={"url": "memory://", **options},
            kv_load_failure_policy="recompute",
            is_kv_consumer=role != "kv_producer",
            is_kv_producer=role != "kv_consumer",
        ),
        parallel_config=Fields(
            tensor_parallel_size=workers,
            pipeline_parallel_size=1,
            decode_context_parallel_size=1,
            prefill_context_parallel_size=1,
            distributed_executor_backend="mp",
        ),
        weight_transfer_config=None,
        speculative_config=None,
        cache_config=Fields(enable_prefix_caching=True, cache_dtype="auto"),
        model_config=Fields(is_prefix_caching_supported=True),
    )


def settings(config=None, layer=None, layers=3):
    group = Fields(layer_names=names(layers), kv_cache_spec=layer or spec())
    return ConnectorSettings(config or engine_config(), cache_config(group))


def cache_config(*groups):
    return Fields(kv_cache_groups=groups, prefix_cacheable_group_ids=range(len(groups)))


def shard_of(layers, layer=None, module=None, rope=None):
    """Returns the views of pages that are all in one group."""
    group = Fields(layer_names=list(layers), kv_cache_spec=layer or spec())
    return Shard(
        layers, groups_of(cache_config(group)), dict.fromkeys(layers, module or attention()), rope
    )


def start_worker(settings, pages, namespace="model", shard="shard", model=None, number=0):
    """Returns a worker for the views `pages`, without what `Registration` reads of a model."""
    options = pages.fitting(settings.coding_options(rank=0, adapt=lambda profile: profile))
    registration = Fields(pages=pages, namespace=namespace, options=options, model_name="org/model")
    return Worker(settings, registration, shard, Weights([model or torch.nn.Identity()]), number)


def serving(described, layers, module, *, native=True, latent=False, folder="/no/such/model"):
    """Returns vLLM's config for the model config `described`, a dict, and these layers."""
    hf_config = Fields(to_dict=lambda: described)
    model = Fields(
        hf_config=hf_config,
        hf_text_config=hf_config,
        using_transformers_backend=lambda: not native,
        use_mla=latent,
        model_impl="auto",
        dtype=torch.bfloat16,
        max_model_len=4096,
        model=str(folder),
        served_model_name="org/model",
        **dict.fromkeys(["model_weights", "revision"]),
        **dict.fromkeys(["multimodal_config", "quantization", "quantization_config"]),
    )
    return Fields(
        model_config=model,
        load_config=Fields(load_format="auto", download_dir=None),
        speculative_config=None,
        compilation_config=Fields(static_forward_context=dict.fromkeys(layers, module)),
    )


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
        **dict.fromkeys(["prompt_embeds", "lora_request", "cache_salt", "kv_transfer_params"]),
    }
    return Fields(**fields | changes)


def image(identifier, offset=40):
    """Returns the `mm_features` of a request with one image of 30 tokens."""
    return [Fields(identifier=identifier, mm_position=Fields(offset=offset, length=30))]


def adapter(directory, weights, number=1):
    """Writes a LoRA adapter's files, and returns vLLM's request for it."""
    directory.mkdir(exist_ok=True)
    (directory / "adapter_config.json").write_text("{}")
    (directory / "adapter_model.safetensors").write_bytes(weights)
    return Fields(lora_name="same", lora_int_id=number, lora_path=str(directory))
