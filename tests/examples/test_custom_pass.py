import re

import pytest


@pytest.mark.wide
def test_the_pass_is_verified_and_saves_memory(run_example):
    printed = run_example("custom_pass.py")
    assert "OK: every pass" in printed
    without, with_pass = map(float, re.findall(r"([\d.]+) MiB", printed))
    assert with_pass < 0.9 * without
