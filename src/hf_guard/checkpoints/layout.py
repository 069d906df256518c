"""Where Trainer keeps its checkpoints, and what it calls their files."""

import json
import os
import re
from itertools import count
from pathlib import Path
from typing import Any

from hf_guard.checkpoints.hashing import hash_file
from hf_guard.common.signals import tolerating

TRAINER_STATE = "trainer_state.json"
STAMP_KEY = "hf_guard"
"""Under `stateful_callbacks` in the trainer state: the one place that a stock Trainer hands back unchanged."""

WEIGHTS = re.compile(r"(rank\d+-of-\d+-)?(adapter_|pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)")
JIT_MARK = "checkpoint-is-incomplete.txt"
"""Trainer keeps it in a pre-emption checkpoint until the save has returned."""
_OF_ONE_RANK = re.compile(r"rng_state(_\d+)?\.pth|hf_guard_streams_\d+\.json")
_WRITER = re.compile(r"(?:^|/)(?:rng_state_|hf_guard_streams_|__|rank|\w*zero_pp_rank_|\w+_rank)(\d+)[-_.][^/]*$")
_SHARDED = re.compile(r"(pytorch_model_fsdp[^/]*|optimizer_\d+|global_step\d+)/.*|pytorch_model_fsdp.*\.bin|latest")
_TRAINING_STATE = re.compile(r"(rank\d+-of-\d+-)?(optimizer[^/]*\.(pt|bin)(_\w+)?|scheduler\.pt|scaler\.pt)")
_SETTINGS = re.compile(r"trainer_state\.json|config\.json|([^/]+/)?adapter_config\.json|[^/]+\.index\.json")
_FOLDER = re.compile(r"checkpoint-([0-9]+)")
_STATE = {
    "optimizer.pt": ("optimizer.pt*", "optimizer.bin", "optimizer_[0-9]*", "rank*-optimizer.pt", "global_step*"),
    "scheduler.pt": ("scheduler.pt", "global_step*"),
    "rng_state.pth": ("rng_state*.pth",),
}


def step_of(folder: Path) -> int | None:
    match = _FOLDER.fullmatch(folder.name)
    return int(match[1]) if match else None


def folder_at(run_folder: str | Path, step: int) -> Path:
    return Path(run_folder, f"checkpoint-{step}")


def checkpoints_in(run_folder: Path) -> list[Path]:
    """Oldest step first."""
    found = [path for path in run_folder.glob("checkpoint-*") if step_of(path) is not None and path.is_dir()]
    return sorted(found, key=lambda path: step_of(path) or 0)


def files_in(folder: Path) -> list[str]:
    """Names relative to the folder, without the hidden files that editors and half-done writes leave."""
    names = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    return sorted(name for name in names if "/." not in f"/{name}".removesuffix("/.metadata"))  # FSDP's index


def holds_settings(name: str) -> bool:
    """Whether this is one of the JSON files that a resume reads."""
    return bool(_SETTINGS.fullmatch(name))


def is_of_one_rank(name: str) -> bool:
    """Whether this is random state, which each rank writes for itself."""
    return bool(_OF_ONE_RANK.fullmatch(name))


def writer_of(name: str) -> int:
    """The rank that writes this file. Trainer, FSDP and DeepSpeed put it into the name, unless it is the first."""
    return int(match[1]) if (match := _WRITER.search(name)) else 0


def is_training_state(name: str) -> bool:
    return bool(_TRAINING_STATE.fullmatch(name))


def needed_among(names: list[str]) -> list[str]:
    """The files that Trainer reads on a resume. Beside FSDP's or DeepSpeed's own files it reads no other weights."""
    is_sharded = any(name.startswith(("pytorch_model_fsdp", "global_step")) for name in names)

    def is_needed(name: str) -> bool:
        if WEIGHTS.fullmatch(name) or re.fullmatch(r"[^/]+/adapter_model\.(safetensors|bin)", name):
            return not is_sharded and not (name == "pytorch_model.bin" and "model.safetensors" in names)
        return any(kind.fullmatch(name) for kind in (_SETTINGS, _OF_ONE_RANK, _SHARDED, _TRAINING_STATE))

    return list(filter(is_needed, names))


def saving_mark(folder: Path) -> Path:
    """An empty file that lasts from the start of a save until its seal, beside the folder that only Trainer makes."""
    return folder.parent / f"_hf_guard_saving_{step_of(folder)}"


def set_aside(folder: Path, reason: str) -> None:
    """Rename a checkpoint, so that no Trainer overwrites, picks or counts it. A leading `_` keeps it off the Hub."""
    names = (f"{reason}-{folder.name}" + (f".{number}" if number else "") for number in count())
    with tolerating(OSError):
        folder.rename(next(folder.with_name(name) for name in names if not os.path.lexists(folder.with_name(name))))


def weight_files(folder: Path) -> list[Path]:
    """The model's own files, and those of adapters in folders of their own."""
    found = [*folder.iterdir(), *folder.glob("*/adapter_model.*")]
    return sorted(path for path in found if WEIGHTS.fullmatch(path.name) and path.is_file())


def has_sharded_state(folder: Path) -> bool:
    """Whether FSDP or DeepSpeed saved the weights in a format of their own."""
    return any(folder.glob("pytorch_model_fsdp*")) or any(folder.glob("global_step*"))


def missing_state(folder: Path) -> list[str]:
    """Which of the optimizer's, the scheduler's and the random state's files are absent."""
    return [name for name, patterns in _STATE.items() if not any(any(folder.glob(one)) for one in patterns)]


def is_model_only(folder: Path) -> bool:
    return len(missing_state(folder)) == len(_STATE)


def read_trainer_state(folder: Path) -> dict[str, Any]:
    """Empty where it cannot be read."""
    state = None
    with tolerating(OSError, ValueError, RecursionError):
        state = json.loads((folder / TRAINER_STATE).read_bytes())
    return state if isinstance(state, dict) and isinstance(state.get("global_step"), int) else {}


def stamp_in(state: dict[str, Any]) -> dict[str, Any]:
    """What the guard noted in a trainer state. Empty if a stock Trainer only carried an older note on."""
    callbacks = state.get("stateful_callbacks")
    stamp = callbacks.get(STAMP_KEY) if isinstance(callbacks, dict) else None
    return stamp if isinstance(stamp, dict) and stamp.get("step") == state["global_step"] else {}


def identities(folders: list[Path]) -> dict[str, str]:
    """By its name, what tells each checkpoint from any other that is later saved in its place."""
    return {each.name: hash_file(each / TRAINER_STATE) for each in folders if (each / TRAINER_STATE).is_file()}


def of_earlier_runs(run_folder: Path) -> list[Path]:
    """The checkpoints that were there already when a run began from an earlier step, as that run's own ones say."""
    folders = checkpoints_in(run_folder)
    lists = (stamp_in(read_trainer_state(folder)).get("earlier_runs") for folder in folders)
    listed = {entry for each in lists if isinstance(each, dict) for entry in each.items()}
    return [folder for folder in folders if listed and listed & identities([folder]).items()]
