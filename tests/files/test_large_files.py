"""The ways by which large files are read and written quickly give what the plain ways give."""

import errno
import itertools
import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from support.caches import assert_same, real

import kvcodec
from kvcodec import KVCache, KVCodecError
from kvcodec.codec.quality import measure_errors
from kvcodec.files import compress_file, decompress_file
from kvcodec.files.region_writer import RegionWriter
from kvcodec.files.regions import Region
from kvcodec.runtime import large_outputs
from kvcodec.runtime.workspace import Workspace


@pytest.fixture(autouse=True)
def _small_counts_as_large(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("kvcodec.codec.sections._SECTION_BYTES", 1 << 20)
    monkeypatch.setattr("kvcodec.files.region_writer._MIN_RUN_BYTES", 16)
    monkeypatch.setattr(large_outputs, "_WRITE_BACK_BYTES", 100_000)


def saved(dtype=torch.bfloat16):
    keys, values = ([real(2, 5000, 24, skip=i + j).to(dtype) for i in range(3)] for j in (0, 9))
    kvcodec.save(cache := KVCache(keys, values), "in.safetensors")
    return cache


@pytest.mark.parametrize("order", list(itertools.permutations(range(4))))
def test_a_region_is_written_as_through_the_mapping(order):
    dense = Region.dense(3, (3, 5, 12, 10), "float32").transposed(order)
    regions = [
        dense,
        dense.rows(1, 3),
        dense.rows(1, 2)._replace(big_endian=True),
        dense.rows(2, 2),
        dense._replace(dtype="float16"),
        dense._replace(strides=(0, *dense.strides[1:])),
    ]
    for region in regions:
        rows, expected = real(*region.shape).numpy(), np.zeros(8000, np.uint8)
        region.write(expected, rows)
        with Workspace() as workspace, Path("out").open("w+b") as file:
            RegionWriter(file, len(expected), workspace, write_behind=True).write(region, rows)
        assert Path("out").read_bytes() == expected.tobytes()


@pytest.mark.parametrize("threads", [1, 2, 7])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn])
def test_files_hold_what_the_calls_in_memory_give(dtype, threads, monkeypatch):
    cache, pwrite = saved(dtype), os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda file, data, at: pwrite(file, data[:30_001], at))
    errors = compress_file("in.safetensors", "a.kvc", rope=None, threads=threads).errors
    data = Path("a.kvc").read_bytes()
    assert errors == pytest.approx(measure_errors(cache, data), rel=1e-12)
    decompress_file("a.kvc", "out", threads=threads)
    assert_same(kvcodec.load("out"), kvcodec.decompress(kvcodec.compress(cache)))
    compress_file("in.safetensors", "a.kvc", lossless=True, threads=threads)
    decompress_file("a.kvc", "out", threads=threads)
    assert Path("out").read_bytes() == Path("in.safetensors").read_bytes()


def test_only_outputs_that_are_not_read_again_leave_the_page_cache(monkeypatch):
    cache, calls = saved(torch.float16), []
    np.savez("in.npz", k0=cache.keys[0].numpy(), v0=cache.values[0].numpy())
    monkeypatch.setattr(os, "posix_fadvise", lambda *arguments: calls.append(arguments))

    def drops(call, *arguments, **options):
        calls.clear()
        call(*arguments, **options)
        return bool(calls)

    assert not drops(compress_file, "in.safetensors", "a.kvc", codec="tkv1")
    assert drops(compress_file, "in.safetensors", "a.kvc")
    assert drops(decompress_file, "a.kvc", "out")
    compress_file("in.npz", "a.kvc")
    assert not drops(decompress_file, "a.kvc", "out")


def test_a_write_that_fails_in_a_worker_is_a_clear_error(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    saved()
    compress_file("in.safetensors", "a.kvc")
    monkeypatch.setattr(os, "pwrite", full)
    for call, source in [(compress_file, "in.safetensors"), (decompress_file, "a.kvc")]:
        with pytest.raises(KVCodecError, match="cannot write out: No space left"):
            call(source, "out", threads=2)
    assert sorted(path.name for path in Path().iterdir()) == ["a.kvc", "in.safetensors"]


def test_no_worker_goes_on_writing_after_ctrl_c():
    """Its file's descriptor is closed by then, and may already be that of another file."""

    def interrupt(*_):
        raise KeyboardInterrupt

    saved()
    compress_file("in.safetensors", "a.kvc")
    before = set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt) as held:  # The traceback keeps the generators alive.
        decompress_file("a.kvc", "out", threads=2, progress=interrupt)
    assert held and set(threading.enumerate()) <= before
    assert not Path("out").exists()


def test_the_commands_need_no_torch():
    saved()
    script = """
import sys
from kvcodec.cli import main
for flags in ([], ["--lossless"]):
    assert main(["compress", "in.safetensors", "a.kvc", "-f", *flags]) == 0
    assert main(["decompress", "a.kvc", "out", "-f"]) == 0
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_overlapping_tensors_are_restored_alike_by_any_number_of_threads(monkeypatch):
    monkeypatch.setattr("kvcodec.codec.sections._SECTION_BYTES", 4 << 20)
    x = real(2, 1, 2, 6000, 32).bfloat16()
    torch.save([tuple(x[..., at : at + 4000, :]) for at in range(0, 800, 100)], "in.pt")
    compress_file("in.pt", "a.kvc")
    for threads in (1, 2, 4):
        decompress_file("a.kvc", f"{threads}.pt", threads=threads)
    assert len({Path(f"{threads}.pt").read_bytes() for threads in (1, 2, 4)}) == 1
