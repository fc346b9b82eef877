"""The `lockstep` opt-in."""

import re
from datetime import timedelta
from unittest import mock

import deepspeed
import pytest
import torch
import torch.distributed as dist
from torch import nn

import dsdecouple
from tests.branches import routes
from tests.branches.routes import Routed, loss_on
from tests.harness.parity import assert_as_stock, backward_on, check, make_engine, update

on_two_ranks = pytest.mark.ranks(2)


def raises(*parts):
    return pytest.raises(dsdecouple.DecoupleError, match=".*".join(map(re.escape, parts)))


@pytest.mark.parametrize(
    ("world", "taken", "parts"),
    [
        (
            2,
            ["a", "b"],
            ["0 gathers experts.a (Linear)", "1 gathers experts.b (Linear)", "Mark experts (Experts)"],
        ),
        (
            2,
            ["v", ""],
            ["0 gathers eyes.vision (Linear)", "1 returns from eyes (Eyes)", "Mark eyes (Eyes) as"],
        ),
        (3, ["a", "a", "ab"], ["0 returns from experts", "2 gathers experts.b", "Mark experts (Experts) as"]),
        (
            2,
            ["", "y"],
            ["heads.x (Linear) in the backward", "heads.y (Linear) in the backward", "Mark heads ("],
        ),
    ],
)
@pytest.mark.parametrize("warm_up", [0, 3])
def test_every_rank_names_the_two_modules_and_their_parent(world, taken, parts, warm_up):
    engine = make_engine("z3", lambda: Routed(leaves=False))
    dsdecouple.enable("lockstep")
    routes.train(engine, [taken[:1]] * warm_up)  # From then on, ZeRO-3 prefetches.
    with raises(*parts):
        routes.train(engine, [taken])


class Listed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(5, 1), nn.Linear(5, 1)])
        self.token = nn.Parameter(torch.ones(5))

    def forward(self, x, route):
        return self.layers["y" in route](x + self.token if "v" in route else x)


@on_two_ranks
@pytest.mark.parametrize(
    ("taken", "part"), [(["", "y"], "gathers layers.1"), (["v", ""], "gradients (token)")]
)
def test_the_parent_is_one_that_has_a_forward(taken, part):
    dsdecouple.enable("lockstep")
    engine = make_engine("z3", lambda: Wrapped(Listed()))
    with raises(
        part.replace("layers", "inner.layers").replace("token", "inner.token"), "Mark inner (Listed)"
    ):
        routes.train(engine, [taken])


class Wrapped(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x, route):
        return self.inner(x, route)


@on_two_ranks
@pytest.mark.parametrize("extra", ["forward", "gather"])
def test_something_that_one_rank_does_alone(extra):
    dsdecouple.enable("lockstep")
    engine = make_engine("z3", Routed)
    loss = loss_on(engine, 0, [""])

    def go_on():
        if dist.get_rank():
            engine.backward(loss)
        elif extra == "forward":
            loss_on(engine, 1, [""])
        else:
            deepspeed.zero.GatheredParameters(engine.module.first.weight).__enter__()

    with raises("starts a forward" if extra == "forward" else "(first.weight)", "make the same forwards"):
        go_on()


@on_two_ranks
def test_a_rank_that_is_left_alone_does_not_wait_for_ever():
    from dsdecouple.engine import lockstep

    dsdecouple.enable("lockstep")
    engine = make_engine("z3", Routed)
    if dist.get_rank() == 0:
        with (
            mock.patch.object(lockstep, "_PATIENCE", timedelta(seconds=1)),
            raises("0 starts a forward", "not"),
        ):
            loss_on(engine, 0, [""])
    dist.barrier()


@on_two_ranks
@pytest.mark.parametrize("reentrant", [None, True, False])
def test_branches_inside_leaf_modules_pass(reentrant):
    dsdecouple.enable("lockstep")
    check(lambda engine: routes.train(engine, routes.APART), "z3", model=lambda: Routed(reentrant, "block"))


@on_two_ranks
def test_a_stock_loop_keeps_its_bits():
    def loop(engine):
        if hasattr(engine, "start_phases"):
            dsdecouple.enable("lockstep")
        for number in range(3):
            backward_on(engine, number)
            engine.step()

    assert_as_stock(loop, "z3")


@on_two_ranks
def test_it_is_on_only_where_it_is_named():
    from dsdecouple.engine import lockstep

    def comparisons():
        with mock.patch.object(lockstep, "_compare", wraps=lockstep._compare) as compare:
            backward_on(engine, 0)
            update(engine)
        return compare.call_count

    engine = make_engine("z3")
    dsdecouple.enable()
    assert comparisons() == 0
    assert not any("Coordinator" in name for name in dsdecouple.status().patches)
    dsdecouple.enable("lockstep")
    assert comparisons() > 0
    assert "lockstep" in dsdecouple.status().opt_ins


class ByName(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(5, 7)
        self.a, self.b = (nn.Linear(7, 1).requires_grad_(False) for _ in range(2))

    def forward(self, x, route):
        return nn.functional.linear(self.first(x), getattr(self, route).weight)


@on_two_ranks
def test_a_weight_that_is_taken_by_name():
    dsdecouple.enable("lockstep")
    check(lambda engine: routes.train(engine, [["a"], ["a"]]), "z3", model=ByName)
    with raises("0 gathers a weight of another module (a.weight)", "(b.weight)", "Mark the whole model"):
        routes.train(make_engine("z3", ByName), [["a", "b"]])


@on_two_ranks
def test_two_models_of_one_architecture():
    dsdecouple.enable("lockstep")
    engines = [make_engine("z3", ByName), make_engine("z3", ByName)]
    with raises("every rank gathers first (Linear), but not of the same model"):
        loss_on(engines[dist.get_rank()], 0, ["a"])
