"""A refused call names its cause and changes nothing, and the loop goes on to the right weights."""

import math

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.pipe import PipelineModule
from torch import nn

import dsdecouple
from tests.harness import models
from tests.harness.parity import (
    assert_as_stock,
    backward_on,
    batch,
    check,
    loss_on,
    make_engine,
    refused,
    update,
    weights_of,
)
from tests.harness.setups import STAGES, config_for

pytestmark = pytest.mark.ranks(2)


@pytest.mark.parametrize("setup", STAGES)
def test_bad_arguments(setup):
    def loop(engine):
        stranger = nn.Parameter(torch.ones(1))
        bias, weight = engine.module.last.bias, engine.module.first.weight
        for number in range(4):
            loss = loss_on(engine, number)
            for error, name, call in [
                (ValueError, "inputs", lambda loss: engine.backward(loss, inputs=[])),
                (ValueError, "inputs", lambda loss: engine.backward(loss, inputs=engine.module.frozen)),
                (ValueError, "inputs", lambda loss: engine.backward(loss, inputs=[bias, torch.ones(1)])),
                (TypeError, "inputs", lambda loss: engine.backward(loss, inputs=[bias, "last"])),
                (TypeError, "inputs", lambda loss: engine.backward(loss, inputs=3)),
                (ValueError, "inputs", lambda loss: dsdecouple.backward(loss, inputs=iter(()))),
                (TypeError, "retain_graph", lambda loss: engine.backward(loss, [bias])),
                (ValueError, "loss", lambda loss: engine.backward(loss.detach())),
                (ValueError, "loss", lambda loss: engine.backward(loss.expand(2), inputs=engine)),
                (TypeError, "loss", lambda _: dsdecouple.backward(1.0)),
            ]:
                refused(engine, error, name, lambda call=call, loss=loss: call(loss))
            engine.backward(loss)
            for error, name, call in [
                (ValueError, "max_norm", lambda: engine.clip_grad_norm_(-1.0)),
                (ValueError, "max_norm", lambda: engine.clip_grad_norm_(math.nan)),
                (ValueError, "max_norm", lambda: engine.clip_grad_norm_(0)),
                (TypeError, "max_norm", lambda: engine.clip_grad_norm_("1")),
                (TypeError, "max_norm", lambda: engine.clip_grad_norm_(engine.parameters(), 1.0)),
                (ValueError, "norm_type", lambda: engine.clip_grad_norm_(0.1, 0)),
                (ValueError, "norm_type", lambda: engine.grad_norms(-2)),
                (ValueError, "params", lambda: engine.clip_grad_norm_(0.1, params=[stranger])),
                (ValueError, "params", lambda: engine.scale_grads_(0.1, params=[bias, stranger])),
                (ValueError, "params", lambda: engine.grad_norm(params=[])),
                (ValueError, "params", lambda: engine.gathered_grads(stranger).__enter__()),
                (ValueError, "clip_value", lambda: engine.clip_grad_value_(-1)),
                (ValueError, "factor", lambda: engine.scale_grads_(math.inf)),
                (TypeError, "factor", lambda: engine.scale_grads_(torch.ones(2))),
                (ValueError, "param", lambda: engine.get_grad(stranger)),
                (ValueError, "param", lambda: engine.set_grad(stranger, torch.ones(1))),
                (ValueError, "value", lambda: engine.set_grad(weight, torch.ones(5, 7))),
                (TypeError, "value", lambda: engine.set_grad(bias, 1.0)),
                (TypeError, "force", lambda: engine.accumulation_boundary("yes")),
                (TypeError, "lr_kwargs", lambda: engine.optimizer_step(lr_kwargs=3)),
                (TypeError, "lr_kwargs", lambda: engine.optimizer_step(lr_kwargs={"epochs": 3})),
                (ValueError, "module_or_param", lambda: dsdecouple.engine_of(stranger)),
            ]:
                refused(engine, error, name, call)
            update(engine, 0.5)

    check(loop, setup, gas=2, scheduler=models.decaying)


@pytest.mark.parametrize("setup", STAGES)
def test_values_that_differ_between_ranks(setup):
    def loop(engine):
        differing = 0.1 + dist.get_rank()
        backward_on(engine, 0)
        for norm_type in (2.0, math.inf):
            refused(engine, ValueError, "max_norm", lambda p=norm_type: engine.clip_grad_norm_(differing, p))
        update(engine, 0.5)
        for edit in (engine.scale_grads_, engine.clip_grad_value_):
            backward_on(engine, 1)
            engine.clip_grad_norm_(0.5)
            edit(differing)
            for _ in range(2):
                refused(engine, dsdecouple.DecoupleError, "different arguments", engine.optimizer_step)
            engine.zero_grad()
        backward_on(engine, 2)
        update(engine)

    check(loop, setup)


class Fails(torch.autograd.Function):
    @staticmethod
    def forward(_context, x):
        return x.clone()

    @staticmethod
    def backward(_context, _grad):
        raise KeyError("planted")


@pytest.mark.parametrize("setup", [*STAGES, "z1-overlap", "z1-bf16-accum32", "z2-offload", "z3-offload"])
@pytest.mark.parametrize("with_inputs", [False, True])
def test_zero_grad_recovers_from_an_exception_in_a_backward(with_inputs, setup):
    def loop(engine):
        for number in range(6):
            if number in (0, 3):
                hook = engine.module.first.register_forward_hook(lambda _m, _x, y: Fails.apply(y))
                with pytest.raises(KeyError, match="planted"):
                    backward_on(engine, number, inputs=engine if with_inputs else None)
                hook.remove()
                refused(engine, dsdecouple.PhaseOrderError, "zero_grad", engine.optimizer_step)
                engine.zero_grad()
            backward_on(engine, number)
            update(engine)

    check(loop, setup, gas=2, wall_clock_breakdown=True)


@pytest.mark.parametrize("setup", ["z0", "z1"])
def test_phases_inside_and_after_no_sync(setup):
    def loop(engine):
        with getattr(engine, "no_sync", engine.keep_gathered)():
            backward_on(engine, 0)
            backward_on(engine, 1)
            refused(engine, dsdecouple.PhaseOrderError, "no_sync", engine.accumulation_boundary)
        update(engine, 0.5)

    check(loop, setup)


@pytest.mark.parametrize("setup", STAGES)
def test_a_graph_of_the_old_weights_is_refused_as_in_pytorch(setup):
    engine = make_engine(setup)
    stale = loss_on(engine, 0)
    backward_on(engine, 1)
    update(engine)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        engine.backward(stale)


def assert_phases_refuse(engine, feature):
    for call in (
        engine.accumulation_boundary,
        engine.clip_grad_norm_,
        engine.optimizer_step,
        engine.grad_norm,
    ):
        with pytest.raises(dsdecouple.UnsupportedError, match=feature):
            call()


class SparseNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(4, 1, sparse=True)

    def forward(self, x):
        return self.table((x[:, 0] > 0).long())


def with_outsider(model):
    return torch.optim.SGD([*model.parameters(), nn.Parameter(torch.ones(1))], lr=0.1)


@pytest.mark.parametrize("setup", ["z2", "z3"])
def test_zero_refuses_a_tensor_outside_the_model_on_every_rank(setup):
    with pytest.raises(dsdecouple.UnsupportedError, match=r"outside the model.*Register them"):
        make_engine(setup, optimizer=with_outsider)


@pytest.mark.parametrize(
    ("feature", "setup", "options"),
    [
        ("DeepCompile", "z1", {"compile": {"deepcompile": True}}),
        ("sparse gradients", "z0", {"model": SparseNet, "optimizer": models.plain_sgd}),
        ("outside the model", "z0", {"optimizer": with_outsider}),
        ("outside the model", "z0-bf16", {"optimizer": with_outsider}),
    ],
)
def test_an_unsupported_engine_is_refused_by_name_and_steps_as_stock(feature, setup, options):
    def loop(engine):
        for number in range(2):
            backward_on(engine, number)
            if hasattr(engine, "optimizer_step"):
                assert_phases_refuse(engine, feature)
                refused(
                    engine,
                    dsdecouple.UnsupportedError,
                    feature,
                    lambda: backward_on(engine, 0, inputs=engine),
                )
            engine.step()
            engine.zero_grad()

    assert_as_stock(loop, setup, **options)


def test_muon_is_refused():
    config = config_for("z2", optimizer={"type": "Muon", "params": {"lr": 0.01, "torch_adam": True}})
    engine, *_ = deepspeed.initialize(model=models.Net(), config=config)
    assert_phases_refuse(engine, "Muon")


def test_a_pipeline_engine_is_refused_and_still_trains():
    layers = [nn.Linear(5, 3), nn.Linear(3, 5)]
    module = PipelineModule(layers, num_stages=1, loss_fn=nn.MSELoss())
    engine, *_ = deepspeed.initialize(model=module, optimizer=models.sgd(module), config=config_for("z0"))
    assert_phases_refuse(engine, "pipeline")
    before = weights_of(engine)
    engine.train_batch(iter([(batch(engine, 0), batch(engine, 1))]))
    assert not any(torch.equal(weight, before[name]) for name, weight in weights_of(engine).items())
    deepspeed.utils.groups.mpu = None


def subclass_the_wrapper(engine):
    engine.optimizer.__class__ = type("Custom", (type(engine.optimizer),), {})


MARKS = {
    "ZenFlow": lambda engine: setattr(engine, "zenflow", True),
    "SuperOffload": lambda engine: setattr(engine.zero_offload_optimizer(), "super_offload", True),
    "Reflow": lambda engine: vars(engine._config.zero_config).update(reflow=object()),
    "NVMe offload": lambda engine: setattr(engine.zero_offload_optimizer(), "device", "nvme"),
    "tensor parallelism other than AutoTP": lambda engine: setattr(engine, "mp_world_size", 2),
    "zero_quantized_nontrainable_weights": lambda engine: setattr(
        engine._config.zero_config, "zero_quantized_nontrainable_weights", True
    ),
    "wrapper Custom": subclass_the_wrapper,
}


@pytest.mark.parametrize("feature", MARKS)
def test_features_that_need_other_hardware_are_refused(feature):
    # These cannot be set up everywhere, so a real engine is marked as having them before the layer sees it.
    dsdecouple.disable()
    engine = make_engine("z3-offload")
    MARKS[feature](engine)
    dsdecouple.enable("engine")
    assert_phases_refuse(engine, feature)


@pytest.mark.parametrize("setup", ["z0", "z3"])
def test_an_engine_without_an_optimizer_is_refused(setup):
    assert_phases_refuse(make_engine(setup, optimizer=None), "optimizer")
