"""Matrix products that no setting of the caller's can make less precise.

On the CPU they are NumPy's, since torch's f32 products are in bf16 if the process has asked for
that. On a GPU they are torch's, in f16, and each names its `out`, which keeps autocast away.
All matrices of a call are of the same kind.
"""

from typing import cast

import numpy as np
import torch

from kvcodec.mixing.stages import Matrix

ALL = slice(None)


def part_of(matrix: Matrix, rows: slice = ALL, columns: slice = ALL) -> Matrix:
    """Returns `matrix[rows, columns]`. torch's indexing is so slow that a GPU would idle."""
    if isinstance(matrix, np.ndarray):
        return matrix[rows, columns]
    (height, width), strides = matrix.shape, matrix.stride()
    (top, bottom, _), (left, right, _) = rows.indices(height), columns.indices(width)
    offset = matrix.storage_offset() + top * strides[0] + left * strides[1]
    return matrix.as_strided((bottom - top, right - left), strides, offset)


def product(a: Matrix, b: Matrix, out: Matrix) -> None:
    """Sets `out` to `a @ b`. Tensors may have a batch axis in front."""
    if isinstance(out, np.ndarray):
        with np.errstate(all="ignore"):  # the stage that reads the result reports an overflow
            np.matmul(a, b, out=out)
        return
    a, b = cast(torch.Tensor, a), cast(torch.Tensor, b)
    if _sums_in_f16():
        out.copy_(_in_f32(a, b, out))
    else:
        (torch.mm if out.ndim == 2 else torch.bmm)(a, b, out=out)


def add_product(a: Matrix, b: Matrix, out: Matrix, factor: float) -> None:
    """Adds `factor * a @ b` to `out`."""
    if isinstance(out, np.ndarray):
        with np.errstate(all="ignore"):
            out += np.float32(factor) * np.matmul(a, b)
        return
    a, b = cast(torch.Tensor, a), cast(torch.Tensor, b)
    if _sums_in_f16():
        out.copy_(_in_f32(a, b, out).mul_(factor).add_(out))
    else:
        (torch.addmm if out.ndim == 2 else torch.baddbmm)(out, a, b, alpha=factor, out=out)


def assign(target: Matrix, source: Matrix) -> None:
    cast(torch.Tensor, target)[...] = cast(torch.Tensor, source)


def _sums_in_f16() -> bool:
    """A process can ask for that, but it is too coarse for such long sums."""
    return bool(torch.backends.cuda.matmul.allow_fp16_accumulation)


def _in_f32(a: torch.Tensor, b: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    sums = torch.empty_like(like, dtype=torch.float32, memory_format=torch.contiguous_format)
    return torch.matmul(a.float(), b.float(), out=sums)
