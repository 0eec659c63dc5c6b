"""What calibration learns about a model, as a transform in front of TKV2 (docs/profiles.md)."""

from kvcodec.profile.calibration import calibrate
from kvcodec.profile.profile import Profile

__all__ = ["Profile", "calibrate"]
