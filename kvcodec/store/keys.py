"""The hash chain that names a prefix's entries. docs/formats/store.md has the bytes."""

import hashlib
import json
import numbers
from collections.abc import Iterable, Mapping

from kvcodec.coding.options import CodingOptions
from kvcodec.errors import KVCodecError, brief
from kvcodec.layout import MAX_NESTING
from kvcodec.runtime.arrays import Integers
from kvcodec.store.entry import VERSION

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


def label(name: str, value: object) -> bytes:
    """Hashes a namespace, shard or salt. Values that differ in type or in nesting hash apart."""

    def to_json(value: object, depth: int) -> object:
        if not depth:
            raise KVCodecError(f"{name} may nest at most {MAX_NESTING} deep")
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


def root_hash(namespace: object, chunk_tokens: int, options: CodingOptions) -> bytes:
    """Hashes what all keys of a store share, including each option that decides the bytes."""
    method: dict[str, object] = {
        "codec": options.codec,
        "setting": [options.setting.name, options.setting.value],
        "lane_ch": options.lane_ch,
        "profile": options.profile.hash if options.profile else None,
    }
    if options.mix and not options.profile:  # Without it, keys are those that they always were.
        method["mix"] = True
    return label("the namespace", ["kvcodec", VERSION, namespace, chunk_tokens, method])


class Chain:
    """The hashes of one prefix, in which each chunk's link covers all the chunks before it too.

    Args:
        root: the store's `root_hash`.
        salt: the call's salt.
        names: for each whole chunk, the bytes that identify it.
        size: the tokens in a chunk.
        ids: all the token ids, if `names` are made of them, or else None. A chain without ids can
            name lengths only at chunk boundaries.

    Attributes:
        chunks: the number of whole chunks.
        tokens: the prefix's length, including any tokens after the last whole chunk.
    """

    def __init__(
        self, root: bytes, salt: object, names: Iterable[bytes], size: int, ids: Integers | None
    ) -> None:
        tag = _HASH_LINK if ids is None else _TOKEN_LINK
        self._links = [_digest(root + label("the salt", salt))]
        for name in names:
            self._links.append(_digest(tag + self._links[-1] + name))
        self.ids, self.chunk_tokens, self.chunks = ids, size, len(self._links) - 1
        self.tokens = self.chunks * size if ids is None else len(ids)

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
