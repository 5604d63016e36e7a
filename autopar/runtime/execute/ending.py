"""What is left to do when a `backward()` ends, because it could not be known at the start.

Without a graph, only the end shows which parameters got a gradient. A gradient may also come after its bucket has
left, or from outside the model, as that of an L2 penalty does.
"""

from collections.abc import Callable, Collection
from typing import Any, Protocol

import torch

from autopar.errors import AutoparError
from autopar.runtime.comm.batch_check import checksums
from autopar.runtime.state.gradients import Gradients
from autopar.torch_private import after_backward, post_accumulate_hooks

EAGER = -1
"""Among the parameters that a rank names at backward's roll call, says that it runs without a graph."""


class Collector(Protocol):
    """The part of a backward that belongs to one eager call."""

    def take(self, index: int, gradient: torch.Tensor | None) -> bool:
        """False if it is too late for this gradient."""

    def finish(self) -> None: ...

    def abandon(self) -> None:
        """After the backward has raised."""


class Ending:
    def __init__(self, gradients: Gradients, keep_local: Callable[[dict[int, torch.Tensor]], bool]) -> None:
        """`keep_local` adds gradients to those that `no_sync` has put off, if it can."""
        self._gradients, self._keep_local = gradients, keep_local
        self.collector: Collector | None = None
        self.late: dict[int, torch.Tensor] = {}
        self.present: set[int] | None = None
        """Once some rank runs eagerly, the parameters that have a gradient here. The others hold zeros till the end."""
        self.edited: set[int] = set()
        """The replicated parameters that an eager forward has changed."""
        self.is_collective = False
        self._withheld: list[tuple[dict[int, Any], dict[int, Any]]] = []
        after_backward(self._end)
        self.has_ended = False

    def expect_any(self, is_collective: bool, present: Collection[int] = ()) -> None:
        self.is_collective |= is_collective
        self.present = {*(self._gradients.existing() if self.present is None else self.present), *present}

    def receive(self, index: int, gradient: torch.Tensor | None) -> None:
        # Autograd is about to call these, before there is a `.grad`.
        if hooks := post_accumulate_hooks(self._gradients.weights.parameters[index]):
            self._withheld.append((hooks, dict(hooks)))
            hooks.clear()
        if not (self.collector and self.collector.take(index, gradient)) and gradient is not None:
            self.late[index] = self.late[index] + gradient if index in self.late else gradient

    def finish_collecting(self) -> None:
        collector, self.collector = self.collector, None
        if collector:
            collector.finish()

    def close(self) -> None:
        """All that is done after a backward that has raised."""
        self.has_ended = True
        if self.collector:
            self.collector.abandon()
        while self._withheld:
            hooks, entries = self._withheld.pop()
            hooks.update(entries)

    def _end(self) -> None:
        self.finish_collecting()
        self.close()
        gradients, late, self.late = self._gradients, self.late, {}
        parameters, own = gradients.weights.parameters, (late, self.present or (), self.edited)
        said = frozenset(3 * index + kind for kind, indices in enumerate(own) for index in indices)
        with torch.no_grad():
            is_local = not self.is_collective and (not late or self._keep_local(late))
            said = said if is_local else gradients.world.union("ending a backward", said)
            all_late, present, edited = (sorted(each // 3 for each in said if each % 3 == kind) for kind in range(3))
            for index in [] if is_local else all_late:
                gradient = late.pop(index) if index in late else _zeros_like(parameters[index])
                gradients.add_from_outside(index, gradient)
            if self.present is not None:
                for index in gradients.existing().difference(present, all_late):
                    parameters[index].grad = None
            if edited and not is_local and gradients.world.size > 1:
                self._refuse_drift(edited)
            for index in sorted({*present, *all_late}):
                for hook in list(post_accumulate_hooks(parameters[index]).values()):
                    hook(parameters[index])

    def _refuse_drift(self, edited: list[int]) -> None:
        weights = self._gradients.weights
        sums = checksums([weights.parameters[index] for index in edited])
        for segment in weights.partition.segments:
            weights.release(segment)
        if not weights.world.is_same(activity := "comparing the weights that forward has changed", repr(sums)):
            first = weights.world.share(activity, sums)
            differing = frozenset(index for index, own, other in zip(edited, sums, first, strict=True) if own != other)
            raise drift_refusal(weights.described[min(weights.world.union(activity, differing))].name)


def drift_refusal(name: str, source: str = "") -> AutoparError:
    return AutoparError(
        f"The model changes {name} in its forward{source}, in a way that differs between the ranks, so their copies "
        "drift apart. Make it a buffer, or change it in the training loop."
    )


def _zeros_like(parameter: torch.Tensor) -> torch.Tensor:
    return torch.zeros(parameter.shape, dtype=parameter.dtype, device=parameter.device)
