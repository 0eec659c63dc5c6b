"""Measures what the connector costs and saves in vLLM, at Llama-3-8B's shape with random weights.

Usage: python benchmarks/vllm_offloading.py [--tests miss hit] [--settings file] [--help]

Each figure stands beside that of a peer, which takes turns with kvcodec on the same card: vLLM with
no connector for misses, and with its OffloadingConnector for hits. Both are timed with room in
the store, and again with its budget full. The profiles are random, of the presets' sizes.
A whole run needs a card of 80 GB, 64 GB of host memory and 40 GB of disk. The exit
status is 1 if a check failed or a figure is unsound.
"""

import argparse
import contextlib
import itertools
import json
import shutil
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from vllm_checks import Checks
from vllm_engine import VOCABULARY, EngineProcess, prompt
from vllm_table import print_table

LLAMA = {
    "architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": "bfloat16",
    "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32,
    "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "vocab_size": 128256,
    "hidden_act": "silu", "rms_norm_eps": 1e-5, "rope_theta": 500000.0,
    "max_position_embeddings": 131072, "tie_word_embeddings": False,
}  # fmt: skip
TINY = LLAMA | {
    "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2,
    "num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": VOCABULARY,
}  # fmt: skip
# Those that mix come last, since cuBLAS keeps a workspace on the connector's streams from then on.
SETTINGS = (
    "memory",
    "file",
    "memory-lossless",
    "file-lossless",
    "memory-mix",
    "memory-fast",
    "memory-small",
)
CHUNK_TOKENS = 256
ENGINE_BYTES = 19 << 30  # the weights, activations and CUDA context of one engine


class Miss(NamedTuple):
    """A test of new prompts. The peer runs beside every `peer_every`-th sample, to save time."""

    tokens: int
    prompts: int = 1
    new_tokens: int = 1
    repeats: int = 1
    peer_every: int = 1


MISSES = {
    "miss": Miss(8192, repeats=5),
    "pause": Miss(8192, repeats=3),
    "batch": Miss(4096, prompts=32, new_tokens=64, peer_every=2),
    "long": Miss(122_880, peer_every=4),
}
HIT_REPEATS = 7


def parse_options():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for flag, choices in {
        "--tests": ("checks", "hit", *MISSES),
        "--settings": SETTINGS,
        "--budgets": ("roomy", "full"),
        "--peers": ("none", "offloading"),
    }.items():
        parser.add_argument(flag, nargs="+", choices=choices, default=choices)
    add = parser.add_argument
    add("--repeats", nargs="+", default=[], metavar="TEST=N", help="such as miss=9 batch=3")
    add("--seconds", type=float, default=float("inf"), help="begin no test after this long")
    add("--output", type=Path, default=Path("vllm-results"), help="for raw results and logs")
    add("--directory", help="where the file store goes; by default, among the temporary files")
    add("--engine", type=json.loads, default={}, metavar="JSON", help="more arguments for vllm.LLM")
    add("--tiny", action="store_true", help="try it out; on the CPU, add --peers none")
    options = parser.parse_args()
    options.repeats = {test: int(n) for test, n in (each.split("=") for each in options.repeats)}
    if unknown := options.repeats.keys() - {"hit", *MISSES}:
        parser.error(f"--repeats: there is no test {unknown.pop()}")
    return options


def kvcodec_connector(settings):
    return {
        "kv_connector": "KVCodecConnector",
        "kv_connector_module_path": "kvcodec.integrations.vllm",
        "kv_role": "kv_both",
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": {"weights": "random"} | settings,
    }


class Benchmark:
    def __init__(self, options, scratch):
        self.options, self.store_path, self.began = options, scratch / "store", time.monotonic()
        self.results, self.sound = options.output / "results.jsonl", True
        self.seeds, self.peer_samples = itertools.count(), {test: [] for test in MISSES}
        self.scale = 16 if options.tiny else 1  # prompts and pages are this many times smaller
        self.length = MISSES["miss"].tokens // self.scale
        self.misses = {
            name: test._replace(
                tokens=test.tokens // self.scale, repeats=options.repeats.get(name, test.repeats)
            )
            for name, test in MISSES.items()
            if name in options.tests
        }

        model = TINY if options.tiny else LLAMA
        (scratch / "config.json").write_text(json.dumps(model))
        numbers = 2 * model["num_hidden_layers"] * model["num_key_value_heads"] * model["head_dim"]
        self.raw_bytes = 2 * numbers  # of one token
        needs_many = options.tiny or self.misses.keys() & {"batch", "long"}
        self.page_tokens = (135_168 if needs_many else 25_600) // self.scale
        arguments = {
            "model": str(scratch),
            "max_model_len": min(self.page_tokens - 256, 131_072),
            "max_num_seqs": 64,
            "kv_cache_memory_bytes": self.page_tokens * self.raw_bytes,
            "gpu_memory_utilization": 0.1,  # only has to be free, since the pages' size is given
            "compilation_config": {"cudagraph_capture_sizes": [1, 2, 4, 8, 16, 24, 32, 64]},
        }
        if options.tiny:
            arguments |= {"enforce_eager": True, "block_size": 32, "compilation_config": {}}
        connectors = {"kvcodec": kvcodec_connector({"url": "memory://"})}
        if "hit" in options.tests and "offloading" in options.peers:
            connectors["offloading"] = {
                "kv_connector": "OffloadingConnector",
                "kv_role": "kv_both",
                "kv_connector_extra_config": {"cpu_bytes_to_use": 4 * self.length * self.raw_bytes},
            }
        if self.misses and "none" in options.peers:
            connectors["none"] = None
        options.output.mkdir(parents=True, exist_ok=True)
        self.results.write_text("")
        self.engines = {
            name: EngineProcess(
                name,
                arguments | {"kv_transfer_config": connector} | options.engine,
                options.output / f"{name}.log",
            )
            for name, connector in connectors.items()
        }
        self.own = self.engines["kvcodec"]

    def run(self):
        options = self.options
        self.start(*(self.engines if self.all_engines_fit() else list(self.engines)[:2]))
        if not self.own.running:
            return
        for name, test in (("checks", self.check), ("hit", self.time_hits)):
            for setting in options.settings if name in options.tests else ():
                self.attempt(f"{name}, {setting}", test, setting)
        self.stop("offloading")
        if self.misses:
            self.attempt("starting the peer", self.start, "none")
            for setting in options.settings:
                self.attempt(f"misses, {setting}", self.time_misses, setting)

    # The engines and the record.

    def all_engines_fit(self):
        import torch

        if self.options.tiny:
            return True
        needed = len(self.engines) * (ENGINE_BYTES + self.page_tokens * self.raw_bytes)
        return needed < torch.cuda.get_device_properties(0).total_memory

    def start(self, *names):
        def start_one(engine):
            self.record("start", engine=engine.name, **engine.start())
            for _ in range(2):  # the first requests of a shape compile kernels
                engine.call("generate", [self.new_prompt(self.length)], 4)
            engine.call("longest_pause", self.new_prompt(self.length))
            engine.call("forget")

        with ThreadPoolExecutor() as threads:
            for name, engine in self.engines.items():
                if name in names and not engine.running:
                    threads.submit(self.attempt, f"starting {name}", start_one, engine)

    def stop(self, *names):
        for name in names:
            if engine := self.running(name):
                try:
                    self.record("shutdown", engine=name, **engine.call("shut_down"))
                except RuntimeError as error:
                    self.fail(f"stopping {name}", error)
            if name in self.engines:
                self.engines[name].kill()

    def running(self, name):
        engine = self.engines.get(name)
        return engine if engine and engine.running else None

    def attempt(self, what, function, *arguments):
        """Runs one test, whose failure must not cost the others."""
        if time.monotonic() - self.began > self.options.seconds:
            return self.record("skipped", what=what)
        try:
            function(*arguments)
        except Exception as error:
            self.fail(what, error)

    def fail(self, what, error):
        self.sound = False
        self.record("failure", what=what, error=repr(error))

    def record(self, kind, **facts):
        elapsed = round(time.monotonic() - self.began, 1)
        with self.results.open("a") as file:
            file.write(json.dumps({"kind": kind, "at": elapsed, **facts}) + "\n")
        names = (facts.get(key) for key in ("engine", "setting", "test", "what", "error"))
        print(f"{elapsed:6.1f} s {kind}:", *filter(None, names), file=sys.stderr, flush=True)

    # The store.

    def open_store(self, setting, max_bytes, *, timed=True):
        """Gives the engine an empty store, and returns the bytes that a token takes there.

        Only a store that is `timed` gets the connector's warm-up, which pins a whole memory budget.
        """
        self.start("kvcodec")  # in case an earlier test has ended it
        call, earlier = self.own.call, list(self.store_path.glob("*"))
        call("forget")
        url = (self.store_path / str(next(self.seeds))).as_uri() if "file" in setting else None
        call("in_worker", "reopen_store", url or "memory://", max_bytes, setting, timed)
        for path in earlier:
            shutil.rmtree(path)
        call("generate", [self.new_prompt(self.length)])
        call("forget")
        stats = self.stats()
        return stats["bytes_stored"] / stats["tokens_stored"]

    def in_each_budget(self, setting, tokens):
        """Opens a store with room for `tokens`. For each budget, yields whether it is now full."""
        bytes_per_token = self.open_store(setting, 4 * self.length * self.raw_bytes, timed=False)
        # The slack is for the warm-up, the store's buffers and the room that it frees in advance.
        max_bytes = int(1.2 * tokens * bytes_per_token) + 2 * self.length * self.raw_bytes
        self.record("store", setting=setting, bytes_per_token=bytes_per_token, budget=max_bytes)
        self.open_store(setting, max_bytes)
        for budget in sorted(self.options.budgets, reverse=True):
            if budget == "full":
                self.attempt(f"filling, {setting}", self.fill_store, max_bytes)
            yield budget == "full"

    def require_budget(self, full, evicted_before):
        """Checks that a test ran with the budget that its figures are listed under."""
        if (self.stats()["evicted"] > evicted_before) != full:
            raise RuntimeError("nothing was evicted" if full else "the budget had no room")

    def fill_store(self, max_bytes):
        while not (stats := self.stats())["evicted"]:
            self.own.call("generate", [self.new_prompt(self.length) for _ in range(2)])
            self.own.call("forget")
            if not stats["bytes_stored"] < self.stats()["bytes_stored"] < 2 * max_bytes:
                raise RuntimeError("the store does not fill up and evict")

    def stats(self):
        return self.own.call("in_worker", "store_stats")

    def new_prompt(self, length):
        return prompt(next(self.seeds), length)

    # The tests.

    def check(self, setting):
        self.open_store(setting, (self.page_tokens + 4 * self.length) * self.raw_bytes, timed=False)
        checks = Checks(self.own, self.length // 2)
        results = checks.lossless(self.page_tokens) if "lossless" in setting else checks.lossy()
        for name, passed, seen in results:
            self.sound &= passed
            self.record("check", setting=setting, name=name, passed=passed, seen=seen)

    def time_hits(self, setting):
        rounds = 1 + self.options.repeats.get("hit", HIT_REPEATS)  # the first only warms up
        for full in self.in_each_budget(setting, rounds * self.length):
            evicted = self.stats()["evicted"]
            for repeat in range(rounds):
                own, peer = self.time_hit(peer_first=repeat % 2)
                if repeat:
                    self.report("hit", setting, full, self.length, own, peer)
            self.require_budget(full, evicted)

    def time_hit(self, peer_first):
        """Returns kvcodec's sample and the peer's, each of the first hit of a new prompt."""
        engines = [engine for engine in (self.own, self.running("offloading")) if engine]
        tokens, samples = self.new_prompt(self.length), {}
        for engine in engines[:: -1 if peer_first else 1]:
            engine.call("generate", [tokens])
            engine.call("forget")
            samples[engine.name] = measure(engine, "generate", [tokens])
        return samples["kvcodec"], samples.get("offloading")

    def time_misses(self, setting):
        """The budget has room for one round of the tests. Filling the rest then takes little."""
        rounds = [test.tokens * test.prompts * test.repeats for test in self.misses.values()]
        tokens = sum(rounds) if "roomy" in self.options.budgets else max(rounds)
        for full in self.in_each_budget(setting, tokens):
            for name in self.misses:
                what = f"{name}, {setting}, {'full' if full else 'roomy'}"
                self.attempt(what, self.time_miss, name, setting, full)

    def time_miss(self, name, setting, full):
        test, peer_samples = self.misses[name], self.peer_samples[name]
        evicted = self.stats()["evicted"]
        for _ in range(test.repeats):
            prompts = [self.new_prompt(test.tokens) for _ in range(test.prompts)]
            call = ("generate", prompts, test.new_tokens)
            if name == "pause":
                call = ("longest_pause", prompts[0])
            engines, turn = [self.own], len(peer_samples)
            if self.running("none") and turn % test.peer_every == 0:
                engines.insert(turn // test.peer_every % 2, self.engines["none"])
            samples = {engine.name: measure(engine, *call) for engine in engines}
            peer = samples.get("none", peer_samples[-1] if turn % test.peer_every else None)
            peer_samples.append(peer)
            self.report(name, setting, full, test.tokens * test.prompts, samples["kvcodec"], peer)
        self.require_budget(full, evicted)
        if name == "long" and not full:
            own = measure(self.own, "generate", prompts)
            self.report("long_hit", setting, full, test.tokens, own, peer)

    def report(self, test, setting, full, tokens, own, peer):
        faults = list(faults_of("hit" in test, tokens, own, peer if test != "long_hit" else None))
        self.sound &= not faults
        sample = {"tokens": tokens, "own": own, "peer": peer, "faults": faults}
        self.record("sample", test=test, setting=setting, full=full, **sample)


def measure(engine, method, *arguments):
    """Takes one sample, and leaves the engine idle with an empty prefix cache."""
    before = engine.call("in_worker", "store_stats")
    sample = engine.call(method, *arguments)
    began = time.perf_counter()
    engine.call("in_worker", "finish_saves")
    sample["flush_seconds"] = time.perf_counter() - began
    sample["gpu_MB"] = engine.call("in_worker", "connector_gpu_memory")
    engine.call("forget")
    if before:
        after = engine.call("in_worker", "store_stats")
        counters = [name for name, value in after.items() if isinstance(value, int)]
        sample["store"] = {name: after[name] - before[name] for name in counters}
    return sample


def faults_of(is_hit, tokens, own, peer):
    """Yields the reasons why a sample does not show what it is meant to."""
    # vLLM always computes the end of a prompt, but less than a chunk of it.
    expected = range(tokens - CHUNK_TOKENS + 1, tokens + 1) if is_hit else [0]
    for name, sample in (("kvcodec", own), ("the peer", peer)):
        if sample and sample["cached"] not in expected:
            yield f"{name} had {sample['cached']} of {tokens} tokens cached"
    counts = own["store"]
    if is_hit and counts["tokens_restored"] not in expected:
        yield f"{counts['tokens_restored']} of {tokens} tokens came from the store"
    if not is_hit and counts["tokens_stored"] != tokens:
        yield f"stored {counts['tokens_stored']} of {tokens} tokens"
    for name in ("dropped", "errors", "damaged"):
        if counts[name]:
            yield f"{counts[name]} {name}"


def main():
    options = parse_options()
    with contextlib.ExitStack() as cleanup:
        scratch = cleanup.enter_context(tempfile.TemporaryDirectory(dir=options.directory))
        benchmark = Benchmark(options, Path(scratch).resolve())
        cleanup.callback(print_table, benchmark.results)
        cleanup.callback(benchmark.stop, *benchmark.engines)
        benchmark.run()
    return 0 if benchmark.sound else 1


if __name__ == "__main__":
    sys.exit(main())
