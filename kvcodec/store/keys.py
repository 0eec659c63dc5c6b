"""The hash chain that names a prefix's entries (docs/formats/store.md has the bytes)."""

import contextlib
import hashlib
import json
import numbers
import operator
import struct
from collections.abc import Iterator, Mapping
from typing import Any, SupportsIndex

import numpy as np

from kvcodec.coding.options import CodingOptions
from kvcodec.errors import KVCodecError, brief
from kvcodec.layout import MAX_NESTING
from kvcodec.runtime.arrays import Integers, is_tensor
from kvcodec.store.entry import VERSION

# What an entry holds.
CHUNK = b"c"  # all layers of a chunk
PART = b"p"  # its layers that have no sliding window, once the others have wrapped
WINDOW = b"w"  # what the parts lack for going on from one length
MARK = b"m"  # nothing; it says that some window ends in this chunk
_LINK = b"l"


def label(name: str, value: Any) -> bytes:
    """A digest that differs whenever the values do, in type or in how they are split up."""

    def plain(value: Any, depth: int) -> Any:
        if not depth:
            raise KVCodecError(f"{name} may nest at most {MAX_NESTING} deep")
        if isinstance(value, str | bool | float | None):
            return value
        if isinstance(value, numbers.Integral):
            return {"int": hex(int(value))}
        if isinstance(value, bytes | bytearray):
            return {"bytes": value.hex()}
        if isinstance(value, list | tuple):
            return [plain(entry, depth - 1) for entry in value]
        if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
            return {"dict": {key: plain(entry, depth - 1) for key, entry in value.items()}}
        raise KVCodecError(
            f"{name} holds only text, bytes, numbers, None, lists and dicts with text keys, "
            f"not {brief(value)}"
        )

    return _digest(json.dumps(plain(value, MAX_NESTING), sort_keys=True).encode())


def root(namespace: Any, chunk_tokens: int, options: CodingOptions) -> bytes:
    method = {
        "codec": options.codec,
        "setting": [options.setting.name, options.setting.value],
        "lane_ch": options.lane_ch,
        "profile": options.profile.hash if options.profile else None,
    }
    return label("the namespace", ["kvcodec", VERSION, namespace, chunk_tokens, method])


def checked_ids(token_ids: Any) -> Integers:
    """An id from 2^63 on becomes the negative one that has the same 64 bits."""
    if isinstance(token_ids, list):
        # Three times as fast as NumPy. A tensor that overflows raises the second error.
        with contextlib.suppress(struct.error, RuntimeError):
            return np.frombuffer(struct.pack(f"<{len(token_ids)}q", *token_ids), "<i8")
        token_ids = [each.tolist() if is_tensor(each) else each for each in token_ids]
    try:
        ids = np.asarray(token_ids.cpu() if is_tensor(token_ids) else token_ids)
        if ids.size and ids.dtype.kind in "fO":  # as a mix of signed and unsigned ids comes out
            ids = np.vectorize(_unsigned, [np.uint64])(np.array(token_ids, object))
    except (TypeError, ValueError, RuntimeError, OverflowError):
        ids = np.empty(())
    if ids.ndim == 2 and len(ids) == 1:
        ids = ids[0]
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise KVCodecError(
            f"token_ids must be one sequence of 64-bit integers, not {brief(token_ids)}"
        )
    return np.ascontiguousarray(ids, "<i8")


def _unsigned(token_id: SupportsIndex) -> int:
    number = operator.index(token_id)
    if not -(2**63) <= number < 2**64:
        raise OverflowError
    return number % 2**64


class Chain:
    """The keys of one sequence of tokens.

    Attributes:
        chunks: how many whole ones it has.
    """

    def __init__(self, root: bytes, salt: Any, token_ids: Any, chunk_tokens: int) -> None:
        self._ids, self.chunk_tokens = checked_ids(token_ids), chunk_tokens
        self.tokens = len(self._ids)
        self.chunks = self.tokens // chunk_tokens
        self._links = [_digest(root + label("the salt", salt))]
        for ids in self._ids[: self.chunks * chunk_tokens].reshape(-1, chunk_tokens):
            self._links.append(_digest(_LINK + self._links[-1] + ids.tobytes()))

    def keys(self, kind: bytes, shard: bytes, first: int, end: int) -> list[bytes]:
        """For chunks `[first, end)`. A mark depends only on the chunks before its own."""
        links = self._links if kind == MARK else self._links[1:]
        return [_digest(kind + link + shard) for link in links[first:end]]

    def windows(self, shard: bytes, chunk: int) -> Iterator[tuple[int, bytes]]:
        """Each length that has `chunk` whole chunks, and the key of its window."""
        first = chunk * self.chunk_tokens
        state = hashlib.sha256(WINDOW + self._links[chunk] + shard)
        for length in range(first, min(first + self.chunk_tokens, self.tokens + 1)):
            yield length, state.digest()
            state.update(self._ids[length : length + 1].tobytes())


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()
