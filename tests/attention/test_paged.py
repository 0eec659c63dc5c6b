"""Attention through block tables against float64: on the CPU, emulated, and on a GPU."""

import pytest
import safetensors.torch
import torch
from support.attention import TOLERANCE, PagedSequences, tensors
from support.caches import ROOT, rms

from kvcodec import KVCodecError
from kvcodec.attention import PAGE_LAYOUT_VERSION, PagedCache, Tiling, launcher

KERNELS = pytest.mark.parametrize(
    "backend", ["emulated", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
MIXED_STEPS = [[200, 3, 0, 63], [1, 70, 0, 1], [1, 1, 2, 1], [9, 0, 30, 1]]


def check_steps(sequences, steps, tolerance=TOLERANCE, fp16_queries=False, **options):
    for counts in steps:
        out = sequences.cache.attend(*sequences.next_step(counts, padding=2), **options)
        assert sequences.worst_error(out, counts, fp16_queries=fp16_queries, **options) < tolerance
        assert not out[-2:].any()


@pytest.mark.parametrize(
    "options",
    [{}, {"window": 70, "softcap": 5.0, "scale": 0.2}, {"window": 1}, {"sink_logits": True}],
    ids=str,
)
def test_prefills_and_decoding_steps_mix(options, backend):
    if "sink_logits" in options:
        options = {
            "sink_logits": torch.tensor([3, -torch.inf, 200, 0.5], device=backend).bfloat16()
        }
    check_steps(PagedSequences(*tensors(4, 2, 2, 220, 64, backend)), MIXED_STEPS, **options)


def test_a_head_of_80_channels_and_a_large_group(backend):
    sequences = PagedSequences(*tensors(2, 1, 20, 70, 80, backend), format="k6v5")
    sequences.cache.write(*reordered(sequences.next_step([66, 3])))
    check_steps(sequences, [[1, 2], [3, 1]])


def reordered(arguments):
    """Turns the arguments of `attend` into those of `write`."""
    _, batch, k, v = arguments
    return k, v, batch


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [16, 64, 80, 128, 256])
@pytest.mark.parametrize("format", PagedCache.FORMATS)
def test_every_format_and_dimension_at_length(dim, format):
    sequences = PagedSequences(*tensors(3, 2, 4, 3000, dim, "cuda"), format=format)
    steps = [[2500, 1, 700], [1, 1500, 12], [13, 1, 1], [1, 1, 1]]
    # Over this many rows, rounding the queries alone moves the reference by up to 5.6e-3, which
    # would hide an error of the kernels. Rounding the keys moves it by up to 3.5e-3.
    check_steps(sequences, steps, 1.5 * TOLERANCE, fp16_queries=True)


@pytest.mark.gpu
def test_one_long_sequence_among_hundreds_of_short_ones():
    sequences = PagedSequences(*tensors(300, 1, 4, 200, 128, "cuda"))
    check_steps(sequences, [[190] + [1 + i % 70 for i in range(299)], [1] * 300], 2 * TOLERANCE)
    sequences = PagedSequences(*tensors(3, 1, 4, 140_000, 64, "cuda"))
    for x in (sequences.q, sequences.k, sequences.v):
        x /= 30  # They grow along the sequence, to 35 times their spread.
    sequences.cache.write(*reordered(sequences.next_step([139_000, 5, 70_000])))
    check_steps(sequences, [[1, 1, 1], [40, 1, 2]], 2 * TOLERANCE)


@pytest.mark.gpu
def test_pages_beyond_2_to_the_32_bytes():
    sequences, size = (
        PagedSequences(*tensors(1, 1, 4, 130, 128, "cuda")),
        PagedCache.page_bytes(128),
    )
    pages = torch.empty(2**33 // size, 1, size, dtype=torch.uint8, device="cuda")
    sequences.cache = PagedCache(pages, 128)
    sequences.table += len(pages) - 4
    check_steps(sequences, [[129], [1]])


@pytest.mark.parametrize(("dim", "format"), [(64, "k6v4"), (80, "k6v5")])
def test_a_pages_bytes_depend_on_neither_the_device_nor_the_calls(
    dim, format, backend, monkeypatch
):
    given = tensors(2, 1, 1, 140, dim)
    cut = PagedSequences(*(x.to(backend) for x in given), format=format)
    for counts in ([1, 63], [62, 1], [1, 1], [1, 70], [75, 0]):
        cut.cache.write(*reordered(cut.next_step(counts)))
    held = cut.held(1)
    monkeypatch.undo()
    whole = PagedSequences(*given, format=format)
    whole.table = cut.table.cpu()
    whole.cache.write(*reordered(whole.next_step([140, 135])))
    assert torch.equal(cut.memory.cpu(), whole.memory)
    assert torch.equal(torch.stack(held).cpu(), torch.stack(whole.held(1)))
    assert (
        rms(held[0], given[1][1, :, :135]) < 0.03
    )  # Six bits leave 2.5% of the spread, which is 1.
    assert rms(held[1], given[2][1, :, :135]) < 0.1


def test_stored_pages_keep_their_meaning():
    stored = safetensors.torch.load_file(
        ROOT / f"tests/data/golden/pages-{PAGE_LAYOUT_VERSION}.safetensors"
    )
    assert stored.keys() == PagedCache.FORMATS.keys()
    for format, pages in stored.items():
        sequences = PagedSequences(*tensors(1, 1, 1, 40, 32), format=format)
        sequences.pages[1], sequences.lengths = pages, [40]
        for held, given in zip(sequences.held(0), (sequences.k, sequences.v), strict=True):
            assert rms(held, given[0]) < 0.1


def test_sequences_share_pages_even_while_one_of_them_fills_them(backend):
    q, k, v = tensors(2, 1, 2, 150, 64, backend)
    k[0, :, :128], v[0, :, :128] = k[1, :, :128], v[1, :, :128]
    sequences = PagedSequences(q, k, v)
    sequences.table[0, :2], sequences.lengths = sequences.table[1, :2], [128, 0]
    check_steps(sequences, [[1, 140], [5, 1]])
    assert (
        rms(sequences.held(0)[0], k[0, :, :134]) < 0.03
    )  # Six bits leave 2.5% of the spread, which is 1.


def test_pages_before_a_window_are_never_read(backend):
    sequences = PagedSequences(*tensors(2, 1, 2, 230, 64, backend))
    sequences.cache.write(*reordered(sequences.next_step([197, 197])))
    q, batch, k, v = sequences.next_step([1, 30])
    freed = batch._replace(block_table=batch.block_table.clone())
    freed.block_table[:, :2] = sequences.integers([0, -1])  # a page of NaN, and none at all
    out = sequences.cache.attend(q, freed, k, v, window=70)
    assert sequences.worst_error(out, [1, 30], window=70) < TOLERANCE


def test_tokens_without_a_slot_are_not_written(backend):
    sequences = PagedSequences(*tensors(2, 1, 1, 9, 64, backend))
    k, v, batch = reordered(sequences.next_step([4, 5]))
    sequences.cache.write(k, v, batch._replace(slots=torch.arange(-4, 5, device=backend)))
    written = (sequences.pages != 0xFF).any(2).flatten().nonzero().flatten()
    assert written.tolist() == sequences.table[1].tolist()


@pytest.mark.parametrize("bad", [torch.nan, 1e6])
@pytest.mark.parametrize(("kind", "position"), [(1, 64), (1, 66), (2, 66)])
def test_a_bad_value_spoils_its_own_sequence_alone(bad, kind, position, backend):
    given = tensors(2, 1, 2, 70, 64, backend)
    given[kind][0, 0, position, 7] = bad
    sequences = PagedSequences(*given)
    sequences.cache.write(*reordered(sequences.next_step([69, 69])))
    out = sequences.cache.attend(*sequences.next_step([1, 1]))
    assert out[0].isnan().all()
    assert sequences.worst_error(out[1:], [0, 1]) < TOLERANCE
    assert sequences.held(0)[kind - 1].isnan().any(-1).nonzero().tolist() == [[0, position]]


@pytest.mark.parametrize(
    ("field", "index", "value", "message"),
    [
        ("block_table", (0, 0), 5, "page 5 is not among"),
        ("block_table", (0, 1), -1, "page -1 is not among"),
        ("lengths", 0, 129, "exceed its 2 pages"),
        ("lengths", 0, 1, "its length is 1"),
        ("lengths", 0, -5, "its length is -5"),
        ("query_starts", 0, -1, "must rise"),
        ("query_starts", 2, 1, "must rise"),
        ("max_query_tokens", None, 1, "max_query_tokens is 1"),
    ],
)
def test_a_wrong_batch_raises_on_the_cpu_and_gives_nan_on_the_gpu(
    field, index, value, message, backend
):
    sequences = PagedSequences(*tensors(2, 1, 2, 100, 64, backend))
    sequences.cache.write(*reordered(sequences.next_step([70, 3])))
    sequences.pages[0] = 0  # The kernels read this unused page in place of one that is missing.
    q, batch, k, v = sequences.next_step([2, 1])
    if index is None:
        batch = batch._replace(**{field: value})
    else:
        getattr(batch, field)[index] = value
    if launcher.launcher_for(q):
        assert sequences.cache.attend(q, batch, k, v)[0].isnan().all()
    else:
        with pytest.raises(KVCodecError, match=message):
            sequences.cache.attend(q, batch, k, v)
    assert not sequences.pages[0].any() and (sequences.memory[:, :, -16:] == 0xFF).all()


def test_bad_arguments_are_named():
    sequences = PagedSequences(*tensors(2, 2, 2, 9, 64))
    (q, batch, k, v), pages, cache = sequences.next_step([4, 5]), sequences.pages, sequences.cache
    for call, message in [
        (lambda: PagedCache(pages, 128), r"\[pages, kv_heads, 11200\]"),
        (lambda: PagedCache(pages[:0], 64), "at least one page"),
        (lambda: PagedCache(sequences.memory[:, :, 8:-8], 64), "aligned"),
        (lambda: PagedCache(pages[:1].expand_as(pages), 64), "overlap"),
        (lambda: cache.attend(q, batch, out=q[:1].expand_as(q)), "overlaps"),
        (lambda: PagedCache(pages, 64, format="q4"), "use k4v4"),
        (lambda: PagedCache.page_bytes(72), "multiple of 16"),
        (lambda: cache.attend(q[:, :3], batch), "multiple of 2"),
        (lambda: cache.attend(q, batch, k), "both"),
        (lambda: cache.attend(q, batch, k[1:], v), r"k must be \[9, 2, 64\]"),
        (lambda: cache.attend(q, batch, out=q[1:]), "out must be"),
        (lambda: cache.attend(q, batch, sink_logits=torch.zeros(2)), r"must be \[4\]"),
        (lambda: cache.attend(q.clone().requires_grad_(), batch), "backward"),
        (lambda: cache.attend(q, tuple(batch)), "RaggedBatch"),
        (lambda: cache.write(k, v, batch._replace(block_table=batch.block_table.long())), "int32"),
        (lambda: cache.write(k, v, batch._replace(lengths=batch.query_starts)), r"lengths.*\[2\]"),
        (lambda: cache.write(k, v, batch._replace(slots=torch.arange(3))), r"slots.*\[9\]"),
        (lambda: cache.dequantize(batch.lengths, batch.query_starts), "counts"),
    ]:
        with pytest.raises(KVCodecError, match=message):
            call()
    assert (sequences.memory == 0xFF).all()


def test_compiled_code_may_call_it_with_pages_from_inference_mode():
    with torch.inference_mode():
        sequences = PagedSequences(*tensors(1, 1, 2, 9, 64))
    attend = torch.compile(lambda *given: sequences.cache.attend(*given) + 1, backend="eager")
    assert sequences.worst_error(attend(*sequences.next_step([9])) - 1, [9]) < TOLERANCE


@KERNELS
def test_a_decoding_tiling_changes_the_result_by_rounding_alone(backend):
    sequences = PagedSequences(*tensors(2, 1, 2, 300, 64, backend))
    sequences.cache.write(*reordered(sequences.next_step([290, 60])))
    out = sequences.cache.attend(*sequences.next_step([1, 1]), tiling=Tiling(keys=32, splits=1))
    assert sequences.worst_error(out, [1, 1]) < TOLERANCE


@pytest.mark.gpu
def test_one_captured_graph_serves_any_mix():
    given = tensors(4, 2, 4, 400, 128, "cuda", torch.bfloat16)
    sequences, eager = PagedSequences(*given), PagedSequences(*given)
    graph, static = torch.cuda.CUDAGraph(), None
    for counts in [*MIXED_STEPS, [1, 1, 1, 1], [0, 0, 270, 0]]:
        steps = [each.next_step(counts, padding=270 - sum(counts)) for each in (sequences, eager)]
        (q, batch, k, v), wanted = steps[0], eager.cache.attend(*steps[1])
        inputs = q, k, v, batch.query_starts, batch.lengths
        if static is None:
            static = inputs
            with torch.cuda.graph(graph):
                out = sequences.cache.attend(q, batch._replace(max_query_tokens=270), k, v)
        for target, source in zip(static, inputs, strict=True):
            target.copy_(source)
        graph.replay()
        assert torch.equal(out, wanted)
        rounding = out.abs().max().item() * torch.finfo(out.dtype).eps / 2
        assert sequences.worst_error(out, counts) < TOLERANCE + rounding
