"""The `kvcodec` command (docs/cli.md). A command parses flags, calls the library and prints.

Every start imports all of these modules, so whatever needs torch is imported inside its command.
"""

import atexit
import gc
import signal
import sys
from typing import Annotated

import typer

import kvcodec
from kvcodec.cli import benchmark, caches, evaluate, inspection, profiles, stores, streams, terminal
from kvcodec.cli.lists import CommandWithLists

app = typer.Typer(add_completion=False, rich_markup_mode=None)
app.command()(caches.compress)
app.command()(caches.decompress)
app.command()(inspection.info)
app.command()(inspection.verify)
app.command(cls=CommandWithLists)(profiles.calibrate)
app.command()(benchmark.bench)
app.command()(streams.encode)
app.command()(streams.decode)
app.command("eval", cls=CommandWithLists)(evaluate.evaluate)
app.add_typer(stores.app, name="store")

_UsageError = typer.BadParameter.__mro__[1]  # Typer does not export this base class.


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
    """Runs a command. The status is 0, or 1 for a refusal, 2 for misuse and 130 for Ctrl-C."""
    if arguments is None:
        # The process is ours. Searching the imported modules for garbage, now and at exit, would
        # take a good part of a short command's time.
        gc.freeze()
        atexit.register(gc.freeze)
        # Exiting removes an unfinished output, where the signal's own action would leave it.
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    terminal.open_closed_streams()
    try:
        try:
            return app(arguments, prog_name="kvcodec", standalone_mode=False) or 0
        finally:
            # Flush what libraries have printed, while a failure to write can still be reported.
            terminal.write("", to_stderr=True)
            terminal.write("")
    except (KeyboardInterrupt, typer.Abort):
        return 130
    except Exception as error:
        if isinstance(error, _UsageError):
            message = error.format_message()  # type: ignore[attr-defined]
            terminal.say(f"kvcodec: {message} (see --help)", to_stderr=True)
            return 2
        terminal.report(error)
        return 1
