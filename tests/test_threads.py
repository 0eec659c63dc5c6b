import threading
from concurrent.futures import ThreadPoolExecutor

from kvcodec.threads import made_once


def test_threads_that_race_for_a_table_all_get_the_one_that_is_kept():
    together = threading.Barrier(4, timeout=30)

    @made_once
    def table(size):
        together.wait()
        return bytearray(size)

    with ThreadPoolExecutor(4) as pool:
        tables = list(pool.map(table, [8] * 4))
    assert all(each is table(8) for each in tables)
