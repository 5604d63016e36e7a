"""One rank: training lands on the device, takes inputs from the host, seldom waits, and skips no foreign kernel."""

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import autopar
from benchmarks.gpu_check import models
from benchmarks.gpu_check.checks import Check, Figures, require
from benchmarks.gpu_check.comparison import against_reference, matches_reference
from benchmarks.gpu_check.machine import Machine
from benchmarks.gpu_check.measuring import host_waits
from benchmarks.gpu_check.training import Trial, update, with_autopar


def waits_at_most(allowed: int, trial: Trial, device: torch.device) -> Figures:
    _, model = with_autopar(trial, device)
    optimizer, scaler = trial.optimizer(model.parameters()), trial.scaler(device)
    batch = trial.batch(0, model.dp_rank, device)

    def step() -> None:
        models.loss_of(model(**batch)).backward()
        update(model, optimizer, scaler)

    # A group that shares a batch compares its values during the first calls.
    for _ in range(10):
        step()
    waits = host_waits(step, device)
    planted = host_waits(torch.zeros((), device=device).item, device)
    figures = {"waits per step": len(waits), "at": waits}
    require(len(planted) == 1, f"The count cannot be trusted: it gives {len(planted)} for one `.item()`.", figures)
    require(len(waits) <= allowed, f"The host waits {len(waits)} times in a step, not {allowed} at most.", figures)
    return figures


def copy_through_pointers(source: Tensor) -> Tensor:
    source = source.contiguous()
    target = torch.zeros_like(source)
    if source.is_cuda:
        from benchmarks.gpu_check import triton_kernel

        triton_kernel.copy(source, target)
    elif source.data_ptr():
        ctypes.memmove(target.data_ptr(), source.data_ptr(), source.nbytes)
    return target


class UnregisteredCopy(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, source: Tensor) -> Tensor:
        return copy_through_pointers(source)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return gradient


registered_copy = torch.library.custom_op("gpu_check::copy", copy_through_pointers, mutates_args=())
registered_copy.register_fake(lambda source: source.new_empty(source.shape))
registered_copy.register_autograd(lambda context, gradient: gradient)


def with_kernel(is_registered: bool, width: int, dropout: float) -> nn.Module:
    kernel: Callable[[Tensor], Tensor] = registered_copy if is_registered else UnregisteredCopy.apply
    model = models.BiasedDecoder(width, dropout)
    model.embedding.register_forward_hook(lambda module, inputs, output: kernel(output))
    return model


def is_right_or_refused(trial: Trial, device: torch.device) -> Figures:
    try:
        return matches_reference(trial, device)
    except autopar.AutoparError as error:
        return {"refused": str(error)}


def checks(machine: Machine) -> list[Check]:
    plain = partial(Trial, inputs=models.tokens_only)
    unguarded = plain({"precision": "bf16"}, models.BiasedDecoder)
    return [
        against_reference("a model that is on the device", Trial()),
        against_reference("device=, with inputs on the host", Trial(start="argument", has_host_inputs=True)),
        against_reference("padded inputs on the host", Trial(inputs=models.padded, has_host_inputs=True)),
        against_reference("train_step with inputs on the host", Trial({"micro_batches": 2}, has_host_inputs=True)),
        against_reference("a deferred model finds the device", Trial(start="deferred")),
        against_reference("from_pretrained finds the device", Trial(start="pretrained")),
        against_reference("an offloaded model finds the device", Trial({"offload": "cpu"}, start="unnamed")),
        against_reference("resuming repeats the device's dropout", Trial(dropout=0.3, resumed_as={})),
        Check("no host wait without guards", partial(waits_at_most, 0, unguarded)),
        Check("one host wait with a mask", partial(waits_at_most, 1, Trial({"precision": "bf16"}))),
        against_reference("a registered kernel", plain(model=partial(with_kernel, True))),
        # Last, since a kernel that is given a null pointer breaks the process.
        Check("an unregistered kernel", partial(is_right_or_refused, plain(model=partial(with_kernel, False)))),
    ]
