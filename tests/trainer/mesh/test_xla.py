"""Real torch-xla on its CPU back end."""

import pytest
import torch
from transformers import TrainerCallback

from faults.batch.parts import planted
from hf_guard import GuardError, gather
from testbed import VOCAB, class_rows, codes, findings, make_trainer, same_weights, tiny_bert
from testbed.xla import counts, run_on_replicas

pytestmark = pytest.mark.xla

PLAIN = {"optim": "adamw_torch"}


class Counting(TrainerCallback):
    def __init__(self):
        self.at = {}

    def on_step_end(self, args, state, control, **_):
        self.at[state.global_step] = counts()


def test_a_healthy_step_adds_no_transfer_execution_or_compilation(entry, tmp_path):
    def trained(entry):
        counting = Counting()
        trainer = make_trainer(entry, tmp_path, args={**PLAIN, "logging_steps": 2}, callbacks=[counting])
        trainer.train()
        # The loader copies batches ahead in a thread of its own, so writes are compared over the whole run.
        return trainer, {name: counting.at[8][name] - counting.at[4][name] for name in counting.at[8]}

    def with_writes(entry):
        before = counts()["TransferToDeviceTime"]
        trainer, used = trained(entry)
        return trainer, {**used, "TransferToDeviceTime": counts()["TransferToDeviceTime"] - before}

    trained("stock")  # fills the runtime's cache of constants
    (stock, stock_used), (guarded, used) = with_writes("stock"), with_writes(entry)
    assert stock_used["ExecuteTime"] >= 4
    writes, stock_writes = used.pop("TransferToDeviceTime"), stock_used.pop("TransferToDeviceTime")
    assert used == stock_used
    assert writes < stock_writes + 8  # constants that are written once, and none for each of the 8 steps
    assert findings(guarded) == [] and same_weights(stock.model, guarded.model)


def test_an_id_that_xla_would_clamp_is_stopped(entry, tmp_path):
    rows, args = planted("input_ids", VOCAB), {**PLAIN, "max_steps": 8}
    assert make_trainer("stock", tmp_path, rows=rows, args=args).train().global_step == 8
    with pytest.raises(GuardError, match=r"train_dataset\[13\]"):
        make_trainer(entry, tmp_path, rows=rows, args=args).train()


def test_a_resume_is_sealed_and_verified(entry, tmp_path):
    args = {**PLAIN, "save_strategy": "steps", "save_steps": 2}
    config = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    whole = make_trainer(entry, tmp_path, tiny_bert(**config), class_rows(16), args=args)
    whole.train()
    resumed = make_trainer(entry, tmp_path, tiny_bert(**config), class_rows(16), args=args)
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert (tmp_path / "checkpoint-2" / "hf_guard_manifest.json").exists()
    assert codes(resumed) == []
    torch.testing.assert_close(resumed.model.cpu().state_dict(), whole.model.cpu().state_dict())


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


def test_a_scalar_that_mesh_reduce_cannot_join_is_gathered():
    assert run_on_replicas(_gather_a_scalar) == [([1, 2], [0, 1], [[1, -100], [1, 1]])] * 2
