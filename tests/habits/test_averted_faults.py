"""Runs that look doomed or mistaken at their start, and are not."""

import copy

import numpy as np
import torch
from torch import nn
from transformers import EarlyStoppingCallback, Trainer, default_data_collator

from tests.habits.parts import Bag, held_out, lm_held_out, on, tiny_llama, with_loss
from tests.habits.playing import habit
from tests.testbed import class_rows, device, tiny_bert

SAVES = {"save_strategy": "steps", "save_steps": 4}
EVALUATES = {"eval_strategy": "steps", "eval_steps": 2}


def unsavable_llama():
    model = tiny_llama()
    model.generation_config.temperature = 0.6
    return model


@habit
def test_a_callback_mends_the_generation_config(run):
    mends = on(step_end=lambda event: setattr(event.model.generation_config, "do_sample", True))
    run.train(unsavable_llama(), run.lm_rows(), args=SAVES, callbacks=[mends])


@habit
def test_a_callback_cancels_saves_through_a_helper(run):
    def cancel(event):
        vars(event.control).update({"should_" + "save": False})

    run.train(unsavable_llama(), run.lm_rows(), args=SAVES, callbacks=[on(step_end=cancel)])


@habit(fault=None)
def test_early_stopping_comes_before_any_save(run):
    args = {**EVALUATES, "eval_steps": 1, "save_strategy": "steps", "save_steps": 4, "metric_for_best_model": "loss"}
    stops = EarlyStoppingCallback(1, early_stopping_threshold=100.0)
    run.train(unsavable_llama(), run.lm_rows(), args=args, eval_dataset=lm_held_out(), callbacks=[stops])


@habit
def test_a_callback_fills_the_evaluation_set(run):
    rows = []
    fills = on(step_end=lambda _: rows or rows.extend(held_out()))
    run.train(args={**EVALUATES, "metric_for_best_model": "loss"}, eval_dataset=rows, callbacks=[fills])


def strips_arrays(run, event):
    def strip(handed):
        for entry in handed.state.log_history:
            entry.pop("eval_recall", None)

    given = {"eval_dataset": held_out(), "compute_metrics": lambda _: {"recall": np.ones(3)}}
    run.train(args={**EVALUATES, **SAVES}, callbacks=[on(**{event: strip})], **given)


@habit
def test_a_helper_strips_an_array_from_the_log(run):
    strips_arrays(run, "log")


@habit
def test_a_helper_strips_an_array_after_each_evaluation(run):
    strips_arrays(run, "evaluate")


@habit
def test_a_callback_adds_the_best_metric_to_the_log(run):
    adds = on(log=lambda event: event.logs.setdefault("eval_score", 1.0))
    run.train(args={**EVALUATES, "metric_for_best_model": "score"}, eval_dataset=held_out(), callbacks=[adds])


@habit
def test_eval_on_start_alone_with_a_leftover_best_metric(run):
    run.train(args={"eval_on_start": True, "metric_for_best_model": "f1"}, eval_dataset=held_out())


@habit
def test_a_schedule_counts_how_often_it_is_saved(run):
    calls = []

    class Counts(torch.optim.lr_scheduler.ConstantLR):
        def state_dict(self):
            calls.append("schedule")
            return super().state_dict()

    model = tiny_bert()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    run.train(model, args=SAVES, optimizers=(optimizer, Counts(optimizer)))
    run.see(calls)


def rows_that_differ_by(run, column, make):
    table = class_rows(64)

    def collate(rows):
        return default_data_collator([table[int(str(row[column]).removeprefix("s"))] for row in rows])

    train, test = ([{column: make(row), "target": row % 16} for row in part] for part in (range(16), range(32, 64)))
    args = {**EVALUATES, "eval_steps": 4, "remove_unused_columns": False}
    run.train(rows=train, eval_dataset=test, args=args, data_collator=collate)


@habit
def test_rows_hold_an_image_id_and_a_label_that_repeats(run):
    rows_that_differ_by(run, "image_id", int)


@habit
def test_rows_hold_a_source_and_a_target_that_repeats(run):
    rows_that_differ_by(run, "source", "s{}".format)


@habit
def test_the_optimizer_also_holds_a_guide_that_runs_without_gradients(run):
    model = tiny_bert().to(device())
    guide = copy.deepcopy(model).eval()

    def guided(trainer, model, inputs):
        with torch.no_grad():
            target = guide(**inputs).logits
        output = model(**inputs)
        return output.loss + (output.logits - target).square().mean()

    optimizer = torch.optim.AdamW([*model.parameters(), *guide.parameters()])
    run.train(model, base=with_loss(guided), optimizers=(optimizer, None), args={"max_steps": 6})


@habit
def test_unlearning_keeps_the_lowest_accuracy_on_what_is_forgotten(run):
    args = {**EVALUATES, "metric_for_best_model": "forget_accuracy", "greater_is_better": False}
    run.train(args=args, eval_dataset=held_out(), compute_metrics=lambda _: {"forget_accuracy": 0.5})


@habit
def test_a_plain_module_passes_on_the_output_embeddings(run):
    class Plain(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = tiny_llama()
            self.config, self.get_output_embeddings = self.inner.config, self.inner.get_output_embeddings

        def forward(self, input_ids, labels):
            output = self.inner(input_ids, labels=labels)
            return {"loss": output.loss, "logits": output.logits}

    run.train(Plain(), run.lm_rows(), args=EVALUATES, eval_dataset=lm_held_out(), compute_metrics=lambda _: {})


@habit
def test_a_subclass_drops_an_output_that_trainer_could_not_collect(run):
    class Tagged(Bag):
        def forward(self, input_ids, labels):
            return {**super().forward(input_ids, labels), "tag": "bag"}

    class Drops(Trainer):
        def evaluate(self, *args, **options):
            return super().evaluate(ignore_keys=["tag"])

    run.train(Tagged(), base=Drops, args=EVALUATES, eval_dataset=held_out(), compute_metrics=lambda _: {})


@habit
def test_the_first_evaluation_is_delayed_past_the_end(run):
    run.train(args={**EVALUATES, "eval_delay": 100, "metric_for_best_model": "f1"}, eval_dataset=held_out())


@habit
def test_a_subclass_adds_the_best_metric(run):
    class Scores(Trainer):
        def evaluate(self, *args, **options):
            return {**super().evaluate(*args, **options), "eval_f1": 1.0}

    run.train(base=Scores, args={**EVALUATES, "metric_for_best_model": "f1"}, eval_dataset=held_out())


@habit
def test_a_second_call_keeps_its_learning_rate(run):
    run.see(run.train().train())


@habit
def test_a_callback_cuts_each_epoch_short(run):
    cuts = on(step_end=lambda event: setattr(event.control, "should_epoch_stop", True))
    run.train(rows=class_rows(), args={"num_train_epochs": 2}, callbacks=[cuts])
