"""Train a small GPT from scratch on Python's own documentation, then let it write.

torchrun --standalone --nproc-per-node 2 examples/train_gpt.py
python examples/train_gpt.py
"""

import argparse

import torch
import torch.nn.functional as F
from gpt import GPT, GPTConfig
from pydoc_text import load_pydoc_text
from rich.progress import Progress, TextColumn
from torch import Tensor, nn

import autopar

BATCH_SIZE = 12  # per rank
WARMUP_STEPS = 20


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=500, help="optimizer steps (default: 500)")
    parser.add_argument("--zero", type=int, choices=range(4), default=2, help="sharding stage (default: 2)")
    parser.add_argument("--dump-dir", help="write the graph after each pass to this folder")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    return arguments


def random_windows(tokens: Tensor, length: int, generator: torch.Generator) -> Tensor:
    starts = torch.randint(len(tokens) - length, (BATCH_SIZE, 1), generator=generator)
    return tokens[starts + torch.arange(length)]


@torch.no_grad()
def write(model: nn.Module, prompt: Tensor, context: int, length: int = 240, temperature: float = 0.6) -> str:
    model.eval()
    tokens = prompt
    for _ in range(length):
        logits = model(tokens[None, -context:])[0, -1]
        tokens = torch.cat([tokens, torch.multinomial(F.softmax(logits / temperature, dim=-1), 1)])
    return bytes(tokens[len(prompt) :].tolist()).decode(errors="replace")


def main() -> None:
    arguments = parse_arguments()
    config = GPTConfig()
    torch.manual_seed(0)

    model = autopar.compile(GPT(config), autopar.Strategy(zero=arguments.zero), dump_dir=arguments.dump_dir)
    optimizer = torch.optim.AdamW(model.parameters(), lr=4e-3, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / WARMUP_STEPS, 1 - 0.9 * step / arguments.steps)
    )

    # Without its indentation and line breaks, a short context holds more words.
    tokens = torch.tensor(list(" ".join(load_pydoc_text().split()).encode()))
    generator = torch.Generator().manual_seed(model.dp_rank)  # each rank draws its own batches
    is_first_rank = model.dp_rank == 0
    losses = []

    columns = (*Progress.get_default_columns(), TextColumn("{task.fields[status]}"))
    with Progress(*columns, disable=not is_first_rank) as progress:
        task = progress.add_task("Training", total=arguments.steps, status="compiling")
        for step in range(arguments.steps):
            windows = random_windows(tokens, config.context + 1, generator).to(model.device)
            logits = model(windows[:, :-1].contiguous())
            loss = F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()

            losses.append(loss.item())
            progress.update(task, advance=1, status=f"loss {losses[-1]:.3f}")
            if step == 0 and is_first_rank:  # the first call is what compiles the model
                progress.console.out(model.explain(), end="\n\n", highlight=False)

    # Every rank takes part: at stage 3 a forward pass gathers weights from all of them.
    sample = write(model, tokens[: config.context].to(model.device), config.context)
    if is_first_rank:
        print(f"\nLoss went from {losses[0]:.3f} to {losses[-1]:.3f}. The model writes:\n\n{sample}")


if __name__ == "__main__":
    main()
