"""Saving and loading add little to a rank's shard."""

import re
import sys
from pathlib import Path

import pytest
from torch import nn

import autopar

LAYERS, WIDTH = 48, 1024
MODEL_BYTES = LAYERS * WIDTH**2 * 4


def peak_bytes():
    return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def added_bytes(action, partition, path):
    with autopar.deferred():
        layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
    model = autopar.compile(layers, {"zero": 3, "partition": partition})
    Path("/proc/self/clear_refs").write_text("5")
    before = peak_bytes()
    action(path, model)
    return peak_bytes() - before


@pytest.mark.wide
@pytest.mark.skipif(sys.platform != "linux", reason="reads the kernel's peak")
def test_no_rank_holds_the_whole_model(ranks, tmp_path):
    for action, world_size, partition in [(autopar.save, 2, "even"), (autopar.load, 3, "construction")]:
        assert max(ranks.run(world_size, added_bytes, action, partition, tmp_path)) < MODEL_BYTES / 4
