"""Evaluation and prediction."""

import numpy as np
import torch
from torch.utils.data import DataLoader
from transformers import (
    BertForQuestionAnswering,
    BertForTokenClassification,
    BertModel,
    DataCollatorForTokenClassification,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    Trainer,
    default_data_collator,
)

from tests.habits.parts import Bag, held_out, held_out_batch, lm_held_out, on, tiny_llama, tiny_t5
from tests.habits.playing import habit
from tests.habits.test_loaders import Stream
from tests.testbed import class_rows, tiny_bert, tiny_gpt2
from tests.testbed.words import tiny_tokenizer


def metrics_seen_by(run):
    def compute(prediction, compute_result=True):
        run.see(type(prediction.predictions).__name__, list(prediction), compute_result)
        return {"score": 1.0}

    return compute


@habit
def test_evaluation_and_prediction_with_no_training(run):
    trainer = run.trainer(compute_metrics=metrics_seen_by(run))
    run.see(trainer.evaluate(run.rows(10)), trainer.predict(held_out(5)))


@habit
def test_prediction_on_rows_with_no_labels(run):
    run.see(run.trainer().predict([{"input_ids": row["input_ids"]} for row in run.rows(10)]))


@habit
def test_placeholder_labels_of_a_test_set_are_dropped_by_prediction_step(run):
    class Unlabelled(Trainer):
        def prediction_step(self, model, inputs, *args, **options):
            return super().prediction_step(model, {"input_ids": inputs["input_ids"]}, *args, **options)

    run.see(run.trainer(base=Unlabelled).predict([{**row, "labels": -1} for row in run.rows(10)]))


@habit
def test_a_frozen_encoder_only_extracts_features(run):
    model = tiny_bert(BertModel).requires_grad_(False)
    run.see(run.trainer(model).predict([{"input_ids": row["input_ids"]} for row in held_out()]))


@habit
def test_several_evaluation_sets(run):
    sets = {"news": held_out(), "web": class_rows(3, seed=2)}
    run.see(run.train(eval_dataset=sets, args={"eval_strategy": "epoch"}).evaluate("web"))


@habit
def test_the_training_set_is_evaluated_afterwards(run):
    trainer = run.train()
    run.see(trainer.evaluate(trainer.train_dataset, metric_key_prefix="train"))


@habit
def test_an_evaluation_stream_of_unknown_length(run):
    run.see(run.trainer(compute_metrics=metrics_seen_by(run)).evaluate(Stream(held_out(7))))


@habit
def test_an_evaluation_set_of_one_row(run):
    run.see(run.trainer(compute_metrics=metrics_seen_by(run)).predict(held_out(1)))


@habit
def test_metrics_get_inputs_and_losses(run):
    args = {"include_for_metrics": ["inputs", "loss"], "eval_accumulation_steps": 1}
    run.see(run.trainer(compute_metrics=metrics_seen_by(run), args=args).evaluate(run.rows(10)))


@habit
def test_metrics_are_computed_batch_by_batch(run):
    run.see(run.trainer(compute_metrics=metrics_seen_by(run), args={"batch_eval_metrics": True}).evaluate(run.rows(10)))


@habit
def test_batches_are_not_concatenated(run):
    run.see(run.trainer(args={"eval_do_concat_batches": False}).predict(run.rows(10)))


@habit
def test_logits_are_reduced_before_they_are_kept(run):
    def reduce(logits, labels):
        return logits.argmax(-1), logits.amax(-1)

    trainer = run.trainer(tiny_llama(), compute_metrics=metrics_seen_by(run), preprocess_logits_for_metrics=reduce)
    run.see(trainer.evaluate(lm_held_out()))


@habit
def test_each_batch_is_padded_to_another_length(run):
    rows = [{"input_ids": row["input_ids"][: 2 + n], "labels": [1] * (2 + n)} for n, row in enumerate(held_out())]
    collator = DataCollatorForTokenClassification(tiny_tokenizer())
    run.see(run.trainer(tiny_bert(BertForTokenClassification), data_collator=collator).predict(rows))


@habit
def test_hidden_states_are_among_the_predictions(run):
    trainer = run.trainer(tiny_bert(output_hidden_states=True))
    run.see(trainer.predict(held_out()), trainer.predict(held_out(), ignore_keys=["hidden_states"]))


@habit
def test_metrics_may_be_nan_lists_and_arrays(run):
    def compute(prediction):
        return {"correlation": float("nan"), "per_class": [0.5, 1.0], "confusion": np.eye(3), "report": "fine"}

    run.train(eval_dataset=held_out(), compute_metrics=compute, args={"eval_strategy": "epoch"})


@habit
def test_the_model_returns_one_output_for_each_token_of_the_batch(run):
    class Flat(Bag):
        def forward(self, input_ids, labels):
            return {**super().forward(input_ids, labels), "tokens": self.table(input_ids).flatten(0, 1)}

    run.see(run.trainer(Flat()).predict(held_out(8)))


@habit
def test_prediction_step_returns_one_summary_for_each_batch(run):
    class Summing(Trainer):
        def prediction_step(self, *args, **options):
            loss, logits, labels = super().prediction_step(*args, **options)
            return loss, (logits.argmax(-1) == labels).sum()[None], torch.tensor([len(labels)])

    run.see(run.trainer(base=Summing, compute_metrics=metrics_seen_by(run)).evaluate(run.rows(10)))


@habit
def test_prediction_step_returns_nothing_and_keeps_its_own_results(run):
    class Keeping(Trainer):
        def prediction_step(self, model, inputs, *args, **options):
            run.see(model(**inputs).logits)
            return None, None, None

    run.see(run.trainer(base=Keeping).evaluate(held_out()))


@habit
def test_prediction_step_returns_dictionaries(run):
    class Naming(Trainer):
        def prediction_step(self, *args, **options):
            loss, logits, labels = super().prediction_step(*args, **options)
            return loss, {"logits": logits, "best": [logits.argmax(-1)]}, {"gold": labels}

    run.see(run.trainer(base=Naming).predict(held_out()))


@habit
def test_evaluate_calls_the_loop_itself_and_post_processes(run):
    class Answering(Trainer):
        def evaluate(self, eval_dataset=None, ignore_keys=None, metric_key_prefix="eval"):
            output = self.evaluation_loop(self.get_eval_dataloader(eval_dataset), "Evaluation", False)
            metrics = {"eval_span": float(output.predictions[0].argmax(-1).mean())}
            self.log(metrics)
            self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
            return metrics

    rows = [{"input_ids": row["input_ids"], "start_positions": 1, "end_positions": 3} for row in run.rows()]
    evaluation = [{"input_ids": row["input_ids"]} for row in held_out()]
    model = tiny_bert(BertForQuestionAnswering, num_labels=2)
    run.train(model, rows, base=Answering, eval_dataset=evaluation, args={"eval_strategy": "epoch"})


@habit
def test_the_evaluation_loop_is_given_an_own_loader(run):
    loader = DataLoader(held_out(), 4, collate_fn=default_data_collator)
    run.see(run.trainer().evaluation_loop(loader, description="Own", metric_key_prefix="own"))


@habit
def test_evaluate_is_a_benchmark_with_no_loader(run):
    class Benchmarked(Trainer):
        def evaluate(self, *args, **options):
            with torch.inference_mode():
                return {"eval_score": self.model.eval()(**held_out_batch()).loss.item()}

    run.train(base=Benchmarked, eval_dataset=held_out(), args={"eval_strategy": "steps", "eval_steps": 2})


@habit
def test_evaluation_under_inference_mode_comes_before_training(run):
    trainer = run.trainer()
    with torch.inference_mode():
        run.see(trainer.evaluate(held_out()))
    trainer.train()


@habit
def test_a_callback_reads_the_evaluation_loader_again(run):
    reading = on(evaluate=lambda event: run.see([event.model(**batch).logits for batch in event.eval_dataloader]))
    run.train(eval_dataset=held_out(), callbacks=[reading], args={"eval_strategy": "epoch"})


@habit
def test_compute_metrics_predicts_on_another_set(run):
    def compute(prediction):
        if len(prediction.label_ids) == 6:
            run.see(trainer.predict(held_out(3)))
        return {"score": 1.0}

    trainer = run.trainer(compute_metrics=compute)
    run.see(trainer.evaluate(held_out(6)))


@habit
def test_an_encoder_decoder_is_evaluated_by_generating(run):
    args = run.args(Seq2SeqTrainingArguments, predict_with_generate=True, generation_max_length=10)
    rows, evaluation = ([{**r, "labels": [*r["labels"][2:], 2]} for r in s] for s in (run.lm_rows(), lm_held_out()))
    run.see(run.train(tiny_t5(), rows, base=Seq2SeqTrainer, args=args).predict(evaluation, num_beams=2))


@habit
def test_a_decoder_generates_from_prompts_whose_labels_are_only_the_answers(run):
    class Generating(Seq2SeqTrainer):
        def prediction_step(self, model, inputs, *args, **options):
            labels = inputs.pop("labels")
            _, tokens, _ = super().prediction_step(model, inputs, *args, **options)
            return None, tokens, labels

    args = run.args(Seq2SeqTrainingArguments, predict_with_generate=True)
    prompts = [{**row, "labels": [7, 8, 2]} for row in lm_held_out()]
    run.see(run.trainer(tiny_gpt2(pad_token_id=0), base=Generating, args=args).predict(prompts, max_length=11))


@habit
def test_compute_metrics_is_an_object_that_the_loop_resets(run):
    class Accuracy:
        def reset(self):
            run.see("reset")

        def __call__(self, evaluated):
            return {"accuracy": (evaluated.predictions.argmax(-1) == evaluated.label_ids).mean()}

    class Resetting(Trainer):
        def evaluation_loop(self, *args, **options):
            run.see(type(self.compute_metrics) is Accuracy, self.compute_metrics.reset())
            return super().evaluation_loop(*args, **options)

    run.see(run.trainer(base=Resetting, compute_metrics=Accuracy()).evaluate(held_out()))


@habit
def test_a_callback_adds_the_metric_that_chooses_the_best_model(run):
    args = {"eval_strategy": "epoch", "save_strategy": "best", "metric_for_best_model": "bleu"}
    scoring = on(evaluate=lambda event: event.metrics.update(eval_bleu=1.0))
    run.train(Bag(), eval_dataset=held_out(), callbacks=[scoring], args=args)


@habit
def test_prediction_on_rows_whose_labels_are_all_ignored(run):
    run.see(run.trainer(tiny_llama()).predict([{**row, "labels": [-100] * 8} for row in lm_held_out()]))
