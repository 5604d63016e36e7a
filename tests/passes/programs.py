"""Programs for any rank of any world, made without a process group."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import nn

from autopar import Cluster, Strategy
from autopar.capture.call import describe_call
from autopar.capture.trace import trace
from autopar.ir.program import Parameter, Program
from autopar.planner.degrees import with_degrees
from autopar.planner.estimator import Estimator
from autopar.planner.resolution import Resolution
from autopar.planner.resolve import resolve
from autopar.planner.skeleton import skeleton
from autopar.planner.workload import GivenTrace
from tests.support.zoo import ZOO


def traced(model: nn.Module, **batch: Any) -> Program:
    call = describe_call(model, (), batch)
    return trace(call, torch.device("cpu")).program


@cache
def from_zoo(name: str) -> Program:
    return traced(ZOO[name].model(), **ZOO[name].batch())


def of_shapes(shapes: Iterable[tuple[int, ...]]) -> Program:
    return skeleton(tuple(Parameter(f"w{i}", shape, torch.float32, True) for i, shape in enumerate(shapes)))


def resolved(program: Program, world_size: int, **fields: Any) -> Resolution:
    strategy = with_degrees(Strategy(**fields), world_size)
    return replace(resolve(strategy, Estimator(GivenTrace(program), Cluster.load(f"{world_size}xa100"))), memo=None)


def after_passes(program: Program, world_size: int, rank: int = 0, **fields: Any) -> Program:
    resolution = resolved(program, world_size, **fields)
    return resolution.run_passes(program, rank, resolution.settled)[-1].program
