"""Cuts texts into text windows, as plain text or as chats, and shares the windows among kinds."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple, TypeVar

import torch

from kvcodec.evaluation.kinds import Kind, Text
from kvcodec.evaluation.tokenizer import Tokenizer
from kvcodec.evaluation.yardstick import MAX_CHARACTERS_PER_TOKEN

Item = TypeVar("Item")


class Window(NamedTuple):
    kind: str
    text: str  # the name of the text that it was cut from
    start: int  # the number of that text's tokens before it
    ids: torch.Tensor  # [1, context + continuation]


class Cutter(NamedTuple):
    """Cuts up to `max_windows` text windows, which do not overlap."""

    tokenizer: Tokenizer
    context: int
    continuation: int
    max_windows: int
    chat: bool = False

    @property
    def tokens(self) -> int:
        return self.context + self.continuation

    def windows(self, kinds: Iterable[Kind]) -> list[Window]:
        """Takes a window from each kind in turn, and within a kind from each text in turn."""
        return list(islice(_in_turn(map(self._of_kind, kinds)), self.max_windows))

    def _of_kind(self, kind: Kind) -> Iterator[Window]:
        texts = kind.texts(self.tokenizer, self.context, self.tokens)
        if not kind.files:  # Each built-in text is made to fill a window, so no more are needed.
            texts = islice(texts, self.max_windows)
        return _in_turn(self._of_text(kind, text) for text in texts)

    def _of_text(self, kind: Kind, text: Text) -> Iterator[Window]:
        limit = MAX_CHARACTERS_PER_TOKEN * self.tokens * self.max_windows
        ids = self.tokenizer.tokens(text.content[:limit])
        length = self.tokens if self.chat else self.tokens - self.tokenizer.opening.shape[1]
        for start in range(0, ids.shape[1] - length + 1, max(length, 1)):
            piece = ids[:, start : start + length]
            if self.chat:
                window = self.tokenizer.chat(turns_of(self.tokenizer.text(piece)))
            else:
                window = self.tokenizer.opened(piece)
            if window.shape[1] >= self.tokens:  # A chat can shrink, since it drops blank lines.
                yield Window(kind.name, text.name, start, window[:, : self.tokens])


def turns_of(text: str) -> list[str]:
    """Makes each paragraph a turn. A lone one is halved, so that the assistant has a turn too."""
    turns = [part.strip() for part in re.split(r"\n\s*\n", text) if part.strip()]
    if len(turns) > 1:
        return turns
    middle = len(text) // 2
    breaks = (text.rfind(mark, middle // 2, middle) for mark in "\n ")
    cut = next((place for place in breaks if place > 0), middle)
    return [text[:cut].strip(), text[cut:].strip()]


def _in_turn(sources: Iterable[Iterator[Item]]) -> Iterator[Item]:
    """Yields each source's first item, then each one's second, and so on. It never reads ahead."""
    while sources:
        unfinished = []
        for source in sources:
            for item in islice(source, 1):
                unfinished.append(source)
                yield item
        sources = unfinished
