"""The `mesh.*` codes."""

from hf_guard.findings.codes.entry import Code, check_failed

CODES: tuple[Code, ...] = (
    Code(
        "mesh.loss-shape",
        "The training loss is not a scalar. Trainer fails in `backward` or while adding it to the running loss, with "
        "an error that does not name the loss.",
        "A loss with one entry, or one per DataParallel replica, is trained on as a scalar. Any other is refused with "
        "its shape, since a mean and a sum are both possible. The callback sees only a loss that the model returns; "
        "`GuardedTrainer` also sees one made in `compute_loss`.",
        "Reduce the loss to one number in `forward` or `compute_loss`.",
    ),
    Code(
        "mesh.output-shape",
        "An evaluation output is one value for a whole batch, or lost its batch axis to `squeeze()`. Trainer crashes, "
        "or returns predictions that do not line up with the dataset's rows.",
        "`GuardedTrainer` repeats a per-batch value for each row of its batch, and gives a lost axis back. The "
        "callback does not see what Trainer gathers.",
        "Return one entry per row, name the axis in `squeeze(-1)`, or leave the output out with `ignore_keys`.",
    ),
    Code(
        "mesh.fused-optimizer",
        "The optimizer is fused, as Trainer's default is, and the model is on XLA, where the first step crashes.",
        "Switches the optimizer to its plain twin, which does the same arithmetic.",
        "Set `optim='adamw_torch'`.",
    ),
    check_failed("mesh"),
)
