"""When two values count as equal."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from autopar.ir.facts import facts, tensor_types
from autopar.ir.program import Program
from autopar.verification.observed import Outlet

_TOLERANCES = {torch.float64: 1e-9, torch.float32: 2e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}
# A gradient that is zero in theory, such as a key bias's, is rounding noise on the scale of the others.
_GRADIENT_FLOOR = 1e-2


def tolerance(program: Program) -> float:
    """That of the least precise type that the program computes in."""
    types = (each for node in program.nodes for each in tensor_types(facts(node).value) if each.shape and each.numel)
    return max(
        (_TOLERANCES[each.dtype] for each in types if each.dtype in _TOLERANCES), default=_TOLERANCES[torch.float32]
    )


def error(actual: Any, expected: Any, floor: float = 0.0) -> float:
    """The largest difference over the largest expected magnitude. It is infinite for unlike or missing values."""
    if actual is None or expected is None:
        return math.inf
    actual, expected = torch.as_tensor(actual), torch.as_tensor(expected)
    if actual.shape != expected.shape:
        return math.inf
    wide = torch.complex128 if actual.is_complex() or expected.is_complex() else torch.float64
    actual, expected = actual.to(wide), expected.to(wide)
    gaps = (actual - expected).abs()[(actual != expected) & ~(actual.isnan() & expected.isnan())]
    if not gaps.numel():
        return 0.0
    scale = max(_magnitude(expected), floor)
    return gaps.max().item() / scale if scale and gaps.isfinite().all() else math.inf


def outlet_errors(actual: Mapping[Outlet, Any], expected: Mapping[Outlet, Any]) -> dict[Outlet, float]:
    gradients = (value for (kind, _), value in expected.items() if kind == "gradient")
    floor = _GRADIENT_FLOOR * max(map(_magnitude, gradients), default=0.0)
    return {
        outlet: error(actual.get(outlet), expected.get(outlet), floor if outlet[0] == "gradient" else 0.0)
        for outlet in {**expected, **actual}
    }


def _magnitude(tensor: torch.Tensor) -> float:
    return tensor.abs().nan_to_num(0.0, 0.0).max().item() if tensor.numel() else 0.0


def describe(found: float, allowed: float) -> str:
    if math.isinf(found):
        return "missing, of another shape, or not zero or finite where it should be"
    return f"{found:.1e} of the largest magnitude, where {allowed:.0e} is allowed"
