"""Settles what a file may not say: its RoPE and, for llama.cpp, how its rows divide into heads."""

from dataclasses import replace
from typing import Literal, NamedTuple, TypeAlias

from kvcodec.coding.protocols import ModelTransform
from kvcodec.errors import KVCodecError
from kvcodec.files.contents import Contents
from kvcodec.rope import Rope
from kvcodec.rope.config import key_width
from kvcodec.rope.layers import each_layer
from kvcodec.rope_search import Ropes, checked_rope, find_rope

RopeChoice: TypeAlias = Ropes | Literal["auto"]
# The widths of head that the search tries. Of two that fit equally well, it takes the earlier.
_HEAD_DIMS = (64, 128, 256, 96, 80, 32, 48, 112, 160, 192, 512)


class Geometry(NamedTuple):
    """The RoPE and the width of heads with which a file's cache is coded."""

    rope: Ropes
    source: str  # of the RoPE: "given", "config", "profile", "file" or "keys"
    head_dim: int | None = None  # if rows are to be divided
    doubt: str = ""

    def applied(self, contents: Contents) -> Contents:
        """Returns the contents with these heads and this RoPE, and with any doubt added."""
        contents = contents.with_head_dim(self.head_dim) if self.head_dim else contents
        doubts = [*contents.doubts, self.doubt] if self.doubt else contents.doubts
        attributes = contents.attributes._replace(rope=self.rope)
        return replace(contents, attributes=attributes, doubts=doubts)


def settle(
    staged: Contents, rope: RopeChoice, config: object = None, profile: ModelTransform | None = None
) -> Geometry:
    """Takes the RoPE from the first that has one: profile, `rope`, config, file or keys."""
    if profile:
        return _of_profile(staged, profile)
    if rope != "auto":
        if config is not None:
            raise KVCodecError("give a RoPE or a model's config, not both")
        head_dim = _search(staged).head_dim if staged.merged_heads else None
        return _checked(staged, Geometry(rope, "given", head_dim))
    if config is not None:
        return _of_config(staged, config)
    if staged.attributes.rope is not None:
        return Geometry(staged.attributes.rope, "file")
    return _search(staged)


def _search(staged: Contents) -> Geometry:
    """Finds RoPE in the keys. Merged heads get the width at which it fits best."""
    if not staged.merged_heads:
        return Geometry(find_rope(staged.host_cache()).rope, "keys")
    widths = {layer.keys[0].shape[-1] for layer in staged.layers}
    dims = [dim for dim in _HEAD_DIMS if any(not width % dim for width in widths)] or [min(widths)]
    fits = {dim: find_rope(staged.with_head_dim(dim).host_cache()) for dim in dims}
    dim = max(fits, key=lambda dim: fits[dim].gain)
    if fits[dim].rope is None:
        doubt = "the file does not tell its heads apart, so they count as one; --heads settles it"
        return Geometry(None, "keys", doubt=doubt)
    return Geometry(fits[dim].rope, "keys", dim)


def _of_config(staged: Contents, config: object) -> Geometry:
    layout = staged.layout()
    rope = Rope.from_config(config, tokens=layout.start + layout.tokens)
    if rope is None:  # The config may rely on its model's defaults.
        return _search(staged)
    if isinstance(rope, list):
        if staged.caveat or len(rope) < len(staged.layers):  # Which is which is then unknown.
            doubt = "the config's layers are not the file's, so it was not used"
            return _search(staged)._replace(doubt=doubt)
        rope = rope[: len(staged.layers)]  # Any others share these layers' caches.
    dim, widths = key_width(config), {form.shape[-1] for form in layout.keys}
    if dim and not any(w == dim or (staged.merged_heads and not w % dim) for w in widths):
        doubt = f"the config's heads have {dim} channels, unlike the file's, so it was not used"
        return _search(staged)._replace(doubt=doubt)
    return _checked(staged, Geometry(rope, "config", dim if staged.merged_heads else None))


def _of_profile(staged: Contents, profile: ModelTransform) -> Geometry:
    own = profile.layout
    geometry = Geometry(None, "profile", own.arrays[0].dim if staged.merged_heads else None)
    profile.require_fits(geometry.applied(staged).layout())
    checked = _checked(staged, geometry._replace(rope=own.attributes.rope))
    if each_layer(checked.rope, len(own.keys)) != each_layer(own.attributes.rope, len(own.keys)):
        raise KVCodecError(
            "its keys pair their channels for RoPE unlike the profile's model, as llama.cpp's "
            "may; compress this file without the profile"
        )
    return checked


def _checked(staged: Contents, geometry: Geometry) -> Geometry:
    """Holds a RoPE against the keys, whose pairing wins, and adds a doubt if it does not fit."""
    rope, fits = checked_rope(geometry.applied(staged).host_cache(), geometry.rope)
    doubt = "" if fits else "the keys do not look turned by this RoPE; is it their model's?"
    return geometry._replace(rope=rope, doubt=doubt)
