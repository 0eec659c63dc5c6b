"""Makes a profile by running a model over some text."""

from collections.abc import Iterable
from typing import Any

from kvcodec.calibration.fitting import Preset, fit
from kvcodec.calibration.observations import Observations
from kvcodec.errors import KVCodecError, brief, whole_number
from kvcodec.evaluation.model import Model
from kvcodec.evaluation.texts import calibration_texts
from kvcodec.evaluation.yardstick import windows_of
from kvcodec.layout import Attributes, Form, Layout
from kvcodec.profile.ambient import plain_torch
from kvcodec.profile.profile import VERSION, Profile
from kvcodec.runtime.threads import Progress

PRESETS = {"fast": Preset(1, 1 / 4), "small": Preset(4, 2 / 3)}
WINDOWS = 32
_WINDOW_TOKENS, _LEAST_WINDOW_TOKENS = 1280, 40  # four fifths of them are the context


def calibrate(
    model: Any,
    tokenizer: Any,
    texts: Iterable[str] | None = None,
    *,
    preset: str = "fast",
    windows: int = WINDOWS,
    shard: tuple[int, int] = (0, 1),
    progress: Progress | None = None,
) -> Profile:
    """Learns a profile for a transformers decoder, on the device that the model is on.

    Args:
        texts: like what will be compressed, and varied. Without any, the model writes its own.
        preset: "fast" decodes fastest; "small" predicts from more layers.
        windows: the most stretches of 1,280 tokens to learn from.
        shard: `(rank, ranks)` under tensor parallelism, for a profile of that rank's heads.
    """
    check_options(preset, windows, shard)
    if model.training:
        raise KVCodecError("the model is in training mode, with dropout; call model.eval() first")
    runner = Model(model, tokenizer)
    seen = observe(
        runner, texts, windows, shard, progress and (lambda n, of: progress(5 * n, 6 * of))
    )
    return profile_from(
        seen, runner, preset, shard[1], progress and (lambda n, of: progress(5 * of + n, 6 * of))
    )


def check_options(preset: str, windows: int, shard: tuple[int, int]) -> None:
    if not isinstance(preset, str) or preset not in PRESETS:
        raise KVCodecError(f"preset must be {' or '.join(PRESETS)}, not {brief(preset)}")
    whole_number("windows", windows, 1, 1 << 20)
    if not (isinstance(shard, list | tuple) and len(shard) == 2):
        raise KVCodecError(f"shard must be a pair (rank, ranks), not {brief(shard)}")
    whole_number(
        "the rank", shard[0], 0, whole_number("the number of ranks", shard[1], 1, 4096) - 1
    )


@plain_torch()
def observe(
    model: Model,
    texts: Iterable[str] | None,
    count: int,
    shard: tuple[int, int],
    progress: Progress | None,
) -> Observations:
    config = model.model.config.get_text_config()
    tokens = min(_WINDOW_TOKENS, model.longest, getattr(config, "sliding_window", None) or 1 << 30)
    given = (
        calibration_texts(model, tokens, count) if texts is None else _joined(texts, tokens, count)
    )
    tokens = min(
        tokens, max((model.tokens(text[: 20 * tokens]).shape[1] for text in given), default=0)
    )
    if tokens < _LEAST_WINDOW_TOKENS:
        raise KVCodecError(f"calibration needs at least {_LEAST_WINDOW_TOKENS} tokens of text")
    seen, windows = Observations(shard), windows_of(model, given, tokens, count)
    for done, ids in enumerate(windows, 1):
        seen.add(model, ids, tokens * 4 // 5)
        if progress:
            progress(done, len(windows))
    return seen


@plain_torch()
def profile_from(
    seen: Observations, model: Model, preset: str, ranks: int, progress: Progress | None
) -> Profile:
    device = model.model.device
    tensors, curve = fit(
        seen, PRESETS[preset], ranks, str(device) if device.type == "cuda" else "cpu", progress
    )

    def emptied(forms: Any) -> Any:
        return tuple(Form((form.shape[-3], 0, form.shape[-1]), "float32") for form in forms)

    attributes = Attributes(seen.layout.attributes.rope, 0, None, None, {})
    layout = Layout(emptied(seen.layout.keys), emptied(seen.layout.values), attributes)
    names = {"version": VERSION, "model": str(model.model.config.name_or_path), "preset": preset}
    return Profile(
        names | {"cache": layout.to_json(), "depth": PRESETS[preset].depth, "curve": curve}, tensors
    )


def _joined(texts: Iterable[str], tokens: int, count: int) -> list[str]:
    """Short texts are put together to fill windows. No more is read or kept than can be used."""
    joined = [""]
    for text in [texts] if isinstance(texts, str) else texts:
        if not isinstance(text, str):
            raise KVCodecError(f"texts must be strings, not {type(text).__name__}")
        if len(joined[-1]) >= 8 * tokens:
            if len(joined) == count:
                break
            joined.append("")
        joined[-1] += "\n\n" * bool(joined[-1]) + text[: 20 * tokens * count]
    return joined
