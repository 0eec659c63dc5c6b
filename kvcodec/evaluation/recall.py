"""Counts the facts that a model still finds in a context whose cache was replaced.

The context lists made-up names with five-digit codes. Some of its lines are then fed again, and a
fact counts as found if the model's likeliest token is right for every token of the code.
"""

import random
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from statistics import fmean
from typing import NamedTuple

import torch

from kvcodec.evaluation.model import Model
from kvcodec.evaluation.texts import code_span, facts_within
from kvcodec.evaluation.tokenizer import Tokenizer
from kvcodec.evaluation.yardstick import Method

REFERENCE = "bf16"  # the name under which the unchanged cache is reported
_QUESTIONS_PER_LIST = 40  # More would save prefills, but would rest the result on fewer caches.
_FIRST_SEED = 100  # The look-up kind of text has the seeds from 1 on.
_REQUEST = "\nRepeat some of these lines."  # ends the user's turn in a chat


class Questions(NamedTuple):
    """Facts that are fed in one pass on top of a list's cache."""

    ids: torch.Tensor  # [1, tokens]
    codes: list[slice]  # where each fact's code is among the ids


class Quiz(NamedTuple):
    ids: torch.Tensor  # [1, tokens]: the context, which lists the facts
    passes: list[Questions]  # one, unless the model has too few positions left for that


class Recall(NamedTuple):
    """One method's answers."""

    method: str
    bits_per_value: float
    answers: list[bool]  # whether each fact was found, in the same order for every method

    @property
    def found(self) -> int:
        return sum(self.answers)

    @property
    def share(self) -> float:
        return self.found / len(self.answers)

    def lost_against(self, other: "Recall") -> int:
        """Counts the facts that the other method finds and this one does not."""
        pairs = zip(self.answers, other.answers, strict=True)
        return sum(theirs and not ours for ours, theirs in pairs)


def make_quizzes(
    tokenizer: Tokenizer, context: int, positions: int, facts: int, chat: bool = False
) -> list[Quiz]:
    """Returns quizzes that ask for `facts` facts in all, each from a list of `context` tokens.

    Returns none if the context cannot hold a fact, or the model's `positions` leave no room to ask.
    """
    quizzes: list[Quiz] = []
    seeds = count(_FIRST_SEED)
    while facts:
        seed = next(seeds)
        frame = _context_of(tokenizer, [], chat).shape[1]
        listed = facts_within(tokenizer, seed, context - frame)
        while listed and _context_of(tokenizer, listed, chat).shape[1] > context:
            listed.pop()  # The parts can take more tokens together than apart.
        ids = _context_of(tokenizer, listed, chat)
        asked = random.Random(seed).sample(listed, min(_QUESTIONS_PER_LIST, len(listed), facts))
        if not (passes := _passes(tokenizer, asked, room=positions - ids.shape[1])):
            return []
        quizzes.append(Quiz(ids, passes))
        facts -= len(asked)
    return quizzes


def _context_of(tokenizer: Tokenizer, facts: list[str], chat: bool) -> torch.Tensor:
    if chat:
        return tokenizer.chat(["".join(facts) + _REQUEST], awaits_answer=True)
    return tokenizer.opened(tokenizer.tokens("".join(facts)))


def _passes(tokenizer: Tokenizer, asked: list[str], room: int) -> list[Questions]:
    """Packs facts into passes of at most `room` tokens. Returns none if one alone has more."""

    def length(text: str) -> int:
        return tokenizer.tokens(text).shape[1]

    passes: list[tuple[str, list[slice]]] = []
    for fact in asked:
        if length(fact) > room:
            return []
        text, codes = passes.pop() if passes and length(passes[-1][0] + fact) <= room else ("", [])
        start, end = (length(text + fact[:place]) for place in code_span(fact))
        passes.append((text + fact, [*codes, slice(start, end)]))
    return [Questions(tokenizer.tokens(text), codes) for text, codes in passes]


@torch.no_grad()
def take_quiz(model: Model, quiz: Quiz, methods: Mapping[str, Method]) -> Iterator[Recall]:
    """Yields the answers with the bf16 cache, and then those with each method's."""
    cache = model.prefill(quiz.ids.to(model.model.device))
    unchanged: dict[str, Method] = {REFERENCE: lambda cache: (cache, 16)}
    for name, method in {**unchanged, **methods}.items():
        restored, bits = method(cache)
        answers = []
        for questions in quiz.passes:
            ids = questions.ids.to(model.model.device)
            # The logits at one token predict the next, so rolling puts each guess at its token.
            is_right = (model.logits(ids, restored).argmax(-1).roll(1) == ids[0]).tolist()
            answers += [all(is_right[code]) for code in questions.codes]
        del restored  # A long cache is large, and the next method is about to make another.
        yield Recall(name, bits, answers)


def totals(by_quiz: Sequence[Sequence[Recall]]) -> list[Recall]:
    """Joins each method's answers to several quizzes."""
    return [
        Recall(
            method=recalls[0].method,
            bits_per_value=fmean(each.bits_per_value for each in recalls),
            answers=[answer for each in recalls for answer in each.answers],
        )
        for recalls in zip(*by_quiz, strict=True)
    ]
