"""The `kvcodec` command: parses, calls the library, prints."""

from typing import Annotated

import typer

import kvcodec
from kvcodec.cli import benchmark, caches, evaluate, profiles, stores, streams, terminal
from kvcodec.cli.lists import CommandWithLists

app = typer.Typer(add_completion=False, rich_markup_mode=None)
app.command()(caches.compress)
app.command()(caches.decompress)
app.command()(caches.info)
app.command()(caches.verify)
app.command(cls=CommandWithLists)(profiles.calibrate)
app.command()(benchmark.bench)
app.command()(streams.encode)
app.command()(streams.decode)
app.command("eval", cls=CommandWithLists)(evaluate.evaluate)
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
    terminal.open_closed_streams()
    try:
        try:
            if (status := caches.quick_info(arguments)) is None:
                status = app(arguments, prog_name="kvcodec", standalone_mode=False)
        finally:
            terminal.write("", aside=True)  # flushes what others have printed
            terminal.write("")
    except (KeyboardInterrupt, typer.Abort):
        return 130
    except Exception as error:
        if isinstance(error, _UsageError):
            message = error.format_message()  # type: ignore[attr-defined]
            terminal.say(f"kvcodec: {message} (see --help)", aside=True)
            return 2
        terminal.report(error)
        return 1
    return status or 0
