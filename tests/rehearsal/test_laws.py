"""For each law, a fault that breaks it and sound set-ups that bend it."""

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import (
    BertForMaskedLM,
    BertLMHeadModel,
    DataCollatorForLanguageModeling,
    DataCollatorWithFlattening,
    GPT2ForSequenceClassification,
    LlamaForCausalLM,
    MBartConfig,
    MBartForConditionalGeneration,
    MixtralConfig,
    MixtralForCausalLM,
    Trainer,
)

from hf_guard import GuardConfig, rehearse
from tests.rehearsal.parts import (
    END,
    TURN,
    Classifier,
    codes_of,
    job,
    message,
    pad,
    ragged_rows,
    rehearsed,
    text_rows,
    tiny_llama,
    tokenizer,
)
from tests.testbed import VOCAB, device, tiny_bert, tiny_gpt2

LORA = {"r": 4, "target_modules": ["q_proj", "v_proj"]}


class Functional(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, hidden):
        return self.function(self, hidden)


class OwnLanguageModel(nn.Module):
    """It returns nothing but its loss."""

    def __init__(self, is_causal):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCAB, 16), nn.Linear(16, VOCAB)
        self.attention = Functional(lambda _, h: h + F.scaled_dot_product_attention(h / 4, h, h, is_causal=is_causal))

    def forward(self, input_ids, labels):
        logits = self.head(self.attention(self.embed(input_ids)))
        return {"loss": F.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:])}


def without_mask(rows):
    return {name: value for name, value in pad(rows).items() if name != "attention_mask"}


def test_a_mean_over_the_padding(tmp_path):
    model = Classifier(pool=lambda _, hidden, mask: hidden.mean(1))
    rehearsal = rehearsed(tmp_path, model)

    model, batch = model.cpu(), pad(ragged_rows(4))
    assert not torch.allclose(model(**batch)["logits"][0], model(**pad(ragged_rows(1)))["logits"][0], atol=1e-2)
    assert codes_of(rehearsal) == ["batch.padding-has-effect"]
    assert "first  after (Identity)" in message(rehearsal, "batch.padding-has-effect")


def test_a_wrapper_that_keeps_the_mask_from_its_encoder(tmp_path):
    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = tiny_bert(initializer_range=0.2)

        def forward(self, input_ids, attention_mask, labels):
            return self.encoder(input_ids, labels=labels)

    assert "layer.0.attention.self" in message(rehearsed(tmp_path, Wrapper()), "batch.padding-has-effect")


def test_a_recurrent_layer_that_runs_over_the_rows(tmp_path):
    rehearsal = rehearsed(tmp_path, Classifier(mix=nn.GRU(16, 16)))
    assert "first  mix (GRU)" in message(rehearsal, "batch.rows-interact")


def test_dropout_that_stays_on_in_evaluation(tmp_path):
    rehearsal = rehearsed(tmp_path, Classifier(after=Functional(lambda _, hidden: F.dropout(hidden, 0.1))))
    assert codes_of(rehearsal) == ["step.eval-not-repeatable"]
    assert "first  after (Functional)" in message(rehearsal, "step.eval-not-repeatable")


@pytest.mark.parametrize("is_causal", [False, True])
def test_attention_to_later_tokens(tmp_path, is_causal):
    rehearsal = rehearsed(tmp_path, OwnLanguageModel(is_causal), text_rows(), data_collator=without_mask)
    assert rehearsal["later tokens"].status == ("held" if is_causal else "failed")
    assert is_causal or "first  attention (Functional)" in message(rehearsal, "batch.sees-later-tokens")


def test_an_encoder_trained_on_the_next_token(tmp_path):
    model = tiny_bert(BertLMHeadModel, initializer_range=0.2)
    assert rehearsed(tmp_path, model, text_rows())["later tokens"].status == "failed"


@pytest.mark.parametrize("with_mask", [True, False])
def test_packed_documents(tmp_path, with_mask):
    def packed(rows):
        batch = DataCollatorWithFlattening()(rows)
        return {**batch, "attention_mask": torch.ones_like(batch["input_ids"])} if with_mask else batch

    rehearsal = rehearsed(tmp_path, tiny_llama(use_cache=False), text_rows(), data_collator=packed)
    assert codes_of(rehearsal) == ["batch.documents-interact"] * with_mask
    assert rehearsal["packed documents"].status == ("failed" if with_mask else "held")
    assert not with_mask or "layers.0.self_attn" in message(rehearsal, "batch.documents-interact")


@pytest.mark.parametrize("drops", [True, False])
def test_a_loss_that_drops_the_number_of_items(tmp_path, drops):
    class OwnLoss(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return super().compute_loss(model, inputs, return_outputs, None if drops else num_items_in_batch)

    trainer = job(tmp_path, tiny_llama(), text_rows(), base=OwnLoss, args={"gradient_accumulation_steps": 4})
    rehearsal = rehearse(trainer, GuardConfig(ignore=["step.loss-scale"]))
    assert codes_of(rehearsal) == ["step.accumulation-differs"] * drops
    assert not drops or "give 4 times the gradient" in message(rehearsal, "step.accumulation-differs")


def test_a_subclass_that_gives_no_number_of_items(tmp_path):
    class NoCount(Trainer):
        def get_batch_samples(self, *args):
            return super().get_batch_samples(*args)[0], None

    rehearsal = rehearsed(tmp_path, tiny_llama(), text_rows(), base=NoCount, args={"gradient_accumulation_steps": 4})
    assert rehearsal.findings == []


@pytest.mark.parametrize("frozen", [True, False])
def test_reentrant_checkpointing_after_frozen_embeddings(tmp_path, frozen):
    mix = Functional(lambda self, hidden: checkpoint(self.layer, hidden, use_reentrant=True))
    mix.layer = nn.Linear(16, 16)
    model = Classifier(mix=mix)
    model.embed.requires_grad_(not frozen)
    rehearsal = rehearsed(tmp_path, model)
    assert rehearsal["checkpointing"].status == ("failed" if frozen else "held")
    assert not frozen or "mix.layer.bias, whose gradient is missing" in message(rehearsal, "step.checkpointing-differs")


@pytest.mark.parametrize("merged", [True, False])
def test_an_adapter_on_a_base_that_was_never_saved(tmp_path, merged):
    tiny_llama().save_pretrained(tmp_path / "base")
    base = LlamaForCausalLM.from_pretrained(tmp_path / "base")
    if merged:
        base = get_peft_model(base, LoraConfig(**LORA, init_lora_weights=False)).merge_and_unload()
        vars(base).pop("peft_config", None)
    model = get_peft_model(base, LoraConfig(**LORA, task_type="CAUSAL_LM"))
    rehearsal = rehearsed(tmp_path / "run", model, text_rows())
    assert codes_of(rehearsal) == ["resume.reload-differs"] * merged
    assert not merged or "model.layers.0.self_attn.q_proj.weight" in message(rehearsal, "resume.reload-differs")


def test_a_layer_that_the_config_does_not_know(tmp_path):
    model = tiny_bert()
    model.bert.pooler.activation = nn.ReLU()
    assert "pooler.activation" in message(rehearsed(tmp_path, model), "resume.reload-differs")


def test_a_head_that_the_config_does_not_know(tmp_path):
    model = tiny_bert()
    model.classifier, model.num_labels = nn.Linear(16, 5), 5
    assert "classifier.weight has the shape [5, 16]" in message(rehearsed(tmp_path, model), "resume.reload-differs")


def test_a_head_inside_the_loss(tmp_path):
    class Loss(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(3, 3)

        def forward(self, outputs, labels, num_items_in_batch=None):
            return F.cross_entropy(self.head(outputs["logits"]), labels)

    model, loss = tiny_bert(), Loss().to(device())
    optimizer = torch.optim.AdamW([*model.parameters(), *loss.parameters()])
    rehearsal = rehearsed(tmp_path, model, compute_loss_func=loss, optimizers=(optimizer, None))
    assert "compute_loss_func.head.weight" in message(rehearsal, "resume.next-step-differs")


def test_a_counter_that_no_checkpoint_holds(tmp_path):
    class Annealing(Trainer):
        calls = 0

        def compute_loss(self, model, inputs, return_outputs=False, **kwargs):
            self.calls += model.training
            loss, outputs = super().compute_loss(model, inputs, True)
            return (loss, outputs) if return_outputs else loss * min(1, self.calls / 10)

    assert "has a loss of" in message(rehearsed(tmp_path, base=Annealing), "resume.next-step-differs")


def test_softmax_before_cross_entropy(tmp_path):
    rehearsal = rehearsed(tmp_path, Classifier(loss=lambda logits, labels: F.cross_entropy(logits.softmax(-1), labels)))
    assert codes_of(rehearsal) == ["step.cannot-learn"]
    assert "softmax before cross_entropy" in message(rehearsal, "step.cannot-learn")


def test_rows_too_short_for_a_label_are_not_the_ones_to_learn(tmp_path):
    rows = [*text_rows(60), *({"input_ids": [7] * size, "labels": [-100] * size} for size in (2, 3, 4, 5))]
    assert rehearsed(tmp_path, tiny_llama(), rows)["learning"].status == "held"


@pytest.mark.parametrize("tokenized", [True, False])
def test_an_end_token_at_which_generate_does_not_stop(tmp_path, tokenized):
    options = {"processing_class": tokenizer()} if tokenized else {}
    rehearsal = rehearsed(tmp_path, tiny_llama(), text_rows(end=TURN), **options)
    assert "generate stops only at the ids [2]" in message(rehearsal, "step.generation-runs-on")


def test_labels_shifted_twice(tmp_path):
    rows = [{**row, "labels": [*row["labels"][1:], -100]} for row in text_rows()]
    rehearsal = rehearsed(tmp_path, tiny_llama(), rows, processing_class=tokenizer())
    assert "wanted w5 w73 </s>" in message(rehearsal, "step.generation-differs")


@pytest.mark.parametrize("matter", [True, False])
def test_token_types_that_generate_does_not_get(tmp_path, matter):
    def with_types(rows):
        return {**(batch := pad(rows)), "moe_token_type_ids": batch["attention_mask"]}

    def route(module, args, kwargs):
        model.lm_head.sign = -1 if "moe_token_type_ids" in kwargs else 1

    model, rows = tiny_llama(), text_rows()
    if matter:
        model.register_forward_pre_hook(route, with_kwargs=True)
        model.lm_head.register_forward_hook(lambda head, args, logits: head.sign * logits)
    else:  # they excuse no labels that are shifted twice
        rows = [{**row, "labels": [*row["labels"][1:], -100]} for row in rows]
    verdict = rehearsed(tmp_path, model, rows, data_collator=with_types)["generation"]
    assert verdict.status == ("undecided" if matter else "failed")
    assert not matter or "learned it with moe_token_type_ids" in verdict.detail


@pytest.mark.parametrize("gaps", [True, False])
def test_an_encoder_decoder_that_fills_gaps_has_no_answer_to_generate(tmp_path, gaps):
    torch.manual_seed(0)
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    sizes = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    tokens = {"vocab_size": VOCAB, "pad_token_id": 0, "bos_token_id": 1, "decoder_start_token_id": END}
    model = MBartForConditionalGeneration(MBartConfig(d_model=32, max_position_embeddings=32, **sizes, **tokens))
    rehearsal = rehearsed(tmp_path, model, text_rows(prompt=3 if gaps else 0))
    assert (rehearsal.findings, rehearsal["generation"].status) == ([], "not tried" if gaps else "held"), str(rehearsal)


class ResetsPadding(LlamaForCausalLM):
    @classmethod
    def from_pretrained(cls, *args, **kwargs):
        model = super().from_pretrained(*args, **kwargs)
        model.get_input_embeddings().weight.data[model.config.pad_token_id] = 0
        return model


@pytest.mark.parametrize("tied", [True, False])
def test_a_padding_row_that_is_reset_on_loading_matters_only_if_it_is_trained(tmp_path, tied):
    model = ResetsPadding(tiny_llama(tie_word_embeddings=tied).config)
    assert rehearsed(tmp_path, model, text_rows())["reload"].status == ("failed" if tied else "held")


class Contrastive(Classifier):
    def forward(self, input_ids, attention_mask, labels=None):
        pooled = self.pool(self, self.embed(input_ids), attention_mask)
        scores = pooled @ self.mix(pooled).T + self.head(pooled)[:, :1].T
        return {"loss": F.cross_entropy(scores, torch.arange(len(scores), device=scores.device)), "logits": scores}


def experts():
    torch.manual_seed(0)
    return MixtralForCausalLM(MixtralConfig(**tiny_llama().config.to_diff_dict(), num_local_experts=4))


def masked_language_model():
    words = tokenizer()
    words.mask_token = "<unk>"
    rows = [{"input_ids": row["input_ids"] * 2} for row in ragged_rows()]
    return {"model": tiny_bert(BertForMaskedLM), "rows": rows, "data_collator": DataCollatorForLanguageModeling(words)}


NO_SAVES = {"save_strategy": "no"}
SOUND = {
    "BatchNorm": lambda: {"model": Classifier(after=nn.BatchNorm1d(16))},
    "BatchNorm without statistics": lambda: {
        "model": Classifier(after=nn.BatchNorm1d(16, track_running_stats=False)),
        "eval_dataset": ragged_rows(8),
    },
    "a sum of zero embeddings": lambda: {
        "model": Classifier(nn.Identity(), lambda _, h, mask: h.sum(1) / mask.sum(1, keepdim=True), padding_idx=0)
    },
    "pooling by the padding id": lambda: {
        "model": tiny_gpt2(GPT2ForSequenceClassification, pad_token_id=0, num_labels=3)
    },
    "a contrastive loss": lambda: {"model": Contrastive(), "args": {"prediction_loss_only": True}},
    "experts": lambda: {"model": experts(), "rows": text_rows(), "args": NO_SAVES},
    "label smoothing": lambda: {"model": tiny_bert(), "args": {"label_smoothing_factor": 0.3}},
    "a masked language model": masked_language_model,
    "a small adapter": lambda: {
        "model": get_peft_model(tiny_llama(), LoraConfig(r=1, target_modules=["q_proj"], task_type="CAUSAL_LM")),
        "rows": text_rows(),
        "args": {
            "gradient_checkpointing": True,
            "gradient_checkpointing_kwargs": {"use_reentrant": False},
            "warmup_steps": 100,
        },
    },
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_set_up_draws_no_finding(tmp_path, name):
    options = SOUND[name]()
    trainer = job(tmp_path, **{**options, "args": {"gradient_accumulation_steps": 2, **options.get("args", {})}})
    trainer.model_accepts_loss_kwargs &= "Causal" in type(trainer.model).__name__  # the others return a plain mean
    rehearsal = rehearse(trainer)
    assert rehearsal.findings == [], str(rehearsal)
    assert [each for each in rehearsal.experiments if "it raised" in each.detail] == []
    assert rehearsal["same twice"].status == "held"
    assert rehearsal["next step"].status == ("not tried" if name == "experts" else "held")
