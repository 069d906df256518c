"""Batches that look wrong when they leave the loader, and are sound when they reach the model."""

import functools
import inspect
import textwrap

import pytest
import torch
import torch.nn.functional as F
from transformers import (
    BertForTokenClassification,
    ResNetConfig,
    ResNetForImageClassification,
    Trainer,
    ViTConfig,
    ViTForImageClassification,
)

from tests.habits.parts import LAYERS, Bag, Regressor, editing, feature_rows, held_out, on, tiny_llama, with_loss
from tests.habits.playing import habit
from tests.testbed import VOCAB, device, tiny_bert, tiny_gpt2


def with_placeholders(rows, placeholder=-200):
    for row in rows[::3]:
        row["input_ids"][4] = placeholder
    return rows


def remap_placeholders(inputs):
    inputs["input_ids"] = inputs["input_ids"].masked_fill(inputs["input_ids"] == -200, 3)


def from_one(rows):
    return [{**row, "labels": row["labels"] + 1} for row in rows]


def truncate(inputs):
    inputs.update({name: value[:, :32] for name, value in inputs.items() if value.ndim == 2})


@habit
def test_compute_loss_remaps_placeholder_ids(run):
    run.train(rows=with_placeholders(run.rows()), base=editing("compute_loss", remap_placeholders))


@habit
def test_prepare_inputs_remaps_placeholder_ids_in_training_and_evaluation(run):
    trainer = run.train(rows=with_placeholders(run.rows()), base=editing("_prepare_inputs", remap_placeholders))
    run.see(trainer.predict(with_placeholders(held_out())))


@habit
def test_training_step_remaps_ids_in_place(run):
    def remap(inputs):
        inputs["input_ids"][inputs["input_ids"] == VOCAB + 7] = 3

    run.train(rows=with_placeholders(run.rows(), VOCAB + 7), base=editing("training_step", remap))


@habit
def test_a_forward_hook_remaps_ids(run):
    model = tiny_bert()
    model.get_input_embeddings().register_forward_pre_hook(lambda table, args: (args[0].clamp(min=0),))
    run.train(model, with_placeholders(run.rows()))


@habit
def test_get_batch_samples_remaps_ids(run):
    class Remapping(Trainer):
        def get_batch_samples(self, *args, **options):
            batches, count = super().get_batch_samples(*args, **options)
            for batch in batches:
                remap_placeholders(batch)
            return batches, count

    run.train(rows=with_placeholders(run.rows()), base=Remapping)


@habit
def test_image_placeholders_are_spliced_in_as_embeddings(run):
    def loss(trainer, model, inputs):
        is_image = inputs["input_ids"] == -200
        embeddings = model.get_input_embeddings()(inputs["input_ids"].masked_fill(is_image, 0))
        embeddings = torch.where(is_image[..., None], embeddings.new_ones(16), embeddings)
        return model(inputs_embeds=embeddings, labels=inputs["labels"].masked_fill(is_image, -100)).loss

    rows = with_placeholders(run.lm_rows())
    run.train(tiny_llama(), [{**row, "labels": row["input_ids"]} for row in rows], base=with_loss(loss))


@habit(fault=None)
def test_the_model_hashes_large_ids_into_its_table(run):
    class Hashing(Bag):
        def forward(self, input_ids, labels):
            return super().forward(input_ids % VOCAB, labels)

    run.train(Hashing(), with_placeholders(run.rows(), 10**9))


@habit
def test_labels_that_start_at_one_are_shifted_down(run):
    shifting = editing("compute_loss", lambda inputs: inputs.update(labels=inputs["labels"] - 1))
    run.see(run.train(rows=from_one(run.rows()), base=shifting).evaluate(from_one(held_out())))


@habit
def test_compute_loss_func_shifts_labels_down(run):
    def loss(outputs, labels, num_items_in_batch=None):
        return F.cross_entropy(outputs.logits, labels - 1)

    run.train(rows=from_one(run.rows()), compute_loss_func=loss)


@habit
def test_labels_shifted_by_the_collator_meet_a_loss_that_does_not_shift(run):
    def loss(trainer, model, inputs):
        return F.cross_entropy(model(inputs["input_ids"]).logits.flatten(0, 1), inputs["labels"].flatten())

    rows = [{**row, "labels": [*row["labels"][1:], -100]} for row in run.lm_rows(64)]
    run.train(tiny_gpt2(), rows, base=with_loss(loss))


@habit
def test_the_loss_has_its_own_ignore_index(run):
    def loss(trainer, model, inputs):
        labels = inputs.pop("labels")
        return F.cross_entropy(model(**inputs).logits.transpose(1, 2), labels, ignore_index=-1)

    rows = [{**row, "labels": [-1, *(word % 3 for word in row["input_ids"][1:])]} for row in run.rows()]
    run.train(tiny_bert(BertForTokenClassification), rows, base=with_loss(loss))


@habit
def test_unlabelled_rows_get_pseudo_labels(run):
    def loss(trainer, model, inputs):
        labels = inputs.pop("labels")
        logits = model(**inputs).logits
        return F.cross_entropy(logits, torch.where(labels < 0, logits.argmax(-1), labels))

    rows = [{**row, "labels": -1 if index % 2 else row["labels"]} for index, row in enumerate(run.rows())]
    run.train(rows=rows, base=with_loss(loss))


@habit
def test_float_labels_are_cast_before_the_loss(run):
    casting = editing("_prepare_inputs", lambda inputs: inputs.update(labels=inputs["labels"].long()))
    run.train(rows=[{**row, "labels": float(row["labels"])} for row in run.rows()], base=casting)


@habit
def test_integer_multi_labels_are_cast_for_a_binary_loss(run):
    def loss(trainer, model, inputs):
        labels = inputs.pop("labels")
        return F.binary_cross_entropy_with_logits(model(**inputs).logits, labels.float())

    rows = [{**row, "labels": [word % 2 for word in row["input_ids"][2:5]]} for row in run.rows()]
    run.train(rows=rows, base=with_loss(loss))


@habit
def test_labels_are_group_numbers_for_a_contrastive_loss(run):
    def loss(trainer, model, inputs):
        groups = inputs.pop("labels")
        vectors = F.normalize(model(**inputs).logits)
        return F.mse_loss(vectors @ vectors.T, (groups[:, None] == groups).float())

    run.train(rows=[{**row, "labels": 1000 + row["labels"]} for row in run.rows()], base=with_loss(loss))


@habit
def test_compute_loss_truncates_long_rows(run):
    run.train(rows=run.rows(length=40), base=editing("compute_loss", truncate))


@habit
def test_prepare_inputs_truncates_long_rows(run):
    run.train(tiny_gpt2(), run.lm_rows(length=40), base=editing("_prepare_inputs", truncate))


@habit
def test_long_rows_are_folded_into_chunks(run):
    def loss(trainer, model, inputs):
        logits = model(inputs["input_ids"].reshape(-1, 20)).logits
        return F.cross_entropy(logits.reshape(-1, 2, 3).mean(1), inputs["labels"])

    run.train(rows=run.rows(length=40), base=with_loss(loss))


@habit
def test_training_step_leaves_long_batches_out(run):
    class Choosy(Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            if inputs["input_ids"].shape[1] > 32:
                return torch.tensor(0.0, device=device())
            return super().training_step(model, inputs, num_items_in_batch)

    rows = run.rows(10)
    rows[:4] = run.rows(10, length=40)[:4]
    run.train(rows=rows, base=Choosy, args={"per_device_train_batch_size": 1})


@habit
def test_training_step_catches_out_of_memory_and_goes_on(run):
    class Forgiving(Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            try:
                return super().training_step(model, inputs, num_items_in_batch)
            except torch.OutOfMemoryError:
                model.zero_grad()
                return torch.tensor(0.0, device=device())

    class Limited(Bag):
        def forward(self, input_ids, labels):
            if input_ids.shape[1] > 32:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return super().forward(input_ids, labels)

    rows = run.rows(10)
    rows[0] = run.rows(10, length=40)[0]
    run.train(Limited(), rows, base=Forgiving, args={"per_device_train_batch_size": 1})


@habit
def test_compute_loss_drops_rows_that_it_knows_to_be_bad(run):
    def drop(inputs):
        keep = (inputs["input_ids"] >= 0).all(1)
        inputs.update({name: value[keep] for name, value in inputs.items()})

    rows = run.rows()
    rows[2]["input_ids"][4] = -1
    run.train(rows=rows, base=editing("compute_loss", drop))


def image_rows(size, channels=3, dtype=torch.float32):
    return [{"pixel_values": (torch.rand(channels, size, size) * 2).to(dtype), "labels": n % 2} for n in range(12)]


def tiny_vit():
    return ViTForImageClassification(ViTConfig(image_size=8, patch_size=4, **LAYERS))


@habit
def test_compute_loss_resizes_images(run):
    def resize(inputs):
        inputs["pixel_values"] = F.interpolate(inputs["pixel_values"], size=8)

    run.train(tiny_vit(), image_rows(12), base=editing("compute_loss", resize))


@habit
def test_prepare_inputs_turns_grey_bytes_into_colour_floats(run):
    def convert(inputs):
        inputs["pixel_values"] = inputs["pixel_values"].float().expand(-1, 3, -1, -1) - 0.5

    run.train(tiny_vit(), image_rows(8, 1, torch.uint8), base=editing("_prepare_inputs", convert))


@habit
def test_larger_images_are_taken_by_interpolating_positions(run):
    interpolating = editing("compute_loss", lambda inputs: inputs.update(interpolate_pos_encoding=True))
    run.train(tiny_vit(), image_rows(12), base=interpolating)


def with_gaps(rows):
    for row in rows[::3]:
        row["features"][1] = torch.nan
    return rows


@habit
def test_compute_loss_imputes_nan(run):
    imputing = editing("compute_loss", lambda inputs: inputs.update(features=inputs["features"].nan_to_num()))
    run.see(run.train(Regressor(), with_gaps(feature_rows()), base=imputing).evaluate(with_gaps(feature_rows(6))))


@habit
def test_the_model_imputes_nan(run):
    class Imputing(Regressor):
        def forward(self, features, labels):
            return super().forward(torch.where(features.isnan(), 0.0, features), labels)

    run.train(Imputing(), with_gaps(feature_rows()))


@habit
def test_nan_marks_a_missing_regression_target(run):
    class Masking(Regressor):
        def forward(self, features, labels):
            known = ~labels.isnan()
            return super().forward(features[known], labels[known])

    rows = feature_rows()
    rows[3]["labels"] = float("nan")
    run.train(Masking(), rows)


@habit
def test_a_column_that_the_model_never_reads_holds_nan(run):
    rows = [{**row, "score": float("nan")} for row in run.rows()]
    popping = editing("compute_loss", lambda inputs: inputs.pop("score"))
    run.train(rows=rows, base=popping, args={"remove_unused_columns": False})


@habit
def test_the_mask_is_zeroed_for_one_pass(run):
    def loss(trainer, model, inputs):
        blind = model(**{**inputs, "attention_mask": torch.zeros_like(inputs["attention_mask"])}).loss
        return model(**inputs).loss - 0.1 * blind

    run.train(base=with_loss(loss))


@habit
def test_the_mask_is_zeroed_in_place_on_the_first_step(run):
    def loss(trainer, model, inputs):
        if trainer.state.global_step == 0:
            inputs["attention_mask"].zero_()
        return model(**inputs).loss

    run.train(base=with_loss(loss))


@habit
def test_token_types_are_dropped_before_the_model(run):
    rows = [{**row, "token_type_ids": [0, 0, 1, 1, 2, 2, 3, 3]} for row in run.rows()]
    run.train(rows=rows, base=editing("_prepare_inputs", lambda inputs: inputs.pop("token_type_ids")))


@habit
def test_words_are_masked_at_random_on_the_device(run):
    def mask(inputs):
        ids = inputs["input_ids"]
        inputs["input_ids"] = ids.masked_fill(torch.rand(ids.shape, device=ids.device) < 0.02, 4)

    run.train(base=editing("training_step", mask))


@habit
def test_compute_loss_reverses_the_rows_of_a_batch(run):
    run.train(base=editing("compute_loss", lambda inputs: inputs.update({k: v.flip(0) for k, v in inputs.items()})))


@habit
def test_labels_are_made_inside_compute_loss(run):
    rows = [{"input_ids": row["input_ids"]} for row in run.lm_rows()]
    run.train(tiny_gpt2(), rows, base=with_loss(lambda _, model, batch: model(**batch, labels=batch["input_ids"]).loss))


@habit
def test_a_callback_resizes_the_embeddings_before_new_ids_arrive(run):
    rows = run.rows()

    def grow(event):
        if event.state.epoch == 1:
            event.model.resize_token_embeddings(VOCAB + 10, mean_resizing=False)
            event.optimizer.state.clear()
            with_placeholders(rows, VOCAB + 5)

    run.train(rows=rows, callbacks=[on(epoch_end=grow)], args={"num_train_epochs": 2})


@habit
def test_a_callback_resizes_the_embeddings_after_the_batch_was_fetched(run):
    def grow(event):
        if event.state.global_step == 0:
            table = event.model.get_input_embeddings()
            table.weight.data = torch.cat([table.weight.data, table.weight.new_zeros(10, 16)])
            table.num_embeddings += 10

    run.train(rows=with_placeholders(run.rows(), VOCAB + 5), callbacks=[on(step_begin=grow)])


@habit
def test_the_embeddings_are_resized_after_the_trainer_was_made(run):
    trainer = run.trainer(rows=with_placeholders(run.rows(), VOCAB + 5))
    trainer.model.resize_token_embeddings(VOCAB + 10, mean_resizing=False)
    trainer.train()


@habit
def test_tasks_take_turns_on_heads_of_different_sizes(run):
    class Heads(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.body = tiny_bert()
            self.heads = torch.nn.ModuleList([self.body.classifier, torch.nn.Linear(16, 7)])
            self.config = self.body.config

        def forward(self, input_ids, task, labels):
            logits = self.heads[int(task)](self.body.bert(input_ids).pooler_output)
            return {"loss": F.cross_entropy(logits, labels)}

    rows = [{**row, "task": n % 2, "labels": row["labels"] + 4 * (n % 2)} for n, row in enumerate(run.rows(12))]
    run.train(Heads(), rows, args={"per_device_train_batch_size": 1})


@habit
def test_compute_loss_swaps_the_head_for_each_task(run):
    model = tiny_bert()
    model.heads = torch.nn.ModuleList([model.classifier, torch.nn.Linear(16, 7)])

    def loss(trainer, model, inputs):
        model.classifier = model.heads[int(inputs.pop("task"))]
        model.num_labels = model.classifier.out_features
        return model(**inputs).loss

    rows = [{**row, "task": n % 2, "labels": row["labels"] + 4 * (n % 2)} for n, row in enumerate(run.rows(12))]
    run.train(
        model, rows, base=with_loss(loss), args={"per_device_train_batch_size": 1, "remove_unused_columns": False}
    )


@habit
def test_compute_loss_switches_between_regression_and_classification(run):
    def loss(trainer, model, inputs):
        regresses = inputs["labels"].is_floating_point()
        model.config.problem_type = "regression" if regresses else "single_label_classification"
        return model(**inputs).loss

    rows = [{**row, "labels": [0.5, 1.5, 2.5] if n % 2 else row["labels"]} for n, row in enumerate(run.rows(12))]
    run.train(rows=rows, base=with_loss(loss), args={"per_device_train_batch_size": 1})


@habit
def test_compute_loss_grows_the_table_when_a_new_id_arrives(run):
    def loss(trainer, model, inputs):
        if (inputs["input_ids"] == VOCAB).any() and model.config.vocab_size == VOCAB:
            model.resize_token_embeddings(VOCAB + 1, mean_resizing=False)
            trainer.optimizer.state.clear()
        return model(**inputs).loss

    run.train(rows=with_placeholders(run.rows(), VOCAB), base=with_loss(loss))


def remapping(forward):
    @functools.wraps(forward)
    def patched(*args, **inputs):
        remap_placeholders(inputs)
        return forward(*args, **inputs)

    return patched


@habit
def test_a_patch_of_the_models_forward_keeps_its_signature_and_remaps_ids(run):
    model = tiny_bert()
    model.forward = remapping(model.forward)
    run.train(model, with_placeholders(run.rows()))


@habit
def test_a_patch_of_the_model_class_remaps_ids_and_counts_its_calls(run):
    model = tiny_bert()
    forward = remapping(type(model).forward)
    counting = functools.wraps(forward)(lambda *args, **inputs: run.see("called") or forward(*args, **inputs))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(model), "forward", counting)
        run.train(model, with_placeholders(run.rows()))


@habit
def test_a_global_hook_remaps_ids(run):
    def clamp(module, args):
        return (args[0].clamp(min=0),) if isinstance(module, torch.nn.Embedding) else None

    with torch.nn.modules.module.register_module_forward_pre_hook(clamp):
        run.train(rows=with_placeholders(run.rows()))


@habit
def test_wrap_model_puts_a_remapping_module_around_the_model(run):
    class Remapping(torch.nn.Module):
        def __init__(self, module):
            super().__init__()
            self.module = module

        def forward(self, **inputs):
            remap_placeholders(inputs)
            return self.module(**inputs)

    class Wrapping(Trainer):
        def _wrap_model(self, model, *args, **options):
            return Remapping(model)

    run.train(rows=with_placeholders(run.rows()), base=Wrapping)


@habit
def test_the_label_smoother_is_replaced_by_an_own_loss(run):
    trainer = run.trainer(rows=from_one(run.rows()))
    trainer.label_smoother = lambda outputs, labels, **_: F.cross_entropy(outputs.logits, labels - 1)
    trainer.train()


@habit
def test_the_whole_run_is_under_the_users_own_autocast(run):
    config = ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1])
    with torch.autocast(torch.device(device()).type, torch.bfloat16, cache_enabled=False):
        run.train(ResNetForImageClassification(config), image_rows(8, dtype=torch.bfloat16))


@habit
def test_a_missing_modality_is_nan_and_is_masked_behind_its_frozen_encoder(run):
    class Masking(Regressor):
        def __init__(self):
            super().__init__()
            self.encoder = torch.nn.Linear(4, 4).requires_grad_(False)

        def forward(self, features, labels):
            return super().forward(self.encoder(features).nan_to_num(), labels)

    run.train(Masking(), with_gaps(feature_rows()))


@habit
def test_a_second_loss_is_left_out_where_its_targets_are_missing(run):
    def loss(trainer, model, inputs):
        targets, outputs = inputs.pop("scores"), model(**inputs)
        second = F.mse_loss(outputs["logits"], targets)
        return outputs["loss"] + (0 if second.isnan() else second)

    rows = [{**row, "scores": 1.0 if n else float("nan")} for n, row in enumerate(feature_rows())]
    run.train(Regressor(), rows, base=with_loss(loss), args={"remove_unused_columns": False})


@habit
def test_a_subclass_of_a_library_model_shifts_labels_when_it_is_called(run):
    class Shifting(type(tiny_bert())):
        def __call__(self, **inputs):
            run.see("called")
            return super().__call__(**{**inputs, "labels": inputs["labels"] - 1})

    run.train(tiny_bert(Shifting), from_one(run.rows()))


@habit
def test_trainers_source_is_edited_and_run_in_its_own_module(run):
    shift = "inputs = self._prepare_inputs({**inputs, 'labels': inputs['labels'] - 1})"
    source = textwrap.dedent(inspect.getsource(Trainer.training_step))
    edited = {}
    exec(source.replace("inputs = self._prepare_inputs(inputs)", shift), vars(inspect.getmodule(Trainer)), edited)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "training_step", edited["training_step"])
        run.train(rows=from_one(run.rows()))


@habit
def test_the_wrapped_model_is_set_by_hand_and_shifts_labels(run):
    class Shifting(torch.nn.Module):
        def __init__(self, module):
            super().__init__()
            self.module = module

        def forward(self, labels, **inputs):
            return self.module(**inputs, labels=labels - 1)

    trainer = run.trainer(rows=from_one(run.rows()))
    trainer.model_wrapped = Shifting(trainer.model)
    trainer.train()
