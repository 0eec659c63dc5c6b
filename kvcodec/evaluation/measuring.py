"""Runs the planned trials on a model."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from typing import NamedTuple, TypeVar

from kvcodec.evaluation.model import Model
from kvcodec.evaluation.planning import Trial
from kvcodec.evaluation.recall import Recall, take_quiz, totals
from kvcodec.evaluation.windows import Window
from kvcodec.evaluation.yardstick import Method, Score, score_window
from kvcodec.runtime.threads import Progress

Step = TypeVar("Step")


class Scored(NamedTuple):
    window: Window
    scores: dict[str, Score]  # by method


class Outcome(NamedTuple):
    """All that was measured at one length of context."""

    context: int
    windows: list[Scored]
    recalls: dict[
        str, Recall
    ]  # by method, with bf16 first. It is empty if no facts were asked for.
    left_out: list[str]

    def by_kind(self) -> dict[str, list[Scored]]:
        kinds: dict[str, list[Scored]] = {}
        for scored in self.windows:
            kinds.setdefault(scored.window.kind, []).append(scored)
        return kinds


def measure(
    model: Model,
    trials: Sequence[Trial],
    methods: Mapping[str, Method],
    progress: Progress | None = None,
) -> list[Outcome]:
    """Keeps one context's cache and one restored copy at a time, however many trials there are."""
    total = sum(len(methods) * len(t.windows) + (len(methods) + 1) * len(t.quizzes) for t in trials)
    done = count(1)

    def finish(steps: Iterable[Step]) -> list[Step]:
        finished = []
        for step in steps:
            finished.append(step)
            if progress:
                progress(next(done), total)
        return finished

    outcomes = []
    for trial in trials:
        windows = []
        for window in trial.windows:
            ids = window.ids.to(model.model.device)
            scores = finish(score_window(model, ids, trial.context, methods))
            windows.append(Scored(window, {score.method: score for score in scores}))
        by_quiz = [finish(take_quiz(model, quiz, methods)) for quiz in trial.quizzes]
        recalls = {recall.method: recall for recall in totals(by_quiz)}
        outcomes.append(Outcome(trial.context, windows, recalls, trial.left_out))
    return outcomes
