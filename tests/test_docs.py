"""The manual's examples run, and its links lead somewhere."""

import re
import shlex

import numpy as np
import pytest
import torch
import typer
from support.caches import ROOT, real

from kvcodec import cli

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
# Commands with these words need minutes, or a server. Other tests run their like.
ONLY_PARSED = re.compile("calibrate|eval|--profile|redis://")


def examples(page):
    """Python blocks, and the argument lists of kvcodec commands, in their order."""
    for language, text in re.findall(r"```(python|sh)\n(.*?)```", page.read_text(), re.DOTALL):
        if language == "python":
            yield text
        else:
            lines = re.findall("^kvcodec (.*)", text, re.MULTILINE)
            yield from (shlex.split(line, comments=True) for line in lines)


def parse(arguments):
    command = typer.main.get_command(cli.app)
    while hasattr(command, "commands"):
        command, arguments = command.commands[arguments[0]], arguments[1:]
    return command.make_context("kvcodec", arguments)


@pytest.mark.model
@pytest.mark.parametrize(
    "page", [p for p in PAGES if any(examples(p))], ids=lambda p: str(p.relative_to(ROOT))
)
def test_a_pages_examples_run(page, small, tmp_path, monkeypatch):
    for folder in ("samples", "tests"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    monkeypatch.chdir(tmp_path)
    pairs = tuple(zip(small.keys, small.values, strict=True))
    torch.save(pairs, "cache.pt")
    np.savez("arrays.npz", *(x.float() for pair in pairs for x in pair))
    real(8, 1024, 128).numpy().tofile("keys.f32")
    names = {}
    for example in examples(page):
        if isinstance(example, str):
            exec(example, names)
        elif ONLY_PARSED.search(" ".join(example)):
            assert parse(example).params
        else:
            assert cli.main(example) == 0, example


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_a_file_and_a_heading(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall("^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
