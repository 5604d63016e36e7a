"""From the MODEL argument of a command to a model and inputs for it."""

import importlib.util
import inspect
import itertools
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import nn

from autopar.cli.images import has_vision_tower, inputs_with_images
from autopar.cli.presets import PRESETS, find_preset
from autopar.errors import AutoparError
from autopar.formats.model_config import read_config, usual_model_class
from autopar.ir.listing import format_bytes
from autopar.planner.workload import WholeSamples
from autopar.torch_private import pytree

_USUAL_LENGTH = 2048
_MOST_MODULES = 2**16
"""Llama 405B has about 1,600."""


def load_model(reference: str, batch_size: int, length: int | None, with_weights: bool = True) -> tuple[nn.Module, Any]:
    """`reference` is `file.py:factory`, a preset, or a transformers config.json, folder or hub name.

    A config gives a model with random weights, or on the meta device unless `with_weights`.
    The sizes are for inputs that have to be made up; without a `length`, it is 2048 or all the model's positions.
    """
    file, colon, factory = reference.rpartition(":")
    if reference.endswith(".py"):
        raise AutoparError(f"Name the function that builds the model, as in {reference}:build.")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        if colon and file.endswith(".py"):
            built = _from_factory(Path(file), factory, with_weights)
        else:
            built = _from_config(reference, length or _USUAL_LENGTH, with_weights)
        model, inputs = built if isinstance(built, tuple) and len(built) == 2 else (built, None)
        if not isinstance(model, nn.Module):
            raise AutoparError(
                f"{reference} gave a {type(model).__name__}. Return a model, or (model, example_inputs)."
            )
        length = length or min(_USUAL_LENGTH, positions_of(model) or _USUAL_LENGTH)
        return model, _make_inputs(model, batch_size, length) if inputs is None else inputs


def with_adapters(model: nn.Module, rank: int, dtype: torch.dtype | None) -> nn.Module:
    """As peft makes them, in fp32 on every linear layer but the head. The frozen weights are kept in `dtype`."""
    try:
        import peft
    except ImportError:
        raise AutoparError("--lora takes peft. Install it with `pip install peft`.") from None
    if dtype:
        for parameter in model.parameters():
            parameter.data = parameter.data.to(dtype)
    try:
        with torch.device(next(model.parameters()).device), warnings.catch_warnings(action="ignore"):
            return peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules="all-linear"))
    except (ValueError, StopIteration) as error:
        raise AutoparError(
            f"peft finds no linear layers to adapt in {type(model).__name__}. Leave out --lora, or add the adapters "
            f"in a factory. {_first_line(error)}"
        ) from error


def positions_of(model: nn.Module) -> int | None:
    """The longest sequence that a transformers model with a table of positions takes."""
    if not hasattr(config := getattr(model, "config", None), "get_text_config"):
        return None
    text = config.get_text_config()  # type: ignore[union-attr]
    positions = getattr(text, "max_position_embeddings", None) or 0
    return positions if positions > 0 and not getattr(text, "rope_parameters", None) else None


def at_length(model: nn.Module, inputs: Any, length: int) -> Any:
    """Inputs of the same kind with `length` tokens in each sequence. Their values mean nothing."""
    tensors = [each for each in pytree.tree_leaves(inputs) if isinstance(each, torch.Tensor) and each.ndim > 1]
    # An image has no length to set, and made-up inputs have theirs.
    if isinstance(inputs, WholeSamples) or (tensors and (tensors[0].shape[1] == length or tensors[0].ndim > 3)):
        return inputs
    if not tensors or tensors[0].is_floating_point() or any(each.ndim > 2 for each in tensors):
        raise AutoparError(
            f"The inputs of {type(model).__name__} are not rows of tokens, so --seq-len cannot resize them. "
            f"Leave it out, or have a factory return inputs of the size that you want."
        )
    _check_length(model, length)
    given = tensors[0].shape[1:]
    return pytree.tree_map_only(
        torch.Tensor, lambda each: each.new_zeros(len(each), length) if each.shape[1:] == given else each, inputs
    )


def _check_length(model: nn.Module, length: int) -> None:
    if length > (positions := positions_of(model) or length):
        raise AutoparError(f"The model has {positions} positions, fewer than {length}. Give a shorter length.")


def _from_factory(file: Path, name: str, with_weights: bool) -> Any:
    if not file.is_file():
        raise AutoparError(f"There is no file {file}.")
    # Under a name of its own, the file cannot take the place of a module that is already imported.
    spec = importlib.util.spec_from_file_location(f"autopar_model_{file.stem.replace('.', '_')}", file.resolve())
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(file.resolve().parent))
    try:
        spec.loader.exec_module(module)
        if callable(factory := getattr(module, name, None)):
            if not with_weights:
                # A factory that needs real values, or loads some, fails here and is run again in the ordinary way.
                with suppress(Exception), torch.device("meta"):
                    return factory()
            return factory()
    except Exception as error:
        raise AutoparError(f"{file}:{name} failed: {type(error).__name__}: {error}") from error
    raise AutoparError(f"{file} has no function {name!r}.")


def _from_config(reference: str, length: int, with_weights: bool) -> nn.Module:
    if reference.endswith(".json") and not Path(reference).is_file():
        raise AutoparError(f"There is no file {reference}.")
    try:
        import transformers
    except ImportError:
        raise AutoparError(f"Reading {reference} takes transformers. Install autopar[hf].") from None
    try:
        if not Path(reference).exists() and (preset := find_preset(reference)):
            positions = {"n_positions": max(length, preset["n_positions"])} if "n_positions" in preset else {}
            config = transformers.AutoConfig.for_model(**preset | positions)
        else:
            config = read_config(transformers, reference)
    except AutoparError:
        raise
    except Exception as error:
        raise AutoparError(
            f"{reference} is not file.py:factory, a preset ({', '.join(PRESETS)}) or a config that transformers can "
            f"find. {_first_line(error)}"
        ) from error
    try:
        model_class = usual_model_class(transformers, config)
        with torch.device("meta"), _limited_modules(reference):
            model = model_class(config).float()
        if with_weights:
            _check_room(model, reference)
            with torch.device("cpu"):
                model = model_class(config).float()
    except AutoparError:
        raise
    except Exception as error:
        raise AutoparError(
            f"Transformers cannot build a model from {reference}. Check its values. {_first_line(error)}"
        ) from error
    return model.train()


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


@contextmanager
def _limited_modules(reference: str) -> Iterator[None]:
    """Counts that are within their own limits, or under keys that have none, can still multiply to too much."""
    made = itertools.count(1)

    def count(*_: Any) -> None:
        if next(made) > _MOST_MODULES:
            raise AutoparError(
                f"{reference} describes a model of over {_MOST_MODULES:,} modules. Check its counts of layers and "
                "experts, or build it in a factory and give file.py:factory."
            )

    with nn.modules.module.register_module_module_registration_hook(count):
        yield


def _check_room(model: nn.Module, reference: str) -> None:
    needed = sum(each.nbytes for each in (*model.parameters(), *model.buffers()))
    if needed > (free := psutil.virtual_memory().available):
        raise AutoparError(
            f"The weights of {reference} take {format_bytes(needed)}, and {format_bytes(free)} of memory is free. "
            "Give a config with fewer or narrower layers."
        )


def _make_inputs(model: nn.Module, batch_size: int, length: int) -> Any:
    """Random images or tokens for a transformers model; for another, what its first layer with weights takes."""
    main_input, config = getattr(model, "main_input_name", None), getattr(model, "config", None)
    if config is not None and main_input in ("input_ids", "pixel_values"):
        return _transformers_inputs(model, config, batch_size, length)
    first = next((each for each in model.modules() if list(each.parameters(recurse=False))), None)
    if isinstance(first, nn.Embedding):
        return torch.randint(first.num_embeddings, (batch_size, length))
    if isinstance(first, nn.Linear):
        return torch.randn(batch_size, length, first.in_features, dtype=first.weight.dtype)
    raise AutoparError(
        f"The inputs of {type(model).__name__} cannot be guessed. Use a factory that returns (model, example_inputs)."
    )


def _transformers_inputs(model: nn.Module, config: Any, batch_size: int, length: int) -> dict[str, torch.Tensor]:
    if model.main_input_name == "pixel_values":
        side = getattr(config, "image_size", 224)
        shape = (batch_size, getattr(config, "num_channels", 3), *((side, side) if isinstance(side, int) else side))
        inputs = {"pixel_values": torch.randn(shape, dtype=next(model.parameters()).dtype)}
    else:
        _check_length(model, length)
        inputs = {"input_ids": torch.randint(config.get_text_config().vocab_size, (batch_size, length))}
    on_meta = next(model.parameters()).is_meta
    name, takes = type(model).__name__, inspect.signature(model.forward).parameters
    if name.endswith(("ForSequenceClassification", "ForImageClassification")) and config.num_labels > 1:
        inputs["labels"] = torch.randint(config.num_labels, (batch_size,))
    elif "labels" in takes and "input_ids" in inputs and model.get_output_embeddings() is not None:  # type: ignore[operator]
        inputs["labels"] = inputs["input_ids"].clone()
    if config.is_encoder_decoder and "input_ids" in inputs:
        inputs["decoder_input_ids"] = inputs["input_ids"].roll(1, 1)
    elif (
        "input_ids" in inputs
        and has_vision_tower(model)
        and on_meta
        and (both := inputs_with_images(model, batch_size, length))
    ):
        return both
    return inputs
