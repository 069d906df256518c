"""Compiling, scripting, tracing and exporting."""

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounter
from transformers import default_data_collator

from tests.habits.parts import Bag, at_step, editing, held_out, with_loss
from tests.habits.playing import habit
from tests.testbed import device, tiny_bert

EXAMPLE = (torch.tensor([[5, 6, 7], [8, 9, 10]]), torch.tensor([0, 1]))


def compiler():
    """A back end that runs each graph as it is, and counts them."""
    torch.compiler.reset()
    return CompileCounter()


@habit
def test_trainer_compiles_the_model(run):
    torch.compiler.reset()
    run.train(Bag(), args={"torch_compile": True, "torch_compile_backend": "eager"}).evaluate(held_out(4))


@habit
def test_forward_is_compiled_whole_and_only_once(run):
    model, backend = Bag(), compiler()
    model.forward = torch.compile(model.forward, fullgraph=True, backend=backend)
    run.train(model)
    run.see(backend.frame_count, backend.op_count)


@habit
def test_the_model_is_compiled_whole_before_trainer_gets_it(run):
    backend = compiler()
    rows = [{"input_ids": row["input_ids"], "labels": row["labels"]} for row in run.rows()]
    model = torch.compile(Bag(), fullgraph=True, backend=backend)
    trainer = run.trainer(model, rows, args={"remove_unused_columns": False})
    trainer.model_accepts_loss_kwargs = False
    trainer.train()
    run.see(backend.frame_count, backend.op_count)


@habit
def test_one_layer_is_compiled_in_place(run):
    class Scaled(torch.nn.Embedding):
        def forward(self, ids):
            return 2 * super().forward(ids)

    model, backend = Bag(), compiler()
    model.table = Scaled(100, 8)
    model.table.compile(fullgraph=True, backend=backend)
    run.train(model)
    run.see(backend.frame_count)


@habit
def test_the_loss_and_the_model_are_compiled_as_one_graph(run):
    backend = compiler()
    loss = torch.compile(lambda model, inputs: 2 * model(**inputs)["loss"], fullgraph=True, backend=backend)
    run.train(Bag(), base=with_loss(lambda trainer, model, inputs: loss(model, inputs)))
    assert backend.frame_count <= 2  # the guard watches the first step, and cannot know of this graph


@habit
def test_a_compiled_loss_shifts_labels_that_look_wrong(run):
    def loss(outputs, labels, num_items_in_batch=None):
        return F.cross_entropy(outputs.logits, labels - 1)

    compiled = torch.compile(loss, fullgraph=True, backend=compiler())
    run.train(rows=[{**row, "labels": row["labels"] + 1} for row in run.rows()], compute_loss_func=compiled)


@habit
def test_placeholder_ids_are_remapped_in_front_of_a_compiled_model(run):
    model, rows = Bag(), run.rows()
    model.compile(fullgraph=True, backend=compiler())
    rows[3]["input_ids"][2] = -200
    run.train(model, rows, base=editing("compute_loss", lambda inputs: inputs["input_ids"].clamp_(min=0)))


@habit
def test_compute_loss_itself_is_compiled(run):
    trainer = run.trainer(Bag(), base=with_loss(lambda trainer, model, inputs: model(**inputs)["loss"]))
    trainer.compute_loss = torch.compile(trainer.compute_loss, fullgraph=True, backend=compiler())
    trainer.train()


@habit
def test_the_optimizers_step_is_compiled(run):
    model = Bag()
    optimizer = torch.optim.SGD(model.parameters(), lr=torch.tensor(0.1))
    schedule = torch.optim.lr_scheduler.ConstantLR(optimizer, 1.0)
    optimizer.step = torch.compile(optimizer.step, backend=compiler())
    run.train(model, optimizers=(optimizer, schedule))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@habit
def test_the_model_is_scripted_and_exported_after_training(run):
    example = tuple(each.to(device()) for each in EXAMPLE)
    trainer = run.train(Bag())
    trainer.evaluate(held_out())
    run.see(torch.jit.script(trainer.model)(*example), torch.export.export(trainer.model, example).module()(*example))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@habit
def test_a_callback_scripts_and_traces_the_model_in_mid_run(run):
    example = tuple(each.to(device()) for each in EXAMPLE)

    def export(event):
        run.see(torch.jit.script(event.model)(*example), torch.jit.trace(event.model, example, strict=False)(*example))

    run.train(Bag(), callbacks=[at_step(1, export)])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@habit
def test_a_part_of_the_model_is_scripted(run):
    model = Bag()
    model.head = torch.jit.script(model.head)
    run.train(model, optimizers=(torch.optim.AdamW(model.parameters()), None))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@habit
def test_a_scripted_part_has_running_statistics(run):
    model = Bag()
    model.head = torch.jit.script(torch.nn.Sequential(torch.nn.BatchNorm1d(8), model.head))
    optimizers = torch.optim.AdamW(model.parameters()), None
    trainer = run.train(model, args={"save_strategy": "steps", "save_steps": 2}, optimizers=optimizers)
    trainer.train(f"{trainer.args.output_dir}/checkpoint-2")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@habit
def test_a_part_beside_an_adapter_is_scripted(run):
    peft, model = pytest.importorskip("peft"), tiny_bert()
    model.bert.pooler.activation = torch.jit.script(torch.nn.Tanh())
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", target_modules=["query"]))
    run.train(model, optimizers=(torch.optim.AdamW(model.parameters()), None))


@habit
def test_the_model_is_a_traced_graph(run):
    run.train(torch.fx.symbolic_trace(Bag()))


@habit
def test_a_new_field_comes_after_recompiling_was_forbidden(run):
    torch.compiler.reset()
    penalty = torch.compile(lambda values: values.sin().mean(), backend="eager")

    def collate(rows):
        return {**default_data_collator(rows), **({"late": torch.ones(4)} if trainer.state.global_step > 4 else {})}

    def loss(trainer, model, inputs):
        values = inputs["input_ids"][0, : 2 + trainer.state.global_step].float()
        return model(inputs["input_ids"], inputs["labels"])["loss"] + penalty(values)

    forbids = at_step(4, lambda _: torch.compiler.set_stance("fail_on_recompile"))
    trainer = run.trainer(
        Bag(), base=with_loss(loss), data_collator=collate, callbacks=[forbids], args={"max_steps": 7}
    )
    for _ in range(2):  # the second call compiles nothing, and runs the graphs of the first
        try:
            trainer.train()
        finally:
            torch.compiler.set_stance("default")
