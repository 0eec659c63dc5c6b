"""Decides which calls of `generate` a cached prefix can serve, and hands the prefix to them."""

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

# These arguments of `generate`, which are not in its config, leave the prompt's cache alone.
_SAFE_ARGUMENTS = {"attention_mask", "generation_config", "logits_processor", "stopping_criteria"}
_SAFE_ARGUMENTS |= {"prefix_allowed_tokens_fn", "streamer", "tokenizer", "synced_gpus"}
_SAFE_ARGUMENTS |= {"negative_prompt_ids", "negative_prompt_attention_mask"}
# With these settings, `generate` does not simply continue from a cache that it is given.
_UNSUPPORTED = ["cache_implementation", "token_healing", "prompt_lookup_num_tokens", "dola_layers"]
_UNSUPPORTED += ["assistant_early_exit", "penalty_alpha", "prefill_chunk_size", "use_mtp"]
_UNSUPPORTED += ["is_assistant", "constraints", "force_words_ids"]
# These ask for a row for every token of the prompt, which a cache does not hold.
_UNSUPPORTED += ["output_attentions", "output_hidden_states"]
# These override whatever the model's own generation config asks for, to get plain forward passes.
_PREFILL = dict.fromkeys([*_UNSUPPORTED, "eos_token_id", "stop_strings", "guidance_scale"])
_PREFILL |= dict.fromkeys(["max_time", "min_new_tokens", "forced_eos_token_id", "num_beam_groups"])
_PREFILL |= {"exponential_decay_length_penalty": None, "max_length": None, "min_length": 0}
_PREFILL |= {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "use_cache": True}
_PREFILL |= {"return_dict_in_generate": True, "output_logits": True}


def settings_of(model: PreTrainedModel, arguments: dict[str, Any]) -> dict[str, Any]:
    """Merges the model's generation config, the call's, and the call's arguments. The last wins."""
    given = vars(arguments.get("generation_config") or model.generation_config)
    chosen = {name: value for name, value in given.items() if value is not None}
    return vars(model.generation_config) | chosen | arguments


def obstacle_in_call(model: PreTrainedModel, ids: object, arguments: dict[str, Any]) -> str | None:
    """Returns why a cached prefix cannot serve a call with these arguments, or None if it can."""
    settings = settings_of(model, arguments)
    known = _SAFE_ARGUMENTS | vars(model.generation_config).keys()
    unknown = [name for name in arguments.keys() - known if arguments[name] is not None]
    if refused := sorted(unknown) + [name for name in _UNSUPPORTED if settings.get(name)]:
        return refused[0]
    if settings.get("use_cache") is False:
        return "use_cache=False"
    if not isinstance(ids, Tensor) or ids.ndim != 2 or len(ids) != 1 or not ids.numel():
        return "a batch, or no prompt"
    mask, pad = arguments.get("attention_mask"), settings.get("pad_token_id")
    if mask is None and pad is not None:  # `generate` would infer a mask like this
        ends = settings.get("eos_token_id")
        ends = torch.as_tensor(-1 if ends is None else ends, device=ids.device)
        mask = None if pad in ends else ids != pad
    if mask is not None and (mask.shape != ids.shape or not (mask == 1).all()):
        return "padding"
    return None


def generate_from(
    model: PreTrainedModel, ids: Tensor, past: Cache | None, arguments: dict[str, Any]
) -> ModelOutput:
    """Returns `generate`'s full output for `ids`. `past` holds their first tokens, or is None.

    Continue from `cache_in(output)` and not from `past`: Phi-3 replaces the cache that it is given.
    """
    arguments = {k: v for k, v in arguments.items() if k not in ("cache", "past_key_values")}
    arguments["attention_mask"] = torch.ones_like(ids)
    if past is not None:
        # PEFT's wrapper does not name the argument, so its base model has to be asked.
        base = model.get_base_model() if hasattr(model, "get_base_model") else model
        arguments[hf.cache_keyword(base)] = past
    if arguments.get("generation_config") and "return_dict_in_generate" not in arguments:
        # transformers warns of a setting that is passed beside a config.
        arguments["generation_config"] = copy.copy(arguments["generation_config"])
        arguments["generation_config"].return_dict_in_generate = True
    else:
        arguments["return_dict_in_generate"] = True
    return model.generate(ids, **arguments)


def prefill(
    model: PreTrainedModel, ids: Tensor, past: Cache | None, *, decode_last: bool = False
) -> ModelOutput:
    """Runs the tokens of `ids` that `past` lacks, and returns `generate`'s output.

    It goes through `generate`, where models and PEFT make their positions, masks and prompts.
    With `decode_last`, the last token takes a decoding step of its own, as an answer's would.
    """
    if not decode_last:
        return generate_from(model, ids, past, _PREFILL | {"max_new_tokens": 1})

    def force_last_token(_: Tensor, scores: Tensor) -> Tensor:
        return torch.zeros_like(scores).scatter(1, ids[:, -1:].to(scores.device), 1.0)

    steps = {"max_new_tokens": 2, "logits_processor": [force_last_token]}
    return generate_from(model, ids[:, :-1], past, _PREFILL | steps)


def cache_in(output: ModelOutput) -> Cache:
    """Returns the cache in `generate`'s output, under either of the names that it has had."""
    return output["cache"] if "cache" in output else output.get("past_key_values")


def empty_cache(model: PreTrainedModel) -> Cache:
    return hf.import_transformers().DynamicCache(config=model.config)


def restored_cache(model: PreTrainedModel, cache: KVCache[Tensor]) -> Cache:
    """Converts a cache for transformers, with each layer on the device of the model's layer."""
    devices = {}
    for module in model.modules():
        weight = next(module.parameters(), None) if hasattr(module, "layer_idx") else None
        if weight is not None and not weight.is_meta:
            devices[module.layer_idx] = weight.device
    numbers = list(hf.attention_layers(empty_cache(model))) or [0]

    def place(tensor: Tensor, layer: int | None) -> Tensor:
        return tensor.to(devices.get(layer, model.device))

    placed = cache.converted(lambda array: place(cache.array(array), numbers[array.layer]))
    for named in (placed.states, placed.exact_rows):
        named.update({name: place(x, hf_layers.layer_of(name)) for name, x in named.items()})
    return hf.to_transformers(placed, model.config)


def repeated(model: PreTrainedModel, past: Cache, copies: int) -> Cache:
    """Returns a batch of copies of one sequence's cache. Not every kind of layer can make that."""
    cache = hf.from_transformers(past, model.config)
    batch = cache.converted(lambda array: cache.array(array).repeat_interleave(copies, 0))
    for named in (batch.states, batch.exact_rows):
        named.update({name: x.repeat_interleave(copies, 0) for name, x in named.items()})
    return hf.to_transformers(batch, model.config)
