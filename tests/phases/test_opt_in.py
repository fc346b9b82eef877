"""The `phases` opt-in: unedited loops of `backward()` and `step()`, against plain PyTorch."""

import copy
import logging
import warnings
from unittest import mock

import deepspeed
import pytest
import torch
import torch.distributed as dist
from accelerate import DeepSpeedPlugin

import dsdecouple
from tests.accelerate_opt_in import runs
from tests.harness import models
from tests.harness.parity import (
    assert_close,
    assert_identical,
    backward_on,
    check,
    loss_on,
    make_engine,
    stock,
    weights_of,
)
from tests.harness.reference import Reference
from tests.harness.setups import BASIC, STAGES, config_for, device
from tests.lightning_opt_in import modules, running

pytestmark = pytest.mark.ranks(2)


def train(engine, numbers=range(4), between=None, after=None):
    for number in numbers:
        backward_on(engine, number)
        if between:
            between(engine)
        engine.step()
        if after:
            after(engine)


def check_opted_in(loop, setup, **options):
    dsdecouple.enable("phases")
    check(loop, setup, **options)


def adafactor(model):
    return torch.optim.Adafactor(model.parameters(), lr=0.05)


@pytest.mark.parametrize("setup", STAGES)
def test_adafactor(setup):
    check_opted_in(train, setup, optimizer=adafactor, gas=2)


class WithASpare(models.Net):
    def __init__(self):
        super().__init__()
        self.spare = torch.nn.Linear(3, 3)


@pytest.mark.parametrize("setup", BASIC)
def test_an_unused_parameter(setup):
    check_opted_in(train, setup, model=WithASpare, gas=2)


@pytest.mark.parametrize("setup", BASIC)
def test_a_clamp_of_the_weights_also_before_the_first_backward(setup):
    def loop(engine):
        for number in range(4):
            for param in engine.module.parameters():
                param.data.clamp_(-0.25, 0.25)
            train(engine, [number])

    check_opted_in(loop, setup)


@pytest.mark.parametrize("setup", BASIC)
def test_a_gradient_that_is_not_finite(setup):
    def loop(engine):
        for number in range(3):
            engine.backward(loss_on(engine, number) * (float("nan") if number == 1 else 1))
            engine.step()

    check_opted_in(loop, setup)


@pytest.mark.parametrize("setup", STAGES)
@pytest.mark.parametrize(("written", "threshold"), [(None, 1.0), (0.3, 0.3)])
def test_step_clips_as_the_config_says(setup, written, threshold):
    dsdecouple.enable("phases")
    engine = make_engine(setup, optimizer=models.plain_sgd, gradient_clipping=written)
    start = weights_of(engine)
    engine.backward(100 * loss_on(engine, 0))
    engine.step()
    moved = torch.cat([(weight - start[name]).flatten() for name, weight in weights_of(engine).items()])
    assert_close(moved.norm(), 0.05 * threshold, 1e-4)


ZEROINGS = {
    "engine": lambda engine: engine.zero_grad(),
    "returned optimizer": lambda engine: engine.optimizer.zero_grad(),
    "own optimizer": lambda engine: engine.basic_optimizer.zero_grad(),
    "module": lambda engine: engine.module.zero_grad(),
}


@pytest.mark.parametrize("setup", BASIC)
@pytest.mark.parametrize("of", ZEROINGS)
def test_zero_grad_on_every_micro_batch_does_what_it_does_in_stock(setup, of):
    def changes():
        engine = make_engine(setup, optimizer=models.plain_sgd, gas=2)
        start = weights_of(engine)
        train(
            engine,
            after=ZEROINGS[of],
            between=lambda _: torch.nn.utils.clip_grad_norm_(engine.parameters(), 1e9),
        )
        return {name: weight - start[name] for name, weight in weights_of(engine).items()}

    with stock():
        expected = changes()
    dsdecouple.enable("phases")
    with pytest.warns(UserWarning, match="middle of an accumulation window") as caught:
        assert_close(changes(), expected, 4e-2 if "bf16" in setup else 1e-5)
    assert sum("middle of" in str(each.message) for each in caught) == 1


@pytest.mark.parametrize("setup", ["z1", "z2", "z3"])
def test_after_a_phase_call_zero_grad_drops_the_gradient(setup):
    def loop(engine):
        engine.start_phases()
        train(engine, after=ZEROINGS["engine"])

    check_opted_in(loop, setup, gas=2)


@pytest.mark.parametrize("setup", ["z0", "z2", "z3"])
def test_a_step_with_nothing_left_raises(setup):
    dsdecouple.enable("phases")
    with pytest.raises(dsdecouple.PhaseOrderError, match="nothing to apply"):
        train(make_engine(setup), between=ZEROINGS["engine"])


@pytest.mark.parametrize("setup", ["z1", "z3"])
def test_an_engine_that_is_older_than_the_opt_in(setup):
    def loop(engine):
        if not isinstance(engine, Reference):
            dsdecouple.enable("phases")
        train(engine)

    check(loop, setup, optimizer=adafactor)


def lines_of(work):
    dsdecouple.enable()
    with mock.patch.object(logging.getLogger("dsdecouple"), "warning") as log:
        work()
    return [call.args[0] % call.args[1:] for call in log.call_args_list if "drives" in call.args[0]]


def test_rank_0_logs_one_line_for_each_engine_that_trains():
    def work():
        train(make_engine("z2", gas=2, gradient_clipping=None, scheduler=models.decaying))
        make_engine("z3", optimizer=None)

    line = (
        "dsdecouple (phases) drives Net. Clipping: the loop's own call, or else DeepSpeed's default of 1. "
        "Loss: engine.backward() divides it by 2. Scheduler: the engine steps it, once per update."
    )
    assert lines_of(work) == ([] if dist.get_rank() else [line])


def test_a_frameworks_engine_gets_only_its_own_line():
    def accelerate():
        accelerator = runs.make_accelerator("z2", plugin=DeepSpeedPlugin(hf_ds_config=config_for("z2")))
        runs.train(accelerator, *runs.prepared(accelerator))

    with runs.fresh_process():
        lines = lines_of(accelerate)
    lines += lines_of(lambda: running.trainer_for("z2").fit(modules.Regression(), running.loader()))
    assert [line.split()[1] for line in lines] == ([] if dist.get_rank() else ["(accelerate)", "(lightning)"])


class Sparse(models.Net):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(3, 5, sparse=True)

    def forward(self, x):
        return super().forward(x + self.table(torch.tensor([1], device=x.device)))


def test_an_engine_that_the_layer_refuses_runs_as_in_stock_and_warns_once():
    def weights():
        train(engine := make_engine("z0", Sparse, models.plain_sgd))
        return weights_of(engine)

    with stock():
        expected = weights()
    dsdecouple.enable("phases")
    with pytest.warns(UserWarning, match="as it is in stock.*sparse gradients") as caught:
        assert_identical(weights(), expected)
    assert sum("as it is in stock" in str(each.message) for each in caught) == 1


@pytest.mark.parametrize("setup", ["z0-bf16", "z2"])
def test_two_engines_that_optimize_one_parameter_run_as_in_stock(setup):
    def weights():
        first = make_engine(setup, optimizer=models.plain_sgd)
        spare = torch.nn.ParameterList([first.module.last.bias])
        second, *_ = deepspeed.initialize(
            model=spare, optimizer=models.plain_sgd(spare), config=config_for("z0")
        )
        train(first)
        second.destroy()
        return weights_of(first)

    with stock():
        expected = weights()
    dsdecouple.enable("phases")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert_identical(weights(), expected)


@pytest.mark.parametrize("setup", ["z2", "z3"])
def test_the_calls_of_an_rlhf_library(setup, tmp_path):
    """An actor and a critic with the config's AdamW, an average with no optimizer, and a save."""
    adam = {"lr": 0.01, "eps": 1e-2, "weight_decay": 0.1}

    def run(is_plain):
        def start(module):
            if is_plain:
                optimizer = torch.optim.AdamW(models.groups_of(module), **adam)
                config = config_for(setup, gas=2, gradient_clipping=0.5)
                return Reference(module, optimizer, models.decaying(optimizer), config)
            optimizer = {"type": "AdamW", "params": {**adam, "torch_adam": True}}
            config = config_for(setup, gas=2, gradient_clipping=0.5, optimizer=optimizer)
            options = {"model_parameters": models.groups_of(module), "lr_scheduler": models.decaying}
            return deepspeed.initialize(model=module, config=config, **options)[0]

        modules = [models.seeded(WithASpare, seed).to(device()) for seed in range(2)]
        average, first = copy.deepcopy(modules[0]), runs.weights(modules[0])
        actor, critic = map(start, modules)
        if not is_plain:
            average, *_ = deepspeed.initialize(
                model=average, config=config_for("z3" if setup == "z3" else "z0")
            )
        norms = []
        for number in range(6):
            for engine in (actor, critic):
                backward_on(engine, number)
                norm = engine.grad_norm() if is_plain else None
                engine.step()
                norms += [float(norm or engine.get_global_grad_norm())] if number % 2 else []
            for param, averaged in zip(actor.module.parameters(), average.parameters(), strict=True):
                with torch.no_grad(), deepspeed.zero.GatheredParameters([param, averaged]):
                    averaged.data.copy_(0.2 * param.data + 0.8 * averaged.data)
        state = average.state_dict() if is_plain else average.module.state_dict()
        if setup == "z3" and not is_plain:
            state = average._consolidated_16bit_state_dict()
        running.on_rank_0(torch.save, state, tmp_path / "average.pt")
        saved = torch.load(tmp_path / "average.pt", "cpu")
        return norms, weights_of(critic), {name: saved[name] - first[name] for name in first}

    dsdecouple.enable()
    assert_close(run(False), run(True), 1e-5)


@pytest.mark.parametrize("threshold", [0.1, None])
@pytest.mark.parametrize("setup", ["z0", "z1", "z3"])
def test_the_returned_optimizers_step_clips_and_zeroes_as_in_stock(setup, threshold):
    def changes():
        engine = make_engine(setup, optimizer=models.plain_sgd, gradient_clipping=threshold)
        start = weights_of(engine)
        for number in range(3):
            backward_on(engine, number)
            engine.optimizer.step()
        return {name: weight - start[name] for name, weight in weights_of(engine).items()}

    with stock():
        expected = changes()
    dsdecouple.enable("phases")
    assert_close(changes(), expected, 1e-5)


@pytest.mark.parametrize("setup", ["z2", "z3"])
def test_stock_fabric_under_this_opt_in_alone(setup):
    def changes(opt_in):
        with runs.fresh_process(opt_in):
            fabric, module = running.fabric_for(setup, gradient_clipping=0.1), runs.net()
            start = running.state_of(module)
            model, optimizer = fabric.setup(module, models.plain_sgd(module))
            for number in range(3):
                fabric.backward(modules.error_of(model, running.rows(number)))
                optimizer.step()
                optimizer.zero_grad()
            return {name: weight - start[name] for name, weight in running.state_of(module).items()}

    assert_close(changes("phases"), changes(None), 1e-4)
