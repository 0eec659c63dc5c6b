"""How far a model's predictions move when the cache of their context is replaced.

A window is a context and a continuation. The context's cache, in bf16, is the reference. The
continuation is fed on top of it, and on top of what a method makes of it.
"""

from collections.abc import Callable, Iterator, Mapping
from itertools import zip_longest
from statistics import fmean
from typing import Any, NamedTuple

import torch

from kvcodec.cache import KVCache
from kvcodec.codec import compress, decompress
from kvcodec.errors import KVCodecError
from kvcodec.evaluation.baselines import BASELINES
from kvcodec.evaluation.model import Model
from kvcodec.runtime.threads import Progress

Method = Callable[[KVCache], tuple[KVCache, float]]  # gives what comes back, and bits per value


class Score(NamedTuple):
    method: str
    bits_per_value: float
    kl: float  # the mean divergence from the reference's predictions, in nats
    top1: float  # the share of tokens at which both find the same one likeliest

    @property
    def ratio(self) -> float:
        return 16 / self.bits_per_value


def fixed_width(name: str) -> Method:
    bits, quantise = BASELINES[name]

    def method(cache: KVCache) -> tuple[KVCache, float]:
        restore = lambda array: quantise(cache.array(array)).bfloat16()  # noqa: E731
        return KVCache.assemble(cache.layout(), restore), bits

    return method


def compressed(**options: Any) -> Method:
    def method(cache: KVCache) -> tuple[KVCache, float]:
        data = compress(cache, **options)
        back = decompress(data, device=cache.keys[0].device, profile=options.get("profile"))
        return back, 8 * len(data) / cache.layout().size

    return method


def windows_of(model: Model, texts: list[str], tokens: int, count: int) -> list[Any]:
    """Up to `count` stretches that do not overlap: each text's first, then each one's second..."""

    def stretches(text: str) -> Iterator[Any]:
        ids = model.tokens(text[: 20 * tokens * count])
        return (part for part in ids.split(tokens, 1) if part.shape[1] == tokens)

    rounds = zip_longest(*map(stretches, texts))
    found = [ids for each in rounds for ids in each if ids is not None][:count]
    if not found:
        raise KVCodecError(f"no text has the {tokens} tokens of a window; give a longer one")
    return found


def divergence(expected: Any, got: Any) -> float:
    """The mean KL between two sets of log-probabilities."""
    return (expected.exp() * (expected - got)).where(expected.isfinite(), 0).sum(-1).mean().item()


@torch.no_grad()
def evaluate(
    model: Model,
    windows: list[Any],
    context: int,
    methods: Mapping[str, Method],
    progress: Progress | None = None,
) -> list[Score]:
    found: dict[str, list[tuple[float, float, float]]] = {name: [] for name in methods}
    for ids in windows:
        cache, continuation = model.prefill(ids[:, :context]), ids[:, context:]
        expected = model.logits(continuation, cache).log_softmax(-1)
        for name, method in methods.items():
            restored, bits = method(cache)
            got = model.logits(continuation, restored).log_softmax(-1)
            agreement = (got.argmax(-1) == expected.argmax(-1)).float().mean().item()
            found[name].append((bits, divergence(expected, got), agreement))
            if progress:
                progress(sum(map(len, found.values())), len(windows) * len(methods))
    return [Score(name, *map(fmean, zip(*each, strict=True))) for name, each in found.items()]
