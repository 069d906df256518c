"""Models and data that look wrong and are not."""

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

from tests.habits.parts import (
    DECODER,
    LAYERS,
    Bag,
    Regressor,
    feature_rows,
    held_out,
    host_only,
    on,
    tiny_llama,
    with_loss,
)
from tests.habits.playing import habit
from tests.testbed import VOCAB, device, lm_rows, tiny_bert, tiny_gpt2
from tests.testbed.words import tiny_tokenizer

LONG = {"num_train_epochs": 8}
VISION = {**LAYERS, "image_size": 8, "patch_size": 4}


def with_images(rows, token, count):
    for row in rows:
        row["input_ids"][2 : 2 + count] = [token] * count
        row["labels"][2 : 2 + count] = [-100] * count
        row["pixel_values"] = torch.randn(3, 8, 8)
    return rows


@habit
def test_gemma_3_has_its_image_token_past_the_table(run):
    config = hf.Gemma3Config(
        text_config={**DECODER, "head_dim": 8}, vision_config=VISION, mm_tokens_per_image=1, image_token_index=VOCAB
    )
    rows = with_images(run.lm_rows(12), VOCAB, 1)
    rows = [{**row, "token_type_ids": [int(word == VOCAB) for word in row["input_ids"]]} for row in rows]
    run.train(hf.Gemma3ForConditionalGeneration(config), rows)


def tiny_llava():
    config = hf.LlavaConfig(
        text_config=hf.LlamaConfig(**DECODER),
        vision_config=hf.CLIPVisionConfig(**VISION),
        image_token_index=4,
        vision_feature_layer=-1,
    )
    return hf.LlavaForConditionalGeneration(config)


@habit
def test_llava_trains_only_its_projector(run):
    model = tiny_llava().requires_grad_(False)
    model.model.multi_modal_projector.requires_grad_(True)
    run.train(model, with_images(run.lm_rows(12), 4, 4))


@habit
def test_a_vision_tower_gets_no_gradient_from_text_alone(run):
    run.train(tiny_llava(), run.lm_rows(), args={"num_train_epochs": 8})


@habit
def test_mllama_has_more_rows_in_its_table_than_in_its_head(run):
    from transformers.models.mllama.configuration_mllama import MllamaTextConfig

    config = MllamaTextConfig(**DECODER, cross_attention_layers=[], rope_scaling={"rope_type": "default"})
    rows = run.lm_rows()
    for row in rows:
        row["input_ids"][3], row["labels"][3] = VOCAB + 3, -100
    run.train(hf.MllamaForCausalLM(config), rows)


@habit
def test_the_table_is_larger_than_the_tokenizer(run):
    run.train(tiny_bert(vocab_size=128), processing_class=tiny_tokenizer())


@habit
def test_the_tokenizer_has_added_tokens_that_the_data_never_uses(run):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<image>"])
    run.train(processing_class=tokenizer)


@habit
def test_one_micro_batch_has_every_label_ignored(run):
    rows = run.lm_rows()
    rows[3]["labels"] = [-100] * 8
    run.train(tiny_llama(), rows, args={"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4})


@habit
def test_segmentation_ignores_label_255(run):
    sizes = {
        "depths": [1],
        "sr_ratios": [1],
        "hidden_sizes": [8],
        "patch_sizes": [3],
        "strides": [2],
        "mlp_ratios": [1],
    }
    config = hf.SegformerConfig(num_encoder_blocks=1, num_attention_heads=[1], decoder_hidden_size=8, **sizes)
    rows = [{"pixel_values": torch.randn(3, 8, 8), "labels": torch.randint(2, (8, 8))} for _ in range(12)]
    for row in rows:
        row["labels"][0] = 255
    run.train(hf.SegformerForSemanticSegmentation(config), rows)


@habit
def test_answer_positions_past_the_end_are_clamped(run):
    rows = [
        {"input_ids": row["input_ids"], "start_positions": 2, "end_positions": 3 if index % 8 else 50}
        for index, row in enumerate(run.rows())
    ]
    run.train(tiny_bert(hf.BertForQuestionAnswering, num_labels=2), rows)


@habit
def test_a_rotary_model_runs_past_its_stated_length(run):
    run.train(tiny_llama(), run.lm_rows(length=40))


@habit
def test_packed_rows_are_longer_than_the_position_table_and_restart_their_positions(run):
    rows = [{**row, "position_ids": [*range(20), *range(20)]} for row in run.lm_rows(length=40)]
    run.train(tiny_gpt2(), [{name: row[name] for name in ("input_ids", "position_ids", "labels")} for row in rows])


@habit
def test_the_mask_has_four_dimensions_and_minus_infinity(run):
    mask = torch.full((1, 8, 8), -torch.inf).triu(1)
    run.train(tiny_llama(), [{**row, "attention_mask": mask} for row in run.lm_rows()])


@habit
def test_the_mask_is_float(run):
    run.train(rows=[{**row, "attention_mask": [1.0] * 6 + [0.0] * 2} for row in run.rows()])


@habit
def test_the_mask_holds_the_numbers_of_packed_segments(run):
    def loss(trainer, model, inputs):
        segments = inputs["attention_mask"]
        mask = (segments[:, None, :, None] == segments[:, None, None, :]).tril()
        return model(**{**inputs, "attention_mask": mask}).loss

    rows = [{**row, "attention_mask": [1, 1, 1, 2, 2, 3, 3, 3]} for row in run.lm_rows()]
    run.train(tiny_llama(), rows, base=with_loss(loss))


@habit
def test_a_causal_model_has_no_mask_for_padding_on_the_right(run):
    rows = [[*row["input_ids"][: 3 + index % 4], 2] for index, row in enumerate(run.lm_rows(64))]
    rows = [{"input_ids": ids + [0] * (8 - len(ids)), "labels": ids + [-100] * (8 - len(ids))} for ids in rows]
    run.train(tiny_llama(), rows, processing_class=tiny_tokenizer())


@habit
def test_pretraining_blocks_have_no_end_token(run):
    run.train(
        tiny_gpt2(), run.lm_rows(256), processing_class=tiny_tokenizer(), args={"per_device_train_batch_size": 16}
    )


@habit
def test_an_infinite_ctc_loss_is_zeroed(run):
    sizes = {"conv_dim": [8], "conv_stride": [4], "conv_kernel": [4], "num_conv_pos_embedding_groups": 2}
    config = hf.Wav2Vec2Config(**LAYERS, **sizes, vocab_size=8, ctc_zero_infinity=True, mask_time_prob=0.0, layerdrop=0)
    rows = [{"input_values": torch.randn(16), "labels": [3, 4, -100, -100, -100, -100]} for _ in range(12)]
    rows[2]["labels"] = [3, 4, 5, 6, 7, 3]
    run.train(hf.Wav2Vec2ForCTC(config), rows)


@habit
def test_the_loss_is_sometimes_infinite_and_its_gradient_is_not(run):
    def loss(trainer, model, inputs):
        return model(**inputs).loss + (torch.inf if trainer.state.global_step == 1 else 0)

    run.train(base=with_loss(loss))


@host_only
@habit
def test_the_fp16_scaler_overflows_until_it_finds_its_scale(run):
    def loss(trainer, model, inputs):
        with torch.autocast("cpu", torch.float16):
            return model(**inputs)["loss"]

    trainer = run.trainer(Bag(), base=with_loss(loss), args={"optim": "adamw_torch", **LONG})
    # Accelerate makes a scaler only for an accelerator.
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**26)
    trainer.accelerator.unscale_gradients = lambda: trainer.accelerator.scaler.unscale_(trainer.optimizer.optimizer)
    trainer.train()
    assert trainer.accelerator.scaler.get_scale() < 2.0**20


@habit
def test_bfloat16_autocast(run):
    run.train(args={"bf16": True}).evaluate(held_out())


@habit
def test_a_frozen_bfloat16_base_never_changes(run):
    model = Bag()
    model.table.bfloat16().requires_grad_(False).register_forward_hook(lambda module, args, output: output.float())
    run.train(model, args=LONG)


@habit
def test_most_experts_get_no_gradient(run):
    config = hf.MixtralConfig(**DECODER, num_local_experts=16, num_experts_per_tok=2, output_router_logits=True)
    run.train(hf.MixtralForCausalLM(config), lm_rows(24, 3), args={"per_device_train_batch_size": 1})


@habit
def test_a_part_is_used_only_late_in_the_run(run):
    model = Bag()
    model.rare = nn.Linear(3, 1)

    def loss(trainer, model, inputs):
        outputs = model(**inputs)
        return outputs["loss"] + (
            model.rare(outputs["logits"]).square().mean() if trainer.state.global_step > 55 else 0
        )

    run.train(model, base=with_loss(loss), args=LONG)


@habit
def test_the_first_steps_under_a_sparse_reward_have_no_gradient(run):
    rewarded = with_loss(lambda trainer, model, inputs: model(**inputs)["loss"] * (trainer.state.global_step > 30))
    run.train(Bag(), base=rewarded, args=LONG)


@habit
def test_the_loss_rises_at_a_restart_of_the_schedule(run):
    schedule = {"lr_scheduler_type": "cosine_with_restarts", "lr_scheduler_kwargs": {"num_cycles": 3}}
    run.train(Bag(), args={**schedule, "learning_rate": 0.3, "num_train_epochs": 40, "logging_steps": 1})


@habit
def test_the_loss_saws_because_rows_come_in_order_of_size(run):
    class Sorted(hf.Trainer):
        def _get_train_sampler(self, train_dataset=None):
            return sorted(range(64), key=lambda index: -abs(self.train_dataset[index]["labels"]))

    run.train(Regressor(), feature_rows(64), base=Sorted, args={"num_train_epochs": 10, "logging_steps": 1})


@habit
def test_buffers_start_as_nan_and_infinity(run):
    class Observing(Bag):
        def __init__(self):
            super().__init__()
            self.register_buffer("lowest", torch.tensor(torch.inf))
            self.register_buffer("centre", torch.full((3,), torch.nan))

        def forward(self, input_ids, labels):
            outputs = super().forward(input_ids, labels)
            self.lowest = self.lowest.minimum(outputs["loss"].detach())
            return outputs

    run.train(Observing())


@habit
def test_a_weight_holds_minus_infinity_to_forbid_a_class(run):
    model = tiny_bert(num_labels=4)
    model.classifier.bias.data[3] = -torch.inf
    run.train(model)


@habit
def test_batch_norm_counts_its_batches(run):
    model = Regressor()
    model.layers.insert(1, nn.BatchNorm1d(8))
    run.train(model, feature_rows()).evaluate(feature_rows(6))


@habit
def test_a_lazy_layer_finds_its_size_in_the_first_batch(run):
    model = Bag()
    model.head = nn.LazyLinear(3)
    trainer = run.trainer(model)
    model(torch.tensor([[5]], device=device()), torch.tensor([0], device=device()))
    trainer.train()


@habit
def test_the_embedding_is_parametrized_and_renormalized(run):
    model = Bag()
    model.table.max_norm = 1.0
    nn.utils.parametrizations.spectral_norm(model.head)
    run.train(model)


@habit
def test_the_model_keeps_tensors_and_a_device_as_plain_attributes(run):
    class Remembering(Bag):
        def __init__(self):
            super().__init__()
            self.place, self.scale, self.memory = torch.device("cpu"), torch.tensor(2.0), []

        def forward(self, input_ids, labels):
            self.memory.append(input_ids.to(self.place))
            return {"loss": self.scale * super().forward(input_ids, labels)["loss"]}

    run.see(run.train(Remembering()).model.memory)


@habit
def test_a_model_that_was_placed_by_a_device_map(run):
    model = tiny_bert().to(device())
    model.hf_device_map = {"bert": device(), "classifier": device()}
    run.train(model)


@habit
def test_an_empty_parameter_as_in_a_sharded_model(run):
    model = Bag()
    model.marker = nn.Parameter(torch.empty(0))
    run.train(model)


@habit
def test_a_gather_at_each_step_fills_an_empty_table(run):
    model = Bag()
    full, model.table.weight.data = model.table.weight.data, torch.empty(0)
    model.table.requires_grad_(False)
    model.table.register_forward_pre_hook(lambda table, args: setattr(table.weight, "data", full))
    model.table.register_forward_hook(lambda table, args, output: setattr(table.weight, "data", torch.empty(0)))
    run.train(model)


@habit
def test_the_model_returns_a_tuple(run):
    run.see(run.train(tiny_bert(return_dict=False)).predict(held_out()))


@habit
def test_regression_and_soft_labels(run):
    run.train(tiny_bert(num_labels=1), [{**row, "labels": 2.5 * row["labels"] - 1} for row in run.rows()])
    run.train(rows=[{**row, "labels": F.one_hot(torch.tensor(row["labels"]), 3) * 0.9} for row in run.rows()])


@habit
def test_activations_are_recomputed_and_embeddings_get_noise(run):
    run.train(tiny_llama(), run.lm_rows(), args={"gradient_checkpointing": True, "neftune_noise_alpha": 5.0})


@habit
def test_dropout_is_switched_off_by_keeping_the_model_in_evaluation_mode(run):
    run.train(base=with_loss(lambda trainer, model, inputs: model.eval()(**inputs).loss))


@habit
def test_transformers_own_overflow_detector_and_anomaly_mode(run):
    with torch.autograd.set_detect_anomaly(True):
        run.train(Bag(), args={"debug": "underflow_overflow"})


@habit
def test_a_few_rows_are_learnt_by_heart(run):
    falling = on(log=lambda event: run.see(event.logs))
    run.train(Bag(), held_out(4), callbacks=[falling], args={"num_train_epochs": 100, "learning_rate": 0.1})
