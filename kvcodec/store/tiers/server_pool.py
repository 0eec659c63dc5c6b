"""The connections of one tier, which its threads share, and the bound on their bytes in flight.

A server holds a reply in memory until it is sent, and evicts entries to make room for that. So at
most `_READERS` threads read entries at a time, each with up to `PIPELINE_BYTES` on the way. These
8 MiB fill a link of 67 Gbit/s whose round trip takes a millisecond. A larger reply, which
is only asked of a server that holds no copy of it, is alone on its connection.
"""

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Sequence

from kvcodec.store.tiers.server_connection import Command, Connection, Login, Reply
from kvcodec.store.tiers.server_socket import Address

_READERS = 4


class ConnectionPool:
    """Gives each call a connection of its own, and keeps it for a later call."""

    def __init__(self, timeout: float, login: Login) -> None:
        self._timeout, self._login = timeout, login
        self._idle: dict[Address, list[Connection]] = {}
        self._timed_out_at: dict[Address, float] = {}
        self._start_in_this_process()
        weakref.finalize(self, _close_all, self._idle).atexit = False  # Saves may run at exit.

    def _start_in_this_process(self) -> None:
        """A forked child must share neither its parent's sockets nor the locks that were held."""
        self._lock, self._readers = threading.Lock(), threading.Semaphore(_READERS)
        _close_all(self._idle)
        self._pid = os.getpid()

    def exchange(self, address: Address, commands: Sequence[Command]) -> list[Reply]:
        """Returns the replies, or raises OSError. The commands must be safe to send twice."""
        if self._pid != os.getpid():
            self._start_in_this_process()
        arrived = time.monotonic()
        reads_entries = any(command.into for command in commands)
        with self._readers if reads_entries else contextlib.nullcontext():
            # Otherwise the threads that queue for a hung server would each wait out a timeout.
            if self._timed_out_at.get(address, 0.0) > arrived:
                raise TimeoutError("the server timed out while this call waited for its turn")
            try:
                return self._on_a_connection(address, commands)
            except TimeoutError:
                self._timed_out_at[address] = time.monotonic()
                self.disconnect(address)  # A firewall may have dropped the idle ones too.
                raise
            except (ValueError, OverflowError, BrokenPipeError) as error:
                # The reply or the address is malformed, or the server has gone. A command would
                # take a broken pipe for that of its own output, and end without a word.
                raise ConnectionError(str(error)) from None

    def _on_a_connection(self, address: Address, commands: Sequence[Command]) -> list[Reply]:
        with self._lock:
            idle = self._idle.setdefault(address, [])
            kept = idle.pop() if idle else None
        connection = kept or Connection(address, self._timeout, self._login)
        try:
            try:
                replies = connection.exchange(commands)
            except OSError as error:
                if not kept or isinstance(error, TimeoutError):
                    raise
                connection.close()  # The server may have closed it while it was idle.
                connection = Connection(address, self._timeout, self._login)
                replies = connection.exchange(commands)
        except BaseException:
            connection.close()  # Otherwise the next caller would get these replies.
            raise
        with self._lock:
            if self._idle.get(address) is idle:
                idle.append(connection)
            else:
                connection.close()
        return replies

    def disconnect(self, address: Address) -> None:
        """Closes a server's idle connections now, and its busy ones when their calls end."""
        with self._lock:
            for connection in self._idle.pop(address, []):
                connection.close()

    def close(self) -> None:
        with self._lock:
            _close_all(self._idle)


def _close_all(idle: dict[Address, list[Connection]]) -> None:
    while idle:
        for connection in idle.popitem()[1]:
            connection.close()
