"""`train_step`: forward and backward over a batch in pieces, accumulating the gradients."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from autopar.capture.call import on_device
from autopar.compiler.engine import Engine
from autopar.errors import AutoparError
from autopar.ir.pipeline import Task
from autopar.module.pieces import NO_LOSS, Cutter, Piece
from autopar.module.pipelining import Pipeline
from autopar.runtime.execute.micro_batches import MicroBatchLoop
from autopar.samples.cut import own_loss
from autopar.strategy import timetable

LossFunction = Callable[[Any, Any], torch.Tensor]


def train_step(
    cutter: Cutter, model: Pipeline | nn.Module, batch: Any, loss_fn: LossFunction | None, scaler: Any
) -> torch.Tensor:
    engine = cutter.engine
    if loss_fn is not None and not callable(loss_fn):
        raise AutoparError(f"loss_fn={loss_fn!r} is not valid. Give a function of the output and the micro-batch.")
    if scaler is not None and not hasattr(scaler, "scale"):
        raise AutoparError(f"scaler={scaler!r} is not valid. Give a torch.amp.GradScaler.")
    with torch.enable_grad():
        pieces, rounds = _pieces(cutter, batch, loss_fn is not None)
        weighted_loss = partial(_weighted_loss, loss_fn, engine.world.device)
        with engine.session.same_weights():
            if isinstance(model, Pipeline):
                return model.train(pieces, rounds, weighted_loss, scaler, partial(_idle, engine))

            def loss_of(piece: Piece) -> torch.Tensor:
                args, kwargs = piece.arguments
                with engine.choosing(piece.choose):
                    output = model(*args, **kwargs)
                return weighted_loss(piece, output)

            return _ThroughAutograd(engine, pieces, rounds, loss_of, scaler).total()


class _ThroughAutograd(MicroBatchLoop):
    """Without a pipeline a micro-batch is an ordinary call of the model. Rounds beyond the pieces are idle."""

    def __init__(
        self, engine: Engine, pieces: list[Piece], rounds: int, loss_of: Callable[[Piece], torch.Tensor], scaler: Any
    ) -> None:
        super().__init__(engine.session, timetable(engine.resolution.strategy, rounds))
        self._engine, self._pieces, self._loss_of, self._scaler = engine, pieces, loss_of, scaler
        self._losses: list[torch.Tensor] = []
        self._round = ExitStack()

    def total(self) -> Any:
        with self._round:
            self.run()
        return sum(self._losses[: len(self._pieces)])

    def _forward(self, task: Task) -> None:
        if task.micro_batch < len(self._pieces):
            self._losses.append(self._loss_of(self._pieces[task.micro_batch]))
        else:
            self._round.enter_context(_idle(self._engine))
            # `loss_fn` may reach parameters without going through the model, as a weight penalty does.
            self._losses.append(self._loss_of(self._pieces[-1]) * 0.0)

    def _backward(self, task: Task) -> None:
        loss = self._losses.pop()
        (loss if self._scaler is None else self._scaler.scale(loss)).backward()
        self._losses.append(loss.detach())
        self._round.close()


def _pieces(cutter: Cutter, batch: Any, has_loss_fn: bool) -> tuple[list[Piece], int]:
    """This rank's pieces, and the most that any rank has. A batch that one rank refuses is refused by all."""
    world, pieces, failures = cutter.engine.world, [], list[Exception]()
    try:
        pieces = cutter.pieces(batch, has_loss_fn)
    except AutoparError as error:
        failures.append(error)

    # Every backward is collective, so a rank with fewer samples than micro-batches still has to serve the others.
    rounds = world.raise_everywhere("in train_step", None, failures, len(pieces))
    return pieces, rounds


def _weighted_loss(loss_fn: LossFunction | None, device: torch.device, piece: Piece, output: Any) -> torch.Tensor:
    loss = own_loss(output) if loss_fn is None else loss_fn(output, on_device(piece.batch, device))
    if not isinstance(loss, torch.Tensor) or loss.ndim:
        what = "loss_fn did not return a scalar tensor" if loss_fn else "The model's output holds no single scalar loss"
        raise AutoparError(f"{what}. {NO_LOSS}")
    return piece.weighted(loss)


@contextmanager
def _idle(engine: Engine) -> Iterator[None]:
    """A forward and backward that only take part in the collectives: no gradient is added, and no state moves."""
    undo: list[Callable[[], None]] = []
    buffers = [(each, each.data, each.clone()) for each in engine.model.buffers()]
    engine.session.is_idle, engine.undo = True, undo
    try:
        yield
    finally:
        engine.session.is_idle, engine.undo = False, None
        for step in reversed(undo):
            step()
        for buffer, data, before in buffers:
            buffer.data = data.copy_(before)
