"""The manual's built-in pass, as it is printed there."""

import re
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch

from autopar.passes.declaration import DECLARED
from autopar.passes.order import in_order
from tests.passes.programs import resolved, traced

MANUAL = Path(__file__).parents[2] / "docs" / "extending.md"


class Scales(torch.nn.Linear):
    def forward(self, x):
        return (super().forward(x) * 1).sum()


def test_declaring_a_pass_puts_it_in_its_place():
    program = traced(Scales(4, 4), x=torch.ones(2, 4))
    with mock.patch.dict(DECLARED):
        exec(re.search(r"## Adding a pass.*?```python\n(.*?)```", MANUAL.read_text(), re.S)[1], {})
        outcomes = replace(resolved(program, 2, zero=2), order=in_order(DECLARED.values())).run_passes(program, 0)
    assert [each.name for each in outcomes[:3]] == ["capture", "drop_unit_scales", "grouped_products"]
    assert [len(each.program.calls(torch.ops.aten.mul.Tensor)) for each in outcomes[:2]] == [2, 0]
