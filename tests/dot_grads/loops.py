"""Code that was written for PyTorch, and knows only `p.grad` and `p`. Each loop returns what it has seen."""

import copy
import io
import math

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
        for name, param in trained(engine).items():
            param.grad = tasks[0][name] - 0.25 * tasks[1][name]
        assert engine.optimizer_step()
        engine.zero_grad()


def gradients_without_any_backward(engine):
    engine.start_phases()
    for number in range(3):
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


def reads_of_every_kind(engine):
    seen = []
    for _ in windows(engine, 2):
        weight, file = engine.module.middle.weight, io.BytesIO()
        grad, grads = weight.grad, [param.grad for param in trained(engine).values()]
        assert (grad is weight.grad, grad.device, grad.requires_grad) == (True, weight.device, False)
        torch.save(grad, file)
        seen += [
            [grad.norm(), grad.data.norm(1), torch.linalg.norm(grad), grad.flatten().norm(math.inf)],
            [
                grad.norm(dim=1),
                grad.norm(0),
                grad[2:4].norm(),
                torch.linalg.vector_norm(grad, 3, keepdim=True),
            ],
            [grad.sum() + 1, grad.mean() + 1, grad.sum(0), grad.sum((0, 1), keepdim=True) + 1, grad.std()],
            [grad.T @ grad, torch.tensor(grad.tolist()), torch.tensor(grad.float().cpu().numpy())],
            [torch.load(io.BytesIO(file.getvalue())), copy.deepcopy(grad), grad.isfinite().all().item()],
            [torch.nn.utils.parameters_to_vector(grads), torch.nn.utils.get_total_norm(grads)],
            [torch.stack(torch._foreach_norm(grads)), engine.module.last.bias.grad.item()],
        ]
        engine.step()
    return seen


def edits_of_every_kind(engine):
    module = engine.module
    for number in windows(engine, 2):
        module.first.weight.grad[:, 1] = 0.25
        module.first.weight.grad.add_(module.first.weight.detach(), alpha=0.1)
        module.first.bias.grad.data = module.first.bias.grad.data * 2
        module.middle.weight.grad -= module.middle.weight.grad.mean(1, keepdim=True)
        module.middle.bias.grad.add_(module.tied.bias.grad)
        module.tied.bias.grad = module.middle.bias.grad.flip(0)
        module.last.weight._grad = noise_like(module.last.weight, number).T.contiguous().T
        module.last.bias.grad /= 2
        torch.nn.utils.clip_grads_with_norm_(module.parameters(), 1.0, torch.tensor(2.0))
        engine.step()


def gradients_outlive_zero_grad(engine):
    seen, earlier = [], []
    for number in windows(engine):
        params = list(trained(engine).values())
        kept = [param.grad.detach() for param in params]
        replaced, params[0].grad = params[0].grad, params[0].grad * 2
        seen.append(replaced.clone())
        for param, old in zip(params, earlier, strict=False):
            param.grad.add_(old.mul_(0.5))
        engine.optimizer_step()
        if number:
            engine.zero_grad()
        for param in params:
            param.grad = None
        earlier = kept
    return [seen, [grad.clone() for grad in earlier]]


def gradients_are_put_aside_and_back(engine):
    for number in windows(engine, 2):
        params = list(trained(engine).values())
        kept = [param.grad for param in params]
        engine.zero_grad()
        backward_on(engine, 10 + number)
        for param, grad in zip(params, kept, strict=True):
            param.grad = grad
        kept[0].mul_(3)
        engine.optimizer_step()
        engine.zero_grad()


def an_assigned_tensor_stays_the_gradient(engine):
    engine.start_phases()
    seen, params = [], list(trained(engine).values())
    flat = torch.zeros(sum(param.numel() for param in params), device=params[0].device, dtype=params[0].dtype)
    for param, part in zip(params, flat.split([param.numel() for param in params]), strict=True):
        param.grad = part.view_as(param)
    for _ in windows(engine, 2):
        flat.mul_(2)
        engine.clip_grad_norm_(0.5)
        seen.append(flat.clone())
        engine.optimizer_step()
        flat.zero_()
    return seen


def an_assigned_tensor_is_edited_and_let_go(engine):
    for number in windows(engine, 2):
        for param in trained(engine).values():
            param.grad = grad = param.grad.clone()
            grad += noise_like(grad, number)
        engine.step()


def earlier_data_keeps_its_values(engine):
    seen = []
    for _ in windows(engine, 2):
        for param in trained(engine).values():
            grad, raw = param.grad, param.grad.data
            param.grad.data = raw.clamp(-0.0625, 0.0625)
            grad.mul_(2)
            seen.append(raw + param.grad.data)
        engine.step()
    return seen


def an_assigned_tensor_is_held_on_one_rank(engine):
    log = []
    for _ in windows(engine, 2):
        for param in trained(engine).values():
            param.grad = grad = param.grad * 0.5
            log += [grad] if dist.get_rank() == 0 else []
        for param in trained(engine).values():
            param.grad.div_(2)
            dist.all_reduce(param.grad.norm())
        if dist.get_rank() == 0:
            log.append(torch.nn.utils.clip_grad_norm_(engine.parameters(), math.inf))
        dist.barrier()
        engine.step()
    return log


def each_rank_assigns_its_own_and_they_average(engine):
    for number in windows(engine, 2):
        for param in trained(engine).values():
            param.grad = noise_like(param, number + dist.get_rank()).float().to(param.grad.dtype)
            dist.all_reduce(param.grad)
            param.grad /= dist.get_world_size()
        engine.step()


SHARING_MEMORY = [
    earlier_data_keeps_its_values,
    an_assigned_tensor_is_held_on_one_rank,
    each_rank_assigns_its_own_and_they_average,
    gradients_outlive_zero_grad,
    gradients_are_put_aside_and_back,
    an_assigned_tensor_stays_the_gradient,
    an_assigned_tensor_is_edited_and_let_go,
]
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
    reads_of_every_kind,
    edits_of_every_kind,
]
