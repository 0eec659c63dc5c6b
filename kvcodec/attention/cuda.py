"""Runs a call on the GPU: fills in the structs of gpu/attention/call.h, and queues the kernels.

No address is remembered between calls, so a cache may be copied, moved or dropped at any time.
"""

from typing import Any

import numpy as np
from torch import Tensor

from kvcodec.attention.launcher import Launcher
from kvcodec.attention.layer import DTYPES, AttentionParams, Call, Layer
from kvcodec.attention.planning import plan_step, row_launch
from kvcodec.runtime.arrays import Records
from kvcodec.runtime.native import lib, struct_dtype

# Python's time bounds a short decoding step, and ctypes sets a field faster than NumPy or cffi do.
_LayerStruct: Any = np.ctypeslib.as_ctypes_type(struct_dtype("Layer"))
_StepStruct: Any = np.ctypeslib.as_ctypes_type(struct_dtype("Step"))


def step(
    launcher: Launcher, layer: Layer, call: Call, params: AttentionParams, out: Tensor
) -> None:
    """Appends the call's keys and values, and writes attention for its queries to `out`.

    Outside a CUDA graph, this waits for the kernels that check the call, and raises if they refuse.
    """
    q, k, v, counts = call
    spec, layer_struct, error_flag = layer.spec, _layer_struct(layer), launcher.error_flag()
    group, appends = 0 if q is None else q.shape[1] // spec.heads, k is not None
    plan = plan_step(launcher.gpu, spec, params, tokens=call.tokens, group=group, appends=appends)
    # The workspace is freed on return, but torch reuses it only in stream order, after the kernels.
    workspace = layer.key_pages.new_empty(plan.workspace_bytes)
    base = workspace.data_ptr()
    for index, each in enumerate(plan.slices):
        struct = _StepStruct(**each.fields)
        for name, offset in plan.offsets.items():
            setattr(struct, name, base + offset)
        if q is not None:
            _describe(struct.queries, q)
            _describe(struct.out[0], out)
        if k is not None and v is not None:
            _describe(struct.new_kv[lib.KEYS], k)
            _describe(struct.new_kv[lib.VALUES], v)
        struct.counts = 0 if counts is None else counts.data_ptr()
        struct.error_flag = error_flag.address if error_flag else 0
        step_struct = np.frombuffer(struct, np.uint8)
        launcher.launch(each.prepare, layer_struct, step_struct)
        if error_flag and index == 0:
            error_flag.record(launcher.stream)
        launcher.launch(each.finish, layer_struct, step_struct)
    if error_flag and error_flag.is_set():
        causes = take_refusals(layer)
        error_flag.clear()
        if causes:  # Otherwise an earlier call set the flag, and Ctrl-C cut that call short.
            raise call.refusal(layer, causes)


def dequantize(launcher: Launcher, layer: Layer, t0: int, outs: tuple[Tensor, Tensor]) -> None:
    """Fills `outs` with the keys and values from position `t0` on."""
    batch, heads, tokens, dim = outs[0].shape
    struct = _StepStruct(tokens=tokens, first_token=t0)
    for kind, out in enumerate(outs):
        _describe(struct.out[kind], out)
    launch = row_launch("dequantise_rows", dim, jobs=2 * batch * heads * tokens)
    launcher.launch([launch], _layer_struct(layer), np.frombuffer(struct, np.uint8))


def take_refusals(layer: Layer) -> int:
    """Waits for the stream, and returns the REFUSED_ bits. The layer then takes calls again."""
    causes = int(layer.refusals)
    if causes:
        layer.refusals.zero_()
    return causes


def _layer_struct(layer: Layer) -> Records:
    spec = layer.spec
    struct = _LayerStruct(
        exact=layer.exact.data_ptr(),
        means=layer.means.data_ptr() if spec.warmup else 0,
        sequences=layer.sequences.data_ptr(),
        refusals=layer.refusals.data_ptr(),
        batch=spec.batch,
        heads=spec.heads,
        capacity=spec.capacity,
        sinks=spec.sinks,
        recent=spec.recent,
        ring=spec.ring,
    )
    struct.pages[:] = layer.key_pages.data_ptr(), layer.value_pages.data_ptr()
    struct.formats[:] = spec.key_format, spec.value_format
    return np.frombuffer(struct, np.uint8)


def _describe(field: Any, x: Tensor) -> None:
    """Fills in a `StridedTensor` field."""
    field.data, field.strides[:], field.dtype = x.data_ptr(), x.stride(), DTYPES[x.dtype]
