"""Compiled models, adapters, hooks and unusual layers in mixed precision, against DDP."""

import peft
import pytest
import torch
import torch.nn.functional as F
from accelerate import DistributedDataParallelKwargs
from torch import nn
from torch.nn.utils import parametrizations, parametrize

from tests.accelerate_opt_in import runs
from tests.accelerate_opt_in.test_trainer import language_model, make_trainer
from tests.harness import models
from tests.harness.parity import assert_close
from tests.harness.setups import device
from tests.precision import scripts
from tests.precision.scripts import assert_as_ddp, changes

pytestmark = runs.on_two_ranks
both = pytest.mark.parametrize("setup", ["z2-bf16", "z3-bf16"])
TARGETS = {"target_modules": ["q_proj", "v_proj"]}


def ids():
    return torch.tensor([[3, 4, 5, 6]], device=device())


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm, self.head = nn.Embedding(9, 8), nn.LayerNorm(8), nn.Linear(8, 1)

    def forward(self, tokens):
        return self.head(self.norm(self.table(tokens)))


def prepared(accelerator, make=Tokens):
    module = scripts.as_initialized(make)
    start = runs.weights(module)
    return module, *accelerator.prepare(module, models.plain_sgd(module)), start


def stepped(accelerator, model, optimizer, start):
    accelerator.backward((model(ids()).float() - 5).square().mean())
    optimizer.step()
    optimizer.zero_grad()
    return changes(model, start)


@pytest.mark.parametrize("setup", ["z0-bf16", "z2-bf16", "z3-bf16", "z2-fp16"])
def test_compile_with_aot_autograd(setup):
    def script(accelerator):
        torch.compiler.reset()
        module, *rest = prepared(accelerator)
        module.compile(backend="aot_eager")
        return stepped(accelerator, *rest)

    assert_as_ddp(script, setup)


@pytest.mark.parametrize("backend", ["aot_eager"])
def test_the_trainers_torch_compile(backend, tmp_path):
    with runs.fresh_process():
        torch.compiler.reset()
        options = {"bf16": True, "torch_compile_backend": backend, "max_steps": 1}
        trainer = make_trainer("z2", tmp_path, models.seeded(language_model), **options)
        loss = trainer.train().training_loss
    with runs.fresh_process():
        trainer = make_trainer(runs.DDP, tmp_path, models.seeded(language_model), bf16=True, max_steps=1)
        assert_close(loss, trainer.train().training_loss, 1e-2)


@both
def test_a_model_that_is_compiled_before_prepare(setup):
    def script(accelerator):
        torch.compiler.reset()
        _, model, *_ = prepared(accelerator, lambda: torch.compile(Tokens(), backend="eager"))
        return model(ids()).float()

    assert_as_ddp(script, setup)


def test_fullgraph_under_no_grad():
    class Tied(Tokens):
        def forward(self, tokens):
            return self.table(tokens) @ self.table.weight.T

    def script(accelerator):
        torch.compiler.reset()
        module, model, _, _ = prepared(accelerator, Tied)
        module.forward = torch.compile(module.forward, backend="eager", fullgraph=True)
        with torch.no_grad():
            return model(ids()).float()

    assert_as_ddp(script, "z2-bf16")


@both
def test_a_hook_that_masks_a_gradient(setup):
    def script(accelerator):
        module, *rest = prepared(accelerator)
        mask = torch.ones_like(module.table.weight)
        mask[:5] = 0
        module.table.weight.register_hook(lambda grad: grad * mask)
        return stepped(accelerator, *rest)

    assert_as_ddp(script, setup)


@both
@pytest.mark.parametrize("method", ["adalora", "vera", "vblora"])
def test_generate_with_other_adapters(setup, method):
    options = {
        "adalora": {"init_r": 2, "target_r": 1, "total_step": 10},
        "vera": {"r": 2},
        "vblora": {"r": 2, "vector_length": 4, "num_vectors": 4},
    }[method]

    def script(accelerator):
        config = peft.PEFT_TYPE_TO_CONFIG_MAPPING[method.upper()](task_type="CAUSAL_LM", **TARGETS, **options)
        module, *_ = prepared(accelerator, lambda: peft.get_peft_model(language_model(), config))
        return module.eval().generate(input_ids=ids(), max_new_tokens=2).shape

    assert_as_ddp(script, setup)


@both
def test_a_cast_to_bf16_after_training(setup):
    def script(accelerator):
        config = peft.LoraConfig(r=2, modules_to_save=["norm"], **TARGETS)
        module, *_ = prepared(accelerator, lambda: peft.get_peft_model(language_model(), config))
        merged = module.merge_and_unload().to(torch.bfloat16)
        return merged.generate(input_ids=ids(), max_new_tokens=2).shape, merged.dtype

    assert_as_ddp(script, setup)


@pytest.mark.parametrize("cast", ["to", "type_as"])
def test_zero3_keeps_no_whole_weight_that_a_layer_casts_to_its_input(cast):
    class Linear(nn.Linear):
        def forward(self, x):
            return F.linear(x, self.weight.to(x.dtype) if cast == "to" else self.weight.type_as(x))

    with runs.fresh_process():
        accelerator = scripts.accelerator_for("z3-bf16", "bf16")
        _, model, *_ = prepared(
            accelerator, lambda: nn.Sequential(*(Linear(256, 256, False) for _ in range(8)))
        )
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda each: saved.append(each) or each, lambda each: each
        ):
            model(torch.ones(2, 256, dtype=torch.bfloat16, device=device()))
        assert sum(each.nbytes for each in saved if type(each) is torch.Tensor) < 20_000


@both
def test_the_gradient_of_a_weight_that_is_used_many_times(setup):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.drift = nn.Parameter(torch.zeros(4))

        def forward(self, tokens):
            state = torch.zeros(4, device=tokens.device)
            for _ in range(1000):
                state = state + self.drift / 1000
            return state

    assert_as_ddp(lambda each: stepped(each, *prepared(each, Recurrent)[1:]), setup)


@both
@pytest.mark.parametrize("lookup", ["embedding", "index", "index_select"])
def test_the_gradient_of_a_row_that_is_looked_up_many_times(setup, lookup):
    class Repeated(Tokens):
        def forward(self, tokens):
            tokens, weight = tokens.flatten().repeat(2048), self.table.weight
            if lookup == "embedding":
                return self.head(self.table(tokens))
            return self.head(weight[tokens] if lookup == "index" else weight.index_select(0, tokens))

    def script(accelerator):
        accelerator.ddp_handler = DistributedDataParallelKwargs(find_unused_parameters=True)
        return stepped(accelerator, *prepared(accelerator, Repeated)[1:])["table.weight"]

    assert_as_ddp(script, setup)


@both
def test_a_frozen_copy_that_is_assigned_a_trained_weights_data(setup):
    def script(accelerator):
        module, *_ = prepared(accelerator)
        average = Tokens().requires_grad_(False)
        average.head.weight.data = module.head.weight.data.cpu()
        average.head.weight.data = 0.999 * average.head.weight.data + 0.001
        return average.head.weight.dtype, type(average.head.weight), average.head.weight.data

    assert_as_ddp(script, setup)


@pytest.mark.simulated
@both
def test_an_average_on_the_host_that_starts_by_assignment(setup):
    def script(accelerator):
        module, *rest = prepared(accelerator)
        average = Tokens().requires_grad_(False)
        pairs = list(zip(average.parameters(), module.parameters(), strict=True))
        for mine, theirs in pairs:
            mine.data = theirs.data.cpu()
        start = runs.weights(average)
        for _ in range(20):
            stepped(accelerator, *rest)
            for mine, theirs in pairs:
                mine.mul_(0.999).add_(theirs.data.cpu(), alpha=0.001)
        return changes(average, start)

    assert_as_ddp(script, setup, tolerance=0.1)


@both
def test_a_recurrent_layer_outside_the_forward(setup):
    def script(accelerator):
        module, *_ = prepared(accelerator, lambda: nn.Sequential(nn.Embedding(9, 8), nn.RNN(8, 8)))
        return module[1](module[0](ids()))[0].float()

    assert_as_ddp(script, setup)


@pytest.mark.parametrize("setup", ["z2-bf16", "z3-bf16"])
def test_remove_parametrizations(setup):
    def make():
        module = Tokens()
        parametrizations.spectral_norm(module.head)
        return module

    def script(accelerator):
        module, *_ = prepared(accelerator, make)
        parametrize.remove_parametrizations(module.head, "weight")
        return module(ids()).float()

    assert_as_ddp(script, setup)


@both
def test_a_parameter_of_a_parameter(setup):
    assert_as_ddp(lambda each: nn.Parameter(prepared(each)[0].head.weight).float() * 1, setup)


@pytest.mark.simulated
@pytest.mark.parametrize("setup", ["z2-fp16"])
def test_pruning_through_numpy(setup):
    def script(accelerator):
        module, *rest = prepared(accelerator)
        values = module.head.weight.data.cpu().numpy()
        values[abs(values) < 0.2] = 0
        module.head.weight.data = torch.from_numpy(values).to(device())
        return stepped(accelerator, *rest)

    assert_as_ddp(script, setup)


@pytest.mark.parametrize("setup", ["z3-bf16"])
def test_lora_on_an_fp16_base_under_bf16(setup):
    def script(accelerator):
        config = peft.LoraConfig(r=2, init_lora_weights=False, **TARGETS)
        make = lambda: peft.get_peft_model(language_model().half(), config)  # noqa: E731
        _, model, optimizer, start = prepared(accelerator, make)
        for _ in range(3):
            accelerator.backward(model(ids(), labels=ids()).loss)
            optimizer.step()
            optimizer.zero_grad()
        return changes(model, start)

    assert_as_ddp(script, setup, config={"zero": {"stage3_prefetch_bucket_size": 10_000}})


def through_accelerate(setup, body):
    def script(accelerator):
        module = runs.net()
        start = runs.weights(module)
        model, optimizer = accelerator.prepare(module, models.plain_sgd(module))
        result = body(accelerator, module, runs.loss_of(model, 0))
        optimizer.step()
        return result, changes(model, start)

    assert_as_ddp(script, setup)


@pytest.mark.parametrize("setup", ["z0-fp16", "z2-fp16"])
def test_autograd_grad_of_a_weight_under_accelerate(setup):
    def body(accelerator, module, loss):
        torch.autograd.grad(loss, module.last.weight, retain_graph=True)
        accelerator.backward(loss)

    through_accelerate(setup, body)


@pytest.mark.parametrize("setup", ["z0-bf16", "z0-fp16", "z1-bf16"])
def test_dot_grad_is_fp32(setup):
    def body(accelerator, module, loss):
        accelerator.backward(loss)
        return torch.zeros_like(module.last.weight).lerp_(module.last.weight.grad, 0.1)

    through_accelerate(setup, body)


@pytest.mark.parametrize("setup", ["z0-bf16", "z2-bf16", "z3-bf16"])
def test_a_post_accumulate_hook_sees_fp32(setup):
    def body(accelerator, module, loss):
        seen = []
        module.last.weight.register_post_accumulate_grad_hook(lambda param: seen.append(param.grad.dtype))
        accelerator.backward(loss)
        return seen

    through_accelerate(setup, body)
