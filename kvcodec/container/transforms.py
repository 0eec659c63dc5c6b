"""What a header says of the transform that was applied in front of the coder.

A record is all that `info` and `verify` need to find their way through the pieces. Restoring the
cache also takes the `Transform` itself (coding/protocols.py).
"""

import re
from dataclasses import dataclass
from typing import ClassVar, Protocol

from kvcodec.errors import KVCodecError, brief, positive_number, whole_number
from kvcodec.layout import Attributes, Form, Layout
from kvcodec.rope import MAX_DIM
from kvcodec.runtime.arithmetic import ceil_div

BLOCKS, FIRST_POSITION = "blocks", "first_position"  # the names of side pieces
MIXED_TOKENS = 256  # in a block
MAX_MIXED_FEATURES = 1 << 16  # in a layer
_STRIP_FEATURES, _MAX_TILE_STRIPS = 128, 3
_MAX_STEP = 1e30  # so that a step fits f32


class TransformRecord(Protocol):
    """The header's `transform` field.

    Attributes:
        kind: names the transform.
    """

    kind: ClassVar[str]

    @property
    def couples_arrays(self) -> bool:
        """Whether a layer's rows depend on other layers' pieces."""

    @property
    def hash(self) -> str | None:
        """Identifies the profile that the user must bring to decode the pieces, if any."""

    def coded_layout(self, layout: Layout) -> Layout | None:
        """Returns the arrays that the coder is given in place of those of `layout`, if any."""

    def side_pieces(self, layout: Layout) -> dict[str, int]:
        """Returns the names of the transform's own pieces, and how many there are of each."""

    def min_side_bytes(self, layout: Layout) -> int:
        """Returns the least that its own pieces take, which bounds what a reader allocates."""

    def to_json(self) -> dict[str, object]: ...


@dataclass(frozen=True)
class MixRecord:
    """The tokens were mixed, with or without a profile (docs/formats/mixing.md)."""

    kind: ClassVar[str] = "mix"

    tile_strips: int
    hash: str | None = None

    @staticmethod
    def of(record: "TransformRecord | None") -> "MixRecord":
        assert isinstance(record, MixRecord)
        return record

    @property
    def couples_arrays(self) -> bool:
        return self.hash is not None

    def coded_layout(self, layout: Layout) -> None:
        return None

    def side_pieces(self, layout: Layout) -> dict[str, int]:
        """Each block has a piece for its basis, and then one for each layer."""
        return {BLOCKS: self._blocks(layout) * (1 + len(layout.keys))}

    def min_side_bytes(self, layout: Layout) -> int:
        """Even a tile of zeros has four bytes in its piece's directory."""
        tiles = (ceil_div(n, _STRIP_FEATURES * self.tile_strips) for n in layout.features)
        return 4 * self._blocks(layout) * sum(tiles)

    def _blocks(self, layout: Layout) -> int:
        return layout.arrays[0].sequences * ceil_div(layout.tokens, MIXED_TOKENS)

    def to_json(self) -> dict[str, object]:
        profile = {"profile": self.hash} if self.hash else {}
        return {"kind": self.kind, "tile_strips": self.tile_strips, **profile}


def can_be_mixed(layout: Layout) -> bool:
    """All arrays must hold the same tokens, since one basis mixes them all."""
    return layout.is_aligned and max(layout.features) <= MAX_MIXED_FEATURES


@dataclass(frozen=True)
class ProfileRecord:
    """A profile was applied without mixing, and each layer became one array of coefficients.

    Nothing is written so any more.
    """

    kind: ClassVar[str] = "profile"
    couples_arrays: ClassVar[bool] = True  # a layer is predicted from the layers before it

    hash: str
    step: float
    axes: tuple[int, ...]  # how many coefficients each layer has for a token

    def coded_layout(self, layout: Layout) -> Layout:
        first = layout.arrays[0]
        forms = tuple(Form((first.sequences, first.tokens, n), "float16") for n in self.axes)
        return Layout(forms, None, Attributes.from_json({"start": first.start}, len(forms)))

    def side_pieces(self, layout: Layout) -> dict[str, int]:
        """Position 0 is kept as it is, since attention leans on it more than on any other."""
        return {FIRST_POSITION: int(layout.start == 0 and layout.tokens > 0)}

    def min_side_bytes(self, layout: Layout) -> int:
        return 0

    def to_json(self) -> dict[str, object]:
        return {"profile": self.hash, "step": self.step, "axes": self.axes}


def record_from_json(entries: object, layout: Layout) -> TransformRecord:
    """Each kind has a case here. A record without a `kind` field is a profile's."""
    match entries:
        case {"kind": MixRecord.kind, "tile_strips": strips, **rest} if (
            all(name == "profile" and _is_hash(value) for name, value in rest.items())
        ) and can_be_mixed(layout):
            strips = whole_number("tile_strips", strips, 1, _MAX_TILE_STRIPS)
            return MixRecord(strips, str(rest["profile"]) if rest else None)
        case {"profile": str(digest), "step": step, "axes": list(axes), **rest} if (
            not rest and _is_hash(digest) and len(axes) == len(layout.keys)
        ):
            step = min(positive_number("the step", step), _MAX_STEP)
            counts = tuple(whole_number("a count of axes", n, 1, MAX_DIM) for n in axes)
            return ProfileRecord(digest, step, counts)
    raise KVCodecError(f"{brief(entries)} does not describe a transform of this cache")


def _is_hash(value: object) -> bool:
    return isinstance(value, str) and bool(re.fullmatch("[0-9a-f]{32}", value))
