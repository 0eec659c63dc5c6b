"""The seams between `kvcodec.codec` and what it runs: coders, and transforms in front of them."""

from collections.abc import Generator, Iterator, Sequence
from typing import TYPE_CHECKING, ClassVar, Protocol

from kvcodec.coding.decoder import Decoder
from kvcodec.coding.rate import Knob, Setting
from kvcodec.coding.sources import Source
from kvcodec.container import Header, Run
from kvcodec.container.selection import Selection
from kvcodec.layout import Layout

if TYPE_CHECKING:  # options hold a Transform
    from kvcodec.coding.options import CodingOptions, DecodingOptions


class Encoder(Protocol):
    """One cache, measured once, which can then be coded at several rates."""

    @property
    def knob(self) -> Knob:
        """What the search for `bits` turns."""

    def encode(self, coarseness: float | None) -> tuple[Header, Iterator[Run]]:
        """Codes the cache at a value of the knob, or without one as the options' setting asks.

        Returns the header and all pieces in order. A run on a GPU lasts only until the next run.
        """


class Coder(Protocol):
    """Turns arrays into pieces and back. The modules tkv2.coder and tkv1.coder are two."""

    def header(self, layout: Layout, options: "CodingOptions") -> Header:
        """Returns the longest header that such a cache can get, or refuses the cache."""

    def max_bytes(self, header: Header) -> int:
        """Returns the most that can be needed beyond `header.front_bytes`."""

    def encoder(
        self, header: Header, sources: Sequence[Source], options: "CodingOptions"
    ) -> Encoder: ...

    def chunk_batches(
        self,
        header: Header,
        sources: Sequence[Source],
        starts: Sequence[int],
        options: "CodingOptions",
        gpu_bytes: int,
        /,
    ) -> Generator[list[Run | None], None, None] | None:
        """Codes the chunks at these positions of a cache on a GPU, several at a time.

        `header` is that of any one chunk. Each batch lists a run with all of a chunk's pieces, or
        None for a chunk that `encoder` must code alone. Before the next batch is asked for, the
        runs' stream must be made to wait for their copies. Closing the generator waits for that
        stream. The result is None if the coder cannot batch this cache within `gpu_bytes`.
        """

    def decoding_bytes(self, header: Header, size: int) -> int:
        """Returns about the GPU memory that a .kvc of `size` bytes adds to a decode of many."""

    def decoder(self, selection: Selection, options: "DecodingOptions") -> Decoder: ...


class Transform(Protocol):
    """Rewrites a cache so that it codes smaller. `mix=True` is one, and a `Profile` another.

    It leaves a `TransformRecord` in the header, and owns the side pieces that the record names.

    Attributes:
        couples_arrays: whether it codes all arrays together, so that none can be left out.
    """

    couples_arrays: ClassVar[bool]

    def coder(self) -> Coder:
        """Returns the transform together with the coder behind it."""


class ModelTransform(Transform, Protocol):
    """A transform that was learnt from one model, and that the user brings to restore a cache.

    Attributes:
        hash: identifies it, in headers and in a store's keys.
        layout: describes the caches that it is for, with their RoPE but without tokens.
    """

    kind: ClassVar[str]
    hash: str
    layout: Layout

    def require_fits(self, layout: Layout) -> None:
        """Refuses a cache that it cannot code."""

    def setting_for(self, given: Setting | None, codec: str) -> Setting:
        """Returns the setting to code with, or refuses one that it cannot serve."""
