"""Sends commands to a Valkey or Redis server, or to the nodes of a cluster that own their keys.

The official client makes the connections. Its cluster class is passed over: it waits out a timeout
for each command of a failed pipeline in turn, and does not check certificates' host names.
"""

import contextlib
import math
import re
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import valkey
from valkey.crc import key_slot

Address = tuple[str, int]
_REDIRECT = re.compile(r"(MOVED|ASK) [0-9]+ (.*):([0-9]{1,5})")
_MOST_REDIRECTS = 3
# A line of CLUSTER NODES: an id, then ip:port@bus port, perhaps ",host name", then flags.
_NODE = re.compile(r"^[0-9a-f]{40} (\S+):([1-9][0-9]{0,4})@[0-9]+(?:,([^, ]*))?", re.MULTILINE)
_REPLICA_SEARCH_SECONDS = 10


class Command(NamedTuple):
    words: tuple[Any, ...]  # for `route`, the second is the key
    into: memoryview | None = None  # takes a reply of its size, and is then given as the reply


_ASKING = Command(("ASKING",))


class _Owners(NamedTuple):
    last_slots: list[int]  # of each range, in order
    addresses: list[Address]
    expires: float = math.inf  # when to ask again, by the monotonic clock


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
        """Each command goes to the owner of its key. They must be safe to send twice."""
        last_slots, addresses, _ = self._map()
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
        if len(addresses) == 1 and _read_only(replies):
            return self._send_to_new_primary(addresses[0], commands) or replies
        return replies

    def _send_to_new_primary(
        self, replica: Address, commands: Sequence[Command]
    ) -> list[Any] | None:
        """After a failover outside a cluster. The first server that takes the commands is kept.

        Until one does, loads go on from the replica.
        """
        self._disconnect(replica)  # its name or a proxy may lead to the new primary by now
        for address in self._possible_primaries(replica):
            with contextlib.suppress(OSError):
                if not _read_only(replies := self.send(address, commands)):
                    self._failed.setdefault(address, 0.0)
                    self._owners = _Owners([0], [address])
                    return replies
        return None

    def _possible_primaries(self, replica: Address) -> Iterator[Address]:
        """The servers that are known, and lastly the one that the replica says it follows."""
        yield from (known := sorted(self._failed.copy(), key=self._failed.__getitem__))
        match self.send(replica, [Command(("ROLE",))]):
            case [[b"slave", bytes(host), int(port), *_]]:
                if (followed := (host.decode(errors="replace"), port)) not in known:
                    yield followed

    def primaries(self) -> list[Address]:
        return sorted(set(self._map().addresses))

    def _map(self) -> _Owners:
        """Asks the node that failed longest ago, and others for as long as failing is quick."""
        if owners := self._owners:
            return owners if time.monotonic() < owners.expires else self._ask(owners.addresses[0])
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
            self._owners = owners = _Owners([0], [address])
            return owners
        try:
            ranges = sorted(
                (
                    int(last),
                    [((host or b"").decode() or address[0], int(port)) for host, port, *_ in nodes],
                )
                for _, last, *nodes in reply  # the primary, then its replicas
            )
            owners = _Owners([last for last, _ in ranges], [nodes[0] for _, nodes in ranges])
        except (AttributeError, IndexError, TypeError, ValueError):
            raise ConnectionError("its map of the cluster is not understood") from None
        known = [node for _, nodes in ranges for node in nodes]
        if len(set(owners.addresses)) == 1:
            # Once the only primary is down, only a replica that is already known can name its heir.
            owners = owners._replace(expires=time.monotonic() + _REPLICA_SEARCH_SECONDS)
            if len(set(known)) == 1:
                known += self._members(address)
        for node in known:
            self._failed.setdefault(node, 0.0)
        self._owners = owners
        return owners

    def _members(self, address: Address) -> list[Address]:
        """Unlike CLUSTER SLOTS, this has the replicas that have not copied anything yet."""
        (reply,) = self.send(address, [Command(("CLUSTER", "NODES"))])
        text = reply.decode(errors="replace") if isinstance(reply, bytes) else ""
        return [(name or ip, int(port)) for ip, port, name in _NODE.findall(text)]

    def _disconnect(self, address: Address) -> None:
        """Connections that are in use stay: closing one under its reader would crash that."""
        if client := self._clients.get(address):
            client.connection_pool.disconnect(inuse_connections=False)

    def close(self) -> None:
        for address in list(self._clients):
            self._disconnect(address)


def _read_only(replies: Sequence[object]) -> bool:
    return any(isinstance(reply, valkey.ReadOnlyError) for reply in replies)


def _reply(connection: Any, into: memoryview | None) -> Any:
    try:
        reply = connection.read_response()
    except valkey.ResponseError as refusal:
        return refusal.with_traceback(None)
    if into is None or not isinstance(reply, bytes) or len(reply) != len(into):
        return reply
    into[:] = reply
    return into
