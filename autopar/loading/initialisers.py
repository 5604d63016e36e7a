"""Find a model's initialisers, and put them on a tape in the order in which construction runs them."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from autopar.errors import AutoparError
from autopar.loading.constructors import untraceable_edits
from autopar.loading.libraries import is_lora_layer, is_transformers, without_adapters
from autopar.loading.slots import Slot, listed, slots_of
from autopar.loading.tape import Tape, View
from autopar.torch_private import FakeTensor, edit_count

Value = Callable[[], torch.Tensor]
_Attempt = tuple[nn.Module, Any, str | None]
"""A module, an initialiser that was run on it, and why that failed."""
_RESETS = ("reset_parameters", "_reset_parameters")
_EDITS_BY_CONSTRUCTORS = "edits_by_constructors"
"""An attribute of a stand-in inside a transformers model: its edits before `_init_weights`."""
_SCHEMES = ("init_weights", "initialize_weights", "_init_weights", "_initialize_weights")
_WAY_OUT = (
    "Move all of the initialisation into an init_weights() method of the model, or the _init_weights() of a "
    "transformers model."
)


def initial_values(model: nn.Module, wanted: Mapping[int, str], seed: int) -> dict[int, Value]:
    """How to compute each of the `wanted` tensors, which are given as names by id."""
    tape, slots = Tape(seed), slots_of(model)
    fakes: dict[int, torch.Tensor] = {}
    for tensor in {id(slot.tensor): slot.tensor for slot in slots}.values():
        fake = tape.stand_in(tensor, None if tensor.is_meta else tensor.detach)
        fakes[id(tensor)] = nn.Parameter(fake, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else fake
    attempts: list[_Attempt] = []
    with _restoring(model):
        for slot in slots:
            slot.holder[slot.key] = fakes[id(slot.tensor)]
        with tape.recording():
            with without_adapters(model) as base:
                _initialise(base, None, set(), attempts)
            _initialise_lora(model, attempts)
        # An initialiser may have assigned a new tensor, and to only one of several tied slots.
        assigned = {
            id(each.tensor): now for each in slots if (now := each.holder.get(each.key)) is not fakes[id(each.tensor)]
        }
    for module, _, failure in attempts:
        if failure and (names := [wanted[id(each.tensor)] for each in slots_of(module) if id(each.tensor) in wanted]):
            raise AutoparError(
                f"{listed(names)} cannot be initialised: {failure}. Load values with weights=, or build that module "
                "on the CPU."
            )
    originals = {id(slot.tensor): slot.tensor for slot in slots}
    views: dict[int, View] = {}
    for key in wanted:
        final = assigned.get(key, fakes[key])
        if isinstance(final, FakeTensor) and final.shape == originals[key].shape:
            views[key] = tape.view(final)
    if unknown := [name for key, name in wanted.items() if key not in views or not tape.is_defined(views[key])]:
        raise AutoparError(
            f"No known initialiser sets all of {listed(unknown)}, and the meta device kept no values. Set them in a "
            "reset_parameters() of their module or an init_weights() of the model, or make them with device='cpu'. "
            "Parameters and persistent buffers can also come from weights=."
        )
    _refuse_lost_edits(model, [each for each in slots if id(each.tensor) in wanted.keys() - assigned], fakes)
    if lines := untraceable_edits(model, wanted, (method for _, method, _ in attempts)):
        warnings.warn(
            f"A constructor seems to set weights at {listed(lines)}. If so, the meta device kept no values, and they "
            f"start as the initialisers leave them. {_WAY_OUT}",
            stacklevel=2,
        )
    return {key: partial(tape.value, view) for key, view in views.items()}


def _refuse_lost_edits(model: nn.Module, slots: list[Slot], fakes: dict[int, torch.Tensor]) -> None:
    """A meta tensor still counts its edits, which shows when a constructor did more than the initialisers do."""
    # In transformers, _init_weights has the last word whatever a constructor did.
    # A user's subclass may go on after it, though, and on the meta device its constructor has not run it.
    inside = {part for each in filter(is_transformers, model.modules()) for part in each.modules()}
    built = [each for each in inside if type(each).__module__.startswith("transformers.")]
    settled = {id(slot.tensor) for each in built for slot in slots_of(each)}
    expected = {key: getattr(fake, _EDITS_BY_CONSTRUCTORS, edit_count(fake)) for key, fake in fakes.items()}
    if edited := [
        slot.name
        for slot in slots
        if id(slot.tensor) not in settled and edit_count(slot.tensor) > expected[id(slot.tensor)]
    ]:
        raise AutoparError(
            f"{listed(edited)} had edits outside the model's initialisers, probably in __init__, and the meta device "
            f"kept no values. {_WAY_OUT}"
        )


@contextmanager
def _restoring(model: nn.Module) -> Iterator[None]:
    holders: list[Any] = [each for m in model.modules() for each in (vars(m), m._parameters, m._buffers, m._modules)]
    contents = [dict(each) for each in holders]
    try:
        yield
    finally:
        for holder, content in zip(holders, contents, strict=True):
            holder.clear()
            holder.update(content)


def _method(module: nn.Module, names: tuple[str, ...], arguments: int) -> Any:
    """The first of these methods that needs just so many arguments."""
    for name in names:
        if callable(getattr(type(module), name, None)):
            parameters = inspect.signature(method := getattr(module, name)).parameters.values()
            named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
            if sum(each.default is each.empty for each in named) == arguments:
                return method
    return None


def _attempt(module: nn.Module, attempts: list[_Attempt], method: Any, *args: Any) -> None:
    """A failure matters only if the module has a tensor that is still to be initialised."""
    try:
        method(*args)
    except Exception as error:
        attempts.append((module, method, f"{method.__qualname__} raised {type(error).__name__}: {error}"))
    else:
        attempts.append((module, method, None))


def _initialise(module: nn.Module, owner: Any, seen: set[int], attempts: list[_Attempt]) -> None:
    """`owner` is the nearest transformers model around the module."""
    if id(module) in seen:
        return
    seen.add(id(module))
    is_outermost = owner is None and is_transformers(module)
    owner = module if is_transformers(module) else owner
    for child in module.children():
        _initialise(child, owner, seen, attempts)
    if reset := _method(module, _RESETS, 0):
        _attempt(module, attempts, reset)
    if is_outermost:
        for slot in slots_of(module):
            setattr(slot.tensor, _EDITS_BY_CONSTRUCTORS, edit_count(slot.tensor))
        _initialise_transformers(module, owner, attempts)
    elif owner is None and (scheme := _method(module, _SCHEMES, 0)):
        _attempt(module, attempts, scheme)
    elif owner is None and (scheme := _method(module, _SCHEMES, 1)):
        module.apply(lambda each: _attempt(each, attempts, scheme, each))


def _initialise_transformers(module: nn.Module, owner: Any, attempts: list[_Attempt]) -> None:
    for child in module.children():
        _initialise_transformers(child, child if is_transformers(child) else owner, attempts)
    _attempt(module, attempts, owner._init_weights, module)


def _initialise_lora(model: Any, attempts: list[_Attempt]) -> None:
    configs = {name: each for module in model.modules() for name, each in vars(module).get("peft_config", {}).items()}
    for layer in filter(is_lora_layer, model.modules()):
        for name in sorted(layer.r.keys() & configs.keys()):
            for factors in (layer.lora_A, layer.lora_B):
                if name in factors:
                    _initialise(factors[name], None, set(), attempts)
            _attempt(layer, attempts, layer.reset_lora_parameters, name, configs[name].init_lora_weights)
