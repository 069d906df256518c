"""Callbacks that look at a run, steer it, or change the model under it."""

import copy
import io
import pickle

import torch
from torch.nn.utils import prune
from transformers import EarlyStoppingCallback, ProgressCallback, Trainer, TrainerCallback

from tests.habits import outcome
from tests.habits.parts import Bag, at_step, held_out, held_out_batch, host_only, lm_held_out, on
from tests.habits.playing import habit
from tests.testbed import device, tiny_bert, tiny_gpt2

EVENTS = [name.removeprefix("on_") for name in vars(TrainerCallback) if name.startswith("on_")]
EVALUATING = {"eval_strategy": "steps", "eval_steps": 2}
LONG = {"num_train_epochs": 8}


@habit
def test_every_event_comes_in_the_same_order_with_the_same_arguments(run):
    def noting(name):
        return lambda event: run.see(name, sorted(vars(event)), vars(event.control), getattr(event, "logs", None))

    callback = on(**{name: noting(name) for name in EVENTS})
    args = {"gradient_accumulation_steps": 2, **EVALUATING}
    run.train(Bag(), eval_dataset=held_out(), callbacks=[callback], args=args).predict(held_out())


@habit(fault=None)
def test_a_callback_stops_training(run):
    run.train(callbacks=[at_step(1, lambda event: setattr(event.control, "should_training_stop", True))])


@habit
def test_a_callback_ends_an_epoch_inside_an_accumulation_window(run):
    def stop(event):
        event.control.should_epoch_stop = event.state.global_step == 0 and event.state.epoch == 0 and not stopped
        stopped.append(True)

    stopped = []
    run.train(Bag(), callbacks=[on(substep_end=stop)], args={"gradient_accumulation_steps": 2, "num_train_epochs": 2})


@habit
def test_a_callback_asks_for_a_log_and_an_evaluation(run):
    def ask(event):
        event.control.should_log = event.control.should_evaluate = True

    run.train(eval_dataset=held_out(), callbacks=[at_step(1, ask)])


@habit
def test_early_stopping(run):
    args = {"metric_for_best_model": "loss", **EVALUATING, **LONG}
    run.train(eval_dataset=held_out(), callbacks=[EarlyStoppingCallback(1, 10.0)], args=args)


@habit
def test_a_callback_rewrites_the_logs(run):
    def rewrite(event):
        event.logs["loss"] = f"{event.logs.get('loss', 0):.2f}"
        event.logs.pop("grad_norm", None)

    run.train(callbacks=[on(log=rewrite)])


@habit
def test_a_callback_empties_the_log_history(run):
    run.train(callbacks=[on(log=lambda event: event.state.log_history.clear())])


@habit
def test_a_callback_evaluates_on_a_second_set_after_each_evaluation(run):
    trainer = run.trainer(eval_dataset=held_out(), args=EVALUATING)

    def again(event):
        if "eval_loss" in event.metrics:
            run.see(trainer.evaluate(trainer.train_dataset, metric_key_prefix="train"))

    trainer.add_callback(on(evaluate=again))
    trainer.train()


@habit
def test_a_callback_predicts_inside_an_accumulation_window(run):
    trainer = run.trainer(tiny_gpt2(), run.lm_rows(), args={"gradient_accumulation_steps": 2})
    trainer.add_callback(on(substep_end=lambda event: run.see(trainer.predict(lm_held_out()))))
    trainer.train()


@habit
def test_a_callback_generates_samples(run):
    def sample(event):
        run.see(event.model.generate(torch.tensor([[5, 6]]), max_new_tokens=3, do_sample=True, pad_token_id=0))

    run.train(tiny_gpt2(), run.lm_rows(), callbacks=[at_step(2, sample)])


@host_only
@habit
def test_a_callback_probes_the_model_and_catches_the_error(run):
    def probe(event):
        try:
            event.model(torch.tensor([[10**6]]))
        except IndexError as error:
            run.see(str(error))

    run.train(callbacks=[on(step_begin=probe, step_end=probe)])


@habit
def test_a_callback_takes_gradients_of_its_own(run):
    def measure(event):
        event.model(**held_out_batch()).loss.backward()
        run.see(event.model.classifier.weight.grad)
        event.model.zero_grad()

    run.train(callbacks=[on(train_begin=measure, step_end=measure)])


@habit
def test_a_callback_trains_a_probe_with_a_second_trainer(run):
    run.train(callbacks=[at_step(2, lambda event: run.train(Bag(), held_out(8)))])


@habit
def test_a_callback_evaluates_the_same_model_with_a_second_trainer(run):
    run.train(callbacks=[at_step(2, lambda event: run.see(run.trainer(event.model, []).evaluate(held_out())))])


@habit
def test_a_moving_average_is_swapped_in_for_evaluation(run):
    model = tiny_bert().to(device())
    average = [weight.detach().clone() for weight in model.parameters()]

    def swap(event):
        for index, weight in enumerate(model.parameters()):
            weight.data, average[index] = average[index], weight.data

    def update(event):
        torch._foreach_lerp_(average, [weight.data for weight in model.parameters()], 0.5)
        if event.control.should_evaluate:
            swap(event)

    run.train(model, eval_dataset=held_out(), callbacks=[on(step_end=update, evaluate=swap)], args=EVALUATING)


@habit
def test_a_copy_of_the_model_made_in_mid_run_carries_nothing_of_the_guard(run):
    copies = []
    averaging = at_step(1, lambda event: copies.append(torch.optim.swa_utils.AveragedModel(event.model)))
    run.train(callbacks=[averaging, on(train_begin=lambda event: copies.append(copy.deepcopy(event.model)))])
    run.see([outcome.of_model(model) for model in copies])


@habit
def test_a_callback_pickles_the_whole_model(run):
    def save(event):
        file = io.BytesIO()
        torch.save([event.model, event.optimizer.optimizer, event.lr_scheduler.state_dict(), event.args], file)
        run.see(b"hf_guard" in file.getvalue(), b"hf_guard" in pickle.dumps(event.state))

    run.train(callbacks=[on(step_begin=save, pre_optimizer_step=save, step_end=save)])


@habit
def test_layers_are_unfrozen_one_after_another(run):
    model = Bag()
    thawing = at_step(30, lambda event: model.table.requires_grad_(True))
    freezing = on(train_begin=lambda event: model.table.requires_grad_(False))
    run.train(model, callbacks=[freezing, thawing], args=LONG)


@habit
def test_a_thawed_layer_joins_the_optimizer(run):
    model = Bag()
    model.table.requires_grad_(False)

    def thaw(event):
        event.optimizer.param_groups[0]["params"].append(model.table.weight.requires_grad_(True))

    run.train(model, callbacks=[at_step(2, thaw)], args=LONG)


@habit
def test_a_different_layer_trains_at_each_step(run):
    def switch(event):
        for index, layer in enumerate(event.model.children()):
            layer.requires_grad_(index == event.state.global_step % 2)

    run.train(Bag(), callbacks=[on(step_begin=switch)], args=LONG)


@habit
def test_a_callback_prunes_weights(run):
    run.train(callbacks=[at_step(1, lambda event: prune.l1_unstructured(event.model.classifier, "weight", 0.5))])


@habit
def test_a_callback_resets_the_head(run):
    run.train(Bag(), callbacks=[at_step(30, lambda event: event.model.head.reset_parameters())], args=LONG)


@habit
def test_a_callback_rolls_the_weights_back(run):
    model = Bag()
    start = copy.deepcopy(model.state_dict())
    run.train(model, callbacks=[at_step(2, lambda event: model.load_state_dict(start))])


@habit
def test_a_callback_records_activations_with_hooks_of_its_own(run):
    def attach(event):
        event.model.classifier.register_forward_hook(lambda module, args, output: run.see(output))
        event.model.classifier.register_full_backward_hook(lambda module, _, gradient: run.see(gradient))

    run.train(callbacks=[at_step(1, attach)])


@habit
def test_a_callback_patches_forward_for_good(run):
    def patch(event):
        forward = event.model.forward
        event.model.forward = lambda **inputs: (run.see("forward"), forward(**inputs))[1]

    run.train(Bag(), callbacks=[at_step(1, patch)]).evaluate(held_out())


@habit
def test_a_callback_reseeds_each_step(run):
    run.train(callbacks=[on(step_begin=lambda event: torch.manual_seed(event.state.global_step))])


@habit
def test_a_callback_profiles_the_steps(run):
    from torch.utils.flop_counter import FlopCounterMode

    counter = FlopCounterMode(display=False)
    counting = on(
        step_begin=lambda event: counter.__enter__(), step_end=lambda event: counter.__exit__(None, None, None)
    )
    run.train(Bag(), held_out(8), callbacks=[counting])
    run.see(counter.get_total_flops())


@habit
def test_a_callback_removes_itself(run):
    trainer = run.trainer()
    callback = at_step(1, lambda event: trainer.remove_callback(callback))
    trainer.add_callback(callback)
    trainer.train()


@habit
def test_the_progress_bar_is_swapped(run):
    trainer = run.trainer(args={"disable_tqdm": False})
    trainer.add_callback(trainer.pop_callback(ProgressCallback))
    trainer.train()


@habit
def test_the_guard_is_added_after_the_trainer_was_made(run):
    trainer = run.watch(Trainer(tiny_bert(), run.args(), train_dataset=run.rows()))
    if run.entry != "stock":
        trainer.add_callback(run.guard_callback())
    run.see(trainer.evaluate(held_out()), trainer.train(), trainer.evaluate(held_out()))


@habit(fault=None)
def test_the_guard_is_added_in_mid_run(run):
    trainer = run.watch(Trainer(tiny_bert(), run.args(num_train_epochs=2), train_dataset=run.rows()))
    trainer.add_callback(at_step(2, lambda event: run.entry == "stock" or trainer.add_callback(run.guard_callback())))
    trainer.train()


@habit(fault=None)
def test_the_guard_is_removed_in_mid_run(run):
    trainer = run.trainer()
    trainer.add_callback(at_step(2, lambda event: run.entry == "callback" and trainer.remove_callback(run.guards[0])))
    trainer.train()


@habit
def test_the_guard_is_given_twice(run):
    run.train(callbacks=[] if run.entry == "stock" else [run.guard_callback()])


@habit
def test_one_guard_serves_two_trainers_that_take_turns(run):
    callbacks = [] if run.entry == "stock" else [run.guard_callback()]
    first, second = (
        run.watch(Trainer(model, run.args(), train_dataset=run.rows(), callbacks=callbacks))
        for model in (tiny_bert(), Bag())
    )
    run.see(first.train(), second.train(), first.evaluate(held_out()))
