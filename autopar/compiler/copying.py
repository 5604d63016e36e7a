"""`copy.deepcopy` of a compiled model: another one with the same placement, made from each rank's own parts."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from autopar.compiler.agreement import Agreement
from autopar.compiler.engine import Engine
from autopar.compiler.stores import reserved_stores
from autopar.runtime.execute.session import Session
from autopar.runtime.optimizer.hooks import watch_optimizers
from autopar.runtime.state.gradients import Gradients
from autopar.runtime.state.weights import Weights


def copy_engine(engine: Engine, memo: dict[int, Any]) -> Engine:
    weights, world = engine.weights, engine.world
    weights.flush()
    sources = {}
    for index, parameter in enumerate(weights.parameters):
        blank = nn.Parameter(
            torch.empty(parameter.shape, dtype=parameter.dtype, device="meta"), parameter.requires_grad
        )
        vars(blank).update(copy.deepcopy({name: each for name, each in vars(parameter).items() if name != "shard"}))
        memo[id(parameter)], sources[id(blank)] = blank, index
    model = copy.deepcopy(engine.model, memo)

    def parts(wanted: Sequence[tuple[torch.Tensor, Any]]) -> Iterator[torch.Tensor]:
        return (weights.local(index).detach().clone() for index in [sources[id(blank)] for blank, _ in wanted])

    stores = reserved_stores(engine.resolution, world, weights.program, [])
    session = Session(Gradients(copied := Weights(model, weights.described, weights.program, world, stores, parts)))
    memo.update(zip(map(id, weights.parameters), copied.parameters, strict=True))
    watch_optimizers(session)
    return Engine(model, Agreement(engine.resolution, world), session, None)
