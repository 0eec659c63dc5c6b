"""What calibration keeps of the text windows that it runs. Its size does not grow with them."""

import torch

from kvcodec.cache import KVCache
from kvcodec.coding.rate import SINKS
from kvcodec.evaluation.model import Model, map_arrays
from kvcodec.layout import Layout
from kvcodec.profile.rows import rows_of
from kvcodec.runtime.arithmetic import ceil_div

KEPT_ROWS = 1 << 15  # the sample's size in tokens, which trades host memory against a better fit
_QUOTE_TOKENS = 16


class Observations:
    """The statistics of the heads that one tensor-parallel rank holds.

    Attributes:
        layout: that of the last text window's cache.
        rows: for each layer, a uniform sample of the tokens' rows; the same tokens in every layer.
        fisher: for each array, `[heads, dim, dim]`. Errors `e` in a context's rows move the
            predictions after it by a KL divergence of about the mean of `e' fisher e / 2`.
    """

    layout: Layout

    def __init__(self, shard: tuple[int, int]) -> None:
        self.rank, self.ranks = shard
        self.fisher: list[torch.Tensor] = []
        self._reservoirs: list[torch.Tensor] = []
        self._random = torch.Generator().manual_seed(0)
        self._windows = self._tokens_seen = 0

    @property
    def rows(self) -> list[torch.Tensor]:
        return [rows[: self._tokens_seen] for rows in self._reservoirs]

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
        cache = map_arrays(self._own_heads, cache)
        self.layout, self._windows = cache.layout(), self._windows + 1
        layers: list[list[torch.Tensor]] = [[] for _ in cache.keys]
        for index, array in enumerate(self.layout.arrays):
            layers[array.layer].append(rows_of(cache.array(array), array.rope, 0)[0, SINKS:])
            g = rows_of(self._own_heads(gradients[index]), array.rope, 0)[0, SINKS:]
            g = g.unflatten(1, (array.heads, -1)).transpose(0, 1)  # [heads, tokens, dim]
            fisher = (g.mT @ g).double() / continuation.shape[1]
            if index == len(self.fisher):
                self.fisher.append(fisher)
            self.fisher[index] += (fisher - self.fisher[index]) / self._windows  # a running mean
        self._sample([torch.cat(arrays, 1).cpu() for arrays in layers])

    def _gradients(
        self, model: Model, ids: torch.Tensor, cache: KVCache[torch.Tensor]
    ) -> tuple[torch.Tensor, ...]:
        """Returns the gradient of the log-likelihood for each array of the cache.

        The labels are drawn from the model's own predictions, as the Fisher matrix requires.
        """
        with torch.inference_mode(False), torch.enable_grad():
            leaves = map_arrays(lambda x: x.float().requires_grad_(), cache)
            logp = model.logits(ids.clone(), leaves).log_softmax(-1)
            draws = torch.rand(len(logp), 1, generator=self._random, dtype=torch.float32)
            labels = torch.searchsorted(logp.detach().exp().cumsum(1), draws.to(logp.device))
            likelihood = logp.gather(1, labels.clamp_max(logp.shape[1] - 1)).sum()
            return torch.autograd.grad(likelihood, [*map(leaves.array, cache.layout().arrays)])

    def _own_heads(self, x: torch.Tensor) -> torch.Tensor:
        """Ranks share heads out in order, and repeat them if there are more ranks than heads."""
        first = self.rank * x.shape[1] // self.ranks
        return x[:, first : first + max(x.shape[1] // self.ranks, 1)]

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
