"""Checks the logprobs of vLLM with kvcodec's cache type against the CPU's reference.

Usage: python benchmarks/vllm_attention_checks.py FOLDER --text FILE [--help]

FOLDER has a small real model, such as SmolLM2-135M. Two tiny models with random weights add sliding
windows, a soft cap and learned sinks. Each engine answers prompts in chunks beside decoding
requests, with prefix hits, and with preemption.

Any rounding before the cache changes some of its codes, and those change more in later layers. So
a reference with pages of its own would be almost as far from an engine as the unquantised model is.
Instead, transformers scores the same tokens on the CPU over the engine's pages. Then:

- The listed logprobs may differ by rounding alone. In bfloat16 that is judged by the floor, which
  is the error of the same engine with vLLM's own cache.
- Each page of each layer must be about as near to the CPU's keys and values as the CPU's own page.
- The controls must fail: the unquantised model, one wrong page, and each feature left out.

The exit status is 1 if a check failed.
"""

import argparse
import fcntl
import itertools
import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

from vllm_checks import Checks
from vllm_engine import VOCABULARY, EngineProcess, prompt
from vllm_offloading import kvcodec_connector

TINY = {
    "hidden_size": 512, "intermediate_size": 512, "num_hidden_layers": 4, "vocab_size": VOCABULARY,
    "num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.05,
    "sliding_window": 100, "layer_types": ["sliding_attention", "full_attention"] * 2,
    "tie_word_embeddings": False, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
# Each has its settings, and the arguments of `PagedCache.attend` that it needs.
TINY_MODELS = {
    "gemma2": (
        {"head_dim": 256, "attn_logit_softcapping": 1.0, "tie_word_embeddings": True},
        ("window", "softcap"),
    ),
    "granite_swa": (
        {"attention_multiplier": 128**-0.5, "embedding_multiplier": 20.0},
        ("window", "sink_logits"),
    ),
}
STEP_TOKENS = 400  # A prompt's chunks end within pages, and some take the path for long prompts.
POOL_BLOCKS, BLOCK_TOKENS = 24, 64  # for a model with one group of layers
LISTED = 5  # logprobs at each position
MARGIN = 1.4  # In bfloat16, the logprobs' mean error may be so many times the floor.
FLOAT32_ERROR = 0.005  # The GPU attends in fp16, which has 3 bits more than the floor of 0.04.
MAX_EXCESS = {"float32": 0.01, "bfloat16": 0.05}  # See `Comparison`. A wrong page has about 1.
MIN_EQUAL_BYTES = {"float32": 0.8, "bfloat16": 0.5}


class Setting(NamedTuple):
    model: str
    dtype: str
    is_quantised: bool = True

    def __str__(self):
        return f"{self.model}-{self.dtype}" + ("" if self.is_quantised else "-floor")

    @property
    def has_connector(self):
        """The engine in float32 has none, so that it computes a preempted request again."""
        return self.is_quantised and self.dtype == "bfloat16"


def parse_options():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, models = parser.add_argument, ["real", *TINY_MODELS]
    add("folder", type=Path)
    add("--text", type=Path, required=True, help="of at least 4,000 tokens")
    add("--models", nargs="+", choices=models, default=models)
    add("--format", help="one of PagedCache.FORMATS")
    add("--threads", type=int, default=6, help="for the reference")
    add("--output", type=Path, default=Path("vllm-results"), help="for the engines' logs")
    add("--lock", type=Path, help="lock this file while the engines run; see vllm_attention.py")
    add("--engine", type=json.loads, default={}, metavar="JSON", help="more arguments for vllm.LLM")
    return parser.parse_args()


def save_tiny_model(kind, folder):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **TINY | TINY_MODELS[kind][0])
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        if name.endswith("sinks"):
            weight.data.normal_(6, 1)  # as heavy as a few hundred tokens
    model.bfloat16().save_pretrained(folder)


def engine_arguments(setting, folder, options):
    cache = f"kvcodec_{options.format}" if options.format else "kvcodec"
    connector = kvcodec_connector({"url": "memory://", "max_bytes": "200MB"})
    return {
        "model": str(folder),
        "load_format": "auto",
        "dtype": setting.dtype,
        "kv_cache_dtype": cache if setting.is_quantised else "auto",
        "kv_transfer_config": connector if setting.has_connector else None,
        "block_size": BLOCK_TOKENS,
        # Sliding layers draw on the same pool, and keep a few blocks for each request.
        "num_gpu_blocks_override": POOL_BLOCKS + (0 if setting.model == "real" else 16),
        "kv_cache_memory_bytes": 256 << 20,
        "gpu_memory_utilization": 0.02,  # only has to be free, since the pages' size is given
        "max_model_len": 1024,
        "max_num_seqs": 8,
        "max_num_batched_tokens": STEP_TOKENS,
        # torch.compile would double the time to start, and vllm_attention.py checks it.
        "compilation_config": {
            "mode": 0,
            "cudagraph_mode": "FULL_DECODE_ONLY",
            "cudagraph_capture_sizes": [1, 4, 8],
        },
    } | options.engine


def run_scenarios(call, score, text):
    """Yields each scenario's name and results. It raises if one did not happen as it is named."""
    tokens = iter(text)

    def take(count):
        return list(itertools.islice(tokens, count))

    first = [take(length) for length in (3, 64, 129, 700)]
    yield "chunks beside decoding", score(first, 70, prompt_logprobs=LISTED)

    shared = take(300)
    call("generate", [shared])
    results = score([shared + take(length) for length in (1, 20, 90)], 40)
    if min(result["cached"] for result in results) < len(shared) - BLOCK_TOKENS:
        raise RuntimeError("the shared prefix was not cached")
    yield "prefix hits", results

    # Five prompts of four blocks fit in the pool, but their answers do not.
    before = call("preemptions")
    results = score([take(230 + 5 * n) for n in range(5)], 120)
    if call("preemptions") == before:
        raise RuntimeError("no request was preempted")
    yield "preemption", results


class Checker:
    def __init__(self, options, scratch):
        self.options, self.scratch, self.is_sound = options, scratch, True
        self.folders = {m: options.folder if m == "real" else scratch / m for m in options.models}
        settings = [Setting(model, "bfloat16", q) for model in self.folders for q in (False, True)]
        settings += [Setting("real", "float32")] if "real" in self.folders else []
        self.results = {setting: {} for setting in settings}
        self.engines = {}
        for setting in settings:
            arguments = engine_arguments(setting, self.folders[setting.model], options)
            (log := options.output / f"{setting}.log").unlink(missing_ok=True)
            self.engines[setting] = EngineProcess(str(setting), arguments, log)

    def run_engines(self):
        import transformers  # here, so that the engines' processes import vLLM meanwhile

        texts = {model: prompt(model, 4000) for model in TINY_MODELS}
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.options.folder)
        texts["real"] = tokenizer.encode(self.options.text.read_text()[:30_000])
        for model in self.folders.keys() & TINY_MODELS.keys():
            save_tiny_model(model, self.folders[model])
        with ThreadPoolExecutor(len(self.engines)) as threads:
            for setting in self.engines:
                threads.submit(self.attempt, setting, self.run_engine, texts[setting.model])

    def attempt(self, setting, function, *arguments):
        try:
            function(setting, *arguments)
        except Exception as error:
            self.say(setting, False, repr(error))

    def say(self, setting, passed, text):
        self.is_sound &= passed
        print(f"{'ok' if passed else 'FAILED':6} {setting}: {text}", flush=True)

    def run_engine(self, setting, text):
        engine = self.engines[setting]
        try:
            facts = engine.start()
            started = "started in {seconds:.0f} s on {device}, {backend}, graphs {graphs}"
            self.say(setting, True, started.format(**facts))
            self.attempt(setting, self.collect, text)
            if setting.has_connector:
                # The checks that follow these three are sized for a large pool.
                checks = Checks(engine, 512).lossless(POOL_BLOCKS * BLOCK_TOKENS)
                for name, passed, seen in itertools.islice(checks, 3):
                    self.say(setting, passed, f"the connector, {name} ({seen})")
        finally:
            engine.kill()

    def collect(self, setting, text):
        call, score = self.engines[setting].call, partial(self.score, setting)
        for scenario, results in run_scenarios(call, score, text):
            self.results[setting][scenario] = results

    def score(self, setting, prompts, new_tokens, **options):
        """Returns a batch's logprobs, and each request's runs if their pages are quantised."""
        import torch

        call, path, runs = self.engines[setting].call, str(self.scratch / f"{setting}.pt"), {}
        if setting.is_quantised:
            call("in_worker", "record_pages")
        results = call("logprobs", prompts, new_tokens, options | {"logprobs": LISTED})
        if setting.is_quantised:
            call("in_worker", "save_recorded_pages", path)
            runs = torch.load(path)
        return [
            result | {"prompt_tokens": len(given), "runs": runs.get(tuple(given))}
            for given, result in zip(prompts, results, strict=True)
        ]

    def compare(self, setting, reference, floors):
        """Holds an engine against the CPU. Only the floor's engine fills `floors`."""
        from vllm_attention_reference import with_wrong_page

        features = TINY_MODELS[setting.model][1] if setting.model in TINY_MODELS else ()
        for scenario, results in self.results[setting].items():
            plain = reference.unquantised(results)
            if not setting.is_quantised:
                floors[scenario] = plain
                continue
            limits = dict.fromkeys(plain, FLOAT32_ERROR)
            if setting.dtype == "bfloat16":
                limits = {part: MARGIN * floor for part, floor in floors[scenario].items()}
            found, max_excess = reference.over_pages(results), MAX_EXCESS[setting.dtype]
            for part, limit in limits.items():
                passed = found.errors[part] <= limit
                if not self.options.format:  # A finer format may err less than rounding does.
                    passed &= plain[part] > limit
                seen = (
                    f"{found.errors[part]:.5f} (limit {limit:.4f}, unquantised {plain[part]:.4f})"
                )
                self.say(setting, passed, f"{scenario}, logprobs of {part}: {seen}")
            passed = found.excess <= max_excess
            passed &= found.equal_bytes >= MIN_EQUAL_BYTES[setting.dtype]
            seen = f"excess error {found.excess:.5f}, {found.equal_bytes:.1%} of bytes equal"
            self.say(setting, passed, f"{scenario}, pages: {seen}")

            wrong = reference.over_pages([with_wrong_page(results[-1], results[-2])])
            controls = {f"no {each}": reference.over_pages(results[-1:], each) for each in features}
            errors = {
                way: x.errors["answers"] for way, x in (controls | {"wrong page": wrong}).items()
            }
            passed = wrong.excess > max_excess and all(
                x > limits["answers"] for x in errors.values()
            )
            seen = ", ".join(f"{way} {error:.3f}" for way, error in errors.items())
            self.say(setting, passed, f"{scenario}, controls: {seen} (excess {wrong.excess:.2f})")

    def compare_all(self):
        import torch
        from vllm_attention_reference import Reference

        from kvcodec.attention import PagedCache

        torch.set_num_threads(self.options.threads)
        for model, folder in self.folders.items():
            reference = Reference(folder, self.options.format or PagedCache.DEFAULT_FORMAT)
            floors = {}
            for setting in self.results:
                if setting.model == model:
                    self.attempt(setting, self.compare, reference, floors)


def main():
    options = parse_options()
    options.output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        with (options.lock or Path(scratch, "card.lock")).open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH)
            checker = Checker(options, Path(scratch))
            try:
                checker.run_engines()
            finally:
                for engine in checker.engines.values():
                    engine.kill()
        checker.compare_all()
    return 0 if checker.is_sound else 1


if __name__ == "__main__":
    sys.exit(main())
