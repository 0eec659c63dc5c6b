"""The eval command."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Unpack

import typer

from kvcodec.cli import flags
from kvcodec.cli.terminal import progress_bar, say, say_json
from kvcodec.coding.options import CodingKeywords
from kvcodec.coding.rate import DEFAULT_ERROR, DEFAULT_KL
from kvcodec.errors import KVCodecError
from kvcodec.runtime.access import Access
from kvcodec.runtime.arrays import resolve_device
from kvcodec.runtime.atomic import atomic_file, check_writable, protect_inputs
from kvcodec.runtime.checkpoints import model_files

if TYPE_CHECKING:
    from kvcodec.evaluation.measuring import Outcome
    from kvcodec.evaluation.plotting import Panel
    from kvcodec.evaluation.yardstick import Method

# The settings that are tried if none is given. KL goes with the square of the error.
_ERRORS = [DEFAULT_ERROR / 2, DEFAULT_ERROR, DEFAULT_ERROR * 2]
_DIVERGENCES = [DEFAULT_KL / 4, DEFAULT_KL, DEFAULT_KL * 4]
_DEFAULT_CONTEXT = 1024


def evaluate(
    model: flags.ModelName,
    text: flags.Texts = None,
    kind: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=FILE...",
            help="Files to measure as one kind of text, or a built-in kind: prose, code, look-up.",
        ),
    ] = None,
    error: Annotated[list[float] | None, typer.Option(help="One or more settings to try.")] = None,
    bits: Annotated[list[float] | None, typer.Option(help="Likewise.")] = None,
    max_error: Annotated[list[float] | None, typer.Option(help="Likewise.")] = None,
    kl: Annotated[list[float] | None, typer.Option(help="Likewise, with a profile.")] = None,
    profile: flags.ProfileFile = None,
    any_weights: flags.AnyWeights = False,
    mix: flags.Mix = False,
    codec: flags.Codec = "tkv2",
    context: Annotated[
        list[int] | None,
        typer.Option(
            min=1,
            help=f"Tokens whose cache is compressed; one or more.  [default: {_DEFAULT_CONTEXT}]",
        ),
    ] = None,
    continuation: Annotated[int, typer.Option(min=1, help="Tokens predicted after them.")] = 256,
    windows: Annotated[int, typer.Option(min=1, help="The most windows at each context.")] = 8,
    chat: Annotated[bool, typer.Option("--chat", help="Use the model's chat template.")] = False,
    facts: Annotated[
        int | None,
        typer.Option(min=0, max=10_000, help="Made-up facts to ask for, or 0.  [default: 120]"),
    ] = None,
    device: flags.Device = "cpu",
    plot: Annotated[Path | None, typer.Option(help="Also draw a .png, .svg or .pdf.")] = None,
    force: flags.Force = False,
    as_json: flags.Json = False,
) -> None:
    """Show what settings cost on a model, for each kind of text, beside fp8, q8, q4 and q4_0."""
    from kvcodec.evaluation import plotting, report
    from kvcodec.evaluation.kinds import kinds_of
    from kvcodec.evaluation.measuring import measure
    from kvcodec.evaluation.model import Model
    from kvcodec.evaluation.planning import Request, plan

    label = "profile" if profile else "mix" if mix else codec
    loaded_profile = flags.load_profile(profile)
    settings = {"error": error, "bits": bits, "max_error": max_error, "kl": kl}
    methods = _methods(label, settings, codec=codec, profile=loaded_profile, mix=mix)
    device = resolve_device(device)
    kinds = kinds_of(text or [], kind or [])
    files = [Path(file.name) for each in kinds for file in each.files]
    sources = [Access.of(path) for path in files]
    if plot:
        _check_plot(plot, [*files, profile, *model_files(model)], force)
    request = Request(
        model=model,
        kinds=kinds,
        contexts=context or [_DEFAULT_CONTEXT],
        continuation=continuation,
        windows=windows,
        facts=facts,
        chat=chat,
        profile_layers=len(loaded_profile.layout.keys) if loaded_profile else None,
    )
    trials = plan(request)
    for trial in trials:  # The report says this too, but by then the wait is over.
        notes = (f"kvcodec: at --context {trial.context}, {note}" for note in trial.left_out)
        say(*notes, to_stderr=True)

    with progress_bar("evaluating") as progress:
        loaded = Model.load(model, device)
        if loaded_profile:
            # Configs name their heads in too many ways, so two tokens' cache shows the shapes.
            # They come before the weights, since --any-weights cannot make up for them.
            sample = loaded.prefill(trials[0].windows[0].ids[:, :2].to(loaded.model.device))
            loaded_profile.require_fits(sample.layout())
            if warning := loaded_profile.check_weights(loaded.model, any_weights=any_weights):
                say(f"kvcodec: {warning}", to_stderr=True)
        outcomes = measure(loaded, trials, methods, progress)
    if plot:
        panels = [_panel(model, label, outcome) for outcome in outcomes]
        with atomic_file(plot, overwrite=force, sources=sources) as file:
            plotting.draw_panels(panels, file, _format_of(plot))
    if as_json:
        say_json(report.as_json(request, outcomes))
    else:
        say(*report.as_lines(request, outcomes))


def _methods(
    label: str, settings: dict[str, list[float] | None], **options: Unpack[CodingKeywords]
) -> dict[str, "Method"]:
    """Returns the baselines, and a method for each setting. Making one checks it with `options`."""
    from kvcodec.evaluation import yardstick
    from kvcodec.evaluation.baselines import BASELINES

    if not any(settings.values()):
        settings = {"kl": _DIVERGENCES} if options.get("profile") else {"error": _ERRORS}
    methods = {name: yardstick.fixed_width(name) for name in BASELINES}
    for name, values in settings.items():
        for value in values or []:
            methods[f"{label} {name} {value:g}"] = yardstick.compressed(**options, **{name: value})
    return methods


def _format_of(plot: Path) -> str:
    return plot.suffix.lower()[1:]


def _check_plot(plot: Path, inputs: Sequence[Path | None], force: bool) -> None:
    from kvcodec.evaluation import plotting

    if _format_of(plot) not in plotting.FORMATS:
        raise KVCodecError(f"the name {plot} must end in .png, .svg or .pdf")
    protect_inputs(plot, *inputs)
    check_writable(plot, overwrite=force)
    plotting.new_figure()  # Fails now, not after the run, if matplotlib is missing.


def _panel(model: str, label: str, outcome: "Outcome") -> "Panel":
    from kvcodec.evaluation.baselines import BASELINES
    from kvcodec.evaluation.comparison import summarise
    from kvcodec.evaluation.plotting import Panel

    means = [summary.mean for summary in summarise(outcome.windows).values()]
    return Panel(
        title=f"{model}, context of {outcome.context} tokens",
        curves={label: [score for score in means if score.method not in BASELINES]},
        points=[score for score in means if score.method in BASELINES],
    )
