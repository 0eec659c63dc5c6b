"""Parses the names of a tensor's axes, and cuts it into layers by them."""

import re

from kvcodec.errors import KVCodecError, brief, whole_number
from kvcodec.files.contents import Layer
from kvcodec.files.regions import Region
from kvcodec.rope.layers import MAX_LAYERS

Axes = tuple[str, ...]  # in the file's order, such as ("tokens", "heads", "kv*dim")
_ALL = ("layers", "kv", "batch", "heads", "tokens", "dim")
_SPELLINGS = {spelling: axis for axis in _ALL for spelling in (axis, axis[0], axis.rstrip("s"))}
_SPELLINGS |= {"s": "tokens", "seq": "tokens", "2": "kv"}
_MAX_TEXT = 200  # The text may be any of a file's metadata.
_KV_PRODUCT = re.compile(r"\b(kv|2) *\* *[a-z]|[a-z] *\* *(kv|2)\b")


def parse(text: object) -> Axes | None:
    """Parses "batch,tokens,heads,dim" or "bthd", and returns None for anything else.

    Keys and values may share an axis with something else, as in "kv*dim" or "heads*kv".
    """
    text = text[:_MAX_TEXT].lower() if isinstance(text, str) else ""
    words = re.findall("[a-z0-9]+", text)
    axes = [_SPELLINGS.get(word, "") for word in (words[0] if len(words) == 1 else words)]
    if not (all(axes) and len(set(axes)) == len(axes) and {"tokens", "dim"} <= set(axes)):
        return None
    if product := _KV_PRODUCT.search(text):
        first = axes.index("kv") if product[1] else axes.index("kv") - 1
        axes[first : first + 2] = ["*".join(axes[first : first + 2])]
    return tuple(axes)


def checked(text: str) -> Axes:
    """Parses the user's `axes`, or says what they should look like."""
    if not (axes := parse(text)):
        raise KVCodecError(
            f"--axes takes tokens, dim and any of layers, kv, batch and heads, in the file's "
            f"order, as in batch,tokens,heads,dim or tokens,heads,kv*dim; not {brief(text)}"
        )
    return axes


def phrase(axes: Axes) -> str:
    return f"[{', '.join(axes)}]"


def has(axes: Axes, name: str) -> bool:
    """Tells whether `name` has an axis, of its own or shared."""
    return any(name in axis.split("*") for axis in axes)


def _unshared(axes: Axes, region: Region) -> tuple[Axes, Region]:
    """Splits a shared axis such as "kv*dim" into the two axes "kv" and "dim"."""
    for index, axis in enumerate(axes):
        if "*" in axis:
            halved = region.halved(index, interleaved=not axis.startswith("kv*"))
            return (*axes[:index], *axis.split("*"), *axes[index + 1 :]), halved
    return axes, region


def layers_of(axes: Axes, keys: Region, values: Region | None) -> list[Layer]:
    """Returns the one layer that the tensors hold, or all that they stack."""
    stacks = []
    for region in filter(None, (keys, values)):
        fits = len(region.shape) == len(axes)
        if not fits or any(n % 2 for n, a in zip(region.shape, axes, strict=True) if "*" in a):
            raise KVCodecError(f"{brief(list(region.shape))} is not {phrase(axes)}; see --axes")
        own, view = _unshared(axes, region)
        # Every axis but the batch is there afterwards, if only with length 1.
        order = [own.index(a) if a in own else None for a in _ALL if a in own or a != "batch"]
        stacks.append(view.transposed(order))
    layers = whole_number("the number of layers", stacks[0].shape[0], 1, MAX_LAYERS)
    # Three kinds are enough to refuse an axis of any length.
    kinds = [(stack, kind) for stack in stacks for kind in range(min(stack.shape[1], 3))]
    tokens = {(stack.shape[0], stack.tokens) for stack in stacks}
    if len(kinds) not in (len(stacks), 2) or len(tokens) > 1:
        shapes = " and ".join(brief(list(each.shape)) for each in filter(None, (keys, values)))
        raise KVCodecError(f"{shapes} cannot be keys and values as {phrase(axes)}; see --axes")
    return [Layer.of(*(stack.at(i).at(kind) for stack, kind in kinds)) for i in range(layers)]
