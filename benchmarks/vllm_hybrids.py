"""Checks and times the connector in vLLM on models with windows, states and sparse attention.

Usage: python benchmarks/vllm_hybrids.py [--models gemma3 qwen3_5 ...] [--help]

The weights are random. The two large models are timed in turn with the same engine without a
connector, on a card with 80 GB. The small ones are only checked. The exit status is 1 if a check
failed.
"""

import argparse
import itertools
import json
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import transformers
from vllm_engine import VOCABULARY, EngineProcess, prompt
from vllm_offloading import kvcodec_connector

SMALL = {"hidden_size": 512, "intermediate_size": 512, "num_hidden_layers": 4}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": VOCABULARY}
SLIDING = {"sliding_window": 128, "layer_types": ["sliding_attention", "full_attention"] * 2}
SPARSE = SMALL | {"hidden_size": 7168, "num_attention_heads": 128, "num_key_value_heads": 128}
SPARSE |= {"num_hidden_layers": 2, "first_k_dense_replace": 2, "num_nextn_predict_layers": 0}
# Each has its class, its type, and what differs from that type's default config.
LARGE_MODELS = {
    "gemma3": ("Gemma3ForCausalLM", "gemma3_text", {  # Gemma-3-4B's shape
        "hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34,
        "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "sliding_window": 1024,
    }),
    "qwen3_5": ("Qwen3_5ForCausalLM", "qwen3_5_text", {  # Qwen3.5-9B's shape
        "hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 32,
        "num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256,
        "linear_num_key_heads": 16, "linear_num_value_heads": 32, "mamba_ssm_dtype": "float32",
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e7,
                            "partial_rotary_factor": 0.25,
                            "mrope_section": [11, 11, 10], "mrope_interleaved": True},
    }),
}  # fmt: skip
SMALL_MODELS = {
    "gemma4": ("Gemma4ForCausalLM", "gemma4_text", SMALL | SLIDING | {
        "head_dim": 128, "global_head_dim": 256, "vocab_size_per_layer_input": VOCABULARY,
    }),
    "granite4": ("GraniteMoeHybridForCausalLM", "granitemoehybrid", SMALL | {
        "layer_types": ["mamba", "attention"] * 2, "mamba_n_heads": 16, "mamba_d_state": 128,
        "num_local_experts": 0, "num_experts_per_tok": 0,
    }),
    "nemotron_h": ("NemotronHForCausalLM", "nemotron_h", SMALL | {
        "layers_block_type": ["mamba", "mlp", "attention", "mamba"], "mamba_num_heads": 16,
    }),
    "lfm2": ("Lfm2ForCausalLM", "lfm2", SMALL | {
        "layer_types": ["conv", "full_attention"] * 2, "conv_dim": 512, "block_dim": 512,
    }),
    "deepseek_v32": ("DeepseekV32ForCausalLM", "deepseek_v32", SPARSE),
    "deepseek_v32_fp8": ("DeepseekV32ForCausalLM", "deepseek_v32", SPARSE),
}  # fmt: skip
ENGINE_ARGUMENTS = {"deepseek_v32_fp8": {"kv_cache_dtype": "fp8_ds_mla"}}
STORE_BYTES = 24 << 30
# A hit must equal vLLM's own hit of the same length, to the bit. Where vLLM's own is of another
# length, rounding differs, and the hit must be this much nearer to it than wiped pages are.
NEARER = 5


def distance(answer, wanted):
    """Returns the first token's mean error in logprobs. Unlisted ones count as the lowest."""
    got, expected = answer[1][0], wanted[1][0]
    lowest = min(got.values())
    return statistics.mean(abs(got.get(t, lowest) - logprob) for t, logprob in expected.items())


class Model:
    """One model's engine with the connector, and for a large one also without."""

    def __init__(self, name, options, scratch):
        self.name, self.options, self.scratch = name, options, scratch / name
        self.seeds, self.is_sound = itertools.count(), True
        self.is_timed = name in LARGE_MODELS and not options.checks_only
        architecture, kind, settings = (LARGE_MODELS | SMALL_MODELS)[name]
        config = transformers.AutoConfig.for_model(kind, **settings, dtype="bfloat16")
        config.architectures, config.max_position_embeddings = [architecture], 32768
        config.tie_word_embeddings = False  # or the logits would be too large for bf16 to resolve
        config.save_pretrained(self.scratch)
        arguments = {
            "model": str(self.scratch),
            "max_model_len": 2 * options.tokens,
            "max_num_seqs": 32,
            "kv_cache_memory_bytes": (5 << 30) if name in LARGE_MODELS else (512 << 20),
            "gpu_memory_utilization": 0.05,  # only has to be free, since the pages' size is given
            "compilation_config": {"cudagraph_capture_sizes": [1, 2, 4, 8, 16, 24, 32]},
            "enforce_eager": name not in LARGE_MODELS,
        }
        arguments |= ENGINE_ARGUMENTS.get(name, {}) | options.engine
        connectors = {"kvcodec": kvcodec_connector({"url": "memory://", "max_bytes": "100MB"})}
        connectors |= {"none": None} if self.is_timed else {}
        self.engines = {
            kind: EngineProcess(
                f"{name} {kind}",
                arguments | {"kv_transfer_config": connector},
                options.output / f"{name}-{kind}.log",
            )
            for kind, connector in connectors.items()
        }
        self.call = self.engines["kvcodec"].call

    def start(self, kind):
        engine = self.engines[kind]
        self.say("start", engine=kind, **engine.start())
        for _ in range(2):  # the first requests of a shape compile kernels
            engine.call("generate", [self.text(self.options.tokens)], 4)
        if self.is_timed:
            engine.call("longest_pause", self.text(self.options.tokens))
            engine.call("generate", [self.text(self.options.tokens // 2) for _ in range(4)], 8)

    def attempt(self, function, *arguments):
        try:
            function(*arguments)
        except Exception as error:
            self.is_sound = False
            self.say("failure", error=repr(error))

    def say(self, test, **facts):
        print(json.dumps({"model": self.name, "test": test, **facts}), flush=True)

    def text(self, length):
        return prompt(next(self.seeds), length)

    def open_store(self, url, setting, *, timed=False, max_bytes=STORE_BYTES):
        self.call("forget")
        self.call("in_worker", "reopen_store", url, max_bytes, setting, timed)

    def stored_answer(self, tokens):
        self.call("forget")
        return self.call("answer", tokens)

    def scenarios(self, answer):
        """Returns the last answer of each, given the function that answers one prompt."""
        length = self.options.tokens // 2
        same, turn, document = (prompt(name, length + 8) for name in ("same", "turn", "document"))
        found = {"the same prompt": [answer(same) for _ in range(2)][-1]}
        turn += self.call("reply", turn, 700) + prompt("next", 40)
        found["the next turn"] = answer(turn)
        found["the third question"] = [answer(document + prompt(n, 700)) for n in "abc"][-1]
        return same, found

    def check(self):
        """Compares hits from the store with those from vLLM's own cache, beside an empty store."""
        self.open_store("memory://", "memory-lossless", max_bytes=0)
        same, own = self.scenarios(partial(self.call, "answer"))
        own_hit = own["the same prompt"]
        # Sparse attention adds up the tokens that it has picked in an order that varies.
        noise = max(distance(self.call("answer", same), own_hit) for _ in range(4))
        self.call("in_worker", "wipe_pages")
        wiped = distance(self.call("answer", same), own_hit)

        def expect(test, hit, wanted, *, nearer=NEARER, is_exact=True, is_hit=True):
            off, passed = distance(hit, wanted), hit == wanted
            if noise or not is_exact or hit[0] != wanted[0]:
                passed = max(off - 2 * noise, 0) * nearer < wiped
            passed &= wiped > 0 and (hit[0] > len(same) * 3 // 4 or not is_hit)
            self.is_sound &= passed
            self.say(test, passed=passed, cached=[hit[0], wanted[0]], off=off, wiped=wiped)

        folder, damaged = self.scratch / "store", self.scratch / "damaged"
        self.open_store(folder.as_uri(), "file-lossless")
        for test, hit in self.scenarios(self.stored_answer)[1].items():
            expect(test, hit, own[test])
        self.open_store(folder.as_uri(), "file-lossless")
        expect("a store opened again", self.stored_answer(same), own_hit)

        self.open_store(damaged.as_uri(), "file-lossless")
        self.stored_answer(same)
        self.call("forget")
        last = min(damaged.rglob("*.kvs"), key=lambda path: path.stat().st_mtime_ns)
        last.write_bytes(last.read_bytes()[:-1])
        expect("a damaged entry", self.stored_answer(same), own_hit, is_exact=False, is_hit=False)
        expect("after its repair", self.stored_answer(same), own_hit, is_exact=False)
        for setting in ("memory", "memory-mix"):
            self.open_store("memory://", setting)
            self.stored_answer(same)
            expect(f"lossy, {setting}", self.stored_answer(same), own_hit, nearer=1, is_exact=False)
        if noise:
            self.compare_pages(same, noise)

    def compare_pages(self, tokens, noise):
        """Where equal pages need not give equal logprobs, the pages themselves are compared."""
        self.open_store("memory://", "memory-lossless")
        digests = []
        for _ in range(2):
            cached, _ = self.stored_answer(tokens)
            digests.append(self.call("in_worker", "page_digests"))
        pairs = zip(*digests, strict=True)
        equal = [len(set(a) & set(b) - {0}) * size for (size, a), (_, b) in pairs]
        self.is_sound &= (passed := min(equal) >= cached > 0)
        self.say("pages", passed=passed, cached=cached, equal_tokens=equal, noise=noise)

    def time(self):
        """Times misses beside the engine without a connector, and hits, at the default setting."""
        self.open_store("memory://", "memory", timed=True)
        tokens = self.options.tokens
        tests = {
            "miss": (7, lambda: ("generate", [self.text(tokens)])),
            "pause": (3, lambda: ("longest_pause", self.text(tokens))),
            "batch": (3, lambda: ("generate", [self.text(tokens // 2) for _ in range(16)], 64)),
        }
        for test, (repeats, make) in tests.items():
            seconds = {kind: [] for kind in self.engines}
            for request in (make() for _ in range(repeats)):
                for kind, engine in self.engines.items():
                    seconds[kind].append(engine.call(*request)["seconds"])
                    engine.call("forget")
            ms = {kind: round(1e3 * statistics.median(each), 1) for kind, each in seconds.items()}
            preempted = {kind: engine.call("preemptions") for kind, engine in self.engines.items()}
            self.say(test, ms=ms, ratio=round(ms["kvcodec"] / ms["none"], 3), preemptions=preempted)
        before, request, hits = self.call("in_worker", "store_stats"), [self.text(tokens)], []
        for _ in range(8):
            hits.append(self.call("generate", request))
            self.call("forget")
        after = self.call("in_worker", "store_stats")
        raw, size = (after[name] - before[name] for name in ("raw_bytes_stored", "bytes_stored"))
        ms = round(1e3 * statistics.median(each["seconds"] for each in hits[1:]), 1)
        own = [self.engines["none"].call("generate", request)["seconds"] for _ in range(8)]
        own_ms = round(1e3 * statistics.median(own[1:]), 1)
        self.say(
            "hit", ms=ms, vllms_own_ms=own_ms, cached=hits[-1]["cached"], raw_bytes=raw, bytes=size
        )
        self.say("one state", **self.call("in_worker", "latest_state"))
        memory = self.call("in_worker", "connector_gpu_memory")
        self.say("store", dropped=after["dropped"], connector_gpu_mb=memory)
        self.open_store("memory://", "memory")  # This frees the pinned memory for the next model.


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    names, add = [*LARGE_MODELS, *SMALL_MODELS], parser.add_argument
    add("--models", nargs="+", choices=names, default=list(LARGE_MODELS))
    add("--tokens", type=int, default=8192, help="of a timed prompt; checks take half as many")
    add("--checks-only", action="store_true")
    add("--output", type=Path, default=Path("vllm-results"), help="for the engines' logs")
    add("--engine", type=json.loads, default={}, metavar="JSON", help="more arguments for vllm.LLM")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        models = [Model(name, options, Path(scratch)) for name in options.models]
        try:
            with ThreadPoolExecutor(len(names) * 2) as threads:
                for model in models:
                    for kind in model.engines:
                        threads.submit(model.attempt, model.start, kind)
            started = [model for model in models if model.is_sound]
            with ThreadPoolExecutor(len(names)) as threads:
                for model in started:
                    threads.submit(model.attempt, model.check)
            for model in started:
                if model.is_timed:
                    model.attempt(model.time)
        finally:
            for model in models:
                for engine in model.engines.values():
                    engine.kill()
    return 0 if all(model.is_sound for model in models) else 1


if __name__ == "__main__":
    sys.exit(main())
