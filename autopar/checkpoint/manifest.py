"""The one file that says what a checkpoint holds. Replacing it is what makes a save take effect."""

import hashlib
import json
import math
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from autopar.errors import AutoparError, CheckpointError

NAME = "autopar-checkpoint.json"
FORMAT = "autopar-checkpoint"
VERSION = 1
DATA_FOLDER = re.compile(r"autopar-data-[0-9a-f]{16}")


class NewerFormat(CheckpointError):
    """A later release wrote the checkpoint."""


def data_file(rank: int) -> str:
    return f"rank-{rank:d}.bin"


def digest(tree: Any) -> str:
    """Independent of how the JSON is laid out, so that a change of line endings does no harm."""
    return hashlib.sha256(json.dumps(tree, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def assemble(data: Path, contents: dict[str, Any], reports: list[dict[str, Any]]) -> bytes:
    """The file's text, from what was saved and each rank's report of where it wrote its chunks."""
    tensors: dict[str, Any] = {}
    for report in reports:
        for key, entry in report["tensors"].items():
            merged = tensors.setdefault(key, entry | {"chunks": []})
            if (merged["shape"], merged["dtype"]) != (entry["shape"], entry["dtype"]):
                raise CheckpointError(f"The ranks disagree on the shape or dtype of {key}. Save the same objects.")
            merged["chunks"] += entry["chunks"]
    for key, entry in tensors.items():
        if not is_covered(entry):
            raise CheckpointError(f"The ranks' parts of {key} do not make one tensor. Save the same objects on all.")
    body = {"format": FORMAT, "version": VERSION, "byte_order": sys.byteorder, "data": data.name}
    body |= {"file_bytes": [each["bytes"] for each in reports], **contents, "tensors": tensors}
    return json.dumps(body | {"sha256": digest(body)}).encode() + b"\n"


def is_covered(entry: dict[str, Any]) -> bool:
    return sum(math.prod(chunk["sizes"]) for chunk in entry["chunks"]) == math.prod(entry["shape"])


def damaged(file: Path, how: str) -> CheckpointError:
    return CheckpointError(f"The checkpoint file {file} {how}. Copy it again, or load an earlier checkpoint.")


@contextmanager
def interpreting(folder: Path) -> Iterator[None]:
    """Explain a manifest that has the right checksum and the wrong structure, and files that cannot be read."""
    try:
        yield
    except AutoparError:
        raise
    except OSError as error:
        raise CheckpointError(f"Cannot read the checkpoint {folder}: {error}. Every rank must read it.") from error
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise damaged(folder / NAME, f"is truncated or corrupted ({type(error).__name__}: {error})") from error


def read(folder: Path) -> dict[str, Any]:
    file = folder / NAME
    with interpreting(folder):
        if not file.is_file():
            why = f"it has no {NAME}" if folder.is_dir() else "it is not a folder"
            raise CheckpointError(
                f"There is no complete checkpoint at {folder}: {why}. Pass a folder that autopar.save has finished "
                "writing, and that every rank sees."
            )
        body = json.loads(file.read_bytes())
        if body["format"] != FORMAT:
            raise damaged(file, f"has the format {body['format']!r}, not {FORMAT!r}")
        if body["version"] > VERSION:
            raise NewerFormat(
                f"The checkpoint {folder} has format version {body['version']}, and this autopar knows versions up "
                f"to {VERSION}. Upgrade autopar."
            )
        if body["sha256"] != digest({key: value for key, value in body.items() if key != "sha256"}):
            raise damaged(file, "is corrupted: its checksum is wrong")
        if not DATA_FOLDER.fullmatch(body["data"]):
            raise damaged(file, f"names {body['data']!r} as its data folder")
        if body["byte_order"] != sys.byteorder:
            raise CheckpointError(f"The checkpoint {folder} is {body['byte_order']}-endian. Load it on such a machine.")
    return body


def check_files(data: Path, file_bytes: list[int]) -> None:
    for rank, expected in enumerate(file_bytes):
        file = data / data_file(rank)
        if not file.is_file():
            raise damaged(file, "is missing")
        if (size := file.stat().st_size) != expected:
            raise damaged(file, f"is {'truncated' if size < expected else 'too long'}: {size} bytes, not {expected}")
