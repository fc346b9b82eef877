"""Custom autograd functions under `inputs=`: those that hide a graph run, and the others are pruned."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.distributed.nn.functional import all_reduce
from torch.utils.checkpoint import checkpoint

from tests.harness.parity import batch, check, check_many, make_engine, update
from tests.harness.reference import Reference

pytestmark = pytest.mark.ranks(2)


def extension_function(calls):
    """As the wrapper of a compiled kernel is written."""
    extension = SimpleNamespace(forward=lambda x: 2 * x, backward=lambda grad: calls.append(1) or 2 * grad)

    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(_context, x):
            return extension.forward(x)

        @staticmethod
        def backward(_context, grad):
            return extension.backward(grad)

    return Doubled.apply


class TwoLayers(nn.Module):
    def __init__(self, through):
        super().__init__()
        self.first, self.last, self.through = nn.Linear(5, 5), nn.Linear(5, 1), through

    def forward(self, x):
        return self.last(self.through(self.first, x.clone().requires_grad_()).tanh())


@pytest.mark.parametrize("setup", ["z0", "z2", "z3"])
def test_a_call_of_an_extensions_backward_is_no_checkpoint(setup):
    calls = []
    doubled = extension_function(calls)
    engine = make_engine(setup, model=lambda: TwoLayers(lambda layer, x: doubled(layer(x))))
    loss = engine(batch(engine, 0)).square().mean()
    engine.backward(loss, inputs=engine.module.last)
    assert calls == []
    with pytest.raises(RuntimeError, match="a second time"):  # The graph has not been retained.
        engine.backward(loss, inputs=engine.module.last)


class Sine(torch.autograd.Function):
    """It holds code, but no way to a parameter."""

    @staticmethod
    def forward(context, x):
        context.derivative, context.grid = torch.cos, lambda size: x.numel() // size
        context.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(context, grad):
        return grad * context.derivative(*context.saved_tensors)


def with_an_unassigned_variable(bound=None):
    if bound is not None:
        limit = float(bound)
    return function_of(
        lambda _, x: 2 * x, lambda _, grad: 2 * grad if bound is None else grad.clamp(max=limit)
    )


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.unused = nn.Linear(5, 1), nn.Linear(5, 1)

    def forward(self, x):
        return self.main(x)


@pytest.mark.parametrize("function", ["holding code", "unassigned", "collective"])
def test_a_graph_that_is_used_up_is_not_entered(function):
    function = {
        "holding code": Sine.apply,
        "unassigned": with_an_unassigned_variable().apply,
        "collective": lambda x: x + 0 * all_reduce(x.sum()),
    }[function]

    def loop(generator, critic):
        for number in range(2):
            fake = function(generator(batch(critic, number)))
            generator.backward(fake.square().mean(), inputs=generator)
            update(generator)
            critic.backward(critic(fake).square().mean(), inputs=critic)
            update(critic)

    check_many(loop, ("z0", {"model": lambda: nn.Linear(5, 5)}), ("z2", {"model": Critic}))


def test_it_may_be_inside_a_non_reentrant_checkpoint_on_zero3():
    def loop(engine):
        for number in range(2):
            y = checkpoint(lambda x: Sine.apply(engine(x)), batch(engine, number), use_reentrant=False)
            engine.backward(y.square().mean())
            update(engine)

    check(loop, "z3")


def recompute(layer, x, grad):
    with torch.enable_grad():
        layer(x := x.detach().requires_grad_()).backward(grad)
    return x.grad


def function_of(forward, backward):
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Mine", (torch.autograd.Function,), methods)


def through_a_helper(layer, x):
    def forward(context, x):
        context.layer, context.x = layer, x
        return layer(x)

    return function_of(forward, lambda context, grad: recompute(context.layer, context.x, grad)).apply(x)


def through_a_closure(layer, x):
    return function_of(lambda _, x: layer(x), lambda _, grad: recompute(layer, x, grad)).apply(x)


def through_an_object(layer, x):
    box = SimpleNamespace(layer=layer)
    return function_of(lambda _, x: layer(x), lambda _, grad: recompute(box.layer, x, grad)).apply(x)


class Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(context, jobs, x):
        context.jobs, context.x = jobs, x
        return jobs[0].run(x)

    @staticmethod
    def backward(context, grad):
        return None, recompute(context.jobs[0].run, context.x, grad)


def through_a_job(layer, x):
    return Recomputed.apply([SimpleNamespace(run=partial(lambda scale, x: scale * layer(x), 1))], x)


def through_a_kept_graph(layer, x):
    def forward(context, x):
        with torch.enable_grad():
            context.output = layer(x.detach())
        return context.output.detach()

    return function_of(forward, lambda context, grad: context.output.backward(grad)).apply(x)


def beside_a_plain_use(through):
    return lambda layer, x: through(layer, x) + layer(x.detach().flip(1))


@pytest.mark.parametrize("setup", ["z0", "z2"])
@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("name", ["a_helper", "a_closure", "an_object", "a_job", "a_kept_graph"])
def test_parameters_that_a_function_hides_get_their_gradient(name, is_shared, setup):
    def loop(engine):
        through = (
            (lambda layer, x: layer(x)) if isinstance(engine, Reference) else globals()[f"through_{name}"]
        )
        engine.module.through = beside_a_plain_use(through) if is_shared else through
        for number in range(2):
            engine.backward(engine(batch(engine, number)).square().mean(), inputs=engine)
            update(engine)

    check(loop, setup, model=lambda: TwoLayers(None))
