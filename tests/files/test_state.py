"""The calls for files neither change the process's state nor depend on torch's."""

import contextlib
import io
import logging
import os
import random
import signal
import struct
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from support.caches import ROOT, assert_same, real

import kvcodec
from kvcodec import KVCache
from kvcodec.files import compress_file, decompress_file, verify_file
from kvcodec.runtime import workspace

X = real(1, 2, 40, 16)


@pytest.fixture
def sources(tmp_path):
    """Files that take each path: plain, with an empty layer, inflated, narrowed and reordered."""
    kvcodec.save(KVCache([X.bfloat16(), X[..., :0, :]]), tmp_path / "a.safetensors")
    np.savez_compressed(tmp_path / "b.npz", keys=X.double(), values=X.numpy().astype(">f4"))
    torch.save([(X, X.half())], tmp_path / "c.pt")
    return [*sorted(tmp_path.iterdir()), ROOT / "tests/data/saved/llama.cpp/slot.bin"]


def every_call(source, folder):
    """The loaded cache, and the bytes of all that is written."""
    folder.mkdir(parents=True)
    cache = kvcodec.load(source)
    for name in ("saved.kvc", "saved.safetensors", "saved.npz"):
        kvcodec.save(cache, folder / name)
    compress_file(source, folder / "exact.kvc", lossless=True)
    errors = compress_file(source, packed := folder / "packed.kvc").errors
    verify_file(packed)
    decompress_file(packed, folder / "restored")
    decompress_file(packed, folder / "converted.safetensors", dtype="f16")
    written = {path.name: path.read_bytes() for path in folder.iterdir()}
    return cache, kvcodec.load(packed), errors, written


def assert_same_results(a, b):
    assert_same(a[0], b[0])
    assert_same(a[1], b[1])
    assert a[2:] == b[2:]


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def test_torchs_ambient_state_changes_no_result(sources, tmp_path):
    for source in sources:
        plain = every_call(source, tmp_path / "plain" / source.name)
        with (
            torch.device("meta"),
            default_dtype(torch.bfloat16),
            torch.inference_mode(),
            torch.autocast("cpu", torch.bfloat16),
            warnings.catch_warnings(action="error"),
        ):
            results = every_call(source, tmp_path / "ambient" / source.name)
        assert_same_results(results, plain)


def process_state():
    return {
        "umask": Path("/proc/self/status").read_text().split("Umask:")[1].split()[0],
        "warning filters": list(warnings.filters),
        "signal handlers": [signal.getsignal(number) for number in signal.valid_signals()],
        "logging": (logging.root.level, list(logging.root.handlers)),
        "random": (random.getstate(), np.random.get_state()[1].tobytes()),
        "torch": (torch.get_rng_state().numpy().tobytes(), torch.get_num_threads()),
    }


def resources():
    return {*threading.enumerate(), *Path("/proc/self/fd").iterdir()}


def test_calls_in_threads_leave_the_process_as_it_was(sources, tmp_path, monkeypatch):
    plain = [every_call(source, tmp_path / "plain" / source.name) for source in sources]
    monkeypatch.setattr(workspace, "_MAX_IN_MEMORY", 0)
    # Undoing a change is no cure, since other threads see it meanwhile.
    monkeypatch.setattr(warnings, "catch_warnings", None)
    monkeypatch.setattr(os, "umask", None)
    before, held = process_state(), resources()
    with ThreadPoolExecutor(4) as pool:
        folders = [tmp_path / str(number) for number in range(len(sources))]
        results = list(pool.map(every_call, sources, folders))
    after = process_state()
    monkeypatch.undo()
    assert after == before
    assert len(resources()) <= len(held)
    for found, expected in zip(results, plain, strict=True):
        assert_same_results(found, expected)


@pytest.mark.parametrize(
    "header",
    [
        "{'descr': '<f4', 'fortran_order': False, 'shape': (2L, 40L, 16L), }",
        '{"shape":(2,40,16,),"fortran_order":False,"descr":"<f4"}',
    ],
)
@pytest.mark.filterwarnings("error")
def test_npy_headers_of_old_and_other_writers_give_no_warning(header, tmp_path):
    start = b"\x93NUMPY\1\0" + struct.pack("<H", 118) + header.ljust(118).encode()
    (tmp_path / "a").write_bytes(start + X.numpy().tobytes())
    assert torch.equal(kvcodec.load(tmp_path / "a", axes="heads,tokens,dim").keys[0], X[0])


def test_arrays_of_any_other_type_are_carried(tmp_path):
    others = [np.array("text"), np.array([1], "M8[25s]"), np.ones(2, complex), np.array([{}])]
    others += [np.zeros(2, [("'shape': (9,)", "f4", 3)]), np.zeros((0, 3), bool)]
    np.savez(file := io.BytesIO(), *others, keys=X, values=X)
    (tmp_path / "a").write_bytes(file.getvalue())
    compress_file(tmp_path / "a", tmp_path / "a.kvc", lossless=True)
    decompress_file(tmp_path / "a.kvc", tmp_path / "b")
    assert (tmp_path / "b").read_bytes() == file.getvalue()
