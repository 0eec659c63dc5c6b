"""The labels of entries, and `kvcodec store list` and `remove`, which go by them."""

import contextlib
import hashlib
import json
import os
import shutil
import struct
import threading
import time
from datetime import UTC, datetime
from unittest import mock

import pytest
import xxhash
from support import servers
from support.caches import ROOT, assert_same
from support.stores import IDS, files, head, opened

import kvcodec
from kvcodec import cli
from kvcodec.store import TenantSalt, catalogue, upkeep
from kvcodec.store.keys import label

GOLDEN = ROOT / "tests/data/golden"
PROFILE = GOLDEN / "profile_v1/profile.safetensors"


@pytest.fixture
def run_json(capsys):
    def call(*arguments, status=0):
        assert cli.main(["store", *map(str, arguments), "--json"]) == status
        return json.loads(capsys.readouterr().out)

    return call


def fill(url, small, namespace="model", salt=None, tokens=64, **options):
    with opened(url, namespace, **options) as store:
        store.put(IDS[:tokens], head(small, tokens), salt=salt)


def hit(url, namespace="model", salt=None, **options):
    with opened(url, namespace, **options) as store:
        return store.lookup(IDS, salt=salt)


def add_old_entries(place):
    for path in files(GOLDEN / "store_v1"):
        place.write(bytes.fromhex(path.stem), path.read_bytes())
    return len(files(GOLDEN / "store_v1"))


def test_list_shows_each_model_and_setting(place, small, run_json, run_store, monkeypatch):
    monkeypatch.setattr(upkeep, "HEADER_BATCH", 3)
    fill(place.url, small, "a", tokens=96)
    fill(place.url, small, "a", salt="tenant")
    fill(place.url, small, "a", lossless=True)
    fill(place.url, small, {"weights": 1}, model_name="b\x1b[2J", tokens=32, bits=6, mix=True)
    old = add_old_entries(place)
    listed = run_json("list", place.url)
    assert {(g["state"], g["model"], g["setting"]): g["entries"] for g in listed["groups"]} == {
        ("labelled", "a", "error=0.07, chunk_tokens=32"): 5,
        ("labelled", "a", "lossless, chunk_tokens=32"): 2,
        ("labelled", "b\x1b[2J", "bits=6.0, mix, chunk_tokens=32"): 1,
        ("unlabelled", None, None): old,
    }
    size = sum(map(len, place.contents().values()))
    assert listed["entries"] == 8 + old and size <= listed["bytes"] < 1.3 * size
    for group in listed["groups"]:
        assert abs(datetime.fromisoformat(group["last_use"]) - datetime.now(UTC)).seconds < 60
    printed = run_store("list", place.url)
    assert "(unlabelled)" in printed and "b\\x1b[2J" in printed and "\x1b" not in printed
    assert run_json("list", place.url, "--salt", "tenant")["entries"] == 2


def test_remove_takes_one_tenant_and_nothing_else(place, small, run_json, run_store):
    for namespace in "ab":
        for salt in ("tenant 7", "tenant 70", None):
            fill(place.url, small, namespace, salt)
    fill(place.url, small, "a", TenantSalt(["tenant 7", "adapter"], "tenant 7"))
    old, before = add_old_entries(place), place.contents()
    assert "would remove 6 entries" in run_store(
        "remove", place.url, "--salt", "tenant 7", "--dry-run"
    )
    assert place.contents() == before
    removal = run_json("remove", place.url, "--salt", "tenant 7")
    assert (removal["removed"]["entries"], removal["kept"]["entries"]) == (6, 8 + old)
    assert removal["undecided"]["unlabelled"] == old and len(place.contents()) == 8 + old
    assert not hit(place.url, "a", ["tenant 7", "adapter"])
    for namespace in "ab":
        hits = [hit(place.url, namespace, salt) for salt in ("tenant 7", "tenant 70", None)]
        assert hits == [0, 64, 64]
    assert f"{old} entries without a label" in run_store("remove", place.url, "--salt", "tenant 7")
    assert run_json("remove", place.url, "--unlabelled")["removed"]["entries"] == old
    assert run_json("remove", place.url, "--model", "b")["removed"]["entries"] == 4
    assert (hit(place.url, "a"), hit(place.url, "b")) == (64, 0)


def test_flags_of_different_kinds_must_all_match(tmp_path, small, run_json):
    for namespace in "abc":
        for lossless in (False, True):
            fill(tmp_path, small, namespace, lossless=lossless, model_name="same")
    ids = sorted({group["model_id"] for group in run_json("list", tmp_path)["groups"]})
    assert len(ids) == 3
    run_json("remove", tmp_path, "--model", ids[0], "--model", ids[1], "--setting", "lossless")
    left = [(g["model_id"], g["setting"][:5]) for g in run_json("list", tmp_path)["groups"]]
    assert sorted(left) == [*((each, "error") for each in ids), (ids[2], "lossl")]
    assert not run_json("remove", tmp_path, "--setting", "error=0.0")["removed"]["entries"]
    assert run_json("list", tmp_path, "--setting", "chunk_tokens=32.0, error=.070")["entries"] == 6


def test_remove_by_profile(tmp_path, run_json):
    profile = kvcodec.Profile.load(PROFILE)
    cache = kvcodec.load(GOLDEN / "profile_v1/cache.kvc", profile=profile)
    for named in (profile.hash, PROFILE):
        fill(tmp_path, cache, tokens=16, chunk_tokens=8, profile=profile)
        fill(tmp_path, cache, tokens=8, chunk_tokens=8)
        groups = run_json("list", tmp_path)["groups"]
        assert {each["profile"]: each["entries"] for each in groups} == {profile.hash: 2, None: 1}
        assert run_json("remove", tmp_path, "--profile", named)["removed"]["entries"] == 2
    assert run_json("remove", tmp_path, "--profile", "none")["removed"]["entries"] == 1
    assert kvcodec.store.stored_profile(tmp_path).hash == profile.hash


@pytest.mark.parametrize(
    ("salt", "written"),
    [
        (7, "7"),
        ("7", "7"),
        (b"\xff tenant", "\udcff tenant"),
        ("é -x", "é -x"),
        (("a", {"y": 1, "x": None}), '["a", {"x": null, "y": 1}]'),
        (TenantSalt("x", TenantSalt("y", "z")), "z"),
    ],
    ids=ascii,
)
def test_a_salt_of_any_type_can_be_removed(tmp_path, small, run_json, salt, written):
    fill(tmp_path, small, tokens=32)
    fill(tmp_path, small, salt=salt)
    removal = run_json("remove", tmp_path, "--salt", "null", "--salt", written)
    assert (removal["removed"]["entries"], removal["unmatched_salts"]) == (2, [1])
    assert (hit(tmp_path, salt=salt), hit(tmp_path)) == (0, 32)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_salts_from_files(tmp_path, small, run_store, encoding):
    for salt in ("é", "b", "c", "stays"):
        fill(tmp_path, small, salt=salt)
    (first := tmp_path / "first").write_bytes("é\r\n\r\nsecret typo\r\nb \r\n".encode(encoding))
    (second := tmp_path / "second").write_text("c")
    printed = run_store("remove", tmp_path, "--salt-file", first, "--salt-file", second)
    assert "removed 6 entries" in printed and hit(tmp_path, salt="stays") == 64
    assert "no entry matched salt 2 of 4" in printed and "secret" not in printed


def test_a_second_run_deletes_what_a_killed_one_left(tmp_path, small, run_json):
    fill(tmp_path, small, salt="tenant")
    for number, path in enumerate(files(tmp_path)):
        path.rename(tmp_path / f"kvcodec.outgoing.killed.{number}")
    run_json("remove", tmp_path, "--salt", "tenant", "--dry-run")
    assert len(list(tmp_path.glob("kvcodec.outgoing.*"))) == 2
    run_json("remove", tmp_path, "--salt", "tenant")
    assert not list(tmp_path.glob("kvcodec.outgoing.*"))


@pytest.mark.skipif(not servers.PROGRAM, reason=servers.MISSING)
def test_a_cluster_is_listed_whole_or_not_at_all(tmp_path, small, run_json, run_store, monkeypatch):
    with servers.cluster(tmp_path) as nodes:
        url, (first, second, _) = nodes[0].url, nodes
        fill(url, small, salt="tenant", tokens=256)
        assert run_json("list", url)["entries"] == 8
        for node in nodes:
            node.client.execute_command("ACL SETUSER op on >pw ~kvcodec:* +@read +@write")
        limited = url.replace("//", "//op:pw@")
        assert "+cluster|slots" in run_store("remove", limited, "--salt", "tenant", status=1)
        assert hit(limited, salt="tenant") == 256

        first.cluster("SETSLOT", 0, "MIGRATING", second.cluster("MYID"))
        assert "moving hash slots" in run_store("list", url, status=1)
        first.cluster("SETSLOT", 0, "STABLE")

        def resharding(items, size):
            listed = [next(items)]
            for node in (second, first, nodes[2]):
                node.cluster("SETSLOT", 0, "NODE", second.cluster("MYID"))
            yield [*listed, *items]

        monkeypatch.setattr(catalogue, "batches", resharding)
        assert "moving hash slots" in run_store("remove", url, "--salt", "tenant", status=1)


def test_a_directory_that_cannot_be_entered_is_not_empty(tmp_path, small, run_store, monkeypatch):
    fill(tmp_path, small)
    file = mock.Mock(**{"is_dir.return_value": False, "stat.side_effect": PermissionError})
    file.name = files(tmp_path)[0].name
    monkeypatch.setattr(os, "scandir", lambda _: contextlib.nullcontext([file]))
    assert "cannot use" in run_store("remove", tmp_path, "--model", "model", status=1)


def test_every_kind_of_entry_goes_with_its_salt(tmp_path, small, run_json):
    wrapped = kvcodec.KVCache(
        [small.keys[0][:, :100], small.keys[1][:, 60:100]], rope=small.rope, start=[0, 60]
    )
    with opened(tmp_path) as store:
        store.put(IDS[:100], wrapped, salt=TenantSalt("undeclared", "tenant"))
        wrapped.window, wrapped.states = [None, 41], {"state": small.values[0]}
        store.put_async(IDS[:100], wrapped, salt="tenant").wait()
    (tmp_path / "kvcodec.incoming.killed").write_bytes(files(tmp_path)[0].read_bytes())
    assert run_json("remove", tmp_path, "--salt", "tenant")["removed"]["entries"] > 10
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["kvcodec.ledger"]


def test_an_entry_reveals_neither_salt_nor_tokens_nor_its_fellows(tmp_path, small):
    salt = "the tenant's secret"
    fill(tmp_path, small, salt=salt, tokens=256)
    entries = [path.read_bytes() for path in files(tmp_path)]
    ids = [struct.pack(f"<2{code}", *IDS[:2]) for code in "qiH"]
    for secret in (salt.encode(), label("", salt)[:8], label("", salt).hex()[:16].encode(), *ids):
        assert not any(secret in entry for entry in entries)
    assert len({entry[72:88] for entry in entries}) == 8


def test_a_label_is_made_as_the_manual_says(tmp_path, sample):
    def sha(data):
        return hashlib.sha256(data).digest()

    cache = kvcodec.KVCache([sample.keys[0][:1, :8]], rope=sample.rope)
    shutil.copytree(GOLDEN / "store_v2", tmp_path / "golden")
    options = {"chunk_tokens": 4, "lossless": True, "model_name": "golden/model"}
    with opened(tmp_path / "golden", "golden", **options) as store:
        assert_same(store.get(IDS, salt="tenant"), cache)
    with opened(tmp_path / "new", "golden", **options) as store:
        store.put(IDS[:8], cache, salt="tenant")
    for path in [*files(tmp_path / "golden"), *files(tmp_path / "new")]:
        entry = path.read_bytes()
        key, fields = entry[16:48], entry[72:320]
        assert entry[:8] == b"\x89KVS\2\0\0\0" and entry[320:324] == b"\x89KVC"
        assert entry[64:72] == struct.pack("<Q", xxhash.xxh3_64_intdigest(key + fields))
        assert fields == struct.pack(
            "<16s8s8s16sd?xHI32s152s",
            sha(b"x" + sha(b'"tenant"') + key),
            sha(b'["model", "golden"]'),
            *(b"tkv2", b"lossless", 1.0, False, 0, 4, b"", b"golden/model"),
        )


@pytest.mark.parametrize("name", ["/models/" + "é" * 200, "a\0b\udcff", "x" * 152], ids=len)
def test_any_name_finds_its_own_entries(tmp_path, small, run_json, name):
    fill(tmp_path, small, "a", model_name=name)
    fill(tmp_path, small, "b", model_name="other" + name, tokens=32)
    (shown,) = [g["model"] for g in run_json("list", tmp_path)["groups"] if g["entries"] == 2]
    for text in (name, shown):
        assert run_json("list", tmp_path, "--model", text)["entries"] == 2


def test_entries_whose_labels_cannot_be_read_are_shown_and_kept(place, small, run_json):
    fill(place.url, small, salt="tenant", tokens=160)
    (flipped, data), (later, newer), (short, _), (moved, _), _ = place.contents().items()
    place.write(flipped, data[:80] + bytes([data[80] ^ 1]) + data[81:])
    place.write(later, newer[:4] + b"\3" + newer[5:])
    place.write(short, b"")
    place.write(moved, data)
    groups = run_json("list", place.url)["groups"]
    assert {g["state"]: g["entries"] for g in groups} == {"labelled": 1, "damaged": 3, "unknown": 1}
    undecided = run_json("remove", place.url, "--salt", "tenant")["undecided"]
    assert undecided == {"unlabelled": 0, "damaged": 3, "unknown": 1, "unreadable": 0}
    run_json("remove", place.url, "--salt", "tenant", "--unlabelled")
    assert list(place.contents()) == [later]


def test_remove_fails_if_it_cannot_read_an_entry(tmp_path, small, run_store, monkeypatch):
    fill(tmp_path, small, salt="tenant")
    private, open_file = str(files(tmp_path)[0]), os.open

    def as_another_user(path, *arguments):
        if path == private:
            raise PermissionError
        return open_file(path, *arguments)

    monkeypatch.setattr(os, "open", as_another_user)
    printed = run_store("remove", tmp_path, "--salt", "tenant", status=1)
    assert "removed 1 entry" in printed and "1 entry that could not be read" in printed


def test_listing_does_not_count_as_a_use(new_place, small, run_json):
    place = new_place("server")
    client = place.server.client
    if "valkey_version" not in (info := client.info()) and info["redis_version"] < "7.2":
        pytest.skip("Redis before 7.2 counts every read")
    fill(place.url, small)
    for key in client.scan_iter():
        client.restore(key, 0, client.dump(key), replace=True, idletime=7200)
    for command in ("list", "stats"):
        run_json(command, place.url)
    run_json("copy", place.url, new_place("directory").url)
    with opened(place.url, error=0.2) as store:
        assert store.explain(IDS).reason == "another setting"
    (group,) = run_json("list", place.url)["groups"]
    assert time.time() - datetime.fromisoformat(group["last_use"]).timestamp() > 7100
    with opened(place.url) as store:
        store.explain([0] * 32)  # This leaves the store's connection as it was.
        store.put([0] * 32, head(small, 32))
        store.get(IDS)
    assert max(client.object("idletime", key) for key in client.scan_iter()) < 60


def test_remove_beside_a_running_store(place, small, run_json):
    fill(place.url, small, salt="gone", tokens=256)
    cache, stop, count = head(small, 32), threading.Event(), 0

    def serve():
        nonlocal count
        while not stop.is_set() or count < 3:
            store.put(IDS[:32], cache, salt=count)
            store.flush()
            count += 1

    with opened(place.url) as store:
        (thread := threading.Thread(target=serve)).start()
        try:
            removal = run_json("remove", place.url, "--salt", "gone")
        finally:
            stop.set()
            thread.join()
        assert removal["removed"]["entries"] == 8 and not any(removal["undecided"].values())
        assert all(store.get(IDS, salt=each).tokens == 32 for each in range(count))
        assert not store.stats().errors


def test_an_entry_that_goes_during_a_listing_is_left_out(tmp_path, small, run_json, monkeypatch):
    fill(tmp_path, small)

    def evicting(items, size):
        listed = list(items)
        files(tmp_path)[0].unlink()
        yield listed

    monkeypatch.setattr(catalogue, "batches", evicting)
    assert [(g["state"], g["entries"]) for g in run_json("list", tmp_path)["groups"]] == [
        ("labelled", 1)
    ]


def test_refusals(tmp_path, small, run_store):
    fill(tmp_path, small)
    (empty := tmp_path / "empty").write_text("\n")
    assert "say what to remove" in run_store("remove", tmp_path, status=2)
    for flag in ("--salt", "--model", "--setting", "--profile"):
        assert "cannot be empty" in run_store("remove", tmp_path, flag, "", status=2)
    assert "has no salt" in run_store("remove", tmp_path, "--salt-file", empty, status=1)
    assert "32 hex digits" in run_store("remove", tmp_path, "--profile", "abc", status=1)
    assert "not a store's" in run_store("list", tmp_path / "typo", status=1)
    with pytest.raises(kvcodec.KVCodecError, match="model_name must be text"):
        opened(tmp_path, model_name=7)
    assert hit(tmp_path) == 64
