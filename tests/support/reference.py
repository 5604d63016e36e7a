"""The contract as a check: one training loop runs under a strategy and in the single-process reference.

    ranks.run(2, check_training, "gpt2", {"zero": 2})

A loop of one's own is a function of a `Run`. What each data-parallel rank does with its own batch goes inside
`for rank in run.turns()`; what all ranks do alike goes outside:

    def loop(run):
        optimizer = sgd(run.model.parameters())
        for step in range(3):
            for rank in run.turns():
                run.backward(run.loss(step, rank))
            run.update(optimizer)
"""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

import autopar
from tests.support.zoo import ZOO, Batch, Workload

STEPS = 3

sgd = partial(torch.optim.SGD, lr=0.1)
adamw = partial(torch.optim.AdamW, lr=0.01, weight_decay=0.1)


def whole(value: Any) -> Tensor:
    """A plain copy of a number or a tensor. All ranks must ask for a sharded tensor together."""
    if not isinstance(value, Tensor):
        return torch.tensor(value, dtype=torch.float64)
    return torch.empty(value.shape, dtype=value.dtype).copy_(value.detach())


class Run:
    """One side of the comparison. `module` is the model as the user built it, and `model` the one to train."""

    model: nn.Module
    is_parallel = False

    def __init__(self, workload: Workload, module: nn.Module) -> None:
        self.workload = workload
        self.module = module
        self.records: list[tuple[str, Tensor]] = []

    def turns(self) -> Iterator[int]:
        """The data-parallel ranks that this process plays."""
        raise NotImplementedError

    def no_sync(self) -> AbstractContextManager:
        return nullcontext()

    def record(self, label: str, value: Any) -> None:
        """Note a value on which the two sides must agree."""
        self.records.append((label, whole(value)))

    def parameter(self, name: str) -> nn.Parameter:
        return dict(self.model.named_parameters())[name]

    def batch(self, step: int, rank: int, **shape: int) -> Batch:
        return self.workload.batch(1000 * step + rank, **shape)

    def loss(self, step: int, rank: int, **shape: int) -> Tensor:
        return self.workload.loss(self.model(**self.batch(step, rank, **shape)))

    def backward(self, loss: Tensor) -> None:
        self.record("loss", loss)
        loss.backward()

    def update(self, *optimizers: Optimizer, max_norm: float = 1e9, set_to_none: bool = True) -> None:
        """Record the gradient norm and step. By default nothing is clipped, which would hide a wrong scale."""
        self.record("gradient norm", nn.utils.clip_grad_norm_(self.model.parameters(), max_norm))
        self.record("which gradients are None", [p.grad is None for p in self.model.parameters()])
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad(set_to_none=set_to_none)


class Parallel(Run):
    """Compiles on the first use of `model`, so that a loop can prepare `module` before that."""

    is_parallel = True

    def __init__(self, workload: Workload, module: nn.Module, strategy: Any, **compile_options: Any) -> None:
        super().__init__(workload, module)
        self._compile = partial(autopar.compile, module, strategy, **compile_options)

    @cached_property
    def model(self) -> nn.Module:
        return self._compile()

    def turns(self) -> Iterator[int]:
        yield self.model.dp_rank

    def no_sync(self) -> AbstractContextManager:
        return self.model.no_sync()


class Reference(Run):
    """Plays every rank in turn, each with its own buffers, and keeps what rank `dp_rank` would record."""

    def __init__(self, workload: Workload, module: nn.Module, dp_rank: int, dp_size: int) -> None:
        super().__init__(workload, module)
        self.model = module
        self.dp_rank = dp_rank
        self.dp_size = dp_size
        self._turn = dp_rank
        self._buffers = {rank: self._copy_buffers() for rank in range(dp_size)}

    def turns(self) -> Iterator[int]:
        parameters = list(self.model.parameters())
        totals = [parameter.grad for parameter in parameters]
        for rank in range(self.dp_size):
            self._become(rank)
            self.model.zero_grad()
            yield rank
            for index, parameter in enumerate(parameters):
                if parameter.grad is not None:
                    share = parameter.grad / self.dp_size
                    totals[index] = share if totals[index] is None else totals[index] + share
        self._become(self.dp_rank)
        for parameter, total in zip(parameters, totals, strict=True):
            parameter.grad = total

    def record(self, label: str, value: Any) -> None:
        if self._turn == self.dp_rank:
            super().record(label, value)

    def state_dict(self, rank: int) -> dict[str, Tensor]:
        self._become(rank)
        state = {name: tensor.clone() for name, tensor in self.model.state_dict().items()}
        self._become(self.dp_rank)
        return state

    def _copy_buffers(self) -> dict[str, Tensor]:
        return {name: buffer.clone() for name, buffer in self.model.named_buffers()}

    def _become(self, rank: int) -> None:
        self._buffers[self._turn] = self._copy_buffers()
        for name, buffer in self.model.named_buffers():
            buffer.data = self._buffers[rank][name]
        self._turn = rank


def train(
    run: Run,
    optimizer: Callable[[Iterable], Optimizer] = sgd,
    steps: int = STEPS,
    max_norm: float = 1e9,
    **shape: int,
) -> None:
    """The ordinary loop. `shape` is the batches' `size` and `length`."""
    stepper = optimizer(run.model.parameters())
    for step in range(steps):
        for rank in run.turns():
            run.backward(run.loss(step, rank, **shape))
        run.update(stepper, max_norm=max_norm)


def train_step(run: Run, batch: Batch, scaler: Any = None) -> Tensor:
    """`train_step` with the model's own loss, against one forward and backward on the uncut batch."""
    if run.is_parallel:
        loss = run.model.train_step(batch, scaler=scaler)
        assert not loss.requires_grad
        return loss
    loss = run.workload.loss(run.model(**batch))
    (scaler.scale(loss) if scaler else loss).backward()
    return loss.detach()


def train_step_by_pieces(
    run: Run, batch: Batch, count: int, loss_fn: Callable[[Any, Batch], Tensor] | None = None, scaler: Any = None
) -> Tensor:
    """For what is promised per piece, a `loss_fn` and ops across samples: against the mean over the pieces' samples.

    The model takes the entries of the batch that its `forward` names.
    """
    if run.is_parallel:
        return run.model.train_step(batch, loss_fn=loss_fn, scaler=scaler)
    total, samples = torch.zeros((), dtype=torch.float64), len(next(iter(batch.values())))
    taken = inspect.signature(run.model.forward).parameters
    for values in zip(*(each.tensor_split(count) for each in batch.values()), strict=True):
        if share := len(values[0]) / samples:
            piece = dict(zip(batch, values, strict=True))
            output = run.model(**{name: value for name, value in piece.items() if name in taken})
            loss = share * (loss_fn(output, piece) if loss_fn else run.workload.loss(output))
            (scaler.scale(loss) if scaler else loss).backward()
            total = total.to(loss.dtype) + loss.detach()
    return total


def with_unequal_labels(batch: Batch) -> Batch:
    """Each sequence keeps another number of its labels, and the second none."""
    name = next((each for each in ("labels", "targets") if each in batch and batch[each].ndim == 2), None)
    if name is None:
        return batch
    samples, length = batch[name].shape
    kept = torch.tensor([0 if row == 1 else max(2, length - 2 * row) for row in range(samples)])
    return {**batch, name: batch[name].masked_fill(torch.arange(length) >= kept[:, None], -100)}


def check_training(
    workload: str | Workload | Callable[[], nn.Module],
    strategy: Any,
    loop: Callable[..., Any] = train,
    *,
    example_inputs: bool = False,
    seed_by_rank: bool = False,
    compile_options: dict[str, Any] | None = None,
    **loop_options: Any,
) -> Any:
    """On each rank: run `loop(run, **loop_options)` on both sides, and compare the records, weights and buffers.

    The workload may be a name in the zoo, or a module class that takes the zoo's `features`. Returns what the loop
    returned on the parallel side.
    """
    if not isinstance(workload, Workload):
        workload = ZOO[workload] if isinstance(workload, str) else Workload(workload)
    options = dict(compile_options or {})
    if example_inputs or _placement_needs_graph(strategy):
        options["example_inputs"] = workload.batch()

    parallel = Parallel(workload, workload.model(dist.get_rank() if seed_by_rank else 0), strategy, **options)
    result = loop(parallel, **loop_options)
    model = parallel.model
    exported = autopar.full_state_dict(model)
    local = model.state_dict()

    reference = Reference(workload, workload.model(), model.dp_rank, model.dp_size)
    loop(reference, **loop_options)

    labels, expected_labels = ([label for label, _ in run.records] for run in (parallel, reference))
    assert labels == expected_labels, f"recorded {labels}, but the reference recorded {expected_labels}"
    for index, ((label, actual), (_, expected)) in enumerate(zip(parallel.records, reference.records, strict=True)):
        assert_close(actual, expected, f"{label} (number {labels[:index].count(label)})", workload.tolerance)
    assert_close(dict(exported), reference.state_dict(0), "full_state_dict", workload.tolerance)
    for name, buffer in reference.model.named_buffers():
        if name in exported:
            assert_close(local[name], buffer, f"this rank's {name}", workload.tolerance)
    return result


def assert_close(actual: Any, expected: Any, label: str = "the value", tolerance: float = 1e-9) -> None:
    torch.testing.assert_close(
        actual, expected, rtol=tolerance, atol=tolerance, msg=lambda text: f"{label} differs from the reference: {text}"
    )


def _placement_needs_graph(strategy: Any) -> bool:
    field = strategy.get if isinstance(strategy, dict) else partial(getattr, strategy)
    return any(field(name, 1) != 1 for name in ("tp", "pp", "cp", "ep")) or field("partition", None) == "use"
