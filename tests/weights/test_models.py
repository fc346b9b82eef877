"""Models that stock ZeRO-3 partitions and then cannot run."""

import copy
from dataclasses import dataclass

import deepspeed
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

import dsdecouple
from tests.harness import models
from tests.harness.parity import backward_on, batch, check, make_engine, update
from tests.harness.reference import Reference
from tests.harness.setups import config_for, device
from tests.weights.test_uses import MIXED, RELEASING

pytestmark = pytest.mark.ranks(2)


def training(engine):
    engine.start_phases()
    for number in range(4):
        backward_on(engine, number)
        update(engine)


@pytest.mark.parametrize("opt_in", ["engine", "accelerate"])
def test_a_teacher_that_never_gets_an_engine(opt_in):
    dsdecouple.enable(opt_in)

    def loop(engine):
        with deepspeed.zero.Init(
            config_dict_or_path=config_for("z3"), enabled=not isinstance(engine, Reference)
        ):
            torch.manual_seed(1)
            teacher = models.Net().to(device()).requires_grad_(False)
        engine.start_phases()
        for number in range(3):
            x = batch(engine, number)
            with torch.inference_mode():
                wanted = teacher(x)
            engine.backward((engine(x) - wanted.clone() - teacher(x + engine(x))).square().mean())
            update(engine)
            for own, followed in zip(teacher.parameters(), engine.parameters(), strict=True):
                own.lerp_(followed.detach(), 0.25)
        return [param.clone() for param in teacher.parameters()]

    check(loop, "z3")


def test_a_function_that_makes_the_optimizer_sees_the_true_shapes():
    dsdecouple.enable("accelerate")
    with deepspeed.zero.Init(config_dict_or_path=config_for("z3")):
        module = Mlp()
    engine, *_ = deepspeed.initialize(
        model=module,
        model_parameters=module.parameters(),
        optimizer=lambda params: torch.optim.SGD([param for param in params if param.ndim == 2], lr=0.1),
        config=config_for("z3"),
    )
    engine.start_phases()
    assert list(engine.grad_norms()) == ["0.weight", "3.weight"]


@dataclass
class Result:
    value: torch.Tensor
    extras: list


@dataclass(frozen=True, slots=True)
class Slim:
    value: torch.Tensor


OUTPUTS = {
    "a dataclass": (lambda x: Result(x, [x.tanh()]), lambda out: out.value + out.extras[0]),
    "slots": (Slim, lambda out: out.value),
    "a distribution": (lambda x: torch.distributions.Normal(x, 1.0), lambda out: out.mean),
    "beside a tensor": (lambda x: (x.detach(), Slim(x)), lambda out: out[1].value),
}


class Gate(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.matrix, self.norm = kind, nn.Parameter(torch.randn(7, 7) / 3), nn.LayerNorm(7)

    def forward(self, x):
        return OUTPUTS[self.kind][0](self.norm(x @ self.matrix) @ self.matrix)


class Gated(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.first, self.gate, self.last = nn.Linear(5, 7), Gate(kind), nn.Linear(7, 1)

    def forward(self, x):
        return self.last(OUTPUTS[self.gate.kind][1](self.gate(self.first(x))).tanh())


@pytest.mark.parametrize("zero", [RELEASING, MIXED], ids=["releasing", "keeping"])
@pytest.mark.parametrize("kind", OUTPUTS)
def test_a_module_that_returns_an_object(kind, zero):
    check(training, "z3", model=lambda: Gated(kind), zero=zero)


@pytest.mark.parametrize("kind", ["a dataclass", "slots"])
def test_a_model_that_returns_an_object(kind):
    def loop(engine):
        for number in range(3):
            loss = OUTPUTS[kind][1](engine(batch(engine, number, 7))).square().mean()
            engine.backward(loss / 4)
            update(engine)

    check(loop, "z3", model=lambda: Gate(kind), zero=RELEASING)


class Mlp(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(5, 7), nn.LayerNorm(7), nn.Tanh(), nn.Linear(7, 1))


def compiled(how):
    torch.compiler.reset()
    if how == "wrapped":
        return torch.compile(Mlp(), backend="aot_eager")
    module = Mlp()
    (module if how == "in place" else module[1]).compile(backend="aot_eager")
    return module


@pytest.mark.parametrize("zero", [RELEASING, MIXED], ids=["releasing", "keeping"])
@pytest.mark.parametrize("how", ["wrapped", "in place", "a part"])
def test_a_model_that_was_compiled_first(how, zero):
    def loop(engine):
        training(engine)
        for param in engine.parameters():
            param.data.mul_(0.5)
        training(engine)

    check(loop, "z3", model=lambda: compiled(how), zero=zero)


class Shrinking(Mlp):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(5))

    def forward(self, x):
        self.gain.data.mul_(0.75)
        return super().forward(x * self.gain) + self[0].weight.detach().mean()


def test_compiled_code_that_touches_weights():
    dsdecouple.enable("accelerate")

    def loop(engine):
        torch.compiler.reset()
        engine.start_phases()
        with deepspeed.zero.Init(
            config_dict_or_path=config_for("z3"), enabled=not isinstance(engine, Reference)
        ):
            torch.manual_seed(1)
            teacher = Mlp().to(device()).requires_grad_(False)
        teacher.compile(backend="aot_eager")
        engine.module.compile(backend="aot_eager")

        @torch.compile(backend="aot_eager")
        def penalty(params):
            return sum(param.square().sum() / param.numel() + param.data.mean() for param in params)

        penalties = []
        for number in range(3):
            x = batch(engine, number)
            loss = (engine(x) - teacher(x)).square().mean()
            penalties.append(penalty(list(engine.parameters())))
            engine.backward(loss + penalties[-1])
            update(engine)
        return penalties

    check(loop, "z3", model=Shrinking, zero=RELEASING)


def in_forward_mode(function, x):
    with forward_ad.dual_level():
        return function(forward_ad.make_dual(x, x))


TRANSFORMS = {
    "jvp": lambda function, x: torch.func.jvp(function, (x,), (x,)),
    "vmap": lambda function, x: torch.func.vmap(function)(x),
    "forward mode": in_forward_mode,
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_a_transform_is_refused_by_name_and_the_loop_goes_on(transform):
    def loop(engine):
        training(engine)
        if not isinstance(engine, Reference):
            with pytest.raises(dsdecouple.UnsupportedError, match=r"jvp and vmap.*deepcopy"):
                TRANSFORMS[transform](engine, batch(engine, 0))
        training(engine)

    check(loop, "z3", model=Mlp)


@pytest.mark.parametrize("how", ["assign", "functional_call"])
def test_a_parameter_that_zero3_does_not_know_is_named(how):
    engine = make_engine("z3", model=Mlp)
    engine.start_phases()
    state, x = copy.deepcopy(engine.module.state_dict()), batch(engine, 0)
    if how == "assign":
        engine.module.load_state_dict(state, assign=True)
    with pytest.raises(dsdecouple.UnsupportedError, match=r"Linear\.weight is now.*deepcopy"):
        engine(x) if how == "assign" else torch.func.functional_call(engine.module, state, x)


def test_a_result_that_outlives_its_hold_names_the_remedy():
    engine = make_engine("z3", zero=RELEASING)
    with engine.keep_gathered():
        penalty = engine.module.first.weight.square().sum()
    with pytest.raises(dsdecouple.UnsupportedError, match="keep_gathered"):
        engine.backward(penalty)
