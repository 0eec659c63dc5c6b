"""`PagedCache`, one layer of a serving engine's cache. It checks arguments and picks the device."""

from collections.abc import Mapping
from types import MappingProxyType

import torch
from torch import Tensor

from kvcodec.attention import arguments, launcher, paged_cpu, paged_cuda
from kvcodec.attention.formats import FORMATS, format_index
from kvcodec.attention.layer import MAX_TOKENS, AttentionParams
from kvcodec.attention.pages import PageLayout, PagePool, RaggedBatch, RaggedCall
from kvcodec.attention.smoothing import PAGE_TOKENS
from kvcodec.attention.tiling import Tiling
from kvcodec.errors import KVCodecError, brief, whole_number

# torch.compile breaks its graph around these calls. Unlike `torch.compiler.disable`, this does not
# import the compiler along with this module.
_untraced = torch._compile._disable_dynamo

_DEFAULT_FORMAT = "k6v4"
_ALIGNMENT = 16  # of a page, since the kernels copy 16 bytes at a time
_MAX_ROWS = 1 << 26  # tokens times query heads in a step; the kernels count them in int32


class PagedCache:
    """Quantised keys and values in the caller's pages of 64 tokens, which a block table orders.

    A page depends on no other, so sequences may share it, and it may be moved or stored as plain
    bytes. Those are not laid out token by token: copy a page whole, even if it is partly filled.
    Bytes that were never written may hold anything.

    Tensors are `[tokens, heads, dim]` in f32, f16 or bf16, with any strides. No call waits for the
    GPU, and all can be captured in a CUDA graph. So values are not checked: a key or value that is
    NaN, or beyond about ±65,000 once it is rotated, is stored as NaN and spoils the results of its
    own sequence. A page number or a length that is out of range raises on the CPU, and gives its
    sequence NaN on the GPU. The caller must see to it that no two tokens are written to one place.

    Args:
        pages: uint8 `[pages, kv_heads, page_bytes(dim, format)]`. Its last axis must be dense, and
            its address and other strides multiples of 16.
        dim: the head dimension, a multiple of 16, up to 256.
        format: one of `FORMATS`, which are named for the bits of their keys' and values' codes.
    """

    PAGE_TOKENS = PAGE_TOKENS
    DEFAULT_FORMAT = _DEFAULT_FORMAT
    FORMATS: Mapping[str, tuple[str, str]] = MappingProxyType(
        {
            "k4v4": ("q4_0", "q4_0"),
            "k6v4": ("q6_h", "q4_0"),
            "k6v5": ("q6_h", "q5_h"),
            "k8v8": ("q8", "q8"),
        }
    )

    def __init__(self, pages: Tensor, dim: int, *, format: str = _DEFAULT_FORMAT) -> None:
        layout = _layout(dim, format)
        is_bytes = isinstance(pages, Tensor) and pages.dtype == torch.uint8 and pages.ndim == 3
        if not is_bytes or pages.shape[2] != layout.page_bytes or not pages.numel():
            raise KVCodecError(
                f"pages must be a uint8 tensor [pages, kv_heads, {layout.page_bytes}] with at "
                f"least one page, not {_described(pages)}"
            )
        if pages.device.type not in ("cpu", "cuda"):
            raise KVCodecError(f"pages must be on the CPU or a CUDA device, not on {pages.device}")
        offsets = pages.data_ptr(), *pages.stride()[:2]
        if pages.stride(2) != 1 or any(each % _ALIGNMENT for each in offsets):
            raise KVCodecError(f"each page must be dense, and aligned to {_ALIGNMENT} bytes")
        if _overlaps(pages):
            raise KVCodecError("the pages overlap in memory")
        self._pool = PagePool(pages, layout)

    @staticmethod
    def page_bytes(dim: int, format: str = _DEFAULT_FORMAT) -> int:
        """Returns the size of one KV head's page, which is a multiple of 64."""
        return _layout(dim, format).page_bytes

    @_untraced
    def write(self, k: Tensor, v: Tensor, batch: RaggedBatch) -> None:
        """Quantises a step's keys and values into their sequences' pages."""
        tokens = self._check_tensors({"k": k, "v": v})
        self._step(batch, RaggedCall(tokens, None, k, v, None, None), arguments.APPENDING)

    @_untraced
    def attend(
        self,
        q: Tensor,
        batch: RaggedBatch,
        k: Tensor | None = None,
        v: Tensor | None = None,
        *,
        scale: float | None = None,
        window: int | None = None,
        softcap: float | None = None,
        sink_logits: Tensor | None = None,
        out: Tensor | None = None,
        tiling: Tiling | None = None,
    ) -> Tensor:
        """Writes `k` and `v`, if given, and returns causal attention for the step's tokens.

        Every token is read from the pages, this step's too. Padding gets zeros. Options mean what
        they do in `QuantizedCache.attend`, and pages before a `window` are never read.

        Args:
            out: where the result goes; by default, a new tensor like `q`.
            tiling: overrides how the GPU cuts up decoding. Its `splits` is an upper bound.
        """
        if (k is None) != (v is None):
            raise KVCodecError("give both k and v, or neither")
        given = {"q": q} if k is None or v is None else {"q": q, "k": k, "v": v}
        tokens, pages = self._check_tensors(given), self._pool.data
        if out is None:
            out = q.new_empty(q.shape)
        arguments.check_floats("out", out, pages.device)
        if out.shape != q.shape:
            raise KVCodecError(f"out must be {list(q.shape)} as q is, not {list(out.shape)}")
        if not out.is_contiguous() and _overlaps(out):
            raise KVCodecError("out overlaps itself in memory")
        if sink_logits is not None:
            sink_logits = arguments.checked_sink_logits(sink_logits, q.shape[1], pages.device)
        params = arguments.attention_params(
            self._pool.layout.dim, scale=scale, softcap=softcap, window=window, tiling=tiling
        )
        self._step(batch, RaggedCall(tokens, q, k, v, out, sink_logits), params)
        return out

    @_untraced
    def dequantize(
        self, pages: Tensor, counts: Tensor, *, dtype: torch.dtype = torch.float32
    ) -> tuple[Tensor, Tensor]:
        """Returns the keys and the values of some pages, each as `[pages, 64, kv_heads, dim]`.

        Args:
            pages: int32 `[pages]`: their numbers.
            counts: int32 `[pages]`: how many tokens each holds. The others become zeros.
        """
        arguments.check_dtype(dtype)
        self._check_integers("pages", pages, torch.int32, None)
        self._check_integers("counts", counts, torch.int32, len(pages))
        data, layout = self._pool
        shape = len(pages), PAGE_TOKENS, data.shape[1], layout.dim
        outs = data.new_empty(shape, dtype=dtype), data.new_empty(shape, dtype=dtype)
        if not len(pages):
            return outs
        if gpu := launcher.launcher_for(data):
            paged_cuda.dequantize(gpu, self._pool, pages, counts, outs)
        else:
            paged_cpu.dequantize(self._pool, pages, counts, outs)
        return outs

    def __repr__(self) -> str:
        data, (dim, formats) = self._pool
        names = "/".join(each.name for each in formats)
        shape = [*data.shape[:2], PAGE_TOKENS, dim]
        return f"PagedCache({shape} {names} on {data.device})"

    def _step(self, batch: RaggedBatch, call: RaggedCall, params: AttentionParams) -> None:
        self._check_batch(batch, call.tokens)
        if not call.tokens:
            return
        if gpu := launcher.launcher_for(self._pool.data):
            paged_cuda.step(gpu, self._pool, batch, call, params)
        else:
            paged_cpu.step(self._pool, batch, call, params)

    def _check_tensors(self, tensors: dict[str, Tensor]) -> int:
        """Checks types, devices and shapes, and returns the number of tokens."""
        data, dim = self._pool.data, self._pool.layout.dim
        device, heads, tokens = data.device, data.shape[1], None
        for name, x in tensors.items():
            arguments.check_floats(name, x, device)
            if x.requires_grad and torch.is_grad_enabled():
                raise KVCodecError("a PagedCache has no backward pass; call it in torch.no_grad()")
            shape = x.shape
            if len(shape) == 3:
                tokens = shape[0] if tokens is None else tokens
                group = max(shape[1] // heads, 1) if name == "q" else 1
                if tokens * shape[1] > _MAX_ROWS:
                    raise KVCodecError(
                        f"a step's tokens times its heads must be at most {_MAX_ROWS}"
                    )
                if shape == (tokens, group * heads, dim):
                    continue
            wanted = f"a multiple of {heads}" if name == "q" else heads
            form = f"[{'tokens' if tokens is None else tokens}, {wanted}, {dim}]"
            raise KVCodecError(f"{name} must be {form}, not {list(shape)}")
        return tokens or 0

    def _check_batch(self, batch: RaggedBatch, tokens: int) -> None:
        if not isinstance(batch, RaggedBatch):
            raise KVCodecError(f"batch must be a RaggedBatch, not {brief(batch)}")
        table, device = batch.block_table, self._pool.data.device
        is_table = isinstance(table, Tensor) and table.dtype == torch.int32 and table.ndim == 2
        if not is_table or table.device != device or (table.shape[1] > 1 and table.stride(1) != 1):
            raise KVCodecError(
                f"block_table must be an int32 tensor [sequences, pages] on {device} with dense "
                f"rows, not {_described(table)}"
            )
        whole_number("block_table's width", table.shape[1], 0, MAX_TOKENS // PAGE_TOKENS)
        whole_number("max_query_tokens", batch.max_query_tokens, 0, MAX_TOKENS)
        self._check_integers("lengths", batch.lengths, torch.int32, table.shape[0])
        self._check_integers("query_starts", batch.query_starts, torch.int32, table.shape[0] + 1)
        if batch.slots is not None:
            self._check_integers("slots", batch.slots, torch.int64, tokens)

    def _check_integers(self, name: str, x: Tensor, dtype: torch.dtype, count: int | None) -> None:
        device = self._pool.data.device
        if isinstance(x, Tensor) and x.dtype == dtype and x.device == device and x.ndim == 1:
            if count in (None, x.shape[0]) and x.is_contiguous():
                return
        raise KVCodecError(
            f"{name} must be a dense {dtype} tensor [{'n' if count is None else count}] on "
            f"{device}, not {_described(x)}"
        )


def _layout(dim: int, format: str) -> PageLayout:
    if not isinstance(format, str) or format not in PagedCache.FORMATS:
        known = ", ".join(PagedCache.FORMATS)
        raise KVCodecError(f"format {brief(format)} is not known; use {known}")
    keys, values = (FORMATS[format_index(name)] for name in PagedCache.FORMATS[format])
    return PageLayout(arguments.head_dim(dim), (keys, values))


def _overlaps(x: Tensor) -> bool:
    """Returns whether an axis's stride is too small to step over the axes within it."""
    extent = 1
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride < extent:
            return True
        extent += stride * (size - 1)
    return False


def _described(x: object) -> str:
    return f"{x.dtype} {list(x.shape)} on {x.device}" if isinstance(x, Tensor) else brief(x)
