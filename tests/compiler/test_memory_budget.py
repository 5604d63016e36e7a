"""A run stays within a budget that was accepted, as the allocator sees it, and a refusal names one that works."""

import gc
import re
import weakref
from contextlib import nullcontext
from typing import Any

import pytest
import torch
import torch.distributed as dist
from torch import Tensor, nn

import autopar
from tests.runtime.state.test_memory import measure_peak_bytes
from tests.support.marks import sweep
from tests.support.pool import RankPool
from tests.support.zoo import ZOO, Batch, Workload, loss_of

WIDTH = 48


class Block(nn.Module):
    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, 4 * WIDTH),
            nn.GELU(),
            nn.Dropout(dropout),
            nn.Linear(4 * WIDTH, WIDTH),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.mlp(x)


class Tower(nn.Module):
    """It computes its own loss, since a budget cannot cover what runs outside the model."""

    def __init__(self, dropout: float = 0.0) -> None:
        super().__init__()
        self.blocks = nn.Sequential(*(Block(dropout) for _ in range(3)))

    def forward(self, x: Tensor) -> tuple[Tensor]:
        return (self.blocks(x).square().mean(),)


def sequences(size: int, length: int) -> Batch:
    return {"x": torch.randn(size, length, WIDTH)}


WORKLOADS = {**ZOO, "tower": Workload(Tower, sequences, dtype=torch.float32)}


def compiled(name: str, size: int = 4, length: int = 32, **fields: Any) -> Any:
    workload = WORKLOADS[name]
    example = workload.batch(size=size, length=length)
    return autopar.compile(workload.model(dropout=0.1), {"optimizer": "adamw", **fields}, example_inputs=example)


def named_budget(refusal: pytest.ExceptionInfo) -> int:
    found = re.search(r"smallest that works is memory_budget=(\d+)", str(refusal.value))
    assert found, refusal.value
    return int(found[1])


def smallest_budget(name: str, **options: Any) -> int:
    with pytest.raises(autopar.AutoparError) as refusal:
        compiled(name, memory_budget=1, **options)
    return named_budget(refusal)


def train(
    name: str, later_length: int = 32, size: int = 4, backwards: int = 1, defer: bool = False, **options: Any
) -> tuple[Any, int]:
    """The model and the measured peak of its second step, which has sequences of `later_length`."""

    def step(model: Any, optimizer: torch.optim.Optimizer, length: int) -> None:
        batch = WORKLOADS[name].batch(model.dp_rank, size, length)
        if model.strategy.micro_batches > 1:
            model.train_step(batch)
        else:
            for index in range(backwards):
                output = None
                with model.no_sync() if defer and index + 1 < backwards else nullcontext():
                    output = model(**batch)
                    loss_of(output).backward()
        optimizer.step()
        optimizer.zero_grad()

    def build() -> Any:
        model = compiled(name, size, **options)
        step(model, optimizer := torch.optim.AdamW(model.parameters()), options.get("length", 32))
        return model, optimizer

    (model, _), peak_bytes = measure_peak_bytes(build, lambda state: step(*state, later_length))
    return model, peak_bytes


def at_smallest_budget(name: str, **options: Any) -> tuple[int, int]:
    budget = smallest_budget(name, **options)
    return budget, train(name, options.get("length", 32), memory_budget=budget, **options)[1]


LAYOUTS = {
    "one rank": (1, {}),
    "1f1b": (2, {"pp": 2, "zero": 0, "micro_batches": 4}),
    "gpipe": (2, {"pp": 2, "zero": 0, "micro_batches": 4, "schedule": "gpipe"}),
    "zero0": (2, {"zero": 0}),
    "zero1": (2, {"zero": 1, "partition": "construction"}),
    "zero1 even": (2, {"zero": 1, "partition": "even"}),
    "zero2": (2, {"zero": 2, "partition": "construction"}),
    "zero2 even": (2, {"zero": 2, "partition": "even"}),
    "zero3": (2, {"zero": 3}),
    "any stage": (2, {}),
    "tp": (2, {"tp": 2, "sequence_parallel": False}),
    "sequence": (2, {"tp": 2, "sequence_parallel": True}),
}


@pytest.mark.parametrize(
    ("name", "layout"),
    sweep(
        [
            *(("tower", layout) for layout in LAYOUTS),
            *((name, "one rank") for name in ("gpt2", "llama", "t5", "resnet", "vit")),
            ("nanogpt", "sequence"),
            ("gpt2", "sequence"),
        ],
        [("tower", "one rank"), ("tower", "zero3"), ("tower", "sequence")],
    ),
)
def test_the_smallest_budget_is_accepted_and_kept(ranks: RankPool, name: str, layout: str) -> None:
    world_size, fields = LAYOUTS[layout]
    budgets, peaks = zip(*ranks.run(world_size, at_smallest_budget, name, **fields), strict=True)
    assert len(set(budgets)) == 1
    assert 0.95 * budgets[0] <= max(peaks) <= budgets[0]


def below_smallest_budget(**fields: Any) -> tuple[int, int]:
    budget = smallest_budget("tower", **fields)
    with pytest.raises(autopar.AutoparError, match="Also helps") as refusal:
        compiled("tower", memory_budget=int(0.98 * budget), **fields)
    return budget, named_budget(refusal)


@pytest.mark.parametrize("layout", sweep(LAYOUTS, ["one rank", "zero3"]))
def test_less_than_the_smallest_budget_is_refused_on_every_rank(ranks: RankPool, layout: str) -> None:
    world_size, fields = LAYOUTS[layout]
    for budget, named_again in ranks.run(world_size, below_smallest_budget, **fields):
        assert named_again == budget


def longer_batch_on_last_rank(**fields: Any) -> None:
    budget = smallest_budget("tower", recompute="none", **fields)
    is_last = dist.get_rank() == dist.get_world_size() - 1
    model, peak_bytes = train("tower", 44 if is_last else 32, memory_budget=budget, **fields)
    (trace,) = model._engine._compiled
    assert peak_bytes <= budget
    assert [bool(fitted.program.recomputed) for ((fitted, _),) in trace.variants] == [False, True][: 1 + is_last]


@pytest.mark.parametrize("layout", sweep(["one rank", "zero2", "zero3"], ["one rank", "zero3"]))
def test_a_longer_batch_recomputes_more_without_a_new_trace(ranks: RankPool, layout: str) -> None:
    world_size, fields = LAYOUTS[layout]
    ranks.run(world_size, longer_batch_on_last_rank, **fields)


def far_longer_batch() -> tuple[int, int]:
    model = compiled("tower", memory_budget=smallest_budget("tower"))
    with pytest.raises(autopar.AutoparError, match="=64") as refusal:
        model(**WORKLOADS["tower"].batch(size=4, length=64))
    loss_of(model(**WORKLOADS["tower"].batch(size=4, length=32))).backward()
    assert all(each.grad is not None for each in model.parameters())
    return named_budget(refusal), train("tower", 64, memory_budget=named_budget(refusal))[1]


def test_a_batch_that_cannot_fit_is_refused_with_the_budget_that_it_needs(ranks: RankPool) -> None:
    ((budget, peak_bytes),) = ranks.run(1, far_longer_batch)
    assert 0.95 * budget <= peak_bytes <= budget


def accumulate(how: str, length: int, **fields: Any) -> tuple[int, int]:
    """`train_step` is priced with gradients in place from the start, and so is any loop that finds them there."""
    fields = {**fields, "length": length, "bucket_mb": 0.03}
    whole = {"size": 8, "micro_batches": fields.pop("micro_batches", 2)}
    budget = smallest_budget("tower", **whole, **fields)
    loop = whole if how == "train_step" else {"backwards": 3, "defer": how == "no_sync"}
    return budget, train("tower", length, memory_budget=budget, **loop, **fields)[1]


@pytest.mark.parametrize(
    ("layout", "how", "length"),
    sweep(
        [
            *((layout, "train_step", length) for layout in LAYOUTS for length in (3, 32)),
            *((layout, how, 3) for layout in ("one rank", "zero1", "zero2 even") for how in ("loop", "no_sync")),
        ],
        [("one rank", "train_step", 32), ("zero1", "no_sync", 3), ("zero2 even", "loop", 3)],
    ),
)
def test_accumulation_keeps_the_budget(ranks: RankPool, layout: str, how: str, length: int) -> None:
    world_size, fields = LAYOUTS[layout]
    for budget, peak_bytes in ranks.run(world_size, accumulate, how, length, **fields):
        assert peak_bytes <= budget


def test_a_trace_keeps_no_batch_alive() -> None:
    workload = WORKLOADS["nanogpt"]
    batch = workload.batch()
    model = autopar.compile(workload.model(), {"zero": 0}, example_inputs=batch)
    inputs = [weakref.ref(each) for each in batch.values()]
    del batch
    gc.collect()
    assert [each() for each in inputs] == [None, None] and "predicted" in model.explain()
