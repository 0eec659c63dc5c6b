"""Describes how a model rotated its keys. A wrong RoPE costs bits, but never correctness."""

import contextlib
import math
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any

import numpy as np
import numpy.typing as npt

from kvcodec.errors import KVCodecError, brief, finite_number, positive_number, whole_number
from kvcodec.runtime.arrays import Doubles, Integers

# These limits bound what a header or a config can make us allocate.
MAX_DIM = 1 << 16
MAX_FREQUENCIES = 1 << 20  # in the tables of all layers together


@dataclass(frozen=True)
class Rope:
    """Rotary position embedding, by its base or by a table of frequencies.

    Attributes:
        theta: pair `i` of `dim` channels rotates by `theta ** (-2 i / dim)` radians per token.
        frequencies: radians per token for each pair, instead of `theta` and `dim`.
        dim: how many leading channels are rotated; all of them if None.
        interleaved: pairs are `(2i, 2i + 1)` rather than `(i, i + dim / 2)`.
        scale: what the model multiplied the rotated channels by. It stays in the coded values.
        on_values: the rotated array is the layer's `values`, as in DeepSeek's latent caches.
    """

    theta: float | None = None
    _: KW_ONLY
    frequencies: Sequence[float] | None = None
    dim: int | None = None
    interleaved: bool = False
    scale: float = 1.0
    on_values: bool = False

    def __post_init__(self) -> None:
        if (self.theta is None) == (self.frequencies is None):
            raise KVCodecError("Rope takes either theta or frequencies; for no RoPE pass rope=None")
        checked: dict[str, Any] = {"scale": positive_number("Rope's scale", self.scale)}
        if self.frequencies is None:
            checked["theta"] = finite_number("Rope's theta", self.theta)
            if checked["theta"] < 1e-30:
                raise KVCodecError(f"Rope's theta must be positive, not {checked['theta']:g}")
        else:
            checked["frequencies"] = _frequency_table(self.frequencies)
        if self.dim is not None:
            checked["dim"] = whole_number("Rope's dim", self.dim, 2, MAX_DIM)
            if self.dim % 2 or self.frequencies is not None:
                raise KVCodecError("Rope's dim must be even, and goes with theta only")
        if not (isinstance(self.interleaved, bool) and isinstance(self.on_values, bool)):
            raise KVCodecError("Rope's interleaved and on_values must be True or False")
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    @staticmethod
    def from_config(
        config: object, *, tokens: int | None = None
    ) -> "Rope | list[Rope | None] | None":
        """Reads `KVCache`'s `rope` from a transformers config, or from a parsed `config.json`.

        That is None for a model without RoPE, and a list if the layers differ. `tokens`, the
        sequence's length, matters to the `dynamic` and `longrope` types only.
        """
        from kvcodec.rope.config import rope_of_model

        return rope_of_model(config, tokens)

    def pairs(self, width: int) -> tuple[Integers, Integers, Doubles]:
        """Returns each pair's first channel, second channel and frequency, for a head's width."""
        if self.frequencies is not None:
            frequencies = np.array(self.frequencies[: width // 2], np.float64)
        else:
            dim = min(self.dim or width, width) // 2 * 2
            frequencies = np.float64(self.theta) ** (-np.arange(0, dim, 2) / max(dim, 1))
        index = np.arange(len(frequencies))
        if self.interleaved:
            return 2 * index, 2 * index + 1, frequencies
        return index, index + len(index), frequencies

    def rotate(self, x: npt.ArrayLike, *, start: int = 0, inverse: bool = False) -> Doubles:
        """Rotates `[..., tokens, dim]` from position `start`, in f64 and without `scale`."""
        out = np.array(x, np.float64)
        first, second, frequencies = self.pairs(out.shape[-1])
        angles = (start + np.arange(out.shape[-2]))[:, None] * frequencies
        cos, sin = np.cos(angles), np.sin(-angles if inverse else angles)
        a, b = out[..., first], out[..., second]
        out[..., first], out[..., second] = a * cos - b * sin, b * cos + a * sin
        return out


def _frequency_table(frequencies: object) -> tuple[float, ...]:
    table = frequencies.tolist() if hasattr(frequencies, "tolist") else frequencies
    if not isinstance(table, list | tuple) or not 0 < len(table) <= MAX_DIM // 2:
        raise KVCodecError(f"Rope's frequencies must be a list of 1 to {MAX_DIM // 2} numbers")
    if set(map(type, table)) <= {int, float}:  # a fast path for the long tables in headers
        with contextlib.suppress(OverflowError):
            if all(map(math.isfinite, table)):
                return tuple(map(float, table))
    return tuple(finite_number("a RoPE frequency", value) for value in table)


def within_table_limit(each_layer: Iterable[Rope | None]) -> list[Rope | None]:
    """Lists the layers' RoPEs, but stops as soon as their tables are too long together."""
    ropes, total = [], 0
    for rope in each_layer:
        ropes.append(rope)
        total += len(rope.frequencies) if rope and rope.frequencies else 0
        if total > MAX_FREQUENCIES:
            raise KVCodecError(f"the layers have more than {MAX_FREQUENCIES:,} RoPE frequencies")
    return ropes


def rope_to_json(rope: Rope) -> dict[str, object]:
    """Returns the fields that differ from their defaults."""
    values = ((field, getattr(rope, field.name)) for field in fields(rope))
    return {field.name: value for field, value in values if value != field.default}


def rope_from_json(entry: object) -> Rope:
    if not isinstance(entry, dict) or not entry.keys() <= {field.name for field in fields(Rope)}:
        raise KVCodecError(f"{brief(entry)} does not describe a RoPE")
    return Rope(**entry)
