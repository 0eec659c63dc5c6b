"""Lossy pieces are measured as they are coded, and lossless ones are decoded and compared."""

import pytest
import torch
from support.caches import real
from support.measured import checked_errors, measured

from kvcodec import KVCache, KVCodecError, Rope
from kvcodec.codec.compression import Compression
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


def round_trip(cache, compared):
    header, runs = Compression(cache, threads=3, lossless=True).coding()
    list(RoundTrip(compared, 3).watch(header, short_lived(runs)))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("options", [{}, {"max_error": 0.3}, {"bits": 5}, {"error": 1e-4}])
def test_the_figures_are_those_of_the_reference(dtype, options):
    found = checked_errors(ragged(dtype), threads=3, **options)
    assert found.largest > 0 or "error" in options


@pytest.mark.parametrize("dtype", DTYPES)
def test_they_depend_on_neither_instruction_set_nor_threads(dtype, monkeypatch):
    cache, found = ragged(dtype), {measured(ragged(dtype), threads=1)}
    for path in PATHS[: lib.best_path() + 1]:
        monkeypatch.setenv("KVCODEC_CPU", path)
        found.add(measured(cache, threads=3))
    assert len(found) == 1


@pytest.mark.parametrize("dtype", DTYPES)
def test_values_at_the_limit_of_their_type_are_clamped_as_by_a_decoder(dtype):
    limit = torch.finfo(dtype).max
    x = (real(2, 300, 64).double() * limit / 2).clamp(-limit, limit)
    for error in (0.1, 0.2, 0.4):  # Whether the limit is rounded upwards depends on the step.
        checked_errors(KVCache([x.to(dtype)]), error=error)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_errors_whose_squares_are_below_f32_count(dtype):
    assert checked_errors(KVCache([(real(2, 300, 64) * 1e-30).to(dtype)])).relative > 0.05


def test_a_run_that_outgrows_its_room_is_counted_once(monkeypatch):
    monkeypatch.setattr("kvcodec.tkv2.cpu.likely_room", lambda *_: 1024)
    checked_errors(ragged(torch.bfloat16))


def test_a_lossless_file_is_decoded_as_it_is_written(monkeypatch):
    cache = ragged(torch.bfloat16)
    assert measured(cache, lossless=True)[1] == (0, 0, 0)
    other = ragged(torch.bfloat16)
    other.keys[0][0, 0, 0, 0] += 1
    monkeypatch.setattr("kvcodec.codec.compression.RoundTrip", lambda _, n: RoundTrip(other, n))
    with pytest.raises(KVCodecError, match="did not come back bit for bit"):
        measured(cache, lossless=True, threads=1)


@pytest.mark.parametrize("dtype", DTYPES[:4])
@pytest.mark.parametrize("layer", [0, 2, 3, 4])
def test_lossless_pieces_must_match_in_every_bit(dtype, layer):
    cache, other = ragged(dtype), ragged(dtype)
    cache.keys[0][0, 0, 9, 0] = other.keys[0][0, 0, 9, 0] = torch.nan
    round_trip(cache, other)
    other.keys[layer].view(getattr(torch, f"int{8 * dtype.itemsize}"))[-1, -1, -1, -1] ^= 1
    with pytest.raises(KVCodecError, match=f"{layer}.* did not come back bit for bit"):
        round_trip(cache, other)


def test_a_piece_that_does_not_decode_is_reported():
    cache = KVCache([real(2, 600, 64)])
    header, runs = Compression(cache, threads=1, lossless=True).coding()
    (run,) = runs
    damaged = bytearray(run.data)
    damaged[-2000:-1000] = bytes(1000)
    with pytest.raises(KVCodecError, match="does not decode"):
        list(RoundTrip(cache, 1).watch(header, iter([run._replace(data=damaged)])))
