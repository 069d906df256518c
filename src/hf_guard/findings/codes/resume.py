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
    check_failed("resume"),
)
