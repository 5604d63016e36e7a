"""Distributed Checkpoint's storage for our format: raw chunks with checksums, and no pickle."""

import json
import math
import os
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadPlan, LoadPlanner, SavePlan, SavePlanner
from torch.distributed.checkpoint.storage import StorageReader, StorageWriter, WriteResult
from torch.futures import Future

from autopar.checkpoint import manifest
from autopar.checkpoint.catalogue import Catalogue, Chunk
from autopar.checkpoint.pieces import Piece, box, raw_bytes
from autopar.checkpoint.values import dtype_name
from autopar.runtime.offload.store import release


class _OneRank:
    """Each rank has storage of its own, at a fixed place, so there is nothing to set up or to agree on."""

    def reset(self, checkpoint_id: Any = None) -> None:
        if checkpoint_id is not None:
            raise ValueError("This storage has its path already.")

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        return plans


class ChunkWriter(_OneRank, StorageWriter):
    """Writes one rank's file: its chunks, and then their index with the rank's own `values`."""

    record: manifest.FileRecord

    def __init__(self, data: Path, rank: int, values: dict[str, Any]) -> None:
        self._file, self._rank, self._values = data / manifest.data_file(rank), rank, values

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """The constructor was given all that it needs."""

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        results = []
        with self._file.open("wb") as file:
            for item in plan.items:
                view = planner.resolve_data(item)
                assert isinstance(view, torch.Tensor) and item.tensor_data
                data, chunk = raw_bytes(view), item.tensor_data.chunk
                record = {"offsets": list(chunk.offsets), "sizes": list(chunk.sizes), "file": self._rank}
                record |= {"start": file.tell(), "crc32": zlib.crc32(data)}
                results.append(WriteResult(item.index, file.write(data), record))
                release(view)
        return _finished(results)

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        tensors: dict[str, Any] = {
            key: {"shape": list(each.size), "dtype": dtype_name(each.properties.dtype), "chunks": []}
            for key, each in metadata.state_dict_metadata.items()
            if isinstance(each, TensorStorageMetadata) and (each.chunks or not each.size.numel())
        }
        for result in results[0]:
            tensors[result.index.fqn]["chunks"].append(result.storage_data)
        index = json.dumps({"tensors": tensors, "values": self._values}).encode()
        with self._file.open("ab") as file:
            start = file.tell()
            file.write(index)
            file.flush()
            os.fsync(file.fileno())
        self.record = manifest.FileRecord(start + len(index), start, zlib.crc32(index))


class ChunkReader(_OneRank, StorageReader):
    """Reads the chunks that overlap `pieces`, one at a time, and checks them. A piece on the meta device reads none."""

    def __init__(self, catalogue: Catalogue, pieces: Mapping[str, Sequence[Piece]]) -> None:
        self._catalogue = catalogue
        self._chunks = {key: catalogue.chunks_for(key, each) for key, each in pieces.items()}

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        tensors: dict[str, Any] = {}
        for key, chunks in self._chunks.items():
            shape, dtype = self._catalogue.describe(key)
            boxes = [ChunkStorageMetadata(torch.Size(each["offsets"]), torch.Size(each["sizes"])) for each in chunks]
            tensors[key] = TensorStorageMetadata(TensorProperties(dtype), torch.Size(shape), boxes)
        return Metadata(tensors)

    def set_up_storage_reader(self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """The constructor has found the chunks."""

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        by_file: dict[int, dict[Any, list[Any]]] = defaultdict(lambda: defaultdict(list))
        for item in plan.items:
            key, number = item.storage_index.fqn, item.storage_index.index
            assert number is not None
            by_file[self._chunks[key][number]["file"]][key, number].append(item)
        for file, by_chunk in by_file.items():
            with self._catalogue.open(file) as stream:
                for (key, number), items in by_chunk.items():
                    targets = [(item, planner.resolve_tensor(item).detach()) for item in items]
                    if targets := [(item, target) for item, target in targets if not target.is_meta]:
                        chunk = read_chunk(self._catalogue, stream, key, self._chunks[key][number])
                    for item, target in targets:
                        target.copy_(box(chunk, item.storage_offsets, item.lengths))
                        planner.commit_tensor(item, target)
        return _finished(None)


def read_chunk(catalogue: Catalogue, stream: BinaryIO, key: str, chunk: Chunk) -> torch.Tensor:
    _, dtype = catalogue.describe(key)
    size = math.prod(chunk["sizes"]) * dtype.itemsize
    if not 0 <= chunk["start"] <= catalogue.manifest["file_bytes"][chunk["file"]] - size:
        raise manifest.damaged(catalogue.folder / manifest.NAME, f"places {key} outside its file")
    data = torch.empty(size, dtype=torch.uint8, device="cpu")
    stream.seek(chunk["start"])
    if stream.readinto(data.numpy()) != size or zlib.crc32(data.numpy()) != chunk["crc32"]:  # type: ignore[attr-defined]
        raise manifest.damaged(catalogue.path(chunk["file"]), f"is corrupted: the checksum of {key} is wrong")
    return data.view(dtype).view(chunk["sizes"])


def _finished(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future
