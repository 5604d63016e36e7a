"""`train_step`: forward and backward over a batch in pieces, accumulating the gradients."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from autopar.batch_cut import own_loss
from autopar.batch_pieces import NO_LOSS, Piece
from autopar.capture.call import on_device
from autopar.capture.python_state import PythonState
from autopar.errors import AutoparError

if TYPE_CHECKING:
    from autopar.parallel_module import ParallelModule

LossFunction = Callable[[Any, Any], torch.Tensor]


def train_step(model: "ParallelModule", batch: Any, loss_fn: LossFunction | None, scaler: Any) -> torch.Tensor:
    engine = model._engine
    if loss_fn is not None and not callable(loss_fn):
        raise AutoparError(f"loss_fn={loss_fn!r} is not valid. Give a function of the output and the micro-batch.")
    if scaler is not None and not hasattr(scaler, "scale"):
        raise AutoparError(f"scaler={scaler!r} is not valid. Give a torch.amp.GradScaler.")
    total: Any = 0.0
    with torch.enable_grad():
        pieces, rounds = _pieces(model, batch, loss_fn is not None)
        weighted_loss = partial(_weighted_loss, loss_fn, engine.world.device)
        with engine.session.same_weights():
            if model._pipeline:
                return model._pipeline.train(pieces, rounds, weighted_loss, scaler, partial(_idle, model))
            for index in range(rounds):
                piece, is_idle = pieces[min(index, len(pieces) - 1)], index >= len(pieces)
                deferring = model.no_sync() if index + 1 < rounds else nullcontext()
                with deferring, _idle(model) if is_idle else nullcontext():
                    args, kwargs = piece.arguments
                    with engine.choosing(piece.choose):
                        output = model(*args, **kwargs)
                    # `loss_fn` may reach parameters without going through the model, as a weight penalty does.
                    loss = weighted_loss(piece, output) * (0.0 if is_idle else 1.0)
                    del output
                    (loss if scaler is None else scaler.scale(loss)).backward()
                total = total if is_idle else total + loss.detach()
    return total


def _pieces(model: "ParallelModule", batch: Any, has_loss_fn: bool) -> tuple[list[Piece], int]:
    """This rank's pieces, and the most that any rank has. A batch that one rank refuses is refused by all."""
    world, pieces, failures = model._engine.world, [], []
    try:
        pieces = model._cutter.pieces(batch, has_loss_fn)
    except AutoparError as error:
        failures.append(error)

    def repeat() -> None:
        if failures:
            raise failures[0]

    # Every backward is collective, so a rank with fewer samples than micro-batches still has to serve the others.
    rounds, has_failed, _ = world.roll_call("in train_step", numbers=(len(pieces), len(failures), 0))
    if has_failed:
        world.checked("cutting its batch", repeat)
    return pieces, rounds


def _weighted_loss(loss_fn: LossFunction | None, device: torch.device, piece: Piece, output: Any) -> torch.Tensor:
    loss = own_loss(output) if loss_fn is None else loss_fn(output, on_device(piece.batch, device))
    if not isinstance(loss, torch.Tensor) or loss.ndim:
        what = "loss_fn did not return a scalar tensor" if loss_fn else "The model's output holds no single scalar loss"
        raise AutoparError(f"{what}. {NO_LOSS}")
    return piece.weighted(loss)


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
