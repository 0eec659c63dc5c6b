"""Fuzzes the C decoders under ASan and UBSan. KVCODEC_FUZZ_RUNS sets the number of inputs."""

import itertools
import os
import shutil
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.caches import ROOT, pieces_of, real

from kvcodec import KVCache, Rope, compress, tkv1
from kvcodec.runtime.arrays import DTYPE_CODES
from kvcodec.runtime.native import lib
from kvcodec.tkv2.family import decoding_table

FLAGS = ["-O1", "-gline-tables-only", "-fno-sanitize-recover=all", "-ffp-contract=off"]
FLAGS += ["-fno-strict-aliasing", "-Wno-pass-failed", f"-I{ROOT}/native", f"-I{ROOT}/gpu"]


def case(decoder, x, flags, dtype=0, out_dtype=0, table_words=0):
    """Packs the `Case` of decoders.c, which also names the decoders and the flags."""
    heads, tokens, dim = x.shape
    shape = (decoder, heads, dim // 4, flags, dtype, out_dtype, 4, 15)
    return struct.pack("<8B4H", *shape, tokens, tokens // 3, tokens, table_words)


def seeds():
    """Yields valid inputs. `number & 25` varies the flags ROTATED, DECODE_ONLY and PAGED."""
    for flags in (0, 1, 8, 17):  # a full tile of bf16, which has loops of its own
        x, bf16 = real(2, 64, 64), DTYPE_CODES["bfloat16"]
        x[:, 40, ::9] *= 40
        table, piece = pieces_of(compress(KVCache([x.bfloat16()], rope=Rope(1e4))))[1]
        yield case(2, x, flags, bf16, bf16, len(table) // 8) + table + piece
    shapes = [(1, 9, 4), (3, 12, 48), (1, 260, 8), (3, 6, 64)]
    for number, shape in enumerate(shapes * 5):
        x = real(*shape) * 4 ** (torch.arange(shape[2]) % (1 + number % 7))
        x[:, 5] *= 50
        x[-1, 2] *= number % 3 / 100  # zero rows, and small ones
        for decoder, gpu in [(0, False), (0, True), (1, True)]:
            groups = min(4, shape[2] // 2) if gpu and number // 4 % 2 else 1
            stream = tkv1.encode(x, kind="v", step=0.5, gpu=gpu, lane_ch=shape[2] // groups)
            channels_at = 28 + (shape[1] > 127) + (groups > 1)  # the size of the settings
            flags = 4 | 2 * gpu | number & 25
            yield case(decoder, x, flags, 0, number % 5, groups) + stream[channels_at:]
        dtype = list(DTYPE_CODES)[number % 5]
        stored = x.clamp(-400, 400).to(getattr(torch, dtype))
        settings = [{}, {"max_error": 0.01}, {"max_error": 1e-9}, {"lossless": True}]
        for options, interleaved in itertools.product(settings, (False, True)):
            data = compress(KVCache([stored], rope=Rope(1e4, interleaved=interleaved)), **options)
            table, piece = pieces_of(data)[1]
            flags = 2 * ("lossless" in options) | 4 * interleaved | number & 25
            yield case(2, x, flags, number % 5, number // 2 % 5, len(table) // 8) + table + piece
        x = real(*[(2, 40, 32), (4, 33, 112)][number % 2])
        x[0, :, 3] += 200 * (number % 3)  # which makes it store means
        x[-1, 9] /= 50
        basis, piece = pieces_of(
            compress(KVCache([x], rope=Rope(1e4)), mix=True, error=0.3 / (1 + number))
        )[1]
        if number < 6:
            yield case(3, x, 9 * number & 25, 0, number % 5, len(basis) // 8) + basis + piece


@pytest.mark.skipif(not shutil.which("clang"), reason="the fuzzer needs clang")
def test_no_input_makes_a_decoder_leave_its_buffers(tmp_path):
    def compile_file(source):
        out = tmp_path / f"{source.stem}.o"
        sanitizers = "-fsanitize=fuzzer-no-link,address,undefined"
        subprocess.run(
            ["clang", *FLAGS, sanitizers, "-DONLY_DECODERS", "-c", source, "-o", out], check=True
        )
        return out

    with ThreadPoolExecutor() as pool:
        objects = list(
            pool.map(compile_file, [ROOT / "tests/native/decoders.c", *ROOT.glob("native/*.c")])
        )
    link = ["clang", "-fsanitize=fuzzer,address,undefined", *objects, "-o", tmp_path / "fuzzer"]
    subprocess.run(link, check=True)
    (tmp_path / "corpus").mkdir()
    for number, seed in enumerate(seeds()):
        (tmp_path / f"corpus/{number}").write_bytes(seed)
    tables = (tkv1.Batch.prior(), decoding_table(False), decoding_table(True))
    (tmp_path / "constants").write_bytes(b"".join(table.tobytes() for table in tables))
    runs = os.environ.get("KVCODEC_FUZZ_RUNS", "8000")
    # A child inherits this process's peak memory, so limit allocations instead.
    limits = ["-rss_limit_mb=0", "-malloc_limit_mb=256"]
    result = subprocess.run(
        ["./fuzzer", "-seed=1", f"-runs={runs}", *limits, "-print_coverage=1", "corpus"],
        cwd=tmp_path,
        env=os.environ | {"KVCODEC_FUZZ_CONSTANTS": "constants", "ASAN_OPTIONS": "detect_leaks=0"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr.partition("COVERAGE:")[0][-4000:]
    assert f"Done {runs} runs" in result.stderr
    reached = [line for line in result.stderr.splitlines() if line.startswith("COVERED_FUNC")]
    decoders = ["decode_plainly", "tkv1_decode_lanes", "decode_as_gpu", "tkv2_decode", "run_store"]
    if lib.best_path():
        decoders += ["decode_bundle", "store_to_outputs", "store_values"]
    for decoder in decoders:
        assert any(f" {decoder} " in line for line in reached), decoder
