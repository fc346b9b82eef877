"""Code that reads or resets an optimizer's state."""

import warnings
from collections import defaultdict

import pytest
import torch

from tests.harness import manual, models
from tests.harness.parity import assert_close
from tests.optimizers import zoo
from tests.optimizers.twins import Twins, some_parts

pytestmark = pytest.mark.ranks(2)
SETUPS = ["z0", "z0-bf16", "z1-bf16-accum32", "z2-offload", "z3-subgroups"]


def both(twins):
    return zip((twins.engine, twins.reference), twins.optimizers, strict=True)


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("name", ["Adam", "NAdam", "Adafactor", "Prodigy"])
def test_inside_the_block_the_state_is_pytorchs(name, setup):
    twins, seen = Twins(setup, zoo.make(name)).train(range(3), some_parts), []
    for each, optimizer in both(twins):
        module = each.module
        with warnings.catch_warnings(), each.gathered_optimizer_state():
            warnings.simplefilter("error")
            states = [optimizer.state.get(param, {}) for param in module.parameters()]
            seen.append([[torch.as_tensor(own[key]).clone() for key in sorted(own)] for own in states])
            del optimizer.state[module.first.weight]
            for value in optimizer.state[module.middle.weight].values():
                if torch.is_tensor(value) and value.dim() == 2:
                    value[:2] *= 4
    assert_close(*seen, 1e-5)
    twins.train(range(3, 6)).check()


@pytest.mark.parametrize("setup", ["z2", "z3"])
def test_the_manuals_reset(setup):
    twins = Twins(setup, models.adamw).train(range(3))
    for each, optimizer in both(twins):
        code = manual.block_with("docs/optimizers.md", "gathered_optimizer_state")
        manual.run(code, engine=each, optimizer=optimizer, adapter=each.module.last)
    twins.train(range(3, 6)).check()


@pytest.mark.parametrize("setup", ["z0-bf16", "z2", "z3"])
@pytest.mark.parametrize("use", ["__getitem__", "__contains__", "get"])
def test_outside_it_a_lookup_warns(setup, use, tmp_path):
    twins = Twins(setup, models.adamw).train([0])
    with pytest.warns(UserWarning, match="gathered_optimizer_state"):
        getattr(twins.engine.optimizer.state, use)(twins.engine.module.last.weight)
    twins.engine.save_checkpoint(tmp_path)
    twins.train([1]).check()


def zero_all(optimizer):
    for state in optimizer.state.values():
        for value in state.values():
            value.zero_()


@pytest.mark.parametrize("setup", ["z2", "z3"])
@pytest.mark.parametrize("name", ["Adam", "Adafactor"])
@pytest.mark.parametrize("reset", ["clear", "replace", "zero"])
def test_a_reset_of_everything_needs_no_block(name, setup, reset):
    twins = Twins(setup, zoo.make(name)).train(range(3), some_parts)
    for optimizer in twins.optimizers:
        if reset == "replace":
            optimizer.state = defaultdict(dict)
        else:
            zero_all(optimizer) if reset == "zero" else optimizer.state.clear()
    twins.train(range(3, 6), some_parts).check()


@pytest.mark.parametrize("setup", ["z0-bf16", "z2", "z3-bf16"])
@pytest.mark.parametrize("name", ["Adam", "schedule-free", "Adafactor", "Prodigy"])
def test_a_state_from_before_deepspeed_is_used(name, setup):
    def stepped(model):
        optimizer, start = zoo.make(name)(model), [param.detach().clone() for param in model.parameters()]
        for part in (model.first, model):
            for param in (param for param in part.parameters() if param.requires_grad):
                param.grad = param.detach().cos()
            optimizer.step()
            optimizer.zero_grad()
        for param, values in zip(model.parameters(), start, strict=True):
            param.data = values
        return optimizer

    Twins(setup, stepped).train(range(3)).check()
