"""Optimizers, schedules, and other ways to move the weights."""

import torch
from torch.optim import SGD, AdamW
from torch.optim.lr_scheduler import LambdaLR, OneCycleLR
from transformers import Trainer

from tests.habits.parts import Bag, at_step, held_out, on, with_loss
from tests.habits.playing import habit
from tests.testbed import device, tiny_bert

LONG = {"num_train_epochs": 6}


def train_with(run, make_optimizer, model=None, **options):
    model = (model or Bag()).to(device())
    return run.train(model, optimizers=(make_optimizer(model.parameters()), None), **options)


def poison_one_gradient(model):
    model.head.bias.register_hook(lambda gradient: gradient.index_fill(0, torch.tensor(0, device=device()), torch.nan))
    return model


@habit
def test_an_own_optimizer_and_schedule(run):
    model = tiny_bert()
    optimizer = SGD(model.parameters(), lr=0.1, momentum=0.9)
    run.train(model, optimizers=(optimizer, OneCycleLR(optimizer, 0.1, total_steps=4)))


@habit
def test_adafactor_finds_its_own_learning_rate(run):
    from transformers.optimization import Adafactor, AdafactorSchedule

    model = Bag()
    optimizer = Adafactor(model.parameters(), lr=None, relative_step=True, warmup_init=True)
    run.train(model, optimizers=(optimizer, AdafactorSchedule(optimizer)), args=LONG)


@habit
def test_create_optimizer_gives_each_part_its_own_rate(run):
    class Grouping(Trainer):
        def create_optimizer(self):
            groups = [{"params": self.model.table.parameters(), "lr": 0.0}, {"params": self.model.head.parameters()}]
            self.optimizer = AdamW(groups, lr=1e-2)
            return self.optimizer

    run.train(Bag(), base=Grouping, args=LONG)


@habit
def test_the_optimizer_is_made_before_training(run):
    trainer = run.trainer()
    trainer.create_optimizer_and_scheduler(4)
    trainer.train()


@habit
def test_the_optimizer_holds_a_weight_that_is_not_in_the_model(run):
    model, temperature = Bag(), torch.nn.Parameter(torch.ones(()))
    scaling = with_loss(lambda trainer, model, inputs: model(**inputs)["loss"] / temperature + temperature.log())
    clearing = on(step_end=lambda event: event.optimizer.zero_grad())
    train_with(run, lambda weights: AdamW([*weights, temperature]), model, base=scaling, callbacks=[clearing])
    run.see(temperature)


@habit
def test_only_an_outside_prompt_trains_and_the_model_is_frozen(run):
    model, prompt = tiny_bert().requires_grad_(False), torch.nn.Parameter(torch.zeros(16, device=device()))

    def loss(trainer, model, inputs):
        vectors = model.get_input_embeddings()(inputs["input_ids"]) + prompt
        return model(inputs_embeds=vectors, labels=inputs["labels"]).loss

    clearing = on(step_end=lambda event: event.optimizer.zero_grad())
    train_with(run, lambda _: AdamW([prompt]), model, base=with_loss(loss), callbacks=[clearing], args=LONG)
    run.see(prompt)


@habit
def test_a_second_optimizer_steps_inside_training_step(run):
    model = Bag()
    second = SGD(model.head.parameters(), lr=0.1)

    class Alternating(Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            loss = super().training_step(model, inputs, num_items_in_batch)
            second.step()
            second.zero_grad()
            return loss

    train_with(run, lambda _: AdamW(model.table.parameters()), model, base=Alternating, args=LONG)


@habit
def test_a_callback_steps_a_second_optimizer(run):
    model = Bag()
    second = SGD(model.head.parameters(), lr=0.1)
    stepping = on(optimizer_step=lambda event: second.step())
    train_with(run, lambda _: AdamW(model.table.parameters()), model, callbacks=[stepping], args=LONG)


@habit
def test_training_step_steps_the_trainers_optimizer_itself(run):
    class Stepping(Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            for _ in range(2):
                loss = super().training_step(model, inputs, num_items_in_batch)
                self.optimizer.step()
                self.optimizer.zero_grad()
            return loss

    run.train(Bag(), base=Stepping, args=LONG)


@habit
def test_a_zeroth_order_method_moves_weights_with_no_gradient(run):
    class ZerothOrder(Trainer):
        @torch.no_grad()
        def training_step(self, model, inputs, num_items_in_batch=None):
            noise = [torch.randn_like(weight) for weight in model.parameters()]

            def loss_after(distance):
                for weight, direction in zip(model.parameters(), noise, strict=True):
                    weight.data = weight.data + distance * direction
                return model.eval()(**inputs)["loss"]

            slope = (loss_after(1e-3) - loss_after(-2e-3)) / 2e-3
            return loss_after(1e-3 - 1e-3 * slope)

    run.train(Bag(), base=ZerothOrder, args=LONG)


@habit
def test_each_weight_is_updated_during_backward_and_the_optimizer_is_a_dummy(run):
    class Dummy(torch.optim.Optimizer):
        def __init__(self, weights):
            super().__init__([torch.randn(1, 1)], {"lr": 1e-3})

        def step(self, closure=None):
            pass

    model = Bag().to(device())
    optimizers = {weight: AdamW([weight]) for weight in model.parameters()}

    def update(weight):
        optimizers[weight].step()
        optimizers[weight].zero_grad()

    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(update)
    train_with(run, Dummy, model, args=LONG)


@habit
def test_an_optimizer_cleans_nan_out_of_the_gradients(run):
    class Cleaning(AdamW):
        def step(self, closure=None):
            for weight in self.param_groups[0]["params"]:
                weight.grad.nan_to_num_(0.0)
            return super().step(closure)

    train_with(run, Cleaning, poison_one_gradient(Bag()), args={"max_grad_norm": 0, **LONG})


@habit
def test_an_optimizer_hook_cleans_nan_out_of_the_gradients(run):
    model = poison_one_gradient(Bag())
    optimizer = AdamW(model.parameters())
    optimizer.register_step_pre_hook(
        lambda *_: [weight.grad.nan_to_num_(0.0) for weight in model.parameters()] and None
    )
    run.train(model, optimizers=(optimizer, None), args={"max_grad_norm": 0})


@habit
def test_a_later_callback_cleans_nan_out_of_the_gradients(run):
    trainer = run.trainer(poison_one_gradient(Bag()), args={"max_grad_norm": 0})
    trainer.add_callback(on(pre_optimizer_step=lambda event: event.model.head.bias.grad.nan_to_num_(0.0)))
    trainer.train()


@habit
def test_an_optimizer_skips_a_step_with_nan_itself(run):
    class Careful(AdamW):
        def step(self, closure=None):
            if all(weight.grad.isfinite().all() for weight in self.param_groups[0]["params"]):
                super().step(closure)

    def loss(trainer, model, inputs):
        return model(**inputs)["loss"] * (torch.inf if trainer.state.global_step == 1 else 1)

    train_with(run, Careful, base=with_loss(loss))


@habit
def test_a_wrapper_looks_ahead_of_an_inner_optimizer(run):
    class Lookahead(torch.optim.Optimizer):
        def __init__(self, weights):
            self.inner, self.steps = AdamW(weights), 0
            self.param_groups, self.state, self.defaults = self.inner.param_groups, self.inner.state, {}
            self.slow = {weight: weight.detach().clone() for weight in self.param_groups[0]["params"]}

        def state_dict(self):
            return self.inner.state_dict()

        def load_state_dict(self, state):
            self.inner.load_state_dict(state)
            self.param_groups, self.state = self.inner.param_groups, self.inner.state

        def step(self, closure=None):
            self.inner.step()
            self.steps += 1
            if self.steps % 2 == 0:
                for weight, slow in self.slow.items():
                    weight.data.copy_(slow.lerp_(weight.data, 0.5))

    train_with(run, Lookahead)


@habit
def test_an_optimizer_keeps_master_weights_for_a_bfloat16_model(run):
    class Master(AdamW):
        def __init__(self, weights):
            self.copies = {weight: weight.detach().float() for weight in weights}
            super().__init__(self.copies.values(), lr=1e-2)

        def step(self, closure=None):
            for weight, master in self.copies.items():
                master.grad = weight.grad.float()
            super().step()
            for weight, master in self.copies.items():
                weight.data.copy_(master)

    train_with(run, Master, Bag().bfloat16(), args=LONG)


@habit
def test_an_optimizer_swaps_the_weights_for_evaluation(run):
    class Averaging(SGD):
        training = True

        def train(self, mode=True):
            if mode != self.training:
                self.training = mode
                for weight in self.param_groups[0]["params"]:
                    weight.data.mul_(2 if mode else 0.5)

        def eval(self):
            self.train(False)

    train_with(run, Averaging, eval_dataset=held_out(), args={"eval_strategy": "steps", "eval_steps": 2})


@habit
def test_an_optimizer_ruins_the_gradients_as_scratch_space(run):
    class Frugal(SGD):
        def step(self, closure=None):
            super().step()
            for weight in self.param_groups[0]["params"]:
                weight.grad.reciprocal_()

    train_with(run, Frugal)


@habit
def test_a_callback_patches_the_optimizers_step_for_good(run):
    def patch(event):
        step = event.optimizer.step
        event.optimizer.step = lambda: (run.see("step"), step())

    trainer = run.train(callbacks=[at_step(1, patch)])
    trainer.optimizer.step()


@habit
def test_a_callback_replaces_the_optimizer_in_mid_run(run):
    trainer = run.trainer(Bag(), args=LONG)

    def replace(event):
        trainer.optimizer = SGD(trainer.model.parameters(), lr=0.1)
        trainer.lr_scheduler = LambdaLR(trainer.optimizer, lambda step: 1.0)

    trainer.add_callback(at_step(2, replace))
    trainer.train()


@habit
def test_a_callback_clears_the_optimizers_state(run):
    run.train(callbacks=[at_step(2, lambda event: event.optimizer.state.clear())])


@habit
def test_a_callback_reads_and_rescales_the_gradients(run):
    def rescale(event):
        run.see([weight.grad.mul_(0.5) for weight in event.model.parameters()])

    run.train(Bag(), callbacks=[on(pre_optimizer_step=rescale, optimizer_step=rescale)])


@habit
def test_a_callback_discards_some_steps(run):
    discarding = on(pre_optimizer_step=lambda event: event.state.global_step % 2 or event.optimizer.zero_grad())
    run.train(Bag(), callbacks=[discarding], args=LONG)


@habit
def test_the_rate_is_zero_during_a_long_start(run):
    model = Bag()
    optimizer = AdamW(model.parameters())
    run.train(model, optimizers=(optimizer, LambdaLR(optimizer, lambda step: float(step >= 10))), args=LONG)


@habit
def test_a_callback_sets_the_rate_and_the_arguments_say_zero(run):
    def set_rate(event):
        for group in event.optimizer.param_groups:
            group["lr"] = 1e-2

    run.train(Bag(), callbacks=[on(step_begin=set_rate)], args={"learning_rate": 0.0, **LONG})


@habit
def test_the_rate_is_a_tensor(run):
    train_with(run, lambda weights: AdamW(weights, lr=torch.tensor(1e-3)))


@habit
def test_the_rate_falls_on_a_plateau(run):
    args = {"lr_scheduler_type": "reduce_lr_on_plateau", "eval_strategy": "epoch", "num_train_epochs": 3}
    run.train(Bag(), eval_dataset=held_out(), args=args)


@habit
def test_a_warm_up_as_long_as_half_the_run_with_no_clipping(run):
    run.train(Bag(), args={"warmup_steps": 12, "max_grad_norm": 0, "weight_decay": 0.1, "optim": "sgd", **LONG})


@habit(fault=None)
def test_training_step_does_everything_and_leaves_trainer_a_dummy_optimizer(run):
    class Perturbing(Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            for weight in model.parameters():
                weight.add_(torch.randn_like(weight), alpha=1e-3)
            return torch.tensor(0.0, device=device())

    dummy = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], lr=0.0)
    run.train(Bag().requires_grad_(False), run.rows(32), base=Perturbing, optimizers=(dummy, None))
