"""NumPy arrays and torch tensors treated alike, without importing torch until it is needed."""

import mmap
import sys
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeAlias, Union

import numpy as np
import numpy.typing as npt
from typing_extensions import TypeIs

from kvcodec.errors import KVCodecError, brief

if TYPE_CHECKING:
    import torch

Array: TypeAlias = Union[npt.NDArray[Any], "torch.Tensor"]
Bytes: TypeAlias = npt.NDArray[np.uint8]
Floats: TypeAlias = npt.NDArray[np.float32]
Doubles: TypeAlias = npt.NDArray[np.float64]
Integers: TypeAlias = npt.NDArray[np.int64]
Halves: TypeAlias = npt.NDArray[np.uint16]  # the bits of bf16 numbers
Words: TypeAlias = npt.NDArray[np.uint32]
Records: TypeAlias = npt.NDArray[Any]  # structs that C and CUDA read
HostBytes: TypeAlias = bytes | bytearray | memoryview | Bytes
Buffer: TypeAlias = HostBytes | mmap.mmap | Array  # holds compressed bytes, perhaps on a GPU
# For each token, its row in a pool of pages; or a list with one such map for each layer.
SlotMap: TypeAlias = Array | Sequence[int] | Sequence[Array | Sequence[int]]

# Bytes per element, in the order of the enum in gpu/common/place.h.
ITEM_SIZES = {"float32": 4, "float16": 2, "bfloat16": 2, "float8_e4m3fn": 1, "float8_e5m2": 1}
DTYPE_CODES = {name: code for code, name in enumerate(ITEM_SIZES)}
# The types that can be stored without loss. Those that are not above are coded as bytes.
EXACT_ITEM_SIZES = ITEM_SIZES | {"float64": 8, "int64": 8, "int32": 4, "int16": 2, "int8": 1}
EXACT_ITEM_SIZES |= {"uint8": 1, "bool": 1}
_ALIASES = {
    "f32": "float32",
    "fp32": "float32",
    "f16": "float16",
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp8": "float8_e4m3fn",
}
_PRESENT: set[str] = set()  # GPUs found so far; asking torch again is slow


def is_tensor(array: object) -> TypeIs["torch.Tensor"]:
    # Another thread may be importing torch, which then has no Tensor yet.
    return isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_array(array: object) -> TypeIs[Array]:
    return isinstance(array, np.ndarray) or is_tensor(array)


def dtype_name(dtype: object, known: Mapping[str, int] = ITEM_SIZES) -> str:
    """Returns the key in `known` for a torch or NumPy dtype, or for a name such as "bf16"."""
    if isinstance(dtype, np.dtype):
        name = dtype.name
    else:
        name = dtype.__name__ if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
    name = _ALIASES.get(name, name)
    if name not in known:
        raise KVCodecError(f"dtype {brief(name)} is not supported; use {', '.join(known)}")
    return name


@lru_cache(maxsize=64)
def dtype_code(dtype: object) -> int:
    """Returns the number by which C and CUDA know a dtype."""
    return DTYPE_CODES[dtype_name(dtype)]


def device_of(array: Array) -> str:
    return "cpu" if isinstance(array, np.ndarray) else str(array.device)


def address_of(array: Array) -> int:
    return array.ctypes.data if isinstance(array, np.ndarray) else array.data_ptr()


def resolve_device(device: object) -> str:
    """Returns "cpu" or "cuda:N". None picks the current GPU if there is one."""
    if device == "cpu":
        return "cpu"
    if isinstance(device, str) and device in _PRESENT:
        return device
    import torch

    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        parsed = torch.device(device)  # type: ignore[call-overload]
    except (RuntimeError, TypeError):
        parsed = None
    if parsed is None or parsed.type not in ("cpu", "cuda"):
        raise KVCodecError(f"device {brief(device)} is not supported; use cpu, cuda or cuda:N")
    if parsed.type == "cpu":
        return "cpu"
    if not torch.cuda.is_available() or (parsed.index or 0) >= torch.cuda.device_count():
        raise KVCodecError(f"torch sees no CUDA device {brief(str(device))}; use device cpu")
    name = f"cuda:{torch.cuda.current_device() if parsed.index is None else parsed.index}"
    _PRESENT.add(name)
    return name


def as_tensor(array: Array) -> "torch.Tensor":
    """Returns a torch tensor of the same type, sharing the array's memory where torch can."""
    import torch

    if is_tensor(array):
        return array.detach()
    native = np.require(array, array.dtype.newbyteorder("="), ["C", "A", "W"])
    # By way of integers, since torch does not know NumPy's bf16 and fp8 extension types.
    bits = torch.from_numpy(native.view(f"i{array.itemsize}"))
    return bits.view(getattr(torch, dtype_name(array.dtype, EXACT_ITEM_SIZES)))


def dense_elements(tensor: "torch.Tensor") -> "torch.Tensor":
    """Returns a tensor flat and dense, so that it can be viewed as any type. It may be a view."""
    flat = tensor.detach().reshape(-1)
    if flat.stride() == (1,):
        return flat
    # Without the format, a copy of one element keeps its stride.
    return flat.clone(memory_format=sys.modules["torch"].contiguous_format)


def element_bytes(array: Array) -> Bytes:
    """Returns an array's elements on the host, in row-major order. They may share its memory."""
    return dense_elements(as_tensor(array).cpu()).view(sys.modules["torch"].uint8).numpy()


def from_bf16(bits: Halves) -> Floats:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def to_bf16(numbers: Floats) -> Halves:
    """Rounds towards zero."""
    return (numbers.view(np.uint32) >> 16).astype(np.uint16)


def flat_bytes(data: Buffer, *, writable: bool = False) -> "Bytes | torch.Tensor":
    """Returns a flat view of a buffer's bytes: a tensor if they are on a GPU, else an array."""
    if is_tensor(data):
        if data.dtype != sys.modules["torch"].uint8 or not data.is_contiguous():
            raise KVCodecError("a tensor that holds compressed bytes must be contiguous uint8")
        flat = data if data.ndim == 1 else data.view(-1)
        return flat.numpy() if flat.is_cpu else flat
    try:
        view = np.frombuffer(data, np.uint8)
    except (TypeError, ValueError, BufferError):
        raise KVCodecError(
            f"expected bytes or another contiguous buffer, not {type(data).__name__}; "
            "Path.read_bytes gives a file's bytes, and kvcodec.load reads a file as a cache"
        ) from None
    if writable and not view.flags.writeable:
        raise KVCodecError("the output buffer is read-only; use a bytearray or a uint8 tensor")
    return view


def as_bytes(data: Buffer) -> Bytes:
    """Returns a buffer's bytes in host memory. Only those on a GPU are copied."""
    flat = flat_bytes(data)
    return flat.cpu().numpy() if is_tensor(flat) else flat
