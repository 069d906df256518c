"""The `step.*` codes."""

from hf_guard.findings.codes.entry import Code, check_failed

CODES: tuple[Code, ...] = (
    Code(
        "step.sparse-gradient",
        "An embedding has `sparse=True`. Trainer's gradient norm fails on sparse gradients, and so do most optimizers.",
        "Makes the gradients dense. `GuardedTrainer` instead keeps them sparse, with no finding, where the optimizer "
        "takes them. The callback stops a run with `SparseAdam`, which it cannot repair.",
        "Set `sparse=False`, or use `GuardedTrainer` with `SparseAdam`, or with SGD and no weight decay.",
    ),
    Code(
        "step.non-finite-gradient",
        "A gradient holds NaN or infinity. Trainer spreads it to every weight, and logs an ordinary-looking loss.",
        "Skips the step on every rank, puts running statistics back, and names the rows and the place where it began. "
        "With `on_bad_step=raise` it stops the run. On XLA the gradients are zeroed and the finding comes with the "
        "next log. The fp16 scaler's own overflows are no finding.",
        "Look at the rows and the module named. If it recurs, lower the learning rate, or prefer bf16 to fp16.",
    ),
    Code(
        "step.diverged",
        "The gradient was not finite in `max_bad_steps` steps in a row.",
        "Stops the run. The weights are those of the last sound step.",
        "Lower the learning rate, add warm-up, or prefer bf16 to fp16, and resume from an earlier checkpoint.",
    ),
    Code(
        "step.non-finite-weights",
        "Weights or running statistics hold NaN or +inf. Trainer trains on, and logs a loss of 0.",
        "Warns before the first step, and stops the run at the first step that fails with such weights.",
        "Start from a sound checkpoint, and initialise every parameter that you added.",
    ),
    Code(
        "step.non-finite-eval-loss",
        "The loss of an evaluation batch is NaN or infinite. Trainer leaves it out of the mean, or reports NaN "
        "without saying which rows are to blame.",
        "Warns at the end of the evaluation, with the rows of those batches. The metrics stay as they are.",
        "Look at the rows; `per_device_eval_batch_size=1` narrows them down.",
    ),
    Code(
        "step.nothing-trainable",
        "No parameter requires a gradient. Trainer fails in the backward pass, or runs to the end and trains nothing.",
        "Stops the run in its first step.",
        "Call `requires_grad_(True)` on what should train, or load the adapter with `is_trainable=True`.",
    ),
    Code(
        "step.not-in-optimizer",
        "Parameters get gradients, but the optimizer does not hold them and they do not change. That includes "
        "parameters that were unfrozen after the optimizer was made.",
        "Warns within four steps, and stops the run if nothing in the optimizer gets a gradient.",
        "Give them to the optimizer, or freeze them.",
    ),
    Code(
        "step.stale-optimizer",
        "The optimizer holds tensors that the model no longer has, and that get no gradient.",
        "Warns within four steps, and stops the run if nothing in the optimizer gets a gradient.",
        "Make the optimizer after the last change to the model.",
    ),
    Code(
        "step.no-gradient",
        "The adapters, or the heads, are trainable but get no gradient, or only zeros. Experts, poolers and towers may "
        "idle.",
        "Warns in the first steps. One head of several gets until the end of the epoch.",
        "Make the loss depend on them. With reentrant checkpointing, call `model.enable_input_require_grads()`.",
    ),
    Code(
        "step.zero-learning-rate",
        "The learning rate of every parameter group stayed 0 for four steps, or for the whole run.",
        "Warns, and says whether the optimizer or the schedule is the cause.",
        "Set `learning_rate`, or make the scheduler with this run's number of steps.",
    ),
    Code(
        "step.float16-weights",
        "Trainable weights are float16, under the fp16 scaler, which refuses them, or under an optimizer such as Adam, "
        "whose `eps` rounds to 0 in that type.",
        "Stops the run before its first step.",
        "Keep trainable weights in float32, and set `fp16=True` or `bf16=True` for speed.",
    ),
    Code(
        "step.unknown-label-name",
        "The batches have labels, but under a name that Trainer does not know, so an evaluation gives no loss and "
        "never calls `compute_metrics`.",
        "Warns at the end of that evaluation, with the likely name.",
        "Set `label_names` in the training arguments.",
    ),
    Code(
        "step.loss-scale",
        "The model or the loss function takes `num_items_in_batch` and returns a plain mean. Trainer then does not "
        "average: loss and gradient are too large by the number of micro-batches, times the number of devices.",
        "`GuardedTrainer` divides the loss, from the first step on. The callback warns.",
        "Set `model.accepts_loss_kwargs = False` before you make the Trainer, or divide the summed loss by "
        "`num_items_in_batch`.",
    ),
    Code(
        "step.out-of-memory",
        "Training or evaluation ran out of memory.",
        "`GuardedTrainer` raises an error that is still an out-of-memory error, with the batch's shape and rows and "
        "the batches that passed. The callback sees such errors only in `forward`, and adds the finding as a note.",
        "Use the smaller batch size and larger accumulation that the finding gives; in evaluation, reduce the logits "
        "with `preprocess_logits_for_metrics`.",
    ),
    check_failed("step"),
)
