"""`-r`, over trees that hold more than caches."""

import json
import os
import stat
from pathlib import Path

import numpy as np
import pytest
from support.caches import real
from support.profiles import random_profile

import kvcodec
from kvcodec import files

X = real(2, 8, 16).numpy()
CACHES = ["a.npy", "-.npy", ".hidden/b.npy", "x/y/a.npy", "x/\x1b[2J\n $(*)\udcff.npy"]


def write_cache(path, scale=1):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with Path(path).open("wb") as file:
        np.save(file, scale * X)


def contents(folder):
    """The bytes of every regular file under the folder."""
    paths = (path for path in Path(folder).rglob("*") if stat.S_ISREG(path.lstat().st_mode))
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


@pytest.fixture(autouse=True)
def _tree(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for scale, name in enumerate(CACHES, 1):
        write_cache(f"tree/{name}", scale)


@pytest.fixture
def clutter():
    """Adds ten things that are no caches of the tree."""
    write_cache("elsewhere/c.npy")
    for name, target in {"loop": "..", "self": "self", "away": "../../elsewhere"}.items():
        Path("tree/x", name).symlink_to(target)
    Path("tree/link.npy").symlink_to("../elsewhere/c.npy")
    os.mkfifo("tree/pipe.kvc")
    Path("tree/empty.npy").touch()
    Path("tree/notes.json").write_text('{"text":{"is": "a brace where safetensors has one"}}')
    Path("tree/old.gz").write_bytes(b"\x1f\x8b")
    write_cache("tree/x/y/z/.kvcodec-0123.partial")
    random_profile(kvcodec.KVCache([X])).save("tree/profile.safetensors")


def test_a_tree_is_compressed_in_place_and_comes_back(run_cli, clutter):
    before = contents(".")
    said = run_cli("compress", "-r", "--rm", "--lossless", "tree")
    assert "found 5 inputs, and passed over 10 links or other files" in said
    assert said.replace("\n", "").isprintable()
    changed = {f"tree/{name}{end}" for name in CACHES for end in ("", ".kvc")}
    assert contents(".").keys() ^ before.keys() == changed
    assert "found 0 inputs" in run_cli("compress", "-r", "--rm", "--lossless", "tree")
    assert run_cli("decompress", "-rq", "--rm", "tree") == ""
    assert contents(".") == before


@pytest.mark.parametrize("packed", ["out", "out/", "tree/out", "tree/x", "tree/../out"])
def test_an_output_folder_mirrors_the_tree_even_from_inside_it(run_cli, packed):
    before = contents("tree")
    for _ in range(2):
        run_cli("compress", "-rf", "--lossless", "tree/", "-o", packed)
    assert {name for name in contents(packed) if name.endswith(".kvc")} == {
        f"{name}.kvc" for name in CACHES
    }
    run_cli("decompress", "-r", packed, "-o", "back")
    assert contents("back") == before


def test_a_mirror_is_as_private_as_the_tree(run_cli):
    modes = {"": 0o750, "x": 0o700, "x/y": 0o755}
    for name, mode in modes.items():
        Path("tree", name).chmod(mode)
    umask = os.umask(0o022)
    try:
        run_cli("compress", "-r", "tree", "-o", "out")
    finally:
        os.umask(umask)
    assert {name: stat.S_IMODE(Path("out", name).stat().st_mode) for name in modes} == modes


def test_every_path_is_an_input_and_each_file_is_taken_once(run_cli):
    write_cache("other/c.npy")
    write_cache("d.npy")
    before = contents(".")
    run_cli("compress", "-r", "tree/x", "d.npy", "tree/a.npy", "./tree", "other")
    assert contents(".").keys() - before.keys() == {f"{name}.kvc" for name in before}


def test_a_file_that_fails_is_kept_and_stops_no_other(run_cli):
    Path("tree/cut.npy").write_bytes(Path("tree/a.npy").read_bytes()[:-1])
    Path("tree/a.npy.kvc").write_bytes(b"precious")
    errors = run_cli("compress", "-rq", "--rm", "--lossless", "tree", status=1).splitlines()
    assert len(errors) == 2 and "a.npy.kvc exists" in errors[0] and "cut.npy" in errors[1]
    assert contents("tree").keys() == {"a.npy", "cut.npy", *(f"{name}.kvc" for name in CACHES)}
    assert Path("tree/a.npy.kvc").read_bytes() == b"precious"


def test_a_folder_that_cannot_be_listed_is_an_error(run_cli, monkeypatch):
    scandir = os.scandir
    monkeypatch.setattr(
        os, "scandir", lambda path: scandir("/" * 5000 if path == "tree/x" else path)
    )
    assert "cannot read tree/x: " in run_cli("compress", "-rq", "tree", status=1)
    assert "cannot read tree/x: " in run_cli("verify", "-rq", "tree", status=1)
    assert Path("tree/a.npy.kvc").exists()


def test_inputs_that_would_share_an_output_are_all_kept(run_cli):
    write_cache("other/x/y/a.npy")
    said = run_cli("compress", "-rfq", "--rm", "tree", "other", "-o", "out", status=1)
    assert "2 inputs would be written" in said
    assert contents("tree").keys() == contents("other").keys() == {"x/y/a.npy"}


def test_so_is_one_whose_output_turns_out_to_be_an_earlier_one(run_cli, monkeypatch):
    """The link does what a disk that ignores letter case would do."""
    write_cache("cased/A.npy", 2)
    write_cache("cased/a.npy")
    first, compress_file = Path("cased/A.npy").read_bytes(), files.compress_file

    def compress_and_link(*paths, **options):
        Path("cased/a.npy.kvc").symlink_to("A.npy.kvc")
        return compress_file(*paths, **options)

    monkeypatch.setattr(files, "compress_file", compress_and_link)
    said = run_cli("compress", "-rf", "--rm", "--lossless", "cased", status=1)
    assert "from another input" in said
    run_cli("decompress", "cased/A.npy.kvc")
    assert Path("cased/A.npy").read_bytes() == first and Path("cased/a.npy").exists()


def test_the_models_own_files_are_passed_over(run_cli):
    Path("tree/config.json").write_text('{"model_type": "llama"}')
    kvcodec.save(kvcodec.KVCache([X]), "tree/model.safetensors")
    run_cli("compress", "-r", "tree", "--model", "tree")
    assert Path("tree/a.npy.kvc").exists() and not Path("tree/model.safetensors.kvc").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["tree"], "-r takes"),
        (["-r", ""], "cannot read"),
        (["-r", "tree", "-o", "all.kvc"], "need a folder"),
        (["-rf", "tree/x/y", "-o", "tree/a.npy"], "need a folder"),
        (["-r", "tree/x/y", "-o", "no/where"], "cannot make no/where"),
        (["-r", "tree", "-"], "has no name"),
    ],
)
def test_refusals(run_cli, arguments, cause):
    before = sorted(Path().rglob("*"))
    assert cause in run_cli("compress", *arguments, status=1)
    assert sorted(Path().rglob("*")) == before


def test_verify_and_info_take_kvc_files_and_profiles(run_cli, clutter):
    kvcodec.save(kvcodec.KVCache([X]), "tree/cache.safetensors")
    run_cli("compress", "-r", "tree/x")
    wanted = ["tree/profile.safetensors", *(f"tree/{name}.kvc" for name in CACHES[:2:-1])]
    described = map(json.loads, run_cli("info", "-rq", "--json", "tree").splitlines())
    assert [each["file"] for each in described] == wanted
    assert "file      tree/x/y/a.npy.kvc\n" in run_cli("info", "-r", "tree/x/y")
    assert run_cli("verify", "-r", "tree").count(": ok") == 3
    for name in wanted:
        data = Path(name).read_bytes()
        Path(name).write_bytes(b"?" + data[1:] if name.endswith(".kvc") else data[:-1])
    assert run_cli("verify", "-rq", "tree", status=1).count("\n") == 3
