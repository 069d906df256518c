"""Trains a small masked language model on Python's own documentation, and shows each core fault without and with
hf_guard. Nothing is downloaded, and all output is what the runs really print."""

import logging
import sys
import tempfile
from collections.abc import Callable
from pydoc_data.topics import topics
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import BertConfig, BertForMaskedLM, PrinterCallback, Trainer, TrainingArguments

from hf_guard import GuardedTrainer, GuardError

LENGTH = 24
PARAGRAPHS = [" ".join(text.split()) for topic in topics.values() for text in topic.split("\n\n") if len(text) > 200]
Scene = Callable[[type[Trainer], str], str]


def make_tokenizer() -> Any:
    special = {"pad_token": "[PAD]", "unk_token": "[UNK]", "mask_token": "[MASK]"}
    words = Tokenizer(models.WordLevel(unk_token="[UNK]"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    learner = trainers.WordLevelTrainer(vocab_size=2000, special_tokens=[*special.values()], show_progress=False)
    words.train_from_iterator(PARAGRAPHS, learner)
    names = ["input_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, model_input_names=names, **special)


def make_trainer(
    kind: type[Trainer],
    folder: str,
    model_class: type = BertForMaskedLM,
    new_tokens: tuple[str, ...] = (),
    steps: int = 4,
    **changes: Any,
) -> Trainer:
    transformers.set_seed(0)
    tokenizer = make_tokenizer()
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = model_class(BertConfig(vocab_size=len(tokenizer), max_position_embeddings=LENGTH, **sizes))
    tokenizer.add_tokens(list(new_tokens))
    rows = [tokenizer(text, truncation=True, max_length=LENGTH) for text in PARAGRAPHS]
    quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": True, "dataloader_pin_memory": False}
    args = TrainingArguments(folder, max_steps=steps, learning_rate=3e-3, save_steps=steps, **quiet, **changes)
    trainer = kind(
        model=model,
        args=args,
        train_dataset=rows[18:],
        eval_dataset=rows[:18],
        processing_class=tokenizer,
        data_collator=transformers.DataCollatorForLanguageModeling(tokenizer),
    )
    trainer.remove_callback(PrinterCallback)
    return trainer


def healthy_run(kind: type[Trainer], folder: str) -> str:
    """A healthy run ends at the same loss, to the last digit."""
    trainer = make_trainer(kind, folder, steps=100)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    return f"evaluation loss {before!r} -> {trainer.evaluate()['eval_loss']!r}"


def token_outside_the_table(kind: type[Trainer], folder: str) -> str:
    """The tokenizer gets a new token, and nobody resizes the model."""
    trainer = make_trainer(kind, folder, new_tokens=("context manager",), steps=100)
    return f"trained {trainer.train().global_step} steps"


def garbage_in_a_batch(kind: type[Trainer], folder: str) -> str:
    """One row holds what was in memory before, as after reading a buffer that was never filled."""
    trainer = make_trainer(kind, folder, steps=150)
    trainer.train_dataset[41]["input_ids"][5] = 139726224884016
    return f"trained {trainer.train().global_step} steps"


class ScalarOutputs(BertForMaskedLM):
    def forward(self, input_ids: Any, attention_mask: Any, labels: Any) -> dict[str, Any]:
        output = super().forward(input_ids, attention_mask, labels=labels)
        return {"loss": output.loss.reshape(1), "confidence": output.logits.softmax(-1).amax(-1).mean()}


def scalars_to_gather(kind: type[Trainer], folder: str) -> str:
    """The model gives its loss the shape (1,), and returns a 0-dim output that evaluation has to gather."""
    trainer = make_trainer(kind, folder, ScalarOutputs)
    trainer.train()
    predictions = trainer.predict(trainer.eval_dataset).predictions
    return f"{len(predictions)} predictions for {len(trainer.eval_dataset)} rows"


class RemembersItsDevice(BertForMaskedLM):
    def __init__(self, config: BertConfig) -> None:
        super().__init__(config)
        self.options = SimpleNamespace(device="cpu")

    def forward(self, input_ids: Any, attention_mask: Any, labels: Any) -> Any:
        visible = torch.ones(input_ids.shape, dtype=torch.long, device=self.options.device)
        return super().forward(input_ids, attention_mask * visible, labels=labels)


def resume_on_another_machine(kind: type[Trainer], folder: str) -> str:
    """A run is resumed on a CPU, with options that still remember cuda:0."""
    make_trainer(Trainer, folder, RemembersItsDevice, steps=4, lr_scheduler_type="constant").train()
    trainer = make_trainer(kind, folder, RemembersItsDevice, steps=8, lr_scheduler_type="constant")
    trainer.model.options.device = "cuda:0"
    return f"resumed, and trained to step {trainer.train(resume_from_checkpoint=True).global_step}"


def show(scene: Scene) -> None:
    print(f"\n=== {scene.__doc__}")
    for kind in (Trainer, GuardedTrainer):
        print(f"\n--- {kind.__name__}")
        with tempfile.TemporaryDirectory() as folder:
            try:
                print(scene(kind, folder))
            except Exception as error:
                if kind is GuardedTrainer and not isinstance(error, GuardError):
                    raise
                print(f"{type(error).__name__}: {error}")


def main() -> None:
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    findings = logging.getLogger("transformers.hf_guard")
    findings.setLevel(logging.WARNING)
    findings.addHandler(logging.StreamHandler(sys.stdout))
    findings.propagate = False
    for scene in (
        healthy_run,
        token_outside_the_table,
        garbage_in_a_batch,
        scalars_to_gather,
        resume_on_another_machine,
    ):
        show(scene)


if __name__ == "__main__":
    main()
