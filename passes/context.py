"""What a pass may consult, and where it records what it decided."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from autopar.cost_models.costs import CostModel
from autopar.cost_models.hardware import Cluster
from autopar.cost_models.profile import Profile
from autopar.ir.listing import format_seconds
from autopar.ir.pipeline import Cut
from autopar.ir.program import Program
from autopar.ir.sharding import Partition, Schedule
from autopar.ir.split import WeightSplit
from autopar.strategy import Strategy

Option = TypeVar("Option")
TIE = 0.02
"""Predicted times that differ by less than this share are a tie, which the option that needs less memory wins."""


def budget_bytes(strategy: Strategy, cluster: Cluster) -> int:
    return int(strategy.memory_budget or cluster.room_bytes(talking_axes(strategy, cluster)))


def talking_axes(strategy: Strategy, cluster: Cluster) -> int:
    """Along how many mesh axes a rank has others."""
    replicas = cluster.devices // (strategy.tp * strategy.pp)
    return sum(each > 1 for each in (replicas, strategy.tp, strategy.pp, strategy.cp, strategy.ep))


@dataclass(frozen=True)
class Decision:
    subject: str
    choice: str
    alternatives: tuple[str, ...] = ()
    """Each option that was weighed, with its predicted cost."""

    def __str__(self) -> str:
        return "\n".join((f"{self.subject}: {self.choice}", *(f"    {each}" for each in self.alternatives)))


@dataclass(frozen=True)
class Settled:
    """What all ranks agreed on earlier. A pass that finds its decision here must follow it."""

    splits: Mapping[int, WeightSplit] = field(default_factory=dict)
    experts: frozenset[int] = frozenset()
    partition: Partition | None = None
    schedule: Schedule | None = None
    recomputed: frozenset[str] | None = None
    """What the first tensor-parallel rank chose: a repeated collective must be repeated by all of them."""
    order: tuple[str, ...] | None = None
    """Likewise, so that all of them interleave their collectives with those between replicas alike."""
    cut: Cut | None = None
    decisions: Mapping[str, tuple[Decision, ...]] = field(default_factory=dict)
    """By pass, what it said when it decided."""


@dataclass
class Context:
    strategy: Strategy
    costs: CostModel
    settled: Settled = field(default_factory=Settled)
    decisions: list[Decision] = field(default_factory=list)
    finish: Callable[[Program], Program] = lambda program: program
    """A candidate as it would be after all passes, so that the running one can price it."""
    is_trial: bool = False
    """Whether the program is such a candidate. A pass then makes no use of the room that the budget leaves."""
    verifies: bool = True
    memo: dict[Hashable, Any] = field(default_factory=dict)
    """Results that several runs of the passes share."""

    @property
    def budget_bytes(self) -> int:
        return budget_bytes(self.strategy, self.costs.cluster)

    def profile(self, candidate: Program) -> Profile:
        return Profile(self.finish(candidate), self.costs)

    def record(self, subject: str, choice: str, *alternatives: str) -> None:
        self.decisions.append(Decision(subject, choice, alternatives))

    def choose(self, subject: str, seconds: Mapping[Option, float], labels: Mapping[Option, str]) -> Option:
        """The first of the fastest options. List them from the least memory to the most."""
        best = min(seconds.values())
        choice = next(option for option, cost in seconds.items() if cost <= best * (1 + TIE))
        weighed = ", ".join(f"{labels[option]} {format_seconds(cost)}" for option, cost in seconds.items())
        self.record(subject, labels[choice], *([weighed] if len(seconds) > 1 else []))
        return choice
