"""The user's own metrics, and what a model that has learned nothing would get."""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from numbers import Real
from typing import Any

import numpy as np
from torch import Tensor

from hf_guard.api import Evaluation, HostBatch, Run, is_library
from hf_guard.common.wrappers import inner_model
from hf_guard.runtime.series import Series
from hf_guard.runtime.summary import OWN_SERIES

_MOST_METRICS = 200
_BOOKKEEPING = {"step", "epoch", "total_flos", "train_loss", "num_input_tokens_seen", *OWN_SERIES}
_ENDS_OF_BOOKKEEPING = ("_runtime", "_per_second", "_time", "num_tokens")


def metrics_in(logs: Mapping[str, Any]) -> dict[str, float | None]:
    """None stands for a value that is not finite."""
    return {
        name: _finite(value)
        for name, value in logs.items()
        if isinstance(name, str) and isinstance(value, Real)
        if not (name in _BOOKKEEPING or name.endswith(_ENDS_OF_BOOKKEEPING) or name.startswith("hf_guard_"))
    }


def _finite(value: Real) -> float | None:
    with suppress(OverflowError):  # an int beyond the range of float
        return float(value) if math.isfinite(value) else None
    return None


def metric_curves(log_history: Iterable[object]) -> tuple[dict[str, float | None], dict[str, Series]]:
    """Each metric's last value and its course. Of a step that was logged again, the later value counts."""
    courses: dict[str, list[tuple[int, float | None]]] = {}
    for logs in log_history:
        if not isinstance(logs, dict) or not isinstance(step := logs.get("step"), int):  # an entry of the user's own
            continue
        for name, value in metrics_in(logs).items():
            if name in courses or len(courses) < _MOST_METRICS:
                course = courses.setdefault(name, [])
                while course and course[-1][0] >= step:
                    course.pop()
                course.append((step, value))
    last = {name: course[-1][1] for name, course in courses.items()}
    return last, {name: Series().extend(course) for name, course in courses.items()}


def classes(run: Run, batch: HostBatch) -> int:
    """Between how many classes or tokens the model's own loss has it choose. 0 where that is not known."""
    labels, model = batch.get("labels"), inner_model(run.model)
    if not isinstance(labels, Tensor) or labels.is_floating_point():
        return 0
    is_sft = type(run.args).__name__ == "SFTConfig" and getattr(run.args, "loss_type", None) != "dft"
    if run.trainer.compute_loss_func or "compute_loss" in (run.user_overrides if is_sft else run.overrides):
        return 0
    if _is_classifier(model):
        return int(model.config.num_labels)
    with suppress(AttributeError, NotImplementedError):
        if labels.ndim == 2 and is_library(type(model)) and not hasattr(model.config, "ctc_loss_reduction"):
            return int(model.get_output_embeddings().out_features)
    return 0


def accuracy(run: Run, evaluation: Evaluation) -> list[float] | None:
    """A classifier's share of right answers, and that of the commonest class. None if no predictions were kept."""
    scores, labels = evaluation.predictions, evaluation.label_ids
    scores = scores[0] if isinstance(scores, tuple) and scores else scores
    if not (isinstance(scores, np.ndarray) and isinstance(labels, np.ndarray) and labels.dtype.kind in "iu"):
        return None
    if not _is_classifier(inner_model(run.model)) or not (counted := labels >= 0).any():
        return None
    chosen = scores.argmax(-1) if scores.dtype.kind == "f" and scores.shape[:-1] == labels.shape else scores
    if chosen.shape != labels.shape or chosen.dtype.kind not in "iu":
        return None
    commonest = np.unique(labels[counted], return_counts=True)[1].max() / counted.sum()
    return [float((chosen == labels)[counted].mean()), float(commonest)]


def _is_classifier(model: Any) -> bool:
    config = getattr(model, "config", None)
    has_classes = type(model).__name__.endswith("Classification") and (getattr(config, "num_labels", 0) or 0) > 1
    return has_classes and getattr(config, "problem_type", None) in (None, "single_label_classification")
