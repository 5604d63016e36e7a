"""`autopar verify`."""

import math
from typing import Annotated, Any

import typer
from rich.text import Text

from autopar import verification
from autopar.cli.models import load_model
from autopar.cli.options import Model, progress, show, with_strategy_flags
from autopar.strategy import Strategy


@with_strategy_flags
def verify(
    fields: dict[str, Any],
    model: Model,
    world_size: Annotated[
        int | None, typer.Option(help="Ranks. By default the fewest that have the degrees, and at least 2.")
    ] = None,
    batch_size: Annotated[int, typer.Option(min=1, help="Of the inputs, where they have to be made up.")] = 2,
    length: Annotated[int, typer.Option(min=1, help="Their sequence length.")] = 8,
) -> None:
    """Compare with the original model after each pass, on local CPU ranks.

    The exit status is 1 if they differ and 2 for bad input. Strategy fields that are left out are chosen automatically.
    """
    strategy = Strategy(**fields)
    if world_size is None:
        replicas = strategy.dp or math.lcm(strategy.ep, math.lcm(strategy.shard_size or 1, strategy.cp) // strategy.cp)
        world_size = max(1 if strategy.dp else 2, replicas * strategy.cp * strategy.tp * strategy.pp)
    built, inputs = load_model(model, batch_size, length)
    with progress("Verifying"):
        report = verification.verify(built, strategy, inputs, world_size=world_size)
    text = Text(str(report))
    text.highlight_regex(r"\b(ok|OK):", "green")
    text.highlight_regex(r"\b(DIFFERS|FAILED:)", "bold red")
    show(text)
    raise typer.Exit(0 if report.ok else 1)
