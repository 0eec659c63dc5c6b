"""Runs the stages of gpu/mixing/work.h on one device, and owns the memory that they use."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from kvcodec.container.writer import Payload
from kvcodec.errors import KVCodecError
from kvcodec.mixing.tables import BASIS, BLOCK, REFLECTORS, Layers
from kvcodec.runtime.arithmetic import ceil_div
from kvcodec.runtime.arrays import Records, address_of
from kvcodec.runtime.native import copied, fill, struct_dtype

if TYPE_CHECKING:
    import torch

# A NumPy array of f32 on the CPU, or a tensor of f16 on a GPU. Buffers are of int32 on either.
Matrix: TypeAlias = "np.ndarray[Any, Any] | torch.Tensor"
_MIN_TASK_TOKENS = 64
_BLOCK_BYTES, _LAYER_BYTES = (struct_dtype(name).itemsize for name in ("MixBlock", "MixLayer"))


class Stages(ABC):
    """What differs between the CPU and a GPU.

    Attributes:
        item: the bytes of a matrix's element.
        row_tasks: about how many tasks that gather or store rows it can run at once.
        basis_elements: how many a block's basis takes once it is built.
    """

    device: str
    item: int
    row_tasks: int
    basis_elements: int

    @abstractmethod
    def working(self) -> AbstractContextManager[object]:
        """Returns what a series of stages is to be run inside."""

    @abstractmethod
    def buffer(self, size: int) -> Matrix:
        """Returns at least `size` bytes, which last while they are held."""

    @abstractmethod
    def elements(self, count: int) -> Matrix:
        """Returns a flat array from which matrices are cut. What it holds is unspecified."""

    @abstractmethod
    def floats(self, buffer: Matrix) -> Matrix:
        """Views a buffer as f32."""

    @abstractmethod
    def upload(self, tables: Sequence[Records]) -> list[int]:
        """Returns the addresses of tables that last as long as this object."""

    @abstractmethod
    def overwrite(self, buffer: Matrix, table: Records) -> None:
        """Queues a copy of a table into the start of a buffer."""

    @abstractmethod
    def fetch(self, buffer: Matrix) -> Callable[[], Records]:
        """Queues a copy to the host. Calling the result waits for it."""

    @abstractmethod
    def payload(self, buffer: Matrix, size: int) -> Payload:
        """Returns the start of a buffer, as the data of a `Run`."""

    @abstractmethod
    def run(self, stage: int, launch: Records, tasks: int, places: Records | None = None) -> None:
        """Queues a stage. Only MIX_STORE takes `places`."""

    @abstractmethod
    def build_bases(self, batch: "Batch") -> None:
        """Fills the batch's `bases` and its weights, from its `integers`."""

    @abstractmethod
    def mix(self, batch: "Batch", source: Matrix, target: Matrix, *, inverse: bool) -> None:
        """Multiplies each block's rows by its basis, or undoes that."""

    def can_fuse(self, layers: Layers, height: int) -> bool:
        """Tells whether MIX_UNMIX_AND_STORE can take these layers."""
        return False

    @abstractmethod
    def add_to_gram(self, batch: "Batch", rows: Matrix, gram: Matrix, share: float) -> None:
        """Adds the products of each block's rows. `share` keeps their sum within f16's range."""

    @abstractmethod
    def stride_for(self, columns: int) -> int:
        """Returns the elements between the rows of a matrix of this width."""

    def matrix(self, elements: Matrix, rows: int, columns: int) -> Matrix:
        """Cuts a matrix from the start of `elements`."""
        stride = self.stride_for(columns)
        return elements[: rows * stride].reshape(rows, stride)[:, :columns]


def out_of_memory() -> KVCodecError:
    return KVCodecError("the products do not fit in memory; take fewer tokens")


def as_matrix(tensor: "torch.Tensor") -> Matrix:
    return tensor.numpy() if tensor.is_cpu else tensor


def described(matrix: Matrix, height: int) -> dict[str, int]:
    """Returns the fields of a MixMatrix, for a matrix with `height` rows of each block in turn."""
    stride = (
        matrix.strides[0] // matrix.itemsize if isinstance(matrix, np.ndarray) else matrix.stride(0)
    )
    return {"data": address_of(matrix), "stride": stride, "block_stride": height * stride}


class BatchRoom:
    """What every batch of up to `blocks` blocks needs, whichever way it is coded."""

    def __init__(self, stages: Stages, blocks: int) -> None:
        self.integers = stages.elements(blocks * REFLECTORS * stages.stride_for(BLOCK))
        self.bases = stages.elements(blocks * stages.basis_elements)
        self.weights = stages.floats(stages.buffer(4 * blocks * BLOCK))


class Batch:
    """Blocks that go through the stages together.

    Attributes:
        launch: a MixLaunch with all that does not change between the stages.
        height: the rows that a matrix has for each block.
        by_row: whether a matrix has row 0 of all blocks first, and not all rows of block 0.
        integers: what the blocks' bases are stored as.
    """

    def __init__(
        self,
        stages: Stages,
        room: BatchRoom,
        layers: Layers,
        launch: Records,
        blocks: range,
        *,
        by_row: bool = False,
    ) -> None:
        """`launch` points to the tables of all blocks and layers, of which it takes `blocks`."""
        self.stages, self.layers, self.count = stages, layers, len(blocks)
        self.height: int = launch["height"].item()
        self.by_row = by_row
        self.rows = self.count * self.height
        self.bases, self.weights = room.bases, room.weights
        self.integers = stages.matrix(room.integers, self.count * REFLECTORS, BLOCK)
        self.launch = fill(copied(launch), block_count=self.count, weights=address_of(room.weights))
        fill(self.launch, integers=described(self.integers, REFLECTORS))
        self.launch["blocks"] += blocks.start * _BLOCK_BYTES
        self._first_layer: int = launch["layers"].item()

    def run(
        self,
        stage: int,
        layers: range = BASIS,
        units: int = 1,
        places: Records | None = None,
        table: int = 0,
        **fields: object,
    ) -> None:
        """Runs a stage on these entries of the table of layers, or of the one at `table`."""
        first = (table or self._first_layer) + layers.start * _LAYER_BYTES
        launch = fill(copied(self.launch), layers=first, layer_count=len(layers), units=units)
        self.stages.run(stage, fill(launch, **fields), self.count * len(layers) * units, places)

    def tiles(self, layers: range) -> int:
        """Returns the units of a stage that works on tiles."""
        return int(self.layers.tiles[layers.start : layers.stop].max())

    def run_on_rows(
        self,
        stage: int,
        layers: range,
        places: Records | None = None,
        table: int = 0,
        **fields: object,
    ) -> None:
        """Runs MIX_GATHER or MIX_STORE, in the longest tasks that still fill the device."""
        tokens, strips = BLOCK, self.layers.lane_strips
        while (
            tokens > _MIN_TASK_TOKENS
            and self.count * len(layers) * strips * BLOCK < self.stages.row_tasks * tokens
        ):
            tokens //= 2
        self.run(
            stage, layers, strips * BLOCK // tokens, places, table, task_tokens=tokens, **fields
        )

    def described(self, matrix: Matrix, first_column: int = 0) -> dict[str, int]:
        """Returns the fields of a MixMatrix, for a matrix whose column 0 is `first_column`."""
        fields = described(matrix, 1 if self.by_row else self.height)
        fields["data"] -= self.stages.item * int(first_column)
        fields["stride"] *= self.count if self.by_row else 1
        return fields

    def matrix(self, elements: Matrix, columns: int) -> Matrix:
        return self.stages.matrix(elements, self.rows, columns)


def height_for(tokens: int) -> int:
    """Returns the rows for each block, if the longest chunk has so many tokens."""
    return 8 * ceil_div(min(tokens, BLOCK), 8)
