"""Guesses the axes of tensors that do not name them, from their shapes and their numbers.

The usual order is [layers, kv, batch, heads, tokens, dim]. The guess finds the tokens first, then
where keys and values part, and then names the axes that are left (docs/files.md).
"""

from collections.abc import Sequence
from typing import NamedTuple

from kvcodec.coding.rate import SINKS
from kvcodec.errors import KVCodecError, brief
from kvcodec.files.axes import Axes, has, phrase
from kvcodec.files.axis_statistics import KEY_LIKENESS, Sample
from kvcodec.files.regions import Region
from kvcodec.runtime.arrays import Bytes

_MAX_AXES = 6
# These are the sizes that models have. An axis that is longer is more likely something else.
_FEW_HEADS, _USUAL_HEADS, _MAX_HEADS = 8, 32, 128
_USUAL_DIM, _WIDE_DIM = 128, 256
_FEW_TOKENS = 16  # An axis this short could as well be the heads.
_LATENT_DIM = 576  # The widest head is a latent cache's, which has no values.
_MIN_FUSED_DIM = 16  # A narrower dim is not tried as keys and values side by side.

# These follow from the figures in axis_statistics.py. A contrast is by how much the likeness of one
# half of a tensor exceeds that of the other.
_MAX_VALUE_LIKENESS = 0.4
_KV_CONTRAST = 0.12  # Keys and their values have more in nearly every layer.
_SURE_CONTRAST = 0.2  # Halves of keys and values that were cut along another axis have less.
_TWO_HEADS_CONTRAST = 0.35  # Two heads of keys have less.
_KV_UNEVENNESS = 1.5  # Halves that differ this much in size must not share a step.
_KV_DOMINANCE = 2  # The first half of a head of keys is at most about 1.2 times the second.
_LAYER_UNEVENNESS = 3  # The values of one layer's heads differ by up to about 2.


class Clues(NamedTuple):
    """What the tensors' names tell."""

    keys_only: bool  # Each holds only keys, and any values are in other tensors.
    both: bool  # A name such as "kv_cache" says that it holds keys and values.
    stacked: bool  # There is no tensor for each layer, so one may hold several.
    may_be_paired: bool = False  # The tensors may be keys and values by turns.


class Guess(NamedTuple):
    """Names for a tensor's axes, and a line for the user if they may be wrong."""

    axes: Axes
    doubt: str = ""


class _Split(NamedTuple):
    """A place where keys and values may part."""

    axis: int
    form: str  # the axis's name, with {} for what else it holds: "kv", "kv*{}" or "{}*kv"

    @property
    def is_whole(self) -> bool:
        """Whether keys and values have the axis to themselves."""
        return self.form == "kv"


class _Tokens(NamedTuple):
    """The axis that is taken for the tokens."""

    axis: int
    is_singled_out: bool = False  # The numbers point to this axis alone.
    is_contradicted: bool = False  # The numbers point to another axis, which is too short.


class _Halves(NamedTuple):
    """How the numbers differ on the two sides of a split."""

    split: _Split
    keys: float  # the first half's likeness along the tokens
    values: float  # the second half's
    unevenness: float  # how many times larger one half's numbers are
    first_dominates: bool  # whether the first half is larger than that of a head of keys can be

    @property
    def contrast(self) -> float:
        return self.keys - self.values

    @property
    def are_clear(self) -> bool:
        """Whether the numbers look like a model's keys, and then like its values."""
        are_in_range = self.keys > KEY_LIKENESS and self.values < _MAX_VALUE_LIKENESS
        return are_in_range and self.contrast > _KV_CONTRAST

    @property
    def are_likely(self) -> bool:
        """Whether the halves differ in size as keys and values do.

        Two halves of keys can differ too, but then both have the likeness of keys. Values with a
        large bias also have that. They are told apart by which half is larger: where keys are
        uneven, it is the later channels.
        """
        could_be_values = min(self.keys, self.values) < KEY_LIKENESS or self.first_dominates
        return self.unevenness > _KV_UNEVENNESS and could_be_values


def guess(keys: Sequence[Region], values: Sequence[Region], data: Bytes, clues: Clues) -> Guess:
    """Names the axes of tensors that have the same number of axes.

    Args:
        keys: the tensors that hold the keys, and perhaps the values too.
        values: the tensors that are known to hold values.
    """
    shape = max(keys, key=lambda region: region.nbytes).shape
    if len(shape) > _MAX_AXES:
        raise _unclear(shape)
    sample = Sample.of(keys, data)
    found = _token_axis(shape, sample, clues)
    tokens, dim = found.axis, len(shape) - (2 if found.axis == len(shape) - 1 else 1)
    rest = [axis for axis in range(len(shape)) if axis not in (tokens, dim)]

    split, kv_is_sure, likeness = None, True, sample.likeness(tokens)
    if not clues.keys_only:
        halves = _all_halves(keys, data, tokens, dim)
        split, kv_is_sure = _kv_split(shape, rest, tokens, halves, clues)
        likeness = next((each.keys for each in halves if each.split == split), likeness)
    kv = split.axis if split and split.is_whole else None
    rest = [axis for axis in rest if axis != kv]

    usual = ("layers", "batch", "heads") if clues.stacked else ("batch", "heads")
    if len(rest) > len(usual):
        raise _unclear(shape)
    roles = dict(zip(reversed(rest), reversed(usual), strict=False))
    rest_is_sure = True
    if clues.stacked and len(rest) in (1, 2):  # The first of them could be the layers.
        same_rank = [each for each in values if len(each.shape) == len(shape)]
        value_sample = Sample.of(same_rank, data) if kv is None else sample.at(kv, 1)
        first = _FirstAxis(shape, rest[0], tokens, kv, sample, value_sample)
        roles[rest[0]], rest_is_sure = (
            first.layers_or_heads(dim) if len(rest) == 1 else first.layers_or_batch(likeness)
        )
    roles |= {tokens: "tokens", dim: "dim"}
    if split:
        roles[split.axis] = split.form.format(roles.get(split.axis))
    axes = tuple(roles[axis] for axis in range(len(shape)))

    is_usual = tokens == len(shape) - 2 and not (found.is_contradicted or _is_odd(shape, axes))
    tokens_are_sure = is_usual or (found.is_singled_out and likeness > KEY_LIKENESS)
    if tokens_are_sure and kv_is_sure and rest_is_sure:
        return Guess(axes)
    return Guess(axes, f"{brief(list(shape))} may not be {phrase(axes)}; --axes settles it")


def hidden_values(keys: Sequence[Region], axes: Axes, data: Bytes) -> str:
    """Returns a doubt if tensors that the user called keys look as if they held the values too."""
    if has(axes, "kv"):
        return ""
    shape = max(keys, key=lambda region: region.nbytes).shape
    for each in _all_halves(keys, data, axes.index("tokens"), axes.index("dim")):
        axis, form = each.split
        if each.are_clear or (each.are_likely and axes[axis] != "layers"):
            better = ",".join((*axes[:axis], form.format(axes[axis]), *axes[axis + 1 :]))
            return f"{brief(list(shape))} seems to hold values too; if so, use --axes '{better}'"
    return ""


def _unclear(shape: tuple[int, ...]) -> KVCodecError:
    return KVCodecError(
        f"the axes of {brief(list(shape))} are not clear; name them with --axes, as in "
        "layers,kv,batch,heads,tokens,dim"
    )


def _token_axis(shape: tuple[int, ...], sample: Sample, clues: Clues) -> _Tokens:
    """Picks the longest axis along which numbers are alike, or else one too long for heads."""
    usual = len(shape) - 2
    likeness = [sample.likeness(axis) for axis in range(len(shape))]
    # An axis counts if it has a third of the best one's likeness.
    alike = [axis for axis in range(len(shape)) if likeness[axis] > max(likeness) / 3]
    if usual in alike and shape[usual] > SINKS:
        return _Tokens(usual, is_singled_out=True)
    if alike and usual not in alike:
        longest = max(alike, key=shape.__getitem__)
        if longest >= usual - 1:
            is_plausible = shape[longest] > min(shape[usual], SINKS)
        else:  # It could be a batch of one or two tokens, which are too few to be alike.
            could_be_batch = shape[usual] <= 2 and shape[usual - 1] > 1
            is_plausible = shape[longest] > shape[usual] and not could_be_batch
        if is_plausible:
            others = (shape[axis] for axis in alike if axis != longest)
            return _Tokens(longest, is_singled_out=max(others, default=1) <= _FEW_HEADS)

    rivals = [axis for axis in alike or range(usual) if axis < usual]
    if clues.stacked and len(shape) >= 5 and shape[1] <= 2 and not alike:
        rivals.remove(0)  # As in [layers, kv, ...], it is the layers.
    longest = max(rivals, key=shape.__getitem__, default=usual)
    too_many_heads = _USUAL_HEADS if 1 < shape[usual] <= _FEW_TOKENS else _MAX_HEADS
    if 0 < shape[usual] <= _MAX_HEADS and shape[longest] > too_many_heads:
        return _Tokens(longest)
    is_contradicted = usual not in alike and shape[usual] > 2  # Fewer tokens cannot be alike.
    is_contradicted &= any(shape[axis] > SINKS for axis in alike)
    return _Tokens(usual, is_singled_out=alike == [usual], is_contradicted=is_contradicted)


def _is_odd(shape: tuple[int, ...], axes: Axes) -> bool:
    """Tells whether the heads, the batch or dim are long enough to be the tokens instead."""
    lengths = dict(zip(axes, shape, strict=True))
    heads, batch = lengths.get("heads", 1), lengths.get("batch", 1)
    is_too_wide = heads > 1 and lengths.get("dim", 0) > _LATENT_DIM
    return is_too_wide or max(heads, batch) > max(lengths["tokens"], _FEW_HEADS)


def _all_halves(tensors: Sequence[Region], data: Bytes, tokens: int, dim: int) -> list[_Halves]:
    """Measures every split that the largest tensor's shape allows."""
    shape = max(tensors, key=lambda region: region.nbytes).shape
    rest = [axis for axis in range(len(shape)) if axis not in (tokens, dim)]
    splits = [_Split(axis, "kv") for axis in rest if shape[axis] == 2]
    if shape[dim] >= _MIN_FUSED_DIM:
        splits.append(_Split(dim, "kv*{}"))
    if rest and shape[rest[-1]] > 2:  # The last of them is the heads.
        splits += [_Split(rest[-1], "kv*{}"), _Split(rest[-1], "{}*kv")]
    found = []
    for split in splits:
        axis, is_inner = split.axis, split.form == "{}*kv"
        if any(tensor.shape[axis] % 2 for tensor in tensors):
            continue
        sample = Sample.of([tensor.halved(axis, interleaved=is_inner) for tensor in tensors], data)
        # Halving has made one more axis.
        kv, along = axis + 1 if is_inner else axis, tokens + 1 if tokens > axis else tokens
        first, second = sample.at(kv, 0), sample.at(kv, 1)
        is_of_heads = axis != dim and not split.is_whole  # Any head of keys may be the largest.
        dominates = not is_of_heads and first.magnitude() > _KV_DOMINANCE * second.magnitude()
        likeness = first.likeness(along), second.likeness(along)
        found.append(_Halves(split, *likeness, sample.unevenness(kv), dominates))
    return found


def _kv_split(
    shape: tuple[int, ...], rest: list[int], tokens: int, halves: list[_Halves], clues: Clues
) -> tuple[_Split | None, bool]:
    """Returns where keys and values part, if anywhere, and whether that is beyond doubt."""
    lengths = [shape[axis] for axis in rest]
    clear = [each for each in halves if each.are_clear]
    likely = [each for each in halves if each.are_likely]
    usual = None
    if len(rest) >= 3 and clues.stacked and lengths[1] <= 2:  # `save` writes 1 for keys alone.
        usual = _Split(rest[1], "kv")
    elif len(rest) >= 3 and lengths[0] == 2:
        usual = _Split(rest[0], "kv")
    if usual and shape[usual.axis] == 2:
        clear = [each for each in clear if each.split.is_whole]
    if clear:
        best = max(clear, key=lambda each: each.contrast)
        has_values = clues.both or usual is not None or not clues.stacked
        enough = _SURE_CONTRAST if has_values else _TWO_HEADS_CONTRAST
        return best.split, best.split == usual or best.contrast > enough
    if usual and shape[usual.axis] == 1:  # It may be a batch, with keys and values beside it.
        for each in likely:
            if each.split.is_whole and each.split.axis != rest[-1]:  # The last is the heads.
                return each.split, False
    if usual:
        may_be_first = usual.axis != rest[0] and lengths[0] == 2
        may_be_elsewhere = shape[usual.axis] == 1 and bool(likely or clues.both)
        return usual, not (may_be_first or may_be_elsewhere)
    if likely:
        return max(likely, key=lambda each: each.unevenness).split, False
    if clues.may_be_paired:
        return None, False
    pairs = [axis for axis in rest if shape[axis] == 2]
    if pairs and (clues.both or (not clues.stacked and pairs[0] == rest[0])):
        return _Split(pairs[0], "kv"), False
    in_dim = _Split(len(shape) - 1, "kv*{}")
    is_like_vllm = clues.both and rest and tokens == 0 and shape[-1] != _LATENT_DIM
    if is_like_vllm and any(each.split == in_dim for each in halves):
        return in_dim, False
    is_one_layer = len(rest) == 1 or (len(rest) == 2 and lengths[0] == 1)
    return None, is_one_layer and lengths[0] != 2 and not clues.both


class _FirstAxis(NamedTuple):
    """The first axis that has no name yet. Its methods name it, and say if that is beyond doubt.

    Layers differ widely in size, so they must not share a step, as heads and sequences do.
    """

    shape: tuple[int, ...]
    axis: int
    tokens: int
    kv: int | None  # the axis of keys and values, if they have one to themselves
    keys: Sample
    values: Sample

    def layers_or_heads(self, dim: int) -> tuple[str, bool]:
        """Names the only axis left. If it is the layers, the heads lie side by side along `dim`."""
        length, width = self.shape[self.axis], self.shape[dim]
        if length == 1:
            return "heads", True
        # A few heads may be as wide as a latent cache's, but many are not.
        is_wide = width > (_WIDE_DIM if length > 4 else _LATENT_DIM)
        is_before_kv = (self.axis, self.kv) == (0, 1)
        if is_wide or is_before_kv or self.values.unevenness(self.axis) > _LAYER_UNEVENNESS:
            return "layers", False
        return "heads", self.kv is None or width <= _USUAL_DIM

    def layers_or_batch(self, token_likeness: float) -> tuple[str, bool]:
        """Names the first of two axes left.

        The keys of several sequences are alike, with over a tenth of the tokens' likeness. Those of
        several layers are not.
        """
        usual = "batch" if self.kv is None else "layers"
        if self.shape[self.axis] == 1:
            return ("layers" if self.kv is not None and self.axis < self.kv else "batch"), True
        if token_likeness > KEY_LIKENESS:
            role = "batch" if self.keys.likeness(self.axis) > token_likeness / 10 else "layers"
            return role, role == usual
        # Single tokens differ in size too, so it takes more than a few.
        unevenness = max(self.keys.unevenness(self.axis), self.values.unevenness(self.axis))
        if unevenness > _LAYER_UNEVENNESS and self.shape[self.tokens] > SINKS:
            return "layers", usual == "layers"
        return usual, True
