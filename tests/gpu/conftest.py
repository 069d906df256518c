"""What only a GPU shows. These need only torch, transformers, accelerate, peft and pytest.

Most also run with the CPU in the GPU's place, which shows that their own logic is right.
"""

import pytest
import torch

from hf_guard.backends import base
from tests.testbed.ranks import make_cuda_repeatable


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    # Fused AdamW takes a flag on the CPU too, so there a step goes the way that it goes on a GPU.
    monkeypatch.setattr(base, "QUEUEING_DEVICES", (request.param,))
    if request.param == "cuda":
        make_cuda_repeatable()
    yield request.param
    torch.use_deterministic_algorithms(False)
