"""Optimizers of each kind under Accelerate, and several on one model."""

import contextlib

import pytest
import schedulefree
import torch
import torch.distributed as dist
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from torch import nn

import dsdecouple
from tests.accelerate_opt_in import runs
from tests.harness import disks, models
from tests.harness.parity import assert_close, assert_identical
from tests.harness.setups import STAGES
from tests.optimizers import twins, zoo

on_two_ranks = runs.on_two_ranks


def weights(model):
    """Of the model itself, since `runs.weights()` knows only the first optimizer's masters."""
    if not runs.is_engine(model):
        return runs.weights(model)
    with model.keep_gathered():
        return {name: param.detach().float().cpu().clone() for name, param in model.module.named_parameters()}


def outcome(script, setup, **options):
    with runs.fresh_process("engine" if setup == runs.DDP else "accelerate"):
        start = runs.weights(runs.net())
        model, *results = script(runs.make_accelerator(setup, **options))
        return [{name: weight - start[name] for name, weight in weights(model).items()}, *results]


def assert_as_ddp(script, setup, tolerance=1e-4, oracle=None, config=None, **options):
    expected = outcome(oracle or script, runs.DDP, **options)
    assert any(change.any() for change in expected[0].values())
    assert_close(outcome(script, setup, config=config, **options), expected, tolerance)


def with_two(accelerator, first=zoo.muon, second=zoo.adamw_for_the_rest, seed=0):
    model = runs.net(seed)
    optimizers = [first(model), second(model)]
    schedulers = [
        torch.optim.lr_scheduler.ExponentialLR(*pair) for pair in zip(optimizers, (0.9, 0.7), strict=True)
    ]
    model, *prepared = accelerator.prepare(model, *optimizers, *schedulers)
    return model, prepared[:2], prepared[2:]


def train(accelerator, model, optimizers, schedulers, numbers, max_norm=0.5):
    norms = []
    for number in numbers:
        with accelerator.accumulate(model):
            accelerator.backward(twins.loss_on(model, number))
            if accelerator.sync_gradients and max_norm:
                norms.append(accelerator.clip_grad_norm_(model.parameters(), max_norm))
            for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
    return norms


def sgd_of(part):
    return lambda model: torch.optim.SGD(part(model), lr=0.1, momentum=0.5)


@on_two_ranks
@pytest.mark.parametrize("setup", ["z0-bf16", *STAGES])
@pytest.mark.parametrize("name", zoo.ONE_OF_EACH)
def test_each_kind_with_a_resume_half_way(name, setup, tmp_path):
    def script(accelerator):
        for numbers in (range(3), range(3, 6)):
            accelerator.free_memory()
            model = runs.net()
            make = (
                zoo.of_groups(schedulefree.AdamWScheduleFree, lr=0.05, eps=0.1)
                if name == "schedule-free"
                else zoo.make(name)
            )
            model, optimizer = accelerator.prepare(model, make(model))
            if numbers.start:
                accelerator.load_state(tmp_path / str(accelerator.distributed_type))
            optimizer.train()
            runs.train(accelerator, model, optimizer, numbers)
            optimizer.eval()
            accelerator.save_state(tmp_path / str(accelerator.distributed_type))
            accelerator.wait_for_everyone()
        return [model]

    assert_as_ddp(script, setup, 0.1 if "bf16" in setup else 1e-4)


@on_two_ranks
@pytest.mark.parametrize("setup", [*STAGES, "z2-offload", "z3-offload", "z3-persistent"])
def test_muon_and_adamw_with_a_joint_clip_and_a_scheduler_each(setup):
    def script(accelerator):
        model, optimizers, schedulers = with_two(accelerator)
        norms = train(accelerator, model, optimizers, schedulers, range(6))
        return model, norms, [optimizer.param_groups[0]["lr"] for optimizer in optimizers]

    assert_as_ddp(script, setup, 1e-2, gradient_accumulation_steps=2)


@on_two_ranks
@pytest.mark.parametrize("setup", ["z0", "z2", "z3"])
def test_the_models_own_methods_cover_both_optimizers(setup):
    def steps(accelerator, edit, reset):
        model, optimizers, _ = with_two(accelerator, sgd_of(zoo.matrices), sgd_of(zoo.vectors))
        seen, last = [], model.module.last
        for number in range(3):
            accelerator.backward(twins.loss_on(model, number))
            seen.append(edit(model, last))
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            reset(model, optimizers[1], last.bias)
        return model, seen

    def by_torch(model, last):
        named = {name: p for name, p in model.module.named_parameters() if p.requires_grad}
        seen = [{name: p.grad.norm() for name, p in named.items()}, last.bias.grad.clone()]
        seen.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5))
        for param in named.values():
            param.grad.mul_(3.0).clamp_(-0.4, 0.4)
        last.bias.grad = torch.ones_like(last.bias)
        model.module.first.bias.grad += model.module.first.bias.detach() + last.weight.grad.sum()
        return [*seen, nn.utils.get_total_norm([last.weight.grad, last.bias.grad], 1)]

    def by_model(model, last):
        seen = [model.grad_norms(), model.get_grad(last.bias), model.clip_grad_norm_(0.5)]
        assert list(seen[0]) == [name for name, p in model.module.named_parameters() if p.requires_grad]
        model.scale_grads_(3.0)
        model.clip_grad_value_(0.4)
        model.set_grad(last.bias, torch.ones_like(seen[1]))
        with model.gathered_grads():
            model.module.first.bias.grad += model.module.first.bias.detach() + last.weight.grad.sum()
        for refused in (model.step, model.optimizer_step):
            with pytest.raises(dsdecouple.UnsupportedError, match="several optimizers"):
                refused()
        return [*seen, model.grad_norm(1, params=last)]

    def reset(model, optimizer, param):
        with model.gathered_optimizer_state() if runs.is_engine(model) else contextlib.nullcontext():
            del optimizer.state[param]

    assert_as_ddp(
        lambda accelerator: steps(accelerator, by_model, reset),
        setup,
        oracle=lambda accelerator: steps(accelerator, by_torch, reset),
    )


@on_two_ranks
@pytest.mark.parametrize("setup", ["z0-bf16", "z1-bf16-accum32", "z2-fp16-growing", "z3-bf16"])
def test_two_optimizers_in_16_bits(setup):
    def script(accelerator):
        model, *rest = with_two(accelerator, sgd_of(zoo.matrices), sgd_of(zoo.vectors))
        return model, train(accelerator, model, *rest, range(3), max_norm=2.0)

    assert_as_ddp(script, setup, 4e-2)


@on_two_ranks
@pytest.mark.parametrize("setup", ["z0", "z2", "z3"])
def test_a_written_threshold_is_for_both_optimizers(setup):
    def script(accelerator, max_norm=None):
        model, *rest = with_two(accelerator, sgd_of(zoo.matrices), sgd_of(zoo.vectors))
        train(accelerator, model, *rest, range(3), max_norm)
        return [model]

    assert_as_ddp(script, setup, oracle=lambda each: script(each, 0.5), config={"gradient_clipping": 0.5})


@on_two_ranks
@pytest.mark.parametrize("setup", ["z1", "z3"])
def test_a_second_optimizer_that_comes_later_and_steps_less_often(setup):
    def script(accelerator):
        module = runs.net()
        model, first = accelerator.prepare(module, sgd_of(zoo.matrices)(module))
        second = accelerator.prepare(sgd_of(zoo.vectors)(module))
        for number in range(4):
            accelerator.backward(runs.loss_of(model, number))
            for optimizer in (first, second)[: 1 + number % 2]:
                optimizer.step()
            model.zero_grad()
        return [model]

    assert_as_ddp(script, setup)


@on_two_ranks
@pytest.mark.parametrize("setup", ["z0-bf16", "z2-bf16", "z3-persistent"])
def test_two_optimizers_resume(setup, tmp_path):
    with runs.fresh_process():
        accelerator = runs.make_accelerator(setup)
        model, *rest = with_two(accelerator)
        train(accelerator, model, *rest, range(2))
        accelerator.save_state(tmp_path / "good")
        saved = weights(model)
        assert disks.fails_at(lambda: accelerator.save_state(tmp_path / "bad"), rank=0, number=1)
        train(accelerator, model, *rest, range(2, 4))
        expected = weights(model)

        accelerator.free_memory()
        model, *rest = with_two(accelerator, seed=1)
        assert not (tmp_path / "bad").exists()
        accelerator.load_state(tmp_path / "good")
        train(accelerator, model, *rest, range(2, 4))
        assert_identical(weights(model), expected)

        accelerator.free_memory()
        runs.prepared(accelerator)
        with pytest.raises(dsdecouple.DecoupleError, match="has 2 optimizers for Net, which now has 1"):
            accelerator.load_state(tmp_path / "good")
    if not setup.startswith("z0"):
        converted = get_fp32_state_dict_from_zero_checkpoint(tmp_path / "good", "pytorch_model")
        assert_close({name: converted[name].float() for name in saved}, saved, 2**-8)


def half(setup, folder, resumes):
    with runs.fresh_process():
        accelerator = runs.make_accelerator(setup, step_scheduler_with_optimizer=False)
        model, *rest = with_two(
            accelerator, lambda model: torch.optim.Adafactor(zoo.matrices(model), 0.1), seed=int(resumes)
        )
        if resumes:
            accelerator.load_state(folder)
        else:
            train(accelerator, model, *rest, range(2))
            with rest[0][1].engines[0].gathered_optimizer_state():
                del rest[0][1].state[model.module.last.bias]
            train(accelerator, model, *rest, [2])
            accelerator.save_state(folder)
        start = weights(model)
        train(accelerator, model, *rest, range(3, 5))
        changes = {name: weight - start[name] for name, weight in weights(model).items()}
        if resumes:
            assert_close([start, changes], torch.load(folder / "expected.pt"), 1e-4)
        elif dist.get_rank() == 0:
            torch.save([start, changes], folder / "expected.pt")


@pytest.mark.parametrize("setup", ["z2", "z3-subgroups"])
def test_two_optimizers_resume_on_another_number_of_ranks(setup, on_ranks, tmp_path):
    on_ranks(2, half, setup=setup, folder=tmp_path, resumes=False)
    on_ranks(3, half, setup=setup, folder=tmp_path, resumes=True)


@on_two_ranks
@pytest.mark.parametrize("together", [True, False])
def test_a_parameter_in_two_optimizers_is_refused(together):
    with runs.fresh_process():
        accelerator, model = runs.make_accelerator("z2"), runs.net()
        items = [model, models.sgd(model), models.sgd(model.last)]
        if not together:
            accelerator.prepare(items.pop(0), items.pop(0))
        with pytest.raises(dsdecouple.UnsupportedError, match=r"Two optimizers have last\.weight"):
            accelerator.prepare(*items)
        assert len(accelerator._models) == (not together)


def over_two_models(accelerator, make):
    first, second = runs.net(outputs=5), runs.net(1)
    return accelerator.prepare(first, second, make(nn.ModuleList([first, second])))


@on_two_ranks
@pytest.mark.parametrize("setup", ["z0", "z3"])
@pytest.mark.parametrize("name", ["schedule-free", "LAMB"])
def test_one_optimizer_over_two_models(name, setup):
    def script(accelerator):
        first, second, optimizer = over_two_models(accelerator, zoo.make(name))
        source, fired = getattr(optimizer, "source", optimizer.optimizer), []
        source.register_step_post_hook(lambda *_: fired.append(source.param_groups[0].get("k")))
        runs.train(accelerator, lambda x: second(first(x)), optimizer)
        optimizer.eval()
        return fired if name == "schedule-free" else len(fired)

    runs.assert_as_ddp(script, setup)


@on_two_ranks
def test_one_that_looks_across_tensors_is_refused_there():
    with runs.fresh_process(), pytest.raises(dsdecouple.UnsupportedError, match="into one module"):
        over_two_models(runs.make_accelerator("z0"), zoo.prodigy)
