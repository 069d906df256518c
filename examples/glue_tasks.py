"""The nine GLUE tasks: their columns, labels and metrics."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.stats import pearsonr, spearmanr
from sklearn.metrics import accuracy_score, f1_score, matthews_corrcoef, mean_squared_error

_METRICS: dict[str, Callable[[Any, Any], Any]] = {
    "accuracy": accuracy_score,
    "f1": f1_score,
    "matthews_correlation": matthews_corrcoef,
    "mse": mean_squared_error,
    "pearson": lambda truth, guess: pearsonr(truth, guess)[0],
    "spearmanr": lambda truth, guess: spearmanr(truth, guess)[0],
}


@dataclass(frozen=True)
class Task:
    texts: tuple[str, ...]
    """The text columns, as the Hub names them."""
    labels: tuple[str, ...]
    """Empty for a regression."""
    metrics: tuple[str, ...] = ("accuracy",)
    original: tuple[str, ...] = ()
    """The text columns and the label's in GLUE's own files, where those differ."""
    headless: tuple[str, ...] = ()
    """All columns of a file without a header."""
    variants: tuple[str, ...] = ("",)
    """What ends the names of the evaluation and test sets."""

    def predictions(self, outputs: Any) -> np.ndarray:
        logits = outputs[0] if isinstance(outputs, tuple) else outputs
        return logits.argmax(-1) if self.labels else logits.reshape(-1)

    def score(self, evaluated: Any) -> dict[str, float]:
        guesses = self.predictions(evaluated.predictions)
        scores = {name: float(_METRICS[name](evaluated.label_ids, guesses)) for name in self.metrics}
        if len(scores) > 1 and "mse" not in scores:
            scores["combined_score"] = sum(scores.values()) / len(scores)
        return scores


_PAIR = ("sentence1", "sentence2")
_ENTAILS = ("entailment", "not_entailment")

TASKS = {
    "cola": Task(
        ("sentence",),
        ("unacceptable", "acceptable"),
        ("matthews_correlation",),
        headless=("source", "label", "mark", "sentence"),
    ),
    "mnli": Task(
        ("premise", "hypothesis"),
        ("entailment", "neutral", "contradiction"),
        original=(*_PAIR, "gold_label"),
        variants=("_matched", "_mismatched"),
    ),
    "mrpc": Task(_PAIR, ("not_equivalent", "equivalent"), ("accuracy", "f1"), ("#1 String", "#2 String", "Quality")),
    "qnli": Task(("question", "sentence"), _ENTAILS),
    "qqp": Task(
        ("question1", "question2"),
        ("not_duplicate", "duplicate"),
        ("accuracy", "f1"),
        ("question1", "question2", "is_duplicate"),
    ),
    "rte": Task(_PAIR, _ENTAILS),
    "sst2": Task(("sentence",), ("negative", "positive")),
    "stsb": Task(_PAIR, (), ("pearson", "spearmanr"), (*_PAIR, "score")),
    "wnli": Task(_PAIR, ("not_entailment", "entailment")),
}
