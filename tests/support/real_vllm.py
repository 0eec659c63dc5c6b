"""Starts a real vLLM, by way of tests/engines/vllm_driver.py, and makes requests for it."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import urllib.request

import torch
from prometheus_client.parser import text_string_to_metric_families

from support.caches import ROOT
from support.servers import free_ports, wait_until

SMOLLM, PYTHIA = "HuggingFaceTB/SmolLM2-135M", "EleutherAI/pythia-160m"
CHUNK = 64
VARIABLES = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}
FLAGS = [
    *("--dtype=float32", "--block-size=32", "--max-model-len=512", "--max-num-seqs=8"),
    *(f"--kv-cache-memory-bytes={128 << 20}", "--gpu-memory-utilization=0.1", "--enforce-eager"),
]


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
    variables = {**VARIABLES, **os.environ}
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


class Served:
    """`vllm serve` on a loopback port, which a `with` block stops at its end."""

    def __init__(self, directory, transfer, *flags, model=SMOLLM):
        [port], self._log = free_ports(1), directory / "serve.log"
        self._url = f"http://127.0.0.1:{port}"
        # This is what `vllm serve` runs. The CPU build's `vllm` fails to find its own version.
        command = [sys.executable, "-m", "vllm.entrypoints.launchers.api_server.entry"]
        command += [
            "--model",
            model,
            *FLAGS,
            "--host=127.0.0.1",
            f"--port={port}",
            "--kv-transfer-config",
        ]
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [*command, json.dumps(transfer), *flags],
                env={**VARIABLES, **os.environ, "VLLM_SERVER_DEV_MODE": "1"}
                | {"VLLM_LOG_STATS_INTERVAL": "5"},
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def __enter__(self):
        def is_up():
            assert self._process.poll() is None, self.log[-20_000:]
            with contextlib.suppress(OSError):
                return self._ask("/health") is not None

        try:
            wait_until(is_up, 900)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(60)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)

    @property
    def log(self):
        return self._log.read_text()

    def _ask(self, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            self._url + path, data, {"Content-Type": "application/json"}
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            return reply.read().decode()

    def explain(self, text_or_ids, **more):
        """Completes a prompt, and returns its response's `kv_transfer_params`."""
        body = {
            "prompt": text_or_ids,
            "max_tokens": 1,
            "kv_transfer_params": {"kvcodec_explain": True},
        }
        return json.loads(self._ask("/v1/completions", body | more))["kv_transfer_params"]

    def forget(self):
        """Clears vLLM's own cache."""
        self._ask("/reset_prefix_cache", {})

    def scrape(self):
        return self._ask("/metrics")

    def value(self, name, **labels):
        """Sums the samples of `vllm:NAME` that have these labels."""
        families = text_string_to_metric_families(self.scrape())
        samples = [sample for family in families for sample in family.samples]
        own = [
            s for s in samples if s.name == f"vllm:{name}" and labels.items() <= s.labels.items()
        ]
        return sum(sample.value for sample in own) if own else None
