"""A few numbers from each of a model's matrices, by which a profile knows its model.

A hash would not do: it changes when the same weights are loaded in another type, and it needs all
of them in one form. Numbers can be compared within a tolerance, and one matrix at a time.
weights.py reads them from a model or its files. docs/formats/profile.md has the definition.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kvcodec.errors import KVCodecError, brief, finite_number
from kvcodec.runtime.arithmetic import ceil_div
from kvcodec.runtime.inputs import is_size

_SAMPLED_VALUES = 16
_MAX_MATRICES = 2048  # A dense model of 126 layers has 883. Only experts can make it more.
# 2^64 divided by the golden ratio. Its multiples spread evenly, and fall in step with no head size.
_GOLDEN = 0x9E3779B97F4A7C15
# Rounding to bf16 moves a number by up to 2^-8 of its size, and rounding to fp16 moves a tiny one
# by up to 2^-25. Both of the numbers that are compared may have been rounded.
_RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE = 2**-7, 2**-24


class Matrix(NamedTuple):
    """One of a model's weights that has two axes.

    Attributes:
        name: its `short_name`.
        read: returns the numbers at these positions of the flattened matrix.
    """

    name: str
    shape: tuple[int, ...]
    read: Callable[[list[int]], list[float]]

    def sample(self) -> list[float] | None:
        """Returns the numbers that a fingerprint keeps, or None if some are not finite."""
        size = math.prod(self.shape)
        counts = range(1, _SAMPLED_VALUES + 1)
        values = self.read([(count * _GOLDEN % 2**64) * size >> 64 for count in counts])
        return values if all(map(math.isfinite, values)) else None


class Sample(NamedTuple):
    """What a fingerprint keeps of one `Matrix`."""

    name: str
    shape: tuple[int, ...]
    values: list[float]

    def matches(self, candidates: Sequence[Matrix]) -> bool | None:
        """Tells whether it is of one of these matrices, which have its name. None is "unknown"."""
        if candidates and all(math.prod(m.shape) != math.prod(self.shape) for m in candidates):
            return False
        samples = [matrix.sample() for matrix in candidates if matrix.shape == self.shape]
        if any(each and all(map(_is_close, each, self.values)) for each in samples):
            return True
        return False if samples and all(samples) else None


class Comparison(NamedTuple):
    """The names of a fingerprint's matrices, by what a model's turned out to be."""

    same: list[str]
    different: list[str]
    unknown: list[str]


class Fingerprint(NamedTuple):
    """The `weights` field of a profile's description."""

    samples: list[Sample]

    @staticmethod
    def of(matrices: Sequence[Matrix]) -> "Fingerprint":
        stride = max(ceil_div(len(matrices), _MAX_MATRICES), 1)
        samples = []
        for matrix in matrices[::stride]:
            if values := matrix.sample():
                shortened = [float(f"{value:.5g}") for value in values]  # far within the tolerance
                samples.append(Sample(matrix.name, matrix.shape, shortened))
        return Fingerprint(samples)

    @staticmethod
    def from_json(entries: object) -> "Fingerprint":
        if not isinstance(entries, list) or len(entries) > _MAX_MATRICES:
            raise KVCodecError(f"its weights are not a list of at most {_MAX_MATRICES} samples")
        return Fingerprint([_parsed_sample(entry) for entry in entries])

    def to_json(self) -> list[dict[str, object]]:
        return [each._asdict() | {"shape": list(each.shape)} for each in self.samples]

    def compare(self, matrices: Sequence[Matrix]) -> Comparison:
        by_name = defaultdict(list)  # A vision tower's layers may be named like the decoder's.
        for matrix in matrices:
            by_name[matrix.name].append(matrix)
        names: dict[bool | None, list[str]] = defaultdict(list)
        for sample in self.samples:
            names[sample.matches(by_name[sample.name])].append(sample.name)
        return Comparison(same=names[True], different=names[False], unknown=names[None])


def short_name(name: str) -> str:
    """Drops what comes before the list of layers, since programs and checkpoints differ in that.

    "model.layers.0.mlp.up_proj.weight" becomes "layers.0.mlp.up_proj.weight". A name without a
    layer's number keeps its last two words, as in "embed_tokens.weight".
    """
    words = [word for word in name.split(".") if word != "base_layer"]  # PEFT's wrapper
    number = next((index for index, word in enumerate(words) if word.isdecimal()), len(words) - 1)
    return ".".join(words[max(number - 1, 0) :])


def is_in_a_layer(name: str) -> bool:
    return any(word.isdecimal() for word in name.split("."))


def _is_close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=_RELATIVE_TOLERANCE, abs_tol=_ABSOLUTE_TOLERANCE)


def _parsed_sample(entry: object) -> Sample:
    match entry:
        case {"name": str(name), "shape": [rows, columns], "values": list(values), **rest} if (
            not rest and is_size(rows) and is_size(columns) and len(values) == _SAMPLED_VALUES
        ):
            return Sample(name, (rows, columns), [finite_number("a weight", x) for x in values])
    raise KVCodecError(f"{brief(entry)} is not a sample of its model's weights")
