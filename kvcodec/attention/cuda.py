"""Runs a call on the GPU: fills in the structs of gpu/attention/call.h, and queues the kernels."""

from torch import Tensor

from kvcodec.attention.launcher import Launcher
from kvcodec.attention.layer import AttentionParams, Call, Layer
from kvcodec.attention.planning import plan_step, row_launch
from kvcodec.attention.structs import Struct, describe, describe_sink_logits, struct_type

_LayerStruct, _StepStruct = struct_type("Layer"), struct_type("Step")


class PreparedStep:
    """The kernels' parameters for a call. They serve any call that differs in its addresses alone.

    They have the layer's addresses too, so they must not outlive it or be copied with it. Only one
    thread at a time may run them.
    """

    def __init__(
        self, launcher: Launcher, layer: Layer, call: Call, params: AttentionParams, out: Tensor
    ) -> None:
        spec, appends = layer.spec, call.k is not None
        group = 0 if call.q is None else call.q.shape[1] // spec.heads
        self._layer, self._layer_struct, self._check = layer, _layer_struct(layer), params.check
        self._plan = plan_step(
            launcher.gpu, spec, params, tokens=call.tokens, group=group, appends=appends
        )
        self._structs = [_StepStruct.from_buffer_copy(each.struct) for each in self._plan.slices]
        self._workspace_address = 0
        # These are the fields that take the addresses of q, k, v, sink_logits and out.
        self._fields = [
            (each.queries, *each.new_kv, each.sink_logits, each.out[0]) for each in self._structs
        ]
        for fields in self._fields:
            for field, x in zip(fields, _addressed(call, out), strict=True):
                if x is not None:
                    (describe if x.ndim == 4 else describe_sink_logits)(field, x)

    def run(self, launcher: Launcher, call: Call, out: Tensor) -> None:
        """Appends the call's keys and values, and writes attention for its queries to `out`.

        If the call is checked, and not in a CUDA graph, this waits for the kernels that check it,
        and raises if they refuse.
        """
        layer, plan, tensors = self._layer, self._plan, _addressed(call, out)
        error_flag = launcher.error_flag() if self._check else None
        for fields in self._fields:
            for field, x in zip(fields, tensors, strict=True):
                if x is not None:
                    field.data = x.data_ptr()
        # It is freed on return, but torch reuses it only in stream order, after the kernels.
        workspace = layer.key_slabs.new_empty(plan.workspace_bytes)
        if (base := workspace.data_ptr()) != self._workspace_address:
            self._workspace_address = base
            for struct in self._structs:
                for name, offset in plan.offsets.items():
                    setattr(struct, name, base + offset)
        for each, struct in zip(plan.slices, self._structs, strict=True):
            struct.counts = 0 if call.counts is None else call.counts.data_ptr()
            struct.error_flag = error_flag.address if error_flag else 0
            if error_flag and struct is self._structs[0]:
                launcher.launch(each.prepare, self._layer_struct, struct)
                error_flag.record()
                launcher.launch(each.finish, self._layer_struct, struct)
            else:
                launcher.launch(each.prepare + each.finish, self._layer_struct, struct)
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


def _addressed(call: Call, out: Tensor) -> tuple[Tensor | None, ...]:
    return call.q, call.k, call.v, call.sink_logits, None if call.q is None else out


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
