"""bf16 and fp16 on one rank, under the device's own autocast."""

from functools import partial

import torch

import autopar
from benchmarks.gpu_check import models
from benchmarks.gpu_check.checks import Check, Figures, require
from benchmarks.gpu_check.comparison import against_reference, matches_reference
from benchmarks.gpu_check.machine import Machine
from benchmarks.gpu_check.measuring import ops_run
from benchmarks.gpu_check.training import DTYPES, Trial, compiled, fused_adamw, update

CHUNKED = Trial({"precision": "bf16"}, models.Confident, models.tokens_only, lengths=(131, 140, 160))


def never_holds_whole_logits(device: torch.device) -> Figures:
    figures = matches_reference(CHUNKED, device)
    model, batch = compiled(CHUNKED, CHUNKED.strategy, device), CHUNKED.batch(0, 0, device)
    model(**batch).backward()
    logits = [batch["labels"].numel(), model.head.out_features]
    readers = {op.name for op in ops_run(lambda: model(**batch).backward()) if logits in op.input_shapes}
    require(not readers, f"The whole logits are read by {', '.join(sorted(readers))}.", figures)
    return figures


def skips_a_step_that_overflows(trial: Trial, device: torch.device) -> Figures:
    """The last replica alone overflows."""
    model = compiled(trial, trial.strategy, device)
    optimizer, scaler = trial.optimizer(model.parameters()), trial.scaler(device)
    first_scale = scaler.get_scale()
    loss = model(**trial.batch(0, model.dp_rank, device)).loss
    scaler.scale(loss * (1e9 if model.dp_rank == model.dp_size - 1 else 1)).backward()
    update(model, optimizer, scaler)
    weights = autopar.full_state_dict(model)
    moved = [name for name, first in trial.build(device).state_dict().items() if not weights[name].equal(first)]
    figures = {"scale before": first_scale, "scale after": scaler.get_scale()}
    require(not moved, f"The step changed {moved}.", figures)
    require(scaler.get_scale() == first_scale / 2, "The scale was not halved.", figures)
    return figures


def checks(machine: Machine) -> list[Check]:
    found = []
    for name in DTYPES:
        strategy = {"precision": name}
        trials = {
            "Llama": Trial(strategy),
            "T5": Trial(strategy, models.t5, models.source_and_target),
            "padded, fused AdamW": Trial(strategy, inputs=models.padded, optimizer=fused_adamw),
            "micro-batches, recompute": Trial(strategy | {"micro_batches": 2, "recompute": "selective"}),
            "a loss near zero": Trial(strategy, models.Confident, models.tokens_only),
        }
        found += [against_reference(f"{name}: {case}", trial) for case, trial in trials.items()]
    return [
        *found,
        Check("bf16: the loss in chunks", never_holds_whole_logits),
        Check("fp16: an overflow", partial(skips_a_step_that_overflows, Trial({"precision": "fp16"}))),
    ]
