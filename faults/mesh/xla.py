"""Faults that only an XLA device has."""

from faults.case import fault
from faults.mesh.models import Probe, probe_rows
from testbed import same_weights

PLAIN = {"optim": "adamw_torch"}


@fault("mesh.fused-optimizer", stock_error="fused", xla=True)
def the_default_optimizer_on_xla(scene):
    trainer = scene.trainer(Probe(), probe_rows(), args={"optim": "adamw_torch_fused"})
    trainer.train()
    reference = scene.reference(Probe(), probe_rows(), args=PLAIN)
    reference.train()
    return same_weights(trainer.model, reference.model)
