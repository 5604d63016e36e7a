"""Hold autopar's training to the reference, within the contract's tolerances."""

import zlib
from dataclasses import fields, replace
from functools import partial

import torch
import torch.distributed as dist

from benchmarks.gpu_check.checks import Check, Figures, Launch, require
from benchmarks.gpu_check.training import Course, Trial, in_one_process, with_autopar

FP32_TOLERANCE = 1e-4


def errors(actual: Course, expected: Course) -> dict[str, float]:
    """The norm of each difference, over that of the expected values."""
    found = {}
    for name in (each.name for each in fields(Course)):
        ours, theirs = getattr(actual, name), getattr(expected, name)
        found[name] = ((ours - theirs).norm() / theirs.norm()).item()
    return found


def judge(found: dict[str, float], allowed: dict[str, float]) -> Figures:
    figures = {f"error of {name}": error for name, error in found.items()}
    for name, error in found.items():
        require(error <= allowed[name], f"The error of {name} is {error:.2g}, over {allowed[name]:.2g}.", figures)
    return figures


def require_equal_on_all_ranks(course: Course) -> None:
    """Copies of a weight that differ in their last bits drift apart over a long run."""
    if dist.is_initialized():
        checksums = [None] * dist.get_world_size()
        dist.all_gather_object(checksums, zlib.crc32(course.weight_changes.numpy()))
        require(len(set(checksums)) == 1, "The ranks' copies of the weights differ.", {"checksums": checksums})


def matches_reference(trial: Trial, device: torch.device, tolerance: float = FP32_TOLERANCE) -> Figures:
    ours, model = with_autopar(trial, device)
    require_equal_on_all_ranks(ours)
    require(model.device == device, f"It trained on {model.device}, not on {device}.", {})
    place = (device, model.dp_rank, model.dp_size)
    eager = in_one_process(trial, *place)
    if trial.dtype is None:
        found = errors(ours, eager)
        return judge(found, dict.fromkeys(found, tolerance))

    plain = replace(trial, dropout=0.0)
    exact = in_one_process(plain, *place, is_exact=True)
    if trial.dropout:
        # Only the same kernel draws the same masks, so eager stands in for float64 and its own error is added.
        found, factor, eager = errors(ours, eager), 3, in_one_process(plain, *place)
    else:
        found, factor = errors(ours, exact), 2
    allowed = {name: factor * error for name, error in errors(eager, exact).items()}
    # Autocast's error in three numbers can be near zero by chance, so these may also be off by one rounding.
    for name in ("losses", "gradient_norms"):
        allowed[name] = max(allowed[name], torch.finfo(trial.dtype).eps)
    return judge(found, allowed)


def against_reference(name: str, trial: Trial, launch: Launch | None = None) -> Check:
    return Check(name, partial(matches_reference, trial), launch or Launch())
