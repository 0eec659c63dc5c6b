"""Makes a profile by running a model over some text (docs/profiles.md)."""

from kvcodec.calibration.calibrating import calibrate

__all__ = ["calibrate"]
