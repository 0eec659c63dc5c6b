"""Does work whose results must not depend on the processor, for tests/aarch64/ to compare.

`python -m support.portability OUT.npz` saves the results. Each is named `group/case`.
"""

import json
import platform
import sys

import numpy as np
import torch

import kvcodec
from kvcodec import KVCache, KVCodecError, Profile, Rope, tkv1
from kvcodec.container.header import MAGIC
from support.caches import INDEX, ROOT, SAMPLE, arrays, pieces_of, resealed, vector

GOLDEN = ROOT / "tests/data/golden"
PROFILES = ["profile_v1/profile", "profile_v1/deep", "profile_v2/profile"]
PROFILE = GOLDEN / "profile_v2/profile.safetensors"
DTYPES = ["bfloat16", "float16", "float32", "float8_e4m3fn", "float8_e5m2"]
SETTINGS = [
    {},
    {"bits": 3},
    {"max_error": 0.01},
    {"max_error": 1e-9},
    {"lossless": True},
    {"codec": "tkv1"},
    {"mix": True},
]


def bits_of(tensors):
    return b"".join(x.flatten().contiguous().view(torch.uint8).numpy().tobytes() for x in tensors)


def decoded(data, **options):
    cache = kvcodec.decompress(data, **options)
    return bits_of([*arrays(cache), *cache.states.values(), *cache.exact_rows.values()])


def outcome(function, *arguments, **options):
    """A refusal is a result too, which must be the same everywhere."""
    try:
        return function(*arguments, **options)
    except KVCodecError as error:
        return f"refused: {error}".encode()


def golden_containers():
    """Yields each .kvc by its file's name, also those inside store entries."""
    for path in sorted(GOLDEN.rglob("*.kv[cs]")):
        _, magic, rest = path.read_bytes().partition(MAGIC)
        if magic:  # A store's mark has none.
            yield str(path.relative_to(GOLDEN)), magic + rest


def profiled(data, profile):
    cache = kvcodec.decompress(data, profile=profile, dtype="f32")
    return torch.cat([x.flatten() for x in arrays(cache)]).numpy()


def golden_results():
    loaded = (Profile.load(GOLDEN / f"{name}.safetensors") for name in PROFILES)
    profiles = {profile.hash: profile for profile in loaded}
    for name, data in golden_containers():
        if needed := kvcodec.verify(data):
            yield f"profiled/{name}", profiled(data, profiles[needed])
        else:
            yield f"golden/{name}", decoded(data)
            for dtype in DTYPES:
                yield f"golden/{name} as {dtype}", outcome(decoded, data, dtype=dtype)


def profile_results():
    cache = kvcodec.load(PROFILE.with_name("decoded.safetensors"))
    data = kvcodec.compress(cache, profile=PROFILE)
    yield "profile/encoded", data
    yield "profile/decoded", profiled(data, PROFILE)


def crate_results():
    for case in INDEX["streams"]:
        name = case["stream"]
        yield f"crate/{name} encoded", tkv1.encode(vector(case["input"]), **case["settings"])
        yield f"crate/{name} decoded", tkv1.decode(vector(name)).tobytes()
    for number, case in enumerate(INDEX["rates"]):
        step = tkv1.step_for_bpv(vector(case["input"]), case["bpv"], **case["settings"])
        yield f"crate/step {number}", step.hex().encode()


def caches():
    """Yields real caches, and ones with the values that processors convert differently.

    Only exact operations make them, so they have the same bits everywhere.
    """
    sample = kvcodec.load(SAMPLE)
    yield "real", KVCache(sample.keys[::15], sample.values[::15], rope=sample.rope)
    keys, values = sample.keys[7][:, :71, :48].float(), sample.values[7][:, :71, :22].float()
    far = {"rope": Rope(5e5, interleaved=True), "start": 1_000_003}
    for dtype in DTYPES:
        layers = ([x.to(getattr(torch, dtype))] for x in (keys, values))
        yield f"ragged {dtype}", KVCache(*layers, **far)
    for exponent in (-140, -70, 60, 120):
        yield f"times 2^{exponent}", KVCache([keys * 2.0**exponent], rope=sample.rope)
    yield "zeros", KVCache([keys * 0])
    for value in (3e4, -5e9, 3e38, torch.inf, torch.nan):
        spiked = keys.clone()
        spiked[1, 40, 5], spiked[2, 9] = value, spiked[2, 9] / 128
        yield f"spike of {value}", KVCache([spiked])


def coding_results():
    for name, cache in caches():
        for setting in SETTINGS:
            case = f"{name} {json.dumps(setting)}"
            data = outcome(kvcodec.compress, cache, threads=2, **setting)
            yield f"encoded/{case}", data
            if data.startswith(MAGIC):
                yield f"decoded/{case}", outcome(decoded, data, threads=2)


def damage_results():
    """Flips bytes behind correct checksums, so that the decoders meet numbers out of range."""
    for name in ("v2_tkv1.kvc", "v2_tkv2.kvc", "v2_tkv2_lossless.kvc", "mix_v2/cache.kvc"):
        header, pieces = pieces_of((GOLDEN / name).read_bytes())
        for number, piece in enumerate(pieces[:3]):
            for at in range(3, len(piece), len(piece) // 12 + 1):
                piece[at] ^= 0xFF
                yield f"damaged/{name} {number} {at}", outcome(decoded, resealed(header, pieces))
                piece[at] ^= 0xFF


def results():
    """Returns an array for each case. Bytes become uint8."""
    found = {"machine": platform.machine().encode()}
    for work in (golden_results, profile_results, crate_results, coding_results, damage_results):
        found.update(work())
    return {
        name: np.frombuffer(result, np.uint8) if isinstance(result, bytes) else result
        for name, result in found.items()
    }


if __name__ == "__main__":
    np.savez(sys.argv[1], **results())
