"""What the axes of a file's tensors mean, and the layers that follow from that."""

import re

from kvcodec.errors import KVCodecError, brief, whole_number
from kvcodec.files.contents import Layer
from kvcodec.files.regions import Region
from kvcodec.rope.layers import MAX_LAYERS

Axes = tuple[str, ...]
_ALL = ("layers", "kv", "batch", "heads", "tokens", "dim")
_SPELLINGS = {spelling: axis for axis in _ALL for spelling in (axis, axis[0], axis.rstrip("s"))}
_SPELLINGS |= {"s": "tokens", "seq": "tokens", "2": "kv"}
_KV_PRODUCT = re.compile(r"\b(kv|2) *\* *[a-z]|[a-z] *\* *(kv|2)\b")


def parse(text: object) -> Axes | None:
    """From "batch,tokens,heads,dim" or "bthd". Keys and values may share an axis: "kv*dim"."""
    text = text[:200].lower() if isinstance(text, str) else ""
    words = re.findall("[a-z0-9]+", text)
    axes = [_SPELLINGS.get(word, "") for word in (words[0] if len(words) == 1 else words)]
    if not (all(axes) and len(set(axes)) == len(axes) and {"tokens", "dim"} <= set(axes)):
        return None
    if product := _KV_PRODUCT.search(text):
        first = axes.index("kv") - (product[1] is None)
        axes[first : first + 2] = ["*".join(axes[first : first + 2])]
    return tuple(axes)


def checked(text: str) -> Axes:
    if not (axes := parse(text)):
        raise KVCodecError(
            f"--axes takes tokens, dim and any of layers, kv, batch and heads, in the file's "
            f"order, as in batch,tokens,heads,dim or tokens,heads,kv*dim; not {brief(text)}"
        )
    return axes


def phrase(axes: Axes) -> str:
    return f"[{', '.join(axes)}]"


def has(axes: Axes, name: str) -> bool:
    """Whether on an axis of its own or on a shared one."""
    return any(name in axis.split("*") for axis in axes)


def _unshared(axes: Axes, region: Region) -> tuple[Axes, Region]:
    """With "kv*dim" as the two axes "kv" and "dim"."""
    for index, axis in enumerate(axes):
        if "*" in axis:
            names, (half, odd) = axis.split("*"), divmod(region.shape[index], 2)
            if odd:
                raise KVCodecError(f"{brief(list(region.shape))} is not {phrase(axes)}; see --axes")
            lengths = (2, half) if names[0] == "kv" else (half, 2)
            return (*axes[:index], *names, *axes[index + 1 :]), region.unflattened(index, *lengths)
    return axes, region


def layers_of(axes: Axes, keys: Region, values: Region | None) -> list[Layer]:
    """One layer, or those that the tensors stack."""
    stacks = []
    for region in filter(None, (keys, values)):
        if len(region.shape) != len(axes):
            raise KVCodecError(f"{brief(list(region.shape))} is not {phrase(axes)}; see --axes")
        own, view = _unshared(axes, region)
        order = [own.index(a) if a in own else None for a in _ALL if a in own or a != "batch"]
        stacks.append(view.transposed(order))
    layers = whole_number("the number of layers", stacks[0].shape[0], 1, MAX_LAYERS)
    kinds = [(stack, kind) for stack in stacks for kind in range(min(stack.shape[1], 3))]
    tokens = {(stack.shape[0], stack.tokens) for stack in stacks}
    if len(kinds) not in (len(stacks), 2) or len(tokens) > 1:
        shapes = " and ".join(brief(list(each.shape)) for each in filter(None, (keys, values)))
        raise KVCodecError(f"{shapes} cannot be keys and values as {phrase(axes)}; see --axes")
    each = ([(stack.at(layer).at(kind),) for stack, kind in kinds] for layer in range(layers))
    return [Layer(arrays[0], arrays[1] if len(arrays) > 1 else None) for arrays in each]
