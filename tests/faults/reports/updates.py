"""Reports of runs whose updates were missing, too large or not finite."""

import math

import torch
import transformers
from torch import nn

from tests.faults.batch.parts import learns
from tests.faults.reports.props import finite, with_lora
from tests.faults.reports.source import reported
from tests.testbed import class_rows, lm_rows, same_weights, tiny_bert, tiny_gpt2, weights


@reported("peft/issues/1340", "step.nothing-trainable", stock_error="does not require grad")
def adapter_reloaded_for_inference(scene, fix):
    from peft import PeftModel

    (sound := with_lora(task_type="CAUSAL_LM")).save_pretrained(scene.folder / "adapter")
    model = PeftModel.from_pretrained(
        tiny_gpt2(), scene.folder / "adapter", is_trainable=fix.value("is_trainable", False)
    )
    return scene.ends_as(scene.trainer(model, lm_rows()), sound, lm_rows())


@reported("transformers/issues/25841", "step.no-gradient", stock_error="does not require grad")
def checkpointing_behind_frozen_embeddings(scene, fix):
    model, sound = with_lora(task_type="CAUSAL_LM"), with_lora(task_type="CAUSAL_LM")
    model.gradient_checkpointing_enable({"use_reentrant": True})
    sound.config.use_cache = False  # as under checkpointing; on some CPUs the cache changes the last bit
    if hasattr(model, "_require_grads_hooks"):  # newer releases add the remedy by themselves
        model.disable_input_require_grads()
    if fix.says("Call model.enable_input_require_grads()"):
        model.enable_input_require_grads()
    return scene.ends_as(scene.trainer(model, lm_rows()), sound, lm_rows())


@reported("peft/issues/341", "step.float16-weights")
def modules_to_save_left_in_float16(scene, fix):
    model = with_lora(tiny_bert().half(), ["query"], task_type="SEQ_CLS", modules_to_save=["word_embeddings"])
    if fix.says("Load the model with dtype=torch.float32"):
        model.float()
    return learns(scene, fix, model, class_rows(), {"optim": "adamw_torch"})


@reported("transformers/issues/33420", "step.unknown-label-name")
def wrapper_hides_the_labels_from_evaluation(scene, fix):
    class Wrapper(nn.Module):
        accepts_loss_kwargs = False

        def __init__(self):
            super().__init__()
            self.inner = tiny_bert()

        def forward(self, *args, **kwargs):
            return self.inner(*args, **kwargs)

    trainer = scene.trainer(
        Wrapper(), args={"remove_unused_columns": False, "label_names": fix.value("label_names", None)}
    )
    return trainer.evaluate(class_rows(8)).get("eval_loss") == scene.reference().evaluate(class_rows(8))["eval_loss"]


@reported("peft/issues/876", "step.new-head-frozen")
def new_head_neither_trained_nor_saved(scene, fix):
    from peft import PeftModel

    model, ids = with_lora(tiny_bert(), ["query"], **fix.keywords), torch.tensor([class_rows()[0]["input_ids"]])
    before, base = weights(model.classifier), tiny_bert()
    scene.trainer(model).train()
    model.save_pretrained(scene.folder / "adapter")
    base.classifier.reset_parameters()  # as from_pretrained draws a new head
    reloaded = PeftModel.from_pretrained(base, scene.folder / "adapter")
    return not same_weights(before, model.classifier) and reloaded(ids).logits.equal(model.eval()(ids).logits)


@reported("transformers/issues/12795", "step.stale-optimizer")
def model_reloaded_after_the_optimizer_was_made(scene, fix):
    first, twin = tiny_bert(), tiny_bert()
    first.save_pretrained(scene.folder / "saved")
    model = type(first).from_pretrained(scene.folder / "saved")
    optimizer = torch.optim.AdamW((model if fix.says("after the last change to the model") else first).parameters())
    trainer = scene.trainer(model, optimizers=(optimizer, None))
    return scene.ends_as(trainer, twin, optimizers=(torch.optim.AdamW(twin.parameters()), None))


@reported("transformers/issues/47688", "step.loss-scale")
def head_drops_the_item_count(scene, fix):
    class Head(transformers.BertForSequenceClassification):
        def forward(self, input_ids, labels, **kwargs):
            return super().forward(input_ids, labels=labels)

    model = tiny_bert(Head)
    if fix.says("set model.accepts_loss_kwargs = False"):
        model.accepts_loss_kwargs = False
    trainer = scene.trainer(model, args={"gradient_accumulation_steps": 4})
    return abs(trainer.train().training_loss - math.log(3)) < 0.2


@reported("transformers/issues/46002", "step.non-finite-weights")
def new_head_initialised_with_nan(scene, fix):
    model = tiny_bert()
    model.classifier.weight.data[1, 3] = math.nan
    if fix.says("initialise every parameter that you added"):
        model.classifier.reset_parameters()
    return learns(scene, fix, model, class_rows())


@reported("trl/issues/2564", "step.non-finite-gradient", rows=(17,))
def log_odds_of_an_empty_answer(scene):
    class OddsRatio(transformers.GPT2LMHeadModel):
        def forward(self, input_ids, labels):
            scores = super().forward(input_ids).logits[:, :-1].log_softmax(-1)
            counted = labels[:, 1:] != -100
            total = (scores.gather(-1, input_ids[:, 1:, None]).squeeze(-1) * counted).sum(-1)
            mean = total / counted.sum(-1).clamp(min=1)
            return {"loss": -nn.functional.logsigmoid(mean - torch.log1p(-mean.exp())).mean()}

    rows, model = lm_rows(), tiny_gpt2(OddsRatio)
    rows[17]["labels"] = [-100] * 8
    scene.trainer(model, rows).train()
    return finite(model)
