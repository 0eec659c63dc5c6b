"""Compares the default setting with fp8 on each text, since a mean would hide one ruined text.

Usage: python benchmarks/late_sinks.py MODEL --text FILE... --chat FILE...

Each file gives one text window. A chat is its file's paragraphs, as the turns of a user and an
assistant in the model's template. Try it on SmolLM2-1.7B-Instruct, which has attention sinks far
from the start. Unlike `kvcodec eval`, it also compresses in chunks, and tries both codecs at once.
"""

import argparse
from pathlib import Path

from yardstick_methods import in_chunks

from kvcodec.evaluation import yardstick
from kvcodec.evaluation.kinds import kinds_of
from kvcodec.evaluation.model import Model
from kvcodec.evaluation.tokenizer import Tokenizer
from kvcodec.evaluation.windows import Cutter

CONTEXT, CONTINUATION = 1024, 256

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("--text", nargs="+", type=Path, default=[])
parser.add_argument("--chat", nargs="+", type=Path, default=[])
arguments = parser.parse_args()
model = Model.load(arguments.model, "cpu")
tokenizer = Tokenizer(model.tokenizer)

methods = {
    "fp8": yardstick.fixed_width("fp8"),
    "default": yardstick.compressed(),
    "in chunks": in_chunks(),
    "tkv1": yardstick.compressed(codec="tkv1"),
}
for chat, paths in ((False, arguments.text), (True, arguments.chat)):
    cutter = Cutter(tokenizer, CONTEXT, CONTINUATION, max_windows=1, chat=chat)
    for path in paths:
        if not (windows := cutter.windows(kinds_of([path], named=[]))):
            parser.error(f"{path} has fewer than {cutter.tokens} tokens")
        print(f"{path.name}, as a chat" if chat else path.name)
        for score in yardstick.score_window(model, windows[0].ids, CONTEXT, methods):
            size = f"{score.bits_per_value:6.3f} bits"
            print(f"  {score.method:10} {size}  KL {score.kl:.5f}", flush=True)
