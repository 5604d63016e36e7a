"""Tell the calls that an optimizer's `step` makes from those that come after it has raised.

Torch runs no hook when `step` raises. So the step gets a twin of the optimizer as its `self`, with the same
attributes: a call that arrives on the twin, such as `super().step()`, comes from inside the step.
"""

import weakref

from torch.optim import Optimizer

_TWINS: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()


def twin_of(optimizer: Optimizer) -> Optimizer:
    twin: Optimizer = object.__new__(_without_finaliser(optimizer.__class__))
    twin.__dict__ = vars(optimizer)
    _TWINS[id(twin)] = twin
    return twin


def is_twin(optimizer: Optimizer) -> bool:
    return id(optimizer) in _TWINS


def _without_finaliser(kind: type) -> type:
    """A twin that is freed must not release what the optimizer goes on using."""
    return type(kind.__name__, (kind,), {"__del__": lambda self: None}) if hasattr(kind, "__del__") else kind
