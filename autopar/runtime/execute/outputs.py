"""Let a graph's outputs behave in autograd as eager's do.

To autograd they are siblings, all from one node. In eager one may be computed from another, as a loss is from the
hidden states, and a hook on that inner one sees the gradient that comes through the loss too.
"""

import weakref
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import torch

from autopar.errors import AutoparError
from autopar.torch_private import after_backward, divert_hooks, edit_count

WAY_OUT = "Use Strategy(capture='eager')."


class Outputs:
    def __init__(self, outputs: Sequence[Any], differentiable: Collection[int], inner: Collection[int]) -> None:
        plain = [outputs[index] for index in differentiable if type(outputs[index]) is torch.Tensor]
        sharing = Counter(each.untyped_storage() for each in plain)
        self._aliases = [(each.detach(), edit_count(each)) for each in plain if sharing[each.untyped_storage()] > 1]
        self._inner = {index: (weakref.ref(outputs[index]), edit_count(outputs[index])) for index in inner}
        self._hooks = {index: divert_hooks(outputs[index], self._on_gradient) for index in inner}
        self._has_run = False
        self._direct: dict[int, torch.Tensor] = {}

    def _on_gradient(self, gradient: torch.Tensor | None) -> None:
        self._has_run = False
        after_backward(self._require_run)

    def _require_run(self) -> None:
        if not self._has_run:
            raise AutoparError(
                "torch.autograd.grad was asked for the gradient of one of the model's outputs, which others are "
                f"computed from inside the graph. Call retain_grad() on it and then backward(). Or: {WAY_OUT}"
            )

    def watched(self, tangents: dict[int, torch.Tensor]) -> frozenset[int]:
        """At the start of backward, the inner outputs whose whole gradient someone wants to see."""
        self._has_run, found = True, set()
        if any(edit_count(alias) != edits for alias, edits in self._aliases):
            raise AutoparError(
                f"An output of the model was edited in place, and another is a view of it. Edit a copy. Or: {WAY_OUT}"
            )
        for index, (reference, edits) in self._inner.items():
            output = reference()
            is_edited = output is not None and edit_count(output) != edits
            if self._hooks[index] and is_edited:
                raise AutoparError(f"An output of the model has a hook and was edited in place. {WAY_OUT}")
            if self._hooks[index] or (output is not None and output.retains_grad and not is_edited):
                found.add(index)
        self._direct = {index: tangents[index] for index in found.intersection(tangents)}
        return frozenset(found)

    def show(self, gradient: torch.Tensor, index: int) -> torch.Tensor:
        for hook in list(self._hooks[index].values()):
            gradient = changed if (changed := hook(gradient)) is not None else gradient
        direct, output = self._direct.pop(index, None), self._inner[index][0]()
        if output is not None and output.retains_grad:
            # Autograd has already added what came from outside.
            earlier = None if output.grad is None else output.grad - (0 if direct is None else direct)
            output.grad = gradient.clone() if earlier is None else earlier + gradient
        return gradient
