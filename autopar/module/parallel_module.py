"""What `compile` returns."""

import functools
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from itertools import chain
from typing import Any, NoReturn, Self

import torch
from torch import fx, nn
from torch.distributed.device_mesh import DeviceMesh

from autopar.compiler.copying import copy_engine
from autopar.compiler.engine import Engine
from autopar.errors import AutoparError
from autopar.loading.export import save_pretrained
from autopar.module.generation import served
from autopar.module.pieces import Cutter
from autopar.module.pipelining import Pipeline
from autopar.module.train_step import train_step
from autopar.profiling.report import Report, profiled
from autopar.runtime.state.sharded_tensor import ShardedTensor
from autopar.strategy import Strategy


class ParallelModule(nn.Module):
    """The original model's submodules, parameters and attributes under their own names, with a compiled forward."""

    _engine: Engine
    _pipeline: Pipeline | None
    _cutter: Cutter

    def __init__(self, engine: Engine, mesh: DeviceMesh | None) -> None:
        super().__init__()
        model, pipeline = engine.model, Pipeline(engine) if engine.world.mesh.size("pp") > 1 else None

        @functools.wraps(model.forward)
        def forward(*args: Any, **kwargs: Any) -> Any:
            return (pipeline or engine)(args, kwargs)

        self._mirror(model, forward)
        vars(self).update(_engine=engine, _pipeline=pipeline, _cutter=Cutter(engine), _mesh=mesh)

    def _mirror(self, model: nn.Module, forward: Callable[..., Any]) -> None:
        shared = ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules")
        vars(self).update({name: vars(model)[name] for name in shared}, forward=forward)
        del vars(self)["training"]

    def __getattr__(self, name: str) -> Any:
        if "_engine" not in vars(self):
            raise AttributeError(name)
        found = getattr(self._engine.model, name)
        return served(self._engine, found) if name == "generate" else found

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            object.__setattr__(self, name, value)
        else:
            setattr(self._engine.model, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._engine.model, name)

    def __bool__(self) -> bool:
        return bool(self._engine.model)

    def __len__(self) -> int:
        return len(self._engine.model)  # type: ignore[arg-type]

    def __getitem__(self, key: Any) -> Any:
        return self._engine.model[key]  # type: ignore[index]

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise AutoparError("A compiled model cannot be pickled. Save autopar.full_state_dict(model) instead.")

    def __deepcopy__(self, memo: dict[int, Any]) -> "ParallelModule":
        return ParallelModule(copy_engine(self._engine, memo), self._mesh)

    def train(self, mode: bool = True) -> Self:
        self._engine.model.train(mode)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._engine.model.state_dict(*args, **kwargs)

    def load_state_dict(self, state_dict: Any, strict: bool = True, assign: bool = False) -> Any:
        if assign:
            raise AutoparError("assign=True would replace the compiled parameters. Load with assign=False.")
        return self._engine.model.load_state_dict(state_dict, strict)

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        for dtype in {parameter.dtype for parameter in self.parameters()}:
            converted = fn(torch.empty(0, dtype=dtype, device=self.device))
            if (converted.dtype, converted.device) != (dtype, self.device):
                raise AutoparError("A compiled model keeps its dtype and device. Convert the model before compile.")
        return self

    @property
    def strategy(self) -> Strategy:
        """The strategy with every `"auto"` resolved, as far as is known before the first call."""
        return self._engine.strategy

    @property
    def graphs(self) -> dict[str, fx.GraphModule]:
        """The graphs that the latest call ran: `"forward"`, `"backward"` and, at stages 1 and 2, `"update"`."""
        return dict(self._engine.session.graphs)

    @property
    def dp_rank(self) -> int:
        return self._engine.world.index("batch")

    @property
    def dp_size(self) -> int:
        return self._engine.world.mesh.size("batch")

    @property
    def device(self) -> torch.device:
        return self._engine.world.device

    @property
    def mesh(self) -> DeviceMesh | None:
        """None in a world of one that has no process group."""
        return self._mesh

    def explain(self) -> str:
        """Each pass's decision with the alternatives and their cost, why each trace was made, and what ran eagerly."""
        engine = self._engine
        lines = [f"  {number}. {each}" for number, each in enumerate(engine.traces.history, 1)]
        eager = [f"  {count} call(s): {reason}" for reason, count in engine.fallback.reasons.items()]
        loads = [f"  {name}: {' '.join(map(str, rows.tolist()))}" for name, rows in engine.session.expert_loads.items()]
        parts = {"traces:": lines, "run eagerly:": eager, "rows per expert so far, from this ep group:": loads}
        sections = ((title, *each) for title, each in parts.items() if each)
        return "\n".join((str(engine.explanation), *chain.from_iterable(sections)))

    def profile(self) -> AbstractContextManager[Report]:
        """Measure the training steps inside the block, beside their prediction. Every rank must enter it."""
        return profiled(self._engine)

    def train_step(
        self, batch: Any, *, loss_fn: Callable[[Any, Any], torch.Tensor] | None = None, scaler: Any = None
    ) -> torch.Tensor:
        """Forward and backward over `micro_batches` pieces of `batch`, accumulating; returns this replica's loss.

        `batch` is a tensor, a tuple of arguments or a dict of keywords. `loss_fn(output, micro_batch)` gives a
        micro-batch's mean loss. Without it, the loss is the output's own, and that of the whole batch. `scaler` is a
        `torch.amp.GradScaler`.
        """
        return train_step(self._cutter, self._pipeline or self, batch, loss_fn, scaler)

    def save_pretrained(
        self, save_directory: str | os.PathLike[str], *, max_shard_size: int | str = "5GB", **others: Any
    ) -> None:
        """Write what the model's library loads, or its adapters, one tensor at a time. Every rank must call it.

        Given a whole `state_dict=`, it is the original model's method instead, and talks to no other rank.
        """
        options = others | {"max_shard_size": max_shard_size}
        save_pretrained(self._engine.model, self._engine.world, save_directory, options)

    def no_sync(self) -> AbstractContextManager[None]:
        """Put off the reduction of backwards run inside, at stages 0 and 1. Accumulation is right without it."""
        return self._engine.session.deferring()


def full_state_dict(model: ParallelModule, *, rank0_only: bool = False) -> dict[str, Any]:
    """Copies of the whole tensors, on the CPU and under their original names, with rank 0's buffers.

    Every rank must call it. With `rank0_only` the other ranks get an empty dict and never hold more than one tensor.
    """
    if not isinstance(model, ParallelModule):
        raise AutoparError(f"full_state_dict takes what autopar.compile returned, not a {type(model).__name__}.")
    world = model._engine.world
    world.roll_call("in full_state_dict")
    keeps = world.rank == 0 or not rank0_only
    copies: dict[int, Any] = {}
    entries = model.state_dict(keep_vars=True)
    for value in entries.values():
        if isinstance(value, torch.Tensor) and id(value) not in copies:
            whole = value.whole() if isinstance(value, ShardedTensor) else value.detach().clone()
            if not isinstance(value, nn.Parameter):
                world.broadcast(whole)
            copies[id(value)] = whole.cpu() if keeps else None
    return {name: copies.get(id(value), value) for name, value in entries.items()} if keeps else {}
