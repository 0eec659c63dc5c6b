"""The calibrate command."""

import re
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from kvcodec.cli import flags
from kvcodec.cli.lists import ARGUMENT_FROM_LIST
from kvcodec.cli.terminal import byte_size, progress_bar, say
from kvcodec.errors import KVCodecError, brief
from kvcodec.evaluation.texts import read_text
from kvcodec.runtime.access import Access
from kvcodec.runtime.arrays import resolve_device
from kvcodec.runtime.atomic import check_writable, protect_inputs
from kvcodec.runtime.checkpoints import model_files


def calibrate(
    context: typer.Context,
    paths: Annotated[list[Path], typer.Argument(metavar="OUT", show_default=False)],
    model: flags.ModelName,
    text: flags.Texts = None,
    preset: Annotated[
        str, typer.Option(help="fast, or small: smaller caches, decoded more slowly.")
    ] = "fast",
    windows: Annotated[
        int, typer.Option(help="The most stretches of 1,280 tokens to learn from.")
    ] = 32,
    shard: Annotated[
        str, typer.Option(metavar="RANK/RANKS", help="Under tensor parallelism.")
    ] = "0/1",
    device: flags.Device = "cpu",
    force: flags.Force = False,
) -> None:
    """Learn a model's profile, with which its caches get several times smaller still."""
    from kvcodec.calibration import calibrating
    from kvcodec.evaluation.model import Model

    *more_texts, out = paths  # as in `--text a.txt --model NAME b.txt OUT`
    if more_texts and not text:
        raise KVCodecError("calibrate writes one file; put --text before the texts")
    if not (match := re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", shard)):
        raise KVCodecError(
            f"--shard takes a rank and the number of ranks, as in 0/2: {brief(shard)}"
        )
    rank_of_ranks = int(match[1]), int(match[2])
    calibrating.check_options(preset, windows, rank_of_ranks)
    text_files = [*(text or []), *more_texts]
    if out.suffix.lower() == ".txt" or (context.meta.get(ARGUMENT_FROM_LIST) and _is_text(out)):
        raise KVCodecError(f"{out} looks like a text; name the profile to write, too")
    protect_inputs(out, *text_files, *model_files(model))
    check_writable(out, overwrite=force)
    texts = [read_text(path) for path in text_files] or None
    sources = [Access.of(path) for path in text_files]
    with progress_bar("calibrating") as progress:
        loaded = Model.load(model, resolve_device(device))
        learn = partial(calibrating.calibrate, loaded.model, loaded.tokenizer, texts)
        profile = learn(preset=preset, windows=windows, shard=rank_of_ranks, progress=progress)
    profile.save(out, overwrite=force, sources=sources)
    say(f"{out}: profile {profile.hash}, preset {preset}, {byte_size(profile.nbytes)}")
    say("keep it: what is compressed with it cannot be decompressed without it")


def _is_text(path: Path) -> bool:
    try:
        return bool(read_text(path))
    except KVCodecError:
        return False
