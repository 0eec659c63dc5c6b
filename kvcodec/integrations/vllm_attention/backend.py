"""Tells vLLM what the backend can do, and how large its pages are."""

from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar

import torch
import vllm
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionBackend
from vllm.v1.attention.backends.registry import register_backend
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayout

from kvcodec.attention import PagedCache
from kvcodec.errors import KVCodecError
from kvcodec.integrations.vllm_attention.builder import KVCodecMetadataBuilder
from kvcodec.integrations.vllm_attention.dtypes import CACHE_DTYPES
from kvcodec.integrations.vllm_attention.layer import KVCodecAttentionImpl
from kvcodec.integrations.vllm_attention.refusals import engine_reasons, refuse

if TYPE_CHECKING:
    from vllm.platforms.interface import DeviceCapability
    from vllm.v1.attention.selector import AttentionSelectorConfig

_NAME = "KVCODEC"
_OLDEST_VLLM = (0, 35)
_logger = init_logger("vllm.kvcodec")


class KVCodecBackend(AttentionBackend):  # type: ignore[misc]
    """vLLM takes a backend to lack each feature that it does not claim here."""

    format: ClassVar[str] = PagedCache.DEFAULT_FORMAT
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar[list[str]] = list(CACHE_DTYPES)
    forward_includes_kv_cache_update = True

    @staticmethod
    def get_name() -> str:
        return _NAME

    @staticmethod
    def get_impl_cls() -> type[KVCodecAttentionImpl]:
        return KVCodecAttentionImpl

    @staticmethod
    def get_builder_cls() -> type[KVCodecMetadataBuilder]:
        return KVCodecMetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: object = None) -> list[int]:
        return [PagedCache.PAGE_TOKENS]

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        """In these, a KV head's page is one run of bytes, and so is a block."""
        return KVCacheLayout.LBHNC, KVCacheLayout.BLHNC

    @classmethod
    def customize_spec(cls, spec: AttentionSpec) -> AttentionSpec:
        """Gives each token an equal share of its page's bytes, as vLLM counts by the token."""
        if spec.head_size_v != spec.head_size:
            refuse([f"keys have {spec.head_size} channels, but values {spec.head_size_v}"])
        page_bytes = PagedCache.page_bytes(spec.head_size, cls.format)
        return replace(spec, state_content_bytes=page_bytes // PagedCache.PAGE_TOKENS)

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        """A batch is split by the host's query lengths."""
        return False

    @classmethod
    def supports_compute_capability(cls, capability: "DeviceCapability | None") -> bool:
        return capability is None or capability.major >= 8


# vLLM asks a backend's class for a page's size, and finds that class by its module and name.
# So each format has a subclass here.
for _format in PagedCache.FORMATS:
    _name = f"KVCodecBackend_{_format}"
    globals()[_name] = type(_name, (KVCodecBackend,), {"format": _format, "__module__": __name__})

register_backend(_NAME, f"{__name__}.KVCodecBackend")  # Each layer looks its backend's name up.


def select_backend(layer: "AttentionSelectorConfig") -> str:
    """Returns the path of the class that serves a layer, or raises `KVCodecError`.

    vLLM remembers the answer for the process's later engines, so each layer checks the engine's
    settings again. They are checked here since their messages say more than vLLM's reasons.
    """
    if vllm.__version_tuple__[:2] < _OLDEST_VLLM:
        refuse([f"it needs vLLM 0.35 or later, not {vllm.__version__}"])
    if not (current_platform.is_cuda() or current_platform.is_cpu()):
        refuse([f"it runs on CUDA and on the CPU, not on {current_platform.device_name}"])
    config, format = get_current_vllm_config(), CACHE_DTYPES[layer.kv_cache_dtype]
    reasons = engine_reasons(config) or KVCodecBackend.validate_configuration(
        device_capability=current_platform.get_device_capability(), **layer._asdict()
    )
    try:
        PagedCache.page_bytes(layer.head_size, format)
    except KVCodecError as error:
        reasons.append(str(error))
    refuse(reasons)
    if chosen := config.attention_config.backend:
        _logger.warning_once("kvcodec's attention backend takes the place of %s", chosen.name)
    return f"{__name__}.KVCodecBackend_{format}"
