"""Calibration gives a file that loads. How near its figures are is a matter for the benchmark."""

from functools import partial

import pytest
import typer
from typer.testing import CliRunner

from autopar import Cluster
from autopar.cli import calibrate as command
from autopar.cli.calibration import calibrate_cluster

app = typer.Typer()
app.command()(command.calibrate)


@pytest.mark.wide
def test_command_measures_local_ranks_and_shows_progress(tmp_path, monkeypatch):
    monkeypatch.setattr(command, "calibrate_cluster", partial(calibrate_cluster, seconds=0.005))
    result = CliRunner().invoke(app, ["-o", str(tmp_path / "cluster.toml"), "--ranks", "2"])
    assert result.exit_code == 0, result.output
    assert "products in float32" in result.output and "within a node" in result.output
    cluster, typical = Cluster.load(tmp_path / "cluster.toml"), Cluster.load("2xcpu")
    assert (cluster.devices, cluster.devices_per_node, cluster.backend) == (2, 2, "gloo")
    assert cluster.device.flops_32 != typical.device.flops_32
    assert cluster.within_node.bytes_per_second != typical.within_node.bytes_per_second


def test_unwritable_output_is_refused_before_measuring(tmp_path):
    result = CliRunner().invoke(app, ["-o", str(tmp_path / "absent" / "cluster.toml")])
    assert result.exit_code == 2
    assert "writable folder" in result.output and "Starting" not in result.output


def calibrate_as_two_nodes() -> Cluster:
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOCAL_WORLD_SIZE", "1")
        return calibrate_cluster(seconds=0.005)


def test_ranks_of_a_job_agree_and_measure_the_link_between_nodes(ranks):
    first, second = ranks.run(2, calibrate_as_two_nodes)
    assert first == second
    assert (first.devices, first.devices_per_node) == (2, 1)
    assert first.between_nodes != Cluster.load("cpu").between_nodes
