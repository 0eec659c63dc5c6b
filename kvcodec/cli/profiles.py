"""The calibrate command."""

import re
from pathlib import Path
from typing import Annotated

import typer

from kvcodec.arrays import resolve_device
from kvcodec.atomic import check_writable
from kvcodec.cli.options import Device, Force, ModelName, Texts
from kvcodec.cli.terminal import byte_size, progress_bar, say
from kvcodec.errors import KVCodecError, brief


def calibrate(
    paths: Annotated[list[Path], typer.Argument(metavar="OUT", show_default=False)],
    model: ModelName,
    text: Texts = None,
    preset: Annotated[
        str, typer.Option(help="fast, or small: smaller caches, decoded more slowly.")
    ] = "fast",
    windows: Annotated[
        int, typer.Option(help="The most stretches of 1,280 tokens to learn from.")
    ] = 32,
    shard: Annotated[
        str, typer.Option(metavar="RANK/RANKS", help="Under tensor parallelism.")
    ] = "0/1",
    device: Device = "cpu",
    force: Force = False,
) -> None:
    """Learn a model's profile, with which its caches get several times smaller still."""
    from kvcodec.evaluation.model import Model
    from kvcodec.evaluation.texts import read_text
    from kvcodec.profile import calibration

    *more_texts, out = paths  # as in `--text a.txt b.txt OUT`
    if more_texts and not text:
        raise KVCodecError("calibrate writes one file; put --text before the texts")
    if not (match := re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", shard)):
        raise KVCodecError(
            f"--shard takes a rank and the number of ranks, as in 0/2: {brief(shard)}"
        )
    ranks = int(match[1]), int(match[2])
    calibration.check_options(preset, windows, ranks)
    if check_writable(out, force).suffix.lower() == ".txt":
        raise KVCodecError(f"{out} looks like a text; name the profile to write last")
    texts = [read_text(path) for path in [*text, *more_texts]] if text else None
    with progress_bar("calibrating") as progress:
        loaded = Model.load(model, resolve_device(device))
        options = {"preset": preset, "windows": windows, "shard": ranks, "progress": progress}
        profile = calibration.calibrate(loaded.model, loaded.tokenizer, texts, **options)  # type: ignore[arg-type]
    profile.save(out, overwrite=force)
    say(f"{out}: profile {profile.hash}, preset {preset}, {byte_size(profile.nbytes)}")
    say("keep it: what is compressed with it cannot be decompressed without it")
