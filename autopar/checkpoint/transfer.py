"""Move a rank's parts to and from storage with Distributed Checkpoint, which works out the overlaps.

Each rank runs it alone. Its own collectives have neither our timeout nor roll calls, and would share a group with
training.
"""

import io
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import ReadItem, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from autopar.checkpoint import folder, manifest
from autopar.checkpoint.catalogue import Catalogue
from autopar.checkpoint.pieces import Part, Piece, bounded, box, placed_part, whole_part
from autopar.checkpoint.storage import ChunkReader, ChunkWriter, read_chunk
from autopar.runtime.offload.store import release
from autopar.runtime.state.placement import Placement

CHUNK_BYTES = 16 * 2**20
"""A chunk is copied and checked whole, so this bounds the memory that a transfer adds."""


def write_parts(data: Path, rank: int, parts: dict[str, Part], values: dict[str, Any]) -> manifest.FileRecord:
    """Write this rank's file. `values` are the JSON forms of those that differ from rank 0's."""
    writer = ChunkWriter(data, rank, values)
    with folder.writing(data.parent):
        _alone(dcp.save, parts, storage_writer=writer, planner=_SavePlanner())
    return writer.record


class Reads:
    """The tensors that are to be filled from a checkpoint."""

    def __init__(self, reader: Catalogue) -> None:
        self.reader = reader
        self._pieces: dict[str, list[Piece]] = {}

    def into(self, key: str, local: torch.Tensor, placement: Placement | None = None) -> torch.Tensor:
        part = placed_part(local, placement) if placement else whole_part(local)
        self._pieces.setdefault(key, []).extend(part.pieces)
        return local

    def whole(self, key: str) -> torch.Tensor:
        shape, dtype = self.reader.describe(key)
        return self.into(key, torch.empty(shape, dtype=dtype, device="cpu"))

    def run(self) -> None:
        pieces, self._pieces = self._pieces, {}
        with manifest.interpreting(self.reader.folder), torch.no_grad():
            _alone(dcp.load, pieces, storage_reader=ChunkReader(self.reader, pieces), planner=_LoadPlanner())

    def check_share(self, prefixes: tuple[str, ...]) -> None:
        """Check this rank's share of the tensors whose keys start so. Together the ranks read each byte once."""
        with manifest.interpreting(self.reader.folder):
            for file, chunks in self.reader.share_to_check():
                with self.reader.open(file) as stream:
                    for key, chunk in chunks:
                        if key.startswith(prefixes):
                            read_chunk(self.reader, stream, key, chunk)


def _alone(call: Callable[..., Any], state: dict[str, Any], **options: Any) -> None:
    # `catch_warnings` is not safe in the thread of a background save.
    warnings.filterwarnings("ignore", "torch.distributed is disabled, unavailable or uninitialized, assuming")
    try:
        call(state, no_dist=True, **options)
    except dcp.CheckpointException as error:
        raise next(iter(error.failures.values()))[0] from None


def _chunk(piece: Piece) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size(piece.offsets), piece.view.shape)


class _SavePlanner(dcp.SavePlanner):
    def set_up_planner(self, state_dict: Any, storage_meta: Any = None, is_coordinator: bool = False) -> None:
        self._parts: dict[str, Part] = state_dict
        self._pieces = {
            key: [each for piece in part.pieces for each in bounded(piece, CHUNK_BYTES)]
            for key, part in self._parts.items()
        }

    def create_local_plan(self) -> dcp.SavePlan:
        items = [
            WriteItem(
                MetadataIndex(key, piece.offsets, index),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(_chunk(piece), TensorProperties(part.dtype), torch.Size(part.shape)),
            )
            for key, part in self._parts.items()
            for index, piece in enumerate(self._pieces[key])
        ]
        return dcp.SavePlan(items)

    def create_global_plan(self, all_plans: list[dcp.SavePlan]) -> tuple[list[dcp.SavePlan], Metadata]:
        tensors: dict[str, Any] = {
            key: TensorStorageMetadata(
                TensorProperties(part.dtype), torch.Size(part.shape), list(map(_chunk, self._pieces[key]))
            )
            for key, part in self._parts.items()
        }
        return all_plans, Metadata(tensors)

    def finish_plan(self, new_plan: dcp.SavePlan) -> dcp.SavePlan:
        return new_plan

    def resolve_data(self, write_item: WriteItem) -> torch.Tensor:
        assert write_item.index.index is not None
        return self._pieces[write_item.index.fqn][write_item.index.index].view


class _LoadPlanner(dcp.LoadPlanner):
    def set_up_planner(self, state_dict: Any, metadata: Any = None, is_coordinator: bool = False) -> None:
        self._pieces: dict[str, list[Piece]] = state_dict
        self._saved = metadata.state_dict_metadata

    def create_local_plan(self) -> dcp.LoadPlan:
        items = [
            item
            for key, pieces in self._pieces.items()
            for item in create_read_items_for_chunk_list(key, self._saved[key], list(map(_chunk, pieces)))
        ]
        return dcp.LoadPlan(items)

    def create_global_plan(self, global_plan: list[dcp.LoadPlan]) -> list[dcp.LoadPlan]:
        return global_plan

    def finish_plan(self, central_plan: dcp.LoadPlan) -> dcp.LoadPlan:
        return central_plan

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        raise ValueError("The format has no byte items, which are pickles.")

    def resolve_tensor(self, read_item: ReadItem) -> torch.Tensor:
        assert read_item.dest_index.index is not None
        view = self._pieces[read_item.dest_index.fqn][read_item.dest_index.index].view
        return box(view, read_item.dest_offsets, read_item.lengths)

    def commit_tensor(self, read_item: ReadItem, tensor: torch.Tensor) -> None:
        release(tensor)
