"""What people pass to torch.save, and pickles that ask for too much."""

import argparse
import collections
import dataclasses
import datetime
import io
import struct
import sys
import warnings
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from support.caches import arrays, assert_same, real, rms

import kvcodec
from kvcodec import KVCodecError, load
from kvcodec.files import compress_file, decompress_file

Pair = collections.namedtuple("Pair", ["key", "value"])
STACK = real(6, 2, 1, 2, 48, 32)
PAST = [(layer[0].clone(), layer[1].clone()) for layer in STACK]
KEYS, VALUES = map(list, zip(*PAST, strict=True))


@dataclasses.dataclass
class Session:
    past: object
    parent: object = None


@dataclasses.dataclass(slots=True)
class SlottedSession:
    past: object


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_is_the_past(cache, layers=6):
    assert torch.equal(torch.stack(arrays(cache)), STACK[:layers].flatten(0, 1))


def there_and_back(**options):
    packed = compress_file("in", "in.kvc", rope=None, **options)
    decompress_file("in.kvc", "out")
    return packed, torch.load("out", weights_only=False)


def in_a_cycle():
    session = Session(PAST)
    session.parent = {"children": [session]}
    return session


def with_attribute(x):
    x = x.clone()
    x.note = "text"
    return x


@pytest.mark.parametrize(
    "tree",
    [
        lambda: (KEYS, VALUES),
        lambda: {"cache": [KEYS, VALUES], "hidden": real(1, 48, 64)},
        lambda: {"past": PAST, "pixel_values": real(1, 3, 8, 8)},
        lambda: [Pair(*layer) for layer in PAST],
        lambda: {(i, name): x for i in range(6) for name, x in zip("kv", PAST[i], strict=True)},
        lambda: collections.deque(PAST),
        lambda: collections.defaultdict(list, past=PAST),
        lambda: argparse.Namespace(past=PAST, path=Path("a"), day=datetime.date(2020, 1, 2)),
        lambda: [(torch.nn.Parameter(keys), with_attribute(values)) for keys, values in PAST],
        lambda: SlottedSession(PAST),
        in_a_cycle,
        lambda: {
            "past": PAST,
            "others": [np.float32(1), {1}, b"\xff", 2**70, torch.eye(3).to_sparse()],
        },
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_cache_is_found_in_any_container(tree):
    torch.save(tree(), "in")
    assert_is_the_past(load("in"))


@pytest.mark.parametrize(
    ("tree", "layers"),
    [
        (PAST[0], 1),
        ({"past": PAST[0], "hidden": real(1, 48, 64)}, 1),
        ([x for layer in PAST for x in layer], 6),
        ((torch.stack(KEYS), torch.stack(VALUES)), 6),
    ],
)
def test_tensors_without_names_are_keys_and_values_by_turns(tree, layers):
    torch.save(tree, "in")
    with pytest.warns(UserWarning, match="--keys and --values"):
        assert_is_the_past(load("in"), layers)


@pytest.mark.parametrize("layers", [2, 4])
@pytest.mark.parametrize("as_lists", [False, True])
@pytest.mark.filterwarnings("error")
def test_two_lists_are_told_from_pairs(layers, as_lists, sample):
    lists = [x[3 : 3 + layers] for x in (sample.keys, sample.values)]
    torch.save(lists if as_lists else list(zip(*lists, strict=True)), "in")
    assert_same(load("in"), kvcodec.KVCache(*lists))


@pytest.mark.parametrize("layers", [2, 3])
def test_an_encoder_decoders_cross_attention_is_not_taken_for_more_layers(layers):
    torch.save([(*layer, real(1, 2, 9, 32), real(1, 2, 9, 32)) for layer in PAST[:layers]], "in")
    assert_is_the_past(load("in"), layers)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_a_models_output_and_its_extras_come_back_in_any_protocol(protocol):
    from transformers import BatchEncoding
    from transformers.modeling_outputs import CausalLMOutputWithPast

    output = CausalLMOutputWithPast(logits=real(1, 1, 50), past_key_values=tuple(PAST))
    ids = np.arange(700_000)  # more than a pickle may have besides its arrays
    torch.save([output, BatchEncoding({"ids": ids})], "in", pickle_protocol=protocol)
    assert_is_the_past(load("in"))
    _, (back, encoding) = there_and_back()
    assert np.array_equal(encoding["ids"], ids)
    assert torch.equal(back.logits, output.logits)
    assert 0.02 < rms(back.past_key_values[5][1], VALUES[5]) < 0.1


def test_protocol_0_gets_the_remedy():
    torch.save(PAST, "in", pickle_protocol=0)
    with pytest.raises(KVCodecError, match="protocol 0.*default pickle_protocol"):
        load("in")


def test_nothing_that_a_pickle_names_is_imported_or_called(monkeypatch, tmp_path):
    (tmp_path / "plugin.py").write_text("def hook():\n    open('sprung', 'w')\n")
    monkeypatch.syspath_prepend(tmp_path)
    torch.save(PAST, "in")
    with_pickle(lambda old: old[:-1] + b"cplugin\nhook\n)Ra.")
    assert_is_the_past(load("in"))
    assert "plugin" not in sys.modules
    assert not Path("sprung").exists()


@pytest.mark.parametrize(
    ("tree", "pattern"),
    [
        (lambda a, b: [a, b], "1.*"),
        (lambda a, b: {"intro": a, "appendix": b}, "appendix.*"),
        (lambda a, b: {"v1": a, "v2": b}, "v2.*"),
        (lambda a, b: {"key facts": a, "faq": b}, "faq.*"),
    ],
)
def test_several_caches_are_all_compressed_and_one_can_be_picked(tree, pattern):
    shorter = [tuple(-x[..., :40, :] for x in layer) for layer in PAST]
    torch.save(tree(shorter, PAST), "in")
    packed, back = there_and_back()
    assert (packed.info.layers, packed.info.ratio > 4) == (12, True)
    first, second = back.values() if isinstance(back, dict) else back
    assert 0.02 < rms(first[5][1], shorter[5][1]) < 0.1
    assert 0.02 < rms(second[0][0], KEYS[0]) < 0.1
    with pytest.raises(KVCodecError, match="several caches"):
        load("in")
    assert_is_the_past(load("in", keys=f"{pattern}.0", values=f"{pattern}.1"))


@pytest.mark.parametrize("name", ["keys", "key_cache"])
def test_pairs_that_are_called_keys_are_not_taken_for_keys_and_values(name):
    torch.save({name: PAST}, "in")
    with pytest.raises(KVCodecError, match="several numbers"):
        load("in")


def windows_of(buffer):
    return [(layer[0, ..., -48:, :], layer[1, ..., -48:, :]) for layer in buffer]


@pytest.mark.parametrize("options", [{}, {"bits": 4}])
def test_rows_that_no_view_shows_cost_nothing(options, monkeypatch):
    monkeypatch.setattr("kvcodec.runtime.mappings._SLICE_BYTES", 5000)
    buffers = [torch.cat([torch.randn(2, 1, 2, 400, 32), layer], -2) for layer in STACK]
    torch.save({"past": windows_of(buffers), "ids": torch.arange(1, 9)}, "in")
    packed, back = there_and_back(**options)
    assert packed.info.bits_per_value < 6
    assert "--lossless" in packed.reading
    assert back["ids"].tolist() == list(range(1, 9))
    assert 0.02 < rms(torch.stack([torch.stack(layer) for layer in back["past"]]), STACK) < 0.25
    there_and_back(lossless=True)
    assert Path("out").read_bytes() == Path("in").read_bytes()


@pytest.mark.parametrize(
    "other", [lambda x: x[..., :5, 0].flatten(0, 1), lambda x: x.storage(), lambda x: {x[0, 0]: 1}]
)
@pytest.mark.filterwarnings("ignore:TypedStorage")
def test_rows_that_something_else_shows_are_kept(other):
    buffer = torch.randn(3, 2, 1, 2, 100, 32)
    torch.save({"past": windows_of(buffer), "other": other(buffer)}, "in")
    keys = there_and_back()[1]["past"][0][0]
    whole = keys.as_strided(buffer.shape, buffer.stride(), 0)
    assert torch.equal(whole[..., :-48, :], buffer[..., :-48, :])


def with_pickle(change):
    original = io.BytesIO(Path("in").read_bytes())
    with zipfile.ZipFile(original) as old, zipfile.ZipFile("in", "w") as new:
        for name in old.namelist():
            content = old.read(name)
            new.writestr(name, change(content) if name.endswith(".pkl") else content)


def under_a_long_path(times):
    """A dict that gives a layer's length again and again, in dicts with keys of 1,000 letters."""
    outer = b"}X" + struct.pack("<I", 1000) + b"x" * 1000
    item = b"\x8c\x11cumulative_lengthK\1"
    return outer * 25 + b"}(" + item * times + b"u" + b"s" * 25


def doubling(times):
    """Each tuple holds the one before twice."""
    return b")" + b"q\0h\0\x86" * times


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        (lambda: b")" + b"\x85" * 40_000, "nests 32 deep"),
        (lambda: b"})" + b"\x85" * 40_000 + b"Ns", "nests 32 deep"),
        (lambda: b"}" + doubling(28) + b"Ns", "as often as it is referred to"),
        (lambda: under_a_long_path(5000), "as often as it is referred to"),
        (lambda: b"(" * 60_000, "over 50,000 objects"),
        (lambda: b"N0" * 40_000, "over 70,000 instructions"),
        (lambda: b"\x8e" + struct.pack("<Q", 2**62), "cut short"),
        (lambda: b"\x8d" + struct.pack("<Q", 2**62), "cut short"),
        (lambda: b"L" + b"9" * 100_000 + b"\n", "damaged"),
        (lambda: b"Np" + b"9" * 30 + b"\n", "memo index"),
        (lambda: b"h\xf0" + b"j\xff\xff\xff\x7f", "damaged"),
        (lambda: b"\x80\x09", "protocol 9.*pickle_protocol"),
        (lambda: b"cposix\nsystem\n", "could run code"),
        (lambda: b"\x8c\x08builtins\x8c\x04eval\x93", "could run code"),
    ],
)
def test_a_pickle_that_asks_for_too_much_is_refused(extra, cause, monkeypatch):
    monkeypatch.setattr("kvcodec.files.pickles.MAX_OBJECTS", 50_000)
    monkeypatch.setattr("kvcodec.files.pickles.MAX_OPCODES", 70_000)
    monkeypatch.setattr("kvcodec.files.torch_pickles._MAX_STEPS", 100_000)
    torch.save(PAST, "in")
    with_pickle(lambda old: old[:-1] + extra() + b"a.")
    with pytest.raises(KVCodecError, match=cause):
        load("in")


@pytest.mark.parametrize(
    ("old", "new"),
    [(b"K0K t", b"K1K t"), (b"M\x00\x0ct", b"M\x01\x0ct"), (b"QK\x00", b"QJ\xff\xff\xff\xff")],
    ids=["shape", "storage", "offset"],
)
def test_a_tensor_must_lie_in_its_own_entry(old, new):
    torch.save(PAST, "in")
    with_pickle(lambda text: text.replace(old, new, 1))
    with pytest.raises(KVCodecError, match="outside|does not fit"):
        load("in")


def process_state():
    return (
        list(warnings.filters),
        set(torch.serialization.get_safe_globals()),
        torch.get_rng_state().tolist(),
        np.random.get_state()[1].tolist(),
    )


@pytest.fixture
def files():
    torch.save(Session(PAST), "in.pt")
    kvcodec.save(cache := kvcodec.KVCache(KEYS, VALUES), "in.safetensors")
    kvcodec.save(cache, "in.npz")
    return ["in.pt", "in.safetensors", "in.npz"]


def test_loading_in_threads_never_touches_the_processs_state(files, monkeypatch):
    before = process_state()
    with monkeypatch.context() as patch, ThreadPoolExecutor(4) as pool:
        patch.delattr(warnings, "catch_warnings")  # so that a use fails without needing a race
        caches = list(pool.map(load, files * 8))
    assert process_state() == before
    for cache in caches:
        assert_is_the_past(cache)


@pytest.mark.parametrize(
    "ambient",
    [
        lambda: torch.device("meta"),
        torch.inference_mode,
        lambda: torch.autocast("cpu", torch.bfloat16),
        lambda: np.errstate(all="raise"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_ambient_state_does_not_change_a_load(ambient, files):
    torch.save([(STACK[0, 0, ..., :0, :],) * 2], "empty.pt")
    with ambient():
        *caches, empty = map(load, [*files, "empty.pt"])
    assert empty.keys[0].device.type == "cpu"
    for cache in caches:
        assert_is_the_past(cache)
