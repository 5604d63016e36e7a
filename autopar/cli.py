"""The `autopar` command."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.text import Text

from autopar import verification
from autopar.errors import AutoparError
from autopar.model_loading import load_model
from autopar.strategy import Strategy

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

Model = Annotated[
    str,
    typer.Argument(
        help="file.py:factory, where the factory returns the model or (model, example_inputs); or a transformers "
        "config.json, folder or hub name, which is built with random weights."
    ),
]


@app.callback()
def commands() -> None:
    """A static-graph auto-parallel compiler for PyTorch training."""


@app.command()
def verify(
    model: Model,
    world_size: Annotated[int | None, typer.Option(help="Ranks. By default dp times tp, and at least 2.")] = None,
    dp: Annotated[int | None, typer.Option(help="Data-parallel degree. By default, the ranks left over.")] = None,
    tp: Annotated[int, typer.Option(help="Tensor-parallel degree.")] = 1,
    zero: Annotated[int | None, typer.Option(help="ZeRO stage, 0 to 3.")] = None,
    sequence_parallel: Annotated[bool | None, typer.Option(help="Run norms and residuals on slices.")] = None,
    shard_size: Annotated[int | None, typer.Option(help="Shard inside groups of this many ranks.")] = None,
    partition: Annotated[str | None, typer.Option(help="construction, use, greedy or even.")] = None,
    bucket_mb: Annotated[float | None, typer.Option(help="MiB per collective.")] = None,
    recompute: Annotated[str | None, typer.Option(help="none, selective or full.")] = None,
    memory_budget: Annotated[str | None, typer.Option(help="Per rank, such as 40GiB.")] = None,
    precision: Annotated[str | None, typer.Option(help="bf16 or fp16.")] = None,
    batch_size: Annotated[int, typer.Option(min=1, help="Of the inputs, where they have to be made up.")] = 2,
    length: Annotated[int, typer.Option(min=1, help="Their sequence length.")] = 8,
) -> None:
    """Compare with the original model after each pass, on local CPU ranks.

    The exit status is 1 if they differ and 2 for bad input. Strategy fields that are left out are chosen automatically.
    """
    with _refusals():
        strategy = _strategy(
            dp=dp,
            tp=tp,
            zero=zero,
            sequence_parallel=sequence_parallel,
            shard_size=shard_size,
            partition=partition,
            bucket_mb=bucket_mb,
            recompute=recompute,
            memory_budget=memory_budget,
            precision=precision,
        )
        if world_size is None:
            world_size = dp * tp if dp else max(2, (shard_size or 1) * tp)
        built, inputs = load_model(model, batch_size, length)
        with Console(stderr=True).status("Verifying"):
            report = verification.verify(built, strategy, inputs, world_size=world_size)
    text = Text(str(report))
    text.highlight_regex(r"\b(ok|OK):", "green")
    text.highlight_regex(r"\b(DIFFERS|FAILED:)", "bold red")
    Console().print(text, soft_wrap=True)
    raise typer.Exit(0 if report.ok else 1)


def _strategy(**flags: Any) -> Strategy:
    return Strategy(**{name: value for name, value in flags.items() if value is not None})


@contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except AutoparError as error:
        typer.echo(f"Error: {' '.join(str(error).split())}", err=True)
        raise typer.Exit(2) from None
