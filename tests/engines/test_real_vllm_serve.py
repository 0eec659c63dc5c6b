"""What an operator sees of the connector in a real `vllm serve`, and the sample that warms it."""

import importlib.util
import json
import os
import re
import subprocess
import sys

import pytest
from support import offline, s3, servers  # noqa: F401
from support.caches import ROOT
from support.real_vllm import (
    CHUNK,
    FLAGS,
    PYTHIA,
    SMOLLM,
    VARIABLES,
    Served,
    prompt,
    transfer_config,
)
from support.servers import wait_until
from support.stores import files, flip

from kvcodec import cli

if not importlib.util.find_spec("vllm"):
    pytest.skip("no vLLM here; `make test-engines` installs it", allow_module_level=True)

pytestmark = pytest.mark.model
PASSWORD, REPLY = "open-sesame", "kvcodec_explanation"


def ids(seed, length=200):
    return prompt(seed, length)["prompt_token_ids"]


def gist(reply):
    return reply["reason"], reply["tokens"], reply["restored_tokens"]


@pytest.mark.skipif(not servers.PROGRAM, reason=servers.MISSING)
def test_hits_misses_and_a_dead_valkey_show_in_metrics_log_and_explanations(tmp_path):
    with servers.Server(tmp_path / "valkey", requirepass=PASSWORD, maxmemory="200mb") as valkey:
        url, directory = valkey.url.replace("//", f"//:{PASSWORD}@"), (tmp_path / "store").as_uri()
        transfer = transfer_config(tmp_path, {"url": [directory, url]})
        with Served(tmp_path, transfer) as vllm:

            def reaches(value, name, **labels):
                wait_until(lambda: vllm.value(f"kvcodec_{name}", **labels) == value)

            reaches(1, "tier_up", tier=valkey.url)  # before any request
            reaches(200 << 20, "budget_bytes", tier=valkey.url)

            assert gist(vllm.explain(ids(0))[REPLY]) == ("never stored", 0, 0)
            reaches(3 * CHUNK, "stored_tokens_total")  # with no further request
            size = sum(path.stat().st_size for path in files(tmp_path / "store"))
            reaches(size, "written_bytes_total", tier=valkey.url)
            reaches(0, "queued_bytes")
            wait_until(lambda: vllm.value("kvcodec_used_bytes", tier=directory) >= size)
            assert vllm.value("kvcodec_compression_ratio") > 3

            own = vllm.explain(ids(0))[REPLY]
            assert (own["reason"], own["vllm_tokens"]) == ("bypassed", 3 * CHUNK)
            assert gist(vllm.explain(ids(0, 20))[REPLY]) == ("too short", 0, 0)
            assert vllm.explain(ids(1, 20), kv_transfer_params=None) is None

            vllm.forget()
            flip(files(tmp_path / "store")[1])
            files(tmp_path / "store")[-1].unlink()
            assert gist(vllm.explain(ids(0))[REPLY]) == ("hit", 3 * CHUNK, 3 * CHUNK)
            reaches(1, "hits_total", tier=valkey.url)
            reaches(1, "damaged_entries_total", tier=directory)
            reaches(1, "load_seconds_count")
            assert vllm.value("kvcodec_restored_tokens_total") == 3 * CHUNK
            assert vllm.value("kvcodec_restored_tokens_total", tier=directory) == CHUNK
            by_source = "prompt_tokens_cached_by_source_total"
            assert vllm.value(by_source, source="disk") == 2 * CHUNK  # as the look-up saw it

            valkey.kill()
            assert gist(vllm.explain(ids(2))[REPLY]) == ("unreachable", 0, 0)
            reaches(0, "tier_up", tier=valkey.url)
            reaches(2, "misses_total")
            assert vllm.value("kvcodec_errors_total", tier=valkey.url) > 0
            assert vllm.value("kvcodec_errors_total", tier=directory) == 0
            wait_until(lambda: "tier_up[redis]=0" in vllm.log)

            valkey.start()
            vllm.explain(ids(3))
            reaches(1, "tier_up", tier=valkey.url)
            assert PASSWORD not in vllm.scrape()

    assert re.search(r"KV Transfer metrics: .*restored_tokens\[file]=64, ", vllm.log)
    [outage] = [line for line in vllm.log.splitlines() if f"kvcodec: {valkey.url} " in line][:1]
    assert re.search(r"WARNING \d\d-\d\d \d\d:\d\d:\d\d ", outage)
    assert vllm.log.count(outage.partition("kvcodec: ")[2]) == 1
    assert vllm.log.count(f"{valkey.url} answers again") == 1


def test_two_ranks_under_a_multi_connector_count_a_prompt_once(tmp_path):
    child, store = transfer_config(tmp_path), tmp_path / "store"
    other = child | {"kv_connector_extra_config": {"url": "memory://", "chunk_tokens": 4 * CHUNK}}
    transfer = {"kv_connector": "MultiConnector", "kv_role": "kv_both"}
    transfer |= {"kv_load_failure_policy": "recompute"}
    transfer |= {"kv_connector_extra_config": {"connectors": [child, other]}}
    with Served(tmp_path, transfer, "--tensor-parallel-size=2", model=PYTHIA) as vllm:
        replies = vllm.explain(ids(0))
        assert [reply["reason"] for reply in replies.values()] == ["never stored", "too short"]
        wait_until(lambda: vllm.value("kvcodec_stored_tokens_total") == 3 * CHUNK)
        wait_until(lambda: len(files(store)) == 6)
        size = sum(path.stat().st_size for path in files(store))
        wait_until(lambda: vllm.value("kvcodec_stored_bytes_total") == size)
        wait_until(
            lambda: size <= vllm.value("kvcodec_used_bytes", tier=store.as_uri()) < 1.1 * size
        )

        vllm.forget()
        flip(next(path for path in files(store) if b'"start":128' in path.read_bytes()[:4096]))
        assert gist(vllm.explain(ids(0))[REPLY]) == ("damaged", 3 * CHUNK, 2 * CHUNK)
        wait_until(lambda: vllm.value("kvcodec_failed_loads_total") == 1)
        assert vllm.value("kvcodec_restored_tokens_total") == 2 * CHUNK
        assert vllm.value("external_prefix_cache_hits_total") == 3 * CHUNK
        wait_until(lambda: "KV Transfer metrics: KVCodecConnector={" in vllm.log)
    assert len(re.findall(r"WARNING .* kvcodec: entry .* is not served", vllm.log)) == 1
    assert vllm.log.count("is not served") == 1


def test_a_fresh_server_hits_what_the_sample_has_warmed(tmp_path, capsys):
    folder, url = tmp_path / "documents", (tmp_path / "store").as_uri()
    (folder / "deeper").mkdir(parents=True)
    text, before = (ROOT / "samples/prompt.txt").read_text(), "Answer from this text.\n\n"
    (folder / "one.txt").write_text(text[:700])
    (folder / "deeper/two.md").write_text(text[::-1], "utf-16", newline="\r\n")
    (folder / "short.txt").write_text("Hello.")
    (folder / "image.png").write_bytes(b"\x89PNG\0\0\x81")

    def warm(*flags):
        command = [sys.executable, ROOT / "samples/vllm_warm.py", folder, "--store", url, "--json"]
        command += ["--model", SMOLLM, "--options", json.dumps({"chunk_tokens": CHUNK}), *FLAGS]
        command += ["--before", before, "--salt", "tenant", *flags]
        return json.loads(subprocess.check_output(command, env={**VARIABLES, **os.environ}))

    planned = warm("--dry-run")
    assert (planned["documents"], planned["skipped"], planned["cut_short"]) == (3, 1, 1)
    assert not (tmp_path / "store").exists()
    done = warm()
    assert planned.items() <= done.items()
    assert (done["stored"], done["too_short"], done["missing"]) == (2, 1, 0)
    assert done["bytes_stored"] == sum(path.stat().st_size for path in files(tmp_path / "store"))

    with Served(tmp_path, transfer_config(tmp_path, {"chunk_tokens": CHUNK})) as vllm:
        for document in (text[:700], text[::-1][:500]):
            asked = f"{before}{document}\n\nQuestion: why?"
            reply = vllm.explain(asked, cache_salt="tenant")[REPLY]
            assert reply["restored_tokens"] >= 2 * CHUNK
        assert gist(vllm.explain(asked)[REPLY]) == ("never stored", 0, 0)
    warmed = done["bytes_stored"]

    assert cli.main(["store", "list", url]) == 0 and SMOLLM in capsys.readouterr().out
    before_removal = sum(path.stat().st_size for path in files(tmp_path / "store"))
    assert cli.main(["store", "remove", url, "--salt", "tenant"]) == 0
    left = sum(path.stat().st_size for path in files(tmp_path / "store"))
    assert 0 < left <= before_removal - warmed


@pytest.mark.skipif(not s3.PROGRAM, reason=s3.MISSING)
def test_a_bucket_outlives_its_engine(tmp_path):
    text = (ROOT / "samples/prompt.txt").read_text()[:700]
    with s3.Seaweed(tmp_path / "seaweed") as seaweed:
        setting = {"url": ["memory://", seaweed.url("kv")], "timeout": 20}
        bucket = seaweed.client("kv")
        with Served(tmp_path, transfer_config(tmp_path, setting)) as vllm:
            assert gist(vllm.explain(text)[REPLY]) == ("never stored", 0, 0)
            wait_until(lambda: len(bucket.list("entries").collect()) == 2)
        with Served(tmp_path, transfer_config(tmp_path, setting)) as vllm:
            assert vllm.explain(text)[REPLY]["restored_tokens"] == 2 * CHUNK
