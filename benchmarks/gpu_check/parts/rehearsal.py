"""One rank of a large plan against its prediction. Under torch's fake process group, collectives return at once."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import LlamaForCausalLM

import autopar
from autopar.cost_models.hardware import this_host
from benchmarks.gpu_check import models
from benchmarks.gpu_check.checks import Check, Figures, require
from benchmarks.gpu_check.machine import Machine
from benchmarks.gpu_check.measuring import peak_bytes, seconds_per_call

RANKS, RANKS_PER_NODE = 64, 8
MEMORY_TOLERANCE = 0.1
TIME_FACTOR = 1.5
LLAMA_8B = {"layers": 32, "width": 4096, "mlp": 14336, "heads": 32, "key_heads": 8, "vocabulary": 128256}
TOY = {"layers": 2, "width": 64, "mlp": 192, "heads": 8, "key_heads": 8, "vocabulary": 512}


def is_as_predicted(fields: dict[str, Any], rows: int, device: torch.device) -> Figures:
    on_gpu = device.type == "cuda"
    config = models.llama_config(**(LLAMA_8B if on_gpu else TOY))
    batch = models.full_mask(torch.randint(config.vocab_size, (rows, 2048 if on_gpu else 64)))
    cluster = this_host(device, RANKS, RANKS_PER_NODE)
    with torch.device("meta"):
        shell = LlamaForCausalLM(config)
    strategy = fields | {"optimizer": "adamw", "precision": "bf16", "partition": "even"}
    plan = autopar.estimate(shell, strategy, batch, cluster=cluster)
    batch = models.moved(batch, device)

    def step(state: tuple[autopar.ParallelModule, torch.optim.Optimizer]) -> None:
        model, optimizer = state
        # The prediction assumes that the output is held until the step ends.
        output = model(**batch)
        output.loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    def build() -> tuple[autopar.ParallelModule, torch.optim.Optimizer]:
        # A GPU draws the initial weights in a moment, and the host would take minutes.
        with device:
            whole = LlamaForCausalLM(config)
        model = autopar.compile(whole, plan, example_inputs=batch, cluster=cluster)
        state = model, torch.optim.AdamW(model.parameters())
        step(state)
        return state

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=RANKS)
    try:
        state, measured_bytes = peak_bytes(build, step, device)
        seconds = seconds_per_call(partial(step, state), device, 5)
    finally:
        dist.destroy_process_group()
    # The other ranks are fake, so nothing is waited for.
    predicted_seconds = sum(plan._estimate.prediction.parts[each] for each in ("compute", "optimizer", "host"))
    figures = {
        "predicted GiB": plan.peak_bytes / 2**30,
        "measured GiB": measured_bytes / 2**30,
        "predicted seconds": predicted_seconds,
        "measured seconds": seconds,
    }
    memory_ratio, time_ratio = measured_bytes / plan.peak_bytes, seconds / predicted_seconds
    require(abs(memory_ratio - 1) <= MEMORY_TOLERANCE, f"The peak is {memory_ratio:.2f} of the prediction.", figures)
    if on_gpu:  # A toy's time on a CPU is all Python's.
        is_close = 1 / TIME_FACTOR <= time_ratio <= TIME_FACTOR
        require(is_close, f"The step takes {time_ratio:.2f} of the predicted time.", figures)
    return figures


def checks(machine: Machine) -> list[Check]:
    plans = {
        "stage 3, selective recompute": ({"zero": 3, "recompute": "selective"}, 2),
        "tp=8, stage 1": ({"zero": 1, "tp": 8, "sequence_parallel": True, "recompute": "none"}, 8),
    }
    return [Check(name, partial(is_as_predicted, *plan), limit_seconds=220) for name, plan in plans.items()]
