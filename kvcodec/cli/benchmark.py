"""The bench command."""

from itertools import groupby
from pathlib import Path
from typing import Annotated

import typer

import kvcodec
from kvcodec.cli import flags
from kvcodec.cli.terminal import say, say_json
from kvcodec.coding.options import CODECS
from kvcodec.errors import KVCodecError, brief
from kvcodec.runtime.arrays import resolve_device

_SAMPLE = Path("samples/smollm2-135m.safetensors")


def bench(
    source: Annotated[
        Path | None,
        typer.Argument(metavar="[CACHE]", help="A real cache.  [default: a checkout's sample]"),
    ] = None,
    device: Annotated[
        str | None, typer.Option(help="cpu leaves the GPU out.  [default: cuda, if there is one]")
    ] = None,
    layers: Annotated[int, typer.Option(min=1, help="Of the GPU's cache.")] = 32,
    tokens: Annotated[int, typer.Option(min=1, help="Of the GPU's cache.")] = 8192,
    codec: Annotated[str | None, typer.Option(help="Only tkv2, or only tkv1.")] = None,
    as_json: flags.Json = False,
) -> None:
    """Time compression and decompression, on CACHE's values grown to Llama-3-8B's shape."""
    from kvcodec.bench import run

    samples = (folder / _SAMPLE for folder in (Path(), Path(kvcodec.__file__).parent.parent))
    source = source or next((path for path in samples if path.is_file()), None)
    if source is None:
        raise KVCodecError(f"name a cache file to take values from, such as a checkout's {_SAMPLE}")
    if codec not in (*CODECS, None):
        raise KVCodecError(f"--codec takes tkv2 or tkv1, not {brief(codec)}")
    codecs = [codec] if codec else CODECS
    results = run(kvcodec.load(source), resolve_device(device), layers, tokens, codecs)
    if as_json:
        say_json([result.to_dict() for result in results])
        return
    for section, rows in groupby(results, lambda result: result.section):
        say(section)
        for result in rows:
            say(f"  {result}")
