"""Cluster files. Their keys are a format of their own, which stays as it is when `Device` and `Link` change."""

import json
import math
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from autopar.formats.documents import Entry, read_document, write_document
from autopar.units import size_in_bytes

VERSION = 1
MOST_DEVICES = 2**18
MEMORY_SHARE, PRODUCT_SHARE, LINK_SHARE, NETWORK_SHARE = 0.85, 0.8, 0.77, 0.9
"""Of a data sheet's figures, what a plain copy and the best matrix product reach, and NCCL in and between nodes."""
_FLOPS = {"m": 10**6, "g": 10**9, "t": 10**12, "p": 10**15}
_SECONDS = {"": 1.0, "s": 1.0, "ms": 1e-3, "us": 1e-6, "\N{GREEK SMALL LETTER MU}s": 1e-6, "ns": 1e-9}


def _memory(entry: Entry) -> int:
    """Memory is sold in powers of two: a device of 80GB has 80 GiB."""
    count = size_in_bytes(entry.value, kilo=1024)
    return round(count) if 2**20 <= count <= 2**46 else entry.refuse("a size from 1 MiB to 64 TiB, such as '80 GiB'")


def _host_memory(entry: Entry) -> int:
    return 0 if entry.quantity()[0] == 0 else _memory(entry)


def _bandwidth(entry: Entry) -> float:
    number, unit = entry.quantity()
    rate = math.nan if unit else number
    if match := re.fullmatch(r"([kmgt]?)(i?)(b|bits?|bytes?)(/s|/sec|ps)", unit, re.I):
        prefix, binary, of, per = match.groups()
        if of == "b" and per.startswith("/") and prefix.islower():
            both = (f"'{number:g} {prefix.upper()}{binary}{each}/s'" for each in ("B", "bit"))
            entry.refuse("{} for bytes or {} for bits, since lower case could mean either".format(*both))
        is_bits = of == "b" or of.lower().startswith("bit") or of + per == "BPS"
        rate = size_in_bytes(f"{number}{prefix}{binary}B") / (8 if is_bits else 1)
    return rate if 1e5 <= rate <= 1e15 else entry.refuse("100 kB/s to 1000 TB/s, such as '450 GB/s' or '400 Gbit/s'")


def _flops(entry: Entry) -> float:
    number, unit = entry.quantity()
    match = re.fullmatch(r"([mgtp])flop(?:s|/s|s/s)?", unit.lower() or "tflops")
    rate = number * _FLOPS[match[1]] if match else math.nan
    return rate if 1e6 <= rate <= 1e18 else entry.refuse("TFLOP/s from 1e-6 to 1e6, such as 989")


def _seconds(entry: Entry) -> float:
    number, unit = entry.quantity()
    seconds = number * _SECONDS.get(unit.lower(), math.nan)
    return seconds if 0 <= seconds < 1 else entry.refuse("a time from 0 to under a second, such as '15 us'")


def _efficiency(entry: Entry) -> float:
    number, unit = entry.quantity()
    return number if not unit and 0.001 <= number <= 10 else entry.refuse("a share of tflops, such as 0.7")


def _name(entry: Entry) -> str:
    is_name = isinstance(entry.value, str | int) and re.fullmatch(r"[^\x00-\x1f\x7f-\x9f]{1,100}", entry.word)
    return entry.word if is_name else entry.refuse("a short line of text")


@dataclass(frozen=True)
class _Key:
    field: str
    read: Callable[[Entry], Any]
    write: Callable[[Any], Any]
    reached: float | None = None
    """The share of a data sheet's figure that kernels and NCCL reach, as in the presets."""
    is_optional: bool = False
    """Whether it is left out of a written file where it is 0, which stands for none."""


def _write_bandwidth(rate: float) -> str:
    return f"{rate / 1e9:.6g} GB/s"


def _write_flops(rate: float) -> float:
    return float(f"{rate / 1e12:.6g}")


def _write_share(share: float) -> float:
    return float(f"{share:.6g}")


def _write_seconds(seconds: float) -> str:
    return f"{seconds * 1e6:.6g} us"


_DEVICE_KEYS = {
    "name": _Key("name", _name, str),
    "memory": _Key("memory_bytes", _memory, lambda count: f"{count / 2**30:.6g} GiB"),
    "memory_bandwidth": _Key("memory_bytes_per_second", _bandwidth, _write_bandwidth, MEMORY_SHARE),
    "tflops": _Key("flops_16", _flops, _write_flops, PRODUCT_SHARE),
    "tflops_fp32": _Key("flops_32", _flops, _write_flops, PRODUCT_SHARE),
    "tflops_fp64": _Key("flops_64", _flops, _write_flops, PRODUCT_SHARE),
    "peak_tflops": _Key("peak_flops_16", _flops, _write_flops, is_optional=True),
    "product_efficiency": _Key("product_efficiency", _efficiency, _write_share),
    "attention_efficiency": _Key("attention_efficiency", _efficiency, _write_share),
    "multiprocessors": _Key("multiprocessors", Entry.whole, int, is_optional=True),
    "launch_overhead": _Key("launch_seconds", _seconds, _write_seconds, is_optional=True),
    "op_overhead": _Key("op_seconds", _seconds, _write_seconds),
    "view_overhead": _Key("view_seconds", _seconds, _write_seconds, is_optional=True),
    "packing_bandwidth": _Key("packing_bytes_per_second", _bandwidth, _write_bandwidth, is_optional=True),
    "threads": _Key("threads", Entry.whole, int),
    "host_bandwidth": _Key("host_bytes_per_second", _bandwidth, _write_bandwidth, LINK_SHARE),
    "host_memory": _Key("host_memory_bytes", _host_memory, lambda count: f"{count / 2**30:.6g} GiB"),
    "disk_bandwidth": _Key("disk_bytes_per_second", _bandwidth, _write_bandwidth),
}
_LINK_KEYS = {
    "bandwidth": _Key("bytes_per_second", _bandwidth, _write_bandwidth, LINK_SHARE),
    "latency": _Key("latency_seconds", _seconds, _write_seconds),
    "hop_latency": _Key("hop_seconds", _seconds, _write_seconds),
}
_LINKS = {
    "within_node": _LINK_KEYS,
    "between_nodes": _LINK_KEYS | {"bandwidth": replace(_LINK_KEYS["bandwidth"], reached=NETWORK_SHARE)},
}
_KEYS = ("base", "devices", "devices_per_node", "backend", "measured", *_DEVICE_KEYS, *_LINKS)


@dataclass(frozen=True)
class ClusterFile:
    """What a file states, by the names of the fields of `Cluster`, `Device` and `Link`."""

    base: Entry | None
    settings: dict[str, Any]
    device: dict[str, Any]
    links: dict[str, dict[str, Any]]
    is_measured: bool


def read_cluster(path: str | os.PathLike[str]) -> ClusterFile:
    document = read_document(path, "Cluster file")
    entries = document.versioned_table(_KEYS, VERSION)
    measured = "measured" in entries and entries["measured"].flag()

    def given(table: dict[str, Entry], keys: dict[str, _Key]) -> dict[str, Any]:
        values = {key: key.read(table[name]) for name, key in keys.items() if name in table}
        return {key.field: each * key.reached if key.reached and not measured else each for key, each in values.items()}

    device = given(entries, _DEVICE_KEYS)
    links = {name: given(entries[name].table(keys), keys) if name in entries else {} for name, keys in _LINKS.items()}
    settings: dict[str, Any] = {
        name: entries[name].whole(1, MOST_DEVICES) for name in ("devices", "devices_per_node") if name in entries
    }
    if backend := entries.get("backend"):
        settings["backend"] = backend.word if backend.word in ("nccl", "gloo") else backend.refuse("'nccl' or 'gloo'")
    if "base" in entries:
        _name(entries["base"])
    else:
        devices, per_node = settings.get("devices", 1), settings.setdefault("devices_per_node", 8)
        missing = [name for name in ("devices", "memory", "memory_bandwidth", "tflops") if name not in entries]
        needed = {"within_node": min(devices, per_node) > 1, "between_nodes": devices > per_node}
        missing += [f"{name}.bandwidth" for name in _LINKS if needed[name] and "bytes_per_second" not in links[name]]
        if missing:
            document.fail(f'it lacks {", ".join(missing)}. Add that, or start from a preset with base = "h100-80gb".')
    return ClusterFile(entries.get("base"), settings, device, links, measured)


def cluster_fields(cluster: Any) -> dict[str, Any]:
    """The content of a complete cluster file, to six digits."""

    def written(part: Any, keys: dict[str, _Key]) -> dict[str, Any]:
        values = {name: getattr(part, key.field) for name, key in keys.items()}
        return {name: keys[name].write(each) for name, each in values.items() if each or not keys[name].is_optional}

    return {
        "version": VERSION,
        "devices": cluster.devices,
        "devices_per_node": cluster.devices_per_node,
        "backend": cluster.backend,
        "measured": True,
        **written(cluster.device, _DEVICE_KEYS),
        **{name: written(getattr(cluster, name), _LINK_KEYS) for name in _LINKS},
    }


def cluster_toml(cluster: Any) -> str:
    def lines(table: dict[str, Any]) -> str:
        return "".join(
            f"\n[{name}]\n{lines(value)}" if name in _LINKS else f"{name} = {json.dumps(value, ensure_ascii=False)}\n"
            for name, value in table.items()
        )

    return lines(cluster_fields(cluster))


def write_cluster(path: str | os.PathLike[str], cluster: Any) -> None:
    is_json = Path(path).suffix.lower() == ".json"
    write_document(path, json.dumps(cluster_fields(cluster), indent=2) + "\n" if is_json else cluster_toml(cluster))
