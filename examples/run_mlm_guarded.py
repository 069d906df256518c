"""Train a masked language model on your own text, with hf_guard."""

import math
from dataclasses import dataclass
from typing import Any

from transformers import AutoModelForMaskedLM, DataCollatorForLanguageModeling

import mlm_data
import training
from command_line import CommonOptions, Settings, UsageError, option


@dataclass
class Options(CommonOptions):
    dataset_name: str | None = option(None, "A dataset on the Hub, or a folder that `load_dataset` reads.")
    dataset_config_name: str | None = option(None, "Its configuration.")
    text_column: str | None = option(None, "The column that holds the text, if not `text`.")
    line_by_line: bool = option(False, "Make each line a row, rather than join the lines into full blocks.")
    mlm_probability: float = option(0.15, "The share of tokens to predict.")
    validation_split_percentage: float = option(5, "What is held out where there is no validation text.")
    preprocessing_num_workers: int | None = option(None, "Processes that tokenize.")


def run(settings: Settings) -> None:
    options, args = settings.options, settings.training
    limits = {"train": options.max_train_samples, "validation": options.max_eval_samples}
    with args.main_process_first(desc="reading and tokenizing"):
        texts = mlm_data.load(options, args.do_train, args.do_eval)
        tokenizer, length = training.load_tokenizer(options, usual_length=512)
        if tokenizer.mask_token is None:
            raise UsageError(f"{tokenizer.name_or_path} has no mask token, so it cannot train a masked language model.")
        sets = {
            name: training.first_rows(mlm_data.tokenize(split, tokenizer, length, options), limits[name])
            for name, split in texts.items()
        }

    trainer = training.make_trainer(
        settings,
        training.pretrained(AutoModelForMaskedLM, options),
        tokenizer,
        train_dataset=sets.get("train"),
        eval_dataset=sets.get("validation"),
        data_collator=DataCollatorForLanguageModeling(tokenizer, mlm_probability=options.mlm_probability),
        preprocess_logits_for_metrics=best_tokens,
        compute_metrics=accuracy,
    )
    if args.do_train:
        training.train(trainer, settings)
    if args.do_eval:
        metrics = trainer.evaluate()
        perplexity = math.inf if metrics["eval_loss"] > 700 else math.exp(metrics["eval_loss"])
        training.record(trainer, "eval", {**metrics, "eval_samples": len(sets["validation"]), "perplexity": perplexity})


def best_tokens(outputs: Any, labels: Any) -> Any:
    """All logits of an evaluation would not fit in memory."""
    return (outputs[0] if isinstance(outputs, tuple) else outputs).argmax(-1)


def accuracy(evaluated: Any) -> dict[str, float]:
    masked = evaluated.label_ids != -100
    return {"accuracy": float((evaluated.predictions == evaluated.label_ids)[masked].sum() / max(1, masked.sum()))}


def main(argv: list[str] | None = None) -> None:
    training.start(run, Options, argv)


def _mp_fn(index: int) -> None:
    main()


if __name__ == "__main__":
    main()
