"""The bench command."""

from pathlib import Path
from typing import Annotated

import typer

import kvcodec
from kvcodec.cli.options import Json
from kvcodec.cli.terminal import say, say_json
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
    as_json: Json = False,
) -> None:
    """Time compression and decompression, on CACHE's values grown to Llama-3-8B's shape."""
    from kvcodec.bench import run

    samples = (folder / _SAMPLE for folder in (Path(), Path(kvcodec.__file__).parent.parent))
    source = source or next((path for path in samples if path.is_file()), None)
    if source is None:
        raise KVCodecError(f"name a cache file to take values from, such as a checkout's {_SAMPLE}")
    codecs = [name for name in ("tkv2", "tkv1") if codec in (name, None)]
    if not codecs:
        raise KVCodecError(f"--codec takes tkv2 or tkv1, not {brief(codec)}")
    results, section = [], None
    for result in run(kvcodec.load(source), resolve_device(device), layers, tokens, codecs):
        results.append(result.to_dict())
        if not as_json:
            if result.section != section:
                say(section := result.section)
            say(f"  {result}")
    if as_json:
        say_json(results)
