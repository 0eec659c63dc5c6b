"""Size against quality, with and without mixing and profiles, for each kind of text apart.

Usage: python benchmarks/profile_quality.py MODEL [--profile FILE...] --prose FILE...
       python benchmarks/profile_quality.py MODEL [--profile FILE...] --text FILE... [--plot FILE]

With --prose there are three kinds of text: prose from those files, code from the installed Python's
library, and made-up facts to look up. With --text there is one, cut from those files as
`kvcodec eval` cuts it. The texts must be ones that calibration never saw.

Each way of compressing is tried at several settings, on the yardstick of `kvcodec eval`. Its size
is then interpolated at the divergences that fp8 and q4_0 have on the same kind of text.
"""

import argparse
import platform
from pathlib import Path

import numpy as np
import torch
from yardstick_methods import in_chunks

import kvcodec
from kvcodec.evaluation import plotting, yardstick
from kvcodec.evaluation.baselines import BASELINES
from kvcodec.evaluation.model import Model
from kvcodec.evaluation.texts import look_up_text, python_source, read_text

CONTINUATION = 256
# The character at which each module is entered, which skips its licence or long docstring.
CODE = {"heapq.py": 6000, "shutil.py": 0, "random.py": 5000, "ftplib.py": 5000}
# These settings reach from under fp8's divergence to about q4_0's.
ERRORS = [0.035, 0.07, 0.14, 0.28, 0.4]
KLS = [0.0005, 0.002, 0.004, 0.01, 0.04, 0.16]


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    texts = parser.add_mutually_exclusive_group(required=True)
    texts.add_argument("--prose", nargs="+", type=Path)
    texts.add_argument("--text", nargs="+", type=Path)
    parser.add_argument("--profile", nargs="+", type=kvcodec.Profile.load, default=[])
    parser.add_argument("--error", nargs="*", type=float, default=ERRORS, help="without a profile")
    parser.add_argument("--kl", nargs="+", type=float, default=KLS, help="with each profile")
    parser.add_argument("--at", nargs="+", type=float, default=[], help="more KLs to give sizes at")
    parser.add_argument("--windows", type=int, default=8, help="of each kind of text")
    parser.add_argument("--context", type=int, default=1024, help="in tokens")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--plot", type=Path, help="a picture of the curves; needs --text")
    arguments = parser.parse_args()
    if arguments.plot and not arguments.text:
        parser.error("--plot needs --text")
    return arguments


def texts_by_kind(model, arguments):
    if arguments.text:
        return {"text": [read_text(path) for path in arguments.text]}
    seeds, context = range(1, arguments.windows + 1), arguments.context
    return {
        "prose": [read_text(path) for path in arguments.prose],
        "code": [python_source(module)[start:] for module, start in CODE.items()],
        "look-up": [look_up_text(model, seed, context, context + CONTINUATION) for seed in seeds],
    }


def curves_of(arguments):
    """For each way of compressing, the yardstick's methods by name, one for each setting."""
    curves = {}
    if arguments.error:
        for name, mix in {"default": False, "mix": True}.items():
            curves[name] = {
                f"{name}, error {error}": yardstick.compressed(error=error, mix=mix)
                for error in arguments.error
            }
    for profile in arguments.profile:
        curves[f"profile, {profile.preset}"] = {
            f"{profile.preset}, kl {kl}": yardstick.compressed(profile=profile, kl=kl)
            for kl in arguments.kl
        }
    return curves


def bits_at(kl, scores):
    """Interpolates the bits a value over log KL. Returns None beyond the settings tried."""
    log_kl, bits = np.array(sorted((np.log(s.kl), s.bits_per_value) for s in scores)).T
    if not log_kl[0] <= np.log(kl) <= log_kl[-1]:
        return None
    return np.interp(np.log(kl), log_kl, bits)


def report(scores, curves, more_kls):
    for name, score in scores.items():
        size = f"{score.bits_per_value:6.3f} bits {score.ratio:5.1f}x"
        print(f"{name:30} {size}  KL {score.kl:.5f}  top-1 {score.top1:.1%}")
    targets = {f"{name}'s KL": scores[name].kl for name in ("fp8", "q4_0")}
    targets |= {f"KL {kl}": kl for kl in more_kls}
    for name, curve in curves.items():
        for target, kl in targets.items():
            bits = bits_at(kl, [scores[method] for method in curve])
            size = (
                f"{bits:.3f} bits/value, {16 / bits:.1f}x" if bits else "beyond the settings tried"
            )
            print(f"{name}, at {target}: {size}", flush=True)


def main():
    arguments = parse_arguments()
    # The model runs in f32 on a GPU too, since bf16's own rounding would add to the divergences.
    model = Model.load(arguments.model, "cpu")
    model.model.to(arguments.device)
    print(f"Python {platform.python_version()}, torch {torch.__version__}, on {arguments.device}")

    curves = curves_of(arguments)
    baselines = list(BASELINES) if arguments.plot else ["fp8", "q4_0"]
    methods = {name: yardstick.fixed_width(name) for name in baselines}
    for curve in curves.values():
        methods |= curve
    if arguments.error:
        methods["mix, default, in chunks"] = in_chunks(mix=True)
    for profile in arguments.profile:
        print(profile)
        methods[f"{profile.preset}, default, in chunks"] = in_chunks(profile=profile)

    context = arguments.context
    for kind, texts in texts_by_kind(model, arguments).items():
        windows = yardstick.windows_of(model, texts, context + CONTINUATION, arguments.windows)
        print(f"\n{kind}, {len(windows)} windows")
        scores = {s.method: s for s in yardstick.evaluate(model, windows, context, methods)}
        report(scores, curves, arguments.at)

    if arguments.plot:
        points = {name: [scores[method] for method in curve] for name, curve in curves.items()}
        fixed = [scores[name] for name in baselines]
        with arguments.plot.open("wb") as file:
            plotting.draw(points, fixed, arguments.model, file, arguments.plot.suffix[1:])


if __name__ == "__main__":
    main()
