"""Starts a real vLLM, by way of tests/engines/vllm_driver.py, and makes requests for it."""

import json
import os
import subprocess
import sys

import torch

from support.caches import ROOT

SMOLLM, PYTHIA = "HuggingFaceTB/SmolLM2-135M", "EleutherAI/pythia-160m"
CHUNK = 64


def prompt(seed, length=200, vocabulary=20_000, **more):
    ids = torch.randint(100, vocabulary, (length,), generator=torch.Generator().manual_seed(seed))
    return {"prompt_token_ids": ids.tolist(), **more}


def transfer_config(directory, setting=None):
    store = {"url": (directory / "store").as_uri(), "chunk_tokens": CHUNK}
    return {
        "kv_connector": "KVCodecConnector",
        "kv_connector_module_path": "kvcodec.integrations.vllm",
        "kv_role": "kv_both",
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": store | (setting or {"lossless": True}),
    }


def run(directory, steps, model=SMOLLM, setting=None, launcher=(), in_process=False, **engine):
    """Starts vLLM on the store in `directory`, and returns each step's results and the log."""
    engine = {
        "model": model,
        "dtype": "float32",
        "block_size": 32,
        "max_model_len": 512,
        "max_num_batched_tokens": 160,
        "max_num_seqs": 8,
        "num_gpu_blocks_override": 24,
        "kv_cache_memory_bytes": 128 << 20,
        "gpu_memory_utilization": 0.1,
        "enforce_eager": True,
        "kv_transfer_config": transfer_config(directory, setting),
        **engine,
    }
    job = directory / "job.json"
    job.write_text(json.dumps({"engine": engine, "steps": steps}))
    variables = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1", **os.environ}
    if engine.get("async_scheduling"):
        variables["TEST_ASYNC_SCHEDULING"] = "1"
    if in_process:
        variables["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    done = subprocess.run(
        [sys.executable, *launcher, ROOT / "tests/engines/vllm_driver.py", job],
        env=variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stdout[-20_000:]
    return json.loads(job.read_text()) | {"log": done.stdout}
