import multiprocessing
import os
import signal
import sys
from collections import Counter
from functools import partial
from itertools import count
from pathlib import Path

import pytest
import torch
from transformers import EarlyStoppingCallback, ProgressCallback, Trainer, TrainerCallback
from transformers.trainer_pt_utils import LayerWiseDummyOptimizer
from transformers.trainer_utils import get_last_checkpoint

from hf_guard import GuardCallback, GuardConfig, GuardError
from tests.faults.dynamics.parts import pattern_rows
from tests.faults.resume.identity import masking
from tests.faults.step.parts import this_rank
from tests.testbed import codes, findings, make_trainer, run_on_ranks, same_weights, weights
from tests.testbed.ranks import run_in_processes
from tests.testbed.sharded import NEEDS_DEEPSPEED, make_sharded, tiny_llama, whole_weights

ROLLBACK = GuardConfig(on_divergence="rollback")
ARGS = {"max_steps": 60, "learning_rate": 1e-2, "logging_steps": 5, "per_device_train_batch_size": 2}
SAVING = {**ARGS, "save_strategy": "steps", "save_steps": 7, "save_total_limit": 1}
llama = partial(tiny_llama, attention_dropout=0.1)


class Jolt(TrainerCallback):
    """Spoils the weights at the end of a step, or the first time only. With `mark`, that outlives the process."""

    def __init__(self, step=23, times=1, size=50.0, mark=None):
        self.step, self.times, self.size, self.mark = step, times, size, mark

    def on_step_end(self, args, state, control, model, optimizer, **_):
        if state.global_step == self.step and self.times and not (self.mark and self.mark.exists()):
            self.times -= 1
            if self.mark:
                self.mark.touch()
            for weight in (each for group in optimizer.param_groups for each in group["params"]):
                local = weight.data.to_local() if hasattr(weight, "to_local") else weight.data
                noise = torch.randn(local.shape, generator=torch.Generator().manual_seed(0))
                local += self.size * noise.to(local.device)


class LeavesOut(Trainer):
    """What a rollback must end at, on the stock Trainer: these steps do nothing but move the schedule on."""

    left_out = range(22, 29)
    """After a jolt at the end of step 23, in a run of 60 steps."""

    def training_step(self, model, inputs, num_items_in_batch=None):
        if self.state.global_step + 1 in self.left_out:
            return torch.zeros((), device=self.args.device)
        return super().training_step(model, inputs, num_items_in_batch)


def trainer_for(entry, folder, *callbacks, args=SAVING, guard=ROLLBACK, **options):
    rows = options.pop("rows", None) or pattern_rows(20)
    return make_trainer(entry, folder, llama(), rows, args=args, guard=guard, callbacks=list(callbacks), **options)


def trained(*given, **options):
    trainer = trainer_for(*given, **options)
    trainer.train()
    return trainer


def logged(trainer, name="loss"):
    return {logs["step"]: logs[name] for logs in trainer.state.log_history if name in logs}


def folders(path):
    return sorted(each.name for each in path.iterdir() if "checkpoint-" in each.name or "start" in each.name)


class Counting(TrainerCallback):
    def __init__(self):
        self.calls, self.states = Counter(), set()

    def on_train_begin(self, args, state, control, **_):
        self.calls["begin"] += 1

    def on_step_end(self, args, state, control, optimizer, lr_scheduler, **_):
        self.states.add((id(state), id(optimizer), id(lr_scheduler)))

    def on_train_end(self, args, state, control, **_):
        self.calls["end"] += 1


@pytest.mark.parametrize(
    ("args", "back_to"),
    [
        (SAVING, 21),
        ({**SAVING, "save_steps": 10, "gradient_accumulation_steps": 3}, 20),
        ({**SAVING, "save_steps": 11}, 11),
        ({**SAVING, "save_steps": 23, "eval_on_start": True}, 0),
        ({**SAVING, "save_only_model": True}, 0),
    ],
    ids=["checkpoint", "accumulation", "saved just before", "not saved yet", "only the model"],
)
def test_a_jolted_run_ends_as_one_that_only_left_those_steps_out(args, back_to, tmp_path):
    options, counting = {"args": args, "data_collator": masking, "eval_dataset": pattern_rows(2)}, Counting()
    healed = trained("callback" if back_to else "trainer", tmp_path / "healed", Jolt(), counting, **options)
    assert same_weights(healed.model, trained("stock", tmp_path / "stock", base=LeavesOut, **options).model)
    assert healed.state.global_step == 60 and max(logged(healed).values()) < 5
    assert counting.calls == {"begin": 1, "end": 1} and len(counting.states) == 1
    (finding,) = [each for each in findings(healed) if each.action != "warned"]
    assert f"back to step {back_to}, without steps 22 to 28" in finding.message and finding.step == 24
    assert len(finding.rows) >= 14 and set(codes(healed)) <= {"step.rolled-back", "step.loss-diverged"}
    assert [name for name in folders(tmp_path / "healed") if "abandoned" not in name] == folders(tmp_path / "stock")


def test_abandoned_checkpoints_are_kept_and_the_bar_and_a_tracker_see_one_run(tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    bars = set()

    class Bar(ProgressCallback):
        def on_step_end(self, args, state, control, **objects):
            super().on_step_end(args, state, control, **objects)
            bars.add(self.training_bar)
            assert self.training_bar.n == state.global_step

    healed = trained("callback", tmp_path, Jolt(), Bar(), args={**SAVING, "report_to": ["tensorboard"]})
    *abandoned, last = folders(tmp_path)
    assert last == "checkpoint-60" and abandoned[-1] == "_abandoned-checkpoint-49"
    assert f"set aside: {', '.join(abandoned).replace('_abandoned-', '')}" in findings(healed)[-1].message
    (events,) = tmp_path.rglob("events.out.*")
    losses = {each.step: each.value for each in reader.EventAccumulator(str(events)).Reload().Scalars("train/loss")}
    assert len(bars) == 1 and {step: losses[step] for step in logged(healed)} == pytest.approx(logged(healed), abs=1e-3)


def test_a_resumed_run_goes_back_to_the_checkpoint_that_it_began_from(tmp_path):
    stock = trained("stock", tmp_path / "stock", base=LeavesOut, args={**SAVING, "save_total_limit": None})
    healed = trainer_for("callback", tmp_path / "healed", Jolt(), args=ARGS)
    healed.train(resume_from_checkpoint=str(tmp_path / "stock" / "checkpoint-7"))
    assert "back to step 7," in findings(healed)[-1].message and same_weights(healed.model, stock.model)


def test_by_default_it_only_warns_and_raise_stops(tmp_path):
    warned = trained("callback", tmp_path, Jolt(), guard=None)
    assert logged(warned)[60] > 100 and codes(warned) == ["step.loss-diverged"]
    with pytest.raises(GuardError, match=r"step\.loss-diverged\] step 24"):
        trained("callback", tmp_path / "raise", Jolt(), guard=GuardConfig(on_divergence="raise"))


def test_weights_that_are_nan_are_rolled_back_too(tmp_path):
    healed = trained("callback", tmp_path / "healed", Jolt(size=torch.nan))
    assert same_weights(healed.model, trained("stock", tmp_path / "stock", base=LeavesOut).model)


def test_a_stretch_of_steps_that_are_not_finite_is_left_out(tmp_path):
    def spoiled(guard):
        trainer = trainer_for("callback", tmp_path / str(bool(guard)), guard=guard)
        trainer.model.lm_head.register_forward_hook(
            lambda module, args, output: output * torch.nan if 23 <= trainer.state.global_step < 28 else output
        )
        trainer.train()
        return trainer

    with pytest.raises(GuardError, match=r"step\.diverged"):
        spoiled(None)
    assert same_weights(spoiled(ROLLBACK).model, trained("stock", tmp_path / "stock", base=LeavesOut).model)


def test_the_second_rollback_lowers_the_rate_that_is_used_and_logged(tmp_path):
    used = {}

    class Rates(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, optimizer, **_):
            used[state.global_step + 1] = optimizer.param_groups[0]["lr"]

    planned = logged(trained("stock", tmp_path / "stock"), "learning_rate")
    healed = trained("callback", tmp_path / "healed", Jolt(times=2), Rates())
    assert codes(healed).count("step.rolled-back") == 2 and logged(healed)[60] < 5
    assert used[50] == logged(healed, "learning_rate")[50] == pytest.approx(planned[50] / 3)


def test_a_fault_that_stays_ends_with_the_sound_weights_and_an_account(tmp_path):
    seen = {}

    class Notes(TrainerCallback):
        def on_save(self, args, state, control, model, **_):
            seen.setdefault(state.global_step, weights(model))

    trainer = trainer_for(
        "callback", tmp_path, Jolt(times=9), Notes(), guard=GuardConfig(on_divergence="rollback", max_rollbacks=2)
    )
    with pytest.raises(GuardError, match=r"(?s)After 2 rollbacks.*back to step 21.*; then.*0.333 times"):
        trainer.train()
    assert same_weights(trainer.model, seen[21]) and get_last_checkpoint(tmp_path).endswith("checkpoint-21")


def test_early_stopping_and_the_best_model_forget_the_abandoned_steps(tmp_path):
    args = {**SAVING, "eval_strategy": "steps", "eval_steps": 7, "load_best_model_at_end": True}
    stopping = partial(EarlyStoppingCallback, early_stopping_patience=3)
    options = {"args": args, "eval_dataset": pattern_rows(2)}
    assert trained("stock", tmp_path / "stopped", Jolt(), stopping(), **options).state.global_step == 42
    healed = trained("callback", tmp_path / "healed", Jolt(), stopping(), **options)
    expected = trained("stock", tmp_path / "stock", stopping(), base=LeavesOut, **options)
    assert healed.state.global_step == 60 and same_weights(healed.model, expected.model)
    assert logged(healed, "eval_loss") == logged(expected, "eval_loss")


@pytest.mark.parametrize("stops_at", [None, 30])
def test_a_healthy_run_ends_with_the_stock_weights_logs_and_folders(stops_at, tmp_path):
    class Stops(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop |= state.global_step == stops_at

    both = GuardConfig(on_divergence="rollback", on_bad_step="retry")
    stock, guarded = (trained(way, tmp_path / way, Stops(), guard=both) for way in ("stock", "callback"))
    assert same_weights(stock.model, guarded.model) and logged(stock) == logged(guarded) and not codes(guarded)
    assert folders(tmp_path / "stock") == folders(tmp_path / "callback")


def test_where_it_cannot_work_it_says_so_before_the_first_step(tmp_path):
    trainer = trained("callback", tmp_path, Jolt(), args={**ARGS, "ignore_data_skip": True})
    first, second = findings(trainer)
    assert (first.code, first.step, second.code) == ("step.cannot-roll-back", 0, "step.loss-diverged")


class OwnLoop(Trainer):
    def _inner_training_loop(self, *args, **kwargs):
        return super()._inner_training_loop(*args, **kwargs)


def refusal(folder, **options):
    (finding,) = findings(trained("callback", folder, args={"max_steps": 1, "optim": "adamw_torch"}, **options))
    assert (finding.code, finding.step) == ("step.cannot-roll-back", 0)
    return finding.message


def test_so_it_does_in_a_loop_of_the_users(tmp_path):
    assert "not Trainer's own" in refusal(tmp_path, base=OwnLoop)


def test_so_it_does_for_a_guard_that_joins_late(tmp_path):
    trainer = trainer_for("stock", tmp_path, args={"max_steps": 1})
    trainer.add_callback(guard := GuardCallback(ROLLBACK))
    trainer.train()
    (finding,) = guard.findings
    assert finding.code == "step.cannot-roll-back" and "began without the guard" in finding.message


class Unannounced(Trainer):
    def train(self):
        for send in (self.callback_handler.on_epoch_begin, self.callback_handler.on_train_end):
            send(self.args, self.state, self.control)


def test_a_loop_that_never_announces_its_beginning_is_left_alone(tmp_path):
    assert codes(trained("callback", tmp_path, base=Unannounced)) == []


def layer_wise(entry, folder):
    """With the hooks that Trainer sets for GaLore and APOLLO. Like LOMO, it updates during the backward pass."""
    model = llama()
    optimizers = {weight: torch.optim.AdamW([weight]) for weight in model.parameters()}
    for weight in optimizers:
        weight.register_post_accumulate_grad_hook(lambda each: optimizers[each].step() or optimizers[each].zero_grad())
    optimizer = LayerWiseDummyOptimizer(optimizers)
    both = optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1)
    trainer = make_trainer(entry, folder, model, pattern_rows(8), guard=ROLLBACK, optimizers=both)
    trainer.train()
    return trainer


def test_so_it_does_under_an_optimizer_that_updates_in_the_backward_pass(tmp_path):
    (finding,) = findings(trainer := layer_wise("callback", tmp_path))
    assert (finding.code, finding.step) == ("step.cannot-roll-back", 0) and "backward pass" in finding.message
    assert same_weights(trainer.model, layer_wise("stock", tmp_path).model) and not same_weights(trainer.model, llama())


def under_the_first_fsdp(folder):
    config = {"version": 1, "sync_module_states": False, "state_dict_type": "SHARDED_STATE_DICT"}
    ends = []
    for entry in ("stock", "callback"):
        trainer = make_sharded("fsdp2", entry, folder, llama, args={"max_steps": 2}, config=config, guard=ROLLBACK)
        trainer.train()
        ends.append(weights(trainer.model))
    assert isinstance(trainer.model_wrapped, torch.distributed.fsdp.FullyShardedDataParallel) and same_weights(*ends)
    (finding,) = findings(trainer)
    assert (finding.code, finding.step) == ("step.cannot-roll-back", 0) and "the first FSDP" in finding.message


@pytest.mark.sharded
def test_so_it_does_under_the_first_fsdp(tmp_path):
    run_on_ranks(under_the_first_fsdp, tmp_path)


@pytest.mark.xla
def test_so_it_does_on_xla(tmp_path):
    assert "on XLA" in refusal(tmp_path)


def _killed_at(_, folder, args, moment, how):
    """Dies just before its `moment`-th change of a name or a file's existence, counted from the decision."""
    changes = count()

    def audit(event, details):
        path = str(details[0]) if event in ("os.rename", "os.remove", "os.mkdir") else ""
        if str(folder / "run") in path and (begun or ("rollbacks" in path and event == "os.rename")):
            begun.append(event)
            if next(changes) == moment:
                os.kill(os.getpid(), signal.SIGKILL)

    begun = []
    sys.addaudithook(audit)
    trainer = trainer_for("callback", folder / "run", Jolt(mark=folder / "mark"), args=args, data_collator=masking)
    trainer.train(resume_from_checkpoint=get_last_checkpoint(folder / "run") if how == "named" else True)
    return weights(trainer.model)


def start(*given):
    try:
        return run_in_processes(multiprocessing.get_context("forkserver"), _killed_at, [given], 120)[0]
    except RuntimeError as error:
        assert "[-9]" in str(error), error
        return None


EVERY_MOMENT = os.environ.get("KILLS") == "all"


@pytest.mark.parametrize(
    ("save_steps", "moments", "how"), [(7, (0, 1, 4), "newest"), (7, (1,), "named"), (25, (1, 4), "newest")]
)
def test_a_kill_at_any_moment_of_a_rollback_resumes_to_the_same_weights(save_steps, moments, how, tmp_path):
    args = {**SAVING, "save_steps": save_steps}
    expected = trained("stock", tmp_path / "stock", base=LeavesOut, args=args, data_collator=masking).model
    last = 8 if how == "named" else 20  # later ones lie in the next save, and half a checkpoint is refused if named
    for moment in range(save_steps > 23, last) if EVERY_MOMENT else moments:
        folder = Path(tmp_path, str(moment))
        (folder / "run").mkdir(parents=True)
        ended = start(folder, args, moment, how)
        assert ended is None or EVERY_MOMENT
        assert same_weights(ended or start(folder, args, None, how), expected), moment


class HighOnce(TrainerCallback):
    """The loss of these steps is high the first time, whoever holds the weights, and on one rank only."""

    def on_train_begin(self, args, state, control, model, **_):
        self.due = set(range(16, 31)) if this_rank() else set()

        def hook(module, args, output):
            return output + 10 * torch.arange(output.shape[-1]) * (state.global_step + 1 in self.due)

        model.lm_head.register_forward_hook(hook)
        self.last = 0

    def on_step_begin(self, args, state, control, **_):
        if state.global_step < self.last:
            self.due = set()
        self.last = state.global_step


def on_two_ranks(folder, backends):
    short = {"max_steps": 28}
    for backend in backends:
        ends = []
        for name, args in (("saving", {**SAVING, **short}), ("start", {**ARGS, **short})):
            options = {"args": args, "guard": ROLLBACK, "callbacks": [HighOnce()]}
            trainer = make_sharded(backend, "callback", folder / backend / name, llama, pattern_rows(40), **options)
            trainer.train()
            ends.append(whole_weights(trainer.model))
            (finding,) = [each for each in findings(trainer) if each.code != "step.loss-diverged"]
            assert f"back to step {14 * (name == 'saving')}, without steps 15 to 18" in finding.message, finding
            assert len(finding.rows) == 16 and logged(trainer)[25] < 4
        assert same_weights(*ends), backend
        if backend == "ddp":
            stock = make_sharded(backend, "stock", folder / "stock", llama, pattern_rows(40), args=args, base=LeavesOut)
            stock.left_out = range(15, 19)
            stock.train()
            assert same_weights(whole_weights(stock.model), ends[0])


@pytest.mark.sharded
@pytest.mark.parametrize("backends", [("ddp", "fsdp2"), pytest.param(("zero2", "zero3"), marks=NEEDS_DEEPSPEED)])
def test_all_ranks_go_back_and_a_checkpoint_gives_the_same_weights_as_the_start(backends, tmp_path):
    run_on_ranks(on_two_ranks, tmp_path, backends)
