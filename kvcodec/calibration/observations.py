"""What calibration keeps of the windows that it runs. Its size does not depend on their number."""

from typing import Any

import torch

from kvcodec.cache import KVCache
from kvcodec.coding.rate import SINKS
from kvcodec.evaluation.model import Model
from kvcodec.layout import Layout
from kvcodec.profile.rows import rows_of

KEPT_ROWS = 1 << 15
_QUOTE = 16  # tokens


class Observations:
    """Of the heads that `shard`, a rank and the number of ranks, holds.

    Attributes:
        rows: for each layer, a fair sample of the tokens' rows; the same tokens in every layer.
        fisher: for each array, `[heads, dim, dim]`. Errors `e` in a context's rows move the
            predictions after it by a KL divergence of about the mean of `e' fisher e / 2`.
    """

    layout: Layout

    def __init__(self, shard: tuple[int, int]) -> None:
        self._shard = shard
        self._random = torch.Generator().manual_seed(0)
        self._rows: list[Any] = []
        self.fisher: list[Any] = []
        self._windows = self._seen = 0

    @property
    def rows(self) -> list[Any]:
        return [rows[: self._seen] for rows in self._rows]

    def add(self, model: Model, ids: Any, context: int) -> None:
        continuation = ids[:, context:]
        if self._windows % 2:  # quote the context, or the heads that look things up seem idle
            count = -(-continuation.shape[1] // _QUOTE)
            starts = torch.randint(context - _QUOTE, (count, 1), generator=self._random)
            continuation = ids[:, (starts + torch.arange(_QUOTE)).flatten()]
        cache = model.prefill(ids[:, :context])
        gradients = self._own_heads(self._gradients(model, continuation, cache))
        cache = self._own_heads(cache)
        self.layout, self._windows = cache.layout(), self._windows + 1
        layers: list[list[Any]] = [[] for _ in cache.keys]
        for index, array in enumerate(self.layout.arrays):
            layers[array.layer].append(rows_of(cache.array(array), array.rope, 0)[0])
            g = rows_of(gradients.array(array), array.rope, 0)[0, SINKS:]
            g = g.unflatten(1, (array.heads, -1)).transpose(0, 1)
            own = (g.mT @ g).double() / continuation.shape[1]
            if index == len(self.fisher):
                self.fisher.append(own)
            self.fisher[index] += (own - self.fisher[index]) / self._windows
        self._keep([torch.cat(arrays, 1).cpu() for arrays in layers])

    def _gradients(self, model: Model, ids: Any, cache: KVCache) -> KVCache:
        """Of the log-likelihood of labels drawn from the model, as the Fisher matrix asks."""
        layout = cache.layout()
        with torch.inference_mode(False), torch.enable_grad():
            leaves = {a[:2]: cache.array(a).float().requires_grad_() for a in layout.arrays}
            logp = model.logits(
                ids.clone(), KVCache.assemble(layout, lambda a: leaves[a[:2]])
            ).log_softmax(-1)
            draws = torch.rand(len(logp), 1, generator=self._random, dtype=torch.float32)
            draws = draws.to(logp.device)
            labels = torch.searchsorted(logp.detach().exp().cumsum(1), draws).clamp_max(
                logp.shape[1] - 1
            )
            found = torch.autograd.grad(logp.gather(1, labels).sum(), list(leaves.values()))
        by_array = dict(zip(leaves, found, strict=True))
        return KVCache.assemble(layout, lambda a: by_array[a[:2]])

    def _own_heads(self, cache: KVCache) -> KVCache:
        """Ranks share heads out in order, and repeat them if there are more ranks than heads."""
        rank, ranks = self._shard

        def own(array: Any) -> Any:
            first = rank * array.heads // ranks
            return cache.array(array)[:, first : first + max(array.heads // ranks, 1)]

        return KVCache.assemble(cache.layout(), own)

    def _keep(self, layers: list[Any]) -> None:
        """Reservoir sampling."""
        if not self._rows:
            self._rows = [torch.empty(KEPT_ROWS, x.shape[1], dtype=torch.bfloat16) for x in layers]
        numbers = self._seen + torch.arange(len(layers[0]) - SINKS)
        drawn = (
            torch.rand(len(numbers), generator=self._random, dtype=torch.float64) * (numbers + 1)
        ).long()
        places = numbers.where(numbers < KEPT_ROWS, drawn).tolist()
        winners = {place: SINKS + row for row, place in enumerate(places) if place < KEPT_ROWS}
        for kept, x in zip(self._rows, layers, strict=True):
            kept[list(winners)] = x[list(winners.values())].bfloat16()
        self._seen += len(numbers)
