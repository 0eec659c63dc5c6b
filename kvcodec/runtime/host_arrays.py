"""NumPy arrays of a cache's types, for work on the CPU that is not worth importing torch for.

That import takes about a second, which is as long as coding a gigabyte.
"""

import numpy as np

from kvcodec.runtime.arrays import Array, Doubles, as_tensor, from_bf16


class bfloat(np.void):  # type: ignore[misc]
    """NumPy has no bf16. It names a dtype after its class and its bits, so this is "bfloat16".

    The coders go by that name. NumPy can move such elements, but refuses to compute with them.
    """


_BFLOAT16 = np.dtype((bfloat, [("low", np.uint8), ("high", np.uint8)]))
# By their names. For fp8 there is none, so that takes a tensor.
NUMPY_TYPES: dict[str, np.dtype[np.generic]] = {
    "float32": np.dtype(np.float32),
    "float16": np.dtype(np.float16),
    "bfloat16": _BFLOAT16,
}


def as_doubles(array: Array) -> Doubles:
    """Returns a copy of an array of any of a cache's types, in f64 on the host."""
    if isinstance(array, np.ndarray) and array.dtype in NUMPY_TYPES.values():
        numbers = from_bf16(array.view(np.uint16)) if array.dtype == _BFLOAT16 else array
        with np.errstate(invalid="ignore"):  # A signalling NaN would give a warning.
            return numbers.astype(np.float64, order="C")
    return as_tensor(array).cpu().double().numpy()
