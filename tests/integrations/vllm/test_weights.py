"""After vLLM resets the connector, hits go on if and only if the weights are the same."""

import pytest
import torch
from support.vllm import request
from torch import nn

from kvcodec.integrations.vllm.messages import Fingerprint
from kvcodec.integrations.vllm.weights import Epoch, Weights, models_with


@pytest.mark.parametrize("options", [{"ranks": 2}, {"local": True}])
def test_hits_follow_the_weights_across_resets(start, options):
    engine = start(**options)
    weight = engine.models[-1].weight.data

    def hit_after_setting(value):
        engine.scheduler.reset()
        engine.step()  # vLLM may step while it is paused, before the weights change
        weight[0] = value
        return engine.match(request("b"))

    engine.compute(request())
    assert hit_after_setting(1) == 96
    assert hit_after_setting(2) == 0
    engine.compute(request(length=64))
    assert [hit_after_setting(value) for value in (2, 3, 1)] == [64, 0, 96]


@pytest.mark.parametrize("options", [{"ranks": 2}, {"local": True}])
def test_a_reset_of_vllms_own_cache_checks_the_weights_at_once_unless_asleep(start, options):
    engine = start(**options)
    scheduler, weight = engine.scheduler, engine.models[-1].weight.data
    engine.compute(request())
    for value, hit in [(2, 0), (1, 96)]:
        weight[0] = value
        assert scheduler.reset_pool(lambda: True) and scheduler.has_work()
        engine.until(lambda: None if scheduler.has_work() else True)
        assert engine.match(request("b")) == hit
    scheduler.reset_pool(lambda: True)
    scheduler.reset()  # as `sleep` does
    scheduler.reset_pool(lambda: True)
    assert not scheduler.has_work() and engine.step().weights_check is None


def test_a_request_saves_nothing_after_a_reset_until_it_starts_over(start):
    engine, running = start(), request()
    engine.match(running)
    engine.scheduler.reset()
    engine.scheduler.allocated("a", [], 0)
    assert not engine.step({"a": 100}).saves
    engine.compute(running)
    assert engine.match(request("b")) == 96


def test_an_answer_from_before_the_latest_reset_does_not_count():
    epoch = Epoch(workers=1)
    epoch.reset()
    earlier = epoch.take_check()
    epoch.reset()
    epoch.receive([Fingerprint(earlier, "")])
    assert epoch.name is None
    epoch.receive([Fingerprint(epoch.take_check(), "")])
    assert epoch.name == ""


def test_any_change_to_any_kind_of_tensor_shows(device):
    model, seeded = nn.Module(), torch.Generator().manual_seed(0)
    tensors = {
        "long": torch.randn((1 << 21) + 5, generator=seeded),
        "odd": torch.arange(1, 8).bfloat16(),
        "transposed": torch.arange(1, 25).view(4, 6).to(torch.float8_e4m3fn).T,
        "scalar": torch.tensor(2.0),
    }
    for name, tensor in tensors.items():
        model.register_parameter(name, nn.Parameter(tensor, requires_grad=False))
    model.register_buffer("scale", torch.ones(3))
    model.register_buffer("scratch", torch.ones(3), persistent=False)
    weights = Weights([model.to(device)])
    model.scratch.zero_()
    for tensor in [*model.parameters(), model.scale]:
        last = tensor[(-1,) * tensor.ndim]
        before = last.clone()
        last.copy_(-before.float())
        assert weights.fingerprint()
        last.copy_(before)
        assert not weights.fingerprint()
    model.long[:2] = model.long[:2].flip(0)
    assert weights.fingerprint()


def test_weights_that_are_packed_anew_or_cannot_be_found_count_as_changed(caplog):
    layer = nn.Identity()
    layer.cpu_linear = lambda x: x
    weights = Weights([layer])
    assert not weights.fingerprint() and not caplog.text
    layer.cpu_linear = lambda x: 2 * x
    assert weights.fingerprint()
    assert Weights([]).fingerprint() and "cannot be read" in caplog.text


def test_only_the_engines_own_models_are_read():
    models = [nn.Sequential(nn.Sequential(nn.Identity())) for _ in range(3)]
    listed = [module for model in models for module in model.modules()]
    assert models_with([models[0][0][0], models[2][0][0]], listed) == [models[0], models[2]]
