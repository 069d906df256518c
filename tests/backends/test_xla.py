"""Real torch-xla on its CPU back end."""

import pytest
import torch
from transformers import TrainerCallback

from hf_guard import gather
from tests.faults.mesh.models import Probe, probe_rows
from tests.faults.mesh.scripted import STOP, scripted_guard
from tests.faults.mesh.xla import Bigram
from tests.testbed import class_rows, codes, findings, lm_rows, make_trainer, same_weights, tiny_bert
from tests.testbed.xla import counts, run_on_replicas, run_on_xla_devices

pytestmark = pytest.mark.xla

PLAIN = {"optim": "adamw_torch"}
SMALL = {"num_hidden_layers": 0, "hidden_dropout_prob": 0}  # compiling is slow, and set_seed does not reach the device


class Counting(TrainerCallback):
    def __init__(self):
        self.at = {}

    def on_step_end(self, args, state, control, **_):
        self.at[state.global_step] = counts()


def test_healthy_steps_and_logs_add_no_transfer_execution_or_compilation(tmp_path):
    def trained(entry):
        counting, args = Counting(), {**PLAIN, "logging_steps": 2}
        trainer = make_trainer(entry, tmp_path, tiny_bert(**SMALL), args=args, callbacks=[counting])
        trainer.train()
        # The loader copies batches ahead in a thread of its own, so writes are compared over the whole run.
        return trainer, {name: counting.at[8][name] - counting.at[4][name] for name in counting.at[8]}

    def with_writes(entry):
        before = counts()["TransferToDeviceTime"]
        trainer, used = trained(entry)
        return trainer, {**used, "TransferToDeviceTime": counts()["TransferToDeviceTime"] - before}

    trained("stock")  # fills the runtime's cache of constants
    (stock, stock_used), (guarded, used) = with_writes("stock"), with_writes("callback")
    assert stock_used["ExecuteTime"] >= 4 and stock_used["TransferFromDeviceTime"] >= 2
    writes, stock_writes = used.pop("TransferToDeviceTime"), stock_used.pop("TransferToDeviceTime")
    assert used == stock_used
    assert writes < stock_writes + 8  # constants that are written once, and none for each of the 8 steps
    assert findings(guarded) == [] and same_weights(stock.model, guarded.model)


def test_a_new_epoch_compiles_nothing(tmp_path):
    counting, args = Counting(), {**PLAIN, "num_train_epochs": 2, "lr_scheduler_type": "constant"}
    make_trainer("callback", tmp_path, tiny_bert(**SMALL), args=args, callbacks=[counting]).train()
    assert counting.at[11]["CompileTime"] == counting.at[8]["CompileTime"]


def test_a_resume_is_sealed_and_verified(tmp_path):
    args = {**PLAIN, "save_strategy": "steps", "save_steps": 2}
    whole = make_trainer("callback", tmp_path, tiny_bert(**SMALL), class_rows(16), args=args)
    whole.train()
    resumed = make_trainer("trainer", tmp_path, tiny_bert(**SMALL), class_rows(16), args=args)
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert (tmp_path / "checkpoint-2" / "hf_guard_manifest.json").exists()
    assert codes(resumed) == []
    torch.testing.assert_close(resumed.model.cpu().state_dict(), whole.model.cpu().state_dict())


def _train_under_spmd(folder):
    import torch_xla.distributed.spmd as spmd
    import torch_xla.runtime as xr

    xr.use_spmd()
    mesh, losses = spmd.get_1d_mesh("rows"), {}

    def shard(module, args, batch):
        spmd.mark_sharding(batch["input_ids"], mesh, ("rows", None))

    for entry in ("stock", "trainer"):
        args = {**PLAIN, "per_device_train_batch_size": 8}
        trainer = make_trainer(entry, folder, Bigram(tied=False), lm_rows(), args=args)
        trainer.model.register_forward_pre_hook(shard, with_kwargs=True, prepend=True)
        losses[entry] = trainer.train().training_loss
    return xr.global_runtime_device_count(), losses, codes(trainer)


def test_batches_sharded_over_eight_devices(tmp_path):
    devices, losses, found = run_on_xla_devices(_train_under_spmd, tmp_path, devices=8)
    assert (devices, found) == (8, [])
    assert losses["trainer"] == pytest.approx(losses["stock"], rel=1e-6)


def test_one_of_several_spmd_hosts_says_that_it_stands_aside(tmp_path, monkeypatch):
    """XLA's CPU back end has one host only, so this one is told that it is the second of several."""
    from hf_guard.backends import xla

    assert xla.spmd_host() is None
    monkeypatch.setattr(xla, "spmd_host", lambda: 1)
    guard = scripted_guard("on_loss", 1, STOP, ranks=(0,))
    trainer = make_trainer("stock", tmp_path, Probe(), probe_rows(4), args=PLAIN, callbacks=[guard])
    assert trainer.train().global_step == 1
    assert any("SPMD on several hosts" in phrase for phrase in guard.unchecked)
    assert not list(tmp_path.glob("hf_guard*"))


def _gather_a_scalar():
    import torch_xla
    import torch_xla.core.xla_model as xm
    import torch_xla.runtime as xr

    rank = xr.global_ordinal()
    loss = torch.tensor(rank + 1.0, device=torch_xla.device())
    with pytest.raises(RuntimeError, match="zero-dimensional tensor"):
        xm.mesh_reduce("loss", loss, torch.cat)
    ragged = gather(torch.ones(1, rank + 1, device=loss.device))
    return gather(loss).tolist(), gather(rank).tolist(), ragged.tolist()


def _probe():
    """The replicas are threads that share the global generator, so the weights come from none."""
    model = Probe()
    model.load_state_dict({"head.weight": torch.arange(6.0).view(3, 2) / 10, "head.bias": torch.zeros(3)})
    return model


def _train_on_replicas(folder):
    import torch_xla.runtime as xr

    args = {
        **PLAIN,
        "data_seed": 0,
        "logging_steps": 1,
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
    }
    trainer = make_trainer("trainer", folder / str(xr.global_ordinal()), _probe(), probe_rows(8), args=args)
    loss = trainer.train().training_loss
    output = trainer.predict(probe_rows(7))
    assert len(make_trainer("stock", folder, _probe(), args=args).predict(probe_rows(7)).predictions) != 7
    return trainer.args.world_size, loss, output.predictions.tolist(), codes(trainer)


def _on_replicas(folder):
    return _gather_a_scalar(), _train_on_replicas(folder)


@pytest.fixture(scope="module")
def replicas(tmp_path_factory):
    return run_on_replicas(_on_replicas, tmp_path_factory.mktemp("replicas"))


def test_a_scalar_that_mesh_reduce_cannot_join_is_gathered(replicas):
    assert [gathered for gathered, _ in replicas] == [([1, 2], [0, 1], [[1, -100], [1, 1]])] * 2


def test_a_guarded_run_on_two_replicas_gives_the_values_of_one(replicas, tmp_path):
    first, second = (trained for _, trained in replicas)
    alone = make_trainer("stock", tmp_path, _probe(), probe_rows(8), args={**PLAIN, "data_seed": 0})
    loss = alone.train().training_loss
    output = alone.predict(probe_rows(7))
    assert first == second
    world_size, guarded_loss, predictions, found = first
    assert (world_size, found) == (2, ["mesh.output-shape"])  # accelerate would keep the row that fills the last batch
    assert guarded_loss == pytest.approx(loss, rel=1e-5)
    torch.testing.assert_close(torch.tensor(predictions), torch.tensor(output.predictions))
