"""Whether the model takes a batch's lengths, shapes and dtypes. The first batch of a kind also shows its limits."""

from dataclasses import replace
from itertools import chain, islice
from typing import Any

from torch import Tensor

from hf_guard.findings.text import first_line
from hf_guard.limits.conventions import Conventions
from hf_guard.limits.dry_run import DryRun, Outcome
from hf_guard.limits.fault import Fault, kind_of
from hf_guard.limits.fields import Batch, is_integer, is_label, map_tensors, tensors_of, top_level
from hf_guard.limits.layouts import KnownLayouts
from hf_guard.limits.lengths import Lengths
from hf_guard.limits.limits import Limits
from hf_guard.limits.media import Media
from hf_guard.limits.suspects import broadcast_fault, looks_wrong, short_mask, size_suspects, suspects

_MOST_LAYOUTS = 2048
_MOST_SUSPECTS_TRIED = 20
_TOKENS_IN_A_DRY_RUN = 128
_IRREGULAR = "placeholders against features (their ratio differs from batch to batch)"


class Structure:
    def __init__(self, conventions: Conventions, dry_run: DryRun, limits: Limits, freely: bool) -> None:
        """`freely`: a batch may get a dry run because it is new, and not only because it looks wrong."""
        self._conventions, self._dry_run, self._limits, self._freely = conventions, dry_run, limits, freely
        self.lengths = Lengths(conventions, dry_run, freely)
        self._media = Media(conventions)
        self._layouts = KnownLayouts()
        self.accepted: dict[tuple[Any, ...], list[str]] = {}
        """Layouts that the model takes, each with its fields that are so wide that their padding may decide."""
        self.unchecked: list[str] = []
        self.judges = True
        """False once batches are known to be reshaped on their way to the model."""

    def check(self, batch: Batch, layout: tuple[Any, ...], faults: list[Fault]) -> Batch:
        """Add to `faults`, and return the batch without them."""
        wide = self.accepted.get(layout)
        if wide is not None and all(self.lengths.is_clear(batch, name) for name in wide):
            return batch
        if not self.judges or not top_level(batch):
            return batch
        reusable, wide = not self._media.depends_on_values(batch), []
        for name, value in batch.items():
            if self._is_sequence(name, value) and value.shape[-1] > self.lengths.surely_fit:
                if fault := self.lengths.check(batch, name):
                    reusable = False
                    faults.append(fault)
                    batch = fault.mend(batch) if fault.mend else batch
                elif value.shape[-1] > self.lengths.surely_fit:  # the check may have raised it
                    wide.append(name)
        if not (self._layouts.is_familiar(batch) and self._media.is_familiar(batch)):
            found = self._ask_model(batch) if self._freely or looks_wrong(batch) else []
            faults += found
            if certain := next((fault for fault in found if fault.certain), None):
                return certain.mend(batch) if certain.mend else batch
            self._layouts.accept(batch)
            self._media.accept(batch)
            if self._media.irregular and self._freely and _IRREGULAR not in self.unchecked:
                self.unchecked.append(_IRREGULAR)
        if reusable:
            if len(self.accepted) >= _MOST_LAYOUTS:
                self.accepted.clear()
            self.accepted[layout] = wide
        return batch

    def _is_sequence(self, name: str, value: Any) -> bool:
        if not isinstance(value, Tensor) or value.ndim < 2 or not value.numel() or not is_integer(value):
            return False
        if self._conventions.backbone is None:
            return value.ndim == 2 and not is_label(name) and not name.endswith("mask")
        return name in ("input_ids", "decoder_input_ids") or (
            name == "labels" and self._conventions.labels_feed_decoder
        )

    def _ask_model(self, batch: Batch) -> list[Fault]:
        dry_run = self._dry_run
        new = self._layouts.is_new_kind(batch)
        outcome = dry_run(short) if new and (short := _shortened(batch)) else None
        if outcome is None or not outcome.passed:
            outcome = dry_run(batch, () if self._media.depends_on_values(batch) else (0, 1))
        if new:
            self._limits.learn(outcome, batch)
        if outcome.passed:
            self._layouts.taken(batch)
            hidden = short_mask(batch) if dry_run.takes("attention_mask", batch) else []
            return hidden + [broadcast_fault(name, *shapes) for name, shapes in outcome.broadcasts.items()]
        if outcome.failed and (faults := self._diagnose(batch, outcome)) is not None:
            return [replace(fault, raises=kind_of(outcome.error)) for fault in faults]
        if new and dry_run.allowed and set(self.unchecked) <= {_IRREGULAR}:
            why = first_line(outcome.error, 120)
            self.unchecked.append(f"shapes, dtypes and unusual inputs (a dry run of the model failed: {why})")
        return []

    def _diagnose(self, batch: Batch, outcome: Outcome) -> list[Fault] | None:
        """Why the model refuses the batch. None if nothing shows that the batch is to blame."""
        dry_run, limits = self._dry_run, self._limits
        complaint = first_line(outcome.error)
        harmless = limits.harmless(batch)
        if _differs(harmless, batch) and (control := dry_run(harmless)).passed:
            limits.learn(control, harmless)
            return []  # the model tests values itself, and their own check names them
        known_good = self._layouts.last_taken(batch)
        if fault := self._media.fault(batch, complaint, others_passed=known_good is not None):
            return [fault]
        head = self._conventions.bound("labels")
        taken = {name: value for name, value in batch.items() if dry_run.takes(name, batch)}
        if not top_level(taken):
            return None
        candidates = chain(
            suspects(taken, head.size if head else None, self._conventions.is_causal_lm),
            size_suspects(taken, known_good, complaint),
        )
        for suspect in islice(candidates, _MOST_SUSPECTS_TRIED):
            if suspect.mend and (control := dry_run(suspect.mend(harmless))).passed:
                if known_good is None:
                    limits.learn(control, batch)
                return [suspect]
        return None


def _shortened(batch: Batch) -> dict[str, Any] | None:
    """A long batch of text alone, cut short: that shows the same limits sooner."""
    ids = batch.get("input_ids")
    if not isinstance(ids, Tensor) or ids.ndim != 2 or ids.shape[1] <= _TOKENS_IN_A_DRY_RUN:
        return None
    if any(tensor.ndim > 1 and tensor.shape != ids.shape for tensor in tensors_of(batch).values()):
        return None
    return map_tensors(batch, lambda _, tensor: tensor[:, :_TOKENS_IN_A_DRY_RUN] if tensor.ndim == 2 else tensor)


def _differs(one: Batch, other: Batch) -> bool:
    theirs = tensors_of(other)
    return any(is_integer(each) and not each.equal(theirs[name]) for name, each in tensors_of(one).items())
