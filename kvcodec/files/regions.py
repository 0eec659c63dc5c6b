"""Tensors as places in a file's bytes. Reading a cache and restoring one both go through these."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from types import SimpleNamespace
from typing import IO, TYPE_CHECKING, NamedTuple

import numpy as np

from kvcodec.errors import KVCodecError, brief
from kvcodec.runtime.arrays import ITEM_SIZES, Array, Bytes, Integers, as_tensor, element_bytes
from kvcodec.runtime.host_arrays import NUMPY_TYPES
from kvcodec.runtime.mappings import release_mapped_memory
from kvcodec.runtime.safetensors_index import DTYPE_SIZES

if TYPE_CHECKING:
    import torch

FLOAT_TYPES = {*ITEM_SIZES, "float64"}
_VALUES_AT_A_TIME = 1 << 22  # This bounds the memory that a conversion takes.


class Region(NamedTuple):
    """A strided tensor in a file. As an array of a cache, it is `[..., heads, tokens, dim]`."""

    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    dtype: str
    big_endian: bool = False

    @staticmethod
    def dense(offset: int, shape: Sequence[int], dtype: str) -> "Region":
        """Returns the region of a tensor that lies in row-major order, without gaps."""
        strides = [DTYPE_SIZES[dtype] * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        return Region(offset, tuple(shape), tuple(strides), dtype)

    @property
    def itemsize(self) -> int:
        return DTYPE_SIZES[self.dtype]

    @property
    def nbytes(self) -> int:
        return self.itemsize * math.prod(self.shape)

    @property
    def tokens(self) -> int:
        return self.shape[-2]

    @property
    def is_plain(self) -> bool:
        """Whether the coders can read it where it is, which takes aligned little-endian numbers."""
        places = (self.offset, *self.strides)
        return not self.big_endian and not any(n % self.itemsize for n in places)

    def used_strides(self) -> list[int]:
        """Returns the strides, with 0 for an axis of length 1, whose own may be anything."""
        return [stride if n > 1 else 0 for n, stride in zip(self.shape, self.strides, strict=True)]

    @property
    def end(self) -> int:
        """The offset after its last byte, if it has any."""
        reach = sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        return self.offset + reach + self.itemsize

    def within(self, size: int) -> "Region":
        """Returns this region, unless it reaches outside a file of `size` bytes."""
        numbers = (self.offset, *self.shape, *self.strides)
        if min(numbers) < 0 or (self.nbytes and self.end > size):
            raise KVCodecError(f"a tensor of shape {brief(list(self.shape))} lies outside the file")
        return self

    def runs(self) -> tuple[int, list[int]]:
        """Returns the size of the runs of adjacent bytes, and the axes along which they repeat.

        The axes of the smallest strides join in one run. The others come by rising stride.
        """
        size, outer = self.itemsize, []
        for axis in sorted(range(len(self.shape)), key=lambda axis: self.strides[axis]):
            if self.strides[axis] == size:
                size *= self.shape[axis]
            elif self.strides[axis] and self.shape[axis] > 1:
                outer.append(axis)
        return size, outer

    def run_offsets(self, outer: Sequence[int]) -> Integers:
        """Returns where each run starts. The first of the `outer` axes varies fastest."""
        offsets = np.array([self.offset], np.int64)
        for axis in outer:
            offsets = np.add.outer(
                self.strides[axis] * np.arange(self.shape[axis]), offsets
            ).ravel()
        return offsets

    def transposed(self, order: Sequence[int | None]) -> "Region":
        """Reorders the axes. None makes a new one of length 1; any left out stays at index 0."""
        return self._replace(
            shape=tuple(1 if axis is None else self.shape[axis] for axis in order),
            strides=tuple(0 if axis is None else self.strides[axis] for axis in order),
        )

    def at(self, index: int) -> "Region":
        """Returns `self[index]`."""
        offset = self.offset + index * self.strides[0]
        return self._replace(offset=offset, shape=self.shape[1:], strides=self.strides[1:])

    def rows(self, first: int, end: int) -> "Region":
        """Returns `self[..., first:end, :]`."""
        if not 0 <= first <= end <= self.tokens:
            raise KVCodecError(f"it claims tokens {first} to {end} of an array of {self.tokens}")
        shape = (*self.shape[:-2], end - first, self.shape[-1])
        return self._replace(offset=self.offset + first * self.strides[-2], shape=shape)

    def halved(self, axis: int, *, interleaved: bool) -> "Region":
        """Splits an axis of even length `n` into `[2, n / 2]`, or if interleaved `[n / 2, 2]`."""
        half, stride = self.shape[axis] // 2, self.strides[axis]
        outer, inner = (half, 2) if interleaved else (2, half)
        return self._replace(
            shape=(*self.shape[:axis], outer, inner, *self.shape[axis + 1 :]),
            strides=(*self.strides[:axis], inner * stride, stride, *self.strides[axis + 1 :]),
        )

    def in_heads(self, heads: int) -> "Region":
        """Splits a single wide head into several, if they divide it."""
        *batch, own_heads, tokens, width = self.shape
        if own_heads != 1 or width % heads:
            return self
        dim = width // heads
        strides = (*self.strides[:-3], dim * self.strides[-1], *self.strides[-2:])
        return self._replace(shape=(*batch, heads, tokens, dim), strides=strides)

    def bits(self, data: Bytes) -> np.ndarray:
        """Returns a NumPy view of the elements, as integers."""
        dtype = np.dtype(f"{'>' if self.big_endian else '<'}i{self.itemsize}")
        return np.ndarray(self.shape, dtype, data, self.offset, self.used_strides())

    def tensor(self, data: Bytes) -> "torch.Tensor":
        """Returns a view if the region is plain, which must not be written to; or else a copy."""
        import torch

        if not self.nbytes:
            return torch.empty(self.shape, dtype=getattr(torch, self.dtype), device="cpu")
        bits, native = self.bits(data), f"i{self.itemsize}"
        bits = bits.view(native) if self.is_plain else bits.astype(native)
        # torch warns of a read-only array, and a filter for that would hold in every thread. So it
        # gets a view of the same memory that does not say that it is read-only.
        interface = bits.__array_interface__ | {"data": (bits.ctypes.data, False)}
        unmarked = np.asarray(SimpleNamespace(__array_interface__=interface, owner=bits))
        return torch.from_numpy(unmarked).view(getattr(torch, self.dtype))

    def array(self, data: Bytes) -> Array:
        """Does what `tensor` does, but gives a NumPy view where it can, which needs no torch."""
        if self.nbytes and self.is_plain and self.dtype in NUMPY_TYPES:
            return self.bits(data).view(NUMPY_TYPES[self.dtype])
        return self.tensor(data)

    def bits_of(self, rows: Array) -> np.ndarray:
        """Converts an array to the region's type, and returns the elements as native integers."""
        if isinstance(rows, np.ndarray) and rows.dtype.name == self.dtype:
            return rows.view(f"i{self.itemsize}")
        import torch

        converted = as_tensor(rows).cpu().to(getattr(torch, self.dtype))
        return converted.view(getattr(torch, f"int{8 * self.itemsize}")).numpy()

    def write(self, data: Bytes, rows: Array) -> None:
        """Stores an array of the region's shape in it, converted to the region's type."""
        if self.nbytes:
            self.bits(data)[...] = self.bits_of(rows)

    def integer(self, data: Bytes) -> int:
        """Reads a tensor that holds a single count."""
        if self.dtype in FLOAT_TYPES or math.prod(self.shape) != 1:
            raise KVCodecError("a count of tokens is not a single integer")
        return int(self.bits(data).item())


# One array of a cache, as its runs of tokens from the oldest on. A ring buffer that has wrapped has
# more than one.
Parts = tuple[Region, ...]


def may_share_bytes(regions: Iterable[Region]) -> bool:
    """Tells whether any begins before another ends. They may then also just be interleaved."""
    spans = sorted((region.offset, region.end) for region in regions if region.nbytes)
    return any(start < end for (_, end), (start, _) in pairwise(spans))


def short_runs(parts: Parts, first: int, end: int) -> Iterator[tuple[int, Region]]:
    """Yields where an array's tokens `[first, end)` lie, as each run's first token and region."""
    *heads, _, dim = parts[0].shape
    length, start = max(_VALUES_AT_A_TIME // (math.prod(heads) * dim), 1), 0
    for part in parts:
        stop = min(end, start + part.tokens)
        for token in range(max(first, start), stop, length):
            yield token, part.rows(token - start, min(token + length, stop) - start)
            release_mapped_memory()
        start += part.tokens


def write_in_order(file: IO[bytes], array: Array, dtype: str) -> None:
    """Writes all elements as `dtype` in row-major order, a few at a time."""
    import torch

    if math.prod(array.shape) <= _VALUES_AT_A_TIME:
        file.write(element_bytes(as_tensor(array).to("cpu", getattr(torch, dtype))).data)
        release_mapped_memory()
    elif len(array) == 1:
        write_in_order(file, array[0], dtype)
    else:
        write_in_order(file, array[: len(array) // 2], dtype)
        write_in_order(file, array[len(array) // 2 :], dtype)
