"""Plots KL divergence against bits per value."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

from kvcodec.errors import KVCodecError
from kvcodec.evaluation.yardstick import Score

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

FORMATS = ("png", "svg", "pdf")


class Panel(NamedTuple):
    title: str
    curves: Mapping[str, list[Score]]  # each is drawn as a line
    points: list[Score]  # each is drawn as a labelled square


def new_figure(panels: int = 1) -> "Figure":
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise KVCodecError("plots need matplotlib; install the `plot` extra") from None
    return Figure(figsize=(7, 4.4 * panels), layout="constrained")


def draw(
    curves: Mapping[str, list[Score]], points: list[Score], title: str, file: BinaryIO, kind: str
) -> None:
    """Draws a single `Panel`."""
    draw_panels([Panel(title, curves, points)], file, kind)


def draw_panels(panels: Sequence[Panel], file: BinaryIO, kind: str) -> None:
    """Draws the panels one below the other, in the format `kind`."""
    figure = new_figure(len(panels))
    for number, panel in enumerate(panels, 1):
        _draw_panel(figure.add_subplot(len(panels), 1, number), panel)
    figure.savefig(file, format=kind, dpi=130)


def _draw_panel(axes: "Axes", panel: Panel) -> None:
    for name, scores in panel.curves.items():
        shown = sorted((score.bits_per_value, score.kl) for score in scores if score.kl > 0)
        if shown:
            axes.plot(*zip(*shown, strict=True), "o-", label=name)
    for score in panel.points:
        point = score.bits_per_value, score.kl
        axes.plot(*point, "s", color="dimgray")
        axes.annotate(score.method, point, xytext=(6, 2), textcoords="offset points")
    axes.set(yscale="log", xlabel="bits per value (bf16 has 16)", ylabel="KL divergence (nats)")
    axes.set_title(panel.title, parse_math=False)
    axes.set_xlim(0, axes.get_xlim()[1] + 0.4)  # leaves room for the last label
    axes.grid(alpha=0.3)
    if axes.get_legend_handles_labels()[0]:
        axes.legend()
