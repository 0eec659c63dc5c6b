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

FIRST_POSITION = "first_position"  # the name of a profile's side piece
_MAX_STEP = 1e30  # so that a step fits f32


class TransformRecord(Protocol):
    """The header's `transform` field.

    Attributes:
        kind: names the transform.
        couples_arrays: whether an array's rows depend on other arrays' pieces.
    """

    kind: ClassVar[str]
    couples_arrays: ClassVar[bool]

    @property
    def hash(self) -> str:
        """Identifies what the user must bring to decode the pieces."""

    def coded_layout(self, layout: Layout) -> Layout:
        """Returns the arrays that the coder is given in place of those of `layout`."""

    def side_pieces(self, layout: Layout) -> dict[str, int]:
        """Returns the names of the transform's own pieces, and how many there are of each."""

    def to_json(self) -> dict[str, object]: ...


@dataclass(frozen=True)
class ProfileRecord:
    """How a profile was applied: each layer became one array of coefficients."""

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

    def to_json(self) -> dict[str, object]:
        return {"profile": self.hash, "step": self.step, "axes": self.axes}


def record_from_json(entries: object, layout: Layout) -> TransformRecord:
    """Each kind has a case here. A record without a `kind` field is a profile's."""
    match entries:
        case {"profile": str(digest), "step": step, "axes": list(axes), **rest} if (
            not rest and re.fullmatch("[0-9a-f]{32}", digest) and len(axes) == len(layout.keys)
        ):
            step = min(positive_number("the step", step), _MAX_STEP)
            counts = tuple(whole_number("a count of axes", n, 1, MAX_DIM) for n in axes)
            return ProfileRecord(digest, step, counts)
    raise KVCodecError(f"{brief(entries)} does not describe the use of a profile")
