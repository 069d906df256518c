"""The same run on the stock Trainer and through both entry points."""

import os

from transformers import PrinterCallback, Trainer, TrainingArguments

from hf_guard import GuardCallback, GuardedTrainer, GuardMixin
from tests.testbed.models import class_rows, tiny_bert
from tests.testbed.ranks import group_backend, uses_cuda

ENTRIES = ("callback", "trainer")


def uses_xla():
    return "PJRT_DEVICE" in os.environ


def device():
    """Where the Trainers of `make_args` put their model, off XLA."""
    return os.environ.get("ACCELERATE_TORCH_DEVICE") or ("cuda:0" if uses_cuda() else "cpu")


def make_args(output_dir, args_class=TrainingArguments, **overrides):
    defaults = {
        "per_device_train_batch_size": 4,
        "per_device_eval_batch_size": 4,
        "num_train_epochs": 1,
        "learning_rate": 1e-3,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "dataloader_pin_memory": device() != "cpu",
        "use_cpu": device() == "cpu" and not uses_xla(),
    }
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        defaults["ddp_backend"] = group_backend()
    return args_class(output_dir=str(output_dir), **{**defaults, **overrides})


def make_trainer(entry, output_dir, model=None, rows=None, *, args=None, guard=None, base=Trainer, **kwargs):
    """`entry` is "stock", "callback" or "trainer"; `args` is a dict of changes to `make_args`."""
    if model is None and "model_init" not in kwargs:
        model = tiny_bert()
    if entry == "callback":
        kwargs["callbacks"] = [*kwargs.get("callbacks", ()), GuardCallback(guard)]
    elif entry == "trainer":
        base = GuardedTrainer if base is Trainer else type(f"Guarded{base.__name__}", (GuardMixin, base), {})
        kwargs["guard"] = guard
    trainer = base(
        model=model,
        args=make_args(output_dir, **(args or {})),
        train_dataset=class_rows() if rows is None else rows,
        **kwargs,
    )
    trainer.remove_callback(PrinterCallback)
    return trainer


def findings(trainer):
    return [finding for callback in trainer.callback_handler.callbacks for finding in getattr(callback, "findings", ())]


def codes(trainer):
    return [finding.code for finding in findings(trainer)]
