"""Collators, and the many things that a batch can be."""

import random
from collections import UserDict

import numpy as np
import torch
import torch.nn.functional as F
from transformers import (
    BertForMaskedLM,
    BertForMultipleChoice,
    BertForTokenClassification,
    DataCollatorForLanguageModeling,
    DataCollatorForSeq2Seq,
    DataCollatorForTokenClassification,
    DataCollatorWithFlattening,
    Trainer,
    default_data_collator,
)

from tests.habits.parts import Bag, at_step, editing, held_out, on, tiny_llama, tiny_t5, with_loss, words
from tests.habits.playing import habit
from tests.testbed import device, tiny_bert, tiny_gpt2
from tests.testbed.words import tiny_tokenizer

ALL_COLUMNS = {"remove_unused_columns": False}


class WordDropout:
    def __init__(self, p=0.0):
        self.p, self.calls = p, 0

    def __call__(self, rows):
        self.calls += 1
        batch = default_data_collator(rows)
        batch["input_ids"][:, 2:][torch.rand(len(rows), 6) < self.p] = 3
        return batch


@habit
def test_a_callback_changes_the_collator_through_the_loader(run):
    def strengthen(event):
        event.train_dataloader.collate_fn.p = 0.5

    run.train(data_collator=WordDropout(), callbacks=[at_step(1, strengthen)], args=ALL_COLUMNS)


@habit
def test_the_loader_holds_the_users_own_objects(run):
    rows, collator = run.rows(), WordDropout()

    def look(event):
        loader = event.train_dataloader
        run.see(loader.dataset is rows, loader.collate_fn is collator, len(loader), loader.total_batch_size)
        run.see(*(type(part).__name__ for part in (loader, loader.sampler, loader.batch_sampler)))
        run.see(loader.batch_sampler.batch_size, type(loader.batch_sampler.sampler).__name__)

    run.train(rows=rows, data_collator=collator, callbacks=[on(step_end=look)], args=ALL_COLUMNS)


@habit
def test_a_collator_counts_its_calls(run):
    collator = WordDropout(0.2)
    counting = on(step_begin=lambda event: run.see(collator.calls))
    run.train(data_collator=collator, callbacks=[counting]).evaluate(held_out())
    run.see(collator.calls)


@habit
def test_a_collator_draws_from_every_random_stream(run):
    def collate(rows):
        batch = default_data_collator(rows)
        batch["input_ids"][0, 2:5] = torch.tensor([random.randint(5, 50), np.random.randint(5, 50), 7])
        return batch

    run.train(data_collator=collate, args={"num_train_epochs": 2})


@habit
def test_a_collator_pops_keys_from_the_rows_that_it_gets(run):
    class Copies(list):
        def __getitem__(self, index):
            return dict(super().__getitem__(index))

    def collate(rows):
        labels = torch.tensor([row.pop("labels") for row in rows])
        return {**default_data_collator(rows), "labels": labels}

    run.train(rows=Copies(run.rows()), data_collator=collate, args=ALL_COLUMNS)


@habit(fault="stop")
def test_a_collator_drops_rows(run):
    run.train(data_collator=lambda rows: default_data_collator(rows[1:] if rows[0]["labels"] else rows))


@habit(fault="stop")
def test_a_collator_sorts_the_rows(run):
    run.train(data_collator=lambda rows: default_data_collator(sorted(rows, key=lambda row: row["input_ids"][1])))


@habit
def test_a_collator_makes_two_views_of_each_row(run):
    run.train(data_collator=lambda rows: default_data_collator([row for row in rows for _ in range(2)]))


@habit
def test_a_collator_stacks_all_rows_twice(run):
    run.train(data_collator=lambda rows: default_data_collator(rows + rows))


@habit
def test_a_collator_packs_the_rows_into_one(run):
    run.train(tiny_llama(use_cache=False), run.lm_rows(), data_collator=DataCollatorWithFlattening())


@habit(fault=None)  # the loader reads ahead, so the model gets the ids of the next batch
def test_a_collator_reuses_one_buffer(run):
    buffer = torch.zeros(4, 8, dtype=torch.long)

    def collate(rows):
        batch = default_data_collator(rows)
        return {**batch, "input_ids": buffer.copy_(batch["input_ids"])}

    run.train(data_collator=collate)


@habit
def test_training_step_reads_word_ids_from_a_batch_encoding(run):
    tokenizer = tiny_tokenizer()

    def collate(rows):
        batch = tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt")
        batch["labels"] = torch.tensor([row["labels"] for row in rows])
        return batch

    class Reading(Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            run.see(type(inputs).__name__, inputs.word_ids(0), inputs.input_ids)
            return super().training_step(model, inputs, num_items_in_batch)

    rows = [{"text": text, "labels": index % 3} for index, text in enumerate(words(16))]
    run.train(rows=rows, base=Reading, data_collator=collate, args=ALL_COLUMNS)


@habit
def test_the_model_formats_a_label_and_checks_the_types_of_its_inputs(run):
    class Printing(Bag):
        def forward(self, input_ids, labels):
            run.see(f"{labels[0]:d}", type(input_ids) is torch.Tensor, vars(input_ids), repr(labels))
            run.see(input_ids.cpu().numpy())
            return super().forward(input_ids, labels)

    run.train(Printing())


@habit
def test_the_batch_has_exactly_the_keys_that_the_collator_gave(run):
    looking = editing("compute_loss", lambda inputs: run.see(type(inputs).__name__, list(inputs)))
    run.train(base=looking).evaluate(held_out())


@habit
def test_a_batch_holds_only_nested_dictionaries(run):
    def collate(rows):
        batch = default_data_collator(rows)
        return {"query": batch, "passage": {name: value.flip(-1) for name, value in batch.items()}}

    def loss(trainer, model, inputs):
        query, passage = (model(inputs[side]["input_ids"]).logits for side in ("query", "passage"))
        return F.cross_entropy(query @ passage.T, torch.arange(len(query), device=query.device))

    run.train(base=with_loss(loss), data_collator=collate)


@habit
def test_a_batch_is_a_tuple_of_tensors(run):
    class Unpacking(with_loss(lambda trainer, model, inputs: model(inputs[0], labels=inputs[1]).loss)):
        def floating_point_ops(self, inputs):
            return 0

    def collate(rows):
        batch = default_data_collator(rows)
        return batch["input_ids"], batch["labels"]

    run.train(base=Unpacking, data_collator=collate)


@habit
def test_a_batch_is_a_mapping_of_the_users_own_class(run):
    class Batch(UserDict):
        def size(self):
            return len(self["labels"])

    sizing = editing("training_step", lambda inputs: run.see(inputs.size()))
    run.train(base=sizing, data_collator=lambda rows: Batch(default_data_collator(rows)))


@habit
def test_a_batch_carries_texts_objects_and_none(run):
    def collate(rows):
        extras = {"texts": ["a"] * len(rows), "meta": object(), "image": None, "ids": np.arange(4), "task": 3}
        return {**default_data_collator(rows), **extras, "empty": torch.empty(0, 3), "scale": torch.tensor(2.0)}

    def loss(trainer, model, inputs):
        return model(inputs["input_ids"], labels=inputs["labels"]).loss * inputs["scale"]

    run.train(base=with_loss(loss), data_collator=collate)


@habit(fault="stop")
def test_a_batch_holds_a_list_of_tensors_of_different_lengths(run):
    class Padding(Bag):
        def forward(self, input_ids, labels):
            return super().forward(torch.nn.utils.rnn.pad_sequence(input_ids, batch_first=True), labels)

    def collate(rows):
        ids = [torch.tensor(row["input_ids"][: 4 + index]) for index, row in enumerate(rows)]
        return {"input_ids": ids, "labels": torch.tensor([row["labels"] for row in rows])}

    run.train(Padding(), data_collator=collate)


@habit
def test_a_batch_holds_raw_text_that_compute_loss_tokenizes(run):
    tokenizer = tiny_tokenizer()

    def loss(trainer, model, inputs):
        encoded = tokenizer(inputs["text"], padding=True, return_tensors="pt").to(device())
        return model(**encoded, labels=inputs["labels"]).loss

    rows = [{"text": text, "labels": index % 3} for index, text in enumerate(words(16))]
    run.train(rows=rows, base=with_loss(loss), data_collator=torch.utils.data.default_collate, args=ALL_COLUMNS)


@habit
def test_a_batch_holds_a_sparse_matrix(run):
    class Graph(Bag):
        def forward(self, input_ids, labels, edges=None):
            return {"loss": F.cross_entropy(self.head(edges @ self.table(input_ids).mean(1)), labels)}

    run.train(Graph(), data_collator=lambda rows: {**default_data_collator(rows), "edges": torch.eye(4).to_sparse()})


@habit
def test_ids_are_int32_and_the_mask_is_boolean(run):
    def collate(rows):
        batch = default_data_collator(rows)
        return {**batch, "input_ids": batch["input_ids"].int(), "attention_mask": batch["attention_mask"].bool()}

    run.train(data_collator=collate)


@habit
def test_ids_are_uint16_until_they_are_on_the_device(run):
    def collate(rows):
        batch = default_data_collator(rows)
        return {**batch, "input_ids": batch["input_ids"].to(torch.uint16)}

    widening = editing("_prepare_inputs", lambda inputs: inputs.update(input_ids=inputs["input_ids"].long()))
    run.train(base=widening, data_collator=collate)


@habit(fault="stop")
def test_a_batch_has_time_as_its_first_dimension(run):
    class TimeFirst(Bag):
        def forward(self, input_ids, labels):
            return super().forward(input_ids.T, labels)

    def collate(rows):
        batch = default_data_collator(rows)
        return {**batch, "input_ids": batch["input_ids"].T}

    run.train(TimeFirst(), data_collator=collate)


@habit
def test_multiple_choice_has_three_dimensions_and_more_choices_than_labels(run):
    rows = [
        {"input_ids": [row["input_ids"][shift:] + row["input_ids"][:shift] for shift in range(5)], "labels": index % 5}
        for index, row in enumerate(run.rows())
    ]
    run.train(tiny_bert(BertForMultipleChoice), rows)


def tokenized(tokenizer, count=16, end=""):
    return [dict(tokenizer(text + end)) for text in words(count)]


@habit
def test_masked_language_modelling_with_random_masks(run):
    tokenizer = tiny_tokenizer()
    collator = DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.4, pad_to_multiple_of=8)
    run.train(tiny_bert(BertForMaskedLM), tokenized(tokenizer), data_collator=collator, processing_class=tokenizer)


@habit
def test_causal_language_modelling_padded_on_the_left(run):
    tokenizer = tiny_tokenizer(padding_side="left")
    collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
    run.train(tiny_llama(), tokenized(tokenizer, end=" [EOS]"), data_collator=collator, processing_class=tokenizer)


@habit
def test_padding_is_the_end_token_and_the_true_end_keeps_its_label(run):
    tokenizer = tiny_tokenizer(pad_token="[EOS]")
    rows = [{**row, "labels": [-100, -100, *row["input_ids"][2:]]} for row in tokenized(tokenizer, 64, " [EOS]")]
    run.train(tiny_gpt2(), rows, data_collator=DataCollatorForSeq2Seq(tokenizer), processing_class=tokenizer)


@habit
def test_token_classification_with_padded_labels(run):
    tokenizer = tiny_tokenizer()
    rows = [{**row, "labels": [word % 3 for word in row["input_ids"]]} for row in tokenized(tokenizer)]
    run.train(tiny_bert(BertForTokenClassification), rows, data_collator=DataCollatorForTokenClassification(tokenizer))


@habit
def test_sequence_to_sequence_with_labels_of_another_length(run):
    tokenizer, model = tiny_tokenizer(), tiny_t5()
    rows = [{**row, "labels": row["input_ids"][3:]} for row in tokenized(tokenizer, end=" [EOS]")]
    run.train(model, rows, data_collator=DataCollatorForSeq2Seq(tokenizer, model), args={"label_smoothing_factor": 0.1})


@habit
def test_a_batch_holds_tensors_of_every_kind(run):
    extras = {
        0: torch.tensor(3),
        "spans": torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged),
        "nothing": torch.zeros(0, 3),
        "phases": torch.zeros(2, dtype=torch.complex64),
        "scales": torch.zeros(4).to(torch.float8_e4m3fn),
        "hash_ids": torch.tensor([2**62, -(2**62)]),
    }
    base = with_loss(lambda trainer, model, inputs: model(inputs["input_ids"], labels=inputs["labels"]).loss)
    run.train(base=base, data_collator=lambda rows: {**default_data_collator(rows), **extras})
