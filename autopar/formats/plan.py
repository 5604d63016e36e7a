"""What a plan file says, as the keywords of a `Strategy`. The planner writes these files and `compile` reads them."""

import math
import os
from collections.abc import Collection
from typing import Any

from autopar.formats.documents import Entry, read_document
from autopar.units import size_in_bytes

VERSION = 1
_COUNTS = ("dp", "tp", "pp", "cp", "ep", "shard_size", "micro_batches", "virtual_stages")
_MIB = 2**20


def read_fields(path: str | os.PathLike[str], known: Collection[str], overridable: Collection[str]) -> dict[str, Any]:
    document = read_document(path, "Plan file")
    entries = document.versioned_table(("strategy", "step_seconds", "peak_bytes", "cluster"), VERSION)
    if "strategy" not in entries:
        document.fail('it has no strategy. Add one, as in {"strategy": {"zero": 2}}.')
    for name in ("step_seconds", "peak_bytes"):
        if name in entries and entries[name].value is not None and not 0 <= entries[name].quantity()[0] < math.inf:
            entries[name].refuse("a number, 0 or more, or leave it out")
    fields = _values(entries["strategy"], known)
    if "overrides" in fields:
        fields["overrides"] = {
            pattern: _override(each, overridable) for pattern, each in fields["overrides"].table().items()
        }
    return fields


def _override(table: Entry, known: Collection[str]) -> dict[str, Any]:
    """Here a null `offload` is not the default: it turns offload off for the module."""
    return ({"offload": None} if "offload" in table.table(known) else {}) | _values(table, known)


def _values(table: Entry, known: Collection[str]) -> dict[str, Any]:
    """Null leaves a field at its default. TOML has no null, so the word does too, except that recompute has a none."""
    return {
        name: _value(name, entry)
        for name, entry in table.table(known).items()
        if entry.value is not None and entry.word != "null" and (entry.word != "none" or name == "recompute")
    }


def _value(name: str, entry: Entry) -> Any:
    if name == "overrides":
        return entry
    if name == "skip_padding":
        return entry.flag("")
    if name == "offload_dir":
        return entry.value
    if name in _COUNTS:
        return entry.whole()
    if name == "memory_budget":
        count = size_in_bytes(entry.value)
        expected = "a size from 1 KiB to 1024 TiB, such as '40 GiB'"
        return int(count) if 2**10 <= count <= 2**50 else entry.refuse(expected)
    if entry.word == "auto":
        return "auto"
    if name == "zero":
        return entry.whole(0, 3, ", or 'auto'")
    if name == "sequence_parallel":
        return entry.flag(", or 'auto'")
    if name == "bucket_mb":
        number, unit = entry.quantity()
        expected = f"a size from 0 to {_MIB} MiB, such as 25, or 'auto'"
        mib = size_in_bytes(entry.value) / _MIB if unit else number
        return mib if 0 <= mib <= _MIB else entry.refuse(expected)
    return entry.word if isinstance(entry.value, str) else entry.value
