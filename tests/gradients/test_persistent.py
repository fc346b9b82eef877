"""ZeRO-3's persistent parameters, which the update gathers all at once."""

import weakref

import deepspeed
import pytest
import torch
from deepspeed.utils import safe_get_full_fp32_param

from tests.harness.parity import (
    assert_same_changes,
    backward_on,
    batch,
    make_engine,
    make_reference,
    update,
    weights_of,
)
from tests.harness.setups import tolerance_of
from tests.harness.traffic import Traffic


def trained(setup):
    engine = make_engine(setup)
    for number in range(2):
        backward_on(engine, number)
        update(engine)
    return engine


@pytest.mark.parametrize(
    ("world", "setup"),
    [(2, "z3-autocast"), (2, "z3-autocast16"), (3, "z3-bf16"), (1, "z3-fp16"), (2, "z3-offload-params")],
)
def test_each_is_its_master_weight_after_an_update(world, setup):
    for param in trained(f"{setup}-persistent").parameters():
        if param.requires_grad:
            assert torch.equal(param.cpu(), safe_get_full_fp32_param(param).to("cpu", param.dtype))


@pytest.mark.ranks(3)
def test_one_collective_gathers_them_all():
    engine = trained("z3-bf16-persistent")
    backward_on(engine, 2)
    with Traffic() as traffic:
        update(engine)
        engine(batch(engine, 3))
    assert any(not param.requires_grad for param in engine.parameters())
    assert sum("gather" in name for name, _ in traffic.collectives) == 1


def through_gathered_parameters(param):
    with deepspeed.zero.GatheredParameters(param, modifier_rank=0):
        param.data.mul_(0.5)


def through_its_partition(param):
    getattr(param, "ds_tensor", param).data.mul_(0.5)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("edit", [through_gathered_parameters, through_its_partition])
def test_an_edit_of_a_frozen_one_outlasts_the_update(edit):
    def loop(engine):
        for number in range(3):
            backward_on(engine, number)
            edit(engine.module.frozen.weight)
            update(engine)

    engine, reference = make_engine("z3-persistent"), make_reference("z3-persistent")
    start = weights_of(reference)
    loop(engine), loop(reference)
    assert_same_changes(engine, reference, start, tolerance_of("z3"))


@pytest.mark.ranks(2)
def test_their_memory_is_freed_with_them():
    engine = trained("z3-bf16-persistent")
    weight = engine.module.first.weight
    weight.data_ptr()
    with torch._C.DisableTorchFunctionSubclass():
        storage = weakref.ref(weight.untyped_storage())
    assert storage() is not None
    engine.empty_partition_cache()
    assert storage() is None
