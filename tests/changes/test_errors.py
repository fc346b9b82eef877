"""Changes that cannot be followed raise on every rank, and the run can go on."""

import deepspeed
import pytest
import torch
import torch.distributed as dist

from dsdecouple.errors import RankMismatchError, UnsupportedError
from tests.accelerate_opt_in import runs
from tests.changes import loops
from tests.harness.parity import backward_on, check, loss_on, make_engine, refused, update
from tests.harness.reference import Reference
from tests.harness.setups import BASIC, config_for, device

pytestmark = pytest.mark.ranks(2)
WRAPPED = [setup for setup in BASIC if setup != "z0"]


@pytest.mark.parametrize("setup", WRAPPED)
@pytest.mark.parametrize("on_rank_1", ["frozen.bias", None])
@pytest.mark.parametrize("gas", [1, 2])
def test_ranks_that_unfreeze_different_parameters(gas, on_rank_1, setup):
    def loop(engine):
        loops.train(engine, range(2))
        if name := [on_rank_1, "frozen.weight"][isinstance(engine, Reference) or dist.get_rank() == 0]:
            engine.module.get_parameter(name).requires_grad_(True)
        refused(engine, RankMismatchError, r"Only some.*frozen\.weight", lambda: loops.train(engine, [2, 3]))
        engine.module.frozen.requires_grad_(True)
        engine.zero_grad()
        engine.accumulation_boundary(force=True)
        return loops.train(engine, range(2, 6))

    check(loop, setup, gas=gas)


@pytest.mark.parametrize("setup", ["z1", "z2", "z3"])
def test_one_rank_that_unfreezes_in_mid_window(setup):
    engine = make_engine(setup, gas=2)
    loops.train(engine, range(3))
    engine.module.frozen.requires_grad_(dist.get_rank() == 0)
    with pytest.raises(RankMismatchError, match=r"Only some.*frozen\.weight"):
        loops.train(engine, [3])


@pytest.mark.parametrize("setup", WRAPPED)
def test_ranks_that_add_different_groups(setup):
    engine = make_engine(setup, optimizer=loops.trained_only)
    loops.train(engine, range(2))
    params = list(engine.module.frozen.requires_grad_(True).parameters())
    engine.optimizer.add_param_group({"params": params[:: 1 if dist.get_rank() else -1]})
    with pytest.raises(RankMismatchError, match="differ in their parameter groups"):
        loss_on(engine, 2)


@pytest.mark.parametrize("setup", WRAPPED)
def test_a_group_outside_the_model_or_one_that_torch_refuses(setup):
    def loop(engine):
        loops.train(engine, range(2))
        add = loops.optimizer_of(engine).add_param_group
        outside = torch.nn.Parameter(torch.ones(3, device=device()))
        refused(engine, UnsupportedError, "not in the optimizer's model", lambda: add({"params": outside}))
        refused(engine, ValueError, "more than one", lambda: add({"params": engine.module.last.weight}))
        return loops.train(engine, range(2, 4))

    check(loop, setup)


def test_a_group_that_was_empty_at_the_set_up():
    with runs.fresh_process():
        module = runs.net()
        own = torch.optim.SGD([{"params": []}, {"params": module.last.parameters()}], 0.1)
        accelerator = runs.make_accelerator("z2")
        model, optimizer = accelerator.prepare(module, own)
        own.param_groups[0]["params"].append(module.first.weight)
        with pytest.raises(UnsupportedError, match="was empty at the set-up"):
            runs.train(accelerator, model, optimizer)


@pytest.mark.parametrize("setup", WRAPPED)
def test_an_optimizer_from_the_config_is_told_of_an_unfrozen_parameter(setup):
    config = {"type": "AdamW", "params": {"lr": 0.01, "torch_adam": True}}
    module = loops.Staged().to(device())
    trained = [param for param in module.parameters() if param.requires_grad]
    engine, *_ = deepspeed.initialize(
        model=module, model_parameters=trained, config=config_for(setup, optimizer=config)
    )
    loops.train(engine, range(2))
    module.first.requires_grad_(True)
    backward_on(engine, 2)
    with pytest.raises(UnsupportedError, match=r"first\.weight has been unfrozen.*add_param_group"):
        update(engine)
    before = module.first.weight.detach().clone()
    engine.optimizer.add_param_group({"params": module.first.parameters()})
    assert engine.optimizer_step()
    assert not torch.equal(module.first.weight, before)


@pytest.mark.parametrize("setup", ["z0-bf16", "z2", "z3"])
def test_a_module_that_comes_back_without_its_state(setup):
    engine = make_engine(setup)
    loops.train(engine, range(2))
    head, engine.module.last = engine.module.last, torch.nn.Linear(7, 1, device=device())
    engine.optimizer.add_param_group({"params": engine.module.last.parameters()})
    loops.train(engine, range(2))
    engine.module.last = head
    with pytest.raises(UnsupportedError, match=r"state of last\.weight, last\.bias was dropped"):
        loops.train(engine, range(2))
