"""Describes all that decides which cache a transformers model computes for given tokens.

`namespace_of`, `digest_of`, `switches` and `adapter_settings` go into a store's keys, so a change
to what they return turns stored entries into misses. `fingerprint` and `attributes` are never
stored: they only notice changes within a process.
"""

import json
from argparse import Namespace
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import is_dataclass
from itertools import chain
from types import SimpleNamespace
from typing import TYPE_CHECKING

import torch
import xxhash
from torch import Tensor
from torch.nn import Module

from kvcodec.errors import KVCodecError
from kvcodec.runtime.arrays import dense_elements

if TYPE_CHECKING:
    from peft import PeftConfig
    from transformers import PreTrainedConfig, PreTrainedModel

# These fields of a config change no number in the cache.
_IGNORED_IN_CONFIG = {"_name_or_path", "architectures", "transformers_version", "use_cache"}
_IGNORED_IN_CONFIG |= {"dtype", "torch_dtype"}  # the weights' own types count instead
_ADAPTER_STATE = ("active_adapters", "merged_adapters", "disable_adapters", "scaling")
# These fields of an adapter's config say where it came from or how it was loaded.
_IGNORED_IN_ADAPTER = {"auto_mapping", "base_model_name_or_path", "inference_mode", "peft_version"}
_IGNORED_IN_ADAPTER |= {"revision"}
# The weights and `_ADAPTER_STATE` describe these in full, and DoRA too. PEFT's other methods, and
# LoRA's other variants, keep scales and seeds under names of their own.
_DESCRIBED_METHODS = ("LORA", "ADALORA", "LOHA", "LOKR", "IA3")
_COPY_BYTES = 64 << 20  # bounds the host memory that hashing a weight on a GPU takes
_CHECKSUM_WORDS = 509  # a prime, so that rows or heads that swap places land in other sums
_ATTRIBUTE_DEPTH = 3  # how deep `attributes` looks into nested containers, which may form cycles
_SCALARS = (bool, int, float, str, type(None))


def namespace_of(model: "PreTrainedModel") -> str:
    """Returns a digest of the weights, their types and the config. It reads every weight once."""
    for name, tensor in _weights(model):
        if tensor.is_meta:
            raise KVCodecError(f"{name} is offloaded, so it cannot be read; pass namespace=")
    return digest_of(model)


def digest_of(model: "PreTrainedModel") -> str:
    """Returns what `namespace_of` does, but skips the contents of offloaded weights."""
    digest = xxhash.xxh3_128(config_text(model.config, _IGNORED_IN_CONFIG).encode())
    for name, tensor in _weights(model):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        if not tensor.is_meta:
            for part in _bytes(tensor).split(_COPY_BYTES):
                digest.update(part.cpu().numpy().data)
    return f"transformers-{digest.hexdigest()}"


def fingerprint(model: "PreTrainedModel") -> object:
    """Returns a value that changes when `digest_of` does, at about the cost of decoding a token.

    It reads the weights because torch does not count writes through `.data`, which is how PEFT
    swaps and merges adapters.
    """
    weights = list(_weights(model))
    forms = [(name, tensor.dtype, tensor.shape) for name, tensor in weights]
    contents = checksum(tensor for _, tensor in weights)
    return config_text(model.config, _IGNORED_IN_CONFIG), forms, contents


def checksum(tensors: Iterable[Tensor]) -> int:
    """Hashes the tensors' contents. Those on an accelerator are folded there, and not copied."""
    digest = xxhash.xxh3_128()
    folded: dict[torch.device, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        if tensor.is_meta or tensor.layout != torch.strided:
            continue
        if tensor.is_cpu:
            digest.update(_bytes(tensor).numpy().data)
        else:
            folded[tensor.device] += _folded(_bytes(tensor))
    for parts in folded.values():
        digest.update(torch.cat(parts).cpu().numpy().data)
    return digest.intdigest()


def _folded(data: Tensor) -> list[Tensor]:
    """Shrinks bytes to a few thousand that change when they do.

    The aligned middle is read as rows of `_CHECKSUM_WORDS` 64-bit words, which are added up. The
    result is the bytes before that middle, the bytes of the sums, and the bytes after it.
    """
    first, row_bytes = -int(data.storage_offset()) % 8, 8 * _CHECKSUM_WORDS
    end = first + (len(data) - first) // row_bytes * row_bytes
    if end <= first:
        return [data]
    sums = data[first:end].view(torch.int64).view(-1, _CHECKSUM_WORDS).sum(0)
    return [data[:first], sums.view(torch.uint8), data[end:]]


def switches(model: "PreTrainedModel") -> list[object]:
    """Returns what changes the cache while the weights stay: PEFT's adapters, and autocast."""
    kind = model.device.type
    adapted = [module for module in model.modules() if hasattr(module, "merged_adapters")]
    adapters = [repr([getattr(each, name, None) for name in _ADAPTER_STATE]) for each in adapted]
    return [adapters, torch.is_autocast_enabled(kind) and str(torch.get_autocast_dtype(kind))]


def adapter_settings(model: "PreTrainedModel") -> list[str]:
    """Returns the configs of the adapters that the weights and `switches` do not describe."""
    found = []
    variants = [v for each in model.modules() for v in vars(each).get("lora_variant", {}).values()]
    has_variant = any(not type(variant).__name__.startswith("Dora") for variant in variants)
    for name, config in sorted(adapter_configs(model).items()):
        if has_variant or config.peft_type not in _DESCRIBED_METHODS:
            settings = {k: v for k, v in config.to_dict().items() if k not in _IGNORED_IN_ADAPTER}
            found.append(json.dumps([name, settings], sort_keys=True, default=_as_json))
    return found


def adapter_configs(model: "PreTrainedModel") -> dict[str, "PeftConfig"]:
    """Returns the config of each of the model's PEFT adapters, by its name."""
    configs = getattr(model, "peft_config", {})
    return configs if isinstance(configs, dict) else {}


def attributes(model: Module) -> object:
    """Returns what the modules hold besides weights: settings, methods, and what calls left."""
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
                    tensors.extend(_plain_tensors(value))
                else:
                    plain.append(value)
    return plain, checksum(tensors)


def _leaves(held: object, depth: int) -> Iterator[object]:
    """Yields the tensors, scalars and functions within containers and plain records."""
    if isinstance(held, (Tensor, *_SCALARS)) or callable(held):
        yield held
    elif isinstance(held, SimpleNamespace | Namespace) or is_dataclass(held):
        yield from _leaves(getattr(held, "__dict__", None), depth)
    elif depth and isinstance(held, dict | list | tuple | set | frozenset):
        members = [*held, *held.values()] if isinstance(held, dict) else held
        for inner in members:
            yield from _leaves(inner, depth - 1)


def _weights(model: Module) -> Iterator[tuple[str, Tensor]]:
    """Yields the parameters and buffers, in the order of their names."""
    tensors = dict(chain(model.state_dict().items(), model.named_buffers(), _initial_rope(model)))
    for name in sorted(tensors):
        for tensor in _plain_tensors(tensors[name]):
            yield name, tensor


def _initial_rope(model: Module) -> Iterator[tuple[str, Tensor]]:
    """Yields the buffers of a RoPE that follows each call's length, as they were at the start."""
    for path, module in model.named_modules():
        kinds = str(vars(module).get("rope_type"))  # one, or one for each type of layer
        if "dynamic" in kinds or "longrope" in kinds:
            for name, buffer in module.named_buffers(path, recurse=False, remove_duplicate=False):
                if name.endswith("original_inv_freq"):
                    yield name, buffer
                    yield name.removesuffix("original_inv_freq") + "inv_freq", buffer


def _plain_tensors(value: object) -> Iterator[Tensor]:
    """Yields a tensor, or the plain tensors that a quantised weight is a wrapper around."""
    if hasattr(value, "__tensor_flatten__"):
        for name in value.__tensor_flatten__()[0]:
            yield from _plain_tensors(getattr(value, name))
    elif isinstance(value, Tensor):
        yield value


def _bytes(tensor: Tensor) -> Tensor:
    return dense_elements(tensor).view(torch.uint8)


def config_text(config: "PreTrainedConfig", ignored: Collection[str]) -> str:
    """Returns a config as canonical JSON, without the `ignored` fields at any depth."""

    def stripped(value: object) -> object:
        if not isinstance(value, dict):
            return value
        return {str(k): stripped(v) for k, v in value.items() if k not in ignored}

    return json.dumps(stripped(config.to_dict()), sort_keys=True, default=str)


def _as_json(value: object) -> object:
    """Sorts a set, whose order differs between processes, and turns anything else into text."""
    return sorted(map(str, value)) if isinstance(value, set) else str(value)
