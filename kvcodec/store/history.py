"""Remembers which keys a store object has met, to tell an evicted entry from one never stored."""

import array
import threading
from collections.abc import Iterable, Sequence
from itertools import compress

import numpy as np


def _fingerprints(keys: Iterable[bytes]) -> bytes:
    return b"".join([key[:8] for key in keys])


class History:
    """The latest keys, between half of `limit` and `limit` of them, at eight bytes each.

    It stays in the process. In a tier, it would be a trace of prompts that outlives their removal.
    """

    def __init__(self, limit: int) -> None:
        self._limit, self._lock = limit, threading.Lock()
        self._keys = array.array("Q")

    def add(self, keys: Iterable[bytes]) -> None:
        with self._lock:
            self._keys.frombytes(_fingerprints(keys))
            if len(self._keys) > self._limit:
                del self._keys[: -self._limit // 2]

    def among(self, keys: Sequence[bytes]) -> list[bytes]:
        """Returns those of the keys that it remembers."""
        with self._lock:
            known = np.array(self._keys, np.uint64)
        return list(compress(keys, np.isin(np.frombuffer(_fingerprints(keys), np.uint64), known)))

    def clear(self) -> None:
        with self._lock:
            self._keys = array.array("Q")
