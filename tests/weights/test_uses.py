"""What programs do with a weight outside its module's forward, on ZeRO-3 and in plain PyTorch."""

import copy
import io
import pickle

import deepspeed
import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.autograd import Variable
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.checkpoint import checkpoint

import dsdecouple
from tests.gradients.test_moved_buffers import HPZ, forgetting_the_hpz_group
from tests.harness import models
from tests.harness.parity import backward_on, batch, check, check_many, loss_on, make_engine, update
from tests.harness.reference import Reference
from tests.harness.setups import device

pytestmark = pytest.mark.ranks(2)

MIXED = {"stage3_param_persistence_threshold": 10}  # As in a real model, the small ones stay gathered.
LAYOUTS = {"released": {}, "mixed": MIXED, "persistent": {"stage3_param_persistence_threshold": 1000}}
SETUPS = ["z3", "z3-bf16", "z3-fp16", "z3-bf16-offload", "z3-offload-params", "z3-subgroups", "z3-overlap"]


def values(like, seed=0):
    """The same on every rank, and exact in every precision."""
    numbers = torch.randint(-32, 32, like.shape, generator=torch.Generator().manual_seed(seed))
    return (numbers / 64).to(like.device, like.dtype)


def around_updates(use):
    def loop(engine):
        engine.start_phases()
        results = []
        for number in range(3):
            backward_on(engine, number)
            update(engine)
            with torch.no_grad():
                results.append(use(engine.module) if number < 2 else None)
        return results

    return loop


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=not isinstance(value, nn.Module))


def plain(state):
    assert {type(each) for each in state.values()} <= {torch.Tensor, nn.Parameter}
    return {name: each.detach().float().clone() for name, each in state.items()}


def norm_of_all(tensors: list[torch.Tensor]):
    return torch.cat(tensors).norm()


def halve(tensor: torch.Tensor):
    tensor.mul_(0.5)


def scripted_halve(p):
    torch.jit.script(halve)(p)


READS = {
    "layout": lambda p: [tuple(p.shape), p.ndim, p.numel(), p.size(0), len(p), p.stride(), p.data.dim()],
    "reductions": lambda p: [p.norm(), p.data.abs().max(), p.detach().float().std(), torch.sum(p)],
    "views": lambda p: [p[0].clone(), p.t()[1:3] * 1, p.T @ p, p.data.view(-1)[3].item(), p.flatten().sum()],
    "rows": lambda p: [row.sum() for row in p] + [part.clone() for part in p.chunk(2, 1)],
    "copies": lambda p: [p.clone(), p.cpu() + 0, p.double(), copy.deepcopy(p), copy.deepcopy(p.data)],
    "constructors": lambda p: [torch.ones_like(p), p.new_ones(2), nn.Parameter(p), nn.Parameter(p.data)],
    "conversions": lambda p: [torch.tensor(p.tolist()), torch.as_tensor(p, dtype=torch.float64)],
    "torch.tensor": lambda p: [torch.tensor(p), torch.tensor(p.data), torch.as_tensor(p) is p],
    "other constructors": lambda p: [
        p.new_zeros(1).new_tensor(p),
        p.new_zeros(1).new(p) * 1,
        Variable(p) * 1,
        p.as_subclass(torch.Tensor) * 1,
    ],
    "shallow copies": lambda p: [copy.copy(p).clone(), copy.copy(p.data) * 1],
    "TorchScript": lambda p: torch.jit.script(norm_of_all)([p, p.data]),
    "numpy": lambda p: torch.tensor(np.array(p.detach().cpu().float())),
    "formats": lambda p: float(f"{p[0, 0]:.6f}"),
    "in lists": lambda p: [torch.cat([p, p]), torch.stack((p, p.data)), *torch._foreach_norm([p, p.data])],
    "as an operand": lambda p: [values(p).copy_(p), values(p).lerp_(p.data, 0.5), p * values(p)],
    "pickles": lambda p: [through_a_file(p), through_a_file(p.data[1:]), pickle.loads(pickle.dumps(p))],
    "comparisons": lambda p: [torch.equal(p, p.data), bool((p == 0).all()), p.isfinite().all().item()],
}


@pytest.mark.parametrize("layout", ["released", "persistent"])
@pytest.mark.parametrize("read", READS)
def test_a_read(read, layout):
    def use(module):
        found = [READS[read](module.first.weight), READS[read](module.frozen.weight)]
        with torch.inference_mode():
            found.append(READS[read](module.first.weight))
        return copy.deepcopy(found)

    check(around_updates(use), "z3", zero=LAYOUTS[layout])


def assign(p):
    p.data = p.data * 0.5 + values(p)


def add_to_data(p):
    p.data += values(p)


def set_items(p):
    p[1] = 0.25
    p.data[:, 2] = values(p[:, 2])
    p.data[p.data < -0.2] = 0
    p.data[[0, 3]] += 0.125


def swap_and_restore(p):
    earlier = p.data
    p.data = values(p)
    assert torch.equal(p, values(p))
    p.data = earlier
    p.data.mul_(0.5)


def seeded(initialize):
    def edit(p):
        torch.manual_seed(5)
        initialize(p)

    return edit


def into_a_plain_tensor(p):
    other = torch.empty(0, device=p.device)
    other.data = p.data
    p.copy_(other.flip(0))


EDITS = {
    "numbers": lambda p: p.data.clamp_(-0.25, 0.25).mul_(1.5).abs_(),
    "the parameter": lambda p: p.neg_().add_(0.125),
    "whole tensors": lambda p: (
        p.detach().lerp_(values(p), 0.5).mul_(values(p[0])).masked_fill_(values(p) > 0, 0)
    ),
    "foreach": lambda p: torch._foreach_add_([p, p.data], [values(p), values(p, 1)], alpha=0.5),
    "views": lambda p: [p.data[2:5].zero_(), p.t()[1].fill_(0.5), p.data.view(-1)[::3].mul_(2)],
    "a view's data": lambda p: p[0].data.add_(1),
    "items": set_items,
    "itself": lambda p: p.data.div_(p.norm(dim=1, keepdim=True) + 1).addcmul_(p, p.data),
    "out=": lambda p: torch.add(p, values(p), out=p.data),
    "not elementwise": lambda p: p.data.tril_().cumsum_(1).addmm_(values(p[:, :1]), values(p[:1])),
    "assignment": assign,
    "+=": add_to_data,
    "a swap": swap_and_restore,
    "another's data": into_a_plain_tensor,
    "normal": seeded(lambda p: nn.init.normal_(p, std=0.2)),
    "xavier": seeded(nn.init.xavier_uniform_),
    "orthogonal": seeded(nn.init.orthogonal_),
    "TorchScript": scripted_halve,
    "eye": nn.init.eye_,
    "a collective": lambda p: [dist.all_reduce(p.data), dist.broadcast(p.data, 1), p.data.div_(3)],
}


@pytest.mark.parametrize("layout", ["released", "persistent"])
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit(edit, layout):
    def use(module):
        for param in (module.first.weight, module.frozen.weight, module.tied.weight):
            EDITS[edit](param)

    check(around_updates(use), "z3", zero=LAYOUTS[layout])


def several_edits(module):
    for name in ("numbers", "whole tensors", "items", "a swap"):
        EDITS[name](module.middle.weight)
    vector_to_parameters(parameters_to_vector(module.parameters()) * 0.75, module.parameters())
    return plain(through_a_file(module.state_dict()))


@pytest.mark.parametrize("setup", SETUPS)
def test_edits_in_every_configuration(setup):
    check(around_updates(several_edits), setup, zero=MIXED)


@pytest.mark.parametrize("world", [1, 3])
def test_edits_on_one_and_three_ranks(world):
    check(around_updates(several_edits), "z3-bf16", zero=MIXED)


def in_deepspeeds_blocks(module):
    for modifier_rank in (None, 1):
        with deepspeed.zero.GatheredParameters(list(module.parameters()), modifier_rank):
            module.frozen.weight.data[0].mul_(0.5)
            module.first.weight.data[-1].neg_().add_(0.125)


@pytest.mark.parametrize("use", [several_edits, in_deepspeeds_blocks])
def test_edits_with_hierarchical_partitions(use):
    with forgetting_the_hpz_group():
        check(around_updates(use), "z3", zero=HPZ)


def test_edits_with_fast_leaves():
    check(around_updates(several_edits), "z3", zero={"stage3_module_granularity_threshold": 1000})


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_alias_follows_its_weight(layout):
    def loop(engine):
        engine.start_phases()
        weight, state = engine.module.first.weight, engine.module.state_dict()
        kept, seen = [weight.data, weight.detach()[1:], state["last.bias"]], []
        for number in range(3):
            backward_on(engine, number)
            update(engine)
            state["middle.weight"].mul_(0.5)
            seen.append([each.clone() for each in (*kept, state["middle.weight"])])
        backward_on(engine, 3)
        update(engine)  # The masters, which are compared, take an edit at the next update.
        return seen

    check(loop, "z3", zero=LAYOUTS[layout])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("setup", ["z3", "z3-bf16"])
def test_state_dicts_and_copies(setup, layout, tmp_path):
    def use(module):
        state, twin = through_a_file(module.state_dict()), copy.deepcopy(module)
        assert state["tied.weight"].data_ptr() == state["middle.weight"].data_ptr()
        assert twin.tied.weight is twin.middle.weight
        assert not any(hasattr(each, "ds_id") for each in (*twin.parameters(), *twin.modules()))
        file = tmp_path / f"{dist.get_rank()}.safetensors"
        safetensors.torch.save_model(module, file)
        snapshot = copy.deepcopy(module.state_dict())
        module.load_state_dict({name: values(each) for name, each in state.items()})
        x = batch(module, 0)
        saved = [state, snapshot, twin.state_dict(), safetensors.torch.load_file(file)]
        return [*map(plain, saved), twin(x), through_a_file(module)(x)]

    check(around_updates(use), setup, zero=LAYOUTS[layout])


@pytest.mark.parametrize("setup", ["z2", "z3"])
@pytest.mark.parametrize("decay", [None, 0.5])
def test_torchs_averaged_model_of_the_engine(setup, decay):
    options = {} if decay is None else {"multi_avg_fn": get_ema_multi_avg_fn(decay)}

    def loop(engine):
        engine.start_phases()
        average = AveragedModel(engine.module if isinstance(engine, Reference) else engine, **options)
        for number in range(3):
            backward_on(engine, number)
            update(engine)
            average.update_parameters(engine)
        return average(batch(engine.module, 0))

    check(loop, setup, zero=MIXED)


@pytest.mark.parametrize("setup", ["z2", "z3", "z3-bf16"])
def test_a_target_network_in_an_engine_of_its_own(setup):
    def loop(online, target):
        online.start_phases()
        target.module.load_state_dict(online.module.state_dict())
        for number in range(3):
            with torch.no_grad():
                wanted = target(batch(target, number))
            online.backward(
                loss_on(online, number) + (online(batch(online, number)) - wanted).square().mean()
            )
            update(online)
            for own, followed in zip(target.parameters(), online.parameters(), strict=True):
                own.data.mul_(0.5).add_(followed.data, alpha=0.5)

    check_many(loop, (setup, {"zero": MIXED}), ("z3", {"optimizer": None, "seed": 1}))


class EditsItself(nn.Module):
    def __init__(self):
        super().__init__()
        self.student, self.teacher = models.Net(), models.Net().requires_grad_(False)
        self.table = nn.Parameter(torch.randn(4, 5) / 2)

    def forward(self, x):
        with torch.no_grad():
            for own, followed in zip(self.teacher.parameters(), self.student.parameters(), strict=True):
                own.data = own.data * 0.75 + followed.data * 0.25
            self.teacher.last.weight.lerp_(self.student.last.weight, 0.5)
            self.table.clamp_(max=0.5)
        self.table.data[1].mul_(0.5)
        self.table[2].data.add_(0.125)
        x = x + self.table.mean(0)
        return self.student(x) + self.teacher(x)


@pytest.mark.parametrize(
    "zero", [{}, MIXED, {"stage3_prefetch_bucket_size": 500, "stage3_max_reuse_distance": 0}]
)
@pytest.mark.parametrize("setup", ["z3", "z3-bf16"])
def test_edits_inside_a_forward(setup, zero):
    check(around_updates(lambda _: None), setup, model=EditsItself, zero=zero)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x, weight)
        return x @ weight.t()

    @staticmethod
    def backward(context, grad):
        x, weight = context.saved_tensors
        return grad @ weight, grad.t() @ x


product = Product.apply  # Bound before the layer has patched anything.

LOSSES = {
    "squares": lambda module, _: sum(p.float().square().sum() for p in module.parameters()) / 8,
    "norms": lambda module, _: torch.stack([p.norm(1) for p in module.parameters()]).mean().float() / 4,
    "one element": lambda module, _: module.last.bias.float().square().sum(),
    "linear": lambda module, x: F.linear(x, module.first.weight, module.first.bias).float().square().mean(),
    "a product": lambda module, x: (x @ module.first.weight.T @ module.frozen.weight).float().sin().mean(),
    "a custom function": lambda module, x: product(x, module.first.weight).float().square().mean(),
    "checkpointed": lambda module, x: checkpoint(
        lambda: (x @ module.first.weight.t()).float().cos().mean(), use_reentrant=False
    ),
}


def with_loss(name, alone=False, **options):
    def loop(engine):
        engine.start_phases()
        for number in range(4):
            x = batch(engine, number).to(engine.module.first.weight.dtype)
            loss = 0 if alone else loss_on(engine, number)
            inputs = {key: engine.module.get_submodule(part) for key, part in options.items()}
            engine.backward(loss + LOSSES[name](engine.module, x), **inputs)
            update(engine, 5.0)

    return loop


RELEASING = {"stage3_max_reuse_distance": 0, "stage3_max_live_parameters": 0}


@pytest.mark.parametrize("zero", [RELEASING, MIXED], ids=["releasing", "keeping"])
@pytest.mark.parametrize("name", LOSSES)
def test_a_weight_in_a_loss(name, zero):
    check(with_loss(name), "z3", zero=zero, gas=2)


@pytest.mark.parametrize("setup", SETUPS)
def test_a_penalty_in_every_configuration(setup):
    check(with_loss("squares"), setup, zero=RELEASING)


@pytest.mark.parametrize("world", [1, 3])
@pytest.mark.parametrize("options", [{"alone": True}, {"inputs": "first"}], ids=["alone", "inputs"])
def test_a_loss_that_reaches_only_some_modules(world, options):
    check(with_loss("a product", **options), "z3", zero=RELEASING)


@pytest.mark.parametrize("setup", ["z3", "z3-bf16-offload"])
def test_a_penalty_on_leaf_modules(setup):
    check(with_loss("squares"), setup, zero={**RELEASING, "stage3_module_granularity_threshold": 1000})


def test_a_penalty_through_a_bare_backward():
    def loop(engine):
        engine.start_phases()
        for number in range(3):
            (loss_on(engine, number) + LOSSES["squares"](engine.module, None)).backward()
            update(engine)

    check(loop, "z3", zero=RELEASING)


def test_a_hook_and_autograd_grad_get_this_ranks_whole_gradient():
    def loop(engine):
        engine.start_phases()
        module = engine.module
        module.first.weight.register_hook(lambda grad: grad.flip(0))
        penalty = LOSSES["squares"](module, None)
        wanted = [module.middle.weight, module.last.bias]
        found = torch.autograd.grad(penalty, wanted, retain_graph=True)
        unused = torch.autograd.grad(module.last.bias.sum(), wanted, materialize_grads=True)
        engine.backward(loss_on(engine, 0) + penalty)
        update(engine)
        return found, unused

    check(loop, "z3", zero=RELEASING)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_model_that_is_converted_after_training(layout):
    def loop(engine):
        around_updates(lambda _: None)(engine)
        engine.module.double()
        assert engine.module.first.weight.dtype == torch.float64
        found = plain(through_a_file(engine.module.state_dict())), engine.module(batch(engine.module, 0))
        engine.module.float()
        backward_on(engine, 5)
        update(engine)
        return found

    check(loop, "z3", zero=LAYOUTS[layout])


def test_a_model_that_trains_on_after_it_was_widened():
    def loop(engine):
        engine.start_phases()
        engine.module.bfloat16().float()
        return around_updates(lambda module: plain(through_a_file(module.state_dict())))(engine)

    check(loop, "z3")


@pytest.mark.parametrize("setup", ["z3", "z3-bf16", "z3-bf16-persistent"])
def test_code_written_for_zero3(setup):
    def loop(engine):
        engine.start_phases()
        module, is_zero3 = engine.module, not isinstance(engine, Reference)
        weight = module.first.weight
        backward_on(engine, 0)
        update(engine)
        with deepspeed.zero.GatheredParameters(list(module.parameters())):  # No modifier_rank.
            weight.data.mul_(0.5)
            assert {type(each) for each in module.state_dict().values()} == {torch.Tensor}
        with deepspeed.zero.GatheredParameters(module.last.weight, modifier_rank=1):
            if dist.get_rank() == 1 or not is_zero3:
                module.last.weight.data.copy_(module.middle.weight[:1])
        if is_zero3:
            assert (weight.ds_numel, weight.ds_shape, weight.ds_tensor.numel()) == (35, (7, 5), 18)
            module.middle.weight.ds_tensor.data.neg_()
            weight.all_gather()
        else:
            module.middle.weight.data.neg_()
        weight.data.add_(0.125)
        if is_zero3:
            weight.partition(has_been_updated=True)
        backward_on(engine, 1)
        update(engine)

    check(loop, setup, zero=None if "persistent" in setup else RELEASING)


def follower_of(weight, kind):
    if kind == "a new parameter":
        return nn.Parameter(weight.data)
    other = torch.zeros_like(weight)
    if kind == "a partitioned one":
        other = make_engine("z3", optimizer=None).module.first.weight
        dsdecouple.engine_of(weight).start_phases()
    other.data = weight.data
    return other


@pytest.mark.parametrize("change", ["an update", "an edit"])
@pytest.mark.parametrize("kind", ["a plain tensor", "a new parameter", "a partitioned one"])
def test_shared_data_is_right_until_the_weight_changes_and_then_refused(kind, change):
    engine = make_engine("z3")
    engine.start_phases()
    weight = engine.module.first.weight
    other = follower_of(weight, kind)
    assert torch.equal(other, weight)
    if change == "an edit":
        weight.data.mul_(2)
    else:
        backward_on(engine, 0)
        update(engine)
    assert other.shape == weight.shape
    for use in (lambda: other * 2, lambda: other.data.mul_(2)):
        with pytest.raises(dsdecouple.UnsupportedError, match=r"shares its \.data with first\.weight.*clone"):
            use()
    other.data = weight.data.clone()
    weight.data.neg_()
    assert torch.equal(other, -weight)


def test_two_models_swap_their_data():
    def loop(online, target):
        online.start_phases()
        for number in range(3):
            for one, other in zip(online.parameters(), target.parameters(), strict=True):
                one.data, other.data = other.data, one.data
            backward_on(online, number)
            update(online)

    check_many(loop, "z3", ("z3", {"optimizer": None, "seed": 1, "zero": MIXED}))


def test_a_stock_loop_keeps_its_empty_tensors():
    engine = make_engine("z3")
    backward_on(engine, 0)
    engine.step()
    assert {param.numel() for param in engine.parameters()} == {0}
    engine.start_phases()
    assert engine.module.first.weight.shape == (7, 5)
    dsdecouple.disable()
    assert {(type(param), param.numel()) for param in engine.parameters()} == {(nn.Parameter, 0)}
    assert "data" not in vars(torch.Tensor)
    dsdecouple.enable("engine")
    assert engine.module.first.weight.shape == (7, 5)


def test_what_cannot_be_done_to_a_partitioned_weight_raises():
    engine = make_engine("z3")
    engine.start_phases()
    weight = engine.module.first.weight
    before = weight.detach().clone()
    with pytest.raises(
        dsdecouple.UnsupportedError, match=r"first\.weight, which cannot take the shape \(3,\)"
    ):
        weight.data = torch.zeros(3, device=device())
    with pytest.raises(dsdecouple.UnsupportedError, match=r"t_\(\).*keep_gathered"):
        weight.data.t_()
    with pytest.raises(RuntimeError, match="leaf Variable that requires grad"):
        weight.mul_(2)
    if weight.is_cpu:
        with pytest.raises(dsdecouple.UnsupportedError, match=r"Tensor\(\).*first\.weight.*\.data"):
            torch.Tensor(weight)
        assert torch.equal(torch.Tensor(weight.data), before)
        with pytest.raises(ValueError, match="read-only"):
            weight.detach().numpy()[0] = 0
    assert "partitioned" in repr(weight)
    assert torch.equal(weight, before)
