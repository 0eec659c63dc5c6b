"""A TCP or TLS socket that gives up on a peer that hangs or trickles.

A socket's own timeout bounds one wait, so a peer that sends a byte now and then never trips it.
Here, every `timeout` seconds of waiting must move `PROGRESS_BYTES`, or finish the exchange.
"""

import contextlib
import socket
import ssl
import struct
import time
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

Address: TypeAlias = tuple[str, int]
PROGRESS_BYTES = 1 << 18  # At the default timeout, this is 1 Mbit/s, far below any useful link.
_WAITS_PER_TIMEOUT = 4  # Progress is examined between waits.
_SHORTEST_WAIT = 0.001  # The kernel takes a wait of 0 for an endless one.


class Tls(NamedTuple):
    """The options of a rediss:// URL, without their `ssl_`."""

    ca_certs: str | None = None
    certfile: str | None = None
    keyfile: str | None = None
    check_hostname: bool = True

    def context(self) -> ssl.SSLContext:
        """Reads the files anew, so that a new connection uses renewed certificates."""
        context = ssl.create_default_context()
        context.check_hostname = self.check_hostname
        if self.ca_certs:
            context.load_verify_locations(self.ca_certs)
        if self.certfile:
            context.load_cert_chain(self.certfile, self.keyfile)
        return context


class ProgressSocket:
    """Connecting and the TLS handshake may each take `timeout`. One thread uses it at a time."""

    def __init__(self, address: Address, timeout: float, tls: Tls | None) -> None:
        self._timeout, self._wait = timeout, max(timeout / _WAITS_PER_TIMEOUT, _SHORTEST_WAIT)
        self._moved, self._waited = 0, 0.0
        self._socket = socket.create_connection(address, timeout)
        try:
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            # Otherwise megabytes queue in the kernel, and a slow link seems to hang while it
            # sends them. Some sandboxes lack the option.
            with contextlib.suppress(OSError):
                unsent = PROGRESS_BYTES // 2
                self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, unsent)
            if tls:
                self._socket = tls.context().wrap_socket(self._socket, server_hostname=address[0])
                self._socket.settimeout(self._wait)
            else:
                # With the kernel's timeouts in place of Python's, one call moves a whole buffer.
                # Python would take the GIL back for each few packets.
                self._socket.settimeout(None)
                timeval = struct.pack("ll", *divmod(int(self._wait * 10**6), 10**6))
                for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
                    self._socket.setsockopt(socket.SOL_SOCKET, option, timeval)
        except BaseException:
            self.close()
            raise
        self._whole = 0 if tls else socket.MSG_WAITALL

    def restart_clock(self) -> None:
        """Grants another `timeout` for the next `PROGRESS_BYTES`."""
        self._moved, self._waited = 0, 0.0

    def send(self, data: memoryview) -> None:
        while data:
            data = data[self._move(self._socket.send, data) :]

    def fill(self, buffer: memoryview) -> None:
        while buffer:
            buffer = buffer[self._move(self._socket.recv_into, buffer, 0, self._whole) :]

    def receive_some(self, buffer: memoryview) -> memoryview:
        """Waits for at least one byte, and returns the part of the buffer that it has filled."""
        return buffer[: self._move(self._socket.recv_into, buffer)]

    def _move(self, call: Callable[..., int], data: memoryview, *arguments: int) -> int:
        """Repeats a call of the socket until it moves some bytes, and returns their number."""
        while self._waited < self._timeout:
            started = time.monotonic()
            try:
                if not (count := call(data, *arguments)):
                    raise ConnectionResetError("the server closed the connection")
            except (BlockingIOError, TimeoutError):
                count = 0
            # Any time beyond one wait was lost in this process, and is not the peer's fault.
            self._waited += min(time.monotonic() - started, self._wait)
            self._moved += count
            if self._moved >= PROGRESS_BYTES:
                self.restart_clock()
            if count:
                return count
        raise TimeoutError(f"only {self._moved} bytes moved in the timeout of {self._timeout:g} s")

    def close(self) -> None:
        self._socket.close()
