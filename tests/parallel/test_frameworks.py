"""Unedited Accelerate and Trainer scripts beyond data parallelism, against one process."""

import copy
from functools import partial
from itertools import chain

import accelerate
import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import DeepSpeedPlugin
from torch.utils.data import DataLoader

from dsdecouple import UnsupportedError
from tests.accelerate_opt_in import runs
from tests.harness import models
from tests.harness.parity import assert_close, assert_identical, weights_of
from tests.harness.setups import STAGES
from tests.lightning_opt_in import running
from tests.parallel import kinds
from tests.parallel.test_engine import close_enough, train

pytestmark = pytest.mark.ranks(4)


def framework_cases(setups):
    """On ZeRO-1 and 2, DeepSpeed takes AutoEP only with an optimizer that it makes itself."""
    pairs = [
        (name, setup) for name in kinds.NAMES for setup in setups if name != "AutoEP" or setup[1] in "03"
    ]
    return pytest.mark.parametrize(("name", "setup"), pairs)


def ulysses():
    handler = accelerate.utils.DeepSpeedSequenceParallelConfig(
        sp_seq_length_is_variable=True, sp_attn_implementation="sdpa"
    )
    return accelerate.ParallelismConfig(
        sp_backend="deepspeed", sp_size=2, dp_replicate_size=2, sp_handler=handler
    )


def config_of(kind, setup, **more):
    return runs.auto_config(setup.removesuffix("-bf16"), **copy.deepcopy(kind.config), **more)


def accelerator_for(name, setup):
    plugin = DeepSpeedPlugin(hf_ds_config=config_of(kinds.named(name), setup), zero3_init_flag=False)
    return runs.make_accelerator(
        setup,
        plugin=plugin,
        gradient_accumulation_steps=2,
        mixed_precision="bf16" if "bf16" in setup else "no",
        **{"parallelism_config": ulysses()} if name == "Ulysses" else {},
    )


def all_but_the_head(model):
    return models.sgd(model.model)


@framework_cases([*STAGES, "z2-bf16", "z3-bf16"])
def test_accelerate(name, setup, tmp_path):
    """The head's gradient counts in the norm also where no optimizer has it."""
    kind, optimizer_of = kinds.named(name, setup), models.sgd if "bf16" in setup else all_but_the_head
    reference = kind.reference(setup, optimizer_of, gas=2)
    expected = [each[0] for each in train(kind, reference, range(6)) if each]
    with runs.fresh_process(), kinds.own_groups():
        accelerator, module = accelerator_for(name, setup), models.seeded(kind.model)
        model, optimizer = accelerator.prepare(module, optimizer_of(module))
        norms = []
        for number in range(6):
            with accelerator.accumulate(model):
                accelerator.backward(kind.loss(model, number))
                if number == 2:
                    model.grad_norm()
                if accelerator.sync_gradients:
                    norms.append(accelerator.clip_grad_norm_(model.parameters(), 0.5))
                optimizer.step()
                optimizer.zero_grad()
                if accelerator.sync_gradients:
                    model.zero_grad()
            if number == 3:
                accelerator.load_state(accelerator.save_state(tmp_path / "state"))
        assert_close(norms, expected, close_enough(setup))
        kind.assert_changes(weights_of(model), reference, close_enough(setup))
        assert model.module.model.rotary_emb.inv_freq.dtype == torch.float32
        assert hasattr(model.module.model.norm.weight, "given_dtype") == ("bf16" in setup)


def texts():
    rows = torch.cat([kinds.tokens(number)[:, : kinds.LENGTH] for number in range(8)]).cpu()
    return [{"input_ids": row, "labels": row, "position_ids": torch.arange(kinds.LENGTH)} for row in rows]


def test_accumulate_with_the_dataloader_of_ulysses():
    """The first epoch is cut short."""
    with runs.fresh_process(), kinds.own_groups():
        accelerator, module = accelerator_for("Ulysses", "z2"), kinds.Ulysses().model()
        model, _, loader = accelerator.prepare(module, models.sgd(module), DataLoader(texts(), batch_size=2))
        next(iter(loader))
        syncs = []
        for _ in chain(loader, loader):
            with accelerator.accumulate(model):
                syncs.append(accelerator.sync_gradients)
        assert syncs == [False, True] * 8


def fit(name, setup, folder, resume=None, **options):
    """Returns the Trainer, and what it has logged."""
    kind = kinds.named(name, setup)
    config = config_of(kind, setup, train_micro_batch_size_per_gpu="auto")
    config["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"] = True
    load = partial(
        transformers.AutoModelForCausalLM.from_pretrained, folder / "start", experts_implementation="eager"
    )
    model = load() if name == "AutoTP" else None  # transformers cannot load into ZeRO-3 then.
    args = transformers.TrainingArguments(
        folder,
        deepspeed=config,
        **{"parallelism_config": ulysses()} if name == "Ulysses" else {},
        use_cpu=runs.ON_CPU,
        bf16="bf16" in setup,
        per_device_train_batch_size=kind.sharing_a_batch,
        gradient_accumulation_steps=2,
        optim="sgd",
        learning_rate=0.1,
        lr_scheduler_type="constant",
        max_grad_norm=0.5,
        **{"max_steps": 4, "save_steps": 2, "train_sampling_strategy": "sequential"} | options,
        logging_steps=1,
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    trainer = transformers.Trainer(model or load(), args, train_dataset=texts())
    trainer.train(resume)
    return trainer, [
        [each["loss"], each["grad_norm"]] for each in trainer.state.log_history if "loss" in each
    ]


def in_one_process(kind, epochs=1):
    reference = kind.reference("z0", lambda model: torch.optim.SGD(model.parameters(), 0.1))
    logged = []
    for batch in DataLoader(texts() * epochs, batch_size=8):
        loss = reference(**{key: value.to(reference.module.device) for key, value in batch.items()}).loss
        reference.backward(loss)
        logged.append([loss.item(), reference.clip_grad_norm_(0.5).item()])
        reference.optimizer_step()
        reference.zero_grad()
    return reference, logged


@framework_cases(["z0", "z1", "z2-bf16", "z3"])
def test_the_trainer(name, setup, tmp_path):
    kind = kinds.named(name, setup)
    reference, expected = in_one_process(kind)
    running.on_rank_0(models.seeded(kind.model).save_pretrained, tmp_path / "start")
    with runs.fresh_process(), kinds.own_groups():
        trainer, logged = fit(name, setup, tmp_path)
        weights = weights_of(trainer.model_wrapped)
    assert_close(logged, expected, max(close_enough(setup), 1e-3))  # The log rounds the loss.
    kind.assert_changes(weights, reference, close_enough(setup))
    if name != "AutoEP":
        dist.barrier()
        saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-4")
        assert_close(runs.weights(saved), weights_of(reference), 1e-2 if "bf16" in setup else 1e-5)
    with runs.fresh_process(), kinds.own_groups():
        trainer, _ = fit(name, setup, tmp_path, str(tmp_path / "checkpoint-2"))
        assert_identical(weights_of(trainer.model_wrapped), weights)


def test_ulysses_over_two_epochs(tmp_path):
    reference, expected = in_one_process(kinds.Ulysses(), epochs=2)
    running.on_rank_0(models.seeded(kinds.Ulysses().model).save_pretrained, tmp_path / "start")
    with runs.fresh_process(), kinds.own_groups():
        trainer, logged = fit("Ulysses", "z2", tmp_path, max_steps=-1, num_train_epochs=2)
        assert_close(logged, expected, 1e-3)
        kinds.Ulysses().assert_changes(weights_of(trainer.model_wrapped), reference, 1e-4)


def test_ulysses_resumes_with_the_order_of_a_later_epoch(tmp_path):
    def weights(resume):
        with runs.fresh_process(), kinds.own_groups():
            options = {"max_steps": 7, "save_steps": 5, "train_sampling_strategy": "random"}
            return weights_of(fit("Ulysses", "z2", tmp_path, resume, **options)[0].model_wrapped)

    running.on_rank_0(models.seeded(kinds.Ulysses().model).save_pretrained, tmp_path / "start")
    assert_identical(weights(None), weights(str(tmp_path / "checkpoint-5")))


@framework_cases(["z0"])
def test_two_optimizers_are_refused(name, setup):
    with runs.fresh_process(), kinds.own_groups():
        module = kinds.named(name).model()
        with pytest.raises(UnsupportedError, match="a model has one optimizer"):
            accelerator_for(name, setup).prepare(module, models.sgd(module.model), models.sgd(module.lm_head))
