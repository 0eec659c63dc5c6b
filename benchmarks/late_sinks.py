"""Compares the default setting with fp8 on each text, since a mean would hide one ruined text.

Usage: python benchmarks/late_sinks.py MODEL --text FILE... --chat FILE...

Each file gives one text window. A chat is its file's paragraphs, as the turns of a user and an
assistant in the model's template. Try it on SmolLM2-1.7B-Instruct, which has attention sinks far
from the start.
"""

import argparse
import re
from pathlib import Path

from yardstick_methods import in_chunks

from kvcodec.evaluation import yardstick
from kvcodec.evaluation.model import Model
from kvcodec.evaluation.texts import read_text

CONTEXT, CONTINUATION, MAX_TURNS = 1024, 256, 100

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("--text", nargs="+", type=Path, default=[])
parser.add_argument("--chat", nargs="+", type=Path, default=[])
arguments = parser.parse_args()
model = Model.load(arguments.model, "cpu")


def as_chat(text):
    paragraphs = [part.strip() for part in re.split(r"\n\s*\n", text) if part.strip()][:MAX_TURNS]
    turns = [
        {"role": "assistant" if number % 2 else "user", "content": paragraph}
        for number, paragraph in enumerate(paragraphs)
    ]
    return model.tokenizer.apply_chat_template(turns, tokenize=False)


texts = {path.name: read_text(path) for path in arguments.text}
texts |= {f"{path.name}, as a chat": as_chat(read_text(path)) for path in arguments.chat}
methods = {
    "fp8": yardstick.fixed_width("fp8"),
    "default": yardstick.compressed(),
    "in chunks": in_chunks(),
    "tkv1": yardstick.compressed(codec="tkv1"),
}
for name, text in texts.items():
    windows = yardstick.windows_of(model, [text], CONTEXT + CONTINUATION, 1)
    print(name)
    for score in yardstick.evaluate(model, windows, CONTEXT, methods):
        print(
            f"  {score.method:10} {score.bits_per_value:6.3f} bits  KL {score.kl:.5f}", flush=True
        )
