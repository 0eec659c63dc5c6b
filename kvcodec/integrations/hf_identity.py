"""What decides the cache that a transformers model makes of some tokens."""

import json
from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
import xxhash

from kvcodec.errors import KVCodecError

_NOT_ABOUT_NUMBERS = {"_name_or_path", "architectures", "transformers_version", "use_cache"}
_NOT_ABOUT_NUMBERS |= {"dtype", "torch_dtype"}  # the weights' own types count instead
_ADAPTER_STATE = ("active_adapters", "merged_adapters", "disable_adapters", "scaling")
_STEP_BYTES = 64 << 20


def namespace_of(model: Any) -> str:
    """A digest of the weights, their types and the config. It reads every weight once."""
    digest = xxhash.xxh3_128(_config_text(model).encode())
    tensors = dict(chain(model.state_dict().items(), model.named_buffers()))
    for name in sorted(tensors):
        for tensor in _plain(tensors[name]):
            if tensor.is_meta:
                raise KVCodecError(f"{name} is offloaded, so it cannot be read; pass namespace=")
            digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
            for step in tensor.detach().reshape(-1).view(torch.uint8).split(_STEP_BYTES):
                digest.update(step.cpu().numpy().data)
    return f"transformers-{digest.hexdigest()}"


def _plain(value: Any) -> Iterator[Any]:
    """A quantised weight is a wrapper around plain tensors."""
    if hasattr(value, "__tensor_flatten__"):
        for name in value.__tensor_flatten__()[0]:
            yield from _plain(getattr(value, name))
    elif isinstance(value, torch.Tensor):
        yield value


def _config_text(model: Any) -> str:
    def essence(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {str(k): essence(v) for k, v in value.items() if k not in _NOT_ABOUT_NUMBERS}

    return json.dumps(essence(model.config.to_dict()), sort_keys=True, default=str)


def fingerprint(model: Any) -> object:
    """Quick to take. It changes with the config, and when a weight is replaced or written to."""
    weights = [
        (id(p), p.dtype, p.data_ptr(), 0 if p.is_inference() else p._version)
        for weight in model.parameters()
        for p in _plain(weight)
    ]
    return _config_text(model), weights


def switches(model: Any) -> list[Any]:
    """What changes the cache while the weights stay: PEFT's adapters, and autocast."""
    kind = model.device.type
    adapters = [
        repr([getattr(module, name, None) for name in _ADAPTER_STATE])
        for module in model.modules()
        if hasattr(module, "merged_adapters")
    ]
    return [adapters, torch.is_autocast_enabled(kind) and str(torch.get_autocast_dtype(kind))]
