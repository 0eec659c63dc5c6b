"""The `kvcodec` command: parses, calls the library, prints."""

import os
import sys
from typing import Annotated

import typer

import kvcodec
from kvcodec.cli import benchmark, caches, evaluate, profiles, stores, streams
from kvcodec.cli.terminal import printable

app = typer.Typer(add_completion=False, rich_markup_mode=None)
for command in (
    caches.compress,
    caches.decompress,
    caches.info,
    caches.verify,
    profiles.calibrate,
    benchmark.bench,
    streams.encode,
    streams.decode,
):
    app.command()(command)
app.command("eval")(evaluate.evaluate)
app.add_typer(stores.app, name="store")

_UsageError = typer.BadParameter.__mro__[1]  # typer does not export it


@app.callback(invoke_without_command=True, context_settings={"help_option_names": ["-h", "--help"]})
def _root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Compress a transformer's KV cache, and bring it back. The default is lossy."""
    if version:
        print(f"kvcodec {kvcodec.__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())


def main(arguments: list[str] | None = None) -> int:
    """Returns 0, or 1 for a refusal, 2 for a misused command and 130 for Ctrl-C."""
    try:
        if (status := caches.quick_info(arguments)) is None:
            status = app(arguments, prog_name="kvcodec", standalone_mode=False)
        sys.stdout.flush()
    except (KeyboardInterrupt, typer.Abort):
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or exiting would complain
        return 1
    except (kvcodec.KVCodecError, OSError) as error:
        return _fail(str(error), 1)
    except MemoryError:
        return _fail("out of memory", 1)
    except Exception as error:
        if type(error).__name__ == "OutOfMemoryError":  # torch's
            return _fail("out of GPU memory; try --device cpu", 1)
        if not isinstance(error, _UsageError):
            raise
        return _fail(f"{error.format_message()} (see --help)", 2)  # type: ignore[attr-defined]
    return status or 0


def _fail(message: str, status: int) -> int:
    print(f"kvcodec: {printable(message)}", file=sys.stderr)
    return status
