"""A pipeline for loops that call the model, compute a loss and call backward, one batch after another.

A pipeline needs all of a step's micro-batches at once, and gives their outputs to its last stage alone. So a call first
runs without gradients, which puts its output on every rank. Backward notes the tangents of that output. When the step's
last backward is over, the noted calls run again as the micro-batches of one timetable, with those tangents.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

from autopar.capture.call import Call
from autopar.capture.nesting import Leaves, Nesting, flatten, unflatten
from autopar.capture.traced import Trace
from autopar.compiler.engine import Engine
from autopar.errors import AutoparError
from autopar.module.pieces import Arguments, Piece
from autopar.module.pipelining import Pipeline

LossOf = Callable[[Any], torch.Tensor]


class Replay:
    def __init__(self, engine: Engine, pipeline: Pipeline) -> None:
        self._engine, self._pipeline = engine, pipeline
        self._waiting: list[Piece] = []
        """Each one's `batch` is the function from its output to its loss."""
        self._is_collecting = False

    def call(self, arguments: Arguments) -> Any:
        random_state = torch.get_rng_state()
        with torch.no_grad():
            nesting, tensors = _taken_apart(self._pipeline(*arguments))
        norms = {index: _norm(each) for index, each in enumerate(tensors) if each.is_floating_point()}

        def note(tangents: dict[int, torch.Tensor]) -> None:
            if not self._is_collecting:
                raise AutoparError(
                    "In a pipeline the gradients are computed when the library's backward ends. Call "
                    "accelerator.backward(loss) or self.manual_backward(loss), not loss.backward()."
                )
            find = partial(self._with_random_state, random_state)
            self._waiting.append(Piece(partial(_stand_in_loss, norms, tangents), arguments, find=find))

        return unflatten(nesting, _Outputs.apply(tensors, note, torch.empty(0, requires_grad=True)))

    def _with_random_state(self, state: torch.Tensor, call: Call) -> tuple[Trace, float]:
        """The pipeline draws a micro-batch's seed right after it has asked for its trace."""
        trace = self._engine.traces.of(call)
        torch.set_rng_state(state)
        return trace, 1.0

    @contextmanager
    def collecting(self) -> Iterator[None]:
        self._is_collecting = True
        try:
            yield
        finally:
            self._is_collecting = False

    def add(self, arguments: Arguments, loss_of: LossOf) -> None:
        """A call whose loss the last stage can compute alone. It runs just once."""
        self._waiting.append(Piece(loss_of, arguments))

    def run(self, scaler: Any = None) -> torch.Tensor | None:
        """Add the gradients of the waiting calls, and return the sum of their losses."""
        pieces, self._waiting = self._waiting, []
        self._engine.world.roll_call("starting a pipeline's step", detail=len(pieces))
        if not pieces:
            return None
        is_repeat = any(piece.find for piece in pieces)
        with torch.enable_grad(), self._engine.session.same_weights(), self._unseen() if is_repeat else nullcontext():
            return self._pipeline.train(pieces, len(pieces), lambda piece, out: piece.batch(out), scaler, nullcontext)

    @contextmanager
    def _unseen(self) -> Iterator[None]:
        """The first run of each call has moved the buffers, Python's state and the generator already."""
        undo: list[Callable[[], None]] = [partial(torch.set_rng_state, torch.get_rng_state())]
        undo += [partial(each.data.copy_, each.clone()) for each in self._engine.model.buffers()]  # type: ignore[misc]
        self._engine.undo = undo
        try:
            yield
        finally:
            self._engine.undo = None
            for step in reversed(undo):
                step()


def _taken_apart(output: Any) -> tuple[Nesting, list[torch.Tensor]]:
    leaves = Leaves()
    return flatten(output, leaves, lambda value: None), leaves.values


def _norm(tensor: torch.Tensor) -> torch.Tensor:
    finite = tensor.detach().nan_to_num(0.0, 0.0, 0.0)
    return torch.linalg.vector_norm(finite, dtype=torch.promote_types(tensor.dtype, torch.float32))


def _stand_in_loss(norms: dict[int, torch.Tensor], tangents: dict[int, torch.Tensor], output: Any) -> torch.Tensor:
    """It sends the output the tangents that the real loss has sent."""
    tensors, terms = _taken_apart(output)[1], [torch.zeros(())]
    for index, tangent in tangents.items():
        tensor = tensors[index]
        tolerance = max(1e-4, 4 * torch.finfo(tensor.dtype).eps)
        if not torch.isclose(_norm(tensor), norms[index], rtol=tolerance, atol=0):
            raise AutoparError(
                "A pipeline runs each of this loop's calls twice, and the second output differs from the first. The "
                "model reads state that has changed since, such as a buffer that it updates. Use pp=1, or train_step."
            )
        terms.append((tensor * tangent).sum())
    return sum(terms[1:], terms[0])


class _Outputs(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensors: list[torch.Tensor], note: Any, anchor: torch.Tensor) -> Any:
        context.note = note
        context.set_materialize_grads(False)
        return tuple(each.detach() for each in tensors)

    @staticmethod
    def backward(context: Any, *tangents: torch.Tensor | None) -> Any:
        context.note({index: each for index, each in enumerate(tangents) if each is not None})
        return None, None, None
