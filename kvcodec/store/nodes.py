"""Sends commands to a Valkey or Redis server, or to the nodes of a cluster that own their keys.

The official client makes the connections. Its cluster class is passed over: it waits out a timeout
for each command of a failed pipeline in turn, and does not check certificates' host names.
"""

import re
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import valkey
from valkey.crc import key_slot

Address = tuple[str, int]
_REDIRECT = re.compile(r"(MOVED|ASK) [0-9]+ (.*):([0-9]{1,5})")
_MOST_REDIRECTS = 3


class Command(NamedTuple):
    words: tuple[Any, ...]  # for `route`, the second is the key
    into: memoryview | None = None  # takes a reply of its size, and is then given as the reply


_ASKING = Command(("ASKING",))


class _Owners(NamedTuple):
    last_slots: list[int]  # of each range, in order
    addresses: list[Address]


class Nodes:
    """Raises OSError for a node that cannot be reached."""

    def __init__(self, seeds: Sequence[Address], timeout: float, options: dict[str, Any]) -> None:
        self._timeout = timeout
        self._options: dict[str, Any] = dict(options)
        self._options |= {"socket_timeout": timeout, "socket_connect_timeout": timeout}
        self._clients: dict[Address, Any] = {}
        self._failed = dict.fromkeys(seeds, 0.0)  # when each known node last did
        self._owners: _Owners | None = None

    def send(self, address: Address, commands: Sequence[Command]) -> list[Any]:
        """In one round trip. A refusal is given as its command's reply."""
        if address not in self._clients:
            self._clients.setdefault(address, valkey.Valkey(*address, **self._options))
        pool = self._clients[address].connection_pool
        try:
            connection = pool.get_connection("PIPELINE")
            try:
                connection.send_packed_command(connection.pack_commands(c.words for c in commands))
                return [_reply(connection, command.into) for command in commands]
            except BaseException:
                connection.disconnect()  # or the next caller would get these replies
                raise
            finally:
                pool.release(connection)
        except (valkey.ValkeyError, ValueError) as error:  # the latter, if it is no such server
            self._failed[address], self._owners = time.monotonic(), None  # a replica may take over
            raise ConnectionError(str(error)) from None

    def route(self, commands: Sequence[Command]) -> list[Any]:
        """Each command goes to the owner of its key."""
        last_slots, addresses = self._map()
        replies: list[Any] = [None] * len(commands)
        waiting: dict[tuple[Address, bool], list[int]] = defaultdict(list)
        for index, (words, _) in enumerate(commands):
            owner = bisect_left(last_slots, key_slot(words[1])) if len(addresses) > 1 else 0
            waiting[addresses[min(owner, len(addresses) - 1)], False].append(index)
        for _ in range(1 + _MOST_REDIRECTS):
            sending, waiting = waiting, defaultdict(list)
            for (address, asking), indices in sending.items():
                batch = [c for i in indices for c in [_ASKING] * asking + [commands[i]]]
                own = self.send(address, batch)[asking :: 1 + asking]
                for index, reply in zip(indices, own, strict=True):
                    replies[index] = reply
                    if isinstance(reply, Exception) and (to := _REDIRECT.fullmatch(str(reply))):
                        target = (to[2] or address[0], int(to[3]))
                        waiting[target, to[1] == "ASK"].append(index)
                        if to[1] == "MOVED":
                            self._owners = None
        return replies

    def primaries(self) -> list[Address]:
        return sorted(set(self._map().addresses))

    def _map(self) -> _Owners:
        """Asks the node that failed longest ago, and others for as long as failing is quick."""
        if owners := self._owners:
            return owners
        started = time.monotonic()
        *others, last = sorted(self._failed.copy(), key=self._failed.__getitem__)
        for address in others:
            try:
                return self._ask(address)
            except OSError:
                if time.monotonic() - started > self._timeout / 2:
                    raise
        return self._ask(last)

    def _ask(self, address: Address) -> _Owners:
        (reply,) = self.send(address, [Command(("CLUSTER", "SLOTS"))])
        if isinstance(reply, Exception) or not reply:  # it stands alone
            ranges = [(0, address)]
        else:
            try:
                ranges = sorted(
                    (int(last), ((host or b"").decode() or address[0], int(port)))
                    for _, last, (host, port, *_), *_ in reply
                )
            except (AttributeError, TypeError, ValueError):
                raise ConnectionError("its map of the cluster is not understood") from None
        for _, owner in ranges:
            self._failed.setdefault(owner, 0.0)
        self._owners = owners = _Owners([last for last, _ in ranges], [to for _, to in ranges])
        return owners

    def close(self) -> None:
        for client in list(self._clients.values()):
            client.close()


def _reply(connection: Any, into: memoryview | None) -> Any:
    try:
        reply = connection.read_response()
    except valkey.ResponseError as refusal:
        return refusal.with_traceback(None)
    if into is None or not isinstance(reply, bytes) or len(reply) != len(into):
        return reply
    into[:] = reply
    return into
