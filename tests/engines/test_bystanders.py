"""An engine that a backward only passes through does no work for it, and the layer holds on to none."""

import gc
import weakref

import deepspeed
import pytest
import torch
from deepspeed.utils.debug import debug_clear_module_and_param_names
from torch import nn

import dsdecouple
from tests.engines import loops
from tests.engines.loops import generator_loss, pair
from tests.engines.test_inputs import leaves
from tests.harness import models
from tests.harness.parity import (
    assert_close,
    backward_on,
    batch,
    check_many,
    make_engine,
    make_reference,
    update,
)
from tests.harness.setups import STAGES, config_for
from tests.harness.traffic import Traffic

pytestmark = pytest.mark.ranks(2)


def traffic_of(g, d, number):
    loss = generator_loss(g, d, number)
    with Traffic() as traffic:
        g.backward(loss, inputs=g)
    return traffic


@pytest.mark.parametrize("setup", STAGES)
@pytest.mark.parametrize("model", [models.Net, leaves])
def test_no_weight_gradient_no_reduction_and_no_counter(model, setup):
    specs = pair(setup, d={"model": model})
    g, d = (make_engine(setup, **options) for setup, options in specs)
    plain_g, plain_d = (make_reference(setup, **options) for setup, options in specs)
    backward_on(d, 0)
    before = d.grad_norms(), d.micro_steps
    plain_d.requires_grad_(False)
    alone = traffic_of(g, plain_d, 0)
    g.zero_grad()
    through = traffic_of(g, d, 0)
    assert through.products == alone.products == traffic_of(plain_g, plain_d, 0).products
    assert through.reductions == alone.reductions != []
    assert (d.grad_norms(), d.micro_steps) == before


class Branches(nn.Module):
    """With a branch that the input's gradient does not go through."""

    def __init__(self):
        super().__init__()
        self.main, self.side, self.head = nn.Linear(5, 7), nn.Linear(3, 7), nn.Linear(7, 1)

    def forward(self, x):
        return self.head(self.main(x) * self.side(x.new_ones(3)))


@pytest.mark.parametrize("model", [Branches, leaves, models.Net])
@pytest.mark.parametrize("prefetch", [0, 10_000])
def test_a_zero3_bystander_keeps_nothing_gathered(prefetch, model):
    zero = {"stage3_prefetch_bucket_size": prefetch}
    g, d = (make_engine(setup, **options) for setup, options in pair("z3", d={"model": model, "zero": zero}))
    for number in range(4):
        loops.train_generator(g, d, number)
        assert {param.ds_status.name for param in d.parameters()} == {"NOT_AVAILABLE"}
        if number % 2:
            loops.train_discriminator(g, d, number)


@pytest.mark.parametrize("setup", [*STAGES, "z0-bf16", "z1-bf16-accum32"])
def test_the_layer_keeps_no_engine_alive(setup):
    def survivors(destroy):
        engine = make_engine(setup)
        backward_on(engine, 0)
        engine.step()
        if hasattr(engine, "optimizer_step"):
            backward_on(engine, 1, inputs=engine)
            update(engine, 0.1)
        kept = engine.module if destroy else None
        if destroy:
            engine.destroy()
        reference = weakref.ref(engine)
        del engine
        debug_clear_module_and_param_names()  # In DeepSpeed 0.19.6 these hold the last model.
        gc.collect()
        return reference() is not None, kept

    with_layer = [survivors(destroy)[0] for destroy in (False, True)]
    dsdecouple.disable()
    assert with_layer == [survivors(destroy)[0] for destroy in (False, True)]
    assert setup != "z0" or with_layer[0] is False


def engines_sharing_a_layer(setup, gas=(1, 1)):
    shared = nn.Linear(5, 5)
    modules = [nn.Sequential(shared, nn.Linear(5, 1)) for _ in gas]
    return [
        deepspeed.initialize(
            model=module, optimizer=models.plain_sgd(module), config=config_for(setup, steps)
        )[0]
        for module, steps in zip(modules, gas, strict=True)
    ]


@pytest.mark.parametrize("setup", ["z0-bf16", "z1", "z2"])
def test_a_parameter_that_two_engines_optimize_is_refused_by_name(setup):
    first, second = engines_sharing_a_layer(setup)
    for engine in (first, second):
        with pytest.raises(dsdecouple.UnsupportedError, match=r"0\.weight"):
            engine.accumulation_boundary()
    loss = first(batch(first, 0).to(first.module[0].weight.dtype)).sum()
    with pytest.raises(dsdecouple.UnsupportedError, match=r"0\.weight"):
        first.backward(loss, inputs=first)
    first.destroy()
    assert second.accumulation_boundary()


def test_plain_optimizers_can_share_a_parameter():
    def loop(modules, optimizers, backward, rows):
        for number in range(4):
            module, optimizer = modules[number % 2], optimizers[number // 2]
            backward(module, module(rows(number)).square().mean(), number)
            optimizer.step()
            for each in optimizers:
                each.zero_grad()
        return {
            str(n): p.detach() for n, p in enumerate(p for module in modules for p in module.parameters())
        }

    torch.manual_seed(0)
    engines = engines_sharing_a_layer("z0")
    assert [engine.optimizer_step() for engine in engines] == [False, False]
    plain = nn.ModuleList([nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 1)) for _ in engines]).to(
        engines[0].device
    )
    plain[1][0] = plain[0][0]
    plain.load_state_dict(nn.ModuleList(engine.module for engine in engines).state_dict())
    actual = loop(
        engines,
        [engine.optimizer for engine in engines],
        lambda engine, loss, number: engine.backward(loss, inputs=engine if number > 1 else None),
        lambda number: batch(engines[0], number),
    )
    expected = loop(
        plain,
        [models.plain_sgd(module) for module in plain],
        lambda _, loss, __: loss.backward(),
        lambda number: models.global_batch(number).to(engines[0].device),
    )
    assert_close(actual, expected, 1e-6)


def test_a_shared_parameter_cannot_have_two_divisors():
    first, _second = engines_sharing_a_layer("z0", gas=(1, 2))
    with pytest.raises(dsdecouple.UnsupportedError, match=r"gradient_accumulation_steps both optimize 0\."):
        first.backward(first(batch(first, 0)).sum(), inputs=first)


def test_two_engines_on_stage_3_share_a_frozen_trunk():
    trunks = []

    def model():
        if len(trunks) % 2 == 0:
            trunks.append(models.Net(outputs=5).requires_grad_(False))
        else:
            trunks.append(trunks[-1])
        return torch.nn.Sequential(models.Net(outputs=5), trunks[-1], models.Net())

    def loop(*engines):
        for number in range(4):
            for engine in engines:
                backward_on(engine, number)
                update(engine, 1.0)

    options = {"model": model, "zero": {"stage3_prefetch_bucket_size": 10_000}}
    check_many(loop, ("z3", options), ("z3", {**options, "seed": 1}))
