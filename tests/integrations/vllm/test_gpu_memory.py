"""The connector's share of a GPU that vLLM has filled, on a stand-in for torch's allocator."""

from types import SimpleNamespace as Fields

import pytest
import torch
from support.vllm import names, settings, shard_of, start_worker

from kvcodec import CodingOptions, KVCodecError
from kvcodec.integrations.vllm.gpu_memory import GPUAllowance
from kvcodec.store import chunk_store

MIB, TOTAL, RESERVED = 1 << 20, 80 << 30, 16 << 30


@pytest.fixture
def gpu(monkeypatch):
    """As vLLM 0.35 leaves it: 2 GiB are free, and torch may take all but 512 MiB of them."""
    gpu = Fields(allocated=RESERVED, free=2048 * MIB, cap=RESERVED + 1536 * MIB)
    functions = {
        "memory_allocated": lambda _: gpu.allocated,
        "memory_reserved": lambda _: gpu.allocated,
        "mem_get_info": lambda _: (gpu.free - (gpu.allocated - RESERVED), TOTAL),
        "get_per_process_memory_fraction": lambda _: gpu.cap / TOTAL,
        "set_per_process_memory_fraction": lambda x, _: setattr(gpu, "cap", round(x * TOTAL)),
    }
    for name, function in functions.items():
        monkeypatch.setattr(torch.cuda, name, function)
    return gpu


def test_the_model_keeps_its_room_also_after_vllm_has_set_its_cap_again(gpu, caplog):
    allowance, vllms_cap = GPUAllowance("cuda", CodingOptions(), fills_device=True), gpu.cap
    gpu.allocated += 50 * MIB
    for _ in range(2):
        gpu.cap = vllms_cap
        allowance.claim()
        allowance.claim()
        assert gpu.cap == vllms_cap + 50 * MIB + 256_000_000
    assert not caplog.text


def test_mixing_fits_into_what_vllm_leaves_free(gpu, caplog):
    allowance, vllms_cap = GPUAllowance("cuda", CodingOptions(mix=True), fills_device=True), gpu.cap
    gpu.allocated += 33 * MIB  # cuBLAS's workspace
    allowance.claim()
    assert gpu.cap > vllms_cap + 390_000_000 and not caplog.text


@pytest.mark.parametrize("fills_device", [True, False])
def test_a_large_profile_names_the_flag_if_the_model_has_no_room_to_spare(
    gpu, caplog, fills_device
):
    allowance, vllms_cap = GPUAllowance("cuda", CodingOptions(), fills_device=fills_device), gpu.cap
    gpu.allocated += 500 * MIB
    allowance.claim()
    assert gpu.cap == pytest.approx(vllms_cap + 384 * MIB, abs=1)
    assert ("--gpu-memory-utilization" in caplog.text) == fills_device


@pytest.mark.parametrize(("free", "warned"), [(100 * MIB, True), (300 * MIB, False)])
def test_without_a_cap_none_is_set(gpu, caplog, free, warned):
    gpu.cap, gpu.free = TOTAL, free
    GPUAllowance("cuda", CodingOptions(), fills_device=False).claim()
    assert gpu.cap == TOTAL and ("lacks" in caplog.text) == warned


def test_running_out_during_the_warm_up_names_the_flag(monkeypatch):
    def run_out(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(chunk_store, "rehearse", run_out)
    with pytest.raises(KVCodecError, match="--gpu-memory-utilization"):
        start_worker(settings(), shard_of({names(1)[0]: torch.zeros(4, 3, 16, 128)}))
