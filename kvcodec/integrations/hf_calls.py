"""Calls of a model's `generate`: which ones a cached prefix can serve, and how it is handed in."""

import copy
from typing import Any

import torch
from torch import Tensor

from kvcodec.cache import KVCache
from kvcodec.integrations import hf

# Arguments of `generate`, beyond its config's, that leave the prompt's cache alone.
_HARMLESS = {"attention_mask", "generation_config", "logits_processor", "stopping_criteria"}
_HARMLESS |= {"prefix_allowed_tokens_fn", "streamer", "tokenizer", "synced_gpus"}
_HARMLESS |= {"negative_prompt_ids", "negative_prompt_attention_mask"}
# Settings with which `generate` does not just go on from a cache that it is given.
_HARMFUL = ["cache_implementation", "token_healing", "prompt_lookup_num_tokens", "dola_layers"]
_HARMFUL += ["assistant_early_exit", "penalty_alpha", "prefill_chunk_size", "use_mtp"]
_HARMFUL += ["is_assistant", "constraints", "force_words_ids"]
# These ask for a row for every token of the prompt, which a cache does not hold.
_HARMFUL += ["output_attentions", "output_hidden_states"]
# Overrides whatever the model's own generation config asks for, to get plain forward passes.
_PLAIN = dict.fromkeys([*_HARMFUL, "eos_token_id", "stop_strings", "guidance_scale", "max_time"])
_PLAIN |= dict.fromkeys(["min_new_tokens", "forced_eos_token_id", "num_beam_groups"])
_PLAIN |= {"exponential_decay_length_penalty": None, "max_length": None, "min_length": 0}
_PLAIN |= {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "use_cache": True}
_PLAIN |= {"return_dict_in_generate": True, "output_logits": True}


def settings_of(model: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """The call's arguments, over its generation config, over the model's."""
    given = vars(arguments.get("generation_config") or model.generation_config)
    chosen = {name: value for name, value in given.items() if value is not None}
    return vars(model.generation_config) | chosen | arguments


def obstacle_in_call(model: Any, ids: object, arguments: dict[str, Any]) -> str | None:
    """Why a cached prefix cannot serve a call with these arguments."""
    settings = settings_of(model, arguments)
    known = _HARMLESS | vars(model.generation_config).keys()
    unknown = [name for name in arguments.keys() - known if arguments[name] is not None]
    for name in (*sorted(unknown), *filter(settings.get, _HARMFUL)):
        return name
    if settings.get("use_cache") is False:
        return "use_cache=False"
    if not isinstance(ids, Tensor) or ids.ndim != 2 or len(ids) != 1 or not ids.numel():
        return "a batch, or no prompt"
    mask, pad = arguments.get("attention_mask"), settings.get("pad_token_id")
    if mask is None and pad is not None:  # as `generate` infers it
        ends = settings.get("eos_token_id")
        ends = torch.as_tensor(-1 if ends is None else ends, device=ids.device)
        mask = None if pad in ends else ids != pad
    if mask is not None and (mask.shape != ids.shape or not (mask == 1).all()):
        return "padding"
    return None


def generate_from(model: Any, ids: Tensor, past: Any, arguments: dict[str, Any]) -> Any:
    """`generate`'s full output for `ids`, whose first tokens are in `past` unless that is None.

    Go on from `cache_in` the output: Phi-3 replaces the cache that it is given.
    """
    arguments = arguments | {"attention_mask": torch.ones_like(ids)}
    for keyword in ("cache", "past_key_values"):
        arguments.pop(keyword, None)
    if past is not None:
        arguments[_cache_keyword(model)] = past
    if arguments.get("generation_config") and "return_dict_in_generate" not in arguments:
        # transformers warns of a setting that is passed beside a config.
        arguments["generation_config"] = copy.copy(arguments["generation_config"])
        arguments["generation_config"].return_dict_in_generate = True
    else:
        arguments["return_dict_in_generate"] = True
    return model.generate(ids, **arguments)


def prefill(model: Any, ids: Tensor, past: Any, *, decode_last: bool = False) -> Any:
    """Runs the tokens of `ids` that `past` lacks, and gives `generate`'s output.

    It goes through `generate`, where models and PEFT make their positions, masks and prompts.
    With `decode_last`, the last token takes a decoding step of its own, as an answer's would.
    """
    if not decode_last:
        return generate_from(model, ids, past, _PLAIN | {"max_new_tokens": 1})

    def choose_last(_: Tensor, scores: Tensor) -> Tensor:
        return torch.zeros_like(scores).scatter(1, ids[:, -1:].to(scores.device), 1.0)

    steps = {"max_new_tokens": 2, "logits_processor": [choose_last]}
    return generate_from(model, ids[:, :-1], past, _PLAIN | steps)


def cache_in(output: Any) -> Any:
    return output.get("cache", output.get("past_key_values"))


def empty_cache(model: Any) -> Any:
    return hf.import_transformers().DynamicCache(config=model.config)


def restored_cache(model: Any, cache: KVCache) -> Any:
    """For transformers, spread over the devices that the model's layers are on."""
    devices = {
        module.layer_idx: weight.device
        for module in model.modules()
        if hasattr(module, "layer_idx")
        and (weight := next(module.parameters(), None)) is not None
        and not weight.is_meta
    }
    spread = KVCache.assemble(
        cache.layout(), lambda a: cache.array(a).to(devices.get(a.layer, model.device))
    )
    return hf.to_transformers(spread, model.config)


def _cache_keyword(model: Any) -> str:
    """PEFT's wrapper does not name the argument."""
    return hf.cache_keyword(model.get_base_model() if hasattr(model, "get_base_model") else model)
