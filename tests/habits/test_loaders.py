"""Datasets, samplers and loaders."""

import copy
import itertools
import pickle
import random

import datasets
import torch
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    WeightedRandomSampler,
)
from transformers import Trainer, default_data_collator

from tests.habits.parts import IS_V5, at_step, held_out, on
from tests.habits.playing import habit
from tests.testbed import device, tiny_gpt2

TWO_EPOCHS = {"num_train_epochs": 2}


def with_loader(make):
    class WithLoader(Trainer):
        def get_train_dataloader(self):
            return make(self)

    return WithLoader


def with_sampler(make):
    class WithSampler(Trainer):
        def _get_train_sampler(self, train_dataset=None):
            return make(self.train_dataset)

    return WithSampler


def loader_of(rows, **options):
    return DataLoader(rows, **{"batch_size": 4, "collate_fn": default_data_collator, **options})


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


class Augmented(Dataset):
    def __init__(self, rows):
        self.rows, self.reads = rows, []

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        self.reads.append(index)
        row = self.rows[index]
        return {**row, "input_ids": [*row["input_ids"][:-1], random.randint(5, 50)]}


@habit
def test_a_callback_builds_its_own_loader_from_the_dataset(run):
    def look(event):
        run.see(event.train_dataloader.dataset[0]["labels"], next(iter(loader_of(event.train_dataloader.dataset))))

    run.train(callbacks=[at_step(2, look)])


@habit
def test_a_callback_peeks_at_the_first_batch(run):
    run.train(callbacks=[on(train_begin=lambda event: run.see(next(iter(event.train_dataloader))))])


@habit
def test_a_callback_reads_the_whole_loader_in_the_middle_of_an_epoch(run):
    run.train(callbacks=[at_step(1, lambda event: run.see(list(event.train_dataloader)))], args=TWO_EPOCHS)


@habit
def test_a_callback_copies_and_pickles_the_loader(run):
    def duplicate(event):
        run.see(len(pickle.loads(pickle.dumps(event.train_dataloader.base_dataloader))))
        run.see(next(iter(copy.deepcopy(event.train_dataloader))))

    run.train(callbacks=[at_step(1, duplicate)], args={"remove_unused_columns": False})


@habit
def test_a_callback_reads_the_order_from_the_sampler(run):
    run.train(callbacks=[on(step_end=lambda event: run.see(list(event.train_dataloader.batch_sampler)))])


@habit
def test_a_callback_grows_the_batch_size_through_the_sampler(run):
    def grow(event):
        event.train_dataloader.batch_sampler.batch_size = 5

    run.train(callbacks=[on(epoch_end=grow)], args=TWO_EPOCHS)


@habit
def test_the_loader_is_looked_at_before_training(run):
    trainer = run.trainer()
    loader = trainer.get_train_dataloader()
    run.see(type(loader).__name__, next(iter(loader)), trainer.train(), list(loader))


@habit
def test_a_random_dataset_is_read_exactly_as_often(run):
    dataset, evaluation = Augmented(run.rows()), Augmented(held_out())
    run.train(rows=dataset, eval_dataset=evaluation, args={"eval_strategy": "epoch", **TWO_EPOCHS})
    run.see(dataset.reads, evaluation.reads)


@habit
def test_a_dataset_fetches_whole_batches(run):
    class Batched(Augmented):
        def __getitems__(self, indices):
            run.see(type(indices).__name__, indices)
            return [self.rows[index] for index in indices]

    run.train(rows=Batched(run.rows()))


@habit
def test_a_curriculum_lengthens_the_rows_each_epoch(run):
    class Curriculum(Augmented):
        length = 4

        def __getitem__(self, index):
            return {"input_ids": self.rows[index]["input_ids"][: self.length], "labels": self.rows[index]["labels"]}

    def lengthen(event):
        event.train_dataloader.dataset.length += 2

    run.train(rows=Curriculum(run.rows()), callbacks=[on(epoch_end=lengthen)], args=TWO_EPOCHS)


@habit
def test_the_dataset_shrinks_between_epochs(run):
    rows = run.rows(20)
    run.train(rows=rows, callbacks=[on(epoch_end=lambda event: [rows.pop() for _ in range(4)])], args=TWO_EPOCHS)


@habit
def test_subsets_are_concatenated(run):
    rows = run.rows()
    run.train(rows=ConcatDataset([Subset(rows, range(8)), Subset(rows, range(8, 16))]))


@habit
def test_an_arrow_dataset_with_unused_columns(run):
    run.train(rows=datasets.Dataset.from_list([{**row, "text": "unused"} for row in run.rows()]))


@habit
def test_an_arrow_dataset_with_a_random_transform(run):
    def augment(batch):
        return {**batch, "input_ids": [[*ids[:-1], random.randint(5, 50)] for ids in batch["input_ids"]]}

    run.train(rows=datasets.Dataset.from_list(run.rows()).with_transform(augment))


@habit(fault=None)  # a finding names the place in the stream
def test_a_shuffled_arrow_stream(run):
    stream = datasets.Dataset.from_list(run.rows()).to_iterable_dataset(num_shards=2).shuffle(seed=0, buffer_size=4)
    run.train(rows=stream, args={"max_steps": 6})


@habit(fault="stop")
def test_a_stream_that_can_be_read_only_once(run):
    run.train(rows=Stream(iter(run.rows(24))), args={"max_steps": 4})


@habit(fault="stop")
def test_an_endless_stream_that_is_not_dispatched(run):
    args = {"max_steps": 5, "accelerator_config": {"dispatch_batches": False}}
    run.train(rows=Stream(itertools.cycle(run.rows())), args=args)


@habit(fault="stop")
def test_a_stream_that_ends_inside_an_accumulation_window(run):
    run.train(tiny_gpt2(), Stream(run.lm_rows(20)), args={"max_steps": 4, "gradient_accumulation_steps": 2})


@habit(fault="stop")
def test_a_stream_that_depends_on_the_current_step(run):
    steps, rows = [0], run.rows()

    def produce():
        for row in rows:
            run.see(steps[-1])
            yield row

    counting = on(step_end=lambda event: steps.append(event.state.global_step))
    run.train(rows=Stream(produce()), callbacks=[counting], args={"max_steps": 4})


@habit
def test_workers_draw_random_numbers(run):
    run.train(rows=Augmented(run.rows()), args={"dataloader_num_workers": 2})


@habit
def test_persistent_workers_serve_two_epochs_and_two_evaluations(run):
    args = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True, "eval_strategy": "epoch", **TWO_EPOCHS}
    run.train(rows=Augmented(run.rows()), eval_dataset=held_out(), args=args)


@habit
def test_rows_are_grouped_by_length_and_the_last_batch_is_dropped(run):
    grouping = {"train_sampling_strategy": "group_by_length"} if IS_V5 else {"group_by_length": True}
    run.train(rows=run.rows(18), args={**grouping, "dataloader_drop_last": True})


@habit
def test_a_sequential_sampler(run):
    run.train(base=with_sampler(SequentialSampler))


@habit
def test_a_weighted_sampler_draws_from_the_global_stream(run):
    run.train(base=with_sampler(lambda rows: WeightedRandomSampler([1.0] * len(rows), 24)), args=TWO_EPOCHS)


@habit
def test_a_sampler_chooses_each_row_by_the_training_so_far(run):
    steps = [0]

    class Adaptive(SequentialSampler):
        def __iter__(self):
            for index in range(16):
                yield (index + steps[-1]) % 16

    run.train(base=with_sampler(Adaptive), callbacks=[on(step_end=lambda event: steps.append(event.state.global_step))])


@habit
def test_a_sampler_is_told_the_epoch(run):
    class ByEpoch(SequentialSampler):
        epoch = 0

        def set_epoch(self, epoch):
            run.see(epoch)
            self.epoch = epoch

        def __iter__(self):
            return iter(torch.randperm(16, generator=torch.Generator().manual_seed(self.epoch)))

    run.train(base=with_sampler(ByEpoch), args=TWO_EPOCHS)


@habit(fault="stop")
def test_a_sampler_yields_keys_that_are_not_numbers(run):
    rows = {("news", index): row for index, row in enumerate(run.rows())}
    run.train(rows=rows, base=with_sampler(list))


@habit
def test_a_batch_sampler_makes_batches_of_different_sizes(run):
    batches = [[0, 1], [2, 3, 4, 5, 6], [7], [8, 9, 10]]

    def make(trainer):
        return trainer.accelerator.prepare(loader_of(trainer.train_dataset, batch_size=1, batch_sampler=batches))

    run.train(base=with_loader(make))


@habit(fault="stop")
def test_a_batch_sampler_yields_packs_of_rows(run):
    class Packs(Augmented):
        def __getitem__(self, pack):
            ids = [word for index in pack for word in self.rows[index]["input_ids"]]
            return {"input_ids": ids, "labels": self.rows[pack[0]]["labels"]}

    def make(trainer):
        packs = BatchSampler(BatchSampler(RandomSampler(range(16)), 2, False), 2, False)
        return trainer.accelerator.prepare(loader_of(trainer.train_dataset, batch_size=1, batch_sampler=packs))

    run.train(rows=Packs(run.rows()), base=with_loader(make))


@habit
def test_a_plain_loader_that_accelerate_never_sees(run):
    run.train(base=with_loader(lambda trainer: loader_of(trainer.train_dataset, shuffle=True)), args=TWO_EPOCHS)


@habit(fault="stop")
def test_the_dataset_holds_ready_batches(run):
    batches = list(loader_of(run.rows()))
    run.train(rows=batches, base=with_loader(lambda trainer: DataLoader(batches, batch_size=None)))


@habit(fault="stop")
def test_the_loader_is_a_list(run):
    run.train(base=with_loader(lambda trainer: list(loader_of(trainer.train_dataset))), args=TWO_EPOCHS)


@habit(fault="stop")
def test_the_loader_is_a_generator(run):
    run.train(base=with_loader(lambda trainer: (b for b in loader_of(trainer.train_dataset))), args={"max_steps": 4})


@habit(fault="stop")
def test_a_loader_takes_turns_between_tasks(run):
    class Tasks:
        __slots__ = ("dataset", "loaders")

        def __init__(self, trainer):
            self.dataset = trainer.train_dataset
            self.loaders = [loader_of(self.dataset[:8], shuffle=True), loader_of(self.dataset[8:], shuffle=True)]

        def __len__(self):
            return 4

        def __iter__(self):
            return itertools.chain.from_iterable(zip(*self.loaders, strict=True))

    run.train(base=with_loader(Tasks))


@habit(fault="stop")
def test_a_loader_subclass_repeats_each_batch(run):
    class Repeating(DataLoader):
        def __len__(self):
            return 2 * super().__len__()

        def __iter__(self):
            for batch in super().__iter__():
                yield from (batch, batch)

    run.train(base=with_loader(lambda trainer: Repeating(trainer.train_dataset, 4, collate_fn=default_data_collator)))


@habit
def test_an_override_adjusts_the_loader_that_trainer_made(run):
    class Adjusting(Trainer):
        def get_train_dataloader(self):
            loader = super().get_train_dataloader()
            run.see(isinstance(loader, DataLoader))
            return loader_of(loader.dataset, collate_fn=loader.collate_fn, sampler=range(15, -1, -1))

    run.train(base=Adjusting)


@habit(fault="stop")
def test_compute_loss_draws_from_a_second_loader(run):
    class Replaying(Trainer):
        def compute_loss(self, model, inputs, **options):
            if self.state.global_step == 0:
                self.replay = iter(self.get_train_dataloader())
            return model(**inputs).loss + model(**next(self.replay)).loss

    run.train(base=Replaying)


@habit(fault="stop")
def test_get_batch_samples_copies_and_reorders_the_window(run):
    class Reordering(Trainer):
        def get_batch_samples(self, epoch_iterator, num_batches, device):
            batches, count = super().get_batch_samples(epoch_iterator, num_batches, device)
            return [{name: value.clone() for name, value in batch.items()} for batch in batches[::-1]], count

    run.train(tiny_gpt2(), run.lm_rows(), base=Reordering, args={"gradient_accumulation_steps": 2})


@habit
def test_get_batch_samples_is_written_anew(run):
    class Fetching(Trainer):
        def get_batch_samples(self, epoch_iterator, num_batches, device):
            return list(itertools.islice(epoch_iterator, num_batches)), None

    run.train(tiny_gpt2(), run.lm_rows(), base=Fetching, args={"gradient_accumulation_steps": 2})


class Around:
    """A loader around the one that Trainer made, as prefetchers and augmenters are."""

    def __init__(self, dataloader, change):
        self.dataloader, self.dataset, self.change = dataloader, dataloader.dataset, change

    def __len__(self):
        return len(self.dataloader)

    def __iter__(self):
        yield from self.change(self.dataloader)


def around_loaders(change):
    class Wrapping(Trainer):
        def get_train_dataloader(self):
            return Around(super().get_train_dataloader(), change)

        def get_eval_dataloader(self, eval_dataset=None):
            return Around(super().get_eval_dataloader(eval_dataset), change)

    return Wrapping


BEHIND_THE_COPY = "stop" if device() == "cpu" else None
"""Such a loader hands on batches that are on the device already, where the guard does not check them."""


@habit(fault=BEHIND_THE_COPY)
def test_a_loader_around_trainers_own_remaps_placeholder_ids(run):
    def remap(batches):
        return ({**batch, "input_ids": batch["input_ids"].clamp(min=3)} for batch in batches)

    rows = run.rows()
    rows[2]["input_ids"][4] = -200
    run.see(run.train(rows=rows, base=around_loaders(remap)).evaluate(rows[:6]))


@habit(fault=BEHIND_THE_COPY)
def test_a_loader_around_trainers_own_reorders_the_batches(run):
    run.see(run.train(base=around_loaders(lambda batches: list(batches)[::-1])).evaluate(held_out(8)))


@habit(fault="stop")
def test_a_stream_is_collated_into_one_buffer(run):
    buffer = torch.zeros(4, 8, dtype=torch.long)

    def collate(rows):
        batch = default_data_collator(rows)
        return {**batch, "input_ids": buffer.copy_(batch["input_ids"])}

    run.train(rows=Stream(run.rows()), data_collator=collate, args={"max_steps": 4})
