"""The steps of calibration: cut the texts into windows, observe the model on them, and fit."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from kvcodec.cache import KVCache
from kvcodec.calibration.fitting import Preset, fit
from kvcodec.calibration.observations import Observations
from kvcodec.errors import KVCodecError, brief, whole_number
from kvcodec.evaluation.model import UNLIMITED, Model
from kvcodec.evaluation.texts import calibration_texts
from kvcodec.evaluation.yardstick import MAX_CHARACTERS_PER_TOKEN, windows_of
from kvcodec.layout import Layout
from kvcodec.profile.ambient import plain_torch
from kvcodec.profile.description import MAX_RANKS, VERSION
from kvcodec.profile.profile import Profile
from kvcodec.profile.weights import fingerprint_of
from kvcodec.runtime.threads import Progress

PRESETS = {"fast": Preset(depth=1, rank=1 / 4), "small": Preset(depth=4, rank=2 / 3)}
_WINDOW_TOKENS, _MIN_WINDOW_TOKENS = 1280, 40
# Short texts are joined until they have this many characters for each token of a text window.
_JOINED_CHARACTERS_PER_TOKEN = 8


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
        windows: the largest number of text windows, of 1,280 tokens each, to learn from.
        shard: `(rank, ranks)` under tensor parallelism, for a profile of that rank's heads.
        progress: is called with the work done and the total.
    """
    check_options(preset, windows, shard)
    if model.training:
        raise KVCodecError("the model is in training mode, with dropout; call model.eval() first")
    runner, seen = Model(model, tokenizer), Observations(shard)
    report = progress or (lambda done, total: None)
    # Running the model counts as five sixths of the work, and fitting as the last sixth.
    found = _text_windows(runner, texts, windows)
    for done, ids in enumerate(found, 1):
        seen.add(runner, ids, context=ids.shape[1] * 4 // 5)
        report(5 * done, 6 * len(found))
    device = str(model.device) if model.device.type == "cuda" else "cpu"
    tensors, curve = fit(
        seen, PRESETS[preset], device, lambda done, total: report(5 * total + done, 6 * total)
    )
    description = {"version": VERSION, "model": str(model.config.name_or_path), "preset": preset}
    description |= {"cache": _without_tokens(seen.layout).to_json()}
    description |= {"weights": fingerprint_of(model).to_json(), "shard": list(map(int, shard))}
    return Profile(description | {"depth": PRESETS[preset].depth, "curve": curve}, tensors)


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
