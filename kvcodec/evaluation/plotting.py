"""Plots KL divergence against bits per value."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, BinaryIO

from kvcodec.errors import KVCodecError
from kvcodec.evaluation.yardstick import Score

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMATS = ("png", "svg", "pdf")


def new_figure() -> "Figure":
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise KVCodecError("plots need matplotlib; install the `plot` extra") from None
    return Figure(figsize=(7, 4.4), layout="constrained")


def draw(
    curves: Mapping[str, list[Score]], points: list[Score], title: str, file: BinaryIO, kind: str
) -> None:
    """Draws a line for each curve and a labelled square for each point, in the format `kind`."""
    figure = new_figure()
    axes = figure.subplots()
    for name, scores in curves.items():
        shown = sorted((score.bits_per_value, score.kl) for score in scores if score.kl > 0)
        if shown:
            axes.plot(*zip(*shown, strict=True), "o-", label=name)
    for score in points:
        point = score.bits_per_value, score.kl
        axes.plot(*point, "s", color="dimgray")
        axes.annotate(score.method, point, xytext=(6, 2), textcoords="offset points")
    axes.set(yscale="log", xlabel="bits per value (bf16 has 16)", ylabel="KL divergence (nats)")
    axes.set_title(title, parse_math=False)
    axes.set_xlim(0, axes.get_xlim()[1] + 0.4)  # leaves room for the last label
    axes.grid(alpha=0.3)
    if axes.get_legend_handles_labels()[0]:
        axes.legend()
    figure.savefig(file, format=kind, dpi=130)
