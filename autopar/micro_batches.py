"""`train_step`: forward and backward over a batch in pieces, accumulating the gradients."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from autopar.capture.call import split_example
from autopar.capture.nesting import Leaves, flatten, unflatten
from autopar.capture.python_state import PythonState
from autopar.errors import AutoparError

if TYPE_CHECKING:
    from autopar.parallel_module import ParallelModule


def train_step(
    model: "ParallelModule", batch: Any, loss_fn: Callable[[Any, Any], torch.Tensor] | None, scaler: Any
) -> torch.Tensor:
    engine = model._engine
    if loss_fn is not None and not callable(loss_fn):
        raise AutoparError(f"loss_fn={loss_fn!r} is not valid. Give a function of the output and the micro-batch.")
    if scaler is not None and not hasattr(scaler, "scale"):
        raise AutoparError(f"scaler={scaler!r} is not valid. Give a torch.amp.GradScaler.")
    pieces = split_batch(batch, engine.resolution.strategy.micro_batches)
    # Every backward is collective, so a rank with fewer samples than micro-batches still has to serve the others.
    rounds = engine.world.roll_call("in train_step", numbers=(len(pieces), 0, 0))[0]
    calls = [split_example(piece) if loss_fn is None else _accepted(model.forward, piece) for piece, _ in pieces]

    def weighted_loss(index: int, output: Any) -> torch.Tensor:
        return _loss(output, pieces[index][0], loss_fn) * pieces[index][1]

    total: Any = 0.0
    with engine.session.same_weights(), torch.enable_grad():
        if model._pipeline:
            return model._pipeline.train(calls, rounds, weighted_loss, scaler, partial(_idle, model))
        for index in range(rounds):
            own, is_idle = min(index, len(pieces) - 1), index >= len(pieces)
            with model.no_sync() if index + 1 < rounds else nullcontext(), _idle(model) if is_idle else nullcontext():
                args, kwargs = calls[own]
                # `loss_fn` may reach parameters without going through the model, as a weight penalty does.
                loss = weighted_loss(own, model(*args, **kwargs)) * (0.0 if is_idle else 1.0)
                (loss if scaler is None else scaler.scale(loss)).backward()
            total = total if is_idle else total + loss.detach()
    return total


def split_batch(batch: Any, count: int) -> list[tuple[Any, float]]:
    """The micro-batches that have samples, each with its share of them.

    Dimension 0 of the first tensor counts the samples. A tensor of another length, such as a shared mask, is not cut.
    """
    leaves = Leaves()
    nesting = flatten(batch, leaves, lambda value: None)
    samples = next((len(each) for each in leaves.values if each.ndim), 0)
    if not samples or not (isinstance(batch, torch.Tensor | tuple | list) or hasattr(batch, "keys")):
        raise AutoparError(
            "train_step needs a batch with at least one sample: a tensor, a tuple of arguments or a dict."
        )
    count = min(count, samples)
    columns = [
        each.tensor_split(count) if each.ndim and len(each) == samples else [each] * count for each in leaves.values
    ]
    sizes = [samples // count + (index < samples % count) for index in range(count)]
    return [
        (unflatten(nesting, row), size / samples) for row, size in zip(zip(*columns, strict=True), sizes, strict=True)
    ]


def _accepted(forward: Callable[..., Any], piece: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments for which `forward` has a parameter. The rest, such as labels, are for `loss_fn` alone."""
    args, kwargs = split_example(piece)
    parameters = inspect.signature(forward).parameters
    kinds = [each.kind for each in parameters.values()]
    if inspect.Parameter.VAR_POSITIONAL not in kinds:
        args = args[: sum(kind < inspect.Parameter.VAR_POSITIONAL for kind in kinds)]
    if inspect.Parameter.VAR_KEYWORD not in kinds:
        kwargs = {name: value for name, value in kwargs.items() if name in parameters}
    return args, kwargs


def _loss(output: Any, piece: Any, loss_fn: Callable[[Any, Any], torch.Tensor] | None) -> torch.Tensor:
    candidates: list[Any]
    if loss_fn is not None:
        candidates = [loss_fn(output, piece)]
    elif isinstance(output, Mapping):
        candidates = [output.get("loss")]
    elif hasattr(output, "loss"):
        candidates = [output.loss]
    else:
        candidates = list(output) if isinstance(output, tuple | list) else [output]
    scalars = [each for each in candidates if isinstance(each, torch.Tensor) and each.ndim == 0]
    if len(scalars) != 1:
        what = "loss_fn did not return a scalar tensor" if loss_fn else "The model's output holds no single scalar loss"
        raise AutoparError(
            f"{what}. Put the labels in the batch, or pass loss_fn(output, micro_batch) that returns the mean loss."
        )
    return scalars[0]


@contextmanager
def _idle(model: "ParallelModule") -> Iterator[None]:
    """A forward and backward that only take part in the collectives: no gradient is added, and no state moves."""
    state = PythonState(model._engine.model)
    entries = state.read()
    buffers = [(each, each.data, each.clone()) for each in model.buffers()]
    model._engine.session.is_idle = True
    try:
        yield
    finally:
        model._engine.session.is_idle = False
        for position in state.changes_since(entries):
            state.holders[position].write(entries[position])
        for buffer, data, before in buffers:
            buffer.data = data.copy_(before)
