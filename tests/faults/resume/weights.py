"""Weights that a resume leaves as they were."""

import torch
from torch import nn
from transformers import BertForSequenceClassification

from tests.faults.case import fault, healthy
from tests.faults.resume.stages import SAVING, StopAt, resumes_identically
from tests.testbed import class_rows, device, lm_rows, same_weights, tiny_bert, tiny_gpt2


class SavedUnderAPrefix(BertForSequenceClassification):
    """Saves as a compiled model does, which no version of Trainer loads."""

    def save_pretrained(self, folder, **options):
        state = {f"_orig_mod.{name}": tensor for name, tensor in self.state_dict().items()}
        super().save_pretrained(folder, **{**options, "state_dict": state})


def prefixed():
    model = tiny_bert()
    model.__class__ = SavedUnderAPrefix
    return model


def with_adapter(seed=0):
    from peft import LoraConfig, get_peft_model

    base = tiny_gpt2()
    with torch.no_grad():
        base.transformer.wpe.weight += seed
    return get_peft_model(base, LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True))


@fault("resume.weights-reloaded")
def keys_under_a_prefix_on_resume(scene):
    return resumes_identically(scene, prefixed)


@fault("resume.weights-reloaded")
def best_model_is_never_loaded(scene):
    scores, at_step_2 = iter(range(0, -9, -1)), []
    args = {**SAVING, "eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
    model = prefixed()

    def score(_):
        at_step_2.append(model.classifier.weight.clone())
        return {"score": next(scores)}

    args["metric_for_best_model"] = "score"
    scene.trainer(model, args=args, eval_dataset=class_rows(4), compute_metrics=score).train()
    return model.classifier.weight.equal(at_step_2[0])


@fault("resume.weights-not-loaded")
def head_renamed_since_the_save(scene, fix):
    model = tiny_bert()
    if not fix.says("Build the model as the saved run did"):
        model.classifier = nn.Sequential(model.classifier)
    return resumes_identically(scene, now={"model": model})


@fault("resume.weights-not-loaded", stock_error="size mismatch")
def table_resized_since_the_save(scene, fix):
    def build():  # without dropout, since Trainer does not save the random state of the stand-in accelerator
        return tiny_bert(hidden_dropout_prob=0, attention_probs_dropout_prob=0)

    model = build()
    if not fix.says("Build the model as the saved run did"):
        model.resize_token_embeddings(120, mean_resizing=False)
    return resumes_identically(scene, build, now={"model": model})


def resumes_with_a_head_in_the_loss(scene, attached):
    def trained(make, resume=None, **given):
        model, head = tiny_bert(), nn.Linear(3, 3).to(device())
        given["optimizers"] = torch.optim.AdamW([*model.parameters(), *head.parameters()]), None
        if attached:
            model.loss_head = head
        given["compute_loss_func"] = lambda out, labels, **_: nn.functional.cross_entropy(head(out.logits), labels)
        make(model, args=SAVING, **given).train(resume_from_checkpoint=resume)
        return model

    trained(scene.trainer, callbacks=[StopAt(4)])
    return same_weights(trained(scene.trainer, resume=True), trained(scene.reference))


@fault("resume.tensors-not-saved")
def classifier_inside_the_loss(scene, fix):
    return resumes_with_a_head_in_the_loss(scene, attached=fix.says("an attribute of the model"))


@healthy()
def classifier_of_the_loss_made_an_attribute_of_the_model(scene):
    return resumes_with_a_head_in_the_loss(scene, attached=True)


@fault("resume.base-changed")
def another_base_under_the_adapter(scene, fix):
    model = with_adapter(seed=0 if fix.says("the same base model") else 1)
    return resumes_identically(scene, with_adapter, rows=lm_rows(), now={"model": model})


@healthy()
def resumed_adapter(scene):
    return resumes_identically(scene, with_adapter, rows=lm_rows())


@healthy()
def resumed_with_tied_weights(scene):
    return resumes_identically(scene, tiny_gpt2, rows=lm_rows())
