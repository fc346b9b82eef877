"""Custom autograd functions under `inputs=`: those that hide a graph run, and the others are pruned."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from tests.harness.parity import batch, check, make_engine, update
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


def test_beside_an_unused_parameter_it_is_tried_only_once():
    calls = []
    doubled = extension_function(calls)
    engine = make_engine("z2", model=lambda: TwoLayers(lambda _layer, x: doubled(x)))
    for number in range(3):
        engine.backward(engine(batch(engine, number)).mean(), inputs=engine)
    assert calls == [1]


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


def through_a_kept_graph(layer, x):
    def forward(context, x):
        with torch.enable_grad():
            context.output = layer(x.detach())
        return context.output.detach()

    return function_of(forward, lambda context, grad: context.output.backward(grad)).apply(x)


def beside_a_plain_use(through):
    return lambda layer, x: through(layer, x) + layer(x.detach().flip(1))


@pytest.mark.parametrize("setup", ["z0", "z2"])
@pytest.mark.parametrize(
    ("name", "is_shared"),
    [
        ("through_an_object", False),
        *(
            (name, is_shared)
            for name in ("through_a_helper", "through_a_closure", "through_a_kept_graph")
            for is_shared in (False, True)
        ),
    ],
)
def test_parameters_that_a_function_hides_get_their_gradient(name, is_shared, setup):
    def loop(engine):
        through = (lambda layer, x: layer(x)) if isinstance(engine, Reference) else globals()[name]
        engine.module.through = beside_a_plain_use(through) if is_shared else through
        for number in range(2):
            engine.backward(engine(batch(engine, number)).square().mean(), inputs=engine)
            update(engine)

    check(loop, setup, model=lambda: TwoLayers(None))
