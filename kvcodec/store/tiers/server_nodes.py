"""Sends commands to a Valkey or Redis server, or to the nodes of a cluster that own their keys."""

import contextlib
import math
import re
import time
from binascii import crc_hqx
from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple, cast

from kvcodec.store.tiers.protocol import Usage
from kvcodec.store.tiers.server_connection import (
    LIST_REPLY_BYTES,
    Command,
    Login,
    Refusal,
    Reply,
    accepted,
)
from kvcodec.store.tiers.server_pool import ConnectionPool
from kvcodec.store.tiers.server_socket import Address

_HASH_SLOTS = 16384
_REDIRECT = re.compile(r"(MOVED|ASK) [0-9]+ (.*):([0-9]{1,5})")
_MAX_REDIRECTS = 3  # This bounds the round trips while nodes disagree about a hash slot.
# A line of CLUSTER NODES: an id, then ip:port@bus port, perhaps ",host name", then flags.
_NODE = re.compile(r"^[0-9a-f]{40} (\S+):([1-9][0-9]{0,4})@[0-9]+(?:,([^, ]*))?", re.MULTILINE)
_REPLICA_SEARCH_SECONDS = 10  # A cluster of one shard is asked this often for new replicas.
_SCAN_KEYS = 1000  # One SCAN looks at this many keys, which keeps other clients' waits short.
# If the server's table shrinks during a scan, it repeats some of the keys that it has just given.
_REMEMBERED_SCANS = 16
_MOVING_SLOT = re.compile(r"\[[0-9]+-[<>]-")  # how CLUSTER NODES marks one, on both its nodes
_RESHARDING = "the cluster is moving hash slots, so keys may be missed; try again afterwards"
_BAD_MAP = "its map of the cluster is not understood"
_ASKING = Command(("ASKING",))
# Between these, reads leave a key's time of last use alone. Redis before 7.2 refuses them.
_NO_TOUCH, _TOUCH_AGAIN = (Command(("CLIENT", "NO-TOUCH", mode)) for mode in ("ON", "OFF"))


class _Owners(NamedTuple):
    """The primary of each range of hash slots. A lone server has the only range."""

    range_ends: list[int]  # the last hash slot of each range, in order
    addresses: list[Address]
    expires: float = math.inf  # when to ask again, by the monotonic clock
    zero_copy: bool = False  # whether the node that was asked sends a GET's reply without a copy
    in_cluster: bool = False  # whether that node says so, even if it has refused its map

    def has_map_of(self, other: "_Owners") -> bool:
        return (self.range_ends, self.addresses) == (other.range_ends, other.addresses)

    def of(self, key: bytes) -> Address:
        """Finds a key's primary. The key must have no hash tag, which is a part in braces."""
        owner = bisect_left(self.range_ends, crc_hqx(key, 0) % _HASH_SLOTS)
        return self.addresses[min(owner, len(self.addresses) - 1)]


class Nodes:
    """The servers behind one URL. Calls raise OSError if a node cannot be reached."""

    def __init__(self, seeds: Sequence[Address], timeout: float, login: Login) -> None:
        self._timeout, self._pool = timeout, ConnectionPool(timeout, login)
        self._failed_at = dict.fromkeys(seeds, 0.0)  # It also lists the known nodes.
        self._owners: _Owners | None = None
        self.counts_uses = True

    def send(self, address: Address, commands: Sequence[Command]) -> list[Reply]:
        """Sends commands, which must be safe to send twice. A refusal is returned as a reply."""
        try:
            return self._pool.exchange(address, commands)
        except OSError:
            self._failed_at[address] = time.monotonic()
            self._owners = None  # A replica may take over.
            raise

    def route(self, commands: Sequence[Command], *, counts_as_use: bool = True) -> list[Reply]:
        """Sends each command to the owner of its key, which is its second word."""
        owners = self._current_owners()
        replies: list[Reply] = [None] * len(commands)
        # The commands' indices, by their node and by whether an ASK redirect led there.
        waiting: dict[tuple[Address, bool], list[int]] = defaultdict(list)
        for index, command in enumerate(commands):
            waiting[owners.of(cast(bytes, command.words[1])), False].append(index)
        for _ in range(1 + _MAX_REDIRECTS):
            sending, waiting = waiting, defaultdict(list)
            for (address, asking), indices in sending.items():
                batch = [commands[index] for index in indices]
                if asking:  # A node that is importing a hash slot needs ASKING before each command.
                    own = self.send(address, [c for each in batch for c in (_ASKING, each)])[1::2]
                elif counts_as_use and self.counts_uses:
                    own = self.send(address, batch)
                else:
                    own = self.send(address, [_NO_TOUCH, *batch, _TOUCH_AGAIN])[1:-1]
                for index, reply in zip(indices, own, strict=True):
                    replies[index] = reply
                    if isinstance(reply, Refusal) and (to := _REDIRECT.fullmatch(reply)):
                        kind, host, port = to.groups()
                        waiting[(host or address[0], int(port)), kind == "ASK"].append(index)
                        if kind == "MOVED":
                            self._owners = None
        if len(owners.addresses) == 1 and _read_only(replies):
            return self._follow_failover(owners.addresses[0], commands) or replies
        return replies

    def _follow_failover(self, replica: Address, commands: Sequence[Command]) -> list[Reply] | None:
        """Follows a failover outside a cluster, and keeps the first server that takes the commands.

        Until one does, it returns None, and loads go on from the replica.
        """
        self._pool.disconnect(replica)  # Its name or a proxy may lead to the new primary by now.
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
        match self.send(replica, [Command(("ROLE",), max_reply=LIST_REPLY_BYTES)]):
            case [[b"slave", bytes(host), int(port), *_]]:
                if (followed := (host.decode(errors="replace"), port)) not in known:
                    yield followed

    def _known(self) -> list[Address]:
        """Lists the known nodes, starting with the one that failed longest ago."""
        return sorted(self._failed_at.copy(), key=self._failed_at.__getitem__)

    def zero_copy(self) -> bool:
        """Tells whether the reply to a GET takes none of the server's memory."""
        return self._current_owners().zero_copy

    def primaries(self) -> list[Address]:
        return sorted(set(self._current_owners().addresses))

    def scan(self, pattern: bytes) -> Iterator[tuple[Address, list[bytes]]]:
        """Yields the keys that match a pattern, some at a time, with the primary that has them.

        It raises if it may have missed some, since hash slots have moved between the primaries.
        """
        owners = self._settled_owners()
        recent: deque[set[bytes]] = deque(maxlen=_REMEMBERED_SCANS)
        for node in sorted(set(owners.addresses)):
            cursor: bytes | None = None
            while cursor != b"0":
                words = ("SCAN", cursor or b"0", "MATCH", pattern, "COUNT", _SCAN_KEYS)
                match accepted(self.send(node, [Command(words, max_reply=LIST_REPLY_BYTES)])):
                    case [[bytes(following), list(found)]]:
                        cursor = following
                        names = {name for name in found if isinstance(name, bytes)}
                    case _:
                        raise OSError("the server's list of keys is not understood")
                names = names.difference(*recent)
                recent.append(names)
                yield node, list(names)
        if owners.in_cluster and not self._settled_owners().has_map_of(owners):
            raise OSError(_RESHARDING)

    def _settled_owners(self) -> _Owners:
        """Asks anew for a cluster's owners, and raises unless they have all keys between them."""
        if not (owners := self._current_owners()).in_cluster:
            return owners
        owners = self._ask(owners.addresses[0])
        if owners.range_ends == [0]:
            raise OSError("the cluster hides its nodes; allow the user +cluster|slots")
        if any(_MOVING_SLOT.search(self._node_table(node)) for node in set(owners.addresses)):
            raise OSError(_RESHARDING)
        return owners

    def usage(self) -> Usage:
        """Adds up the primaries' `used_memory` and `maxmemory`. One that hides them gives None."""
        asking = [Command(("INFO", "memory"), max_reply=LIST_REPLY_BYTES)]
        replies = [self.send(node, asking)[0] for node in self.primaries()]

        def total(field: bytes) -> int | None:
            pattern = rb"\b%s:([0-9]{1,20})" % field
            found = [isinstance(each, bytes) and re.search(pattern, each) for each in replies]
            figures = [int(match[1]) if match else 0 for match in found]
            return sum(figures) if all(figures) else None

        return Usage(used=total(b"used_memory"), budget=total(b"maxmemory"))

    def key_on_each_primary(self, prefix: bytes) -> list[bytes]:
        """Makes up keys with this prefix. The endings of two bytes reach every hash slot."""
        owners = self._current_owners()
        keys: dict[Address, bytes] = {}
        primaries = len(set(owners.addresses))
        for ending in range(1 << 16):
            key = prefix + ending.to_bytes(2, "big")
            keys.setdefault(owners.of(key), key)
            if len(keys) == primaries:
                break
        return list(keys.values())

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
        questions = [("CLUSTER", "SLOTS"), ("HELLO",)]
        reply, hello = self.send(
            address, [Command(q, max_reply=LIST_REPLY_BYTES) for q in questions]
        )
        in_cluster = isinstance(hello, list) and (b"mode", b"cluster") in pairwise(hello)
        owners = _Owners([0], [address], zero_copy=_is_zero_copy(hello), in_cluster=in_cluster)
        if not isinstance(reply, list) or not reply:  # There is no cluster, or it is hidden.
            self._owners = owners
            return owners
        ranges = sorted(_slot_range(each, asked=address) for each in reply)
        ends, primaries = [last for last, _ in ranges], [nodes[0] for _, nodes in ranges]
        owners = owners._replace(range_ends=ends, addresses=primaries)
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
        nodes = _NODE.findall(self._node_table(address))
        return [(name or ip, int(port)) for ip, port, name in nodes]

    def _node_table(self, address: Address) -> str:
        (reply,) = self.send(address, [Command(("CLUSTER", "NODES"), max_reply=LIST_REPLY_BYTES)])
        return reply.decode(errors="replace") if isinstance(reply, bytes) else ""

    def close(self) -> None:
        self._pool.close()


def _slot_range(reply: Reply, asked: Address) -> tuple[int, list[Address]]:
    """Parses an item of CLUSTER SLOTS into its last hash slot and its nodes, the primary first."""

    def address_of(node: Reply) -> Address:
        match node:
            case [bytes() | None as host, int(port), *_]:
                return (host or b"").decode(errors="replace") or asked[0], port
        raise ConnectionError(_BAD_MAP)

    match reply:
        case [_, int(last), *nodes] if nodes:
            return last, [address_of(node) for node in nodes]
    raise ConnectionError(_BAD_MAP)


def _is_zero_copy(hello: Reply) -> bool:
    """Valkey 9 and later send a large value from where it is stored. GETRANGE still copies."""
    match hello:
        case [b"server", b"valkey", b"version", bytes(version), *_]:
            major = re.match(rb"[0-9]{1,3}", version)
            return major is not None and int(major[0]) >= 9
    return False


def _read_only(replies: Sequence[Reply]) -> bool:
    return any(isinstance(reply, Refusal) and reply.startswith("READONLY") for reply in replies)
