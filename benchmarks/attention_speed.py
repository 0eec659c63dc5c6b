"""Times quantised attention against torch's SDPA on bf16, and `repeat_kv` against a copy."""

import time
import warnings
from functools import partial

import torch
from attention_workload import DIM, GROUP, HEADS, NEW, TOKENS, Workload
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as sdpa

from kvcodec.attention import repeat_kv
from kvcodec.bench.timing import gpu_memory, gpu_time
from kvcodec.bench.workload import require

BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
SETTINGS = [{"format": name} for name in ("f16", "q8", "q4", "q4_0")]
SETTINGS.append({"format": "q4", "smooth": True, "sinks": 32, "recent": 64})


def grouped(q, k, v):
    mask = causal_lower_right(q.shape[2], k.shape[2]) if q.shape[2] > 1 else None
    return sdpa(q, k, v, attn_mask=mask, enable_gqa=True)


def folded(q, k, v):
    """Folds a GQA group into one head's queries. With no mask, that is right only for decoding."""
    return sdpa(q.reshape(len(q), HEADS, -1, DIM), k, v)


def sdpa_times(work):
    times = {}
    for name, backend in BACKENDS.items():
        for call in (grouped, folded):
            with sdpa_kernel(backend), warnings.catch_warnings(action="ignore"):
                try:
                    call(*work.parts[0])
                except RuntimeError:  # this backend does not take this call
                    continue
                label = f"SDPA {name}, {call.__name__}"
                times[label] = work.time([partial(call, *part) for part in work.parts], repeats=5)
                print(f"  {label:44} {1e3 * times[label]:8.4f} ms")
    return times


def eager_time(step, calls):
    torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(calls):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - started) / calls


for batch, new in ((8, 1), (1, 1), (1, NEW)):
    work = Workload(batch, new)
    print(f"batch {batch}, {new} new over {TOKENS} tokens")
    times = sdpa_times(work)
    peer = min(times, key=times.get) if new == 1 else "SDPA flash, grouped"
    for settings in SETTINGS:
        caches = work.caches(**settings)
        work.check(caches, sinks=settings.get("sinks", 0), recent=settings.get("recent", 0))
        seconds, step = work.time_ours(caches), work.steps(caches)[0]
        label = " ".join(f"{name}={value}" for name, value in settings.items())
        bits = 8 * caches[0].nbytes / (2 * batch * HEADS * caches[0].capacity * DIM)
        print(
            f"  {label:44} {1e3 * seconds:8.4f} ms, {times[peer] / seconds:.2f}x {peer}; "
            f"eager {1e3 * eager_time(step, 64 if new == 1 else 8):.3f} ms; {bits:.3f} bits; "
            f"{gpu_memory(step) / 1e6:.1f} MB more"
        )

heads = GROUP * HEADS
qkv = torch.randn(8, 4096, (heads + 2 * HEADS) * DIM, dtype=torch.bfloat16, device="cuda")
wide = repeat_kv(qkv.requires_grad_(), heads, HEADS)
gradient, copied = torch.randn_like(wide), torch.empty_like(wide)
backward = partial(torch.autograd.grad, wide, qkv, gradient, retain_graph=True)
require(torch.equal(wide[..., -DIM:], qkv[..., -DIM:]), "repeat_kv is wrong")
sums = gradient[..., -GROUP * DIM :].unflatten(2, (GROUP, DIM)).float().sum(2)
require(
    torch.allclose(backward()[0][..., -DIM:].float(), sums, 0.01, 1e-5), "its gradient is wrong"
)
plain = 2 * wide.nbytes / gpu_time(lambda: copied.copy_(gradient))
print(f"a plain copy {plain / 1e9:.0f} GB/s")
for name, run in (("forward", lambda: repeat_kv(qkv, heads, HEADS)), ("backward", backward)):
    rate = (qkv.nbytes + wide.nbytes) / gpu_time(run)
    print(f"repeat_kv {name} {rate / 1e9:.0f} GB/s, {rate / plain:.0%}")
