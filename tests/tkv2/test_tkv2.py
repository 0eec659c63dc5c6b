"""TKV2's encoders and decoders, held against the reference and against each other."""

import numpy as np
import pytest
import torch
import xxhash
import zstandard
from support.caches import arrays, assert_same, moved, pieces_of, real, resealed, rotated, same_bits
from support.measured import checked_errors
from support.tkv2_reference import decode_array, is_stored, tiles_of

import kvcodec
from kvcodec import KVCache, KVCodecError, Rope, compress, decompress
from kvcodec.coding import uploads
from kvcodec.runtime.native import lib
from kvcodec.tkv2 import batching, family
from kvcodec.tkv2.cpu import PATHS

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2]


@pytest.fixture(params=[*PATHS, pytest.param("cuda", marks=pytest.mark.gpu)])
def engine(request, monkeypatch):
    """Forces one of the implementations, and gives its device."""
    if request.param == "cuda":
        return "cuda"
    if PATHS.index(request.param) > lib.best_path():
        pytest.skip(f"this processor has no {request.param}")
    monkeypatch.setenv("KVCODEC_CPU", request.param)
    return "cpu"


def spiky(*shape):
    """Channels of every width, and residuals of every size."""
    x = real(*shape) * 2 ** (torch.arange(shape[-1]) % 23 - 6.0)
    x[..., 7::19, :] *= 2 ** torch.arange(len(x[0, 7::19]))[:, None].remainder(8)
    return x


def cases():
    rope, crossed = Rope(1e4), Rope(1e4, interleaved=True)
    partial = Rope(frequencies=[1, 0.1, 0.01])
    shifted = real(3, 300, 64) + torch.arange(64) - 20
    yield (
        "usual",
        KVCache([rotated(shifted, rope).bfloat16()], [real(3, 300, 64).half()], rope=rope),
        {},
    )
    # Full tiles of bf16 have loops of their own, which are left for escapes and raw bits.
    jumpy = real(2, 96, 64)
    jumpy[:, [33, 63, 64, 95], ::9] *= 40
    yield "full tiles", KVCache([jumpy.bfloat16()], [jumpy.bfloat16()], rope=rope, start=64), {}
    yield "full tiles with sinks", KVCache([jumpy.bfloat16()], rope=crossed), {"max_error": 0.05}
    yield "full tiles with raw bits", KVCache([spiky(1, 64, 128).bfloat16()]), {"max_error": 16}
    yield "two pieces", KVCache([real(1, 1030, 8)], start=2), {"error": 0.02}
    yield "interleaved", KVCache([real(5, 40, 80).bfloat16()], rope=crossed, start=10**6), {}
    yield "odd", KVCache([real(2, 2, 35, 13).half()], rope=partial), {"max_error": 0.1}
    yield "coarse", KVCache([shifted[:1].bfloat16()]), {"error": 0.8}
    yield "spiky", KVCache([spiky(2, 90, 48)]), {"max_error": 16}
    yield "wide", KVCache([spiky(2, 90, 8) + 1e3]), {"max_error": 0.004}
    yield "verbatim", KVCache([spiky(1, 40, 24).bfloat16()], rope=rope), {"max_error": 1e-4}
    odd_rows = real(3, 270, 80)  # a tile holds parts of two heads
    odd_rows[:, [0, 31, 32, 255, 269]] *= 0.05
    odd_rows[1, 70] *= 1e-20
    yield "small rows", KVCache([odd_rows.bfloat16(), odd_rows[:1, :40, :64].half()]), {}
    odd_rows[:, [2, 64]], odd_rows[1, 100:260] = 0, 0
    yield "zero and small rows", KVCache([odd_rows.bfloat16()], rope=rope), {"max_error": 0.2}
    yield "zero rows on the lattice", KVCache([odd_rows[:2, :130].clone()]), {}
    yield "lossless zero rows", KVCache([odd_rows[:2, :130].half()]), {"lossless": True}
    masked = real(2, 90, 64) * (torch.arange(90) % 3 == 0)[:, None]
    yield "signed zeros", KVCache([masked.bfloat16()]), {"lossless": True}
    repeated = [real(1, 100, 16, skip=16 * layer) for layer in range(6)]
    for x in repeated:
        x[:, 20:] = x[:, 19:20]
    yield "repeated token", KVCache(repeated), {}
    yield "stored tail", KVCache([real(3, 1025, 1).bfloat16()], [real(1, 1025, 2).half()]), {}
    yield "stored", KVCache([real(2, 2, 1, 13).bfloat16()], rope=partial, start=9), {}
    for dtype in DTYPES:
        cache = KVCache([shifted[:, :70, :44].to(dtype)], rope=crossed)
        yield f"lossless {dtype}", cache, {"lossless": True}


each_case = pytest.mark.parametrize(
    ("cache", "options"), [pytest.param(*case[1:], id=case[0]) for case in cases()]
)
_references = {}


def reference(data):
    if data not in _references:
        header, pieces = pieces_of(data)
        bounds = zip(
            header.layout.arrays, header.first_pieces, header.first_pieces[1:], strict=False
        )
        _references[data] = [
            decode_array(array, header.piece_tokens, pieces[first], pieces[first + 1 : end])
            for array, first, end in bounds
        ]
    return _references[data]


def test_the_cases_reach_every_part_of_the_format():
    seen = set()
    for _, cache, options in cases():
        header, pieces = pieces_of(compress(cache, **options))
        ends = zip(header.layout.arrays, header.first_pieces, header.first_pieces[1:], strict=False)
        for array, first, end in ends:
            own = pieces[first + 1 : end]
            seen.add(("stored", *sorted(set(map(is_stored, own)))))
            for *_, trailer in tiles_of(array, header.piece_tokens, own):
                seen.add(("rows", trailer.zeros.any(), bool(trailer.small)))
                seen |= {("signs", trailer.signs), ("shrunk", trailer.shrink > 0)}
    both = (False, True)
    assert seen >= {("stored", True), ("stored", False, True), ("signs", 1), ("shrunk", True)}
    assert seen >= {("rows", zeros, small) for zeros in both for small in both}


@each_case
@pytest.mark.parametrize("engine", PATHS, indirect=True)
def test_the_encoder_measures_the_errors_that_decoding_shows(cache, options, engine):
    checked_errors(cache, **options)


@each_case
def test_decoders_agree_with_the_reference(cache, options, engine):
    data = compress(moved(cache, engine), **options)
    own, wide = (moved(decompress(data, device=engine, dtype=d), "cpu") for d in (None, "f32"))
    for array, expected in zip(cache.layout().arrays, reference(data), strict=True):
        got = wide.array(array).reshape(expected.shape)
        if expected.dtype == np.int64:
            codes = expected.astype(f"u{own.array(array).itemsize}")
            assert own.array(array).view(torch.uint8).numpy().tobytes() == codes.tobytes()
            assert same_bits(own.array(array), cache.array(array))
        elif array.rope:
            turned = array.rope.rotate(expected, start=array.start)
            assert np.abs(got.numpy() - turned).max() < 2**-18 * np.abs(turned).max()
        else:
            assert np.array_equal(got, expected)
        assert same_bits(own.array(array), wide.array(array).to(own.array(array).dtype))


@each_case
def test_all_implementations_write_and_read_the_same_bits(cache, options, engine, monkeypatch):
    data = compress(moved(cache, engine), **options)
    back = decompress(data, device=engine, dtype="f32")
    monkeypatch.setenv("KVCODEC_CPU", "portable")
    assert compress(cache, **options) == data
    assert_same(moved(back, "cpu"), decompress(data, dtype="f32"))


@each_case
def test_the_digest_is_that_of_what_would_be_stored(cache, options, engine):
    data = compress(cache, **options)
    ready = kvcodec.plan(data, device=engine)
    ready.run(decode_only=True)
    patterns = (x.view(torch.int32) for x in arrays(decompress(data, dtype="f32")))
    if all(array.dim % 4 == 0 for array in cache.layout().arrays):  # absent channels count too
        assert ready.check() == sum(x.sum().item() for x in patterns) % 2**32
    ready.check()


@pytest.mark.parametrize("tokens", [(0, 320), (31, 257), (64, 96), (300, 301)], ids=str)
def test_full_tiles_store_only_the_rows_that_have_slots(tokens, engine):
    x = real(2, 320, 64).bfloat16()
    x[:, 40::50, 3] *= 40
    data = compress(KVCache([x], [x], rope=Rope(1e4)))
    slots = torch.randperm(320, generator=torch.Generator().manual_seed(0))[: tokens[1] - tokens[0]]
    slots[5:99:7] = slots[128:160] = -1
    pages = torch.zeros(2, 1, 20, 2, 16, 64, dtype=torch.bfloat16, device=engine)
    kvcodec.decompress_into(data, *pages, tokens=tokens, slots=slots)
    wide = torch.stack(arrays(decompress(data, tokens=tokens, dtype="f32")))
    expected = torch.zeros(2, 2, 320, 64, dtype=torch.bfloat16)
    expected[:, :, slots[slots >= 0]] = wide[:, :, slots >= 0].bfloat16()
    assert same_bits(pages[:, 0].transpose(1, 2).flatten(2, 3), expected)


def test_a_forged_step_cannot_make_a_full_tile_infinite(engine):
    header, (table, piece) = pieces_of(compress(KVCache([real(1, 64, 128).bfloat16()], start=9)))
    table[:4] = np.float32(2**126).tobytes()
    back = decompress(resealed(header, [table, piece]), device=engine).keys[0]
    assert back.abs().max() == torch.finfo(torch.bfloat16).max


def test_the_frequency_tables_never_change():
    tables = b"".join(family.decoding_table(lossless).tobytes() for lossless in (False, True))
    assert xxhash.xxh3_64_hexdigest(tables) == "ca423ee228047870"


def test_a_path_that_the_processor_lacks_is_refused(small, monkeypatch):
    monkeypatch.setenv("KVCODEC_CPU", "neon")
    with pytest.raises(KVCodecError, match="this processor has portable"):
        compress(small)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_lossless_keeps_every_bit_pattern(dtype, engine):
    patterns = torch.randperm(2**16).to(torch.int16).view(dtype).reshape(2, -1, 64)
    ordinary = real(2, 300, 64).to(dtype)
    ordinary.view(torch.uint8)[1, 40:43] = 255  # NaN
    cache = KVCache([patterns, ordinary, torch.zeros_like(ordinary)], rope=Rope(1e4))
    data = compress(moved(cache, engine), lossless=True)
    assert len(data) <= kvcodec.max_size(cache, lossless=True)
    assert_same(moved(decompress(data, device=engine), "cpu"), cache)
    for wide, original in zip(
        decompress(data, device=engine, dtype="f32").keys, cache.keys, strict=True
    ):
        torch.testing.assert_close(wide.cpu(), original.float(), rtol=0, atol=0, equal_nan=True)


def test_lossless_ranges_pages_and_types(small, device):
    data = compress(moved(small, device), lossless=True)
    pages = torch.zeros(2, 3, 20, 3, 16, 64, dtype=torch.bfloat16, device=device)
    kvcodec.decompress_into(data, *pages, tokens=(100, 116), slots=range(32, 48))
    assert same_bits(pages[1, :, 2], torch.stack(small.values)[:, :, 100:116])
    assert pages.count_nonzero() == pages[:, :, 2].count_nonzero()
    with pytest.raises(KVCodecError, match="range of the output type"):
        decompress(
            compress(KVCache([real(1, 9, 8) * 1e6]), lossless=True), dtype="f16", device=device
        )
    lossy = compress(KVCache(small.keys, small.values, start=256))
    with pytest.raises(KVCodecError, match="some chunks are lossless"):
        decompress([data, lossy], device=device)
    for options in ({"error": 0.1}, {"codec": "tkv1"}):
        with pytest.raises(KVCodecError, match="lossless"):
            compress(small, lossless=True, **options)


def test_sizes_on_a_real_cache(sample):
    raw = torch.stack(arrays(sample)).view(torch.uint8).numpy().tobytes()
    lossless = len(compress(sample, lossless=True))
    assert len(raw) / lossless > 1.5 > len(raw) / len(zstandard.compress(raw, 1))
    assert len(compress(sample)) < 0.96 * len(compress(sample, codec="tkv1"))
    widened = KVCache([keys.float() for keys in sample.keys], [v.float() for v in sample.values])
    assert len(compress(widened, lossless=True)) < 1.01 * lossless


@pytest.mark.parametrize(
    ("shape", "lossless"), [((3, 270, 48), False), ((3, 270, 48), True), ((4, 288, 64), False)]
)
def test_damage_is_noticed_and_stays_in_bounds(shape, lossless, engine):
    x = spiky(*shape).bfloat16()
    x[1, 260:263], x[2, 264:267] = 0, x[2, 264:267] * 1e-4
    header, pieces = pieces_of(compress(KVCache([x], rope=Rope(1e4)), lossless=lossless))
    rng, refused = np.random.default_rng(0), 0
    for trial in range(120):
        changed = [bytearray(piece) for piece in pieces]
        piece = changed[trial % 4 > 0]
        at, size = int(rng.integers(len(piece))) >> trial % 3 * 6, int(rng.choice([1, 1, 64]))
        piece[at : at + size] = bytes(
            byte ^ int(rng.integers(1, 256)) for byte in piece[at : at + size]
        )
        out = torch.zeros(3, *x.shape, dtype=[x.dtype, torch.float32][trial % 2], device=engine)
        try:
            kvcodec.decompress_into(resealed(header, changed), out[1:2])
        except KVCodecError:
            refused += 1
        assert not out[::2].any()
    assert refused > (40 if lossless else 70)  # raw bits and means can change and stay sound


@pytest.mark.parametrize(
    ("back", "forged"),
    [
        (8, b"\xff\xff\xff\x7f"),  # a trailer longer than its tile
        (8, b"\x08\0\0\0"),  # too short for its mask
        (4, b"\x02"),
        (2, b"\x09"),  # a step that has shrunk too far
        (1, b"\x01"),  # signs, in a lossy mode
        (16, b"\xff" * 4),  # more small rows than there is room for
        (16, bytes(7) + b"\x80"),  # one beyond the last token
        (88, b"\0\0\xc0\x7f"),  # a unit that is NaN
    ],
)
def test_a_false_trailer_is_refused(back, forged, engine):
    x = torch.randn(1, 40, 64)
    x[0, 9] *= 0.01
    header, (table, piece) = pieces_of(compress(KVCache([x], start=9)))
    assert piece[-8:] == bytes([88, 0, 0, 0, 0, 1, 0, 0])
    piece[len(piece) - back : len(piece) - back + len(forged)] = forged
    with pytest.raises(KVCodecError, match="inconsistent"):
        decompress(resealed(header, [table, piece]), device=engine)


@pytest.mark.gpu
def test_gpu_checksums_for_pieces_of_every_length():
    stored = [real(heads, 1, dim) for dim in range(2, 66, 2) for heads in (1, 2)]
    coded = [real(1, n, 4) for n in range(1, 170)] + [real(9, 1024, 128), real(1, 99, 32)]
    data = compress(moved(KVCache(coded + stored), "cuda"), error=1e-3)
    assert set(range(16, 264, 8)) <= set(map(len, pieces_of(data)[1]))
    kvcodec.verify(data)
    kvcodec.plan(data, device="cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"lossless": True}, {"max_error": 1e-4}], ids=str)
def test_large_caches_pass_through_small_buffers(sample, options, monkeypatch):
    monkeypatch.setattr(uploads, "MIN_UPLOAD_BYTES", 1 << 16)
    monkeypatch.setattr(batching, "MIN_WORKING_BYTES", 1 << 18)
    out = torch.empty(kvcodec.max_size(sample), dtype=torch.uint8, pin_memory=True)
    data = out[: kvcodec.compress_into(out, moved(sample, "cuda"), **options)]
    assert data.numpy().tobytes() == compress(sample, **options)
    for wanted in ({"verify": False}, {}, {"verify": False, "layers": range(29, 0, -2)}):
        assert_same(
            moved(decompress(data, device="cuda", **wanted), "cpu"), decompress(data, **wanted)
        )


@pytest.mark.gpu
def test_a_cache_spread_over_devices(small):
    spread = KVCache([small.keys[0].cuda(), *small.keys[1:]], [v.cuda() for v in small.values])
    assert compress(spread) == compress(KVCache(small.keys, small.values))
