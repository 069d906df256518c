"""The model and the tokenizer that the command line names, without the weights."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from hf_guard.scanning.report import CannotScan


def weightless_model(name: str, head: str | None, num_labels: int | None) -> nn.Module:
    """`head` names an auto class. Code that comes with a model is never run."""
    options = {} if num_labels is None else {"num_labels": num_labels}
    if Path(name).is_dir() and not Path(name, "config.json").exists():
        raise CannotScan(f"{name} has no config.json. For an adapter, name its base model.")
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:
        raise CannotScan(f"The model {name} is unknown, or its config cannot be read: {_first_line(error)}") from error
    saved_as = getattr(transformers, (config.architectures or ["AutoModel"])[0], transformers.AutoModel)
    kind: Any = getattr(transformers, head) if head else saved_as
    try:
        with torch.device("meta"):
            model: nn.Module = kind.from_config(config) if hasattr(kind, "from_config") else kind(config)
    except Exception as error:
        raise CannotScan(f"{name} cannot be built as {kind.__name__}: {_first_line(error)}") from error
    return model


def load_tokenizer(name: str) -> Any:
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise CannotScan(f"No tokenizer could be loaded from {name}. Name one with --tokenizer.") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers 5 makes an empty one from a config alone
        raise CannotScan(f"{name} has no tokenizer files. Name a tokenizer with --tokenizer.")
    return tokenizer


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200]
