"""Expanded pages in vLLM's real FlashAttention, against `PagedCache.attend`. It needs a GPU."""

from itertools import accumulate

import pytest
import torch
from support import offline  # noqa: F401

from kvcodec.attention import PagedCache, RaggedBatch
from kvcodec.integrations.vllm_attention import prefill

pytest.importorskip("vllm", reason="no vLLM here; `make test-engines` installs it")

from vllm.utils.torch_utils import set_default_torch_dtype

from kvcodec.integrations.vllm_attention.layer import find_flash_attention

pytestmark = pytest.mark.gpu
DEVICE, DTYPE, HEADS, KV_HEADS, DIM, WIDTH = "cuda", torch.bfloat16, 16, 4, 128, 40
# Each request's tokens before this step, and in it.
PAST, NEW = (700, 0, 0, 130, 2000), (1, 9, 256, 300, 411)


def ragged(table, new, lengths):
    starts, lengths = (table.new_tensor(each) for each in ([0, *accumulate(new)], lengths))
    return RaggedBatch(table, starts, lengths, max(new))


@pytest.mark.parametrize("head_pages", [4096, 80])  # one group; then groups and slices of heads
@pytest.mark.parametrize("feature", [None, "window", "softcap", "sink_logits"])
def test_flash_attention_agrees_with_our_kernels(monkeypatch, feature, head_pages):
    size = prefill.expanded_page_bytes(DIM, DTYPE)
    monkeypatch.setattr(prefill, "SCRATCH_BYTES", head_pages * size)
    torch.manual_seed(0)
    with torch.device(DEVICE), set_default_torch_dtype(DTYPE):
        options = {"window": 100, "softcap": 2.0, "sink_logits": torch.linspace(3, 12, HEADS)}
        scoring = prefill.Scoring(0.2, **{feature: options[feature]} if feature else {})
        flash = find_flash_attention(DIM, scoring.sink_logits)
        shape = len(NEW) * WIDTH, KV_HEADS, PagedCache.page_bytes(DIM)
        pages = torch.full(shape, 255, dtype=torch.uint8)
        table = torch.randperm(len(pages), dtype=torch.int32).view(-1, WIDTH)
        earlier = torch.randn(2, sum(PAST), KV_HEADS, DIM)
        step = torch.randn(sum(NEW), HEADS + 2 * KV_HEADS, DIM).split(
            [HEADS, KV_HEADS, KV_HEADS], 1
        )
        found, expected = torch.full((2, sum(NEW), HEADS, DIM), torch.nan)
    if not flash:
        pytest.skip("this GPU's FlashAttention is not used for such a layer")
    PagedCache(pages, DIM).write(*earlier, ragged(table, PAST, PAST))
    lengths = [past + new for past, new in zip(PAST, NEW, strict=True)]
    batch, host = ragged(table, NEW, lengths), prefill.HostBatch([0, *accumulate(NEW)], lengths)
    parts = prefill.split_batch(batch, host, scoring.window, KV_HEADS, size)
    layer = prefill.PagedLayer(pages, DIM, PagedCache.DEFAULT_FORMAT, scoring, flash)
    layer.attend(*step, batch, parts, found)
    layer.attend(*step, batch, (), expected)
    found, expected = found.float(), expected.float()
    assert len(parts) > 1 and ((found - expected).norm(dim=2) / expected.norm(dim=2)).max() < 0.05
