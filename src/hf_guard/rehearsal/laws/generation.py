"""Having learned a row, a model generates its answer from its prompt, and stops."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_guard.common.tensors import IGNORE_INDEX
from hf_guard.common.wrappers import inner_model
from hf_guard.findings import Finding
from hf_guard.rehearsal import codes
from hf_guard.rehearsal.bench import Batch, Bench, Lesson
from hf_guard.rehearsal.result import NotTried, Undecided, found, shortened

_TEXT_FIELDS = ("mask", "ids", "labels", "seq_", "length")
_NO_PENALTIES = {"repetition_penalty": 1.0, "no_repeat_ngram_size": 0, "min_length": 0, "num_beams": 1}
_BEYOND = 8
"""How many tokens it may generate after the answer."""


class _Exchange(NamedTuple):
    prompt: list[int]
    answer: list[int]
    untrained: list[int]
    """What follows the answer in its row."""


def generation(bench: Bench) -> str | Finding:
    model, lesson = inner_model(bench.model), bench.lesson
    if not callable(getattr(model, "can_generate", None)) or not model.can_generate():
        raise NotTried("the model does not generate")
    if lesson is None or not all(isinstance(lesson.batch.get(name), Tensor) for name in ("input_ids", "labels")):
        raise NotTried("the batches have no input_ids with labels")
    if others := [name for name, each in lesson.batch.items() if _is_medium(name, each)]:
        raise NotTried(f"the prompt is more than text ({others[0]})")
    if not lesson.by_heart:
        raise Undecided("the row was not learned by heart in the time")
    prompt, answer, untrained = _exchange(lesson.batch, 0, model.config.is_encoder_decoder)
    if min(prompt + answer) < 0:
        raise NotTried("the row has placeholders that are no tokens")
    stops = model.generation_config.eos_token_id
    stops = stops if isinstance(stops, list) else [] if stops is None else [stops]
    end = next((place + 1 for place, token in enumerate(answer) if token in stops), None)
    answer = answer[:end]
    generated = _generated(bench, prompt, len(answer))
    if generated[: len(answer)] != answer:  # the settings may forbid a repetition that the answer has
        generated = _generated(bench, prompt, len(answer), **_NO_PENALTIES, use_cache=False)
    texts = {"prompt": prompt, "wanted": answer, "got": generated}
    evidence = {label: _text(bench, ids) for label, ids in texts.items()}
    if generated[: len(answer)] != answer:
        _excuse_further_ids(bench, lesson.batch)
        return found(
            codes.WRONG_ANSWER, "The model has learned a row by heart, and generates another answer.", **evidence
        )
    if (templated := _templated_prompt(bench, lesson)) and templated != (prompt + answer)[: len(templated)]:
        said = _generated(bench, templated, len(answer))
        if _text(bench, answer, plain=True).strip() not in _text(bench, said, plain=True):
            evidence.update(asked=_text(bench, templated), got=_text(bench, said))
            headline = (
                "The model gives its answer to the prompt that it was trained on, but not to the chat template's."
            )
            return found(codes.WRONG_ANSWER, headline, **evidence)
    if end or generated == answer:
        return f"it gives {shortened(evidence['got'], 60)!r} and stops"
    if (last := _ending(bench, answer)) is not None:
        cause = f"the answer ends with {_text(bench, [last])!r} (id {last}), and generate stops only at the ids {stops}"
    elif untrained[:1] and untrained[0] in stops:
        cause = f"the label of {_text(bench, untrained[:1])!r}, which follows the answer, is ignored"
    else:
        return "it gives the answer; the row has no end token to stop at"
    if any(token in stops for token in generated[len(answer) :][:2]):
        return f"it gives {shortened(evidence['got'], 60)!r} and stops"
    return found(
        codes.RUNS_ON, "The model generates the answer that it has learned, and runs on.", **evidence, cause=cause
    )


def _is_medium(name: str, value: Any) -> bool:
    return isinstance(value, Tensor) and not any(word in name for word in _TEXT_FIELDS)


def _excuse_further_ids(bench: Bench, batch: Batch) -> None:
    """Such as token types. Only the user's own code knows them for the tokens that are generated."""
    further = [name for name in batch if name.endswith("_ids") and not name.endswith(("input_ids", "position_ids"))]
    given = bench.forward(batch).loss if further else {}
    for name in further:
        if bench.changed(given, given, bench.forward({key: batch[key] for key in batch if key != name}).loss):
            raise Undecided(f"it gives another answer, but has learned it with {name}, which generate did not get")


def _exchange(batch: Batch, row: int, encoder_decoder: bool) -> _Exchange:
    """The row's last trained stretch. Where all of it is trained, its second half, once it differs from the others."""
    ids, labels, mask = batch["input_ids"][row], batch["labels"][row], batch.get("attention_mask")
    real = mask[row] != 0 if isinstance(mask, Tensor) and mask.ndim == 2 else torch.ones_like(ids, dtype=torch.bool)
    if encoder_decoder:
        answer = labels[labels != IGNORE_INDEX]
        if not torch.equal(labels[: len(answer)], answer):
            raise NotTried("the labels have gaps, so they are no answer to generate")
        return _Exchange(ids[real].tolist(), answer.tolist(), [])
    if labels.shape != ids.shape:
        raise NotTried("the labels are not tokens")
    if isinstance(positions := batch.get("position_ids"), Tensor) and positions.shape == batch["input_ids"].shape:
        real = real & (((positions[row] == 0) & real).cumsum(0) <= 1)  # the first of the packed documents
    ids, labels = ids[real], labels[real]
    trained = labels != IGNORE_INDEX
    if not torch.equal(ids[trained], labels[trained]):
        if not torch.equal(ids[1:][trained[:-1]], labels[:-1][trained[:-1]]):
            raise NotTried("the labels are not the next tokens")
        trained = torch.cat([trained.new_zeros(1), trained[:-1]])
    places = trained[1:].nonzero().flatten().add(1).tolist()
    if not places:
        raise NotTried("the row has no trained token")
    start = max(place for place in places if place - 1 not in places)
    start = (places[-1] + 1) // 2 if start == 1 else start
    return _Exchange(ids[:start].tolist(), ids[start : places[-1] + 1].tolist(), ids[places[-1] + 1 :].tolist())


def _generated(bench: Bench, prompt: list[int], length: int, **settings: Any) -> list[int]:
    bench.show("generating")
    config = inner_model(bench.model).config
    ids = torch.tensor([prompt], device=bench.trainer.args.device)
    settings.update(
        input_ids=ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=length + _BEYOND
    )
    settings.setdefault("use_cache", True)
    with bench.mode(training=False), bench.trainer.accelerator.autocast():
        output = bench.model.generate(**settings, return_dict_in_generate=False)
    return list(output[0, 1 if config.is_encoder_decoder else len(prompt) :].tolist())


def _ending(bench: Bench, answer: list[int]) -> int | None:
    """A special token at the end of the answer, or without a tokenizer one with which every row ends."""
    if (tokenizer := bench.tokenizer) is not None:
        written = [token for token in answer if tokenizer.decode([token]).strip()]
        special = {
            *tokenizer.all_special_ids,
            *(n for n, each in tokenizer.added_tokens_decoder.items() if each.special),
        }
        return written[-1] if written and written[-1] in special - {tokenizer.unk_token_id} else None
    encoder_decoder, rows = inner_model(bench.model).config.is_encoder_decoder, len(bench.batch["labels"])
    answers = {tuple(_exchange(bench.batch, row, encoder_decoder).answer) for row in range(rows)}
    return answer[-1] if len(answers) > 3 and {each[-1] for each in answers} == {answer[-1]} else None


def _templated_prompt(bench: Bench, lesson: Lesson) -> list[int] | None:
    """What the chat template makes of the row's messages, as it would when the model is served."""
    row = bench.trainer.train_dataset[lesson.rows[0]] if lesson.rows else None
    if not isinstance(row, Mapping) or not getattr(bench.tokenizer, "chat_template", None):
        return None
    messages = row["messages"][:-1] if row.get("messages") else row.get("prompt")
    if not isinstance(messages, list) or not messages or messages[-1].get("role") != "user" or row.get("tools"):
        return None
    options = row.get("chat_template_kwargs") or {}
    text = bench.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **options)
    return list(bench.tokenizer(text, add_special_tokens=False)["input_ids"])


def _text(bench: Bench, ids: list[int], plain: bool = False) -> str:
    if bench.tokenizer is None:
        return shortened(" ".join(map(str, ids)), 240)
    return shortened(bench.tokenizer.decode(ids, skip_special_tokens=plain), 10_000 if plain else 240)
