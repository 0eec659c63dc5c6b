"""`CachedModel` fills an empty `QuantizedModelCache`, and keeps its loss from other calls."""

import pytest
import torch
from support.models import cached_model, generate
from support.padding import batch, joined
from support.quantized_models import quantized, tiny

from kvcodec.integrations import hf


def prompt(tokens):
    return torch.randint(1, 97, (1, tokens))


def run(caller, model, prompts, recent=4, **more):
    """Generates into a new quantised cache, and returns the output."""
    past, (ids, mask) = (
        quantized(model, recent=recent),
        (x.to(model.device) for x in batch(prompts)),
    )
    more |= {hf.cache_keyword(model): past, "max_new_tokens": 3, "attention_mask": mask}
    output = caller.generate(ids, return_dict_in_generate=True, output_logits=True, **more)
    assert output[hf.cache_keyword(model)] is past
    assert past.get_seq_length() == output.sequences.shape[1] - 1
    return output


def ask(cached, *prompts, **more):
    """Returns the sequences and the hits. The logits must be those of the plain quantised call."""
    found, expected = (run(each, cached.model, prompts, **more) for each in (cached, cached.model))
    # Rounding can move a value to the next quantisation step. Four bits themselves cost 0.1.
    assert torch.allclose(torch.stack(found.logits), torch.stack(expected.logits), atol=0.01)
    assert cached.bypassed is None
    return found.sequences.cpu(), cached.reused_by_row


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_a_hit_gives_the_logits_of_the_plain_quantised_call(kind, device):
    cached, ids = cached_model(tiny(kind, device), "memory://"), prompt(50)
    turn = ids
    for expected in (0, 52, 58):  # No loss adds up over the turns.
        answered, reused = ask(cached, turn)
        assert reused == [expected]
        turn = joined(answered, prompt(3))
    short = prompt(40)
    assert ask(cached, short, ids, prompt(1))[1] == [0, 49, 0]
    assert ask(cached, short, num_beams=2)[1] == [39]
    assert ask(cached, joined(short, prompt(9)))[1] == [40]
    assert ask(cached, ids, recent=8)[1] == [0]
    assert generate(cached, ids)[1] == 0  # A plain call gets none of it.


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_it_is_filled_from_what_plain_calls_stored(kind):
    model, ids = tiny(kind), prompt(60)
    cached = cached_model(model, "memory://")
    cached.prefill(ids)
    arguments = {"return_dict_in_generate": True, "output_logits": True, "max_new_tokens": 1}
    exact = model.generate(ids, **arguments).logits[0]
    assert cached.explain(ids, **{hf.cache_keyword(model): quantized(model)}).tokens == 59
    found, plain = (run(each, model, [ids]).logits[0] for each in (cached, model))
    assert cached.reused == 59
    assert 0 < (found - exact).norm() < 1.5 * (plain - exact).norm()
    longer = joined(ids, prompt(20))
    run(cached, model, [longer], prefill_chunk_size=8)
    assert generate(cached, longer)[1] == 60


def test_a_cache_that_holds_tokens_already_goes_to_the_model():
    model, ids = tiny(), prompt(20)
    cached, given = cached_model(model, "memory://"), {hf.cache_keyword(model): quantized(model)}
    answered = cached.generate(ids, max_new_tokens=2, **given)
    cached.generate(joined(answered, prompt(4)), max_new_tokens=2, **given)
    assert cached.bypassed == hf.cache_keyword(model)


def test_a_call_that_a_hook_restarts_begins_with_an_empty_cache():
    model, ids = tiny(), prompt(40)
    cached = cached_model(model, "memory://")
    ask(cached, ids)
    model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: output + 0.5)
    found, expected = (run(each, model, [ids]).logits[0] for each in (cached, model))
    assert torch.equal(found, expected) and "forward hook" in cached.bypassed
