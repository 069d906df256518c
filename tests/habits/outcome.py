"""Everything that a run leaves behind, as plain values that can be compared."""

import hashlib
import random
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch

from tests.testbed import uses_cuda

_TIMINGS = re.compile(r"runtime|per_second|_time\b|_mem_")


def plain(value):
    """A copy of `value` that equals another only if both agree bit for bit, timings aside."""
    if isinstance(value, str | int | None):
        return value
    if isinstance(value, torch.Tensor):
        dense = value.detach().cpu().to_dense().flatten().contiguous()
        content = hashlib.sha1(dense.view(torch.uint8).numpy().tobytes()).hexdigest() if dense.numel() else ""
        return f"{type(value).__name__} {value.dtype} {tuple(value.shape)} {content}"
    if isinstance(value, np.ndarray):
        return f"ndarray {value.dtype} {value.shape} {hashlib.sha1(value.tobytes()).hexdigest()}"
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items() if not _TIMINGS.search(str(key))}
    if isinstance(value, list | tuple):
        return {str(index): plain(item) for index, item in enumerate(value)}
    return repr(value) if isinstance(value, float | np.number) else type(value).__name__


def differences(stock, guarded, path=""):
    if isinstance(stock, dict) and isinstance(guarded, dict):
        for key in {**stock, **guarded}:
            yield from differences(stock.get(key, "absent"), guarded.get(key, "absent"), f"{path}/{key}")
    elif stock != guarded:
        yield f"{path}: {str(stock)[:150]} became {str(guarded)[:150]}"


def _attachments(thing):
    """The type of `thing` and of each attribute, with a count for hooks: a patch or a hook shows as a change."""
    attributes = getattr(thing, "__dict__", {})
    hooks = {name: len(value) for name, value in attributes.items() if "hook" in name and isinstance(value, dict)}
    return {"type": type(thing).__name__, **{name: type(value).__name__ for name, value in attributes.items()}, **hooks}


def _layers(thing, inner):
    while thing is not None:
        yield _attachments(thing)
        thing = getattr(thing, "__dict__", {}).get(inner)


def of_model(model):
    return {
        "weights": model.state_dict(),
        "modules": {name: {**_attachments(part), "training": part.training} for name, part in model.named_modules()},
        "parameters": {
            name: {
                **_attachments(weight),
                "gradient": weight.grad,
                "trains": weight.requires_grad,
                "hooks": len(weight._backward_hooks or ()) + len(weight._post_accumulate_grad_hooks or ()),
            }
            for name, weight in model.named_parameters()
        },
    }


def of_trainer(trainer):
    loaders = (trainer.callback_handler.train_dataloader, trainer.callback_handler.eval_dataloader)
    return {
        "model": None if trainer.model is None else of_model(trainer.model),
        "logs": trainer.state.log_history,
        "progress": [trainer.state.global_step, trainer.state.epoch, trainer.state.num_input_tokens_seen],
        "optimizer": list(_layers(trainer.optimizer, "optimizer")),
        "optimizer state": list(getattr(trainer.optimizer, "state", {}).values()),
        "scheduler": _attachments(trainer.lr_scheduler),
        "loaders": [list(_layers(loader, "base_dataloader")) for loader in loaders],
        "accelerator": _attachments(trainer.accelerator),
        "checkpoints": sorted(folder.name for folder in Path(trainer.args.output_dir).glob("checkpoint-*")),
    }


def of_process():
    modules, optimizers = torch.nn.modules.module, torch.optim.Optimizer.step.__globals__
    return {
        "random state": [torch.get_rng_state(), np.random.get_state(), hash(random.getstate()[1])],
        "random state of the GPU": torch.cuda.get_rng_state() if uses_cuda() else None,
        "global hooks": {
            name: len(hooks) for name, hooks in {**vars(modules), **optimizers}.items() if _is_global_hooks(name, hooks)
        },
        "torch modes": [torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()],
        "gradient modes": [torch.is_grad_enabled(), torch.is_anomaly_enabled()],
    }


def _is_global_hooks(name, value):
    return name.startswith("_global_") and isinstance(value, dict)
