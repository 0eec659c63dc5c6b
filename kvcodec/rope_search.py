"""Finds a cache's RoPE from its keys.

Keys have large means. RoPE turns each pair's mean at the pair's frequency, so that frequency
stands out in the pair's spectrum along the tokens. A RoPE's *gain* is the mean, over pairs, of the
logarithm of how much undoing it shrinks their variance.
"""

import math
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from kvcodec.cache import KVCache
from kvcodec.coding.rate import SINKS
from kvcodec.rope import Rope
from kvcodec.rope.config import Ropes as Ropes
from kvcodec.rope.layers import each_layer, one_if_alike
from kvcodec.runtime.arrays import Array, Doubles, Floats, Integers, as_tensor, is_tensor

FEWEST_TOKENS = 12
_WIDEST = 1024
_HEADS, _TOKENS, _BINS = 4, 256, 1024  # of a sample, and of its spectrum
_BASES = np.array([digits * 10.0**power for power in range(1, 8) for digits in range(10, 100)])
_USUAL_BASES = {1e4, 5e4, 1e5, 5e5, 1e6, 5e6, 1e7}
_STRETCHES = np.array([1, 2, 4, 8])  # of linear scaling
_FINALISTS = 8
_SCALINGS = [  # these slow only pairs that hardly turn within a short sample
    {"rope_type": kind, "factor": factor, "original_max_position_embeddings": trained}
    | {"low_freq_factor": 1, "high_freq_factor": 4, "attention_factor": 1}
    for kind, factor, trained in [
        ("llama3", 8, 8192),
        ("llama3", 32, 8192),
        ("yarn", 4, 32768),
        ("yarn", 32, 4096),
        ("yarn", 40, 4096),
    ]
]


class Fit(NamedTuple):
    rope: Ropes
    gain: float


def _gathered(array: Array, tokens: Integers) -> Any:
    if is_tensor(array) and array.itemsize == 1:  # torch 2.9 cannot index fp8
        return array.view(sys.modules["torch"].uint8)[:, tokens].view(array.dtype)
    return as_tensor(array[:, tokens])


class _Sample(NamedTuple):
    rows: Floats  # [heads, tokens, dim], each of length 1 so that no token outweighs the rest
    positions: Integers

    @staticmethod
    def of(array: Array, *, spread: bool) -> "_Sample":
        """The first tokens after the sinks, or tokens from all over."""
        array = array[0] if array.ndim == 4 else array
        count = array.shape[1] - SINKS
        positions = np.arange(min(count, _TOKENS))
        if spread and count > _TOKENS:  # at random: even steps would confuse frequencies
            positions = np.sort(np.random.default_rng(0).choice(count, _TOKENS, replace=False))
        rows = _gathered(array[:_HEADS], positions + SINKS).cpu().double().numpy()
        rows = np.where(np.isfinite(rows), rows, 0)
        rows /= np.maximum(np.linalg.norm(rows, axis=2, keepdims=True), 1e-300)
        return _Sample(rows.astype(np.float32), positions)

    @property
    def noise(self) -> float:
        """A gain that chance does not reach."""
        heads, tokens, dim = self.rows.shape
        return 0.01 + 12 / (tokens * math.sqrt(heads * dim))

    def pairs(self, rope: Rope) -> tuple[Any, Doubles]:
        """Complex `[heads, pairs, tokens]`, each of mean square 1; and their frequencies."""
        first, second, frequencies = rope.pairs(self.rows.shape[2])
        z = (self.rows[..., first] + 1j * self.rows[..., second]).transpose(0, 2, 1)
        return z / np.sqrt(np.mean(np.abs(z) ** 2, 2, keepdims=True) + 1e-30), frequencies

    def gain(self, rope: Rope | None) -> float:
        if rope is None:
            return 0.0
        z, frequencies = self.pairs(rope)
        angles = (frequencies[:, None] * self.positions % (2 * np.pi)).astype(np.float32)
        turned = z * (np.cos(angles) - 1j * np.sin(angles))
        return self._per_pair((_shrinking(turned.mean(2)) - _shrinking(z.mean(2))).sum())

    def scan(self, pairing: Rope) -> Doubles:
        """The gain of every stretch and base, roughly. The tokens must be consecutive."""
        z, _ = self.pairs(pairing)
        spectra = _shrinking(np.fft.fft(z, _BINS) / z.shape[2]).sum(0)
        return self._per_pair(spectra.take(_bins(len(spectra))).sum(2) - spectra[:, 0].sum())

    def _per_pair(self, total: Any) -> Any:
        return total / (len(self.rows) * (self.rows.shape[2] // 2))


@lru_cache(maxsize=16)
def _bins(pairs: int) -> Any:
    """`[stretches, bases, pairs]`: where each frequency lies in the pairs' flattened spectra."""
    index = np.arange(pairs)
    frequencies = _BASES[:, None] ** (-index / pairs) / _STRETCHES[:, None, None]
    return (np.rint(frequencies * _BINS / (2 * np.pi)) + _BINS * index).astype(np.int32)


def _shrinking(means: Any) -> Any:
    return -np.log(1.001 - (means.real**2 + means.imag**2))


def find_rope(cache: KVCache) -> Fit:
    """What `KVCache(rope=...)` needs; None if the keys show none."""
    found = _find(cache.keys, on_values=False)
    if found.rope is None and cache.values and cache.values[0] is not None:
        if cache.values[0].shape[-1] < cache.keys[0].shape[-1]:  # a latent cache
            return _find(cache.values, on_values=True)
    return found


def checked_rope(cache: KVCache, rope: Ropes) -> tuple[Ropes, bool]:
    """With the pairing that the keys show, and whether they bear the RoPE out at all.

    The same model's pairs differ between programs: llama.cpp interleaves Llama's.
    """
    given = each_layer(rope, len(cache.keys))
    swapped = [each and replace(each, interleaved=not each.interleaved) for each in given]
    gains, noise = np.zeros(2), 0.0
    for layer in _some([layer for layer, each in enumerate(given) if each]):
        arrays = cache.values if given[layer].on_values else cache.keys
        if arrays and _is_usable(arrays[layer]):
            sample = _Sample.of(arrays[layer], spread=True)
            gains += sample.gain(given[layer]), sample.gain(swapped[layer])
            noise += sample.noise
    if gains[1] > max(gains[0], 0) + noise:
        return one_if_alike(swapped), True
    return rope, bool(gains[0] >= -noise)


def likeliest(readings: Sequence[tuple[Array, Rope | None]]) -> int:
    """Which of several readings of one layer's keys, each with its RoPE, the numbers bear out.

    It is the first, unless another is better by more than chance.
    """
    if len(readings) == 1 or not all(_is_usable(array) for array, _ in readings):
        return 0
    samples = [_Sample.of(array, spread=True) for array, _ in readings]
    gains = np.array([each.gain(rope) for each, (_, rope) in zip(samples, readings, strict=True)])
    return int(gains.argmax()) if gains.max() > gains[0] + samples[0].noise else 0


def _find(arrays: Sequence[Array], on_values: bool) -> Fit:
    ropes: list[Rope | None] = [None] * len(arrays)
    by_width, total = defaultdict(list), 0.0
    for layer, array in enumerate(arrays):
        if _is_usable(array):
            by_width[array.shape[-1]].append(layer)
    for layers in list(by_width.values())[:4]:
        candidates = _candidates([arrays[layer] for layer in _some(layers)])
        for layer in layers if candidates else ():
            sample = _Sample.of(arrays[layer], spread=True)
            choices = [*candidates, None]
            gains = np.array([sample.gain(choice) for choice in choices])
            best = int(gains.argmax()) if gains.max() > gains[0] + sample.noise else 0
            ropes[layer], total = choices[best], total + gains[best]
    ropes = [rope and replace(rope, on_values=on_values) for rope in ropes]
    return Fit(one_if_alike(ropes), total / len(arrays))


def _candidates(arrays: list[Array]) -> list[Rope]:
    """The RoPE of most of these layers, then that of most of those that it does not suit."""
    width = arrays[0].shape[-1]
    parts = {width * 3 // 4, width // 2, width * 2 // 5, width // 4, 64, 32}
    dims = [None, *sorted(dim for dim in parts if 4 <= dim < width and not dim % 2)]
    pairings = [Rope(1, dim=dim, interleaved=each) for dim in dims for each in (False, True)]
    starts = [_Sample.of(array, spread=False) for array in arrays]
    scans = np.array([[sample.scan(pairing) for pairing in pairings] for sample in starts])
    samples = [_Sample.of(array, spread=True) for array in arrays]
    noise = np.array([sample.noise for sample in samples])
    own_best = scans.max((1, 2, 3))
    left = np.flatnonzero(own_best > noise / 2)
    found: list[Rope] = []
    while len(left) and len(found) < 3:
        scan = scans[left].sum(0)
        pairing, stretch, base = np.unravel_index(scan.argmax(), scan.shape)
        suited = scans[left, pairing, stretch, base] > 0.6 * own_best[left] - noise[left]
        group = [samples[i] for i in (left[suited] if suited.any() else left)]
        # A short sample cannot tell pairs that turn slowly from those that stand still.
        close = np.flatnonzero(scan.max((1, 2)) >= 0.8 * scan.max())
        finest = (_finest(group, pairings[each], scan[each]) for each in close)
        rope, gain, _ = max(finest, key=lambda each: each[2])
        if gain < group[0].noise + 0.01:
            break
        found.append(rope)
        left = left[~suited]
    return found


def _finest(samples: list[_Sample], pairing: Rope, scan: Doubles) -> tuple[Rope, float, float]:
    """Tries the scan's best on tokens from all over. Gives its gain, plain and with its odds."""
    row = scan.max(1).argmax()
    stretch, best_bases = int(_STRETCHES[row]), _BASES[scan[row].argsort()[-_FINALISTS:]].tolist()
    bases = sorted({*best_bases, *_USUAL_BASES})

    def gain(rope: Rope) -> float:
        return sum(sample.gain(rope) for sample in samples) / len(samples)

    def scaled(base: float, scaling: dict[str, Any]) -> Rope:
        dim = pairing.dim or samples[0].rows.shape[2]
        rope = Rope.from_config({"head_dim": dim, "rope_theta": base, "rope_scaling": scaling})
        assert isinstance(rope, Rope)
        return replace(rope, interleaved=pairing.interleaved)

    def plain(base: float) -> Rope:
        linear = {"rope_type": "linear", "factor": stretch}
        return replace(pairing, theta=base) if stretch == 1 else scaled(base, linear)

    def odds(base: float) -> float:
        """Short samples hardly tell neighbours apart, so what models often use goes first."""
        return (1.05 if base in _USUAL_BASES else 1) * (1 if pairing.dim else 1.03)

    base = max(bases, key=lambda base: gain(plain(base)) * odds(base))
    best, most = plain(base), gain(plain(base))
    for scaling in _SCALINGS if stretch == 1 and samples[0].positions[-1] > _TOKENS else ():
        if (own := gain(rope := scaled(base, scaling))) > 1.02 * most:
            best, most = rope, own
    return best, most, most * odds(base)


def _is_usable(array: Array) -> bool:
    return (
        array is not None and array.shape[-2] >= FEWEST_TOKENS and 4 <= array.shape[-1] <= _WIDEST
    )


def _some(layers: list[int]) -> list[int]:
    """Six in a row, which shows any usual pattern of layer types, and two others."""
    middle = max(len(layers) // 2 - 3, 0)
    return sorted({*layers[1:2], *layers[middle : middle + 6], *layers[-1:]})
