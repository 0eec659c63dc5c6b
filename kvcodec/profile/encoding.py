"""Compressing with a profile: rows become coefficients layer by layer, and TKV2 codes those."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, groupby, pairwise
from typing import Any

import torch

from kvcodec.arrays import device_of
from kvcodec.container import Header, Run, Transform
from kvcodec.errors import KVCodecError
from kvcodec.profile.profile import Profile
from kvcodec.profile.quantising import AXES_AT_A_TIME, quantise
from kvcodec.profile.rows import rows_of
from kvcodec.rate import TooFine
from kvcodec.sources import Source
from kvcodec.tkv2.coder import runs_with_tables


def widest(profile: Profile, header: Header) -> Header:
    """The header of a stream that keeps every axis."""
    profile.require_fits(header.layout)
    widths = (end - first for first, end in pairwise(profile.columns))
    axes = tuple(-(-width // AXES_AT_A_TIME) * AXES_AT_A_TIME for width in widths)
    return replace(header, transform=Transform(profile.hash, 1.0, axes))


@torch.no_grad()
def encode(
    profile: Profile, header: Header, sources: Sequence[Source], step: float, threads: int
) -> tuple[Header, Iterator[Run]]:
    """The products are in f32, on the device of the first layer."""
    device = device_of(sources[0].array)
    matrices, analysis = profile.matrices(device, torch.float32), profile.analysis(device)
    means = profile.mean(device).tensor_split(profile.columns[1:-1])
    earlier: list[Any] = []
    coefficients, tables, first_rows = [], [], []
    for layer, x in enumerate(_layers(profile, sources, device)):
        first_rows.append(x[:, :1].clone())
        x = (x - means[layer]) / step
        if header.has_first_position:  # the model leans on it so hard that it is kept as it is
            x[:, 0] = 0
        own = matrices[layer]
        reduced = torch.cat([x[..., :0], *earlier], 2) @ own.reduce
        guess = reduced @ own.expand[: own.rank]
        values, table = quantise((x - guess) @ analysis[layer])
        held = guess + values[..., : x.shape[2]] @ own.axes[: values.shape[2]]
        if not all(each.abs().max() < 60_000 for each in (reduced, held) if each.numel()):  # fp16
            raise TooFine
        earlier = [*earlier, held][-profile.depth :]
        exact_in_f16 = not values.numel() or values.abs().max() < 500
        coefficients.append(values.half() if exact_in_f16 else values.contiguous())
        tables.append(table)
    axes = tuple(values.shape[2] for values in coefficients)
    header = replace(header, transform=Transform(profile.hash, step, axes))
    coded = [
        Source(*each, None) for each in zip(header.coded.layout.arrays, coefficients, strict=True)
    ]
    runs = runs_with_tables(coded, header.piece_tokens, tables, threads)
    return header, chain(runs, [_first_position(first_rows)] if header.has_first_position else [])


def _layers(profile: Profile, sources: Sequence[Source], device: str) -> Iterator[Any]:
    """Un-rotated by the profile's RoPE, for which its matrices were made."""
    for _, arrays in groupby(
        zip(sources, profile.layout.arrays, strict=True), lambda a: a[1].layer
    ):
        parts = []
        for source, own in arrays:
            x = rows_of(source.array, own.rope, source.layout.start, source.slots).to(device)
            if not x.isfinite().all():
                source.refuse_not_finite()
            parts.append(x * (source.layout.scale or 1))
        yield torch.cat(parts, 2)


def _first_position(rows: list[Any]) -> Run:
    halves = torch.cat(rows, 2).half().cpu()
    if not halves.isfinite().all():
        raise KVCodecError("the first token is beyond fp16's range; compress without a profile")
    return Run.of([halves.numpy().tobytes()])
