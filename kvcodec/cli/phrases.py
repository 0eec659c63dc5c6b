"""Describes a cache in words, for the summaries that the commands print."""

from collections import Counter
from collections.abc import Sequence

from kvcodec.cli.terminal import byte_size
from kvcodec.container.describe import Info
from kvcodec.layout import Form
from kvcodec.profile import ProfileInfo
from kvcodec.rope import Rope
from kvcodec.rope.layers import each_layer

_MAX_LISTED = 4  # distinct values in one phrase


def counted(count: int, one: str, several: str = "") -> str:
    return f"{count:,} {one if count == 1 else several or one + 's'}"


def extent(layers: int, tokens: int) -> str:
    return f"{counted(layers, 'layer')}, {counted(tokens, 'token')}"


def shapes(described: Info) -> str:
    def forms(each: Sequence[Form | None]) -> str:
        return distinct([f"{list(form.shape)} {form.dtype}" if form else "none" for form in each])

    values = forms(described.values or [None])
    return (
        f"{extent(described.layers, described.tokens)}; "
        f"keys {forms(described.keys)}; values {values}"
    )


def layer_groups(described: Info) -> dict[str, str]:
    """Describes the windows, states and exact rows of a cache that has any, under short titles."""
    rows = {}
    if any(windows := each_layer(described.window, described.layers)):
        rows["window"] = distinct([size or "none" for size in windows])
    for title, forms in (("states", described.states), ("rows", described.exact_rows)):
        if forms:
            listed = distinct([f"{list(form.shape)} {form.dtype}" for form in forms.values()])
            rows[title] = f"{counted(len(forms), 'array')} without loss: {listed}"
    return rows


def heads(described: ProfileInfo) -> str:
    """Describes the caches that a profile is for."""

    def forms(each: Sequence[Form | None]) -> str:
        return distinct([_heads(form) if form else "none" for form in each])

    values = forms(described.values or [None])
    return f"{counted(described.layers, 'layer')}; keys {forms(described.keys)}; values {values}"


def _heads(form: Form) -> str:
    return f"{counted(form.shape[-3], 'head')} of {form.shape[-1]}"


def calibrated_on(described: ProfileInfo) -> str:
    rank, ranks = described.shard or (0, 1)
    return f"{described.model or 'a model without a name'}" + (
        f", shard {rank}/{ranks}" if ranks > 1 else ""
    )


def sizes(described: Info) -> str:
    text = f"{byte_size(described.size)} from {byte_size(described.raw_size)}"
    text += f", ratio {described.ratio:.2f}x"
    bits = described.bits_per_value
    return text if bits is None else f"{text}, {bits:.2f} bits/value"


def ropes(described: Info | ProfileInfo) -> str:
    each = described.rope if isinstance(described.rope, list) else [described.rope]
    return distinct([_rope(rope) if rope else "none" for rope in each])


def _rope(rope: Rope) -> str:
    words = [
        f"{len(rope.frequencies)} frequencies" if rope.frequencies else f"theta {rope.theta:.12g}",
        "interleaved" if rope.interleaved else "half-split",
        f"on {rope.dim} channels" if rope.dim else "",
        f"scale {rope.scale:g}" if rope.scale != 1 else "",
        "on the values" if rope.on_values else "",
    ]
    return ", ".join(filter(None, words))


def distinct(value: object) -> str:
    """Describes a value that may differ by layer, as in "a (in 25) and b (in 5)"."""
    counts = Counter(map(str, value if isinstance(value, list) else [value]))
    if len(counts) == 1:
        return next(iter(counts))
    common = " and ".join(f"{text} (in {n})" for text, n in counts.most_common(_MAX_LISTED))
    return f"{common} and others" if len(counts) > _MAX_LISTED else common
