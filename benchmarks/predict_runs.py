"""Predict the step time, memory and outcome of published training runs: predict_runs.py IN.csv OUT.csv

The planner's estimator prices each row with the planner's constants. What a row's software runs, and keeps in memory,
follows from the input columns.
"""

import argparse
import csv
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from published.emulation import ExecutionProfile
from published.model import Shape, attention_cores, equal_layers, estimator_of, every_second_product, whole_blocks

from autopar.cost_models.constants import FITTED, Constants
from autopar.cost_models.hardware import GIB, Cluster, with_constants
from autopar.errors import AutoparError, StrategyError
from autopar.formats.cluster import NETWORK_SHARE
from autopar.planner.estimator import Estimate
from autopar.planner.stacks import KEPT
from autopar.strategy import Strategy

_FIRST_FLASH_SPEED = 0.55
"""Of the first flash attention kernels, beside FlashAttention-2, whose paper reports 1.7 to 3 times their speed."""
_CHOICES = {"arch": ("gpt", "mpt", "llama"), "recompute": ("none", "selective", "full"), "dtype": ("bf16", "fp16")}
_BLANKS = {"inter_node_gbps": "0", "virtual_stages": "1", "gpus_per_node": "8", "torch_compile": "false"}


@dataclass(frozen=True)
class Run:
    """The only columns that a prediction sees."""

    arch: str
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    ffn_hidden: int
    vocab: int
    seq_len: int
    gpu: str
    gpus_per_node: int
    inter_node_gbps: float
    dp: int
    tp: int
    pp: int
    virtual_stages: int
    zero_stage: int
    sequence_parallel: bool
    recompute: str
    flash_attention: bool
    torch_compile: bool
    dtype: str
    micro_batch: int
    global_batch: int

    @staticmethod
    def parse(row: Mapping[str, str]) -> "Run":
        values: dict[str, Any] = {}
        readers: dict[Any, Any] = {bool: "true".__eq__, int: lambda text: int(float(text)), float: float, str: str}
        for each in fields(Run):
            text = (row.get(each.name) or _BLANKS.get(each.name, "")).strip().lower()
            choices = ("true", "false") if each.type is bool else _CHOICES.get(each.name)
            if choices and text not in choices:
                raise StrategyError(f"{each.name}={text!r} is not valid. Use one of {', '.join(choices)}.")
            least = 1 if each.type is int and each.name != "zero_stage" else 0
            if each.type in (int, float) and not (re.fullmatch(r"\d+(\.\d*)?", text) and float(text) >= least):
                raise StrategyError(f"{each.name}={text!r} is not valid. Use a number, {least} or more.")
            values[each.name] = readers[each.type](text)
        return Run(**values)

    @property
    def is_fsdp(self) -> bool:
        """Stages 0 and 1 are taken to be Megatron's, and stages 2 and 3 FSDP's."""
        return self.zero_stage >= 2

    @property
    def is_deepspeed(self) -> bool:
        """Before flash attention, a sharded optimizer in bf16 was DeepSpeed's."""
        return self.zero_stage == 1 and self.dtype == "bf16" and not self.flash_attention

    @property
    def rounds(self) -> int:
        return max(1, round(self.global_batch / (self.dp * self.micro_batch)))


def cluster_of(run: Run, constants: Constants = FITTED) -> Cluster:
    """A preset, with what a cluster file would state. MPT's runs used the first flash attention kernels."""
    match = re.fullmatch(r"(v100|a100|h100|h200|b200)(?:-sxm\d?)?(?:-(\d+)gb)?(?:-sxm\d?)?(-hbm2e)?", run.gpu)
    if not match:
        raise StrategyError(f"Unknown GPU {run.gpu!r}. Use v100, a100, h100, h200 or b200, as in a100 or a100-40gb.")
    cluster = Cluster.load("a100-40gb" if match.group(1, 2) == ("a100", "40") else match[1])
    device, network = cluster.device, cluster.between_nodes
    if match[2] and not device.name.endswith(f"-{match[2]}gb"):
        device = replace(device, memory_bytes=int(match[2]) * GIB)
    if match[1] == "h100" and (match[3] or match[2] == "94"):
        device = replace(device, memory_bytes_per_second=device.memory_bytes_per_second * 2400 / 3350)
    if match[1] == "h100" and match[3]:
        # This part is capped at 500 of 700 W, and power grows with about the cube of the clock.
        clock = (500 / 700) ** (1 / 3)
        device = replace(device, flops_16=device.flops_16 * clock, peak_flops_16=device.peak_flops_16 * clock)
    # Where the source is silent, each GPU has a network card, as in the preset.
    rate = NETWORK_SHARE * run.inter_node_gbps * 1e9 / 8 or network.bytes_per_second * run.gpus_per_node / 8
    device = with_constants(replace(cluster, device=device), constants).device
    if run.arch == "mpt":
        device = replace(device, attention_efficiency=device.attention_efficiency * _FIRST_FLASH_SPEED)
    devices, network = run.dp * run.tp * run.pp, replace(network, bytes_per_second=rate)
    return replace(cluster, device=device, devices=devices, devices_per_node=run.gpus_per_node, between_nodes=network)


def shape_of(run: Run) -> Shape:
    plain = run.is_fsdp and run.arch == "llama" and not run.torch_compile
    vocab = run.vocab + -run.vocab % np.lcm(64, run.tp).item()
    kv_heads = max(run.kv_heads, run.tp)
    # Only Megatron repeats all of a block, and one that ends in dropout has nothing to leave out.
    reentrant = run.recompute == "full" and run.arch != "gpt" and not run.is_fsdp
    fused_qkv = run.heads % kv_heads == 0 and not (run.is_fsdp and run.arch == "llama")
    sizes = (run.hidden, run.heads, kv_heads, run.ffn_hidden, vocab)
    return Shape(run.arch, *sizes, run.flash_attention, plain, reentrant, fused_qkv)


def profile_of(run: Run) -> ExecutionProfile:
    selective = every_second_product if run.is_fsdp and run.flash_attention else attention_cores
    if run.is_fsdp:
        # 16 bytes a parameter either way. MPT's trainer sums gradients in 16 bits.
        is_wide = run.arch != "mpt"
        optimizer_bytes = 10 if is_wide else 12
    else:
        # In fp16 Megatron sums 16-bit gradients, and copies them to fp32 for the optimizer step.
        is_wide, optimizer_bytes = run.dtype == "bf16", 12
    return ExecutionProfile(
        fuses_pointwise=run.torch_compile,
        gradient_dtype=torch.float32 if is_wide else None,
        optimizer_bytes=optimizer_bytes,
        flat_gradients=not run.is_fsdp,
        recomputed={"none": None, "selective": selective, "full": whole_blocks}[run.recompute],
        cutter=equal_layers,
        scatters_messages=not run.sequence_parallel,
        blocking_messages=True,
        gradient_copies=2 if run.is_deepspeed else 1,
        widens_gradients=not run.is_fsdp and not is_wide,
        has_megatron_kernels=not run.is_fsdp,
        overlaps=not run.is_fsdp and not run.is_deepspeed,
        # Megatron's products read and write the buffer. DeepSpeed widens each gradient and then adds it.
        accumulation_bytes=0 if run.is_fsdp else 18 if run.is_deepspeed else 6 if is_wide else 2,
        adds_separately=run.is_deepspeed,
    )


def estimate_of(run: Run) -> Estimate:
    matrices = 2 + 2 * run.kv_heads / run.heads + (3 if run.arch == "llama" else 2) * run.ffn_hidden / run.hidden
    block_mb = 2 * matrices * run.hidden**2 / run.tp / 2**20
    strategy = Strategy(
        dp=run.dp,
        shard_size=run.dp,
        tp=run.tp,
        pp=run.pp,
        schedule="interleaved" if run.virtual_stages > 1 else "1f1b",
        virtual_stages=run.virtual_stages,
        zero=run.zero_stage,
        partition="even",
        bucket_mb=1.01 * block_mb if run.is_fsdp else 1024,
        sequence_parallel=run.sequence_parallel and run.tp > 1,
        recompute="none",
        micro_batches=run.rounds,
    )
    # A shortened trace stands for no fewer blocks than it has.
    estimator = estimator_of(shape_of(run), max(run.layers, KEPT), run.seq_len, cluster_of(run), profile_of(run))
    return estimator.estimate(strategy, run.rounds * run.micro_batch)


def read_rows(path: Path) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def estimates(rows: list[dict[str, str]]) -> Iterator[tuple[Run, Estimate]]:
    """Every row is checked before the first is traced."""
    line, runs = 0, []
    try:
        for line, row in enumerate(rows, 2):  # noqa: B007
            runs.append(Run.parse(row))
            cluster_of(runs[-1])
        for line, run in enumerate(runs, 2):
            if (done := line - 2) % 20 == 0:
                print(f"{done} of {len(runs)} runs", file=sys.stderr, flush=True)
            yield run, estimate_of(run)
    except AutoparError as error:
        print(f"Line {line}: {error}", file=sys.stderr)
        raise SystemExit(2) from None


def prediction(found: Estimate) -> dict[str, str]:
    """A run is predicted to end well if `plan` would say that it fits."""
    low, high = found.prediction.likely_seconds
    return {
        "predicted_step_seconds": f"{found.step_seconds:.6g}",
        "predicted_memory_gib": f"{found.peak_bytes / GIB:.2f}",
        "predicted_outcome": "ok" if found.fits else "oom",
        "predicted_low_seconds": f"{low:.6g}",
        "predicted_high_seconds": f"{high:.6g}",
        "predicted_device_gib": f"{found.footprint_bytes / GIB:.2f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    if not arguments.runs.is_file() or not (rows := read_rows(arguments.runs)):
        parser.error(f"{arguments.runs} is not a CSV file with runs in it.")
    rows = [row | prediction(found) for row, (_, found) in zip(rows, estimates(rows), strict=True)]
    with arguments.out.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


if __name__ == "__main__":
    main()
