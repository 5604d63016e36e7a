"""Save: agree on what there is, let each rank write its own part, and let rank 0 commit.

What differs from rank to rank, its chunks and its own values, is listed in that rank's file and sent to nobody.
"""

import operator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from autopar.checkpoint import arguments, folder, manifest, markers, sources
from autopar.checkpoint.background import PendingSave, wait_for_saves
from autopar.checkpoint.coverage import Coverage
from autopar.checkpoint.optimizer_state import describe_optimizer, merge_entries
from autopar.checkpoint.pieces import Part, Piece, written_part
from autopar.checkpoint.randomness import streams
from autopar.checkpoint.rank_values import describe_first_value, describe_layout, describe_own_value, fingerprint
from autopar.checkpoint.transfer import write_parts
from autopar.errors import AutoparError, CheckpointError, OutOfStepError
from autopar.runtime.offload.store import release

_ACTIVITY = "in autopar.save"
_Place = tuple[str, str]
"""A section of the manifest, and a name in it."""


def save_checkpoint(path: Any, model: Any, optimizer: Any, extra: Any, background: bool) -> PendingSave | None:
    save = _Save(model, bool(background))
    world = save.world
    survey = world.checked(_ACTIVITY, lambda: save.survey(path, optimizer, extra))
    first = world.share(_ACTIVITY, survey)
    summary = world.reduce(_ACTIVITY, lambda: save.describe(survey, first), _Summary.merged)
    contents = world.checked(_ACTIVITY, lambda: summary and save.contents(summary))
    data = save.folder / world.from_first(_ACTIVITY, lambda: folder.begin(save.folder, world.is_rehearsal))
    write = partial(save.write, data)
    try:
        if background:
            world.checked(_ACTIVITY, lambda: _announce(data, world.rank))
            return PendingSave(save.folder, lambda: markers.write_and_commit(data, world, write, contents))
        records = world.reduce(_ACTIVITY, lambda: {world.rank: write()}, operator.or_)
        world.checked(_ACTIVITY, lambda: folder.commit(data, contents, records) if contents and records else None)
    except AutoparError as error:
        if world.leads and not isinstance(error, OutOfStepError):
            folder.abandon(data)
        raise
    return None


def _announce(data: Path, rank: int) -> None:
    with folder.writing(data.parent):
        markers.marker(data, rank, "writing").touch()


@dataclass(frozen=True)
class _Survey:
    call: str
    fingerprints: dict[_Place, str]

    def require_like(self, first: "_Survey", rank: int) -> None:
        differs = arguments.difference(map("/".join, self.fingerprints), map("/".join, first.fingerprints))
        if differs or self.call != first.call:
            how = differs or f"has {self.call}, not {first.call}"
            raise CheckpointError(f"Compared with rank 0's, the save on rank {rank} {how}. Make the same call on all.")


@dataclass(frozen=True)
class _Summary:
    """What some ranks add to the manifest. That of many is no larger than the model."""

    tensors: dict[str, Coverage]
    optimizers: list[dict[str, Any]]
    differing: frozenset[_Place]
    """The values that differ between data-parallel replicas."""

    def merged(self, other: "_Summary") -> "_Summary":
        both = {key: each.merged(other.tensors[key], key) for key, each in self.tensors.items() if key in other.tensors}
        optimizers = [merge_entries(list(pair)) for pair in zip(self.optimizers, other.optimizers, strict=True)]
        return _Summary(self.tensors | other.tensors | both, optimizers, self.differing | other.differing)


class _Save:
    def __init__(self, model: Any, background: bool) -> None:
        self._model, self._background, self._weights = model, background, arguments.weights_of(model, "save")
        self.world = self._weights.world
        self._parts: dict[str, Part] = {}
        self._first_trees: dict[_Place, Any] = {}
        self._own_trees: dict[str, dict[str, Any]] = {}

    def survey(self, path: Any, optimizer: Any, extra: Any) -> _Survey:
        wait_for_saves()
        self.folder = arguments.folder_of(path)
        self._optimizers = arguments.optimizers_of(optimizer, self._weights)
        self._values = {("buffers", name): each for name, each in sources.buffers(self._model).items()}
        for name, each in arguments.extra_of(extra).items():
            is_object = sources.is_stateful(each)
            self._values["objects" if is_object else "values", name] = sources.state_of(each) if is_object else each
        self._values |= {("random", name): each.get() for name, each in streams(self.world.device).items()}
        return _Survey(
            f"{len(self._optimizers)} optimizers and background={self._background}",
            {place: fingerprint(each, tensor_key(*place)) for place, each in self._values.items()},
        )

    def describe(self, survey: _Survey, first: _Survey) -> _Summary:
        world, weights, parts = self.world, self._weights, self._parts
        survey.require_like(first, world.rank)
        weights.flush()
        for index, parameter in enumerate(weights.described):
            parts[tensor_key("parameters", parameter.name)] = written_part(
                weights.owned(index), weights.ownership[index]
            )
        optimizers = [
            describe_optimizer(each, weights, f"optimizer-{number}", parts)
            for number, each in enumerate(self._optimizers)
        ]
        own = {place: None for place in self._values if survey.fingerprints[place] != first.fingerprints[place]}
        for place, value in self._values.items():
            if place not in own:
                self._first_trees[place] = describe_first_value(value, tensor_key(*place), world.leads, parts)
        tensors = {key: Coverage.of(part, world.rank) for key, part in parts.items()}
        for section, name in own:
            tree = describe_own_value(self._values[section, name], tensor_key(section, name), world.rank, parts)
            self._own_trees.setdefault(section, {})[name] = tree
        if self._background:
            for part in parts.values():
                part.pieces = list(map(_snapshot, part.pieces))
        leads_replica = world.index("pp") == world.index("team") == 0
        return _Summary(tensors, optimizers, frozenset(own if leads_replica else ()))

    def contents(self, summary: _Summary) -> dict[str, Any]:
        world, described = self.world, self._weights.described
        if not world.is_rehearsal:
            for key, each in summary.tensors.items():
                each.require_whole(key)
        indices = sources.parameter_indices(self._model, self._weights)
        contents: dict[str, Any] = {
            "rehearsal": world.is_rehearsal,
            "layout": describe_layout(world.mesh),
            "shard_size": -(-world.mesh.size("shard") // world.mesh.size("cp")),
            "parameters": {name: tensor_key("parameters", described[index].name) for name, index in indices.items()},
            "optimizers": summary.optimizers,
            **{section: {} for section in manifest.VALUE_SECTIONS},
            "tensors": {key: each.entry() for key, each in summary.tensors.items()},
        }
        for (section, name), tree in self._first_trees.items():
            contents[section][name] = {"value": tree, "differs": (section, name) in summary.differing}
        return contents

    def write(self, data: Path) -> manifest.FileRecord:
        parts, self._parts = self._parts, {}
        return write_parts(data, self.world.rank, parts, self._own_trees)


def tensor_key(section: str, name: str) -> str:
    prefix = {"parameters": "model", "buffers": "model", "random": "random"}.get(section, "extra")
    return f"{prefix}/{name.replace('%', '%25').replace('/', '%2F')}"


def _snapshot(piece: Piece) -> Piece:
    copy = piece.view.to("cpu", copy=True, memory_format=torch.contiguous_format)
    release(piece.view)
    return Piece(piece.offsets, copy)
