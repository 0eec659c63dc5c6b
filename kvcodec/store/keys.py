"""The hash chain that names a prefix's entries. docs/formats/store.md has the bytes."""

import hashlib
import json
import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kvcodec.coding.options import CodingOptions
from kvcodec.errors import KVCodecError, brief
from kvcodec.layout import MAX_NESTING
from kvcodec.runtime.arrays import Integers

_VERSION = 1  # of the keys, which stay the same when the bytes of an entry change
# Each hash's input starts with a tag, so that hashes of different kinds cannot be equal.
CHUNK = b"c"  # The entry holds all layers of a chunk.
PART = b"p"  # It holds a chunk's layers without a sliding window, once the others have wrapped.
EDGE = b"e"  # It holds a chunk in which sliding windows begin.
TAIL = b"t"  # It holds the last tokens before some length that is not a chunk's end.
STATE = b"s"  # It holds the states at some length.
TAIL_MARK = b"n"  # It is empty, and says that some tail or state ends inside this chunk.
DESCRIPTION = b"g"  # It describes the layer groups.
WINDOW = b"w"  # It holds what parts lack for going on from one length, if no window was declared.
MARK = b"m"  # It is empty, and says that some such window ends in this chunk.
_BEFORE_THEIR_CHUNK = (MARK, TAIL_MARK, DESCRIPTION)  # Their keys omit their own chunk's tokens.
_TOKEN_LINK = b"l"  # The link adds a chunk's token ids to the chain.
_HASH_LINK = b"h"  # The link adds the caller's own hash of a chunk.


@dataclass(frozen=True)
class TenantSalt:
    """A salt that says whose it is, where a tenant's name is only one part of it.

        store.put(ids, cache, salt=TenantSalt(["tenant 7", adapter], tenant="tenant 7"))

    It hits just what `salt` does, but `kvcodec store remove --salt` finds its entries by `tenant`.
    """

    salt: object
    tenant: object


def tenant_hash(salt: object) -> bytes:
    """Hashes what the entries of a salt are removed by."""
    while isinstance(salt, TenantSalt):
        salt = salt.tenant
    return label("the salt", salt)


def label(name: str, value: object) -> bytes:
    """Hashes a namespace, shard or salt. Values that differ in type or in nesting hash apart."""

    def to_json(value: object, depth: int) -> object:
        if not depth:
            raise KVCodecError(f"{name} may nest at most {MAX_NESTING} deep")
        while isinstance(value, TenantSalt):
            value = value.salt
        if isinstance(value, str | bool | float | None):
            return value
        if isinstance(value, numbers.Integral):
            return {"int": hex(int(value))}
        if isinstance(value, bytes | bytearray):
            return {"bytes": value.hex()}
        if isinstance(value, list | tuple):
            return [to_json(item, depth - 1) for item in value]
        if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
            return {"dict": {key: to_json(item, depth - 1) for key, item in value.items()}}
        raise KVCodecError(
            f"{name} holds only text, bytes, numbers, None, lists and dicts with text keys, "
            f"not {brief(value)}"
        )

    return _digest(json.dumps(to_json(value, MAX_NESTING), sort_keys=True).encode())


class Method(NamedTuple):
    """The options that decide the bytes of a store's entries, and so are a part of their keys."""

    codec: str
    setting: str  # its name
    value: float
    mix: bool  # It is false with a profile, whose entries have the same keys mixed and unmixed.
    lane_ch: int | None
    profile: str | None  # its hash
    chunk_tokens: int

    @staticmethod
    def of(options: CodingOptions, chunk_tokens: int) -> "Method":
        return Method(
            codec=options.codec,
            setting=options.setting.name,
            value=options.setting.value,
            mix=options.mix and not options.profile,
            lane_ch=options.lane_ch,
            profile=options.profile.hash if options.profile else None,
            chunk_tokens=chunk_tokens,
        )

    def root(self, namespace: object) -> bytes:
        """Hashes what all keys of a store share."""
        method: dict[str, object] = {
            "codec": self.codec,
            "setting": [self.setting, self.value],
            "lane_ch": self.lane_ch,
            "profile": self.profile,
        }
        if self.mix:  # Without it, keys are those that they always were.
            method["mix"] = True
        return label("the namespace", ["kvcodec", _VERSION, namespace, self.chunk_tokens, method])

    @property
    def options(self) -> str:
        """All but the profile, as a store's keywords would give it."""
        keywords = {
            self.setting: self.value,
            "codec": self.codec != CodingOptions.codec and self.codec,
            "mix": self.mix,
            "lane_ch": self.lane_ch,
            "chunk_tokens": self.chunk_tokens,
        }
        return ", ".join(n if v is True else f"{n}={v}" for n, v in keywords.items() if v)

    def __str__(self) -> str:
        return f"{self.options} and " + (
            f"profile {self.profile}" if self.profile else "no profile"
        )


class Chain:
    """The hashes of one prefix, in which each chunk's link covers all the chunks before it too.

    Args:
        root: the store's `Method.root`.
        salt: the call's salt.
        size: the tokens in a chunk.
        prefix: all the token ids, or else the caller's hash of each whole chunk.

    Attributes:
        ids: the token ids. A chain without them can name lengths only at chunk boundaries.
        tenant: the salt's `tenant_hash`.
        chunks: the number of whole chunks.
        tokens: the prefix's length, including any tokens after the last whole chunk.
    """

    def __init__(
        self, root: bytes, salt: object, size: int, prefix: Integers | Sequence[bytes]
    ) -> None:
        self._salt, self._prefix, self.tenant = salt, prefix, tenant_hash(salt)
        self.ids: Integers | None = None
        names: Iterable[bytes]
        if isinstance(prefix, np.ndarray):
            chunks = prefix[: len(prefix) - len(prefix) % size].reshape(-1, size)
            self.ids, tag, names = prefix, _TOKEN_LINK, map(np.ndarray.tobytes, chunks)
        else:
            tag, names = _HASH_LINK, prefix
        self._links = [_digest(root + label("the salt", salt))]
        for name in names:
            self._links.append(_digest(tag + self._links[-1] + name))
        self.chunk_tokens, self.chunks = size, len(self._links) - 1
        self.tokens = self.chunks * size if self.ids is None else len(self.ids)

    def under(self, root: bytes, size: int) -> "Chain | None":
        """Returns the same prefix's chain in another store, if its chunks can be named there."""
        if size < 1 or (self.ids is None and size != self.chunk_tokens):
            return None
        return Chain(root, self._salt, size, self._prefix)

    def keys(
        self, kind: bytes, shard: bytes, first: int = 0, end: int | None = None
    ) -> list[bytes]:
        """Returns the keys of one kind for chunks `[first, end)`, as far as the prefix goes."""
        links = self._links if kind in _BEFORE_THEIR_CHUNK else self._links[1:]
        return [_digest(kind + link + shard) for link in links[first:end]]

    def keys_by_length(self, kind: bytes, shard: bytes, chunks: int) -> dict[int, bytes]:
        """Maps each length that has exactly `chunks` whole chunks to its key of one kind."""
        boundary = chunks * self.chunk_tokens
        state = hashlib.sha256(kind + self._links[chunks] + shard)
        keys = {boundary: state.digest()}
        if self.ids is not None:
            for length in range(boundary + 1, min(boundary + self.chunk_tokens, self.tokens + 1)):
                state.update(self.ids[length - 1 : length].tobytes())
                keys[length] = state.digest()
        return keys


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()
