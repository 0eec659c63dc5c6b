"""The commands for whole caches: compress, decompress, info and verify."""

import json
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer

import kvcodec
from kvcodec import files
from kvcodec.arrays import as_tensor, resolve_device
from kvcodec.atomic import atomic_file
from kvcodec.cli.options import (
    Codec,
    Device,
    Force,
    Input,
    Json,
    Output,
    ProfileFile,
    Threads,
    check_output,
    load_profile,
    parse_range,
)
from kvcodec.cli.terminal import byte_size, progress_bar, say
from kvcodec.compression import Compression
from kvcodec.errors import KVCodecError
from kvcodec.files.reading import map_open_file, mapped, naming
from kvcodec.outputs import FileOutput
from kvcodec.quality import measure_errors
from kvcodec.rate import Setting


def compress(
    source: Input,
    out: Output,
    error: Annotated[
        float | None,
        typer.Option(help="RMS error, as a share of the values' spread.  [default: 0.07]"),
    ] = None,
    bits: Annotated[float | None, typer.Option(help="Bits per value, counting every byte.")] = None,
    max_error: Annotated[float | None, typer.Option(help="Largest error of any value.")] = None,
    kl: Annotated[
        float | None, typer.Option(help="With a profile: the KL divergence.  [default: 0.004]")
    ] = None,
    profile: ProfileFile = None,
    lossless: Annotated[bool, typer.Option("--lossless", help="Keep every bit.")] = False,
    codec: Codec = "tkv2",
    rope_theta: Annotated[
        float | None, typer.Option(help="The model's RoPE base, if IN does not say. Saves bits.")
    ] = None,
    device: Device = "cpu",
    threads: Threads = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Compress a safetensors, npz or npy cache into a .kvc file; by default with loss."""
    setting: dict[str, Any] = {
        "error": error,
        "bits": bits,
        "max_error": max_error,
        "kl": kl,
        "lossless": lossless,
    }
    Setting.one_of(**setting)
    check_output(source, out, force)
    if out.suffix.lower() in (".safetensors", ".npz", ".npy"):
        raise KVCodecError(f"{out} would not be what its name says; end it in .kvc")
    if files.file_type(source) == "kvc":
        raise KVCodecError(f"{source} is compressed already; `kvcodec decompress` expands it")
    device, setting["profile"] = resolve_device(device), load_profile(profile)
    loaded = kvcodec.load(source)
    cache = kvcodec.KVCache.assemble(
        loaded.layout(), lambda a: as_tensor(loaded.array(a)).to(device)
    )
    if rope_theta is not None:
        cache.rope = kvcodec.Rope(rope_theta)
    with atomic_file(out, overwrite=force) as file:
        with progress_bar("compressing") as progress:
            compression = Compression(
                cache, codec=codec, threads=threads, progress=progress, **setting
            )
            compression.write(FileOutput(file))
        data = map_open_file(file)
        with progress_bar("checking") as progress:
            errors = measure_errors(
                cache, data, profile=setting["profile"], threads=threads, progress=progress
            )
        described = kvcodec.info(data)
    if as_json:
        sizes = {name: getattr(described, name) for name in ("size", "raw_size", "ratio")}
        made = {f"{name}_error": value for name, value in errors._asdict().items()}
        print(json.dumps(sizes | {"bits_per_value": described.bits_per_value} | made))
        return
    say(f"{source}: {_shapes(described)}")
    say(f"{out}: {_sizes(described)}")
    if lossless:
        say("lossless: every bit was decoded again and compared")
        return
    say(
        f"lossy: RMS error {errors.relative:.1%} of the spread ({errors.worst_relative:.1%} in the "
        f"worst layer), largest error {errors.largest:.3g}"
    )
    if profile:
        say("a profile puts the error where the model hardly feels it; see `kvcodec eval`")
    elif cache.rope is None:
        say("no RoPE is known for these keys; if the model has it, --rope-theta saves bits")


def decompress(
    source: Input,
    out: Output,
    tokens: Annotated[str | None, typer.Option(metavar="A:B", help="Only these tokens.")] = None,
    dtype: Annotated[
        str | None, typer.Option(help="f32, f16, bf16 or fp8.  [default: as compressed]")
    ] = None,
    profile: ProfileFile = None,
    device: Device = "cpu",
    threads: Threads = None,
    force: Force = False,
) -> None:
    """Expand a .kvc file into the type that OUT ends in: .safetensors, .npz or .npy."""
    wanted = parse_range("--tokens", tokens)
    check_output(source, out, force)
    if out.suffix.lower() not in (".safetensors", ".npz", ".npy"):
        raise KVCodecError(f"the name {out} must end in .safetensors, .npz or .npy")
    data, loaded = mapped(source), load_profile(profile)
    with naming(source), progress_bar("decompressing") as progress:
        cache = kvcodec.decompress(
            data,
            device=device,
            dtype=dtype,
            tokens=wanted,
            profile=loaded,
            threads=threads,
            progress=progress,
        )
    kvcodec.save(cache, out, overwrite=force)
    say(
        f"{out}: {len(cache.keys)} layers, {cache.tokens:,} tokens, {byte_size(out.stat().st_size)}"
    )
    if out.suffix.lower() == ".npy" and cache.layout().attributes.to_json():
        say("npy holds the numbers only; .safetensors and .npz keep RoPE, start and metadata too")


def info(source: Input, as_json: Json = False) -> None:
    """Describe a .kvc file, from its header."""
    data = mapped(source)
    with naming(source):
        described = kvcodec.info(data)
    if as_json:
        print(json.dumps(described.to_dict()))
        return
    plain = described.to_dict()
    ((name, value),) = described.setting.items()
    rows = {
        "format": f".kvc version {described.version}, codec {described.codec}",
        "setting": name if name == "lossless" else f"{name} {value:g} (lossy)",
        "profile": described.profile or "none",
        "cache": _shapes(described),
        "size": _sizes(described),
        "start": _distinct(described.start),
        "rope": _distinct(plain["rope"]),
        "metadata": json.dumps(described.metadata, ensure_ascii=False),
    }
    for name, text in rows.items():
        say(f"{name:9} {text if len(text) <= 400 else text[:400] + '... (see --json)'}")


def verify(
    sources: Annotated[list[Path], typer.Argument(metavar="IN...", show_default=False)],
    threads: Threads = None,
) -> None:
    """Check every checksum of .kvc files, and decode every stream."""
    for source in sources:
        data = mapped(source)
        with naming(source), progress_bar("verifying") as progress:
            kvcodec.verify(data, threads=threads, progress=progress)
        say(f"{source}: ok")


def _shapes(described: kvcodec.Info) -> str:
    def forms(each: Any) -> str:
        return _distinct([f"{list(form.shape)} {form.dtype}" if form else None for form in each])

    values = forms(described.values or [None])
    return (
        f"{described.layers} layers, {described.tokens:,} tokens; "
        f"keys {forms(described.keys)}; values {values}"
    )


def _sizes(described: kvcodec.Info) -> str:
    text = f"{byte_size(described.size)} from {byte_size(described.raw_size)}"
    if described.bits_per_value is None:
        return text
    return f"{text}, ratio {described.ratio:.2f}x, {described.bits_per_value:.2f} bits/value"


def _distinct(value: Any) -> str:
    """A per-layer value, with like layers counted together."""
    counts = Counter(map(_phrase, value if isinstance(value, list) else [value]))
    if len(counts) == 1:
        return next(iter(counts))
    return " and ".join(f"{text} (in {count})" for text, count in counts.items())


def _phrase(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(
            f"{len(entry)} {name}" if isinstance(entry, tuple) else f"{name} {entry}"
            for name, entry in value.items()
        )
    return "none" if value is None else str(value)
