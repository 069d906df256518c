"""What several re-enactments need."""

import torch
from transformers import PreTrainedTokenizerFast

from testbed import VOCAB, tiny_gpt2

END = 2


def word_tokenizer(**special):
    """One token for each of the words w3 to w99."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["<pad>", "<unk>", "</s>", *(f"w{number}" for number in range(3, VOCAB))]
    core = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokens = {"pad_token": "<pad>", "unk_token": "<unk>", "eos_token": "</s>", **special}
    return PreTrainedTokenizerFast(tokenizer_object=core, model_input_names=["input_ids", "attention_mask"], **tokens)


def texts(count=32, ragged=False):
    lengths = [4 + row % 5 if ragged else 8 for row in range(count)]
    return [" ".join(f"w{5 + (7 * row + 11 * at) % 90}" for at in range(size)) for row, size in enumerate(lengths)]


def with_lora(model=None, targets=("c_attn",), **config):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=2, target_modules=list(targets), fan_in_fan_out=model is None, **config)
    return get_peft_model(tiny_gpt2() if model is None else model, config)


def targets_seen(model):
    """A list that fills with the labels of every batch that reaches the model."""
    seen = []
    model.register_forward_pre_hook(lambda _, args, kwargs: seen.append(kwargs["labels"]), with_kwargs=True)
    return seen


def finite(model):
    return all(torch.isfinite(parameter).all() for parameter in model.parameters())
