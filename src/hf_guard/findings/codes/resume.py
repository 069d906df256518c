"""The `resume.*` codes."""

from hf_guard.findings.codes.entry import Code, check_failed

CODES: tuple[Code, ...] = (
    Code(
        "resume.stray-tensor",
        "A tensor of the model, the optimizer or the scheduler is on another device than the weights. `model.to()` "
        "leaves plain attributes and containers behind, and `forward` fails when it meets one.",
        "Moves it whenever training starts. Ties, dtypes and `requires_grad` are kept.",
        "Keep it with `register_buffer`. If it is meant to stay, list the attribute in its owner's `rehome_exempt`.",
    ),
    Code(
        "resume.stale-device",
        "The model or its options remember a device, such as `self.device = 'cuda:0'`, that the weights are not on. "
        "Tensors that `forward` makes there cannot be combined with the rest.",
        "Sets it to the device of the weights whenever training starts.",
        "Take the device from an input instead of remembering it, or list the attribute in `rehome_exempt`.",
    ),
    Code(
        "resume.mixed-devices",
        "`forward` failed because its tensors are on different devices, or on one that this machine lacks.",
        "Names the module, your line and the likely attribute. `GuardedTrainer` raises the finding; the callback "
        "shows it beside torch's error.",
        "Make tensors on the device of the input, and keep them with `register_buffer`.",
    ),
    Code(
        "resume.checkpoint-damaged",
        "A file of a checkpoint is missing, cut short or changed since it was sealed. The stock Trainer takes the "
        "newest folder whatever is in it, and crashes or trains on from wrong values.",
        "With `resume_from_checkpoint=True`, `GuardedTrainer` passes over it to the newest whole checkpoint. A path "
        "that you named, and any resume under the callback, is refused unless `on_bad_resume='warn'`.",
        "Resume from an earlier checkpoint or restore the file. If you changed it on purpose, move the manifest away.",
    ),
    Code(
        "resume.non-finite-weights",
        "A checkpoint holds NaN or infinite weights. The stock Trainer resumes from it, and lets such checkpoints "
        "rotate the good ones away.",
        "Warns when it is saved, and keeps the last good checkpoint from rotation. A resume treats it as damaged.",
        "Resume from an earlier checkpoint, and look for the `step.*` findings that came before.",
    ),
    Code(
        "resume.checkpoint-unsealed",
        "A guarded run saved this checkpoint, but its manifest is missing or has a newer format, so that only the "
        "structure of its files can be checked.",
        "`GuardedTrainer` prefers an older whole checkpoint to one whose manifest is missing. Otherwise it is "
        "resumed with a warning.",
        "Resume from a sealed checkpoint, or upgrade hf-guard if the manifest is newer.",
    ),
    Code(
        "resume.no-checkpoint",
        "`resume_from_checkpoint=True`, but no save in the output folder was ever finished. The stock Trainer raises "
        "an error, so a job that is killed before its first checkpoint cannot be restarted with the same command.",
        "`GuardedTrainer` warns and trains from the start.",
        "If you expected a checkpoint, check `output_dir`.",
    ),
    Code(
        "resume.save-failed",
        "A checkpoint could not be written, as on a full disk. The stock Trainer leaves half of it for the next "
        "resume to pick, and on several ranks the others fail later with a lost connection.",
        "`GuardedTrainer` stops every rank and removes no older checkpoint. If only the manifest cannot be written, "
        "the run goes on with a warning.",
        "Make room, and resume with `resume_from_checkpoint=True`.",
    ),
    Code(
        "resume.weights-reloaded",
        "Trainer left weights unloaded, on a resume or with `load_best_model_at_end`, because their keys were renamed "
        "or converted on save or carry a wrapper's prefix. The stock Trainer goes on with the values that they had.",
        "Loads them through transformers' own conversions.",
        "Nothing. Keep the guard on whenever this model is resumed.",
    ),
    Code(
        "resume.weights-not-loaded",
        "After loading, weights of the model are not those that were saved, and the checkpoint cannot supply them.",
        "Stops, unless `on_bad_resume='warn'`.",
        "Build the model as the saved run did. To start another model from these weights, use `from_pretrained`.",
    ),
    Code(
        "resume.base-changed",
        "Frozen tensors that the checkpoint does not hold, such as the base model under an adapter, differ from "
        "those of the saved run.",
        "Warns.",
        "Load the same base model and revision, and set the seed before anything in it is initialised at random.",
    ),
    Code(
        "resume.state-missing",
        "The optimizer's, the scheduler's, the scaler's or the random state did not come back as it was saved. "
        "Without `optimizer.pt` the stock Trainer restarts Adam's moments and the warm-up in silence.",
        "Warns. `GuardedTrainer` prefers an older checkpoint that has all its files.",
        "Resume from a checkpoint with all its files, saved without `save_only_model`, with the same optimizer.",
    ),
    Code(
        "resume.setting-changed",
        "The resumed run differs from the saved one in batch size, accumulation, world size, seed, data, schedule, "
        "precision or trainable parameters, or has an optimizer setting that the checkpoint overrides.",
        "Warns, with the old and the new value.",
        "Restore the old value. If the change is meant, ignore this code or start a new run with `from_pretrained`.",
    ),
    Code(
        "resume.not-identical",
        "Everything was loaded, but the run will not be the same, bit for bit, as one that was never stopped: its "
        "data, an evaluation or a callback depends on state that cannot be brought back.",
        "Warns before the first step, with the reason.",
        "The finding names the setting to change. If a statistically equal run will do, ignore this code.",
    ),
    Code(
        "resume.nothing-to-train",
        "The checkpoint is at or past the last step. The stock Trainer trains nothing, or one step too many.",
        "Warns, and leaves the weights as they were saved.",
        "Raise `max_steps` or `num_train_epochs`, or use a new `output_dir` for a new run.",
    ),
    Code(
        "resume.argument-unused",
        "`resume_from_checkpoint` is set in the `TrainingArguments`, which Trainer does not read, and was not passed "
        "to `train()`. The run starts from step 0 and overwrites the old checkpoints.",
        "Warns.",
        "`trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)`",
    ),
    Code(
        "resume.best-checkpoint-gone",
        "The resumed run's best checkpoint no longer exists, so `load_best_model_at_end` cannot load it unless a "
        "later one beats its score.",
        "Warns.",
        "Put that checkpoint back into the output folder.",
    ),
    check_failed("resume"),
)
