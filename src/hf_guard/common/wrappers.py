"""The model and the optimizer inside what libraries wrap them in."""

from typing import Any

from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor, nn

CHECKPOINTING_SWITCHES = ("gradient_checkpointing", "activation_checkpointing")


def inner_model(model: Any) -> Any:
    """The model inside PEFT's, torch.compile's and the parallel wrappers."""
    while True:
        if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            model = model.module
        elif "_orig_mod" in model._modules:
            model = model._orig_mod
        elif "_fsdp_wrapped_module" in model._modules:
            model = model._fsdp_wrapped_module
        elif any(kind.__module__.startswith("peft") and "get_base_model" in vars(kind) for kind in type(model).__mro__):
            model = model.get_base_model()
        else:
            return model


def inner_optimizer(optimizer: Any) -> Any:
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return optimizer


def buffer_of(module: nn.Module, name: str) -> Tensor | None:
    """The table of a scripted module has no `get`."""
    return module._buffers[name] if name in module._buffers else None  # noqa: SIM401


def has_shards(model: nn.Module) -> bool:
    """Whether its weights are distributed tensors, as under FSDP2. FSDP1 and DeepSpeed shard in their own ways."""
    return any(hasattr(parameter, "to_local") for parameter in model.parameters())


def is_replica(module: nn.Module) -> bool:
    return vars(module).get("_is_replica", False)


def recomputes_activations(model: nn.Module) -> bool:
    return any(vars(module).get(name) is True for module in model.modules() for name in CHECKPOINTING_SWITCHES)


def is_compiled(model: nn.Module) -> bool:
    """Whether `torch.compile` has the model, or a part of it."""
    return any(
        "_orig_mod" in module._modules
        or getattr(module, "_compiled_call_impl", None)
        or hasattr(vars(module).get("forward"), "_torchdynamo_orig_callable")
        for module in model.modules()
    )
