"""Under wrappers and Trainer subclasses: the stock run fails, the guard names the row, a clean run is equal."""

from itertools import count

import pytest
import torch
from transformers import DataCollatorForSeq2Seq, Seq2SeqTrainer, Seq2SeqTrainingArguments, default_data_collator

from hf_guard import GuardError
from tests.faults.batch.look_alikes import tiny_llama
from tests.faults.batch.parts import Recommender, planted, purchase_rows, tiny_t5
from tests.habits.parts import with_loss
from tests.testbed import VOCAB, class_rows, findings, lm_rows, make_trainer, same_weights, tiny_bert, tiny_gpt2
from tests.testbed.words import tiny_tokenizer


def lora(entry, folder, rows):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(tiny_llama(), peft.LoraConfig(task_type="CAUSAL_LM", r=2))
    return make_trainer(entry, folder, model, rows)


def prompt_tuning(entry, folder, rows):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(tiny_gpt2(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    return make_trainer(entry, folder, model, rows)


def compiled_by_trainer(entry, folder, rows):
    torch.compiler.reset()
    return make_trainer(entry, folder, tiny_llama(), rows, args={"torch_compile_backend": "eager", "max_steps": 8})


def compiled_by_hand(entry, folder, rows):
    torch.compiler.reset()
    model = torch.compile(tiny_llama(), backend="eager")
    return make_trainer(entry, folder, model, rows, args={"remove_unused_columns": False, "label_names": ["labels"]})


def checkpointed(entry, folder, rows):
    return make_trainer(entry, folder, tiny_gpt2(), rows, args={"gradient_checkpointing": True})


def mixed_precision(entry, folder, rows):
    return make_trainer(entry, folder, tiny_gpt2(), rows, args={"bf16": True})


def built_anew(entry, folder, rows):
    return make_trainer(entry, folder, rows=rows, model_init=lambda: tiny_gpt2())


def _trl(entry, folder, name, rows, **options):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    args = {"args_class": getattr(trl, f"{name}Config"), "bf16": False, "gradient_checkpointing": False}
    return make_trainer(
        entry,
        folder,
        tiny_llama(),
        datasets.Dataset.from_list(rows),
        base=getattr(trl, f"{name}Trainer"),
        processing_class=options.pop("tokenizer", tiny_tokenizer()),
        args={**args, **options.pop("args")},
        **options,
    )


def _sft(entry, folder, rows, **args):
    return _trl(entry, folder, "SFT", [{"input_ids": row["input_ids"]} for row in rows], args=args)


def sft(entry, folder, rows):
    return _sft(entry, folder, rows)


def sft_padding_free(entry, folder, rows):
    return _sft(entry, folder, rows, padding_free=True, max_length=None)


def sft_packed(entry, folder, rows):
    return _sft(entry, folder, rows, packing=True, max_length=16)


def dpo(entry, folder, rows):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens([f"w{VOCAB}"])
    words = [[f"w{number}" for number in row["input_ids"]] for row in rows]
    pairs = [{"prompt": " ".join(each[:2]), "chosen": " " + " ".join(each[2:5]), "rejected": " w9"} for each in words]
    return _trl(entry, folder, "DPO", pairs, args={}, tokenizer=tokenizer, ref_model=tiny_llama())


def _prompts(rows):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens([f"w{VOCAB}"])
    return tokenizer, [" ".join(f"w{number}" for number in row["input_ids"][:3]) for row in rows]


def grpo(entry, folder, rows):
    def reward(completions, **_):
        return [float(sum(map(ord, each))) for each in completions]

    tokenizer, prompts = _prompts(rows[:16])
    args = {"num_generations": 2, "max_completion_length": 2, "gradient_accumulation_steps": 2}
    rows = [{"prompt": prompt} for prompt in prompts]
    return _trl(entry, folder, "GRPO", rows, args=args, tokenizer=tokenizer, reward_funcs=reward)


SET_UPS = [lora, prompt_tuning, compiled_by_trainer, compiled_by_hand, checkpointed, mixed_precision, built_anew]
SET_UPS += [sft, sft_padding_free, sft_packed, dpo]


@pytest.mark.parametrize("set_up", [*SET_UPS, grpo])
def test_a_bad_id_is_named_with_its_row(set_up, tmp_path):
    rows = planted("input_ids", VOCAB, lm_rows())
    with pytest.raises(IndexError):
        set_up("stock", tmp_path, rows).train()
    for entry in ("callback", "trainer"):
        trainer = set_up(entry, tmp_path, rows)
        with pytest.raises(GuardError) as raised:
            trainer.train()
        finding = raised.value.findings[0]
        assert finding.code == "batch.id-out-of-range"
        # Packing makes a dataset of its own, and the row is one of that.
        assert (
            any(VOCAB in trainer.train_dataset[row]["input_ids"] for row in finding.rows)
            if (set_up is sft_packed)
            else finding.rows == (13,)
        )


@pytest.mark.parametrize("set_up", SET_UPS)
def test_a_clean_run_is_untouched(set_up, tmp_path):
    stock = set_up("stock", tmp_path, lm_rows(16))
    stock.train()
    for entry in ("callback", "trainer"):
        trainer = set_up(entry, tmp_path, lm_rows(16))
        trainer.train()
        trainer.evaluate(trainer.train_dataset) if set_up is not dpo else None
        assert findings(trainer) == []
        assert same_weights(trainer.model, stock.model)


def test_generation(entry, tmp_path):
    def generating(entry):
        args = {"args_class": Seq2SeqTrainingArguments, "predict_with_generate": True, "generation_max_length": 5}
        model, tokenizer = tiny_t5(), tiny_tokenizer()
        collator = DataCollatorForSeq2Seq(tokenizer, model)
        return make_trainer(entry, tmp_path, model, lm_rows(), base=Seq2SeqTrainer, args=args, data_collator=collator)

    stock, guarded = generating("stock"), generating(entry)
    assert (guarded.predict(lm_rows(16)).predictions == stock.predict(lm_rows(16)).predictions).all()
    assert findings(guarded) == []
    for field in ("input_ids", "labels"):
        rows = planted(field, VOCAB, lm_rows(16))
        with pytest.raises(IndexError):
            stock.predict(rows)
        with pytest.raises(GuardError) as raised:
            guarded.predict(rows)
        assert raised.value.findings[0].rows == (13,)


def test_labels_that_a_loss_function_takes_are_held_against_that_loss(entry, tmp_path):
    def loss(outputs, labels, num_items_in_batch=None):
        return torch.nn.functional.cross_entropy(outputs.logits[:, :2], labels)

    rows = planted("labels", 2, [{**row, "labels": 1} for row in class_rows()], place=None)
    with pytest.raises(IndexError):
        make_trainer("stock", tmp_path, rows=rows, compute_loss_func=loss).train()
    with pytest.raises(GuardError) as raised:
        make_trainer(entry, tmp_path, rows=rows, compute_loss_func=loss).train()
    assert [(each.code, each.rows) for each in raised.value.findings] == [("batch.label-out-of-range", (13,))]


def test_a_table_resized_between_two_runs_sets_the_limit(entry, tmp_path):
    trainer = make_trainer(entry, tmp_path, tiny_bert(), planted("input_ids", VOCAB))
    with pytest.raises(GuardError):
        trainer.train()
    trainer.model.resize_token_embeddings(VOCAB + 1)
    trainer.optimizer = trainer.lr_scheduler = None
    assert trainer.train().global_step == 8


def test_what_cannot_be_known_of_a_plain_module_is_listed(tmp_path):
    class WithCounts(Recommender):
        def forward(self, user, item, prices, labels, visits):
            return super().forward(user, item, prices * visits[:, None], labels)

    trainer = make_trainer("trainer", tmp_path, WithCounts(), [{**row, "visits": 3} for row in purchase_rows()])
    trainer.train()
    assert trainer.findings == []
    assert ["visits" in what and "item" not in what for what in trainer.guard.unchecked] == [True]


def test_the_model_is_left_alone_outside_its_trainers_loops(entry, tmp_path):
    trainer = make_trainer(entry, tmp_path)
    trainer.train()
    with pytest.raises(IndexError), torch.no_grad():
        trainer.model.eval()(input_ids=torch.tensor([[VOCAB]]))
    assert findings(trainer) == []


@pytest.mark.parametrize("dtype", [torch.long, torch.uint64])
def test_placeholders_that_are_always_remapped_do_not_keep_steps_watched(tmp_path, dtype):
    placeholders, watched = count(-1, -1), []

    def collate(rows):
        batch = default_data_collator(rows)
        batch["input_ids"][:, 2] = next(placeholders) if dtype is torch.long else -1
        return {"raw_ids": batch["input_ids"].to(dtype), "labels": batch["labels"]}

    def loss(trainer, model, inputs):
        watched.append(torch._C._len_torch_function_stack() > 0)
        ids = inputs["raw_ids"].long()
        return model(ids.masked_fill(ids < 0, 1), labels=inputs["labels"]).loss

    trainer = make_trainer("callback", tmp_path, base=with_loss(loss), data_collator=collate, args={"max_steps": 50})
    trainer.train()
    assert watched[0] and not any(watched[-10:]) and not findings(trainer)
