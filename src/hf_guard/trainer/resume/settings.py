"""The settings that decide the rest of a run, as the manifest stores them."""

import json
from contextlib import suppress
from typing import Any

from hf_guard.common.tensors import dtype_name
from hf_guard.trainer.run import Run

OVERRIDDEN_BY_CHECKPOINT = ("learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon")

_ARGUMENTS = (
    *OVERRIDDEN_BY_CHECKPOINT,
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "world_size",
    "seed",
    "data_seed",
    "dataloader_drop_last",
    "group_by_length",
    "train_sampling_strategy",
    "lr_scheduler_type",
    "optim",
    "max_grad_norm",
    "label_smoothing_factor",
    "fp16",
    "bf16",
)
_SCHEDULES_WITHOUT_AN_END = ("constant", "constant_with_warmup", "inverse_sqrt", "reduce_lr_on_plateau")


def current_settings(run: Run) -> dict[str, Any]:
    args = run.args
    settings = {name: getattr(args, name) for name in _ARGUMENTS if hasattr(args, name)}
    settings["warmup_steps"] = args.get_warmup_steps(run.state.max_steps)
    settings["lr_scheduler_kwargs"] = args.lr_scheduler_kwargs or {}
    if args.lr_scheduler_type not in _SCHEDULES_WITHOUT_AN_END:
        settings["max_steps"] = run.state.max_steps
    if args.auto_find_batch_size:
        del settings["per_device_train_batch_size"]
    settings["dtype"] = "+".join(sorted({dtype_name(parameter.dtype) for parameter in run.model.parameters()}))
    with suppress(TypeError, AttributeError):
        settings["dataset_size"] = len(run.train_dataloader.dataset)
    plain: dict[str, Any] = json.loads(json.dumps(settings, default=lambda value: type(value).__name__))
    return plain


def settings_in_trainer_state(state: dict[str, Any], run: Run) -> dict[str, Any]:
    """The little that a stock checkpoint tells without being unpickled."""
    settings = {"max_steps": state.get("max_steps")}
    if batch_size := state.get("train_batch_size"):
        settings["per_device_train_batch_size"] = batch_size // max(run.args.n_gpu, 1)
    return {name: value for name, value in settings.items() if value}
