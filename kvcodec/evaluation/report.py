"""Presents the outcomes of `kvcodec eval`, as tables and as JSON (docs/evaluation.md)."""

from collections.abc import Iterator, Sequence

from kvcodec.evaluation.baselines import BASELINES
from kvcodec.evaluation.comparison import FP8, Summary, cautions, shortfalls, summarise, times
from kvcodec.evaluation.measuring import Outcome, Scored
from kvcodec.evaluation.planning import Request
from kvcodec.evaluation.recall import REFERENCE, Recall
from kvcodec.evaluation.windows import Window
from kvcodec.evaluation.yardstick import Score

Json = dict[str, object]
_MIN_NAME_WIDTH = 24


def as_lines(request: Request, outcomes: Sequence[Outcome]) -> Iterator[str]:
    """Yields the tables of each context, and then the verdicts on all of them."""
    for outcome in outcomes:
        yield from _tables(request, outcome)
        yield ""
    for outcome in outcomes:
        yield f"beside fp8, at a context of {outcome.context} tokens:"
        for method in _settings(outcome):
            worse = ", ".join(shortfalls(outcome, method))
            yield f"  {method}: {f'worse on {worse}' if worse else 'no worse by any measure'}"
        yield from (f"  note: {caution}" for caution in cautions(outcome))


def _settings(outcome: Outcome) -> list[str]:
    return [method for method in outcome.windows[0].scores if method not in BASELINES]


def _tables(request: Request, outcome: Outcome) -> Iterator[str]:
    width = max(_MIN_NAME_WIDTH, *map(len, outcome.windows[0].scores))
    yield (
        f"{request.model}: {_count(outcome.windows)} of {outcome.context} + {request.continuation} "
        f"tokens{', as chats' if request.chat else ''}, against a bf16 cache"
    )
    yield from _score_table(outcome.windows, width)
    if len(kinds := outcome.by_kind()) > 1:
        for kind, windows in kinds.items():
            yield from ("", f"{kind}: {_count(windows)}")
            yield from _score_table(windows, width)
    if outcome.recalls:
        yield from ("", f"facts: {len(outcome.recalls[FP8].answers)} asked for")
        yield from _recall_table(outcome.recalls, width)


def _count(windows: Sequence[Scored]) -> str:
    return "1 window" if len(windows) == 1 else f"{len(windows)} windows"


def _score_table(windows: Sequence[Scored], width: int) -> Iterator[str]:
    yield (
        f"{'method':{width}} {'bits/value':>10} {'ratio':>7} {'KL':>9} {'top-1':>7} {'vs fp8':>7} "
        f"{'worst KL':>9} {'vs fp8':>7}  worst window"
    )
    for name, summary in summarise(windows).items():
        mean, worst = summary.mean, summary.worst_window
        yield (
            f"{name:{width}} {mean.bits_per_value:10.2f} {mean.ratio:6.1f}x {mean.kl:9.5f} "
            f"{mean.top1:7.1%} {times(summary.kl_vs_fp8):>7} {summary.worst_kl:9.5f} "
            f"{times(summary.worst_kl_vs_fp8):>7}  {worst.text}"
            + (f", from token {worst.start}" if worst.start else "")
        )


def _recall_table(recalls: dict[str, Recall], width: int) -> Iterator[str]:
    yield (
        f"{'method':{width}} {'bits/value':>10} {'found':>7} {'share':>9} {'lost':>7} {'vs fp8':>7}"
    )
    for name, each in recalls.items():
        yield (
            f"{name:{width}} {each.bits_per_value:10.2f} {each.found:7} {each.share:9.1%} "
            f"{each.lost_against(recalls[REFERENCE]):7} {each.found - recalls[FP8].found:+7}"
        )


def as_json(request: Request, outcomes: Sequence[Outcome]) -> Json:
    contexts = {outcome.context: _outcome_json(outcome) for outcome in outcomes}
    # Released programs read these fields at the top, and count on the last `--context` winning.
    last = contexts[request.contexts[-1]]
    return {
        "model": request.model,
        "windows": last["windows"],
        "context": last["context"],
        "continuation": request.continuation,
        "results": last["results"],
        "chat": request.chat,
        "contexts": list(contexts.values()),
    }


def _outcome_json(outcome: Outcome) -> Json:
    return {
        "context": outcome.context,
        **_group_json(outcome.windows),
        "kinds": [{"kind": kind, **_group_json(each)} for kind, each in outcome.by_kind().items()],
        "each_window": [
            {**_window_json(each.window), "results": list(map(_score_json, each.scores.values()))}
            for each in outcome.windows
        ],
        "facts": [
            _recall_json(each, outcome.recalls[REFERENCE]) for each in outcome.recalls.values()
        ],
        "worse_than_fp8": {method: shortfalls(outcome, method) for method in _settings(outcome)},
        "notes": cautions(outcome),
    }


def _group_json(windows: Sequence[Scored]) -> Json:
    return {
        "windows": len(windows),
        "results": list(map(_summary_json, summarise(windows).values())),
    }


def _summary_json(summary: Summary) -> Json:
    return _score_json(summary.mean) | {
        "kl_vs_fp8": summary.kl_vs_fp8,
        "worst_kl": summary.worst_kl,
        "worst_kl_vs_fp8": summary.worst_kl_vs_fp8,
        "worst_window": _window_json(summary.worst_window),
    }


def _score_json(score: Score) -> Json:
    return score._asdict() | {"ratio": score.ratio}


def _window_json(window: Window) -> Json:
    return {"kind": window.kind, "text": window.text, "start": window.start}


def _recall_json(recall: Recall, reference: Recall) -> Json:
    return {
        "method": recall.method,
        "bits_per_value": recall.bits_per_value,
        "asked": len(recall.answers),
        "found": recall.found,
        "share": recall.share,
        "lost": recall.lost_against(reference),
    }
