import json
from collections.abc import Callable
from pathlib import Path

import pytest


@pytest.mark.wide
def test_both_tensor_parallel_runs_follow_the_single_process(run_example: Callable[..., str], tmp_path: Path) -> None:
    plot, record = tmp_path / "plot.png", tmp_path / "losses.json"
    run_example("sequence_parallel.py", "--steps", 12, "--plot", plot, "--losses", record, ranks=2)

    losses = json.loads(record.read_text())
    expected = losses.pop("single process")
    assert expected[-1] < expected[0] - 0.5
    assert losses == {name: pytest.approx(expected, abs=1e-4) for name in ("tp=2", "tp=2, sequence parallel")}
    assert plot.read_bytes().startswith(b"\x89PNG")
