"""The order in which the package's parts import each other, and the layout of the tests."""

import ast
import subprocess
import sys

import pytest
from support.caches import ROOT

PACKAGE = ROOT / "kvcodec"
# A part imports only from those before it. docs/architecture.md says what each is for.
ORDER = [
    *("errors", "runtime", "rope", "layout", "cache", "container", "coding", "tkv2", "tkv1"),
    *("mixing", "profile", "codec", "rope_search", "files", "store", "attention", "integrations"),
    *("evaluation", "calibration", "bench", "cli"),
]
LOOSE_FILES = {"__init__", "__main__", "errors", "cache", "layout", "rope_search"}
# Both import on demand: the released name `kvcodec.profile.calibrate`, and the loader for a path
# that is given as `profile=`.
LAZY_IMPORTS = {("profile/__init__.py", "calibration"), ("coding/profile_argument.py", "profile")}


def imported_modules(path):
    """Every module or name that a file imports, also in functions and for type checkers."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def imported_parts(path):
    names = (name.split(".") for name in imported_modules(path))
    return {name[1] for name in names if name[0] == "kvcodec" and len(name) > 1}


def test_every_part_has_its_place_in_the_order():
    assert {path.stem for path in PACKAGE.glob("*.py")} == LOOSE_FILES
    folders = {path.parent.name for path in PACKAGE.glob("*/*.py")}
    assert folders | LOOSE_FILES == {*ORDER, "__init__", "__main__"}


@pytest.mark.parametrize("part", ORDER)
def test_a_part_imports_only_from_those_before_it(part):
    allowed = {*ORDER[: ORDER.index(part) + 1], "__version__"}
    if part == "runtime":
        allowed.add("_c")
    files = [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/**/*.py")]
    beyond = {
        (str(path.relative_to(PACKAGE)), other)
        for path in files
        for other in imported_parts(path) - allowed
    }
    assert files and beyond <= LAZY_IMPORTS


def test_no_test_file_is_imported():
    for path in [*ROOT.glob("tests/**/*.py"), *ROOT.glob("benchmarks/*.py")]:
        for name in imported_modules(path):
            assert not any(step.startswith("test_") for step in name.split(".")), path


def test_running_a_profile_loads_no_calibration_transformers_or_attention():
    script = """
import sys, kvcodec
profile = kvcodec.Profile.load("profile.safetensors")
cache = kvcodec.load("cache.kvc", profile=profile)
kvcodec.decompress(kvcodec.compress(cache, profile=profile), profile=profile)
print(*sys.modules)
"""
    golden = ROOT / "tests/data/golden/profile_v1"
    loaded = subprocess.check_output([sys.executable, "-c", script], cwd=golden, text=True).split()
    assert "kvcodec.profile" in loaded
    unwanted = ("calibration", "evaluation", "attention", "integrations")
    assert not {"transformers", *(f"kvcodec.{part}" for part in unwanted)} & set(loaded)
