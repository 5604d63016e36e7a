"""Values for tensors on the plain meta device, where it is known what their constructor would have given.

That is so for transformers' own classes, which a config describes in full and whose constructors end with
`initialize_weights()`, and for peft's LoRA layers. Any other constructor may have set values without leaving a trace.
The initialisers run on a second instance, and a tensor that differs from its twin there is refused.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from typing import Any

import torch
from torch import nn

from autopar.errors import AutoparError, listed
from autopar.loading.deferred import DeferredTensor, recording
from autopar.loading.history import recipe_of
from autopar.loading.libraries import is_lora_layer, is_peft, is_stock_transformers, without_adapters
from autopar.loading.recipe import Recipe
from autopar.loading.slots import Slot, slots_of
from autopar.torch_private import edit_count
from autopar.transformers_private import mark_initialised


def initial_recipes(model: nn.Module, wanted: Mapping[int, str], seed: int) -> dict[int, Recipe]:
    """How to compute each of the `wanted` tensors, which are given as names by id."""
    recipes: dict[int, Recipe] = {}
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        with without_adapters(model) as base:
            if is_stock_transformers(type(base)):
                recipes |= _of_transformers(base, wanted)
        if is_peft(model) or is_stock_transformers(type(model)):
            recipes |= _of_lora(model, wanted)
    if unknown := [name for key, name in wanted.items() if key not in recipes]:
        raise _refusal(unknown, "it is not known what the code that built the model would have set")
    return recipes


def _refusal(names: list[str], reason: str) -> AutoparError:
    return AutoparError(
        f"The meta device kept no values for {listed(names)}, and {reason}. Build the model inside "
        '`with autopar.deferred():` in place of torch.device("meta"). It takes no memory either.'
    )


@contextmanager
def on_meta() -> Iterator[None]:
    """As transformers builds a model that it is about to load."""
    from transformers import initialization

    with torch.device("meta"), getattr(initialization, "meta_device_safe_creation_ops", nullcontext)():
        yield


@contextmanager
def _attempt(names: list[str]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise _refusal(names, f"initialising them again failed ({type(error).__name__}: {error})") from error


def _of_transformers(model: Any, wanted: Mapping[int, str]) -> dict[int, Recipe]:
    groups = {key: slots for key, slots in _by_tensor(model).items() if key in wanted}
    if not groups:
        return {}
    names = [wanted[key] for key in groups]
    with _attempt(names), on_meta():
        twin = type(model)(deepcopy(model.config))
    twin_groups = {slots[0].name: slots for slots in _by_tensor(twin).values()}
    if changed := [
        wanted[key]
        for key, slots in groups.items()
        if not _is_as_built(model, slots, twin, twin_groups.get(slots[0].name))
    ]:
        raise _refusal(changed, f"they were changed after {type(model).__name__} was built")
    # Of tied weights, only the source's initialiser counts: the constructor ties them afterwards.
    tied = twin.all_tied_weights_keys
    sources = {
        key: min(twin_groups[slots[0].name], key=lambda slot: slot.name in tied) for key, slots in groups.items()
    }
    paths = {slot.name.rsplit(".", depth)[0] for slot in sources.values() for depth in range(slot.name.count(".") + 1)}
    for path, module in twin.named_modules():
        # The library's own mark for a module that has been loaded.
        mark_initialised(module, bool(path) and path not in paths)
    with _attempt(names), recording():
        for key, slot in sources.items():
            _stand_in(slot, groups[key][0].tensor)
        twin.initialize_weights()
        recipes = {key: _recipe(slot) for key, slot in sources.items()}
    return {key: recipe for key, recipe in recipes.items() if recipe.is_defined()}


def _by_tensor(model: nn.Module) -> dict[int, list[Slot]]:
    groups: dict[int, list[Slot]] = {}
    for slot in slots_of(model):
        groups.setdefault(id(slot.tensor), []).append(slot)
    return groups


def _is_as_built(model: nn.Module, slots: list[Slot], twin: nn.Module, twin_slots: list[Slot] | None) -> bool:
    if twin_slots is None or [each.name for each in slots] != [each.name for each in twin_slots]:
        return False
    path, tensor, fresh = slots[0].name.rpartition(".")[0], slots[0].tensor, twin_slots[0].tensor
    # By name, since a parametrized module has a class to itself.
    if repr(type(model.get_submodule(path))) != repr(type(twin.get_submodule(path))) or tensor.shape != fresh.shape:
        return False
    # A meta tensor still counts its edits. A cast of the model replaces its buffers, whose count then starts again.
    return edit_count(tensor) == edit_count(fresh) or (edit_count(tensor) == 0 and not isinstance(tensor, nn.Parameter))


def _stand_in(slot: Slot, like: torch.Tensor) -> None:
    blank = torch.empty(like.shape, dtype=like.dtype, device="cpu")
    slot.holder[slot.key] = nn.Parameter(blank, like.requires_grad) if isinstance(like, nn.Parameter) else blank


def _recipe(slot: Slot) -> Recipe:
    final = slot.holder[slot.key]  # An initialiser may have assigned another tensor.
    if not isinstance(final, DeferredTensor):
        final = torch.empty(final.shape, dtype=final.dtype, device="cpu").copy_(final)
    return recipe_of(final)


def _of_lora(model: nn.Module, wanted: Mapping[int, str]) -> dict[int, Recipe]:
    configs = {name: each for module in model.modules() for name, each in vars(module).get("peft_config", {}).items()}
    recipes: dict[int, Recipe] = {}
    layer: Any
    for layer in filter(is_lora_layer, model.modules()):
        for adapter in sorted(layer.r.keys() & configs.keys()):
            recipes |= _of_adapter(layer, adapter, configs[adapter].init_lora_weights, wanted)
    return recipes


def _of_adapter(layer: Any, adapter: str, scheme: Any, wanted: Mapping[int, str]) -> dict[int, Recipe]:
    ours = {slot.name: slot.tensor for slot in slots_of(layer) if adapter in slot.name.split(".")}
    names = [wanted[id(each)] for each in ours.values() if id(each) in wanted]
    if not names:
        return {}
    with _attempt(names), recording():
        base = layer.get_base_layer()
        twin = deepcopy(layer, {id(base): base})
        slots = [slot for slot in slots_of(twin) if slot.name in ours]
        for slot in slots:
            _stand_in(slot, slot.tensor)
        for factors in (twin.lora_A, twin.lora_B):
            if adapter in factors:
                factors[adapter].reset_parameters()
        twin.reset_lora_parameters(adapter, scheme)
        recipes = {id(ours[slot.name]): _recipe(slot) for slot in slots}
    # Peft replaces a factor that it moves to the meta device, so the count of edits starts again.
    changed = [
        each for slot in slots if edit_count(each := ours[slot.name]) not in (0, edit_count(slot.holder[slot.key]))
    ]
    if names := [wanted[id(each)] for each in changed if id(each) in wanted]:
        raise _refusal(names, "they were changed after peft made them")
    return {key: recipe for key, recipe in recipes.items() if key in wanted and recipe.is_defined()}
