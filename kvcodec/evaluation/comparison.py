"""Sets each method's results beside fp8's, and says where they are worse."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from kvcodec.evaluation.measuring import Outcome, Scored
from kvcodec.evaluation.recall import REFERENCE
from kvcodec.evaluation.windows import Window
from kvcodec.evaluation.yardstick import Score, mean_of

FP8 = "fp8"
# fp8's KL is 0.001 to 0.03 on models that take it well, and 2 on pythia-160m, which does not.
_MAX_SOUND_KL = 0.1
_MIN_TELLING_SHARE = 0.25  # of the facts. If bf16 finds fewer, a setting has too few to lose.


class Summary(NamedTuple):
    """One method's results over some text windows. A ratio is None if fp8's KL is zero."""

    mean: Score
    worst_kl: float
    worst_window: Window
    kl_vs_fp8: float | None  # the mean KL over fp8's
    worst_kl_vs_fp8: float | None  # the worst KL over fp8's worst, which may be another window's


def summarise(windows: Sequence[Scored]) -> dict[str, Summary]:
    """Returns each method's summary. The methods must include fp8."""
    methods = windows[0].scores
    means = {name: mean_of([each.scores[name] for each in windows]) for name in methods}
    fp8_worst_kl = _worst(windows, FP8).scores[FP8].kl
    summaries = {}
    for name, mean in means.items():
        worst = _worst(windows, name)
        summaries[name] = Summary(
            mean=mean,
            worst_kl=worst.scores[name].kl,
            worst_window=worst.window,
            kl_vs_fp8=_ratio(mean.kl, means[FP8].kl),
            worst_kl_vs_fp8=_ratio(worst.scores[name].kl, fp8_worst_kl),
        )
    return summaries


def _worst(windows: Sequence[Scored], method: str) -> Scored:
    """A NaN, from a model that has overflowed, is worse than any number."""
    return max(windows, key=lambda w: (math.isnan(w.scores[method].kl), w.scores[method].kl))


def _ratio(kl: float, fp8_kl: float) -> float | None:
    return kl / fp8_kl if fp8_kl > 0 else None


def times(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}x"


def shortfalls(outcome: Outcome, method: str) -> list[str]:
    """Names each measure by which a method is worse than fp8, and says by how much."""
    found = []
    for kind, windows in outcome.by_kind().items():
        summaries = summarise(windows)
        ours, fp8 = summaries[method], summaries[FP8]
        if not ours.mean.kl <= fp8.mean.kl:  # which also holds for NaN
            found.append(f"{kind} ({times(ours.kl_vs_fp8)})")
        elif not ours.worst_kl <= fp8.worst_kl:
            found.append(f"the worst window of {kind} ({times(ours.worst_kl_vs_fp8)})")
    if outcome.recalls:
        lost = outcome.recalls[method].lost_against(outcome.recalls[FP8])
        gained = outcome.recalls[FP8].lost_against(outcome.recalls[method])
        # This is McNemar's test. If two methods are equally good, each fact that only one finds is
        # a coin toss, so the difference has a standard deviation of √(lost + gained).
        if lost - gained > 2 * math.sqrt(lost + gained):
            found.append(f"the facts found ({lost - gained} fewer)")
    return found


def cautions(outcome: Outcome) -> list[str]:
    """Says what the comparison with fp8 leaves open."""
    found = list(outcome.left_out)
    if not (kl := summarise(outcome.windows)[FP8].mean.kl) <= _MAX_SOUND_KL:
        found.append(f"fp8 itself harms this model, with a KL of {kl:.2f}; judge by the KL alone")
    if outcome.recalls and outcome.recalls[REFERENCE].share < _MIN_TELLING_SHARE:
        found.append("the model finds few facts even with a bf16 cache, so their share says little")
    return found
