"""A few steps of training, with autopar and in the single-process reference."""

import os
import uuid
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.optim import Optimizer

import autopar
from benchmarks.gpu_check import models
from benchmarks.gpu_check.checks import FOLDER_VARIABLE
from benchmarks.gpu_check.models import Batch, loss_of, moved

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
TIMEOUT_SECONDS = 90


def sgd(parameters: Iterable[nn.Parameter]) -> Optimizer:
    """Adam would hide a gradient of the wrong scale."""
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.9)


def fused_adamw(parameters: Iterable[nn.Parameter]) -> Optimizer:
    """With the default `eps`, the rounding of a gradient near zero would decide the sign of a whole step."""
    return torch.optim.AdamW(parameters, lr=0.003, eps=1e-3, fused=True)


def muon(parameters: Iterable[nn.Parameter]) -> Optimizer:
    return torch.optim.Muon([each for each in parameters if each.ndim == 2], lr=0.01)


@dataclass(frozen=True)
class Trial:
    """What to train, and how."""

    strategy: Mapping[str, Any] = field(default_factory=dict)
    model: Callable[[int, float], nn.Module] = models.llama
    inputs: Callable[[Tensor], Batch] = models.full_mask
    lengths: tuple[int, ...] = (37, 40, 21)
    """One per step. The efficient attention kernel pads a bias whose length 8 does not divide."""
    optimizer: Callable[[Iterable[nn.Parameter]], Optimizer] = sgd
    kernel: str | None = None
    """The name in `SDPBackend` of the only attention kernel that torch may choose."""
    dropout: float = 0.0
    checkpointing: Literal["reentrant", "non-reentrant"] | None = None
    start: Literal["moved", "argument", "unnamed", "deferred", "pretrained"] = "moved"
    """How the model gets to the device: by `.to`, by `device=`, or in one of three ways that leave it to autopar."""
    has_host_inputs: bool = False
    resumed_as: Mapping[str, Any] | None = None
    """Before the last step, save, and load into a new model with this strategy."""

    @property
    def dtype(self) -> torch.dtype | None:
        return DTYPES.get(self.strategy.get("precision"))

    def build(self, device: torch.device) -> nn.Module:
        """The model, on the CPU, at the size for `device`."""
        torch.manual_seed(0)
        model = self.model(models.width_on(device), self.dropout)
        if self.checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": self.checkpointing == "reentrant"})
        return model

    def batch(self, step: int, replica: int, device: torch.device) -> Batch:
        generator = torch.Generator().manual_seed(100 * step + replica)
        tokens = torch.randint(models.VOCABULARY, (models.ROWS, self.lengths[step]), generator=generator)
        return moved(self.inputs(tokens), device)

    def attention(self) -> AbstractContextManager:
        return nullcontext() if self.kernel is None else sdpa_kernel(getattr(SDPBackend, self.kernel))

    def scaler(self, device: torch.device) -> torch.amp.GradScaler:
        return torch.amp.GradScaler(device.type, init_scale=2.0**10, enabled=self.dtype is torch.float16)


@dataclass(frozen=True)
class Course:
    """What a run of training showed, in float64 on the CPU."""

    losses: Tensor
    gradient_norms: Tensor
    weight_changes: Tensor


def shared_folder() -> Path:
    """A new path that is the same on every rank."""
    names = [uuid.uuid4().hex]
    if dist.is_initialized():
        dist.broadcast_object_list(names)
    return Path(os.environ[FOLDER_VARIABLE], names[0])


def compiled(trial: Trial, strategy: Mapping[str, Any], device: torch.device) -> autopar.ParallelModule:
    example = trial.batch(0, 0, torch.device("cpu") if trial.has_host_inputs else device)
    options: dict[str, Any] = {"example_inputs": example, "timeout": TIMEOUT_SECONDS}
    if trial.start == "pretrained":
        folder = shared_folder()
        trial.build(device).save_pretrained(folder)
        return autopar.from_pretrained(folder, dict(strategy), **options).train()
    with autopar.deferred() if trial.start == "deferred" else nullcontext():
        model = trial.build(device)
    if trial.start == "moved":
        model.to(device)
    if trial.start == "argument":
        options["device"] = device
    return autopar.compile(model, dict(strategy), **options)


def update(model: nn.Module, optimizer: Optimizer, scaler: torch.amp.GradScaler) -> Tensor:
    """Step, and return the gradient's norm. Nothing is clipped, which would hide a wrong scale."""
    scaler.unscale_(optimizer)
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1e9)
    scaler.step(optimizer)
    scaler.update()
    model.zero_grad()
    return norm


def with_autopar(trial: Trial, device: torch.device) -> tuple[Course, autopar.ParallelModule]:
    losses, norms = [], []
    with trial.attention():
        model = compiled(trial, trial.strategy, device)
        optimizer, scaler = trial.optimizer(model.parameters()), trial.scaler(device)
        torch.manual_seed(1)
        for step in range(len(trial.lengths)):
            if trial.resumed_as is not None and step == len(trial.lengths) - 1:
                folder = shared_folder()
                autopar.save(folder, model, optimizer, background=True).wait()
                model = compiled(trial, trial.resumed_as, device)
                optimizer = trial.optimizer(model.parameters())
                autopar.load(folder, model, optimizer)
            batch = trial.batch(step, model.dp_rank, torch.device("cpu") if trial.has_host_inputs else device)
            if model.strategy.micro_batches > 1:
                loss = model.train_step(batch, scaler=scaler)
            else:
                loss = loss_of(model(**batch))
                scaler.scale(loss).backward()
            losses.append(loss.detach())
            norms.append(update(model, optimizer, scaler))
    return _course(trial, device, losses, norms, autopar.full_state_dict(model)), model


def in_one_process(trial: Trial, device: torch.device, dp_rank: int, dp_size: int, is_exact: bool = False) -> Course:
    """Runs each replica's batch in turn, under autocast if the trial has a precision. `is_exact` is float64 instead."""
    model = trial.build(device).to(device, torch.float64 if is_exact else torch.float32)
    optimizer, scaler = trial.optimizer(model.parameters()), trial.scaler(device)
    losses, norms = [], []
    torch.manual_seed(1)
    with nullcontext() if is_exact else trial.attention():
        for step in range(len(trial.lengths)):
            for replica in range(dp_size):
                with torch.autocast(device.type, trial.dtype, enabled=trial.dtype is not None and not is_exact):
                    loss = loss_of(model(**trial.batch(step, replica, device)))
                scaler.scale(loss / dp_size).backward()
                if replica == dp_rank:
                    losses.append(loss.detach())
            norms.append(update(model, optimizer, scaler))
    return _course(trial, device, losses, norms, model.state_dict())


def _course(
    trial: Trial, device: torch.device, losses: list[Tensor], norms: list[Tensor], weights: Mapping[str, Tensor]
) -> Course:
    """Values are read only now: a wait for the device in each step could hide a race between streams."""
    initial = trial.build(device).state_dict()
    changes = [(weights[name].to("cpu", torch.float64) - first).flatten() for name, first in initial.items()]
    scalars = (torch.tensor([each.item() for each in values], dtype=torch.float64) for values in (losses, norms))
    return Course(*scalars, torch.cat(changes))
