"""Calls a model's `generate` so that it goes on from a cached prefix."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from kvcodec.cache import KVCache
from kvcodec.integrations import hf, hf_layers

if TYPE_CHECKING:
    from transformers import Cache, PreTrainedModel
    from transformers.utils import ModelOutput

CACHE_ARGUMENTS = ("cache", "past_key_values")  # transformers has used both names
# With these settings, `generate` does not simply continue from a cache that it is given.
UNSUPPORTED = ["cache_implementation", "token_healing", "prompt_lookup_num_tokens", "dola_layers"]
UNSUPPORTED += ["assistant_early_exit", "penalty_alpha", "use_mtp"]
UNSUPPORTED += ["is_assistant", "constraints", "force_words_ids"]
# These ask for a row for every token of the prompt, which a cache does not hold.
UNSUPPORTED += ["output_attentions", "output_hidden_states"]
# These override whatever the model's own generation config asks for, to get plain forward passes.
_PREFILL = dict.fromkeys([*UNSUPPORTED, "eos_token_id", "stop_strings", "guidance_scale"])
_PREFILL |= dict.fromkeys(["max_time", "min_new_tokens", "forced_eos_token_id", "num_beam_groups"])
_PREFILL |= {"exponential_decay_length_penalty": None, "max_length": None, "min_length": 0}
_PREFILL |= {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "use_cache": True}
_PREFILL |= {"return_dict_in_generate": True, "output_logits": True, "prefill_chunk_size": None}


def settings_of(model: PreTrainedModel, arguments: dict[str, Any]) -> dict[str, Any]:
    """Merges the model's generation config, the call's, and the call's arguments. The last wins."""
    given = vars(arguments.get("generation_config") or model.generation_config)
    chosen = {name: value for name, value in given.items() if value is not None}
    return vars(model.generation_config) | chosen | arguments


def generate_from(
    model: PreTrainedModel, ids: Tensor, past: Cache | None, arguments: dict[str, Any]
) -> ModelOutput:
    """Returns `generate`'s full output for `ids`. `past` holds their first tokens, or is None.

    Continue from `cache_in(output)` and not from `past`: Phi-3 replaces the cache that it is given.
    """
    arguments = {k: v for k, v in arguments.items() if k not in CACHE_ARGUMENTS}
    if past is not None:
        # PEFT's wrapper does not name the argument, so its base model has to be asked.
        arguments[hf.cache_keyword(base_of(model))] = past
        _clear_rope_deltas(model, ids)
    overrides: dict[str, object] = {"return_dict_in_generate": True}
    asked = settings_of(model, arguments)
    if asked.get("prefill_chunk_size"):
        overrides["prefill_chunk_size"] = None  # The caller has done the chunks.
    if asked.get("cache_implementation") == "dynamic":
        overrides["cache_implementation"] = None  # `generate` refuses it beside a cache.
    if config := arguments.get("generation_config"):
        # transformers warns of a setting that is passed beside a config.
        config = arguments["generation_config"] = copy.copy(config)
        vars(config).update(overrides)
    settings = settings_of(model, arguments)
    arguments |= {name: value for name, value in overrides.items() if settings[name] != value}
    return model.generate(ids, **arguments)


def _clear_rope_deltas(model: PreTrainedModel, ids: Tensor) -> None:
    """Leaves what a prefill of text would have, in a model that numbers images in its own way.

    Qwen-VL and others add the last prefill's offsets, one for each of its rows, to the positions of
    any call that comes with a cache.
    """
    for module in model.modules():
        if isinstance(deltas := vars(module).get("rope_deltas"), Tensor):
            module.rope_deltas = torch.zeros(len(ids), 1, dtype=deltas.dtype, device=ids.device)


def base_of(model: PreTrainedModel) -> PreTrainedModel:
    """Returns the model inside PEFT's wrapper, or else the model itself."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def prefill(
    model: PreTrainedModel,
    ids: Tensor,
    past: Cache | None,
    *,
    mask: Tensor | None = None,
    decode_last: bool = False,
) -> ModelOutput:
    """Runs the tokens of `ids` that `past` lacks, and returns `generate`'s output.

    It goes through `generate`, where models and PEFT make their positions, masks and prompts.
    With `decode_last`, the last token takes a decoding step of its own, as an answer's would.
    """
    mask = torch.ones_like(ids) if mask is None else mask
    if not decode_last:
        steps: dict[str, Any] = {"max_new_tokens": 1, "attention_mask": mask}
        return generate_from(model, ids, past, _PREFILL | steps)

    def force_last_token(_: Tensor, scores: Tensor) -> Tensor:
        return torch.zeros_like(scores).scatter(1, ids[:, -1:].to(scores.device), 1.0)

    steps = {"max_new_tokens": 2, "logits_processor": [force_last_token]}
    steps["attention_mask"] = mask[:, :-1]
    return generate_from(model, ids[:, :-1], past, _PREFILL | steps)


def cache_in(output: ModelOutput) -> Cache:
    """Returns the cache in `generate`'s output, under either of the names that it has had."""
    return output["cache"] if "cache" in output else output.get("past_key_values")


def empty_cache(model: PreTrainedModel) -> Cache:
    return hf.import_transformers().DynamicCache(config=model.config)


def layer_devices(model: PreTrainedModel) -> dict[int | None, torch.device]:
    """Returns the device of each layer whose weights are not offloaded, by the layer's number."""
    devices = {}
    for module in model.modules():
        weight = next(module.parameters(), None) if hasattr(module, "layer_idx") else None
        if weight is not None and not weight.is_meta:
            devices[module.layer_idx] = weight.device
    return devices


def restored_cache(model: PreTrainedModel, cache: KVCache[Tensor]) -> Cache:
    """Converts a cache for transformers, with each layer on the device of the model's layer."""
    devices = layer_devices(model)
    numbers = list(hf.attention_layers(empty_cache(model))) or [0]

    def place(tensor: Tensor, layer: int | None) -> Tensor:
        return tensor.to(devices.get(layer, model.device))

    placed = cache.converted(lambda array: place(cache.array(array), numbers[array.layer]))
    for named in (placed.states, placed.exact_rows):
        named.update({name: place(x, hf_layers.layer_of(name)) for name, x in named.items()})
    return hf.to_transformers(placed, model.config)
