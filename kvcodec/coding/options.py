"""The options of compression, checked once, and those of one decode."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypedDict, Unpack

from kvcodec.coding.profile_argument import ProfileArgument, ProfileField
from kvcodec.coding.rate import DEFAULT_SETTING, Setting
from kvcodec.errors import KVCodecError, UnknownFormatError, brief, whole_number
from kvcodec.runtime.threads import thread_count

CODECS = ("tkv2", "tkv1")
DEFAULT_GPU_BYTES = 1 << 30
MAX_LANE_CH = 128  # the most channels that TKV1's lane decoder takes in one lane


class CodingKeywords(TypedDict, total=False):
    """The fields of `CodingOptions`, for calls that also take them one by one."""

    codec: str
    profile: ProfileArgument
    error: float | None
    bits: float | None
    max_error: float | None
    kl: float | None
    lossless: bool
    mix: bool
    lane_ch: int | None
    threads: int | None


@dataclass(frozen=True, kw_only=True)
class CodingOptions:
    """How caches are compressed. `kvcodec.compress` explains the fields.

    Making one checks them, so a wrong option is refused before any cache is at hand.
    """

    codec: str = "tkv2"
    profile: ProfileField = ProfileField()  # noqa: RUF009
    error: float | None = None
    bits: float | None = None
    max_error: float | None = None
    kl: float | None = None
    lossless: bool = False
    mix: bool = False
    lane_ch: int | None = None
    threads: int | None = None

    def __post_init__(self) -> None:
        require_codec(self.codec)
        if self.setting.name == "kl" and not self.profile:
            raise KVCodecError("only a profile can serve kl; `kvcodec calibrate` makes one")
        if self.lane_ch is not None:
            if self.codec != "tkv1":
                raise KVCodecError("lane_ch is an option of codec tkv1 only")
            whole_number("lane_ch", self.lane_ch, 2, MAX_LANE_CH)
        if self.lossless and self.codec == "tkv1":
            raise KVCodecError("codec tkv1 has no lossless mode; use tkv2")
        if not isinstance(self.mix, bool):  # The string "false" would count as true.
            raise KVCodecError(f"mix must be true or false, not {brief(self.mix)}")
        if self.mix and (self.codec != "tkv2" or self.setting.name in ("max_error", "lossless")):
            raise KVCodecError("mix goes with codec tkv2, and with error or bits as the setting")
        thread_count(self.threads)

    @property
    def mixes(self) -> bool:
        """Whether tokens are coded together, as they always are with a profile."""
        return self.mix or self.profile is not None

    @cached_property
    def setting(self) -> Setting:
        """The one of `error`, `bits`, `max_error`, `kl` and `lossless` that applies."""
        transform = self.profile
        values = {name: getattr(self, name) for name in ("error", "bits", "max_error", "kl")}
        given = Setting.one_of(self.lossless, **values)
        return transform.setting_for(given, self.codec) if transform else given or DEFAULT_SETTING

    @staticmethod
    def of(options: "CodingOptions | None", **keywords: Unpack[CodingKeywords]) -> "CodingOptions":
        """Serves a call that takes either a `CodingOptions`, or its fields as keywords."""
        if options is None:
            return CodingOptions(**keywords)
        if not isinstance(options, CodingOptions):
            raise KVCodecError(f"options must be a CodingOptions, not {brief(options)}")
        if any(value != getattr(CodingOptions, name, ...) for name, value in keywords.items()):
            raise KVCodecError("pass either options or its fields as keywords, but not both")
        return options


class DecodingOptions(NamedTuple):
    """How a decoder is to be set up.

    Attributes:
        device: "cpu" or "cuda:N".
        verify: whether the needed pieces' checksums are checked.
        reusable: whether the decoder takes its own copy of the bytes, and may run many times.
            Otherwise it runs once, and needs the caller's bytes until that run has been checked.
        gpu_bytes: about the most GPU memory for the matrices that decode mixed tokens, and for
            bytes that wait for their checksums.
    """

    device: str
    verify: bool
    threads: int
    reusable: bool
    gpu_bytes: int = DEFAULT_GPU_BYTES


def require_codec(name: object) -> None:
    if not isinstance(name, str) or name not in CODECS:
        raise UnknownFormatError(
            f"codec {brief(name)} is unknown; this kvcodec has {', '.join(CODECS)}"
        )
