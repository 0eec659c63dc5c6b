"""What calibration keeps of the text windows that it runs. Its size does not grow with them."""

from contextlib import nullcontext

import torch
from torch.autograd.graph import allow_mutation_on_saved_tensors

from kvcodec.cache import KVCache
from kvcodec.calibration.rows import rows_of
from kvcodec.coding.rate import SINKS
from kvcodec.evaluation.model import Model, map_arrays
from kvcodec.layout import Layout
from kvcodec.rope.layers import each_layer
from kvcodec.runtime.arithmetic import ceil_div

KEPT_ROWS = 1 << 15  # the sample's size in tokens, which trades host memory against a better fit
_QUOTE_TOKENS = 16
_SHRINKAGE = 0.1
_LAST_TOKENS = 16  # of a context. They matter for being last, which a stored chunk cannot know.
_MAX_IMPORTANCE = 300  # of a token in one layer, so that a single one does not outweigh the rest


def own_heads(x: torch.Tensor, shard: tuple[int, int]) -> torch.Tensor:
    """Ranks share heads out in order, and repeat them if there are more ranks than heads."""
    rank, ranks = shard
    first = rank * x.shape[1] // ranks
    return x[:, first : first + max(x.shape[1] // ranks, 1)]


def head_means(fisher: torch.Tensor) -> torch.Tensor:
    """Returns the mean of each head's eigenvalues."""
    return fisher.diagonal(0, 1, 2).mean(1)


def shrunk(fisher: torch.Tensor, floor: torch.Tensor | float) -> torch.Tensor:
    """Moves each head's eigenvalues towards their mean, and adds `floor` to them.

    So no direction and no head counts as free just because the text did not exercise it.
    """
    added = _SHRINKAGE * head_means(fisher) + floor + 1e-20
    return (1 - _SHRINKAGE) * fisher + added[:, None, None] * torch.eye(fisher.shape[1]).to(fisher)


class Observations:
    """The statistics of the heads that one tensor-parallel rank holds.

    Attributes:
        layout: that of the last text window's cache.
        rows: for each layer, a uniform sample of the tokens' rows; the same tokens in every layer.
        importance: how much the predictions leant on each of those tokens, as a multiple of the
            mean; NaN for the last tokens of a context.
        fisher: for each array, `[heads, dim, dim]`. Errors `e` in a context's rows move the
            predictions after it by a KL divergence of about the mean of `e' fisher e / 2`.
    """

    layout: Layout

    def __init__(self, shard: tuple[int, int]) -> None:
        self._shard, self.ranks = shard, shard[1]
        self.fisher: list[torch.Tensor] = []
        self._reservoirs: list[torch.Tensor] = []
        self._random = torch.Generator().manual_seed(0)
        self._windows = self._tokens_seen = 0

    @property
    def rows(self) -> list[torch.Tensor]:
        return [rows[: self._tokens_seen] for rows in self._reservoirs[:-1]]

    @property
    def importance(self) -> torch.Tensor:
        return self._reservoirs[-1][: self._tokens_seen, 0].float()

    def add(self, model: Model, ids: torch.Tensor, context: int) -> None:
        """Observes one text window, whose first `context` tokens make the cache."""
        continuation = ids[:, context:]
        if self._windows % 2:
            # Every other continuation quotes the context, or retrieval heads would seem idle.
            count = ceil_div(continuation.shape[1], _QUOTE_TOKENS)
            starts = torch.randint(context - _QUOTE_TOKENS, (count, 1), generator=self._random)
            continuation = ids[:, (starts + torch.arange(_QUOTE_TOKENS)).flatten()]
        cache = model.prefill(ids[:, :context])
        gradients = self._gradients(model, continuation, cache)
        cache = map_arrays(lambda x: own_heads(x, self._shard), cache)
        self.layout, self._windows = cache.layout(), self._windows + 1
        layers: list[list[torch.Tensor]] = [[] for _ in cache.keys]
        importance = torch.zeros(context - SINKS, dtype=torch.float64)
        # In a layer whose window has slid, a token matters mostly for being late in the context.
        has_slid = [(size or context) < context for size in each_layer(cache.window, len(layers))]
        telling = [a.layer for a in self.layout.arrays if all(has_slid) or not has_slid[a.layer]]
        for index, array in enumerate(self.layout.arrays):
            layers[array.layer].append(rows_of(cache.array(array), array.rope, 0)[0, SINKS:])
            g = rows_of(own_heads(gradients[index], self._shard), array.rope, 0)[0, SINKS:]
            g = g.unflatten(1, (array.heads, -1)).transpose(0, 1)  # [heads, tokens, dim]
            fisher = (g.mT @ g).double() / continuation.shape[1]
            if index == len(self.fisher):
                self.fisher.append(fisher)
            self.fisher[index] += (fisher - self.fisher[index]) / self._windows  # a running mean
            if array.layer in telling:
                importance += _importance(g, self.fisher[index], continuation.shape[1]).cpu()
        importance[-_LAST_TOKENS:] = torch.nan
        importance /= len(telling)
        self._sample([*(torch.cat(arrays, 1).cpu() for arrays in layers), importance[:, None]])

    def _gradients(
        self, model: Model, ids: torch.Tensor, cache: KVCache[torch.Tensor]
    ) -> tuple[torch.Tensor, ...]:
        """Returns the gradient of the log-likelihood for each array of the cache.

        The labels are drawn from the model's own predictions, as the Fisher matrix requires.
        """
        # A model overwrites its states in place, although the gradients need what they were.
        overwrites = allow_mutation_on_saved_tensors() if cache.states else nullcontext()
        with torch.inference_mode(False), torch.enable_grad(), overwrites:
            leaves = map_arrays(lambda x: x.float().requires_grad_(), cache)
            logp = model.logits(ids.clone(), leaves).log_softmax(-1)
            draws = torch.rand(len(logp), 1, generator=self._random, dtype=torch.float32)
            labels = torch.searchsorted(logp.detach().exp().cumsum(1), draws.to(logp.device))
            likelihood = logp.gather(1, labels.clamp_max(logp.shape[1] - 1)).sum()
            arrays = [*map(leaves.array, cache.layout().arrays)]
            # DeepSeek-V4 takes its keys for values too, and never reads the latter.
            return torch.autograd.grad(likelihood, arrays, materialize_grads=True)

    def _sample(self, layers: list[torch.Tensor]) -> None:
        """Offers each layer's new rows to its reservoir, by Vitter's algorithm R."""
        if not self._reservoirs:
            self._reservoirs = [
                torch.empty(KEPT_ROWS, x.shape[1], dtype=torch.bfloat16) for x in layers
            ]
        numbers = self._tokens_seen + torch.arange(len(layers[0]))
        draws = torch.rand(len(numbers), generator=self._random, dtype=torch.float64)
        places = numbers.where(numbers < KEPT_ROWS, (draws * (numbers + 1)).long()).tolist()
        # Of two rows that draw the same place, the later one stays.
        winners = {place: row for row, place in enumerate(places) if place < KEPT_ROWS}
        for reservoir, x in zip(self._reservoirs, layers, strict=True):
            reservoir[list(winners)] = x[list(winners.values())].bfloat16()
        self._tokens_seen += len(numbers)


def _importance(gradients: torch.Tensor, fisher: torch.Tensor, predictions: int) -> torch.Tensor:
    """Returns how much harm a profile's errors do in each token of one array, over the mean.

    Those errors are spread as the inverse of the Fisher matrix. `fisher` is its estimate so far.
    """
    inverse, g = shrunk(fisher, 0).inverse(), gradients.double()
    harm = ((g @ inverse) * g).sum((0, 2)) / predictions
    return (harm * len(harm) / (inverse * fisher).sum().clamp_min(1e-30)).clamp_max(_MAX_IMPORTANCE)
