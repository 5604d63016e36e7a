"""`save_pretrained`: gather one tensor at a time, and have rank 0 write it."""

import os
import re
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from autopar.errors import AutoparError
from autopar.heap import make_room
from autopar.loading.files import Writer
from autopar.loading.libraries import is_peft, is_transformers
from autopar.loading.staging import Staging
from autopar.runtime.sharded_tensor import ShardedTensor
from autopar.runtime.world import World

Tensors = dict[str, torch.Tensor]
_UNITS = {"": 1, "K": 10**3, "M": 10**6, "G": 10**9, "T": 10**12, "KI": 2**10, "MI": 2**20, "GI": 2**30, "TI": 2**40}


def export(model: Any, world: World, folder: Any, max_shard_size: int | str) -> None:
    state = {key: each for key, each in model.state_dict(keep_vars=True).items() if isinstance(each, torch.Tensor)}
    has_adapters = is_peft(model) or getattr(model, "_hf_peft_config_loaded", False)
    staging: Staging | None = None
    job: _Adapters | _Model | None = None

    def on_rank0(activity: str, work: Callable[[], Any]) -> Any:
        def attempt() -> Any:
            try:
                return None if world.rank else work()
            except AutoparError:
                raise
            except Exception as error:
                raise AutoparError(
                    f"Exporting to {folder} failed, and left any earlier export as it was. Remove the cause and save "
                    f"again. {type(error).__name__}: {error}"
                ) from error

        return world.together(activity, attempt)[0]

    def begin() -> list[list[str]]:
        nonlocal staging, job
        if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
            raise AutoparError(f"save_pretrained takes the path of a folder, not {folder!r}.")
        shard_bytes = _shard_bytes(max_shard_size)
        staging = Staging(Path(folder).expanduser())
        job = _Adapters(model, state, staging.new) if has_adapters else _Model(model, state, staging.new, shard_bytes)
        return job.groups

    def write(wholes: Tensors) -> None:
        assert job
        job.write(wholes)

    def finish() -> None:
        assert job and staging
        job.finish()
        staging.commit()

    try:
        for group in on_rank0("in save_pretrained", begin):
            on_rank0(f"exporting {group[0]}", partial(write, {name: _whole(state[name]) for name in group}))
        on_rank0("finishing the export", finish)
    finally:
        if staging:
            staging.discard()


def _shard_bytes(size: Any) -> int:
    found = re.fullmatch(r"(\d+(?:\.\d+)?) *([KMGT]I?)?B?", str(size).strip().upper())
    if not found or not (count := int(float(found[1]) * _UNITS[found[2] or ""])):
        raise AutoparError(f'max_shard_size={size!r} is not valid. Give bytes, or text such as "5GB".')
    return count


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    make_room(tensor.nbytes)
    return tensor.whole() if isinstance(tensor, ShardedTensor) else tensor.detach()


def _outlines(state: Tensors) -> Tensors:
    return {name: torch.empty(each.shape, dtype=each.dtype, device="meta") for name, each in state.items()}


class _Model:
    """All weights, each tied one once, in the layout of the architecture's checkpoints on the hub."""

    def __init__(self, model: Any, state: Tensors, folder: Path, shard_bytes: int) -> None:
        self._model, self._folder, self._transforms = model, folder, []
        if is_transformers(model):
            from transformers.conversion_mapping import get_model_conversion_mapping

            self._transforms = getattr(model, "_weight_conversions", None) or get_model_conversion_mapping(
                model, add_legacy=False
            )
        self.groups = self._grouped(_distinct(model, state))
        outlines: Tensors = {}
        for group in self.groups:
            outlines |= self._reverted(_outlines({name: state[name] for name in group}))
        self._writer = Writer(folder, outlines, shard_bytes)

    def _grouped(self, names: list[str]) -> list[list[str]]:
        """Tensors that a conversion joins, such as Q, K and V, are gathered together."""
        converters = [each.reverse_transform() for each in self._transforms[::-1] if hasattr(each, "operations")]
        groups: dict[str, list[str]] = {}
        for name in names:
            renamed = (each.rename_source_key(name) for each in converters)
            groups.setdefault(next((key for key, pattern in renamed if pattern), name), []).append(name)
        return list(groups.values())

    def _reverted(self, tensors: Tensors) -> Tensors:
        if not self._transforms:
            return tensors
        from transformers.core_model_loading import revert_weight_conversion

        return revert_weight_conversion(self._model, tensors)

    def write(self, wholes: Tensors) -> None:
        for key, tensor in self._reverted(wholes).items():
            self._writer.write(key, tensor)

    def finish(self) -> None:
        if is_transformers(model := self._model):
            config = deepcopy(model.config)  # An edit of the model's own would cause a new trace on this rank.
            config.dtype, config.architectures = model.dtype, [type(model).__name__]
            config.save_pretrained(self._folder)
            if model.can_generate():
                model.generation_config.save_pretrained(self._folder)


def _distinct(model: nn.Module, state: Tensors) -> list[str]:
    """One name per tensor. Transformers restores only the ties that it declares, so any others are written twice."""
    if not is_transformers(model):
        return list({id(each): name for name, each in reversed(state.items())}.values())[::-1]
    declared: Any = getattr(model, "all_tied_weights_keys", {})
    ignored = getattr(model, "_keys_to_ignore_on_save", None) or ()
    return [name for name in state if name not in ignored and state.get(declared.get(name)) is not state[name]]


class _Adapters:
    """Peft writes the files itself, from a state dict in which only what it saves has values."""

    def __init__(self, model: Any, state: Tensors, folder: Path) -> None:
        from peft import get_peft_model_state_dict

        self._model, self._folder, self._state = model, folder, _outlines(state)
        saved = {
            id(each)
            for adapter in model.peft_config
            for each in get_peft_model_state_dict(model, dict(self._state), adapter).values()
        }
        self.groups = [
            [name]
            for name, outline in self._state.items()
            if id(outline) in saved or model.peft_config.keys() & name.split(".")
        ]

    def write(self, wholes: Tensors) -> None:
        self._state |= {name: each.cpu() for name, each in wholes.items()}

    def finish(self) -> None:
        self._model.save_pretrained(str(self._folder), state_dict=self._state)
