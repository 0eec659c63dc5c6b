"""Turns a .kvc of any size back into the file that it came from, or into another type of file."""

import contextlib
import os
from collections.abc import Callable, Mapping
from functools import partial
from itertools import chain
from typing import BinaryIO, NamedTuple, TypeAlias

from kvcodec.codec import verify
from kvcodec.codec.exact import ExactSelection
from kvcodec.codec.sections import Section, decode_sections, require_decodable
from kvcodec.coding.destinations import new_tensor
from kvcodec.coding.options import DecodingOptions
from kvcodec.coding.profile_argument import ProfileArgument, checked_transform
from kvcodec.container import Container
from kvcodec.container.origin import Origin, require_no_caveat
from kvcodec.container.selection import Selection
from kvcodec.errors import KVCodecError, brief
from kvcodec.files import formats, zips
from kvcodec.files.contents import Contents
from kvcodec.files.digests import digest_of
from kvcodec.files.frames import Frame
from kvcodec.files.kvc_inputs import require_kvc
from kvcodec.files.region_writer import RegionWriter
from kvcodec.files.regions import Parts, Region, may_share_bytes, short_runs
from kvcodec.layout import ExactLayout, Layout
from kvcodec.runtime.arrays import Array, Bytes, dtype_name
from kvcodec.runtime.atomic import check_output, protect_inputs
from kvcodec.runtime.paths import STREAM, StrPath, naming
from kvcodec.runtime.threads import Progress, thread_count
from kvcodec.runtime.workspace import Workspace

ORIGINAL = "original"
_Decode: TypeAlias = Callable[..., None]  # `decode_sections`, set up


class Unpacked(NamedTuple):
    """What `decompress_file` wrote."""

    format: str
    layout: Layout
    size: int  # in bytes
    origin: Origin | None  # the file that the .kvc was made from
    restored: bool  # whether it is that file again, rather than just its cache


def decompress_file(
    source: StrPath,
    out: StrPath,
    *,
    format: str | None = None,
    tokens: tuple[int | None, int | None] | None = None,
    dtype: object = None,
    profile: ProfileArgument = None,
    device: object = "cpu",
    threads: int | None = None,
    progress: Progress | None = None,
    overwrite: bool = True,
) -> Unpacked:
    """Writes the file that a .kvc was made from. The string "-" is standard input or output.

    It writes just the cache, as `save` would, if there was no such file, if `tokens` or `dtype`
    is given, or if `out` ends in the suffix of another type. See `decompress` for the options.

    Args:
        format: "original", "safetensors", "npz" or "npy", whatever `out` ends in.
    """
    protect_inputs(out, profile)
    check_output(source, out, overwrite)
    profile = checked_transform(profile)
    with Workspace() as workspace:
        data = workspace.input(source, require_kvc)
        with naming(source):
            selection = Selection(data, tokens, None)
            (stored,) = selection.containers
            origin, span = stored.header.origin, (selection.t0, selection.t1)
            layout = selection.result(None if dtype is None else dtype_name(dtype))
            exact = ExactSelection(selection)
            format = _output_format(format, out, origin, whole=tokens is None and dtype is None)
            # The output is reserved whole, so first see that the bytes can fill it.
            require_decodable(data, tokens=span, profile=profile)
            if restored := format == ORIGINAL:
                _require_sound_frame(stored)
        decode = partial(
            decode_sections,
            data,
            tokens=span,
            dtype=dtype,
            profile=profile,
            device=device,
            threads=threads,
            progress=progress,
        )
        fill_exact = partial(_fill_exact, exact, thread_count(threads))
        with workspace.output(out, overwrite) as file, naming(source):
            if origin and restored:
                _restore(stored, origin, decode, fill_exact, file, workspace, kept=out != STREAM)
                format = origin.format
            else:
                blank = Contents.blank(layout, workspace, exact.arrays)
                places = {array.name: blank.parts(array) for array in layout.arrays}
                _fill(decode, layout, places, lambda run, rows: run.write(blank.data, rows))
                fill_exact(blank.exact, blank.data)
                formats.WRITERS[format](blank.cache(), file)
            size = file.seek(0, os.SEEK_END)
    return Unpacked(format, layout, size, origin, restored)


def restored_digest(source: StrPath, *, threads: int | None) -> bytes:
    """Restores the file that a .kvc was made from to a temporary file, and returns its hash."""
    with Workspace() as workspace:
        data = workspace.input(source, require_kvc)
        with naming(source), workspace.temporary() as file:
            selection = Selection(data, None, None)
            (stored,) = selection.containers
            if not (origin := stored.header.origin):
                raise KVCodecError("it was not made from a file")
            fill_exact = partial(_fill_exact, ExactSelection(selection), thread_count(threads))
            decode = partial(decode_sections, data, threads=threads)
            _restore(stored, origin, decode, fill_exact, file, workspace, kept=False)
            return digest_of(file)


def verify_file(
    source: StrPath, *, threads: int | None = None, progress: Progress | None = None
) -> str | None:
    """Checks a .kvc file as `verify` does, and also what it keeps of the file that it came from.

    Returns the hash of the profile that restoring it needs, or None if it needs none.
    """
    with Workspace() as workspace:
        data = workspace.input(source, require_kvc)
        with naming(source):
            return verify_whole(data, threads=threads, progress=progress)


def verify_whole(data: Bytes, *, threads: int | None, progress: Progress | None) -> str | None:
    """Does what `verify_file` does, for a file that has been read."""
    needed = verify(data, threads=threads, progress=progress)
    _require_sound_frame(Container(data))
    return needed


def _require_sound_frame(stored: Container) -> None:
    if origin := stored.header.origin:
        for _ in Frame(stored, origin.size).kept_bytes():
            pass


def _output_format(format: str | None, out: StrPath, origin: Origin | None, *, whole: bool) -> str:
    """Returns ORIGINAL or a key of `WRITERS`. `whole` tells that all is wanted, in its own type."""
    suffix = formats.suffix_of(out)
    if format is None:
        own = (origin.suffix, formats.SUFFIXES.get(origin.format)) if origin else ()
        if origin and whole and (suffix in own or suffix not in (*formats.WRITERS, "pt", "kvc")):
            return ORIGINAL
        format = "safetensors" if out == STREAM else suffix
        if format not in formats.WRITERS:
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
    stored: Container,
    origin: Origin,
    decode: _Decode,
    fill_exact: Callable[[Mapping[ExactLayout, Region], Bytes], None],
    file: BinaryIO,
    space: Workspace,
    *,
    kept: bool,
) -> None:
    """Writes the frame's bytes to their places in the file, and the decoded rows between them.

    `kept` tells that the file is to stay on its disk, unlike a temporary one.
    """
    if origin.format not in formats.SUFFIXES:
        raise KVCodecError(f"a newer kvcodec is needed to write {brief(origin.format)} files")
    frame = Frame(stored, origin.size)
    # Views of one tensor decode to slightly different values, and the last one written stays.
    if may_share_bytes(chain(*frame.places.values())):
        decode = partial(decode, in_turn=True)
    is_zip = origin.format in formats.ZIPPED  # which is read again, for its CRCs
    with space.temporary() if origin.deflated else contextlib.nullcontext(file) as target:
        out = RegionWriter(target, origin.size, space, write_behind=kept and not is_zip)
        for offset, between in frame.kept_bytes():
            out.mapped.data[offset : offset + len(between)] = between
        _fill(decode, stored.header.layout, frame.places, out.write)
    fill_exact(frame.exact_places, out.mapped)
    if is_zip:
        zips.renew_crcs(out.mapped)
    if origin.deflated:
        zips.repack(out.mapped, file, deflate=True)


def _fill(
    decode: _Decode,
    layout: Layout,
    places: dict[str, Parts],
    write: Callable[[Region, Array], None],
) -> None:
    """Writes decoded rows to their arrays' `places`. `layout` is that of the selected tokens."""
    starts = {array.name: array.start for array in layout.arrays}

    def take(section: Section) -> None:
        array, first, rows = section
        first += array.start - starts[array.name]
        for token, run in short_runs(places[array.name], first, first + rows.shape[-2]):
            write(run, rows[..., token - first : token - first + run.tokens, :])

    decode(take)


def _fill_exact(
    exact: ExactSelection, threads: int, places: Mapping[ExactLayout, Region], out: Bytes
) -> None:
    """Decodes the states and exact rows to their `places`, with one in memory at a time."""
    options = DecodingOptions("cpu", verify=True, threads=threads, reusable=False)
    for array in exact.arrays:
        tensor = new_tensor(array.shape, array.dtype, "cpu")
        exact.decode({(array.kind, array.name): tensor}, options)
        places[array].write(out, tensor)
