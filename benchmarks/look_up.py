"""Counts how often a model still finds facts in a 4,096-token context whose cache was compressed.

Usage: python benchmarks/look_up.py MODEL PROFILE [DEVICE]

This is the count that `kvcodec eval` makes, but with and without a profile in one run.
"""

import sys

import kvcodec
from kvcodec.evaluation import recall, yardstick
from kvcodec.evaluation.model import Model
from kvcodec.evaluation.tokenizer import Tokenizer

CONTEXT, FACTS = 4096, 400

model, profile = Model.load(sys.argv[1], "cpu"), kvcodec.Profile.load(sys.argv[2])
model.model.to(sys.argv[3] if len(sys.argv) > 3 else "cpu")  # in f32 on a GPU too
methods = {
    "fp8": yardstick.fixed_width("fp8"),
    "q4_0": yardstick.fixed_width("q4_0"),
    "default": yardstick.compressed(),
    "mix": yardstick.compressed(mix=True),
}
for kl in (0.002, 0.004, 0.012, 0.04, 0.12):
    methods[f"profile, kl {kl}"] = yardstick.compressed(profile=profile, kl=kl)
quizzes = recall.make_quizzes(Tokenizer(model.tokenizer), CONTEXT, model.max_positions, FACTS)
for each in recall.totals([list(recall.take_quiz(model, quiz, methods)) for quiz in quizzes]):
    print(f"{each.method:20} {each.bits_per_value:6.2f} bits/value  {each.found} of {FACTS} found")
