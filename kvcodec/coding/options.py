"""The options of compression, checked once, and those of one decode."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypedDict, Unpack

from kvcodec.coding.rate import Setting
from kvcodec.errors import KVCodecError, UnknownFormatError, brief
from kvcodec.runtime.threads import thread_count

if TYPE_CHECKING:
    from kvcodec.profile import Profile as Transform

CODECS = ("tkv2", "tkv1")


class CodingKeywords(TypedDict, total=False):
    """The fields of `CodingOptions`, for calls that also take them one by one."""

    codec: str
    profile: "Transform | None"
    error: float | None
    bits: float | None
    max_error: float | None
    kl: float | None
    lossless: bool
    lane_ch: int | None
    threads: int | None


@dataclass(frozen=True, kw_only=True)
class CodingOptions:
    """How caches are compressed. `kvcodec.compress` explains the fields.

    Making one checks them, so a wrong option is refused before any cache is at hand.

    Attributes:
        setting: the one of `error`, `bits`, `max_error`, `kl` and `lossless` that applies, with
            the default filled in.
    """

    codec: str = "tkv2"
    profile: "Transform | None" = None
    error: float | None = None
    bits: float | None = None
    max_error: float | None = None
    kl: float | None = None
    lossless: bool = False
    lane_ch: int | None = None
    threads: int | None = None
    setting: Setting = field(init=False, repr=False)

    def __post_init__(self) -> None:
        require_codec(self.codec)
        from kvcodec.codec.coders import checked_profile

        checked_profile(self.profile)
        given = {"error": self.error, "bits": self.bits, "max_error": self.max_error, "kl": self.kl}
        if self.profile and not self.lossless and all(v is None for v in given.values()):
            given["kl"] = 0.004
        object.__setattr__(self, "setting", Setting.one_of(self.lossless, **given))
        if self.profile is None and self.setting.name == "kl":
            raise KVCodecError("only a profile can serve kl; `kvcodec calibrate` makes one")
        if self.profile and (self.setting.name not in ("kl", "bits") or self.codec != "tkv2"):
            raise KVCodecError("a profile goes with codec tkv2, and with kl or bits as the setting")
        if self.lane_ch is not None and self.codec != "tkv1":
            raise KVCodecError("lane_ch is an option of codec tkv1 only")
        thread_count(self.threads)

    @staticmethod
    def of(options: "CodingOptions | None", **keywords: Unpack[CodingKeywords]) -> "CodingOptions":
        """The options of a call that takes either a `CodingOptions` or its fields as keywords."""
        if options is None:
            return CodingOptions(**keywords)
        if not isinstance(options, CodingOptions):
            raise KVCodecError(f"options must be a CodingOptions, not {brief(options)}")
        if CodingOptions(**keywords) != CodingOptions():
            raise KVCodecError("pass either options or its fields as keywords, but not both")
        return options


def require_codec(name: object) -> None:
    if not isinstance(name, str) or name not in CODECS:
        raise UnknownFormatError(
            f"codec {brief(name)} is unknown; this kvcodec has {', '.join(CODECS)}"
        )
