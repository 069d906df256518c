"""Own losses and own training steps."""

import copy

import torch
import torch.nn.functional as F
from transformers import BertModel, Trainer

from tests.habits.parts import Bag, held_out, tiny_llama, with_loss
from tests.habits.playing import habit
from tests.testbed import device, tiny_bert, tiny_gpt2

ACCUMULATING = {"gradient_accumulation_steps": 2}
LONG = {"num_train_epochs": 8, "logging_steps": 1}


@habit
def test_classes_are_weighted(run):
    def loss(trainer, model, inputs):
        labels = inputs.pop("labels")
        weight = torch.tensor([1.0, 2.0, 0.5], device=labels.device)
        return torch.nn.CrossEntropyLoss(weight=weight)(model(**inputs).logits, labels)

    run.train(base=with_loss(loss))


@habit
def test_each_row_has_a_weight(run):
    def loss(trainer, model, inputs):
        losses = F.cross_entropy(model(inputs["input_ids"]).logits, inputs["labels"], reduction="none")
        return (losses * inputs["weight"]).mean()

    rows = [{**row, "weight": index / 8} for index, row in enumerate(run.rows())]
    run.train(rows=rows, base=with_loss(loss), args={"remove_unused_columns": False})


@habit
def test_labels_are_smoothed(run):
    run.train(tiny_gpt2(), run.lm_rows(), args={"label_smoothing_factor": 0.1})


@habit
def test_mixup_blends_embeddings_and_labels(run):
    def loss(trainer, model, inputs):
        share, vectors = torch.rand(()), model.get_input_embeddings()(inputs["input_ids"])
        targets = F.one_hot(inputs["labels"], 3).float()
        logits = model(inputs_embeds=vectors.lerp(vectors.flip(0), share)).logits
        return F.cross_entropy(logits, targets.lerp(targets.flip(0), share))

    run.train(base=with_loss(loss))


@habit
def test_r_drop_runs_the_batch_twice(run):
    def loss(trainer, model, inputs):
        first, second = model(**inputs), model(**inputs)
        gap = F.kl_div(first.logits.log_softmax(-1), second.logits.softmax(-1), reduction="batchmean")
        return first.loss + second.loss + gap

    run.train(base=with_loss(loss))


@habit
def test_a_frozen_teacher_with_a_larger_vocabulary_is_distilled(run):
    teacher = tiny_bert(seed=1, vocab_size=200).to(device()).eval()

    def loss(trainer, model, inputs):
        with torch.no_grad():
            targets = teacher(**inputs).logits.softmax(-1)
        return F.cross_entropy(model(**inputs).logits, targets)

    run.train(base=with_loss(loss))


@habit
def test_a_teacher_is_part_of_the_model_and_follows_it_slowly(run):
    class SelfDistilled(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.student, self.teacher = Bag(), Bag().requires_grad_(False)

        def forward(self, input_ids, labels):
            for slow, fast in zip(self.teacher.parameters(), self.student.parameters(), strict=True):
                slow.data.lerp_(fast.data, 0.1)
            own, target = self.student(input_ids, labels), self.teacher(input_ids, labels)
            return {"loss": own["loss"] + F.mse_loss(own["logits"], target["logits"])}

    run.train(SelfDistilled(), args=LONG)


@habit
def test_the_loss_calls_parts_of_the_model_and_never_the_whole(run):
    def loss(trainer, model, inputs):
        hidden = model.model(inputs["input_ids"]).last_hidden_state[:, :-1]
        chunks = zip(hidden.chunk(2, 1), inputs["labels"][:, 1:].chunk(2, 1), strict=True)
        return sum(F.cross_entropy(F.linear(h, model.lm_head.weight).transpose(1, 2), y) for h, y in chunks)

    run.train(tiny_llama(), run.lm_rows(), base=with_loss(loss))


@habit
def test_the_loss_calls_forward_directly(run):
    run.train(base=with_loss(lambda trainer, model, inputs: model.forward(**inputs).loss))


@habit
def test_an_encoder_with_no_head_learns_from_in_batch_negatives(run):
    def loss(trainer, model, inputs):
        first, second = (model(inputs["input_ids"]).last_hidden_state.mean(1) for _ in range(2))
        return F.cross_entropy(first @ second.T, torch.arange(len(first), device=device()))

    run.train(tiny_bert(BertModel), base=with_loss(loss), args=LONG)


@habit
def test_the_loss_is_negative(run):
    run.train(base=with_loss(lambda trainer, model, inputs: model(**inputs).loss - 10), args=LONG)


@habit
def test_unlearning_raises_the_loss_on_purpose(run):
    run.train(tiny_gpt2(), run.lm_rows(), base=with_loss(lambda trainer, model, inputs: -model(**inputs).loss))


@habit
def test_a_hinge_loss_is_exactly_zero_on_some_steps(run):
    def loss(trainer, model, inputs):
        return F.relu(model(**inputs).loss - (5 if trainer.state.global_step % 3 else 0))

    run.train(base=with_loss(loss), args=LONG)


@habit
def test_a_penalty_on_the_gradient_needs_a_second_derivative(run):
    def loss(trainer, model, inputs):
        value = model(**inputs)["loss"]
        return value + sum(g.square().sum() for g in torch.autograd.grad(value, model.parameters(), create_graph=True))

    run.train(Bag(), base=with_loss(loss))


@habit
def test_an_inner_step_runs_on_substituted_weights(run):
    def loss(trainer, model, inputs):
        def inner(weights):
            return torch.func.functional_call(model, weights, kwargs=inputs)["loss"]

        weights = dict(model.named_parameters())
        return inner({name: weights[name] - 0.1 * g for name, g in torch.func.grad(inner)(weights).items()})

    run.train(Bag(), base=with_loss(loss))


@habit(fault="stop")
def test_gradients_are_taken_for_each_row_with_vmap(run):
    class Private(Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            def loss(weights, ids, label):
                return torch.func.functional_call(model, weights, (ids[None], label[None]))["loss"]

            weights = {name: weight.detach() for name, weight in model.named_parameters()}
            each = torch.vmap(torch.func.grad_and_value(loss), (None, 0, 0))
            gradients, losses = each(weights, inputs["input_ids"], inputs["labels"])
            for name, weight in model.named_parameters():
                weight.grad = gradients[name].clamp(-0.1, 0.1).mean(0) + 0.01 * torch.randn_like(weight)
            return losses.mean()

    run.train(Bag(), base=Private)


@habit
def test_compute_loss_logs_its_own_terms(run):
    def loss(trainer, model, inputs):
        value = model(**inputs).loss
        trainer.log({"main_loss": value.item(), "note": "text", "empty_mean": float("nan")})
        return value

    run.train(base=with_loss(loss))


@habit
def test_accumulation_counts_the_tokens_of_the_whole_window(run):
    rows = [{**row, "labels": [-100] * (n % 5) + row["labels"][n % 5 :]} for n, row in enumerate(run.lm_rows(22))]
    run.train(tiny_llama(), rows, args={"gradient_accumulation_steps": 4, "include_num_input_tokens_seen": True})


@habit
def test_compute_loss_func_divides_by_the_tokens_of_the_window(run):
    def loss(outputs, labels, num_items_in_batch):
        return (
            F.cross_entropy(outputs.logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="sum") / num_items_in_batch
        )

    run.train(tiny_llama(), run.lm_rows(), compute_loss_func=loss, args=ACCUMULATING)


@habit
def test_compute_loss_divides_by_the_accumulation_itself(run):
    class Dividing(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            loss = super().compute_loss(model, inputs, num_items_in_batch=num_items_in_batch)
            return loss / 2 if self.model_accepts_loss_kwargs else loss

    run.train(base=Dividing, args=ACCUMULATING)


@habit
def test_an_own_mean_loss_tells_trainer_to_divide_it(run):
    trainer = run.trainer(base=with_loss(lambda trainer, model, inputs: model(**inputs).loss), args=ACCUMULATING)
    trainer.model_accepts_loss_kwargs = False
    trainer.train()


@habit
def test_a_plain_model_accumulates(run):
    run.train(Bag(), args=ACCUMULATING)


@habit
def test_an_own_training_step_scales_and_calls_backward(run):
    class Manual(Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            loss = model.train()(**inputs).loss / self.args.gradient_accumulation_steps
            loss.backward()
            return loss.detach()

    run.train(base=Manual, args=ACCUMULATING)


@habit
def test_adversarial_training_perturbs_the_embeddings_between_two_passes(run):
    class Adversarial(Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            loss = super().training_step(model, inputs, num_items_in_batch)
            table = model.get_input_embeddings().weight
            clean = table.data.clone()
            table.data.add_(table.grad / table.grad.norm())
            super().training_step(model, inputs, num_items_in_batch)
            table.data = clean
            return loss

    run.train(base=Adversarial)


@habit
def test_sharpness_aware_steps_take_the_gradient_at_a_nearby_point(run):
    class SharpnessAware(Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            super().training_step(model, inputs, num_items_in_batch)
            shifts = {weight: 0.05 * weight.grad for weight in model.parameters()}
            for weight, shift in shifts.items():
                weight.data += shift
            self.optimizer.zero_grad()
            loss = super().training_step(model, inputs, num_items_in_batch)
            for weight, shift in shifts.items():
                weight.data -= shift
            return loss

    run.train(base=SharpnessAware)


@habit
def test_gradient_caching_encodes_chunks_twice(run):
    class Caching(Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            chunks = inputs["input_ids"].chunk(2)
            with torch.no_grad(), torch.random.fork_rng():
                vectors = torch.cat([model.train()(chunk).logits for chunk in chunks]).requires_grad_()
            loss = F.cross_entropy(vectors @ vectors.T, torch.arange(len(vectors), device=device()))
            loss.backward()
            for chunk, gradient in zip(chunks, vectors.grad.chunk(2), strict=True):
                model(chunk).logits.backward(gradient)
            return loss.detach()

    run.train(base=Caching)


@habit
def test_training_step_splits_the_batch_into_single_rows(run):
    class Splitting(Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            step = super().training_step
            return sum(step(model, {k: v[n : n + 1] for k, v in inputs.items()}, num_items_in_batch) for n in range(4))

    run.train(tiny_llama(), run.lm_rows(), base=Splitting)


@habit
def test_training_step_probes_a_copy_of_the_model(run):
    class Probing(Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            self.probe = copy.deepcopy(model)
            run.see(self.probe(**inputs).loss, [len(part._forward_pre_hooks) for part in self.probe.modules()][1:])
            return super().training_step(model, inputs, num_items_in_batch)

    run.train(base=Probing)


@habit
def test_training_step_evaluates_before_it_trains(run):
    class Checking(Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            run.see(self.evaluate(held_out(4)))
            return super().training_step(model, inputs, num_items_in_batch)

    run.train(base=Checking)


@habit
def test_the_model_trains_on_what_it_generates(run):
    def loss(trainer, model, inputs):
        ids = model.generate(inputs["input_ids"], max_new_tokens=2, min_new_tokens=2, do_sample=True, pad_token_id=0)
        return model(ids, labels=ids).loss

    run.train(tiny_gpt2(), run.lm_rows(), base=with_loss(loss))


@habit
def test_compute_loss_swallows_a_nan_loss(run):
    def loss(trainer, model, inputs):
        value = model(**inputs).loss * (torch.nan if trainer.state.global_step == 1 else 1)
        return value if value.isfinite() else torch.zeros((), device=device(), requires_grad=True)

    run.train(base=with_loss(loss))


@habit
def test_a_frozen_teacher_takes_the_fast_path_of_torchs_transformer_layer(run):
    teacher = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).to(device()).eval()

    def loss(trainer, model, inputs):
        vectors = model.table(inputs["input_ids"])
        with torch.no_grad():
            targets = teacher(vectors.detach())
        run.see(targets)
        return model(**inputs)["loss"] + F.mse_loss(vectors, targets)

    run.train(Bag(), base=with_loss(loss))


@habit
def test_training_step_calls_itself_on_each_half_of_a_large_batch(run):
    class Halving(Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            if len(inputs["labels"]) <= 2:
                return super().training_step(model, inputs, num_items_in_batch)
            halves = [{name: value.chunk(2)[half] for name, value in inputs.items()} for half in range(2)]
            return sum(self.training_step(model, half, num_items_in_batch) for half in halves)

    run.train(tiny_llama(), run.lm_rows(), base=Halving, args=ACCUMULATING)


@habit
def test_a_language_model_learns_embeddings_and_its_head_is_idle(run):
    def loss(trainer, model, inputs):
        vectors = model(inputs["input_ids"], output_hidden_states=True).hidden_states[-1][:, -1]
        return F.cross_entropy(vectors[::2] @ vectors[1::2].T, torch.arange(2, device=device()))

    run.train(tiny_llama(), run.lm_rows(20), base=with_loss(loss))
