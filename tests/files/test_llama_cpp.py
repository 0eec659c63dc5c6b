"""Session and slot files that llama.cpp wrote: see llama_cpp_support.py."""

import struct

import numpy as np
import pytest
from support import llama_cpp as llama
from support.caches import arrays, assert_same, rms
from support.llama_cpp import FILES

from kvcodec import KVCodecError, Rope, info, load
from kvcodec.files import compress_file, decompress_file

CONFIG = {"model_type": "llama", "head_dim": 64, "rope_theta": 1e5}


def there_and_back(path, out, **options):
    packed = compress_file(path, out.with_suffix(".kvc"), **options)
    decompress_file(out.with_suffix(".kvc"), out)
    return packed


@pytest.mark.parametrize("name", ["session.bin", "slot.bin", "session-11.bin", "slot-4.bin"])
def test_it_is_the_cache_that_transformers_makes(name, sample):
    cache = load(FILES / name)
    assert (cache.rope, len(cache.keys)) == (Rope(1e5, interleaved=True), 2)
    assert cache.tokens > 30
    for layer in range(2):
        keys = cache.keys[layer].unflatten(2, (32, 2)).mT.flatten(2)
        for ours, theirs in [(keys, sample.keys), (cache.values[layer], sample.values)]:
            assert rms(ours, theirs[layer][:, : cache.tokens]) < 0.01 * ours.float().std()


@pytest.mark.parametrize("path", sorted(FILES.glob("*.bin")), ids=lambda path: path.name)
def test_lossless_is_byte_for_byte(path, tmp_path):
    there_and_back(path, tmp_path / "out", lossless=True)
    assert (tmp_path / "out").read_bytes() == path.read_bytes()


@pytest.mark.parametrize("name", ["session.bin", "slot.bin"])
@pytest.mark.parametrize("options", [{}, {"config": CONFIG}, {"heads": 3, "rope": Rope(1e5)}])
def test_lossy(name, options, tmp_path):
    packed = there_and_back(FILES / name, tmp_path / "out", **options)
    assert packed.info.rope == Rope(1e5, interleaved=True)
    assert packed.info.ratio > 2.9
    assert not packed.doubts
    assert_same(load(tmp_path / "out"), load(tmp_path / "out.kvc"))
    for a, b in zip(arrays(load(tmp_path / "out")), arrays(load(FILES / name)), strict=True):
        assert 0 < rms(a, b) < 0.07 * b.float().std()


def test_a_sliding_window_models_second_cache_is_compressed_too(tmp_path):
    described = there_and_back(FILES / "sliding.bin", tmp_path / "out").info
    assert (described.layers, described.rope, described.ratio > 2.9) == (2, Rope(1e5), True)
    with pytest.raises(KVCodecError, match="sliding-window"):
        load(tmp_path / "out")


def test_a_quantised_cache_is_kept_exactly(tmp_path):
    assert "quantised" in there_and_back(FILES / "q8_0.bin", tmp_path / "out").info.origin.caveat
    assert (tmp_path / "out").read_bytes() == (FILES / "q8_0.bin").read_bytes()


def slot_file(positions, rows, *, values=True, extras=b"", sequences=lambda cell: 1, tail=b""):
    """By the layout in docs/files.md, for models too large to keep a file of."""
    cells = b"".join(
        struct.pack("<iI", position, sequences(cell)) + extras + bytes(4 * sequences(cell))
        for cell, position in enumerate(positions)
    )
    array = struct.pack("<iQ", 1, rows[0].nbytes) + rows.tobytes()
    front = b"qsgg" + struct.pack("<4I", 2, 0, 1, len(rows)) + cells + struct.pack("<II", 0, 2)
    return front + array * (4 if values else 2) + tail


@pytest.mark.parametrize(
    "options",
    [{}, {"values": False}, {"extras": bytes(8)}, {"sequences": lambda cell: 1 + (cell < 5)}],
)
def test_cells_are_put_in_the_order_of_their_positions(options, sample, tmp_path):
    rows, order = sample.values[3][0, :40].half().numpy(), np.roll(np.arange(40), 7)
    (tmp_path / "in").write_bytes(slot_file(100 + order, rows[order], **options))
    cache = load(tmp_path / "in", heads=1)
    assert (cache.start, cache.values is None) == (100, "values" in options)
    assert np.array_equal(cache.keys[1][0], rows)
    there_and_back(tmp_path / "in", tmp_path / "out", lossless=True)
    assert (tmp_path / "out").read_bytes() == (tmp_path / "in").read_bytes()


def test_state_that_is_not_understood_is_kept(sample, tmp_path):
    rows, tail = sample.values[3][0, :40].half().numpy(), bytes(range(200))
    (tmp_path / "in").write_bytes(slot_file(range(40), rows, tail=tail))
    there_and_back(tmp_path / "in", tmp_path / "out")
    assert (tmp_path / "out").read_bytes().endswith(tail)
    assert "200 bytes" in info((tmp_path / "out.kvc").read_bytes()).origin.caveat


def sized(*states):
    return b"".join(struct.pack("<Q", len(state)) + state for state in states)


def checkpoints(*each):
    """Each is the states of the model, the draft model and the speculator."""
    records = (struct.pack("<qii", 40, 0, 39) + sized(*states) for states in each)
    return b"SCKP" + struct.pack("<II", 1, len(each)) + b"".join(records)


def state_of(name):
    """A slot file's caches, as llama.cpp keeps them in memory."""
    data = (FILES / name).read_bytes()
    (tokens,) = struct.unpack_from("<I", data, 8)
    return struct.pack("<Ii", 0xAF143CD8, 0) + data[12 + 4 * tokens :]


SLIDING, DRAFT = state_of("sliding.bin"), state_of("slot.bin")
RECURRENT = struct.pack("<IiIIIiQ", 1, 39, 0, 0, 1, 0, 256) + bytes(range(256))


@pytest.mark.parametrize(
    ("tail", "layers"),
    [
        (checkpoints(*[(SLIDING, b"", b"")] * 3), 8),
        (checkpoints((SLIDING[8:], DRAFT, b"spec")), 6),
        (RECURRENT + checkpoints((SLIDING[:8] + RECURRENT, DRAFT, b"")), 4),
        (checkpoints((SLIDING, b"", b"")) + b"SDFT\1\0\0\0" + sized(DRAFT, b""), 6),
        (b"SDFT\1\0\0\0" + sized(DRAFT, b""), 4),
    ],
    ids=["checkpoints", "without a magic", "hybrid", "and a draft", "a draft"],
)
def test_the_caches_that_the_server_appends_are_compressed_too(tail, layers, tmp_path, monkeypatch):
    monkeypatch.setattr("kvcodec.runtime.mappings._SLICE_BYTES", len(RECURRENT) // 2 + 1)
    (tmp_path / "in").write_bytes(data := (FILES / "sliding.bin").read_bytes() + tail)
    described = there_and_back(tmp_path / "in", tmp_path / "out").info
    assert (described.layers, described.ratio > 2.9) == (layers, True)
    assert (tmp_path / "out").read_bytes().count(RECURRENT) == data.count(RECURRENT)
    assert there_and_back(tmp_path / "out", tmp_path / "again", heads=3).info.layers == layers
    there_and_back(tmp_path / "in", tmp_path / "out", lossless=True, heads=3)
    assert (tmp_path / "out").read_bytes() == data


@pytest.mark.parametrize(
    "tail",
    [
        checkpoints((SLIDING, b"", b""))[:-1000],
        checkpoints((SLIDING[:-1000], DRAFT[:3000], b"")).replace(SLIDING[8:16], b"\xff" * 8),
        checkpoints((SLIDING, b"", b"")).replace(b"SCKP\1", b"SCKP\2"),
        b"SCKP\1\0\0\0\xff\xff\xff\xff",
    ],
    ids=["cut short", "damaged", "later version", "too many"],
)
def test_checkpoints_that_are_not_understood_are_kept(tail, tmp_path):
    (tmp_path / "in").write_bytes((FILES / "slot.bin").read_bytes() + tail)
    assert there_and_back(tmp_path / "in", tmp_path / "out", heads=3).info.layers == 2
    assert (tmp_path / "out").read_bytes().endswith(tail)


def test_checkpoints_past_the_limit_of_layers_are_kept(tmp_path, monkeypatch):
    monkeypatch.setattr("kvcodec.files.readers.llama_cpp.MAX_LAYERS", 5)
    tail = checkpoints(*[(DRAFT, b"", b"")] * 2)
    (tmp_path / "in").write_bytes((FILES / "slot.bin").read_bytes() + tail)
    packed = there_and_back(tmp_path / "in", tmp_path / "out", heads=3)
    assert (packed.info.layers, (tmp_path / "out").read_bytes().count(DRAFT)) == (4, 1)
    with pytest.raises(KVCodecError, match="checkpoints"):
        load(tmp_path / "out")


@pytest.mark.parametrize("name", ["session.bin", "slot.bin"])
def test_a_file_cut_short_or_of_another_version_is_refused(name, tmp_path):
    data = (FILES / name).read_bytes()
    for size in (6, 100, 400, len(data) // 3, len(data) * 2 // 3, len(data) - 1):
        (tmp_path / "in").write_bytes(data[:size])
        with pytest.raises(KVCodecError, match="cut short"):
            load(tmp_path / "in")
    (tmp_path / "in").write_bytes(data[:4] + b"\x63" + data[5:])
    with pytest.raises(KVCodecError, match="version 99"):
        load(tmp_path / "in")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    if not (llama.program("llama-completion") and llama.program("llama-server")):
        pytest.skip("llama.cpp is neither on PATH nor in $LLAMA_CPP_BIN")
    pytest.importorskip("gguf")
    path = llama.write_gguf(tmp_path_factory.mktemp("gguf") / "smollm2.gguf")
    yield path
    path.unlink()


# Only a model that reads the cache can finish this.
PROMPT = "The code of the east gate is 73914. The code of the cellar is 20658.\n"
PROMPT += " ".join(llama.PROMPT.split()[:60]) + "\nAs was said, the code of the east gate is"


@pytest.mark.model
def test_llama_cpp_continues_from_a_restored_session(model, tmp_path):
    llama.complete(model, PROMPT, tmp_path / "session")
    for error, remembers in [(0.07, True), (50, False)]:
        there_and_back(tmp_path / "session", tmp_path / "out", error=error)
        text, log = llama.complete(model, PROMPT + " ", tmp_path / "out", tokens=5)
        assert "loaded a session" in log
        assert ("73914" in text) == remembers


@pytest.mark.model
def test_llama_cpps_server_continues_from_a_restored_slot(model, tmp_path):
    with llama.server(model, tmp_path, "-fa", "off") as ask:
        tokens = ask("completion", prompt=PROMPT, n_predict=1, temperature=0)["tokens_evaluated"]
        ask("slots/0?action=save", filename="slot")
        for error, remembers in [(0.07, True), (50, False)]:
            there_and_back(tmp_path / "slot", tmp_path / "out", error=error)
            assert ask("slots/0?action=restore", filename="out")["n_restored"] == tokens
            reply = ask("completion", prompt=PROMPT + " ", n_predict=5, temperature=0)
            assert reply["timings"]["cache_n"] == tokens
            assert ("73914" in reply["content"]) == remembers
