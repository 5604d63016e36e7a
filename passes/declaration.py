"""How a built-in pass says where it stands, what it needs and what it settles."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from autopar.ir.program import Program
from autopar.passes.context import Context

Run: TypeAlias = Callable[[Program, Context], Program]
Scope: TypeAlias = Literal["model", "kind of call", "group"]
"""What shares a decision: all traces on all ranks; the data-parallel ranks' calls with one grad mode and one set of
trainable parameters; or one trace on the ranks of a tensor-parallel group."""


@dataclass(frozen=True)
class Declaration:
    name: str
    run: Run
    after: str | None
    """The pass that it follows."""
    needs: tuple[str, ...] = ()
    """The fields of `Program` that an earlier pass must have settled."""
    settles: Mapping[str, Scope] = field(default_factory=dict)
    """The fields of `Program` that it decides. Once one is in `Context.settled`, it follows that."""
    reports: Mapping[str, str] = field(default_factory=dict)
    """The fields of `Strategy` whose `"auto"` value is shown with its decisions, each with a title."""
    is_local: bool = False
    """Whether its result serves any sizes, any sharding of the state and any pipeline."""
    form: Callable[[Program, Context], Hashable] | None = None
    """What it decides by the sizes of a call, whatever the budget. Sizes of another form run the passes again."""


DECLARED: dict[str, Declaration] = {}


def compiler_pass(after: str | None, **declared: Any) -> Callable[[Run], Run]:
    """Make a function a pass of its name. Every module and package in `passes/` is searched for them."""

    def declare(run: Run) -> Run:
        DECLARED[run.__name__] = Declaration(run.__name__, run, after, **declared)
        return run

    return declare
