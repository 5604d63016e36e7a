"""Direct calls of a submodule: as an eager call of its own where its weights are sharded, or as a call of the model.

The tracer follows the model's code through the frames of this file, unlike those of autopar's other files.
"""

import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from autopar.runtime.state.sharded_tensor import SERVERS
from autopar.runtime.state.weights import Weights
from autopar.torch_private import is_being_traced, own_call, redirect_calls

Runner = Callable[[Callable[[], Any], frozenset[int]], Any]
"""Given a forward and the parameters of its module."""
PART = "autopar_part"
"""The keyword that `call_part` looks for. It holds a module's name and its positional arguments."""


def serve_direct_calls(model: nn.Module, weights: Weights, run: Runner) -> None:
    """`run` is a method, which is used for as long as its object lives."""
    runner, places = weakref.WeakMethod(run), weights.partition.places  # type: ignore[arg-type]
    for module in model.modules():
        indices = frozenset(map(weights.index_of, module.parameters()))
        if sharded := [index for index in indices if places[index][0].zero == 3]:
            redirect_calls(module, _entry(own_call(module), id(weights.parameters[sharded[0]]), indices, runner))


def _entry(call: Any, parameter_id: int, indices: frozenset[int], runner: Callable[[], Any]) -> Callable[..., Any]:
    def enter(*args: Any, **kwargs: Any) -> Any:
        if is_being_traced() or parameter_id in SERVERS or (run := runner()) is None:
            return call(*args, **kwargs)
        return run(lambda: call(*args, **kwargs), indices)

    return enter


def call_part(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """In place of the model's own call, it lets a trace stand for one of its modules."""
    name, args = kwargs.pop(PART, ("", args))
    return own_call(model.get_submodule(name))(*args, **kwargs)
