"""Distributed Checkpoint's storage for our format: raw chunks with checksums, and no pickle."""

import math
import os
import zlib
from collections import defaultdict
from pathlib import Path
from typing import Any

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
from autopar.checkpoint.pieces import box, raw_bytes
from autopar.checkpoint.values import DTYPES, dtype_name
from autopar.runtime.offload_store import release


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
    """Writes one rank's file. Afterwards `report` says what lies where in it."""

    def __init__(self, data: Path, rank: int) -> None:
        self._file, self._rank = data / manifest.data_file(rank), rank

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        self.report: dict[str, Any] = {}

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
            file.flush()
            os.fsync(file.fileno())
        return _finished(results)

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        tensors: dict[str, Any] = {
            key: {"shape": list(each.size), "dtype": dtype_name(each.properties.dtype), "chunks": []}
            for key, each in metadata.state_dict_metadata.items()
            if isinstance(each, TensorStorageMetadata)
        }
        for result in results[0]:
            tensors[result.index.fqn]["chunks"].append(result.storage_data)
        self.report = {"bytes": sum(each.size_in_bytes for each in results[0]), "tensors": tensors}


class ChunkReader(_OneRank, StorageReader):
    """Reads one chunk at a time and checks it. Into tensors on the meta device, it only checks."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.manifest = folder, manifest.read(folder)
        self._data, self._tensors = folder / self.manifest["data"], {}
        with manifest.interpreting(folder):
            manifest.check_files(self._data, self.manifest["file_bytes"])
            for key, entry in self.manifest["tensors"].items():
                if not manifest.is_covered(entry):
                    raise manifest.damaged(folder / manifest.NAME, f"lists only a part of {key}")
                chunks = [
                    ChunkStorageMetadata(torch.Size(each["offsets"]), torch.Size(each["sizes"]))
                    for each in entry["chunks"]
                ]
                properties = TensorProperties(DTYPES[entry["dtype"]])
                self._tensors[key] = TensorStorageMetadata(properties, torch.Size(entry["shape"]), chunks)

    def describe(self, key: str) -> tuple[tuple[int, ...], torch.dtype]:
        return tuple(self._tensors[key].size), self._tensors[key].properties.dtype

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return Metadata(dict(self._tensors))

    def set_up_storage_reader(self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """The constructor has read and checked the manifest."""

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        by_chunk = defaultdict(list)
        for item in plan.items:
            by_chunk[item.storage_index.fqn, item.storage_index.index].append(item)
        for (key, index), items in by_chunk.items():
            chunk = self._read(key, self.manifest["tensors"][key]["chunks"][index])
            for item in items:
                target = planner.resolve_tensor(item).detach()
                if not target.is_meta:
                    target.copy_(box(chunk, item.storage_offsets, item.lengths))
                    planner.commit_tensor(item, target)
        return _finished(None)

    def _read(self, key: str, record: dict[str, Any]) -> torch.Tensor:
        path, (_, dtype) = self._data / manifest.data_file(record["file"]), self.describe(key)
        size = math.prod(record["sizes"]) * dtype.itemsize
        if not 0 <= record["start"] <= self.manifest["file_bytes"][record["file"]] - size:
            raise manifest.damaged(self.folder / manifest.NAME, f"places {key} outside its file")
        data = torch.empty(size, dtype=torch.uint8, device="cpu")
        with path.open("rb") as file:
            file.seek(record["start"])
            if file.readinto(data.numpy()) != size or zlib.crc32(data.numpy()) != record["crc32"]:
                raise manifest.damaged(path, f"is corrupted: the checksum of {key} is wrong")
        return data.view(dtype).view(record["sizes"])


def _finished(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future
