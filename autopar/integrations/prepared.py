"""The module that an integration runs. It compiles the model once the strategy has what it needs.

Splitting activations needs example inputs, and a library hands over its model before it shows how that is called. The
first call then serves as the example, and optimizers are pointed at the parameters that replace the originals.
"""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any, NoReturn, Self

import torch
from torch import nn

from autopar.capture.attempt import autograd_nodes
from autopar.capture.call import on_device, split_example
from autopar.errors import AutoparError
from autopar.integrations.replay import Replay
from autopar.integrations.replicas import Replicas, random_state, same_randomness_afterwards, set_random_state
from autopar.integrations.routes import Route, Routes
from autopar.module.entry import compile
from autopar.module.generation import served
from autopar.module.parallel_module import ParallelModule
from autopar.module.pieces import Arguments, accepted_arguments
from autopar.runtime.eager.direct import PART, call_part
from autopar.runtime.state.sharded_tensor import SERVERS
from autopar.strategy import Strategy, graph_needed_by
from autopar.torch_private import latest_autograd_node_number, pytree


@dataclass(frozen=True)
class Job:
    strategy: Strategy
    replicas: Replicas
    device: torch.device
    timeout_seconds: float
    on_compiled: Callable[["PreparedModule"], None]


@dataclass(frozen=True)
class _NoEngine:
    model: nn.Module

    def __getattr__(self, name: str) -> NoReturn:
        raise AutoparError(
            "Under this strategy the model is compiled at its first call, which has not come yet. Call it first, or "
            "pass example_inputs= beside strategy=."
        )


class _Interrupted(BaseException):
    """Carries a call's arguments out of a library's code, past any `except Exception`."""

    def __init__(self, arguments: Arguments) -> None:
        self.arguments = arguments


class PreparedModule(ParallelModule):
    _job: Job
    _compiled: ParallelModule | None
    _successors: dict[torch.Tensor, torch.Tensor]
    _routes: Routes
    _replay: Replay | None
    _outline: Any
    """The first call with ones for its values, from which a resumed job can compile before it has a batch."""
    _interrupts: Callable[[], bool] | None
    """Whether a call of the model is to end the step that makes it."""
    _defers: bool
    _dispatch: Callable[..., Any]

    def __init__(self, model: nn.Module, job: Job) -> None:
        """`model` may be compiled already."""
        nn.Module.__init__(self)
        original = model._engine.model if isinstance(model, ParallelModule) else model

        @functools.wraps(original.forward)
        def forward(*args: Any, **kwargs: Any) -> Any:
            return self._forward(args, kwargs)

        self._mirror(original, forward)
        vars(self).update(_engine=_NoEngine(original), _job=job, _compiled=None, _successors={}, _routes=Routes())
        vars(self).update(_replay=None, _outline=None, _interrupts=None, _defers=False)
        vars(self).update(_dispatch=functools.partial(call_part, original))
        if isinstance(model, ParallelModule):
            self._adopt(model)

    def __getattr__(self, name: str) -> Any:
        if name != "generate" or "_engine" not in vars(self) or self._compiled is not None:
            return super().__getattr__(name)
        generate, home = self._engine.model.generate, next(self.parameters()).device

        def where_the_weights_are(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = on_device((args, kwargs), home)
            return on_device(generate(*args, **kwargs), self.device)  # type: ignore[operator]

        return where_the_weights_are

    @property
    def strategy(self) -> Strategy:
        return self._job.strategy if self._compiled is None else self._compiled.strategy

    @property
    def dp_rank(self) -> int:
        return self._job.replicas.dp_rank

    @property
    def dp_size(self) -> int:
        return self._job.replicas.dp_size

    @property
    def device(self) -> torch.device:
        return self._job.device if self._compiled is None else self._compiled.device

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        if self._compiled is not None:
            return super()._apply(fn, recurse)
        self._engine.model._apply(fn, recurse)
        return self

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        earlier, self._defers = self._defers, True
        try:
            with nullcontext() if self._compiled is None or self._replay else self._compiled.no_sync():
                yield
        finally:
            self._defers = earlier

    def train_step(self, batch: Any, *, loss_fn: Any = None, scaler: Any = None) -> torch.Tensor:
        if self._outline is None or self._compiled is None:
            arguments = accepted_arguments(self.forward, batch) if loss_fn else split_example(batch)
            self._outline = _outline_of(arguments)
            if self._compiled is None:
                self._compile_for(arguments)
        assert self._compiled is not None
        with self._routes.lifted():
            return self._compiled.train_step(batch, loss_fn=loss_fn, scaler=scaler)

    def _compile_if_possible(self, example_inputs: Any) -> None:
        needs_example = graph_needed_by(replace(self._job.strategy, capture="auto"))
        if self._compiled is None and (example_inputs is not None or not needs_example):
            self._compile(example_inputs)

    def _compile_for(self, arguments: Arguments) -> None:
        args, kwargs = arguments
        if args and kwargs:
            args, kwargs = (), kwargs | {PART: ("", args)}
        with torch.inference_mode(False):
            example = pytree.tree_map_only(torch.Tensor, _ordinary, args or kwargs)
        with self._entered(PART in kwargs):
            self._compile(example)

    def _compile_for_outline(self, outline: Arguments) -> None:
        self._compile_for(pytree.tree_map_only(torch.Tensor, lambda each: each.to(self.device, copy=True), outline))

    def _compile(self, example_inputs: Any) -> None:
        job, model = self._job, self._engine.model
        originals = list(model.parameters())
        with torch.inference_mode(False), same_randomness_afterwards(job.device):
            compiled = compile(
                model, job.strategy, example_inputs=example_inputs, device=job.device, timeout=job.timeout_seconds
            )
        pairs = zip(originals, compiled.parameters(), strict=True)
        self._successors = {old: new for old, new in pairs if old is not new}
        self._adopt(compiled)

    def _adopt(self, compiled: ParallelModule) -> None:
        engine, replicas = compiled._engine, self._job.replicas
        if (compiled.dp_size, engine.world.size) != (replicas.dp_size, replicas.dp_size * replicas.ranks_each):
            raise AutoparError(
                f"The model is compiled for dp={compiled.dp_size} on {engine.world.size} ranks, but the data is split "
                f"for dp={replicas.dp_size} on all the job's. Give both one strategy, and compile without a mesh."
            )
        vars(self).update({name: each for name, each in vars(compiled).items() if name not in vars(self)})
        replay = Replay(engine, compiled._pipeline) if compiled._pipeline else None
        vars(self).update(_engine=engine, _compiled=compiled, _replay=replay)
        for module in engine.model.modules():
            if hasattr(type(module), "generate") and inspect.ismethod(module.generate):
                vars(module)["generate"] = _Generate(self, module.generate)
        self._job.on_compiled(self)

    def _rebind(self, optimizer: torch.optim.Optimizer) -> None:
        """Point an optimizer that was made before `compile` at the parameters that took the originals' place."""
        for group in optimizer.param_groups:
            for position, original in enumerate(group["params"]):
                group["params"][position] = parameter = self._successors.get(original, original)
                if original in optimizer.state:
                    optimizer.state[parameter] = optimizer.state.pop(original)

    def _forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._interrupts and self._interrupts():
            raise _Interrupted((args, kwargs))
        if self._compiled is None:
            self._refuse_early_use(pytree.tree_leaves((args, kwargs)))
            self._compile_for((args, kwargs))
        assert self._compiled is not None
        if self._outline is None:
            self._outline = _outline_of((args, kwargs))
        with self._entered(PART in kwargs):
            if self._replay and torch.is_grad_enabled() and any(each.requires_grad for each in self.parameters()):
                return self._replay.call((args, kwargs))
            return self._compiled(*args, **kwargs)

    def _call_part(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call one of the model's modules as a graph of its own."""
        return PreparedModule._forward(self, (), kwargs | {PART: (name, args)})

    @contextmanager
    def _entered(self, has_parts: bool) -> Iterator[None]:
        routes = [Route(self._engine.model, self._dispatch)] if has_parts or self._job.strategy.pp > 1 else []
        # `precision` brings its own autocast, and one around it would only be a reason for another trace.
        plain = torch.autocast(self.device.type, enabled=False) if self._job.strategy.precision else nullcontext()
        with self._routes.lifted(), Routes().added(routes), plain:
            yield

    def _first_call(self, step: Callable[[], Any]) -> Arguments | None:
        """Run `step` up to its first call of the model, and return that call's arguments."""
        self._interrupts = lambda: True
        try:
            with same_randomness_afterwards(self.device):
                step()
        except _Interrupted as interruption:
            return interruption.arguments
        finally:
            self._interrupts = None
        return None

    def _compiling(self, step: Callable[[], Any]) -> Any:
        """Run `step`, whose first call compiles the model.

        What autograd has recorded before that call leads to the original parameters, so then the step starts again.
        """
        start, draws = latest_autograd_node_number(), random_state(self.device)
        self._interrupts = lambda: self._compiled is None and latest_autograd_node_number() != start
        try:
            return step()
        except _Interrupted as interruption:
            arguments = interruption.arguments
        finally:
            self._interrupts = None
        set_random_state(draws, self.device)
        self._compile_for(arguments)
        return step()

    def _refuse_early_use(self, values: Iterable[Any]) -> None:
        nodes = autograd_nodes([each for each in values if isinstance(each, torch.Tensor)])
        used = {id(getattr(node, "variable", None)) for node in nodes}
        for name in (name for name, each in self.named_parameters() if id(each) in used):
            raise AutoparError(
                f"{name} is used before the model's first call, at which this strategy compiles it. Pass "
                "example_inputs= beside strategy=, so that it is compiled at once."
            )

    @contextmanager
    def _in_backward(self, loss: torch.Tensor) -> Iterator[None]:
        """Goes around the library's backward."""
        if self._compiled is None:
            self._refuse_early_use([loss])
        with self._routes.lifted(), self._replay.collecting() if self._replay else nullcontext():
            yield
        self._run_pipeline()

    def _run_pipeline(self, scaler: Any = None) -> torch.Tensor | None:
        if self._replay is None or self._defers:
            return None
        with self._entered(True):
            return self._replay.run(scaler)


def _outline_of(arguments: Arguments) -> Arguments | None:
    """None unless the arguments are plain enough to be saved. It holds none of the data, and takes no room."""

    def outline(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return torch.ones((), dtype=value.dtype).expand(value.shape)
        if isinstance(value, Mapping):
            return {key: outline(each) for key, each in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(outline, value))
        if value is None or type(value) in (bool, int, float, str):
            return value
        raise TypeError(type(value))

    with suppress(TypeError), torch.inference_mode(False):
        return outline(arguments)
    return None


def _ordinary(tensor: torch.Tensor) -> torch.Tensor:
    """A trace with gradients cannot take a tensor from inference mode."""
    return tensor.clone() if tensor.is_inference() else tensor


class _Generate:
    """Libraries call `generate` on the original module. A copy or a pickle of that has its own method again."""

    def __init__(self, prepared: PreparedModule, own: Any) -> None:
        self._prepared, self.__wrapped__ = prepared, own

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        prepared, own = self._prepared, self.__wrapped__
        with prepared._routes.lifted():
            return (own if SERVERS else served(prepared._engine, own))(*args, **kwargs)

    def __reduce__(self) -> Any:
        return functools.partial, (self.__wrapped__.__func__, self.__wrapped__.__self__)
