"""Builds the package for aarch64, runs it under qemu, and holds its results against this machine's.

KVCODEC_AARCH64 names a directory that tests/aarch64/install has filled.
"""

import hashlib
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support import portability
from support.caches import INDEX, ROOT, vector

pytestmark = pytest.mark.skipif(
    not os.environ.get("KVCODEC_AARCH64"),
    reason="needs qemu-user, gcc-aarch64-linux-gnu and an aarch64 Python; run `make test-aarch64`",
)
# A profile's products are NumPy's, whose order of summation depends on the processor. This share
# of the values' spread is about a hundred roundings of an f32.
PRODUCT_TOLERANCE = 1e-5


@pytest.fixture(scope="module")
def emulated(tmp_path_factory):
    """The results on aarch64, whose own Python runs setup.py, and so calls the cross compiler."""
    system, work = Path(os.environ["KVCODEC_AARCH64"]).resolve(), tmp_path_factory.mktemp("aarch64")
    interpreter = (system / "usr/bin/python3").resolve(strict=True)

    def python(*arguments, **variables):
        # qemu's default processor has pointer authentication, which is slow to emulate.
        command = ["qemu-aarch64", "-cpu", "neoverse-n1", "-L", system, interpreter, "-s"]
        environment = {"PATH": os.environ["PATH"], "HOME": work, **variables}
        subprocess.run([*command, *arguments], cwd=ROOT, env=environment, check=True)

    shutil.copytree(ROOT / "kvcodec", work / "kvcodec", ignore=shutil.ignore_patterns("*.so"))
    headers = system / "usr/include"
    python(
        *("setup.py", "-q", "build_ext", "--build-lib", work, "--build-temp", work / "objects"),
        CPPFLAGS=f"-I{headers / interpreter.name} -idirafter {headers}",
    )
    # -P keeps the checkout's own kvcodec off the path.
    saved = work / "results.npz"
    python("-P", "-m", "support.portability", saved, PYTHONPATH=f"{work}:{ROOT / 'tests'}")
    with np.load(saved) as results:
        assert results["machine"].tobytes() == b"aarch64"
        return dict(results)


@pytest.fixture(scope="module")
def native():
    return portability.results()


def cases_of(group, results):
    names = [name for name in results if name.startswith(f"{group}/")]
    assert names
    return names


def is_close(a, b):
    return a.shape == b.shape and np.abs(a - b).max() <= PRODUCT_TOLERANCE * b.std()


@pytest.mark.parametrize("group", ["golden", "crate", "encoded", "decoded", "damaged"])
def test_both_processors_give_the_same_bits(group, emulated, native):
    names = cases_of(group, native)
    assert cases_of(group, emulated) == names
    assert [name for name in names if not np.array_equal(emulated[name], native[name])] == []


def test_every_golden_container_was_decoded(emulated):
    for path in portability.GOLDEN.rglob("*.kvc"):
        name = path.relative_to(portability.GOLDEN)
        assert f"golden/{name}" in emulated or f"profiled/{name}" in emulated


@pytest.mark.parametrize("case", INDEX["streams"], ids=lambda case: case["stream"])
def test_tkv1_matches_the_crate_both_ways(case, emulated):
    name = case["stream"]
    assert emulated[f"crate/{name} encoded"].tobytes() == vector(name)
    assert hashlib.sha256(emulated[f"crate/{name} decoded"]).hexdigest() == case["decoded_sha256"]


def test_golden_files_with_a_profile_differ_only_by_rounding(emulated, native):
    names = cases_of("profiled", native)
    assert [name for name in names if not is_close(emulated[name], native[name])] == []


def test_what_a_profile_wrote_on_aarch64_decodes_here(emulated, native):
    data = emulated["profile/encoded"].tobytes()
    here = portability.profiled(data, portability.PROFILE)
    assert is_close(here, emulated["profile/decoded"])
    assert len(data) == pytest.approx(len(native["profile/encoded"]), rel=0.01)
