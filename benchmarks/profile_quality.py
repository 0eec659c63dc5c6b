"""Size against quality with profiles, on the yardstick of `kvcodec eval`.

Usage: python benchmarks/profile_quality.py MODEL --profile FILE... --text FILE... [--plot FILE]

Each profile is tried at several settings, and its size is interpolated at the divergences that fp8
and q4_0 have on SmolLM2-135M. The texts must be ones that calibration never saw.
"""

import argparse
from pathlib import Path

import numpy as np
from yardstick_methods import in_chunks

import kvcodec
from kvcodec.evaluation import plot, yardstick
from kvcodec.evaluation.baselines import BASELINES
from kvcodec.evaluation.model import Model
from kvcodec.evaluation.texts import read_text

CONTEXT, CONTINUATION = 1024, 256

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("--profile", nargs="+", type=kvcodec.Profile.load, required=True)
parser.add_argument("--text", nargs="+", type=Path, required=True)
parser.add_argument("--kl", nargs="+", type=float, default=[0.002, 0.004, 0.01, 0.04])
parser.add_argument("--plot", type=Path)
arguments = parser.parse_args()

model = Model.load(arguments.model, "cpu")
texts = [read_text(path) for path in arguments.text]
windows = yardstick.windows_of(model, texts, CONTEXT + CONTINUATION, 8)
shown = BASELINES if arguments.plot else ("fp8", "q4_0")
methods = {name: yardstick.fixed_width(name) for name in shown}
curves = {"no profile": {f"error {e}": yardstick.compressed(error=e) for e in (0.035, 0.07, 0.14)}}
curves = curves if arguments.plot else {}
for profile in arguments.profile:
    print(profile)
    curves[f"profile, {profile.preset}"] = {
        f"{profile.preset}, kl {kl}": yardstick.compressed(profile=profile, kl=kl)
        for kl in arguments.kl
    }
    kl = arguments.kl[1]
    methods[f"{profile.preset}, kl {kl}, in chunks"] = in_chunks(profile=profile, kl=kl)
for curve in curves.values():
    methods |= curve
scores = {score.method: score for score in yardstick.evaluate(model, windows, CONTEXT, methods)}
for name, score in scores.items():
    print(f"{name:30} {score.bits_per_value:6.3f} bits  KL {score.kl:.5f}  top-1 {score.top1:.1%}")

points = {name: [scores[method] for method in curve] for name, curve in curves.items()}
for name, curve in points.items():
    log_kl, bits = np.array(sorted((np.log(score.kl), score.bits_per_value) for score in curve)).T
    for kl in (0.0047, 0.028) if name != "no profile" else ():
        needed = np.interp(np.log(kl), log_kl, bits, left=np.nan, right=np.nan)
        print(f"{name}, at KL {kl}: {needed:.3f} bits/value, {16 / needed:.1f}x")
if arguments.plot:
    with arguments.plot.open("wb") as file:
        fixed = [scores[name] for name in BASELINES]
        plot.draw(points, fixed, arguments.model, file, arguments.plot.suffix[1:])
