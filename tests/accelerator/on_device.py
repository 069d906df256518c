"""Tests that need the stand-in accelerator. `test_stand_in.py` runs them in a process that has it."""

from collections import Counter

import pytest
import torch
from transformers import TrainerCallback, default_data_collator

from hf_guard import GuardConfig, GuardError, gather
from tests.accelerator import stand_in
from tests.faults.batch.parts import GARBAGE
from tests.faults.dynamics.parts import pattern_rows
from tests.faults.mesh.models import Probe, probe_rows
from tests.faults.mesh.threads import TwoGpuTrainer
from tests.faults.resume.devices import Masker
from tests.faults.step.parts import Bag
from tests.habits.parts import with_loss
from tests.testbed import codes, findings, make_trainer, same_weights, tiny_bert
from tests.testbed.sharded import tiny_llama
from tests.trainer.test_replicas import reformer_rows, tiny_reformer
from tests.trainer.test_rollback import SAVING, Jolt, LeavesOut

STEADY = range(51, 61)
"""Steps after those in which most checks look, with one log."""


def test_the_device_is_used_refuses_host_tensors_and_has_its_own_generator(tmp_path):
    trainer = make_trainer("stock", tmp_path)
    assert (trainer.model.device.type, trainer.args.dataloader_pin_memory) == (stand_in.NAME, True)
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device=stand_in.NAME) + torch.ones(2)
    of_host = torch.get_rng_state()
    assert not torch.rand(4, device=stand_in.NAME).equal(torch.rand(4, device=stand_in.NAME))
    assert torch.get_rng_state().equal(of_host)


class Tallying(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == STEADY.start - 1:
            stand_in.tally.clear()
        self.counts = Counter()
        for (kind, _), count in stand_in.tally.items():
            self.counts[kind] += count


@pytest.mark.parametrize(
    ("optim", "reads", "event_waits", "operations"), [("adamw_torch_fused", 0, 1, 14), ("adamw_torch", 1, 1, 8)]
)
def test_what_a_healthy_step_adds(tmp_path, optim, reads, event_waits, operations):
    def trained(entry):
        tallying, args = Tallying(), {"optim": optim, "max_steps": STEADY[-1], "logging_steps": len(STEADY)}
        trainer = make_trainer(entry, tmp_path, tiny_bert(num_hidden_layers=0), args=args, callbacks=[tallying])
        trainer.train()
        return trainer, tallying.counts

    (stock, usual), (guarded, counts) = trained("stock"), trained("callback")
    assert same_weights(guarded.model, stock.model) and not findings(guarded)
    assert usual["reads"] >= len(STEADY)
    for kind, most in (("reads", reads), ("event waits", event_waits), ("operations", operations)):
        assert (counts[kind] - usual[kind]) // len(STEADY) <= most, (kind, stand_in.tally)


def test_a_save_touches_the_device_from_one_thread_and_resumes_exactly(tmp_path):
    def trainer():  # Trainer does not save the generator of a device that it does not know
        model = tiny_bert(hidden_dropout_prob=0, attention_probs_dropout_prob=0)
        return make_trainer("callback", tmp_path, model, args={"save_strategy": "steps", "save_steps": 4})

    stand_in.threads.clear()
    whole, resumed = trainer(), trainer()
    whole.train()
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-4"))
    assert same_weights(resumed.model, whole.model) and not findings(resumed)
    assert stand_in.threads == {"MainThread"}


def test_a_scalar_loss_is_gathered_on_its_device():
    gathered = gather(torch.tensor(0.5, device=stand_in.NAME))
    assert (gathered.device.type, gathered.tolist()) == (stand_in.NAME, [0.5])


@pytest.fixture
def damage(monkeypatch):
    """Makes the third copy of some host values to the device arrive as another value."""

    def arrange(is_hit, value):
        copies, sound = [], stand_in._copy

        def copy(target, source, non_blocking=False):
            sound(target, source, non_blocking)
            if source.is_cpu and not target.is_cpu and is_hit(source):
                copies.append(source)
                if len(copies) == 3:
                    target.fill_(value)
            return target

        monkeypatch.setattr(stand_in, "_copy", copy)

    return arrange


@pytest.mark.parametrize(("field", "sent", "arrives"), [("attention_mask", 1, 0), ("token_type_ids", 0, GARBAGE)])
def test_a_batch_that_the_copy_damages_is_named_and_kept_from_the_weights(tmp_path, damage, field, sent, arrives):
    def trainer(entry, hit=True, guard=None, **args):
        made = make_trainer(entry, tmp_path, guard=guard, args={"lr_scheduler_type": "constant", **args})
        if hit:
            damage(lambda values: values.shape == (4, 8) and bool((values == sent).all()), arrives)
        return made

    (before := trainer("stock", hit=False, max_steps=2)).train()
    if arrives:
        with pytest.raises(IndexError):
            trainer("stock").train()
    guarded = trainer("callback")
    with pytest.raises(GuardError, match=f"{field}.* arrived on {stand_in.NAME}"):
        guarded.train()
    assert codes(guarded) == ["batch.corrupt-copy"] and same_weights(guarded.model, before.model)
    skipping = trainer("callback", guard=GuardConfig(on_bad_batch="skip"))
    assert skipping.train().global_step == 8 and [each.action for each in findings(skipping)] == ["skipped"]


def test_a_mask_made_on_the_device_that_the_options_remember(tmp_path):
    with pytest.raises(RuntimeError, match="same device"):
        make_trainer("stock", tmp_path, Masker("cpu", projection=True)).train()
    trainer = make_trainer("callback", tmp_path, Masker("cpu", projection=True))
    assert trainer.train().global_step == 8
    assert set(codes(trainer)) == {"resume.stale-device", "resume.stray-tensor"}


class TwoReplicas(TwoGpuTrainer):
    devices = (f"{stand_in.NAME}:0",) * 2


def test_reformer_trains_in_replicas_on_the_device(tmp_path):
    trainer = make_trainer("callback", tmp_path, tiny_reformer(), reformer_rows(), base=TwoReplicas)
    assert trainer.train().global_step == 2 and not trainer.model_wrapped.gathered_scalars
    assert not same_weights(trainer.model, tiny_reformer())


def test_a_sparse_table_is_made_dense(tmp_path):
    """This device has no sparse tensors. Without clipping, the guard does not wait for the first of them."""
    guarded = make_trainer("callback", tmp_path, Bag(), args={"max_grad_norm": 0})
    guarded.train()
    (twin := make_trainer("stock", tmp_path, Bag(sparse=False), args={"max_grad_norm": 0})).train()
    assert codes(guarded) == ["step.sparse-gradient"] and same_weights(guarded.model, twin.model)


def test_ragged_outputs_are_joined_from_the_device(tmp_path):
    model = Probe(lambda logits, x: {"late": x[:, :1, None].expand(-1, 2, 1 + int(x[0, 0]) // 8)})
    predictions = make_trainer("callback", tmp_path, model).predict(probe_rows(10)).predictions
    assert predictions[:, 0].tolist() == [[row, row if row >= 8 else -100] for row in range(10)]


@pytest.mark.parametrize(("saves", "dropout", "back_to"), [("steps", 0.0, 21), ("no", 0.1, 0)])
def test_a_jolted_run_is_rolled_back_to_a_checkpoint_or_to_the_start(tmp_path, saves, dropout, back_to):
    """Trainer's checkpoint lacks this device's generator, and the guard's own copy of the start has it."""

    def trained(entry, **options):
        args, model = {**SAVING, "save_strategy": saves}, tiny_llama(attention_dropout=dropout)
        trainer = make_trainer(entry, tmp_path / entry, model, pattern_rows(20), args=args, **options)
        trainer.train()
        return trainer

    healed = trained("callback", guard=GuardConfig(on_divergence="rollback"), callbacks=[Jolt()])
    assert any(f"back to step {back_to}, without steps 22 to 28" in each.message for each in findings(healed))
    assert same_weights(healed.model, trained("stock", base=LeavesOut).model)


@pytest.mark.parametrize(
    ("first", "stride", "bad"),
    [(-1, -1, 5000), (1000, 1, -1)],
    ids=["above negative ones", "below high ones"],
)
def test_harmless_placeholders_leave_the_other_end_of_the_table_guarded(tmp_path, first, stride, bad):
    """On a GPU the table's own error ends the use of the device, so the id must be stopped before it."""
    taken = range(first, first + 60 * stride, stride)

    def errors_of_the_table(entry):
        placeholders, errors = iter(taken), []

        def collate(rows):
            batch = default_data_collator(rows)
            batch["input_ids"][:, 2] = next(placeholders)
            if trainer.state.global_step > 30:
                batch["input_ids"][1, 3] = bad
            return {"raw_ids": batch["input_ids"], "labels": batch["labels"]}

        def loss(trainer, model, inputs):
            ids = inputs["raw_ids"]
            try:
                return model(ids.masked_fill((ids >= min(taken)) & (ids <= max(taken)), 1), inputs["labels"])["loss"]
            except IndexError as error:
                errors.append(error)
                raise

        model = Bag(sparse=False, table=torch.nn.Embedding)
        trainer = make_trainer(
            entry, tmp_path, model, base=with_loss(loss), data_collator=collate, args={"max_steps": 40}
        )
        with pytest.raises(IndexError if entry == "stock" else GuardError):
            trainer.train()
        return [error for error in errors if not isinstance(error, GuardError)]

    assert errors_of_the_table("stock")
    assert not errors_of_the_table("callback")
