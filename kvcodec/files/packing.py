"""Compresses a file of any size, so that it can come back in its own format."""

import json
from typing import NamedTuple, Unpack

from kvcodec.codec.compression import Compression, Options
from kvcodec.codec.quality import Errors, measure_errors
from kvcodec.coding.outputs import FileOutput
from kvcodec.coding.profile_argument import checked_transform
from kvcodec.container import checksum
from kvcodec.container.describe import Info, info
from kvcodec.container.origin import Origin
from kvcodec.container.writer import Payload
from kvcodec.errors import KVCodecError, whole_number
from kvcodec.files import formats, frames
from kvcodec.files.contents import Contents, Hints
from kvcodec.files.geometry import Geometry, RopeChoice, settle
from kvcodec.layout import MAX_CHANNELS, Layout
from kvcodec.runtime.arrays import resolve_device
from kvcodec.runtime.atomic import check_output, protect_inputs
from kvcodec.runtime.device import DeviceBytes
from kvcodec.runtime.large_outputs import LargeOutput
from kvcodec.runtime.paths import STREAM, StrPath, naming
from kvcodec.runtime.threads import Progress
from kvcodec.runtime.workspace import Workspace

_MAX_METADATA_BYTES = 1 << 20  # More is left out of the header. The frame has all of it anyway.


class Packed(NamedTuple):
    """What `compress_file` wrote, and how it read its input."""

    info: Info
    errors: Errors
    reading: str  # which tensors were taken, and with which axes; empty if none was
    rope_source: str  # "given", "config", "profile", "file" or "keys"
    doubts: list[str]  # guesses that the user should check


def compress_file(
    source: StrPath,
    out: StrPath,
    *,
    rope: RopeChoice = "auto",
    config: object = None,
    keys: str | None = None,
    values: str | None = None,
    axes: str | None = None,
    heads: int | None = None,
    device: object = "cpu",
    overwrite: bool = True,
    **options: Unpack[Options],
) -> Packed:
    """Writes a .kvc, by default with loss, and measures the error made.

    The string "-" stands for standard input or output. See `load` for `keys`, `values`, `axes`
    and `heads`, and `compress` for the other options.

    Args:
        rope: as in `KVCache`; or "auto" for that of `config`, the file or the keys, in this order.
        config: the model's, from transformers or a parsed config.json.
    """
    protect_inputs(out, options.get("profile"))
    check_output(source, out, overwrite)
    options["profile"] = profile = checked_transform(options.get("profile"))
    threads = options.get("threads")
    progress, device = options.get("progress"), resolve_device(device)
    with Workspace() as workspace:
        data = workspace.input(source, formats.reader_for)
        with naming(source):
            contents = formats.read(data, workspace, Hints(keys, values, axes), heads)
            if len(json.dumps(contents.attributes.metadata)) > _MAX_METADATA_BYTES:
                contents.attributes = contents.attributes._replace(metadata={})
            _require_few_channels(contents.layout(), len(data))
            staged = contents.staged(workspace)
            if options.get("lossless") and not _is_exact(contents, staged):
                staged = contents = contents.without_cache("f32 does not hold its numbers exactly")
            elif options.get("lossless"):
                contents.exclusive = []  # Even bytes that nothing sees come back.
            geometry = Geometry(None, "file")
            if contents.reading:
                geometry = settle(staged, rope, config, profile)
            else:  # There is only a frame, and an empty layer.
                options, profile, threads = Options(lossless=True), None, None
            contents, staged = geometry.applied(contents), geometry.applied(staged)
            in_one_pass = device == "cpu" and _is_plain_tkv2(options)
            cache = staged.host_cache() if in_one_pass else staged.cache(device)
            with workspace.temporary() as file:
                frames.write(contents, file)
        frame = workspace.map(file)
        suffix = formats.suffix_of(source)
        origin = Origin(
            format=contents.format,
            size=len(contents.data),
            frame_bytes=len(frame),
            frame_checksum=f"{checksum(frame.data):016x}",
            suffix=suffix if suffix in formats.SUFFIXES.values() else "",
            deflated=contents.deflated,
            caveat=contents.caveat,
        )
        with workspace.output(out, overwrite) as file:
            if in_one_pass:
                output = _HostOutput(LargeOutput(file, write_behind=out != STREAM))
                with naming(source):
                    coding = Compression(cache, **options)
                    errors = coding.write_measured(output, origin, frame.data)
            else:
                with naming(source):
                    coding = Compression(cache, **options | Options(progress=_half(progress, 0)))
                    coding.write_framed(FileOutput(file), origin, frame.data)
                packed, second = workspace.map(file), _half(progress, 1)
                errors = measure_errors(
                    cache, packed, profile=profile, threads=threads, progress=second
                )
            described = info(workspace.map(file))
    return Packed(described, errors, contents.reading, geometry.source, contents.doubts)


def _is_plain_tkv2(options: Options) -> bool:
    is_transformed = options.get("mix") or options.get("profile")
    is_paged = options.get("slots") is not None
    return options.get("codec", "tkv2") == "tkv2" and not is_transformed and not is_paged


class _HostOutput(NamedTuple):
    """Makes an `Output` of a large file, for bytes that were coded on the CPU."""

    file: LargeOutput

    def write(self, offset: int, data: Payload) -> None:
        assert not isinstance(data, DeviceBytes)
        self.file.write(offset, data)

    def finish(self) -> None:
        """Nothing is buffered."""


def _require_few_channels(layout: Layout, file_bytes: int) -> None:
    """Refuses a file that claims more channels than its bytes could fill.

    The encoder keeps statistics for all channels at once. A file that is deflated, or whose tensors
    repeat their storage, can claim far more than it has bytes.
    """
    widest = max(array.heads * array.dim for array in layout.arrays)
    whole_number("batch * heads * dim", widest, 1, MAX_CHANNELS)
    total = sum(array.heads * array.dim for array in layout.arrays if array.tokens)
    if total > max(file_bytes, MAX_CHANNELS):
        raise KVCodecError(
            f"its arrays have {total:,} channels together, which is more than it has bytes; "
            "see --axes, or save it without deflating or expanding"
        )


def _is_exact(contents: Contents, staged: Contents) -> bool:
    """Tells whether numbers that were narrowed on staging widen to the same bits."""
    for source, copy in contents.paired_runs(staged):
        if source.dtype != copy.dtype:
            wide, narrow = source.tensor(contents.data), copy.tensor(staged.data)
            if wide.numpy().tobytes() != narrow.to(wide.dtype).numpy().tobytes():
                return False
    return True


def _half(progress: Progress | None, which: int) -> Progress | None:
    """Reports a pass as one half of the work: 0 for the coding, and 1 for the measuring."""
    return progress and (lambda done, total: progress(which * total + done, 2 * total))
