"""The models and optimizers in a folder of Accelerate's `save_state`: in autopar's parts, or whole as it writes them.

folder/autopar/0/    a checkpoint of the first model and its optimizers, and so on
"""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn

from autopar import checkpoint
from autopar.checkpoint import manifest
from autopar.errors import CheckpointError, listed
from autopar.integrations.prepared import PreparedModule

Share = tuple[PreparedModule, list[torch.optim.Optimizer]]

FOLDER = "autopar"
_FIRST_CALL = "first-call.pt"
# A save of parts removes this file, so beside parts it shows that plain Accelerate has saved since.
_WHOLE_OPTIMIZER = "optimizer.bin"


def shares(models: Sequence[nn.Module], optimizers: Sequence[Any]) -> list[Share] | None:
    """Each compiled model with its optimizers. None if that does not account for all that is to be saved."""
    found = _paired(models, optimizers)
    return found if found and all(model._compiled is not None for model, _ in found) else None


def _paired(models: Sequence[nn.Module], optimizers: Sequence[Any]) -> list[Share] | None:
    found: list[Share] = []
    for model in models:
        if isinstance(model, PreparedModule):
            own = set(model.parameters())
            whole = (each for each in optimizers if all(own.issuperset(group["params"]) for group in each.param_groups))
            found.append((model, [each.optimizer for each in whole]))
        elif model.state_dict():
            return None
    return found if sum(len(each) for _, each in found) == len(optimizers) else None


def save(folder: Path, parts: Sequence[Share]) -> None:
    for number, (model, optimizers) in enumerate(parts):
        checkpoint.save(path := Path(folder, FOLDER, str(number)), model, optimizers)
        if model._engine.world.rank == 0 and model._outline is not None:
            torch.save(model._outline, path / _FIRST_CALL)
    if parts[0][0]._engine.world.rank == 0:
        Path(folder, _WHOLE_OPTIMIZER).unlink(missing_ok=True)


def remove(folder: Path) -> None:
    """Parts from an earlier save would be loaded in place of the whole files."""
    if Path(folder, FOLDER, "0", manifest.NAME).is_file():
        shutil.rmtree(Path(folder, FOLDER))


def load(optimizers: list[Any], options: dict[str, Any], models: list[nn.Module], folder: str) -> None:
    """What is loaded here is removed from its list."""
    if Path(folder, FOLDER, "0").is_dir() and not Path(folder, _WHOLE_OPTIMIZER).exists():
        _load_parts(Path(folder, FOLDER), _paired(models, optimizers))
        optimizers.clear()
    else:
        for number, model in enumerate(models):
            _load_whole(Path(folder), f"_{number}" if number else "", model, options.get("strict", True))
    models.clear()


def _load_parts(folder: Path, parts: list[Share] | None) -> None:
    count = len(list(folder.glob("[0-9]*")))
    if parts is None or len(parts) != count:
        raise CheckpointError(
            f"{folder} holds {count} model(s), each with optimizers of its own. Prepare the same ones before "
            "load_state, and register the same hooks as when it was saved."
        )
    for number, (model, optimizers) in enumerate(parts):
        path = folder / str(number)
        if model._compiled is None and (path / _FIRST_CALL).is_file():
            model._compile_for_outline(torch.load(path / _FIRST_CALL, weights_only=True))
        checkpoint.load(path, model, optimizers)


def _load_whole(folder: Path, suffix: str, model: nn.Module, is_strict: bool) -> None:
    """Safetensors' own loader finds tied weights by their storage, which a sharded tensor lacks."""
    file = folder / f"model{suffix}.safetensors"
    state = load_file(file) if file.is_file() else torch.load(folder / f"pytorch_model{suffix}.bin", map_location="cpu")
    own = model.state_dict(keep_vars=True)
    saved = {id(own[name]): value for name, value in state.items() if name in own}
    tied = {name: saved[id(each)] for name, each in own.items() if name not in state and id(each) in saved}
    if is_strict and (odd := own.keys() ^ (state | tied).keys()):
        raise CheckpointError(
            f"{folder} and the model differ in {listed(sorted(odd))}. Prepare the model that saved it."
        )
    model.load_state_dict(state | tied, strict=False)
