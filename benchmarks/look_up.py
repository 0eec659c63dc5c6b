"""Counts how often a model still finds facts in a 4,096-token context whose cache was compressed.

Usage: python benchmarks/look_up.py MODEL PROFILE

This is the count that `kvcodec eval` makes, but with and without a profile in one run.
"""

import sys

import kvcodec
from kvcodec.evaluation import recall, yardstick
from kvcodec.evaluation.model import Model
from kvcodec.evaluation.tokenizer import Tokenizer

CONTEXT, FACTS = 4096, 120

model, profile = Model.load(sys.argv[1], "cpu"), kvcodec.Profile.load(sys.argv[2])
methods = {
    "fp8": yardstick.fixed_width("fp8"),
    "q4_0": yardstick.fixed_width("q4_0"),
    "no profile": yardstick.compressed(),
    "profile, kl 0.0062": yardstick.compressed(profile=profile, kl=0.0062),
    "profile, kl 0.085": yardstick.compressed(profile=profile, kl=0.085),
}
quizzes = recall.make_quizzes(Tokenizer(model.tokenizer), CONTEXT, model.max_positions, FACTS)
for each in recall.totals([list(recall.take_quiz(model, quiz, methods)) for quiz in quizzes]):
    print(f"{each.method:20} {each.bits_per_value:6.2f} bits/value  {each.found} of {FACTS} found")
