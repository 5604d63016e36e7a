"""What the commands have in common: arguments, the strategy's flags, progress and the way they refuse."""

import functools
import gc
import inspect
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.text import Text

from autopar.errors import AutoparError, StrategyError
from autopar.runtime.heap import collector_paused

Model = Annotated[
    str,
    typer.Argument(
        help="A preset such as llama-70b; a transformers config.json, folder or hub name, of which no weights are "
        "loaded; or file.py:factory, where the factory returns the model or (model, example_inputs)."
    ),
]
_FLAGS: dict[str, tuple[Any, str]] = {
    "dp": (int, "Data-parallel degree."),
    "tp": (int, "Tensor-parallel degree."),
    "pp": (int, "Pipeline degree."),
    "cp": (int, "Context-parallel degree."),
    "ep": (int, "Expert-parallel degree."),
    "zero": (int, "ZeRO stage, 0 to 3."),
    "shard_size": (int, "Shard inside groups of this many ranks."),
    "partition": (str, "construction, use, greedy or even."),
    "bucket_mb": (float, "MiB per collective."),
    "sequence_parallel": (bool, "Run norms and residuals on slices of the sequence."),
    "recompute": (str, "none, selective or full."),
    "micro_batches": (int, "Pieces per replica's batch."),
    "schedule": (str, "Of a pipeline: 1f1b, gpipe, interleaved or zero_bubble."),
    "virtual_stages": (int, "Stages per rank under the interleaved schedule."),
    "offload": (str, "cpu, disk or none."),
    "offload_dir": (str, "The folder for --offload disk."),
    "memory_budget": (str, "Per rank, such as 40GiB."),
    "optimizer": (str, "Such as adamw, adamw-fused, sgd or adafactor."),
    "precision": (str, "bf16, fp16, or fp32 for the model's own."),
    "skip_padding": (bool, "Do no work for padded positions."),
    "overrides": (str, 'Per-block settings as JSON, such as {"model.layers.0": {"zero": 3}}.'),
}


def with_strategy_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command a flag per strategy field. It gets those that were given as the dict `fields`."""

    @functools.wraps(command)
    def run(**given: Any) -> None:
        fields = {name: value for name in _FLAGS if (value := given.pop(name)) is not None}
        with refusals():
            if "overrides" in fields:
                fields["overrides"] = _from_json(fields["overrides"])
            if str(fields.get("precision")).lower() == "fp32":
                fields["precision"] = None
            if fields.get("offload", "").lower() == "none":
                fields["offload"] = None
            command(fields=fields, **given)

    own = [each for each in inspect.signature(command).parameters.values() if each.name != "fields"]
    flags = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None,
            annotation=Annotated[kind | None, typer.Option(help=text)],
        )
        for name, (kind, text) in _FLAGS.items()
    ]
    run.__signature__ = inspect.Signature([*own, *flags])  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in (*own, *flags)}
    return run


def _from_json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise StrategyError(
            f'--overrides is not JSON ({error}). Write it as \'{{"layers.0": {{"zero": 3}}}}\'.'
        ) from None


@contextmanager
def refusals() -> Iterator[None]:
    """One line and exit status 2, for bad input and for a file that cannot be written."""
    try:
        yield
    except (AutoparError, OSError) as error:
        typer.echo(f"Error: {' '.join(str(error).split())}", err=True)
        raise typer.Exit(2) from None


@contextmanager
def planning(activity: str, model: str) -> Iterator[Callable[[str], None]]:
    """With `progress`. Whatever a model trips over gets one line too, unless AUTOPAR_TRACEBACK is set."""
    try:
        with progress(activity) as report, collector_paused():
            try:
                yield report
            finally:
                gc.freeze()  # The graphs are millions of objects, which a collection would walk to no purpose.
    except (AutoparError, OSError):
        raise
    except Exception as error:
        if os.environ.get("AUTOPAR_TRACEBACK"):
            raise
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"
        raise AutoparError(
            f"{model} cannot be planned. {cause}. Try other pinned fields, or a factory with the inputs that you train "
            "on. AUTOPAR_TRACEBACK=1 shows where it failed."
        ) from error


@contextmanager
def progress(activity: str) -> Iterator[Callable[[str], None]]:
    """A spinner on a terminal's standard error, and the function that changes its text."""
    with Console(stderr=True).status(Text(activity)) as status:
        yield lambda detail: status.update(Text(f"{activity}: {detail}", no_wrap=True, overflow="ellipsis"))


def show(text: Any = "") -> None:
    """Print without reading markup into names that come from the user's model."""
    Console().print(Text(text) if isinstance(text, str) else text, soft_wrap=isinstance(text, str | Text))
