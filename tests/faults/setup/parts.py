"""What these cases share."""

import torch
from transformers import (
    AutoModelForCausalLM,
    LlamaConfig,
    LlamaForCausalLM,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    T5Config,
    T5ForConditionalGeneration,
    TrainerCallback,
)

from tests.testbed import VOCAB, class_rows, lm_rows
from tests.testbed.words import tiny_tokenizer

END = 2
SHORT = {"max_steps": 2, "learning_rate": 0.05}
SAVES = {**SHORT, "save_strategy": "steps", "save_steps": 2}
EVALUATES = {**SHORT, "eval_strategy": "steps", "eval_steps": 2}
KEEPS_BEST = {**SAVES, **EVALUATES, "load_best_model_at_end": True}


def tiny_llama(head=LlamaForCausalLM, **config):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return head(LlamaConfig(**{**sizes, "vocab_size": VOCAB, "pad_token_id": 0, **config}))


def tiny_t5():
    """It never writes a special token, so it generates up to its limit."""
    torch.manual_seed(0)
    sizes = {"d_model": 8, "d_ff": 8, "d_kv": 4, "num_layers": 1, "num_heads": 2, "vocab_size": VOCAB}
    model = T5ForConditionalGeneration(T5Config(**sizes, decoder_start_token_id=0, eos_token_id=END))
    model.generation_config.suppress_tokens = [0, 1, 2, 3, 4]
    return model


def published(scene, model):
    """The folder of a pretrained model."""
    model.save_pretrained(folder := scene.folder / "pretrained")
    return str(folder)


def pretrained_llama(scene, **config):
    return AutoModelForCausalLM.from_pretrained(published(scene, tiny_llama(**config)))


def lora_config(targets=("q_proj",), **config):
    from peft import LoraConfig

    return LoraConfig(**{"r": 2, "target_modules": list(targets), **config})


def with_lora(model, targets=("q_proj",), **config):
    from peft import get_peft_model

    return get_peft_model(model, lora_config(targets, **config))


def text_rows(count=8, *, holding=(), seed=0):
    """Rows for a language model, which have the ids of `holding` in the middle."""
    rows = [[*row["input_ids"][:3], *holding, *row["input_ids"][3:6], END] for row in lm_rows(count, seed=seed)]
    return [{"input_ids": ids, "attention_mask": [1] * len(ids), "labels": [*ids]} for ids in rows]


def held_out(count=4):
    return class_rows(count, seed=1)


def translations(count, length, seed=0):
    targets = lm_rows(count, length - 1, seed=seed + 10)
    return [
        {"input_ids": [*row["input_ids"], END], "attention_mask": [1] * 9, "labels": [*target["labels"], END]}
        for row, target in zip(lm_rows(count, seed=seed), targets, strict=True)
    ]


def generating(scene, model, rows, args=None, **kwargs):
    args = {**EVALUATES, "args_class": Seq2SeqTrainingArguments, "predict_with_generate": True, **(args or {})}
    return scene.trainer(model, rows, base=Seq2SeqTrainer, args=args, **kwargs)


def as_dataset(rows):
    from datasets import Dataset

    return Dataset.from_list(rows)


def words(row, count=3):
    return " ".join(f"w{5 + (7 * row + 11 * at) % 90}" for at in range(count))


def trl_trainer(scene, kind, model, rows, args=None, **kwargs):
    import trl

    usual = {"args_class": getattr(trl, f"{kind}Config"), "bf16": False, "gradient_checkpointing": False}
    kwargs = {"base": getattr(trl, f"{kind}Trainer"), "processing_class": tiny_tokenizer(), **kwargs}
    return scene.trainer(model, as_dataset(rows), args={**SHORT, **usual, **(args or {})}, **kwargs)


def logits(model, rows=None):
    rows = rows or text_rows(2)
    with torch.no_grad():
        ids = torch.tensor([row["input_ids"] for row in rows], device=next(model.parameters()).device)
        return model.eval()(input_ids=ids).logits.cpu()


def same_outputs(first, second, rows=None):
    first, second = (side if torch.is_tensor(side) else logits(side, rows) for side in (first, second))
    return first.shape == second.shape and torch.allclose(first, second, atol=1e-5)


def saved(scene, trainer):
    """Train, save, and return the folder."""
    trainer.train()
    trainer.save_model(folder := str(scene.folder / "final"))
    return folder


def adapter_reloads(scene, trainer, load_base, rows=None):
    from peft import PeftModel

    folder = saved(scene, trainer)
    torch.manual_seed(1)
    return same_outputs(trainer.model, PeftModel.from_pretrained(load_base(), folder), rows)


def model_reloads(scene, trainer, rows=None):
    folder = saved(scene, trainer)
    return same_outputs(trainer.model, type(trainer.model).from_pretrained(folder), rows)


def finishes(trainer):
    return trainer.train().global_step > 0


def moves(trainer):
    before = [parameter.clone() for parameter in trainer.model.parameters()]
    trainer.train()
    return not all(map(torch.equal, before, trainer.model.parameters()))


def last_logged(trainer, name):
    return next((entry[name] for entry in reversed(trainer.state.log_history) if name in entry), None)


def accuracy(prediction):
    return {"accuracy": float((prediction.predictions.argmax(-1) == prediction.label_ids).mean())}


class StopsFirst(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        control.should_training_stop, control.should_save, control.should_evaluate = True, False, False
