"""Only a small part of a large file is resident at any time."""

import itertools
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import kvcodec
from kvcodec.files import compress_file, decompress_file
from kvcodec.runtime import mappings


def resident_bytes(folder):
    """Returns the most memory that any one mapped file in the folder takes."""
    pattern = rf"{re.escape(str(folder))}/.*?\nRss: +(\d+)"
    sizes = re.findall(pattern, Path("/proc/self/smaps").read_text(), re.DOTALL)
    return 1024 * max(map(int, sizes), default=0)


@pytest.mark.parametrize("threads", [1, 2])
def test_mapped_files_are_released_as_the_work_goes_on(threads, tmp_path, monkeypatch):
    layers = [torch.randn(8, 1024, 128, generator=torch.Generator().manual_seed(0))] * 20
    source, packed = tmp_path / "a.safetensors", tmp_path / "a.kvc"
    kvcodec.save(kvcodec.KVCache(layers, layers), source)
    samples, seconds = [], itertools.count()

    def sample(*_):
        samples.append(resident_bytes(tmp_path))
        return next(seconds)

    # Memory is at its peak just before a release, and by this clock one is always due.
    monkeypatch.setattr(mappings, "time", SimpleNamespace(monotonic=sample))
    compress_file(source, packed, rope=None, lossless=True, threads=threads, progress=sample)
    decompress_file(packed, tmp_path / "back", threads=threads, progress=sample)
    assert 0 < max(samples) < source.stat().st_size / 2
