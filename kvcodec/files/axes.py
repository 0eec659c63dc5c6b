"""What the axes of a file's tensors mean, and the layers that follow from that."""

import re

from kvcodec.errors import KVCodecError, brief, whole_number
from kvcodec.files.contents import Layer
from kvcodec.files.regions import Region
from kvcodec.layout import MAX_LAYERS

Axes = tuple[str, ...]
_ALL = ("layers", "kv", "batch", "heads", "tokens", "dim")
_SPELLINGS = {spelling: axis for axis in _ALL for spelling in (axis, axis[0], axis.rstrip("s"))}
_SPELLINGS |= {"s": "tokens", "seq": "tokens", "2": "kv"}
_USUAL = ("batch", "heads", "tokens", "dim")
_MANY_HEADS = 8  # more than this, and than the tokens, hints that the two are swapped


def parse(text: object) -> Axes | None:
    """From "batch,tokens,heads,dim" or "bthd"."""
    words = re.findall("[a-z0-9]+", text[:200].lower()) if isinstance(text, str) else []
    axes = tuple(_SPELLINGS.get(word, "") for word in (words[0] if len(words) == 1 else words))
    valid = all(axes) and len(set(axes)) == len(axes) and {"tokens", "dim"} <= set(axes)
    return axes if valid else None


def checked(text: str) -> Axes:
    if not (axes := parse(text)):
        raise KVCodecError(
            f"--axes takes tokens, dim and any of layers, kv, batch and heads, in the file's "
            f"order, as in batch,tokens,heads,dim; not {brief(text)}"
        )
    return axes


def phrase(axes: Axes) -> str:
    return f"[{', '.join(axes)}]"


def assumed(shape: tuple[int, ...], *, named: bool, alone: bool) -> tuple[Axes, str]:
    """The usual reading, and a doubt about it if there is one.

    Args:
        named: the tensor is known to hold only keys, or only values.
        alone: there is no such tensor for each layer.
    """
    extra, unsure = len(shape) - 4, False
    axes: Axes = ()
    if named or extra < 0:
        axes = (("layers",) * alone + _USUAL)[-len(shape) :]
        unsure = not named and shape[0] == 2  # it may be keys and values, with merged heads
    elif not alone:
        if shape[0] == 2 and extra == 1:
            axes = ("kv", *_USUAL)
    elif not extra:
        axes, unsure = _USUAL, shape[0] > 1
    elif shape[1] <= 2:
        axes, unsure = ("layers", "kv", *_USUAL[2 - extra :]), shape[0] == 2
    elif shape[0] == 2:
        axes = ("kv", "layers", *_USUAL[2 - extra :])
    else:
        axes, unsure = ("layers", *_USUAL), True
    if len(axes) != len(shape):
        raise KVCodecError(
            f"the axes of {brief(list(shape))} are not clear; name them with --axes, as in "
            "layers,kv,batch,heads,tokens,dim"
        )
    if unsure or shape[-3] > max(shape[-2], _MANY_HEADS):
        return axes, f"{list(shape)} may not be {phrase(axes)}; --axes settles it"
    return axes, ""


def layers_of(axes: Axes, keys: Region, values: Region | None) -> list[Layer]:
    """One layer, or those that the tensors stack."""
    order = [axes.index(a) if a in axes else None for a in _ALL if a in axes or a != "batch"]
    stacks = []
    for region in filter(None, (keys, values)):
        if len(region.shape) != len(axes):
            raise KVCodecError(f"{brief(list(region.shape))} is not {phrase(axes)}; see --axes")
        stacks.append(region.transposed(order))
    layers = whole_number("the number of layers", stacks[0].shape[0], 1, MAX_LAYERS)
    kinds = [(stack, kind) for stack in stacks for kind in range(min(stack.shape[1], 3))]
    tokens = {(stack.shape[0], stack.tokens) for stack in stacks}
    if len(kinds) not in (len(stacks), 2) or len(tokens) > 1:
        shapes = " and ".join(brief(list(each.shape)) for each in filter(None, (keys, values)))
        raise KVCodecError(f"{shapes} cannot be keys and values as {phrase(axes)}; see --axes")
    each = ([(stack.at(layer).at(kind),) for stack, kind in kinds] for layer in range(layers))
    return [Layer(arrays[0], arrays[1] if len(arrays) > 1 else None) for arrays in each]
