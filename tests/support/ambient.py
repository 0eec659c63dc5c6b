"""Changes a setting of the process for the length of a block."""

from contextlib import contextmanager


@contextmanager
def changed(get, put, value):
    before = get()
    put(value)
    try:
        yield
    finally:
        put(before)
