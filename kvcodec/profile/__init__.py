"""What calibration learns about a model, as a transform in front of TKV2 (docs/profiles.md)."""

from typing import TYPE_CHECKING

from kvcodec.profile.summary import ProfileInfo, info

if TYPE_CHECKING:
    from kvcodec.calibration import calibrate
    from kvcodec.profile.profile import Profile

__all__ = ["Profile", "ProfileInfo", "calibrate", "info"]


def __getattr__(name: str) -> object:
    # Both are loaded on demand, so that describing a profile needs no torch, and running one needs
    # no transformers.
    if name == "Profile":
        from kvcodec.profile.profile import Profile

        return Profile
    if name == "calibrate":
        from kvcodec.calibration import calibrate

        return calibrate
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
