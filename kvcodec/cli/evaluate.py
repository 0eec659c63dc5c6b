"""The eval command."""

from pathlib import Path
from typing import Annotated, Any

import typer

from kvcodec.cli import flags
from kvcodec.cli.terminal import progress_bar, say, say_json
from kvcodec.coding.rate import DEFAULT_ERROR, DEFAULT_KL, Setting
from kvcodec.errors import KVCodecError, positive_number
from kvcodec.runtime.access import Access
from kvcodec.runtime.arrays import resolve_device
from kvcodec.runtime.atomic import atomic_file, check_writable

# The settings that are tried if none is given. KL goes with the square of the error.
_ERRORS = [DEFAULT_ERROR / 2, DEFAULT_ERROR, DEFAULT_ERROR * 2]
_DIVERGENCES = [DEFAULT_KL / 4, DEFAULT_KL, DEFAULT_KL * 4]


def evaluate(
    model: flags.ModelName,
    text: flags.Texts = None,
    error: Annotated[list[float] | None, typer.Option(help="One or more settings to try.")] = None,
    bits: Annotated[list[float] | None, typer.Option(help="Likewise.")] = None,
    max_error: Annotated[list[float] | None, typer.Option(help="Likewise.")] = None,
    kl: Annotated[list[float] | None, typer.Option(help="Likewise, with a profile.")] = None,
    profile: flags.ProfileFile = None,
    codec: flags.Codec = "tkv2",
    context: Annotated[int, typer.Option(min=1, help="Tokens whose cache is compressed.")] = 1024,
    continuation: Annotated[int, typer.Option(min=1, help="Tokens predicted after them.")] = 256,
    windows: Annotated[int, typer.Option(min=1, help="The most windows to measure.")] = 8,
    device: flags.Device = "cpu",
    plot: Annotated[Path | None, typer.Option(help="Also draw a .png, .svg or .pdf.")] = None,
    force: flags.Force = False,
    as_json: flags.Json = False,
) -> None:
    """Show what settings cost on a model, beside fp8, q8, q4 and q4_0."""
    from kvcodec.evaluation import plotting, texts, yardstick
    from kvcodec.evaluation.baselines import BASELINES
    from kvcodec.evaluation.model import Model

    given: dict[str, Any] = {"error": error, "bits": bits, "max_error": max_error, "kl": kl}
    if not any(given.values()):
        given |= {"kl": _DIVERGENCES} if profile else {"error": _ERRORS}
    settings = [
        Setting(n, positive_number(n, v)) for n, values in given.items() for v in values or []
    ]
    methods = {name: yardstick.fixed_width(name) for name in BASELINES}
    label, loaded_profile = "profile" if profile else codec, flags.load_profile(profile)
    for name, value in settings:
        method = yardstick.compressed(codec=codec, profile=loaded_profile, **{name: value})
        methods[f"{label} {name} {value:g}"] = method
    if plot:
        if (kind := plot.suffix.lower()[1:]) not in plotting.FORMATS:
            raise KVCodecError(f"the name {plot} must end in .png, .svg or .pdf")
        check_writable(plot, overwrite=force)
        plotting.new_figure()  # Fails now, not after the run, if matplotlib is missing.
    user_texts = [texts.read_text(path) for path in text or []]
    sources = [Access.of(path) for path in text or []]

    with progress_bar("evaluating") as progress:
        loaded, tokens = Model.load(model, resolve_device(device)), context + continuation
        if tokens > loaded.max_positions:
            raise KVCodecError(
                f"{model} has {loaded.max_positions} positions; lower --context to fit"
            )
        chosen = user_texts or texts.default_texts(loaded, context, tokens)
        found = yardstick.windows_of(loaded, chosen, tokens, windows)
        scores = yardstick.evaluate(loaded, found, context, methods, progress)
    if plot:
        baselines, ours = scores[: len(BASELINES)], scores[len(BASELINES) :]
        with atomic_file(plot, overwrite=force, sources=sources) as file:
            plotting.draw({label: ours}, baselines, model, file, kind)
    if as_json:
        rows = [score._asdict() | {"ratio": score.ratio} for score in scores]
        sizes = {"windows": len(found), "context": context, "continuation": continuation}
        say_json({"model": model, **sizes, "results": rows})
        return
    say(f"{model}: {len(found)} windows of {context} + {continuation} tokens, against a bf16 cache")
    say(f"{'method':24} {'bits/value':>10} {'ratio':>7} {'KL':>9} {'top-1':>7}")
    for s in scores:
        say(f"{s.method:24} {s.bits_per_value:10.2f} {s.ratio:6.1f}x {s.kl:9.5f} {s.top1:7.1%}")
