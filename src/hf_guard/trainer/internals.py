"""Every Trainer method that `GuardMixin` overrides, and every private Trainer name that the guards read."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
from transformers import Trainer, TrainerCallback

from hf_guard.common.wrappers import inner_optimizer
from hf_guard.trainer.patches import replaced

if TYPE_CHECKING:
    from hf_guard.trainer.run import Run

PUBLIC_METHODS = (
    "train",
    "evaluate",
    "predict",
    "evaluation_loop",
    "training_step",
    "prediction_step",
    "get_batch_samples",
    "create_optimizer",
    "save_model",
    "log",
)

PRIVATE_METHODS = (
    "_inner_training_loop",
    "_wrap_model",
    "_get_num_items_in_batch",
    "_get_grad_norm",
    "_nested_gather",
    "_maybe_log_save_evaluate",
    "_save_checkpoint",
    "_load_from_checkpoint",
    "_load_best_model",
    "_load_optimizer_and_scheduler",
)


IN_EVERY_STEP = (
    "get_batch_samples",
    "_get_num_items_in_batch",
    "training_step",
    "_get_grad_norm",
    "_maybe_log_save_evaluate",
)


def run_folder(trainer: Any, trial: Any) -> str:
    """Where checkpoints go: the output folder, or a trial's own folder in it."""
    return str(trainer._get_output_dir(trial=trial))


def with_loadable_device(args: Any) -> AbstractContextManager[Any]:
    """On CPU ranks transformers 4.57 loads the optimizer to `cpu:0`, which `torch.load` refuses."""
    return replaced(args, "_setup_devices", torch.device("cpu")) if args.device.type == "cpu" else nullcontext()


def shards_weights(args: Any) -> str | None:
    """The name of what spreads the weights over the ranks, so that no rank can read them alone."""
    if getattr(args, "deepspeed_plugin", None):
        return "DeepSpeed"
    return "FSDP" if args.fsdp or os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true" else None


def takes_norm(args: Any) -> bool:
    """Since transformers 5, Trainer takes the gradients' norm even where it does not clip."""
    return bool(args.max_grad_norm and args.max_grad_norm > 0) or hasattr(Trainer, "_get_grad_norm")


def clips_its_own_way(run: "Run") -> bool:
    return any(_overrides(Trainer, "_clip_grad_norm", run.trainer and [run.trainer]))


def edits_gradients(run: "Run") -> bool:
    """Whether other code gets a turn between clipping and the update."""
    callbacks = run.trainer and run.trainer.callback_handler.callbacks
    hooks = getattr(inner_optimizer(run.optimizer), "_optimizer_step_pre_hooks", None)
    return bool(hooks) or any(_overrides(TrainerCallback, "on_pre_optimizer_step", callbacks))


def updates_in_backward(run: "Run") -> str | None:
    """The name of what updates the weights before Trainer's optimizer step, and leaves no gradient to look at."""
    if getattr(run.args, "deepspeed_plugin", None) or type(run.optimizer).__name__.startswith("DeepSpeed"):
        return "DeepSpeed"
    name = type(inner_optimizer(run.optimizer)).__name__
    return name if name in ("Lomo", "AdaLomo", "LayerWiseDummyOptimizer") else None


def leaves_averaging_to_loss(trainer: Any, num_items_in_batch: Any) -> bool:
    """Whether Trainer, by a guess of its own, does not divide the loss by the number of micro-batches."""
    if (
        getattr(trainer, "loss_is_scaled_for_ga", None) is not None
        or trainer.accelerator.gradient_accumulation_steps > 1
    ):
        return False
    return callable(trainer.compute_loss_func) or (trainer.model_accepts_loss_kwargs and num_items_in_batch is not None)


def micro_batches_in_step(trainer: Any) -> int:
    """Fewer than `gradient_accumulation_steps` at the end of an epoch."""
    return getattr(trainer, "current_gradient_accumulation_steps", trainer.args.gradient_accumulation_steps)


def _overrides(base: type, name: str, instances: list[Any] | None) -> Iterator[Callable[..., Any]]:
    """Other people's versions of a method. A callback is not told who takes part, so there every class counts."""
    if instances is None:
        owners: list[Any] = list(_descendants(base))
    else:
        owners = [owner for instance in instances for owner in (instance, *type(instance).__mro__)]
    for owner in owners:
        home = owner.__module__ if isinstance(owner, type) else ""
        if owner is not base and name in vars(owner) and not home.startswith(("hf_guard.", "transformers.")):
            yield vars(owner)[name]


def _descendants(base: type) -> Iterator[type]:
    children: list[type] = type.__subclasses__(base)
    for child in children:
        yield from child.__mro__
        yield from _descendants(child)
