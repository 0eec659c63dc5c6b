"""Tensors as places in a file's bytes. Reading a cache and restoring one both go through these."""

import math
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import IO, Any, NamedTuple

import numpy as np

from kvcodec.errors import KVCodecError, brief
from kvcodec.runtime.arrays import ITEM_SIZES, Array, Bytes, as_tensor

FLOAT_SIZES = ITEM_SIZES | {"float64": 8}
INTEGER_SIZES = {"int32": 4, "int64": 8}
SIZES = FLOAT_SIZES | INTEGER_SIZES
_VALUES_AT_A_TIME = 1 << 22


class Region(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    dtype: str
    big_endian: bool = False

    @staticmethod
    def dense(offset: int, shape: Sequence[int], dtype: str) -> "Region":
        strides = [SIZES[dtype] * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        return Region(offset, tuple(shape), tuple(strides), dtype)

    @property
    def item(self) -> int:
        return SIZES[self.dtype]

    @property
    def nbytes(self) -> int:
        return self.item * math.prod(self.shape)

    @property
    def tokens(self) -> int:
        return self.shape[-2]

    @property
    def is_plain(self) -> bool:
        """Whether the coders can read it where it is."""
        return not self.big_endian and not any(n % self.item for n in (self.offset, *self.strides))

    def within(self, size: int) -> "Region":
        reach = sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        numbers = (self.offset, *self.shape, *self.strides)
        if min(numbers) < 0 or (self.nbytes and self.offset + reach + self.item > size):
            raise KVCodecError(f"a tensor of shape {brief(list(self.shape))} lies outside the file")
        return self

    def transposed(self, order: Sequence[int | None]) -> "Region":
        """None makes a new axis of length 1. Axes that are left out stay at index 0."""
        return self._replace(
            shape=tuple(1 if axis is None else self.shape[axis] for axis in order),
            strides=tuple(0 if axis is None else self.strides[axis] for axis in order),
        )

    def at(self, index: int) -> "Region":
        """Along the first axis."""
        return self._replace(
            offset=self.offset + index * self.strides[0],
            shape=self.shape[1:],
            strides=self.strides[1:],
        )

    def rows(self, first: int, end: int) -> "Region":
        if not 0 <= first <= end <= self.tokens:
            raise KVCodecError(f"it claims tokens {first} to {end} of an array of {self.tokens}")
        shape = (*self.shape[:-2], end - first, self.shape[-1])
        return self._replace(offset=self.offset + first * self.strides[-2], shape=shape)

    def unflattened(self, axis: int, outer: int, inner: int) -> "Region":
        """With one axis as two, of these lengths."""
        step = self.strides[axis]
        return self._replace(
            shape=(*self.shape[:axis], outer, inner, *self.shape[axis + 1 :]),
            strides=(*self.strides[:axis], inner * step, step, *self.strides[axis + 1 :]),
        )

    def in_heads(self, heads: int) -> "Region":
        """One wide head as several, if it divides."""
        *batch, one, tokens, width = self.shape
        if one != 1 or width % heads:
            return self
        dim = width // heads
        strides = (*self.strides[:-3], dim * self.strides[-1], *self.strides[-2:])
        return self._replace(shape=(*batch, heads, tokens, dim), strides=strides)

    def bits(self, data: Bytes) -> Any:
        """A NumPy view of the elements, as integers."""
        kind = np.dtype(f"{'>' if self.big_endian else '<'}i{self.item}")
        strides = [stride * (n > 1) for n, stride in zip(self.shape, self.strides, strict=True)]
        return np.ndarray(self.shape, kind, data, self.offset, strides)

    def tensor(self, data: Bytes) -> Any:
        """A view if the region is plain, which must not be written to; or else a copy."""
        import torch

        if not self.nbytes:
            return torch.empty(self.shape, dtype=getattr(torch, self.dtype), device="cpu")
        bits = self.bits(data)
        bits = bits.view(f"i{self.item}") if self.is_plain else bits.astype(f"i{self.item}")
        # torch warns of a read-only array, and a filter for that would hold in every thread. So it
        # gets a view of the same memory that does not say that it is read-only.
        interface = bits.__array_interface__ | {"data": (bits.ctypes.data, False)}
        unmarked = np.asarray(SimpleNamespace(__array_interface__=interface, owner=bits))
        return torch.from_numpy(unmarked).view(getattr(torch, self.dtype))

    def write(self, data: Bytes, rows: Any) -> None:
        import torch

        converted = rows.cpu().to(getattr(torch, self.dtype))
        self.bits(data)[...] = converted.view(getattr(torch, f"int{8 * self.item}")).numpy()

    def integer(self, data: Bytes) -> int:
        if self.dtype not in INTEGER_SIZES or math.prod(self.shape) != 1:
            raise KVCodecError("a count of tokens is not a single integer")
        return int(self.bits(data).item())


Parts = tuple[Region, ...]  # one array of a cache: its runs of tokens, from the oldest on


def shape_of(parts: Parts) -> tuple[int, ...]:
    *heads, _, dim = parts[0].shape
    return (*heads, sum(part.tokens for part in parts), dim)


def overlaps(parts: Parts, first: int, end: int) -> Iterator[tuple[int, Region]]:
    """Where an array's tokens `[first, end)` lie, in short runs. Each has its first token."""
    *heads, _, dim = parts[0].shape
    step, start = max(_VALUES_AT_A_TIME // (math.prod(heads) * dim), 1), 0
    for part in parts:
        stop = min(end, start + part.tokens)
        for token in range(max(first, start), stop, step):
            yield token, part.rows(token - start, min(token + step, stop) - start)
        start += part.tokens


def write_in_order(file: IO[bytes], array: Array, dtype: str) -> None:
    """All elements in row-major order, a few at a time."""
    import torch

    if math.prod(array.shape) <= _VALUES_AT_A_TIME:
        flat = as_tensor(array).to("cpu", getattr(torch, dtype)).reshape(-1)
        file.write(flat.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().data)
    elif len(array) == 1:
        write_in_order(file, array[0], dtype)
    else:
        write_in_order(file, array[: len(array) // 2], dtype)
        write_in_order(file, array[len(array) // 2 :], dtype)
