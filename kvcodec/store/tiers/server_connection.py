"""One connection that speaks RESP2, the protocol of Valkey and Redis.

The official client is not used: it cannot receive into a given buffer, takes replies of any size,
and waits for ever on a server that trickles.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from kvcodec.store.tiers.server_socket import Address, ProgressSocket, Tls

PIPELINE_BYTES = 1 << 21  # A connection waits for at most this much, or for one larger reply.
SMALL_REPLY_BYTES = 1 << 12  # This holds any number, status or refusal.
LIST_REPLY_BYTES = 1 << 23  # This holds the map of a cluster with a range for every hash slot.
_MAX_NESTING = 8
_END = b"\r\n"
# These refuse the connection, whatever the command.
_UNAVAILABLE = ("NOAUTH", "LOADING", "BUSY ", "DENIED", "ERR max number of clients")


class Refusal(str):
    """An error reply, such as "READONLY You can't write against a read only replica."."""


Reply: TypeAlias = "int | bytes | memoryview | Refusal | list[Reply] | None"
Word: TypeAlias = str | int | bytes | memoryview


class Command(NamedTuple):
    """A command for a server.

    Attributes:
        words: its name and arguments. A memoryview is sent without being copied.
        into: a buffer that takes a reply of exactly its size, and is then returned as the reply.
        max_reply: the most bytes that the reply may have, beyond the size of `into`.
    """

    words: tuple[Word, ...]
    into: memoryview | None = None
    max_reply: int = SMALL_REPLY_BYTES

    @property
    def expected_bytes(self) -> int:
        return max(len(self.into or b""), self.max_reply)


def accepted(replies: list[Reply]) -> list[Reply]:
    """Raises a refusal. Only a key of another type reads as empty, and so counts as damaged."""
    for index, reply in enumerate(replies):
        if isinstance(reply, Refusal):
            if not reply.startswith("WRONGTYPE"):
                raise OSError(f"the server refused: {reply}")
            replies[index] = b""
    return replies


class Login(NamedTuple):
    """What a URL says about connecting to each of its servers."""

    username: str = ""
    password: str = ""
    db: int = 0
    tls: Tls | None = None


class Connection:
    """Raises OSError, or ValueError for a malformed reply. After that, it can only be closed."""

    def __init__(self, address: Address, timeout: float, login: Login) -> None:
        self._socket = ProgressSocket(address, timeout, login.tls)
        self._scratch = memoryview(bytearray(SMALL_REPLY_BYTES))
        self._unparsed = bytearray()
        self._allowed = 0  # the bytes that the current reply may still have
        greeting = []
        if login.username:
            greeting.append(Command(("AUTH", login.username, login.password)))
        elif login.password:
            greeting.append(Command(("AUTH", login.password)))
        if login.db:
            greeting.append(Command(("SELECT", login.db)))
        try:
            for command in greeting:
                if isinstance(reply := self.exchange([command])[0], Refusal):
                    raise ConnectionError(reply)
        except BaseException:
            self.close()
            raise

    def exchange(self, commands: Sequence[Command]) -> list[Reply]:
        """Returns a reply for each command. It sends more whenever the pipeline is half empty."""
        self._socket.restart_clock()
        replies: list[Reply] = []
        sent = in_flight = 0
        for command in commands:
            if in_flight <= PIPELINE_BYTES // 2:
                first = sent
                while sent < len(commands):
                    expected = commands[sent].expected_bytes
                    if in_flight and in_flight + expected > PIPELINE_BYTES:
                        break
                    sent, in_flight = sent + 1, in_flight + expected
                self._send(commands[first:sent])
            self._allowed = len(command.into or b"") + command.max_reply
            replies.append(self._reply(command.into))
            in_flight -= command.expected_bytes
        if self._unparsed:
            raise ValueError("the server sent more replies than it was asked for")
        return replies

    def _send(self, commands: Sequence[Command]) -> None:
        text = bytearray()
        for command in commands:
            text += b"*%d\r\n" % len(command.words)
            for word in command.words:
                data = str(word).encode() if isinstance(word, str | int) else word
                text += b"$%d\r\n" % len(data)
                if isinstance(data, memoryview):
                    self._socket.send(memoryview(text))
                    self._socket.send(data)
                    text = bytearray()
                else:
                    text += data
                text += _END
        self._socket.send(memoryview(text))

    def _reply(self, into: memoryview | None = None, depth: int = 0) -> Reply:
        line = self._line()
        kind, rest = line[:1], line[1:]
        if kind == b"+":
            return rest
        if kind == b"-":
            refusal = Refusal(rest.decode(errors="replace"))
            if refusal.startswith(_UNAVAILABLE):
                raise ConnectionError(refusal)
            return refusal
        if kind not in (b":", b"$", b"*") or depth > _MAX_NESTING:
            raise ValueError("the reply is not that of a Valkey or Redis server")
        number = int(rest)
        if kind == b":":
            return number
        if number < 0:
            return None
        if kind == b"*":
            return [self._reply(depth=depth + 1) for _ in range(number)]
        return self._string(number, into)

    def _string(self, size: int, into: memoryview | None) -> bytes | memoryview:
        self._charge(size)
        buffer = into if into is not None and len(into) == size else memoryview(bytearray(size))
        early = min(size, len(self._unparsed))  # These bytes came with the line before them.
        buffer[:early] = self._unparsed[:early]
        del self._unparsed[:early]
        self._socket.fill(buffer[early:])
        if self._line():
            raise ValueError("a string in the reply is longer than it says")
        return buffer if buffer is into else bytes(buffer)

    def _line(self) -> bytes:
        while (end := self._unparsed.find(_END)) < 0:
            if len(self._unparsed) > SMALL_REPLY_BYTES:
                raise ValueError("a line of the reply is too long")
            self._unparsed += self._socket.receive_some(self._scratch)
        self._charge(end + len(_END))
        line = bytes(self._unparsed[:end])
        del self._unparsed[: end + len(_END)]
        return line

    def _charge(self, size: int) -> None:
        self._allowed -= size
        if self._allowed < 0:
            raise ValueError("the reply is too long for its command")

    def close(self) -> None:
        self._socket.close()
