"""Find chunks and values in a checkpoint, reading the indices of as few files as possible."""

import heapq
import json
import math
import zlib
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import torch

from autopar.checkpoint import manifest
from autopar.checkpoint.pieces import Piece
from autopar.checkpoint.values import DTYPES
from autopar.runtime.comm.world import World

Chunk = dict[str, Any]


class Catalogue:
    def __init__(self, folder: Path, world: World) -> None:
        self.folder, self.manifest, self._world = folder, manifest.read(folder), world
        if self.manifest.get("rehearsal") and not world.is_rehearsal:
            raise manifest.damaged(folder / manifest.NAME, "was saved under the fake process group, by one rank only")
        with manifest.interpreting(folder):
            self._indices = _indices_of_version_1(self.manifest) if self.manifest["version"] == 1 else {}
            self._tensors = dict(self.manifest["tensors"])
            self._nearest_file = self._counterpart()

    def _counterpart(self) -> int:
        """The saved rank that had this one's place in the first replica. It wrote most of what this one wants."""
        world, layout = self._world, self.manifest["layout"]
        sizes = {"pp": layout["pp"], "shard": self.manifest.get("shard_size", 1), "tp": layout["tp"]}
        pp, shard, tp = (world.index(axis) * sizes[axis] // world.mesh.size(axis) for axis in ("pp", "shard", "tp"))
        return (pp * layout["dp"] + shard) * layout["tp"] + tp

    def path(self, file: int) -> Path:
        return self.folder / self.manifest["data"] / manifest.data_file(file)

    def open(self, file: int) -> BinaryIO:
        return manifest.open_data(self.path(file), self.manifest["file_bytes"][file])

    def _index(self, file: int) -> dict[str, Any]:
        if file not in self._indices:
            start, checksum = self.manifest["indices"][file]
            with self.open(file) as stream:
                stream.seek(start)
                text = stream.read()
            if zlib.crc32(text) != checksum:
                raise manifest.damaged(self.path(file), "is corrupted: the checksum of its index is wrong")
            self._indices[file] = index = json.loads(text)
            for key, entry in index["tensors"].items():
                self._tensors.setdefault(key, entry | {"files": [file, file + 1, 1]})
        return self._indices[file]

    def describe(self, key: str) -> tuple[tuple[int, ...], torch.dtype]:
        return tuple(self._tensors[key]["shape"]), DTYPES[self._tensors[key]["dtype"]]

    def value(self, section: str, name: str, rank: int) -> Any:
        """The JSON form of what a saved rank had."""
        first = self.manifest[section][name]["value"]
        return self._index(rank)["values"].get(section, {}).get(name, first) if rank else first

    def chunks_for(self, key: str, pieces: Sequence[Piece]) -> list[Chunk]:
        """Those that overlap the pieces. The search ends as soon as they are covered."""
        missing, found = sum(piece.view.numel() for piece in pieces), []
        files = _nearest_first(range(*self._tensors[key]["files"]), self._nearest_file)
        while missing > 0:
            if (file := next(files, None)) is None:
                raise manifest.damaged(self.folder / manifest.NAME, f"lists only a part of {key}")
            for chunk in self._index(file)["tensors"].get(key, {}).get("chunks", ()):
                if shared := sum(_overlap(chunk, piece) for piece in pieces):
                    found.append(chunk)
                    missing -= shared
        return found

    def share_to_check(self) -> Iterator[tuple[int, list[tuple[str, Chunk]]]]:
        """By file, the chunks that start in this rank's equal share of all bytes. Each chunk is in one share."""
        sizes, world = self.manifest["file_bytes"], self._world
        low, high = (sum(sizes) * rank // world.size for rank in (world.rank, world.rank + 1))
        for file, size in enumerate(sizes):
            if max(low, 0) < min(high, size):
                listed = self._index(file)["tensors"].items()
                yield (
                    file,
                    [(key, each) for key, entry in listed for each in entry["chunks"] if low <= each["start"] < high],
                )
            low, high = low - size, high - size


def _nearest_first(files: range, near: int) -> Iterator[int]:
    place = bisect_left(files, near)
    return iter(heapq.merge(files[place:], reversed(files[:place]), key=lambda file: abs(file - near)))


def _overlap(chunk: Chunk, piece: Piece) -> int:
    sides = zip(chunk["offsets"], chunk["sizes"], piece.offsets, piece.view.shape, strict=True)
    return math.prod(max(0, min(a + m, b + n) - max(a, b)) for a, m, b, n in sides)


def _indices_of_version_1(body: dict[str, Any]) -> dict[int, dict[str, Any]]:
    """Its manifest lists all chunks and every rank's values. This gives `body` the present form."""
    indices: dict[int, dict[str, Any]] = {
        file: {"tensors": defaultdict(lambda: {"chunks": []}), "values": defaultdict(dict)}
        for file in range(len(body["file_bytes"]))
    }
    for key, entry in body["tensors"].items():
        files = [chunk["file"] for chunk in entry["chunks"]]
        entry["files"] = [min(files, default=0), max(files, default=-1) + 1, 1]
        for chunk in entry.pop("chunks"):
            indices[chunk["file"]]["tensors"][key]["chunks"].append(chunk)
    dp, tp = body["layout"]["dp"], body["layout"]["tp"]
    for section in manifest.VALUE_SECTIONS:
        for name, entry in body[section].items():
            values, by_rank = entry.pop("values"), entry.pop("by_rank", ())
            entry.update(value=values[0], differs=any(by_rank[: dp * tp : tp]))
            for rank, number in enumerate(by_rank):
                indices[rank]["values"][section][name] = values[number]
    return indices
