"""Schedules, rewards and losses under which a run learns next to nothing."""

import math
from itertools import count

import torch
from transformers import BertForTokenClassification, get_constant_schedule

from tests.faults.case import healthy
from tests.faults.setup.mistake import mistake
from tests.faults.setup.parts import END, SHORT, finishes, moves, pretrained_llama, tiny_llama, trl_trainer, words
from tests.testbed import class_rows, device, tiny_bert


@mistake("step.warmup-too-long", "warm-up has 500 steps, but the run has only 8")
def warm_up_outlasts_the_run(scene, fix):
    trainer = scene.trainer(args={"warmup_steps": 500, "logging_steps": 1, **fix.keywords})
    trainer.train()
    return max(entry.get("learning_rate", 0) for entry in trainer.state.log_history) > 5e-4


@healthy()
def smoke_test_ends_within_a_short_warm_up(scene):
    return finishes(scene.trainer(args={**SHORT, "warmup_steps": 5}))


@healthy()
def own_schedule_ignores_the_warm_up_argument(scene):
    model = tiny_bert()
    optimizer = torch.optim.AdamW(model.parameters())
    optimizers = optimizer, get_constant_schedule(optimizer)
    return finishes(scene.trainer(model, args={**SHORT, "warmup_steps": 500}, optimizers=optimizers))


def grpo(scene, reward, model=None, **args):
    args = {"num_generations": 4, "max_completion_length": 2, "max_steps": 4, **args}
    return trl_trainer(
        scene, "GRPO", model or tiny_llama(), [{"prompt": words(row)} for row in range(16)], args, reward_funcs=reward
    )


def graded(completion_ids, **_):
    return [float(sum(ids)) for ids in completion_ids]


@mistake("step.constant-reward", "every completion got the same reward")
def every_completion_gets_the_same_reward(scene, fix):
    def constant(completions, **_):
        return [1.0] * len(completions)

    return moves(grpo(scene, graded if fix.says("make the reward function tell them apart") else constant))


@mistake("step.constant-reward", "every completion was cut off")
def every_completion_is_cut_off_and_masked(scene, fix):
    model = tiny_llama()
    model.lm_head.register_forward_hook(
        lambda _, __, scores: scores.index_fill(-1, torch.tensor([0, END], device=device()), -100)
    )
    return moves(grpo(scene, graded, model, **{"mask_truncated_completions": True, "max_steps": 2, **fix.keywords}))


@healthy()
def grpo_earns_its_first_reward_in_step_eleven(scene):
    calls = count(1)

    def sparse(completions, **_):
        return [float(next(calls) > 40 and place == 0) for place in range(len(completions))]

    return moves(grpo(scene, sparse, max_steps=12, logging_steps=1))


@healthy()
def smoke_test_ends_before_its_first_reward(scene):
    return finishes(grpo(scene, lambda completions, **_: [0.0] * len(completions), max_steps=2))


def pairs(differ=True):
    return [
        {"prompt": words(row), "chosen": f" {words(row + 20)}", "rejected": f" {words(row + 20 + 9 * differ)}"}
        for row in range(8)
    ]


@mistake("step.constant-loss", "constant at 0.6931.*chosen and the rejected tokens are the same")
def chosen_and_rejected_answers_are_equal(scene, fix):
    trainer = trl_trainer(
        scene, "DPO", pretrained_llama(scene), pairs(fix.says("Make the two answers differ")), {"max_steps": 3}
    )
    return abs(trainer.train().training_loss - math.log(2)) > 1e-4


@mistake("step.constant-loss", "one class")
def tagger_has_one_class(scene, fix):
    classes = 2 if fix.says("num_labels=2") else 1
    rows = [{**row, "labels": [token % classes for token in row["input_ids"]]} for row in class_rows(8)]
    return moves(scene.trainer(tiny_bert(BertForTokenClassification, num_labels=classes), rows, args=SHORT))


@mistake("step.constant-loss", "constant at 0, with no gradient, in all 4 steps.*Each batch has one row")
def contrastive_loss_has_no_negatives(scene, fix):
    def in_batch_negatives(outputs, labels, num_items_in_batch=None):
        return torch.nn.functional.cross_entropy(
            outputs.logits @ outputs.logits.T, torch.arange(len(labels), device=device())
        )

    args = {"max_steps": 4, "per_device_train_batch_size": 1, **fix.keywords}
    return moves(scene.trainer(args=args, compute_loss_func=in_batch_negatives))


@healthy()
def regression_has_one_output(scene):
    rows = [{**row, "labels": row["labels"] / 2} for row in class_rows(8)]
    return moves(scene.trainer(tiny_bert(num_labels=1), rows, args=SHORT))
