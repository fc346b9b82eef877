"""Under offload, DeepSpeedCPUAdam takes an optimizer's place only if it computes the same."""

import functools

import bitsandbytes as bnb
import pytest
from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam
from deepspeed.ops.op_builder import CPUAdamBuilder, FusedAdamBuilder
from torch.optim import Adam, AdamW

import dsdecouple
from tests.accelerate_opt_in import runs
from tests.harness import models
from tests.harness.ops import CAN_COMPILE, compile_quickly
from tests.harness.parity import make_engine
from tests.optimizers import low_bits, zoo

pytestmark = [
    pytest.mark.ranks(2, timeout=400),
    pytest.mark.skipif(not CAN_COMPILE, reason="needs c++ and ninja"),
]
AS_BY_DEFAULT = {"zero_force_ds_cpu_optimizer": None}
BETAS = (0.75, 0.875)  # DeepSpeedCPUAdam's floats hold them exactly.


def of(kind, first_group=(), **options):
    def make(model):
        groups = models.groups_of(model)
        groups[0].update(first_group, weight_decay=0.5, betas=(0.5, 0.75))
        with low_bits.own_manager():
            return kind(groups, lr=0.02, betas=BETAS, **options)

    return make


adam = functools.partial(of, eps=1e-2)


def then(make, change):
    def changed(model):
        change(optimizer := make(model), model)
        return optimizer

    return changed


def halving_steps(optimizer, _model):
    def step(closure=None, stock=optimizer.step):
        for param in (param for group in optimizer.param_groups for param in group["params"]):
            param.grad = None if param.grad is None else param.grad.mul_(0.5)
        stock()

    optimizer.step = step


def overriding(optimizer, model):
    low_bits.by_module(optimizer.mng, model, None)


SWAPPED = {
    "Adam": adam(Adam),
    "FusedAdam": adam(FusedAdam),
    "FusedAdam with L2 and no correction": adam(FusedAdam, adam_w_mode=False, bias_correction=False),
    "bitsandbytes' Adam": adam(bnb.optim.Adam),
    "PagedAdamW32bit": adam(bnb.optim.PagedAdamW32bit),
}
KEPT = {
    "amsgrad in one group": adam(AdamW, {"amsgrad": True}),
    "decoupled in one group": adam(Adam, {"decoupled_weight_decay": True}),
    "wrapped step": then(adam(AdamW), halving_steps),
    "set kind": then(adam(AdamW), lambda optimizer, _: dsdecouple.set_optimizer_kind(optimizer, "global")),
    "subclass of the same name": adam(type("FusedAdam", (zoo.Centralized,), {})),
    "AdamW8bit": adam(bnb.optim.AdamW8bit),
    "Lion8bit": of(bnb.optim.Lion8bit),
    "Lion32bit": of(bnb.optim.Lion32bit),
    "override": then(adam(bnb.optim.AdamW), overriding),
}


@pytest.mark.parametrize("name", [*SWAPPED, *KEPT])
def test_the_algorithm_stays(name):
    compile_quickly(CPUAdamBuilder)
    if name.startswith("FusedAdam"):
        compile_quickly(FusedAdamBuilder)

    def script(accelerator):
        model, optimizer = runs.prepared(accelerator, (SWAPPED | KEPT)[name])
        runs.train(accelerator, model, optimizer)
        if runs.is_engine(model):
            assert isinstance(model.basic_optimizer, DeepSpeedCPUAdam) == (name in SWAPPED)

    runs.assert_as_ddp(script, "z2-offload", config=AS_BY_DEFAULT)


def maximizing(optimizer, _model):
    optimizer.param_groups[0]["maximize"] = True


@pytest.mark.parametrize(("name", "change"), [("Adam", maximizing), ("PagedAdamW32bit", overriding)])
def test_a_later_setting_that_it_lacks_is_refused(name, change):
    compile_quickly(CPUAdamBuilder)
    with runs.fresh_process():
        accelerator, net = runs.make_accelerator("z2-offload", AS_BY_DEFAULT), runs.net()
        model, optimizer = accelerator.prepare(net, own := SWAPPED[name](net))
        change(own, net)
        with pytest.raises(dsdecouple.UnsupportedError, match="zero_force_ds_cpu_optimizer"):
            runs.train(accelerator, model, optimizer)


def test_a_partial_offload_of_another_optimizer_is_refused():
    offload = {"offload_optimizer": {"device": "cpu", "ratio": 0.5}}
    with runs.fresh_process():
        accelerator = runs.make_accelerator("z3", {"zero": offload, **AS_BY_DEFAULT})
        with pytest.raises(dsdecouple.UnsupportedError, match=r"ratio.*AdamW8bit"):
            runs.prepared(accelerator, KEPT["AdamW8bit"])


def test_a_checkpoint_of_an_earlier_swap_names_what_resumes_it(tmp_path):
    compile_quickly(CPUAdamBuilder)

    def job(name, opt_in="accelerate"):
        with runs.fresh_process(opt_in):
            accelerator = runs.make_accelerator("z2-offload", AS_BY_DEFAULT)
            model, optimizer = runs.prepared(accelerator, (SWAPPED | KEPT)[name])
            if opt_in:
                accelerator.load_state(tmp_path)
            runs.train(accelerator, model, optimizer, [0])
            if not opt_in:
                accelerator.save_state(tmp_path)
            accelerator.wait_for_everyone()
            return [state["step"] for state in model.basic_optimizer.state.values()]

    job("AdamW8bit", opt_in=None)
    assert job("PagedAdamW32bit") == job("Adam") == [2, 2]
    with pytest.raises(dsdecouple.UnsupportedError, match=r"in place of AdamW8bit.*torch.optim.AdamW"):
        job("AdamW8bit")


class OnlyOnTheDevice(zoo.Simple):
    def direction(self, param, momentum, group):
        if param.is_cpu:
            raise RuntimeError("expected input to be on cuda")
        return momentum


@pytest.mark.simulated
def test_an_optimizer_that_cannot_step_on_the_host_is_refused():
    engine = make_engine("z2-offload", optimizer=zoo.of_groups(OnlyOnTheDevice))
    with pytest.raises(
        dsdecouple.UnsupportedError, match=r"on the CPU.*to be on cuda.*offload_optimizer off"
    ):
        engine.start_phases()
    make_engine("z2-offload", optimizer=zoo.of_groups(zoo.Lamb)).start_phases()
