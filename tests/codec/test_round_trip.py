"""Decoding each piece as it is coded gives the figures of `measure_errors`."""

import pytest
import torch
from support.caches import real

import kvcodec
from kvcodec import KVCache, KVCodecError, Rope
from kvcodec.codec.compression import Compression
from kvcodec.codec.quality import measure_errors
from kvcodec.codec.round_trip import RoundTrip
from kvcodec.container import Run
from kvcodec.runtime.native import lib
from kvcodec.tkv2.cpu import PATHS

DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2]


@pytest.fixture(autouse=True)
def _arrays_span_several_runs(monkeypatch):
    monkeypatch.setattr("kvcodec.runtime.threads._MAX_JOB_VALUES", 1 << 16)


def ragged(dtype):
    """Its layers differ in shape, start and strides, and one is empty."""
    keys = [
        real(2, 3, 2100, 34),
        real(2, 1, 0, 8),
        real(2, 1500, 2, 64).transpose(1, 2),
        real(2, 2, 6, 1030).transpose(2, 3),
        real(2, 1, 1, 40) / 2**13,  # subnormal in f16, and too short to be worth coding
    ]
    values = [real(2, 3, 2100, 7, skip=5) / 32, None, None, real(2, 2, 1030, 128), None]
    return KVCache(
        [each.to(dtype) for each in keys],
        [None if each is None else each.to(dtype) for each in values],
        rope=Rope(1e4),
        start=[0, 2100, 600, 1070, 2099],
        key_scale=3.0 if dtype.itemsize == 1 else None,
        states={"state": torch.arange(100)},
    )


def short_lived(runs):
    """Spoils each run's bytes once the next is asked for, as an encoder may."""
    for run in runs:
        yield Run(data := bytearray(run.data), run.sizes, run.checksums)
        data[:] = bytes(len(data))


def round_trip(cache, compared=None, threads=3, **options):
    coding, trip = (
        Compression(cache, threads=threads, **options),
        RoundTrip(compared or cache, threads),
    )
    header, runs = coding.coding()
    for _ in trip.watch(header, short_lived(runs)):
        pass
    return trip.errors(coding.encoder.spreads())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("options", [{}, {"max_error": 0.3}, {"bits": 5}, {"error": 1e-4}])
def test_the_figures_are_those_of_the_reference(dtype, options):
    cache = ragged(dtype)
    expected = measure_errors(cache, kvcodec.compress(cache, **options))
    found = round_trip(cache, **options)
    assert found == pytest.approx(expected, rel=1e-12, abs=0)
    assert found.largest == expected.largest
    assert found.largest > 0 or "error" in options


@pytest.mark.parametrize("dtype", DTYPES)
def test_they_depend_on_neither_instruction_set_nor_threads(dtype, monkeypatch):
    cache, found = ragged(dtype), {round_trip(ragged(dtype), threads=1)}
    for path in PATHS[: lib.best_path() + 1]:
        monkeypatch.setenv("KVCODEC_CPU", path)
        found.add(round_trip(cache))
    assert len(found) == 1


@pytest.mark.parametrize("dtype", DTYPES[:4])
@pytest.mark.parametrize("layer", [0, 2, 3, 4])
def test_lossless_pieces_must_match_in_every_bit(dtype, layer):
    cache, other = ragged(dtype), ragged(dtype)
    cache.keys[0][0, 0, 9, 0] = other.keys[0][0, 0, 9, 0] = torch.nan
    assert round_trip(cache, other, lossless=True).largest == 0
    other.keys[layer].view(getattr(torch, f"int{8 * dtype.itemsize}"))[-1, -1, -1, -1] ^= 1
    with pytest.raises(KVCodecError, match=f"{layer}.* did not come back bit for bit"):
        round_trip(cache, other, lossless=True)


def test_a_piece_that_does_not_decode_is_reported():
    cache = KVCache([real(2, 600, 64)])
    header, runs = Compression(cache, threads=1).coding()
    (run,) = runs
    damaged = bytearray(run.data)
    damaged[-2000:-1000] = bytes(1000)
    with pytest.raises(KVCodecError, match="does not decode"):
        list(RoundTrip(cache, 1).watch(header, iter([run._replace(data=damaged)])))
