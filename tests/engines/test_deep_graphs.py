"""A graph that the layer has walked can be freed, however deep it is."""

import weakref

import pytest
import torch
from torch import nn

from tests.harness.parity import batch, check, update

pytestmark = pytest.mark.ranks(1, timeout=600)


class Unrolled(nn.Module):
    """A recurrence that is deep enough to overflow the stack, in steps much cheaper than a GRU cell's."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(5, 1)

    def forward(self, x):
        state = self.linear(x.to(self.linear.weight.dtype)).double()
        one = torch.ones_like(state)
        for _ in range(100_000):
            state = state * one
        return state.float()


@pytest.mark.parametrize(("setup", "names_inputs"), [("z2", True), ("z2-fp16", False)])
def test_a_deep_graph_is_freed(setup, names_inputs):
    def loop(engine):
        x = batch(engine, 0).clone().requires_grad_()
        output = engine(x)
        engine.backward(output.square().mean(), **({"inputs": engine} if names_inputs else {}))
        first_leaf = weakref.ref(x)
        del x, output  # The loss has gone first, so this frees the graph from its middle.
        assert first_leaf() is None
        update(engine)

    check(loop, setup, model=Unrolled)
