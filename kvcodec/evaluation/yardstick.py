"""Measures how far a model's predictions move when the cache of their context is replaced.

A text window is a context and a continuation. The context's cache, in bf16, is the reference. The
continuation is fed on top of it, and on top of what each method makes of it.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import zip_longest
from statistics import fmean
from typing import Any, NamedTuple

import torch

from kvcodec.cache import KVCache
from kvcodec.codec import compress, decompress
from kvcodec.coding.options import CodingOptions
from kvcodec.errors import KVCodecError
from kvcodec.evaluation.baselines import BASELINES
from kvcodec.evaluation.model import Model, keys_and_values_of, map_arrays

# A method takes a cache through a format, and returns what comes back and the bits per value.
Method = Callable[[KVCache[torch.Tensor]], tuple[KVCache[torch.Tensor], float]]
# Texts are cut to this many characters for each token wanted, so a huge one is not tokenised whole.
MAX_CHARACTERS_PER_TOKEN = 20


class Score(NamedTuple):
    """One method's results on a text window, or their means over several."""

    method: str
    bits_per_value: float
    kl: float  # the mean divergence from the reference's predictions, in nats
    top1: float  # the share of tokens at which both predict the same likeliest token

    @property
    def ratio(self) -> float:
        """The number of times that it is smaller than bf16."""
        return 16 / self.bits_per_value


def fixed_width(name: str) -> Method:
    """Returns the method for one of the `BASELINES`."""
    bits, round_trip = BASELINES[name]
    return lambda cache: (map_arrays(lambda x: round_trip(x).bfloat16(), cache), bits)


def compressed(**keywords: Any) -> Method:
    """Returns the method that compresses with these fields of `CodingOptions`."""
    options = CodingOptions(**keywords)

    def method(cache: KVCache[torch.Tensor]) -> tuple[KVCache[torch.Tensor], float]:
        data = compress(keys_and_values_of(cache), options)
        back = decompress(data, device=cache.keys[0].device, profile=options.profile)
        return cache.converted(back.array), 8 * len(data) / cache.layout().size

    return method


def windows_of(model: Model, texts: list[str], tokens: int, count: int) -> list[torch.Tensor]:
    """Cuts up to `count` text windows that do not overlap, taking one from each text in turn."""
    limit = MAX_CHARACTERS_PER_TOKEN * tokens * count
    rounds = zip_longest(*(model.tokens(text[:limit]).split(tokens, 1) for text in texts))
    found = [ids for each in rounds for ids in each if ids is not None and ids.shape[1] == tokens]
    if not found:
        raise KVCodecError(f"no text has the {tokens} tokens of a window; give a longer one")
    return found[:count]


def divergence(expected: torch.Tensor, got: torch.Tensor) -> float:
    """Returns the mean KL divergence between two `[tokens, vocabulary]` log-probabilities."""
    return (expected.exp() * (expected - got)).where(expected.isfinite(), 0).sum(-1).mean().item()


@torch.no_grad()
def score_window(
    model: Model, ids: torch.Tensor, context: int, methods: Mapping[str, Method]
) -> Iterator[Score]:
    """Yields each method's score on one text window, whose context is its first tokens."""
    cache, continuation = model.prefill(ids[:, :context]), ids[:, context:]
    expected = model.logits(continuation, cache).log_softmax(-1)
    for name, method in methods.items():
        restored, bits = method(cache)
        got = model.logits(continuation, restored).log_softmax(-1)
        del restored  # A long cache is large, and the next method is about to make another.
        top1 = (got.argmax(-1) == expected.argmax(-1)).float().mean().item()
        yield Score(name, bits, kl=divergence(expected, got), top1=top1)


def mean_of(scores: Sequence[Score]) -> Score:
    """Averages one method's scores."""
    return Score(
        method=scores[0].method,
        bits_per_value=fmean(score.bits_per_value for score in scores),
        kl=fmean(score.kl for score in scores),
        top1=fmean(score.top1 for score in scores),
    )


def evaluate(
    model: Model, windows: list[torch.Tensor], context: int, methods: Mapping[str, Method]
) -> list[Score]:
    """Returns each method's mean score over the text windows."""
    by_window = [list(score_window(model, ids, context, methods)) for ids in windows]
    return [mean_of(scores) for scores in zip(*by_window, strict=True)]
