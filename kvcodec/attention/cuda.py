"""Runs a call on the GPU: fills in the structs of gpu/attention/call.h, and queues the kernels."""

from collections.abc import Callable

from torch import Tensor

from kvcodec.attention.launcher import Launcher
from kvcodec.attention.layer import AttentionParams, Call, Layer
from kvcodec.attention.planning import plan_step, row_launch
from kvcodec.attention.structs import Struct, describe, describe_sink_logits, struct_type

_LayerStruct, _StepStruct = struct_type("Layer"), struct_type("Step")


class PreparedStep:
    """The kernels and their parameters for a call, and for any that differs in addresses alone.

    It has the layer's addresses too, so it must not outlive the layer or be copied with it. Only
    one thread at a time may run it.
    """

    def __init__(
        self, launcher: Launcher, layer: Layer, call: Call, params: AttentionParams, out: Tensor
    ) -> None:
        spec, appends = layer.spec, call.k is not None
        group = 0 if call.q is None else call.q.shape[1] // spec.heads
        plan = plan_step(
            launcher.gpu, spec, params, tokens=call.tokens, group=group, appends=appends
        )
        self._launcher, self._layer, self._plan = launcher, layer, plan
        self._check, self._workspace_address = params.check, 0
        self._layer_struct = _layer_struct(layer)
        self._structs = [_StepStruct.from_buffer_copy(each.struct) for each in plan.slices]
        # Each pairs a field with its tensor's place in `(*call, out)`.
        self._fields: list[tuple[Struct, int]] = []
        self._queues: list[Callable[[], None]] = []
        tensors = *call, out if group else None
        for each, struct in zip(plan.slices, self._structs, strict=True):
            fields = struct.queries, *struct.new_kv, None, struct.sink_logits, struct.out[0]
            for place, (field, x) in enumerate(zip(fields, tensors, strict=True)):
                if field is not None and x is not None:
                    (describe if x.ndim == 4 else describe_sink_logits)(field, x)
                    self._fields.append((field, place))
            # A checked call waits only for the kernels that may refuse it.
            lists = [each.prepare, each.finish] if params.check else [each.prepare + each.finish]
            self._queues += [launcher.bind(x, self._layer_struct, struct) for x in lists]

    def run(self, call: Call, out: Tensor) -> None:
        """Appends the call's keys and values, and writes attention for its queries to `out`.

        If the call is checked, and not in a CUDA graph, this waits for the kernels that check it,
        and raises if they refuse.
        """
        tensors = *call, out
        for field, place in self._fields:
            field.data = tensors[place].data_ptr()  # type: ignore[union-attr]
        # It is freed on return, but torch reuses it only in stream order, after the kernels.
        workspace = self._layer.key_slabs.new_empty(self._plan.workspace_bytes)
        if (base := workspace.data_ptr()) != self._workspace_address:
            for name, offset in self._plan.offsets.items():
                self._set(name, base + offset)
            self._workspace_address = base
        if call.counts is not None:
            self._set("counts", call.counts.data_ptr())
        if self._check:
            self._run_checked(call)
        else:
            for queue in self._queues:
                queue()

    def _run_checked(self, call: Call) -> None:
        error_flag = self._launcher.error_flag()
        self._set("error_flag", error_flag.address if error_flag else 0)
        for index, queue in enumerate(self._queues):
            queue()
            if error_flag and index == 0:
                error_flag.record()
        if error_flag and error_flag.is_set():
            causes = take_refusals(self._layer)
            error_flag.clear()
            if causes:  # Otherwise an earlier call set the flag, and Ctrl-C cut that call short.
                raise call.refusal(self._layer, causes)

    def _set(self, name: str, address: int) -> None:
        for struct in self._structs:
            setattr(struct, name, address)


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
        headers=layer.headers.data_ptr(),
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
