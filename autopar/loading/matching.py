"""Pair a checkpoint's tensors with a model's, under transformers' renamings and conversions where they apply."""

import re
import warnings
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from autopar.errors import AutoparError, listed
from autopar.loading.deferred import has_no_memory
from autopar.loading.files import Stored
from autopar.loading.libraries import is_transformers
from autopar.transformers_private import ignored_keys

# Buffers that older releases of transformers saved, and that models now compute.
_OUTDATED = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$", r"\.(attn|attention)\.(masked_)?bias$")


@dataclass(frozen=True)
class Entry:
    """What a checkpoint has for one of the model's names."""

    outline: torch.Tensor
    read: Callable[[], torch.Tensor]
    read_only: Callable[[Sequence[range]], torch.Tensor] | None = None
    """None where a conversion needs all of the stored tensors."""


def _as_stored(stored: Stored) -> Entry:
    return Entry(stored.outline(), stored.read, stored.read_only)


def entries_for(model: nn.Module, stored: dict[str, Stored]) -> dict[str, Entry]:
    """The checkpoint under the model's names. What the model has no place for keeps its own."""
    if not is_transformers(model):
        return {key: _as_stored(each) for key, each in stored.items()}
    return _converted(model, stored)


def _converted(model: Any, stored: dict[str, Stored]) -> dict[str, Entry]:
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

    transforms, state, prefix = get_model_conversion_mapping(model), model.state_dict(), model.base_model_prefix
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    entries: dict[str, Entry] = {}
    groups: dict[str, list[tuple[str, Stored]]] = {}
    for key in sorted(stored, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, prefix, state)
        if name not in state and key in state:
            name, pattern = key, None
        if name in state and pattern is not None:
            groups.setdefault(name, []).append((pattern, stored[key]))
        else:
            entries.setdefault(name if name in state else key, _as_stored(stored[key]))

    def convert(first: str, get: Callable[[Stored], torch.Tensor]) -> dict[str, torch.Tensor]:
        converter = deepcopy(by_pattern[groups[first][0][0]])
        for pattern, each in groups[first]:
            converter.add_tensor(first, each.key, pattern, partial(get, each))
        made = converter.convert(first, model=model, config=model.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in made.items()}

    def read(first: str, name: str) -> torch.Tensor:
        return convert(first, Stored.read)[name]

    for first, group in groups.items():
        try:
            outlines = convert(first, Stored.outline)
        except Exception as error:
            raise AutoparError(
                f"{first} cannot be made from {listed(each.key for _, each in group)} ({error}). "
                "Build the model from the checkpoint's own config."
            ) from error
        entries |= {name: Entry(outline, partial(read, first, name)) for name, outline in outlines.items()}
    return entries


def _tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    return {name: each for name, each in model.state_dict(keep_vars=True).items() if isinstance(each, torch.Tensor)}


def broken_ties(model: nn.Module, entries: dict[str, Entry]) -> dict[str, str]:
    """From each name to an earlier one that the model ties it to, where the checkpoint's values differ."""
    first: dict[int, str] = {}
    return {
        name: twin
        for name, tensor in _tensors(model).items()
        if name in entries
        and (twin := first.setdefault(id(tensor), name)) != name
        and not torch.equal(entries[name].read(), entries[twin].read())
    }


def entries_by_tensor(model: nn.Module, stored: dict[str, Stored]) -> dict[int, Entry]:
    """As `match`, for a checkpoint that it has accepted."""
    entries = entries_for(model, stored)
    return {id(tensor): entries[name] for name, tensor in _tensors(model).items() if name in entries}


def match(model: nn.Module, stored: dict[str, Stored], source: str) -> dict[int, Entry]:
    """By id, the entry of each tensor that the checkpoint has. Refuses a checkpoint that does not fit."""
    entries, state = entries_for(model, stored), _tensors(model)
    found = {name: entries[name] for name in state if name in entries}
    if misfits := [
        f"{name} ({_described(entry.outline)}, in the model {_described(state[name])})"
        for name, entry in found.items()
        if entry.outline.shape != state[name].shape
        or (state[name].is_floating_point() and not entry.outline.is_floating_point())
    ]:
        raise AutoparError(
            f"{source} has other shapes or types for {listed(misfits)}. Build the model from the checkpoint's own "
            "config, and load unquantised weights."
        )
    values = {id(state[name]): entry for name, entry in found.items()}
    # Where only some parameters lack memory, the other tensors have values that their maker meant to keep.
    # Buffers are no sign of that, since `deferred()` computes them all.
    is_partial = any(map(has_no_memory, state.values()))
    is_deferred = all(map(has_no_memory, model.parameters())) and not any(each.is_meta for each in state.values())
    kept = {name for name, each in state.items() if is_partial and not is_deferred and not has_no_memory(each)}
    absent = [name for name, each in state.items() if id(each) not in values and name not in kept]
    absent = _unless(absent, ignored_keys(model, "load_missing"))
    unused = _unless(entries.keys() - state, ignored_keys(model, "load_unexpected"))
    unused = sorted(_unless(unused, _OUTDATED if is_transformers(model) else ()))
    heads = _head_names(model)
    if (missing := [name for name in absent if name not in heads]) or not found:
        raise AutoparError(
            f"{source} lacks {listed(missing or state)}. {f'It has {listed(unused)} instead. ' * bool(unused)}"
            "Build the model that the checkpoint was saved from."
        )
    if ties := broken_ties(model, entries):
        raise AutoparError(
            f"The model ties {listed(f'{name} to {twin}' for name, twin in ties.items())}, but {source} has "
            "different values for them. Untie them in the model, as autopar.from_pretrained does."
        )
    if absent:
        warnings.warn(f"{source} lacks {listed(absent)}: newly initialised, so train before use.", stacklevel=2)
    if unused:
        warnings.warn(f"The model has no place for {listed(unused)} of {source}.", stacklevel=2)
    return values


def _described(tensor: torch.Tensor) -> str:
    return f"{list(tensor.shape)} {str(tensor.dtype).removeprefix('torch.')}"


def _unless(names: Any, patterns: Any) -> list[str]:
    return [name for name in names if not any(re.search(pattern, name) for pattern in patterns)]


def _head_names(model: Any) -> set[str]:
    """What a transformers model adds to its base model for a task. Some keep the pooler, part of that, in the base."""
    if not is_transformers(model):
        return set()
    base = {id(each) for name, each in _tensors(model.base_model).items() if not name.startswith("pooler.")}
    return {name for name, each in _tensors(model).items() if id(each) not in base}
