"""The `autopar` command."""

import typer

from autopar.commands.calibrate import calibrate
from autopar.commands.planning import dump, estimate, plan
from autopar.commands.verify import verify

app = typer.Typer(
    help="A static-graph auto-parallel compiler for PyTorch training.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (plan, estimate, dump, calibrate, verify):
    app.command()(command)
