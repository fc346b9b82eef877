"""Ranks that use different parameters. On ZeRO-3 the branches are inside leaf modules."""

from functools import partial

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_grad
from torch import nn

import dsdecouple
from tests.branches import routes
from tests.branches.routes import APART, Routed, loss_on
from tests.harness import models
from tests.harness.parity import assert_close, check, check_many, make_engine, make_reference, update
from tests.harness.reference import Reference
from tests.harness.setups import STAGES

on_two_ranks = pytest.mark.ranks(2)
STREAMING = ["z1-overlap", "z2", "z2-offload"]


def apart(engine):
    return routes.train(engine, APART)


@pytest.mark.parametrize(
    ("world", "setup", "gas"),
    [
        *((world, setup, gas) for setup in STAGES for world, gas in ((2, 1), (3, 2))),
        (3, "z1-overlap", 1),
        (3, "z2-overlap", 1),
        *(
            (2, setup, 2)
            for setup in (
                *("z0-bf16", "z1-bf16-accum32", "z2-bf16", "z2-bf16-accum32", "z3-bf16", "z2-fp16-growing"),
                *("z1-fp16-accum32", "z1-fp16-accum32-overlap", "z1-overlap", "z1-offload-overlap"),
                *("z2-offload", "z2-bf16-accum32-offload", "z3-offload", "z2-autocast"),
                *("z2-scattered-overlap", "z2-allreduce", "z2-roundrobin", "z3-allreduce", "z3-persistent"),
            )
        ),
    ],
)
def test_in_any_micro_batch_and_any_order(world, setup, gas):
    check(apart, setup, model=Routed, gas=gas)


@on_two_ranks
@pytest.mark.parametrize("setup", [*STAGES, "z1-overlap", "z2-offload"])
@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("around", ["expert", "block"])
def test_with_activation_checkpoints(around, reentrant, setup):
    check(apart, setup, model=partial(Routed, reentrant, around), gas=1 + reentrant)


@on_two_ranks
@pytest.mark.parametrize("setup", STAGES)
def test_with_inputs(setup):
    def loop(engine):
        module = engine.module
        parts = iter([[module.experts, module.eyes], None, [module.heads.y, module.first]] * len(APART))
        return routes.train(engine, APART, lambda loss: engine.backward(loss, inputs=next(parts)))

    check(loop, setup, model=Routed, gas=2)


@on_two_ranks
@pytest.mark.parametrize("setup", ["z1-overlap", "z2", "z3"])
@pytest.mark.parametrize("way", ["engine", "module", "inputs"])
def test_with_a_backward_that_torch_starts(way, setup):
    def loop(engine):
        module = engine.module
        engine.start_phases()
        for number, taken in enumerate(APART):
            loss = loss_on(engine, number, taken, module if way == "module" and setup != "z3" else None)
            loss.backward(inputs=[module.first.bias, module.experts.b.bias] if way == "inputs" else None)
            dist.all_reduce(loss.detach())  # It must not meet a reduction that another rank still owes.
            update(engine)

    check(loop, setup, model=Routed)


@on_two_ranks
@pytest.mark.parametrize(("setup", "block"), [("z1-overlap", "no_sync"), ("z2", "coalesce_grad_reduction")])
def test_with_reductions_put_off(setup, block):
    def loop(engine):
        engine.start_phases()
        for number in range(0, len(APART), 2):
            with getattr(engine, block, engine.keep_gathered)():
                engine.backward(loss_on(engine, number, APART[number]))
            engine.backward(loss_on(engine, number + 1, APART[number + 1]))
            update(engine)

    check(loop, setup, model=Routed)


# The first backward teaches an order. In the second, one rank has experts that come after their turn.
SURPRISE = [["ab"], ["bca", "ab"]]


def by_value(engine):
    engine.clip_grad_value_(0.02)


def edit_whole(engine):
    with engine.gathered_grads(engine.module.experts):
        engine.module.experts.b.weight.grad[0] = 0.5


def through_accessor(engine):
    param = engine.module.experts.b.weight
    return param.grad.clone() if isinstance(engine, Reference) else safe_get_full_grad(param)


LOOKS = {
    "nothing": lambda engine: None,
    "get": routes.gradients,
    "norms": lambda engine: engine.grad_norms(),
    "scale": lambda engine: engine.scale_grads_(-2),
    "scale a part": lambda engine: engine.scale_grads_(3, params=engine.module.experts.b),
    "value": by_value,
    "gathered": edit_whole,
    "accessor": through_accessor,
    "drop": lambda engine: engine.module.experts.zero_grad(),
    "zero": lambda engine: engine.module.experts.zero_grad(set_to_none=False),
}


@on_two_ranks
@pytest.mark.parametrize("setup", ["z1-overlap", "z2"])
@pytest.mark.parametrize("look", LOOKS)
def test_a_late_gradient_is_in_every_read_and_edit(look, setup):
    def loop(engine):
        routes.train(engine, SURPRISE[:1])
        engine.backward(loss_on(engine, 1, SURPRISE[1]))
        if not isinstance(engine, Reference):
            held = [None] * 2
            dist.all_gather_object(
                held, bool(dsdecouple.state.registry.controller_of(engine).store.reduction.late)
            )
            assert any(held)
        seen = LOOKS[look](engine)
        engine.optimizer_step()
        return seen

    check(loop, setup, model=partial(Routed, True))


@on_two_ranks
def test_an_overflow_in_a_late_gradient_skips_the_update():
    engine = make_engine("z2-fp16-growing", partial(Routed, True))
    routes.train(engine, SURPRISE[:1])
    scale = engine.optimizer.loss_scale
    engine.module.experts.b.weight.register_hook(lambda grad: grad / dist.get_rank())
    engine.backward(loss_on(engine, 1, SURPRISE[1]))
    assert not update(engine)[1]
    assert engine.optimizer.loss_scale < scale


@on_two_ranks
def test_a_clip_by_value_gets_a_gradient_that_comes_twice_for_the_first_time():
    options = {"model": partial(Routed, True), "optimizer": models.plain_sgd}
    engine, reference = make_engine("z2", **options), make_reference("z2", **options)
    for each in (engine, reference):
        each.module.heads.forward = lambda x, heads=each.module.heads: [heads.x(x) + heads.y(x)]
        routes.train(each, [["vabc"]] * 2, between=by_value)
    seen = [
        routes.train(
            each, [["vabc", "vbabc"]], between=lambda engine: by_value(engine) or routes.gradients(engine)
        )
        for each in (engine, reference)
    ]
    assert_close(*seen, 1e-5)


@on_two_ranks
@pytest.mark.parametrize("setup", STAGES)
def test_adapters_that_each_rank_freezes_for_itself(setup):
    def loop(engine):
        def forward(x, route):
            if not isinstance(engine, Reference):
                engine.module.experts.b.requires_grad_("b" in route)
            return engine(x, route)

        engine.start_phases()
        for number, taken in enumerate([["a", "b"], ["a"], ["a"], ["ab", "a"], ["b"], ["a", "b"]]):
            engine.backward(loss_on(engine, number, taken, forward))
            update(engine)
        engine.module.requires_grad_(True)

    check(loop, setup, model=Routed)


def with_frozen_experts():
    model = Routed()
    model.experts.requires_grad_(False)
    return model


@on_two_ranks
@pytest.mark.parametrize("gas", [1, 2])
@pytest.mark.parametrize("setup", ["z0", "z0-autocast16"])
@pytest.mark.parametrize("first", [["a", "b"], ["", "b"], ["a"]], ids="-".join)
def test_adapters_that_were_frozen_at_the_start(first, setup, gas):
    def loop(engine):
        def forward(x, route):
            for name in "ab":
                is_on = name in route or isinstance(engine, Reference)
                getattr(engine.module.experts, name).requires_grad_(is_on)
            return engine(x, route)

        engine.start_phases()
        for number, taken in enumerate([[""], [""], first, [""], ["b", "a"], ["a"], [""], ["", "b"]]):
            engine.backward(loss_on(engine, number, taken, forward))
            update(engine)

    check(loop, setup, model=with_frozen_experts, gas=gas)


@on_two_ranks
@pytest.mark.parametrize("setup", ["z0", "z1", "z2"])
def test_a_rank_that_has_frozen_everything(setup):
    def loop(engine):
        def forward(x, route):
            if isinstance(engine, Reference):
                return engine(x, route) if route else engine(x, route).detach()
            engine.module.requires_grad_(bool(route))
            return engine(x.clone().requires_grad_(), route)  # As enable_input_require_grads() does.

        engine.start_phases()
        for number, taken in enumerate([["a"], ["a", ""], ["", "b"], ["b"]]):
            engine.backward(loss_on(engine, number, taken, forward))
            update(engine)

    check(loop, setup, model=Routed)


class Chained(Routed):
    def forward(self, x, route):
        return super().forward(x, route) * x


@on_two_ranks
@pytest.mark.parametrize("way", ["engine", "inputs", "dsdecouple", "torch"])
@pytest.mark.parametrize(
    "setups", [("z2", "z2"), ("z1-overlap", "z2"), ("z1", "z2"), ("z3", "z2")], ids="-".join
)
def test_two_engines_in_one_backward(setups, way):
    def loop(first, second):
        first.start_phases()
        second.start_phases()
        for number, taken in enumerate(APART):
            loss = loss_on(first, number, taken, lambda x, route: second(first(x, route), route[::-1]))
            if way == "torch" or isinstance(first, Reference):
                loss.backward()
            elif way == "dsdecouple":
                dsdecouple.backward(loss)
            else:
                second.backward(loss, inputs=[first, second] if way == "inputs" else None)
            update(first)
            update(second)

    check_many(loop, (setups[0], {"model": Chained}), (setups[1], {"model": Routed, "seed": 1}))


class Tiled(nn.Module):
    """As DeepSpeed's tiled layers, whose backward delivers a gradient in parts."""

    def __init__(self):
        super().__init__()
        self.first, self.tiled, self.last = nn.Linear(5, 7), nn.Linear(7, 7), nn.Linear(7, 1)

    def forward(self, x, route):
        x = self.first(x)[None]
        if "a" in route:
            tiles = deepspeed.runtime.sequence_parallel.ulysses_sp.TiledMLP
            x = tiles.apply(lambda layer, x: layer(x), self.tiled, x, 2, list(self.tiled.parameters()))
        return self.last(x[0].tanh())


@on_two_ranks
@pytest.mark.parametrize("setup", STREAMING)
def test_a_tiled_layer(setup):
    import deepspeed.runtime.sequence_parallel.ulysses_sp  # noqa: F401

    check(apart, setup, model=Tiled)


class Double(torch.autograd.Function):
    """Like any custom function, it is given zeros in place of no gradient."""

    @staticmethod
    def forward(_context, x, weight):
        return x * 2 + weight

    @staticmethod
    def backward(_context, grad):
        return grad * 2, grad.sum(0)


class Fusion(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(5, 1)

    def forward(self, text, *, image, route):
        return self.mix(text + image if "v" in route else text), text.detach().sum()


class AlwaysLooks(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.stem, self.tower, self.fusion = nn.Linear(5, 5), nn.Linear(5, 5), Fusion()
        self.shift, self.reentrant = nn.Parameter(torch.ones(5)), reentrant
        routes.set_z3_leaf_modules(self, [Fusion])

    def forward(self, x, route):
        image = Double.apply(self.stem(x), self.shift)
        image = routes.checkpoint(self.tower, image, use_reentrant=self.reentrant)
        output, statistic = self.fusion(x, image=image, route=route)
        assert not statistic.requires_grad
        return output


@on_two_ranks
@pytest.mark.parametrize("reentrant", [True, False])
def test_a_leaf_module_that_ignores_an_input(reentrant):
    def loop(engine):
        return routes.train(engine, [[""], ["v", ""], [""], ["", "v"], ["v"], [""]], between=routes.gradients)

    check(loop, "z3", model=partial(AlwaysLooks, reentrant))


@on_two_ranks
@pytest.mark.parametrize("setup", ["z3", "z3-persistent"])
def test_a_whole_model_as_a_leaf(setup):
    def whole():
        model = Routed(leaves=False)
        routes.set_z3_leaf_modules(model, [Routed])
        return model

    check(apart, setup, model=whole)


class TwoScales(nn.Module):
    def __init__(self, has_leaf):
        super().__init__()
        self.a, self.b = nn.Parameter(torch.rand(5)), nn.Parameter(torch.rand(5))
        self.stem, self.leaf = nn.Linear(5, 5), nn.Sequential(nn.Linear(5, 5))
        if has_leaf:
            routes.set_z3_leaf_modules(self, [nn.Sequential])

    def forward(self, x, route):
        inner, outer = (self.a, self.b) if route == "ab" else (self.b, self.a)
        return self.leaf(self.stem(x * inner)) * outer


def in_swapped_orders(engine):
    return routes.train(engine, [["ab", "ba"], ["ba", "ab"]])


@on_two_ranks
@pytest.mark.parametrize("has_leaf", [True, False])
def test_gradients_may_come_in_another_order_within_a_zero3_bucket(has_leaf):
    model = partial(TwoScales, has_leaf)
    check(in_swapped_orders, "z3", model=model, zero={"reduce_bucket_size": 1000})


@on_two_ranks
@pytest.mark.parametrize("has_leaf", [True, False])
@pytest.mark.parametrize("zero", [{}, {"reduce_bucket_size": 1000, "reduce_scatter": False}])
def test_gradients_that_zero3_reduces_against_each_other_raise(zero, has_leaf):
    engine = make_engine("z3", model=partial(TwoScales, has_leaf), zero=zero)
    with pytest.raises(dsdecouple.DecoupleError, match="different order"):
        in_swapped_orders(engine)
    assert engine.global_steps == 0


@on_two_ranks
def test_the_hook_of_an_unused_parameter_in_a_leaf_is_not_called():
    def loop(engine):
        engine.module.experts.b.bias.register_hook(lambda grad: grad * 0.5)
        routes.train(engine, [["ab"], ["a"], ["b", ""]])

    check(loop, "z3", model=Routed)


class StatisticFirst(routes.Experts):
    def forward(self, x, route):
        return x.detach().mean(), super().forward(x, route)


@on_two_ranks
def test_a_leaf_module_that_returns_a_statistic_first():
    def model():
        routed = Routed()
        routed.experts.__class__ = StatisticFirst
        routed.around = lambda _, x: x + take(*routed.experts(routed.before_experts(x), routed.route))
        routed.register_forward_pre_hook(lambda module, args: setattr(module, "route", args[1]))
        return routed

    def take(statistic, result):
        assert not statistic.requires_grad
        return result

    check(apart, "z3", model=model)
