"""The structs and uploads that Python hands to C and CUDA."""

from itertools import pairwise

import numpy as np
import pytest

from kvcodec.coding.placement import PLACE, Place, nowhere
from kvcodec.runtime.device import place_groups, table_offsets
from kvcodec.runtime.native import ffi, fill, new_struct, pointer


def test_c_finds_fields_under_the_names_that_python_gave():
    work = {"slots": {"width": 8}, "setting": {"max_error": 0.5}}
    launch = new_struct("Tkv2Launch", work=work, end_job=7)
    seen = ffi.cast("Tkv2Launch*", pointer(launch))
    assert (seen.work.slots.width, seen.work.setting.max_error, seen.end_job) == (8, 0.5, 7)
    assert (seen.work.slots.data, seen.first_job) == (0, 0)
    with pytest.raises(ValueError, match="end_jobs"):
        fill(launch, end_jobs=1)


def test_place_has_the_fields_of_its_struct_in_order():
    assert Place._fields == PLACE.names


def test_uploaded_tables_are_aligned_and_apart():
    sizes = [0, 1, 256, 257, 70_000]
    offsets = table_offsets(sizes)
    assert offsets[0] >= 8 and not any(offset % 256 for offset in offsets)
    assert all(0 <= b - a - n < 256 for (a, b), n in zip(pairwise(offsets), sizes, strict=True))


@pytest.mark.parametrize("count", [1, 63, 64, 65, 1000])
def test_each_place_is_in_one_launchs_parameter(count):
    places = fill(nowhere(count), data=np.arange(1, count + 1))
    groups = {first: group.view(PLACE) for first, group in place_groups(places, 64).items()}
    assert all(
        len(group) == 64 and group["data"][0] == first + 1 for first, group in groups.items()
    )
    found = np.concatenate([group["data"] for group in groups.values()])
    assert found[found > 0].tolist() == places["data"].tolist()
