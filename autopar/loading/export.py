"""`save_pretrained`: gather one tensor at a time, and have rank 0 write it."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from autopar.errors import AutoparError
from autopar.loading.files import ADAPTER_CONFIG, DIFFUSERS_WEIGHTS, WEIGHTS, Writer
from autopar.loading.libraries import is_diffusers, is_peft, is_transformers, merged_or_same
from autopar.loading.staging import staged
from autopar.runtime.comm.meeting import local_state_dicts, meet
from autopar.runtime.comm.world import World
from autopar.runtime.heap import make_room
from autopar.runtime.state.sharded_tensor import ShardedTensor
from autopar.transformers_private import conversions_used, has_own_adapters, ignored_keys
from autopar.units import parse_bytes

Tensors = dict[str, torch.Tensor]

_ACTIVITY = "in save_pretrained"
_ON_ONE_RANK = "To save on one rank, take state_dict=autopar.full_state_dict(model) on all, and pass that."


def save_pretrained(model: Any, world: World, folder: Any, options: dict[str, Any]) -> None:
    """`options` are the keywords of the model's own method."""
    options = {"max_shard_size": "5GB"} | options
    with local_state_dicts():  # Peft asks submodules for their keys.
        if options.get("state_dict") is not None:
            _export_whole(model, world, folder, options)
            return
        # What Accelerate's scripts pass asks for safetensors from the first rank, which is what happens anyway.
        usual = {"state_dict": None, "safe_serialization": True, "variant": None, "push_to_hub": False}
        free = ("max_shard_size", "is_main_process", "save_function")
        if others := [name for name, value in options.items() if name not in free and value != usual.get(name, free)]:
            raise AutoparError(
                f"save_pretrained takes {', '.join(others)} only with state_dict=autopar.full_state_dict(model). "
                "Otherwise give just a folder and max_shard_size, on all ranks."
            )
        _export(model, world, folder, options["max_shard_size"])


def serve_exports(model: nn.Module, world: World) -> None:
    """Libraries hand out the original modules, as `merge_and_unload()` does, and users save those."""
    for module in model.modules():
        is_sharded = (isinstance(each, ShardedTensor) for each in module.parameters())
        if hasattr(type(module), "save_pretrained") and any(is_sharded):
            vars(module)["save_pretrained"] = _Method(module, world)


class _Method:
    """The `save_pretrained` of a module with sharded weights. A pickled module is whole, and has its own again."""

    def __init__(self, module: Any, world: World) -> None:
        self._module, self._world = module, world

    def __call__(self, save_directory: Any, **options: Any) -> None:
        if options.get("state_dict") is None:
            meet(self._world, _ACTIVITY, _ON_ONE_RANK)
        save_pretrained(self._module, self._world, save_directory, options)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Method":
        return _Method(deepcopy(self._module, memo), self._world)

    def __reduce__(self) -> Any:
        return partial, (type(self._module).save_pretrained, self._module)


def _export(model: Any, world: World, folder: Any, max_shard_size: int | str) -> None:
    model = merged_or_same(model)
    state = {key: each for key, each in model.state_dict(keep_vars=True).items() if isinstance(each, torch.Tensor)}
    job: _Adapters | _Model | None = None

    def begin() -> list[list[str]]:
        nonlocal job
        shard_bytes = parse_bytes(max_shard_size, "max_shard_size")
        with _explained(folder):
            new = stack.enter_context(staged(_target(model, folder)))
            job = _Adapters(model, state, new) if _has_adapters(model) else _Model(model, state, new, shard_bytes)
        if not job.groups:
            raise AutoparError(f"This {type(model).__name__} has no tensor to export. Save autopar.full_state_dict.")
        return job.groups

    def write(wholes: Tensors) -> None:
        if job:
            with _explained(folder):
                job.write(wholes)

    def finish() -> None:
        if job:
            with _explained(folder), stack.pop_all():
                job.finish()

    with ExitStack() as stack:
        for group in world.from_first(_ACTIVITY, begin):
            world.checked(f"exporting {group[0]}", partial(write, {name: _whole(state[name]) for name in group}))
        world.checked("finishing the export", finish)


def _export_whole(model: Any, world: World, folder: Any, options: dict[str, Any]) -> None:
    """By the model's own method, from a whole `state_dict`, and without the other ranks."""
    wrapper, model = model, merged_or_same(model)
    prefix = "" if model is wrapper else "base_model.model."
    # A new dict, since transformers empties the one that it is given.
    options = options | {"state_dict": {key.removeprefix(prefix): each for key, each in options["state_dict"].items()}}
    if world.rank or not options.get("is_main_process", True):
        # Two ranks cannot share a staging folder, and transformers writes on rank 0 alone.
        if not is_diffusers(model):
            _by_own_method(model, folder, options)
        return
    if not options["state_dict"]:
        raise AutoparError("state_dict is empty, so there is no tensor to export. Pass autopar.full_state_dict(model).")
    target = _target(model, folder)
    if options.get("push_to_hub"):
        options = {"repo_id": target.name} | options
    with staged(target) as new:
        _by_own_method(model, str(new), options)


def _by_own_method(model: Any, folder: Any, options: dict[str, Any]) -> None:
    if not is_diffusers(model):
        type(model).save_pretrained(model, folder, **options)
        return
    # Diffusers takes no state dict, and asks the model for one.
    with model.register_state_dict_post_hook(lambda module, entries, *_: entries.update(options["state_dict"])):
        if not has_own_adapters(model):
            type(model).save_pretrained(model, folder, **options)
            return
        for name in model.peft_config:
            model.save_lora_adapter(folder, name, weight_name=None if name == "default" else f"{name}.safetensors")


def _has_adapters(model: Any) -> bool:
    return is_peft(model) or has_own_adapters(model)


def _target(model: Any, folder: Any) -> Path:
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise AutoparError(f"save_pretrained takes the path of a folder, not {folder!r}.")
    path = Path(folder).expanduser()
    if is_transformers(model) and not _has_adapters(model) and (path / ADAPTER_CONFIG).is_file():
        raise AutoparError(
            f"{folder} holds adapters, which transformers would add to this model when it loads it. "
            "Export to another folder."
        )
    return path


@contextmanager
def _explained(folder: Any) -> Iterator[None]:
    try:
        yield
    except AutoparError:
        raise
    except Exception as error:
        raise AutoparError(
            f"Exporting to {folder} failed. Any earlier export is as it was, or wholly replaced. Remove the cause and "
            f"save again. {type(error).__name__}: {error}"
        ) from error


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

            self._transforms = conversions_used(model) or get_model_conversion_mapping(model, add_legacy=False)
        self.groups = self._grouped(_distinct(model, state))
        outlines: Tensors = {}
        for group in self.groups:
            outlines |= self._reverted(_outlines({name: state[name] for name in group}))
        self._writer = Writer(folder / (DIFFUSERS_WEIGHTS if is_diffusers(model) else WEIGHTS), outlines, shard_bytes)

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
        elif is_diffusers(model):
            model.save_config(self._folder)


def _distinct(model: nn.Module, state: Tensors) -> list[str]:
    """One name per tensor. Transformers restores only the ties that it declares and diffusers none."""
    if is_diffusers(model):
        return list(state)
    if not is_transformers(model):
        return list({id(each): name for name, each in reversed(state.items())}.values())[::-1]
    declared: Any = getattr(model, "all_tied_weights_keys", {})
    ignored = ignored_keys(model, "save")
    return [name for name in state if name not in ignored and state.get(declared.get(name)) is not state[name]]


class _Adapters:
    """The library writes the files itself, from a state dict in which only what it saves has values."""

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
        _by_own_method(self._model, str(self._folder), {"state_dict": self._state})
