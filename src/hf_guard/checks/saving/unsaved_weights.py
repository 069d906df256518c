"""Weights that train, but that the saved adapter will not bring back."""

import re
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from hf_guard.api import Check, Code, Findings, Step, is_library, listing, plural
from hf_guard.api.model import buffer_of, inner_model
from hf_guard.api.pretrained import has_adapter, plain_name, pretrained_parts, readable, source_of, tables

_PEFT_PREFIX = re.compile(r"^(_orig_mod\.)?(base_model\.(model\.)?)?")


class UnsavedWeights(Check):
    codes = (
        Code(
            "step.trained-but-not-saved",
            meaning="A model with an adapter is saved as that adapter alone. Other weights that you unfroze train too, "
            "and are lost, and so are the running statistics of BatchNorm. An adapter that was wrapped twice "
            "is saved under names that no reload finds.",
            response="Warns before the first step, or after it for running statistics.",
            fix="Name those modules in modules_to_save, instead of unfreezing them.",
            bad="model = get_peft_model(model, config); model.classifier.requires_grad_(True)",
            good='LoraConfig(target_modules=["query"], modules_to_save=["classifier"])',
            once=True,
        ),
    )

    def __init__(self) -> None:
        self._counters: dict[str, tuple[Any, Tensor]] = {}
        """By name: each normalisation layer outside the adapter, and how many batches it had seen."""

    def on_prepare(self) -> Findings:
        run, model = self.run, self.run.model
        if not has_adapter(model) or not hasattr(model, "save_pretrained") or not is_library(model.save_pretrained):
            self.does_not_apply()
            return
        self._counters = {
            _PEFT_PREFIX.sub("", name): (module, counter.clone())
            for name, module in model.named_modules()
            if (counter := buffer_of(module, "num_batches_tracked")) is not None
            and not {"modules_to_save", "original_module"}.intersection(name.split("."))
            and getattr(module, "momentum", None) != 0
            and not run.backend.lazy
        }
        if not self._counters:
            self.retire()
        self._compare_base(next(pretrained_parts(model), None))
        if sum("get_base_model" in dir(type(module)) for module in model.modules()) > 1:
            yield self.finding(
                "The model is a PeftModel inside a PeftModel. Its weights are saved under a doubled prefix, and "
                "PeftModel.from_pretrained on the base model loads none of them.",
                fix="Call get_peft_model once, on the base model. Give TRL a PeftModel or a peft_config, not both.",
            )
        if lost := self._left_out(model):
            what = f"{plural(len(lost), 'tensor')} that this run trains"
            modules = [name.rpartition(".")[0] or name for name in lost]
            yield from self._report(what, lost, None if all(name.endswith(".bias") for name in lost) else modules)

    def on_update(self, step: Step) -> Findings:
        self.retire()
        counters = self._counters.items()
        if moved := [name for name, (module, before) in counters if int(module.num_batches_tracked) != int(before)]:
            yield from self._report("the running statistics that this run changes", moved, moved)

    def _report(self, what: str, lost: list[str], modules: list[str] | None) -> Findings:
        message = f"The saved adapter will lack {what}: {listing(lost, 3)}."
        if "saving" in self.run.user_overrides or self.run.plan.has_user_callback("on_save"):
            self.run.note(f"{message} Your own code has to save them.")
            return
        config, setting = next(iter(self.run.model.peft_config.values())), 'bias="all"'
        if modules:
            short = modules if len(set(modules)) <= 4 else [_last_name(name) for name in modules]
            setting = f"modules_to_save={sorted({*short, *(config.modules_to_save or ())})}"
        yield self.finding(message, fix=f"{type(config).__name__}(..., {setting})", field=lost[0])

    def _compare_base(self, base: Any) -> None:
        """A user who merges an earlier adapter may do so again before each load, so this is only a note."""
        starts = [getattr(config, "init_lora_weights", True) for config in self.run.model.peft_config.values()]
        if base is None or any(isinstance(start, str) and start != "gaussian" for start in starts):
            return  # PiSSA and its like change the base, and do so again on loading
        source = source_of(self.run, base)
        if source.vocab_size and (size := getattr(base.config, "vocab_size", None)) not in (None, source.vocab_size):
            self.run.note(
                f"The embeddings were resized, so the adapter will not load onto {source.name} as it is. "
                f"Call resize_token_embeddings({size}) on that model first."
            )
        layers = (each for each in base.named_parameters() if each[0].endswith(".base_layer.weight"))
        for name, weight in islice(layers, 4):
            stored = source.tensors.get(plain_name(name))
            if stored is None or not readable(self.run, weight) or stored.shape != weight.shape:
                continue
            # Rounding to 16 bits on loading is no change.
            if not torch.allclose(stored.read(slice(1)).float(), weight[:1].detach().float().cpu(), 2**-7, 1e-7):
                self.run.note(
                    f"The adapter trains on a base whose {plain_name(name)} differs from that in {source.name}, "
                    "which the saved adapter will name. Save this base too, and load the adapter onto it."
                )
                return

    def _left_out(self, model: Any) -> list[str]:
        """PEFT saves what has an adapter's name in its path, and in some cases the biases and the embeddings."""
        configs = model.peft_config
        adapters = [f".{name}." for name in configs]
        biases = any(getattr(config, "bias", "none") != "none" for config in configs.values())
        outside = {
            plain_name(_PEFT_PREFIX.sub("", name)): parameter
            for name, parameter in model.named_parameters()
            if parameter.requires_grad
            and not any(adapter in f"{name}." for adapter in adapters)
            and not (biases and name.endswith("bias"))
        }
        saved = self._saved_embeddings(model) if outside else set()
        return [name for name, parameter in outside.items() if id(parameter) not in saved]

    def _saved_embeddings(self, model: Any) -> set[int]:
        if (base := next(pretrained_parts(inner_model(model)), None)) is None:
            return set()
        source, found = source_of(self.run, base), [table for table in tables(base) if table is not None]
        resized = getattr(base.config, "vocab_size", None) not in (None, source.vocab_size)
        if any("base_layer" in table._modules for table in found) or (source.name and resized):
            return {id(parameter) for table in found for parameter in table.parameters()}
        return set()


def _last_name(path: str) -> str:
    """PEFT matches the end of a path. A number alone would match too much."""
    return re.sub(r".*?([^.]*[^.\d][^.]*(\.\d+)*)$", r"\1", path)
