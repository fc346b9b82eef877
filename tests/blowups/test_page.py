"""docs/nan.md: its code runs, and its warning is the one that the fine-tuning example gives."""

import math
import re

import pytest
import torch.distributed as dist
from lightning.pytorch.loggers import TensorBoardLogger
from matplotlib.image import imread
from tokenizers.pre_tokenizers import ByteLevel
from transformers import GPT2Config, GPT2LMHeadModel, GPT2Tokenizer

import dsdecouple
from tests.accelerate_opt_in import test_trainer
from tests.blowups.test_callbacks import scalars_in
from tests.blowups.test_skips import skip_warnings
from tests.examples.test_gan import torchrun
from tests.harness import manual
from tests.harness.parity import backward_on, loss_on, make_engine, update
from tests.lightning_opt_in import modules, running

PAGE = "docs/nan.md"


def test_the_example_names_the_block(tmp_path):
    letters = {letter: number for number, letter in enumerate(sorted(ByteLevel.alphabet()))}
    GPT2Tokenizer(letters, []).save_pretrained(tmp_path)
    GPT2LMHeadModel(GPT2Config(vocab_size=260, n_embd=16, n_head=2, n_layer=6)).save_pretrained(tmp_path)

    output = torchrun("finetune.py", f"--model={tmp_path}", f"--plot={tmp_path}/norms.png")

    [warning] = re.findall(r"dsdecouple skipped .*", output)
    assert warning in (manual.ROOT / PAGE).read_text().replace("\n", " ")
    [line] = re.findall(r"step  4 .*", output)
    assert re.findall(r"(\w+) +nan", line) == ["norm", "wte", "wpe", "h0", "h1", "h2", "h3"]
    assert imread(tmp_path / "norms.png").std() > 0


@pytest.mark.ranks(2)
def test_the_line_for_the_trainer(tmp_path):
    def script(trainer):
        manual.run(manual.block_with(PAGE, "callbacks.transformers"), trainer=trainer)
        trainer.train()

    test_trainer.outcome("z2", tmp_path, script=script, report_to="tensorboard")
    assert list(scalars_in(tmp_path, "train/grad_norm/")) == [1, 2, 3]


@pytest.mark.ranks(2)
def test_the_line_for_lightning(tmp_path):
    dsdecouple.enable("lightning")
    options = {"setup": "z2", "logger": TensorBoardLogger(tmp_path, version=0)}
    names = manual.run(
        manual.block_with(PAGE, "callbacks.lightning"), Trainer=running.trainer_for, options=options
    )
    names["trainer"].fit(modules.Regression(), running.loader(2))
    assert list(scalars_in(tmp_path, "grad_norm/")) == [0, 1]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("setup", ["z0", "z3"])
def test_a_fault_in_the_forward(setup):
    engine = make_engine(setup)
    first_non_finite = manual.run(manual.block_with(PAGE, "def first_non_finite"))["first_non_finite"]
    assert first_non_finite(engine.module, lambda: loss_on(engine, 0)) is None
    engine.module.frozen.register_forward_hook(lambda *call: call[2] * (math.nan if dist.get_rank() else 1))
    give_up = manual.block_with(PAGE, "last_skipped_update")
    with skip_warnings():
        for number in range(3):
            manual.run(give_up, engine=engine)
            backward_on(engine, number)
            update(engine)
    with pytest.raises(RuntimeError, match=r"No update since step 0: \('first\.weight'.*'last\.bias'\)"):
        manual.run(give_up, engine=engine)
    assert first_non_finite(engine.module, lambda: loss_on(engine, 0)) == (
        "frozen" if dist.get_rank() else None
    )
