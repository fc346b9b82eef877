"""Sequence, expert and tensor parallelism beside data parallelism give one process's result."""

import math

import pytest
import torch
import torch.distributed as dist

from dsdecouple import UnsupportedError
from tests.harness import models
from tests.harness.parity import assert_close, assert_identical, update, weights_of
from tests.harness.reference import Reference
from tests.harness.setups import BASIC, STAGES, tolerance_of
from tests.parallel import kinds

pytestmark = pytest.mark.ranks(4)


def cases(setups, names=kinds.NAMES):
    return pytest.mark.parametrize(("name", "setup"), [(name, setup) for name in names for setup in setups])


def close_enough(setup):
    """A change of 1e-2 in a weight of 1 is rounded by 1e-5, in each update."""
    return max(tolerance_of(setup), 1e-4)


def train(kind, engine, numbers):
    norms = []
    for number in numbers:
        engine.backward(kind.loss(engine, number))
        norms.append(update(engine, 0.5))
    return norms


def reading_and_editing(kind, engine):
    """Returns norms, and gradients by name."""
    named, norms, grads = dict(engine.module.named_parameters()), [], []
    engine.start_phases()
    for number in range(6):
        inputs = [engine.module.model.layers, engine.module.model.norm] if number in (2, 3) else None
        engine.backward(kind.loss(engine, number), inputs=inputs)
        if number == 0:  # In mid-window.
            norms += [engine.grad_norm(), engine.grad_norm(math.inf), engine.grad_norm(1.0)]
            grads.append({name: engine.get_grad(param) for name, param in named.items()})
            engine.scale_grads_(0.5)
        if number == 4:
            engine.clip_grad_value_(0.02)
            engine.set_grad(engine.module.model.norm.weight, torch.full((16,), 0.05))
        if not engine.accumulation_boundary():
            continue
        norms.append(torch.stack([norm.cpu() for norm in engine.grad_norms().values()]).norm())
        for param in (each for each in named.values() if each.grad is not None and each.ndim > 1):
            param.grad.mul_(2).add_(param.detach(), alpha=0.01)
        grads.append({name: param.grad.clone() for name, param in named.items() if param.grad is not None})
        norms.append(torch.nn.utils.clip_grad_norm_(named.values(), 0.3))
        assert norms[-1] > 0.3
        engine.optimizer_step()
        engine.zero_grad()
    return norms, grads


@cases([*BASIC, "z1-bf16-accum32", "z2-fp16", "z2-offload", "z3-offload", "z3-allreduce", "z2-overlap"])
def test_phases_inputs_reads_and_edits(name, setup):
    kind = kinds.named(name, setup)
    reference = kind.reference(setup, gas=2)
    expected_norms, expected_grads = reading_and_editing(kind, reference)
    with kinds.own_groups():
        engine = kind.engine(setup, gas=2)
        norms, grads = reading_and_editing(kind, engine)
        assert_close(norms, expected_norms, close_enough(setup))
        for actual, wholes in zip(grads, expected_grads, strict=True):
            kind.assert_parts(actual, wholes, close_enough(setup))
        kind.assert_changes(weights_of(engine), reference, close_enough(setup))


@pytest.mark.parametrize("setup", ["z0", "z2", "z3"])
def test_whole_weights_whose_gradient_the_ranks_share(setup):
    test_phases_inputs_reads_and_edits("head norms", setup)


@cases(STAGES, ["AutoTP"])
def test_the_norm_of_a_split_weight_is_the_whole_ones(name, setup):
    def norms(engine):
        engine.backward(kind.loss(engine, 0))
        return engine.grad_norms(), engine.grad_norm(params=engine.module.model.layers[0].mlp)

    kind = kinds.named(name)
    expected = norms(kind.reference(setup))
    with kinds.own_groups():
        assert_close(norms(kind.engine(setup)), expected, 1e-5)


@cases([*STAGES, "z0-bf16", "z2-bf16", "z3-bf16"])
def test_a_resume(name, setup, tmp_path):
    def start(engine):
        """The head misses an update, and so has a step count of its own."""
        engine.start_phases()
        for number in range(2):
            engine.backward(kind.loss(engine, number), inputs=engine.module.model)
            update(engine, 0.5)
        train(kind, engine, range(2, 4))

    kind, options = kinds.named(name, setup), {"optimizer": models.adamw, "gas": 2}
    reference = kind.reference(setup, **options)
    start(reference)
    train(kind, reference, range(4, 8))
    with kinds.own_groups():
        engine = kind.engine(setup, **options)
        start(engine)
        engine.save_checkpoint(tmp_path)
        fresh = kind.engine(setup, seed=1, **options)
        fresh.load_checkpoint(tmp_path)
        for each in (engine, fresh):
            train(kind, each, range(4, 8))
        assert_identical(weights_of(fresh), weights_of(engine))
        kind.assert_changes(weights_of(fresh), reference, close_enough(setup))


@cases(["z0", "z1", "z3"])
def test_unfreezing_and_a_nan_on_one_rank(name, setup):
    def loop(engine):
        norms = train(kind, engine, range(2))
        engine.module.requires_grad_(True)
        is_spoiled = isinstance(engine, Reference) or dist.get_rank() == 3
        engine.backward(kind.loss(engine, 2) * (math.nan if is_spoiled else 1))
        assert not update(engine)[1]
        return norms + train(kind, engine, range(3, 5))

    def freeze(model):
        model.model.layers[0].self_attn.requires_grad_(False)

    kind = kinds.named(name)
    reference = kind.reference(setup, prepare=freeze)
    expected = loop(reference)
    with kinds.own_groups():
        engine = kind.engine(setup, prepare=freeze)
        assert_close(loop(engine), expected, 1e-4)
        kind.assert_changes(weights_of(engine), reference, 1e-4)


@cases(["z2", "z3"])
@pytest.mark.parametrize("reader", [0, 3])
def test_one_rank_reads_alone_and_all_edit_the_weights(reader, name, setup):
    def loop(engine):
        engine.start_phases()
        engine.backward(kind.loss(engine, 0))
        engine.accumulation_boundary()
        named, seen = dict(engine.module.named_parameters()), None
        if isinstance(engine, Reference) or dist.get_rank() == reader:
            seen = [
                {key: each.clone() for key, each in read.items()}
                for read in (named, {key: p.grad for key, p in named.items()})
            ]
        engine.clip_grad_norm_(0.5)
        engine.optimizer_step()
        engine.zero_grad()
        for param in named.values():
            param.data.copy_(param.data.clone().clamp(-0.2, 0.2))
        if not isinstance(engine, Reference):
            if dist.get_rank() == reader:
                assert all(param.abs().max() <= 0.2 for param in named.values())
            dist.barrier()
        train(kind, engine, [1])
        return seen

    kind = kinds.named(name)
    reference = kind.reference(setup)
    expected = loop(reference)
    with kinds.own_groups():
        engine = kind.engine(setup)
        for actual, wholes in zip(loop(engine) or (), expected, strict=False):
            kind.assert_parts(actual, wholes, 1e-5)
        kind.assert_changes(weights_of(engine), reference, 1e-4)


@cases(["z0", "z3"], ["AutoEP", "AutoTP"])
def test_torchs_clip_inside_gathered_grads(name, setup):
    def loop(engine):
        engine.backward(kind.loss(engine, 0))
        engine.accumulation_boundary()
        with engine.gathered_grads():
            norm = torch.nn.utils.clip_grad_norm_(engine.module.parameters(), 0.3)
        engine.optimizer_step()
        return norm

    kind = kinds.named(name)
    reference = kind.reference(setup)
    expected = loop(reference)
    with kinds.own_groups():
        engine = kind.engine(setup)
        assert_close(loop(engine), expected, 1e-5)
        kind.assert_changes(weights_of(engine), reference, 1e-4)


def adafactor(model):
    return torch.optim.Adafactor(models.groups_of(model), lr=0.02)


@cases(["z0", "z2", "z3"], ["Ulysses"])
def test_ulysses_takes_an_optimizer_of_whole_tensors(name, setup):
    kind = kinds.named(name)
    reference = kind.reference(setup, adafactor)
    train(kind, reference, range(3))
    with kinds.own_groups():
        engine = kind.engine(setup, adafactor)
        train(kind, engine, range(3))
        kind.assert_changes(weights_of(engine), reference, 1e-4)


@cases(["z0", "z0-bf16", "z2", "z3"], ["AutoEP", "AutoTP"])
def test_split_weights_refuse_it(name, setup):
    with kinds.own_groups(), pytest.raises(UnsupportedError, match=f"Adafactor needs whole tensors.*{name}"):
        kinds.named(name).engine(setup, adafactor).start_phases()
