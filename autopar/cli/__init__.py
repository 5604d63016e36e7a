"""The `autopar` command."""

import gc

import typer

from autopar.cli import calibrate, planning, verify

app = typer.Typer(
    help="A static-graph auto-parallel compiler for PyTorch training.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.callback()
def prepare() -> None:
    # Graphs are many small objects, and each full collection would walk all of torch's and transformers' too.
    gc.set_threshold(100_000)


for command in (planning.plan, planning.estimate, planning.dump, calibrate.calibrate, verify.verify):
    app.command()(command)
