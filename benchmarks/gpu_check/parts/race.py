"""Autopar against eager and `torch.compile` on a 1B Llama: bf16 products, fp32 masters and fused AdamW for all."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor, nn
from transformers import LlamaForCausalLM

import autopar
from benchmarks.gpu_check import models
from benchmarks.gpu_check.checks import Check, Figures, require
from benchmarks.gpu_check.machine import Machine
from benchmarks.gpu_check.measuring import attention_calls, peak_bytes, seconds_per_call

LLAMA_1B = {"layers": 16, "width": 2048, "mlp": 8192, "heads": 32, "key_heads": 8, "vocabulary": 128256}
TOY = {"layers": 1, "width": 32, "mlp": 64, "heads": 4, "key_heads": 2, "vocabulary": 128}
COMPARED_STEPS, TIMED_STEPS = 6, 10
LOSS_TOLERANCE = 0.05
"""Of the distance that eager's loss falls. A share of the loss itself would pass a model that learns nothing."""


def with_autopar(compiler: str, model: nn.Module) -> nn.Module:
    return autopar.compile(model, {"precision": "bf16", "optimizer": "adamw", "compiler": compiler})


@dataclass(frozen=True)
class Contender:
    wrap: Callable[[nn.Module], nn.Module]
    inputs: Callable[[Tensor], models.Batch] = models.tokens_only
    """By default there is no mask, since `torch.compile` would make a dense one of it."""


CONTENDERS = {
    "eager": Contender(lambda model: model),
    "autopar": Contender(partial(with_autopar, "eager")),
    "autopar with a tokenizer's mask": Contender(partial(with_autopar, "eager"), models.full_mask),
    "autopar with Inductor": Contender(partial(with_autopar, "inductor")),
    "torch.compile": Contender(torch.compile),
}


def batch_shape(device: torch.device) -> tuple[int, int]:
    if device.type != "cuda":
        return 2, 32
    return (4 if torch.cuda.get_device_properties(device).total_memory > 70 * 2**30 else 1), 2048


@cache
def measure(name: str, device: torch.device) -> Figures:
    """Every step takes the same batch, so that the loss falls far enough to compare."""
    contender, on_gpu = CONTENDERS[name], device.type == "cuda"
    config = models.llama_config(**(LLAMA_1B if on_gpu else TOY), tie_word_embeddings=True)
    tokens = torch.randint(config.vocab_size, batch_shape(device), generator=torch.Generator().manual_seed(0))
    batch = models.moved(contender.inputs(tokens), device)
    losses: list[Tensor] = []
    figures: Figures = {"batch": list(tokens.shape)}

    def build() -> Callable[[], None]:
        torch.manual_seed(0)
        with device:
            whole = LlamaForCausalLM(config)
        began = time.perf_counter()
        model = contender.wrap(whole)
        optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5 if on_gpu else 1e-3, fused=True)

        def step() -> None:
            with torch.autocast(device.type, torch.bfloat16):
                loss = model(**batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())

        seconds_per_call(step, device, 1)
        figures["seconds to the end of step 1"] = time.perf_counter() - began
        step()
        return step

    step, measured_bytes = peak_bytes(build, lambda step: step(), device)
    return figures | {
        "kernels": list(map(str, attention_calls(step))),
        "tokens per second": round(tokens.numel() / seconds_per_call(step, device, TIMED_STEPS)),
        "peak GiB": measured_bytes / 2**30,
        "losses": [round(each.item(), 4) for each in losses[:COMPARED_STEPS]],
    }


def races(name: str, device: torch.device) -> Figures:
    eager, ours = measure("eager", device), measure(name, device)
    figures = ours | {
        "speed over eager's": ours["tokens per second"] / eager["tokens per second"],
        "peak over eager's": ours["peak GiB"] / eager["peak GiB"],
    }
    fall = eager["losses"][0] - eager["losses"][-1]
    require(fall > 0, "Eager's loss does not fall, so there is nothing to compare with.", figures)
    gap = (torch.tensor(ours["losses"]) - torch.tensor(eager["losses"])).abs().max().item()
    require(gap <= LOSS_TOLERANCE * fall, f"The losses are {gap:.3g} from eager's, which fall by {fall:.3g}.", figures)
    return figures


def checks(machine: Machine) -> list[Check]:
    return [Check(name, partial(races, name), limit_seconds=240) for name in CONTENDERS]
