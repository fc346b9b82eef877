"""Runs the GRPO example as a user would, but on tiny models."""

import re

import torch
from transformers import BertConfig, BertForSequenceClassification, GPT2Config, GPT2LMHeadModel

from tests.accelerate_opt_in import tiny
from tests.examples.test_gan import torchrun


def test_a_short_run_raises_the_reward(tmp_path):
    torch.manual_seed(0)
    shape = {"vocab_size": 19, "hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    tokens = {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": 1}
    writer = GPT2LMHeadModel(GPT2Config(initializer_range=0.3, **shape, **tokens))
    labels = {0: "NEGATIVE", 1: "POSITIVE"}
    judge = BertForSequenceClassification(BertConfig(initializer_range=0.6, id2label=labels, **shape))
    for name, model in {"model": writer, "judge": judge}.items():
        model.save_pretrained(tmp_path / name)
        tiny.tokenizer().save_pretrained(tmp_path / name)

    folders = f"--model={tmp_path}/model", f"--judge={tmp_path}/judge"
    output = torchrun("grpo.py", *folders, "--steps=15", "--lr=0.05")

    [(first, last)] = re.findall(r"([\d.]+) at first, ([\d.]+) at the end", output)
    assert float(last) > float(first) + 0.1, output
    assert "runs Muon as 'per_tensor'" in output
