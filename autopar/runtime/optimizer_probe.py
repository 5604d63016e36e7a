"""Find out whether an optimizer may be run on parts of the model, by trying it on tiny tensors."""

import copy
import inspect
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import optim

from autopar.errors import AutoparError
from autopar.runtime.optimizer_turns import Turns

_ELEMENTWISE = ("Adadelta", "Adagrad", "Adam", "Adamax", "AdamW", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD")
_STEPS = 4
_SHAPES = {1: (12,), 2: (6, 4)}


def is_stock(optimizer: optim.Optimizer) -> bool:
    return any(type(optimizer) is getattr(optim, name) for name in (*_ELEMENTWISE, "Adafactor", "Muon"))


def check_optimizer(optimizer: optim.Optimizer, whole: str, cut: str) -> None:
    """Refuse an optimizer that is not exact on each rank's own part.

    `whole` and `cut` are the ways out of sharding and of cutting tensors; `cut` is empty if none is cut.
    """
    name = type(optimizer).__name__
    if any(type(optimizer) is getattr(optim, each) for each in _ELEMENTWISE):
        return
    if isinstance(optimizer, optim.LBFGS):
        raise AutoparError(f"{name} couples all parameters, but each rank's optimizer sees only its own. {whole}")
    if callable(getattr(optimizer, "eval", None)):
        raise AutoparError(f"{name}.eval() rewrites weights from optimizer state, which only their owner has. {whole}")
    try:
        with torch.random.fork_rng(devices=[]):
            together = _train(optimizer, lambda tensors: [tensors])
            apart = _train(optimizer, lambda tensors: [[each] for each in tensors])
    except Exception as error:
        raise AutoparError(
            f"{name} could not be tried on tiny tensors ({error!r}), so it may not be exact when sharded. {whole}"
        ) from error
    if not _same(together, apart):
        raise AutoparError(f"{name} couples different tensors, but each rank's optimizer sees only its own. {whole}")
    if cut:
        try:
            exact = _same(together, _train(optimizer, lambda tensors: [tensors], halved=True))
        except Exception:
            exact = False
        if not exact:
            raise AutoparError(f"{name} needs each tensor whole, but this strategy cuts them. {cut}")


def check_in_turns(optimizer: optim.Optimizer) -> None:
    """Refuse an optimizer whose step cannot be made one chunk at a time."""
    if is_stock(optimizer):
        return
    name, way_out = type(optimizer).__name__, "Use offload=None, at least for its parameters."
    try:
        with torch.random.fork_rng(devices=[]):
            exact = not isinstance(optimizer, optim.LBFGS) and _same(
                *(_train(optimizer, lambda tensors: [tensors], in_turns=each) for each in (False, True))
            )
    except Exception as error:
        raise AutoparError(
            f"{name} could not be tried on tiny tensors ({error!r}), so it may not be exact under offload. {way_out}"
        ) from error
    if not exact:
        raise AutoparError(f"{name} couples different tensors, but offload shows it one chunk at a time. {way_out}")


def moves_without_gradient(optimizer: optim.Optimizer, way_out: str) -> bool:
    """Whether a step changes a parameter whose `grad` is None, as it is on the ranks that do not own it."""
    if is_stock(optimizer):
        return False
    try:
        with torch.random.fork_rng(devices=[]):
            moves = _train(optimizer, lambda tensors: [tensors], idle=True)
    except Exception as error:
        raise AutoparError(
            f"{type(optimizer).__name__} fails on a parameter without a gradient ({error!r}), and a rank has gradients "
            f"for its own part only. Skip parameters whose grad is None. {way_out}"
        ) from error
    return any(each.any() for each in moves[1::2])


def _same(left: list[torch.Tensor], right: list[torch.Tensor]) -> bool:
    return all(
        torch.allclose(a, b, rtol=1e-4, atol=1e-6 * float(a.abs().max())) for a, b in zip(left, right, strict=True)
    )


def _train(
    template: optim.Optimizer,
    teams: Callable[[list[Any]], Sequence[list[Any]]],
    halved: bool = False,
    idle: bool = False,
    in_turns: bool = False,
) -> list[torch.Tensor]:
    """How far a few steps move two tensors per group and rank, with one optimizer for each of `teams`.

    With `idle`, the second of the two has no gradient. With `in_turns`, each tensor gets a call of its own.
    """
    generator = torch.Generator().manual_seed(0)
    device = template.param_groups[0]["params"][0].device

    def noise(shape: Any, scale: float) -> torch.Tensor:
        return (scale * torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")).to(device)

    kinds = [
        (group, ndim)
        for group in template.param_groups
        for ndim in sorted({min(max(p.ndim, 1), 2) for p in group["params"]})
    ]
    # Gradients of very different sizes, so that any clipping or normalising across tensors shows.
    entries = [(group, noise(_SHAPES[ndim], 1.0), scale) for group, ndim in kinds for scale in (1e-2, 1e3)]
    starts = [weight.clone() for _, weight, _ in entries]

    def parts(tensor: torch.Tensor) -> Sequence[torch.Tensor]:
        return tensor.view(-1).tensor_split([5]) if halved else [tensor]

    pieces = [[torch.nn.Parameter(part) for part in parts(weight)] for _, weight, _ in entries]
    members = [(group, own) for (group, _, _), own in zip(entries, pieces, strict=True)]
    optimizers = [_another(template, team) for team in teams(members)]
    for _ in range(_STEPS):
        for (_, weight, scale), own in zip(entries, pieces, strict=True):
            for piece, gradient in zip(own, parts(noise(weight.shape, scale) + scale), strict=True):
                piece.grad = gradient
        for own in pieces[1::2] if idle else ():
            own[0].grad = None
        for optimizer in optimizers:
            if in_turns:
                turns = Turns(optimizer)
                for own in pieces:
                    turns.begin(set(map(id, own)))
                    optimizer.step()
                turns.finish()
            else:
                optimizer.step()
    return [
        torch.cat([each.detach().flatten() for each in own]) - start.flatten()
        for own, start in zip(pieces, starts, strict=True)
    ]


def _another(template: optim.Optimizer, members: list[tuple[dict[str, Any], list[Any]]]) -> optim.Optimizer:
    """An optimizer with the template's class and settings for other tensors."""
    groups: dict[int, dict[str, Any]] = {}
    for group, tensors in members:
        settings = {key: copy.deepcopy(value) for key, value in group.items() if key not in ("params", "param_names")}
        if settings.get("lr") == 0:
            settings["lr"] = 1e-3  # A warm-up starts at zero, which would hide every difference.
        groups.setdefault(id(group), settings | {"params": []})["params"] += tensors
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
    return other
