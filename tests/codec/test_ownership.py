"""Whatever a user drops is freed at once, and no call depends on what an earlier one checked."""

import gc
import tracemalloc
import weakref

import pytest
import torch
from support.caches import arrays, moved, real, same_bits
from support.profiles import random_profile

import kvcodec
from kvcodec import KVCache, KVCodecError
from kvcodec.container import Container, Header, header


def cache_at(start, **attributes):
    values = real(2, 40, 16)
    values[:, 9] /= 100  # small rows
    return KVCache([real(2, 40, 16, skip=5)] * 2, [values] * 2, start=start, **attributes)


def options_for(method, cache):
    if method == "profile":
        return {"profile": random_profile(cache)}
    return {"mix": True} if method == "mix" else {"codec": method}


def living_headers():
    """Counts those that an owner holds, beside the process's latest."""
    header._latest.clear()
    return sum(type(each) is Header for each in gc.get_objects())


def use_every_call(method, device):
    """Returns weak references to the plan, the profile and the bytes that it used."""
    cache = moved(cache_at(0), device)
    options = options_for(method, cache)
    data = torch.frombuffer(bytearray(kvcodec.compress(cache, **options)), dtype=torch.uint8)
    profile = options.get("profile")
    out = kvcodec.decompress(data, device=device, profile=profile)
    kvcodec.decompress_into(data, out.keys, out.values, profile=profile)
    ready = kvcodec.plan(data, device=device, profile=profile)
    ready.run(out.keys, out.values)
    ready.check()
    return [weakref.ref(each) for each in (ready, data, *arrays(out), profile or ready)]


@pytest.mark.parametrize("method", ["tkv2", "tkv1", "mix", "profile"])
def test_plans_profiles_bytes_and_tensors_are_freed(method, device, no_collector):
    def on_gpu():
        return torch.cuda.memory_allocated() if device == "cuda" else 0

    assert not any(each() is not None for each in use_every_call(method, device))
    before = on_gpu()  # with the constant tables
    use_every_call(method, device)
    assert on_gpu() == before


@pytest.mark.parametrize("method", ["tkv2", "tkv1", "mix", "profile"])
def test_a_plan_lets_go_of_the_callers_buffer(method, device, no_collector):
    options = options_for(method, cache := cache_at(0))
    data = bytearray(kvcodec.compress(cache, **options))
    expected = kvcodec.decompress(data, device=device, profile=options.get("profile"))
    ready = kvcodec.plan(data, device=device, profile=options.get("profile"))
    data.clear()  # which fails while a view of it lives
    out = KVCache.assemble(expected.layout(), lambda array: expected.array(array) * 0)
    ready.run(out.keys, out.values)
    ready.check()
    assert all(map(same_bits, arrays(out), arrays(expected)))


def test_large_headers_are_not_kept(no_collector):
    def decode(number):
        kvcodec.decompress(kvcodec.compress(cache_at(0, metadata={"ids": [number] * 30_000})))

    decode(1000)
    tracemalloc.start()
    for number in range(10):
        decode(1001 + number)
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 100_000  # one header's text has 150,000 bytes


@pytest.mark.parametrize("method", ["tkv2", "profile"])
def test_the_headers_of_many_chunks_go_with_their_owner(method, no_collector):
    options = options_for(method, cache_at(0))
    before = living_headers()
    chunks = [Container(kvcodec.compress(cache_at(40 * n), **options)) for n in range(1, 100)]
    assert kvcodec.decompress(chunks, profile=options.get("profile")).tokens == 99 * 40
    assert living_headers() >= before + 99
    del chunks
    assert living_headers() == before


def test_only_the_latest_headers_stay(no_collector):
    before = living_headers()
    for start in range(5000, 5100):
        kvcodec.decompress(kvcodec.compress(cache_at(start)))
    assert len(header._latest) == 64
    assert living_headers() == before


def without_storage(x):
    x.untyped_storage().resize_(0)  # as libraries that offload tensors leave them
    return x


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda x: torch.empty_like(x, device="meta"), "is on meta"),
        (lambda x: torch._neg_view(x), "negated view"),
        (without_storage, "no memory"),
        (lambda x: without_storage(torch.stack([x, x])[1]), "no memory"),
    ],
    ids=["meta", "negated", "without storage", "a view without storage"],
)
def test_a_bad_destination_is_refused_after_a_good_one_of_its_shape(spoil, cause, device):
    data = kvcodec.compress(cache_at(0))
    out = kvcodec.decompress(data, device=device)
    kvcodec.decompress_into(data, out.keys, out.values)
    with pytest.raises(KVCodecError, match=cause):
        kvcodec.decompress_into(data, out.keys, [out.values[0], spoil(out.values[1])])


def test_a_source_without_storage_is_refused(device):
    with pytest.raises(KVCodecError, match="no memory"):
        kvcodec.compress(KVCache([without_storage(real(2, 40, 16).to(device).clone())]))


def test_a_store_parses_a_header_once_and_frees_it(tmp_path, monkeypatch, no_collector):
    """A bounded cache of headers made every load beyond its size parse them all again."""
    rows, ids, before = real(1, 600, 2), list(range(600)), living_headers()
    with kvcodec.PrefixStore(tmp_path.as_uri(), "model", chunk_tokens=1, lossless=True) as store:
        store.put(ids, KVCache([rows]))
        store.flush()
        store.get(ids)
        monkeypatch.setattr("kvcodec.container.header.parse_json", None)
        assert same_bits(store.get(ids).keys[0], rows)
    assert living_headers() <= before


def test_a_prompts_bare_chunks_are_parsed_once(monkeypatch):
    chunks = [kvcodec.compress(cache_at(9000 + 40 * n)) for n in range(64)]
    first = kvcodec.decompress(chunks)
    monkeypatch.setattr("kvcodec.container.header.parse_json", None)
    assert same_bits(kvcodec.decompress(chunks).keys[0], first.keys[0])
