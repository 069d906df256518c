"""Small pieces that several habits use."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM, T5Config, T5ForConditionalGeneration, Trainer, TrainerCallback

from tests.testbed import VOCAB, class_rows, device, lm_rows

IS_V5 = int(transformers.__version__.partition(".")[0]) >= 5
needs_v5 = pytest.mark.skipif(not IS_V5, reason="the stock Trainer of transformers 4 cannot do this")
host_only = pytest.mark.skipif(device() != "cpu", reason="it needs the CPU, or would end the use of a GPU")

LAYERS = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
DECODER = {
    **LAYERS,
    "num_key_value_heads": 2,
    "vocab_size": VOCAB,
    "max_position_embeddings": 32,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def tiny_llama(head=LlamaForCausalLM, **config):
    return head(LlamaConfig(**{**DECODER, **config}))


def tiny_t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    return T5ForConditionalGeneration(T5Config(vocab_size=VOCAB, decoder_start_token_id=0, eos_token_id=2, **sizes))


class Bag(nn.Module):
    """A classifier in plain torch, with no config."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(VOCAB, 8), nn.Linear(8, 3)

    def forward(self, input_ids: torch.Tensor, labels: torch.Tensor):
        logits = self.head(self.table(input_ids).mean(1))
        return {"loss": F.cross_entropy(logits, labels), "logits": logits}


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))

    def forward(self, features, labels):
        predictions = self.layers(features).squeeze(-1)
        return {"loss": F.mse_loss(predictions, labels), "logits": predictions}


def feature_rows(count=16):
    return [{"features": features, "labels": features.sum().item()} for features in torch.randn(count, 4)]


def held_out(count=6):
    return class_rows(count, seed=1)


def held_out_batch():
    return {name: values.to(device()) for name, values in transformers.default_data_collator(held_out()).items()}


def lm_held_out(count=6):
    return lm_rows(count, seed=1)


def words(count, length=5, seed=0):
    """Texts for `tiny_tokenizer`, of slightly different lengths."""
    rows = lm_rows(count, length + 2, seed)
    return [" ".join(f"w{word}" for word in row["input_ids"][index % 3 :]) for index, row in enumerate(rows)]


def on(**handlers):
    """A callback: `on(step_end=f)` calls `f` with all that Trainer hands to `on_step_end`, as attributes."""

    def method(handler):
        def handle(self, args, state, control, **handed):
            handler(SimpleNamespace(args=args, state=state, control=control, **handed))

        return handle

    return type("Handlers", (TrainerCallback,), {f"on_{event}": method(f) for event, f in handlers.items()})()


def at_step(step, handler):
    return on(step_end=lambda event: event.state.global_step == step and handler(event))


def with_loss(loss_of):
    """A Trainer subclass whose `compute_loss` is `loss_of(trainer, model, inputs)`."""

    class WithLoss(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            loss = loss_of(self, model, inputs)
            return (loss, {}) if return_outputs else loss

    return WithLoss


def editing(method, edit):
    """A Trainer subclass whose `method` first lets `edit` change the batch in place."""

    def override(self, *args, **options):
        edit(args[0] if method == "_prepare_inputs" else args[1])
        return getattr(super(subclass, self), method)(*args, **options)

    subclass = type("Editing", (Trainer,), {method: override, "__module__": __name__})
    return subclass
