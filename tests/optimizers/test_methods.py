"""An optimizer that writes weights outside `step()` reaches the model."""

import contextlib

import pytest
import schedulefree
import torch
import torch.distributed as dist

import dsdecouple
from tests.harness import models
from tests.harness.parity import (
    assert_identical,
    assert_same_changes,
    backward_on,
    make_engine,
    make_reference,
    weights_of,
)
from tests.harness.traffic import Traffic
from tests.optimizers import zoo
from tests.optimizers.twins import Twins, run, some_parts

pytestmark = pytest.mark.ranks(2)
SETUPS = [
    "z0",
    "z0-bf16",
    "z1-bf16-accum32",
    "z2-fp16",
    "z2-offload",
    "z3",
    "z3-bf16-persistent",
    "z3-offload-params",
]


def of_kind(kind, make):
    def declared(model):
        optimizer = make(model)
        dsdecouple.set_optimizer_kind(optimizer, kind)
        return optimizer

    return declared


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("kind", ["elementwise", "per_tensor", "global"])
def test_train_and_eval(kind, setup):
    twins = Twins(setup, of_kind(kind, zoo.of_groups(schedulefree.AdamWScheduleFree, lr=0.05)))
    for numbers in ([0], [1, 2], [3]):
        twins.engine.optimizer.train()
        twins.reference.optimizer.train()
        twins.train(numbers, some_parts).check()
        with torch.no_grad():
            twins.engine(torch.ones(1, 5, device=twins.engine.device))
        for optimizer in twins.optimizers:
            optimizer.eval()
        twins.check()


@pytest.mark.parametrize("kind", ["elementwise", "per_tensor", "global"])
def test_a_call_with_nothing_to_do_costs_nothing(kind):
    engine = make_engine("z3-bf16", optimizer=of_kind(kind, zoo.schedule_free))
    run(engine, [0])
    with Traffic() as traffic:
        engine.basic_optimizer.train()
    assert (traffic.collectives, traffic.largest_result) == ([], 0)


class Averaging(zoo.Simple):
    def step(self, closure=None):
        super().step()
        for param in (param for param in self.trained() if param.grad is not None):
            self.state[param]["average"] = (param.data + self.state[param].get("average", param.data)) / 2

    def trained(self):
        return [
            param
            for group in self.param_groups
            for param in group["params"]
            if "momentum" in self.state[param]
        ]

    def swap(self):
        for param in self.trained():
            param.data, self.state[param]["average"] = self.state[param]["average"], param.data

    @contextlib.contextmanager
    def averaged(self):
        kept = [param.data.clone() for param in self.trained()]
        for param in self.trained():
            param.data.copy_(self.state[param]["average"])
        yield
        for param, values in zip(self.trained(), kept, strict=True):
            param.data.copy_(values)

    def rates(self):
        return [group["lr"] for group in self.param_groups for _ in group["params"][:1]]

    def normalize(self):
        for param in self.trained():
            param.data.div_(param.norm())


@pytest.mark.parametrize("setup", ["z0-bf16", "z2-bf16", "z3"])
@pytest.mark.parametrize("kind", ["elementwise", "per_tensor", "global"])
def test_any_other_method(kind, setup):
    twins = Twins(setup, of_kind(kind, zoo.of_groups(Averaging)))
    twins.train(range(3), some_parts if setup == "z3" else lambda *_: None)
    for optimizer in twins.optimizers:
        optimizer.swap()
    twins.check()
    twins.train([3]).check()
    if dist.get_rank() == 0:
        assert twins.optimizers[0].rates() == [0.05, 0.05]


@pytest.mark.parametrize("kind", ["elementwise", "global"])
def test_a_method_that_makes_a_block(kind):
    twins = Twins("z3-bf16", of_kind(kind, zoo.of_groups(Averaging))).train(range(3))
    with twins.optimizers[0].averaged(), twins.optimizers[1].averaged():
        twins.check()
    twins.check()


def test_a_method_that_needs_more_than_the_step_is_refused():
    twins = Twins("z2", zoo.of_groups(Averaging)).train(range(2))
    with pytest.raises(dsdecouple.UnsupportedError, match=r"normalize\(\) calls norm.*set_optimizer_kind"):
        twins.optimizers[0].normalize()
    twins.train([2]).check()


def test_a_result_that_no_rank_has_whole_is_refused():
    class Telling(zoo.Lamb):
        def momentum_norm(self):
            return sum(self.state[p]["momentum"].norm() for g in self.param_groups for p in g["params"])

        def halve(self):
            for param in (p for group in self.param_groups for p in group["params"] if p.requires_grad):
                param.data.mul_(0.5)
            return self

    twins = Twins("z2", zoo.of_groups(Telling)).train(range(2))
    with pytest.raises(dsdecouple.UnsupportedError, match=r"momentum_norm\(\) returns.*'global'"):
        twins.optimizers[0].momentum_norm()
    for optimizer in twins.optimizers:
        assert optimizer.halve() is optimizer
    twins.train([2]).check()


class Sam(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})
        self.base = torch.optim.SGD(self.param_groups, lr=0.05, momentum=0.5)
        self.param_groups = self.base.param_groups

    @torch.no_grad()
    def first_step(self):
        params = [param for group in self.param_groups for param in group["params"] if param.grad is not None]
        norm = torch.nn.utils.get_total_norm([param.grad for param in params])
        for param in params:
            self.state[param]["before"] = param.data.clone()
            param.add_(param.grad * 0.3 / norm)
        self.zero_grad()

    @torch.no_grad()
    def second_step(self):
        for param in (
            param for group in self.param_groups for param in group["params"] if param.grad is not None
        ):
            param.data = self.state[param]["before"]
        self.base.step()
        self.zero_grad()

    def step(self, closure=None):
        assert closure is not None, "SAM needs a closure"


@pytest.mark.parametrize("setup", ["z1", "z3"])
def test_methods_that_read_the_gradient(setup):
    engine, reference = (make(setup, optimizer=zoo.of_groups(Sam)) for make in (make_engine, make_reference))
    start = weights_of(reference)
    for each in (engine, reference):
        each.start_phases()
        for number in range(2):
            backward_on(each, number)
            each.optimizer.first_step()
            backward_on(each, number)
            each.optimizer.second_step()
    assert_same_changes(engine, reference, start, 1e-5)


def test_they_are_refused_under_a_loss_scale():
    engine = make_engine("z2-fp16", optimizer=lambda model: Sam(models.groups_of(model)))
    engine.start_phases()
    backward_on(engine, 0)
    with pytest.raises(dsdecouple.UnsupportedError, match=r"first_step\(\) reads gradients.*bf16"):
        engine.optimizer.first_step()


class SamIfAsked(Sam):
    def step(self, closure=None):
        if closure is None:
            self.base.step()
        else:
            self.first_step()
            with torch.enable_grad():
                closure()
            self.second_step()


class Polyak(zoo.Simple):
    def step(self, closure=None):
        self.loss = 1.0 if closure is None else float(closure())
        super().step()

    def direction(self, param, momentum, group):
        return momentum * self.loss


@pytest.mark.parametrize("setup", ["z0", "z3"])
@pytest.mark.parametrize("kind", [SamIfAsked, Polyak])
def test_an_optimizer_that_depends_on_its_closure_is_refused(kind, setup):
    engine = make_engine(setup, optimizer=zoo.of_groups(kind))
    engine.start_phases()
    before = weights_of(engine)
    with pytest.raises(dsdecouple.UnsupportedError, match=rf"{kind.__name__}.step\(\) .*closure"):
        engine.optimizer.step(lambda: backward_on(engine, 0))
    assert_identical(weights_of(engine), before)


@pytest.mark.parametrize("setup", ["z0", "z3"])
@pytest.mark.parametrize("name", [*zoo.ONE_OF_EACH, "noise", "collectives"])
def test_any_other_takes_a_closure(name, setup):
    engine, twin = (make_engine(setup, optimizer=zoo.make(name)) for _ in range(2))
    for each in (engine, twin):
        each.start_phases()
    torch.manual_seed(0)
    engine.optimizer.step(lambda: backward_on(engine, 0))
    torch.manual_seed(0)
    backward_on(twin, 0)
    twin.optimizer.step()
    assert_identical(weights_of(engine), weights_of(twin))
