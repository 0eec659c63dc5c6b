"""The tier in a Valkey or Redis server or cluster, whose own policy does the evicting."""

import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote

import numpy as np

from kvcodec.errors import KVCodecError, brief
from kvcodec.store.entry import HEAD_BYTES, MAX_BYTES, Entry
from kvcodec.store.tiers.protocol import Listed, SharedTier, Use
from kvcodec.store.tiers.server_nodes import Address, Command, Nodes
from kvcodec.store.units import seconds

_PREFIX = b"kvcodec:"
_NAME = re.compile(_PREFIX + rb"([0-9a-f]{64})")
_URL = re.compile(r"(?:([^:@/?]*)(?::([^/?]*))?@)?([^@/?]+)(?:/([0-9]{0,5}))?(?:\?([^@]*))?")
_HOST = re.compile(r"(?:([A-Za-z0-9_.-]{1,253})|\[([0-9A-Fa-f:.]+)\])(?::([0-9]{1,5}))?")
_SLICE_BYTES = 1 << 18
_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_FORM = "a server's url is redis://[user:password@]host:port[/db]; percent-encode the password"


def _name(key: bytes) -> bytes:
    return _PREFIX + key.hex().encode()


def _address(text: str) -> Address:
    if not (match := _HOST.fullmatch(text)) or not 0 < int(match[3] or 1) < 65536:
        raise KVCodecError(_FORM)
    return match[1] or match[2], int(match[3] or 6379)


class ServerTier(SharedTier):
    remote = True

    def __init__(self, scheme: str, rest: str, timeout: float) -> None:
        if not (match := _URL.fullmatch(rest)):
            raise KVCodecError(_FORM)
        user, password, hosts, db, query = match.groups("")
        if user and match[2] is None:
            raise KVCodecError("a password follows a colon, as in redis://:password@host:port")
        seeds, tls = [_address(host) for host in hosts.split(",")], scheme in ("rediss", "valkeys")
        options: dict[str, Any] = {"db": int(db or 0), "ssl": tls, "ssl_check_hostname": True}
        options |= {"username": unquote(user) or None, "password": unquote(password) or None}
        self._ttl = 0
        for name, value in parse_qsl(query, keep_blank_values=True):
            if name == "ttl":
                self._ttl = max(round(seconds(name, value)), 1)
            elif tls and name in _FILES:
                if not Path(value).is_file():
                    raise KVCodecError(f"{name} must be a file, and {brief(value)} is not")
                options[name] = value
            elif tls and name == "ssl_check_hostname" and value.lower() in ("true", "false"):
                options[name] = value.lower() == "true"
            else:
                raise KVCodecError(
                    f"the option {brief(name)} is not understood: a server takes ttl, and with "
                    f"rediss:// {', '.join(_FILES)} and ssl_check_hostname=false. Its budget is "
                    "its own maxmemory"
                )
        self.name = f"{scheme}://{hosts}" + f"/{db}" * bool(db)
        self._nodes = Nodes(seeds, timeout, options)

    def _each(self, verb: str, keys: Sequence[bytes], *arguments: Any) -> list[Any]:
        return _accepted(self._nodes.route([Command((verb, _name(k), *arguments)) for k in keys]))

    def holds(self, keys: Sequence[bytes]) -> list[bool]:
        return [reply == 1 for reply in self._each("EXISTS", keys)]

    def read(self, keys: Sequence[bytes]) -> list[Any]:
        """In slices that stay in the processor's cache, which is twice as fast as whole."""
        found: list[Any] = []
        slices: list[tuple[int, Command]] = []
        asked = [Command((verb, _name(key))) for key in keys for verb in ("STRLEN", "EXISTS")]
        sizes = _accepted(self._nodes.route(asked))
        for index, (size, exists) in enumerate(zip(sizes[::2], sizes[1::2], strict=True)):
            if not isinstance(size, int) or not 0 < size <= MAX_BYTES:
                found.append(b"" if exists else None)
                continue
            found.append(np.empty(size, np.uint8))
            for start in range(0, size, _SLICE_BYTES):
                words = ("GETRANGE", _name(keys[index]), start, start + _SLICE_BYTES - 1)
                slices.append((index, Command(words, found[-1].data[start : start + _SLICE_BYTES])))
        replies = _accepted(self._nodes.route([command for _, command in slices]))
        for (index, command), reply in zip(slices, replies, strict=True):
            if reply is not command.into:  # it was evicted meanwhile
                found[index] = None
        return found

    def heads(self, keys: Sequence[bytes]) -> list[bytes | None]:
        return [reply or None for reply in self._each("GETRANGE", keys, 0, HEAD_BYTES - 1)]

    def write(self, key: bytes, entry: Entry, use: Use) -> bool:
        self._each("SET", [key], entry.data.data, "NX", *(("EX", self._ttl) if self._ttl else ()))
        return True

    def touch(self, use: Use) -> None:
        tail_first = list(reversed(use.keys))
        if self._ttl:
            self._each("EXPIRE", tail_first, self._ttl)
        else:
            self._each("TOUCH", tail_first)

    def remove(self, keys: Sequence[bytes]) -> None:
        self._each("UNLINK", keys)

    def listing(self) -> Iterator[Listed]:
        seen: set[bytes] = set()  # a scan may repeat itself
        for node in self._nodes.primaries():
            cursor = None
            while cursor != b"0":
                scan = Command(("SCAN", cursor or 0, "MATCH", _PREFIX + b"*", "COUNT", 1000))
                ((cursor, names),) = _accepted(self._nodes.send(node, [scan]))
                names = [name for name in set(names) - seen if _NAME.fullmatch(name)]
                seen.update(names)
                # Unlike STRLEN, these two do not count as a use.
                idle, sizes = (
                    self._nodes.send(node, [Command((*verb, name)) for name in names])
                    for verb in (("OBJECT", "IDLETIME"), ("MEMORY", "USAGE"))
                )
                for name, age, size in zip(names, idle, _accepted(sizes), strict=True):
                    if size is not None:
                        age = age if isinstance(age, int) else 0  # an LFU policy keeps none
                        key = bytes.fromhex(name.removeprefix(_PREFIX).decode())
                        yield Listed(time.time_ns() - age * 10**9, key, size)

    def budget(self) -> int | None:
        limits = []
        for node in self._nodes.primaries():
            (reply,) = self._nodes.send(node, [Command(("INFO", "memory"))])
            limit = isinstance(reply, bytes) and re.search(rb"\bmaxmemory:([0-9]+)", reply)
            limits.append(int(limit[1]) if limit else 0)
        return sum(limits) if all(limits) else None

    def close(self) -> None:
        self._nodes.close()


def _accepted(replies: list[Any]) -> list[Any]:
    """A key of another type reads as empty, and so is found to be damaged."""
    for index, reply in enumerate(replies):
        if isinstance(reply, Exception):
            if not str(reply).startswith("WRONGTYPE"):
                raise OSError(f"the server refused: {reply}")
            replies[index] = b""
    return replies
