"""What a check is, and how one can end."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

Figures = dict[str, Any]
"""What a check measured, in values that JSON can hold."""
Run = Callable[[torch.device], Figures]
Status = Literal["passed", "skipped", "failed", "crashed", "timed out", "not run"]
FOLDER_VARIABLE = "GPU_CHECK_FOLDER"
"""Names a temporary folder that the ranks of a check share."""


@dataclass(frozen=True)
class Launch:
    """The processes that a check runs in. Neighbouring checks with equal launches share them."""

    ranks: int = 1
    environment: Mapping[str, str] = field(default_factory=dict)
    """Added to each rank's own. `{rank}` in a value stands for the rank."""


@dataclass(frozen=True)
class Check:
    name: str
    run: Run
    """Called on every rank."""
    launch: Launch = field(default_factory=Launch)
    limit_seconds: float = 150
    is_prerequisite: bool = False
    """Whether its failure makes the other checks of its launch pointless."""


@dataclass(frozen=True)
class Outcome:
    status: Status
    figures: Figures = field(default_factory=dict)
    detail: str = ""

    @property
    def is_failure(self) -> bool:
        return self.status not in ("passed", "skipped")


class Mismatch(Exception):
    """The check ran to its end, with no collective outstanding, and what it measured is wrong."""

    def __init__(self, message: str, figures: Figures) -> None:
        super().__init__(message)
        self.figures = figures


class Unsupported(Exception):
    """Eager PyTorch cannot do this here either, so there is nothing to compare with."""


def require(holds: bool, message: str, figures: Figures) -> None:
    if not holds:
        raise Mismatch(message, figures)
