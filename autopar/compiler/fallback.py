"""Calls that run without a graph: agree on their collectives, keep them within the budget, and tell the user."""

import logging
import weakref
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import torch

from autopar.compiler.agreement import Agreement
from autopar.errors import StrategyError
from autopar.ir.listing import format_bytes
from autopar.planner.skeleton import skeleton
from autopar.runtime.eager.call import EagerCall
from autopar.runtime.execute.executable import Executable
from autopar.runtime.execute.session import Session
from autopar.torch_private import pytree

_COST = (
    "Without a graph nothing is recomputed, fused or computed in chunks, and train_step cuts a batch only for a "
    "loss_fn. The results are the same, and model.explain() has more."
)
_DEEPEST_OUTPUT = 4


class Fallback:
    def __init__(self, agreement: Agreement, session: Session) -> None:
        self._agreement, self._session, self._weights = agreement, session, session.gradients.weights
        self._prepared: dict[Any, tuple[Executable, int]] = {}
        """Per kind of call, with the predicted peak of all but the activations."""
        self.reasons: Counter[str] = Counter()
        """How many calls of the model have run eagerly, by cause."""

    def note(self, reason: str) -> None:
        if not self.reasons and self._agreement.resolution.strategy.capture != "eager":
            logging.getLogger("autopar").warning(
                "autopar: rank %d runs the model eagerly. %s %s", self._weights.world.rank, reason, _COST
            )
        self.reasons[reason] += 1

    def run(self, forward: Callable[[], Any], only: Collection[int] | None = None) -> Any:
        trainable = tuple(each.requires_grad for each in self._weights.parameters)
        if (kind := (torch.is_grad_enabled(), trainable)) not in self._prepared:
            described = (
                replace(each, trainable=flag) for each, flag in zip(self._weights.described, trainable, strict=True)
            )
            program = skeleton(tuple(described), trains=kind[0])
            (fitted,) = self._agreement.fit(lambda: program, *kind, False)
            self._prepared[kind] = Executable(fitted.program, self._session), fitted.profile.peak_bytes
        executable, state_bytes = self._prepared[kind]
        budget = self._agreement.resolution.strategy.memory_budget
        count = None if budget is None else _Meter(state_bytes, int(budget), self._weights.parameters).count
        return EagerCall(executable, only).run(forward, _tensors_in, count)


class _Meter:
    """Adds up what a forward keeps for its backward."""

    def __init__(self, state_bytes: int, budget_bytes: int, parameters: Collection[torch.Tensor]) -> None:
        self._state_bytes, self._budget_bytes = state_bytes, budget_bytes
        self._kept_bytes = self._largest_bytes = 0
        self._known = weakref.WeakSet(each.untyped_storage() for each in parameters if type(each.data) is torch.Tensor)

    def count(self, tensor: torch.Tensor) -> None:
        if (storage := tensor.untyped_storage()) in self._known:
            return
        self._known.add(storage)
        self._kept_bytes += storage.nbytes()
        self._largest_bytes = max(self._largest_bytes, storage.nbytes())
        # An op's backward holds its incoming and its outgoing gradient, and the caller its output.
        if (needed := self._state_bytes + self._kept_bytes + 3 * self._largest_bytes) > self._budget_bytes:
            raise StrategyError(
                f"This call runs eagerly and needs at least {format_bytes(needed)} per rank, more than the budget of "
                f"{format_bytes(self._budget_bytes)}. Without a graph nothing is recomputed: turn on the model's own "
                "gradient checkpointing, use a smaller batch, or raise memory_budget."
            )


def _tensors_in(output: Any, depth: int = 0) -> list[torch.Tensor]:
    """Also those among the attributes of an object, such as a dataclass or a distribution."""
    found = []
    for leaf in pytree.tree_leaves(output):
        if isinstance(leaf, torch.Tensor):
            found.append(leaf)
        elif depth < _DEEPEST_OUTPUT and not callable(leaf):
            slots = [getattr(leaf, name, None) for name in getattr(type(leaf), "__slots__", ())]
            entries = list(leaf.values() if isinstance(leaf, dict) else leaf if isinstance(leaf, list | tuple) else ())
            found += _tensors_in([*getattr(leaf, "__dict__", {}).values(), *slots, *entries], depth + 1)
    return found
