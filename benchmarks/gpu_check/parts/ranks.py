"""Every kind of parallelism over NCCL against the reference. With too few GPUs, the ranks share them."""

from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from autopar.passes import context_parallel
from autopar.passes.context_parallel.methods import BY_HEADS, GATHERED
from autopar.strategy import SCHEDULES
from benchmarks.gpu_check import models
from benchmarks.gpu_check.checks import Check, Figures, Run, require
from benchmarks.gpu_check.comparison import (
    FP32_TOLERANCE,
    errors,
    judge,
    matches_reference,
    require_equal_on_all_ranks,
)
from benchmarks.gpu_check.machine import Machine
from benchmarks.gpu_check.parts.device import waits_at_most
from benchmarks.gpu_check.parts.precision import skips_a_step_that_overflows
from benchmarks.gpu_check.training import Trial, fused_adamw, muon, with_autopar

BF16, FP16 = {"precision": "bf16"}, {"precision": "fp16"}
# Small buckets, so that even a small model has several collectives in flight.
STAGES = [{"zero": zero, "bucket_mb": 0.25} for zero in range(4)]
WHOLE, EVEN = {"partition": "construction"}, {"partition": "even"}
TP, SEQUENCE = {"tp": 2, "sequence_parallel": False}, {"tp": 2, "sequence_parallel": True}
PP = {"pp": 2, "micro_batches": 4}
MUON_TOLERANCE = 0.03
"""Torch's Muon orthogonalises in bf16, so a last bit of a gradient can move the update by a few roundings of that."""


def all_reduce_works(device: torch.device) -> Figures:
    """Without autopar, so that a failure here is the machine's."""
    total = torch.ones((), device=device)
    dist.all_reduce(total)
    figures = {"ranks": int(total)}
    require(int(total) == dist.get_world_size(), "The sum is wrong.", figures)
    return figures


def recompute_repeats_dropout(device: torch.device) -> Figures:
    """Split masks are not a single process's, so the reference is the same strategy without recompute."""
    trial = Trial(SEQUENCE | {"recompute": "none"}, dropout=0.3)
    kept, _ = with_autopar(trial, device)
    repeated, _ = with_autopar(replace(trial, strategy=SEQUENCE | {"recompute": "full"}), device)
    require_equal_on_all_ranks(repeated)
    found = errors(repeated, kept)
    return judge(found, dict.fromkeys(found, FP32_TOLERANCE))


def has_no_host_wait(strategy: dict[str, Any]) -> Run:
    return partial(waits_at_most, 0, Trial(strategy, models.BiasedDecoder, models.tokens_only))


def matching(*arguments: Any, **fields: Any) -> Run:
    return partial(matches_reference, Trial(*arguments, **fields))


def on_ranks(machine: Machine, ranks: int, runs: dict[str, Run]) -> list[Check]:
    """All of them in the best way to launch the ranks, and the first one in any other way too."""
    found = []
    for position, (way, launch) in enumerate(machine.launches(ranks).items()):
        found.append(Check(f"{ranks} ranks connect: {way}", all_reduce_works, launch, 45, is_prerequisite=True))
        if position == 0:
            found += [Check(name, run, launch) for name, run in runs.items()]
        else:
            name, run = next(iter(runs.items()))
            found.append(Check(f"{name}: {way}", run, launch))
    return found


def zero_checks(machine: Machine) -> list[Check]:
    two = {f"stage {zero}, even": matching(STAGES[zero] | EVEN) for zero in (3, 2, 1)}
    two |= {f"stage {zero}, whole tensors": matching(STAGES[zero] | WHOLE) for zero in (3, 2, 1, 0)}
    two |= {
        "a CPU model finds the group's device": matching(STAGES[2], start="unnamed", has_host_inputs=True),
        "stage 3, a deferred model": matching(STAGES[3], start="deferred"),
        "stage 2, bf16, fused AdamW": matching(STAGES[2] | BF16, optimizer=fused_adamw),
        "stage 3, fp16, recompute": matching(STAGES[3] | FP16 | {"recompute": "full"}),
        "stage 2, one rank overflows": partial(skips_a_step_that_overflows, Trial(STAGES[2] | FP16)),
        "stage 3, offload": matching(STAGES[3] | {"offload": "cpu"}, start="argument"),
        "stage 3, no host wait": has_no_host_wait(STAGES[3]),
        "resuming stage 3 as stage 1": matching(STAGES[3] | EVEN, optimizer=fused_adamw, resumed_as=STAGES[1] | WHOLE),
    }
    return on_ranks(machine, 2, two)


def tp_checks(machine: Machine) -> list[Check]:
    two = {
        "sequence parallel, padded": matching(SEQUENCE, inputs=models.padded),
        "Llama": matching(TP),
        "traces in different orders": matching(TP, models.EitherOrder, models.tokens_only),
        "bias per head": matching(TP, models.BiasedDecoder, models.tokens_only),
        "bf16, a loss near zero": matching(TP | BF16, models.Confident, models.tokens_only),
        "sequence parallel, bf16, flash": matching(SEQUENCE | BF16, kernel="FLASH_ATTENTION"),
        "sequence parallel, dropout, recompute": recompute_repeats_dropout,
        "sequence parallel, no host wait": has_no_host_wait(SEQUENCE),
        "Muon": partial(matches_reference, Trial(TP, optimizer=muon), tolerance=MUON_TOLERANCE),
        "T5": matching(TP, models.t5, models.source_and_target),
    }
    return on_ranks(machine, 2, two)


def pp_checks(machine: Machine) -> list[Check]:
    two = {name: matching(PP | {"schedule": name}, inputs=models.padded) for name in SCHEDULES}
    two |= {"resuming tp as pp": matching(TP, resumed_as=PP), "T5": matching(PP, models.t5, models.source_and_target)}
    return on_ranks(machine, 2, two)


def ep_checks(machine: Machine) -> list[Check]:
    two = {
        "Mixtral, padded": matching({"ep": 2}, models.mixtral, models.padded),
        "stage 3, recompute": matching(STAGES[3] | {"ep": 2, "recompute": "full"}, models.mixtral),
        "bf16": matching({"ep": 2} | BF16, models.mixtral),
        "resuming without ep": matching({"ep": 2}, models.mixtral, optimizer=fused_adamw, resumed_as=STAGES[2]),
    }
    return on_ranks(machine, 2, two)


def with_method(method: str, trial: Trial, device: torch.device) -> Figures:
    with mock.patch.object(context_parallel, "choose_method", lambda *_: method):
        return matches_reference(trial, device)


def cp_checks(machine: Machine) -> list[Check]:
    trials = {
        "causal, bf16": Trial({"cp": 2} | BF16, lengths=(137, 140, 121)),
        "padded": Trial({"cp": 2}, inputs=models.padded),
        "T5": Trial({"cp": 2}, models.t5, models.source_and_target),
    }
    cases = product((BY_HEADS, GATHERED), trials)
    return on_ranks(machine, 2, {f"{how}: {name}": partial(with_method, how, trials[name]) for how, name in cases})


def mesh_checks(machine: Machine) -> list[Check]:
    four = {
        "dp and tp": matching(STAGES[2] | SEQUENCE),
        "dp and pp": matching(STAGES[1] | PP),
        "ep and cp": matching(STAGES[3] | {"ep": 2, "cp": 2}, models.mixtral),
        "tp and pp": matching(SEQUENCE | PP),
        "stage 3 in groups of two": matching(STAGES[3] | {"shard_size": 2}),
    }
    return on_ranks(machine, 4, four)
