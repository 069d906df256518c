import math
import socket
from functools import partial
from itertools import pairwise, product

import pytest
import torch
from torch import nn

from hf_guard import Check, Code, GuardCallback, GuardConfig, GuardError
from hf_guard.backends import base
from tests.backends import scenarios
from tests.backends.scenarios import play
from tests.faults.step.parts import (
    Apply,
    Net,
    NormalizingNet,
    at,
    feature_rows,
    finite,
    spoil_gradient,
    spoil_once,
    this_rank,
    use_fp16_scaler,
)
from tests.testbed import device, findings, lm_rows, make_trainer, run_on_ranks, same_weights, weights
from tests.testbed.sharded import NEEDS_DEEPSPEED, make_sharded, tiny_llama, whole_weights


def spoiled(entry, folder, steps, model=None, **kwargs):
    trainer = make_trainer(entry, folder, model or Net(), feature_rows(), **kwargs)
    spoil_gradient(trainer, trainer.model.body.weight, steps)
    return trainer


def test_a_bad_step_leaves_weights_statistics_and_moments_as_they_were(entry, tmp_path):
    stock = spoiled("stock", tmp_path, [3], Net(nn.BatchNorm1d(8)))
    stock.train()
    assert not finite(stock.model)

    after = {}

    def note(next_step, model, optimizer):
        after[next_step - 1] = weights(model), optimizer.state[model.head.bias]["exp_avg"].clone()

    guarded = spoiled(entry, tmp_path, [3], Net(nn.BatchNorm1d(8)), callbacks=[at("on_step_end", note)])
    guarded.train()
    assert same_weights(after[3][0], after[2][0]) and torch.equal(after[3][1], after[2][1])
    assert not same_weights(after[4][0], after[3][0])
    assert [(each.step, each.action) for each in findings(guarded)] == [(3, "skipped")]


def test_the_log_shows_the_nan_that_trainer_hides_and_the_finding_says_where_it_began(entry, tmp_path):
    def trained(way):
        trainer = make_trainer(way, tmp_path, NormalizingNet(), feature_rows(blank=[13]), args={"logging_steps": 1})
        trainer.train()
        return trainer, [each["step"] for each in trainer.state.log_history if math.isnan(each.get("loss", 0))]

    assert trained("stock")[1] == []
    guarded, steps = trained(entry)
    (finding,) = findings(guarded)
    assert steps == [finding.step] and finding.field == "normalize"
    assert "train_dataset[13]" in finding.message


def test_only_bad_steps_in_a_row_end_the_run(entry, tmp_path):
    guard = GuardConfig(max_bad_steps=3)
    assert spoiled(entry, tmp_path, [1, 2, 4, 5, 7, 8], guard=guard).train().global_step == 8
    with pytest.raises(GuardError, match=r"step\.diverged\] step 6"):
        spoiled(entry, tmp_path, [1, 4, 5, 6], guard=guard).train()


def test_raise_stops_before_the_update(entry, tmp_path):
    trainer = spoiled(entry, tmp_path, [1], guard=GuardConfig(on_bad_step="raise"))
    with pytest.raises(GuardError, match="was not applied"):
        trainer.train()
    assert same_weights(trainer.model, Net())


def test_the_finding_tells_a_bad_batch_from_a_passing_fault(tmp_path):
    bad_row = make_trainer("callback", tmp_path, NormalizingNet(nn.Dropout(0.5)), feature_rows(blank=[13]))
    bad_row.train()
    assert "Reproduced" in findings(bad_row)[0].message and "Suspect" not in findings(bad_row)[0].message

    passing = make_trainer("callback", tmp_path, Net(), feature_rows())
    spoil_once(passing, passing.model.between, [2, 5])
    passing.train()
    first, second = findings(passing)
    assert "Not reproduced" in first.message
    assert f"rank 0 on host {socket.gethostname()}, device {device()}" in first.message
    assert (first.action, first.rows) == ("skipped", ()) and "same device" not in first.message
    assert "2 times on the same device" in second.message


def test_a_fault_that_depends_on_the_random_state_is_reproduced(tmp_path):
    model = Net(Apply(lambda values: values / (torch.rand(()) > 0.5)))
    trainer = make_trainer("callback", tmp_path, model, feature_rows(64), guard=GuardConfig(max_bad_steps=16))
    trainer.train()
    assert len(findings(trainer)) > 2 and all("Reproduced" in each.message for each in findings(trainer))


def test_no_device_is_blamed_where_a_rerun_lacks_the_code_that_made_the_nan(tmp_path):
    spoils = at("on_pre_optimizer_step", lambda step, model, _: model.body.bias.grad.div_(step - 3))
    trainer = make_trainer("callback", tmp_path, Net(), feature_rows(), callbacks=[spoils])
    trainer.train()
    (finding,) = findings(trainer)
    assert "eproduced" not in finding.message and len(finding.rows) == 4


RETRY = GuardConfig(on_bad_step="retry")


@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 0}, {"scaled": True}], ids=str)
def test_a_retried_step_ends_as_the_undisturbed_run(options, tmp_path):
    def trained(way, steps):
        model, args = Net(nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(0.3))), {**options, "logging_steps": 2}
        scaled, args["gradient_accumulation_steps"] = args.pop("scaled", False), 2
        trainer = make_trainer(way, tmp_path, model, feature_rows(48), args=args, guard=RETRY)
        if scaled:
            use_fp16_scaler(trainer, init_scale=4.0)
        spoil_once(trainer, model.body, steps)
        trainer.train()
        return trainer

    assert not finite(trained("stock", [4]).model)
    undisturbed, retried = trained("stock", []), trained("callback", [1, 4])
    assert same_weights(retried.model, undisturbed.model)
    assert [(each.step, each.action) for each in findings(retried)] == [(1, "repaired"), (4, "repaired")]
    for name in ("loss", "grad_norm"):
        logs = ([each.get(name) for each in side.state.log_history] for side in (retried, undisturbed))
        assert next(logs) == next(logs)


def test_a_step_that_fails_again_is_skipped(tmp_path):
    def trained(guard):
        trainer = make_trainer(
            "callback", tmp_path, NormalizingNet(nn.BatchNorm1d(8)), feature_rows(blank=[13]), guard=guard
        )
        trainer.train()
        return trainer

    retried, skipped = trained(RETRY), trained(None)
    assert same_weights(retried.model, skipped.model) and findings(retried) == findings(skipped)
    assert retried.state.log_history[-1]["train_loss"] == skipped.state.log_history[-1]["train_loss"]


def retried_on_two_ranks(folder, backends):
    for backend in backends:
        ends = []
        for way, steps in (("stock", []), ("callback", [2] * this_rank())):
            build, args = partial(tiny_llama, attention_dropout=0.3), {"gradient_accumulation_steps": 2}
            trainer = make_sharded(backend, way, folder, build, lm_rows(48), args=args, guard=RETRY)
            spoil_once(trainer, trainer.model.model.norm, steps)
            trainer.train()
            ends.append(whole_weights(trainer.model))
        (finding,) = findings(trainer)
        assert same_weights(*ends), backend
        assert (finding.action, finding.rank) == ("repaired", 1) and "Suspect: rank 1" in finding.message


@pytest.mark.sharded
@pytest.mark.parametrize("backends", [("ddp", "fsdp2"), pytest.param(("zero2", "zero3"), marks=NEEDS_DEEPSPEED)])
def test_all_ranks_retry_together(backends, tmp_path):
    run_on_ranks(retried_on_two_ranks, tmp_path, backends)


@pytest.fixture
def flags_stay_on_the_device(monkeypatch):
    """Fused AdamW takes a flag on the CPU too, so a step can go the way that it goes on a GPU."""
    monkeypatch.setattr(base, "QUEUEING_DEVICES", ("cpu",))


@pytest.mark.parametrize("filters", [True, False])
def test_a_flag_on_the_device_has_the_same_effect(entry, tmp_path, request, filters):
    def trained():
        args = {"optim": "adamw_torch_fused", "logging_nan_inf_filter": filters, "logging_steps": 5}
        kept = []
        note = at("on_optimizer_step", lambda step, model, _: kept.append(model.head.bias.grad is not None))
        trainer = spoiled(entry, tmp_path, [1, 3, 8], Net(nn.BatchNorm1d(8)), args=args, callbacks=[note])
        trainer.train()
        return trainer, all(kept)

    on_host, kept_on_host = trained()
    request.getfixturevalue("flags_stay_on_the_device")
    on_device, kept_on_device = trained()
    assert kept_on_device and not kept_on_host
    assert same_weights(on_device.model, on_host.model)
    assert [(each.step, each.rows) for each in findings(on_device)] == [(f.step, f.rows) for f in findings(on_host)]
    assert [each.step for each in findings(on_device)] == [1, 3, 8]


def test_flags_on_the_device_end_a_run_that_has_diverged(entry, tmp_path, flags_stay_on_the_device):
    trainer = spoiled(entry, tmp_path, range(1, 9), args={"optim": "adamw_torch_fused"})
    with pytest.raises(GuardError, match=r"step\.diverged\] step 5"):
        trainer.train()
    assert same_weights(trainer.model, Net())


def flags_on_two_ranks(folder):
    base.QUEUEING_DEVICES = ("cpu",)
    for backend in ("ddp", "fsdp2"):
        play(backend, folder, scenarios.nan_step, scenarios.bad_row_stops, entries=["callback"])


@pytest.mark.sharded
def test_flags_on_the_device_skip_and_stop_on_all_ranks(tmp_path):
    run_on_ranks(flags_on_two_ranks, tmp_path)


class SkipsStep2(Check):
    codes = (Code("mine.unwanted-step", "skip", fix="Nothing."),)

    def on_gradients(self, step):
        if (step.number, this_rank()) == (2, 1):
            yield self.finding("Not this one.")


class SkipsStep2Early(Check):
    codes = SkipsStep2.codes

    def on_step_begin(self, step):
        return SkipsStep2.on_gradients(self, step)


def skipped_for_one_rank(folder):
    for check, scaled in product((SkipsStep2, SkipsStep2Early), (False, True)):
        after = []
        note = at("on_step_end", lambda _, model, __, after=after: after.append(weights(model)))
        trainer = make_trainer("stock", folder, Net(), feature_rows(), callbacks=[note, GuardCallback(checks=[check])])
        if scaled:
            use_fp16_scaler(trainer, init_scale=4.0)
        trainer.train()
        assert [same_weights(*pair) for pair in pairwise(after)] == [True, False, False], (check, scaled)
        assert [(each.code, each.rank) for each in findings(trainer)] == [("mine.unwanted-step", 1)], findings(trainer)
        assert not scaled or trainer.accelerator.scaler.get_scale() == 4


def test_a_step_that_one_rank_skips_is_skipped_by_all_and_leaves_the_scaler_alone(tmp_path):
    run_on_ranks(skipped_for_one_rank, tmp_path)


def test_the_scaler_is_not_left_to_hide_a_nan_loss(entry, tmp_path):
    trainer = make_trainer(entry, tmp_path, NormalizingNet(), feature_rows(blank=[13]))
    use_fp16_scaler(trainer)
    trainer.train()
    assert [(each.code, each.field) for each in findings(trainer)] == [("step.non-finite-gradient", "normalize")]
    assert finite(trainer.model)
