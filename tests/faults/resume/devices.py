"""Tensors and remembered devices that `model.to()` leaves behind."""

from types import SimpleNamespace

import torch
from torch import nn

from tests.faults.case import fault, healthy
from tests.testbed import VOCAB, device

NO_CUDA = "not compiled with CUDA|NVIDIA driver|CUDA GPUs|same device"
NOT_XLA = "XLA tensor"
PLAIN_ADAM = {"optim": "adamw_torch", "max_steps": 2}


class Masker(nn.Module):
    """Makes a mask on the device that its options remember, and projects with a tensor in a plain attribute."""

    def __init__(self, remembered=None, projection=False):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(VOCAB, 8), nn.Linear(8, 3)
        self.options = SimpleNamespace(device=remembered)
        self.extras = {"projection": [torch.eye(8)]} if projection else {}

    def forward(self, input_ids, labels):
        hidden = self.embedding(input_ids).mean(1)
        mask = torch.zeros(hidden.shape, dtype=torch.bool, device=self.options.device or hidden.device)
        hidden = hidden.masked_fill(mask, 0)
        if self.extras:
            hidden = torch.cat([hidden, self.extras["projection"][0]])[: len(hidden)]
        return {"loss": nn.functional.cross_entropy(self.head(hidden), labels)}


@fault("resume.stale-device", stock_error=NO_CUDA)
def options_remember_a_gpu(scene):
    return scene.trainer(Masker("cuda:0")).train().global_step == 8


@fault("resume.stale-device", stock_error=NOT_XLA, xla=True)
def options_remember_the_cpu_on_xla(scene):
    return scene.trainer(Masker("cpu"), args=PLAIN_ADAM).train().global_step == 2


@fault("resume.stray-tensor", stock_error=NOT_XLA, xla=True)
def tensor_in_a_container_stays_on_the_cpu(scene):
    return scene.trainer(Masker(projection=True), args=PLAIN_ADAM).train().global_step == 2


@fault("resume.mixed-devices", stock_error=NO_CUDA)
def exempt_attribute_remembers_a_gpu(scene, fix):
    model = Masker(None if fix.says("on the device of the input") else "cuda:0")
    model.rehome_exempt = ("options",)
    return scene.ends_as(scene.trainer(model), Masker())


@healthy()
def remembered_devices_that_are_right_or_mean_something_else(scene):
    model = Masker(device(), projection=True)
    model.options.offload_device, model.options.backend, model.options.device_type = "cuda:1", "cuda", "cuda"
    scene.trainer(model).train()
    return model.options.offload_device == "cuda:1"
