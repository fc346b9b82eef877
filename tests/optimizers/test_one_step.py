"""One update is one `step()`, for hooks and for counts."""

from unittest import mock

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import dsdecouple
from dsdecouple.optimizers import elementwise, owners
from tests.harness import models
from tests.harness.parity import assert_close, backward_on, check, make_engine, update
from tests.optimizers import zoo
from tests.optimizers.twins import Twins, run, some_parts

pytestmark = pytest.mark.ranks(2)
SETUPS = ["z0-bf16", "z1-bf16-accum32", "z2", "z3-subgroups", "z3-bf16-offload"]


def in_small_calls():
    return mock.patch.multiple(elementwise, _BATCH=10), mock.patch.multiple(owners, _BUCKET=10)


def own(engine):
    return getattr(engine, "basic_optimizer", None) or engine.optimizer


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("name", ["Adam", "Adagrad", *zoo.ONE_OF_EACH])
def test_hooks_fire_once(name, setup):
    engine, fired = make_engine(setup, optimizer=zoo.make(name)), []
    optimizer = engine.basic_optimizer
    optimizer.register_step_pre_hook(lambda each, *_: fired.append(("pre", each)))
    optimizer.register_step_post_hook(lambda each, *_: fired.append(("post", each)))
    batches, buckets = in_small_calls()
    with batches, buckets, register_optimizer_step_post_hook(lambda each, *_: fired.append(("global", each))):
        run(engine, range(2), some_parts)
    assert fired == [(when, optimizer) for when in ("pre", "post", "global")] * 2


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("name", ["group count", "own count", "schedule-free", "Prodigy"])
def test_counts_advance_once(name, setup):
    batches, buckets = in_small_calls()
    with batches, buckets:
        twins = Twins(setup, zoo.make(name), scheduler=models.decaying).train(range(3), some_parts)
    ours, theirs = twins.optimizers
    assert [group["k"] for group in ours.param_groups] == [3, 3]
    for name in ("steps", "rates"):
        assert getattr(ours, name, None) == getattr(theirs, name, None)


def test_a_count_of_groups_with_a_gradient_is_known_on_every_rank():
    class Sparing(zoo.Lamb):
        def step(self, closure=None):
            for group in self.param_groups:
                group["used"] = group.get("used", 0) + any(p.grad is not None for p in group["params"])
            super().step()

    def by_layer(model):
        return Sparing([{"params": [param]} for param in model.parameters() if param.requires_grad])

    ours, theirs = Twins("z3", by_layer).train(range(4), some_parts).optimizers
    assert [group["used"] for group in ours.param_groups] == [group["used"] for group in theirs.param_groups]


@pytest.mark.parametrize("setup", ["z0-bf16", "z2", "z3-subgroups"])
def test_a_wrapper_of_step_is_called_once(setup):
    engine = make_engine(setup, optimizer=models.adamw)
    with mock.patch.object(engine.basic_optimizer, "step", wraps=engine.basic_optimizer.step) as step:
        run(engine, range(3), some_parts)
    assert step.call_count == 3


@pytest.mark.parametrize("setup", ["z0-bf16", "z2", "z3-bf16-subgroups", "z3-offload"])
@pytest.mark.parametrize("way", ["p.grad", "engine"])
def test_a_pre_hook_edits_the_gradient(setup, way):
    def loop(engine):
        def edit(optimizer, *_):
            if way == "engine":
                engine.clip_grad_norm_(0.3)
            for param in (param for group in optimizer.param_groups for param in group["params"]):
                if way == "p.grad" and param.grad is not None:
                    param.grad = param.grad.clamp(-0.1, 0.1)

        own(engine).register_step_pre_hook(edit)
        for number in range(4):
            backward_on(engine, number, inputs=some_parts(engine, number))
            update(engine)

    check(loop, setup)


@pytest.mark.parametrize("setup", ["z0-bf16", "z2", "z3-bf16"])
@pytest.mark.parametrize("name", ["Adam", "Adafactor", "Prodigy"])
def test_a_post_hook_sees_the_new_weights_and_their_rate(name, setup):
    twins, seen = Twins(setup, zoo.make(name), scheduler=models.decaying), ([], [])
    for each, optimizer, log in zip((twins.engine, twins.reference), twins.optimizers, seen, strict=True):

        def look(optimizer, *_, each=each, log=log):
            with each.keep_gathered():
                log.append(
                    [each.module.last.weight.detach().float().clone(), optimizer.param_groups[0]["lr"]]
                )

        optimizer.register_step_post_hook(look)
    twins.train(range(3)).check()
    assert_close(*seen, 2**-8 if "bf16" in setup else 1e-5)


@pytest.mark.parametrize("setup", ["z1", "z3", "z3-offload"])
def test_a_post_hook_edits_the_weights_in_its_groups(setup):
    def clamp(optimizer, *_):
        for param in optimizer.param_groups[0]["params"]:
            if param.requires_grad:
                param.data.clamp_(-0.2, 0.2)

    twins = Twins(setup, models.adamw)
    for optimizer in twins.optimizers:
        optimizer.register_step_post_hook(clamp)
    twins.train(range(3)).check()


def having_gradients(optimizer):
    return [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]


def normalizes(optimizer, *_):
    for param in having_gradients(optimizer):
        param.grad.div_(param.grad.square().sum().sqrt())


def limits_the_matrices(optimizer, *_):
    for param in optimizer.param_groups[0]["params"]:
        if param.requires_grad and param.ndim == 2:
            param.data.renorm_(2, 0, 0.3)


def attach(optimizer, when, code):
    if when == "wrapper":
        step = optimizer.step
        optimizer.step = lambda: (code(optimizer), step())
    else:
        getattr(optimizer, f"register_step_{when}_hook")(code)


NEEDING_WHOLE_TENSORS = [
    ("Adam", "pre", normalizes),
    ("Adam", "post", limits_the_matrices),
    ("Adam", "wrapper", normalizes),
    ("Adafactor", "pre", normalizes),
    ("Adafactor", "post", limits_the_matrices),
]


@pytest.mark.parametrize(("name", "when", "code"), NEEDING_WHOLE_TENSORS)
@pytest.mark.parametrize("setup", ["z0-fp16", "z3"])
def test_code_around_the_step_gets_whole_tensors_or_an_error(name, when, code, setup):
    def twins_with(kind):
        def make(model):
            optimizer = zoo.make(name)(model)
            attach(optimizer, when, code)
            if kind:
                dsdecouple.set_optimizer_kind(optimizer, kind)
            return optimizer

        return Twins(setup, make)

    is_refused = setup == "z3" and name == "Adam" and when != "pre"
    if is_refused:
        with pytest.raises(dsdecouple.UnsupportedError, match=r"step\(\) has a .*set_optimizer_kind"):
            twins_with(None).train(range(1))
    twins_with("global" if is_refused else None).train(range(3)).check()


def test_a_post_hook_that_only_logs_the_norms_of_shards_is_warned():
    twins = Twins("z2", zoo.make("Adam"))
    twins.optimizers[0].register_step_post_hook(
        lambda optimizer, *_: print([param.grad.norm() for param in having_gradients(optimizer)])
    )
    with pytest.warns(UserWarning, match="post hook that uses `norm`.*only this rank's flat shard"):
        twins.train(range(2)).check()


@pytest.mark.parametrize("name", ["Adam", "Adafactor"])
def test_a_hook_may_use_other_tensors_and_the_engine(name):
    twins, seen = Twins("z3", zoo.make(name)), ([], [])
    for each, optimizer, log in zip((twins.engine, twins.reference), twins.optimizers, seen, strict=True):

        def look(optimizer, *_, each=each, log=log):
            log.append([each.grad_norm(), torch.arange(4.0).mean()])
            with each.gathered_grads():
                log.append([each.module.last.weight.grad.norm(), each.module.last.weight.norm()])

        optimizer.register_step_pre_hook(look)
    twins.train(range(2)).check()
    assert_close(*seen, 1e-5)


@pytest.mark.parametrize("setup", ["z0-bf16", "z1", "z2-bf16-offload", "z3-subgroups", "z3-bf16-offload"])
def test_a_parameter_that_thaws_late_starts_its_own_count(setup):
    twins = Twins(setup, lambda model: torch.optim.AdamW(model.parameters(), lr=0.01))
    twins.train(range(12), lambda engine, _: [engine.module.middle, engine.module.tied, engine.module.last])
    twins.train(range(12, 15)).check()
