"""The package as users get it, run outside the checkout and in a fresh clone."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from support import manual
from support.caches import ROOT, SAMPLE

from kvcodec import _c

pytestmark = pytest.mark.install

JOB = """
import sys
import kvcodec
from kvcodec.runtime import cuda
from kvcodec import cli
site, sample = sys.argv[1:]
assert kvcodec.__file__.startswith(site) and kvcodec._c.__file__.startswith(site)
assert str(cuda.source_folder()).startswith(site)
assert cli.main(["compress", sample, "a.kvc"]) == cli.main(["decompress", "a.kvc", "a.npz"]) == 0
assert kvcodec.load("a.npz").tokens == 256
assert cuda.compile_kernels("tkv2/decode.cu", 90, ("PLACES=64",))
"""


def call(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def names_in(folder, pattern):
    return {path.relative_to(folder) for path in folder.glob(pattern)}


def copy_checkout(target, without):
    """Copies what a clone would have, and so nothing that was built."""
    for name in call("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists() and not name.startswith(without):
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, target / name)


def test_the_readme_runs_in_a_clone_after_its_own_install(tmp_path):
    clone, venv, readme = tmp_path / "clone", tmp_path / "venv", ROOT / "README.md"
    copy_checkout(clone, without=("tests/",))
    # The new environment borrows our dependencies. A folder that a .pth file adds is not searched
    # for further .pth files, so our own editable kvcodec stays out of it.
    call(sys.executable, "-m", "venv", "--without-pip", venv)
    (site,) = venv.glob("lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    python = venv / "bin/python"
    in_clone = {"cwd": clone, "env": {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}}

    install = shlex.split(manual.blocks(readme, "sh")[0], comments=True)
    offline = ["--no-deps", "--no-build-isolation", "--ignore-installed"]
    call(python, "-m", *install, *offline, **in_clone)
    extension = call(python, "-c", "from kvcodec import _c; print(_c.__file__)", **in_clone)
    assert Path(extension).is_relative_to(clone)
    for command, shown in manual.sessions(readme):
        program, *arguments = shlex.split(command)
        assert call(venv / "bin" / program, *arguments, **in_clone) == shown
    (example,) = manual.blocks(readme, "python")
    assert call(python, "-c", example, **in_clone) == "3.9 times smaller; 256 tokens found\n"


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_the_main_job_runs_from_an_installed_copy(route, tmp_path, tmp_path_factory):
    source, site = tmp_path / "source", tmp_path / "site"
    copy_checkout(source, without=("tests/", "samples/"))
    if route == "wheel":  # built from the sdist, so that is tested too
        call(sys.executable, "-m", "build", "--no-isolation", cwd=source)
        (package,) = source.glob("dist/*-cp311-abi3-*.whl")
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for step in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Test"]):
            call("git", *step, cwd=source)
        package = f"git+file://{source}"
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation"]
    call(*pip, "--target", site, package)
    for folder, patterns in {
        "gpu": ["*/*.cu", "*/*.cuh", "*/*.h"],
        "": ["py.typed", "**/*.py"],
    }.items():
        ours, installed = ROOT / (folder or "kvcodec"), site / "kvcodec" / folder
        for pattern in patterns:
            assert names_in(installed, pattern) == names_in(ours, pattern) != set()
    # The second route finds the first one's kernel only if it installed the very same sources.
    kernels = tmp_path_factory.getbasetemp() / "installed-kernels"
    environment = os.environ | {"PYTHONPATH": str(site), "KVCODEC_CACHE": str(kernels)}
    call(sys.executable, "-c", JOB, site, SAMPLE, cwd=tmp_path, env=environment)
    assert "ok" in call(site / "bin/kvcodec", "verify", "a.kvc", cwd=tmp_path, env=environment)


def test_nothing_is_bound_to_a_version_of_torch_or_to_cuda(tmp_path):
    """So it goes on working when torch is upgraded, and where there is no toolkit."""
    assert not re.search(rb"libtorch|libc10|libcud|libnvrtc", Path(_c.__file__).read_bytes())
    script = "import sys; sys.modules['cuda'] = None; import kvcodec.cli as c; sys.exit(c.main())"
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PATH": ""}
    command = [sys.executable, "-c", script, "compress", SAMPLE, tmp_path / "a.kvc"]
    assert "ratio" in call(*command, env=environment)
