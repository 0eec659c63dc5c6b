"""Turns a .kvc of any size back into the file that it came from, or into another type of file."""

from typing import Any, BinaryIO, NamedTuple

from kvcodec.codec import verify
from kvcodec.codec.sections import require_decodable, sections
from kvcodec.container import Container
from kvcodec.container.origin import Origin, require_no_caveat
from kvcodec.container.selection import Selection
from kvcodec.errors import KVCodecError, brief
from kvcodec.files import formats, zips
from kvcodec.files.contents import Contents
from kvcodec.files.frames import Frame
from kvcodec.files.kvc_inputs import require_kvc
from kvcodec.files.regions import Parts, overlaps
from kvcodec.layout import Layout
from kvcodec.runtime.arrays import Bytes, dtype_name
from kvcodec.runtime.atomic import check_output
from kvcodec.runtime.paths import STREAM, StrPath, naming
from kvcodec.runtime.threads import Progress
from kvcodec.runtime.workspace import Workspace

ORIGINAL = "original"


class Unpacked(NamedTuple):
    format: str
    layout: Layout
    size: int
    origin: Origin | None
    restored: bool  # whether it is that file again, rather than just its cache


def decompress_file(
    source: StrPath,
    out: StrPath,
    *,
    format: str | None = None,
    tokens: tuple[int | None, int | None] | None = None,
    dtype: object = None,
    profile: Any = None,
    device: object = "cpu",
    threads: int | None = None,
    progress: Progress | None = None,
    overwrite: bool = True,
) -> Unpacked:
    """Writes the file that a .kvc was made from. The string "-" is standard input or output.

    It writes just the cache, as `save` would, if there was no such file, if `tokens` or `dtype`
    is given, or if `out` ends in the suffix of another type.

    Args:
        format: "original", "safetensors", "npz" or "npy", whatever `out` ends in.
    """
    check_output(source, out, overwrite)
    options = {"profile": profile, "device": device, "threads": threads}
    with Workspace() as workspace:
        data = workspace.input(source, require_kvc)
        with naming(source):
            selection = Selection(data, tokens, None)
            (stored,) = selection.containers
            origin = stored.header.origin
            layout = selection.result(None if dtype is None else dtype_name(dtype))
            format = _chosen(format, out, origin, whole=tokens is None and dtype is None)
            # The output is reserved whole, so first see that the bytes can fill it.
            require_decodable(data, tokens=(selection.t0, selection.t1), profile=profile)
            if origin and format == ORIGINAL:
                _require_sound_frame(stored, origin)
        with workspace.output(out, overwrite) as file, naming(source):
            if origin and format == ORIGINAL:
                _restore(data, origin, file, workspace, progress=progress, **options)
            else:
                blank = Contents.blank(layout, workspace)
                places = {array.name: blank.parts(array) for array in layout.arrays}
                options |= {
                    "tokens": (selection.t0, selection.t1),
                    "dtype": dtype,
                    "progress": progress,
                }
                _fill(data, layout, places, blank.data, **options)
                formats.WRITERS[format](blank.cache(), file)
            size = file.seek(0, 2)
    restored = format == ORIGINAL
    return Unpacked(
        origin.format if origin and restored else format, layout, size, origin, restored
    )


def verify_file(source: StrPath, **options: Any) -> None:
    """`verify`, and that the frame is sound."""
    with Workspace() as workspace:
        data = workspace.input(source, require_kvc)
        with naming(source):
            verify(data, **options)
            if origin := (stored := Container(data)).header.origin:
                _require_sound_frame(stored, origin)


def _require_sound_frame(stored: Container, origin: Origin) -> None:
    for _ in Frame(stored, origin.size).chunks():
        pass


def _chosen(format: str | None, out: StrPath, origin: Origin | None, whole: bool) -> str:
    suffix = formats.suffix_of(out)
    if format is None:
        own = (origin.suffix, formats.SUFFIXES.get(origin.format)) if origin else ()
        if origin and whole and (suffix in own or suffix not in (*formats.WRITERS, "pt", "kvc")):
            format = ORIGINAL
        elif suffix in formats.WRITERS or out == STREAM:
            format = suffix if suffix in formats.WRITERS else "safetensors"
        else:
            raise KVCodecError(
                f"the name {out} must end in .safetensors, .npz or .npy; or see --format"
            )
    if format == ORIGINAL:
        if not origin or not whole:
            raise KVCodecError(
                "--format original takes a .kvc made from a file, and neither --tokens nor --dtype"
            )
    elif format not in formats.WRITERS:
        raise KVCodecError(f"--format takes original, safetensors, npz or npy, not {brief(format)}")
    elif origin:
        require_no_caveat(origin.caveat)
    return format


def _restore(
    data: Bytes, origin: Origin, file: BinaryIO, workspace: Workspace, **options: Any
) -> None:
    if origin.format not in formats.SUFFIXES:
        raise KVCodecError(f"a newer kvcodec is needed to write {brief(origin.format)} files")
    stored = Container(data)
    frame = Frame(stored, origin.size)
    out = (
        workspace.scratch(origin.size) if origin.deflated else workspace.reserve(file, origin.size)
    )
    frame.restore(out)
    _fill(data, stored.header.layout, frame.places, out, **options)
    if origin.format in formats.ZIPPED:
        zips.renew_crcs(out)
    if origin.deflated:
        zips.repack(out, file, deflate=True)


def _fill(
    data: Bytes, layout: Layout, places: dict[str, Parts], out: Bytes, **options: Any
) -> None:
    """`layout` is that of the selected tokens."""
    starts = {array.name: array.start for array in layout.arrays}
    for array, first, rows in sections(data, **options):
        first += array.start - starts[array.name]
        for token, run in overlaps(places[array.name], first, first + rows.shape[-2]):
            run.write(out, rows[..., token - first : token - first + run.tokens, :])
