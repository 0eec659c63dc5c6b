"""The GPU's forms of the frequency tables, read as gpu/common/family.cuh reads them."""

import numpy as np
import pytest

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
    assert np.array_equal(fields >> 21 & 1, (frequency == 1) & (cumulative == 0))
    # A reciprocal that is too large shows first in the highest states, just below a multiple.
    state = highest - np.arange(2 * family.CELLS, dtype=np.uint64)
    quotient = (state * (fields & 0x7FF) + (state * reciprocal >> 32)) % 2**32 >> 10
    stepped = quotient * (fields >> 22) + state + ((fields << 11) % 2**32 >> 22)
    assert np.array_equal(
        stepped, state // frequency * family.CELLS + state % frequency + cumulative
    )
