"""What the calls of one compiled model share, with a graph or without."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import fx

from autopar.ir.program import Program
from autopar.runtime.execute.ending import Ending
from autopar.runtime.state.gradients import Gradients
from autopar.runtime.state.sharded_tensor import ShardedTensor
from autopar.torch_private import is_in_backward


class Exchanger(Protocol):
    """An executable, as far as its schedule goes."""

    program: Program

    def exchange_weights(self, changed: frozenset[int]) -> None: ...

    def add_unreduced(self, gradients: dict[int, torch.Tensor]) -> bool: ...


@dataclass
class Session:
    gradients: Gradients
    graphs: dict[str, fx.GraphModule] = field(default_factory=dict)
    defer: bool = False
    optimizer_steps: int = 0
    eager_calls: int = 0
    expert_loads: dict[str, torch.Tensor] = field(default_factory=dict)
    changed_at: dict[int, int] = field(default_factory=dict)
    """Per parameter, the number of the latest optimizer step that changed it."""
    latest: Exchanger | None = None
    """The executable of the latest training call, whose weight exchange follows an optimizer step."""
    complete: Exchanger | None = None
    """One whose weight exchange covers frozen parameters too."""
    is_idle: bool = False
    """Whether backward only serves the other ranks, and adds no gradient."""
    _has_same_weights: bool = False
    _ending: Ending | None = None

    def __post_init__(self) -> None:
        self.gradients.receive = self._receive

    def _receive(self, index: int, gradient: torch.Tensor | None) -> None:
        world = self.gradients.world
        if not world.mesh.runs_eagerly:
            if gradient is not None:
                self.gradients.add_from_outside(index, gradient)
        elif gradient is not None or self.has_ending:
            self.ending().receive(index, gradient)

    @property
    def has_ending(self) -> bool:
        return self._ending is not None and not self._ending.has_ended

    def ending(self) -> Ending:
        """That of the running backward."""
        if self._ending is None or self._ending.has_ended:
            self._ending = Ending(self.gradients, self._keep_local)
        return self._ending

    def _keep_local(self, gradients: dict[int, torch.Tensor]) -> bool:
        return self.defer and self.latest is not None and self.latest.add_unreduced(gradients)

    def begin_call(self) -> None:
        self.clear_failed_backward()
        self.refresh_working_copies()
        self.graphs.clear()

    def clear_failed_backward(self) -> None:
        """Torch tells nobody when a backward raises."""
        if self._ending and not is_in_backward():
            self._ending.close()
            self._ending = None

    def finish_step(self, changed: frozenset[int]) -> None:
        """Follow up on an optimizer step that changed these parameters on their owners."""
        self.optimizer_steps += 1
        self.changed_at.update(dict.fromkeys(changed, self.optimizer_steps))
        weights = self.gradients.weights
        weights.touch(changed)
        for index in changed.intersection(weights.stale()):
            if isinstance(weights.parameters[index], ShardedTensor):
                weights.cast(index)
        assert self.latest
        self.latest.exchange_weights(changed)
        weights.masters.refresh()

    def refresh_working_copies(self) -> None:
        """Catch up with edits of master weights that no optimizer step made."""
        weights = self.gradients.weights
        if not self._has_same_weights and (stale := weights.stale()):
            for index in stale:
                weights.cast(index)
            assert self.complete
            self.complete.exchange_weights(frozenset(stale))

    @contextmanager
    def deferring(self) -> Iterator[None]:
        """Backwards inside leave the gradients of ZeRO stages 0 and 1 unreduced."""
        outer, self.defer = self.defer, self.gradients.world.mesh.size("dp") > 1
        try:
            yield
        finally:
            self.defer = outer

    @contextmanager
    def same_weights(self) -> Iterator[None]:
        """Several calls between which nobody can edit a weight."""
        self.refresh_working_copies()
        self._has_same_weights = True
        try:
            yield
        finally:
            self._has_same_weights = False
