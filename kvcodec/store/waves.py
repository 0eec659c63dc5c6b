"""Asks object storage about a long prefix a few dozen chunks at a time.

A server answers for hundreds of keys in one request. Object storage takes a request for each, which
is paid for and counts towards throttling, so a prompt that misses early should not ask for all.
"""

from collections.abc import Sequence
from itertools import chain, islice

from kvcodec.store.stack import TierStack
from kvcodec.store.tiers.s3 import S3Tier

WAVE_CHUNKS = 32


def asks_in_waves(stack: TierStack) -> bool:
    return any(isinstance(each.tier, S3Tier) for each in stack.tiers)


def holds_until_gap(
    stack: TierStack, runs: Sequence[Sequence[bytes]], others: Sequence[bytes] = ()
) -> tuple[list[int], list[bool]]:
    """Counts the keys that are held before each run's first gap, and tells which `others` are held.

    Without object storage, or if no run is longer than a wave, that is one trip to each tier.
    """
    wave = WAVE_CHUNKS if asks_in_waves(stack) else max(map(len, runs), default=0)
    counts, asked, others_held = [0] * len(runs), 0, list[bool]()
    while True:
        parts = [
            run[asked : asked + wave] if count == asked else []
            for run, count in zip(runs, counts, strict=True)
        ]
        if not others and not any(parts):
            return counts, others_held
        held = iter(stack.holds([*others, *chain.from_iterable(parts)]))
        others_held += islice(held, len(others))
        for number, part in enumerate(parts):
            counts[number] += [*islice(held, len(part)), False].index(False)
        # A prefix that has come this far is likely to go on, so later waves are larger.
        others, asked, wave = (), asked + wave, max(wave, 3 * WAVE_CHUNKS)


def held_nearer(
    stack: TierStack, runs: Sequence[Sequence[bytes]], others: Sequence[bytes]
) -> tuple[list[int], list[bool]] | None:
    """Answers as `holds_until_gap` does, if the tiers before object storage have all the runs.

    `others` that only object storage has then count as absent, so that a hit does not wait for it.
    """
    depths = (depth for depth, each in enumerate(stack.tiers) if isinstance(each.tier, S3Tier))
    if (depth := next(depths, 0)) and all(runs):
        held = stack.holds([*others, *chain.from_iterable(runs)], depth)
        if all(held[len(others) :]):
            return [len(run) for run in runs], held[: len(others)]
    return None


def count_leading(stack: TierStack, keys: Sequence[bytes]) -> int:
    """Returns how many keys are held before the first that is not."""
    (count,), _ = holds_until_gap(stack, [keys])
    return count
