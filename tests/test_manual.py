"""The manual's code runs, and does on DeepSpeed what it does in plain PyTorch."""

import contextlib
import copy
import re

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from tokenizers.pre_tokenizers import ByteLevel
from torch.nn.functional import softplus
from transformers import GPT2Config, GPT2LMHeadModel, GPT2Tokenizer

import dsdecouple
from dsdecouple.selfcheck import run
from tests.accelerate_opt_in import runs
from tests.accelerate_opt_in.test_trainer import texts
from tests.branches import routes
from tests.changes.loops import Staged, trained_only
from tests.engines.loops import pair
from tests.harness import manual
from tests.harness.parity import assert_close, batch, check, check_many, loss_on, make_engine
from tests.harness.setups import device
from tests.lightning_opt_in.running import on_rank_0

SETUPS = ["z0", "z2-bf16", "z3"]


@pytest.mark.ranks(2)
def test_the_readmes_table():
    result = run.compare({"zero_optimization": {"stage": 2}}, device())
    found = {row.name: (row.stock.result, row.layer.result) for row in result.scenarios}
    rows = re.findall(
        r"^\| (.*?) \| (\w+) \(.*\) \| (\w+) \(.*\) \|$",
        (manual.ROOT / "README.md").read_text(),
        re.MULTILINE,
    )
    assert len(rows) == 6
    assert [(name, *found[name]) for name, *_ in rows] == rows


@pytest.mark.ranks(2)
def test_lora_is_merged_as_on_ddp(tmp_path):
    def prepare():
        letters = {letter: number for number, letter in enumerate(sorted(ByteLevel.alphabet()))}
        GPT2Tokenizer(letters, []).save_pretrained(tmp_path)
        drops = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
        GPT2LMHeadModel(GPT2Config(vocab_size=260, n_embd=16, n_head=2, n_layer=1, **drops)).save_pretrained(
            tmp_path
        )

    on_rank_0(prepare)
    script = manual.block_with("docs/guide/weights.md", "merge_and_unload").replace(
        "distilbert/distilgpt2", str(tmp_path)
    )
    start, changes = GPT2LMHeadModel.from_pretrained(tmp_path).state_dict(), []
    for code in (script, script.replace("deepspeed=config, ", "")):
        with contextlib.chdir(tmp_path):
            with runs.fresh_process():
                manual.run(code.replace("model = get_peft", "torch.manual_seed(0)\nmodel = get_peft"))
            plain = manual.run(manual.block_with("docs/guide/weights.md", "plain = "))["plain"].state_dict()
        changes.append({name: plain[name] - start[name] for name in start})
        torch.distributed.barrier()
    assert any(change.any() for change in changes[1].values())
    assert_close(*changes, 1e-3)


@pytest.mark.ranks(2)
def test_qlora_saves_the_adapter_that_ddp_saves(tmp_path):
    def adapter(setup):
        with runs.fresh_process():
            config = None if setup == runs.DDP else runs.auto_config(setup)
            options = {"max_steps": 3, "optim": "sgd", "learning_rate": 0.5, "per_device_train_batch_size": 2}
            args = transformers.TrainingArguments(tmp_path, deepspeed=config, use_cpu=runs.ON_CPU, **options)
            in_4_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
            base = transformers.LlamaForCausalLM.from_pretrained(tmp_path, quantization_config=in_4_bits)
            torch.manual_seed(0)
            model = peft.get_peft_model(base, peft.LoraConfig(r=2))
            transformers.Trainer(model, args, train_dataset=texts()).train()
            on_rank_0(model.save_pretrained, tmp_path / setup)
        saved = load_file(tmp_path / setup / "adapter_model.safetensors")
        return {name: weight for name, weight in saved.items() if "lora_B" in name}

    shape = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    whole = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=19, use_cache=False, **shape))
    on_rank_0(whole.save_pretrained, tmp_path)
    assert_close(adapter("z3"), adapter(runs.DDP), 1e-3)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("setup", SETUPS)
def test_looking_at_gradients(setup):
    code = manual.block_with("docs/guide/gradients.md", "for batch")
    check(
        lambda engine: (
            manual.run(code, torch=torch, engine=engine, batches=range(4), loss_of=loss_on) and None
        ),
        setup,
        gas=2,
    )


@pytest.mark.ranks(2)
@pytest.mark.parametrize("setup", SETUPS)
def test_several_engines(setup):
    def loop(g, d):
        code = "\n".join(manual.blocks_of("docs/guide/models.md"))
        manual.run(
            f"import torch\n{code}",
            generator=g,
            discriminator=d,
            noise=batch(g, 0),
            real=batch(g, 1),
            softplus=softplus,
        )

    check_many(loop, *pair(setup))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("setup", SETUPS)
def test_touching_weights(setup, tmp_path):
    def loop(engine):
        names = {"copy": copy, "torch": torch, "path": tmp_path / "model.pt", "loss_of": loss_on}
        manual.run(
            manual.block_with("docs/guide/weights.md", "average ="), engine=engine, batches=range(3), **names
        )
        return {name: weight.float() for name, weight in torch.load(names["path"])["average"].items()}

    check(loop, setup)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("setup", SETUPS)
def test_unfreezing(setup):
    def loop(engine):
        names = {"backbone": engine.module.first, "batches": range(4), "loss_of": loss_on}
        engine.start_phases()
        manual.run(manual.block_with("docs/unfreezing.md", "backbone"), engine=engine, **names)

    check(loop, setup, model=Staged, optimizer=trained_only)


@pytest.mark.ranks(2)
def test_the_error_of_lockstep_and_its_remedy():
    def with_leaf():
        model = routes.Routed(leaves=False)
        manual.run(manual.block_with("docs/branches.md", "set_z3"), model=model, Experts=routes.Experts)
        return model

    dsdecouple.enable("lockstep")
    check(lambda engine: routes.train(engine, [["a", "b"]]), "z3", model=with_leaf)
    with pytest.raises(dsdecouple.DecoupleError) as error:
        routes.train(make_engine("z3", lambda: routes.Routed(leaves=False)), [["a", "b"]])
    assert str(error.value) in (manual.ROOT / "docs/branches.md").read_text().replace("\n", " ")


def test_every_link_leads_somewhere():
    pages = [*manual.ROOT.glob("*.md"), *(manual.ROOT / "docs").rglob("*.md")]
    links = [
        (page, link) for page in pages for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text())
    ]
    assert links
    for page, link in links:
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), f"{page.name}: {link}"
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], (
                link
            )
