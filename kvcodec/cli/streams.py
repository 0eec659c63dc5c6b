"""The commands for one bare TKV1 stream, with the flags of cram-codec's `kvc`."""

import math
import re
import time
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from kvcodec import tkv1
from kvcodec.cli import flags
from kvcodec.cli.paths import have_same_extension, holds_data
from kvcodec.cli.terminal import say_json
from kvcodec.errors import KVCodecError, brief, positive_number, whole_number
from kvcodec.runtime.atomic import check_output
from kvcodec.runtime.inputs import first_bytes
from kvcodec.runtime.paths import naming
from kvcodec.runtime.workspace import Workspace
from kvcodec.tkv1.stream import MAGIC, require_magic


def encode(
    source: flags.Input,
    out: flags.Output,
    shape: Annotated[str, typer.Option(metavar="HxTxD", help="Heads, tokens and head dimension.")],
    kind: Annotated[str, typer.Option(metavar="k|v", help="Keys or values.")],
    rmse: Annotated[float | None, typer.Option(help="RMS error.")] = None,
    maxabs: Annotated[float | None, typer.Option(help="Largest error.")] = None,
    bpv: Annotated[float | None, typer.Option(help="Bits per value.")] = None,
    post: Annotated[bool, typer.Option("--post", help="Do not undo RoPE first.")] = False,
    sink: Annotated[int, typer.Option(help="Leading tokens that get a finer step.")] = 4,
    sinkdiv: Annotated[int, typer.Option(help="How many times finer.")] = 16,
    block: Annotated[int, typer.Option(help="Tokens per block.")] = 128,
    noar: Annotated[
        bool, typer.Option("--noar", help="No prediction from the last token.")
    ] = False,
    theta: Annotated[float, typer.Option(help="RoPE base.")] = 1e5,
    prefill: Annotated[int | None, typer.Option(help="Tokens that the statistics see.")] = None,
    gpu: Annotated[bool, typer.Option("--gpu", help="GPU layout. Keys need --post.")] = False,
    lanech: Annotated[int, typer.Option(help="Channels per GPU lane; 0 is all.")] = 0,
    threads: flags.Threads = None,
    force: flags.Force = False,
) -> None:
    """Encode raw little-endian f32 as a TKV1 stream."""
    if sum(target is not None for target in (rmse, maxabs, bpv)) != 1:
        raise KVCodecError("give exactly one of --rmse, --maxabs and --bpv")
    if not re.fullmatch(r"[0-9]{1,10}x[0-9]{1,10}x[0-9]{1,10}", shape):
        raise KVCodecError(f"--shape takes heads x tokens x dim, as in 8x1024x128: {brief(shape)}")
    if gpu and kind == "k" and not post:
        raise KVCodecError("--gpu takes keys that are already un-rotated; add --post")
    check_output(source, out, overwrite=force)
    if have_same_extension(source, out) and holds_data(out) and not _is_stream(out):
        raise _second_input(out)
    settings: dict[str, Any] = {
        "kind": kind,
        "pre_rope": not post,
        "sink": sink,
        "sink_div": sinkdiv,
        "block": block,
        "ar": not noar,
        "theta": theta,
        "gpu": gpu,
        "lane_ch": lanech,
        "threads": threads,
    }
    with Workspace() as workspace:
        sizes, raw = [int(size) for size in shape.split("x")], workspace.input(source)
        if not 0 < sizes[0] * sizes[2] < 2**32 or len(raw) != 4 * math.prod(sizes):
            raise KVCodecError(
                f"{source} has {len(raw):,} bytes, which is not f32 of shape {shape}"
            )
        x, started = raw.view("<f4").reshape(sizes), time.perf_counter()
        if bpv is not None:
            step = tkv1.step_for_bpv(x, bpv, **settings)
        elif rmse is not None:
            # Rounding errors are uniform, so their RMS is the step over sqrt(12).
            step = positive_number("--rmse", rmse) * math.sqrt(12)
        else:
            # An error is at most half a step, but RoPE mixes the errors of two channels.
            factor = 2 if kind == "v" or post else math.sqrt(2)
            step = positive_number("--maxabs", maxabs) * factor
        stream = tkv1.encode(x, step=step, prefill=prefill, **settings)
        seconds = time.perf_counter() - started
        difference = tkv1.decode(stream, threads=threads).astype(np.float64) - x
        with workspace.output(out, overwrite=force) as file:
            file.write(stream)
    summary = {
        "bytes": len(stream),
        "bpv": 8 * len(stream) / x.size if x.size else None,
        "step": step,
        "rmse": math.sqrt(np.square(difference).sum() / max(x.size, 1)),
        "maxabs": float(np.abs(difference).max(initial=0)),
        "seconds": seconds,
    }
    say_json(summary)


def decode(
    source: flags.Input,
    out: flags.Output,
    tokens: Annotated[
        str | None, typer.Option("--range", metavar="T0:T1", help="Only these tokens.")
    ] = None,
    reps: Annotated[int, typer.Option(help="Decode this often, and report the best time.")] = 1,
    threads: flags.Threads = None,
    force: flags.Force = False,
) -> None:
    """Decode a TKV1 stream to raw little-endian f32."""
    wanted = flags.parse_range("--range", tokens)
    check_output(source, out, overwrite=force)
    if holds_data(out) and _is_stream(out):
        raise _second_input(out)
    with Workspace() as workspace:
        stream, best = workspace.input(source, require_magic), math.inf
        for _ in range(whole_number("--reps", reps, 1, 10**6)):
            started = time.perf_counter()
            with naming(source):
                x = tkv1.decode(stream, *wanted, threads=threads)
            best = min(best, time.perf_counter() - started)
        with workspace.output(out, overwrite=force) as file:
            file.write(x.reshape(-1).data)
    say_json(dict(zip(("heads", "tokens", "hd"), x.shape, strict=True), seconds=best))


def _is_stream(path: Path) -> bool:
    return first_bytes(path, len(MAGIC)) == MAGIC


def _second_input(out: Path) -> KVCodecError:
    """Returns the refusal for a pattern such as `*.tkv` that matched exactly two files."""
    return KVCodecError(f"{out} looks like a second input; to replace it, remove it first")
