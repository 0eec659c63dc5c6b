"""Holds the errors that are measured while coding against those of `measure_errors`."""

import pytest

from kvcodec.codec.compression import Compression
from kvcodec.codec.quality import measure_errors
from kvcodec.coding.outputs import BytesOutput
from kvcodec.container import checksum
from kvcodec.container.origin import Origin

FRAME = b"the rest"
ORIGIN = Origin("safetensors", len(FRAME), len(FRAME), f"{checksum(FRAME):016x}")


def measured(cache, **options):
    """Returns a .kvc, and the errors that were measured as it was written."""
    out = BytesOutput(1)
    errors = Compression(cache, **options).write_measured(out, ORIGIN, FRAME)
    return out.result(), errors


def checked_errors(cache, **options):
    """Returns the errors, which must be the reference's. Measuring must not change the bytes."""
    data, found = measured(cache, **options)
    plain = BytesOutput(1)
    Compression(cache, **options).write_framed(plain, ORIGIN, FRAME)
    assert data == plain.result()
    expected = measure_errors(cache, data)
    assert found == pytest.approx(expected, rel=1e-12, abs=0)
    assert found.largest == expected.largest
    return found
