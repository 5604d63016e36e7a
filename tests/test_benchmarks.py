"""The benchmarks reach into the engine, so they run here at their smallest. No time is judged."""

import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


@pytest.mark.wide
@pytest.mark.parametrize(
    ("command", "printed"),
    [
        ("race.py --only ddp autopar-2 --shape 1x8 --rounds 1", "Times as fast"),
        ("recompute.py --layers 1 --rounds 1 --skip-compile", "nowhere above per-block checkpointing"),
        ("memory_accuracy.py --models resnet", "zero=3"),
        ("gpu_check.py --cpu", "predicted"),
    ],
)
def test_a_benchmark_runs_and_passes_its_own_checks(tmp_path, command, printed):
    script, *arguments = command.split()
    done = subprocess.run(
        [sys.executable, BENCHMARKS / script, *arguments], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert printed in done.stdout
