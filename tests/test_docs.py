"""The manual's examples run and print what it shows, its messages are real, and its links work."""

import ast
import os
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest
import torch
import typer
from support import manual
from support.caches import ROOT, real

from kvcodec import cli

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"
# A Python block that starts with a file's name is a script, which a console block runs.
SCRIPT = re.compile(r"# (\w+\.py)\n")
MESSAGES = re.findall(r"^\| `(.*?)` \|", (ROOT / "docs/errors.md").read_text(), re.MULTILINE)
# Commands with these words need minutes, or a server. Other tests run their like.
ONLY_PARSED = re.compile("calibrate|eval|--profile|redis://")


def examples(page):
    """Python blocks, and the argument lists of kvcodec commands, in their order."""
    for language, text in re.findall(r"```(python|sh)\n(.*?)```", page.read_text(), re.DOTALL):
        if language == "python":
            if not SCRIPT.match(text):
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


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=pytest.mark.model if page == TUTORIAL else ())
        for page in PAGES
        if manual.sessions(page)
    ],
)
def test_commands_print_what_a_page_shows(page, tmp_path):
    """Each command is a process of its own, so the tutorial's hit comes after a real restart."""
    for folder in ("samples", "tests"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    for text in manual.blocks(page, "python"):
        if script := SCRIPT.match(text):
            (tmp_path / script[1]).write_text(text)
    programs = {"kvcodec": [sys.executable, "-m", "kvcodec"], "python": [sys.executable]}
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    for command, shown in manual.sessions(page):
        program, *arguments = shlex.split(command)
        output = subprocess.check_output(
            [*programs[program], *arguments], cwd=tmp_path, env=environment, text=True
        )
        assert manual.is_shown(output, shown), f"{command} printed:\n{output}"


def texts_in_the_source():
    """Every string in the package, with "…" for each value that is formatted into it."""
    texts = []
    for path in ROOT.glob("kvcodec/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.JoinedStr):
                parts = (p.value if isinstance(p, ast.Constant) else "…" for p in node.values)
                texts.append(re.sub("…+", "…", "".join(parts)))
            elif isinstance(node, ast.Call | ast.Return):  # which leaves out docstrings
                strings = (n.value for n in ast.walk(node) if isinstance(n, ast.Constant))
                texts += [s.replace("%s", "…") for s in strings if isinstance(s, str)]
    return texts


def test_the_quoted_messages_are_the_products():
    texts = texts_in_the_source()
    assert MESSAGES
    assert [quote for quote in MESSAGES if not any(quote in text for text in texts)] == []
