"""What decides the cache that a transformers model makes of some tokens.

`namespace_of`, `switches` and `variations` go into a store's keys, so a change to what they give
turns stored entries into misses. `fingerprint` and `attributes` only notice changes in a process.
"""

import json
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import is_dataclass
from itertools import chain
from types import SimpleNamespace
from typing import Any

import torch
import xxhash
from torch import Tensor
from torch.nn import Module

from kvcodec.errors import KVCodecError

_NOT_ABOUT_NUMBERS = {"_name_or_path", "architectures", "transformers_version", "use_cache"}
_NOT_ABOUT_NUMBERS |= {"dtype", "torch_dtype"}  # the weights' own types count instead
_ADAPTER_STATE = ("active_adapters", "merged_adapters", "disable_adapters", "scaling")
_ADAPTER_ORIGIN = {"auto_mapping", "base_model_name_or_path", "inference_mode", "peft_version"}
_ADAPTER_ORIGIN |= {"revision"}
# The weights and `_ADAPTER_STATE` describe these in full, and DoRA too. PEFT's other methods, and
# LoRA's other variants, keep scales and seeds under names of their own.
_DESCRIBED_METHODS = ("LORA", "ADALORA", "LOHA", "LOKR", "IA3")
_STEP_BYTES = 64 << 20
_CHECKSUM_WORDS = 509  # a prime, so that rows or heads that swap places land in other sums
_ATTRIBUTE_DEPTH = 3  # containers within containers
_SCALARS = (bool, int, float, str, type(None))


def namespace_of(model: Any) -> str:
    """A digest of the weights, their types and the config. It reads every weight once."""
    for name, tensor in _weights(model):
        if tensor.is_meta:
            raise KVCodecError(f"{name} is offloaded, so it cannot be read; pass namespace=")
    return digest_of(model)


def digest_of(model: Any) -> str:
    """`namespace_of`, without the weights that are offloaded."""
    digest = xxhash.xxh3_128(_config_text(model).encode())
    for name, tensor in _weights(model):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        if not tensor.is_meta:
            for step in _bytes(tensor).split(_STEP_BYTES):
                digest.update(step.cpu().numpy().data)
    return f"transformers-{digest.hexdigest()}"


def fingerprint(model: Any) -> object:
    """Changes when `digest_of` does, and costs about as much as decoding one token.

    It reads the weights because torch does not count writes through `.data`, which is how PEFT
    swaps and merges adapters.
    """
    weights = list(_weights(model))
    forms = [(name, tensor.dtype, tensor.shape) for name, tensor in weights]
    return _config_text(model), forms, checksum(tensor for _, tensor in weights)


def checksum(tensors: Iterable[Tensor]) -> int:
    """Of the tensors' contents. Those on an accelerator are folded there, and not copied."""
    digest = xxhash.xxh3_128()
    folded: dict[torch.device, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        if tensor.is_meta or tensor.layout != torch.strided:
            continue
        if tensor.is_cpu:
            digest.update(_bytes(tensor).numpy().data)
        else:
            folded[tensor.device] += _folded(_bytes(tensor))
    for pieces in folded.values():
        digest.update(torch.cat(pieces).cpu().numpy().data)
    return digest.intdigest()


def _folded(data: Tensor) -> list[Tensor]:
    """The bytes before and after whole runs of 64-bit words, and those of the runs' sum."""
    first, run = -int(data.storage_offset()) % 8, 8 * _CHECKSUM_WORDS
    end = first + (len(data) - first) // run * run
    if end <= first:
        return [data]
    sums = data[first:end].view(torch.int64).view(-1, _CHECKSUM_WORDS).sum(0)
    return [data[:first], sums.view(torch.uint8), data[end:]]


def switches(model: Any) -> list[Any]:
    """What changes the cache while the weights stay: PEFT's adapters, and autocast."""
    kind = model.device.type
    adapters = [
        repr([getattr(module, name, None) for name in _ADAPTER_STATE])
        for module in model.modules()
        if hasattr(module, "merged_adapters")
    ]
    return [adapters, torch.is_autocast_enabled(kind) and str(torch.get_autocast_dtype(kind))]


def variations(model: Any) -> list[str]:
    """The configs of the adapters that the weights and `switches` do not describe."""
    found = []
    has_variant = any(
        not type(variant).__name__.startswith("Dora")
        for module in model.modules()
        for variant in vars(module).get("lora_variant", {}).values()
    )
    for name, config in sorted(adapter_configs(model).items()):
        if has_variant or config.peft_type not in _DESCRIBED_METHODS:
            settings = {k: v for k, v in config.to_dict().items() if k not in _ADAPTER_ORIGIN}
            found.append(json.dumps([name, settings], sort_keys=True, default=_as_json))
    return found


def adapter_configs(model: Any) -> dict[str, Any]:
    """PEFT's, by the adapters' names."""
    configs = getattr(model, "peft_config", {})
    return configs if isinstance(configs, dict) else {}


def attributes(model: Module) -> object:
    """What the modules hold besides weights: settings, replaced methods, and what calls left."""
    plain: list[object] = []
    tensors: list[Tensor] = []
    for module in model.modules():
        plain.append(type(module).forward)
        for name, held in vars(module).items():
            if name in ("_parameters", "_buffers", "_modules") or "_hooks" in name:
                continue
            if name == "config" and hasattr(held, "_attn_implementation"):
                plain.append(held._attn_implementation)  # the rest of it is in the keys
                continue
            for value in _leaves(held, _ATTRIBUTE_DEPTH):
                if isinstance(value, Tensor):
                    tensors.extend(_plain(value))
                else:
                    plain.append(value)
    return plain, checksum(tensors)


def _leaves(held: object, depth: int) -> Iterator[object]:
    """The tensors, scalars and functions in containers and plain records. Those may form cycles."""
    if isinstance(held, (Tensor, *_SCALARS)) or callable(held):
        yield held
    elif isinstance(held, SimpleNamespace | Namespace) or is_dataclass(held):
        yield from _leaves(getattr(held, "__dict__", None), depth)
    elif depth and isinstance(held, dict | list | tuple | set | frozenset):
        for inner in [*held, *held.values()] if isinstance(held, dict) else held:
            yield from _leaves(inner, depth - 1)


def _weights(model: Module) -> Iterator[tuple[str, Tensor]]:
    tensors = dict(chain(model.state_dict().items(), model.named_buffers(), _initial_rope(model)))
    for name in sorted(tensors):
        for tensor in _plain(tensors[name]):
            yield name, tensor


def _initial_rope(model: Module) -> Iterator[tuple[str, Tensor]]:
    """The buffers of a RoPE that follows each call's length, as they were before any call."""
    for path, module in model.named_modules():
        kinds = str(vars(module).get("rope_type"))  # one, or one for each type of layer
        if "dynamic" in kinds or "longrope" in kinds:
            for name, buffer in module.named_buffers(path, recurse=False, remove_duplicate=False):
                if name.endswith("original_inv_freq"):
                    yield name, buffer
                    yield name.removesuffix("original_inv_freq") + "inv_freq", buffer


def _plain(value: object) -> Iterator[Tensor]:
    """A quantised weight is a wrapper around plain tensors."""
    if hasattr(value, "__tensor_flatten__"):
        for name in value.__tensor_flatten__()[0]:
            yield from _plain(getattr(value, name))
    elif isinstance(value, Tensor):
        yield value


def _bytes(tensor: Tensor) -> Tensor:
    flat = tensor.detach().reshape(-1)
    if flat.stride() != (1,):
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8)


def _config_text(model: Any) -> str:
    def essence(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {str(k): essence(v) for k, v in value.items() if k not in _NOT_ABOUT_NUMBERS}

    return json.dumps(essence(model.config.to_dict()), sort_keys=True, default=str)


def _as_json(value: object) -> object:
    """A set's order differs from one process to the next."""
    return sorted(map(str, value)) if isinstance(value, set) else str(value)
