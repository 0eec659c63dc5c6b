"""What a later kvcodec wrote is a miss or a refusal, and stays as it is."""

import json
import struct

import pytest
from support import servers
from support.caches import assert_same
from support.stores import IDS, files, flip, head, opened

from kvcodec import cli
from kvcodec.container import checksum
from kvcodec.store.entry import HEADER_BYTES


def resealed_entry(entry, kvc):
    checked = entry[16:HEADER_BYTES] + kvc
    return entry[:8] + struct.pack("<Q", checksum(checked)) + checked


def with_kvc_version(entry):
    kvc = entry[HEADER_BYTES:]
    return resealed_entry(entry, kvc[:4] + struct.pack("<I", 77) + kvc[8:])


def with_header(change):
    def changed(entry):
        kvc = entry[HEADER_BYTES:]
        size, pieces = struct.unpack_from("<QQ", kvc, 16)
        header = json.loads(kvc[32 : 32 + size])
        change(header)
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 16)
        index_end = 32 + size + 16 * pieces
        front = struct.pack("<QQ", len(text), pieces) + text + kvc[32 + size : index_end]
        kvc = kvc[:8] + struct.pack("<Q", checksum(front)) + front + kvc[index_end:]
        return resealed_entry(entry, kvc)

    return changed


LATER = {
    "the entry's version": lambda entry: entry[:4] + struct.pack("<I", 3) + entry[8:],
    "a short entry": lambda entry: entry[:4] + struct.pack("<I", 4) + b"all new",
    "the .kvc's version": with_kvc_version,
    "a codec": with_header(lambda header: header.update(codec="tkv9")),
    "a field": with_header(lambda header: header.update(dictionary=1)),
    "a field of the cache": with_header(lambda header: header["cache"].update(colour=8)),
    "a field of the RoPE": with_header(lambda header: header["cache"]["rope"].update(axes=3)),
    "a dtype": with_header(lambda header: header["cache"]["keys"][0].update(dtype="float4")),
}


def require_left_alone(url, small, read, later, capsys):
    """The fourth chunk is a later kvcodec's."""
    with opened(["memory://", url], lossless=True) as store:
        assert_same(store.get(IDS), head(small, 96))
        assert store.put(IDS, small) == 0
    assert store.stats().unknown and not store.stats().damaged
    assert cli.main(["store", "stats", url]) == 0
    assert cli.main(["store", "verify", url]) == 1
    assert cli.main(["store", "prune", url, "--damaged"]) == 0
    printed = "".join(capsys.readouterr())
    assert "1 of 8 entries can only be checked by a newer" in printed and "failed" not in printed
    assert read() == later


@pytest.mark.parametrize("change", LATER)
def test_a_later_entry_in_a_directory_is_left_alone(tmp_path, small, change, capsys):
    with opened(tmp_path, lossless=True) as store:
        store.put(IDS, small)
    path = files(tmp_path)[3]
    path.write_bytes(later := LATER[change](path.read_bytes()))
    require_left_alone(tmp_path.as_uri(), small, path.read_bytes, later, capsys)


@pytest.mark.skipif(not servers.PROGRAM, reason=servers.MISSING)
def test_a_later_entry_on_a_server_is_left_alone(tmp_path, small, capsys):
    with servers.Server(tmp_path / "server") as server:
        with opened([tmp_path, server.url], lossless=True) as store:
            store.put(IDS, small)
        path = files(tmp_path)[3]
        name = f"kvcodec:{path.stem}"
        for change in LATER.values():
            server.client.set(name, later := change(path.read_bytes()))
            require_left_alone(server.url, small, lambda: server.client.get(name), later, capsys)


def test_a_later_entry_hides_no_farther_one_and_outlives_a_damaged_one(tmp_path, small):
    near, far = tmp_path / "near", tmp_path / "far"
    with opened([near, far], lossless=True) as store:
        store.put(IDS, small)
    path, copy = files(near)[3], files(far)[3]
    path.write_bytes(later := with_kvc_version(path.read_bytes()))
    with opened([near, far], lossless=True) as store:
        assert_same(store.get(IDS), small)
        store.flush()
        copy.write_bytes(
            resealed_entry(copy.read_bytes(), files(far)[4].read_bytes()[HEADER_BYTES:])
        )
        assert store.get(IDS).tokens == 96 and not copy.exists()
    assert path.read_bytes() == later


def test_a_directory_with_a_later_ledger_is_only_read(tmp_path, small, capsys, caplog):
    with opened(tmp_path, lossless=True) as store:
        store.put(IDS[:96], head(small, 96))
    flip(files(tmp_path)[2])
    (tmp_path / "kvcodec.ledger").write_bytes(b"KVSLEDG2 and whatever it adds")
    (tmp_path / "kvcodec.incoming").write_bytes(b"its own business")

    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    before = contents()
    with opened(tmp_path, lossless=True, max_bytes=1) as store:
        assert_same(store.get(IDS), head(small, 64))
        store.put(IDS, small)
    assert cli.main(["store", "prune", str(tmp_path), "--max-bytes", "0"]) == 1
    assert "only a newer kvcodec" in capsys.readouterr().err and "newer" in caplog.text
    assert contents() == before
