"""The steps of calibration: cut the texts into windows, observe the model on them, and fit."""

import logging
from collections.abc import Iterable
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from kvcodec.cache import KVCache
from kvcodec.calibration import curve
from kvcodec.calibration.ambient import plain_torch
from kvcodec.calibration.fitting import Preset, fit
from kvcodec.calibration.observations import Observations
from kvcodec.errors import KVCodecError, brief, whole_number
from kvcodec.evaluation.model import UNLIMITED, Model
from kvcodec.evaluation.texts import calibration_texts
from kvcodec.evaluation.yardstick import MAX_CHARACTERS_PER_TOKEN, windows_of
from kvcodec.layout import Layout
from kvcodec.mixing.encoding import sampled_layers
from kvcodec.profile.description import MAX_RANKS, VERSION
from kvcodec.profile.profile import Profile
from kvcodec.profile.summary import ENOUGH_UNSEEN_WINDOWS
from kvcodec.profile.weights import fingerprint_of
from kvcodec.runtime.threads import Progress

PRESETS = {"fast": Preset(depth=1, rank=1 / 4), "small": Preset(depth=4, rank=2 / 3)}
_WINDOW_TOKENS, _MIN_WINDOW_TOKENS = 1280, 40
# Short texts are joined until they have this many characters for each token of a text window.
_JOINED_CHARACTERS_PER_TOKEN = 8
_MAX_UNSEEN_WINDOWS = 16
_PROGRESS_PARTS = 1000


@plain_torch()
def calibrate(
    model: Any,
    tokenizer: Any,
    texts: Iterable[str] | None = None,
    *,
    preset: str = "fast",
    windows: int = 32,
    shard: tuple[int, int] = (0, 1),
    progress: Progress | None = None,
) -> Profile:
    """Learns a profile for a transformers decoder, on the device that the model is on.

    Args:
        texts: varied text like what will be compressed. Without any, the model writes its own.
        preset: "fast" decodes fastest; "small" predicts from more layers.
        windows: the largest number of text windows, of 1,280 tokens each, to learn from. A
            quarter as many more, and at least four, serve to measure what each `kl` needs.
        shard: `(rank, ranks)` under tensor parallelism, for a profile of that rank's heads.
        progress: is called with the work done and the total.
    """
    check_options(preset, windows, shard)
    if model.training:
        raise KVCodecError("the model is in training mode, with dropout; call model.eval() first")
    runner, seen = Model(model, tokenizer), Observations(shard)
    report = progress or (lambda done, total: None)
    found = _text_windows(runner, texts, windows + _unseen_count(windows))
    fitted, unseen = _held_out(found, windows)
    context = found[0].shape[1] * 4 // 5
    # In these units of work, a window takes one to learn from, and as long to measure on.
    ends = list(accumulate([len(fitted), len(fitted) / 5, len(unseen or fitted)], initial=0.0))

    def stage(number: int) -> Progress:
        first, end = (_PROGRESS_PARTS * each / ends[-1] for each in ends[number : number + 2])
        return lambda done, total: report(
            round(first + (end - first) * done / total), _PROGRESS_PARTS
        )

    for done, ids in enumerate(fitted, 1):
        seen.add(runner, ids, context)
        stage(0)(done, len(fitted))
    device = str(model.device) if model.device.type == "cuda" else "cpu"
    sampled = list(sampled_layers(len(seen.layout.keys)))
    tensors = fit(seen, PRESETS[preset], sampled, device, stage(1))
    description = {
        "version": VERSION,
        "model": str(model.config.name_or_path),
        "preset": preset,
        "cache": _without_tokens(seen.layout).to_json(),
        "weights": fingerprint_of(model).to_json(),
        "shard": list(map(int, shard)),
        "depth": PRESETS[preset].depth,
        "sampled_layers": sampled,
        "windows": [len(fitted), len(unseen)],
    }
    unmeasured = Profile(description | {"curve": curve.UNIT_CURVE}, tensors)
    points = curve.measure(runner, unmeasured, unseen or fitted, context, shard, stage(2))
    profile = Profile(description | {"curve": points}, tensors)
    if caveat := profile.info().caveat:
        logging.getLogger("kvcodec").warning("%s", caveat)
    return profile


def _unseen_count(windows: int) -> int:
    return min(max(windows // 4, ENOUGH_UNSEEN_WINDOWS), _MAX_UNSEEN_WINDOWS)


def _held_out(
    found: list[torch.Tensor], windows: int
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Returns the text windows to fit on, and those to measure on. If there are few, they share."""
    unseen = max(len(found) - windows, min(_unseen_count(windows), len(found) // 3), len(found) > 1)
    return found[: len(found) - unseen], found[len(found) - unseen :]


def check_options(preset: str, windows: int, shard: tuple[int, int]) -> None:
    """Refuses bad options of `calibrate`. The CLI calls it before it loads a model."""
    if not isinstance(preset, str) or preset not in PRESETS:
        raise KVCodecError(f"preset must be {' or '.join(PRESETS)}, not {brief(preset)}")
    whole_number("windows", windows, 1, 1 << 20)
    if not (isinstance(shard, list | tuple) and len(shard) == 2):
        raise KVCodecError(f"shard must be a pair (rank, ranks), not {brief(shard)}")
    ranks = whole_number("the number of ranks", shard[1], 1, MAX_RANKS)
    whole_number("the rank", shard[0], 0, ranks - 1)


def _text_windows(model: Model, texts: Iterable[str] | None, count: int) -> list[torch.Tensor]:
    """Returns up to `count` text windows, which are shorter if the model or the texts are."""
    sliding_window = getattr(model.config, "sliding_window", None) or UNLIMITED
    tokens = min(_WINDOW_TOKENS, model.max_positions, sliding_window)
    if texts is None:
        given = calibration_texts(model, tokens, count)
    else:
        given = _joined([texts] if isinstance(texts, str) else texts, tokens, count)
    lengths = (model.tokens(text[: MAX_CHARACTERS_PER_TOKEN * tokens]).shape[1] for text in given)
    tokens = min(tokens, max(lengths, default=0))
    if tokens < _MIN_WINDOW_TOKENS:
        raise KVCodecError(f"calibration needs at least {_MIN_WINDOW_TOKENS} tokens of text")
    return windows_of(model, given, tokens, count)


def _without_tokens(layout: Layout) -> Layout:
    """Returns what a profile records of a cache: its heads, dims and RoPE."""
    empty = KVCache.assemble(layout, lambda a: np.empty((a.shape[-3], 0, a.dim), np.float32))
    return KVCache(empty.keys, empty.values, rope=empty.rope).layout()


def _joined(texts: Iterable[str], tokens: int, count: int) -> list[str]:
    """Joins short texts so that they fill text windows, and reads no more than can be used."""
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
