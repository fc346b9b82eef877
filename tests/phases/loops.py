"""Training loops that mean the same in PyTorch and under the layer. Each returns what it has seen."""

import math

from tests.harness.parity import backward_on, loss_on, update


def all_four_phases(engine):
    seen = []
    for number in range(6):
        backward_on(engine, number)
        seen.append(update(engine, 0.9))
    return seen


def changing_threshold(engine):
    seen = []
    for number, threshold in enumerate([0.1, 0.1, 50.0, 50.0, 0.7, 0.7]):
        backward_on(engine, number)
        seen.append(update(engine, threshold))
    return seen


def skipped_window(engine):
    for number in range(6):
        backward_on(engine, number)
        if engine.accumulation_boundary():
            if number not in (1, 3):
                engine.optimizer_step()
            engine.zero_grad()


def short_window(engine):
    seen = []
    for number in range(6):
        backward_on(engine, number)
        seen.append(engine.accumulation_boundary(force=number in (0, 3)))
        if seen[-1]:
            seen.append(engine.optimizer_step())
            engine.zero_grad()
    return seen


def several_backwards(engine):
    for number in range(0, 12, 3):
        for part in range(3):
            backward_on(engine, number + part)
        update(engine)


def update_without_boundary(engine):
    for number in range(4):
        backward_on(engine, number)
        if number != 1:
            engine.optimizer_step()
            engine.zero_grad()


def nan_batch(engine):
    seen = []
    for number in range(8):
        engine.backward(loss_on(engine, number) * {2: math.nan, 5: math.inf}.get(number, 1.0))
        seen.append(update(engine, 5.0))
    return seen


def zero_grad_first(engine):
    for window in range(3):
        engine.zero_grad()
        for number in range(2):
            backward_on(engine, 2 * window + number)
            engine.accumulation_boundary()
        engine.optimizer_step()


def zero_grad_between_forward_and_backward(engine):
    for number in range(3):
        loss = loss_on(engine, number)
        engine.zero_grad()
        engine.backward(loss)
        engine.optimizer_step()


def zero_grad_mid_window(engine):
    for number in range(6):
        backward_on(engine, number)
        if number in (2, 5):
            engine.zero_grad()
        update(engine)
        if number == 0:
            engine.zero_grad()


def zeros_in_place_of_none(engine):
    backward_on(engine, 0)
    seen = [engine.optimizer_step()]
    engine.zero_grad(set_to_none=False)
    seen.append(engine.optimizer_step())  # Momentum and decay go on.
    backward_on(engine, 1)
    seen.append(engine.optimizer_step())
    engine.zero_grad()
    return [*seen, engine.optimizer_step()]


def no_zero_grad(engine):
    for number in range(4):
        backward_on(engine, number)
        if engine.accumulation_boundary():
            engine.clip_grad_norm_(0.8)
            engine.optimizer_step()
    return engine.optimizer_step()


def clip_then_step(engine):
    for number in range(6):
        backward_on(engine, number)
        if number % 2:
            engine.clip_grad_norm_(0.3)
        engine.step()


def boundary_then_step(engine):
    for number in range(6):
        backward_on(engine, number)
        if engine.accumulation_boundary():
            engine.clip_grad_norm_(math.inf)
        engine.step()


def clip_mid_window(engine):
    seen = []
    for number in range(4):
        backward_on(engine, number)
        seen += [engine.clip_grad_norm_(0.2 + number), update(engine)]
    return seen


def boundary_without_backward(engine):
    seen = [update(engine), update(engine)]
    for number in range(2):
        backward_on(engine, number)
        seen += [update(engine), update(engine)]
    return seen


def backward_between_update_and_zero_grad(engine):
    for number in range(0, 6, 2):
        engine.zero_grad()
        backward_on(engine, number)
        engine.optimizer_step()
        backward_on(engine, number + 1)
    return engine.grad_norm()


def scheduler_by_hand(engine):
    for number in range(4):
        backward_on(engine, number)
        engine.optimizer_step(step_scheduler=False)
        if number % 2:
            engine.scheduler_step()
        engine.zero_grad()
    return [group["lr"] for group in engine.optimizer.param_groups]


LOOPS = [
    all_four_phases,
    changing_threshold,
    skipped_window,
    short_window,
    several_backwards,
    update_without_boundary,
    nan_batch,
    zero_grad_first,
    zero_grad_between_forward_and_backward,
    zero_grad_mid_window,
    zeros_in_place_of_none,
    no_zero_grad,
    clip_then_step,
    boundary_then_step,
    clip_mid_window,
    boundary_without_backward,
    backward_between_update_and_zero_grad,
    scheduler_by_hand,
]
