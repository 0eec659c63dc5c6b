"""What calibration learns about a model, as a transform in front of TKV2 (docs/profiles.md)."""

from typing import TYPE_CHECKING

from kvcodec.profile.profile import Profile

if TYPE_CHECKING:
    from kvcodec.calibration import calibrate

__all__ = ["Profile", "calibrate"]


def __getattr__(name: str) -> object:
    # A released name. It is loaded on demand, so that running a profile needs no transformers.
    if name == "calibrate":
        from kvcodec.calibration import calibrate

        return calibrate
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
