"""Says what a model's layers hold: all tokens, a window of them, or a state.

A load is given no cache to learn that from, so a small *description* entry tells it. There is one
for each salt, unless the caches are nothing but whole chunks of all tokens.
"""

from collections.abc import Generator, Sequence
from typing import Any, NamedTuple

import numpy as np

from kvcodec.cache import KVCache
from kvcodec.codec.chunks import Room, compress_whole
from kvcodec.coding.options import CodingOptions
from kvcodec.errors import KVCodecError, damaged, whole_number
from kvcodec.layout import EXACT_ROWS, Attributes, ExactLayout
from kvcodec.rope.layers import MAX_LAYERS, each_layer
from kvcodec.runtime.arrays import Bytes
from kvcodec.store.entry import Entry
from kvcodec.store.keys import label


class Groups(NamedTuple):
    """The layer groups of a model.

    Attributes:
        windows: for each attention layer, the size of its window, or None if it needs all tokens.
        has_states: whether the model can go on only from a length at which states were kept.
        rows: the arrays of exact rows, as one chunk has them.
        asked: the windows that a load's caller has, if those are not `windows`.
    """

    windows: tuple[int | None, ...]
    has_states: bool
    rows: tuple[ExactLayout, ...]
    asked: tuple[int | None, ...] | None = None

    @staticmethod
    def of(cache: KVCache, tokens: int, chunk_tokens: int, *, has_states: bool) -> "Groups":
        """`tokens` is how many the cache spans."""
        windows, rows = tuple(each_layer(cache.window, len(cache.keys))), []
        for array in cache.exact_layouts():
            if array.kind == EXACT_ROWS:
                each = array.tokens_per_row(tokens)
                if chunk_tokens % each:
                    raise KVCodecError(
                        f"a row of {array.title} stands for {each} tokens; "
                        "make chunk_tokens a multiple of that"
                    )
                rows.append(array.with_rows(chunk_tokens // each))
        if rows and all(windows):
            raise KVCodecError("a store keeps exact rows only beside a layer that has no window")
        return Groups(windows, has_states or bool(cache.states), tuple(rows))

    @property
    def is_plain(self) -> bool:
        return not (any(self.windows) or self.has_states or self.rows)

    @property
    def full_layers(self) -> list[int]:
        """The attention layers that need all tokens."""
        return [layer for layer, window in enumerate(self.windows) if not window]

    def require_may_replace(self, stored: "Groups") -> None:
        """Refuses to describe a salt's caches anew, if later hits would then lack something."""
        if stored.has_states and not self.has_states:
            fact, remedy = "states", "open the store with has_states=True"
        elif stored.rows and not self.rows:
            fact, remedy = "exact rows", "pass those too"
        elif any(stored.windows) and any(self.windows) and stored.windows != self.windows:
            fact, remedy = "other windows", "keep those the same"
        else:
            return
        raise KVCodecError(
            f"the caches that are stored with this namespace and salt have {fact}; {remedy}, "
            "or give another model its own namespace"
        )

    def as_asked(self, windows: Sequence[int | None]) -> "Groups":
        """Returns the groups for a caller with these windows, which may want more or fewer rows."""
        pairs = zip(self.windows, windows, strict=True)
        return self._replace(asked=tuple(own and asked for own, asked in pairs))

    def firsts_needed(self, length: int) -> list[int]:
        """Returns the first position that each layer must hold to go on from this length.

        That is never the length itself, so that a hit's last entry always has every layer.
        """
        windows = self.asked or self.windows
        return [max(length - max(window - 1, 1), 0) if window else 0 for window in windows]

    def shard(self, own: bytes) -> bytes:
        """Returns what stands for the shard in the keys of such caches.

        Keys and values alone would not serve a model with states or exact rows, so a load that has
        not read the description must not find its chunks.
        """
        if not (self.has_states or self.rows):
            return own
        return own + label("groups", [self.has_states, [list(array) for array in self.rows]])

    def entries(self, keys: list[bytes], room: Room) -> Generator[Entry, None, None]:
        """Makes the description, as a `saving.Encode`."""
        rows = [array.to_json() for array in self.rows]
        fields = {"windows": list(self.windows), "has_states": self.has_states, "rows": rows}
        if (buffer := without_tokens(room, metadata=fields)) is not None:
            yield Entry.made(keys[0], buffer)

    @staticmethod
    def described_by(entry: Entry, chunk_tokens: int) -> "Groups":
        """Reads a description, or raises its damage."""
        match entry.container and entry.container.header.layout.attributes.metadata:
            case {"windows": list(sizes), "has_states": bool(has_states), "rows": list(rows)}:
                try:
                    whole_number("the number of layers", len(sizes), 1, MAX_LAYERS)
                    windows = each_layer(
                        Attributes.from_json({"window": sizes}, len(sizes)).window, 0
                    )
                    arrays = tuple(map(ExactLayout.from_json, rows))
                    for array in arrays:
                        if array.kind != EXACT_ROWS:
                            raise KVCodecError("it lists a state as exact rows")
                        array.tokens_per_row(chunk_tokens)
                except KVCodecError as error:
                    raise damaged(f"it does not describe layer groups ({error})") from None
                return Groups(tuple(windows), has_states, arrays)
        raise damaged("it does not describe layer groups")


def without_tokens(room: Room, threads: int | None = None, **fields: Any) -> Bytes | None:
    """Compresses a cache that has no keys or values to speak of, but only these other `fields`."""
    cache = KVCache([np.empty((1, 0, 1), np.float32)], **fields)
    return compress_whole(cache, CodingOptions(lossless=True, threads=threads), room)
