"""What a reader is told about a file (`Hints`), and what it finds there (`Contents`)."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

from kvcodec.cache import KVCache, Made
from kvcodec.errors import KVCodecError, whole_number
from kvcodec.files.name_matching import Match
from kvcodec.files.regions import Parts, Region, short_runs
from kvcodec.layout import ArrayLayout, Attributes, ExactLayout, Form, Layout
from kvcodec.rope import MAX_DIM
from kvcodec.rope.layers import MAX_LAYERS, one_if_alike
from kvcodec.runtime.arithmetic import round_up
from kvcodec.runtime.arrays import Array, Bytes
from kvcodec.runtime.mappings import release_mapped_memory
from kvcodec.runtime.workspace import Workspace

if TYPE_CHECKING:
    import torch

_ALIGNMENT = 64  # of the arrays in a temporary file: a cache line


class Hints(NamedTuple):
    """What the user says of a file's tensors. `load` describes the fields."""

    keys: str | None = None
    values: str | None = None
    axes: str | None = None


class Layer(NamedTuple):
    """Where a layer's arrays lie. A layer without values has no parts for them."""

    keys: Parts
    values: Parts = ()

    @staticmethod
    def of(keys: Region, values: Region | None = None) -> "Layer":
        return Layer((keys,), (values,) if values else ())

    def rows(self, runs: Sequence[tuple[int, int]]) -> "Layer":
        """Picks these ranges of rows, in this order, from arrays that have one part each."""
        return Layer(*(tuple(part.rows(*run) for part in parts for run in runs) for parts in self))


@dataclass
class Contents:
    """The cache in a file. Its arrays are `[heads, tokens, dim]`, with or without a batch axis.

    A reader starts with `format` and `data`, and adds `layers`, `reading` and what else applies.

    Attributes:
        format: the name that a .kvc stores for the file's type; a key of `formats.SUFFIXES`.
        data: the bytes in which the arrays lie.
        reading: tells people which tensors were taken, and with which axes; empty if none was.
        tensor_names: the names of each layer's tensors, where the file has any.
        stacks: tensors that hold several arrays and nothing else, which the frame skips whole.
        exclusive: sorted ranges of bytes in which no reader of the file sees anything but the
            cache's arrays, though they are larger, such as the storage of a sliding window's view.
        dtypes: the cache's types by layer and kind, where the file holds wider ones.
        merged_heads: whether the file does not tell where one head ends and the next begins.
        deflated: whether `data` is an inflated copy of a zip file.
        doubts: guesses that the user should check.
        exact: where the states and the exact rows lie.
        unstaged: the file's bytes, in which those stay when the other arrays are staged.
        caveat: why the cache, taken out of the file, would not serve the model.
    """

    format: str
    data: Bytes
    reading: str = ""
    layers: list[Layer] = field(default_factory=list)
    tensor_names: list[Match] = field(default_factory=list)
    attributes: Attributes = field(default_factory=lambda: Attributes.from_json({}, layers=1))
    stacks: list[Region] = field(default_factory=list)
    exclusive: list[tuple[int, int]] = field(default_factory=list)
    dtypes: dict[tuple[int, str], str] = field(default_factory=dict)
    merged_heads: bool = False
    deflated: bool = False
    doubts: list[str] = field(default_factory=list)
    caveat: str = ""
    exact: dict[ExactLayout, Region] = field(default_factory=dict)
    unstaged: Bytes | None = None

    def add_exact(self, kind: str, name: str, region: Region) -> None:
        """Records a state, or exact rows. The latter must come first, as in a `KVCache`."""
        self.exact[ExactLayout.checked(kind, name, region.shape, region.dtype)] = region

    def set_starts(self, starts: list[int]) -> None:
        """Records the position of each layer's first token."""
        self.attributes = self.attributes._replace(start=one_if_alike(starts))

    def without_cache(self, why: str) -> "Contents":
        """Has the whole file kept exactly. A .kvc needs a layer, so the result has an empty one."""
        empty = Layer.of(Region.dense(0, (1, 0, 1), "float32"))
        return Contents(self.format, self.data, layers=[empty], deflated=self.deflated, caveat=why)

    def kept(self, first: int, end: int) -> Bytes:
        """Returns these bytes of the file, with zeros for those that are `exclusive`."""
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
        """Returns the cache's checked layout, in which f64 is narrowed to f32."""

        def form(layer: int, kind: str, parts: Parts) -> Form:
            dtype = "float32" if parts[0].dtype == "float64" else parts[0].dtype
            *heads, _, dim = parts[0].shape
            shape = (*heads, sum(part.tokens for part in parts), dim)
            return Form.checked(shape, self.dtypes.get((layer, kind), dtype))

        whole_number("the number of layers", len(self.layers), 1, MAX_LAYERS)
        keys = tuple(form(i, "keys", layer.keys) for i, layer in enumerate(self.layers))
        values = tuple(
            form(i, "values", layer.values) if layer.values else None
            for i, layer in enumerate(self.layers)
        )
        attributes = Attributes.checked(len(keys), *self.attributes)
        return Layout(keys, values if any(values) else None, attributes)

    def with_heads(self, heads: int) -> "Contents":
        """Splits every layer into this many heads, unless it has them already."""
        heads = whole_number("heads", heads, 1, MAX_DIM)
        for *_, found, _, width in (layer.keys[0].shape for layer in self.layers):
            if found != heads and (found != 1 or width % heads):
                raise KVCodecError(f"{found} heads of {width} channels do not make {heads} heads")
        return self._in_heads(lambda _: heads)

    def with_head_dim(self, dim: int) -> "Contents":
        """Splits each layer whose keys' width `dim` divides into heads of that width."""
        return self._in_heads(lambda width: 1 if width % dim else width // dim)

    def _in_heads(self, heads_for_width: Callable[[int], int]) -> "Contents":
        def split(layer: Layer) -> Layer:
            heads = heads_for_width(layer.keys[0].shape[-1])
            return Layer(*(tuple(part.in_heads(heads) for part in parts) for parts in layer))

        return replace(self, layers=list(map(split, self.layers)), merged_heads=False)

    def staged(self, workspace: Workspace) -> "Contents":
        """Returns contents that the coders can read, which may take a copy in a temporary file.

        In staged contents, every array is one plain region of the cache's own type.
        """
        layout = self.layout()
        each = [(self.parts(array), array.dtype) for array in layout.arrays]
        if all(len(p) == 1 and p[0].is_plain and p[0].dtype == dtype for p, dtype in each):
            return self
        copy = self.blank(layout, workspace)
        for source, target in self.paired_runs(copy):
            target.write(copy.data, source.array(self.data))
        return replace(
            self, data=copy.data, layers=copy.layers, stacks=[], dtypes={}, unstaged=self.data
        )

    def paired_runs(self, staged: "Contents") -> Iterator[tuple[Region, Region]]:
        """Yields each short run of tokens as it lies here, and as it lies in `staged`."""
        for array in self.layout().arrays:
            (whole,) = staged.parts(array)
            for first, run in short_runs(self.parts(array), 0, array.tokens):
                yield run, whole.rows(first, first + run.tokens)

    @staticmethod
    def blank(
        layout: Layout, workspace: Workspace, exact: Sequence[ExactLayout] = ()
    ) -> "Contents":
        """Makes room for a cache in a temporary file."""
        layers, size, places = [Layer(())] * len(layout.keys), 0, {}
        for array in layout.arrays:
            region = Region.dense(size, array.shape, array.dtype)
            layers[array.layer] = layers[array.layer]._replace(**{array.kind: (region,)})
            size += round_up(region.nbytes, _ALIGNMENT)
        for each in exact:
            places[each] = Region.dense(size, each.shape, each.dtype)
            size += round_up(each.nbytes, _ALIGNMENT)
        data = workspace.scratch(size)
        return Contents("", data, layers=layers, attributes=layout.attributes, exact=places)

    def cache(self, device: str = "cpu", *, copy: bool = False) -> "KVCache[torch.Tensor]":
        """Returns the cache of staged contents. On the CPU it is read-only views, unless `copy`."""

        def tensor(region: Region, data: Bytes) -> "torch.Tensor":
            release_mapped_memory()
            view = region.tensor(data)
            return (
                view.new_empty(view.shape, device=device).copy_(view) if copy else view.to(device)
            )

        return self._assembled(tensor)

    def host_cache(self) -> KVCache[Array]:
        """Returns that cache as read-only views, which are NumPy's where that has the type.

        They serve plain TKV2 and the search for RoPE, without an import of torch.
        """
        return self._assembled(Region.array)

    def _assembled(self, make: Callable[[Region, Bytes], Made]) -> KVCache[Made]:
        cache = KVCache.assemble(self.layout(), lambda array: make(self.parts(array)[0], self.data))
        for array, region in self.exact.items():
            data = self.data if self.unstaged is None else self.unstaged
            getattr(cache, array.kind)[array.name] = make(region, data)
        return cache
