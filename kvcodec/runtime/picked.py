"""Some rows of a pool, which stand for the array that they would make if they were gathered."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from kvcodec.runtime.arrays import Integers

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, eq=False)
class PickedRows:
    """Stands for `pool[..., rows, :]`. Nothing is copied until it is read or written.

    An engine can thus name its pages in a step, and have another thread read them later.
    A row of -1 does not exist: writing skips it, and it must not be read.
    """

    pool: "torch.Tensor"
    rows: Integers

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.pool.shape[:-2], len(self.rows), self.pool.shape[-1])

    @property
    def dtype(self) -> "torch.dtype":
        return self.pool.dtype

    @property
    def device(self) -> "torch.device":
        return self.pool.device

    def cut(self, first: int, end: int) -> "PickedRows":
        return PickedRows(self.pool, self.rows[first:end])

    def view(self) -> "torch.Tensor | None":
        """Returns the rows in place, if they follow one another in the pool."""
        if len(self.rows) and self.rows[0] >= 0 and (np.diff(self.rows) == 1).all():
            return self.pool.narrow(-2, int(self.rows[0]), len(self.rows))
        return None

    def read(self) -> "torch.Tensor":
        view = self.view()
        return self.pool.index_select(-2, self._on_device(self.rows)) if view is None else view

    def write(self, tensor: "torch.Tensor") -> None:
        (present,) = (self.rows >= 0).nonzero()
        rows = tensor.index_select(-2, self._on_device(present))
        self.pool.index_copy_(-2, self._on_device(self.rows[present]), rows)

    def _on_device(self, numbers: Integers) -> "torch.Tensor":
        import torch

        return torch.tensor(numbers, dtype=torch.int64, device=self.pool.device)
