"""Tiny Hugging Face models and their tokenizer, which need no download."""

import torch
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast

WORDS = ["<pad>", "<end>", *"abcdefghijklmnopq"]


def tokenizer(**options):
    backend = Tokenizer(WordLevel({word: number for number, word in enumerate(WORDS)}, unk_token="<pad>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="<end>", **options)


def sentences(count, seed):
    """Of two to four words."""
    numbers = torch.randint(2, len(WORDS), (count, 4), generator=torch.Generator().manual_seed(seed))
    return [" ".join(WORDS[at] for at in row[: 2 + position % 3]) for position, row in enumerate(numbers)]
