"""What an engine over `PagedCache` should compute, from transformers on the CPU."""

from functools import partial
from itertools import pairwise

import torch
import transformers

from kvcodec.attention import PagedCache, RaggedBatch
from kvcodec.runtime.arithmetic import ceil_div


def paged_attention(format, q, k, v, scale, window, softcap, sinks):
    """Attends over one whole sequence in a new `PagedCache`."""
    tokens, kv_heads, dim = k.shape
    count = ceil_div(tokens, PagedCache.PAGE_TOKENS)
    pages = torch.empty(count, kv_heads, PagedCache.page_bytes(dim, format), dtype=torch.uint8)
    integers = partial(torch.tensor, dtype=torch.int32)
    batch = RaggedBatch(integers([range(count)]), integers([0, tokens]), integers([tokens]), tokens)
    return PagedCache(pages, dim, format=format).attend(
        q, batch, k, v, scale=scale, window=window, softcap=softcap, sink_logits=sinks
    )


class EngineRows:
    """The keys and values that an engine has computed, which the reference takes for its own.

    Otherwise the two would differ by about as much as quantisation changes the result. The least
    difference in a key can round it to another code, which changes more keys in the next layer.
    """

    def __init__(self, rows):
        """`rows` has `[tokens, 2, kv_heads, dim]` for each layer, with tokens in any order."""
        self._rows = rows
        self.largest_change = 0.0  # in any token's keys and values, relative to their norm

    def nearest(self, layer, k, v):
        own, rows = torch.stack([k, v], 1).flatten(1), self._rows[layer]
        found = rows[torch.cdist(own.double(), rows.flatten(1).double()).argmin(1)]
        change = (found.flatten(1) - own).norm(dim=1) / own.norm(dim=1)
        self.largest_change = max(self.largest_change, change.max().item())
        return found.unbind(1)


def layer_attention(attend, engine_rows, module, q, k, v, mask, *, scaling, **given):
    """Makes an attention function for transformers of `attend`."""
    config, tokens = module.config, q.shape[2]
    kinds = getattr(config, "layer_types", None)
    is_chunked = kinds and kinds[module.layer_idx] == "chunked_attention"
    size = config.attention_chunk_size if is_chunked else tokens
    q, k, v = (each[0].transpose(0, 1) for each in (q, k, v))
    if engine_rows:
        k, v = engine_rows.nearest(module.layer_idx, k, v)
    chunks = zip(q.split(size), k.split(size), v.split(size), strict=True)
    options = [given.get(name) for name in ("sliding_window", "softcap", "s_aux")]
    return torch.cat([attend(*chunk, scaling, *options) for chunk in chunks])[None], None


@torch.inference_mode()
def reference_logprobs(model, ids, last, format=PagedCache.DEFAULT_FORMAT, engine_rows=None):
    """Returns `[last, vocabulary]`: the logprobs that follow each of the last tokens of `ids`.

    Every token attends over pages of that format. With None, nothing is quantised.
    """
    attend = partial(paged_attention, format) if format else dense_attention
    function = partial(layer_attention, attend, engine_rows)
    transformers.AttentionInterface.register("over_pages", function)
    model.config._attn_implementation = "over_pages"
    logits = model(torch.tensor([ids]), use_cache=False, logits_to_keep=last).logits
    return logits[0].float().log_softmax(-1)


def dense_attention(q, k, v, scale, window=None, softcap=None, sinks=None):
    """Causal attention of a sequence's last tokens. All tensors are `[tokens, heads, dim]`."""
    k, v = (each.float().repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.float(), k) * scale
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    back = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    scores = scores.masked_fill((back < 0) | (back >= (window or len(k))), -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        total = total.logaddexp(sinks.float()[:, None, None])
    return torch.einsum("hqk,khd->qhd", (scores - total).exp(), v).to(q.dtype)


def varlen_attention(*, q, k, v, out, cu_seqlens_q, cu_seqlens_k, window_size, **options):
    """Stands in for `flash_attn_varlen_func`, and holds its caller to that function's terms."""
    assert cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32
    assert cu_seqlens_q.is_contiguous() and cu_seqlens_k.is_contiguous()
    assert q.dtype == k.dtype == v.dtype == out.dtype and options["causal"]
    assert cu_seqlens_q[0] == 0 and cu_seqlens_q[-1] == len(q) and cu_seqlens_k[-1] <= len(k)
    assert window_size is None or window_size[1] == 0
    window = window_size and window_size[0] + 1
    scale, softcap, sinks = (options[name] for name in ("softmax_scale", "softcap", "s_aux"))
    ranges = (pairwise(starts.tolist()) for starts in (cu_seqlens_q, cu_seqlens_k))
    for (q0, q1), (k0, k1) in zip(*ranges, strict=True):
        assert 0 <= q1 - q0 <= options["max_seqlen_q"] and 0 <= k1 - k0 <= options["max_seqlen_k"]
        if q0 < q1:
            own = q[q0:q1], k[k0:k1], v[k0:k1]
            out[q0:q1] = dense_attention(*own, scale, window, softcap, sinks)
