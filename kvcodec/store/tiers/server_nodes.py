"""Sends commands to a Valkey or Redis server, or to the nodes of a cluster that own their keys.

The official client makes the connections. Its cluster class is not used, because it waits out a
timeout for each command of a failed pipeline in turn, and does not check certificates' host names.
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
from valkey.connection import Connection
from valkey.crc import key_slot

Address = tuple[str, int]
_REDIRECT = re.compile(r"(MOVED|ASK) [0-9]+ (.*):([0-9]{1,5})")
_MAX_REDIRECTS = 3  # This bounds the round trips while nodes disagree about a hash slot.
# A line of CLUSTER NODES: an id, then ip:port@bus port, perhaps ",host name", then flags.
_NODE = re.compile(r"^[0-9a-f]{40} (\S+):([1-9][0-9]{0,4})@[0-9]+(?:,([^, ]*))?", re.MULTILINE)
_REPLICA_SEARCH_SECONDS = 10  # A cluster of one shard is asked this often for new replicas.


class Command(NamedTuple):
    """A command for a server.

    Attributes:
        words: its name and arguments. For `Nodes.route`, the second word is the key.
        into: a buffer that takes a reply of exactly its size, and is then returned as the reply.
    """

    words: tuple[Any, ...]
    into: memoryview | None = None


_ASKING = Command(("ASKING",))


class _Owners(NamedTuple):
    """The primary of each range of hash slots. A lone server has the only range."""

    range_ends: list[int]  # the last hash slot of each range, in order
    addresses: list[Address]
    expires: float = math.inf  # when to ask again, by the monotonic clock


class Nodes:
    """The servers behind one URL. Calls raise OSError if a node cannot be reached.

    `options` are the keywords of each node's `valkey.Valkey` client.
    """

    def __init__(self, seeds: Sequence[Address], timeout: float, options: dict[str, Any]) -> None:
        self._timeout, self._options = timeout, options
        self._clients: dict[Address, valkey.Valkey] = {}
        self._failed_at = dict.fromkeys(seeds, 0.0)  # It also lists the known nodes.
        self._owners: _Owners | None = None

    def send(self, address: Address, commands: Sequence[Command]) -> list[Any]:
        """Sends commands in one round trip. A refusal is returned as its command's reply."""
        if address not in self._clients:
            self._clients.setdefault(address, valkey.Valkey(*address, **self._options))
        pool = self._clients[address].connection_pool
        try:
            connection = pool.get_connection("PIPELINE")
            try:
                connection.send_packed_command(connection.pack_commands(c.words for c in commands))
                return [_reply(connection, command.into) for command in commands]
            except BaseException:
                connection.disconnect()  # Otherwise the next caller would get these replies.
                raise
            finally:
                pool.release(connection)
        except (valkey.ValkeyError, ValueError) as error:  # Another protocol gives a ValueError.
            self._failed_at[address] = time.monotonic()
            self._owners = None  # A replica may take over.
            raise ConnectionError(str(error)) from None

    def route(self, commands: Sequence[Command]) -> list[Any]:
        """Sends each command to the owner of its key. Commands must be safe to send twice."""
        range_ends, addresses, _ = self._current_owners()
        replies: list[Any] = [None] * len(commands)
        # The commands' indices, by their node and by whether an ASK redirect led there.
        waiting: dict[tuple[Address, bool], list[int]] = defaultdict(list)
        for index, (words, _) in enumerate(commands):
            owner = bisect_left(range_ends, key_slot(words[1])) if len(addresses) > 1 else 0
            waiting[addresses[min(owner, len(addresses) - 1)], False].append(index)
        for _ in range(1 + _MAX_REDIRECTS):
            sending, waiting = waiting, defaultdict(list)
            for (address, asking), indices in sending.items():
                batch = [commands[index] for index in indices]
                if asking:  # A node that is importing a hash slot needs ASKING before each command.
                    own = self.send(address, [c for each in batch for c in (_ASKING, each)])[1::2]
                else:
                    own = self.send(address, batch)
                for index, reply in zip(indices, own, strict=True):
                    replies[index] = reply
                    if isinstance(reply, Exception) and (to := _REDIRECT.fullmatch(str(reply))):
                        kind, host, port = to.groups()
                        waiting[(host or address[0], int(port)), kind == "ASK"].append(index)
                        if kind == "MOVED":
                            self._owners = None
        if len(addresses) == 1 and _read_only(replies):
            return self._follow_failover(addresses[0], commands) or replies
        return replies

    def _follow_failover(self, replica: Address, commands: Sequence[Command]) -> list[Any] | None:
        """Follows a failover outside a cluster, and keeps the first server that takes the commands.

        Until one does, it returns None, and loads go on from the replica.
        """
        self._disconnect(replica)  # Its name or a proxy may lead to the new primary by now.
        for address in self._possible_primaries(replica):
            with contextlib.suppress(OSError):
                if not _read_only(replies := self.send(address, commands)):
                    self._failed_at.setdefault(address, 0.0)
                    self._owners = _Owners(range_ends=[0], addresses=[address])
                    return replies
        return None

    def _possible_primaries(self, replica: Address) -> Iterator[Address]:
        """Yields the known servers, and lastly the one that the replica says it follows."""
        yield from (known := self._known())
        match self.send(replica, [Command(("ROLE",))]):
            case [[b"slave", bytes(host), int(port), *_]]:
                if (followed := (host.decode(errors="replace"), port)) not in known:
                    yield followed

    def _known(self) -> list[Address]:
        """Lists the known nodes, starting with the one that failed longest ago."""
        return sorted(self._failed_at.copy(), key=self._failed_at.__getitem__)

    def primaries(self) -> list[Address]:
        return sorted(set(self._current_owners().addresses))

    def _current_owners(self) -> _Owners:
        """Returns the owners. If they are not known, it tries nodes while failing is quick."""
        if owners := self._owners:
            return owners if time.monotonic() < owners.expires else self._ask(owners.addresses[0])
        started = time.monotonic()
        *others, last = self._known()
        for address in others:
            try:
                return self._ask(address)
            except OSError:
                if time.monotonic() - started > self._timeout / 2:
                    raise
        return self._ask(last)

    def _ask(self, address: Address) -> _Owners:
        """Asks one node for the owners, and remembers them and their replicas."""

        def address_of(node: list[Any]) -> Address:
            host, port, *_ = node
            return (host or b"").decode() or address[0], int(port)

        (reply,) = self.send(address, [Command(("CLUSTER", "SLOTS"))])
        if isinstance(reply, Exception) or not reply:  # The server is not part of a cluster.
            self._owners = owners = _Owners(range_ends=[0], addresses=[address])
            return owners
        try:
            # Each range lists its primary first, and then its replicas.
            ranges = sorted((int(last), [*map(address_of, nodes)]) for _, last, *nodes in reply)
            owners = _Owners([last for last, _ in ranges], [nodes[0] for _, nodes in ranges])
        except (AttributeError, IndexError, TypeError, ValueError):
            raise ConnectionError("its map of the cluster is not understood") from None
        known = [node for _, nodes in ranges for node in nodes]
        if len(set(owners.addresses)) == 1:
            # Once the only primary is down, only a replica that is known can name the new one.
            owners = owners._replace(expires=time.monotonic() + _REPLICA_SEARCH_SECONDS)
            if len(set(known)) == 1:
                known += self._members(address)
        for node in known:
            self._failed_at.setdefault(node, 0.0)
        self._owners = owners
        return owners

    def _members(self, address: Address) -> list[Address]:
        """Lists all nodes. CLUSTER SLOTS omits the replicas that have not copied anything yet."""
        (reply,) = self.send(address, [Command(("CLUSTER", "NODES"))])
        text = reply.decode(errors="replace") if isinstance(reply, bytes) else ""
        return [(name or ip, int(port)) for ip, port, name in _NODE.findall(text)]

    def _disconnect(self, address: Address) -> None:
        """Closes a node's idle connections. Closing a busy one would crash its reader."""
        if client := self._clients.get(address):
            client.connection_pool.disconnect(inuse_connections=False)

    def close(self) -> None:
        for address in list(self._clients):
            self._disconnect(address)


def _read_only(replies: Sequence[object]) -> bool:
    return any(isinstance(reply, valkey.ReadOnlyError) for reply in replies)


def _reply(connection: Connection, into: memoryview | None) -> object:
    try:
        reply = connection.read_response()
    except valkey.ResponseError as refusal:
        return refusal.with_traceback(None)  # The traceback would keep the buffers alive.
    if into is None or not isinstance(reply, bytes) or len(reply) != len(into):
        return reply
    into[:] = reply
    return into
