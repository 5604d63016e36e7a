"""`autopar.from_pretrained`: build a transformers model without memory, and compile it with its weights."""

import os
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from autopar.cost_models.hardware import Cluster
from autopar.errors import AutoparError
from autopar.formats.model_config import checked_values, usual_model_class
from autopar.loading.deferred import deferred, refuse_inside_deferred
from autopar.loading.files import CONFIG, GENERATION_CONFIG, catalogue, read_json
from autopar.loading.initialisers import on_meta
from autopar.loading.libraries import is_stock_transformers
from autopar.loading.locating import locate
from autopar.loading.matching import broken_ties, entries_for
from autopar.module.entry import compile
from autopar.module.parallel_module import ParallelModule
from autopar.passes.user_pass.definition import Pass
from autopar.runtime.comm.joining import joined_world
from autopar.strategy import Planned, Strategy
from autopar.transformers_private import (
    FROM_MODEL_CONFIG,
    dtype_exceptions,
    from_config,
    kernel_of,
    with_special_floats,
)

_KERNELS = ("attn_implementation", "experts_implementation")


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    strategy: Strategy | Planned | dict[str, Any] | str | os.PathLike[str] = "auto",
    *,
    model_class: type | None = None,
    dtype: torch.dtype | str | None = None,
    example_inputs: Any = None,
    cluster: Cluster | str | os.PathLike[str] | None = None,
    device: torch.device | str | int | None = None,
    mesh: DeviceMesh | None = None,
    dump_dir: str | os.PathLike[str] | None = None,
    passes: Sequence[Pass] = (),
    timeout: float = 600,
    **config_overrides: Any,
) -> ParallelModule:
    """Load a Hugging Face model shard by shard and compile it. Every rank calls this; only rank 0 needs the files.

    `model_class` is a model class or an auto class, by default the architecture that the config names. `dtype` is by
    default the checkpoint's. The keywords of `compile` mean the same here, and all others replace values of the config.
    As in transformers, the model comes back in eval mode.
    """
    refuse_inside_deferred()
    world = joined_world(device, mesh, timeout)
    folder = locate(name_or_folder, world, (CONFIG, GENERATION_CONFIG))
    config, generation_config = world.from_first(
        "reading the model's config", lambda: _read(name_or_folder, folder, model_class, dtype, config_overrides)
    )
    model = world.checked("building the model", lambda: _build(config, generation_config, model_class))
    ties = world.from_first("comparing tied weights", lambda: broken_ties(model, entries_for(model, catalogue(folder))))
    for name, twin in ties.items():
        if world.rank == 0:
            warnings.warn(f"{name} and {twin} differ in {name_or_folder}, so they are not tied.", stacklevel=2)
        _untie(model, name)
    return compile(
        model.train(),
        strategy,
        weights=folder,
        example_inputs=example_inputs,
        cluster=cluster,
        device=world.device,
        mesh=mesh,
        dump_dir=dump_dir,
        passes=passes,
        timeout=timeout,
    ).eval()


def _transformers() -> Any:
    try:
        import transformers
    except ImportError:
        raise AutoparError("from_pretrained takes transformers. Install autopar[hf].") from None
    return transformers


def _read(source: Any, folder: Path, model_class: Any, dtype: Any, overrides: dict[str, Any]) -> tuple[Any, Any]:
    transformers = _transformers()
    if not (folder / CONFIG).is_file():
        raise AutoparError(
            f"{source} is not a folder with a {CONFIG}. For bare weights, build the model in autopar.deferred() and "
            "pass them to autopar.compile as weights=. For adapters, load their base model."
        )
    values = read_json(folder / CONFIG)
    config = _config(transformers, folder / CONFIG, values, model_class, overrides)
    config.name_or_path = str(source)
    config.dtype = _dtype(dtype, config, folder)
    has_own = (folder / GENERATION_CONFIG).is_file()
    file = folder / (GENERATION_CONFIG if has_own else CONFIG)
    settings = read_json(file) if has_own else read_json(file) | FROM_MODEL_CONFIG
    try:
        generation_config = transformers.GenerationConfig.from_dict(settings)
    except Exception as error:
        raise AutoparError(f"{file} has generation settings that are not valid ({error}). Correct them.") from error
    for key in overrides.keys() & {"bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"}:
        setattr(generation_config, key, overrides[key])
    return config, generation_config


def _config(transformers: Any, file: Path, values: dict[str, Any], model_class: Any, overrides: dict[str, Any]) -> Any:
    kind, config_class = values.get("model_type"), getattr(model_class, "config_class", None)
    is_known = isinstance(kind, str) and kind in transformers.CONFIG_MAPPING
    if config_class is None and not is_known:
        raise AutoparError(
            f"{file} has model_type={kind!r}, which transformers lacks, and code from the hub is never run. "
            "Upgrade transformers, or import the model's class yourself and pass it as model_class=."
        )
    if values.get("quantization_config"):
        raise AutoparError(f"{file} describes a quantised model. Load unquantised weights.")
    config_class = config_class or transformers.CONFIG_MAPPING[kind]
    try:
        values = checked_values(transformers, values, file.name, config_class, declared_only=True)
        # Transformers' own reader decodes the infinities that it writes, but takes only plain UTF-8.
        config, unused = config_class.from_dict(
            with_special_floats(config_class, values), return_unused_kwargs=True, **overrides
        )
    except Exception as error:
        raise AutoparError(f"{file} with {overrides} is not a valid config ({error}). Correct it.") from error
    if unknown := sorted(unused.keys() & overrides.keys() - set(_KERNELS)):
        raise AutoparError(
            f"{', '.join(unknown)}: neither a keyword of from_pretrained nor a field of {config_class.__name__}. For "
            "a revision or another download option, call huggingface_hub.snapshot_download and pass its folder."
        )
    _refuse_hub_kernels(config)
    return config


def _refuse_hub_kernels(config: Any) -> None:
    for field in _KERNELS:
        if "/" in str(kernel := kernel_of(config, field)):
            raise AutoparError(f"{field}={kernel!r} would run code from the hub. Pass {field}='eager'.")
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            _refuse_hub_kernels(part)


def _dtype(wanted: Any, config: Any, folder: Path) -> torch.dtype:
    if wanted is None or wanted == "auto":
        stored = (each.dtype for each in catalogue(folder).values() if each.dtype.is_floating_point)
        wanted = config.dtype or next(stored, torch.float32)
    dtype = getattr(torch, wanted, None) if isinstance(wanted, str) else wanted
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise AutoparError(f"dtype={wanted!r} is not a floating-point type. Give one such as torch.float32.")
    return dtype


def _build(config: Any, generation_config: Any, model_class: Any) -> nn.Module:
    transformers = _transformers()
    chosen = model_class or usual_model_class(transformers, config)
    is_model = isinstance(chosen, type) and issubclass(chosen, transformers.PreTrainedModel)
    if not is_model and not (isinstance(chosen, type) and hasattr(chosen, "from_config")):
        raise AutoparError(f"model_class={chosen!r} is not valid. Give a class such as AutoModelForCausalLM.")

    def construct() -> Any:
        if is_model:
            return from_config(chosen, config)
        return chosen.from_config(config, dtype=config.dtype, trust_remote_code=False)

    try:
        # The meta device skips the initialisers, but only for the library's own classes is it known what they give.
        with deferred() if is_model and not is_stock_transformers(chosen) else on_meta():
            model = construct()
        if not is_model and not is_stock_transformers(type(model)):  # The user has registered it with the auto class.
            with deferred():
                model = construct()
    except Exception as error:
        raise AutoparError(
            f"{chosen.__name__} cannot be built from the config of {config.name_or_path}. Check model_class and the "
            f"overrides. {type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        ) from error
    for pattern, dtype in dtype_exceptions(model, config.dtype).items():
        for name, tensor in model.state_dict(keep_vars=True).items():
            if tensor.is_floating_point() and re.search(pattern.replace("*", ".*"), name):
                tensor.data = tensor.data.to(dtype)
    if model.can_generate():
        model.generation_config = generation_config
    return model


def _untie(model: Any, name: str) -> None:
    path, _, key = name.rpartition(".")
    tied = model.get_parameter(name)
    setattr(model.get_submodule(path), key, nn.Parameter(torch.empty_like(tied), tied.requires_grad))
    model.all_tied_weights_keys.pop(name, None)
