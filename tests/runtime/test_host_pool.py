"""The pool of host memory: its bound, and that no two live buffers share a byte."""

import random
import threading

import numpy as np
import pytest
import torch

from kvcodec.runtime.host_pool import HostPool


def churn(pool, seed, mark):
    """Takes and drops buffers of many sizes, and checks that nobody else wrote into them."""
    generator, held = random.Random(seed), []
    for _ in range(3000):
        buffer = pool.allocate(size := int(2 ** generator.uniform(0, 16)))
        if buffer is not None:
            assert len(buffer) == size and buffer.ctypes.data % 64 == 0
            buffer[:] = value = mark + generator.randrange(60)
            held.append((buffer[size // 2 :], value))  # A view alone keeps it.
        if held and (buffer is None or generator.random() < 0.4):
            view, value = held.pop(generator.randrange(len(held)))
            assert (view == value).all()
        assert pool.size <= pool.limit
    return True


def test_threads_never_get_the_same_bytes_and_all_room_comes_back(no_collector):
    pool, passed = HostPool(1 << 20), []
    work = lambda n: passed.append(churn(pool, n, 64 * n))  # noqa: E731
    threads = [threading.Thread(target=work, args=(n,)) for n in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert passed == [True] * 4
    assert len(pool.allocate(1 << 20)) == 1 << 20  # Its small slabs have made way.


@pytest.mark.parametrize("view", [memoryview, np.ndarray.view, torch.from_numpy])
def test_a_buffer_comes_back_with_its_last_view(view, no_collector):
    pool = HostPool(4096)
    kept = view(pool.allocate(4096)[100:200])
    assert pool.allocate(1) is None
    del kept
    assert pool.allocate(4096) is not None and pool.allocate(4097) is None


def test_buffers_of_nearly_one_size_fill_it_however_they_are_dropped(no_collector):
    generator, pool, held = random.Random(0), HostPool(64 << 20), []
    for _ in range(5000):
        while (buffer := pool.allocate(int(generator.gauss(500_000, 3000)))) is None:
            held.pop(generator.randrange(len(held)))
        held.append(buffer)
    assert sum(map(len, held)) > 0.85 * pool.limit


def test_a_buffer_outlives_its_closed_pool():
    pool = HostPool(4096)
    (buffer := pool.allocate(100))[:] = 7
    pool.close()
    assert pool.allocate(1) is None and not pool.size and (buffer == 7).all()


def test_it_grows_ahead_only_within_its_limit():
    pool = HostPool(10_000)
    pool.keep_spare(4000)
    assert pool.size == 4000 and not pool.is_short_of(4000)
    pool.keep_spare(10**9)
    assert pool.size == 10_000


@pytest.mark.gpu
def test_old_and_new_memory_is_pinned():
    pool = HostPool(8 << 20)
    old = pool.allocate(1000)
    assert not torch.from_numpy(old).is_pinned()
    pool.pin("cuda:0")
    assert all(torch.from_numpy(each).is_pinned() for each in (old, pool.allocate(1 << 20)))
