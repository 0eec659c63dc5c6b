"""The commands for whole caches: compress and decompress."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import kvcodec
from kvcodec import files
from kvcodec.cli import flags, kinds, phrases
from kvcodec.cli.paths import Job, Rules, holds_data, jobs_of, run_jobs
from kvcodec.cli.removal import Removal, why_not_removable
from kvcodec.cli.terminal import byte_size, progress_bar, say, say_json
from kvcodec.coding.rate import Setting
from kvcodec.container.origin import Origin
from kvcodec.errors import KVCodecError
from kvcodec.files.kvc_inputs import kvc_header
from kvcodec.runtime.atomic import protect_inputs
from kvcodec.runtime.checkpoints import model_files
from kvcodec.runtime.paths import STREAM, identity_of, shown
from kvcodec.runtime.workspace import Workspace

if TYPE_CHECKING:
    from kvcodec.files.packing import Packed
    from kvcodec.files.unpacking import Unpacked

_ROPE_SOURCES = {
    "given": "as given",
    "config": "from the model's config",
    "profile": "from the profile",
    "file": "from the file",
    "keys": "found from the keys",
}


def compress(
    paths: flags.Paths = None,
    output: flags.OutputPath = None,
    error: Annotated[
        float | None,
        typer.Option(help="RMS error, as a share of the values' spread.  [default: 0.07]"),
    ] = None,
    bits: Annotated[float | None, typer.Option(help="Bits per value, counting every byte.")] = None,
    max_error: Annotated[float | None, typer.Option(help="Largest error of any value.")] = None,
    kl: Annotated[
        float | None, typer.Option(help="With a profile: the KL divergence.  [default: 0.004]")
    ] = None,
    profile: flags.ProfileFile = None,
    any_weights: flags.AnyWeights = False,
    lossless: Annotated[bool, typer.Option("--lossless", help="Keep every bit.")] = False,
    mix: flags.Mix = False,
    codec: flags.Codec = "tkv2",
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="Take RoPE from this model, or folder.")
    ] = None,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Take RoPE from this config.json.")
    ] = None,
    rope_theta: Annotated[
        float | None,
        typer.Option(help="The RoPE base, or 0 for none.  [default: as the keys show]"),
    ] = None,
    keys: Annotated[
        str | None, typer.Option(metavar="PATTERN", help="The keys' names, as in 'k_*'.")
    ] = None,
    values: Annotated[str | None, typer.Option(metavar="PATTERN", help="The values'.")] = None,
    axes: Annotated[
        str | None,
        typer.Option(help="Also layers and kv, if stacked.  [default: batch,heads,tokens,dim]"),
    ] = None,
    heads: Annotated[
        int | None, typer.Option(help="KV heads, if they share an axis with dim.")
    ] = None,
    device: flags.Device = "cpu",
    threads: flags.Threads = None,
    force: flags.Force = False,
    as_json: flags.Json = False,
    to_stdout: flags.Stdout = False,
    recursive: flags.Recursive = False,
    remove: flags.Remove = False,
    quiet: flags.Quiet = False,
) -> None:
    """Compress cache files, by default with loss.

    IN is a safetensors, npz, npy, torch.save, mlx-lm or llama.cpp file, or - for stdin. OUT is a
    file, a folder, or - for stdout; without it, IN.kvc is written. --rm needs --lossless, or
    --force, since a lossy .kvc cannot give its input back.
    """
    from kvcodec.files import configs, formats, unpacking

    options: dict[str, Any] = {"error": error, "bits": bits, "max_error": max_error, "kl": kl}
    Setting.one_of(lossless=lossless, **options)  # Refuses a bad setting once, not for each file.
    if sum(source is not None for source in (model, config, rope_theta)) > 1:
        raise KVCodecError("--model, --config and --rope-theta exclude each other; give one")
    further_inputs = [path for path in (profile, *model_files(model or config)) if path]
    in_use = set(map(identity_of, further_inputs))
    rules = Rules(
        is_input=kinds.may_be_cache,
        is_wanted=lambda path: identity_of(path) not in in_use and kinds.is_to_compress(path),
        name=lambda path: f"{Path(path).name}.kvc",
    )
    jobs = jobs_of(paths, output, rules, to_stdout=to_stdout, recursive=recursive, quiet=quiet)
    for job in jobs:
        if formats.suffix_of(job.out) in (*formats.WRITERS, "pt") and job.out != job.source:
            raise KVCodecError(f"{job.out} would not be what its name says; end it in .kvc")
    if remove and not (lossless or force) and not all(map(why_not_removable, jobs)):
        raise KVCodecError(
            "--rm would leave only a lossy copy; add --lossless, or --force to accept the loss"
        )
    if rope_theta is not None:
        options["rope"] = kvcodec.Rope(rope_theta) if rope_theta else None
    if model is not None:
        options["config"] = configs.config_of_model(model)
    if config is not None:
        options["config"] = configs.read_config(config)
    loaded = flags.load_profile(profile)
    if loaded and model and (warning := loaded.check_weights(model, any_weights=any_weights)):
        if not quiet:
            say(f"check: {warning}", to_stderr=True)
    options |= {"lossless": lossless, "mix": mix, "profile": loaded, "codec": codec}
    options |= {"keys": keys, "values": values, "axes": axes, "heads": heads}
    options |= {"device": device, "threads": threads, "overwrite": force}

    def work(job: Job) -> None:
        protect_inputs(job.out, *further_inputs)
        removal = Removal.prepare(job, quiet=quiet) if remove else None
        with progress_bar("compressing", quiet=quiet) as progress:
            packed = files.compress_file(job.source, job.out, progress=progress, **options)
        if as_json:
            say_json(_figures(job, packed), to_stderr=job.out == STREAM)
        elif not quiet:
            say(*_summary(job, packed, mix=mix), to_stderr=job.out == STREAM)
        if not removal:
            return
        if identity_of(job.source) in in_use:
            raise removal.refusal("it is the profile, or one of the model's files")
        if not force and unpacking.restored_digest(job.out, threads=threads) != removal.digest:
            raise removal.refusal(
                f"{job.out} does not restore it byte for byte; --force accepts that"
            )
        removal.finish()

    run_jobs(work, jobs)


def _figures(job: Job, packed: "Packed") -> dict[str, object]:
    """Returns what `compress --json` prints for one file."""
    described = packed.info.to_dict()
    return (
        {"input": job.source, "output": job.out}
        | {name: described[name] for name in ("size", "raw_size", "ratio", "bits_per_value")}
        | {f"{name}_error": value for name, value in packed.errors._asdict().items()}
        | {name: described[name] for name in ("origin", "rope", "mixed")}
        | {"rope_source": packed.rope_source, "reading": packed.reading, "doubts": packed.doubts}
    )


def _summary(job: Job, packed: "Packed", *, mix: bool) -> list[str]:
    """Returns the lines that `compress` prints for one file."""
    described, errors, origin = packed.info, packed.errors, packed.info.origin
    assert origin is not None
    read = f"{shown(job.source)}: {origin.format}"
    written = f"{shown(job.out, 'standard output')}: {phrases.sizes(described)}"
    if not packed.reading:
        return [f"{read}, kept exactly, since {origin.caveat}", written]
    rope = f"{phrases.ropes(described)} ({_ROPE_SOURCES[packed.rope_source]})"
    if described.rope is None and packed.rope_source == "keys":
        rope = "none found in the keys; if the model has it, --model or --config helps"
    lines = [
        f"{read}, {phrases.shapes(described)}",
        f"read: {packed.reading}",
        f"RoPE: {rope}",
        *(f"check: {doubt}" for doubt in packed.doubts),
    ]
    if origin.caveat:
        lines.append(f"note: it can come back in its own format only, since {origin.caveat}")
    if mix and not described.mixed:
        lines.append(
            "note: the tokens are not mixed; --mix falls back to plain coding for a small cache, "
            "uneven layers, a constant array, rows of zeros or a very fine error"
        )
    if "lossless" in described.setting:
        return [*lines, written, "lossless: every bit was decoded again and compared"]
    lines += [
        written,
        f"lossy: RMS error {errors.relative:.1%} of the spread ({errors.worst_relative:.1%} in the "
        f"worst layer), largest error {errors.largest:.3g}",
    ]
    if described.profile:
        lines.append("a profile puts the error where the model hardly feels it; see `kvcodec eval`")
    return lines


def decompress(
    paths: flags.Paths = None,
    output: flags.OutputPath = None,
    format: Annotated[
        str | None, typer.Option(help="original, safetensors, npz or npy, whatever OUT ends in.")
    ] = None,
    tokens: Annotated[str | None, typer.Option(metavar="A:B", help="Only these tokens.")] = None,
    dtype: Annotated[
        str | None, typer.Option(help="f32, f16, bf16 or fp8.  [default: as compressed]")
    ] = None,
    profile: flags.ProfileFile = None,
    device: flags.Device = "cpu",
    threads: flags.Threads = None,
    force: flags.Force = False,
    to_stdout: flags.Stdout = False,
    recursive: flags.Recursive = False,
    remove: flags.Remove = False,
    quiet: flags.Quiet = False,
) -> None:
    """Turn .kvc files back into the files that they came from.

    IN may be - for stdin. OUT is a file, a folder, or - for stdout; without it, IN loses its .kvc.
    If OUT ends in another type's .safetensors, .npz or .npy, just the cache is written, as that.
    --rm removes a .kvc only if the output has all that it holds.
    """
    wanted = None if tokens is None else flags.parse_range("--tokens", tokens)
    options: dict[str, Any] = {"format": format, "tokens": wanted, "dtype": dtype}
    converted = None if format == "original" else format
    if not converted and (wanted or dtype):
        converted = "safetensors"
    rules = Rules(
        is_input=kinds.may_be_kvc,
        is_wanted=kinds.is_to_decompress,
        name=lambda path: _restored_name(path, converted),
    )
    jobs = jobs_of(paths, output, rules, to_stdout=to_stdout, recursive=recursive, quiet=quiet)
    if remove and (wanted or dtype) and not all(map(why_not_removable, jobs)):
        raise KVCodecError("--rm does not go with --tokens or --dtype, which leave something out")
    options |= {"profile": flags.load_profile(profile), "device": device, "threads": threads}

    def work(job: Job) -> None:
        protect_inputs(job.out, profile)
        removal = Removal.prepare(job, quiet=quiet) if remove else None
        with progress_bar("decompressing", quiet=quiet) as progress:
            done = files.decompress_file(
                job.source, job.out, progress=progress, overwrite=force, **options
            )
        left_out = _left_out(done)
        if not quiet:
            layout, size = done.layout, byte_size(done.size)
            held = f"{phrases.extent(len(layout.keys), layout.tokens)}, " if layout.size else ""
            written = f"{shown(job.out, 'standard output')}: {done.format}, {held}{size}"
            say(written, *left_out, to_stderr=job.out == STREAM)
        if removal and left_out:
            raise removal.refusal(f"{job.out} does not have all that it holds")
        if removal:
            removal.finish()

    run_jobs(work, jobs)


def _left_out(done: "Unpacked") -> list[str]:
    """Returns a line for each thing that the .kvc holds and the output's format does not."""
    lines = []
    if done.origin and not done.restored:
        lines.append(f"just the cache, without the rest of the {done.origin.format} file")
    if done.format == "npy" and not done.restored and done.layout.attributes.to_json():
        lines.append("npy holds the numbers only; the other types keep RoPE and metadata")
    return lines


def _restored_name(source: str, converted: str | None) -> str:
    """Names the output after the .kvc. No text from inside the file becomes part of a path."""
    from kvcodec.files.formats import SUFFIXES, suffix_of

    name = Path(Path(source).name)
    stem = name.stem if suffix_of(name) == "kvc" else f"{name}.out"
    try:
        # A pipe can be read only once.
        origin = _origin(source) if holds_data(source) else None
    except Exception:  # The job itself will report what is wrong with the file.
        origin = None
    if origin and not converted:
        return stem if suffix_of(stem) else f"{stem}.{SUFFIXES.get(origin.format, 'out')}"
    suffix = converted or "safetensors"
    return stem if suffix_of(stem) == suffix else f"{stem}.{suffix}"


def _origin(source: str) -> Origin | None:
    with Workspace() as workspace:
        return kvcodec.info(kvc_header(workspace, source)).origin
