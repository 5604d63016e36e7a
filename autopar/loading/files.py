"""Read and write safetensors files one tensor at a time.

Nothing is mapped, since the pages of a mapped file would count as the rank's memory until it is closed.
"""

import json
import math
import os
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from autopar.errors import AutoparError
from autopar.runtime.heap import transient

WEIGHTS = "model.safetensors"
INDEX = f"{WEIGHTS}.index.json"
CONFIG, GENERATION_CONFIG, ADAPTER_CONFIG = "config.json", "generation_config.json", "adapter_config.json"
DIFFUSERS_WEIGHTS = "diffusion_pytorch_model.safetensors"
USUAL_FILES = (WEIGHTS, INDEX, DIFFUSERS_WEIGHTS, f"{DIFFUSERS_WEIGHTS}.index.json")
"""What a loader looks for in a folder."""
_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_SAMPLE_BYTES = 256
NO_PICKLES = "Pickles such as pytorch_model.bin are never read: convert one that you trust to safetensors."


@dataclass(frozen=True)
class Stored:
    """A tensor in a file."""

    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    offset: int

    def outline(self) -> torch.Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta")

    def read(self) -> torch.Tensor:
        return self.read_only([range(math.prod(self.shape))])

    def read_only(self, runs: Sequence[range]) -> torch.Tensor:
        """The tensor with just these runs of its flattened elements set. The pages of the others take no memory."""
        itemsize = self.dtype.itemsize
        data = transient([math.prod(self.shape) * itemsize], torch.uint8)
        try:
            with self.file.open("rb") as file:
                for run in runs:
                    file.seek(self.offset + run.start * itemsize)
                    target = data[run.start * itemsize : run.stop * itemsize]
                    if file.readinto(target.numpy().data) != len(target):
                        raise OSError("it was cut short")
        except OSError as error:
            raise AutoparError(
                f"{self.key} cannot be read from {self.file} ({error}). Load a finished copy."
            ) from error
        return data.view(self.dtype).view(self.shape)


def fingerprint(path: Path) -> tuple[int, ...] | None:
    """Equal on two ranks that see one file. Another machine may well have other weights under the same name."""
    try:
        with path.open("rb") as file:
            status = os.fstat(file.fileno())  # Of the open file, since NFS may answer `stat` from its cache.
            file.seek(max(status.st_size - _SAMPLE_BYTES, 0))
            return status.st_size, status.st_mtime_ns, status.st_ctime_ns, zlib.crc32(file.read())
    except OSError:
        return None


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise AutoparError(f"{file} cannot be read as JSON ({error}). Repair it or fetch it again.") from error
    if not isinstance(content, dict):
        raise AutoparError(f"{file} holds a {type(content).__name__}, not a JSON object. Repair it or fetch it again.")
    return content


def weight_map(index: Path) -> dict[str, str]:
    entries = read_json(index).get("weight_map")
    if not isinstance(entries, dict) or not all(isinstance(each, str) for each in entries.values()):
        raise AutoparError(f'{index} has no "weight_map" from tensor names to files. Give a safetensors index.')
    for file in entries.values():
        if Path(file).is_absolute() or ".." in Path(file).parts:
            raise AutoparError(f"{index} names {file}, outside its folder. Put the shards beside the index.")
    return entries


def catalogue(path: Path) -> dict[str, Stored]:
    """The tensors of a safetensors file, of an index, or of a folder with either."""
    if path.is_dir():
        usual = [path / name for name in USUAL_FILES if (path / name).exists()]
        found = usual[:1] or sorted(path.glob("*.safetensors.index.json")) or sorted(path.glob("*.safetensors"))
        if not found:
            raise AutoparError(f"{path} has no {WEIGHTS} or {INDEX}. {NO_PICKLES}")
        if found[1:] or "-of-" in found[0].name:
            raise AutoparError(f"{path} has {found[0].name} but no {WEIGHTS} or {INDEX}. Name one file or an index.")
        path = found[0]
    if path.suffix != ".json":
        return _header(path)
    entries = weight_map(path)
    headers = {file: _header(path.parent / file) for file in dict.fromkeys(entries.values())}
    for key, file in entries.items():
        if key not in headers[file]:
            raise AutoparError(f"{path} puts {key} in {file}, which lacks it. Fetch the checkpoint again.")
    return {key: headers[file][key] for key, file in entries.items()}


def _header(path: Path) -> dict[str, Stored]:
    try:
        with safe_open(path, "numpy"), path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
    except (OSError, SafetensorError) as error:
        way_out = "Fetch it again." if path.suffix == ".safetensors" else NO_PICKLES
        raise AutoparError(f"{path} is not a whole safetensors file ({error}). {way_out}") from error
    header.pop("__metadata__", None)
    for key, entry in header.items():
        if entry["dtype"] not in _DTYPES:
            raise AutoparError(f"{key} in {path} is quantised as {entry['dtype']}. Load unquantised weights.")
    return {
        key: Stored(path, key, tuple(entry["shape"]), _DTYPES[entry["dtype"]], 8 + length + entry["data_offsets"][0])
        for key, entry in header.items()
    }


class Writer:
    """A checkpoint whose headers are written first, so that its tensors can follow singly and in any order."""

    def __init__(self, file: Path, outlines: Mapping[str, torch.Tensor], shard_bytes: int) -> None:
        shards: list[dict[str, torch.Tensor]] = [{}]
        used_bytes = 0
        for key, outline in outlines.items():
            if outline.dtype not in _CODES:
                raise AutoparError(f"{key} is {outline.dtype}, which is not exported. Save autopar.full_state_dict.")
            if shards[-1] and used_bytes + outline.nbytes > shard_bytes:
                shards.append({})
                used_bytes = 0
            shards[-1][key] = outline
            used_bytes += outline.nbytes
        self._places: dict[str, tuple[Path, int]] = {}
        for number, shard in enumerate(shards, 1):
            self._start(file.with_stem(f"{file.stem}-{number:05}-of-{len(shards):05}") if shards[1:] else file, shard)
        if shards[1:]:
            index = {
                "metadata": {"total_size": sum(each.nbytes for each in outlines.values())},
                "weight_map": {key: path.name for key, (path, _) in self._places.items()},
            }
            file.with_name(f"{file.name}.index.json").write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")

    def _start(self, path: Path, outlines: dict[str, torch.Tensor]) -> None:
        entries: dict[str, Any] = {}
        end = 0
        # The widest types go first, which aligns every tensor for readers that map the file.
        for key, outline in sorted(outlines.items(), key=lambda item: -item[1].dtype.itemsize):
            start, end = end, end + outline.nbytes
            entries[key] = {"dtype": _CODES[outline.dtype], "shape": list(outline.shape), "data_offsets": [start, end]}
        header = json.dumps({"__metadata__": {"format": "pt"}} | entries).encode()
        header += b" " * (-len(header) % 8)
        path.write_bytes(len(header).to_bytes(8, "little") + header)
        self._places |= {key: (path, 8 + len(header) + entry["data_offsets"][0]) for key, entry in entries.items()}

    def write(self, key: str, tensor: torch.Tensor) -> None:
        path, offset = self._places[key]
        if tensor.numel():
            with path.open("r+b") as file:
                file.seek(offset)
                file.write(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
