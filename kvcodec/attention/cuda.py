"""Runs a call on the GPU: fills in the structs of gpu/attention/call.h, and queues the kernels.

No address is remembered between calls, so a cache may be copied, moved or dropped at any time.
"""

from torch import Tensor

from kvcodec.attention.launcher import Launcher
from kvcodec.attention.layer import AttentionParams, Call, Layer
from kvcodec.attention.planning import plan_step, row_launch
from kvcodec.attention.structs import Struct, describe, describe_sink_logits, struct_type
from kvcodec.runtime.native import lib

_LayerStruct, _StepStruct = struct_type("Layer"), struct_type("Step")


def step(
    launcher: Launcher, layer: Layer, call: Call, params: AttentionParams, out: Tensor
) -> None:
    """Appends the call's keys and values, and writes attention for its queries to `out`.

    If the call is checked, and not in a CUDA graph, this waits for the kernels that check it, and
    raises if they refuse.
    """
    q, k, v, counts, sink_logits = call
    spec, layer_struct = layer.spec, _layer_struct(layer)
    error_flag = launcher.error_flag() if params.check else None
    group, appends = 0 if q is None else q.shape[1] // spec.heads, k is not None
    plan = plan_step(launcher.gpu, spec, params, tokens=call.tokens, group=group, appends=appends)
    # The workspace is freed on return, but torch reuses it only in stream order, after the kernels.
    workspace = layer.key_slabs.new_empty(plan.workspace_bytes)
    base = workspace.data_ptr()
    for index, each in enumerate(plan.slices):
        struct = _StepStruct.from_buffer_copy(each.struct)
        for name, offset in plan.offsets.items():
            setattr(struct, name, base + offset)
        if q is not None:
            describe(struct.queries, q)
            describe(struct.out[0], out)
        if k is not None and v is not None:
            describe(struct.new_kv[lib.KEYS], k)
            describe(struct.new_kv[lib.VALUES], v)
        if sink_logits is not None:
            describe_sink_logits(struct.sink_logits, sink_logits)
        if counts is not None:
            struct.counts = counts.data_ptr()
        struct.error_flag = error_flag.address if error_flag else 0
        if error_flag and index == 0:
            launcher.launch(each.prepare, layer_struct, struct)
            error_flag.record(launcher.stream)
            launcher.launch(each.finish, layer_struct, struct)
        else:
            launcher.launch(each.prepare + each.finish, layer_struct, struct)
    if error_flag and error_flag.is_set():
        causes = take_refusals(layer)
        error_flag.clear()
        if causes:  # Otherwise an earlier call set the flag, and Ctrl-C cut that call short.
            raise call.refusal(layer, causes)


def dequantize(launcher: Launcher, layer: Layer, t0: int, outs: tuple[Tensor, Tensor]) -> None:
    """Fills `outs` with the keys and values from position `t0` on."""
    batch, heads, tokens, _ = outs[0].shape
    struct = _StepStruct(tokens=tokens, first_token=t0)
    for kind, out in enumerate(outs):
        describe(struct.out[kind], out)
    launch = row_launch(layer.spec, "dequantise_rows", jobs=2 * batch * heads * tokens)
    launcher.launch([launch], _layer_struct(layer), struct)


def take_refusals(layer: Layer) -> int:
    """Waits for the stream, and returns the REFUSED_ bits. The layer then takes calls again."""
    causes = int(layer.refusals)
    if causes:
        layer.refusals.zero_()
    return causes


def _layer_struct(layer: Layer) -> Struct:
    spec = layer.spec
    struct = _LayerStruct(
        exact=layer.exact.data_ptr(),
        means=layer.means.data_ptr() if spec.warmup else 0,
        anchors=layer.anchors.data_ptr(),
        sequences=layer.sequences.data_ptr(),
        refusals=layer.refusals.data_ptr(),
        batch=spec.batch,
        heads=spec.heads,
        capacity=spec.capacity,
        sinks=spec.sinks,
        recent=spec.recent,
        ring=spec.ring,
    )
    struct.slabs[:] = layer.key_slabs.data_ptr(), layer.value_slabs.data_ptr()
    return struct
