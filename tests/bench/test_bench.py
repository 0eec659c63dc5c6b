"""`kvcodec bench` on a tiny cache, and the checks that it makes before it times anything."""

import json

import pytest
from support.caches import SAMPLE

import kvcodec
from kvcodec.bench.workload import grown, require_sound
from kvcodec.cli import main

TINY = ["bench", str(SAMPLE), "--layers", "1", "--tokens", "40"]


def test_bench_runs(device, capsys):
    status = main([*TINY, "--device", device, "--json"])
    out, err = capsys.readouterr()
    assert (status, err) == (0, "")
    results = json.loads(out)
    assert {result["values"] for result in results} == {2 * 8 * 40 * 128}
    assert any("pinned" in result["name"] for result in results) == (device == "cuda")


def test_the_table_has_one_heading_and_only_the_chosen_codec(capsys):
    assert main([*TINY, "--device", "cpu", "--codec", "tkv1"]) == 0
    heading, *rows = capsys.readouterr().out.splitlines()
    assert heading.startswith("CPU")
    assert [row.split()[0] for row in rows] == ["zstd"] * 2 + ["tkv1"] * 4


def test_a_result_with_too_large_an_error_is_not_timed(small):
    cache = grown(small, layers=1, tokens=40, device="cpu")
    require_sound(cache, kvcodec.compress(cache))
    with pytest.raises(kvcodec.KVCodecError, match="nothing was timed"):
        require_sound(cache, kvcodec.compress(cache, error=0.2))
