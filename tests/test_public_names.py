"""The names in docs/compatibility.md exist, and released calls still take their arguments."""

import ast
import importlib.util
import inspect
import pkgutil
import re
import subprocess
import sys

import pytest
import typer
from support.caches import ROOT

from kvcodec import cli

ROWS = re.findall(
    r"^\| `(kvcodec[\w.]*)` \|(.*)", (ROOT / "docs/compatibility.md").read_text(), re.M
)
PUBLIC = {module: re.findall(r"`(\w+)`", names) for module, names in ROWS}
# These modules import their engine, which only `make test-engines` installs.
NEED_AN_ENGINE = {"kvcodec.integrations.vllm", "kvcodec.integrations.lmcache.plugin"}
RELEASED = [
    line
    for path in sorted(ROOT.glob("tests/data/released/*.txt"))
    for line in path.read_text().splitlines()
]
CALLS = [line for line in RELEASED if line.startswith("kvcodec.")]
COMMANDS = [line for line in RELEASED if line.startswith("kvcodec ")]


def test_the_lists_were_read():
    assert {"kvcodec", *NEED_AN_ENGINE} <= PUBLIC.keys() and CALLS and COMMANDS


@pytest.mark.parametrize("name", sorted(PUBLIC.keys() - NEED_AN_ENGINE))
def test_a_module_exports_the_listed_names(name):
    module = importlib.import_module(name)
    assert [each for each in PUBLIC[name] if not hasattr(module, each)] == []
    if hasattr(module, "__path__") or hasattr(module, "__all__"):
        assert sorted(module.__all__) == sorted(PUBLIC[name])


@pytest.mark.parametrize("name", sorted(NEED_AN_ENGINE))
def test_an_engines_module_has_the_listed_names(name):
    source = importlib.util.find_spec(name).loader.get_source(name)
    assert all(re.search(rf"(class|import) {each}\b", source) for each in PUBLIC[name])


def test_a_bare_import_reaches_the_rope_search():
    script = "import kvcodec; kvcodec.rope_search.find_rope"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call.partition("(")[0])
def test_a_released_call_takes_its_arguments(call):
    name, _, parameters = call.partition("(")
    released = ast.parse(f"def call({parameters}: ...").body[0].args
    positional = [each.arg for each in released.args]
    keywords = {each.arg: each.arg for each in released.kwonlyargs}
    signature = inspect.signature(pkgutil.resolve_name(name))

    # Each argument's value is its own name, so both ways of passing must bind alike.
    by_position = signature.bind(*positional, **keywords)
    assert by_position == signature.bind(**{each: each for each in positional}, **keywords)

    required = positional[: len(positional) - len(released.defaults)]
    defaults = zip(keywords, released.kw_defaults, strict=True)
    signature.bind(*required, **{each: each for each, default in defaults if default is None})


@pytest.mark.parametrize("line", COMMANDS, ids=lambda line: line.partition(" -")[0])
def test_a_released_command_takes_its_flags(line):
    command, flags = typer.main.get_command(cli.app), set()
    for word in line.split()[1:]:
        if word.startswith("-"):
            flags.add(word)
        else:
            command = command.commands[word]
    assert flags <= {flag for each in command.params for flag in each.opts + each.secondary_opts}
