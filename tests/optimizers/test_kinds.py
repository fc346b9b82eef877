"""Each optimizer is shown what it needs, and gives PyTorch's result."""

import logging
import random
from unittest import mock

import deepspeed
import numpy
import pytest
import torch

import dsdecouple
from dsdecouple.optimizers import owners
from tests.harness import models
from tests.harness.parity import (
    assert_as_stock,
    assert_same_changes,
    backward_on,
    make_engine,
    make_reference,
    update,
    weights_of,
)
from tests.harness.setups import BASIC, config_for
from tests.optimizers import zoo
from tests.optimizers.twins import Twins, Unpadded, kind_of, run, some_parts

pytestmark = pytest.mark.ranks(2)

SETUPS = [
    *BASIC,
    *("z0-fp16", "z2-fp16-growing", "z3-fp16-growing", "z1-bf16-accum32", "z2-autocast16", "z2-aligned"),
    *(
        "z1-offload",
        "z2-bf16-offload",
        "z3-bf16-offload",
        "z3-offload-params",
        "z3-subgroups",
        "z3-persistent",
    ),
]


def logged():
    return mock.patch.object(logging.getLogger("dsdecouple"), "handle")


@pytest.mark.parametrize("setup", ["z0-bf16", "z2", "z3-bf16-subgroups"])
@pytest.mark.parametrize("name", zoo.ZOO)
def test_each_optimizer(name, setup):
    with mock.patch.object(owners, "_BUCKET", 20):
        twins = Twins(setup, zoo.make(name), zoo.tolerance_of(name))
    twins.train(range(6), some_parts).check()
    assert setup == "z0-bf16" or kind_of(twins.engine) == zoo.ZOO[name][0]


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("name", zoo.ONE_OF_EACH)
def test_each_configuration(name, setup):
    Twins(setup, zoo.make(name), scheduler=models.decaying).train(range(5), some_parts).check()


@pytest.mark.parametrize("world", [1, 3])
@pytest.mark.parametrize("setup", ["z1", "z2-roundrobin", "z3"])
@pytest.mark.parametrize("name", [*zoo.ONE_OF_EACH, "Muon and AdamW"])
def test_the_whole_loop_on_other_numbers_of_ranks(name, setup, world):
    engine, reference = (
        make(setup, optimizer=zoo.make(name), gas=2) for make in (make_engine, make_reference)
    )
    start = weights_of(reference)
    for each in (engine, reference):
        for number in range(8):
            backward_on(each, number)
            update(each, 2.0)
    assert_same_changes(engine, reference, start, zoo.tolerance_of(name))


@pytest.mark.parametrize("setup", ["z0-bf16", "z2", "z3"])
@pytest.mark.parametrize("name", zoo.ONE_OF_EACH)
def test_a_stock_loop_keeps_its_bits(name, setup):
    def loop(engine):
        for number in range(3):
            backward_on(engine, number)
            engine.step()
        getattr(engine.basic_optimizer, "eval", lambda: None)()

    assert_as_stock(loop, setup, model=Unpadded, optimizer=zoo.make(name))


@pytest.mark.parametrize("name", ["Adam", "Adafactor"])
def test_a_loop_with_inputs_and_no_phase_call(name):
    engine, reference = (make("z2", optimizer=zoo.make(name)) for make in (make_engine, make_reference))
    start = weights_of(reference)
    for each in (engine, reference):
        for number in range(4):
            backward_on(each, number, inputs=some_parts(each, number))
            each.step()
    assert_same_changes(engine, reference, start, 1e-4)


def test_the_probe_leaves_no_trace():
    engine, hook = make_engine("z2", optimizer=zoo.make("noise")), mock.Mock(return_value=None)
    optimizer = engine.basic_optimizer
    optimizer.register_step_pre_hook(hook)

    def everything():
        settings = [
            {key: group[key] for key in group.keys() - {"params"}} for group in optimizer.param_groups
        ]
        weights = [param.tolist() for param in engine.module.parameters()]
        return (
            torch.get_rng_state().tolist(),
            random.getstate(),
            numpy.random.get_state()[2],
            settings,
            weights,
        )

    before = everything()
    engine.start_phases()
    assert everything() == before
    assert not optimizer.state
    hook.assert_not_called()


def test_the_probe_sees_through_a_warm_up_from_zero():
    def warming(optimizer):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 3)

    Twins("z2", zoo.make("by attribute"), scheduler=warming).train(range(4)).check()


def test_an_optimizer_that_cannot_be_tried_sees_everything():
    class Fussy(zoo.Simple):
        def direction(self, param, momentum, group):
            assert param.shape[0] in (1, 20), "Not one of my sizes"
            return momentum

    def wide():
        return torch.nn.Sequential(torch.nn.Linear(5, 20), torch.nn.Linear(20, 1))

    with logged() as log:
        twins = Twins("z3", lambda model: Fussy(model.parameters()), model=wide)
        twins.train(range(2)).check()
    assert kind_of(twins.engine) == "global"
    messages = [call.args[0].getMessage() for call in log.call_args_list]
    assert len(messages) == (twins.engine.global_rank == 0)
    assert all(
        "'global'" in each and "Not one of my sizes" in each and "564 bytes" in each for each in messages
    )


@pytest.mark.parametrize("setup", ["z2", "z3"])
@pytest.mark.parametrize("has_hook", [False, True])
def test_an_optimizer_that_changes_its_ways_is_stopped(setup, has_hook):
    engine = make_engine(setup, optimizer=zoo.of_groups(zoo.Switching))
    if has_hook:
        engine.basic_optimizer.register_step_post_hook(lambda *_: None)
    run(engine, range(2))
    before = [param.tolist() for param in engine.module.parameters()]
    engine.basic_optimizer.param_groups[0]["normalize"] = True
    with pytest.raises(
        dsdecouple.UnsupportedError, match=r"step\(\) has begun to call norm.*set_optimizer_kind"
    ):
        run(engine, [2])
    assert [param.tolist() for param in engine.module.parameters()] == before


@pytest.mark.parametrize("kind", ["elementwise", "per_tensor", "global"])
@pytest.mark.parametrize("on_class", [False, True])
def test_a_kind_can_be_set(kind, on_class):
    mine = type("Mine", (zoo.Simple,), {})

    def make(model):
        optimizer = mine(model.parameters())
        dsdecouple.set_optimizer_kind(mine if on_class else optimizer, kind)
        return optimizer

    twins = Twins("z3", make).train(range(3))
    twins.check()
    assert kind_of(twins.engine) == kind


def test_a_class_does_not_pass_its_kind_on():
    parent = type("Parent", (zoo.Simple,), {})
    dsdecouple.set_optimizer_kind(parent, "elementwise")
    Twins("z2", zoo.of_groups(type("Child", (zoo.Lamb, parent), {}))).train(range(2)).check()


def test_a_kind_that_cannot_be_set():
    engine = make_engine("z2", optimizer=models.adamw)
    with pytest.raises(ValueError, match="kind must be one of 'elementwise', 'per_tensor', 'global'"):
        dsdecouple.set_optimizer_kind(engine.basic_optimizer, "whole")
    with pytest.raises(TypeError, match="optimizer must be a torch optimizer"):
        dsdecouple.set_optimizer_kind(engine, "global")
    engine.start_phases()
    with pytest.raises(dsdecouple.PhaseOrderError, match="already laid out as 'elementwise'"):
        dsdecouple.set_optimizer_kind(engine.basic_optimizer, "global")


def test_a_gradient_that_zero_has_taken_for_its_own_muon_is_refused():
    engine = make_engine("z2", optimizer=zoo.make("use_muon"))
    with torch.compiler.set_stance("force_eager"):
        backward_on(engine, 0)
    with pytest.raises(dsdecouple.PhaseOrderError, match=r"its own Muon.*start_phases\(\)"):
        engine.accumulation_boundary()


def test_deepspeeds_own_muon_works_on_zero_0():
    settings = {"type": "Muon", "params": {"lr": 0.02, "torch_adam": True}}
    weights = []
    for finish in (lambda engine: engine.step(), update):
        model = models.seeded(models.Net)
        engine, *_ = deepspeed.initialize(model=model, config=config_for("z0", optimizer=settings))
        with torch.compiler.set_stance("force_eager"):
            for number in range(2):
                backward_on(engine, number)
                finish(engine)
        weights.append([param.tolist() for param in model.parameters()])
    assert weights[0] == weights[1] != [param.tolist() for param in models.seeded(models.Net).parameters()]


def test_an_exception_on_one_owner_raises_on_every_rank():
    def failing(model):
        model.last.bias.is_cursed = True
        optimizer = Cursed(model.parameters())
        dsdecouple.set_optimizer_kind(optimizer, "per_tensor")
        return optimizer

    class Cursed(zoo.Simple):
        def direction(self, param, momentum, group):
            if hasattr(param, "is_cursed"):
                raise RuntimeError("not positive definite")
            return momentum

    engine = make_engine("z3", optimizer=failing)
    with pytest.raises(RuntimeError, match="not positive definite"):
        run(engine, [0])
    with pytest.raises(dsdecouple.PhaseOrderError, match="Load a checkpoint"):
        run(engine, [1])


@pytest.mark.parametrize("name", ["Adafactor", "Prodigy"])
def test_a_dynamic_loss_scale_follows_the_updates(name):
    engine = make_engine("z2-fp16-growing", optimizer=zoo.make(name))
    run(engine, range(3))
    grown = engine.optimizer.loss_scale
    reference = make_engine("z2-fp16-growing")
    run(reference, range(3))
    assert grown == reference.optimizer.loss_scale > 32
    assert (engine.global_steps, engine.skipped_steps, engine.was_step_applied()) == (3, 0, True)


@pytest.mark.parametrize("name", ["Adam", "Adafactor", "Prodigy"])
@pytest.mark.parametrize("setup", ["z0-bf16", "z3"])
@pytest.mark.filterwarnings("ignore:Without dsdecouple")
def test_the_state_outlasts_switching_the_layer_off(name, setup):
    twins = Twins(setup, zoo.make(name)).train(range(3), some_parts)
    dsdecouple.disable()
    dsdecouple.enable("engine")
    twins.train(range(3, 6), some_parts).check()
