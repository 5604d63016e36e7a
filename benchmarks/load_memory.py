"""Peak resident memory per rank while a model of over 1 GB is initialised, exported and loaded at stage 3.

    python benchmarks/load_memory.py [--ranks 4] [--layers 16]

The figure is Linux's high-water mark, mapped pages included, above the process as it was after the same steps on a
tiny model. Exits with 1 if loading takes a rank above its shard plus twice the largest tensor.
"""

import argparse
import re
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from launch import run_on_ranks

import autopar

STRATEGY = {"zero": 3}
MIB = 2**20


class Row(NamedTuple):
    step: str
    model_bytes: int
    shard_bytes: int
    limit_bytes: int
    peak_bytes: int
    seconds: float


def status_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[0])


def empty_llama(width: int, layers: int) -> torch.nn.Module:
    config = transformers.LlamaConfig(
        vocab_size=16 * width,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=8,
    )
    with autopar.deferred():
        return transformers.LlamaForCausalLM(config)


def measure(step: str, baseline_bytes: int, work: Callable[[], Any]) -> tuple[autopar.ParallelModule, Row]:
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    start = time.perf_counter()
    model = work()
    seconds, peak_bytes = time.perf_counter() - start, status_bytes("VmHWM") - baseline_bytes
    sizes = [each.nbytes for each in model.parameters()]
    shard_bytes = sum(each.shard.local.nbytes for each in model.parameters())
    return model, Row(step, sum(sizes), shard_bytes, shard_bytes + 2 * max(sizes), peak_bytes, seconds)


def exported(model: autopar.ParallelModule, folder: Path) -> autopar.ParallelModule:
    model.save_pretrained(folder, max_shard_size="500MB")
    return model


def create(folder: Path, layers: int) -> list[Row]:
    exported(autopar.compile(empty_llama(16, 1), STRATEGY), folder / "tiny")
    baseline_bytes = status_bytes("VmRSS")
    model, first = measure("initialise", baseline_bytes, lambda: autopar.compile(empty_llama(1024, layers), STRATEGY))
    return [first, measure("export", baseline_bytes, partial(exported, model, folder / "large"))[1]]


def load(folder: Path) -> list[Row]:
    autopar.from_pretrained(folder / "tiny", STRATEGY)
    return [measure("load", status_bytes("VmRSS"), partial(autopar.from_pretrained, folder / "large", STRATEGY))[1]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=4, choices=range(2, 17), metavar="2..16")
    parser.add_argument("--layers", type=int, default=16)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        # Loading gets new processes, which have no freed memory to reuse.
        jobs = (partial(create, Path(folder), options.layers), partial(load, Path(folder)))
        created, loaded = (run_on_ranks(job, ranks=options.ranks, malloc="default") for job in jobs)
    print(f"Llama in float32, {loaded[0][0].model_bytes / MIB:.0f} MiB, on {options.ranks} ranks\n")
    print("| Step | Rank | Shard, MiB | Shard + 2 x largest, MiB | Peak, MiB | Seconds |\n" + "| --- " * 6 + "|")
    for rows in (*zip(*created, strict=True), *zip(*loaded, strict=True)):
        for rank, row in enumerate(rows):
            sizes = " | ".join(f"{each / MIB:.0f}" for each in (row.shard_bytes, row.limit_bytes, row.peak_bytes))
            print(f"| {row.step} | {rank} | {sizes} | {row.seconds:.1f} |")
    sys.exit(any(row.peak_bytes >= row.limit_bytes for (row,) in loaded))


if __name__ == "__main__":
    main()
