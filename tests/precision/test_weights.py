"""A trained weight is stored in 16 bits, and computes as the fp32 tensor that it is on DDP."""

import copy
import io

import deepspeed
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from tests.accelerate_opt_in import runs
from tests.harness import models
from tests.harness.parity import assert_close
from tests.harness.setups import device
from tests.harness.traffic import Traffic
from tests.precision import scripts
from tests.precision.scripts import BF16, assert_as_ddp, changes

pytestmark = runs.on_two_ranks

SETUPS = [*BF16, "z2-fp16", "z3-fp16", "z3-bf16-offload-params"]


def fine(like):
    """Values that need fp32."""
    return torch.randn(like.shape, generator=torch.Generator().manual_seed(0)).to(device()) / 4


def gathered_by_hand(p):
    parts = [torch.empty_like(p) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, p.detach())
    return parts[1]


def in_a_block(p):
    with deepspeed.zero.GatheredParameters(p):
        return fine(p).lerp_(p.data, 0.001)


def edited_on_the_host(p):
    snapshot = p.detach().cpu()
    return (snapshot.clone() if p.is_cpu else snapshot).mul_(0.9999)


READS = {
    "clone": lambda p: p.detach().clone(),
    "data": lambda p: p.data * 0.001 + 1,
    "arithmetic": lambda p: (p / 3).square().sum(),
    "norm": lambda p: p.norm(),
    "views": lambda p: p.view(-1)[1:3].unsqueeze(0).T.exp(),
    "rows": lambda p: torch.stack([row / 3 for row in p]),
    "indices": lambda p: p[torch.tensor([1, 0])],
    "reshape": lambda p: p.t().reshape(-1) / 3,
    "like": lambda p: torch.zeros_like(p) + p.new_ones(1) / 3,
    "type_as": lambda p: fine(p).type_as(p) + fine(p).to(p),
    "to": lambda p: p.to(p.device, copy=True) + p.float() + p.to(p.device) / 3,
    "to 16 bits": lambda p: p.to(torch.bfloat16) * 3,
    "host": edited_on_the_host,
    "numpy": lambda p: torch.tensor(p.detach().cpu().numpy()),
    "lerp_": lambda p: fine(p).lerp_(p.detach(), 0.001),
    "lerp": lambda p: torch.lerp(p, fine(p), 0.3),
    "foreach": lambda p: torch.stack(torch._foreach_lerp([fine(p), p], [p, fine(p)], 0.3)),
    "dot": lambda p: torch.dot(p.flatten(), fine(p).flatten()),
    "product": lambda p: p.view(-1, 1) @ p.view(1, -1),
    "similarity": lambda p: F.cosine_similarity(p, fine(p), 0),
    "allclose": lambda p: torch.tensor(float(torch.allclose(p, p.detach().clone()))),
    "deepcopy": lambda p: copy.deepcopy(p) + copy.deepcopy(p.data),
    "vector": lambda p: parameters_to_vector([p, p]),
    "all_gather": gathered_by_hand,
    "block": in_a_block,
    "grad": lambda p: torch.autograd.grad((p * 0.5).sum(), p)[0],
}


@pytest.mark.parametrize("setup", SETUPS)
def test_reads(setup):
    def script(accelerator):
        layer = accelerator.unwrap_model(runs.prepared(accelerator)[0]).middle
        return {name: [read(layer.weight), read(layer.bias)] for name, read in READS.items()}

    actual, expected = scripts.on_both(script, setup)
    for name, results in expected.items():
        assert [each.dtype for each in actual[name]] == [each.dtype for each in results], name
        assert_close(actual[name], results, 1e-6, name)


def assign(p):
    p.data = p.data * 0.5 + fine(p)


def set_rows(p):
    p[torch.tensor([0, 2])] = fine(p)[:2]
    p[3:5] = fine(p)[:2]


def reinitialize(p):
    torch.manual_seed(5)
    nn.init.normal_(p, std=0.2)


def broadcast(p):
    dist.broadcast(p.data.mul_(0.5), 0)


EDITS = {
    "lerp_": lambda p: p.lerp_(fine(p), 0.5),
    "foreach": lambda p: torch._foreach_lerp_([p], [fine(p)], 0.5),
    "index_add_": lambda p: p.data.index_add_(0, torch.tensor([1], device=device()), fine(p)[:1]),
    "out": lambda p: torch.lerp(p, fine(p), 0.5, out=p.data),
    "inplace": lambda p: F.relu(p.data, inplace=True),
    "view": lambda p: p.view(-1)[2:6].mul_(-1),
    "columns": lambda p: p.data[..., ::2].zero_(),
    "assign": assign,
    "rows": set_rows,
    "vector": lambda p: vector_to_parameters(fine(p).flatten(), [p]),
    "random": reinitialize,
    "broadcast": broadcast,
}


@pytest.mark.parametrize("setup", SETUPS)
def test_edits(setup):
    def script(accelerator):
        model, optimizer = runs.prepared(accelerator)
        module, results = accelerator.unwrap_model(model), {}
        first = copy.deepcopy(module.state_dict())
        for name, edit in EDITS.items():
            module.load_state_dict(first)
            with torch.no_grad():
                edit(module.middle.weight)
                edit(module.middle.bias)
            assert module.middle.weight.itemsize == (2 if runs.is_engine(model) else 4), name
            runs.train(accelerator, model, optimizer, [0])
            results[name] = changes(model, {key: value.cpu() for key, value in first.items()})
        return results

    assert_as_ddp(script, setup)


def decay(params):
    for param in params:
        param.data.mul_(1 - 2e-4)


def decay_by_assignment(params):
    for param in params:
        param.data = param.data * (1 - 2e-4)


def decay_by_lists(params):
    for _ in range(2):
        torch._foreach_add_([param.data for param in params], params, alpha=-1e-4)


@pytest.mark.parametrize("setup", [*BF16, "z1-bf16-accum32", "z2-bf16-offload", "z3-bf16-offload-params"])
@pytest.mark.parametrize("edit", [decay, decay_by_assignment, decay_by_lists])
def test_an_edit_that_16_bits_round_away_reaches_the_masters(setup, edit):
    def script(accelerator):
        frozen = lambda module: torch.optim.SGD(module.parameters(), lr=0)  # noqa: E731
        model, optimizer, start = scripts.trained(accelerator, models.Net, [], frozen)
        for number in range(20):
            with torch.no_grad():
                edit([param for param in model.parameters() if param.requires_grad])
            runs.train(accelerator, model, optimizer, [number])
        return changes(model, start)

    assert_as_ddp(script, setup, tolerance=4e-3)


@pytest.mark.parametrize("setup", ["z0-bf16", "z2-bf16"])
def test_one_rank_evaluates_an_average_and_the_masters_keep_their_bits(setup):
    def script(accelerator, evaluates):
        model, optimizer, _ = scripts.trained(accelerator, models.Net, [0])
        for param in model.parameters() if evaluates else ():
            stored = param.detach().cpu().clone()
            param.data.copy_(stored * 1.001)
            param.data.copy_(stored)
            swapped, param.data = param.data, param.data * 1.001
            param.data = swapped
        if evaluates:
            model.to(device(), torch.float32)
        runs.train(accelerator, model, optimizer, [1])
        return runs.weights(model)

    results = []
    for evaluates in (False, dist.get_rank() == 0):
        with runs.fresh_process():
            results.append(script(scripts.accelerator_for(setup, "bf16"), evaluates))
    assert_close(*results, 0)


@pytest.mark.parametrize("setup", ["z1-bf16", "z3-bf16"])
def test_a_small_edit_on_one_rank_raises(setup):
    with runs.fresh_process():
        accelerator = scripts.accelerator_for(setup, "bf16")
        model, optimizer, _ = scripts.trained(accelerator, models.Net, [0])
        if dist.get_rank() == 0:
            model.module.first.weight.data.mul_(0.9999)
        with pytest.raises(RuntimeError, match=r"first\.weight"):
            runs.train(accelerator, model, optimizer, [1])


def loaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("setup", BF16)
def test_copies_are_plain_and_in_fp32_and_state_dicts_are_saved_as_stored(setup):
    with runs.fresh_process():
        accelerator = scripts.accelerator_for(setup, "bf16")
        model, _ = runs.prepared(accelerator)
        module, expected = accelerator.unwrap_model(model), runs.weights(runs.net())
        for copied in (copy.deepcopy(model).module, copy.deepcopy(module), loaded(module)):
            assert {(type(p), p.dtype) for p in copied.parameters()} == {(nn.Parameter, torch.float32)}
            assert copied.tied.weight is copied.middle.weight
            assert_close(runs.weights(copied), expected, 0)
        state = copy.deepcopy(module.state_dict())
        assert {(type(each), each.dtype) for each in state.values()} == {(torch.Tensor, torch.float32)}
        assert state["tied.weight"].data_ptr() == state["middle.weight"].data_ptr()

        files = [loaded(module.state_dict()), accelerator.get_state_dict(model)]
        files.append(
            safetensors.torch.load(safetensors.torch.save({"first.weight": module.first.weight.data}))
        )
        for weights in filter(None, files):
            assert (type(weights["first.weight"]), weights["first.weight"].dtype) == (
                torch.Tensor,
                torch.bfloat16,
            )
            assert torch.equal(weights["first.weight"].cpu().float(), expected["first.weight"])


@pytest.mark.simulated
@pytest.mark.parametrize("setup", ["z2-bf16", "z3-bf16"])
def test_copies_from_a_device(setup):
    with runs.fresh_process():
        model, _ = runs.prepared(scripts.accelerator_for(setup, "bf16"))
        weight, expected = model.module.first.weight, runs.net().first.weight.detach()
        assert torch.equal(safetensors.torch.load(safetensors.torch.save({"w": weight.data}))["w"], expected)
        assert torch.equal(weight.detach().cpu().mul_(0.9999), expected * 0.9999)
        snapshot = weight.data.cpu()
        snapshot.data[0] *= 0.9999
        assert torch.equal(snapshot[0], expected[0] * 0.9999)


@pytest.mark.parametrize("setup", ["z0-bf16", "z2-bf16", "z3-bf16"])
def test_averages_in_hooks_and_a_penalty(setup):
    def script(accelerator):
        module = runs.net()
        start, given = runs.weights(module), models.plain_sgd(module)
        model, optimizer = accelerator.prepare(module, given)
        before, after = (AveragedModel(module, multi_avg_fn=get_ema_multi_avg_fn(0.99)) for _ in range(2))
        before.update_parameters(module)
        after.update_parameters(module)
        given.register_step_pre_hook(lambda *_: before.update_parameters(module))
        given.register_step_post_hook(lambda *_: after.update_parameters(module))
        for number in range(4):
            penalty = sum(param.square().sum() for param in model.parameters())
            accelerator.backward(runs.loss_of(model, number) + 0.3 * penalty)
            optimizer.step()
            optimizer.zero_grad()
        return [changes(each, start) for each in (model, before, after)]

    assert_as_ddp(script, setup)


def test_on_zero3_an_average_and_a_decay_take_no_collective_and_a_penalty_keeps_no_copy():
    with runs.fresh_process():
        accelerator = scripts.accelerator_for("z3-bf16", "bf16", {"zero": {}})
        model, optimizer = runs.prepared(accelerator)
        teacher = accelerator.prepare(runs.net().requires_grad_(False))
        runs.train(accelerator, model, optimizer, [0])
        with Traffic() as traffic, torch.no_grad():
            torch._foreach_lerp_(list(teacher.parameters()), list(model.parameters()), 0.001)
            decay(model.parameters())
        assert traffic.collectives == []

        saved = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda each: saved.append(each) or each, lambda each: each
        ):
            model.module.middle.weight.square().sum()
        assert [type(each).__name__ for each in saved] == ["Alias"]


def test_a_forward_copies_no_matrix_and_no_table():
    with runs.fresh_process():
        accelerator = scripts.accelerator_for("z2-bf16", "bf16")
        module = nn.Sequential(nn.Embedding(100, 30), nn.LayerNorm(30), nn.Linear(30, 30))
        model, _ = accelerator.prepare(module, models.plain_sgd(module))
        with Traffic() as traffic:
            model(torch.tensor([1, 2], device=device()))
        assert traffic.largest_allocation == 2 * 30
