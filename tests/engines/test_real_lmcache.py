"""The serde in LMCache's real storage manager and server."""

import contextlib
import json
import runpy
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from types import SimpleNamespace

import pytest
import torch
from support import offline
from support.caches import ROOT, rms, same_bits

pytest.importorskip("lmcache", reason="no LMCache here; `make test-engines` installs it")
pytestmark = pytest.mark.model

lm = SimpleNamespace(**runpy.run_path(str(ROOT / "samples/lmcache_serde.py")))
CHUNK, KEY = lm.sample_chunk(), lm.key_of(0)
LOSSY = {"type": "kvcodec", "model": lm.MODEL}
LOSSLESS = {"type": "kvcodec", "lossless": True}
MAX_ERROR = 0.042  # at 4 bits a value, of which this chunk's small rows take about 0.05 bits


def relative_error(back):
    return rms(back, CHUNK) / rms(CHUNK, CHUNK * 0)


def stored_file(adapter, directory):
    lm.store(adapter, KEY, CHUNK)
    [path] = directory.iterdir()
    return path


@contextlib.contextmanager
def running(command, is_up):
    """Runs a server, and yields the first true result of `is_up`, which has two minutes."""
    with subprocess.Popen(command) as process:
        try:
            for _ in range(1200):
                assert process.poll() is None
                with contextlib.suppress(OSError):
                    if answer := is_up():
                        break
                time.sleep(0.1)
            else:
                raise TimeoutError
            yield answer
        finally:
            process.terminate()


@pytest.mark.parametrize("kind", ["fs", "fs_native"])
def test_lmcaches_own_adapters_store_a_quarter_and_hit_after_a_restart(tmp_path, kind):
    adapter = lm.stock_files(tmp_path, LOSSY) | {"type": kind}
    assert stored_file(adapter, tmp_path).stat().st_size * 4 == CHUNK.nbytes
    assert 0 < relative_error(lm.load(adapter, KEY, CHUNK)) < MAX_ERROR
    assert lm.load(adapter, lm.key_of(1), CHUNK) is None


@pytest.mark.skipif(not shutil.which("redis-server"), reason="no redis-server")
def test_redis_holds_a_quarter(tmp_path):
    import redis

    port = offline.free_port()
    command = ["redis-server", "--bind", "127.0.0.1", "--port", port, "--dir", tmp_path]
    adapter = {"type": "resp", "host": "127.0.0.1", "port": int(port), "serde": LOSSY}
    with running(command, lambda: not socket.create_connection(("127.0.0.1", port)).close()):
        lm.store(adapter, KEY, CHUNK)
        with redis.Redis("127.0.0.1", port) as client:
            assert [client.strlen(key) * 4 for key in client.scan_iter()] == [CHUNK.nbytes]
        assert 0 < relative_error(lm.load(adapter, KEY, CHUNK)) < MAX_ERROR


def test_lossless_objects_hit_with_our_adapter_but_not_with_lmcaches(tmp_path):
    adapter = lm.files_of_any_size(tmp_path, LOSSLESS)
    assert stored_file(adapter, tmp_path).stat().st_size < CHUNK.nbytes / 1.5
    assert same_bits(lm.load(adapter, KEY, CHUNK), CHUNK)
    # Once this fails, LMCache has been mended, and FileAdapter can go.
    assert lm.load(lm.stock_files(tmp_path, adapter["serde"]), KEY, CHUNK) is None


def test_an_object_of_several_groups(tmp_path):
    groups = [CHUNK[:, :4].contiguous(), torch.randint(0, 256, (2, 3, 256, 40), dtype=torch.uint8)]
    layout = lm.api.MemoryLayoutDesc([g.shape for g in groups], [g.dtype for g in groups])
    adapter = lm.files_of_any_size(tmp_path, LOSSLESS)
    with lm.storage(adapter) as manager:
        reserved = manager.reserve_write([KEY], layout)[KEY]
        for index, group in enumerate(groups):
            reserved.get_tensor(index).copy_(group)
        manager.finish_write([KEY], {KEY: reserved.get_l1_manager()})
        lm.stored_bytes(manager)
    with lm.storage(adapter) as manager:
        assert lm.prefetch(manager, KEY, layout)
        with manager.read_prefetched_results([KEY]) as [found]:
            assert all(same_bits(found.get_tensor(i), group) for i, group in enumerate(groups))


@pytest.mark.parametrize("harm", ["flip", "cut", "rename"])
def test_a_damaged_or_misplaced_object_is_a_miss(tmp_path, harm):
    adapter, key = lm.files_of_any_size(tmp_path, LOSSY | {"error": 0.07}), KEY
    path = stored_file(adapter, tmp_path)
    assert relative_error(lm.load(adapter, key, CHUNK)) < MAX_ERROR
    data = bytearray(path.read_bytes())
    if harm == "rename":
        key = lm.key_of(1)
        path = path.with_name(path.name.replace(KEY.chunk_hash.hex(), key.chunk_hash.hex()))
    elif harm == "flip":
        data[len(data) // 2] ^= 1
    else:
        del data[-1]
    path.write_bytes(data)
    assert lm.load(adapter, key, CHUNK) is None


def test_without_a_serde_a_short_file_is_still_a_miss(tmp_path):
    adapter = lm.files_of_any_size(tmp_path, None)
    path = stored_file(adapter, tmp_path)
    path.write_bytes(path.read_bytes()[:-2])
    assert lm.load(adapter, KEY, CHUNK) is None


def test_the_server_starts_with_the_serde(tmp_path):
    http = offline.free_port()
    command = [
        *(sys.executable, "-m", "kvcodec.integrations.lmcache", "server"),
        *("--host", "127.0.0.1", "--port", offline.free_port()),
        *("--http-host", "127.0.0.1", "--http-port", http, "--disable-observability"),
        *("--l1-size-gb", "0.125", "--no-l1-use-lazy", "--eviction-policy", "LRU"),
        *("--l2-adapter", json.dumps(lm.stock_files(tmp_path, LOSSY))),
    ]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with running(command, lambda: direct.open(f"http://127.0.0.1:{http}/status").read()) as status:
        assert b'"serde_wrapped":true' in status
