"""Whether one checkpoint can be resumed. It is judged by what a resume reads from it, and by nothing else."""

import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from hf_guard.checkpoints import layout
from hf_guard.checkpoints.hashing import hash_file, start_hashing
from hf_guard.checkpoints.manifest import (
    MANIFEST,
    UNFINISHED,
    Manifest,
    UnusableManifest,
    is_batch_statistic,
    read_manifest,
)
from hf_guard.checkpoints.structure import archive_summary, missing_files, non_finite_in_files, structural_faults
from hf_guard.common.signals import pass_on_if_from_signal, tolerating
from hf_guard.findings import Code, Finding, describe, listing, plural
from hf_guard.findings.codes import ACTIONS

DAMAGED = Code(
    "resume.checkpoint-damaged",
    "raise",
    meaning="A file that a resume needs is missing or cannot be read, or its tensors have changed since it was sealed. "
    "The stock Trainer takes the newest folder whatever is in it, and crashes or trains on from wrong values.",
    response="With `resume_from_checkpoint=True`, passes over it to the newest whole checkpoint. A path that you named "
    "is refused, unless `on_bad_resume='warn'`.",
    fix="Resume from an earlier checkpoint (resume_from_checkpoint=True picks one), or restore the file. "
    "If you changed it on purpose, move hf_guard_manifest.json away.",
    bad='trainer.train(resume_from_checkpoint="out/checkpoint-500")  # copied only in part',
    good="trainer.train(resume_from_checkpoint=True)",
)
NON_FINITE = Code(
    "resume.non-finite-weights",
    "raise",
    meaning="A checkpoint holds weights that training has made NaN or infinite. The stock Trainer resumes from it, and "
    "lets such checkpoints rotate the good ones away.",
    response="Warns when it is saved, and lets that save remove no older checkpoint. A resume treats it as damaged.",
    fix="Resume from an earlier checkpoint (resume_from_checkpoint=True picks one), and look for the step.* findings "
    "that came before.",
    bad='trainer.train(resume_from_checkpoint="out/checkpoint-500")  # saved after the loss became NaN',
    good="trainer.train(resume_from_checkpoint=True)",
)
UNSEALED = Code(
    "resume.checkpoint-unsealed",
    meaning="A guarded run saved this checkpoint, but its manifest is missing, unreadable or of a newer format, so "
    "that only the structure of its files can be checked.",
    response="Warns. The checkpoint is resumed if its structure is sound.",
    fix="Nothing, if you trust the files. Copy hf_guard_manifest.json with each checkpoint to have them verified.",
    bad='copytree(checkpoint, backup, ignore=ignore_patterns("hf_guard*"))',
    good="copytree(checkpoint, backup)",
)
STATE_MISSING = Code(
    "resume.state-missing",
    meaning="The optimizer's, the scheduler's or the random state did not come back as it was saved. "
    "Without `optimizer.pt` the stock Trainer restarts Adam's moments and the warm-up in silence.",
    response="Warns. With `resume_from_checkpoint=True`, prefers an older checkpoint that has the optimizer's and the "
    "scheduler's. Where accelerate drops the state that FSDP2 has saved in shards, the guard loads it.",
    fix="Resume from a checkpoint with all its files, saved without save_only_model, with the same optimizer.",
    bad="TrainingArguments(save_only_model=True)",
    good="TrainingArguments(save_only_model=False)",
)
SETTING_CHANGED = Code(
    "resume.setting-changed",
    meaning="The resumed run differs from the saved one in batch size, accumulation, world size, seed, data, schedule, "
    "precision or trainable parameters, or has an optimizer setting that the checkpoint overrides. Or settings in the "
    "checkpoint were edited after it was sealed.",
    response="Warns, with the old and the new value where both are known.",
    fix="Restore it. If the change is meant, ignore this code, or start a new run from these weights with "
    "from_pretrained.",
    bad="TrainingArguments(gradient_accumulation_steps=8)  # the checkpoint was saved with 4",
    good="TrainingArguments(gradient_accumulation_steps=4)",
)
NOT_LOADED = Code(
    "resume.weights-not-loaded",
    "raise",
    meaning="After loading, trained weights of the model are not those that were saved, or the model lacks some.",
    response="Stops if the shapes do not fit, if nothing was loaded, or if the saved tensors have only been renamed, "
    "unless `on_bad_resume='warn'`. Otherwise, and after `load_best_model_at_end`, it warns.",
    fix="Build the model as the saved run did. To start another model from these weights, use from_pretrained.",
    bad="model.classifier = NewHead()\ntrainer.train(resume_from_checkpoint=True)",
    good='model = AutoModel.from_pretrained("out/checkpoint-500")\nmodel.classifier = NewHead()',
)
EARLIER_RUN = Code(
    "resume.earlier-run",
    "skip",
    meaning="The checkpoint with the highest step was left by an earlier run in the same folder, and a later run has "
    "saved since. The stock Trainer goes by the number, and resumes the earlier run.",
    response="With `resume_from_checkpoint=True`, passes over it to the later run's newest checkpoint.",
    fix="Give each run an output_dir of its own. To resume the earlier run, pass the path of its checkpoint.",
    bad='TrainingArguments(output_dir="out")  # for every experiment',
    good='TrainingArguments(output_dir="out/second-try")',
)

_WORTH_A_WARNING = (".json", ".safetensors", ".pt", ".pth", ".bin", ".model")  # unlike logs and lock files

Condition = Literal["whole", "incomplete", "unfinished", "damaged", "earlier run"]


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int | None
    condition: Condition
    """`incomplete` loads but lacks some state; `unfinished` is a save that was cut short."""
    sealed: bool
    findings: tuple[Finding, ...] = ()
    """What is wrong. `raised` findings forbid a resume; `warned` ones do not. `field` is the file's name."""
    manifest: Manifest | None = field(default=None, repr=False, compare=False)

    @property
    def whole(self) -> bool:
        return self.condition == "whole"


@dataclass(frozen=True)
class Needs:
    """What is known of the run that would resume. A subclass that loads in its own way may need other files."""

    weights: bool = True
    optimizer: bool = True
    may_be_non_finite: Callable[[str], bool] = lambda key: False
    sealed_weights: bool = False
    """It is known that Trainer's own code loads the weights, so even a sealed checkpoint must have them."""


def of_an_earlier_run(folder: Path) -> Checkpoint:
    finding = _about(folder, "", "was left by an earlier run, and another run has saved here since", EARLIER_RUN)
    return Checkpoint(folder, layout.step_of(folder), "earlier run", (folder / MANIFEST).exists(), (finding,))


def hash_share(folder: Path, share: int, shares: int) -> dict[str, str]:
    """The hashes of one share of the files that a resume reads. The shares are of about the same size."""
    hashes = {}
    with tolerating(OSError):  # whoever inspects the checkpoint meets the same error, and reports it
        names = layout.needed_among(layout.files_in(folder)) if (folder / MANIFEST).exists() else []
        sizes = {name: (folder / name).stat().st_size for name in names}
        for name in sorted(sizes, key=lambda name: (-sizes[name], name))[share::shares]:
            hashes[name] = hash_file(folder / name)
    return hashes


def inspect_checkpoint(folder: Path, needs: Needs | None = None, hashes: Mapping[str, str] | None = None) -> Checkpoint:
    """`hashes` are those of files that have been read already."""
    state, needs = layout.read_trainer_state(folder), needs or Needs()
    step = state.get("global_step", layout.step_of(folder))
    try:
        manifest = read_manifest(folder)
    except UnusableManifest as reason:
        return _inspect_unsealed(folder, step, needs, str(reason))
    if manifest and not _is_of_another_save(folder, manifest, state):
        return _inspect_sealed(folder, step, needs, manifest, hashes or {})
    return _inspect_unsealed(folder, step, needs, "is missing" if layout.stamp_in(state) else None)


def _inspect_sealed(
    folder: Path, step: int | None, needs: Needs, manifest: Manifest, hashes: Mapping[str, str]
) -> Checkpoint:
    listed = manifest["files"]
    needed = layout.needed_among(sorted({*listed, *layout.files_in(folder)}))
    # Trainer goes on without these, so somebody may have removed them on purpose.
    optional = (name for name in needed if layout.is_training_state(name) or layout.is_of_one_rank(name))
    gone = [name for name in optional if not (folder / name).exists()]
    needed = [name for name in needed if name not in gone]
    watched = {name: listed[name] for name in listed if name in needed or _is_watched(folder, name)}
    changes = _changes(folder, watched, hashes)
    faults = structural_faults(folder, (name for name in needed if name not in listed))
    faults |= {name: changes[name] for name in needed if name in changes and not _is_edit(folder, name, listed[name])}
    if needs.sealed_weights and not (layout.weight_files(folder) or layout.has_sharded_state(folder) or faults):
        faults["model.safetensors"] = "was never written"
    errors = [_about(folder, name, words, DAMAGED) for name, words in faults.items()]
    prints = manifest.get("tensors", {})
    spoiled = [
        name
        for name in manifest.get("non_finite", ())  # earlier releases listed other buffers too
        if prints.get(name, {}).get("trainable", True) or is_batch_statistic(name, prints)
    ]
    if errors or spoiled:
        return Checkpoint(folder, step, "damaged", True, tuple(errors or [non_finite_in(folder, spoiled)]), manifest)
    gone = [name for name in gone if needs.optimizer or layout.is_of_one_rank(name)]
    findings = [_about(folder, name, "is missing", STATE_MISSING) for name in gone]
    if changes:
        message = f"{folder} has changed in {listing(changes, 3)} since it was sealed. It is resumed as it is now."
        fix = "Nothing, if you meant it."
        findings.append(Finding(SETTING_CHANGED.name, "warned", describe(message), fix, field=min(changes)))
    condition: Condition = "whole" if all(map(layout.is_of_one_rank, gone)) else "incomplete"
    return Checkpoint(folder, step, condition, True, tuple(findings), manifest)


def _inspect_unsealed(folder: Path, step: int | None, needs: Needs, manifest_fault: str | None) -> Checkpoint:
    names = layout.files_in(folder)
    faults = structural_faults(folder, layout.needed_among(names))
    faults |= missing_files(folder, faults, needs.weights)
    findings = [_about(folder, name, words, DAMAGED) for name, words in faults.items()]
    for name, keys in ({} if faults else non_finite_in_files(folder)).items():
        if spoiled := [key for key in keys if not needs.may_be_non_finite(key)]:
            findings.append(non_finite_in(folder, spoiled, name))
    condition: Condition = "damaged" if findings else "whole"
    marks = (layout.saving_mark(folder), folder / UNFINISHED, folder / layout.JIT_MARK)
    if faults and (any(mark.exists() for mark in marks) or all(map(layout.is_of_one_rank, names))):
        condition = "unfinished"
    if manifest_fault and not findings:
        words = f"{manifest_fault}, so only the structure of the files is checked"
        findings.append(_about(folder, MANIFEST, words, UNSEALED))
    if condition == "whole" and needs.optimizer and not layout.is_model_only(folder):
        for name in layout.missing_state(folder):
            findings.append(_about(folder, name, "is missing", STATE_MISSING))
            if not layout.is_of_one_rank(name) or any(mark.exists() for mark in marks):
                condition = "incomplete"
    return Checkpoint(folder, step, condition, False, tuple(findings))


def _is_watched(folder: Path, name: str) -> bool:
    return name.endswith(_WORTH_A_WARNING) and (folder / name).is_file()


def _changes(folder: Path, listed: dict[str, Any], known: Mapping[str, str]) -> dict[str, str]:
    changes = {}
    for name, entry in listed.items():
        if not (folder / name).is_file():
            changes[name] = "is missing"
        elif (size := (folder / name).stat().st_size) != entry["size"]:
            change = "is cut short" if size < entry["size"] else "has grown"
            changes[name] = f"{change}: it has {size:,} bytes, and had {entry['size']:,} when it was sealed"
    largest_first = sorted(listed.keys() - changes.keys(), key=lambda name: (-listed[name]["size"], name))
    hashes = start_hashing(folder, (name for name in largest_first if name not in known))
    for name in largest_first:
        try:
            if (known.get(name) or hashes[name].result()) != listed[name]["hash"]:
                changes[name] = "has changed since it was sealed: its hash differs"
        except OSError as error:
            pass_on_if_from_signal(error)
            changes[name] = f"cannot be read ({error.strerror})"
    return changes


def _is_edit(folder: Path, name: str, sealed: dict[str, Any]) -> bool:
    """Whether a file that is not as it was sealed still loads, and was written so on purpose."""
    if not (folder / name).exists():
        return name == "config.json"  # Trainer reads it only if it is there
    if name == layout.TRAINER_STATE:
        from transformers import TrainerState

        state = layout.read_trainer_state(folder)
        return bool(state) and state.keys() <= {known.name for known in fields(TrainerState)}
    if structural_faults(folder, [name]):
        return False
    if layout.holds_settings(name):
        return not missing_files(folder, {}, needs_weights=name.endswith(".index.json"))
    is_resized = (folder / name).stat().st_size != sealed["size"] and name.endswith((".safetensors", ".pt", ".bin"))
    if is_resized or layout.saving_mark(folder).exists():  # no accident leaves a sound file of another size
        return True
    now = archive_summary(folder / name) if "pickle" in sealed and zipfile.is_zipfile(folder / name) else None
    return now is not None and now["tensors"] == sealed["tensors"] and now["pickle"] != sealed["pickle"]


def _is_of_another_save(folder: Path, manifest: Manifest, state: dict[str, Any]) -> bool:
    """Whether the files were replaced by those of another step, or by a stock Trainer that saved this step again."""
    if stamp := layout.stamp_in(state):
        return bool(stamp["step"] != manifest.get("step", stamp["step"]))
    written = [folder / layout.TRAINER_STATE, *layout.weight_files(folder)]
    if not state or len(written) < 2:
        return False
    return min(path.stat().st_mtime_ns for path in written) > (folder / MANIFEST).stat().st_mtime_ns


def non_finite_in(folder: Path, keys: list[str], name: str | None = None) -> Finding:
    name = name or next((path.relative_to(folder).as_posix() for path in layout.weight_files(folder)), "")
    words = f"has non-finite weights (NaN or inf) in {plural(len(keys), 'tensor')}: {listing(keys, 3)}"
    return _about(folder, name, words, NON_FINITE)


def _about(folder: Path, name: str, words: str, code: Code) -> Finding:
    return Finding(code.name, ACTIONS[code.action], describe(f"{folder / name} {words}."), code.fix, field=name or None)
