"""Healthy runs that come as close as they can to a repair or a stop."""

import json
import types
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from unittest.mock import patch

import datasets
import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import GenerationConfig, LlamaForSequenceClassification, Trainer, TrainerState

from tests.habits.parts import Bag, at_step, held_out, on, tiny_llama, with_loss
from tests.habits.playing import habit
from tests.habits.test_averted_faults import EVALUATES, SAVES, unsavable_llama
from tests.testbed import VOCAB, device, make_trainer, tiny_bert
from tests.testbed.words import tiny_tokenizer


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(VOCAB, 8), nn.Linear(8, VOCAB)
        self.head.weight = self.table.weight

    def forward(self, input_ids, labels):
        logits = self.head(self.table(input_ids).mean(1))
        return {"loss": F.cross_entropy(logits, labels), "logits": logits}


def copies(model, *args, **options):
    return {name: tensor.clone() for name, tensor in nn.Module.state_dict(model).items()}


@habit
def test_state_dict_is_patched_on_the_instance_to_untie_the_weights(run):
    model = Tied()
    model.state_dict = types.MethodType(copies, model)
    run.train(model, args=SAVES)


@habit
def test_a_module_leaves_its_tied_weight_out_of_the_state_dict(run):
    class Head(nn.Linear):
        def _save_to_state_dict(self, destination, prefix, keep_vars):
            destination[f"{prefix}bias"] = self.bias.detach()

    model = Tied()
    model.head = Head(8, VOCAB)
    model.head.weight = model.table.weight
    run.train(model, args=SAVES)


@habit
def test_a_classifier_carries_a_generation_config_that_is_never_saved(run):
    model = tiny_llama(LlamaForSequenceClassification, num_labels=3)
    model.generation_config = unsavable_llama().generation_config
    run.train(model, args=SAVES)


@habit
def test_the_validation_of_the_generation_config_is_patched_out(run):
    with patch.object(GenerationConfig, "validate", lambda *args, **options: None):
        run.train(unsavable_llama(), run.lm_rows(), args=SAVES)


@habit
def test_an_adapter_is_saved_and_the_generation_config_is_not(run):
    model = peft.get_peft_model(unsavable_llama(), peft.LoraConfig(r=2, task_type="CAUSAL_LM"))
    run.train(model, run.lm_rows(), args=SAVES)


@habit
def test_the_trainer_state_is_patched_to_write_arrays(run):
    def save(state, path):
        Path(path).write_text(json.dumps(asdict(state), default=np.ndarray.tolist))

    with patch.object(TrainerState, "save_to_json", save):
        given = {"eval_dataset": held_out(), "compute_metrics": lambda _: {"recall": np.ones(3)}}
        run.train(args={**EVALUATES, **SAVES}, **given)


@habit
def test_a_subclass_chooses_the_best_model_by_a_rule_of_its_own(run):
    class Chooses(Trainer):
        def _determine_best_metric(self, metrics, trial):
            return False

    run.train(base=Chooses, args={**EVALUATES, "metric_for_best_model": "f1"}, eval_dataset=held_out())


@habit
def test_a_callback_averages_the_losses_of_several_evaluation_sets(run):
    averages = on(evaluate=lambda event: event.metrics.update(eval_mean=1.0))
    sets = {"a": held_out(), "b": held_out(4)}
    run.train(args={**EVALUATES, "metric_for_best_model": "mean"}, eval_dataset=sets, callbacks=[averages])


@habit
def test_a_subclass_prepares_the_raw_evaluation_set_in_its_loader(run):
    class Prepares(Trainer):
        def _get_dataloader(self, dataset, *args, **options):
            return super()._get_dataloader(dataset if "input_ids" in dataset[0] else held_out(), *args, **options)

    run.train(base=Prepares, args=EVALUATES, eval_dataset=[{"text": "w5"}] * 6)


@habit
def test_prediction_step_reads_raw_rows(run):
    class Scores(Trainer):
        def prediction_step(self, model, inputs, *args, **options):
            return inputs["score"].mean(), None, None

    args = {**EVALUATES, "remove_unused_columns": False, "metric_for_best_model": "loss"}
    run.train(base=Scores, args=args, eval_dataset=[{"score": 1.0}] * 6)


def mean_of_a_window(run, **options):
    """BERT's classifier takes `num_items_in_batch`, and gives a plain mean."""
    return run.trainer(args={"gradient_accumulation_steps": 2}, **options)


@habit
def test_the_model_declines_the_count_of_items(run):
    model = tiny_bert()
    model.accepts_loss_kwargs = False
    mean_of_a_window(run, model=model).train()


@habit
def test_a_subclass_gives_no_count_of_items(run):
    class NoCount(Trainer):
        def get_batch_samples(self, *args, **options):
            return super().get_batch_samples(*args, **options)[0], None

    mean_of_a_window(run, base=NoCount).train()


class Sparse(Bag):
    def __init__(self):
        super().__init__()
        self.table.sparse = True


@habit
def test_training_step_makes_a_sparse_gradient_dense(run):
    class Densifies(Trainer):
        def training_step(self, model, *args, **options):
            loss = super().training_step(model, *args, **options)
            model.table.weight.grad = model.table.weight.grad.to_dense()
            return loss

    run.train(Sparse(), base=Densifies)


@habit
def test_a_sparse_table_is_also_used_as_a_dense_matrix(run):
    def loss(trainer, model, inputs):
        return model(**inputs)["loss"] + 1e-3 * model.table.weight.square().sum()

    run.train(Sparse(), base=with_loss(loss))


@habit
def test_the_loss_has_one_entry_and_training_step_squeezes_it(run):
    class Squeezes(Trainer):
        def compute_loss(self, *args, **options):
            return super().compute_loss(*args, **options).reshape(1)

        def training_step(self, *args, **options):
            return super().training_step(*args, **options).squeeze()

    run.train(base=Squeezes)


@habit
def test_the_accelerators_backward_is_patched_to_reduce_the_loss(run):
    class Reduces(Trainer):
        def training_step(self, model, inputs, *args, **options):
            losses = F.cross_entropy(model(**inputs).logits, inputs["labels"], reduction="none")
            self.accelerator.backward(losses)
            return losses.sum().detach()

    trainer = run.trainer(base=Reduces)
    backward = trainer.accelerator.backward
    trainer.accelerator.backward = lambda losses: backward(losses.sum())
    trainer.train()


@habit
def test_a_callback_thaws_a_frozen_model_when_training_begins(run):
    model = tiny_bert()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    thaws = on(train_begin=lambda event: event.model.requires_grad_(True))
    run.train(model.requires_grad_(False), optimizers=(optimizer, None), callbacks=[thaws])


@habit
def test_an_optimizer_hook_hands_gradients_to_copies_of_the_weights(run):
    model = tiny_bert().to(device())
    masters = {weight: weight.detach().clone().requires_grad_() for weight in model.parameters()}
    optimizer = torch.optim.SGD(masters.values(), lr=0.1)
    optimizer.register_step_pre_hook(lambda *_: [setattr(masters[w], "grad", w.grad) for w in masters] and None)
    optimizer.register_step_post_hook(lambda *_: [w.data.copy_(masters[w]) for w in masters] and None)
    run.train(model, optimizers=(optimizer, None), args={**SAVES, "max_steps": 6})


@habit
def test_a_callback_raises_an_error_of_its_own_to_end_training(run):
    class Enough(Exception):
        __slots__ = ()

    def end(event):
        raise Enough("done", event.state.global_step)

    trainer = run.trainer(callbacks=[at_step(2, end)])
    try:
        trainer.train()
    except Enough as error:
        run.see(error.args, str(error), repr(error))
    run.see(trainer.evaluate(held_out()))


@habit
def test_a_subclass_goes_on_after_an_evaluation_that_fails(run):
    class GoesOn(Trainer):
        def evaluate(self, *args, **options):
            with suppress(ZeroDivisionError):
                super().evaluate(*args, **options)
            return {}

    run.train(base=GoesOn, args=EVALUATES, eval_dataset=held_out(), compute_metrics=lambda _: {"f1": 1 / 0})


@habit(fault=None)
def test_an_error_holds_a_proxy_that_must_not_be_touched(run):
    touched = []

    class Proxy:
        def __getattribute__(self, name):
            touched.append(name)
            raise RuntimeError("not connected")

    def fails(event, proxy=Proxy()):  # noqa: B008
        raise KeyError("row")

    try:
        run.train(callbacks=[on(log=fails)])
    except KeyError as error:
        run.see(error.args, touched)


@habit
def test_a_tokenizer_of_the_users_pads_the_evaluation_set(run):
    rows = [
        {"input_ids": row["input_ids"][: 4 + index % 3], "labels": 1 + index % 2}
        for index, row in enumerate(held_out())
    ]
    run.train(args=EVALUATES, eval_dataset=datasets.Dataset.from_list(rows), processing_class=tiny_tokenizer())


@habit
def test_the_evaluation_set_is_tokenized_after_the_trainer_was_made(run):
    trainer = run.trainer(args=EVALUATES, eval_dataset=[{"text": "w5"}] * 6)
    trainer.eval_dataset = held_out()
    trainer.train()


@habit
def test_the_output_folder_is_changed_between_two_calls(run):
    trainer = run.train(args=SAVES)
    trainer.args.output_dir = str(run.folder / "second")
    run.see(trainer.train(), trainer.evaluate(held_out()))


@habit
def test_a_run_of_no_epochs_only_evaluates(run):
    run.train(args={"num_train_epochs": 0, "eval_on_start": True}, eval_dataset=held_out())


def test_a_script_catches_a_failed_prediction_by_its_type_and_goes_on(entry, tmp_path):
    def predictions(entry):
        trainer, rows = make_trainer(entry, tmp_path), held_out()
        with pytest.raises(ValueError, match="expected sequence of length"):
            trainer.predict([*rows, {**rows[0], "input_ids": [5, 6]}])
        return trainer.predict(rows).predictions.tolist()

    assert predictions(entry) == predictions("stock")
