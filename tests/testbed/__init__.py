"""Tiny real models, data and Trainers, shared by the tests, the fault catalogue and the benchmarks."""

from tests.testbed.models import VOCAB, class_rows, lm_rows, same_weights, tiny_bert, tiny_gpt2, weights
from tests.testbed.ranks import run_on_ranks, uses_cuda
from tests.testbed.trainers import ENTRIES, codes, device, findings, make_args, make_trainer, uses_xla

__all__ = [
    "ENTRIES",
    "VOCAB",
    "class_rows",
    "codes",
    "device",
    "findings",
    "lm_rows",
    "make_args",
    "make_trainer",
    "run_on_ranks",
    "same_weights",
    "tiny_bert",
    "tiny_gpt2",
    "uses_cuda",
    "uses_xla",
    "weights",
]
