"""Checks batches against one model: a cheap verdict for each tensor, and an explanation only where that fails."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from hf_guard.batch.conventions import STANDARD_FIELDS, Conventions
from hf_guard.batch.fault import Fault
from hf_guard.batch.fields import Batch, is_integer, is_label, map_tensors, tensors_of
from hf_guard.batch.floats import Floats, surely_finite
from hf_guard.batch.layouts import Layouts, broadcast_fault, looks_wrong, short_mask, suspects
from hf_guard.batch.lengths import Lengths
from hf_guard.batch.limits import Limits
from hf_guard.batch.masks import MASKS, mask_faults, mask_is_plain
from hf_guard.batch.placeholders import Placeholders
from hf_guard.batch.rehearsal import Outcome, Rehearsal
from hf_guard.batch.stand_in import is_library_code
from hf_guard.batch.watch import Watch

_MOST_LAYOUTS = 2048
_MOST_SUSPECTS_TRIED = 16
_TOKENS_REHEARSED = 128


class Inspector:
    """Works on a model on any device, `meta` included, and never calls or changes it. Batches are on the host.

    `exact_dtypes` says that no autocast is on, so that half and single precision must not be mixed. `rehearse_freely`
    allows running the stand-in of a user's own `forward` on batches that do not look wrong.
    """

    def __init__(self, model: nn.Module, exact_dtypes: bool = False, rehearse_freely: bool = False) -> None:
        self._model = model
        self.library_code = is_library_code(model)
        self._free = self.library_code or rehearse_freely
        self.conventions = Conventions(model, self.library_code)
        self.rehearse = Rehearsal(model, exact_dtypes)
        self.limits = Limits(self.conventions, self.rehearse)
        self.lengths = Lengths(self.conventions, self.rehearse, self._free)
        self._placeholders = Placeholders(self.conventions)
        self._floats = Floats(self.rehearse)
        self._layouts = Layouts()
        self._accepted: set[tuple[Any, ...]] = set()
        self.unchecked: list[str] = []

    def inspect(self, batch: Batch) -> list[Fault]:
        tensors = tensors_of(batch)
        faults: list[Fault] = []
        layout = tuple([(name, tensor.dtype, tensor.shape) for name, tensor in tensors.items()])
        if layout not in self._accepted or (self._placeholders.ids and not self._placeholders.is_familiar(batch)):
            batch = self._check_layout(batch, layout, faults)
            tensors = tensors_of(batch)
        for name, tensor in tensors.items():
            if not self._surely_sound(name, tensor):
                faults += self._examine(batch, name, tensor)
        return faults

    def inspect_after_error(self, batch: Batch) -> list[Fault]:
        """Look again, taking nothing for familiar, at a batch on which the real model raised."""
        self._layouts, self._accepted, self._free = Layouts(), set(), True
        return [fault for fault in self.inspect(batch) if fault.certain]

    def watch(self, batch: Batch) -> tuple[dict[str, Any], Watch]:
        """The batch with the fields whose end is not known yet made to report it during the real forward pass."""
        watch = Watch(self._model)

        def followed(name: str, tensor: Tensor) -> Tensor:
            known = self.library_code and not is_label(name) and self.rehearse.takes(name, batch)
            return tensor if known else watch.follow(name, tensor)

        return map_tensors(batch, followed), watch

    def learn_from(self, watch: Watch, batch: Batch) -> list[Fault]:
        if (tracer := watch.end()) is None:
            return []
        self.limits.learn(tracer.bounds, batch)
        tensors = tensors_of(batch)
        lost = [name for name in sorted(watch.fields) if is_integer(tensors[name]) and "[" not in name]
        lost = [name for name in lost if all(bound.kind == "plausible" for bound in self.limits.bounds(name))]
        if lost := [name for name in lost if name in self.rehearse.withheld or self._is_users_own(name, batch)]:
            self.cannot_check(f"the range of {', '.join(lost)} (no table or loss was seen to take it)")
        return [broadcast_fault(name, *shapes) for name, shapes in tracer.broadcasts.items()]

    def withhold(self, fields: Iterable[str]) -> None:
        """These fields do not reach `forward` as they are, so the model's limits say nothing about them."""
        for field in fields:
            self.rehearse.withheld.add(field)
            self.limits.forget(field)
        self._layouts, self._accepted = Layouts(), set()

    def cannot_check(self, what: str) -> None:
        if what not in self.unchecked:
            self.unchecked.append(what)

    def _is_users_own(self, name: str, batch: Batch) -> bool:
        return not self.library_code and name not in STANDARD_FIELDS and self.rehearse.takes(name, batch)

    def _surely_sound(self, name: str, tensor: Tensor) -> bool:
        dtype = tensor.dtype
        if dtype.is_complex or tensor.layout is not torch.strided or not tensor.numel():
            return True
        if floating := dtype.is_floating_point:
            if name not in self._floats.exempt and not surely_finite(tensor):
                return False
        elif name in MASKS:
            return mask_is_plain(tensor.numpy())
        if not (bounds := self.limits.bounds(name, floating)) or dtype is torch.bool:
            return True
        values = (tensor.detach().float() if floating else tensor).numpy()
        for bound in bounds:
            if not bound.holds(values):
                return False
        return True

    def _examine(self, batch: Batch, name: str, tensor: Tensor) -> list[Fault]:
        if tensor.is_floating_point():
            if name not in self._floats.exempt and (fault := self._floats.fault(batch, name, tensor)):
                return [fault]
        elif name in MASKS:
            return mask_faults(batch, name, tensor, self.conventions.backbone is not None)
        elif not self.library_code and any(bound.presumed for bound in self.limits.bounds(name)):
            self._learn(self.rehearse(batch), batch)
        return [fault] if (fault := self.limits.judge(batch, name, tensor)) else []

    def _check_layout(self, batch: Batch, layout: tuple[Any, ...], faults: list[Fault]) -> Batch:
        """Add the faults of length, shape and dtype, and return the batch without them."""
        reusable = True
        for name, value in batch.items():
            if self._is_sequence(name, value) and value.shape[-1] > self.lengths.surely_fit:
                reusable = False  # the verdict may depend on the padding
                if fault := self.lengths.check(batch, name):
                    faults.append(fault)
                    batch = fault.mend(batch) if fault.mend else batch
        if not (self._layouts.is_familiar(batch) and self._placeholders.is_familiar(batch)):
            found = self._rehearse_layout(batch) if self._free or looks_wrong(batch) else []
            faults += found
            if certain := [fault for fault in found if fault.certain]:
                return certain[0].mend(batch) if certain[0].mend else batch
            self._layouts.accept(batch)
            self._placeholders.accept(batch)
            if self._placeholders.irregular:
                self.cannot_check("placeholders against features (their ratio differs from batch to batch)")
        if reusable:
            if len(self._accepted) >= _MOST_LAYOUTS:
                self._accepted.clear()
            self._accepted.add(layout)
        return batch

    def _is_sequence(self, name: str, value: Any) -> bool:
        if not isinstance(value, Tensor) or value.ndim < 2 or not value.numel() or not is_integer(value):
            return False
        if self.conventions.backbone is None:
            return value.ndim == 2 and not is_label(name) and not name.endswith("mask")
        return name in ("input_ids", "decoder_input_ids") or (name == "labels" and self.conventions.encoder_decoder)

    def _rehearse_layout(self, batch: Batch) -> list[Fault]:
        if self.library_code and self.rehearse.takes("attention_mask", batch) and (fault := short_mask(batch)):
            if self.rehearse.possible:
                return [fault]
        new = self._layouts.is_new_kind(batch)
        outcome = self.rehearse(short) if new and (short := _shortened(batch)) else None
        if outcome is None or not outcome.passed:
            outcome = self.rehearse(batch, () if self._placeholders.ids and not new else (0, 1))
        if new:
            self._learn(outcome, batch)
        if outcome.passed:
            return [broadcast_fault(name, *shapes) for name, shapes in outcome.broadcasts.items()]
        if outcome.failed and outcome.error:
            if fault := self._placeholders.fault(batch, outcome.error):
                return [fault]
            harmless = self.limits.harmless(batch)
            if _differs(harmless, batch) and (control := self.rehearse(harmless)).passed:
                self._learn(control, harmless)
                return []  # the model tests values itself; their own check names them
            head = self.conventions.bound("labels")
            taken = {name: value for name, value in batch.items() if self.rehearse.takes(name, batch)}
            for _, suspect in zip(
                range(_MOST_SUSPECTS_TRIED), suspects(taken, head.size if head else None), strict=False
            ):
                if suspect.mend and (control := self.rehearse(suspect.mend(harmless))).passed:
                    self._learn(control, batch)
                    return [suspect]
        if new and self.rehearse.possible:
            why = str(outcome.error).partition("\n")[0][:120]
            self.cannot_check(f"shapes, dtypes and inputs with unusual names (a weightless copy of the model: {why})")
        return []

    def _learn(self, outcome: Outcome, batch: Batch) -> None:
        taken = [name for name in tensors_of(batch) if self.rehearse.takes(name, batch)] if outcome.passed else []
        # A batch in which every label is ignored, or every id a placeholder, may never reach the limit.
        self.limits.learn(outcome.bounds, batch, [name for name in taken if name not in ("input_ids", "labels")])


def _shortened(batch: Batch) -> dict[str, Any] | None:
    """A long batch of text alone, cut short: that shows the same limits sooner."""
    shapes = {tensor.shape[1:] for tensor in tensors_of(batch).values() if tensor.ndim > 1}
    if len(shapes) != 1 or len(shape := shapes.pop()) != 1 or shape[0] <= _TOKENS_REHEARSED or "input_ids" not in batch:
        return None
    return map_tensors(batch, lambda _, tensor: tensor[:, :_TOKENS_REHEARSED] if tensor.ndim == 2 else tensor)


def _differs(one: Batch, other: Batch) -> bool:
    theirs = tensors_of(other)
    return any(is_integer(each) and not each.equal(theirs[name]) for name, each in tensors_of(one).items())
