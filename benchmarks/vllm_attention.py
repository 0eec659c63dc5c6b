"""Compares kvcodec's cache type in vLLM with vLLM's own, at Llama-3-8B's shape with random weights.

Usage: python benchmarks/vllm_attention.py [--caches kvcodec bf16] [--tests short long] [--help]

It measures the tokens that fit in a GiB of pages, the time to a first token, and the throughput of
decoding steps in which every request of a batch runs. The engines compile together, and then each
has the card alone. Apart from the sizes of their batches and CUDA graphs, they have vLLM's
defaults. A whole run needs a card of 80 GB. The exit status is 1 if a check or a test failed.
"""

import argparse
import fcntl
import json
import math
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean, median

from vllm_engine import SETTLING_STEPS, SPARE_TOKENS, VOCABULARY, EngineProcess, prompt
from vllm_offloading import LLAMA, TINY

BASELINE = "bf16"
BATCHES = {"short": (32, 1024), "long": (8, 32_768)}  # the requests, and each one's tokens
TESTS = ("first", *BATCHES)
FIRST_TOKENS, FIRST_REPEATS = 8192, 5
QUANTISED_SHARE = 0.6  # of the baseline's memory for pages; any cache of up to 9 bits then fits
PROFILED_STEPS, PROFILED_KERNELS = 8, 12
START_SECONDS, STRAGGLER_SECONDS = 300, 120  # an engine that takes longer is given up
GIB = 1 << 30
# Every engine is made to answer with one token again and again, so that their logprobs compare.
FORCED = {"allowed_token_ids": [7], "logprob_token_ids": list(range(100, 116))}
CHECKED_STEPS = 8
COMMON_ENDING = 16  # tokens, so that the prompts of a batch differ only by way of the cache
NEARER = 2  # A request's logprobs must be so much nearer to the baseline's than its neighbour's.


def parse_options():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, caches = parser.add_argument, ["kvcodec", BASELINE, "fp8", "turboquant_4bit_nc"]
    add("--caches", nargs="+", default=caches, help="bf16, or values of --kv-cache-dtype")
    add("--tests", nargs="+", choices=TESTS, default=TESTS)
    add("--steps", type=int, default=96, help="the decoding steps that are timed")
    add("--profile", nargs="+", default=[], metavar="CACHE", help="list these engines' kernels")
    add("--output", type=Path, default=Path("vllm-results"), help="for raw results and logs")
    add("--lock", type=Path, help="time nothing while another program has a lock on this file")
    add("--engine", type=json.loads, default={}, metavar="JSON", help="more arguments for vllm.LLM")
    add("--tiny", action="store_true", help="try it out, also on the CPU")
    return parser.parse_args()


def batch_of(requests, tokens):
    """Gives each prompt ids of its own, or attention would average them all to much the same."""
    ids, ending = VOCABULARY // requests, prompt("ending", COMMON_ENDING)
    return [
        [n * ids + each % ids for each in prompt(f"{tokens} {n}", tokens - len(ending))] + ending
        for n in range(requests)
    ]


def distance(answers, others):
    """Returns the mean error in logprobs of the request that is furthest off, and of all."""
    errors = [
        fmean(abs(a - b) for a, b in zip(own, other, strict=True))
        for own, other in zip(answers, others, strict=True)
    ]
    return max(errors), fmean(errors)


class Benchmark:
    def __init__(self, options):
        self.options, self.began, self.is_sound = options, time.monotonic(), True
        self.scale = 32 if options.tiny else 1  # prompts are this many times shorter
        self.batches = {
            name: batch_of(requests, tokens // self.scale)
            for name, (requests, tokens) in BATCHES.items()
            if name in options.tests
        }
        self.figures = {cache: {} for cache in options.caches}
        self.answers = {cache: {} for cache in options.caches}
        self.folder = options.output.resolve()
        model = self.folder / "model"  # vLLM's cache of compiled models goes by this path
        model.mkdir(parents=True, exist_ok=True)
        (model / "config.json").write_text(json.dumps(TINY if options.tiny else LLAMA))
        self.engines = {}
        for cache in options.caches:
            for suffix in ("ready", "go", "log"):
                self.path(cache, suffix).unlink(missing_ok=True)
            arguments = {"model": str(model)} | self.arguments(cache) | options.engine
            self.engines[cache] = EngineProcess(cache, arguments, self.path(cache, "log"))

    def path(self, cache, suffix):
        return self.folder / f"{cache}.{suffix}"

    def arguments(self, cache):
        model = TINY if self.options.tiny else LLAMA
        numbers = 2 * model["num_hidden_layers"] * model["num_key_value_heads"] * model["head_dim"]
        growth = SPARE_TOKENS + SETTLING_STEPS + self.options.steps + 128  # and a block to spare
        longest = BATCHES["long"][1] // self.scale + growth
        needed = [len(batch) * (len(batch[0]) + growth) for batch in self.batches.values()]
        share = 1 if cache == BASELINE else QUANTISED_SHARE
        return {
            "kv_cache_dtype": "auto" if cache == BASELINE else cache,
            "kv_cache_memory_bytes": int(share * 2 * numbers * max([2 * longest, *needed])),
            "gpu_memory_utilization": 0.02,  # only has to be free, since the pages' size is given
            "max_model_len": longest,
            "max_num_seqs": 32,
            "compilation_config": {"cudagraph_capture_sizes": [1, 8, 32]},
            "enforce_eager": self.options.tiny,
            "worker_cls": "vllm_turns.WaitingWorker",
            "additional_config": {"turn": str(self.folder / cache)},
        }

    def run(self):
        lock_path = self.options.lock or self.folder / "card.lock"
        with ThreadPoolExecutor(len(self.engines)) as threads, lock_path.open("a") as lock:
            try:
                starts = {name: threads.submit(each.start) for name, each in self.engines.items()}
                for cache, engine in self.engines.items():
                    self.attempt(cache, self.take_turn, starts, lock)
                    engine.kill()
            finally:
                for engine in self.engines.values():
                    engine.kill()
        for cache in self.engines:
            self.attempt(cache, self.check)

    def attempt(self, cache, function, *arguments):
        """Runs one test, whose failure must not cost the others."""
        try:
            function(cache, *arguments)
        except Exception as error:
            self.is_sound = False
            self.say(cache, f"FAILED in {function.__name__}: {error!r}")

    def say(self, cache, text):
        print(f"{time.monotonic() - self.began:6.1f} s {cache}: {text}", flush=True)

    def record(self, cache, name, value, remark=""):
        self.figures[cache][name] = value
        self.say(cache, f"{name}: {value:,.1f} {remark}")
        (self.folder / "figures.json").write_text(json.dumps(self.figures, indent=1))

    def take_turn(self, cache, starts, lock):
        self.path(cache, "go").touch()
        facts = starts[cache].result(START_SECONDS)
        self.say(cache, "vLLM {vllm} on {device}, {backend}, graphs {graphs}".format(**facts))
        # Nothing else may use the card while this engine is timed.
        deadline = time.monotonic() + STRAGGLER_SECONDS
        for other, start in starts.items():
            while not (self.path(other, "ready").exists() or start.done()):
                time.sleep(0.05)
                if time.monotonic() > deadline:
                    self.engines[other].kill()
        fcntl.flock(lock, fcntl.LOCK_EX)

        call = self.engines[cache].call
        pages = call("in_worker", "memory_use")["pages"]
        remark = f"({facts['tokens_that_fit']:,} in {pages / GIB:.2f} GiB)"
        self.record(cache, "tokens in a GiB", facts["tokens_that_fit"] * GIB / pages, remark)
        if "first" in self.options.tests:
            self.attempt(cache, self.time_first_token)
        for name in self.batches:
            self.attempt(cache, self.time_decoding, name)
        memory = call("in_worker", "memory_use")
        remark = f"({memory['reserved'] >> 20:,} reserved; weights {memory['weights'] >> 20:,})"
        self.record(cache, "peak MiB beside pages and weights", memory["allocated"] >> 20, remark)
        # The profiler comes last, since it slows down whatever follows it.
        for test in reversed(self.options.tests) if cache in self.options.profile else ():
            self.attempt(cache, self.list_kernels, test)

    def time_prompts(self, cache, prompts):
        """Computes one prompt after the other. The first only warms the engine up."""
        samples = [self.engines[cache].call("generate", [tokens]) for tokens in prompts]
        if any(sample["cached"] for sample in samples):
            raise RuntimeError("a new prompt was cached")
        ms = [1e3 * sample["seconds"] for sample in samples[1:]]
        name = f"ms to the first token of {len(prompts[0]):,}"
        self.record(cache, name, median(ms), f"({min(ms):.1f} to {max(ms):.1f})")

    def time_first_token(self, cache):
        tokens = FIRST_TOKENS // self.scale
        self.time_prompts(cache, [prompt(n, tokens) for n in range(1 + FIRST_REPEATS)])

    def time_decoding(self, cache, name):
        call, batch = self.engines[cache].call, self.batches[name]
        if name == "long":
            self.time_prompts(cache, batch)
        answers = [
            [
                step[token]
                for step in each["listed"].values()
                for token in FORCED["logprob_token_ids"]
            ]
            for each in call("logprobs", batch, CHECKED_STEPS, FORCED)
        ]
        if not all(math.isfinite(logprob) for answer in answers for logprob in answer):
            raise RuntimeError("some logprobs are not finite")
        self.answers[cache][name] = answers
        seconds = call("decoding_steps", batch, self.options.steps)
        if call("preemptions"):
            raise RuntimeError("the batch does not fit in the pages")
        title = f"tokens/s at {len(batch)} x {len(batch[0]):,}"
        remark = (
            f"(a step's ms: mean {1e3 * fmean(seconds):.2f}, median {1e3 * median(seconds):.2f})"
        )
        self.record(cache, title, len(batch) / fmean(seconds), remark)

    def list_kernels(self, cache, test):
        call, batch = self.engines[cache].call, self.batches.get(test)
        if batch:
            call("generate", batch)  # Only the prompts' last blocks are then computed again.
            kernels = call("decoding_steps", batch, PROFILED_STEPS, True)
        else:
            call("in_worker", "start_kernel_profile")
            call("generate", [prompt("profiled", FIRST_TOKENS // self.scale)])
            kernels = call("in_worker", "end_kernel_profile")
        total = sum(microseconds for microseconds, _, _ in kernels)
        self.say(cache, f"kernels of the test '{test}', {total / 1e3:.1f} ms in all")
        lines = [
            f"{us / total:8.1%} {count:6} x {us / count:8.1f} us  {name[:70]}\n"
            for us, count, name in kernels
        ]
        self.path(cache, f"{test}.txt").write_text("".join(lines))
        print(*lines[:PROFILED_KERNELS], sep="", end="", flush=True)

    def check(self, cache):
        """Compares the logprobs that were taken before each timing with the baseline's.

        The control is what an engine would give if each request read its neighbour's pages.
        """
        for name, answers in self.answers[cache].items() if cache != BASELINE else ():
            if (wanted := self.answers.get(BASELINE, {}).get(name)) is None:
                self.say(cache, f"the {name} batch is unchecked, for want of {BASELINE}")
                continue
            worst, mean = distance(answers, wanted)
            _, control = distance(answers[1:] + answers[:1], wanted)
            self.is_sound &= (passed := NEARER * worst < control)
            seen = f"{mean:.3f} off {BASELINE}'s, at worst {worst:.3f}; the control {control:.3f}"
            self.say(
                cache, f"{'ok' if passed else 'FAILED'}: the {name} batch's logprobs are {seen}"
            )

    def print_table(self):
        print(f"\n{'':36}" + "".join(f"{cache:>20}" for cache in self.figures))
        for name in dict.fromkeys(name for figures in self.figures.values() for name in figures):
            baseline, cells = self.figures.get(BASELINE, {}).get(name), []
            for figures in self.figures.values():
                cell = f"{figures[name]:,.0f}" if name in figures else "-"
                if baseline and name in figures:
                    cell += f" ({figures[name] / baseline:.3f}x)"
                cells.append(f"{cell:>20}")
            print(f"{name:36}" + "".join(cells))


def main():
    benchmark = Benchmark(parse_options())
    benchmark.run()
    benchmark.print_table()
    return 0 if benchmark.is_sound else 1


if __name__ == "__main__":
    sys.exit(main())
