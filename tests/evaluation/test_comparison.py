from math import nan

import pytest

from kvcodec.evaluation.comparison import cautions, shortfalls, summarise
from kvcodec.evaluation.measuring import Outcome, Scored
from kvcodec.evaluation.recall import Recall
from kvcodec.evaluation.windows import Window
from kvcodec.evaluation.yardstick import Score

KINDS = ["prose", "prose", "code"]
FP8 = [0.002, 0.004, 0.03]


def outcome(ours=FP8, fp8=FP8, found=("1111", "1111", "1111")):
    """Takes each window's KL, and the answers of bf16, fp8 and the setting as strings of bits."""
    windows = [
        Scored(
            Window(kind, "a.txt", start, ids=None),
            {"fp8": Score("fp8", 8, fp8[start], 1), "ours": Score("ours", 4, ours[start], 1)},
        )
        for start, kind in enumerate(KINDS)
    ]
    recalls = {
        name: Recall(name, 4, [bit == "1" for bit in bits])
        for name, bits in zip(("bf16", "fp8", "ours"), found, strict=True)
    }
    return Outcome(1024, windows, recalls, left_out=[])


@pytest.mark.parametrize(
    ("ours", "worse"),
    [
        (FP8, []),
        ([0.006, 0.006, 0.001], ["prose (2.00x)"]),  # although its mean over all kinds is better
        ([0.005, 0.0001, 0.001], ["the worst window of prose (1.25x)"]),
        ([0.001, 0.001, nan], ["code (nanx)"]),
    ],
)
def test_no_mean_hides_a_kind_or_a_window(ours, worse):
    assert shortfalls(outcome(ours), "ours") == worse


@pytest.mark.parametrize(
    ("fp8", "ours", "worse"),
    [
        ("111110", "000000", ["the facts found (5 fewer)"]),
        ("111110", "100000", []),
        ("111110", "000001", []),
        ("000000", "111111", []),
    ],
)
def test_fewer_facts_count_only_beyond_chance(fp8, ours, worse):
    assert shortfalls(outcome(found=("111111", fp8, ours)), "ours") == worse


def test_the_worst_window_is_each_methods_own():
    summaries = summarise(outcome([0.001, 0.06, 0.011]).windows)
    ours = summaries["ours"]
    assert (summaries["fp8"].worst_window.start, ours.worst_window.start) == (2, 1)
    assert (ours.worst_kl, ours.kl_vs_fp8, ours.worst_kl_vs_fp8) == pytest.approx((0.06, 2, 2))
    assert summarise(outcome([0.5, nan, 0.1]).windows)["ours"].worst_window.start == 1
    assert summarise(outcome(fp8=[0, 0, 0]).windows)["ours"].kl_vs_fp8 is None


def test_a_comparison_that_says_little_is_marked():
    assert cautions(outcome()) == []
    harmed, forgetful = cautions(outcome(fp8=[2, 2, 2], found=("10000",) * 3))
    assert "fp8 itself harms" in harmed and "few facts" in forgetful
