"""Healthy runs that come as close as they can to a warning about counts, rates, metrics or rewards."""

import math
from contextlib import suppress
from itertools import count

import datasets
import torch
import torch.nn.functional as F
import trl
from torch.utils.data import IterableDataset, get_worker_info
from transformers import (
    BertForQuestionAnswering,
    BertForTokenClassification,
    DataCollatorWithFlattening,
    EarlyStoppingCallback,
    LlamaForSequenceClassification,
    Trainer,
    default_data_collator,
)

from tests.habits.parts import Bag, at_step, held_out, lm_held_out, on, tiny_llama, words
from tests.habits.playing import habit
from tests.habits.test_averted_faults import EVALUATES, SAVES
from tests.habits.test_libraries import generating, length_reward, lora, spaced, train_trl
from tests.testbed import device, lm_rows, tiny_bert
from tests.testbed.words import tiny_tokenizer


def follows_the_arguments(event):
    for group in event.optimizer.param_groups:
        group["lr"] = event.args.learning_rate


@habit
def test_a_callback_sets_the_rate_from_arguments_that_change_between_calls(run):
    trainer = run.train(callbacks=[on(step_begin=follows_the_arguments)])
    trainer.args.learning_rate = 1e-4
    trainer.train()


def records_the_rate(event):
    event.args.learning_rate = event.logs.get("learning_rate", event.args.learning_rate)


@habit
def test_a_callback_writes_the_current_rate_into_the_arguments(run):
    run.train(callbacks=[on(log=records_the_rate)]).train()


@habit
def test_the_same_in_a_call_that_is_interrupted(run):
    def interrupt(event):
        raise KeyboardInterrupt

    trainer = run.trainer(callbacks=[on(log=records_the_rate), interrupts := on(log=interrupt)])
    with suppress(KeyboardInterrupt):
        trainer.train()
    trainer.remove_callback(interrupts)
    trainer.train()


@habit
def test_a_schedule_of_the_users_reads_a_rate_that_changes_between_calls(run):
    model, args = tiny_bert(), run.args()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1.0)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: args.learning_rate)
    trainer = run.train(model, args=args, optimizers=(optimizer, schedule))
    args.learning_rate = 1e-4
    trainer.train()


@habit
def test_the_rate_is_changed_in_the_arguments_and_in_the_optimizer(run):
    trainer = run.train()
    trainer.args.learning_rate = 1e-4
    for group in trainer.optimizer.param_groups:
        group["lr"] = group["initial_lr"] = 1e-4
    trainer.lr_scheduler = None
    trainer.train()


@habit
def test_a_schedule_that_counts_its_calls_holds_the_start_back(run):
    model, calls = Bag(), count()
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: max(0, next(calls) - 6) / 10)
    run.train(model, args={"max_steps": 16}, optimizers=(optimizer, schedule))


@habit
def test_model_init_starts_each_call_with_another_rate(run):
    trainer = run.train(model_init=lambda: tiny_bert())
    trainer.args.learning_rate = 1e-4
    trainer.train()


@habit
def test_a_search_for_the_rate_starts_very_low(run):
    model = Bag()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-9)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 1.5)
    run.train(model, args={"max_steps": 32}, optimizers=(optimizer, schedule))


@habit
def test_an_optimizer_finds_its_own_step_from_a_tiny_rate(run):
    class Normalized(torch.optim.SGD):
        def step(self, closure=None):
            for weight in self.param_groups[0]["params"]:
                weight.data -= 1e-2 * weight.grad.sign()

    model = Bag()
    run.train(model, args={"max_steps": 32}, optimizers=(Normalized(model.parameters(), lr=1e-9), None))


def undefined_metric(run, **options):
    args = {**EVALUATES, **SAVES, "save_steps": 2, "metric_for_best_model": "f1", "max_steps": 6}
    trainer = run.train(args=args, eval_dataset=held_out(), compute_metrics=lambda _: {"f1": math.nan}, **options)
    run.see(trainer.state.best_metric)


@habit
def test_a_callback_puts_a_number_in_place_of_an_undefined_metric(run):
    undefined_metric(
        run, callbacks=[on(evaluate=lambda event: event.metrics.update(eval_f1=-event.metrics["eval_loss"]))]
    )


@habit
def test_a_subclass_puts_a_number_in_place_of_an_undefined_metric(run):
    class Falls(Trainer):
        def evaluate(self, *args, **options):
            return {**super().evaluate(*args, **options), "eval_f1": 0.5}

    undefined_metric(run, base=Falls)


@habit
def test_the_model_gives_a_count_for_each_class_of_a_batch(run):
    class Counts(Bag):
        def forward(self, input_ids, labels):
            output = super().forward(input_ids, labels)
            return {"loss": output["loss"], "counts": output["logits"].argmax(-1).bincount(minlength=3)}

    run.see(run.trainer(Counts()).predict(held_out(16)).predictions)


@habit
def test_compute_loss_gives_three_terms_for_each_batch(run):
    class Terms(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            loss = model(**inputs).loss
            return (loss, {"terms": torch.stack([loss, loss / 2, loss / 3])}) if return_outputs else loss

    for size in (4, 5):
        run.see(run.trainer(base=Terms, args={"per_device_eval_batch_size": size}).predict(held_out(20)).predictions)


@habit
def test_a_collator_leaves_out_test_rows_that_it_cannot_use(run):
    def usable(rows):
        return default_data_collator([row for row in rows if row["input_ids"]])

    rows = [{"input_ids": row["input_ids"] * (index != 5)} for index, row in enumerate(held_out(12))]
    run.see(run.trainer(data_collator=usable).predict(rows).predictions)


@habit
def test_a_callback_swaps_in_the_evaluation_set_at_the_first_log(run):
    swap = on(log=lambda _: setattr(trainer, "eval_dataset", held_out()))
    trainer = run.trainer(args=EVALUATES, eval_dataset=[], callbacks=[swap])
    run.see(trainer.train())


@habit(fault=None)
def test_predictions_of_packed_rows(run):
    trainer = run.trainer(tiny_llama(), run.lm_rows(), data_collator=DataCollatorWithFlattening())
    run.see(trainer.predict(lm_held_out(8)).predictions)


@habit
def test_the_trainer_of_preferences_predicts(run):
    columns = {"prompt": words(9), "chosen": spaced(9, 1), "rejected": spaced(9, 2)}
    given = {"ref_model": tiny_llama(), "eval_dataset": datasets.Dataset.from_dict(columns)}
    trainer = train_trl(run, "DPO", columns, args={"per_device_eval_batch_size": 3}, **given)
    run.see(trainer.predict(trainer.eval_dataset).metrics)


@habit
def test_a_reward_model_is_evaluated_with_a_metric(run):
    columns = {"chosen": words(8), "rejected": words(8, seed=1)}
    given = {"eval_dataset": datasets.Dataset.from_dict(columns), "compute_metrics": lambda _: {"one": 1.0}}
    model = tiny_llama(LlamaForSequenceClassification, num_labels=1)
    train_trl(run, "Reward", columns, model, args={"eval_strategy": "epoch"}, **given)


class Shares(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows[get_worker_info().id :: 2] if get_worker_info() else self.rows)


@habit(fault=None)
def test_workers_give_different_texts_with_the_same_labels(run):
    class Reads(Bag):
        def forward(self, texts, labels):
            ids = [[int(word) for word in text.split()] for text in texts]
            return super().forward(torch.tensor(ids, device=device()), labels)

    def collate(rows):
        return {"texts": [row["texts"] for row in rows], "labels": torch.tensor([row["labels"] for row in rows])}

    rows = Shares([{"texts": f"{row + 5} 7", "labels": row // 2 % 3} for row in range(12)])
    args = {"max_steps": 6, "dataloader_num_workers": 2, "per_device_train_batch_size": 1}
    args["accelerator_config"] = {"dispatch_batches": False}
    run.train(Reads(), rows, args=args, data_collator=collate)


@habit
def test_a_stream_runs_dry_long_before_a_generous_limit(run):
    run.train(
        rows=Shares(run.rows()),
        args={"max_steps": 100, "num_train_epochs": 1},
        callbacks=[at_step(6, lambda event: setattr(event.control, "should_training_stop", True))],
    )


@habit
def test_a_callback_shortens_the_planned_run(run):
    run.train(args={"max_steps": 40}, callbacks=[at_step(2, lambda event: setattr(event.state, "max_steps", 3))])


@habit
def test_compute_loss_ends_the_run(run):
    class Ends(Trainer):
        def compute_loss(self, *args, **options):
            self.control.should_training_stop = self.state.global_step == 1
            return super().compute_loss(*args, **options)

    run.train(base=Ends, args={"max_steps": 40})


@habit
def test_training_step_ends_each_epoch_after_one_step(run):
    class Ends(Trainer):
        def training_step(self, *args, **options):
            self.control.should_epoch_stop = True
            return super().training_step(*args, **options)

    run.train(base=Ends, args={"num_train_epochs": 2})


@habit
def test_a_callback_ends_each_epoch_at_its_first_log(run):
    ends = on(log=lambda event: setattr(event.control, "should_epoch_stop", True))
    run.train(args={"num_train_epochs": 2, "logging_steps": 1}, callbacks=[ends])


@habit(fault=None)
def test_a_callback_ends_the_run_before_its_first_step(run):
    run.train(callbacks=[on(epoch_begin=lambda event: setattr(event.control, "should_training_stop", True))])


@habit
def test_early_stopping_ends_a_long_run_soon(run):
    args = {**EVALUATES, "max_steps": 100, "metric_for_best_model": "loss"}
    run.train(args=args, eval_dataset=held_out(), callbacks=[EarlyStoppingCallback(1, 100.0)])


@habit
def test_windows_without_the_answer_point_at_the_place_that_the_loss_ignores(run):
    rows = [{"input_ids": row["input_ids"], "start_positions": 8, "end_positions": 8} for row in run.rows(32)]
    for index, row in enumerate(rows[::4]):
        row.update(start_positions=1 + index % 3, end_positions=4 + index % 2)
    run.train(
        tiny_bert(BertForQuestionAnswering, num_labels=2),
        rows,
        args={"per_device_train_batch_size": 32, "max_steps": 3},
    )


@habit
def test_a_reward_applies_to_none_of_these_rows(run):
    def other_task(completions, **_):
        return [None] * len(completions)

    generating(run, "GRPO", [length_reward, other_task], max_steps=12, gradient_accumulation_steps=1)


@habit(fault=None)
def test_a_part_has_a_train_method_of_its_own_while_the_loss_stays_at_chance(run):
    model, calls = tiny_bert(), []
    model.bert.train = lambda mode=True: calls.append(mode)
    run.train(model, run.rows(64), args={"max_steps": 80, "learning_rate": 0.05})
    run.see(calls)


@habit
def test_a_penalty_is_never_earned(run):
    def swears(completions, **_):
        return [0.0] * len(completions)

    args = {"max_steps": 12, "gradient_accumulation_steps": 1, "reward_weights": [1.0, -1.0]}
    generating(run, "GRPO", [length_reward, swears], **args)


class Outside(Bag):
    def __init__(self):
        super().__init__()
        self.scales = [torch.ones(3, device=device(), requires_grad=True)]

    def forward(self, input_ids, labels):
        return {"loss": F.cross_entropy(super().forward(input_ids, labels)["logits"] * self.scales[0], labels)}


@habit
def test_state_dict_adds_a_tensor_that_is_trained_outside_the_parameters(run):
    class Adds(Outside):
        def state_dict(self, *args, **options):
            return {**super().state_dict(*args, **options), "scale": self.scales[0].detach()}

    model = Adds()
    run.train(model, args=SAVES, optimizers=(torch.optim.AdamW([*model.parameters(), *model.scales]), None))


@habit
def test_a_subclass_saves_an_outside_tensor_with_the_optimizer(run):
    class Saves(Trainer):
        def _save_optimizer_and_scheduler(self, output_dir):
            super()._save_optimizer_and_scheduler(output_dir)
            torch.save(self.model.scales, f"{output_dir}/scales.pt")

    model = Outside()
    optimizer = torch.optim.AdamW([*model.parameters(), *model.scales])
    run.train(model, base=Saves, args=SAVES, optimizers=(optimizer, None))


@habit
def test_a_trained_buffer_is_saved_with_the_model(run):
    model = Outside()
    model.register_buffer("scale", model.scales[0])
    run.train(model, args=SAVES, optimizers=(torch.optim.AdamW([*model.parameters(), *model.scales]), None))


@habit
def test_a_plain_sgd_holds_a_guide_that_never_trains(run):
    model, guide = Bag(), Bag()
    run.train(model, args=SAVES, optimizers=(torch.optim.SGD([*model.parameters(), *guide.parameters()], lr=0.1), None))


@habit
def test_a_callback_removes_a_layer_that_the_optimizer_has_trained(run):
    model = tiny_bert(num_hidden_layers=2)
    drops = at_step(2, lambda event: (model.bert.encoder.layer.pop(1), setattr(model.config, "num_hidden_layers", 1)))
    run.train(model, args=SAVES, callbacks=[drops])


@habit
def test_the_users_own_filter_has_dropped_the_long_rows(run):
    rows = datasets.Dataset.from_list(lm_rows(16, 6) + lm_rows(16, 20, seed=1)).filter(
        lambda row: len(row["input_ids"]) < 10
    )
    args = run.args(trl.SFTConfig, bf16=False, gradient_checkpointing=False, max_length=10)
    run.train(tiny_llama(), rows, base=trl.SFTTrainer, args=args, processing_class=tiny_tokenizer())


@habit
def test_fine_tuning_with_lora_is_run_twice_with_saves(run):
    trainer = train_trl(run, "SFT", {"text": words(16)}, args={**SAVES, "save_steps": 2}, peft_config=lora())
    run.see(trainer.train())


@habit
def test_a_tagger_gives_only_the_commonest_tag_early_in_its_training(run):
    rows = [{**row, "labels": [int(token > 92) for token in row["input_ids"]]} for row in run.rows(32)]
    run.train(tiny_bert(BertForTokenClassification), rows, args={"max_steps": 44, "learning_rate": 1e-2})
