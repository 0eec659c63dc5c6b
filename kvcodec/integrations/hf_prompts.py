"""Reads the prompts from a call's arguments, and refuses a call that no stored prefix can serve."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from kvcodec.errors import KVCodecError, brief
from kvcodec.integrations import hf
from kvcodec.integrations.hf_calls import CACHE_ARGUMENTS, UNSUPPORTED, empty_cache, settings_of

if TYPE_CHECKING:
    from transformers import Cache, PreTrainedModel

    from kvcodec.integrations.hf_attention import QuantizedModelCache

# These arguments of `generate`, which are not in its config, leave the prompt's cache alone.
_SAFE_ARGUMENTS = {"attention_mask", "generation_config", "logits_processor", "stopping_criteria"}
_SAFE_ARGUMENTS |= {"prefix_allowed_tokens_fn", "streamer", "tokenizer", "synced_gpus"}
_SAFE_ARGUMENTS |= {"negative_prompt_ids", "negative_prompt_attention_mask"}
# These do so with the value that `generate` would take without them.
_DEFAULTS = {"logits_to_keep": 1, "trust_remote_code": False}
# A tokenizer may add these to its output, and no model reads them.
_BOOKKEEPING = {"length", "offset_mapping", "special_tokens_mask", "overflow_to_sample_mapping"}
_BOOKKEEPING |= {"overflowing_tokens", "num_truncated_tokens"}


class BypassError(Exception):
    """The store cannot serve a call. The text completes "the store is not used with ..."."""


class Prompt(NamedTuple):
    """One row of a batch: its real tokens as `[1, tokens]`, and how much padding precedes them."""

    ids: Tensor
    lead: int

    @property
    def length(self) -> int:
        return self.ids.shape[1]


@dataclass(frozen=True)
class Call:
    """A call that stored prefixes may serve. A column is a token's index in its padded row.

    Attributes:
        ids, mask: `[batch, width]`, with the padding.
        arguments: the others that `generate` is to get.
        settings: those, on top of the generation configs.
        chunk: the most tokens of one forward pass, if the caller has set `prefill_chunk_size`.
        quantized, dynamic: the caller's empty cache, if there is one of that kind.
    """

    ids: Tensor
    mask: Tensor
    prompts: list[Prompt]
    arguments: dict[str, Any]
    settings: dict[str, Any]
    chunk: int | None
    quantized: QuantizedModelCache | None
    dynamic: Cache | None

    @property
    def width(self) -> int:
        return self.ids.shape[1]

    @property
    def copies(self) -> int:
        """How many sequences `generate` makes of each prompt."""
        return max(self.settings.get(name) or 1 for name in ("num_beams", "num_return_sequences"))

    @property
    def is_padded(self) -> bool:
        return any(prompt.length < self.width for prompt in self.prompts)

    @property
    def is_batch(self) -> bool:
        """Whether the call is anything other than one prompt without padding."""
        return len(self.prompts) > 1 or self.is_padded

    def is_right_padded(self, prompt: Prompt) -> bool:
        return prompt.lead + prompt.length < self.width


def named(input_ids: object, more: tuple[object, ...], keywords: dict[str, Any]) -> dict[str, Any]:
    """Returns all of `generate`'s arguments by name, with the prompt as `inputs`."""
    keywords = dict(keywords)
    if input_ids is None or keywords.get("inputs") is None:
        inputs = keywords.pop("inputs", None)
        input_ids = inputs if input_ids is None else input_ids
    signature = inspect.signature(hf.import_transformers().GenerationMixin.generate)
    given = signature.bind(None, input_ids, *more, **keywords).arguments
    others = given.pop("kwargs", {})
    del given["self"]
    return given | others


def call_with(generate: Callable[..., object], arguments: dict[str, Any]) -> object:
    """Calls a `generate` with what `named` gave. Models name its first parameter differently."""
    others = dict(arguments)
    ids = others.pop("inputs")
    return generate(**others) if ids is None else generate(ids, **others)


def read_call(model: PreTrainedModel, arguments: dict[str, Any]) -> Call:
    """Reads `generate`'s arguments, as `named` gives them. Raises `BypassError`."""
    arguments = dict(arguments)
    ids, mask = arguments.pop("inputs"), arguments.pop("attention_mask", None)
    types = arguments.get("mm_token_type_ids")
    if isinstance(types, Tensor) and not types.any():  # A processor marks plain text so.
        del arguments["mm_token_type_ids"]
    quantized, dynamic = _take_quantized(arguments), _take_dynamic(model, arguments)
    settings = settings_of(model, arguments)
    # Both names mean the default cache, but `generate` refuses "dynamic" beside a caller's.
    has_cache = quantized is not None or dynamic is not None
    if settings.get("cache_implementation") in (["hybrid"] if has_cache else ["hybrid", "dynamic"]):
        settings["cache_implementation"] = None
    known = _SAFE_ARGUMENTS | vars(model.generation_config).keys()
    for name, default in _DEFAULTS.items():
        if isinstance(value := arguments.get(name), int) and value == default:
            known.add(name)
    unknown = [name for name in arguments.keys() - known if arguments[name] is not None]
    if refused := sorted(unknown) + [name for name in UNSUPPORTED if settings.get(name)]:
        raise BypassError(refused[0])
    if settings.get("use_cache") is False:
        raise BypassError("use_cache=False")
    chunk = settings.get("prefill_chunk_size")
    if chunk is not None and not (isinstance(chunk, int) and chunk > 0):
        raise BypassError(f"prefill_chunk_size={brief(chunk)}")
    if not isinstance(ids, Tensor) or ids.ndim != 2 or not ids.numel():
        raise BypassError("no prompt, or one that is not a tensor [batch, tokens]")
    mask = _inferred_mask(ids, settings) if mask is None else mask
    if not isinstance(mask, Tensor) or mask.shape != ids.shape or (mask != mask.bool()).any():
        raise BypassError("an attention_mask that is not a 0 or a 1 for each token")
    prompts = []
    for row, real in zip(ids, mask.cpu(), strict=True):
        columns = real.nonzero().flatten()
        if not len(columns) or columns[-1] - columns[0] >= len(columns):
            raise BypassError("padding inside a prompt, or a row that is all padding")
        lead = int(columns[0])
        prompts.append(Prompt(row[None, lead : lead + len(columns)], lead))
    return Call(ids, mask, prompts, arguments, settings, chunk, quantized, dynamic)


def read_prefill(
    model: PreTrainedModel, given: object, mask: object, arguments: dict[str, Any]
) -> list[Call]:
    """Returns a call for each prompt of a `prefill`, as if it had come alone and unpadded."""
    given = arguments.get("inputs") if given is None else given
    arguments = unpacked(model, arguments | {"inputs": given, "attention_mask": mask})
    # Nothing is generated, so the model's own way of generating is no obstacle.
    arguments = dict.fromkeys([*UNSUPPORTED, "use_cache"]) | arguments
    return [read_call(model, each) for each in one_by_one(model, arguments)]


def unpacked(model: PreTrainedModel, arguments: dict[str, Any]) -> dict[str, Any]:
    """Spreads a tokenizer's output that is given as `inputs`, and drops what no module reads."""
    if isinstance(encoding := arguments["inputs"], Mapping):
        arguments = arguments | {k: v for k, v in encoding.items() if arguments.get(k) is None}
        arguments["inputs"] = arguments.pop("input_ids", None)
    ignored = set(_BOOKKEEPING)
    if "token_type_ids" in arguments:  # GPT-2 embeds even zeros, and PaliGemma masks by them.
        forwards = {type(module).forward for module in model.modules()}
        if not any("token_type_ids" in inspect.signature(each).parameters for each in forwards):
            ignored.add("token_type_ids")
    return {name: value for name, value in arguments.items() if name not in ignored}


def one_by_one(model: PreTrainedModel, arguments: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns `generate`'s arguments for each prompt alone. The prompts may be lists."""
    arguments, mask = dict(arguments), arguments.get("attention_mask")
    if (types := arguments.get("mm_token_type_ids")) is not None:
        arguments["mm_token_type_ids"] = torch.cat(_rows("mm_token_type_ids", types))
    rows, settings = _rows("input_ids", arguments["inputs"]), settings_of(model, arguments)
    if mask is None:
        masks = [_without_holes(_inferred_mask(row, settings)) for row in rows]
    else:
        masks = _rows("attention_mask", mask)
    if list(map(len, masks)) != list(map(len, rows)):
        raise KVCodecError("attention_mask must have the shape of input_ids")
    size, calls = model.config.get_text_config(decoder=True).vocab_size, []
    for row, real in zip(rows, masks, strict=True):
        if not len(ids := row[real != 0]):
            raise KVCodecError("a prompt must have at least one token that is not padding")
        if ids.min() < 0 or ids.max() >= size:
            raise KVCodecError(
                f"the model's token ids go from 0 to {size - 1}; check the tokenizer"
            )
        ids = ids[None].to(model.device)
        calls.append(arguments | {"inputs": ids, "attention_mask": torch.ones_like(ids)})
    return calls


def special_ids(settings: dict[str, Any], name: str) -> set[int]:
    """Returns the ids of a setting such as `eos_token_id`, which may be one, several or none."""
    ids = settings.get(name)
    return set() if ids is None else set(torch.as_tensor(ids, device="cpu").flatten().tolist())


def _take_quantized(arguments: dict[str, Any]) -> QuantizedModelCache | None:
    """Removes an empty `QuantizedModelCache` from the arguments, and returns it."""
    for name in CACHE_ARGUMENTS:
        if (cache := arguments.get(name)) is not None:
            # Importing it registers an attention function, which other users need not get.
            from kvcodec.integrations.hf_attention import QuantizedModelCache

            if isinstance(cache, QuantizedModelCache) and not cache.quantized:
                return arguments.pop(name)
    return None


def _take_dynamic(model: PreTrainedModel, arguments: dict[str, Any]) -> Cache | None:
    """Removes a `DynamicCache` that is as `generate` would make it, and returns it."""

    def described(layer: object) -> object:
        return type(layer), {k: v for k, v in vars(layer).items() if not isinstance(v, Tensor)}

    transformers = hf.import_transformers()
    for name in CACHE_ARGUMENTS:
        cache: Any = arguments.get(name)
        if type(cache) is transformers.DynamicCache and not cache.offloading:
            stock = empty_cache(model).layers
            # One that was made without a config adds plain layers as the model asks for them.
            layers = cache.layers or [transformers.DynamicLayer()] * len(stock)
            if list(map(described, layers)) == list(map(described, stock)):
                return arguments.pop(name)
    return None


def _inferred_mask(ids: Tensor, settings: dict[str, Any]) -> Tensor:
    """Returns the mask that `generate` infers: the pad token is padding, unless it is an EOS."""
    pads = special_ids(settings, "pad_token_id") - special_ids(settings, "eos_token_id")
    return (ids != pads.pop()).long() if pads else torch.ones_like(ids)


def _without_holes(mask: Tensor) -> Tensor:
    """Returns one row's mask with all tokens real from its first real one to its last."""
    return mask.cumsum(0).bool() & mask.flip(0).cumsum(0).flip(0).bool()


def _rows(name: str, given: Any) -> list[Tensor]:
    """Returns one sequence of integers, or several of any lengths, as tensors on the CPU."""
    try:
        is_nested = torch.as_tensor(given[0]).ndim > 0
        rows = [torch.as_tensor(row, device="cpu") for row in (given if is_nested else [given])]
    except (TypeError, ValueError, RuntimeError, LookupError):
        rows = []
    takes_floats = name == "attention_mask"
    if not rows or any(
        row.ndim != 1 or (len(row) and row.is_floating_point() and not takes_floats) for row in rows
    ):
        raise KVCodecError(
            f"{name} must be integers in a list, a list of lists, or a tensor with one or two "
            f"axes, not {brief(given)}"
        )
    return [row.long() for row in rows]
