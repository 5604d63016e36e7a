"""Random ops that give the same numbers however their tensor is divided, so that two runs can be compared."""

from typing import Any

import torch

from autopar.torch_private import TorchDispatchMode

_CONSTANTS = {
    **dict.fromkeys(("bernoulli", "exponential"), 1.0),
    **dict.fromkeys(("rand", "rand_like", "randn", "randn_like", "uniform", "normal", "normal_functional"), 0.5),
}


def pinned(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Dropout keeps every element and still scales, continuous noise is a constant, and the rest has a fixed seed."""
    name = op.__name__.partition(".")[0].removesuffix("_")
    if name == "native_dropout" and args[2] is not False and args[1] < 1:
        return args[0] / (1 - args[1]), torch.ones_like(args[0], dtype=torch.bool)
    if "generator" in kwargs:
        kwargs["generator"] = None
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        drawn = op(*args, **kwargs)
    return drawn.fill_(_CONSTANTS[name]) if name in _CONSTANTS else drawn


class Pinned(TorchDispatchMode):
    """Pins the random ops of eager code."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags:
            return pinned(func, *args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))
