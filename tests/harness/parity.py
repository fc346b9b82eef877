"""Runs one loop on DeepSpeed and on plain PyTorch, and compares what each did to the weights."""

import contextlib

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_fp32_param

import dsdecouple
from dsdecouple.backend.params import requires_grad_flipped
from tests.harness import models
from tests.harness.reference import Reference
from tests.harness.setups import config_for, device, tolerance_of

_shared_runs = {}


def make_engine(setup, model=models.Net, optimizer=models.sgd, scheduler=None, seed=0, **config):
    module = models.seeded(model, seed).to(device())
    engine, *_ = deepspeed.initialize(
        model=module,
        optimizer=optimizer and optimizer(module),
        lr_scheduler=scheduler,
        config=config_for(setup, **config),
    )
    if "autocast16" in setup and optimizer:
        # torch starts at 65536, and skips the first updates while it comes down.
        scaler = engine.torch_autocast_z0_gradscaler or engine.optimizer.torch_autocast_gradscaler
        scaler.load_state_dict({**scaler.state_dict(), "scale": 64.0, "growth_interval": 2})
    return engine


def make_reference(setup, model=models.Net, optimizer=models.sgd, scheduler=None, seed=0, **config):
    module = models.seeded(model, seed).to(device())
    optimizer = optimizer and optimizer(module)
    return Reference(module, optimizer, scheduler and scheduler(optimizer), config_for(setup, **config))


@contextlib.contextmanager
def stock():
    """DeepSpeed without the layer."""
    dsdecouple.disable()
    try:
        yield
    finally:
        dsdecouple.enable("engine")


def batch(engine, number, width=5):
    """The global batch for the reference, and this rank's rows of it for an engine."""
    rows = models.global_batch(number, width).to(device(), non_blocking=True)  # A sync would hide races.
    return rows if isinstance(engine, Reference) else rows.chunk(dist.get_world_size())[dist.get_rank()]


def loss_on(engine, number, forward=None):
    x = batch(engine, number)
    return ((forward or engine)(x) - x.sum(1, keepdim=True).sin() - 1).square().mean()


def backward_on(engine, number, **kwargs):
    return engine.backward(loss_on(engine, number), **kwargs)


def update(engine, max_norm=None):
    """The loop of the guide, after its backward."""
    if not engine.accumulation_boundary():
        return None
    norm = engine.clip_grad_norm_(max_norm)
    applied = engine.optimizer_step()
    engine.zero_grad()
    return norm, applied


def refused(engine, error, text, call):
    """A call that an engine must refuse, and that the reference goes without."""
    if not isinstance(engine, Reference):
        with pytest.raises(error, match=text):
            call()


def is_released(param):
    """Whether ZeRO-3 has freed this parameter's whole tensor, whatever shape it shows."""
    with torch._C.DisableTorchFunctionSubclass():
        return param.numel() == 0


def weights_of(engine):
    """The master weights, whole, by name."""
    optimizer = engine.optimizer
    masters = {}
    for position, group in enumerate(getattr(optimizer, "fp16_groups", [])):
        if hasattr(optimizer, "fp32_groups"):
            masters.update(zip(group, optimizer.fp32_groups[position], strict=True))
        elif hasattr(optimizer, "fp32_groups_flat"):
            parts = optimizer.fp32_groups_flat[position].split([param.numel() for param in group])
            masters.update((param, part.view_as(param)) for param, part in zip(group, parts, strict=True))
    weights = {}
    for name, param in engine.module.named_parameters():
        if param in masters:
            weight = masters[param]
        elif _has_partitioned_master(optimizer, param):
            with requires_grad_flipped([] if param.requires_grad else [param]):  # Or ZeRO-3 gives None.
                weight = safe_get_full_fp32_param(param)
        else:
            with deepspeed.zero.GatheredParameters(param):
                weight = param.clone()
        weights[name] = weight.detach().float().cpu().clone()
    return weights


def _has_partitioned_master(optimizer, param):
    if getattr(optimizer, "round_robin_gradients", False):
        return False  # DeepSpeed's accessors mix these parameters up. They are fp32 in the tests.
    groups = [*getattr(optimizer, "fp16_groups", []), *getattr(optimizer, "bit16_groups", [])]
    return any(
        param is member for group in groups + getattr(optimizer, "bf16_groups", []) for member in group
    )


def assert_close(actual, expected, tolerance, what="value"):
    """Compare nested results. Tensors are compared by the norm of their difference."""
    if isinstance(expected, dict):
        assert list(actual) == list(expected), what
        if expected and all(torch.is_tensor(value) for value in expected.values()):
            actual, expected = (
                torch.cat([value.reshape(-1).cpu() for value in named.values()])
                for named in (actual, expected)
            )
        else:
            actual, expected = list(actual.values()), list(expected.values())
    if isinstance(expected, list | tuple):
        assert len(actual) == len(expected), what
        for position, pair in enumerate(zip(actual, expected, strict=True)):
            assert_close(*pair, tolerance, f"{what}[{position}]")
    elif torch.is_tensor(expected) or isinstance(expected, float):
        assert actual is not None, what
        actual, expected = (torch.as_tensor(value).detach().double().cpu() for value in (actual, expected))
        assert actual.shape == expected.shape, what
        if expected.isfinite().all():
            error = (actual - expected).norm() / expected.norm().clamp(min=1e-30)
            shown = f": {actual}, not {expected}" if expected.numel() < 12 else ""
            assert error <= tolerance, f"{what} is off by {error:.3g}{shown}"
        else:
            assert not actual.isfinite().all(), what
    else:
        assert actual == expected, f"{what} is {actual}, not {expected}"


def assert_same_changes(engine, reference, start, tolerance):
    actual, expected = weights_of(engine), weights_of(reference)
    for name, before in start.items():
        if torch.equal(expected[name], before):
            assert torch.equal(actual[name], before), f"{name} has moved"
    changes = [{name: weights[name] - start[name] for name in start} for weights in (actual, expected)]
    assert_close(*changes, tolerance, "the change of the weights")


def assert_identical(actual, expected):
    assert list(actual) == list(expected)
    for name, weight in expected.items():
        assert torch.equal(actual[name], weight), f"{name} differs by {(actual[name] - weight).abs().max()}"


def assert_as_stock(loop, setup, **options):
    """Run `loop(engine)` with and without the layer, and compare the weights bit for bit."""
    with stock():
        engine = make_engine(setup, **options)
        start = weights_of(engine)
        loop(engine)
        expected = weights_of(engine)
        engine.destroy()
    assert any(not torch.equal(start[name], expected[name]) for name in start)
    engine = make_engine(setup, **options)
    loop(engine)
    assert_identical(weights_of(engine), expected)
    return engine


def _in_pytorch(loop, specs):
    """The references after the loop, their weights before it, and its result.

    A function of a `loops` module depends on its arguments alone, so one run serves every setup.
    """
    is_shared = getattr(loop, "__module__", "").endswith(".loops") and not loop.__closure__
    key = (loop, *(_reference_key(setup, **options) for setup, options in specs)) if is_shared else None
    if key in _shared_runs:
        return _shared_runs[key]
    references = [make_reference(setup, **options) for setup, options in specs]
    starts = [weights_of(reference) for reference in references]
    run = references, starts, loop(*references)
    moved = [weights_of(reference) for reference in references]
    assert any(not torch.equal(a[name], b[name]) for a, b in zip(starts, moved, strict=True) for name in a)
    if is_shared:
        _shared_runs[key] = run
    return run


def _reference_key(setup, model=None, optimizer=models.sgd, scheduler=None, seed=0, **config):
    return model, optimizer, scheduler, seed, Reference.settings_in(config_for(setup, **config))


def check_many(loop, *specs):
    """Run `loop(*engines)` both ways. Each spec is a setup's name, or one with options for it."""
    specs = [(spec, {}) if isinstance(spec, str) else spec for spec in specs]
    tolerance = tolerance_of(*(setup for setup, _ in specs))
    references, starts, expected = _in_pytorch(loop, specs)

    engines = [make_engine(setup, **options) for setup, options in specs]
    assert_close(loop(*engines), expected, tolerance, "the loop's result")
    for engine, reference, start in zip(engines, references, starts, strict=True):
        assert_same_changes(engine, reference, start, tolerance)
    return engines


def check(loop, setup, **options):
    """Run `loop(engine)` both ways, and compare its result and the weights."""
    return check_many(loop, (setup, options))[0]
