"""What branches cost, and that a model without any pays nothing."""

import weakref

import pytest
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.branches import routes
from tests.harness import models
from tests.harness.parity import assert_identical, backward_on, make_engine, stock, weights_of
from tests.harness.setups import STAGES
from tests.harness.traffic import Traffic

pytestmark = pytest.mark.ranks(2)

WIDTH, DEPTH = 16, 40
LAYER = WIDTH * WIDTH


def traffic_of(work):
    with Traffic() as traffic:
        work()
    return traffic


@pytest.mark.parametrize("setup", [*STAGES, "z1-overlap", "z1-bf16-accum32", "z2-offload"])
@pytest.mark.parametrize("clip", ["clip_grad_norm_", "clip_grad_value_"])
def test_a_model_that_uses_everything_makes_stocks_reductions_and_one_norm(clip, setup):
    with stock():
        engine = make_engine(setup)
        for number in range(4):
            expected = traffic_of(lambda: backward_on(engine, number)).reductions  # noqa: B023
            engine.step()
        engine.destroy()

    def finish():
        engine.accumulation_boundary()
        getattr(engine, clip)(0.1)
        engine.optimizer_step()
        engine.zero_grad()

    engine = make_engine(setup)
    engine.start_phases()
    for number in range(4):
        actual = traffic_of(lambda: backward_on(engine, number)).reductions  # noqa: B023
        afterwards = traffic_of(finish).reductions
    assert len(actual) == len(expected)
    assert len(afterwards) == 1 + (
        setup == "z0" and clip == "clip_grad_norm_"
    )  # There `.grad` is in the open.
    if not setup.startswith(("z0", "z1-bf16")):  # These carry the flags with the gradient.
        assert actual == expected


class Deep(nn.Module):
    """`late` is registered as if its gradient came first."""

    def __init__(self, reentrant=False):
        super().__init__()
        self.first = nn.Linear(5, WIDTH, bias=False)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(DEPTH))
        self.tower = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(DEPTH // 2)))
        self.late = nn.Linear(WIDTH, WIDTH, bias=False)
        self.reentrant = reentrant

    def forward(self, x, route):
        x = self.first(x)
        x = x + self.late(x) if "l" in route else x
        for layer in reversed(self.layers) if "r" in route else self.layers:
            x = x + (checkpoint(layer, x, use_reentrant=True) if self.reentrant else layer(x)).tanh() / 8
        x = x + self.tower(x) if "t" in route else x
        return (x + self.late(x) if "e" in route else x).mean(1, keepdim=True)


def most_whole_gradients(engine, batches):
    """Of the layers, those that this rank holds at once in the memory that autograd gave them."""
    alive, most = weakref.WeakSet(), 0

    def note(grad):
        nonlocal most
        alive.add(grad.untyped_storage())
        most = max(most, len(alive))

    for layer in engine.module.layers:
        layer.weight.register_hook(note)
    routes.train(engine, batches)
    return most


@pytest.mark.parametrize(
    ("batches", "reentrant"),
    [
        *(([[route]] * 3, reentrant) for route in ("", "l", "r") for reentrant in (False, True)),
        ([["t", ""], ["", "t"], [""], ["t"]], False),
        ([["t", ""], ["", "t"], [""], ["t"]], True),
        ([["te"], [""], ["te"], ["l", "e"]], False),
        ([[""], ["l"], [""], ["", "l"]], True),
    ],
)
def test_a_parameter_that_comes_late_or_never_holds_little_back(batches, reentrant):
    engine = make_engine(
        "z2", lambda: Deep(reentrant), models.plain_sgd, zero={"reduce_bucket_size": 2 * LAYER}
    )
    assert most_whole_gradients(engine, batches) <= 5


def test_the_order_is_learned_again_after_a_surprise_and_then_costs_nothing():
    engine = make_engine("z2", Deep, models.plain_sgd, zero={"reduce_bucket_size": 2 * LAYER})
    counts = [
        len(traffic_of(lambda: routes.train(engine, [[route]])).reductions)  # noqa: B023
        for route in ["te", "te", "tl", "tl", "tl", "tl"]
    ]
    assert counts[0] > counts[1] < counts[2]
    assert counts[-1] == counts[1]


@pytest.mark.parametrize("setup", ["z0", "z1", "z2"])
def test_what_every_rank_has_frozen_is_not_reduced(setup):
    engine = make_engine(setup, Deep, models.plain_sgd)
    engine.module.layers.requires_grad_(False)
    before = weights_of(engine)
    *_, last = [traffic_of(lambda: routes.train(engine, [["tl"]])) for _ in range(3)]
    assert sum(size for _, size in last.reductions) < 4 * LAYER * DEPTH * 0.7
    frozen = [name for name in before if name.startswith("layers")]
    assert_identical(*({name: weights[name] for name in frozen} for weights in (weights_of(engine), before)))
