"""A few rows of a batch as the model got them: decoded, and cut into runs of tokens that are treated alike."""

from itertools import groupby
from typing import Any

from torch import Tensor

from hf_guard.api import HostBatch, Run
from hf_guard.common.tensors import IGNORE_INDEX, dtype_name
from hf_guard.limits.wording import text_or_ids

_MOST_TOKENS = 1024
"""Of a longer row, the start and the end are kept."""


def shapes(batch: HostBatch) -> dict[str, str]:
    tensors = {str(name): value for name, value in batch.items() if isinstance(value, Tensor) and not value.is_nested}
    return {name: f"{dtype_name(value.dtype)} {list(value.shape)}" for name, value in tensors.items()}


def samples(run: Run, batch: HostBatch, most: int) -> list[dict[str, Any]]:
    ids, mask, labels = (_on_host(batch.get(name)) for name in ("input_ids", "attention_mask", "labels"))
    if ids is None or ids.ndim != 2 or ids.is_floating_point():
        return []
    config, decoder = getattr(run.model, "config", None), _Decoder(run.tokenizer)
    if labels is None and (chosen := _on_host(batch.get("completion_mask"))) is not None and chosen.shape == ids.shape:
        labels = ids.masked_fill(chosen == 0, IGNORE_INDEX)
    if labels is not None and labels.shape[:1] != ids.shape[:1]:
        labels = None
    in_tokens = labels is not None and labels.ndim == 2 and not labels.is_floating_point()
    apart = in_tokens and bool(getattr(config, "is_encoder_decoder", False))

    found = []
    for position in range(min(most, len(ids))):
        tokens, label = ids[position].tolist(), None if labels is None else labels[position]
        if mask is not None and mask.shape == ids.shape:
            kinds = ["input" if seen else "padding" for seen in mask[position].tolist()]
        else:
            kinds = ["padding" if token == decoder.pad else "input" for token in tokens]
        rows = batch.rows_at([position])
        sample: dict[str, Any] = {"row": batch.row_format.format(rows[0]) if len(rows) == 1 else ""}
        if label is not None and apart:
            targets = [token for token in label.tolist() if token != IGNORE_INDEX]
            sample["target"] = decoder.runs(targets, ["trained"] * len(targets))
        elif label is not None and in_tokens and len(label) == len(tokens):
            pairs = zip(label.tolist(), kinds, strict=True)
            kinds = ["trained" if goal != IGNORE_INDEX else kind.replace("input", "masked") for goal, kind in pairs]
        elif label is not None and label.numel() <= 16:
            name = None if label.ndim else (getattr(config, "id2label", None) or {}).get(label.item())
            sample["label"] = f"{label.tolist()} ({name})" if name else str(label.tolist())
        found.append({**sample, "input": decoder.runs(tokens, kinds)})
    return found


def _on_host(value: Any) -> Tensor | None:
    return value if isinstance(value, Tensor) and value.is_cpu and not (value.is_nested or value.is_sparse) else None


class _Decoder:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.pad = getattr(tokenizer, "pad_token_id", None)
        added = getattr(tokenizer, "added_tokens_decoder", {})
        self._special = {*getattr(tokenizer, "all_special_ids", ()), *(n for n in added if added[n].special)}

    def runs(self, tokens: list[int], kinds: list[str]) -> list[dict[str, Any]]:
        """A special token that is repeated, as in padding, is one run and is written once."""
        if len(tokens) > _MOST_TOKENS:
            half = _MOST_TOKENS // 2
            gap = {"kind": "omitted", "tokens": len(tokens) - 2 * half, "special": False, "text": ""}
            return [*self.runs(tokens[:half], kinds[:half]), gap, *self.runs(tokens[-half:], kinds[-half:])]
        runs = []
        for (kind, single), pairs in groupby(zip(tokens, kinds, strict=True), self._key):
            ids = [token for token, _ in pairs]
            text = text_or_ids(ids if single is None else [single], self._tokenizer, clean_up_tokenization_spaces=False)
            runs.append({"kind": kind, "tokens": len(ids), "special": single is not None, "text": text})
        return runs

    def _key(self, pair: tuple[int, str]) -> tuple[str, int | None]:
        token, kind = pair
        return kind, token if token in self._special or kind == "padding" else None
