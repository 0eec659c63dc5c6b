"""Times `mix=True` and profiles at Llama-3-8B's shape, beside the default and the raw copy.

Usage: python benchmarks/mixing_speed.py MODEL --text FILE... [--profile FILE...] [--device cpu]

The model's real cache of the texts is widened as mixing_workload.py describes, and its rate is held
against the real one. The profiles are that model's.
"""

import argparse
import itertools
from functools import partial
from pathlib import Path

import torch
from mixing_workload import real_cache, widened

import kvcodec
from kvcodec.bench.timing import gpu_memory, gpu_time, wall_time
from kvcodec.bench.workload import grown, require, require_sound, stacked
from kvcodec.evaluation.model import Model
from kvcodec.evaluation.texts import read_text

LAYERS, PAGE_SIZE, REPEATS = 32, 16, 11
# In bits a value. A wide layer spreads the basis and the notes of a block over more values.
RATE_TOLERANCE = 0.1


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--text", nargs="+", type=Path, required=True)
    parser.add_argument("--profile", nargs="+", type=kvcodec.Profile.load, default=[])
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--tokens", type=int, help="8,192 on a GPU and 1,024 on the CPU")
    return parser.parse_args()


def compressed(name, cache, real, options, real_options):
    """Returns the cache's .kvc, whose rate must be the real cache's."""
    data, of_real = kvcodec.compress(cache, **options), kvcodec.compress(real, **real_options)
    bits, real_bits = (kvcodec.info(each).bits_per_value for each in (data, of_real))
    print(f"{name}: {bits:.3f} bits a value; the real cache takes {real_bits:.3f}", flush=True)
    require(abs(bits - real_bits) < RATE_TOLERANCE, "the rate is not the real model's")
    if "profile" not in options:
        require_sound(cache, data)
    return data


class GpuBench:
    def __init__(self, like):
        raw, tokens = stacked(like), like.tokens
        host = torch.empty_like(raw, device="cpu", pin_memory=True)
        self.downloading = wall_time(partial(host.copy_, raw), REPEATS)
        self.uploading = wall_time(partial(raw.copy_, host), REPEATS)
        print(f"raw copy: {1e3 * self.uploading:.2f} ms up, {1e3 * self.downloading:.2f} ms down")
        _, layers, heads, _, dim = raw.shape
        pages = tokens // PAGE_SIZE
        self.pool = raw.new_empty(2, layers, pages, PAGE_SIZE, heads, dim).transpose(3, 4)
        self.pages = [list(kind) for kind in self.pool]
        slots = torch.randperm(pages)[:, None] * PAGE_SIZE + torch.arange(PAGE_SIZE)
        self.slots, self.ids = slots.flatten().to(raw.device), list(range(tokens))
        self.where = (
            ...,
            self.slots // PAGE_SIZE,
            slice(None),
            self.slots % PAGE_SIZE,
            slice(None),
        )

    def show(self, name, call, peer):
        seconds, memory = wall_time(call, REPEATS), gpu_memory(call)
        print(
            f"  {name:52} {1e3 * seconds:7.2f} ms, {peer / seconds:5.2f} times as fast as the raw "
            f"copy, {memory / 1e6:4.0f} MB",
            flush=True,
        )

    def require_restored(self, restore, data, profile):
        """Compares some tokens with the CPU's, and looks for unwritten rows."""
        self.pool.fill_(torch.nan)
        restore()
        first = len(self.ids) // 2
        expected = stacked(kvcodec.decompress(data, profile=profile, tokens=(first, first + 64)))
        got = self.pool[self.where][first : first + 64].movedim(0, 3).float().cpu()
        gaps = (got - expected).flatten(2).norm(dim=2) / got.flatten(2).norm(dim=2)
        require(
            bool(gaps.max() < 0.01 and self.pool.isfinite().all()), "the GPU and the CPU differ"
        )

    def run(self, cache, data, options):
        profile, pages, slots = options.get("profile"), self.pages, self.slots
        data = torch.frombuffer(bytearray(data), dtype=torch.uint8).pin_memory()
        restore = partial(kvcodec.decompress_into, data, *pages, slots=slots, profile=profile)
        for verify in (False, True):
            self.require_restored(call := partial(restore, verify=verify), data, profile)
            self.show(f"decompress_into from pinned memory, {verify=}", call, self.uploading)
        ready = kvcodec.plan(data, profile=profile)
        seconds = gpu_time(partial(ready.run, *pages, slots=slots))
        print(f"  {'decoding alone':52} {1e3 * seconds:7.2f} ms")

        self.pool[self.where] = stacked(cache).movedim(3, 0)
        paged, salts = kvcodec.KVCache(*pages, rope=cache.rope), itertools.count()
        with kvcodec.PrefixStore(
            "memory://", "benchmark", max_bytes=4 * len(data), **options
        ) as store:

            def put():
                coded = store.put(self.ids, paged, slots=slots, salt=next(salts))
                require(coded == len(self.ids), "a put is short")

            for _ in range(5):  # This fills the budget.
                put()
            self.show("put from pages, evicting", put, self.downloading)
            store.put(self.ids, paged, slots=slots)
            written = self.pool.clone()
            get_into = partial(store.get_into, self.ids, *pages, slots=slots)
            restore()
            error = (self.pool.float() - written).std()
            self.pool.fill_(torch.nan)
            require(get_into() == len(self.ids), "the hit is short")
            require(bool((self.pool.float() - written).std() < 1.1 * error), "the hit is off")
            self.show("get_into pages", get_into, self.uploading)


def time_on_cpu(cache, data, options):
    profile, values = options.get("profile"), cache.layout().size
    out = torch.empty_like(stacked(cache))
    for threads in (1, 2):
        save = partial(kvcodec.compress, cache, threads=threads, **options)
        restore = partial(
            kvcodec.decompress_into, data, *map(list, out), profile=profile, threads=threads
        )
        each = [1e9 * wall_time(call, REPEATS) / values for call in (save, restore)]
        print(f"  {threads=}: {each[0]:.2f} ns a value to compress, {each[1]:.2f} to decompress")


def main():
    arguments = parse_arguments()
    device, on_gpu = arguments.device, arguments.device != "cpu"
    print(torch.cuda.get_device_name() if on_gpu else "CPU")
    texts, tokens = (
        list(map(read_text, arguments.text)),
        arguments.tokens or (8192 if on_gpu else 1024),
    )
    real = real_cache(Model.load(arguments.model, device), texts, tokens)
    cache = grown(real, LAYERS if on_gpu else 8, tokens, device, noise=0)
    measure = GpuBench(cache).run if on_gpu else time_on_cpu
    for name, options in {"default": {}, "mix=True": {"mix": True}}.items():
        measure(cache, compressed(name, cache, real, options, options), options)
    for small in arguments.profile:
        cache, profile = widened(real, small, LAYERS, device)
        name, options = f"{profile.preset}, {profile.nbytes / 1e6:.0f} MB", {"profile": profile}
        measure(cache, compressed(name, cache, real, options, {"profile": small}), options)


if __name__ == "__main__":
    main()
