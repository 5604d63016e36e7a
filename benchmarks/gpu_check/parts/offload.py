"""Offload against the reference: at full speed, and then under torch's detector of races between streams."""

from functools import partial

import torch
from torch.cuda._sanitizer import cuda_sanitizer

from benchmarks.gpu_check.checks import Check, Figures, Launch, require
from benchmarks.gpu_check.comparison import against_reference, matches_reference
from benchmarks.gpu_check.machine import Machine
from benchmarks.gpu_check.training import Trial, fused_adamw

offloaded = partial(Trial, start="argument")
TRIALS = {
    "host memory": offloaded({"offload": "cpu"}),
    "host memory, bf16, fused AdamW": offloaded({"offload": "cpu", "precision": "bf16"}, optimizer=fused_adamw),
    "host memory, fp16": offloaded({"offload": "cpu", "precision": "fp16"}),
    "host memory, recompute, micro-batches": offloaded({"offload": "cpu", "recompute": "full", "micro_batches": 2}),
    "host memory, one module resident": offloaded({"offload": "cpu", "overrides": {"lm_head": {"offload": None}}}),
    "host memory, resumed": offloaded({"offload": "cpu"}, resumed_as={"offload": "cpu"}),
    "disk": offloaded({"offload": "disk"}),
}


def has_no_race(trial: Trial, device: torch.device) -> Figures:
    """The sanitizer raises at the first op that races."""
    require(cuda_sanitizer.enabled or device.type != "cuda", "The sanitizer is off.", {})
    return matches_reference(trial, device)


def checks(machine: Machine) -> list[Check]:
    # The sanitizer asks for the current CUDA stream at every op, so it cannot run in the CPU form.
    sanitized = Launch(environment={"TORCH_CUDA_SANITIZER": "1"} if machine.gpus else {})
    found = [against_reference(name, trial) for name, trial in TRIALS.items()]
    for name in list(TRIALS)[:4]:
        found.append(Check(f"sanitizer: {name}", partial(has_no_race, TRIALS[name]), sanitized))
    return found
