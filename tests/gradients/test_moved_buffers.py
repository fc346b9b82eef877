"""`offload_states()` and hierarchical partitions, which keep a gradient or a weight somewhere else."""

import contextlib
import weakref
from unittest import mock

import deepspeed
import pytest
import torch
from deepspeed.runtime.zero.offload_config import OffloadStateTypeEnum
from deepspeed.utils import groups, safe_get_full_grad

from dsdecouple import PhaseOrderError
from tests.harness import models
from tests.harness.parity import (
    assert_close,
    backward_on,
    batch,
    check,
    is_released,
    make_engine,
    refused,
    update,
)
from tests.harness.reference import Reference
from tests.harness.setups import device

pytestmark = pytest.mark.ranks(2)


def all_trained():
    """ZeRO-3 fails to offload the weights of a model with frozen ones."""
    return models.Net().requires_grad_()


@contextlib.contextmanager
def offloaded(engine, *kinds):
    """To pinned memory, which is a real move on a CPU too."""
    if isinstance(engine, Reference):
        yield
        return
    with mock.patch.object(deepspeed.get_accelerator(), "pin_memory", lambda tensor, *_, **__: tensor):
        engine.offload_states(include=[OffloadStateTypeEnum[kind] for kind in kinds])
    yield
    engine.reload_states()


@pytest.mark.parametrize("setup", ["z1", "z2-bf16", "z3", "z3-fp16"])
def test_clips_and_edits_outlast_an_offload(setup):
    def loop(engine):
        seen, weight = [], engine.module.first.weight
        for number in range(0, 4, 2):
            backward_on(engine, number)
            engine.clip_grad_norm_(0.2)
            with offloaded(engine, "lp_grads", "lp_params"):
                for call in (engine.grad_norm, engine.optimizer_step, lambda: safe_get_full_grad(weight)):
                    refused(engine, PhaseOrderError, r"lp_grads.*reload_states\(\)", call)
            engine.clip_grad_value_(0.02)
            if number:
                backward_on(engine, number + 1)
            engine.optimizer_step()
            with offloaded(engine, "lp_grads"):
                pass
            seen.append(engine.get_grad(weight))
            with offloaded(engine, "lp_grads"):
                engine.zero_grad()
        return seen

    check(loop, setup, model=all_trained)


def test_an_offload_frees_the_gradients_buffer():
    engine = make_engine("z3")
    backward_on(engine, 0)
    engine.clip_grad_norm_(0.2)
    buffer = weakref.ref(engine.optimizer.grad_partitions_flat_buffer.untyped_storage())
    with offloaded(engine, "lp_grads"):
        assert buffer() is None


@pytest.mark.parametrize("setup", ["z2-bf16", "z3-bf16", "z3-bf16-persistent"])
def test_an_offload_after_an_update_frees_the_weights(setup):
    engine = make_engine(setup, model=all_trained)
    backward_on(engine, 0)
    update(engine)
    weight = engine.module.first.weight
    holders = [each for each in (weight, getattr(weight, "ds_tensor", weight)) if not is_released(each)]
    with torch._C.DisableTorchFunctionSubclass():
        storages = [weakref.ref(each.untyped_storage()) for each in holders]
    with offloaded(engine, "lp_params"):
        assert not any(storage() for storage in storages)


def test_an_edit_of_a_persistent_weight_outlasts_an_offload():
    def loop(engine):
        for number in range(2):
            backward_on(engine, number)
            update(engine)
            engine.module.first.weight.data.mul_(0.5)
            with offloaded(engine, "lp_params"):
                pass
        backward_on(engine, 2)
        update(engine)

    check(loop, "z3-persistent", model=all_trained)


HPZ = {"zero_hpz_partition_size": 2}


def forgetting_the_hpz_group():
    """DeepSpeed keeps it for every later engine of the process."""
    return mock.patch.object(groups, "_ZERO_PARAM_INTRA_PARALLEL_GROUP", None)


@pytest.mark.parametrize("setup", ["z3", "z3-bf16", "z3-persistent"])
def test_edits_of_weights_reach_hierarchical_partitions(setup):
    def loop(engine):
        model, seen = engine.module, []
        for number in range(2):
            backward_on(engine, number)
            with engine.keep_gathered():
                model.first.weight.data[0] = 0.5  # In one rank's partition only.
                model.frozen.weight.data.mul_(-1)
            if not isinstance(engine, Reference):
                engine.empty_partition_cache()
            with torch.no_grad():
                seen.append(engine(models.global_batch(5).to(device())))
            update(engine)
        return seen

    with forgetting_the_hpz_group():
        check(loop, setup, zero=HPZ)


def test_a_checkpoints_frozen_weights_reach_hierarchical_partitions(tmp_path):
    with forgetting_the_hpz_group():
        saved, loaded = (make_engine("z3", seed=seed, zero=HPZ) for seed in (0, 1))
        saved.save_checkpoint(tmp_path)
        backward_on(loaded, 0)
        loaded.load_checkpoint(tmp_path)
        with torch.no_grad():
            assert_close(loaded(batch(loaded, 1)), saved(batch(saved, 1)), 0)
