"""Picks the coder for some options, or for some stored bytes."""

from kvcodec.coding.options import CodingOptions, require_codec
from kvcodec.coding.protocols import Coder, Transform
from kvcodec.container import Header
from kvcodec.errors import KVCodecError
from kvcodec.tkv1 import coder as tkv1
from kvcodec.tkv2 import coder as tkv2

_CODERS: dict[str, Coder] = {"tkv2": tkv2, "tkv1": tkv1}


def coder_for_writing(options: CodingOptions) -> Coder:
    return options.profile.coder() if options.profile else _CODERS[options.codec]


def coder_for_reading(header: Header, profile: Transform | None) -> Coder:
    """`profile` is the caller's. It goes unused if the header names no transform."""
    require_codec(header.codec)
    if (needed := header.transform) is None:
        return _CODERS[header.codec]
    if profile and (profile.kind, profile.hash) == (needed.kind, needed.hash):
        return profile.coder()
    remedy = "pass it with --profile, or as profile="
    if profile:
        remedy = f"this one is {profile.hash}"
    raise KVCodecError(f"the cache was compressed with {needed.kind} {needed.hash}; {remedy}")
