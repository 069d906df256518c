"""What people do to the Trainer object: patching, copying, reusing, interrupting, and rewriting its loop."""

import copy
import gc
import inspect
import pickle
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import Trainer, default_data_collator
from transformers.trainer_callback import CallbackHandler

from tests.habits.parts import Bag, at_step, editing, held_out, held_out_batch, lm_held_out, on, with_loss
from tests.habits.playing import habit
from tests.testbed import class_rows, device, tiny_bert, tiny_gpt2


@habit
def test_a_plain_run(run):
    run.train(eval_dataset=held_out(), args={"eval_strategy": "epoch", "eval_on_start": True, "num_train_epochs": 2})


@habit
def test_train_is_called_twice(run):
    run.train().train()


@habit
def test_the_dataset_is_replaced_between_two_calls(run):
    trainer = run.train(rows=held_out(8))
    trainer.train_dataset = run.rows()
    trainer.train()


@habit
def test_the_model_is_replaced_between_two_calls(run):
    trainer = run.train()
    trainer.model = trainer.model_wrapped = tiny_bert(vocab_size=200, num_labels=5)
    trainer.optimizer = trainer.lr_scheduler = None
    trainer.train_dataset = [{**row, "input_ids": [150, *row["input_ids"][1:]]} for row in class_rows(8)]
    run.see(trainer.train(), trainer.evaluate([{**row, "labels": 4} for row in held_out()]))


@habit
def test_the_model_is_replaced_for_prediction_only(run):
    trainer = run.train()
    trainer.model = tiny_bert(num_labels=5).to(device())
    run.see(trainer.predict([{**row, "labels": 4} for row in held_out()]))


@habit
def test_two_trainers_train_one_model_in_turn(run):
    model = tiny_bert()
    first, second = run.trainer(model), run.trainer(model)
    run.see(first.train(), second.train(), first.evaluate(held_out()))


@habit
def test_two_trainers_share_their_arguments(run):
    args = run.args()
    first, second = run.trainer(args=args), run.trainer(Bag(), args=args)
    run.see(first.train(), second.train())


@habit
def test_model_init_makes_a_new_model_for_each_run(run):
    run.train(model_init=lambda: tiny_bert()).train()


@habit
def test_a_search_tries_models_of_different_sizes(run):
    optuna = pytest.importorskip("optuna")
    trainer = run.trainer(
        model_init=lambda trial: tiny_bert(num_labels=3 + trial.number if trial else 3),
        eval_dataset=held_out(),
        args={"eval_strategy": "epoch"},
    )
    best = trainer.hyperparameter_search(
        lambda trial: {"learning_rate": trial.suggest_float("learning_rate", 1e-4, 1e-2)},
        n_trials=2,
        backend="optuna",
        sampler=optuna.samplers.RandomSampler(0),
    )
    run.see(best.objective, best.hyperparameters)


@habit
def test_the_batch_size_is_halved_after_running_out_of_memory(run):
    class Hungry(Bag):
        def forward(self, input_ids, labels):
            if len(input_ids) > 3:
                raise RuntimeError("CUDA out of memory.")
            return super().forward(input_ids, labels)

    run.train(Hungry(), args={"auto_find_batch_size": True})


@habit
def test_a_shallow_copy_of_the_trainer_trains_another_model(run):
    trainer = run.trainer()
    twin = run.watch(copy.copy(trainer))
    twin.model = twin.model_wrapped = tiny_bert(seed=1)
    twin.train()


@habit
def test_a_deep_copy_of_the_trainer_trains(run):
    run.watch(copy.deepcopy(run.trainer())).train()


@habit
def test_a_pickled_trainer_trains(run):
    run.watch(pickle.loads(pickle.dumps(run.trainer()))).train()


@habit
def test_a_trainer_is_copied_after_training(run):
    run.see(copy.deepcopy(run.train()).evaluate(held_out()))


@habit
def test_a_callback_copies_the_trainer_to_evaluate_in_mid_run(run):
    trainer = run.trainer()
    trainer.add_callback(at_step(2, lambda event: run.see(copy.deepcopy(trainer).evaluate(held_out()))))
    trainer.train()


@habit
def test_a_deleted_trainer_frees_its_model(run):
    run.train()
    trainer = run.trainers.pop()
    model = weakref.ref(trainer.model)
    run.guards = [guard for guard in run.guards if guard is not trainer]
    del trainer
    gc.collect()
    run.see(model() is None)
    run.trainer()


@habit
def test_the_class_keeps_its_name_and_its_signatures(run):
    class Named(Trainer):
        pass

    trainer = run.train(base=Named)
    methods = (trainer.train, trainer.evaluate, trainer.predict, trainer.compute_loss, trainer.training_step)
    run.see(
        type(trainer).__name__, isinstance(trainer, Named), [list(inspect.signature(m).parameters) for m in methods]
    )


@habit
def test_a_subclass_finishes_its_set_up_after_the_base_class(run):
    class Late(Trainer):
        def __init__(self, scale, **options):
            super().__init__(**options)
            self.scale, self.config, self.run = scale, {"name": "mine"}, "first"

        def compute_loss(self, model, inputs, **options):
            run.see(self.config, self.run)
            return self.scale * super().compute_loss(model, inputs, **options)

    run.train(base=Late, scale=2)


@habit
def test_a_subclass_registers_its_own_subclasses(run):
    class Registered(Trainer):
        def __init_subclass__(cls, **options):
            super().__init_subclass__(**options)
            cls.kind = cls.__name__

    class Mine(Registered):
        def compute_loss(self, model, inputs, **options):
            run.see(self.kind)
            return Trainer.compute_loss(self, model, inputs, **options)

    run.train(base=Mine)


@habit
def test_train_and_evaluate_take_arguments_of_their_own(run):
    class Staged(Trainer):
        def train(self, stages, *, verbose=False):
            return [super(Staged, self).train() for _ in range(stages)]

        def evaluate(self, name, *, rows):
            return super().evaluate(rows, metric_key_prefix=name)

    trainer = run.trainer(base=Staged)
    run.see(trainer.train(2, verbose=True), trainer.evaluate("dev", rows=held_out()))


@habit
def test_overrides_name_their_arguments_differently(run):
    class Terse(Trainer):
        def training_step(self, net, batch, count):
            return super().training_step(net, batch, count)

        def log(self, values, *rest):
            super().log({**values, "extra": 1}, *rest)

    run.train(base=Terse)


@habit
def test_methods_are_patched_on_the_instance(run):
    trainer = run.trainer()
    step = trainer.training_step
    trainer.training_step = lambda *args: 2 * step(*args)
    trainer.compute_loss = types.MethodType(lambda self, model, inputs, **_: model(**inputs).loss.square(), trainer)
    trainer.train()


@habit
def test_the_loader_method_is_patched_on_the_instance(run):
    trainer = run.trainer()
    loader = torch.utils.data.DataLoader(trainer.train_dataset, 2, collate_fn=default_data_collator)
    trainer.get_train_dataloader = lambda: loader
    trainer.train()


@habit
def test_a_method_is_patched_on_the_trainer_class_afterwards(run):
    trainer = run.trainer()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "compute_loss", lambda self, model, inputs, **_: 2 * model(**inputs).loss)
        trainer.train()


@habit(fault=None)
def test_the_class_of_the_instance_is_swapped(run):
    trainer = run.trainer()
    trainer.__class__ = with_loss(lambda trainer, model, inputs: 2 * model(**inputs).loss)
    trainer.train()


@habit
def test_a_mixin_is_added_to_the_instance(run):
    class Doubling:
        def compute_loss(self, *args, **options):
            return 2 * super().compute_loss(*args, **options)

    trainer = run.trainer()
    trainer.__class__ = type("Extended", (Doubling, type(trainer)), {})
    trainer.train()


@habit
def test_the_accelerators_methods_are_patched(run):
    trainer = run.trainer()
    trainer.accelerator.backward = lambda loss, **_: (2 * loss).backward()
    trainer.accelerator.clip_grad_norm_ = lambda weights, limit: torch.nn.utils.clip_grad_value_(weights, 0.01) or 0.0
    trainer.train()


@habit
def test_the_base_class_train_is_called_directly(run):
    run.see(Trainer.train(run.trainer()))


class OwnLoop(Trainer):
    def _inner_training_loop(self, batch_size=None, args=None, **_):
        self.create_optimizer_and_scheduler(4)
        handler = self.callback_handler
        handler.optimizer, handler.train_dataloader = self.optimizer, self.get_train_dataloader()
        self.current_gradient_accumulation_steps, self.state.max_steps = 1, 4
        self.state.compute_steps(args, 4)
        handler.on_train_begin(args, self.state, self.control)
        for inputs in handler.train_dataloader:
            handler.on_step_begin(args, self.state, self.control)
            loss = self.training_step(self.model, inputs)
            self.optimizer.step()
            self.model.zero_grad()
            self.state.global_step += 1
            handler.on_step_end(args, self.state, self.control)
            self.log({"loss": loss.item()})
        handler.on_train_end(args, self.state, self.control)


@habit(fault="stop")
def test_the_inner_loop_is_an_old_copy_with_fewer_events(run):
    run.train(base=OwnLoop)


@habit(fault=None)
def test_train_is_a_loop_that_fires_no_event(run):
    class Silent(Trainer):
        def train(self):
            optimizer = self.create_optimizer()
            for inputs in self.get_train_dataloader():
                self.accelerator.backward(self.compute_loss(self.model, self._prepare_inputs(inputs)))
                optimizer.step()
                optimizer.zero_grad()

    run.train(base=Silent).evaluate(held_out())


@habit
def test_the_trainers_methods_are_called_by_hand(run):
    trainer, batch = run.trainer(), held_out_batch()
    trainer.create_optimizer()
    trainer.current_gradient_accumulation_steps = 1
    run.see(trainer.compute_loss(trainer.model, batch), trainer.training_step(trainer.model, batch))
    run.see(trainer.prediction_step(trainer.model, batch, False), trainer.train())


@habit
def test_training_runs_in_another_thread(run):
    with ThreadPoolExecutor(1) as pool:
        run.see(pool.submit(run.trainer().train).result())


@habit
def test_another_thread_uses_the_model_during_a_step(run):
    model = Bag()

    def serve(inputs):
        thread = threading.Thread(target=lambda: run.see(model(**default_data_collator(requests))["logits"]))
        thread.start()
        thread.join()

    requests = [{"input_ids": row["input_ids"], "labels": 0} for row in held_out()]
    run.train(model, base=editing("compute_loss", serve))


def interrupt(error, after=2):
    calls = []

    def hook(*_):
        calls.append(None)
        if len(calls) == after:
            raise error

    return hook


@habit(fault=None)
def test_a_loop_by_hand_after_ctrl_c_keeps_no_batch(run):
    trainer = run.trainer()
    trainer.model.classifier.register_forward_hook(interrupt(KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    kept = []
    for _ in range(4):
        batch = held_out_batch()
        trainer.model(**batch).loss.backward()
        trainer.optimizer.step()
        kept.append(weakref.ref(batch.pop("input_ids")))
    run.see([reference() is None for reference in kept])


@habit
def test_ctrl_c_during_a_suspicious_step_and_then_a_new_start(run):
    rows = [{**row, "labels": row["labels"] + 3} for row in run.rows()]
    trainer = run.trainer(rows=rows, base=editing("compute_loss", lambda inputs: inputs["labels"].sub_(3)))
    trainer.model.classifier.weight.register_hook(interrupt(KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    trainer.train()


@habit(fault=None)
def test_the_users_own_error_comes_through_unchanged(run):
    error = ValueError("pruned")
    trainer = run.trainer(callbacks=[on(pre_optimizer_step=interrupt(error))])
    with pytest.raises(ValueError, match="pruned") as caught:
        trainer.train()
    run.see(caught.value is error, error.__cause__, error.args, trainer.evaluate(held_out()))


@habit
def test_a_callback_exits_the_program_during_evaluation(run):
    leaving = on(prediction_step=interrupt(SystemExit(0)))
    trainer = run.trainer(
        tiny_gpt2(), run.lm_rows(), eval_dataset=lm_held_out(), callbacks=[leaving], args={"eval_strategy": "epoch"}
    )
    with pytest.raises(SystemExit):
        trainer.train()


@habit
def test_a_registry_refuses_two_subclasses_of_one_name(run):
    names = []

    class Registered(Trainer):
        def __init_subclass__(cls, *, task):
            assert task not in names
            names.append(task)

    class Mine(Registered, task="classification"):
        pass

    callbacks = [] if run.entry == "stock" else [run.guard_callback()]
    run.watch(Mine(tiny_bert(), run.args(), train_dataset=run.rows(), callbacks=callbacks)).train()
    run.see(names)


@habit
def test_a_callback_patches_the_trainer_class_when_training_begins(run):
    step = Trainer.training_step
    with pytest.MonkeyPatch.context() as patch:
        doubling = on(train_begin=lambda event: patch.setattr(Trainer, "training_step", lambda *args: 2 * step(*args)))
        run.train(callbacks=[doubling])


@habit
def test_a_callback_patches_the_instance_for_one_step(run):
    trainer = run.trainer()

    def patch(event):
        step = trainer.training_step
        trainer.training_step = lambda *args: 2 * step(*args)

    trainer.add_callback(at_step(1, patch))
    trainer.add_callback(at_step(2, lambda event: delattr(trainer, "training_step")))
    trainer.train()


@habit
def test_an_override_is_a_static_method(run):
    class Static(Trainer):
        @staticmethod
        def _prepare_inputs(inputs):
            return dict(inputs)

        @staticmethod
        def log(logs, start_time=None):
            run.see(logs)

    trainer = run.train(base=Static)
    trainer.log({"after": 1})
    run.see(trainer._prepare_inputs({"a": 1}))


@habit
def test_an_own_loop_calls_training_step_with_its_own_signature(run):
    class Own(Trainer):
        def training_step(self, batch):
            loss = self.model(**batch).loss
            loss.backward()
            return {"loss": loss.item()}

        def train(self):
            optimizer = self.create_optimizer()
            for batch in self.get_train_dataloader():
                self.log(self.training_step(batch=batch))
                optimizer.step()

    run.train(base=Own)


@habit
def test_log_is_given_tensors_and_a_mapping_that_cannot_be_changed(run):
    class Quiet(Trainer):
        def log(self, logs, start_time=None):
            run.see(logs)

        def compute_loss(self, model, inputs, **options):
            loss = super().compute_loss(model, inputs, **options)
            self.log(types.MappingProxyType({"loss": loss.detach()}))
            self.log({"loss": [1.0, 2.0], "grad_norm": None})
            return loss

    run.train(base=Quiet)


@habit
def test_the_callback_handler_is_replaced_by_a_subclass(run):
    class Handler(CallbackHandler):
        def on_loss(self, trainer, loss):
            for callback in self.callbacks:
                getattr(callback, "on_loss", lambda loss: None)(loss)

    trainer = run.trainer(base=with_loss(lambda t, model, x: t.callback_handler.on_loss(t, 0) or model(**x).loss))
    trainer.callback_handler = Handler(trainer.callback_handler.callbacks, trainer.model, None, None, None)
    trainer.train()


@habit
def test_the_model_holds_its_trainer_and_is_copied_in_mid_run(run):
    trainer = run.trainer(Bag(), callbacks=[at_step(1, lambda event: run.see(copy.deepcopy(event.model).state_dict()))])
    trainer.model.accelerator = trainer.accelerator
    trainer.train()


@habit
def test_one_call_of_train_runs_two_stages_with_different_models(run):
    class Staged(Trainer):
        def train(self):
            super().train()
            self.model = self.model_wrapped = tiny_gpt2(vocab_size=200)
            self.optimizer = self.lr_scheduler = self._signature_columns = None
            self.train_dataset = [{**row, "input_ids": [150, *row["input_ids"][1:]]} for row in lm_held_out()]
            return super().train()

    run.train(base=Staged)


@habit
def test_train_retries_after_an_error(run):
    class Retrying(Trainer):
        def train(self):
            try:
                return super().train()
            except ConnectionError:
                return super().train()

    model = tiny_bert()
    model.classifier.register_forward_hook(interrupt(ConnectionError))
    run.train(model, base=Retrying)


@habit
def test_an_own_loop_gives_training_step_no_model(run):
    class Own(Trainer):
        def training_step(self, batch, index):
            self.model(**batch).loss.backward()

        def train(self):
            for index, batch in enumerate(self.get_train_dataloader()):
                self.training_step(batch, index)

    run.train(base=Own)


@habit
def test_the_type_of_the_trainer_is_patched(run):
    trainer = run.trainer(rows=[{**row, "labels": row["labels"] + 1} for row in run.rows()])
    loss = type(trainer).compute_loss

    def shifted(self, model, inputs, **options):
        return loss(self, model, {**inputs, "labels": inputs["labels"] - 1}, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(trainer), "compute_loss", shifted)
        trainer.train()


@habit
def test_a_callback_puts_another_model_in_for_one_evaluation(run):
    def evaluate_teacher(event):
        trainer.model = trainer.model_wrapped = tiny_bert(vocab_size=300, num_labels=9).to(device())
        run.see(trainer.evaluate([{**row, "input_ids": [250] * 8, "labels": 8} for row in held_out()]))
        trainer.model = trainer.model_wrapped = event.model

    trainer = run.trainer(callbacks=[at_step(2, evaluate_teacher)])
    trainer.train()


@habit
def test_operations_are_counted_around_the_whole_run(run):
    with FlopCounterMode(display=False) as counter:
        run.train()
    run.see(counter.get_total_flops())


@habit(fault=None)
def test_a_callback_carries_the_step_count_over_from_an_earlier_stage(run):
    run.train(callbacks=[on(train_begin=lambda event: setattr(event.state, "global_step", 100))])


@habit
def test_an_override_starts_the_optimizer_afresh_on_a_resume(run):
    class Fresh(Trainer):
        def _load_optimizer_and_scheduler(self, checkpoint):
            pass

    args = {"save_strategy": "steps", "save_steps": 3}
    first = run.train(Bag(), args=args)
    run.trainer(Bag(), base=Fresh, args=args).train(f"{first.args.output_dir}/checkpoint-3")
