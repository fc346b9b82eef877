"""Random sequences of calls, on real ranks, against plain PyTorch. `make soak` runs many more.

Every rank runs the same seeded state machine. A failure on one rank is made a failure on all, so that
they go on to shrink it together.
"""

import contextlib
import math
import os
from functools import partial

import pytest
import torch
import torch.distributed as dist
from deepspeed.utils import set_z3_leaf_modules
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test
from torch import nn

import dsdecouple
from dsdecouple.state import registry
from tests.branches import routes
from tests.harness import models
from tests.harness.parity import assert_close, make_engine, make_reference, weights_of
from tests.harness.setups import EVERY, device, tolerance_of
from tests.optimizers import zoo

SOAK = int(os.environ.get("SOAK_EXAMPLES", "0"))
SEED = int(os.environ.get("SOAK_SEED", "0"))
QUICK = ["z0", "z1", "z2", "z3", "z1-overlap", "z2-offload", "z3-offload", "z2-fp16-growing"]


class PerTensor(zoo.Simple):
    """It is smooth, so that gradients that cancel do not magnify their rounding."""

    def direction(self, param, momentum, group):
        return momentum / (1 + momentum.norm())


class AcrossTensors(zoo.Simple):
    def step(self, closure=None):
        weights = [param for group in self.param_groups for param in group["params"] if param.requires_grad]
        self.size = torch.nn.utils.get_total_norm(weights).item()
        super().step()

    def direction(self, param, momentum, group):
        return momentum * 3 / self.size


class WithCounts(zoo.Simple):
    def direction(self, param, momentum, group):
        self.state[param]["step"] = self.state[param].get("step", 0) + 1
        return momentum / self.state[param]["step"]


OPTIMIZERS = [models.sgd, models.sgd, *map(zoo.of_groups, (WithCounts, PerTensor, AcrossTensors))]
parts = st.sampled_from([None, None, "first", "tied", "last", "experts"])
names = st.sampled_from(["first.weight", "middle.weight", "tied.bias", "last.bias", "experts.b.weight"])
weights = names | st.just("frozen.weight")
# They assign what every precision holds exactly, since an edit starts from the rounded weight.
WEIGHT_EDITS = {
    "a row": lambda param: param.data[0].fill_(0.125),
    "an index": lambda param: param.index_fill_(-1, torch.tensor([0], device=param.device), -0.25),
    "new data": lambda param: setattr(param, "data", torch.full_like(param, 0.0625)),
}
GRAD_EDITS = {
    "a row": lambda param: param.grad[0].fill_(0.25),
    "a factor": lambda param: param.grad.mul_(-0.5),
    "a flip": lambda param: setattr(param, "grad", param.grad.flip(0)),
    "a new one": lambda param: setattr(param, "grad", torch.full_like(param, 0.125)),
    "None": lambda param: setattr(param, "grad", None),
}
# Of experts, for each rank.
choices = st.lists(st.text("abc", max_size=3), min_size=1, max_size=3)


class Branching(nn.Module):
    """The usual model, with experts of each rank's choice before its last layer."""

    def __init__(self, reentrant):
        super().__init__()
        for name, layer in models.Net().named_children():
            self.add_module(name, layer)
        self.experts = routes.Experts(routes.runner(reentrant))
        set_z3_leaf_modules(self, [routes.Experts])

    def forward(self, x, route):
        x = self.first(x.to(next(self.parameters()).dtype)).tanh()
        x = x + self.frozen(self.middle(x).tanh())
        return self.last(x + self.tied(x).tanh() + self.experts(x, route) / 2).float()


def part_of(engine, name):
    return None if name is None else engine.module.get_submodule(name)


class Loop(RuleBasedStateMachine):
    setup = None

    @initialize(
        gas=st.integers(1, 3),
        optimizer=st.sampled_from(OPTIMIZERS),
        reentrant=st.sampled_from([None, True, False]),
    )
    def start(self, gas, optimizer, reentrant):
        options = {"gas": gas, "optimizer": optimizer, "scheduler": models.decaying, "gradient_clipping": 0.6}
        if "growing" in self.setup:  # A real overflow would be skipped, which PyTorch has no cause to.
            options["fp16"] = {
                "enabled": True,
                "initial_scale_power": 3,
                "loss_scale_window": 3,
                "hysteresis": 1,
            }
        engine = make_engine(self.setup, partial(Branching, reentrant), **options)
        self.pair = engine, make_reference(self.setup, partial(Branching, None), **options)
        self.weights = weights_of(self.pair[1])
        self.scaled = "fp16" in self.setup or "autocast16" in self.setup
        self.batches = 0
        self.both(lambda engine: engine.optimizer_step())  # A phase call, after which zero_grad() is real.

    def both(self, call, floor=0.0):
        actual, expected = (call(engine) for engine in self.pair)
        self.agree(actual, expected, floor)

    def agree(self, actual, expected, floor):
        # Gradients of opposite sign cancel, so the error is measured against no less than `floor`.
        failure = None
        try:
            if torch.is_tensor(expected) and actual is not None:
                actual, expected = (
                    torch.cat([x.flatten().cpu(), torch.tensor([floor])]) for x in (actual, expected)
                )
            assert_close(actual, expected, tolerance_of(self.setup))
        except AssertionError as error:
            failure = str(error)
        failures = [None] * dist.get_world_size()
        dist.all_gather_object(failures, failure)
        assert not any(failures), failures

    @rule(part=parts, through=st.sampled_from(["engine", "engine", "module"]), taken=choices)
    def backward(self, part, through, taken):
        self.batches += 1
        if "autocast" in self.setup:
            through = "engine"
        for engine in self.pair:
            loss = routes.loss_on(engine, self.batches, taken, engine.module if through == "module" else None)
            engine.backward(loss / 4, inputs=part_of(engine, part))

    @rule(taken=choices)
    def whole_backward(self, taken):
        self.backward(None, "engine", taken)

    @rule(force=st.booleans())
    def boundary(self, force):
        self.both(lambda engine: engine.accumulation_boundary(force))

    @rule(part=parts, norm_type=st.sampled_from([2.0, 1.0, math.inf]))
    def norm(self, part, norm_type):
        self.both(lambda engine: engine.grad_norm(norm_type, params=part_of(engine, part)), floor=1.0)

    @rule(name=names)
    def get(self, name):
        self.both(lambda engine: engine.get_grad(engine.module.get_parameter(name)), floor=1.0)

    @rule(part=parts, max_norm=st.sampled_from([0.1, 1.0, math.inf]))
    def clip(self, part, max_norm):
        self.both(lambda engine: engine.clip_grad_norm_(max_norm, params=part_of(engine, part)), floor=1.0)

    @rule(part=parts)
    def clip_value(self, part):
        self.both(lambda engine: engine.clip_grad_value_(0.05, params=part_of(engine, part)))

    @rule(part=parts, factor=st.sampled_from([0.0, -0.7, 1.5]))
    def scale(self, part, factor):
        self.both(lambda engine: engine.scale_grads_(factor, params=part_of(engine, part)))

    @rule(name=names, value=st.sampled_from([None, 0.125, 0.125, math.nan]))
    def put(self, name, value):
        if self.scaled and value is not None:
            value = 0.125  # Under a loss scale a NaN can count as an overflow, which holds.
        grad = None if value is None else torch.full_like(self.weights[name], value, device=device())
        self.both(lambda engine: engine.set_grad(engine.module.get_parameter(name), grad))

    @rule(name=names)
    def edit_in_place(self, name):
        for engine in self.pair:
            param = engine.module.get_parameter(name)
            with engine.gathered_grads(param):
                if param.grad is not None:
                    param.grad[0] = 0.25

    def average(self):
        """On ZeRO-0 without a loss scale, `.grad` is this rank's own until then, as on DDP."""
        if self.setup.startswith("z0") and not self.scaled:
            self.boundary(force=True)

    @rule(name=names, how=st.sampled_from(list(GRAD_EDITS)))
    def edit_dot_grad(self, name, how):
        self.average()
        for engine in self.pair:
            param = engine.module.get_parameter(name)
            if param.grad is not None or how == "a new one":
                GRAD_EDITS[how](param)

    @rule(name=names, reader=st.sampled_from([None, 0, 1]), read=st.sampled_from([torch.clone, torch.norm]))
    def read_dot_grad(self, name, reader, read):
        def look(engine):
            grad = engine.module.get_parameter(name).grad if reader in (None, dist.get_rank()) else None
            value = None if grad is None else read(grad)
            dist.barrier()
            return value

        self.average()
        self.both(look, floor=1.0)

    @rule()
    def clear_by_hand(self):
        self.average()
        for engine in self.pair:
            for param in engine.parameters():
                param.grad = None
        self.pair[1].clipped = False

    @rule(name=weights, how=st.sampled_from(list(WEIGHT_EDITS)), is_held=st.booleans())
    def edit_weight(self, name, how, is_held):
        for engine in self.pair:
            param = engine.module.get_parameter(name)
            with engine.keep_gathered(param) if is_held else contextlib.nullcontext(), torch.no_grad():
                WEIGHT_EDITS[how](param)

    @rule(name=weights, reader=st.sampled_from([None, 0, 1]))
    def read_weight(self, name, reader):
        def read(engine):
            value = engine.module.state_dict()[name].clone() if reader in (None, dist.get_rank()) else None
            dist.barrier()
            return value

        self.both(read, floor=1.0)

    @rule(name=names, taken=choices)
    def backward_with_penalty(self, name, taken):
        self.batches += 1
        for engine in self.pair:
            penalty = engine.module.get_parameter(name).float().square().mean()
            engine.backward(routes.loss_on(engine, self.batches, taken, None) / 4 + penalty)

    @rule(name=names)
    def forget_state(self, name):
        for engine in self.pair:
            param = engine.module.get_parameter(name)
            with engine.gathered_optimizer_state(param):
                engine.optimizer.state.pop(param, None)

    @rule()
    def update(self):
        self.both(lambda engine: engine.optimizer_step())
        self.compare_weights()

    @rule(taken=choices)
    def backward_and_step(self, taken):
        self.whole_backward(taken)
        self.both(lambda engine: engine.step())

    @rule(set_to_none=st.booleans())
    def zero_grad(self, set_to_none):
        self.both(lambda engine: engine.zero_grad(set_to_none))

    def compare_weights(self):
        def changes(engine):
            return torch.cat(
                [(weight - self.weights[name]).flatten() for name, weight in weights_of(engine).items()]
            )

        # For edits that no update has followed.
        registry.controller_of(self.pair[0]).weight_edits.sync_masters()
        self.both(changes, floor=0.1)

    def teardown(self):
        if hasattr(self, "pair"):
            self.compare_weights()
            self.pair[0].destroy()


@pytest.mark.ranks(2, timeout=120 + 10 * SOAK)
@pytest.mark.parametrize("setup", EVERY if SOAK else QUICK)
def test_random_orders(setup):
    run_machine(setup)


@pytest.mark.ranks(2, timeout=120 + 10 * SOAK)
@pytest.mark.parametrize("setup", EVERY if SOAK else ["z1", "z2-fp16-growing", "z3"])
def test_random_orders_with_the_grads_opt_in(setup):
    dsdecouple.enable("grads")
    run_machine(setup)


@pytest.mark.ranks(2, timeout=120)
def test_an_order_in_which_one_rank_clears_by_hand_ahead_of_the_other():
    run_machine("z1-offload", start=7, examples=12)


def run_machine(setup, start=SEED, examples=SOAK or 8):
    machine = seed(start)(type("Loop", (Loop,), {"setup": setup}))
    run_state_machine_as_test(
        machine,
        settings=settings(
            max_examples=examples,
            stateful_step_count=30,
            deadline=None,
            database=None,
            phases=[Phase.generate, Phase.shrink],
            suppress_health_check=list(HealthCheck),
            report_multiple_bugs=False,
        ),
    )
