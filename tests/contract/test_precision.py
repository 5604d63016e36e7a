"""16-bit compute over fp32 masters. Products in 16 bits are slow on CPUs, so everything here is tiny."""

from collections import Counter
from contextlib import nullcontext
from copy import deepcopy
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn

import autopar
from autopar.runtime.state.weights import Weights
from tests.runtime.traffic import sent_bytes
from tests.support.marks import stages, sweep
from tests.support.reference import assert_close, sgd, whole
from tests.support.stack import STRATEGIES, Stack, compiled, gradients
from tests.support.zoo import FEATURES, ZOO, Workload, features, loss_of

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def features_in(dtype, size, length):
    return {"x": features(size, length)["x"].to(dtype)}


def stack_in(dtype, **options):
    return Workload(partial(Stack, **options), partial(features_in, dtype), dtype=dtype)


STACK = stack_in(torch.float32)


def trained(model, workload, ranks, context=nullcontext, dtype=None):
    """The gradients of each of three steps, and the weights' movement, as flat float64."""

    def flat(tensors):
        return torch.cat([whole(each).double().flatten() for each in tensors])

    optimizer, start, seen = sgd(model.parameters()), flat(model.parameters()), []
    for step in range(3):
        for rank in ranks:
            batch = workload.batch(10 * step + rank)
            batch = {name: x.to(dtype) if dtype and x.is_floating_point() else x for name, x in batch.items()}
            with context():
                output = model(**batch)
            (loss_of(output.double() if isinstance(output, torch.Tensor) else output) / len(ranks)).backward()
        seen.append(flat(gradients(model).values()))
        optimizer.step()
        optimizer.zero_grad()
    return torch.cat(seen), flat(model.parameters()) - start


def as_accurate_as_autocast(strategy, precision, workload=STACK, surround=False):
    autocast = partial(torch.autocast, "cpu", DTYPES[precision])
    model = compiled(workload, strategy)
    everyone = range(model.dp_size)
    ours = trained(model, workload, [model.dp_rank], autocast if surround else nullcontext)
    exact = trained(workload.model().double(), workload, everyone, dtype=torch.float64)
    theirs = trained(workload.model().float(), workload, everyone, autocast, torch.float32)
    for actual, rival, truth in zip(ours, theirs, exact, strict=True):
        # The lower bound shows that the products did run in 16 bits.
        assert 0.1 < (actual - truth).norm() / (rival - truth).norm() <= 2
    assert {each.dtype for each in autopar.full_state_dict(model).values()} == {torch.float32}


QUICK = [("zero2 even", "bf16"), ("sequence", "fp16")]


@pytest.mark.parametrize(("name", "precision"), sweep([(name, each) for name in STRATEGIES for each in DTYPES], QUICK))
def test_the_error_is_at_most_twice_autocasts(ranks, name, precision):
    ranks.run(2, as_accurate_as_autocast, {**STRATEGIES[name], "precision": precision}, precision)


@pytest.mark.wide
@pytest.mark.parametrize("name", ["zero3", "sequence"])
def test_a_recomputed_gpt_with_a_tied_head_is_as_accurate(ranks, name):
    workload = Workload(ZOO["nanogpt"].construct, ZOO["nanogpt"].inputs, dtype=torch.float32)
    strategy = {**STRATEGIES[name], "precision": "bf16", "recompute": "full"}
    ranks.run(2, as_accurate_as_autocast, strategy, "bf16", workload)


@pytest.mark.parametrize("reentrant", sweep([True, False], []))
def test_a_model_that_checkpoints_itself_is_as_accurate(ranks, reentrant):
    workload = stack_in(torch.float32, reentrant=reentrant)
    ranks.run(2, as_accurate_as_autocast, {"zero": 3, "precision": "bf16"}, "bf16", workload)


@pytest.mark.parametrize(
    ("name", "precision"), sweep([("zero3", None), ("tp", None), ("zero1", "bf16")], [("zero3", None)])
)
def test_a_surrounding_autocast_applies(ranks, name, precision):
    ranks.run(2, as_accurate_as_autocast, {**STRATEGIES[name], "precision": precision}, "bf16", surround=True)


def test_a_bf16_model_gets_fp32_masters_under_precision(ranks):
    ranks.run(2, as_accurate_as_autocast, {"zero": 2, "precision": "bf16"}, "bf16", stack_in(torch.bfloat16))


def stays_bf16(strategy):
    workload = stack_in(torch.bfloat16)
    model = compiled(workload, strategy)
    ours, everyone = trained(model, workload, [model.dp_rank]), range(model.dp_size)
    exact = trained(workload.model().double(), workload, everyone, dtype=torch.float64)
    for actual, rival, truth in zip(ours, trained(workload.model(), workload, everyone), exact, strict=True):
        assert (actual - truth).norm() <= 2 * (rival - truth).norm()
    assert {each.dtype for each in autopar.full_state_dict(model).values()} == {torch.bfloat16}


@pytest.mark.parametrize("name", sweep(["zero0", "zero3", "sequence"], ["zero3"]))
def test_a_bf16_model_stays_bf16_without_precision(ranks, name):
    ranks.run(2, stays_bf16, STRATEGIES[name])


def unit_weight(zero):
    layer = nn.Linear(1, 1, bias=False)
    nn.init.ones_(layer.weight)
    return autopar.compile(layer, {"zero": zero, "precision": "bf16", "partition": "even"})


def sum_of_four(zero):
    model = unit_weight(zero)
    model(torch.tensor([[1.0 if model.dp_rank else 256.0]])).sum().backward()
    return 4 * whole(model.weight.grad).item()


@stages(0, 2)
def test_gradients_are_summed_in_fp32(ranks, zero):
    assert ranks.run(4, sum_of_four, zero) == [259] * 4


def small_updates(zero):
    model, x = unit_weight(zero), torch.ones(1, 1)
    optimizer = sgd(model.parameters(), lr=1e-4)
    for _ in range(100):
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert whole(model.weight).item() == pytest.approx(0.99, abs=1e-5)
    assert model(x).item() == torch.tensor(0.99).bfloat16().item()


@stages(1)
def test_updates_below_the_resolution_of_bf16_add_up(ranks, zero):
    ranks.run(2, small_updates, zero)


class Tables(nn.Module):
    """Returns a rotary table and a matrix of rates, which autocast leaves in fp32."""

    def __init__(self):
        super().__init__()
        self.layer, self.rates = nn.Linear(FEATURES, FEATURES), nn.Parameter(torch.randn(4, FEATURES))
        self.table = nn.Embedding(5, FEATURES)
        self.register_buffer("frequencies", 1e4 ** -torch.linspace(0, 1, FEATURES))

    def forward(self, x):
        return self.layer(x), (1001 * self.frequencies).cos(), self.rates.t().exp(), self.table(torch.arange(3))


def tables(strategy):
    original, x = Tables(), torch.randn(2, FEATURES)
    for example in (x, None):
        eager = deepcopy(original)
        model = autopar.compile(deepcopy(original), strategy | {"precision": "bf16"}, example_inputs=example)
        optimizers = [sgd(each.parameters()) for each in (model, eager)]
        for _ in range(2):
            with torch.autocast("cpu", torch.bfloat16):
                outputs = [model(x), eager(x)]
            assert_close(*outputs, "the outputs", tolerance=0)
            for output, optimizer in zip(outputs, optimizers, strict=True):
                (output[2].sum() + output[3].square().sum()).backward()
                optimizer.step()
                optimizer.zero_grad()
        assert ("rates; with example_inputs" in model.explain()) == (example is None)


TABLES = [{"zero": 3}, {"zero": 1, "partition": "even"}, {"zero": 0}, {"zero": 2}, {"zero": 2, "offload": "cpu"}]


@pytest.mark.parametrize("strategy", sweep(TABLES, TABLES[:2]), ids=str)
def test_rotary_tables_and_matrices_read_in_fp32_are_not_rounded(ranks, strategy):
    ranks.run(2, tables, strategy)


class Shrinking(nn.Linear):
    def forward(self, x):
        with torch.no_grad():
            self.weight.mul_(0.5)
        return super().forward(x)


def weight_edited_in_forward():
    x = torch.ones(2, 3)
    model = autopar.compile(Shrinking(3, 4), {"precision": "bf16"}, example_inputs=x)
    before = whole(model.weight)
    model(x)
    assert torch.equal(model.weight, before / 2)
    with pytest.raises(autopar.AutoparError, match=r"changes weight.*example_inputs"):
        autopar.compile(Shrinking(3, 4), {"precision": "bf16"})(x)


def test_an_edit_in_forward_reaches_the_master_or_is_refused(ranks):
    ranks.run(1, weight_edited_in_forward)


def weight_traffic(zero, partition):
    counts = []
    for precision in (None, "bf16"):
        layers = nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(2)))
        model = autopar.compile(layers, {"zero": zero, "partition": partition, "precision": precision})
        optimizer, x = sgd(model.parameters()), torch.ones(2, 16)
        model(x).sum().backward()
        with sent_bytes(model) as sent:
            optimizer.step()
            model(x)
        counts.append(sent.total())
    assert counts[0] == 2 * counts[1] > 0


@pytest.mark.parametrize(("zero", "partition"), [(1, "even"), (3, "construction")])
def test_weights_travel_in_16_bits(ranks, zero, partition):
    ranks.run(2, weight_traffic, zero, partition)


def edited_masters(strategy):
    module, batch = STACK.model(), STACK.batch()
    module.blocks[1].requires_grad_(False)
    model = autopar.compile(module, {**strategy, "precision": "bf16"}, example_inputs=batch)
    matrices = [each for each in model.parameters() if each.ndim == 2]
    original, before = autopar.full_state_dict(model), whole(model(**batch))

    def check(is_original):
        assert torch.equal(whole(model(**batch)), before) == is_original

    for matrix in (matrices[0], matrices[-1]):
        matrix.data.mul_(2)
        check(False)
        model.load_state_dict(original)
        check(True)
        backup, swapped = matrix.data, matrix.detach() * 2
        matrix.data = swapped
        check(False)
        swapped.div_(2)
        check(True)
        matrix.data[0, 0] = 9.0
        check(False)
        matrix.data = backup
        check(True)


@pytest.mark.parametrize("name", sweep(STRATEGIES, ["zero1", "zero3 even"]))
def test_edits_of_trainable_and_frozen_masters_reach_the_next_call(ranks, name):
    ranks.run(2, edited_masters, STRATEGIES[name])


def casts_in_a_step(strategy):
    model = compiled(STACK, {**strategy, "precision": "bf16", "micro_batches": 2})
    optimizer = sgd(model.parameters())
    with mock.patch.object(Weights, "cast", autospec=True, side_effect=Weights.cast) as cast:
        for _ in range(2):
            model.train_step(STACK.batch(size=4), loss_fn=lambda output, piece: loss_of(output))
            optimizer.step()
    matrices = [index for index, each in enumerate(model.parameters()) if each.ndim == 2]
    assert Counter(call.args[1] for call in cast.call_args_list) == dict.fromkeys(matrices, 2)
    # In the graph, each block casts only its input and its two biases.
    nodes = model.graphs["forward"].graph.find_nodes(op="call_function", target=torch.ops.aten._to_copy.default)
    assert sum(node.kwargs.get("dtype") is torch.bfloat16 for node in nodes) == 6


@pytest.mark.parametrize("name", sweep(["zero0", "zero2", "zero3", "mixed stages", "tp"], ["mixed stages"]))
def test_a_matrix_is_cast_once_per_step(ranks, name):
    ranks.run(2, casts_in_a_step, STRATEGIES[name])


def overflow_on_one_rank(strategy, fused):
    model = compiled(STACK, {**strategy, "precision": "fp16"})
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    scaler, scales, moved = torch.amp.GradScaler("cpu", init_scale=8.0), [], []
    for step in range(4):
        before = autopar.full_state_dict(model)
        loss = loss_of(model(**STACK.batch(model.dp_rank)))
        scaler.scale(loss * (1e9 if step == 1 and model.dp_rank == 0 else 1)).backward()
        if step == 2:  # One element, which a single rank holds wherever gradients are sharded.
            model.blocks[1].up.weight.grad[-1, -1] = float("inf")
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        scales.append(scaler.get_scale())
        moved.append({not torch.equal(each, before[name]) for name, each in autopar.full_state_dict(model).items()})
    assert (scales, moved) == ([8, 4, 2, 2], [{True}, {False}, {False}, {True}])


SCALED = [*((name, False) for name in STRATEGIES), ("zero2", True), ("zero3 even", True)]


@pytest.mark.parametrize(("name", "fused"), sweep(SCALED, [("zero2", True), ("mixed stages", False), ("tp", False)]))
def test_overflow_on_one_rank_skips_the_step_on_all(ranks, name, fused):
    ranks.run(2, overflow_on_one_rank, STRATEGIES[name], fused)


def refusals():
    with pytest.raises(autopar.AutoparError, match=r"float64.*model.float\(\)"):
        autopar.compile(Stack().double(), {"precision": "bf16"})
    module = Stack().bfloat16()
    with pytest.raises(autopar.AutoparError, match="budget"):
        autopar.compile(module, {"precision": "bf16", "memory_budget": 1})
    assert {each.dtype for each in module.parameters()} == {torch.bfloat16}


def test_a_refused_model_keeps_its_dtype(ranks):
    ranks.run(1, refusals)


@pytest.mark.parametrize("value", ["fp8", "bfloat16", torch.bfloat16, 16, True])
def test_a_bad_precision_is_refused(value):
    with pytest.raises(autopar.AutoparError, match=r"precision=.*bf16, fp16"):
        autopar.Strategy(precision=value)


class EditsInFullPrecision(torch.nn.Linear):
    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            return super().forward(x).relu_()


def test_a_model_with_in_place_ops_keeps_fp32_where_it_turns_autocast_off():
    plain, x = EditsInFullPrecision(8, 8), torch.randn(3, 8)
    expected = plain(x).detach()
    assert torch.equal(autopar.compile(plain, {"precision": "bf16"})(x), expected)


def lora_on_a_bf16_base(strategy, folder):
    def build():
        model = ZOO["lora_llama"].model().bfloat16()
        for each in filter(lambda each: each.requires_grad, model.parameters()):
            each.data = each.data.float()
        return model

    def gradients(model, batch):
        model(**batch).loss.backward()
        return torch.cat([whole(each.grad).flatten() for each in model.parameters() if each.requires_grad]).double()

    batch = ZOO["lora_llama"].batch()
    model = autopar.compile(build(), strategy | {"precision": "bf16"}, example_inputs=batch)
    frozen = [each for each in model.parameters() if each.ndim == 2 and not each.requires_grad]
    assert {each.dtype for each in frozen} == {torch.bfloat16}
    truth = gradients(build().double(), batch)
    with torch.autocast("cpu"):
        rival = gradients(build(), batch)
    assert (gradients(model, batch) - truth).norm() <= 2 * (rival - truth).norm()

    # A checkpoint may have the frozen weights as float32 masters.
    autopar.save(folder, autopar.compile(build().float(), {"zero": 1, "precision": "bf16"}))
    before = autopar.full_state_dict(model)
    frozen[0].zero_()
    autopar.load(folder, model)
    torch.testing.assert_close(autopar.full_state_dict(model), before, rtol=0, atol=0)
    frozen[0].requires_grad_()
    with pytest.raises(autopar.AutoparError, match="no fp32 master"):
        model(**batch)


@pytest.mark.parametrize("name", sweep(["zero0", "zero3", "tp"], ["zero3"]))
def test_frozen_16_bit_matrices_get_no_master(ranks, name, tmp_path):
    ranks.run(2, lora_on_a_bf16_base, STRATEGIES[name], tmp_path / "saved")
