"""What a reader found in a file, and the user's hints that it went by."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from kvcodec.cache import KVCache
from kvcodec.errors import KVCodecError, whole_number
from kvcodec.files.regions import Parts, Region, overlaps, shape_of
from kvcodec.layout import ArrayLayout, Attributes, Form, Layout
from kvcodec.rope import MAX_DIM
from kvcodec.rope.layers import MAX_LAYERS
from kvcodec.runtime.arrays import Bytes
from kvcodec.runtime.workspace import Workspace


class Hints(NamedTuple):
    """See `load`."""

    keys: str | None = None
    values: str | None = None
    axes: str | None = None
    heads: int | None = None


class Layer(NamedTuple):
    keys: Parts
    values: Parts | None


def no_attributes() -> Attributes:
    return Attributes(None, 0, None, None, {})


@dataclass
class Contents:
    """Arrays are `[heads, tokens, dim]`, with or without a batch axis, and lie in `data`.

    Attributes:
        reading: for people: which tensors were taken, and with which axes.
        stacks: tensors whose every element is in some array.
        exclusive: sorted ranges of bytes in which no reader of the file sees anything but the
            cache's arrays, though they are larger, such as the storage of a sliding window's view.
        dtypes: the cache's, by layer and kind, where the file holds wider ones.
        merged_heads: whether the file does not tell where one head ends and the next begins.
        doubts: guesses that the user should check.
        caveat: why the cache, taken out of the file, would not serve the model.
    """

    format: str
    data: Bytes
    layers: list[Layer]
    reading: str
    attributes: Attributes = field(default_factory=no_attributes)
    stacks: list[Region] = field(default_factory=list)
    exclusive: list[tuple[int, int]] = field(default_factory=list)
    dtypes: dict[tuple[int, str], str] = field(default_factory=dict)
    merged_heads: bool = False
    deflated: bool = False
    doubts: list[str] = field(default_factory=list)
    caveat: str = ""

    def without_cache(self, why: str) -> "Contents":
        """The whole file is then kept exactly. A .kvc needs a layer, so this has an empty one."""
        empty = Layer((Region.dense(0, (1, 0, 1), "float32"),), None)
        return Contents(self.format, self.data, [empty], "", deflated=self.deflated, caveat=why)

    def kept(self, first: int, end: int) -> Bytes:
        """These bytes of the file, with zeros for those that are `exclusive`."""
        kept = self.data[first:end]
        after = bisect_right(self.exclusive, first, key=lambda each: each[1])
        before = bisect_left(self.exclusive, end, key=lambda each: each[0])
        if after < before:
            kept = kept.copy()
            for start, stop in self.exclusive[after:before]:
                kept[max(start - first, 0) : stop - first] = 0
        return kept

    def parts(self, array: ArrayLayout) -> Parts:
        return getattr(self.layers[array.layer], array.kind)

    def layout(self) -> Layout:
        def form(layer: int, kind: str, parts: Parts) -> Form:
            dtype = "float32" if parts[0].dtype == "float64" else parts[0].dtype
            return Form.checked(shape_of(parts), self.dtypes.get((layer, kind), dtype))

        whole_number("the number of layers", len(self.layers), 1, MAX_LAYERS)
        keys = tuple(form(i, "keys", layer.keys) for i, layer in enumerate(self.layers))
        values = tuple(
            form(i, "values", layer.values) if layer.values else None
            for i, layer in enumerate(self.layers)
        )
        attributes = Attributes.checked(len(keys), *self.attributes)
        return Layout(keys, values if any(values) else None, attributes)

    def in_heads(self, heads_of: Callable[[int], int]) -> "Contents":
        """Splits each layer into as many heads as `heads_of` gives for the width of its keys."""

        def split(layer: Layer) -> Layer:
            heads = heads_of(layer.keys[0].shape[-1])
            keys, values = (tuple(part.in_heads(heads) for part in each or ()) for each in layer)
            return Layer(keys, values or None)

        return replace(self, layers=list(map(split, self.layers)), merged_heads=False)

    def with_heads(self, heads: int) -> "Contents":
        heads = whole_number("heads", heads, 1, MAX_DIM)
        for *_, found, _, width in (layer.keys[0].shape for layer in self.layers):
            if found != heads and (found != 1 or width % heads):
                raise KVCodecError(f"{found} heads of {width} channels do not make {heads} heads")
        return self.in_heads(lambda _: heads)

    def with_head_dim(self, dim: int) -> "Contents":
        return self.in_heads(lambda width: 1 if width % dim else width // dim)

    def staged(self, workspace: Workspace) -> "Contents":
        """With every array in one plain region of the cache's type; copied if that takes it."""
        layout = self.layout()
        each = [(self.parts(array), array.dtype) for array in layout.arrays]
        if all(len(p) == 1 and p[0].is_plain and p[0].dtype == dtype for p, dtype in each):
            return self
        copy = self.blank(layout, workspace)
        for source, target in self.beside(copy):
            target.write(copy.data, source.tensor(self.data))
        return replace(self, data=copy.data, layers=copy.layers, stacks=[], dtypes={})

    def beside(self, staged: "Contents") -> Iterator[tuple[Region, Region]]:
        """Short runs of tokens, here and there."""
        for array in self.layout().arrays:
            (whole,) = staged.parts(array)
            for first, run in overlaps(self.parts(array), 0, array.tokens):
                yield run, whole.rows(first, first + run.tokens)

    @staticmethod
    def blank(layout: Layout, workspace: Workspace) -> "Contents":
        """Room for a cache, in a temporary file."""
        layers, size = [Layer((), None)] * len(layout.keys), 0
        for array in layout.arrays:
            region = Region.dense(size, array.shape, array.dtype)
            layers[array.layer] = layers[array.layer]._replace(**{array.kind: (region,)})
            size += -(-region.nbytes // 64) * 64
        return Contents("", workspace.scratch(size), layers, "", layout.attributes)

    def cache(self) -> KVCache:
        """Read-only views of contents that are staged."""
        return KVCache.assemble(self.layout(), lambda array: self.parts(array)[0].tensor(self.data))
