"""`train_step` and evaluation where the model is cut into pipeline stages. Every rank has the batch."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from autopar.capture.attempt import autograd_nodes
from autopar.capture.traced import Trace
from autopar.compiler.engine import Engine
from autopar.errors import AutoparError, CaptureError, OutOfStepError
from autopar.module.pieces import Piece
from autopar.runtime.comm.batch_check import require_same_batch
from autopar.runtime.comm.messages import share
from autopar.runtime.execute.draws import draw_seed
from autopar.runtime.execute.executable import autograd_outputs
from autopar.runtime.execute.lazy_result import LazyResult
from autopar.runtime.execute.outputs import Outputs
from autopar.runtime.execute.pipeline import MicroBatch, PipelineRun
from autopar.strategy import timetable


class Pipeline:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._world = engine, engine.world
        # NCCL wants every rank of a group in its first call, and the sends that follow are between neighbours.
        engine.world.all_reduce(torch.zeros(1, device=engine.world.device), "pp")

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The output on every rank."""
        engine, world = self._engine, self._world
        if torch.is_grad_enabled() and any(each.requires_grad for each in engine.weights.parameters):
            raise AutoparError(
                f"With pp={world.mesh.size('pp')}, forward and backward take turns over the micro-batches, so "
                "train with model.train_step(batch). To evaluate, call the model under torch.no_grad()."
            )
        results: dict[int, Any] = {}

        def keep(values: list[Any]) -> dict[int, torch.Tensor]:
            results.update(enumerate(each.whole() if isinstance(each, LazyResult) else each for each in values))
            return {}

        engine.session.refresh_working_copies()
        ((trace, micro_batch),) = self._prepare("in a forward without gradients", [Piece(None, (args, kwargs))], 1)
        table = replace(timetable(engine.resolution.strategy, 1), kind="forward")
        PipelineRun(engine.session, table, [replace(micro_batch, conclude=keep)]).run()
        return trace.output(list(share(world, world.mesh.size("pp") - 1, results).values()))

    def train(
        self,
        pieces: Sequence[Piece],
        rounds: int,
        loss_of: Callable[[Piece, Any], torch.Tensor],
        scaler: Any,
        idle: Callable[[], AbstractContextManager[Any]],
    ) -> torch.Tensor:
        """The sum of `loss_of(piece, output)`. Rounds beyond the pieces only serve the other replicas."""
        engine, world = self._engine, self._world
        prepared = self._prepare("in train_step", pieces, rounds)
        losses: list[torch.Tensor] = []
        failures: list[Exception] = []

        def conclude(number: int, results: list[Any]) -> dict[int, torch.Tensor]:
            trace, tangents = prepared[number][0], {}  # type: ignore[var-annotated]
            differentiable = frozenset(trace.program.placeholders("tangent"))
            watch: Outputs | None = None

            def note(given: dict[int, torch.Tensor]) -> None:
                if watch and watch.watched(given):
                    raise AutoparError(
                        "loss_fn hooks an output, or retains its gradient, but other outputs are computed from it and "
                        "no stage has its whole gradient. Register the hook inside the model, or use pp=1."
                    )
                tangents.update(given)

            try:
                with torch.enable_grad(), world.without_other_stages():
                    anchor = torch.empty(0, requires_grad=True)
                    outputs = _Results.apply(results, differentiable, note, anchor)
                    watch = Outputs(outputs, differentiable, trace.program.inner_results)
                    loss = loss_of(pieces[number], trace.output(outputs))
                    _refuse_own_weights(loss, anchor)
                    (loss if scaler is None else scaler.scale(loss)).backward()
                losses.append(loss.detach())
            except Exception as error:
                failures.append(error)  # The other stages are waiting, so the timetable is played to its end.
            return tangents

        micro_batches = [
            replace(each, conclude=partial(conclude, number)) if number < len(pieces) else replace(each, scope=idle)
            for number, (_, each) in enumerate(prepared)
        ]
        if scaler is not None:
            scaler.scale(torch.zeros((), device=world.device))  # It makes its state at the first loss that it sees.
        with micro_batches[0].stages[0].across_stages():
            PipelineRun(engine.session, timetable(engine.resolution.strategy, rounds), micro_batches).run()
        self._world.raise_everywhere("computing the loss", None, failures)
        return share(world, world.mesh.size("pp") - 1, {"loss": sum(losses)})["loss"]

    def _prepare(self, activity: str, pieces: Sequence[Piece], rounds: int) -> list[tuple[Trace, MicroBatch]]:
        """Trace first, so that a refusal finds no rank in the middle of the timetable."""
        prepared: list[tuple[Trace, MicroBatch]] = []
        failures: list[Exception] = []
        batch: list[torch.Tensor] = []
        try:
            for piece in pieces:
                with self._engine.choosing(piece.choose):
                    found = self._engine.graph_for(*piece.arguments)
                assert not isinstance(found, str)
                call, trace, stages = self._engine.stages_for(*found)
                if trace.stored:
                    raise CaptureError(
                        "The model or one of its hooks stores a tensor in Python during forward, which only one "
                        "pipeline stage would have. Return it, update a buffer in place with copy_, or use pp=1."
                    )
                self._engine.write(trace.writes_without_results())
                # Every rank draws, so that their generators, and the samplers that use them, stay alike.
                seed = draw_seed() if trace.draws else 0
                tensors = trace.inputs(call)
                prepared.append((trace, MicroBatch(stages, tensors, seed, lambda results: {}, nullcontext)))
                batch += call.tensors
        except OutOfStepError:
            raise
        except AutoparError as error:
            failures.append(error)
        self._world.raise_everywhere(activity, None if torch.is_grad_enabled() else "pp", failures)
        require_same_batch(self._world, "pp", batch, sum(each.stages[0].fingerprint for _, each in prepared) % 2**32)
        return prepared + prepared[-1:] * (rounds - len(pieces))


def _refuse_own_weights(loss: torch.Tensor, anchor: torch.Tensor) -> None:
    """The other stages never run `loss_fn`, so their copies, rank 0's among them, would stay untrained."""
    for node in autograd_nodes([loss]):
        if (leaf := getattr(node, "variable", anchor)) is not anchor:
            raise AutoparError(
                f"loss_fn trains a tensor of shape {list(leaf.shape)} that is not the model's, but it runs on the last "
                "pipeline stage alone. Make that tensor a parameter of the model, or freeze it."
            )


class _Results(torch.autograd.Function):
    """Lets a loss be computed from the results, and notes the tangents that its backward sends them."""

    @staticmethod
    def forward(context: Any, results: list[Any], differentiable: frozenset[int], note: Any, anchor: Any) -> Any:
        context.note = note
        return autograd_outputs(context, results, differentiable)

    @staticmethod
    def backward(context: Any, *tangents: torch.Tensor | None) -> Any:
        context.note({index: each for index, each in enumerate(tangents) if each is not None})
        return None, None, None, None
