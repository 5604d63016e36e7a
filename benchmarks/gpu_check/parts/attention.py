"""Each attention kernel with each kind of mask, with dropout, and with each way of computing it twice."""

from dataclasses import replace
from functools import partial

import torch

from benchmarks.gpu_check import models
from benchmarks.gpu_check.checks import Check, Figures, Unsupported, require
from benchmarks.gpu_check.comparison import matches_reference
from benchmarks.gpu_check.machine import Machine
from benchmarks.gpu_check.measuring import AttentionCall, attention_calls
from benchmarks.gpu_check.training import Trial, compiled

BF16 = {"precision": "bf16"}
KERNELS = {
    "flash": "FLASH_ATTENTION",
    "efficient": "EFFICIENT_ATTENTION",
    "cuDNN": "CUDNN_ATTENTION",
    "torch's choice": None,
}
MASKS = {
    "full mask": Trial(BF16),
    "no mask": Trial(BF16, inputs=models.no_mask),
    "padded": Trial(BF16, inputs=models.padded),
    "packed": Trial(BF16, inputs=models.packed),
    "T5": Trial(BF16, models.t5, models.source_and_target),
    "bias per head": Trial(BF16, models.BiasedDecoder, models.tokens_only),
}
# Flash takes no dense mask, and cuDNN none that needs a gradient.
MASKS_OF = {"flash": list(MASKS)[:2], "efficient": list(MASKS), "cuDNN": list(MASKS)[:4], "torch's choice": list(MASKS)}
VARIANTS = {
    "dropout": {"dropout": 0.3},
    "reentrant checkpointing": {"checkpointing": "reentrant"},
    "non-reentrant checkpointing": {"checkpointing": "non-reentrant"},
    "dropout, reentrant checkpointing": {"dropout": 0.3, "checkpointing": "reentrant"},
    "dropout, non-reentrant checkpointing": {"dropout": 0.3, "checkpointing": "non-reentrant"},
    "dropout, recompute": {"dropout": 0.3, "strategy": BF16 | {"recompute": "full"}},
}
_NO_KERNEL = ("No available kernel", "No viable backend")


def calls_in_eager(trial: Trial, device: torch.device) -> list[AttentionCall]:
    model = trial.build(device).to(device)
    try:
        with trial.attention(), torch.autocast(device.type, trial.dtype):
            return attention_calls(partial(model, **trial.batch(0, 0, device)))
    except RuntimeError as error:
        if any(text in str(error) for text in _NO_KERNEL):
            raise Unsupported("Torch has no such kernel for this call on this device.") from error
        raise


def calls_in_autopar(trial: Trial, device: torch.device) -> list[AttentionCall]:
    with trial.attention():
        forward = partial(compiled(trial, trial.strategy, device), **trial.batch(0, 0, device))
        forward()
        return attention_calls(forward)


def attends_as_eager_does(trial: Trial, device: torch.device) -> Figures:
    expected = calls_in_eager(trial, device)
    figures = matches_reference(trial, device)
    calls = calls_in_autopar(trial, device)
    figures["kernels"] = list(map(str, calls))
    require(calls == expected, f"Eager runs {list(map(str, expected))} instead.", figures)
    return figures


def runs_flash_without_a_mask(device: torch.device) -> Figures:
    """Holds whatever eager does. Torch prefers cuDNN's flash kernel on some GPUs, so either one will do."""
    calls = calls_in_autopar(Trial(BF16), device)
    figures = {"kernels": list(map(str, calls))}
    require(len(calls) == 1 and calls[0].kernel.startswith(("flash", "cudnn")), "No flash kernel ran.", figures)
    require(not calls[0].has_dense_mask, "The kernel reads a dense mask.", figures)
    require(calls[0].key_heads < models.HEADS, "The keys are repeated for each query head.", figures)
    return figures


def checks(machine: Machine) -> list[Check]:
    found = [Check("a full mask runs a flash kernel", runs_flash_without_a_mask)]
    for name, kernel in KERNELS.items():
        trials = {mask: replace(MASKS[mask], kernel=kernel) for mask in MASKS_OF[name]}
        if name == "efficient":
            # It takes no grouped keys, and transformers repeats the keys only where there is a mask.
            trials |= {mask: replace(trials[mask], model=models.ungrouped_llama) for mask in ("full mask", "no mask")}
        varied = "padded" if name in ("efficient", "torch's choice") else "full mask"
        trials |= {f"{varied}, {variant}": replace(trials[varied], **changes) for variant, changes in VARIANTS.items()}
        found += [Check(f"{name}: {case}", partial(attends_as_eager_does, trial)) for case, trial in trials.items()]
    return found
