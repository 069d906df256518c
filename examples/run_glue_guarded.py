"""Fine-tune a model on a GLUE task, or on your own labelled sentences, with hf_guard."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from datasets import Dataset
from transformers import AutoConfig, AutoModelForSequenceClassification, DataCollatorWithPadding, Trainer

import glue_data
import training
from command_line import CommonOptions, Settings, option
from glue_tasks import TASKS, Task


@dataclass
class Options(CommonOptions):
    task_name: str | None = option(None, f"One of {', '.join(TASKS)}.")
    data_dir: str | None = option(None, "GLUE's original TSV files. Without it, the task comes from the Hub.")
    test_file: str | None = option(None, "The rows for --do_predict.")
    text_columns: list[str] | None = option(None, "The one or two columns of your files that hold the text.")
    label_column: str | None = option(None, "The column of your files that holds the label, if not `label`.")
    max_predict_samples: int | None = option(None, "Predict the first rows only.")
    ignore_mismatched_sizes: bool = option(False, "Replace a trained head that has another number of labels.")


def run(settings: Settings) -> None:
    options, args = settings.options, settings.training
    limits = {
        "train": options.max_train_samples,
        "validation": options.max_eval_samples,
        "test": options.max_predict_samples,
    }
    wanted = [kind for kind, used in zip(limits, (args.do_train, args.do_eval, args.do_predict), strict=True) if used]
    task, rows = glue_data.load(options, wanted)
    tokenizer, length = training.load_tokenizer(options, usual_length=128)
    model, head_order = load_model(options, task, tokenizer)

    def encode(batch: dict[str, list[Any]]) -> Any:
        texts = [batch[name] for name in ("text_0", "text_1") if name in batch]
        padding = "max_length" if options.pad_to_max_length else False
        encoded = tokenizer(*texts, truncation=True, max_length=length, padding=padding)
        if "label" in batch:
            encoded["labels"] = [head_order[label] for label in batch["label"]] if task.labels else batch["label"]
        return encoded

    with args.main_process_first(desc="tokenizing"):
        sets = {
            name: training.first_rows(split, limits[name.partition("_")[0]]).map(
                encode, batched=True, remove_columns=split.column_names
            )
            for name, split in rows.items()
        }
    validation = [split for name, split in sets.items() if name.startswith("validation")]
    trainer = training.make_trainer(
        settings,
        model,
        tokenizer,
        train_dataset=sets.get("train"),
        eval_dataset=next(iter(validation), None),
        data_collator=DataCollatorWithPadding(tokenizer, pad_to_multiple_of=8 if args.fp16 or args.bf16 else None),
        compute_metrics=task.score,
    )

    if args.do_train:
        training.train(trainer, settings)
    if args.do_eval:
        metrics: dict[str, float] = {}
        for prefix, split in zip(("eval", "eval_mm"), validation, strict=False):
            metrics |= {**trainer.evaluate(split, metric_key_prefix=prefix), f"{prefix}_samples": len(split)}
        training.record(trainer, "eval", metrics)
    for name, split in sets.items():
        if name.startswith("test"):
            stem = "_".join(filter(None, ["predict_results", glue_data.plain(options.task_name or "")]))
            write_predictions(trainer, task, split, Path(args.output_dir, f"{stem}{name.removeprefix('test')}.txt"))


def load_model(options: Options, task: Task, tokenizer: Any) -> tuple[Any, list[int]]:
    """The model, and the place in its head of each of the task's labels. A head that knows them keeps its order."""
    known = {glue_data.plain(name): int(at) for at, name in training.pretrained(AutoConfig, options).id2label.items()}
    names = [glue_data.plain(label) for label in task.labels]
    order = [known[name] for name in names] if sorted(known) == sorted(names) else list(range(len(names)))
    id2label = dict(sorted(zip(order, task.labels, strict=True))) or {0: "score"}
    model = training.pretrained(
        AutoModelForSequenceClassification,
        options,
        id2label=id2label,
        label2id={label: at for at, label in id2label.items()},
        problem_type="single_label_classification" if task.labels else "regression",
        ignore_mismatched_sizes=options.ignore_mismatched_sizes,
    )
    if model.config.pad_token_id is None:
        model.config.pad_token_id = tokenizer.pad_token_id
    return model, order


def write_predictions(trainer: Trainer, task: Task, split: Dataset, file: Path) -> None:
    guesses = task.predictions(trainer.predict(split).predictions)
    if trainer.is_world_process_zero():
        words = [trainer.model.config.id2label[int(guess)] if task.labels else f"{guess:.3f}" for guess in guesses]
        lines = ["index\tprediction", *(f"{index}\t{word}" for index, word in enumerate(words))]
        file.write_text("\n".join(lines) + "\n", encoding="utf-8")


def main(argv: list[str] | None = None) -> None:
    training.start(run, Options, argv)


def _mp_fn(index: int) -> None:
    main()


if __name__ == "__main__":
    main()
