"""A vLLM worker that compiles its model in little memory, and then waits for its turn.

Most of an engine's start is spent compiling on the CPU, but a card has no room for the weights and
pages of several large engines. So until its turn, all of a model's layers share one layer's
weights, and it has no pages. From then on it is an ordinary engine: each layer gets weights of its
own before the pages are allocated and the CUDA graphs are captured.

`additional_config["turn"]` is a path. The worker creates PATH.ready, and waits for PATH.go.
"""

import fcntl
import re
import time
from pathlib import Path

import torch
from vllm.platforms import current_platform
from vllm_probe import RandomWeights

if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as Worker
else:
    from vllm.v1.worker.gpu_worker import Worker


class WaitingWorker(Worker):
    def load_model(self, **options):
        # A model is whole for a moment, so the engines load theirs one after the other.
        with (self._turn().parent / "loading.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            super().load_model(**options)
            firsts = {}
            for name, weight in self._layer_matrices():
                weight.data = firsts.setdefault(re.sub(r"\d+", "", name), weight.data)
            torch.cuda.empty_cache()

    def initialize_from_config(self, kv_cache_config):
        torch.cuda.empty_cache()
        Path(f"{self._turn()}.ready").touch()
        while not Path(f"{self._turn()}.go").exists():
            time.sleep(0.05)
        for _, weight in self._layer_matrices():
            weight.data = torch.empty_like(weight.data)
        RandomWeights(self.load_config).load_weights(self.get_model(), self.model_config)
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        super().initialize_from_config(kv_cache_config)

    def _turn(self):
        return Path(self.vllm_config.additional_config["turn"])

    def _layer_matrices(self):
        named = self.get_model().named_parameters()
        return [(name, each) for name, each in named if ".layers." in name and each.ndim == 2]
