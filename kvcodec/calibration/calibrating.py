"""The steps of calibration: cut the texts into windows, observe the model on them, and fit."""

import logging
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise, starmap
from typing import Any, NamedTuple

import numpy as np
import torch

from kvcodec.cache import KVCache
from kvcodec.calibration import curve
from kvcodec.calibration.ambient import plain_torch
from kvcodec.calibration.fitting import Preset, fit, floors_to_try
from kvcodec.calibration.observations import Observations
from kvcodec.calibration.windows import count_new, text_windows
from kvcodec.coding.rate import DEFAULT_KL
from kvcodec.errors import KVCodecError, brief, whole_number
from kvcodec.evaluation.model import Model
from kvcodec.integrations import hf
from kvcodec.layout import Layout
from kvcodec.mixing.encoding import sampled_layers
from kvcodec.profile.description import MAX_RANKS, VERSION
from kvcodec.profile.profile import Profile
from kvcodec.profile.weights import fingerprint_of
from kvcodec.runtime.threads import Progress

PRESETS = {"fast": Preset(depth=1, rank=1 / 4), "small": Preset(depth=4, rank=2 / 3)}
_PROGRESS_PARTS = 1000


class _Trial(NamedTuple):
    profile: Profile
    size: float  # of an unseen text window at the default `kl`, in bytes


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
    _check_model(model, tokenizer)
    runner, seen = Model(model, tokenizer), Observations(shard)
    report = progress or (lambda done, total: None)
    fitted, unseen = text_windows(runner, texts, windows)
    for ids in (*fitted, *unseen):
        runner.require_known(ids)
    context = fitted[0].shape[1] * 4 // 5
    # In these units of work, a window takes one to learn from, and as long to measure on.
    observing, fitting, measuring = len(fitted), len(fitted) / 5, len(unseen or fitted)
    of_observing, of_rest = _stages(report, [observing, fitting + measuring])
    for done, ids in enumerate(fitted, 1):
        seen.add(runner, ids, context)
        of_observing(done, len(fitted))
    device = str(model.device) if model.device.type == "cuda" else "cpu"
    sampled = list(sampled_layers(len(seen.layout.keys)))
    description = {
        "version": VERSION,
        "model": str(model.config.name_or_path),
        "preset": preset,
        "cache": _without_tokens(seen.layout).to_json(),
        "weights": fingerprint_of(model).to_json(),
        "shard": list(map(int, shard)),
        "depth": PRESETS[preset].depth,
        "sampled_layers": sampled,
        "windows": [len(fitted), count_new(fitted, unseen)],
    }

    def trial(floor: float, of_trial: Progress) -> _Trial:
        of_fitting, of_measuring = _stages(of_trial, [fitting, measuring])
        tensors = fit(seen, PRESETS[preset], sampled, floor, device, of_fitting)
        unmeasured = Profile(description | {"curve": curve.UNIT_CURVE}, tensors)
        found = curve.measure(runner, unmeasured, unseen or fitted, context, shard, of_measuring)
        profile = Profile(description | {"curve": found.points}, tensors)
        return _Trial(profile, found.size_at(profile.step_for(DEFAULT_KL)))

    floors = floors_to_try(seen)
    trials = map(trial, floors, _stages(of_rest, [1] * len(floors)))
    profile = min(trials, key=lambda each: each.size).profile
    if caveat := profile.info().caveat:
        logging.getLogger("kvcodec").warning("%s", caveat)
    return profile


def check_options(preset: str, windows: int, shard: tuple[int, int]) -> None:
    """Refuses bad options of `calibrate`. The CLI calls it before it loads a model."""
    if not isinstance(preset, str) or preset not in PRESETS:
        raise KVCodecError(f"preset must be {' or '.join(PRESETS)}, not {brief(preset)}")
    whole_number("windows", windows, 1, 1 << 20)
    if not (isinstance(shard, list | tuple) and len(shard) == 2):
        raise KVCodecError(f"shard must be a pair (rank, ranks), not {brief(shard)}")
    ranks = whole_number("the number of ranks", shard[1], 1, MAX_RANKS)
    whole_number("the rank", shard[0], 0, ranks - 1)


def _stages(whole: Progress, works: Sequence[float]) -> list[Progress]:
    """Shares a task's progress out among its stages, which take these amounts of work."""

    def stage(first: float, end: float) -> Progress:
        return lambda done, total: whole(
            round(first + (end - first) * done / total), _PROGRESS_PARTS
        )

    ends = [_PROGRESS_PARTS * end / sum(works) for end in accumulate(works, initial=0)]
    return list(starmap(stage, pairwise(ends)))


def _check_model(model: object, tokenizer: object) -> None:
    if not (isinstance(model, torch.nn.Module) and hasattr(model, "config")):
        raise KVCodecError(
            f"expected a transformers model, as AutoModelForCausalLM gives, not {brief(model)}"
        )
    if model.training:
        raise KVCodecError("the model is in training mode, with dropout; call model.eval() first")
    if not hf.attention_layers(hf.import_transformers().DynamicCache(config=model.config)):
        raise KVCodecError("the model has no attention layer, so a profile has nothing to serve")
    if not callable(tokenizer):
        raise KVCodecError(
            f"expected the model's tokenizer, as AutoTokenizer gives, not {brief(tokenizer)}"
        )


def _without_tokens(layout: Layout) -> Layout:
    """Returns what a profile records of a cache: its heads, dims and RoPE."""
    empty = KVCache.assemble(layout, lambda a: np.empty((a.shape[-3], 0, a.dim), np.float32))
    return KVCache(empty.keys, empty.values, rope=empty.rope).layout()
