"""Train one GPT three ways and plot the losses: at tp=2 with and without sequence parallelism, and without autopar.

torchrun --standalone --nproc-per-node 2 examples/sequence_parallel.py

The plot needs matplotlib.
"""

import argparse
import json
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from gpt import GPT, GPTConfig
from matplotlib.figure import Figure
from pydoc_text import load_pydoc_text
from torch import Tensor, nn

import autopar

CONFIG = GPTConfig()
BATCH_SIZE = 12
WARMUP_STEPS = 20
SINGLE = "single process"
RUNS = {"tp=2": False, "tp=2, sequence parallel": True}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=100, help="optimizer steps of each run (default: 100)")
    parser.add_argument("--plot", type=Path, default="sequence-parallel.png", help="image file (default: %(default)s)")
    parser.add_argument("--losses", type=Path, help="also write each run's losses to this JSON file")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    for path in filter(None, (arguments.plot, arguments.losses)):
        if not path.parent.is_dir():
            parser.error(f"there is no folder {path.parent}")
    return arguments


def draw_batches(steps: int) -> Tensor:
    """The same windows of text on every rank: tensor-parallel ranks work on one batch together."""
    tokens = torch.tensor(list(" ".join(load_pydoc_text().split()).encode()))
    generator = torch.Generator().manual_seed(0)
    starts = torch.randint(len(tokens) - CONFIG.context, (steps, BATCH_SIZE, 1), generator=generator)
    return tokens[starts + torch.arange(CONFIG.context + 1)]


def build_gpt() -> GPT:
    torch.manual_seed(0)
    return GPT(CONFIG)


def train(model: nn.Module, batches: Tensor) -> list[float]:
    """One loop for the compiled models and the plain one."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / WARMUP_STEPS, 1))
    losses = []
    for windows in batches:
        logits = model(windows[:, :-1].contiguous())
        loss = F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.item())
    return losses


def differences(losses: dict[str, list[float]], name: str) -> list[float]:
    return [ours - expected for ours, expected in zip(losses[name], losses[SINGLE], strict=True)]


def plot(losses: dict[str, list[float]], path: Path) -> None:
    figure = Figure(figsize=(7, 5), layout="constrained")
    above, below = figure.subplots(2, sharex=True, height_ratios=(2, 1))
    steps = range(1, len(losses[SINGLE]) + 1)
    above.plot(steps, losses[SINGLE], color="0.8", linewidth=6, label=SINGLE)
    for name, style in zip(RUNS, ("C0-", "C1--"), strict=True):
        above.plot(steps, losses[name], style, label=name)
        below.plot(steps, differences(losses, name), style, linewidth=1)
    above.set(title="A GPT on Python's documentation", ylabel="loss")
    above.legend()
    below.set(xlabel="step", ylabel=f"loss minus that of\nthe {SINGLE}")
    figure.savefig(path, dpi=100)


def main() -> None:
    arguments = parse_arguments()
    batches = draw_batches(arguments.steps)
    example = batches[0, :, :-1].contiguous()

    losses = {}
    for name, sequence_parallel in RUNS.items():
        strategy = autopar.Strategy(tp=2, sequence_parallel=sequence_parallel)
        model = autopar.compile(build_gpt(), strategy, example_inputs=example)
        losses[name] = train(model, batches.to(model.device))
        if dist.get_rank() == 0:
            print(model.explain(), end="\n\n", flush=True)

    if dist.get_rank() == 0:
        losses[SINGLE] = train(build_gpt().to(model.device), batches.to(model.device))
        print(f"{SINGLE}: the loss went from {losses[SINGLE][0]:.3f} to {losses[SINGLE][-1]:.3f}")
        for name in RUNS:
            print(f"{name}: the largest difference from it is {max(map(abs, differences(losses, name))):.1e}")
        if arguments.losses:
            arguments.losses.write_text(json.dumps(losses))
        plot(losses, arguments.plot)
        print(f"The plot is in {arguments.plot}")


if __name__ == "__main__":
    main()
