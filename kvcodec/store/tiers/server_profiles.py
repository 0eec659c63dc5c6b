"""The copies of profiles on a server, in parts, since a profile can exceed its largest value."""

import contextlib
import re
from collections.abc import Iterable, Iterator

from kvcodec.profile.file import HASH_PATTERN
from kvcodec.runtime.arithmetic import ceil_div
from kvcodec.store.tiers.protocol import MAX_PROFILE_BYTES, PART_BYTES, ProfileCopies
from kvcodec.store.tiers.server_connection import SMALL_REPLY_BYTES, Command, Reply, Word, accepted
from kvcodec.store.tiers.server_nodes import Nodes

_PREFIX = b"kvcodec:profile:"
_NAME = re.compile(_PREFIX + f"({HASH_PATTERN})(:[0-9]+)?".encode())
_MAX_DIGITS = len(str(MAX_PROFILE_BYTES))


def _name(digest: str, part: int | None = None) -> bytes:
    return _PREFIX + (digest if part is None else f"{digest}:{part}").encode()


class ServerProfiles(ProfileCopies):
    """Keeps part `n` under `kvcodec:profile:<hash>:<n>`, and the size under the name without `:n`.

    The size is written last, so a copy that has one was whole. No key expires, which is all that a
    client can do to keep a server from evicting it.
    """

    def __init__(self, nodes: Nodes) -> None:
        self._nodes = nodes

    def _ask(self, *words: Word, max_reply: int = SMALL_REPLY_BYTES) -> Reply:
        (reply,) = accepted(self._nodes.route([Command(words, max_reply=max_reply)]))
        return reply

    def _each(self, verb: str, names: Iterable[bytes]) -> list[Reply]:
        return accepted(self._nodes.route([Command((verb, name)) for name in names]))

    def _names(self, digest: str = "") -> Iterator[re.Match[bytes]]:
        for _, names in self._nodes.scan(_name(digest) + b"*"):
            yield from filter(None, map(_NAME.fullmatch, names))

    def hashes(self) -> list[str]:
        return sorted({name[1].decode() for name in self._names()})

    def _claimed_size(self, digest: str) -> int | None:
        text = self._ask("GETRANGE", _name(digest), 0, _MAX_DIGITS)
        if isinstance(text, bytes) and text.isdigit() and int(text) <= MAX_PROFILE_BYTES:
            return int(text)
        return None

    def size(self, digest: str) -> int | None:
        if (size := self._claimed_size(digest)) is None:
            return None
        parts = (_name(digest, part) for part in range(ceil_div(size, PART_BYTES)))
        return size if all(reply == 1 for reply in self._each("TOUCH", parts)) else None

    def read(self, digest: str) -> Iterator[bytes]:
        for part in range(ceil_div(self._claimed_size(digest) or 0, PART_BYTES)):
            words = ("GETRANGE", _name(digest, part), 0, PART_BYTES - 1)
            reply = self._ask(*words, max_reply=PART_BYTES + SMALL_REPLY_BYTES)
            yield reply if isinstance(reply, bytes) else b""

    def write(self, digest: str, size: int, parts: Iterable[bytes]) -> None:
        # Otherwise the copy would evict the entries, and they the copy, over and over.
        if (budget := self._nodes.usage().budget) and 2 * size > budget:
            raise OSError("the profile would take over half of the server's maxmemory")
        written = []
        try:
            for number, part in enumerate(parts):
                self._ask("SET", _name(digest, number), memoryview(part))
                written.append(_name(digest, number))
            self._ask("SET", _name(digest), size)
        except OSError:
            with contextlib.suppress(OSError):  # A full server needs the room for its entries.
                if self.size(digest) is None:  # Another writer may have finished the copy.
                    self._each("UNLINK", written)
            raise

    def remove(self, digest: str) -> None:
        self._each("UNLINK", [_name(digest), *(name[0] for name in self._names(digest))])
