"""The tier in a Valkey or Redis server or cluster, whose own policy does the evicting."""

import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import SplitResult, unquote

from kvcodec.errors import KVCodecError, brief
from kvcodec.store.entry import HEADER_BYTES, MAX_BYTES, Entry
from kvcodec.store.tiers.protocol import (
    Allocate,
    Listed,
    PrefixUse,
    ReadResult,
    SharedTier,
    Usage,
    unpooled,
)
from kvcodec.store.tiers.server_connection import (
    PIPELINE_BYTES,
    Command,
    Login,
    Reply,
    Word,
    accepted,
)
from kvcodec.store.tiers.server_nodes import Nodes
from kvcodec.store.tiers.server_profiles import ServerProfiles
from kvcodec.store.tiers.server_socket import Address, Tls
from kvcodec.store.units import seconds

_PREFIX = b"kvcodec:"
_NAME = re.compile(_PREFIX + rb"([0-9a-f]{64})")
_DEFAULT_PORT = 6379
_SLICE_BYTES = PIPELINE_BYTES // 2  # The server prepares one slice while another is received.
_WHOLE_BYTES = 1 << 24  # An entry up to this size is one slice, if the server need not copy it.
_TLS_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_FORM = "a server's url is redis://[user:password@]host:port[/db]; percent-encode the password"


def _name(key: bytes) -> bytes:
    return _PREFIX + key.hex().encode()


def _slices(name: bytes, buffer: memoryview, zero_copy: bool) -> Iterator[Command]:
    """Yields the commands that read an entry into a buffer of its size."""
    if zero_copy and _SLICE_BYTES < len(buffer) <= _WHOLE_BYTES:
        yield Command(("GET", name), buffer, max_reply=_WHOLE_BYTES)
        return
    for start in range(0, len(buffer), _SLICE_BYTES):
        # The last slice asks for a byte too many, to notice a longer entry in its place.
        last = min(start + _SLICE_BYTES - 1, len(buffer))
        yield Command(("GETRANGE", name, start, last), buffer[start : start + _SLICE_BYTES])


def _address(text: str) -> Address:
    """Checks one of a URL's hosts. urllib takes any text for a host, and knows no lists of them."""
    match = re.fullmatch(r"(?:([\w.-]{1,253})|\[([0-9A-Fa-f:.]+)\])(?::(\d{1,5}))?", text, re.ASCII)
    if not match or not 0 < (port := int(match[3] or _DEFAULT_PORT)) <= 0xFFFF:
        raise KVCodecError(_FORM)
    return match[1] or match[2], port


class ServerTier(SharedTier):
    """Keeps each entry as the string `kvcodec:<key in hex>`. Its URL may name several hosts."""

    remote = True

    def __init__(self, url: SplitResult, query: list[tuple[str, str]], timeout: float) -> None:
        hosts, db = unquote(url.netloc.rpartition("@")[2]), url.path[1:]
        # A `/` or `?` in a password ends the hosts early, and moves the `@` to the path or query.
        if not hosts or "@" in url.query or len(db) > 5 or (db and not db.isdecimal()):
            raise KVCodecError(_FORM)
        if url.username and url.password is None:
            raise KVCodecError("a password follows a colon, as in redis://:password@host:port")
        seeds, tls = [_address(h) for h in hosts.split(",")], url.scheme in ("rediss", "valkeys")
        files: dict[str, str] = {}
        check_hostname = True
        self._ttl = 0
        for name, value in query:
            if name == "ttl":
                self._ttl = max(round(seconds(name, value)), 1)
            elif tls and name in _TLS_FILES:
                if not Path(value).is_file():
                    raise KVCodecError(f"{name} must be a file, and {brief(value)} is not")
                files[name.removeprefix("ssl_")] = value
            elif tls and name == "ssl_check_hostname" and value.lower() in ("true", "false"):
                check_hostname = value.lower() == "true"
            else:
                raise KVCodecError(
                    f"the option {brief(name)} is not understood: a server takes ttl, and with "
                    f"rediss:// {', '.join(_TLS_FILES)} and ssl_check_hostname=false. Its budget "
                    "is its own maxmemory"
                )
        self.name = f"{url.scheme}://{hosts}/{db}".removesuffix("/")
        login = Login(
            username=unquote(url.username or ""),
            password=unquote(url.password or ""),
            db=int(db or 0),
            tls=Tls(**files, check_hostname=check_hostname) if tls else None,
        )
        self._nodes = Nodes(seeds, timeout, login)

    def _each(self, verb: str, keys: Sequence[bytes], *arguments: Word) -> list[Reply]:
        """Sends one command for each key, and returns the replies."""
        return accepted(self._nodes.route([Command((verb, _name(k), *arguments)) for k in keys]))

    def holds(self, keys: Sequence[bytes]) -> list[bool]:
        return [reply == 1 for reply in self._each("EXISTS", keys)]

    def read(self, keys: Sequence[bytes], allocate: Allocate = unpooled) -> list[ReadResult]:
        """Asks for the entries' sizes, and then for their bytes in slices."""
        results: list[ReadResult] = []
        slices: list[tuple[int, Command]] = []  # Each has the index of its key.
        zero_copy = self._nodes.zero_copy()
        asked = [Command((verb, _name(key))) for key in keys for verb in ("STRLEN", "EXISTS")]
        sizes = accepted(self._nodes.route(asked))
        for index, (size, exists) in enumerate(zip(sizes[::2], sizes[1::2], strict=True)):
            if not isinstance(size, int) or not 0 < size <= MAX_BYTES:
                results.append(b"" if exists else None)
                continue
            try:
                results.append(buffer := allocate(size).data)
            except MemoryError as error:
                results.append(error.with_traceback(None))  # That would keep the buffers alive.
                continue
            slices += [(index, each) for each in _slices(_name(keys[index]), buffer, zero_copy)]
        replies = accepted(self._nodes.route([command for _, command in slices]))
        for (index, command), reply in zip(slices, replies, strict=True):
            if reply is not command.into:  # The entry was evicted or replaced meanwhile.
                results[index] = None
        return results

    def headers(self, keys: Sequence[bytes]) -> list[bytes | None]:
        commands = [
            Command(words)
            for name in map(_name, keys)
            for words in (("GETRANGE", name, 0, HEADER_BYTES - 1), ("EXISTS", name))
        ]
        replies = accepted(self._nodes.route(commands, counts_as_use=False))
        pairs = zip(replies[::2], replies[1::2], strict=True)
        return [start if exists and isinstance(start, bytes) else None for start, exists in pairs]

    def stop_counting_uses(self) -> None:
        self._nodes.counts_uses = False

    def can_write(self) -> bool:
        """Has each primary replace a key that never exists, and raises the first refusal.

        A prefix's entries are spread over a whole cluster, so one primary that refuses is enough.
        """
        names = self._nodes.key_on_each_primary(_PREFIX + b"probe")
        accepted(self._nodes.route([Command(("SET", name, b"", "XX")) for name in names]))
        return True

    def write(self, key: bytes, entry: Entry, use: PrefixUse) -> bool:
        expiry = ("EX", self._ttl) if self._ttl else ()
        self._each("SET", [key], entry.data.data, "NX", *expiry)
        return True

    def touch(self, use: PrefixUse) -> None:
        tail_first = list(reversed(use.keys))
        if self._ttl:
            self._each("EXPIRE", tail_first, self._ttl)
        else:
            self._each("TOUCH", tail_first)

    def remove(self, keys: Sequence[bytes]) -> None:
        self._each("UNLINK", keys)

    def listing(self) -> Iterator[Listed]:
        for node, found in self._nodes.scan(_PREFIX + b"*"):
            names = list(filter(_NAME.fullmatch, found))
            # Unlike STRLEN, these two do not count as a use.
            idle, sizes = (
                self._nodes.send(node, [Command((*verb, name)) for name in names])
                for verb in (("OBJECT", "IDLETIME"), ("MEMORY", "USAGE"))
            )
            for name, age, size in zip(names, idle, accepted(sizes), strict=True):
                if isinstance(size, int):
                    age = age if isinstance(age, int) else 0  # An LFU policy keeps no age.
                    key = bytes.fromhex(name.removeprefix(_PREFIX).decode())
                    yield Listed(used_ns=time.time_ns() - age * 10**9, key=key, size=size)

    def usage(self) -> Usage:
        return self._nodes.usage()

    @property
    def profiles(self) -> ServerProfiles:
        return ServerProfiles(self._nodes)

    def close(self) -> None:
        self._nodes.close()
