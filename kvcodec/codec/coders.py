"""Picks the coder for a name, and the decoder for some stored bytes."""

import sys
from typing import TYPE_CHECKING, Any

from kvcodec.coding.decoder import Decoder
from kvcodec.container.selection import Selection
from kvcodec.errors import KVCodecError, UnknownFormatError, brief
from kvcodec.tkv1 import coder as tkv1
from kvcodec.tkv2 import coder as tkv2

if TYPE_CHECKING:  # importing it imports torch
    from kvcodec.profile import Profile

_CODERS = {"tkv2": tkv2, "tkv1": tkv1}


def coder_named(name: object) -> Any:
    if not isinstance(name, str) or name not in _CODERS:
        raise UnknownFormatError(
            f"codec {brief(name)} is unknown; this kvcodec has {', '.join(_CODERS)}"
        )
    return _CODERS[name]


def checked_profile(profile: Any) -> "Profile | None":
    module = sys.modules.get("kvcodec.profile")
    if profile is not None and not (module and isinstance(profile, module.Profile)):
        raise KVCodecError(f"profile must be a Profile, not {brief(profile)}; see Profile.load")
    return profile


def decoder_for(
    selection: Selection,
    profile: "Profile | None",
    device: str,
    verify: bool,
    threads: int,
    lasting: bool,
) -> Decoder:
    """Unless `lasting`, it is for one run, and needs the caller's bytes until that is checked."""
    coder, profile = coder_named(selection.codec), checked_profile(profile)
    transform = selection.extent.headers[0].transform
    if transform is None:
        return coder.decoder(selection, device, verify, threads, lasting)
    if profile is None or profile.hash != transform.profile:
        given = (
            "pass it with --profile, or as profile="
            if profile is None
            else f"this one is {profile.hash}"
        )
        raise KVCodecError(f"the cache was compressed with profile {transform.profile}; {given}")
    from kvcodec.profile.decoding import ProfileDecoder

    return ProfileDecoder(selection, profile, device, verify, threads, lasting)
