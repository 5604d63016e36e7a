"""Save: agree on what there is, let each rank write its own part, and let rank 0 commit."""

from functools import partial
from pathlib import Path
from typing import Any

import torch

from autopar.checkpoint import arguments, folder, markers, sources
from autopar.checkpoint.background import PendingSave, wait_for_saves
from autopar.checkpoint.optimizer_state import describe_optimizer, merge_entries
from autopar.checkpoint.pieces import Part, Piece, written_part
from autopar.checkpoint.randomness import streams
from autopar.checkpoint.rank_values import describe_layout, describe_value, fingerprint, merge_values
from autopar.checkpoint.transfer import write_parts
from autopar.errors import AutoparError, CheckpointError, OutOfStepError
from autopar.runtime.offload_store import release

_ACTIVITY = "in autopar.save"


def save_checkpoint(path: Any, model: Any, optimizer: Any, extra: Any, background: bool) -> PendingSave | None:
    save = _Save(model, bool(background))
    world = save.world
    surveys = world.together(_ACTIVITY, lambda: save.survey(path, optimizer, extra))
    _check_alike(surveys)
    shares = world.together(_ACTIVITY, lambda: save.describe(surveys))
    contents = save.contents(surveys, shares)
    data = save.folder / world.together(_ACTIVITY, lambda: folder.begin(save.folder) if world.rank == 0 else "")[0]
    write = partial(save.write, data)
    try:
        if background:
            world.together(_ACTIVITY, lambda: _announce(data, world.rank))
            return PendingSave(save.folder, lambda: markers.write_and_commit(data, world, write, contents))
        reports = world.together(_ACTIVITY, write)
        world.together(_ACTIVITY, lambda: folder.commit(data, contents, reports) if world.rank == 0 else None)
    except AutoparError as error:
        if world.rank == 0 and not isinstance(error, OutOfStepError):
            folder.abandon(data)
        raise
    return None


def _announce(data: Path, rank: int) -> None:
    with folder.writing(data.parent):
        markers.marker(data, rank, "writing").touch()


def _check_alike(surveys: list[dict[str, Any]]) -> None:
    first = surveys[0]
    for rank, each in enumerate(surveys):
        differs = arguments.difference(map("/".join, each["fingerprints"]), map("/".join, first["fingerprints"]))
        if differs or each["call"] != first["call"]:
            how = differs or f"has {each['call']}, not {first['call']}"
            raise CheckpointError(f"Compared with rank 0's, the save on rank {rank} {how}. Make the same call on all.")


class _Save:
    def __init__(self, model: Any, background: bool) -> None:
        self._model, self._background, self._weights = model, background, arguments.weights_of(model, "save")
        self.world = self._weights.world
        self._parts: dict[str, Part] = {}

    def survey(self, path: Any, optimizer: Any, extra: Any) -> dict[str, Any]:
        wait_for_saves()
        self.folder = arguments.folder_of(path)
        self._optimizers = arguments.optimizers_of(optimizer, self._weights)
        self._values = {("buffers", name): each for name, each in sources.buffers(self._model).items()}
        for name, each in arguments.extra_of(extra).items():
            is_object = sources.is_stateful(each)
            self._values["objects" if is_object else "values", name] = sources.state_of(each) if is_object else each
        self._values |= {("random", name): each.get() for name, each in streams(self.world.device).items()}
        return {
            "call": f"{len(self._optimizers)} optimizers and background={self._background}",
            "fingerprints": {place: fingerprint(each, tensor_key(*place)) for place, each in self._values.items()},
        }

    def describe(self, surveys: list[dict[str, Any]]) -> dict[str, Any]:
        weights, parts = self._weights, self._parts
        weights.flush()
        for index, parameter in enumerate(weights.described):
            parts[tensor_key("parameters", parameter.name)] = written_part(
                weights.owned(index), weights.ownership[index]
            )
        optimizers = [
            describe_optimizer(each, weights, f"optimizer-{number}", parts)
            for number, each in enumerate(self._optimizers)
        ]
        trees = {
            place: describe_value(each, tensor_key(*place), _fingerprints(surveys, place), self.world.rank, parts)
            for place, each in self._values.items()
        }
        for part in parts.values() if self._background else ():
            part.pieces = list(map(_snapshot, part.pieces))
        return {"optimizers": optimizers, "trees": trees}

    def contents(self, surveys: list[dict[str, Any]], shares: list[dict[str, Any]]) -> dict[str, Any]:
        indices, described = sources.parameter_indices(self._model, self._weights), self._weights.described
        contents: dict[str, Any] = {
            "layout": describe_layout(self.world.mesh),
            "parameters": {name: tensor_key("parameters", described[index].name) for name, index in indices.items()},
            "optimizers": [merge_entries(list(each)) for each in zip(*(s["optimizers"] for s in shares), strict=True)],
            **{section: {} for section in ("buffers", "objects", "values", "random")},
        }
        for place in self._values:
            trees = [each["trees"][place] for each in shares]
            contents[place[0]][place[1]] = merge_values(_fingerprints(surveys, place), trees)
        return contents

    def write(self, data: Path) -> dict[str, Any]:
        parts, self._parts = self._parts, {}
        return write_parts(data, self.world.rank, parts)


def tensor_key(section: str, name: str) -> str:
    prefix = {"parameters": "model", "buffers": "model", "random": "random"}.get(section, "extra")
    return f"{prefix}/{name.replace('%', '%25').replace('/', '%2F')}"


def _fingerprints(surveys: list[dict[str, Any]], place: tuple[str, str]) -> list[str]:
    return [each["fingerprints"][place] for each in surveys]


def _snapshot(piece: Piece) -> Piece:
    copy = piece.view.to("cpu", copy=True, memory_format=torch.contiguous_format)
    release(piece.view)
    return Piece(piece.offsets, copy)
