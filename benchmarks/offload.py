"""Train a model whose state is several times the process's peak memory, and compare with training it in memory.

    python benchmarks/offload.py [--layers 12] [--width 768] [--folder DIR]

Each side runs in a process of its own. Both build the model on the meta device, so the peak covers initialising it in
`compile` as well as training.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import autopar
from autopar.cost_models.prediction import predict_alone
from autopar.ir.listing import format_bytes

VOCABULARY = 1024
HEAD_SIZE = 64
TARGET = 4


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(2, (3, -1, HEAD_SIZE)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


class Decoder(nn.Module):
    """Its embedding is also its head."""

    def __init__(self, layers: int, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)

    def forward(self, tokens: Tensor) -> Tensor:
        logits = F.linear(self.norm(self.blocks(self.embedding(tokens[:, :-1]))), self.embedding.weight)
        return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def build(layers: int, width: int) -> nn.Module:
    torch.manual_seed(0)
    with autopar.deferred():
        return Decoder(layers, width)


def status_bytes(name: str) -> int:
    """`VmRSS` and `VmHWM`, its peak, count the pages of mapped files too."""
    match = re.search(rf"{name}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert match
    return 1024 * int(match[1])


def train(options: argparse.Namespace, layers: int, width: int, steps: int) -> dict[str, Any]:
    strategy: dict[str, Any] = {"recompute": options.recompute, "optimizer": "adamw-fused"}
    if options.side == "disk":
        strategy |= {"offload": "disk", "offload_dir": options.folder, "memory_budget": options.budget}
    tokens = torch.randint(VOCABULARY, (options.batch, options.length + 1), generator=torch.Generator().manual_seed(1))
    model = autopar.compile(build(layers, width), strategy, example_inputs=tokens)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    engine = model._engine

    def counters() -> list[float]:
        disk = psutil.Process().io_counters()
        paged = sum(each.read_bytes + each.written_bytes for each in engine.weights.stores.values())
        return [time.perf_counter(), paged, disk.read_bytes, disk.write_bytes]

    losses, rows = [], []
    for _ in range(steps):
        before = counters()
        loss = model(tokens)
        loss.backward()
        if options.clip:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        rows.append([after - start for start, after in zip(before, counters(), strict=True)])
    # The first step makes the optimizer's state.
    medians = map(statistics.median, zip(*rows[1:], strict=True))
    program = engine.session.latest.program
    prediction = predict_alone(program, engine.resolution.costs(program))
    return dict(zip(("seconds", "paged", "read", "written"), medians, strict=True)) | {
        "losses": losses,
        "parameters": sum(each.numel() for each in model.parameters()),
        "predicted": [prediction.step_seconds, prediction.peak_bytes, prediction.paged_bytes],
        "explanation": model.explain(),
    }


def measure(options: argparse.Namespace) -> dict[str, Any]:
    """A tiny run first loads the code that training needs, which counts as the interpreter's own memory."""
    train(options, 2, HEAD_SIZE, 2)
    own_bytes = status_bytes("VmRSS")
    result = train(options, options.layers, options.width, options.steps)
    return result | {"own": own_bytes, "peak": status_bytes("VmHWM") - own_bytes}


def report(memory: dict[str, Any], disk: dict[str, Any]) -> bool:
    state_bytes = 16 * disk["parameters"]
    print(disk["explanation"], end="\n\n")
    print(f"weights, gradients and AdamW state: {format_bytes(state_bytes)}")
    for name, side in (("in memory", memory), ("on disk", disk)):
        seconds, peak_bytes, _ = side["predicted"]
        print(
            f"{name}: step {side['seconds']:.2f} s (predicted {seconds:.2f}), peak {format_bytes(side['peak'])} "
            f"(predicted {format_bytes(peak_bytes)}) above the interpreter's {format_bytes(side['own'])}"
        )
    slowdown, predicted = disk["seconds"] / memory["seconds"], disk["predicted"][0] / memory["predicted"][0]
    print(f"slowdown: {slowdown:.2f} x (predicted {predicted:.2f} x)")
    print(
        f"moved per step: {format_bytes(disk['paged'])} (predicted {format_bytes(disk['predicted'][2])}); the kernel "
        f"read {format_bytes(disk['read'])} and wrote {format_bytes(disk['written'])}"
    )
    ratio, same = state_bytes / disk["peak"], memory["losses"] == disk["losses"]
    print(f"state over peak: {ratio:.1f} x (target {TARGET} x)")
    print(f"losses: {disk['losses']}, " + ("the same to the bit" if same else f"BUT in memory {memory['losses']}"))
    return same and ratio >= TARGET


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in {"layers": 12, "width": 768, "batch": 1, "length": 128, "steps": 4}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--folder", default=tempfile.gettempdir(), help="on a disk, not a tmpfs")
    parser.add_argument("--recompute", default="full")
    parser.add_argument("--budget", help="memory_budget of the offloaded side; by default everything is offloaded")
    parser.add_argument("--clip", action="store_true", help="clip gradients, which the prediction leaves out")
    parser.add_argument("--side", choices=("memory", "disk"), help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.steps < 2:
        parser.error("--steps must be 2 or more, since the first step is not timed")
    if options.side:
        print(json.dumps(measure(options)))
        return
    commands = ([sys.executable, __file__, *sys.argv[1:], "--side", side] for side in ("memory", "disk"))
    outputs = [subprocess.run(each, stdout=subprocess.PIPE, check=True).stdout for each in commands]
    sys.exit(0 if report(*(json.loads(each.splitlines()[-1]) for each in outputs)) else 1)


if __name__ == "__main__":
    main()
