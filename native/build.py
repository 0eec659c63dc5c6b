"""Builds `kvcodec._c` from the C files here and the headers they share with the kernels."""

import re
from pathlib import Path

from cffi import FFI

# cffi reads these without their preprocessor lines, so each must follow those that it includes.
INTERFACE = [
    "gpu/common/place.h",
    "gpu/tkv1/tables.h",
    "gpu/tkv1/jobs.h",
    "gpu/tkv2/jobs.h",
    "gpu/mixing/work.h",
    "gpu/attention/call.h",
    "native/api.h",
    "native/launch.h",
    "native/lease.h",
    "native/round_trip.h",
    "native/transfers.h",
]

builder = FFI()
for header in INTERFACE:
    builder.cdef(re.sub(r"(?m)^#.*$", "", Path(header).read_text()))
builder.set_source(
    "kvcodec._c",
    "\n".join(f'#include "{Path(header).name}"' for header in INTERFACE if "native/" in header),
    sources=sorted(map(str, Path("native").glob("*.c"))),
    depends=sorted(str(path) for folder in ("gpu", "native") for path in Path(folder).rglob("*.h")),
    include_dirs=["native", "gpu"],
    libraries=["m"],
    # The formats fix the order of floating-point operations, so none may be fused.
    extra_compile_args=[
        "-O2",
        "-g0",
        "-ftree-vectorize",
        "-std=gnu11",
        "-ffp-contract=off",
        "-fno-math-errno",
        "-fno-strict-aliasing",
    ],
)
