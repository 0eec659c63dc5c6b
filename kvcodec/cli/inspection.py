"""The commands that look at a .kvc or a profile: info and verify. Neither imports torch."""

import json

import kvcodec
from kvcodec.cli import flags, kinds, phrases
from kvcodec.cli.paths import Job, reading_jobs, run_jobs
from kvcodec.cli.terminal import byte_size, progress_bar, say, say_json
from kvcodec.container import MAGIC
from kvcodec.errors import KVCodecError
from kvcodec.files.kvc_inputs import kvc_header, require_kvc
from kvcodec.profile import ProfileInfo
from kvcodec.profile.file import NoProfileError, ProfileFile
from kvcodec.runtime.arrays import Bytes
from kvcodec.runtime.inputs import first_bytes
from kvcodec.runtime.paths import STREAM, is_pipe, naming, opened, shown
from kvcodec.runtime.safetensors_index import LENGTH_BYTES, header_only
from kvcodec.runtime.workspace import START_BYTES, Workspace

_MAX_INFO_CHARACTERS = 400  # in a row of `info`, since metadata can be of any length


def info(
    sources: flags.Inputs,
    as_json: flags.Json = False,
    recursive: flags.Recursive = False,
    quiet: flags.Quiet = False,
) -> None:
    """Describe .kvc files and profiles, from their headers."""

    def work(job: Job) -> None:
        described = _described(job.source)
        if as_json:
            say_json(({"file": job.source} if recursive else {}) | described.to_dict())
            return
        rows = {"file": shown(job.source)} if len(sources) > 1 or recursive else {}
        if isinstance(described, ProfileInfo):
            rows |= _profile_rows(described)
        else:
            rows |= _cache_rows(described)
        for name, text in rows.items():
            rest = "... (see --json)" if len(text) > _MAX_INFO_CHARACTERS else ""
            say(f"{name:9} {text[:_MAX_INFO_CHARACTERS]}{rest}")

    run_jobs(work, reading_jobs(sources, kinds.is_to_inspect, recursive=recursive, quiet=quiet))


def _cache_rows(described: kvcodec.Info) -> dict[str, str]:
    ((name, value),), origin = described.setting.items(), described.origin
    setting = name if name == "lossless" else f"{name} {value:g} (lossy)"
    return {
        "format": f".kvc version {described.version}, codec {described.codec}",
        "made from": "; ".join(filter(None, [origin.format, origin.caveat]))
        if origin
        else "a cache in memory",
        "setting": f"{setting}, tokens mixed" if described.mixed else setting,
        "profile": described.profile or "none",
        "cache": phrases.shapes(described),
        "size": phrases.sizes(described),
        "start": phrases.distinct(described.start),
        **phrases.layer_groups(described),
        "rope": phrases.ropes(described),
        "metadata": json.dumps(described.metadata, ensure_ascii=False),
    }


def _profile_rows(described: ProfileInfo) -> dict[str, str]:
    weights = "not recorded, so any model of these shapes is accepted"
    if count := described.sampled_matrices:
        weights = f"known by samples of {phrases.counted(count, 'matrix', 'matrices')}"
    rows = {
        "format": f"profile version {described.version}, preset {described.preset}",
        "hash": described.hash,
        "model": phrases.calibrated_on(described),
        "weights": weights,
        "cache": phrases.heads(described),
        "rope": phrases.ropes(described),
        "size": byte_size(described.size),
    }
    if described.windows:
        fitted, measured = described.windows
        rows["text"] = f"fitted on {phrases.counted(fitted, 'window')}, kl measured on {measured}"
    if described.caveat:
        rows["note"] = described.caveat
    return rows


def _described(source: str) -> kvcodec.Info | ProfileInfo:
    with Workspace() as workspace:
        data = _header(workspace, source)
        with naming(source):
            profile = _as_profile(data)
            return ProfileInfo.of_file(profile) if profile else kvcodec.info(data)


def _header(workspace: Workspace, source: str) -> Bytes:
    """Reads only a file's header, with zeros for the rest. A pipe has to be read whole."""
    if source == STREAM or is_pipe(source):
        return workspace.input(source, _require_known)
    if not _may_be_profile(first_bytes(source, START_BYTES)):
        return kvc_header(workspace, source)
    with opened(source) as file, naming(source):
        return header_only(file)


def verify(
    sources: flags.Inputs,
    threads: flags.Threads = None,
    recursive: flags.Recursive = False,
    quiet: flags.Quiet = False,
) -> None:
    """Check every checksum of .kvc files and decode every stream, or check profiles' hashes."""
    from kvcodec.files.unpacking import verify_whole

    def work(job: Job) -> None:
        with Workspace() as workspace, progress_bar("verifying", quiet=quiet) as progress:
            data, remark = workspace.input(job.source, _require_known), ""
            with naming(job.source):
                if profile := _as_profile(data):
                    profile.require_sound()
                    remark = f"; it is profile {profile.hash}"
                elif needed := verify_whole(data, threads=threads, progress=progress):
                    remark = f"; restoring it needs profile {needed}"
        if not quiet:
            say(f"{shown(job.source)}: ok{remark}")

    run_jobs(work, reading_jobs(sources, kinds.is_to_inspect, recursive=recursive, quiet=quiet))


def _may_be_profile(start: bytes) -> bool:
    """A profile is a safetensors file, whose JSON follows its length."""
    return not start.startswith(MAGIC) and start[LENGTH_BYTES:].startswith(b"{")


def _require_known(start: bytes) -> None:
    if not _may_be_profile(start):
        require_kvc(start)


def _as_profile(data: Bytes) -> ProfileFile | None:
    """Returns None for a .kvc."""
    try:
        return ProfileFile(data) if _may_be_profile(data[:START_BYTES].tobytes()) else None
    except NoProfileError:
        raise KVCodecError("it is not .kvc data, nor a profile") from None
