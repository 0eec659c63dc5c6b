"""The path for long prompts, with a plain function in FlashAttention's place."""

from itertools import accumulate

import pytest
import torch
from support.paged_reference import varlen_attention

from kvcodec.attention import PagedCache, RaggedBatch
from kvcodec.integrations.vllm_attention import prefill
from kvcodec.integrations.vllm_attention.prefill import (
    DirectPart,
    ExpandedPart,
    HostBatch,
    PagedLayer,
    Scoring,
    split_batch,
)

HEADS, KV_HEADS, DIM, PAGE, WIDTH = 6, 3, 64, 64, 7
FORMAT = PagedCache.DEFAULT_FORMAT
HEAD_PAGE_BYTES = prefill.expanded_page_bytes(DIM, torch.float32)
# Each request's tokens before this step and in it. From 40 new ones on, a request is long here.
REQUESTS = [(70, 1), (0, 0), (9, 39), (0, 40), (64, 64), (130, 3), (300, 148), (191, 50), (0, 0)]
SCORINGS = {
    "plain": Scoring(0.2),
    "window": Scoring(0.2, window=66),
    "all": Scoring(0.3, window=7, softcap=2.0, sink_logits=torch.linspace(-1, 3, HEADS)),
}


@pytest.fixture(autouse=True)
def short_prompts_are_long(monkeypatch):
    monkeypatch.setattr(prefill, "LONG_QUERY_TOKENS", 40)


def ragged(table, new, lengths):
    starts = torch.tensor([0, *accumulate(new)], dtype=torch.int32)
    return RaggedBatch(table, starts, torch.tensor(lengths, dtype=torch.int32), max(new))


class Step:
    """Pages with the requests' earlier tokens, and a step's tensors with 5 tokens of padding."""

    def __init__(self, window=None, requests=REQUESTS):
        torch.manual_seed(0)
        past, new = zip(*requests, strict=True)
        self.lengths = [sum(request) for request in requests]
        count = len(requests) * WIDTH
        shape = count, KV_HEADS, PagedCache.page_bytes(DIM, FORMAT)
        self.pages = torch.full(shape, 255, dtype=torch.uint8)  # What is unwritten reads as NaN.
        table = torch.randperm(count, dtype=torch.int32).view(-1, WIDTH)
        earlier = torch.randn(2, sum(past), KV_HEADS, DIM)
        PagedCache(self.pages, DIM, format=FORMAT).write(*earlier, ragged(table, past, past))
        for row, before, length in zip(table, past, self.lengths, strict=True):
            row[-(-length // PAGE) :] = 1 << 30
            if window:  # vLLM has freed these pages.
                self.pages[row[: max(0, before - window + 1) // PAGE].long()] = 255
        self.batch, self.tokens = ragged(table, new, self.lengths), sum(new)
        self.q = torch.randn(self.tokens + 5, HEADS, DIM)
        self.k, self.v = torch.randn(2, self.tokens + 5, KV_HEADS, DIM)

    def split(self, window, slack=0):
        host = HostBatch(self.batch.query_starts.tolist(), [n + slack for n in self.lengths])
        return split_batch(self.batch, host, window, KV_HEADS, HEAD_PAGE_BYTES)

    def attend(self, scoring, parts, flash=varlen_attention):
        out = torch.full_like(self.q, torch.nan)
        layer = PagedLayer(self.pages.clone(), DIM, FORMAT, scoring, flash)
        layer.attend(self.q, self.k, self.v, self.batch, parts, out)
        return out[: self.tokens]


@pytest.mark.parametrize("scoring", SCORINGS)
@pytest.mark.parametrize(("head_pages", "slack"), [(100, 0), (100, 70), (14, 0), (4, 0)])
def test_expanded_pages_give_the_same_attention_within_the_scratch(
    monkeypatch, scoring, head_pages, slack
):
    monkeypatch.setattr(prefill, "SCRATCH_BYTES", head_pages * HEAD_PAGE_BYTES)
    scoring, sizes = SCORINGS[scoring], []

    def flash(**arguments):
        sizes.append(arguments["k"].nbytes + arguments["v"].nbytes)
        varlen_attention(**arguments)

    step = Step(scoring.window)
    found = step.attend(scoring, step.split(scoring.window, slack), flash)
    torch.testing.assert_close(found, step.attend(scoring, ()), atol=2e-3, rtol=0)
    assert 0 < max(sizes) <= prefill.SCRATCH_BYTES


def outline(parts):
    """Returns each part's number of tokens, with its KV heads at once if it is expanded."""
    return [
        (part.tokens.stop - part.tokens.start, getattr(part, "kv_heads_at_once", None))
        for part in parts
    ]


@pytest.mark.parametrize(
    ("head_pages", "expected"),
    [
        (42, [(40, None), (104, 3), (3, None), (198, 3)]),
        (41, [(40, None), (104, 3), (3, None), (148, 3), (50, 3)]),
        (14, [(40, None), (104, 3), (3, None), (148, 2), (50, 3)]),
        (6, [(40, None), (40, 3), (64, 3), (151, None), (50, 1)]),
    ],
)
def test_less_scratch_means_smaller_groups_then_fewer_heads_then_no_expansion(
    monkeypatch, head_pages, expected
):
    monkeypatch.setattr(prefill, "SCRATCH_BYTES", head_pages * HEAD_PAGE_BYTES)
    assert outline(Step().split(None)) == expected


def test_a_sliding_layer_expands_only_its_window():
    step = Step(requests=[(1, 1), (400, 40)])
    direct, expanded = step.split(window=10)
    assert isinstance(direct, DirectPart) and isinstance(expanded, ExpandedPart)
    assert expanded.pages[0] == step.batch.block_table[1, 6]
    assert expanded.counts.tolist() == [440 - 6 * PAGE, 0]


def test_a_batch_without_a_long_prompt_is_not_split():
    assert Step(requests=[(400, 1), (0, 39)]).split(None) == []


def test_a_request_reads_the_prefix_that_a_later_one_writes_in_the_same_step():
    step, scoring = Step(requests=[(64, 1), (0, 100)]), SCORINGS["plain"]
    step.batch.block_table[0, 0] = step.batch.block_table[1, 0]
    found = step.attend(scoring, step.split(None))
    torch.testing.assert_close(found, step.attend(scoring, ()), atol=2e-3, rtol=0)
