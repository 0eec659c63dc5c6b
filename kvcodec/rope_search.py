"""Finds a cache's RoPE from its keys.

Keys have large means. RoPE rotates each pair's mean at the pair's frequency, so that frequency
stands out in the pair's spectrum along the tokens. A RoPE's *gain* is the mean, over pairs, of the
logarithm of how much undoing it shrinks their variance.

The search has three stages:

1. `_Pairs.scan` rates every pairing, base and linear scaling at once, from one FFT of the first
   tokens of a few layers.
2. `_refine` measures the best of those on tokens from the whole sequence, and tries other scalings.
3. `_find` gives each layer the candidate that suits it, or no RoPE.

The thresholds are empirical. They trade finding a RoPE in few tokens against finding one in noise.
tests/test_rope_search.py and benchmarks/rope_search.py show the effect of a change.
"""

import math
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple, TypeGuard

import numpy as np
import numpy.typing as npt

from kvcodec.cache import KVCache
from kvcodec.coding.rate import SINKS
from kvcodec.rope import Rope
from kvcodec.rope.config import Ropes as Ropes
from kvcodec.rope.families import Settings
from kvcodec.rope.layers import each_layer, one_if_alike
from kvcodec.runtime.arrays import Array, Doubles, Floats, Integers, is_tensor
from kvcodec.runtime.host_arrays import as_doubles
from kvcodec.runtime.mappings import release_mapped_memory

_Complex = npt.NDArray[np.complex64]
_Positions = tuple[int, ...]  # a tuple, so that `lru_cache` can hash it

_MIN_TOKENS, _MAX_DIM = 12, 1024  # Shorter or wider arrays are not searched.
_HEADS, _TOKENS, _BINS = 4, 256, 1024  # the size of a sample, and of its spectrum
_MAX_WIDTHS, _MAX_ROPES = 4, 3  # the head widths that are searched, and the RoPEs sought for each
_BASES = np.array([digits * 10.0**power for power in range(1, 8) for digits in range(10, 100)])
_USUAL_BASES = {1e4, 5e4, 1e5, 5e5, 1e6, 5e6, 1e7}
_LINEAR_FACTORS = np.array([1, 2, 4, 8])
_FINALISTS = 8  # the scan's best bases, which are measured again
# A RoPE suits a layer that reaches the first share of its own best gain with it. Pairings that
# reach the second share of the best pairing's gain are all refined.
_SUITED_SHARE, _CLOSE_SHARE = 0.6, 0.8
# Short samples hardly tell neighbours apart, so gains are weighted towards what models often use.
_USUAL_BASE_PRIOR, _FULL_WIDTH_PRIOR, _UNSCALED_PRIOR = 1.05, 1.03, 1.02
# Chance reaches a gain of the floor plus the scale over `tokens * sqrt(heads * dim)`. A candidate
# must beat that by the margin, because it is the best of many.
_NOISE_FLOOR, _NOISE_SCALE, _FINDING_MARGIN = 0.01, 12, 0.01
_VARIANCE_FLOOR = 0.001  # keeps the gain of a constant pair finite
_SCALINGS = [  # The scan cannot see these: they only slow pairs that hardly turn in a short sample.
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
    """What `find_rope` found, and its mean gain over the layers."""

    rope: Ropes
    gain: float


def _gathered(array: Array, tokens: Integers) -> Doubles:
    if is_tensor(array) and array.itemsize == 1:  # torch 2.9 cannot index fp8
        array = array.view(sys.modules["torch"].uint8)[:, tokens].view(array.dtype)
    elif isinstance(array, np.ndarray):  # NumPy would copy bf16 slowly, byte by byte.
        array = array.view(f"u{array.itemsize}")[:, tokens].view(array.dtype)
    else:
        array = array[:, tokens]
    release_mapped_memory()  # In a mapped file, each scattered row brings its neighbours with it.
    return as_doubles(array)


class _Sample(NamedTuple):
    """A few heads and tokens of one layer's keys."""

    rows: Floats  # [heads, tokens, dim], each of length 1 so that no token outweighs the rest
    positions: _Positions

    @staticmethod
    def of(array: Array, *, scattered: bool) -> "_Sample":
        """Takes the first tokens after the sinks, or tokens scattered over the whole sequence."""
        array = array[0] if array.ndim == 4 else array
        count = array.shape[1] - SINKS
        positions = np.arange(min(count, _TOKENS))
        if scattered and count > _TOKENS:  # at random, since even strides would alias
            positions = np.sort(np.random.default_rng(0).choice(count, _TOKENS, replace=False))
        rows = _gathered(array[:_HEADS], positions + SINKS)
        rows = np.where(np.isfinite(rows), rows, 0)
        rows /= np.maximum(np.linalg.norm(rows, axis=2, keepdims=True), 1e-300)
        return _Sample(rows.astype(np.float32), tuple(positions.tolist()))

    @property
    def noise(self) -> float:
        """The gain that chance does not reach in a sample of this size."""
        heads, tokens, dim = self.rows.shape
        return _NOISE_FLOOR + _NOISE_SCALE / (tokens * math.sqrt(heads * dim))

    def paired(self, rope: Rope) -> "_Pairs":
        """Pairs the channels as this RoPE does. Its frequencies play no part."""
        heads, tokens, dim = self.rows.shape
        first, second, _ = rope.pairs(dim)
        z, channels = np.empty((heads, len(first), tokens), np.complex64), self.rows.mT
        z.real, z.imag = channels[:, first], channels[:, second]
        mean_squares = np.vecdot(z, z).real[..., None] / tokens
        z *= 1 / np.sqrt(mean_squares + 1e-30)  # NumPy divides complex numbers slowly.
        return _Pairs(z, self.positions, dim, float(_log_shrink(z.mean(2)).sum()))

    def gain(self, rope: Rope | None) -> float:
        return 0.0 if rope is None else self.paired(rope).gain(rope)


class _Pairs(NamedTuple):
    """A sample's channels as complex numbers, for all the RoPEs that pair them alike."""

    z: _Complex  # [heads, pairs, tokens], each pair of mean square 1
    positions: _Positions
    dim: int
    plain_shrink: float  # the sum of `_log_shrink` over the pairs, with no RoPE undone

    def gain(self, rope: Rope) -> float:
        # `vecdot` conjugates its first argument, which undoes the rotations.
        sums = np.vecdot(_rotations(rope, self.dim, self.positions), self.z)
        shrink = float(_log_shrink(sums * (1 / len(self.positions))).sum())
        return (shrink - self.plain_shrink) / self.full_count

    def scan(self) -> Floats:
        """Returns rough gains as `[linear factors, bases]`. The tokens must be consecutive."""
        # NumPy uses vectors of f32 only if it need not pad, and only with this norm.
        tokens, padded = len(self.positions), np.zeros((*self.z.shape[:2], _BINS), np.complex64)
        padded[..., :tokens] = self.z * (_BINS / tokens)
        means = np.fft.fft(padded, norm="forward").astype(np.complex64, copy=False)
        spectra = _log_shrink(means).sum(0)
        return (spectra.take(_bins(len(spectra))).sum(2) - self.plain_shrink) / self.full_count

    @property
    def full_count(self) -> int:
        """How many pairs the sample would have with a RoPE of full width."""
        return len(self.z) * (self.dim // 2)


@lru_cache(maxsize=_MAX_ROPES)  # Layers of the same shape are sampled at the same positions.
def _rotations(rope: Rope, dim: int, positions: _Positions) -> _Complex:
    """Returns how the RoPE turns each pair, as `[pairs, tokens]` of magnitude 1."""
    _, _, frequencies = rope.pairs(dim)
    angles = (frequencies[:, None] * np.array(positions) % (2 * np.pi)).astype(np.float32)
    return np.cos(angles) + 1j * np.sin(angles)


@lru_cache(maxsize=16)
def _bins(pairs: int) -> npt.NDArray[np.int32]:
    """Returns each frequency's index in the flattened spectra, as `[factors, bases, pairs]`."""
    index = np.arange(pairs)
    frequencies = _BASES[:, None] ** (-index / pairs) / _LINEAR_FACTORS[:, None, None]
    return (np.rint(frequencies * _BINS / (2 * np.pi)) + _BINS * index).astype(np.int32)


def _log_shrink(means: _Complex) -> Floats:
    """Returns -log of the variance that a mean leaves of 1."""
    return -np.log(1 + _VARIANCE_FLOOR - (means.real**2 + means.imag**2))


def find_rope(cache: KVCache) -> Fit:
    """Finds a cache's RoPE. The result's `rope` is for `KVCache`; None if the keys show none."""
    found = _find(cache.keys, on_values=False)
    if found.rope is None and cache.values and cache.values[0] is not None:
        if cache.values[0].shape[-1] < cache.keys[0].shape[-1]:  # a latent cache
            return _find(cache.values, on_values=True)
    return found


def checked_rope(cache: KVCache, rope: Ropes) -> tuple[Ropes, bool]:
    """Returns the RoPE with the pairing that the keys show, and whether it fits them at all.

    The same model's pairs differ between programs: llama.cpp interleaves Llama's.
    """
    given = each_layer(rope, len(cache.keys))
    swapped = [each and replace(each, interleaved=not each.interleaved) for each in given]
    gains, noise = np.zeros(2), 0.0
    rotated = {layer: each for layer, each in enumerate(given) if each}
    for layer in _probed_layers(list(rotated)):
        arrays = cache.values if rotated[layer].on_values else cache.keys
        if arrays and _is_usable(array := arrays[layer]):
            sample = _Sample.of(array, scattered=True)
            gains += sample.gain(given[layer]), sample.gain(swapped[layer])
            noise += sample.noise
    if gains[1] > max(gains[0], 0) + noise:
        return one_if_alike(swapped), True
    return rope, bool(gains[0] >= -noise)


def likeliest(readings: Sequence[tuple[Array, Rope | None]]) -> int:
    """Returns the index of the reading of a layer's keys that fits its own RoPE best.

    That is the first, unless another is better by more than chance.
    """
    if len(readings) == 1 or not all(_is_usable(array) for array, _ in readings):
        return 0
    samples = [_Sample.of(array, scattered=True) for array, _ in readings]
    gains = [each.gain(rope) for each, (_, rope) in zip(samples, readings, strict=True)]
    return _clearly_best(gains, samples[0].noise)


def _clearly_best(gains: list[float], noise: float) -> int:
    """Returns the index of the largest gain if it beats the first by more than noise, or else 0."""
    return int(np.argmax(gains)) if np.max(gains) > gains[0] + noise else 0


def _find(arrays: Sequence[Array | None], *, on_values: bool) -> Fit:
    """Searches layers of the same width together, since they mostly share a RoPE."""
    ropes: list[Rope | None] = [None] * len(arrays)
    by_width, total = defaultdict[int, dict[int, Array]](dict), 0.0
    for layer, array in enumerate(arrays):
        if _is_usable(array):
            by_width[array.shape[-1]][layer] = array
    for group in list(by_width.values())[:_MAX_WIDTHS]:
        if not (candidates := _candidates([group[i] for i in _probed_layers(list(group))])):
            continue
        choices = [*(replace(rope, on_values=on_values) for rope in candidates), None]
        for layer, array in group.items():
            sample = _Sample.of(array, scattered=True)
            gains = [sample.gain(choice) for choice in choices]
            best = _clearly_best(gains, sample.noise)
            ropes[layer], total = choices[best], total + gains[best]
    return Fit(one_if_alike(ropes), total / len(arrays))


def _candidates(arrays: list[Array]) -> list[Rope]:
    """Returns the RoPE that suits most of these layers, then the one for most of the rest."""
    width = arrays[0].shape[-1]
    parts = {width * 3 // 4, width // 2, width * 2 // 5, width // 4, 64, 32}  # partial RoPEs
    dims = [None, *sorted(dim for dim in parts if 4 <= dim < width and not dim % 2)]
    pairings = [Rope(1, dim=dim, interleaved=each) for dim in dims for each in (False, True)]
    starts = [_Sample.of(array, scattered=False) for array in arrays]
    scans = np.array([[sample.paired(pairing).scan() for pairing in pairings] for sample in starts])
    samples = [_Sample.of(array, scattered=True) for array in arrays]
    noise = np.array([sample.noise for sample in samples])
    own_best = scans.max((1, 2, 3))
    left = np.flatnonzero(own_best > noise / 2)
    found: list[Rope] = []
    while len(left) and len(found) < _MAX_ROPES:
        scan = scans[left].sum(0)
        pairing, factor, base = np.unravel_index(scan.argmax(), scan.shape)
        suited = scans[left, pairing, factor, base] > _SUITED_SHARE * own_best[left] - noise[left]
        group = [samples[i] for i in (left[suited] if suited.any() else left)]
        # A short sample cannot tell pairs that turn slowly from those that stand still.
        close = np.flatnonzero(scan.max((1, 2)) >= _CLOSE_SHARE * scan.max())
        refined = (_refine(group, pairings[each], scan[each]) for each in close)
        best = max(refined, key=lambda each: each.gain * each.prior)
        if best.gain < group[0].noise + _FINDING_MARGIN:
            break
        found.append(best.rope)
        left = left[~suited]
    return found


class _Candidate(NamedTuple):
    rope: Rope
    gain: float
    prior: float


def _refine(samples: list[_Sample], pairing: Rope, scan: Doubles) -> _Candidate:
    """Measures the scan's best bases, and the usual ones, on scattered tokens."""
    row = scan.max(1).argmax()
    factor, best_bases = (
        int(_LINEAR_FACTORS[row]),
        _BASES[scan[row].argsort()[-_FINALISTS:]].tolist(),
    )
    bases = sorted({*best_bases, *_USUAL_BASES})
    paired = [sample.paired(pairing) for sample in samples]

    def gain(rope: Rope) -> float:
        return sum(pairs.gain(rope) for pairs in paired) / len(paired)

    def scaled(base: float, scaling: Settings) -> Rope:
        dim = pairing.dim or samples[0].rows.shape[2]
        rope = Rope.from_config({"head_dim": dim, "rope_theta": base, "rope_scaling": scaling})
        assert isinstance(rope, Rope)
        return replace(rope, interleaved=pairing.interleaved)

    def plain(base: float) -> Rope:
        linear = {"rope_type": "linear", "factor": factor}
        return replace(pairing, theta=base) if factor == 1 else scaled(base, linear)

    def prior(base: float) -> float:
        of_base = _USUAL_BASE_PRIOR if base in _USUAL_BASES else 1
        return of_base * (1 if pairing.dim else _FULL_WIDTH_PRIOR)

    base = max(bases, key=lambda base: gain(plain(base)) * prior(base))
    best, best_gain = plain(base), gain(plain(base))
    if factor == 1 and samples[0].positions[-1] > _TOKENS:
        for rope in (scaled(base, scaling) for scaling in _SCALINGS):
            if (own := gain(rope)) > _UNSCALED_PRIOR * best_gain:
                best, best_gain = rope, own
    return _Candidate(best, best_gain, prior(base))


def _is_usable(x: Array | None) -> TypeGuard[Array]:
    return x is not None and x.shape[-2] >= _MIN_TOKENS and 4 <= x.shape[-1] <= _MAX_DIM


def _probed_layers(layers: list[int]) -> list[int]:
    """Picks six layers in a row, which show any usual pattern of layer types, and two others."""
    middle = max(len(layers) // 2 - 3, 0)
    return sorted({*layers[1:2], *layers[middle : middle + 6], *layers[-1:]})
