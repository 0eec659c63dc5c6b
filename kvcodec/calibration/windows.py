"""Cuts the texts into the windows that a profile is fitted on, and others to measure it on."""

from collections.abc import Iterable
from itertools import zip_longest

import torch

from kvcodec.errors import KVCodecError
from kvcodec.evaluation.model import Model
from kvcodec.evaluation.texts import calibration_texts
from kvcodec.evaluation.yardstick import MAX_CHARACTERS_PER_TOKEN
from kvcodec.profile.summary import ENOUGH_UNSEEN_WINDOWS

_WINDOW_TOKENS, _MIN_WINDOW_TOKENS = 1280, 40
# Short texts are joined until they have this many characters for each token of a text window.
_JOINED_CHARACTERS_PER_TOKEN = 8
_MAX_UNSEEN_WINDOWS = 16
_PHRASE_TOKENS = 16  # Ordinary text seldom repeats so many in a row.


def text_windows(
    model: Model, texts: Iterable[str] | None, count: int
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Returns up to `count` text windows to fit on, and the unseen ones.

    Windows are shorter if the model or the texts are. The first come from the texts' starts in
    turn, and the unseen from their ends, so that they are as unlike the first as can be. If the
    texts are too short for both, a third of what they have is left unseen.
    """
    wanted = min(max(count // 4, ENOUGH_UNSEEN_WINDOWS), _MAX_UNSEEN_WINDOWS)
    each = _windows_of_each(model, texts, count + wanted)
    found = sum(map(len, each))
    unseen = min(wanted, max(found - count, found // 3, found > 1))
    fitted = _in_turn([range(len(own)) for own in each])[: min(count, found - unseen)]
    used = [sum(text == number for text, _ in fitted) for number in range(len(each))]
    # Texts that the fit has seen least of come first.
    order = sorted(range(len(each)), key=lambda text: used[text])
    rests = _in_turn([range(len(each[text]) - 1, used[text] - 1, -1) for text in order])
    return (
        [each[text][window] for text, window in fitted],
        [each[order[text]][window] for text, window in rests[:unseen]],
    )


def count_new(fitted: list[torch.Tensor], unseen: list[torch.Tensor]) -> int:
    """Counts the unseen windows that are mostly new, and so can show how other text will fare.

    A phrase is not new if a fitted window has it, or if it came earlier in the unseen ones.
    """
    each = [_phrases(ids) for ids in unseen]
    new = set().union(*each)
    for ids in fitted:  # One at a time, since there may be very many.
        new -= _phrases(ids)
    count = 0
    for ids, phrases in zip(unseen, each, strict=True):
        count += 2 * len(phrases & new) > ids.shape[1] - _PHRASE_TOKENS
        new -= phrases
    return count


def _phrases(ids: torch.Tensor) -> set[tuple[int, ...]]:
    return set(map(tuple, ids[0].unfold(0, _PHRASE_TOKENS, 1).tolist()))


def _in_turn(windows: list[range]) -> list[tuple[int, int]]:
    """Takes a window from each text in turn, as pairs of the text's number and the window's."""
    rounds = zip_longest(*windows)
    return [(text, n) for each in rounds for text, n in enumerate(each) if n is not None]


def _windows_of_each(
    model: Model, texts: Iterable[str] | None, count: int
) -> list[list[torch.Tensor]]:
    tokens = min(_WINDOW_TOKENS, model.max_positions)
    if tokens < _MIN_WINDOW_TOKENS:
        raise KVCodecError(
            f"calibration needs {_MIN_WINDOW_TOKENS} tokens at a time, but the model's context has "
            f"only {tokens}; compress its caches without a profile"
        )
    if texts is None:
        given = calibration_texts(model, tokens, count)
    else:
        given = _joined([texts] if isinstance(texts, str) else texts, tokens, count)
    each = [model.tokens(text) for text in given]
    tokens = min(tokens, max(ids.shape[1] for ids in each))
    if tokens < _MIN_WINDOW_TOKENS:
        raise KVCodecError(f"calibration needs at least {_MIN_WINDOW_TOKENS} tokens of text")
    return [[part for part in ids.split(tokens, 1) if part.shape[1] == tokens] for ids in each]


def _joined(texts: Iterable[str], tokens: int, count: int) -> list[str]:
    """Joins short texts so that they fill text windows, and reads no more than can be used."""
    try:
        texts = iter(texts)
    except TypeError:
        raise KVCodecError(f"texts must be strings, not {type(texts).__name__}") from None
    joined = [""]
    for text in texts:
        if not isinstance(text, str):
            raise KVCodecError(f"texts must be strings, not {type(text).__name__}")
        if len(joined[-1]) >= _JOINED_CHARACTERS_PER_TOKEN * tokens:
            if len(joined) == count:
                break
            joined.append("")
        separator = "\n\n" if joined[-1] else ""
        joined[-1] += separator + text[: MAX_CHARACTERS_PER_TOKEN * tokens * count]
    return joined
