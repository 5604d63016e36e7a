"""`autopar calibrate`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from autopar.cli.calibration import calibrate_cluster
from autopar.errors import AutoparError
from autopar.formats.cluster import cluster_toml, write_cluster


def calibrate(
    output: Annotated[Path, typer.Option("--output", "-o", help="TOML, or JSON if so named.")] = Path("cluster.toml"),
    ranks: Annotated[
        int | None,
        typer.Option(min=1, max=256, help="Local CPU ranks to start. By default the GPU is measured, or else 2."),
    ] = None,
) -> None:
    """Measure the machines at hand and write a cluster file for --cluster.

    Start it as you start training, as in `torchrun --nproc-per-node 8 -m autopar calibrate`, to measure that job's
    devices and links.
    """
    writes = os.environ.get("RANK", "0") == "0"
    try:
        if writes and (output.is_dir() or not os.access(output.expanduser().parent, os.W_OK)):
            raise AutoparError(f"{str(output)!r} cannot be written. Give a file in a writable folder.")
        cluster = calibrate_cluster(ranks, lambda line: typer.echo(line, err=True))
        if writes:
            write_cluster(output, cluster)
            typer.echo(cluster_toml(cluster))
            typer.echo(f"Wrote {output}. Plan with --cluster {output}.", err=True)
    except AutoparError as error:
        typer.echo(f"Error: {' '.join(str(error).split())}", err=True)
        raise typer.Exit(2) from None
