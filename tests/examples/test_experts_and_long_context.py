import re

import pytest


def losses(output):
    return [float(each) for each in re.findall(r"^step +\d+  loss (\S+)$", output, re.MULTILINE)]


@pytest.mark.wide
def test_split_experts_train_like_replicated_ones(run_example):
    split, whole = (run_example("train_experts.py", "--steps", 8, "--ep", ep, ranks=2) for ep in (2, 1))
    assert losses(split) == pytest.approx(losses(whole), abs=2e-3)
    assert losses(split)[-1] < losses(split)[0] - 0.5
    assert "rows per expert" in split


@pytest.mark.wide
def test_a_split_sequence_trains_like_a_single_process(run_example):
    split, whole = (run_example("train_long_context.py", "--steps", 6, "--length", 1001, ranks=n) for n in (2, 1))
    assert losses(split) == pytest.approx(losses(whole), abs=2e-3)
    assert losses(split)[-1] < losses(split)[0] - 0.5
