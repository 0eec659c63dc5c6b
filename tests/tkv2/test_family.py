"""The GPU's forms of the frequency tables, read as gpu/common/family.cuh reads them."""

import numpy as np
import pytest

from kvcodec.runtime.native import lib
from kvcodec.tkv2 import family

pytestmark = pytest.mark.parametrize("lossless", [False, True])


def test_a_gpus_cell_gives_the_symbol_frequency_and_offset(lossless):
    plain, cells = family.decoding_table(lossless), family.cuda_decoding_table(lossless)
    signed_bytes = cells.view(np.int8).reshape(-1, 4).astype(int)
    assert np.array_equal(cells >> 24, plain >> 24)
    assert np.array_equal(cells & 0x7FF, plain & 0xFFF)
    assert np.array_equal(signed_bytes @ [0, 1, 9, 0], plain >> 12 & 0xFFF)


def test_a_gpus_entry_divides_exactly_up_to_the_highest_state(lossless):
    plain, first = np.unique(family.encoding_table(lossless), return_index=True)
    frequency, cumulative = (
        plain.astype(np.uint64)[:, None] >> shift & 0xFFFF for shift in (16, 0)
    )
    reciprocal, fields = family.cuda_encoding_table(lossless)[first].astype(np.uint64).T[..., None]
    highest = (frequency << 22) - 1
    assert np.array_equal(fields & 0xFFC00000 ^ 0xFFFFFFFF, highest)
    assert np.array_equal(fields >> 7 & 1, (frequency == 1) & (cumulative == 0))
    # The product is linear in the state. So if the lowest and the highest states with each
    # remainder give the right quotient, so do all between.
    run = np.arange(family.CELLS, dtype=np.uint64)
    state = np.hstack([64 * frequency + run, highest - run])
    addend = lib.TKV2_LOSSLESS_ADDEND if lossless else lib.TKV2_LOSSY_ADDEND
    quotient = (state * reciprocal + addend) >> 32 >> (fields & 31)
    signed_bytes = fields.astype(np.uint32).view(np.int8).astype(int)
    assert np.array_equal(signed_bytes @ [0, 16, 1, 0], cumulative[:, 0])
    stepped = quotient * (fields >> 22) + state + cumulative
    assert np.array_equal(
        stepped, state // frequency * family.CELLS + state % frequency + cumulative
    )
