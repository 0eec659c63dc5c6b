"""A program that compiles one CUDA source with NVRTC. runtime/cuda.py starts it.

NVRTC keeps some options from one compilation for all later ones in its process. Beside another
library that uses it, the same source would give a slower kernel, which the disk cache would keep.

It reads the arguments of `compile_source` as JSON. It writes the cubin's SHA-256 and then the
cubin, or else fails with NVRTC's log. To start quickly, it imports only Python's own modules.
"""

import ctypes
import hashlib
import json
import sys
from collections.abc import Collection
from pathlib import Path


def _strings(texts: Collection[str]) -> "ctypes.Array[ctypes.c_char_p]":
    return (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))


def compile_source(
    library: str, file: str, source: str, headers: dict[str, str], options: list[str]
) -> bytes:
    nvrtc, program = ctypes.CDLL(library), ctypes.c_void_p()

    def call(function: str, *arguments: object) -> None:
        if status := getattr(nvrtc, f"nvrtc{function}")(*arguments):
            sys.exit(f"nvrtc{function} failed with status {status}")

    def result(name: str) -> "ctypes.Array[ctypes.c_char]":
        call(f"Get{name}Size", program, ctypes.byref(size := ctypes.c_size_t()))
        call(f"Get{name}", program, buffer := ctypes.create_string_buffer(size.value))
        return buffer

    # NVRTC 13.0 does not look beside itself for its second library, so that is loaded for it.
    call("Version", ctypes.byref(major := ctypes.c_int()), ctypes.byref(minor := ctypes.c_int()))
    builtins = Path(library).with_name(f"libnvrtc-builtins.so.{major.value}.{minor.value}")
    if builtins.exists():
        ctypes.CDLL(str(builtins))
    included = (len(headers), _strings(headers.values()), _strings(headers.keys()))
    call("CreateProgram", ctypes.byref(program), source.encode(), file.encode(), *included)
    if nvrtc.nvrtcCompileProgram(program, len(options), _strings(options)):
        sys.exit(result("ProgramLog").value.decode(errors="replace"))
    return result("CUBIN").raw


if __name__ == "__main__":
    cubin = compile_source(**json.load(sys.stdin))
    sys.stdout.buffer.write(hashlib.sha256(cubin).digest() + cubin)
