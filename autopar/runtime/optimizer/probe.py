"""Find out how an optimizer from outside torch behaves, by trying it on tiny tensors of its parameters' dtypes.

No trial can show that a class is elementwise, since 8-bit and factored optimizers change their ways above some size.
"""

import copy
import inspect
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import takewhile
from types import ModuleType
from typing import Any, Literal

import torch
from torch import nn, optim

from autopar.errors import AutoparError
from autopar.runtime.optimizer.turns import Turns
from autopar.runtime.state.sharded_tensor import ShardedTensor
from autopar.torch_private import pytree

_ELEMENTWISE = ("Adadelta", "Adagrad", "Adam", "Adamax", "AdamW", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD")
_STEPS = 4
_SHAPES = {1: (12,), 2: (8, 6)}
_LARGE_SHAPES = {1: (8192,), 2: (192, 160)}
_HOLDING_DEPTH = 4
# A warm-up starts at zero, and a 16-bit weight rounds a small step away. Either would hide every difference.
_LEAST_RATE = 0.05

_Trial = Literal[
    "together", "large", "apart", "idle", "replaced", "in turns", "with an empty turn", "closure", "early closure"
]


@dataclass(frozen=True)
class Traits:
    """What matters about an optimizer that treats each tensor separately."""

    factored: bool = False
    """Whether a matrix has less state than elements."""
    moves_without_gradient: bool = False
    clears_gradients: bool = False
    """Whether its step sets `grad` to None."""
    reads_groups: bool = True
    """Whether it updates the tensors that are in `param_groups` at the step, and not those that it was made with."""
    takes_turns: bool = True
    """Whether several calls of `step`, each on some of the parameters, can make one step."""


def is_elementwise(optimizer: optim.Optimizer) -> bool:
    return any(type(optimizer) is getattr(optim, name) for name in _ELEMENTWISE)


def is_stock(optimizer: optim.Optimizer) -> bool:
    return is_elementwise(optimizer) or type(optimizer) in (optim.Adafactor, optim.Muon)


def traits_of(optimizer: optim.Optimizer, way_out: str) -> Traits:
    """Refuses an optimizer that is not exact where each rank updates only some of the tensors."""
    if is_stock(optimizer):
        return Traits(factored=type(optimizer) is optim.Adafactor)
    name = type(optimizer).__name__
    if isinstance(optimizer, optim.LBFGS):
        raise AutoparError(f"{name} couples all parameters, but each rank's optimizer sees only its own. {way_out}")
    if callable(getattr(optimizer, "eval", None)):
        raise AutoparError(
            f"{name}.eval() rewrites weights from optimizer state, which only their owner has. {way_out}"
        )
    if _has_sharded_attributes(optimizer):
        raise AutoparError(
            f"{name} keeps tensors made from the parameters outside optimizer.state, so they cannot follow a parameter "
            f"to its owner. Keep them in optimizer.state. {way_out}"
        )
    try:
        together, apart = _train(optimizer, "together"), _train(optimizer, "apart")
    except Exception as error:
        raise AutoparError(
            f"{name} could not be tried on tiny tensors ({error!r}), so it may not be exact when sharded. {way_out}"
        ) from error
    if together.draws or _draws_for_large_tensors(optimizer):
        raise AutoparError(f"{name} draws random numbers, and each rank would draw other ones. {way_out}")
    if not together.equals(apart):
        raise AutoparError(f"{name} couples different tensors, but each rank's optimizer sees only its own. {way_out}")
    try:
        idle = _train(optimizer, "idle")
    except Exception as error:
        raise AutoparError(
            f"{name} fails on a parameter without a gradient ({error!r}), and a rank has gradients for its own part "
            f"only. Skip parameters whose grad is None. {way_out}"
        ) from error

    def agrees(trial: _Trial) -> bool:
        try:
            return together.equals(_train(optimizer, trial))
        except Exception:
            return False

    return Traits(
        factored=together.factored,
        moves_without_gradient=any(move.any() for move in idle.moves[1::2]),
        clears_gradients=together.clears_gradients,
        reads_groups=agrees("replaced"),
        takes_turns=agrees("with an empty turn"),
    )


def check_in_turns(optimizer: optim.Optimizer) -> None:
    """Refuse an optimizer whose step cannot be made one chunk at a time."""
    if is_stock(optimizer):
        return
    name, way_out = type(optimizer).__name__, "Use offload=None, at least for its parameters."
    try:
        is_lbfgs = isinstance(optimizer, optim.LBFGS)
        exact = not is_lbfgs and _train(optimizer, "together").equals(_train(optimizer, "in turns"))
    except Exception as error:
        raise AutoparError(
            f"{name} could not be tried on tiny tensors ({error!r}), so it may not be exact under offload. {way_out}"
        ) from error
    if not exact:
        raise AutoparError(f"{name} couples different tensors, but offload shows it one chunk at a time. {way_out}")


def check_closure(optimizer: optim.Optimizer) -> None:
    """Refuse an optimizer for which it matters that its closure runs before the step."""
    if is_stock(optimizer):
        return
    name, way_out = type(optimizer).__name__, "Run the closure yourself and call step(), or use zero=0."
    try:
        exact = _train(optimizer, "closure").equals(_train(optimizer, "early closure"))
    except Exception as error:
        raise AutoparError(f"{name} could not be tried with a closure ({error!r}). {way_out}") from error
    if not exact:
        raise AutoparError(
            f"{name} does not start its step by calling the closure, but the ranks must run that before each updates "
            f"its own part. {way_out}"
        )


def held_by(optimizer: optim.Optimizer) -> Iterator[Any]:
    """What its attributes and those of its class lead to, dict keys included, other than its parameters and state."""
    owners = (optimizer, *takewhile(lambda kind: kind is not optim.Optimizer, type(optimizer).__mro__))
    level = [value for owner in owners for name, value in vars(owner).items() if name not in ("state", "param_groups")]
    level += [value for group in optimizer.param_groups for key, value in group.items() if key != "params"]
    for _ in range(_HOLDING_DEPTH):
        yield from level
        level = [each for value in level for each in _contents(value)]


def _contents(value: Any) -> Iterable[Any]:
    if isinstance(value, Mapping):
        return (*value, *value.values())
    if isinstance(value, list | tuple | set | frozenset):
        return value
    is_opaque = callable(value) or isinstance(value, torch.Tensor | optim.Optimizer | ModuleType)
    return () if is_opaque else getattr(value, "__dict__", {}).values()


def knows_by_identity(optimizer: optim.Optimizer, parameters: Collection[torch.Tensor]) -> bool:
    """Whether it keeps the id of one of these parameters, or has one as a key, outside its state."""
    ids = set(map(id, parameters))
    for value in held_by(optimizer):
        keys = value if isinstance(value, Mapping | set | frozenset) else ()
        if (type(value) is int and value in ids) or not ids.isdisjoint(map(id, keys)):
            return True
    return False


def _draws_for_large_tensors(optimizer: optim.Optimizer) -> bool:
    """As a random projection does, which small tensors are spared."""
    try:
        return _train(optimizer, "large").draws
    except Exception:
        return False


def _has_sharded_attributes(optimizer: optim.Optimizer) -> bool:
    attributes = [value for name, value in vars(optimizer).items() if name not in ("state", "param_groups")]
    return any(type(leaf) is ShardedTensor for leaf in pytree.tree_leaves(attributes))


def stand_in(parameter: torch.Tensor, data: torch.Tensor) -> nn.Parameter:
    """A plain parameter over `data`, with the attributes by which an optimizer may tell parameters apart."""
    other = nn.Parameter(data, parameter.requires_grad)
    vars(other).update({name: value for name, value in vars(parameter).items() if name != "shard"})
    return other


@dataclass(frozen=True)
class _Outcome:
    moves: list[torch.Tensor]
    factored: bool
    clears_gradients: bool
    draws: bool

    def equals(self, other: "_Outcome") -> bool:
        return all(
            torch.allclose(own, theirs, rtol=1e-4, atol=1e-6 * float(own.abs().nan_to_num(0, 0).max()), equal_nan=True)
            for own, theirs in zip(self.moves, other.moves, strict=True)
        )


@dataclass(frozen=True)
class _Sample:
    """A tiny tensor that stands for those of one group, rank and dtype."""

    group: dict[str, Any]
    model: torch.Tensor
    tensor: torch.Tensor
    gradient_scale: float


def _samples(
    template: optim.Optimizer, noise: Callable[[Any, torch.Tensor], torch.Tensor], is_large: bool
) -> list[_Sample]:
    """Two of each kind, with gradients of very different sizes, so that any normalising across tensors shows."""
    samples = []
    for group in template.param_groups:
        trainable = [each for each in group["params"] if each.is_floating_point() or each.is_complex()]
        kinds = {(min(max(each.ndim, 1), 2), each.dtype): each for each in trainable}
        for (ndim, dtype), model in kinds.items():
            # A sum of squares must not overflow fp16.
            for scale in (0.1, 10.0) if dtype is torch.float16 else (1e-2, 1e3):
                tensor = stand_in(model, noise((_LARGE_SHAPES if is_large else _SHAPES)[ndim], model)).requires_grad_()
                samples.append(_Sample(group, model, tensor, scale))
    return samples


def _train(template: optim.Optimizer, trial: _Trial) -> _Outcome:
    """A few steps of optimizers like `template`. In the idle trial, every second tensor has no gradient."""
    generator = torch.Generator().manual_seed(0)

    def noise(shape: Any, like: torch.Tensor) -> torch.Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu").to(like.device, like.dtype)

    samples = _samples(template, noise, trial == "large")
    tensors = [sample.tensor for sample in samples]
    starts = [tensor.detach().clone() for tensor in tensors]
    with torch.random.fork_rng(devices=[]):
        teams = [[sample] for sample in samples] if trial == "apart" else [samples]
        optimizers = [_another(template, team) for team in teams]
        if trial == "replaced":
            tensors = _replace_tensors(optimizers[0], tensors)
        random_state = torch.get_rng_state()
        for _ in range(1 if trial == "large" else _STEPS):
            for position, (sample, tensor) in enumerate(zip(samples, tensors, strict=True)):
                gradient = sample.gradient_scale * (noise(tensor.shape, tensor) + 1)
                tensor.grad = None if trial == "idle" and position % 2 else gradient
            for optimizer in optimizers:
                _step(optimizer, tensors, trial)
        draws = not torch.equal(random_state, torch.get_rng_state())
    matrices = [tensor for tensor in tensors if tensor.ndim == 2]
    state = pytree.tree_leaves([optimizers[0].state.get(matrix) for matrix in matrices])
    state_numel = sum(leaf.numel() for leaf in state if isinstance(leaf, torch.Tensor) and leaf.ndim)
    wide = [torch.promote_types(tensor.dtype, torch.float64) for tensor in tensors]
    return _Outcome(
        moves=[end.detach().to(dtype) - start for end, start, dtype in zip(tensors, starts, wide, strict=True)],
        factored=0 < state_numel < sum(matrix.numel() for matrix in matrices),
        clears_gradients=all(tensor.grad is None for tensor in tensors),
        draws=draws,
    )


def _step(optimizer: optim.Optimizer, tensors: list[torch.Tensor], trial: _Trial) -> None:
    if trial in ("in turns", "with an empty turn"):
        turns, teams = Turns(optimizer), [{id(tensor)} for tensor in tensors]
        for team in teams if trial == "in turns" else [*teams, set()]:
            turns.begin(team)
            optimizer.step()
        turns.finish()
    elif trial in ("closure", "early closure"):
        _step_with_closure(optimizer, tensors, is_early=trial == "early closure")
    else:
        optimizer.step()


def _step_with_closure(optimizer: Any, tensors: list[torch.Tensor], is_early: bool) -> None:
    """The closure's gradients depend on the weights, and are not those from before the step."""
    earlier = [tensor.grad.clone() for tensor in tensors]  # type: ignore[union-attr]

    def closure() -> torch.Tensor:
        for tensor, gradient in zip(tensors, earlier, strict=True):
            tensor.grad = tensor.detach() - gradient
        return torch.ones(())

    if is_early:
        loss = closure()
        optimizer.step(closure=lambda: loss)
    else:
        optimizer.step(closure=closure)


def _replace_tensors(optimizer: optim.Optimizer, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Put copies into the groups, as a step on sharded parameters does."""
    copies = {id(tensor): stand_in(tensor, tensor.detach().clone()) for tensor in tensors}
    for group in optimizer.param_groups:
        for position, tensor in enumerate(group["params"]):
            group["params"][position] = copies[id(tensor)]
            if tensor in optimizer.state:
                optimizer.state[copies[id(tensor)]] = optimizer.state.pop(tensor)
    return list(copies.values())


def _another(template: optim.Optimizer, samples: list[_Sample]) -> optim.Optimizer:
    """An optimizer with the template's class and settings for other tensors."""
    groups: dict[int, dict[str, Any]] = {}
    for sample in samples:
        shared = {key: value for key, value in sample.group.items() if key not in ("params", "param_names")}
        settings = copy.deepcopy(shared)
        if isinstance(rate := settings.get("lr"), int | float | torch.Tensor) and rate < _LEAST_RATE:
            settings["lr"] = rate * 0 + _LEAST_RATE
        groups.setdefault(id(sample.group), settings | {"params": []})["params"].append(sample.tensor)
    known = vars(template) | template.defaults
    accepted = list(inspect.signature(type(template)).parameters)[1:]
    try:
        return type(template)(list(groups.values()), **{name: known[name] for name in accepted if name in known})  # type: ignore[call-arg]
    except (TypeError, ValueError):
        if any(isinstance(value, optim.Optimizer) for value in vars(template).values()):
            raise
    other = object.__new__(type(template))
    vars(other).update({name: copy.copy(value) for name, value in vars(template).items() if name != "step"})
    vars(other).update({name: OrderedDict() for name in vars(template) if name.endswith("_hooks")})
    other.param_groups, other.state = list(groups.values()), defaultdict(dict)
    for sample in samples:
        # The constructor may have marked parameters in their state, as those for Muon and for AdamW are told apart.
        state = template.state.get(sample.model, {})
        if marks := {key: value for key, value in state.items() if isinstance(value, bool | str)}:
            other.state[sample.tensor] = marks
    return other
