"""Check what `save` and `load` were given."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from autopar.errors import CheckpointError, listed
from autopar.module.parallel_module import ParallelModule
from autopar.runtime.optimizer.hooks import is_compiled
from autopar.runtime.state.weights import RETIRED, Weights


def weights_of(model: Any, caller: str) -> Weights:
    if not isinstance(model, ParallelModule):
        raise CheckpointError(f"{caller} takes the model that autopar.compile returned, not a {type(model).__name__}.")
    return model._engine.weights


def folder_of(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "://" in str(path):
        raise CheckpointError(f"The path of a checkpoint is a folder on a mounted file system, not {path!r}.")
    return Path(path).expanduser().absolute()


def optimizers_of(given: Any, weights: Weights) -> list[Optimizer]:
    optimizers = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    own = set(map(id, weights.parameters))
    for optimizer in optimizers:
        if not isinstance(optimizer, Optimizer):
            raise CheckpointError(
                f"optimizer is a torch optimizer or a list of them, not a {type(optimizer).__name__}. "
                "Pass other objects in extra."
            )
        for parameter in _parameters(optimizer):
            if id(parameter) in RETIRED:
                raise CheckpointError(
                    "This optimizer holds parameters that sharding has replaced. Make it after autopar.compile."
                )
            if is_compiled(parameter) and id(parameter) not in own:
                raise CheckpointError(
                    "This optimizer holds parameters of another compiled model. Give each model its own optimizer "
                    "and checkpoint."
                )
    return optimizers


def extra_of(given: Any) -> dict[str, Any]:
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise CheckpointError("extra is a dict with strings as keys, such as {'scheduler': scheduler, 'step': 100}.")
    for name, value in given.items():
        if isinstance(value, Optimizer) and any(map(is_compiled, _parameters(value))):
            raise CheckpointError(
                f"extra[{name!r}] is the optimizer of a compiled model. Pass it as optimizer, which may be a list."
            )
    return dict(given)


def _parameters(optimizer: Optimizer) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def difference(saved: Iterable[str], present: Iterable[str]) -> str:
    """Empty if the names are the same."""
    saved, present = set(saved), set(present)
    sides = (("lacks", present - saved), ("also has", saved - present))
    return " and ".join(f"{verb} {listed(sorted(names))}" for verb, names in sides if names)
