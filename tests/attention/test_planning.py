"""The arithmetic of a call's launches, which needs no GPU; and what a call leaves behind."""

import copy
import gc
import weakref
from itertools import pairwise

import pytest
import torch
from support.attention import TOLERANCE, cache_for, tensors, worst_error

from kvcodec import KVCodecError
from kvcodec.attention import QuantizedCache
from kvcodec.attention.arguments import attention_params
from kvcodec.attention.planning import plan_step
from kvcodec.runtime.cuda import Gpu
from kvcodec.runtime.native import struct_dtype

H100 = Gpu(
    context=None,
    architecture=90,
    processors=132,
    shared_per_processor=228 << 10,
    shared_per_block=227 << 10,
)
PARAMS = attention_params(128)


def plan(batch, tokens, group=4, appends=True, **settings):
    """Plans a call on a layer of Llama-3-8B's shape."""
    spec = QuantizedCache(batch, 8, 128, 0, **settings)._layer.spec
    return plan_step(H100, spec, PARAMS, tokens=tokens, group=group, appends=appends)


def names(launches):
    return [launch.name for launch in launches]


@pytest.mark.parametrize(("batch", "tokens", "splits"), [(8, 1, 16), (1, 1, 128), (1, 512, 2)])
def test_the_default_splits_are_those_that_the_sweep_chose(batch, tokens, splits):
    (only,) = plan(batch, tokens).slices
    assert (only.fields["splits"], only.fields["exact_splits"]) == (splits, 0)


@pytest.mark.parametrize(
    ("batch", "tokens", "splits"), [(8, 1, 24), (32, 1, 6), (2, 1, 66), (1, 512, 2)]
)
def test_beside_exact_copies_a_decoding_step_with_few_splits_fills_the_gpu(batch, tokens, splits):
    (only,) = plan(batch, tokens, smooth=True, recent=64).slices
    assert only.fields["splits"] == splits


def test_a_long_prompt_is_written_by_its_first_slice_and_committed_by_its_last():
    slices = plan(1, 10_000, smooth=True).slices
    wanted = {
        "first_token": [0, 4096, 8192],
        "rows": [4 * 4096, 4 * 4096, 4 * 1808],
        "writes": [True, False, False],
        "commits": [False, False, True],
    }
    assert {name: [each.fields[name] for each in slices] for name in wanted} == wanted
    assert [names(each.prepare) for each in slices[:2]] == [
        ["fit_means", "begin_step"],
        ["begin_step"],
    ]


def test_append_launches_no_attention_and_queries_alone_store_nothing():
    (appending,) = plan(2, 10_000, group=0).slices
    assert names(appending.prepare + appending.finish) == ["begin_step", "end_step"]
    (reading,) = plan(2, 3, appends=False, smooth=True).slices
    assert names(reading.prepare + reading.finish) == ["begin_step", "attend_tiles", "end_step"]
    assert not reading.fields["writes"] and not reading.fields["commits"]


def test_the_workspace_is_aligned_and_every_planned_name_is_a_field():
    made = plan(3, 5, recent=7, smooth=True)
    bounds = [*made.offsets.values(), made.workspace_bytes]
    assert all(start % 256 == 0 and start < end for start, end in pairwise(bounds))
    # ctypes would take a misspelt field for a new attribute.
    assert {*made.offsets, *made.slices[0].fields} <= set(struct_dtype("Step").names)


def test_a_copied_cache_writes_to_its_own_memory(backend):
    q, k, v = tensors(1, 1, 2, 20, 64, backend)
    layer = cache_for(k, 40)
    layer.attend(q, k, v)
    other = copy.deepcopy(layer)
    other.attend(q, k, v)
    assert (layer.lengths, other.lengths) == ([20], [40])


def test_a_repeated_call_follows_its_tensors_and_a_moved_cache(backend):
    q, k, v = tensors(1, 1, 2, 8, 64, backend)
    layer, outs = cache_for(k, 4, recent=2), []
    for position, step in enumerate(zip(*(x.split(1, 2) for x in (q, k, v)), strict=True)):
        if position == 3:
            layer.reserve(8)
        if position == 5:  # The same shapes, with other strides.
            step = [x.repeat_interleave(2, 3)[..., ::2] for x in step]
        outs.append(layer.attend(*step))
    assert worst_error(layer, torch.cat(outs, 2), q, k, v) < TOLERANCE
    with pytest.raises(KVCodecError, match="full"):
        layer.attend(*step)


def test_no_tensor_outlives_a_dropped_cache(backend):
    def live_tensors():
        gc.collect()
        return [each for each in gc.get_objects() if type(each) is torch.Tensor]

    q, k, v = tensors(1, 1, 2, 40, 112, backend)  # No other test has this dimension.
    before = live_tensors()
    layer = cache_for(k, recent=4, smooth=True)
    layer.attend(q, k, v)
    layer.import_packed(layer.export_packed())
    dropped = weakref.ref(layer)
    del layer
    known = {id(each) for each in before}
    # A thread keeps one pinned word, its error flag.
    left = [each for each in live_tensors() if id(each) not in known and each.numel() > 1]
    assert dropped() is None and not left
