"""Code that was written for PyTorch, and knows only `p.grad` and `p`. Each loop returns what it has seen."""

import torch
import torch.distributed as dist

from tests.harness.parity import backward_on, loss_on


def trained(engine):
    return {name: param for name, param in engine.module.named_parameters() if param.requires_grad}


def grads_in(module):
    grads = {name: param.grad for name, param in module.named_parameters()}
    return {name: grad.float().clone() for name, grad in grads.items() if grad is not None}


def grads_of(engine):
    return grads_in(engine.module)


def noise_like(tensor, seed):
    noise = torch.randn(tensor.shape, generator=torch.Generator().manual_seed(seed))
    return (noise / 16).to(tensor.device, tensor.dtype)


def edit(module, number=0):
    """In place, through `.data`, by assignment in either type, and by None."""
    module.first.weight.grad[:3] = 0
    module.first.bias.grad.data.add_(noise_like(module.first.bias.grad, number))
    module.middle.weight.grad = module.middle.weight.grad * -0.5
    module.last.weight.grad = noise_like(module.last.weight, number)
    if number % 2:
        module.tied.bias.grad = None


def windows(engine, count=3):
    """Yields after each last backward, before any call of the engine's."""
    for number in range(count):
        backward_on(engine, 2 * number)
        assert not engine.accumulation_boundary()
        backward_on(engine, 2 * number + 1)
        yield number


def edits_reach_the_clip_and_the_update(engine):
    seen = []
    for number in windows(engine):
        seen.append(grads_of(engine))
        edit(engine.module, number)
        assert engine.accumulation_boundary()
        seen += [engine.clip_grad_norm_(0.5), grads_of(engine)]
        engine.module.first.weight.grad[4] = 0.125  # After the clip.
        assert engine.optimizer_step()
        seen.append(grads_of(engine))
        engine.zero_grad()
        assert grads_of(engine) == {}
    return seen


def the_methods_and_dot_grad_agree(engine):
    seen, module = [], engine.module
    for number in windows(engine, 2):
        edit(module, number)
        seen += [engine.grad_norms(), engine.get_grad(module.first.weight), engine.get_grad(module.tied.bias)]
        engine.scale_grads_(-3, params=module.first)
        engine.clip_grad_value_(0.25, params=module.last)
        engine.set_grad(module.middle.bias, noise_like(module.middle.bias, 7).float())
        engine.set_grad(module.last.bias, None)
        seen.append(grads_of(engine))
        with engine.gathered_grads(module.first):
            module.first.weight.grad[5] = 0.5
        seen.append(grads_of(engine))
        engine.step()
    return seen


def more_backwards_after_an_edit(engine):
    seen = []
    for number in windows(engine, 2):
        edit(engine.module, number + 1)
        backward_on(engine, 10 + number)
        seen.append(grads_of(engine))
        engine.module.first.bias.grad.mul_(2)
        backward_on(engine, 20 + number, inputs=engine.module.last)
        seen.append(grads_of(engine))
        engine.step()
    return seen


def a_loop_with_no_call_of_the_layer(engine):
    for number in range(6):
        backward_on(engine, number)
        if number % 2:
            edit(engine.module, number // 2)
            torch.nn.utils.clip_grad_norm_(engine.module.parameters(), 0.5)
        engine.step()


def dropping_through_dot_grad(engine):
    seen = []
    for number in windows(engine):
        assert engine.accumulation_boundary()
        engine.optimizer_step()
        for param in trained(engine).values():
            if number == 0:
                param.grad = None
            elif number == 1:
                param.grad.zero_()
        seen.append(len(grads_of(engine)))
    engine.zero_grad(set_to_none=False)
    assert not any(grad.any() for grad in grads_of(engine).values())
    seen.append(len(grads_of(engine)))
    assert engine.optimizer_step()
    return seen


def a_list_of_gradients_that_is_made_once(engine):
    grads = []
    for _ in windows(engine):
        grads = grads or [param.grad for param in trained(engine).values()]
        torch._foreach_mul_(grads, 0.5)
        assert engine.optimizer_step()
        engine.zero_grad(set_to_none=False)
        assert not any(grad.any() for grad in grads)


def projected_gradients(engine):
    """As in PCGrad: keep each task's, drop them, and assign their combination."""
    for number in range(2):
        tasks = []
        for task in range(2):
            backward_on(engine, 2 * number + task)
            engine.accumulation_boundary(force=True)
            tasks.append({name: param.grad.clone() for name, param in trained(engine).items()})
            engine.zero_grad()
        with engine.keep_gathered():  # zero_grad() has partitioned ZeRO-3's weights again.
            for name, param in trained(engine).items():
                param.grad = tasks[0][name] - 0.25 * tasks[1][name]
        assert engine.optimizer_step()
        engine.zero_grad()


def gradients_without_any_backward(engine):
    for number in range(3):
        with engine.keep_gathered():
            for param in trained(engine).values():
                if param.grad is None:
                    param.grad = noise_like(param, number)
                else:
                    param.grad += noise_like(param, number)
        assert engine.optimizer_step()
        engine.zero_grad(set_to_none=number == 0)


def weights_beside_their_gradients(engine):
    seen = []
    for _ in windows(engine):
        with torch.no_grad():
            for param in trained(engine).values():  # Adaptive clipping.
                param.grad.mul_((0.5 * param.float().norm() / param.grad.float().norm()).clamp(max=1))
            engine.module.first.weight[0] = 0.25
        engine.module.last.weight.data[:, 2] = -0.125
        with torch.no_grad():
            seen.append(loss_on(engine, 9) is not None)  # A forward does not release them.
        seen.append(engine.module.first.weight.detach().float().clone())
        engine.step()
    return seen


def sharpness_aware(engine):
    for number in range(3):
        backward_on(engine, number)
        engine.accumulation_boundary(force=True)
        steps = {param: (param.grad * 8).round().to(param.dtype) / 128 for param in trained(engine).values()}
        for param, step in steps.items():
            param.data.add_(step)
        engine.zero_grad()
        backward_on(engine, number)
        engine.accumulation_boundary(force=True)
        for param, step in steps.items():
            param.data.sub_(step)
        assert engine.optimizer_step()
        engine.zero_grad()


def looking_on_one_rank(engine):
    for _ in windows(engine, 2):
        if dist.get_rank() == 0:
            params = list(trained(engine).values())
            assert all(param.grad.shape == param.shape and param.grad.any() for param in params)
            assert torch.nn.utils.clip_grad_norm_(params, float("inf")) > 0
        engine.step()


LOOPS = [
    edits_reach_the_clip_and_the_update,
    the_methods_and_dot_grad_agree,
    more_backwards_after_an_edit,
    a_loop_with_no_call_of_the_layer,
    dropping_through_dot_grad,
    a_list_of_gradients_that_is_made_once,
    projected_gradients,
    gradients_without_any_backward,
    weights_beside_their_gradients,
    looking_on_one_rank,
]
