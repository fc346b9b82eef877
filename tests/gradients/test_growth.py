"""A call about one parameter costs the same however many others there are, so a loop of calls is linear."""

import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import dsdecouple
from tests.harness import models
from tests.harness.parity import batch, make_engine

SOURCE = str(Path(dsdecouple.__file__).parent)


def entered(block):
    with block:
        pass


CALLS = {
    "grad_norm": lambda engine, layer: engine.grad_norm(params=layer),
    "clip_grad_norm_": lambda engine, layer: engine.clip_grad_norm_(1e-9, params=layer),
    "clip_grad_value_": lambda engine, layer: engine.clip_grad_value_(1e-9, params=layer),
    "scale_grads_": lambda engine, layer: engine.scale_grads_(0.5, params=layer),
    "get_grad": lambda engine, layer: engine.get_grad(layer.bias),
    "set_grad": lambda engine, layer: engine.set_grad(layer.bias, torch.ones(5)),
    "gathered_grads": lambda engine, layer: entered(engine.gathered_grads(layer)),
    "keep_gathered": lambda engine, layer: entered(engine.keep_gathered(layer)),
    "a joint clip": lambda _, layer: dsdecouple.clip_grad_norm_(layer.parameters(), 1e-10),
    "zero_grad": lambda _, layer: layer.zero_grad(),
}


def lines_run(call, *arguments):
    """In the layer's own source."""
    count = 0

    def trace(frame, event, _argument):
        nonlocal count
        count += event == "line"
        return trace if frame.f_code.co_filename.startswith(SOURCE) else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        call(*arguments)
    finally:
        sys.settrace(before)
    return count


def lines_of_each_call(setup, layers):
    def model():
        return nn.Sequential(*(nn.LayerNorm(5) for _ in range(layers)))

    engine = make_engine(setup, model=model, optimizer=models.plain_sgd)
    engine.backward(engine(batch(engine, 0).to(next(engine.parameters()).dtype)).float().exp().mean())
    engine.accumulation_boundary()
    lines = {name: lines_run(call, engine, engine.module[-1]) for name, call in CALLS.items()}
    engine.destroy()
    return lines


@pytest.mark.ranks(1)
@pytest.mark.parametrize("setup", ["z0", "z0-bf16", "z2-bf16", "z3-persistent"])
def test_a_call_about_one_layer_does_nothing_for_the_others(setup):
    few, many = (lines_of_each_call(setup, layers) for layers in (2, 42))
    # A branch may differ, but a loop over the others would add a line for each of them.
    assert {name: (few[name], lines) for name, lines in many.items() if lines >= few[name] + 40} == {}
