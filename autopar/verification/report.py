"""What `verify` found, as data and as text."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Difference:
    position: int
    """In running order, so that the ranks can agree on the first."""
    phase: str
    module: str
    source: str
    subject: str
    detail: str
    rank: int = 0


@dataclass(frozen=True)
class Check:
    """The verdict on the program after one pass."""

    name: str
    summary: str
    difference: Difference | None = None


@dataclass(frozen=True, repr=False)
class Report:
    """Print it, or read `ok`."""

    _headline: str
    _checks: tuple[Check, ...]
    _notes: tuple[str, ...]

    @property
    def ok(self) -> bool:
        return not any(each.difference for each in self._checks)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        width = max(len(each.name) for each in self._checks)
        lines = [self._headline, *(f"  {each.name:{width}}  {each.summary}" for each in self._checks), *self._notes]
        for check in self._checks:
            if found := check.difference:
                lines += [
                    f"FAILED: the first difference is after the pass {check.name}, in {found.phase}.",
                    f"  module  {found.module or '(the model)'}",
                    f"  source  {found.source or '(unknown)'}",
                    f"  value   {found.subject}, on rank {found.rank}",
                    f"  error   {found.detail}",
                ]
        return "\n".join((*lines, "OK: every pass agrees with the original model.") if self.ok else lines)
