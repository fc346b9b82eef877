"""A graph that the layer has walked can be freed, however deep it is."""

import weakref

import pytest
from torch import nn

from tests.harness.parity import batch, check, update

pytestmark = pytest.mark.ranks(1, timeout=120)


class Unrolled(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(5, 2)

    def forward(self, x):
        x, state = x.to(self.cell.weight_ih.dtype), None
        for _ in range(16_000):
            state = self.cell(x, state)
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
