"""The passes' last graph and their decisions, against those on record, so that a refactoring shows what it changed.

After a change that is meant, record them again and read the diff: python -m tests.passes.test_recorded_dumps
"""

import re
import tempfile
from pathlib import Path

import pytest
import torch
from torch import nn
from typer.testing import CliRunner

from autopar.cli import app

RECORDED = Path(__file__).parents[1] / "files" / "recorded"
CASES = {
    "zero0": "--cluster 2xa100 --zero 0",
    "zero2_hybrid": "--cluster 16xa100 --zero 2 --shard-size 8 --partition construction --rank 9",
    "zero3_full": "--cluster 4xa100 --zero 3 --partition even --recompute full",
    "sequence": "--cluster 4xa100 --tp 2 --sequence-parallel --zero 1 --rank 1",
    "pipeline": "--cluster 4xa100 --pp 2 --zero 1 --micro-batches 4 --rank 2",
    "offload": "--cluster 1xa100 --offload cpu",
}
WIDTH = 256


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(1024, WIDTH)
        self.blocks = nn.Sequential(Block(), Block())

    def forward(self, tokens):
        scores = self.blocks(self.embedding(tokens)) @ self.embedding.weight.t()
        return nn.functional.cross_entropy(scores.flatten(0, 1), tokens.flatten())


def build():
    return Tied(), torch.zeros(2, 512, dtype=torch.long)


def dumped(flags, model=f"{__file__}:build"):
    """Without line numbers, which move with every edit of the model's file."""
    with tempfile.TemporaryDirectory() as folder:
        result = CliRunner().invoke(app, ["dump", model, *flags.split(), "-o", folder])
        assert result.exit_code == 0, (result.output, result.exception)
        last = max(Path(folder).glob("[0-9]*.txt"))
        return re.sub(r" \S+\.py:\d+", "", (Path(folder) / "decisions.txt").read_text() + "\n" + last.read_text())


@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="other releases of torch trace other ops")
@pytest.mark.parametrize("name", CASES)
def test_dumps_are_those_on_record(name):
    assert dumped(CASES[name]) == (RECORDED / f"{name}.txt").read_text()


if __name__ == "__main__":
    RECORDED.mkdir(exist_ok=True)
    for name, flags in CASES.items():
        (RECORDED / f"{name}.txt").write_text(dumped(flags))
