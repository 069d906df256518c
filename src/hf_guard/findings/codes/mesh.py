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
    Code(
        "mesh.hub-kernels",
        "The model was loaded with Hub kernels, as newer versions of transformers do by default. On XLA, "
        "`model.train()` then fails with `Unsupported device type`.",
        "Switches them off when training starts.",
        "Load the model with `use_kernels=False`.",
    ),
    Code(
        "mesh.untied-weights",
        "Moving a model to XLA turns a shared parameter into two. Trainer ties them again only if the outermost model "
        "has `tie_weights`; otherwise they train apart in silence.",
        "Ties again what a transformers model inside yours declares as tied. Warns of a linear layer whose weight is "
        "an exact copy of an embedding table.",
        "Give the outermost model a `tie_weights()` method.",
    ),
    Code(
        "mesh.changing-shapes",
        "On XLA, an input has had more than 5 lengths (more than 32 if they are multiples of 8), or more than 16 "
        "numbers of rows. Each is compiled anew, which can take longer than the training.",
        "Warns once.",
        "Pad to one length, or set `pad_to_multiple_of` in the collator.",
    ),
    Code(
        "mesh.weights-differ",
        "Ranks that should hold the same model do not. Nothing broadcasts the initial weights on XLA, and nothing "
        "compares them later on any back end; only rank 0's are saved.",
        "Stops a run whose ranks start differently. Warns once if they drift apart, which is checked before each "
        "save, at the last step, and at a logging step once in 100 steps.",
        "Set the same seed on every rank before building the model, and change weights on all ranks alike.",
    ),
    Code(
        "mesh.uneven-batches",
        "The ranks have different numbers of training or evaluation batches. Trainer hangs, or fails with a closed "
        "connection, when the first rank is done.",
        "Stops all ranks before that. Only warns where `max_steps` keeps them in step and nothing is done per epoch.",
        "Give every rank the whole dataset and leave `even_batches` on, or cut the ranks' shares to one length.",
    ),
    Code(
        "mesh.out-of-step",
        "One rank logs, evaluates, saves or stops while another goes on training, usually because a callback decided "
        "from something that only its rank knows. Trainer hangs, or mixes up their messages.",
        "Stops each rank that can still be reached, with what it and the other were doing.",
        "Set the fields of `TrainerControl` alike on all ranks.",
    ),
    Code(
        "mesh.data-parallel",
        "Several GPUs are visible and the script was started without a launcher, so Trainer uses `nn.DataParallel` "
        "and multiplies the batch size by their number.",
        "Warns once.",
        "Start the script with `torchrun --nproc_per_node N`, or set `CUDA_VISIBLE_DEVICES=0`.",
    ),
    Code(
        "mesh.replica-state",
        "A DataParallel replica lacks something that the model has: its `parameters()` are empty, and tensors kept in "
        "plain attributes stay on the first device. `forward` fails with `StopIteration` or a device mismatch.",
        "Gives every replica its `parameters()` back, without a finding. After a device mismatch it names the modules "
        "and attributes: `GuardedTrainer` in place of torch's error, the callback beside it.",
        "Register the tensor as a buffer, or start the script with `torchrun`.",
    ),
    check_failed("mesh"),
)
