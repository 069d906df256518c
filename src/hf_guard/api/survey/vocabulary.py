"""The special tokens of a run, and a way to encode and decode that leaves its tokenizer as it is."""

from collections.abc import Iterable
from copy import deepcopy
from functools import cached_property
from typing import Any

from hf_guard.common.signals import tolerating
from hf_guard.common.tensors import IGNORE_INDEX
from hf_guard.limits.wording import text_or_ids


class Vocabulary:
    def __init__(self, tokenizer: Any, backbone: Any, configured: dict[str, int]) -> None:
        self.tokenizer, self._backbone, self._configured = tokenizer, backbone, configured
        self.pad = self.id_of("pad")

    def id_of(self, role: str) -> int | None:
        """By the tokenizer, or else by the model's configuration."""
        id = getattr(self.tokenizer, f"{role}_token_id", None)
        return id if isinstance(id, int) else self._configured.get(f"{role}_token_id")

    @cached_property
    def stops(self) -> list[int]:
        """The tokens at which `generate` stops. Trainer adds the tokenizer's end token to the model's."""
        listed = getattr(getattr(self._backbone, "generation_config", None), "eos_token_id", None)
        ids = [*(listed if isinstance(listed, list | tuple) else [listed]), self.id_of("eos")]
        return list(dict.fromkeys(id for id in ids if isinstance(id, int)))

    @cached_property
    def added(self) -> dict[str, int]:
        return dict(self.tokenizer.get_added_vocab()) if hasattr(self.tokenizer, "get_added_vocab") else {}

    @cached_property
    def special(self) -> list[int]:
        return [id for id in map(self.id_of, ("pad", "bos", "eos", "cls", "sep", "unk", "mask")) if id is not None]

    @cached_property
    def size(self) -> int:
        return 0 if self.tokenizer is None else len(self.tokenizer)

    @cached_property
    def template(self) -> str:
        return str(getattr(self.tokenizer, "chat_template", None) or "")

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """What the tokenizer puts before and after a text by itself."""
        with tolerating(Exception):  # there is none, it wants boxes or a table, or it has no token for an unknown word
            bare, framed = self.encode("a"), self.encode("a", special=True)
            for start in range(len(framed)):
                if bare and framed[start : start + len(bare)] == bare:
                    return framed[:start], framed[start + len(bare) :]
        return [], []

    def encode(self, text: str, special: bool = False) -> list[int]:
        # Calling a fast tokenizer would reset its truncation and padding, which are saved with each checkpoint.
        if (backend := getattr(self.tokenizer, "backend_tokenizer", None)) is None:
            return list(self.tokenizer.encode(text, add_special_tokens=special))
        if backend.truncation and len(text) > 1:
            backend = self._without_truncation
        encoding = backend.encode(text, add_special_tokens=special)
        return [id for id, real in zip(encoding.ids, encoding.attention_mask, strict=True) if real]

    @cached_property
    def _without_truncation(self) -> Any:
        backend = deepcopy(self.tokenizer.backend_tokenizer)
        backend.no_truncation()
        return backend

    def decode(self, ids: Iterable[int]) -> str:
        ids = [int(id) for id in ids if id != IGNORE_INDEX]
        return text_or_ids(ids, self.tokenizer if all(0 <= id < self.size for id in ids) else None)

    def chat(self, messages: list[Any]) -> str:
        """Empty if there is no template, or it wants turns of another form."""
        with tolerating(Exception):
            return str(self.tokenizer.apply_chat_template(messages, tokenize=False))
        return ""

    def name(self, id: int) -> str:
        token = self.tokenizer.convert_ids_to_tokens(int(id)) if 0 <= id < self.size else None
        return f"{token} ({id})" if token else f"id {id}"

    @cached_property
    def placeholders(self) -> set[int]:
        """The tokens that stand for an image, a video or a sound."""
        kinds = tuple(f"{medium}_token_i" for medium in ("image", "video", "audio"))
        return {id for name, id in self._configured.items() if name.startswith(kinds)}
