"""Counts how often a model still finds facts in a 4,096-token context whose cache was compressed.

Usage: python benchmarks/look_up.py MODEL PROFILE

The context lists made-up names with five-digit codes. Some of the lines are then fed again, and one
counts as found if the model's likeliest token is right for every token of the code.
"""

import random
import sys

import torch

import kvcodec
from kvcodec.evaluation import yardstick
from kvcodec.evaluation.model import Model
from kvcodec.evaluation.texts import facts

CONTEXT, CONTEXTS, QUESTIONS = 4096, 3, 40

model, profile = Model.load(sys.argv[1], "cpu"), kvcodec.Profile.load(sys.argv[2])
methods = {
    "bf16": lambda cache: (cache, 16),
    "fp8": yardstick.fixed_width("fp8"),
    "q4_0": yardstick.fixed_width("q4_0"),
    "no profile": yardstick.compressed(),
    "profile, kl 0.0062": yardstick.compressed(profile=profile, kl=0.0062),
    "profile, kl 0.085": yardstick.compressed(profile=profile, kl=0.085),
}
found, bits = dict.fromkeys(methods, 0), dict.fromkeys(methods, 0)
for seed in range(100, 100 + CONTEXTS):
    lines = list({line.split()[3]: line for line in facts(seed, 600)}.values())  # a name only once
    ends = torch.tensor([model.tokens(line).shape[1] for line in lines]).cumsum(0)
    lines = lines[: int((ends <= CONTEXT).sum())]
    cache = model.prefill(torch.cat([model.tokens(line) for line in lines], 1))
    asked = random.Random(seed).sample(lines, QUESTIONS)
    ids = torch.cat([model.tokens(line) for line in asked], 1)
    codes, at = [], 0
    for line in asked:
        # A line ends with a space, five digits, a full stop and a newline.
        before, through = (model.tokens(part).shape[1] for part in (line[:-8], line[:-2]))
        codes.append(slice(at + before - 1, at + through - 1))  # the predictions of its tokens
        at += model.tokens(line).shape[1]
    for name, method in methods.items():
        restored, size = method(cache)
        with torch.no_grad():
            right = model.logits(ids, restored).argmax(-1)[:-1] == ids[0, 1:]
        found[name] += sum(bool(right[code].all()) for code in codes)
        bits[name] += size / CONTEXTS
for name in methods:
    print(f"{name:20} {bits[name]:6.2f} bits/value  {found[name]} of {CONTEXTS * QUESTIONS} found")
