"""`kvcodec store`, and the golden store that pins the format of keys and entries."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import time

import pytest
from support.caches import ROOT, assert_same
from support.stores import IDS, files, flip, head, opened

import kvcodec

GOLDEN = ROOT / "tests/data/golden/store_v1"


@pytest.fixture
def folder(tmp_path, small):
    with opened(tmp_path) as store:
        store.put(IDS, small)
    return tmp_path


def test_stats(folder, small, run_store, monkeypatch):
    held = json.loads(run_store("stats", folder.as_uri(), "--json"))
    assert (held["entries"], held["tokens"], held["raw_size"]) == (8, 256, small.nbytes)
    assert 0 < held["size"] - sum(path.stat().st_size for path in files(folder)) < 8 * 4300
    monkeypatch.setenv("KVCODEC_STORE", str(folder))
    assert "8 entries, 256 tokens" in run_store("stats")


def test_verify_names_what_prune_then_removes(folder, run_store):
    assert "ok, 8 entries" in run_store("verify", folder)
    bad = files(folder)[6]
    flip(bad)
    printed = run_store("verify", folder, status=1)
    assert bad.stem in printed and "1 of 8 entries failed" in printed
    assert "would remove 1 entry" in run_store("prune", folder, "--damaged", "--dry-run")
    assert bad.exists()
    run_store("prune", folder, "--damaged")
    assert "ok, 7 entries" in run_store("verify", folder)


def test_prune_takes_tails_and_old_entries_and_nothing_else(folder, run_store):
    run_store(
        "prune", folder, "--max-bytes", sum(p.stat().st_size + 4300 for p in files(folder)[:5])
    )
    assert opened(folder).lookup(IDS) == 160
    os.utime(files(folder)[-1], (0, time.time() - 3 * 86400))
    assert "removed 1 entry" in run_store("prune", folder, "--older-than", "2d")
    (folder / "entries/notes.txt").write_text("not an entry")
    run_store("prune", folder, "--max-bytes", "0")
    assert [path.name for path in files(folder)] == ["notes.txt"]
    assert "0 entries" in run_store("stats", folder)


def test_refusals(folder, run_store):
    assert "say what to remove" in run_store("prune", folder, status=2)
    assert "such as 500MB" in run_store("prune", folder, "--max-bytes", "half", status=1)
    assert "not a store's directory" in run_store("stats", folder / "typo", status=1)
    assert not (folder / "typo").exists()
    assert "lives in the process" in run_store("stats", "memory://", status=1)


def test_looking_needs_no_torch(folder):
    job = f"""if True:
        import sys, kvcodec.cli
        assert kvcodec.PrefixStore(sys.argv[1], "model", chunk_tokens=32).lookup({IDS}) == 256
        assert kvcodec.cli.main(["store", "verify", sys.argv[1]]) == 0
        assert "torch" not in sys.modules"""
    subprocess.run([sys.executable, "-c", job, folder.as_uri()], check=True)


def test_a_store_of_version_1_is_still_found_and_read(tmp_path, sample):
    shutil.copytree(GOLDEN, tmp_path, dirs_exist_ok=True)
    rows = [sample.keys[0][:1, :11], sample.keys[1][:1, :11]]
    with opened(tmp_path, "golden", chunk_tokens=4, shard=(0, 2), lossless=True) as store:
        expected = kvcodec.KVCache(rows, rows, rope=sample.rope)
        assert_same(store.get(IDS[:10], salt=b"tenant"), head(expected, 4))
        rows[1] = rows[1][:, 6:]
        expected = kvcodec.KVCache(rows, rows, rope=sample.rope, start=[0, 6])
        assert_same(store.get(IDS, salt=b"tenant"), expected)


def test_a_key_is_made_as_the_manual_says():
    def sha(data):
        return hashlib.sha256(data).digest()

    method = '"codec": "tkv2", "lane_ch": null, "profile": null, "setting": ["lossless", true]'
    root = f'["kvcodec", {{"int": "0x1"}}, "golden", {{"int": "0x4"}}, {{"dict": {{{method}}}}}]'
    link = sha(sha(root.encode()) + sha(b'{"bytes": "74656e616e74"}'))
    link = sha(b"l" + link + b"".join(i.to_bytes(8, "little") for i in IDS[:4]))
    key = sha(b"c" + link + sha(b'[{"int": "0x0"}, {"int": "0x2"}]'))
    assert (GOLDEN / f"entries/{key.hex()}.kvs").read_bytes()[16:48] == key
