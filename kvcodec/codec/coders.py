"""Picks the coder for some options, or for some stored bytes."""

from kvcodec.coding.options import CodingOptions, checked_transform, require_codec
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
    transform = checked_transform(profile)
    if (needed := header.transform) is None:
        return _CODERS[header.codec]
    if transform and (transform.kind, transform.hash) == (needed.kind, needed.hash):
        return transform.coder()
    remedy = "pass it with --profile, or as profile="
    if transform:
        remedy = f"this one is {transform.hash}"
    raise KVCodecError(f"the cache was compressed with {needed.kind} {needed.hash}; {remedy}")
