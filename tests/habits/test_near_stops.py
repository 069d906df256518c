"""Habits that come close to what stops a run for its batches."""

from contextlib import suppress

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset
from transformers import BertForTokenClassification, Trainer, TrainerCallback

from tests.faults.batch.parts import image_rows, tiny_vit
from tests.faults.batch.rows import Files
from tests.habits.playing import habit
from tests.testbed import VOCAB, class_rows, device, tiny_bert


@habit(fault=None)
def test_the_table_is_resized_between_two_evaluations(run):
    trainer = run.trainer()
    run.see(trainer.evaluate(class_rows(8)), trainer.evaluate(class_rows(8)))
    trainer.model.resize_token_embeddings(VOCAB + 4, mean_resizing=False)
    run.see(trainer.evaluate([{**row, "input_ids": [VOCAB + 3] * 8} for row in class_rows(8)]))


@habit(fault=None)
def test_a_hook_that_folds_large_ids_is_added_between_two_evaluations(run):
    trainer = run.trainer()
    run.see(trainer.evaluate(class_rows(8)), trainer.evaluate(class_rows(8)))
    trainer.model.get_input_embeddings().register_forward_pre_hook(lambda _, args: (args[0] % VOCAB,))
    run.see(trainer.evaluate([{**row, "input_ids": [VOCAB + 7] * 8} for row in class_rows(8)]))


@habit
def test_a_callback_gives_the_head_a_new_class_just_before_its_first_row(run):
    class InOrder(Trainer):
        def _get_train_sampler(self, *args):
            return range(16)

    class Growing(TrainerCallback):
        def on_step_begin(self, args, state, control, model, **_):
            if state.global_step == 3:
                model.classifier, model.num_labels = nn.Linear(16, 4).to(device()), 4

    rows = run.rows()
    rows[14]["labels"] = 3
    run.train(rows=rows, base=InOrder, callbacks=[Growing()])


@habit
def test_a_loader_class_renumbers_labels_that_start_at_one(run):
    class Renumbering(DataLoader):
        def __iter__(self):
            for batch in super().__iter__():
                batch["labels"] -= 1
                yield batch

    class Own(Trainer):
        def get_train_dataloader(self):
            return Renumbering(self.train_dataset, 4, collate_fn=self.data_collator)

    run.train(rows=[{**row, "labels": row["labels"] + 1} for row in run.rows()], base=Own)


@habit(fault=None)
def test_a_hook_fills_in_missing_pixels(run):
    model, rows = tiny_vit(), image_rows()
    rows[5]["pixel_values"][0, 0, 0] = float("nan")
    patches = model.get_input_embeddings()
    patches.register_forward_pre_hook(lambda _, args: (args[0].nan_to_num(), *args[1:]))
    run.train(model, rows)


@habit
def test_an_own_loss_ignores_another_label_than_the_model_would(run):
    def loss(outputs, labels, **_):
        return nn.functional.cross_entropy(outputs.logits.flatten(0, 1), labels.flatten(), ignore_index=255)

    rows = [{**row, "labels": [255, *(id % 3 for id in row["input_ids"][1:])]} for row in run.rows()]
    run.train(tiny_bert(BertForTokenClassification), rows, compute_loss_func=loss)


@habit(fault=None)
def test_a_stream_with_workers_repeats_one_batch_to_learn_it_by_heart(run):
    class Repeating(IterableDataset):
        def __iter__(self):
            return iter(class_rows(4) * 4)

    run.train(rows=Repeating(), args={"max_steps": 6, "dataloader_num_workers": 2})


@habit(fault=None)
def test_a_dataset_falls_back_on_another_row_when_a_file_is_damaged(run):
    class Patient(Files):
        def __getitem__(self, index):
            run.see(index)
            with suppress(OSError):
                return super().__getitem__(index)
            return super().__getitem__(int(torch.randint(8, ())))

    run.train(rows=Patient(damaged=13))


@habit
def test_the_model_keeps_a_container_of_the_users_in_its_config(run):
    class Counting(dict):
        def __deepcopy__(self, memo):
            run.see("copied")
            return Counting(self)

    model = tiny_bert()
    model.config.notes = Counting(owner="me")
    run.train(model)
