"""Loops that read and edit gradients. Each returns what it has seen."""

import math

import torch

from tests.harness.parity import backward_on, update


def look(engine):
    model = engine.module
    return [
        engine.grad_norm(),
        engine.grad_norms(),
        engine.grad_norm(math.inf, params=model.first),
        engine.get_grad(model.middle.weight),
    ]


def reads_everywhere(engine):
    seen = [look(engine)]
    for number in range(4):
        backward_on(engine, number)
        seen.append(look(engine))
        if engine.accumulation_boundary():
            seen += [engine.clip_grad_norm_(0.3), look(engine), engine.optimizer_step(), look(engine)]
            engine.zero_grad()
            seen.append(look(engine))
    return seen


def every_norm(engine):
    backward_on(engine, 0)
    seen = [(engine.grad_norm(p), engine.grad_norms(p)) for p in (0.5, 1, 2, 3.5, math.inf)]
    seen += [engine.clip_grad_norm_(2.0, 1), engine.clip_grad_norm_(0.05, "inf"), engine.grad_norm()]
    engine.optimizer_step()
    return seen


def edits_everywhere(engine):
    model, seen = engine.module, []
    edits = [
        lambda: engine.scale_grads_(-1.5, params=[model.first, model.last.bias]),
        lambda: engine.clip_grad_value_(0.05),
        lambda: engine.set_grad(model.last.bias, torch.tensor([0.75])),
        lambda: engine.clip_grad_norm_(0.05, params=model.middle),
        lambda: engine.scale_grads_(torch.tensor(0.5)),
        lambda: engine.set_grad(model.first.weight, torch.arange(35.0).view(7, 5) / 64),
    ]
    for number, edit in enumerate(edits):
        backward_on(engine, number)
        edit()
        seen += [engine.grad_norms(), update(engine, 1.0)]
    return seen


def edit_after_the_clip(engine):
    seen = []
    for number, value in enumerate([math.nan, 2.0]):
        backward_on(engine, number)
        engine.accumulation_boundary(force=True)
        engine.clip_grad_norm_(0.1)
        engine.set_grad(engine.module.last.bias, torch.tensor([value]))
        seen += [engine.optimizer_step(), engine.grad_norm()]
        engine.zero_grad()
    return seen


def plain_pytorch_inside_gathered_grads(engine):
    model, seen = engine.module, []
    for number in range(4):
        backward_on(engine, number)
        with engine.gathered_grads():
            seen.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.7))
            model.first.weight.grad.add_(model.first.weight.detach(), alpha=0.1)
            model.last.weight.grad = torch.ones_like(model.last.weight.grad) / 8
            assert model.first.weight.grad.dtype == torch.float32
            assert (model.frozen.weight.shape, model.frozen.weight.grad) == ((7, 7), None)
        with engine.gathered_grads(model.tied.parameters()):
            model.tied.weight.grad[2:4] = 0
            model.tied.bias.grad = None
        seen.append(update(engine))
    return seen


def gradient_without_a_backward(engine):
    engine.set_grad(engine.module.first.bias, torch.ones(7))
    seen = [engine.grad_norm(), engine.get_grad(engine.module.last.bias), engine.optimizer_step()]
    backward_on(engine, 0)
    engine.set_grad(engine.module.last.weight, None)
    return [*seen, engine.get_grad(engine.module.first.bias), engine.optimizer_step()]


def edit_then_stock_step(engine):
    for number in range(4):
        backward_on(engine, number)
        engine.scale_grads_(0.5)
        engine.step()


def changing_subsets(engine):
    model = engine.module
    subsets = [model.first, model.last, [model.last.bias], [model.last.bias], engine, model.middle]
    for number, subset in enumerate([*subsets, model.tied.bias, model.first]):
        backward_on(engine, number, inputs=subset)
        update(engine, 0.7)


def frozen_for_a_while(engine):
    for number in range(6):
        engine.module.first.requires_grad_(number in (0, 4, 5))
        backward_on(engine, number)
        update(engine, 0.7)
    backward_on(engine, 6)
    engine.module.first.requires_grad_(False)  # It keeps the gradient that it has.
    engine.optimizer_step()
    engine.module.first.requires_grad_(True)


LOOPS = [
    reads_everywhere,
    every_norm,
    edits_everywhere,
    edit_after_the_clip,
    plain_pytorch_inside_gathered_grads,
    gradient_without_a_backward,
    edit_then_stock_step,
    changing_subsets,
    frozen_for_a_while,
]
