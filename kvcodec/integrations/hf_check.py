"""Finds out by experiment whether a model can continue from a stored prefix.

A short prompt is run whole, and then as a hit would run it: a first part, an unrelated call, and
the rest from a restored cache. For faults that begin at some length, a few tokens are run whole
and in parts after a made-up cache of the caller's length, so nothing long is ever computed.
For a batch, the short prompt's first part is run beside another, and its rest behind padding.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import Module

from kvcodec.cache import KVCache
from kvcodec.integrations import hf, hf_layers
from kvcodec.integrations.hf_batches import PlainBatch, Prefix, stacked
from kvcodec.integrations.hf_calls import cache_in, empty_cache, prefill, restored_cache
from kvcodec.integrations.hf_identity import attributes
from kvcodec.integrations.hf_trials import Rows, Trial, forked_rng, rows_of
from kvcodec.layout import ArrayLayout
from kvcodec.rope import Rope
from kvcodec.rope.layers import each_layer

if TYPE_CHECKING:
    from transformers import PreTrainedModel
    from transformers.utils import ModelOutput

# The short prompt shrinks to fit in a sliding window, but not below the minimum.
_SHORT_TOKENS, _MIN_SHORT_TOKENS = 16, 6
_TAIL_TOKENS = 8  # this many real tokens follow the made-up cache
_MIN_PADDING = 3  # tokens, in the experiment for padded batches
_MAX_REAL_TOKENS = 512  # a cache that cannot be made up is computed, with at most so many
_RECHECK_GROWTH = 1.25  # a prompt this many times as long as any that passed is checked
# Rounding can send a token to another expert. A real fault shows with every prompt.
_TRIALS = 3
_MAX_IDENTITIES = 64  # findings are kept for this many; one that is forgotten is checked again
_MAX_SAVED_BUFFER = 1 << 16  # elements; larger buffers are tables or quantised weights

_NOT_CAUSAL = "a model whose prefill in two parts differs from the whole"
_TOO_LONG = "a prompt so long that this model's prefill in two parts differs from the whole"
_CHANGED = "a model that has changed in more than its weights, config and adapters"
_NO_BATCHES = "a batch, in a model that computes a prompt otherwise in a batch than alone"
_NO_PADDING = "padding, in a model that computes a prompt otherwise with padding than without"


@dataclass
class _BatchFindings:
    """What is known of the batches with padding, or of those without."""

    widest_passed: int = 0
    narrowest_failed: float = math.inf
    obstacle: str | None = None


@dataclass
class _Findings:
    """What is known of the model under one identity, while its attributes stay the same."""

    reference: Rows | None = None  # the short prompt's rows, when the model first passed
    attributes: object = None
    keeps_answers: bool = True
    longest_passed: int = 0  # this and the next are lengths of prompts
    shortest_failed: float = math.inf
    obstacle: str | None = None  # for prompts from `shortest_failed` on
    batches: dict[bool, _BatchFindings] = field(default_factory=dict)  # by whether they are padded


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
            found.keeps_answers, found.batches = True, {}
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

    def batch_obstacle(self, identity: str, width: int, *, is_padded: bool) -> str | None:
        """Returns why a batch's rows cannot share entries with lone prompts. Follows `obstacle`."""
        found = self._findings_of(identity).batches.setdefault(is_padded, _BatchFindings())
        width = width if is_padded else 1  # Only the padding's length can matter.
        if _RECHECK_GROWTH * found.widest_passed < width < found.narrowest_failed:
            padding = max(width - self._short_length, _MIN_PADDING) if is_padded else 0
            if obstacle := self._run(partial(self._check_batch, padding)):
                found.narrowest_failed, found.obstacle = width, obstacle
            else:
                found.widest_passed = width
        return found.obstacle if width >= found.narrowest_failed else None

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
            trials.append(Trial(model, partial(prefill, model, ids, None), tokens))
            with forked_rng(model):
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
                parts = rows_of(model, prefill(model, ids, restored_cache(model, stored)), tokens)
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
            trial = Trial(model, partial(run, ids), tail)
            with forked_rng(model):
                parts = rows_of(model, run(ids, in_parts=True), tail)
            if not (obstacle := trial.fault(parts, _TOO_LONG)):
                break
        return obstacle

    def _check_batch(self, padding: int) -> str | None:
        """Compares the short prompt alone with hits that come out of a batch, and go into one."""
        model, tokens, half = self._model, self._short_length, self._short_length // 2
        fault, lead = _NO_PADDING if padding else _NO_BATCHES, min(padding, _MIN_PADDING)

        def padded(ids: Tensor, lead: int) -> Tensor:
            return torch.nn.functional.pad(ids, (lead, 0))

        for seed in range(_TRIALS):
            ids, other = _prompt(model, tokens, seed), _prompt(model, lead + half, seed + _TRIALS)
            trial = Trial(model, partial(prefill, model, ids, None), tokens)
            with forked_rng(model):
                both = torch.cat([padded(ids[:, :half], lead), other])
                mask = torch.ones_like(both)
                mask[0, :lead] = 0
                batch = PlainBatch(model, None, leads=[lead, 0])
                with batch.recorded():
                    decode_last = self.keeps_answers
                    batch.follow(
                        prefill(model, both, batch.past, mask=mask, decode_last=decode_last)
                    )
                (row,) = batch.rows([0])
                if padding and not all(map(hf_layers.is_recurrent, row.states)):
                    return "padding, in a model that compresses groups of tokens"
                runs = [prefill(model, ids, restored_cache(model, row))]
                if padding:
                    past = restored_cache(model, stacked([Prefix(row, padding)], padding + half))
                    mask = padded(torch.ones_like(ids), padding)
                    runs.append(prefill(model, padded(ids, padding), past, mask=mask))
            faults = (trial.fault(rows_of(model, run, tokens), fault) for run in runs)
            if not (obstacle := next(filter(None, faults), None)):
                break
        return obstacle

    def _cache_of(self, tokens: int) -> KVCache[Tensor]:
        model = self._model
        with forked_rng(model):
            past = cache_in(prefill(model, _prompt(model, tokens, 0), None))
        return hf.from_transformers(past, model.config)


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
