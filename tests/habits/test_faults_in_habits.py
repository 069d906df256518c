"""A true fault in an unusual set-up is stopped before the operation that would fail, with its dataset row."""

from collections import Counter

import datasets
import peft
import pytest
import torch
import torch.nn.functional as F
import trl
from transformers import BertModel, LlamaForSequenceClassification, default_data_collator

from hf_guard import GuardError
from tests.habits import test_loaders
from tests.habits.parts import Bag, editing, host_only, tiny_llama, with_loss, words
from tests.habits.playing import Run, missed_fault
from tests.testbed import VOCAB, class_rows, device, lm_rows, tiny_bert, uses_cuda
from tests.testbed.words import tiny_tokenizer

FIRST_STEP, LATER = 6, 9
"""Rows that Trainer's shuffling of 16 puts into the first batch and into the third."""


def weighted(trainer, model, inputs):
    labels = inputs.pop("labels")
    return F.cross_entropy(model(**inputs).logits, labels, weight=torch.tensor([1.0, 2.0, 3.0], device=device()))


def gathered(trainer, model, inputs):
    return -model(inputs["input_ids"]).logits.log_softmax(-1).gather(1, inputs["labels"][:, None]).mean()


def head_outside_the_model():
    head = torch.nn.Linear(16, 3).to(device())

    def loss(trainer, model, inputs):
        return F.cross_entropy(head(model(inputs["input_ids"]).pooler_output), inputs["labels"])

    return {"model": tiny_bert(BertModel), "base": with_loss(loss), "args": {"remove_unused_columns": False}}


def compiled_loss():
    loss = torch.compile(lambda model, inputs: model(**inputs)["loss"], fullgraph=True, backend="eager")
    return {"model": Bag(), "base": with_loss(lambda trainer, model, inputs: loss(model, inputs))}


def placeholders(rows):
    for row in rows:
        row["input_ids"][4] = -200
    return {"base": editing("compute_loss", lambda inputs: inputs["input_ids"].clamp_(min=0))}


def labels_from_one(rows):
    for row in rows:
        row["labels"] += 1
    return {"base": editing("_prepare_inputs", lambda inputs: inputs.update(labels=inputs["labels"] - 1))}


def second_task(rows):
    """Its fields first come in the third batch."""

    def collate(some):
        is_second = some[0]["input_ids"] in [rows[row]["input_ids"] for row in (14, LATER, 8, 5)]
        return {"second" if is_second else "first": default_data_collator(some)}

    return {
        "base": with_loss(lambda trainer, model, inputs: model(**next(iter(inputs.values()))).loss),
        "data_collator": collate,
    }


def narrow_ids():
    def collate(rows):
        batch = default_data_collator(rows)
        return {**batch, "input_ids": batch["input_ids"].to(torch.uint16)}

    widening = editing("_prepare_inputs", lambda inputs: inputs.update(input_ids=inputs["input_ids"].long()))
    return {"base": widening, "data_collator": collate}


def adapted():
    return peft.get_peft_model(tiny_bert(), peft.LoraConfig(r=2, task_type="SEQ_CLS", target_modules=["query"]))


SET_UPS = {
    "class weights": lambda rows: {"base": with_loss(weighted)},
    "a loss that gathers": lambda rows: {"base": with_loss(gathered)},
    "a head outside the model": lambda rows: head_outside_the_model(),
    "a loss function": lambda rows: {"compute_loss_func": lambda out, labels, **_: F.cross_entropy(out.logits, labels)},
    "label smoothing": lambda rows: {"args": {"label_smoothing_factor": 0.1}},
    "a plain model": lambda rows: {"model": Bag()},
    "a compiled loss": lambda rows: compiled_loss(),
    "an adapter": lambda rows: {"model": adapted(), "args": {"gradient_checkpointing": True}},
    "remapped placeholders": placeholders,
    "labels from one": labels_from_one,
    "reversed rows": lambda rows: {
        "base": editing("training_step", lambda inputs: inputs.update({k: v.flip(0) for k, v in inputs.items()}))
    },
    "a nested batch": lambda rows: {
        "base": with_loss(lambda trainer, model, inputs: model(**inputs["task"]).loss),
        "data_collator": lambda rows: {"task": default_data_collator(rows)},
    },
    "fields of other names": lambda rows: {
        "base": with_loss(lambda trainer, model, inputs: model(inputs["anchor"], labels=inputs["kind"]).loss),
        "data_collator": lambda rows: {
            new: default_data_collator(rows)[old] for new, old in (("anchor", "input_ids"), ("kind", "labels"))
        },
    },
    "a second task": second_task,
    "ids in uint16": lambda rows: narrow_ids(),
    "a tuple batch": lambda rows: {
        "model": Bag(),
        "base": with_loss(lambda trainer, model, inputs: model(*inputs)["loss"]),
        "data_collator": lambda rows: tuple(map(default_data_collator(rows).get, ("input_ids", "labels"))),
    },
}


@pytest.fixture
def refusals(monkeypatch):
    """Counts the operations that have failed. On a GPU, the first would have ended the process's use of the device."""
    failed = Counter()

    def counting(operation):
        def counted(*args, **options):
            try:
                return operation(*args, **options)
            except (IndexError, RuntimeError):
                failed[operation.__name__] += 1
                raise

        return counted

    for owner, name in ((torch, "embedding"), (torch._C._nn, "cross_entropy_loss")):
        monkeypatch.setattr(owner, name, counting(getattr(owner, name)))
    return failed


def finding_that_stops(trainer):
    with pytest.raises(GuardError) as stopped:
        trainer.train()
    return stopped.value.findings[0]


@pytest.mark.parametrize("row", [FIRST_STEP, LATER])
@pytest.mark.parametrize("fault", ["id", "label"])
@pytest.mark.parametrize("set_up", SET_UPS)
def test_a_fault_in_one_row(tmp_path, refusals, set_up, fault, row):
    # The fields of a tuple have no names to keep limits under, so its labels are only named once the loss has failed.
    fails_first = (set_up, fault) == ("a tuple batch", "label")
    if fails_first and uses_cuda():
        pytest.skip("it would end the use of the GPU")
    rows = class_rows(16)
    if fault == "id":
        rows[row]["input_ids"][1] = VOCAB
    else:
        rows[row]["labels"] = 3
    entry = "callback" if row == LATER else "subclass"
    finding = finding_that_stops(Run(entry, tmp_path).trainer(rows=rows, **SET_UPS[set_up](rows)))
    assert (finding.code, finding.rows) == (f"batch.{fault}-out-of-range", (row,))
    assert finding.step == (1 if row == FIRST_STEP else 3)
    assert refusals.total() == fails_first


@host_only
def test_the_stock_trainer_runs_the_operation_that_fails(tmp_path, refusals):
    rows = lm_rows(16)
    rows[LATER]["labels"][3] = VOCAB
    with pytest.raises(IndexError):
        Run("stock", tmp_path).train(tiny_llama(), rows)
    assert refusals == {"cross_entropy_loss": 1}


def answers(seed):
    return [f" {text}" for text in words(16, 2, seed)]


def by_length(completions, **_):
    return [float(len(text) % 3) for text in completions]


GENERATING = {"num_generations": 2, "max_completion_length": 3}
TRL_RUNS = {
    "SFT": lambda: ({"prompt": words(16), "completion": answers(1)}, {}, {}),
    "DPO": lambda: (
        {"prompt": words(16), "chosen": answers(1), "rejected": answers(2)},
        {},
        {"ref_model": tiny_llama()},
    ),
    "KTO": lambda: (
        {"prompt": words(16), "completion": answers(1), "label": [True, False] * 8},
        {"max_length": 32},
        {"ref_model": tiny_llama()},
    ),
    "Reward": lambda: (
        {"chosen": words(16), "rejected": words(16, seed=1)},
        {},
        {"model": tiny_llama(LlamaForSequenceClassification, num_labels=1)},
    ),
    "GRPO": lambda: ({"prompt": words(16)}, GENERATING, {"reward_funcs": by_length}),
    "RLOO": lambda: ({"prompt": words(16)}, {**GENERATING, "beta": 0.0}, {"reward_funcs": by_length}),
}


@pytest.mark.parametrize("row", [FIRST_STEP, LATER])
@pytest.mark.parametrize("name", TRL_RUNS)
def test_an_added_token_in_one_row_under_trl(tmp_path, refusals, name, row):
    columns, args, options = TRL_RUNS[name]()
    tokenizer, run = tiny_tokenizer(), Run("callback" if row == LATER else "mixin", tmp_path)
    tokenizer.add_tokens(["[DRUG]"])
    texts = next(iter(columns.values()))
    texts[row] = f"w7 [DRUG] {texts[row]}"
    trainer = run.trainer(
        rows=datasets.Dataset.from_dict(columns),
        base=getattr(trl, f"{name}Trainer"),
        args=run.args(getattr(trl, f"{name}Config"), bf16=False, gradient_checkpointing=False, **args),
        processing_class=tokenizer,
        **{"model": tiny_llama(), **options},
    )
    finding = finding_that_stops(trainer)
    assert (finding.code, len(finding.rows), refusals) == ("batch.id-out-of-range", 1, {})
    assert "[DRUG]" in str(trainer.train_dataset[finding.rows[0]])  # some of these trainers reorder the dataset


@pytest.mark.parametrize(
    ("habit", "names_row"),
    [
        (test_loaders.test_a_plain_loader_that_accelerate_never_sees, True),
        (test_loaders.test_a_sampler_is_told_the_epoch, True),
        (test_loaders.test_a_batch_sampler_makes_batches_of_different_sizes, True),
        (test_loaders.test_a_callback_reads_the_whole_loader_in_the_middle_of_an_epoch, True),
        (test_loaders.test_get_batch_samples_copies_and_reorders_the_window, False),
    ],
)
def test_a_bad_id_behind_an_unusual_loader(tmp_path, habit, names_row):
    run = Run("callback", tmp_path, with_fault=True)
    assert missed_fault(habit.play, run, names_row) == []
    assert run.guards[0].findings
