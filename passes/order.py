"""Put the declared passes in order, and run them. Nothing here knows one by name."""

import importlib
import pkgutil
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from autopar import passes as package
from autopar.errors import VerifierError
from autopar.ir.mesh import SPLITTING_AXES
from autopar.ir.program import Program
from autopar.ir.verifier import verify
from autopar.passes.context import Context, Decision, Settled
from autopar.passes.declaration import DECLARED, Declaration, Scope, compiler_pass
from autopar.passes.user_pass import run_user_pass
from autopar.passes.user_pass.definition import Pass


@dataclass(frozen=True)
class Outcome:
    """What one pass made and decided."""

    name: str
    program: Program
    decisions: tuple[Decision, ...]


@compiler_pass(after=None, is_local=True)
def capture(program: Program, context: Context) -> Program:
    """Stands for the trace itself, so that it is verified and dumped, and a pass can follow it."""
    return program


def in_order(declared: Collection[Declaration], after: str | None = None) -> list[Declaration]:
    """Each pass right after the one that it names. Of several that name one, those with the fewest followers lead."""
    branches = [[each, *in_order(declared, each.name)] for each in declared if each.after == after]
    return [each for branch in sorted(branches, key=len) for each in branch]


def _built_in() -> tuple[Declaration, ...]:
    for module in pkgutil.iter_modules(package.__path__):
        importlib.import_module(f"{package.__name__}.{module.name}")
    ordered, settled = in_order(DECLARED.values()), set[str]()
    for each in DECLARED.values():
        if each not in ordered:
            raise VerifierError(f"The pass {each.name} follows {each.after!r}, which does not lead back to capture.")
    for each in ordered:
        if missing := set(each.needs) - settled:
            raise VerifierError(f"The pass {each.name} needs {', '.join(missing)}, which no pass before it settles.")
        settled.update(each.settles)
    return tuple(ordered)


PASSES = _built_in()


def with_user_passes(order: Sequence[Declaration], passes: Sequence[Pass]) -> list[Declaration]:
    """Each comes right after the one that it follows, or after those listed earlier that do."""

    def followers(name: str) -> list[Declaration]:
        own = (Declaration(each.name, partial(run_user_pass, each), name) for each in passes if each.after == name)
        return [step for each in own for step in (each, *followers(each.name))]

    return [step for each in order for step in (each, *followers(each.name))]


def until_settled(order: Sequence[Declaration], scope: Scope) -> Sequence[Declaration]:
    """Without the passes after the last one that decides for `scope`."""
    deciding = [position for position, each in enumerate(order) if scope in each.settles.values()]
    return order[: deciding[-1] + 1] if deciding else ()


def settled_by(outcomes: Sequence[Outcome], earlier: Settled, *scopes: Scope) -> Settled:
    """`earlier`, and what these outcomes have decided for the given scopes."""
    values, decisions = {}, dict(earlier.decisions)
    for outcome in outcomes:
        settles = DECLARED[outcome.name].settles if outcome.name in DECLARED else {}
        for name, scope in settles.items():
            if scope in scopes:
                values[name] = getattr(outcome.program, name)
                decisions[outcome.name] = outcome.decisions
    return replace(earlier, decisions=decisions, **values)


def form_of(program: Program, context: Context) -> Hashable:
    return tuple(each.form(program, context) for each in PASSES if each.form)


def run_passes(order: Sequence[Declaration], program: Program, context: Context) -> list[Outcome]:
    outcomes: list[Outcome] = []
    for position, step in enumerate(order):
        later = [each for each in order[position + 1 :] if each.name in DECLARED]
        own = replace(context, decisions=[], finish=partial(_on_trial, later, context))
        before, program = program, _run(step, program, own)
        if context.verifies and (program.graph is not before.graph or not outcomes):
            try:
                verify(program)
            except VerifierError as error:
                raise VerifierError(f"After the pass {step.name}: {error}") from None
        outcomes.append(Outcome(step.name, program, context.settled.decisions.get(step.name, tuple(own.decisions))))
    return outcomes


def _on_trial(later: Sequence[Declaration], context: Context, candidate: Program) -> Program:
    outcomes = run_passes(later, candidate, replace(context, is_trial=True, verifies=False))
    return outcomes[-1].program if outcomes else candidate


def _run(step: Declaration, program: Program, context: Context) -> Program:
    if not step.is_local:
        return step.run(program, context)
    strategy, mesh = context.strategy, program.mesh
    asked = (
        strategy.precision,
        strategy.skip_padding,
        strategy.sequence_parallel,
        repr([(k, v.get("tp")) for k, v in strategy.overrides.items() if "tp" in v]),
    )
    where = (*(mesh.place(axis, program.rank) for axis in SPLITTING_AXES), mesh.size("pp") > 1)
    key = (step.name, program.graph, asked, where, step.form and step.form(program, context))
    if key not in context.memo:
        context.memo[key] = (step.run(program, context), tuple(context.decisions))
    made, context.decisions[:] = context.memo[key]
    return replace(program, graph=made.graph, parameters=made.parameters, splits=made.splits, experts=made.experts)
