"""For any cache, coding, chunks, range and destination, a part equals that slice of the whole.

KVCODEC_FUZZ_RUNS sets the number of examples.
"""

import os
from dataclasses import dataclass
from itertools import pairwise

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.caches import arrays, moved, real, same_bits
from support.profiles import random_profile

import kvcodec
from kvcodec import KVCache, Rope, compress, decompress
from kvcodec.cache import keys_and_values
from kvcodec.codec import sections
from kvcodec.coding import uploads
from kvcodec.mixing import decoding as mixed_decoding
from kvcodec.profile import decoding
from kvcodec.tkv2 import batching

DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn, torch.float8_e5m2]
ROPES = [
    None,
    Rope(1e4),
    Rope(1e4, interleaved=True),
    Rope(frequencies=[1, 0.1, 0.01]),
    Rope(1e6, on_values=True),
]
SETTINGS = {
    "tkv2": [{}, {"error": 0.4}, {"max_error": 0.01}],
    "tkv1": [{"codec": "tkv1"}, {"codec": "tkv1", "max_error": 0.01}],
    "lossless": [{"lossless": True}],
    "mix": [{"mix": True}, {"mix": True, "error": 0.4}, {}],
    "profile": [{}, {"kl": 1e-4}],
}
UNTOUCHED = 96  # exact in every type

seeded = settings(
    max_examples=int(os.environ.get("KVCODEC_FUZZ_RUNS", "40")),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


@dataclass
class Coded:
    cache: KVCache
    chunks: list
    profile: object

    def __repr__(self):
        return f"{self.cache.layout().to_json()} in {len(self.chunks)} chunks"


def draw_array(draw, batch, tokens):
    heads, dim = draw(st.integers(1, 3)), draw(st.sampled_from([64, 80, 16, 7, 136]))
    x = real(*batch, heads, tokens, dim, skip=draw(st.integers(0, 999)))
    for factor in draw(st.lists(st.sampled_from([0, 0.02, 20]), max_size=3)):  # odd rows
        first, step = draw(st.integers(0, tokens)), draw(st.sampled_from([1, 7, 300]))
        x[..., draw(st.integers(0, heads - 1)) :, first::step, :] *= factor
    return x.clamp(-90, 90).to(draw(st.sampled_from(DTYPES)))


def draw_coded(draw, path, device):
    """Lengths lie near those of a group, a tile and a piece, where something new begins."""
    tokens = draw(st.sampled_from([33, 1, 256, 300, 1024, 1300])) + draw(st.integers(-1, 1))
    layers = draw(st.integers(1, 9 if tokens < 400 else 3))
    batch, start = draw(st.sampled_from([(), (1,), (2,)])), draw(st.sampled_from([0, 2, 10**6]))
    keys = [draw_array(draw, batch, tokens) for _ in range(layers)]
    values = [
        draw_array(draw, batch, tokens) if draw(st.integers(0, 3)) < 3 else None for _ in keys
    ]
    ropes = [draw(st.sampled_from(ROPES)) for _ in keys]
    cache = KVCache(keys, values, rope=ropes, start=start)
    profile = random_profile(cache, draw(st.integers(1, 4))) if path == "profile" else None

    chunks = []
    for t0, t1 in pairwise(
        [0, *sorted(draw(st.lists(st.integers(0, tokens), max_size=3))), tokens]
    ):
        part = keys_and_values(cache.layout(), lambda a, t=slice(t0, t1): cache.array(a)[..., t, :])
        chunk = moved(KVCache(*part, rope=ropes, start=start + t0), device)
        options = {"profile": profile, **draw(st.sampled_from(SETTINGS[path]))}
        chunks.append(compress(chunk, threads=draw(st.sampled_from([1, 3])), **options))
        assert len(chunks[-1]) <= kvcodec.max_size(chunk, **options)
    return Coded(cache, chunks, profile)


def whole_of(coded):
    """f32, from each chunk by itself, on one thread of the CPU."""
    each = [
        arrays(decompress(chunk, profile=coded.profile, dtype="f32", threads=1))
        for chunk in coded.chunks
    ]
    return [torch.cat(parts, -2) for parts in zip(*each, strict=True)]


def make_buffers_small(patch, draw):
    for name in ("_CPU_GROUP", "_GPU_GROUP"):
        patch.setattr(decoding, name, draw(st.sampled_from([1, 3, 8])))
    for name in ("_THREAD_VALUES", "_MAX_GPU_VALUES"):
        patch.setattr(mixed_decoding, name, draw(st.sampled_from([1, 1 << 18, 1 << 21])))
    patch.setattr(uploads, "MIN_UPLOAD_BYTES", 1 << 12)
    patch.setattr(batching, "MIN_WORKING_BYTES", 1 << 14)
    patch.setattr(sections, "_SECTION_BYTES", 1 << 16)


def assert_alike(got, expected, coded):
    is_mixed = any(kvcodec.info(chunk).mixed for chunk in coded.chunks)
    if coded.profile is None and (got.is_cpu or not is_mixed):
        assert same_bits(got, expected.to(got.dtype))
    else:
        # Matrix products round differently for different numbers of rows. A GPU's are fp16, and
        # carry the rounding of one array's large values into the arrays that it predicts: by up
        # to 0.0011 of the cache's largest value, in 800 examples with that rounding simulated.
        peaks = [x.float().abs().max().item() for x in arrays(coded.cache) if x.numel()]
        tolerance = 1e-3 if got.is_cpu else 0.03 + 0.002 * max(peaks, default=0)
        rounding = torch.finfo(got.dtype).eps
        torch.testing.assert_close(got.cpu().float(), expected, rtol=rounding, atol=tolerance)


def fill_pages(draw, decode, wanted, tokens, dtype, device):
    """Gives the arrays that were decoded into scattered pages."""
    size = draw(st.sampled_from([16, 1, 5]))
    count = tokens // size + 2
    slots = torch.randperm(count * size, generator=torch.Generator().manual_seed(0))[:tokens]

    def pages_for(array):
        shape = (count, size, array.shape[-3], array.dim)
        return torch.full(shape, UNTOUCHED, dtype=dtype, device=device).transpose(1, 2)

    pool = KVCache.assemble(wanted, pages_for)
    decode(pool.keys, pool.values, slots=slots.to(draw(st.sampled_from(["cpu", device]))))
    rows = [pages.transpose(1, 2).flatten(0, 1) for pages in arrays(pool)]
    unused = ~torch.isin(torch.arange(count * size), slots)
    assert all((each[unused] == UNTOUCHED).all() for each in rows)
    return [
        each[slots].transpose(0, 1).reshape(array.shape)
        for each, array in zip(rows, wanted.arrays, strict=True)
    ]


def fill_views(draw, decode, wanted, tokens, dtype, device):
    """Gives the arrays that were decoded into the middles of larger buffers."""
    margin, transposed, buffers = draw(st.sampled_from([2, 1])), draw(st.booleans()), []

    def view_for(array):
        shape = (*array.shape[:-2], tokens + 2, array.dim + 2 * margin)
        buffer = torch.full(shape, UNTOUCHED, dtype=dtype, device=device)
        buffers.append(buffer.mT.contiguous().mT if transposed else buffer)
        return buffers[-1][..., 1:-1, margin:-margin]

    views = KVCache.assemble(wanted, view_for)
    decode(views.keys, views.values)
    found = [view.clone() for view in arrays(views)]
    for view in arrays(views):
        view.fill_(UNTOUCHED)
    assert all((buffer == UNTOUCHED).all() for buffer in buffers)
    return found


@pytest.mark.parametrize("path", SETTINGS)
@seeded
@given(st.data())
def test_a_part_equals_that_slice_of_the_whole(path, device, several_threads, data):
    draw = data.draw
    with pytest.MonkeyPatch.context() as patch:
        make_buffers_small(patch, draw)
        coded = draw_coded(draw, path, device)
        layout = coded.cache.layout()
        cuts = st.integers(0, layout.tokens)
        t0, t1 = (0, layout.tokens) if draw(st.booleans()) else sorted([draw(cuts), draw(cuts)])
        layers = draw(st.permutations(range(len(layout.keys))))[draw(st.integers(-9, -1)) :]
        options = {"tokens": (t0, t1), "layers": layers, "profile": coded.profile}
        options |= {"verify": draw(st.booleans()), "threads": draw(st.sampled_from([3, 1]))}
        dtype = draw(st.sampled_from(DTYPES[:3]))

        def decode(keys, values, slots=None):
            if draw(st.booleans()):
                return kvcodec.decompress_into(coded.chunks, keys, values, slots=slots, **options)
            ready = kvcodec.plan(coded.chunks, device=device, **options)
            for _ in range(2):
                ready.run(keys, values, slots=slots)
            ready.check()

        part = decompress(coded.chunks, device=device, dtype=dtype, **options)
        one_sequence = layout.arrays[0].heads == layout.arrays[0].shape[-3]
        fill = draw(st.sampled_from([fill_pages, fill_views] if one_sequence else [fill_views]))
        filled = fill(draw, decode, part.layout(), t1 - t0, dtype, device)

    whole = dict(zip((array[:2] for array in layout.arrays), whole_of(coded), strict=True))
    for array, other in zip(part.layout().arrays, filled, strict=True):
        expected = whole[layers[array.layer], array.kind][..., t0:t1, :]
        assert_alike(part.array(array), expected, coded)
        assert_alike(other, expected, coded)


@pytest.mark.parametrize("path", SETTINGS)
@settings(seeded, max_examples=seeded.max_examples // 2)
@given(st.data())
def test_the_whole_is_the_cache_that_went_in(path, device, several_threads, data):
    with pytest.MonkeyPatch.context() as patch:
        make_buffers_small(patch, data.draw)
        coded = draw_coded(data.draw, path, device)
        chunk = data.draw(st.sampled_from(coded.chunks))
        parts = []
        sections.decode_sections(
            chunk,
            lambda part: parts.append(part._replace(rows=torch.as_tensor(part.rows).clone())),
            profile=coded.profile,
            device=device,
            dtype="f32",
        )
    for original, back in zip(arrays(coded.cache), whole_of(coded), strict=True):
        if path == "lossless":
            assert same_bits(back, original.float())
        assert (
            back - original.float()
        ).norm() <= 0.45 * original.float().norm() + 0.2 * back.numel() ** 0.5

    alone = decompress(chunk, profile=coded.profile, dtype="f32")
    assert sum(part.rows.numel() for part in parts) == alone.layout().size
    for array, first, rows in parts:
        assert_alike(rows, alone.array(array)[..., first : first + rows.shape[-2], :], coded)
