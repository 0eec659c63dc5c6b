"""Finds out by experiment whether a model can continue from a stored prefix.

A short prompt is run whole, and then as a hit would run it: a first part, an unrelated call, and
the rest from a restored cache. For faults that begin at some length, a few tokens are run whole
and in parts after a made-up cache of the caller's length, so nothing long is ever computed.

The caches and logits must agree as far as rounding lets them. How far that is differs widely
between models, so it is measured too, by moving every embedding by one rounding error.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import Module

from kvcodec.cache import KVCache
from kvcodec.integrations import hf, hf_layers
from kvcodec.integrations.hf_calls import cache_in, empty_cache, prefill, restored_cache
from kvcodec.integrations.hf_identity import attributes
from kvcodec.layout import ArrayLayout
from kvcodec.rope import Rope
from kvcodec.rope.layers import each_layer

if TYPE_CHECKING:
    from transformers import PreTrainedModel
    from transformers.utils import ModelOutput

# The short prompt shrinks to fit in a sliding window, but not below the minimum.
_SHORT_TOKENS, _MIN_SHORT_TOKENS = 16, 6
_TAIL_TOKENS = 8  # this many real tokens follow the made-up cache
_MAX_REAL_TOKENS = 512  # a cache that cannot be made up is computed, with at most so many
_RECHECK_GROWTH = 1.25  # a prompt this many times as long as any that passed is checked
# Rounding can send a token to another expert. A real fault shows with every prompt.
_TRIALS = 3
# Differences up to this many times the measured effect of a rounding error count as rounding.
_NOISE_FACTOR = 4
_NEGLIGIBLE = 1e-4  # as a share of a row's usual norm; most f32 models differ by about 1e-6
_MIN_EPSILON = 2**-20  # eight times f32's, since one ulp is mostly rounded away in the next sum
_MASKED_LOGIT = 1e15  # a logit at least this large in magnitude stands for a forbidden token
_MAX_IDENTITIES = 64  # findings are kept for this many; one that is forgotten is checked again
_MAX_SAVED_BUFFER = 1 << 16  # elements; larger buffers are tables or quantised weights

_UNREPEATABLE = "a model whose cache depends on earlier calls, or on chance"
_NOT_CAUSAL = "a model whose prefill in two parts differs from the whole"
_TOO_LONG = "a prompt so long that this model's prefill in two parts differs from the whole"
_CHANGED = "a model that has changed in more than its weights, config and adapters"

# What two runs are compared by: each layer's keys and values, the recurrent states, and the last
# logits, each as `[tokens, channels]`.
Rows = list[Tensor]


@dataclass
class _Findings:
    """What is known of the model under one identity, while its attributes stay the same."""

    reference: Rows | None = None  # the short prompt's rows, when the model first passed
    attributes: object = None
    keeps_answers: bool = True
    longest_passed: int = 0  # this and the next are lengths of prompts
    shortest_failed: float = math.inf
    obstacle: str | None = None  # for prompts from `shortest_failed` on


class PrefixCheck:
    """Runs the experiments once for each identity, and again if the modules' attributes change.

    An identity is the caller's name for one state of the weights and adapters. The attributes
    change when someone sets them, and when another call leaves something behind, as an image does
    in Qwen2-VL. The experiment tells the two apart, and its prefill clears the latter.

    Attributes:
        windows: the sizes of the model's sliding windows, if it has any.
        has_states, has_exact_rows: what the model's cache holds, once `obstacle` has found none.
        keeps_answers: from then on too, whether a decoding step leaves the cache that a prefill
            would. If not, only prefills of two tokens or more may be stored or continued.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        layers = hf.attention_layers(empty_cache(model)).values()
        self.windows = sorted({size for size in map(hf_layers.window_of, layers) if size})
        self.has_attention = bool(layers)
        self.has_states = self.has_exact_rows = False
        self.keeps_answers = True
        self._short_length = max(min([_SHORT_TOKENS, *self.windows]), _MIN_SHORT_TOKENS)
        # This gives each identity its own `_Findings`, which the methods below fill in.
        self._findings_of = lru_cache(_MAX_IDENTITIES)(lambda identity: _Findings())

    def obstacle(self, identity: str, tokens: int) -> str | None:
        """Returns why no prefix can serve a prompt this long, or None. It may run the model."""
        found = self._findings_of(identity)
        if found.attributes != attributes(self._model):
            found.keeps_answers = True
            found.obstacle = self._run(partial(self._check_short_prompt, found))
            if found.obstacle == _NOT_CAUSAL and self.has_states:
                # Some models' decoding steps are not quite their prefill's recurrence.
                found.keeps_answers = False
                found.obstacle = self._run(partial(self._check_short_prompt, found))
            found.attributes, found.longest_passed = None, self._short_length
            found.shortest_failed = 0 if found.obstacle else math.inf

        self.keeps_answers = found.keeps_answers
        is_longer = tokens > _RECHECK_GROWTH * found.longest_passed
        is_longer |= any(found.longest_passed <= window < tokens for window in self.windows)
        if is_longer and tokens < found.shortest_failed:
            if obstacle := self._run(partial(self._check_length, tokens)):
                found.shortest_failed, found.obstacle = tokens, obstacle
            else:
                found.longest_passed = tokens
        return found.obstacle if tokens >= found.shortest_failed else None

    def note_call(self, identity: str) -> None:
        """Records the attributes as a text prompt has left them, so they cause no new check."""
        self._findings_of(identity).attributes = attributes(self._model)

    def _run(self, experiment: Callable[[], str | None]) -> str | None:
        """Returns the obstacle that an experiment finds. An exception in it counts as one."""
        # A model that passes does not depend on earlier calls. One that fails may, so its state is
        # put back. Doing that always would undo the set-up that some layers do on their first call.
        restore = _snapshot(self._model)
        try:
            obstacle = experiment()
        except torch.OutOfMemoryError:
            raise  # it says nothing about the model
        except Exception as error:
            cause = str(error).partition("\n")[0]
            obstacle = f"a model that cannot go on from a cache ({type(error).__name__}: {cause})"
        if obstacle:
            restore()
        return obstacle

    def _check_short_prompt(self, findings: _Findings) -> str | None:
        """Compares a short prompt with a hit on its first half, and with what it gave before."""
        model, tokens = self._model, self._short_length
        trials = []
        for seed in range(_TRIALS):
            ids = _prompt(model, tokens, seed)
            trials.append(_Trial(model, partial(prefill, model, ids, None), tokens))
            with _forked_rng(model):
                start = prefill(
                    model,
                    ids[:, : tokens // 2],
                    empty_cache(model),
                    decode_last=findings.keeps_answers,
                )
                stored = hf.from_transformers(cache_in(start), model.config)
                self.has_states, self.has_exact_rows = bool(stored.states), bool(stored.exact_rows)
                if stored.tokens > tokens // 2:
                    return "a model that adds tokens of its own to the cache"
                prefill(model, ids[:, -3:], None)  # an unrelated call, as may come before a hit
                parts = _rows(model, prefill(model, ids, restored_cache(model, stored)), tokens)
            if not (obstacle := trials[-1].fault(parts, _NOT_CAUSAL)):
                findings.reference = findings.reference or trials[0].whole
                return trials[0].fault(findings.reference, _CHANGED, over_tokens=torch.median)
        return obstacle

    def _check_length(self, tokens: int) -> str | None:
        """Compares the end of a prompt of this length, run at once and in two parts."""
        model = self._model
        tail = min(_TAIL_TOKENS, tokens - 1)
        ropes = [Rope.from_config(model.config, tokens=n) for n in (tokens - tail, tokens)]
        if ropes[0] != ropes[1]:  # no hit spans a change of RoPE, so neither may the experiment
            tokens += tail
        start = _made_up_cache(self._cache_of(self._short_length), tokens - tail)
        if start is None:
            tokens = min(tokens, _MAX_REAL_TOKENS)
            start = self._cache_of(tokens - tail)

        def run(ids: Tensor, *, in_parts: bool = False) -> ModelOutput:
            past = restored_cache(model, start)
            if in_parts and not self.keeps_answers:
                return prefill(model, ids, cache_in(prefill(model, ids[:, : -tail // 2], past)))
            return prefill(model, ids, past, decode_last=in_parts)

        for seed in range(_TRIALS):
            ids = _prompt(model, tokens, seed)
            trial = _Trial(model, partial(run, ids), tail)
            with _forked_rng(model):
                parts = _rows(model, run(ids, in_parts=True), tail)
            if not (obstacle := trial.fault(parts, _TOO_LONG)):
                break
        return obstacle

    def _cache_of(self, tokens: int) -> KVCache[Tensor]:
        model = self._model
        with _forked_rng(model):
            past = cache_in(prefill(model, _prompt(model, tokens, 0), None))
        return hf.from_transformers(past, model.config)


class _Trial:
    """Runs a prompt whole with `call`, and compares other runs with it on the `last` tokens."""

    def __init__(self, model: PreTrainedModel, call: Callable[[], ModelOutput], last: int) -> None:
        self._model, self._call, self._last = model, call, last
        self.whole = self._run()

    def fault(
        self, other: Rows, obstacle: str, over_tokens: Callable[[Tensor], Tensor] = torch.max
    ) -> str | None:
        """Returns `obstacle` if `other` differs from the whole run by more than rounding."""
        epsilon = _epsilon(self._model)
        floor = max(_NEGLIGIBLE, 2 * epsilon)
        differences = self._distances(other, over_tokens)
        if max(differences) <= floor:
            return None
        # Without this, a drift from one call to the next would be measured as rounding.
        if max(self._distances(self._run(), torch.median)) > 2 * floor:
            return _UNREPEATABLE
        with _nudged_embeddings(self._model, epsilon):
            noises = self._distances(self._run(), torch.max)
        pairs = zip(differences, noises, strict=True)
        differs = any(difference > max(floor, _NOISE_FACTOR * noise) for difference, noise in pairs)
        return obstacle if differs else None

    def _run(self) -> Rows:
        with _forked_rng(self._model):
            return _rows(self._model, self._call(), self._last)

    def _distances(self, other: Rows, over_tokens: Callable[[Tensor], Tensor]) -> list[float]:
        """Returns each array's distance from the whole run's, relative to its rows' mean norm."""
        if [x.shape for x in other] != [x.shape for x in self.whole]:
            return [math.inf] * len(self.whole)
        return [
            float(over_tokens((x - y).norm(dim=1)) / x.norm(dim=1).mean().clamp(min=1e-30))
            for x, y in zip(self.whole, other, strict=True)
        ]


def _rows(model: PreTrainedModel, output: ModelOutput, last: int) -> Rows:
    """Returns the last tokens' rows, in f32 on the CPU. Masked logits and NaN count as zero."""
    cache = hf.from_transformers(cache_in(output), model.config)
    arrays = [cache.array(array)[0, :, -last:] for array in cache.layout().arrays]
    # A state that is lost may sway the next few tokens too little to show in them.
    states = [x.reshape(1, -1) for name, x in cache.states.items() if hf_layers.is_recurrent(name)]
    rows = [*(x.transpose(0, 1).flatten(1) for x in arrays), *states, output.logits[-1]]
    rows = [x.to("cpu", torch.float32) for x in rows]
    return [x.where(x.abs() < _MASKED_LOGIT, 0) for x in rows]


def _prompt(model: PreTrainedModel, tokens: int, seed: int) -> Tensor:
    """Returns random tokens, away from both ends of the vocabulary, where the special ones are."""
    size = model.config.get_text_config(decoder=True).vocab_size
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(size // 4, 3 * size // 4, (1, tokens), generator=generator, device="cpu")
    return ids.to(model.device)


def _made_up_cache(sample: KVCache[Tensor], end: int) -> KVCache[Tensor] | None:
    """Makes up a cache for the positions before `end`, without running the model on them.

    It repeats the values in the model's real cache `sample`, and has its states. Its keys are
    zeros, so that every row gets the same share of the attention. Returns None if the states'
    shapes depend on the length.
    """
    if not all(map(hf_layers.is_recurrent, sample.states)):
        return None
    windows = each_layer(sample.window, len(sample.keys))
    counts = [min(window - 1, end) if window else end for window in windows]

    def rows(array: ArrayLayout) -> Tensor:
        real, held = sample.array(array), counts[array.layer]
        if array.kind == "keys":
            return real.new_zeros(()).expand(array.form(held).shape)
        values = real[:, :, torch.arange(held, device="cpu") % array.tokens]
        if windows[array.layer]:
            # The oldest row outweighs all others, so a token that wrongly sees it shows that
            # however long the window is. The clamp keeps it within fp16's range.
            values[:, :, :1] = (real[:, :, -1:].float() * held).clamp(-1e4, 1e4)
        return values

    cache = sample.converted(rows)
    cache.start, generator = [end - held for held in counts], torch.Generator().manual_seed(0)
    for name, real in sample.exact_rows.items():  # Equal rows would tie in an indexer's choice.
        noise = torch.randn(len(real), end, real.shape[-1], generator=generator, device="cpu")
        cache.exact_rows[name] = noise.to(real) * real.std()
    return cache


def _epsilon(model: PreTrainedModel) -> float:
    """Measures the machine epsilon of a matrix product, which autocast and TF32 change too."""
    x = torch.linspace(1, 2, 64 * 64, dtype=torch.float32, device=model.device).view(64, 64)
    product = x.to(model.dtype) @ torch.eye(64, dtype=model.dtype, device=model.device)
    return max(2 * float((product - x).abs().max()), _MIN_EPSILON)


def _nudged_embeddings(model: PreTrainedModel, epsilon: float) -> AbstractContextManager[object]:
    """Returns a context in which this thread's embeddings are off by a relative `epsilon`."""
    thread = threading.get_ident()

    def nudge(module: Module, inputs: object, x: Tensor) -> Tensor:
        if threading.get_ident() != thread:
            return x
        generator = torch.Generator().manual_seed(0)
        signs = torch.randint(2, x.shape, generator=generator, device="cpu").to(x.device) * 2 - 1
        return x + x * signs * epsilon

    return model.get_input_embeddings().register_forward_hook(nudge)


def _forked_rng(model: Module) -> AbstractContextManager[None]:
    """Returns a context that puts torch's generators back, so a seeded call samples as before."""
    gpus = {weight.device for weight in model.parameters() if weight.is_cuda}
    return torch.random.fork_rng(devices=gpus, device_type="cuda")


def _snapshot(model: Module) -> Callable[[], None]:
    """Returns a function that puts back the modules' attributes and their small buffers."""
    namespaces = [each for module in model.modules() for each in (vars(module), module._buffers)]
    copies = [dict(each) for each in namespaces]
    small = [x for x in model.buffers() if x.numel() <= _MAX_SAVED_BUFFER and not x.is_meta]
    contents = [buffer.clone() for buffer in small]

    @torch.inference_mode()  # in this mode, even tensors made in it can be written to
    def restore() -> None:
        for namespace, saved in zip(namespaces, copies, strict=True):
            for name in namespace.keys() - saved.keys():
                del namespace[name]
            namespace.update(saved)
        for buffer, content in zip(small, contents, strict=True):
            if not torch.equal(buffer, content):
                buffer.copy_(content)

    return restore
