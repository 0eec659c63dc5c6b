import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from kvcodec.runtime.threads import in_order, made_once


def test_threads_that_race_for_a_table_all_get_the_one_that_is_kept():
    together = threading.Barrier(4, timeout=30)

    @made_once
    def table(size):
        together.wait()
        return bytearray(size)

    with ThreadPoolExecutor(4) as pool:
        tables = list(pool.map(table, [8] * 4))
    assert all(each is table(8) for each in tables)


def test_coding_with_threads_works_while_python_exits():
    job = """if True:
        import atexit, numpy as np, kvcodec
        rows = np.random.default_rng(0).standard_normal((4, 8, 512, 64), np.float32)
        @atexit.register
        def save():
            data = kvcodec.compress(kvcodec.KVCache(rows), lossless=True, threads=4)
            back = np.empty_like(rows)
            kvcodec.decompress_into(data, back, None, threads=4)
            print(np.array_equal(back, rows))"""
    done = subprocess.run([sys.executable, "-c", job], capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.stderr) == ("True\n", "")


def test_work_goes_on_when_python_begins_to_exit(monkeypatch):
    results = in_order(abs, range(-20, 0), threads=2)
    first = next(results)
    monkeypatch.setattr("concurrent.futures.thread._shutdown", True)
    assert [first, *results] == list(range(20, 0, -1))


def test_an_abandoned_map_can_be_collected_in_any_thread():
    """Here it is closed in one of its own threads, for which it must not wait."""
    abandoned, closed = threading.Event(), threading.Event()

    def work(item):
        if item == 1:
            abandoned.wait()
            results.close()
            closed.set()

    results = in_order(work, range(9), 2)
    next(results)
    abandoned.set()
    assert closed.wait(10)
