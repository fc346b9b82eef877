"""Each kind of optimizer keeps its state through a change of what is trained."""

from unittest import mock

import pytest
import torch

from dsdecouple.optimizers import owners
from tests.changes import loops
from tests.gradients import test_experts
from tests.harness.experts import Dense, Sparse
from tests.harness.parity import assert_close, make_engine, make_reference, weights_of
from tests.harness.setups import tolerance_of
from tests.optimizers import zoo
from tests.optimizers.twins import Twins, some_parts

pytestmark = pytest.mark.ranks(2)


def unfreeze(twins, name):
    for each in (twins.engine, twins.reference):
        each.module.get_submodule(name).requires_grad_(True)
    return twins


@pytest.mark.parametrize("setup", ["z0-bf16", "z2", "z3-bf16-subgroups"])
@pytest.mark.parametrize("name", zoo.ZOO)
def test_unfreezing(name, setup):
    with mock.patch.object(owners, "_BUCKET", 20):
        twins = Twins(setup, zoo.make(name), zoo.tolerance_of(name)).train(range(3), some_parts)
        unfreeze(twins, "frozen").train(range(3, 8), some_parts).check()


@pytest.mark.parametrize("world", [1, 3])
@pytest.mark.parametrize("setup", ["z1", "z2-bf16-offload", "z3"])
@pytest.mark.parametrize("kind", ["AdamW", "Adagrad", "Adafactor"])
def test_groups_that_are_frozen_or_new(kind, setup, world):
    if kind == "Adagrad" and zoo.MERGES_ADAGRADS_GROUPS:
        return

    def optimizer(model):
        eps = {} if kind == "Adafactor" else {"eps": 1e-2}
        groups = [{"params": list(each.parameters())} for each in (model.first, model.last)]
        return getattr(torch.optim, kind)(groups, lr=0.02, **eps)

    twins = Twins(setup, optimizer, model=loops.Staged)
    for each in (twins.engine, twins.reference):
        each.module.middle.requires_grad_(False)
        each.module.tied.requires_grad_(False)
    unfreeze(twins.train(range(2)), "first").train(range(2, 4))
    for each, optimizer in zip((twins.engine, twins.reference), twins.optimizers, strict=True):
        optimizer.add_param_group({"params": each.module.frozen.parameters(), "lr": 0.05})
    unfreeze(twins, "frozen").train(range(4, 6)).check()


@pytest.mark.parametrize("setup", ["z0", "z0-bf16", "z1", "z2", "z2-fp16"])
def test_unfreezing_experts(setup):
    def run(make, model):
        engine = make(setup, model=lambda: freeze(model(), True), optimizer=test_experts.sgd)
        norms = loops.train(engine, range(2))
        freeze(engine.module, False)
        return engine, norms + loops.train(engine, range(2, 5))

    def freeze(model, is_frozen):
        for name, param in model.named_parameters():
            param.requires_grad_(not (is_frozen and "experts" in name and name.endswith("weight")))
        return model

    start = weights_of(make_reference(setup, model=Dense))
    (engine, norms), (reference, expected) = run(make_engine, lambda: Sparse(2)), run(make_reference, Dense)
    assert_close(norms, expected, tolerance_of(setup))
    rename, expected = engine.module.dense_name, weights_of(reference)
    changes = {rename(name): weight - start[rename(name)] for name, weight in weights_of(engine).items()}
    assert_close(changes, {name: expected[name] - start[name] for name in changes}, tolerance_of(setup))
