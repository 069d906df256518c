"""What goes wrong only on an XLA device."""

from collections.abc import Callable
from typing import Any

from hf_guard.findings import Finding
from hf_guard.mesh.optimizer import unfuse
from hf_guard.trainer.part import Part


class PlainOptimizer(Part):
    codes = ("mesh.fused-optimizer",)

    def around_create_optimizer(self, proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        optimizer = proceed(*args, **kwargs)
        self._unfuse(self.run.trainer.optimizer)
        return optimizer

    def on_train_begin(self) -> None:
        # Also under GuardMixin: a checkpoint's optimizer state brings its own `fused`.
        self._unfuse(self.run.optimizer)

    def _unfuse(self, optimizer: Any) -> None:
        if self.run.args.device.type == "xla" and unfuse(optimizer) and self.run.ranks.rank == 0:
            self.run.report(
                Finding(
                    self.codes[0],
                    "repaired",
                    "The optimizer is fused, and XLA has no kernel for that. Its plain twin is used.",
                    "Set optim='adamw_torch' (the default is adamw_torch_fused), or build it without fused=True.",
                    field="optim",
                )
            )
