"""Compressing with a profile: rows become coefficients layer by layer, and TKV2 codes those."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, groupby, pairwise
from typing import Any

import torch

from kvcodec.coding import small_rows
from kvcodec.coding.rate import TooFine
from kvcodec.coding.sources import Source
from kvcodec.container import EMPTY_TABLE, Header, Run
from kvcodec.container.header import Transform
from kvcodec.errors import KVCodecError
from kvcodec.profile.ambient import plain_torch
from kvcodec.profile.profile import Matrices, Profile
from kvcodec.profile.quantising import AXES_AT_A_TIME, is_within, quantise
from kvcodec.profile.rows import rows_of
from kvcodec.runtime.arrays import device_of
from kvcodec.tkv2.coder import runs_with_tables, surveys

_FP16_RANGE = 60_000  # a GPU decodes in fp16
# For the choice of small rows, a profile's step of 1 counts as this step of TKV2: its default,
# which does about as much harm.
_STEP_IN_SPREADS = 0.25


def widest(profile: Profile, header: Header) -> Header:
    """The header of a stream that keeps every axis."""
    profile.require_fits(header.layout)
    widths = (end - first for first, end in pairwise(profile.columns))
    axes = tuple(-(-width // AXES_AT_A_TIME) * AXES_AT_A_TIME for width in widths)
    return replace(header, transform=Transform(profile.hash, 1.0, axes))


class Encoder:
    """Codes one cache at any step."""

    def __init__(
        self, profile: Profile, header: Header, sources: Sequence[Source], threads: int
    ) -> None:
        self._profile, self._header = profile, header
        self._sources, self._threads = sources, threads
        self._candidates = [
            small_rows.Candidates.of(source, survey, first_token=header.has_first_position)
            for source, survey in zip(sources, surveys(sources, threads), strict=True)
        ]

    def coding(self, step: float) -> tuple[Header, Iterator[Run]]:
        if not self._header.layout.size:
            return self._empty_coding(step)
        with plain_torch():
            coefficients, tables, first_rows = self._transformed(step)
        axes = tuple(values.shape[2] for values in coefficients)
        header = replace(self._header, transform=Transform(self._profile.hash, step, axes))
        coded = [
            Source(layout, values, None)
            for layout, values in zip(header.coded.layout.arrays, coefficients, strict=True)
        ]
        runs = runs_with_tables(coded, header.piece_tokens, tables, self._threads)
        steps = [step * _STEP_IN_SPREADS * each.spread for each in self._candidates]
        last_runs = [small_rows.pieces(header, self._candidates, steps)]
        if header.has_first_position:
            last_runs.append(_first_position(first_rows))
        return header, chain(runs, last_runs)

    def _empty_coding(self, step: float) -> tuple[Header, Iterator[Run]]:
        """Takes no work and no tables, however wide the batch is."""
        axes = (AXES_AT_A_TIME,) * len(self._header.layout.keys)
        header = replace(self._header, transform=Transform(self._profile.hash, step, axes))
        return header, iter([Run.of([EMPTY_TABLE] * len(axes))])

    def _transformed(
        self, step: float
    ) -> tuple[list[torch.Tensor], list[bytes], list[torch.Tensor]]:
        """Each layer's coefficients, their table, and its rows at the first token.

        The products are on the device of the first layer. They are in f64, because a setting of
        the whole process can make torch round the inputs of f32 products to TF32 or bf16, and the
        encoder would then no longer predict what the decoder will.
        """
        profile, device = self._profile, device_of(self._sources[0].array)
        matrices, analysis = profile.matrices(device, torch.float16), profile.analysis(device)
        means = profile.mean(device).tensor_split(profile.columns[1:-1])
        earlier: list[torch.Tensor] = []
        coefficients, tables, first_rows = [], [], []
        for layer, x in enumerate(_layers(profile, self._sources, device)):
            first_rows.append(x[:, :1].clone())
            x = ((x - means[layer]) / step).double()
            if self._header.has_first_position:  # the model leans on it so hard that it is kept
                x[:, 0] = 0
            own = Matrices(*(matrix.double() for matrix in matrices[layer]))
            reduced = torch.cat([x[..., :0], *earlier], 2) @ own.reduce
            guess = reduced @ own.expand[: own.rank]
            values, table = quantise(((x - guess) @ analysis[layer].double()).float())
            held = guess + values[..., : x.shape[2]].double() @ own.axes[: values.shape[2]]
            if not all(is_within(each, _FP16_RANGE) for each in (reduced, held)):
                raise TooFine
            earlier = [*earlier, held][-profile.depth :]
            exact_in_f16 = is_within(values, 500)
            coefficients.append(values.half() if exact_in_f16 else values.contiguous())
            tables.append(table)
        return coefficients, tables, first_rows


def _layers(profile: Profile, sources: Sequence[Source], device: str) -> Iterator[Any]:
    """Un-rotated by the profile's RoPE, for which its matrices were made."""
    for _, arrays in groupby(
        zip(sources, profile.layout.arrays, strict=True), lambda a: a[1].layer
    ):
        parts = []
        for source, own in arrays:
            x = rows_of(source.array, own.rope, source.layout.start, source.slots).to(device)
            parts.append(x * (source.layout.scale or 1))
        yield torch.cat(parts, 2)


def _first_position(rows: list[Any]) -> Run:
    halves = torch.cat(rows, 2).half().cpu()
    if not halves.isfinite().all():
        raise KVCodecError("the first token is beyond fp16's range; compress without a profile")
    return Run.of([halves.numpy().tobytes()])
