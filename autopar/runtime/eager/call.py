"""One call of the model without a graph. To the other ranks it looks like any call."""

from collections.abc import Callable, Collection
from contextlib import ExitStack, nullcontext
from typing import Any

import torch

from autopar.errors import AutoparError, OutOfStepError
from autopar.runtime.eager.reduction import Reduction
from autopar.runtime.eager.saved import SavedWeight, Saver
from autopar.runtime.eager.supply import Supply
from autopar.runtime.eager.weights import EagerWeights, served_parameters
from autopar.runtime.execute.ending import EAGER, Ending
from autopar.runtime.execute.executable import Executable
from autopar.runtime.execute.step import Step
from autopar.torch_private import base_of, edit_count, is_plain_backward, pytree, will_run


class EagerCall:
    def __init__(self, executable: Executable, only: Collection[int] | None = None) -> None:
        """`executable` has the agreed schedule. A call of a submodule reduces `only` the buckets of its parameters."""
        self.executable, self.session, self.only = executable, executable.session, only
        self.weights = self.session.gradients.weights
        self._optimizer_steps = self.session.optimizer_steps
        self.used: list[int] = []
        """The weight buckets, in the order of their first use in forward."""
        self.edited: list[int] = []
        """The replicated parameters that forward may have changed."""
        self._supply: Supply | None = None
        """Until forward ends. It may itself differentiate."""

    def run(
        self,
        forward: Callable[[], Any],
        tensors_in: Callable[[Any], Collection[torch.Tensor]],
        count: Callable[[torch.Tensor], None] | None = None,
    ) -> Any:
        """`count` is shown each activation that is kept for backward."""
        executable, session, weights = self.executable, self.session, self.weights
        session.begin_call()
        weights.flush()
        if executable.differentiable:
            session.latest = executable
        executable.announce_forward(is_eager=True)
        served = served_parameters(weights)
        plain = {index: each for index, each in enumerate(weights.parameters) if type(each.data) is torch.Tensor}
        edits = {index: (edit_count(each), each.data_ptr()) for index, each in plain.items()}
        supply = self._supply = Supply(weights, executable.schedule, executable.schedule.forward, "in an eager forward")
        saver = Saver(self._fetch, count)
        saves = executable.differentiable and (served or count)
        try:
            with (
                EagerWeights(supply, saver.lend).serving(),
                torch.autograd.graph.saved_tensors_hooks(saver.pack, saver.unpack) if saves else nullcontext(),
            ):
                output = forward()
                if served and any(id(each) in served for each in pytree.tree_leaves(output)):
                    output = pytree.tree_map(lambda each: each.clone() if id(each) in served else each, output)
        except OutOfStepError:
            raise
        except Exception:
            supply.close()
            raise
        finally:
            self._supply = None
        supply.close()
        self.used = list(supply.used)
        # An edit through `.data` leaves no sign, so all weights are compared after calls 1, 2, 4, 8 and so on.
        session.eager_calls += bool(executable.differentiable)
        is_due = session.eager_calls.bit_count() == 1
        self.edited = [i for i, each in plain.items() if is_due or edits[i] != (edit_count(each), each.data_ptr())]
        if executable.differentiable and session.gradients.is_watching:
            # An edit of a view replaces its node, but not that of its base.
            tensors = (each for tensor in tensors_in(output) for each in (tensor, base_of(tensor)) if each is not None)
            for node in {each.grad_fn for each in tensors if each.grad_fn}:
                node.register_prehook(self._on_tangents)
        return output

    def _on_tangents(self, tangents: Any) -> None:
        self._backward()

    def _backward(self) -> "_Backward":
        ending = self.session.ending()
        if not isinstance(running := ending.collector, _Backward) or running.call is not self:
            ending.finish_collecting()
            running = ending.collector = _Backward(self, ending)
        return running

    def _fetch(self, saved: SavedWeight) -> torch.Tensor:
        index, weights = saved.parameter, self.weights
        has_stepped = self.session.changed_at.get(index, 0) > self._optimizer_steps
        if has_stepped or edit_count(weights.parameters[index]) != saved.edits:
            raise AutoparError(
                f"{weights.described[index].name} was modified by an optimizer step or an inplace operation between "
                "this forward and its backward. Call backward() first."
            )
        return (self._supply or self._backward().supply).slice_of(index)


class _Backward:
    """It lasts from the call's first tangent until another call's, or until `backward()` ends."""

    def __init__(self, call: EagerCall, ending: Ending) -> None:
        executable, session, self.call = call.executable, call.session, call
        gradients, self._ending, self._is_idle = session.gradients, ending, session.is_idle
        coming = [index for index in executable.trainable if will_run(gradients.accumulators[index])]
        reduces = is_plain_backward() or bool(coming)
        program = executable.reductions(call.only if reduces else (), session.defer)
        if communicates := executable.communicates(program):
            executable.announce_backward(frozenset({EAGER}))
        ending.expect_any(communicates)
        ending.edited.update(call.edited)
        self.supply = Supply(call.weights, executable.schedule, call.used[::-1], "in an eager backward")
        step = Step(gradients, executable.schedule, {}, present=executable.trainable, rounds=self.supply.rounds)
        step.reducer = executable.reduce_deferred
        self._reduction = Reduction(program, step, coming)
        self._serving = ExitStack()
        self._serving.enter_context(EagerWeights(self.supply).serving())  # A checkpointed block runs again.
        for index in list(ending.late):
            if self._write(index, ending.late[index]):
                del ending.late[index]

    def _write(self, index: int, gradient: torch.Tensor | None) -> bool:
        gradient = None if self._is_idle else gradient
        with torch.no_grad():
            is_taken = self._reduction.take(index, gradient)
        if gradient is not None and self._ending.present is not None:
            self._ending.present.add(index)
        return is_taken or self._is_idle

    def take(self, index: int, gradient: torch.Tensor | None) -> bool:
        is_taken = self._write(index, gradient)
        with torch.no_grad():
            self._reduction.advance()
        return is_taken

    def finish(self) -> None:
        with self._serving, torch.no_grad():
            self._reduction.finish()
            self.supply.close()
        self.call.weights.flush()

    def abandon(self) -> None:
        self._serving.close()
