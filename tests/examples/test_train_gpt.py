import re
from collections.abc import Callable
from pathlib import Path

import pytest


def assert_loss_fell(output: str) -> None:
    summary = re.findall(r"Loss went from ([\d.]+) to ([\d.]+)\. The model writes:\s+\S", output)
    assert len(summary) == 1, output
    first, last = map(float, summary[0])
    assert last < first - 0.5


@pytest.mark.wide
def test_demo_learns_on_two_ranks_and_dumps_its_passes(run_example: Callable[..., str], tmp_path: Path) -> None:
    assert_loss_fell(run_example("train_gpt.py", "--steps", 8, "--dump-dir", tmp_path, ranks=2))
    assert any(tmp_path.iterdir())


@pytest.mark.wide
@pytest.mark.parametrize(("ranks", "zero"), [(1, 2), (2, 3)], ids=["plain python", "sharded weights"])
def test_demo_learns_in_other_setups(run_example: Callable[..., str], ranks: int, zero: int) -> None:
    assert_loss_fell(run_example("train_gpt.py", "--steps", 8, "--zero", zero, ranks=ranks))
