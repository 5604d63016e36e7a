"""The compiled model looks like the original, and says what the compiler did."""

import inspect
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist

import autopar
from tests.support.marks import stages
from tests.support.reference import assert_close, check_training, sgd, train
from tests.support.zoo import CASTS_TO_FLOAT32, ZOO, Mlp, loss_of

MLP = ZOO["mlp"]


def describe(model):
    return {
        "parameters": [(name, p.shape, p.dtype, p.requires_grad) for name, p in model.named_parameters()],
        "state": [(name, tensor.shape, tensor.dtype) for name, tensor in model.state_dict().items()],
        "signature": list(inspect.signature(model.forward).parameters),
        "config": model.config.to_dict(),
        "training": model.training,
    }


def compile_and_describe(name, zero):
    module = ZOO[name].model()
    original = describe(module)
    return original, describe(autopar.compile(module, {"zero": zero}))


@pytest.mark.parametrize("name", ["gpt2", "resnet"])
@stages(0, 3)
def test_names_shapes_signature_and_config_are_the_originals_on_every_rank(ranks, zero, name):
    for original, compiled in ranks.run(2, compile_and_describe, name, zero):
        assert compiled == original


def compare_model_output():
    workload = ZOO["gpt2"]
    expected = workload.model()(**workload.batch())
    output = autopar.compile(workload.model(), {"zero": 0})(**workload.batch())
    assert type(output) is type(expected)
    assert output[0] is output.loss is output["loss"]
    assert_close(output.logits, expected.logits, "logits", CASTS_TO_FLOAT32)


def test_hugging_face_output_keeps_its_class(ranks):
    ranks.run(1, compare_model_output)


class Prediction(NamedTuple):
    scores: torch.Tensor
    best: torch.Tensor


class Nested(Mlp):
    def forward(self, x, extras, *, shift=None):
        scores = super().forward(x + extras["pair"][0] * extras["pair"][1] - extras["deep"]["items"][0] + shift)
        return {"prediction": Prediction(scores, scores.argmax(-1)), "rest": [(scores.mean(), None), extras["tag"], x]}


def train_on_nested_inputs(run):
    optimizer = sgd(run.model.parameters())
    for step in range(3):
        for rank in run.turns():
            x, y, z = (run.batch(10 * step + index, rank)["x"] for index in range(3))
            # One tensor in two places at first: the graph must not rely on that.
            extras = {"pair": (y, z if step else y), "deep": {"items": [z]}, "tag": "text"}
            output = run.model(x, extras, shift=x.flip(0))
            prediction, ((mean, nothing), tag, echo) = output["prediction"], output["rest"]
            assert (type(prediction), type(output["rest"]), nothing, tag) == (Prediction, list, None, "text")
            run.record("best", prediction.best)
            run.record("echo", echo)
            run.backward(loss_of(prediction.scores) + mean)
        run.update(optimizer)


@stages(2)
def test_inputs_and_outputs_may_be_nested(ranks, zero):
    ranks.run(2, check_training, Nested, {"zero": zero}, train_on_nested_inputs)


def compile_with_example(form):
    batch = MLP.batch()
    example = {"tensor": batch["x"], "tuple": (batch["x"],), "dict": batch}[form]
    model = autopar.compile(MLP.model(), autopar.Strategy(zero=3, partition="use"), example_inputs=example)
    return model(batch["x"]).detach()


@pytest.mark.parametrize("form", ["tensor", "tuple", "dict"])
def test_example_inputs_may_be_a_tensor_a_tuple_or_a_dict(ranks, form):
    for output in ranks.run(2, compile_with_example, form):
        assert_close(output, MLP.model()(**MLP.batch()))


def graph_types(run):
    train(run)
    if run.is_parallel:
        return {key: isinstance(graph, torch.fx.GraphModule) for key, graph in run.model.graphs.items()}
    return None


@stages(0, 2)
def test_graphs_are_the_fx_modules_that_ran(ranks, zero):
    for graphs in ranks.run(2, check_training, "mlp", {"zero": zero}, graph_types):
        assert graphs.keys() >= {"forward", "backward"}
        assert ("update" in graphs) == (zero in (1, 2))
        assert all(graphs.values())


def report_on_automatic_strategy():
    model = autopar.compile(MLP.model())
    loss_of(model(**MLP.batch())).backward()
    return model.strategy, model.explain(), (model.dp_rank, model.dp_size, model.mesh.size(), model.device)


def test_automatic_strategy_is_resolved_alike_on_all_ranks_and_explained(ranks):
    results = ranks.run(2, report_on_automatic_strategy)
    for rank, (strategy, explanation, place) in enumerate(results):
        assert place == (rank, 2, 2, torch.device("cpu"))
        assert strategy == results[0][0]
        assert strategy.dp == 2
        assert strategy.zero in range(4)
        assert "auto" not in (strategy.partition, strategy.bucket_mb)
        assert all(word in explanation for word in ("zero", "partition", "bucket"))


def export(rank0_only):
    model = autopar.compile(MLP.model(), {"zero": 3})
    state = autopar.full_state_dict(model, rank0_only=rank0_only)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
    return state


@pytest.mark.parametrize("rank0_only", [False, True])
def test_export_is_a_copy_in_plain_tensors_that_the_original_class_loads(ranks, rank0_only):
    first, second = ranks.run(2, export, rank0_only)
    assert bool(second) != rank0_only
    assert {type(tensor) for tensor in first.values()} == {torch.Tensor}
    model = MLP.model(seed=1)
    model.load_state_dict(first)
    assert_close(model.state_dict(), MLP.model().state_dict(), tolerance=0)


def dump(folder):
    model = autopar.compile(MLP.model(), {"zero": 2}, dump_dir=folder)
    loss_of(model(**MLP.batch())).backward()
    dist.barrier()
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def test_dumps_are_numbered_name_the_modules_and_repeat_exactly(ranks, tmp_path):
    first, second = (ranks.run(2, dump, tmp_path / name)[0] for name in ("first", "second"))
    assert first == second
    for stage in ("capture", "sharding_partition", "bucket_communication"):
        listings = [text for name, text in first.items() if stage in name and Path(name).name[0].isdigit()]
        assert any("second" in text for text in listings), f"no listing of {stage} among {sorted(first)}"


PLAIN_SCRIPT = """
import torch, autopar
model = autopar.compile(torch.nn.Linear(4, 2), autopar.Strategy(zero=3))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
losses = []
for _ in range(3):
    loss = model(torch.ones(3, 4)).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
print(model.dp_rank, model.dp_size, losses[-1] < losses[0])
"""


def test_plain_python_is_a_world_of_one():
    launcher_variables = {"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"}
    environment = {name: value for name, value in os.environ.items() if name not in launcher_variables}
    result = subprocess.run(
        [sys.executable, "-c", PLAIN_SCRIPT], env=environment, capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.split()[-3:] == ["0", "1", "True"]
