"""Only a small part of a large file is resident at any time."""

import itertools
import mmap
import os
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import kvcodec
from kvcodec.files import compress_file, decompress_file
from kvcodec.runtime import mappings


def resident_bytes(folder):
    """Returns the most memory that any one mapped file in the folder takes.

    /proc/self/smaps has that too, but reading it counts every page of the process.
    """
    lines = Path("/proc/self/maps").read_text().splitlines()
    own, pages = [line for line in lines if f" {folder}/" in line], [0]
    with Path("/proc/self/pagemap").open("rb") as pagemap:
        for line in own:
            first, end = (int(each, 16) // mmap.PAGESIZE for each in re.split("[- ]", line)[:2])
            entries = os.pread(pagemap.fileno(), 8 * (end - first), 8 * first)
            pages.append(np.sum(np.frombuffer(entries, np.uint64) >> 63))  # the bit "present"
    return mmap.PAGESIZE * max(pages)


@pytest.mark.parametrize("threads", [1, 2])
def test_mapped_files_are_released_as_the_work_goes_on(threads, tmp_path, monkeypatch):
    layers = [torch.randn(8, 1024, 128, generator=torch.Generator().manual_seed(0))] * 20
    source, packed = tmp_path / "a.safetensors", tmp_path / "a.kvc"
    kvcodec.save(kvcodec.KVCache(layers, layers), source)
    samples, seconds = [], itertools.count()

    def sample(*_):
        samples.append(resident_bytes(tmp_path))
        return next(seconds)

    # Two threads may finish five jobs between releases. At full size, those are half of this file.
    monkeypatch.setattr("kvcodec.runtime.threads._MAX_JOB_VALUES", 1 << 20)
    # Memory is at its peak just before a release, and by this clock one is always due.
    monkeypatch.setattr(mappings, "time", SimpleNamespace(monotonic=sample))
    compress_file(source, packed, rope=None, lossless=True, threads=threads, progress=sample)
    decompress_file(packed, tmp_path / "back", threads=threads, progress=sample)
    assert 0 < max(samples) < source.stat().st_size / 2
