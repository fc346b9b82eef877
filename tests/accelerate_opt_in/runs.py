"""Runs one Accelerate script on DDP and on DeepSpeed, and compares the two."""

import contextlib
import os
import sys

import deepspeed
import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, DeepSpeedPlugin, InitProcessGroupKwargs
from accelerate.state import AcceleratorState, GradientState
from torch.utils.data import DataLoader

import dsdecouple
import dsdecouple.state.registry
from tests.harness import models
from tests.harness.parity import assert_close, weights_of
from tests.harness.setups import config_for, tolerance_of

DDP = "ddp"
ON_CPU = not torch.accelerator.is_available()
on_two_ranks = pytest.mark.ranks(2)


@contextlib.contextmanager
def fresh_process(opt_in="accelerate"):
    """Accelerate keeps its state in singletons and in the environment, and the ranks outlive a test."""
    environment = os.environ.copy()
    dsdecouple.disable()
    if opt_in:
        dsdecouple.enable(opt_in)
    try:
        yield
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
        if "transformers.integrations.deepspeed" in sys.modules:  # Or the next model is made for ZeRO-3.
            sys.modules["transformers.integrations.deepspeed"].unset_hf_deepspeed_config()
        os.environ.clear()
        os.environ.update(environment)
        deepspeed.utils.logger.setLevel("ERROR")
        for controller in dsdecouple.state.registry.controllers():
            controller.engine.destroy()
        dsdecouple.enable("engine")


def auto_config(setup, **overrides):
    return config_for(setup, **{"gas": "auto", "gradient_clipping": "auto", **overrides})


def make_accelerator(setup, config=None, plugin=None, **options):
    if setup == DDP:
        accelerator = Accelerator(cpu=ON_CPU, **options)
        prepare_model = accelerator.prepare_model

        def sparing_frozen(model, **kwargs):  # As on GPUs. On a CPU, DDP would get it and refuse.
            is_frozen = not any(param.requires_grad for param in model.parameters())
            return prepare_model(model, evaluation_mode=is_frozen, **kwargs)

        accelerator.prepare_model = sparing_frozen
    else:
        accelerator = Accelerator(
            deepspeed_plugin=plugin or DeepSpeedPlugin(hf_ds_config=auto_config(setup, **(config or {}))),
            kwargs_handlers=[InitProcessGroupKwargs(backend=dist.get_backend())],
            **options,
        )
    assert accelerator.num_processes == dist.get_world_size()
    assert (accelerator.distributed_type == "DEEPSPEED") == (setup != DDP)
    return accelerator


def net(seed=0, **shape):
    return models.seeded(lambda: models.Net(**shape), seed)


def prepared(accelerator, optimizer=models.sgd):
    model = net()
    return accelerator.prepare(model, optimizer(model))


def loader(batches):
    return DataLoader(torch.cat([models.global_batch(n) for n in range(batches)]), batch_size=models.ROWS)


def rows(number):
    device = AcceleratorState().device
    return models.global_batch(number).chunk(dist.get_world_size())[dist.get_rank()].to(device)


def loss_of(model, x):
    x = rows(x) if isinstance(x, int) else x
    return (model(x) - x.sum(1, keepdim=True).sin() - 1).square().mean()


def train(accelerator, model, optimizer, numbers=range(3), scheduler=None):
    for number in numbers:
        accelerator.backward(loss_of(model, number))
        optimizer.step()
        if scheduler is not None:
            scheduler.step()
        optimizer.zero_grad()


def is_engine(model):
    return isinstance(model, deepspeed.DeepSpeedEngine)


def weights(model):
    if is_engine(model):
        return weights_of(model)
    module = getattr(model, "module", model)
    return {name: param.detach().float().cpu().clone() for name, param in module.named_parameters()}


def run(script, setup, opt_in="accelerate", **options):
    """What `script(accelerator)` returns, and how it has changed each model since `prepare()`."""
    with fresh_process(opt_in):
        accelerator = make_accelerator(setup, **options)
        prepare, starts = accelerator.prepare, {}

        def noting_weights(*items):
            results = prepare(*items)
            starts.update({model: weights(model) for model in accelerator._models if model not in starts})
            return results

        accelerator.prepare = noting_weights
        result = script(accelerator)
        assert all(is_engine(model) == (setup != DDP) for model in starts)
        changes = [
            {name: weight - start[name] for name, weight in weights(model).items()}
            for model, start in starts.items()
        ]
        return result, changes


def assert_as_ddp(script, setup, oracle=None, config=None, plugin=None, **options):
    expected, expected_changes = run(oracle or script, DDP, opt_in="engine", **options)
    assert any(change.any() for model in expected_changes for change in model.values())
    actual, changes = run(script, setup, config=config, plugin=plugin, **options)
    assert_close(actual, expected, tolerance_of(setup), "the script's result")
    assert_close(changes, expected_changes, tolerance_of(setup), "the change of the weights")
    return actual
