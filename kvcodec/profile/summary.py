"""What a profile is for, from its file's header alone. It needs no torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvcodec.container.describe import plain_fields
from kvcodec.layout import Form, Ropes
from kvcodec.profile.description import Description
from kvcodec.profile.file import ProfileFile
from kvcodec.runtime.paths import StrPath, naming, opened
from kvcodec.runtime.safetensors_index import header_only

# With fewer, the mean divergence on other text can be far from the measured one.
ENOUGH_UNSEEN_WINDOWS = 4


@dataclass(frozen=True)
class ProfileInfo:
    """What `Profile.info` and `kvcodec.profile.info` return.

    `keys` and `values` have each layer's shape, as `[heads, 0, dim]`. `rope` is as in `KVCache`.
    """

    version: int
    hash: str  # by which a .kvc names it
    model: str  # the name that the model had
    preset: str
    shard: tuple[int, int] | None  # the rank and the number of ranks; version 1 does not say
    sampled_matrices: int  # of the model's weights, by which it knows them; 0 in version 1
    # The text windows that it was fitted on, and the mostly new ones that `kl` was measured on.
    windows: tuple[int, int] | None
    layers: int
    keys: list[Form]
    values: list[Form | None] | None
    rope: Ropes
    size: int  # of its tensors, in bytes

    @staticmethod
    def of(description: Description, digest: str, size: int) -> "ProfileInfo":
        layout, weights = description.layout, description.weights
        return ProfileInfo(
            version=description.version,
            hash=digest,
            model=description.model,
            preset=description.preset,
            shard=description.shard,
            sampled_matrices=len(weights.samples) if weights else 0,
            windows=description.windows,
            layers=len(layout.keys),
            keys=list(layout.keys),
            values=None if layout.values is None else list(layout.values),
            rope=layout.attributes.rope,
            size=size,
        )

    @staticmethod
    def of_file(file: ProfileFile) -> "ProfileInfo":
        size = sum(array.nbytes for array in file.arrays.values())
        return ProfileInfo.of(file.description, file.hash, size)

    @property
    def caveat(self) -> str | None:
        """Says so if there was too little text to measure what each `kl` needs."""
        if self.windows is None or (unseen := self.windows[1]) >= ENOUGH_UNSEEN_WINDOWS:
            return None
        return (
            f"there was too little text: kl was measured on {unseen} unseen text windows, and "
            f"needs {ENOUGH_UNSEEN_WINDOWS}, so the real divergence may be far from the one that "
            "you ask for; calibrate on more text, which does not repeat itself"
        )

    def to_dict(self) -> dict[str, Any]:
        """Returns the fields as plain JSON values, and a `kind` that tells it from a .kvc's."""
        return {"kind": "profile"} | plain_fields(self)


def info(path: StrPath) -> ProfileInfo:
    """Describes a profile's file. It checks the header and the length, but reads no tensor."""
    with opened(Path(path)) as file, naming(Path(path)):
        return ProfileInfo.of_file(ProfileFile(header_only(file)))
