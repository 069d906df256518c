"""What a batch or a loss lacks: the model's input, its labels, the shift of a causal model's targets."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import find_labels

from hf_guard.common.tensors import IGNORE_INDEX
from hf_guard.common.wrappers import inner_model
from hf_guard.findings import Finding, GuardError, describe, listing
from hf_guard.trainer.batch.tracking import RowTracking
from hf_guard.trainer.part import Forward, Part


class _Omission(Part):
    @property
    def _batch(self) -> Any:
        tracking = self.run.parts.find(RowTracking)
        return tracking.current.batch if tracking and tracking.current else None

    def _dropped(self, kept: Iterable[str]) -> str | None:
        dataset = getattr(self.run.trainer, "train_dataset", None)
        first = dataset[0] if type(dataset) is list and dataset and isinstance(dataset[0], dict) else ()
        dropped = [name for name in getattr(dataset, "column_names", None) or first if name not in {*kept, "label"}]
        if dropped and self.run.in_step and self.run.args.remove_unused_columns:
            return f"Trainer dropped {listing(dropped)}, for which the model's forward has no argument."
        return None


class MissingInput(_Omission):
    codes = ("batch.missing-column",)

    def explain(self, error: BaseException) -> GuardError | None:
        batch, main = self._batch, getattr(inner_model(self.run.model), "main_input_name", None)
        if batch is None or not isinstance(main, str) or main in batch or main not in str(error):
            return None
        message = describe(
            f"The batch has no {main}: it has {listing(batch) or 'nothing'}.", cause=self._dropped(batch)
        )
        fix = f"Tokenize the data, or rename the column that holds the model's input to {main}."
        return GuardError([Finding(self.codes[0], "raised", message, fix, field=main)])


class NoLoss(_Omission):
    codes = ("batch.no-loss",)

    def explain(self, error: BaseException) -> GuardError | None:
        if "did not return a loss" not in str(error) or (batch := self._batch) is None:
            return None
        kind = type(inner_model(self.run.model))
        takes = find_labels(kind)
        if not takes:
            message = f"{kind.__name__} gives no loss, and its forward takes no labels."
            fix = "Load the model with a head, such as AutoModelForSequenceClassification, or pass compute_loss_func."
        elif lacking := [name for name in takes if name not in batch]:
            headline = f"{kind.__name__} gives no loss, because the batch has no {lacking[0]}: it has {listing(batch)}."
            message = describe(headline, cause=self._dropped(batch))
            fix = f"Name the column of targets {lacking[0]}, or use a collator that makes it."
        else:
            return None
        return GuardError([Finding(self.codes[0], "raised", message, fix, field=takes[0] if takes else None)])


class NeverShifted(_Omission):
    """Trainer's label smoothing shifts the labels only for the class names in transformers' own causal list."""

    codes = ("batch.never-shifted",)

    def on_train_begin(self) -> None:
        run, model = self.run, inner_model(self.run.model)
        causal = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
        descends = any(kind.__name__ in causal for kind in type(model).__mro__)
        unlisted = type(model).__name__ not in causal and (descends or type(model).__name__.endswith("ForCausalLM"))
        own_loss = getattr(run.trainer, "compute_loss_func", None)
        if not (run.args.label_smoothing_factor > 0 and unlisted and not own_loss):
            self.rest()

    def after_forward(self, call: Forward) -> None:
        if not self.run.in_step:
            return
        self.rest()
        batch = self._batch or {}
        ids, labels = batch.get("input_ids"), batch.get("labels")
        if "labels" in call.kwargs or not (isinstance(ids, Tensor) and isinstance(labels, Tensor)):
            return
        if ids.shape == labels.shape and ((labels == ids) | (labels == IGNORE_INDEX)).all():
            name = type(inner_model(self.run.model)).__name__
            message = describe(
                "The labels equal input_ids and are never shifted, so the model learns to copy its input.",
                cause=f"With label smoothing Trainer computes the loss, and it does not know {name} as a causal model.",
            )
            fix = "Set label_smoothing_factor=0, or shift the labels by one token in the collator."
            self.run.report_once(Finding(self.codes[0], "warned", message, fix, field="labels"))
