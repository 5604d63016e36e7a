"""Where the state of a model and of the user's objects is found."""

from typing import Any

import torch
from torch import nn

from autopar.runtime.state.weights import Weights


def parameter_indices(model: nn.Module, weights: Weights) -> dict[str, int]:
    """Under every name, so a tied parameter appears more than once."""
    return {name: weights.index_of(each) for name, each in model.named_parameters(remove_duplicate=False)}


def buffers(model: nn.Module) -> dict[str, Any]:
    """All of the model's state dict but the parameters, so also what `get_extra_state` returns."""
    parameters = set(map(id, model.parameters()))
    return {name: each for name, each in model.state_dict(keep_vars=True).items() if id(each) not in parameters}


def is_stateful(value: Any) -> bool:
    methods = (getattr(value, name, None) for name in ("state_dict", "load_state_dict"))
    return isinstance(value, torch.Generator) or all(map(callable, methods))


def state_of(stateful: Any) -> Any:
    return stateful.get_state() if isinstance(stateful, torch.Generator) else stateful.state_dict()


def set_state(stateful: Any, state: Any) -> None:
    (stateful.set_state if isinstance(stateful, torch.Generator) else stateful.load_state_dict)(state)
