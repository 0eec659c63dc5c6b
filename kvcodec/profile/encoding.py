"""Compressing with a profile: rows become coefficients layer by layer, and TKV2 codes those."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, groupby
from typing import TYPE_CHECKING

import torch

from kvcodec.coding import small_rows
from kvcodec.coding.options import CodingOptions
from kvcodec.coding.rate import Knob, TooFine
from kvcodec.coding.sources import Source
from kvcodec.container import EMPTY_TABLE, Header, Run
from kvcodec.container.transforms import FIRST_POSITION, ProfileRecord
from kvcodec.errors import KVCodecError
from kvcodec.profile.ambient import plain_torch
from kvcodec.profile.quantising import AXES_AT_A_TIME, is_within, quantise
from kvcodec.profile.rows import rows_of
from kvcodec.runtime.arithmetic import ceil_div, round_up
from kvcodec.runtime.arrays import device_of
from kvcodec.runtime.threads import thread_count
from kvcodec.tkv2.coder import runs_with_tables, surveys
from kvcodec.tkv2.encoding import Mode

if TYPE_CHECKING:  # a profile makes its coder
    from kvcodec.profile.profile import Matrices, Profile

_FP16_RANGE = 60_000  # a GPU decodes in fp16
_ROUNDS_BACK_FROM_FP16 = 500  # below this, fp16 is off by less than TKV2's rounding takes away
# For the choice of small rows, a profile's step of 1 counts as this step of TKV2: its default,
# which does about as much harm.
_STEP_IN_SPREADS = 0.25
_CONVERTED_VALUES = 1 << 20  # of a matrix at a time, which is 8 MB in f64


class ProfileEncoder:
    """Codes one cache at any step."""

    knob = Knob(finest=2**-10, coarsest=2**10, usual=1, usual_bits=1.1, bits_per_doubling=0.6)

    def __init__(
        self, profile: "Profile", header: Header, sources: Sequence[Source], options: CodingOptions
    ) -> None:
        self._profile, self._header, self._sources = profile, header, sources
        self._setting, self._threads = options.setting, thread_count(options.threads)
        self._has_first_position = bool(header.side_pieces[FIRST_POSITION])
        self._candidates = [
            small_rows.Candidates.of(source, survey, first_token=int(self._has_first_position))
            for source, survey in zip(sources, surveys(sources, self._threads), strict=True)
        ]

    def encode(self, coarseness: float | None) -> tuple[Header, Iterator[Run]]:
        step = coarseness or min(self._profile.step_for(self._setting.value), self.knob.coarsest)
        if not self._header.layout.size:  # it takes no work and no tables, however wide it is
            axes = (AXES_AT_A_TIME,) * len(self._header.layout.keys)
            return self._header_for(step, axes), iter([Run.of([EMPTY_TABLE] * len(axes))])
        with plain_torch():
            coefficients, tables, first_rows = self._transformed(step)
        header = self._header_for(step, tuple(values.shape[2] for values in coefficients))
        coded = [
            Source(layout, values, slots=None)
            for layout, values in zip(header.coded.layout.arrays, coefficients, strict=True)
        ]
        runs = runs_with_tables(coded, Mode(header.piece_tokens, tables=tables), self._threads)
        steps = [step * _STEP_IN_SPREADS * each.spread for each in self._candidates]
        side_runs = [small_rows.pieces(header, self._candidates, steps)]
        if self._has_first_position:
            side_runs.append(_first_position(first_rows))
        return header, chain(runs, side_runs)

    def _header_for(self, step: float, axes: tuple[int, ...]) -> Header:
        return replace(self._header, transform=ProfileRecord(self._profile.hash, step, axes))

    def _transformed(
        self, step: float
    ) -> tuple[list[torch.Tensor], list[bytes], list[torch.Tensor]]:
        """Returns each layer's coefficients, their table, and its rows at the first token.

        A layer is predicted from what the decoder will hold of the layers before it, and what the
        prediction misses is quantised along the profile's axes.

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
            if self._has_first_position:  # the model leans on it so hard that it is kept
                x[:, 0] = 0
            guess = _prediction(x, earlier, matrices[layer])
            if len(earlier) == profile.depth:  # freed now, since quantising takes the most memory
                del earlier[0]
            x = _product(x.sub_(guess), analysis[layer]).float()
            values, table = quantise(x)
            axes = matrices[layer].axes[: values.shape[2]]
            held = guess.add_(_product(values[..., : len(axes)].double(), axes))
            if not is_within(held, _FP16_RANGE):
                raise TooFine
            earlier.append(held)
            values = values.half() if is_within(values, _ROUNDS_BACK_FROM_FP16) else values
            coefficients.append(values.contiguous())
            tables.append(table)
        return coefficients, tables, first_rows


def _prediction(like: torch.Tensor, earlier: list[torch.Tensor], own: "Matrices") -> torch.Tensor:
    """Returns what the `earlier` layers predict of a layer, without a copy that joins them."""
    reduced = like.new_zeros(*like.shape[:2], own.rank)
    parts = own.reduce.split([rows.shape[2] for rows in earlier])
    for rows, part in zip(earlier, parts, strict=True):
        reduced += _product(rows, part)
    if not is_within(reduced, _FP16_RANGE):
        raise TooFine
    return _product(reduced, own.expand[: own.rank])


def _product(x: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    """Returns `x @ matrix` in f64, which `x` is in.

    The matrix is converted some columns at a time. Whole, one layer's matrices would take 180 MB in
    f64 at Llama-3-8B's shape, which is more than a serving engine leaves for a save.
    """
    out = x.new_empty(*x.shape[:2], matrix.shape[1])
    values = max(x.numel(), _CONVERTED_VALUES)  # long caches keep their large, faster products
    columns = round_up(ceil_div(values, max(len(matrix), 1)), AXES_AT_A_TIME)
    targets = out.flatten(0, 1).split(columns, 1)
    for part, target in zip(matrix.split(columns, 1), targets, strict=True):
        torch.mm(x.flatten(0, 1), part.double(), out=target)
    return out


def _layers(profile: "Profile", sources: Sequence[Source], device: str) -> Iterator[torch.Tensor]:
    """Yields each layer's rows, un-rotated by the RoPE that the profile was made for."""
    pairs = zip(sources, profile.layout.arrays, strict=True)
    for _, arrays in groupby(pairs, lambda pair: pair[1].layer):
        parts = []
        for source, own in arrays:
            x = rows_of(source.array, own.rope, source.layout.start, source.slots).to(device)
            parts.append(x * (source.layout.scale or 1))
        yield torch.cat(parts, 2)


def _first_position(rows: list[torch.Tensor]) -> Run:
    halves = torch.cat(rows, 2).half().cpu()
    if not halves.isfinite().all():
        raise KVCodecError("the first token is beyond fp16's range; compress without a profile")
    return Run.of([halves.numpy().tobytes()])
