"""What one call knows of its model's limits: from dry runs, from real steps, and from what turned out harmless."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from traceback import walk_tb
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from hf_guard.backends.choice import backend_for
from hf_guard.common.stored_rows import StoredRows
from hf_guard.limits.advice import advised, reshaped_on_the_way
from hf_guard.limits.bound import Bound, Lane
from hf_guard.limits.collation import shape_of
from hf_guard.limits.fault import Fault
from hf_guard.limits.fields import Batch, is_integer, is_label, tensors_of
from hf_guard.limits.inspector import STRUCTURE_CODES, Inspector, trainers_inspector
from hf_guard.limits.lengths import RESERVED_POSITIONS

if TYPE_CHECKING:
    from hf_guard.api import HostBatch, Run

_HARMLESS_STEPS_THAT_SHOW_A_HABIT = 8
_MOST_BOUNDS_FOR_A_FIELD = 64


class RunLimits:
    """The host batch only raises suspicions, because the user's code may still change it. `Confirmation` confirms."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.in_use = False
        """Whether batches are being held to the limits: their codes are not ignored, and nothing here has failed."""
        self._inspector: Inspector | None = None
        self._bounds: dict[str, list[Bound]] = {}
        """Limits that no dry run vouches for: those seen in real steps, and those that a field's name suggests."""
        self._learned: set[tuple[str, Lane | None, int, int]] = set()
        """The first of those as they were seen, before harmless values widened them."""
        self._classes: dict[str, set[int]] = {}
        self._fields_met: set[str] = set()
        self._widest_passed: int | None = None
        self._harmless: Counter[tuple[str, str | None]] = Counter()

    @property
    def inspector(self) -> Inspector:
        """Under a Trainer, a `forward` of the user's gets no dry run until a step has gone wrong."""
        model = self._run.model
        if self._inspector is None or self._inspector.model() is not model:
            if self._run.args is None:
                self._inspector = Inspector(model, dry_run_freely=True)
            else:
                self._inspector = trainers_inspector(model, self._has_exact_dtypes())
        return self._inspector

    def _has_exact_dtypes(self) -> bool:
        args, model = self._run.args, self._run.model
        if args is None or args.fp16 or args.bf16 or args.fp16_full_eval or args.bf16_full_eval:
            return False
        backend, autocasts = backend_for(args, model), "_original_forward" in vars(model)
        return not (autocasts or backend.shards_weights or backend.lazy or torch.is_autocast_enabled(args.device.type))

    def suspect(self, batch: HostBatch) -> None:
        """Set the batch's `suspicions`."""
        self.in_use, inspector, training = False, self._inspector, batch.split == "train"
        if inspector is None or inspector.model() is not self._run.model:
            inspector = self.inspector
        inspector.dry_run.training = training
        if faults := inspector.inspect(batch.fields):
            faults = [self._weighed(fault, training) for fault in faults]
        if not self._fields_met.issuperset(batch.fields):
            self._meet_fields(inspector, batch.fields)
        if self._bounds or self._widest_passed is not None:
            faults += self._reasons_to_watch(batch.fields)
        batch.suspicions, self.in_use = faults, True

    def _weighed(self, fault: Fault, training: bool) -> Fault:
        """A fault that crashes nothing ends a run only if it would spoil the weights."""
        is_scaled = fault.code == "batch.non-finite" and getattr(self._run.args, "fp16", False)  # the scaler skips it
        passes = fault.raises is None and self._run.config.on_bad_batch == "raise" and (is_scaled or not training)
        return replace(fault, certain=False) if passes else fault

    def faults_behind(self, error: BaseException, batch: HostBatch) -> list[Fault]:
        """What is wrong with a batch on which the model itself raised, taking nothing for familiar."""
        modules = set(map(id, self._run.model.modules()))
        in_model = any(id(frame.f_locals.get("self")) in modules for frame, _ in walk_tb(error.__traceback__))
        refuses = isinstance(error, IndexError | RuntimeError | ValueError | TypeError) and "memory" not in str(error)
        if not (in_model and refuses):
            return []
        inspector = Inspector(self._run.model, self._has_exact_dtypes(), dry_run_freely=True)
        inspector.dry_run.training = batch.training
        return [
            fault
            for fault in inspector.inspect(batch.fields)
            if fault.certain and fault.raises and not self._harmless[fault.code, fault.field]
            if self._run.config.checks(fault.code)
            if fault.code in STRUCTURE_CODES or fault.code.endswith("out-of-range") or fault.code == "batch.garbage"
        ]

    def advised(self, fault: Fault, batch: Batch, training: bool = False) -> Fault:
        """The fault with a fix that fits this run's tokenizer, model and data."""
        batch = fault.made or batch
        if training and fault.code == "batch.shape" and fault.field in (stored := self.reshaped(batch)):
            return reshaped_on_the_way(fault, stored[fault.field], self._run.collator)
        return advised(fault, batch, self._run.tokenizer, self._run.model, self._stored_classes)

    def reshaped(self, batch: Batch) -> dict[str, list[int]]:
        """The fields of a training batch that have gained or lost an axis, with the shape of a stored row."""
        stored, found = StoredRows(self._run.train_dataset), {}
        for name, tensor in ({} if stored.transformed else tensors_of(batch)).items():
            column = "label" if name == "labels" and name not in stored.columns else name
            cells = stored.values(column, stored.sample(16))
            are_numbers = cells and all(isinstance(cell, int | float | list | np.ndarray | Tensor) for cell in cells)
            if are_numbers and all(len(shape_of(cell)) + 1 != tensor.ndim for cell in cells):
                found[name] = [*shape_of(cells[0])]
        return found

    def _stored_classes(self, field: str) -> set[int]:
        if field not in self._classes:
            given = (self._run.train_dataset, self._run.eval_dataset)
            sets = [
                StoredRows(part).or_inner()
                for each in given
                for part in (each.values() if isinstance(each, dict) else [each])
            ]
            columns = (field, "label", "label_ids") if field == "labels" else (field,)
            self._classes[field] = {value for rows in sets for name in columns for value in rows.whole_numbers(name)}
        return self._classes[field]

    def learn(self, seen: Iterable[Bound], batch: Batch) -> None:
        """Take in the limits that a real step showed, where no dry run can show them."""
        inspector = self.inspector
        sizes = {size for tensor in tensors_of(batch).values() for size in tensor.shape}
        for bound in seen:
            if is_label(bound.field) or not (inspector.library_code and bound.field in inspector.dry_run.named):
                known = [each for each in self._bounds.get(bound.field, ()) if not each.presumed]
                as_seen = bound.field, bound.lane, bound.low, bound.high
                # Classes that belong to no layer of the model may be the batch's own rows or tokens.
                is_fixed = bound.source or (bound.kind == "classes" and bound.size not in sizes)
                if as_seen not in self._learned and is_fixed and len(known) < _MOST_BOUNDS_FOR_A_FIELD:
                    self._learned.add(as_seen)
                    self._bounds[bound.field] = [*known, bound]

    def unknown_ranges(self, batch: Batch) -> list[str]:
        """The integer fields of a model of the user's that have no known limit."""
        if (inspector := self.inspector).library_code:
            return []
        integers = [name for name, value in batch.items() if isinstance(value, Tensor) and is_integer(value)]
        taken = [name for name in integers if inspector.dry_run.takes(name, batch) and not name.endswith("mask")]
        return [name for name in taken if name not in self._bounds]

    def record_harmless(self, batch: HostBatch) -> None:
        """The step took the batch. What keeps being harmless is a habit of the user's code, and raises no suspicion."""
        for fault in batch.suspicions:
            self._harmless[fault.code, fault.field] += 1
            if self._harmless[fault.code, fault.field] < _HARMLESS_STEPS_THAT_SHOW_A_HABIT:
                continue
            if fault.code:
                self.inspector.admit(batch.fields, fault)
            elif fault.field:
                tensor = tensors_of(batch.fields)[fault.field]
                for bound in self._bounds.get(fault.field, ()):
                    bound.admit(bound.offenders(tensor))
        if self._widest_passed is not None:
            self._widest_passed = max(self._widest_passed, _width(batch.fields))

    def _meet_fields(self, inspector: Inspector, batch: Batch) -> None:
        conventions = inspector.conventions
        for name in batch.keys() - self._fields_met:
            # Preference trainers have `chosen_input_ids` and the like, which reach the table under another name.
            like = "input_ids" if name.endswith("_input_ids") and not name.startswith("decoder") else name
            if (like != name or not inspector.library_code) and (bound := conventions.bound(like)):
                self._bounds.setdefault(name, [replace(bound, field=name)])
        if not inspector.library_code and self._widest_passed is None and (lengths := conventions.lengths()):
            self._widest_passed = min(lengths) - RESERVED_POSITIONS
        self._fields_met.update(batch)

    def _reasons_to_watch(self, batch: Batch) -> list[Fault]:
        """Faults with no code, which are never reported themselves."""
        reasons = [
            Fault("", name, "", "", certain=False)
            for name, tensor in tensors_of(batch).items()
            if name in self._bounds and is_integer(tensor) and tensor.numel()
            if not all(bound.holds(tensor.long().numpy()) for bound in self._bounds[name])
        ]
        if self._widest_passed is not None and _width(batch) > self._widest_passed:
            reasons.append(Fault("", None, "", "", certain=False))
        return reasons


def _width(batch: Batch) -> int:
    ids = batch.get("input_ids")
    return ids.shape[-1] if isinstance(ids, Tensor) and ids.ndim else 0
