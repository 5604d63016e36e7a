"""What the recompute pass keeps, and where it puts what it repeats."""

import operator

import pytest
from torch import fx

from autopar.cost_models.profile import Profile
from autopar.ir import ops
from autopar.ir.facts import facts
from autopar.ir.program import Program
from autopar.runtime.execute.emit import saved_values
from tests.passes.programs import after_passes, from_zoo, resolved, traced
from tests.support.marks import sweep
from tests.support.zoo import HIDDEN, ZOO

LAYERS = {"nanogpt": "blocks.", "gpt2": "transformer.h.", "llama": "model.layers."}


def kept(program: Program) -> set[fx.Node]:
    """The activations that outlive forward."""
    return {base for each in saved_values(program) if (base := ops.view_base(each)).op != "placeholder"}


def repeated(program: Program) -> list[fx.Node]:
    return [node for node in program.phase("backward") if node.name.endswith("_again")]


def peak_bytes(program: Program) -> int:
    return Profile(program, resolved(from_zoo("nanogpt"), 1).costs(program)).peak_bytes


@pytest.mark.parametrize("name", sweep(LAYERS, ["nanogpt"]))
def test_full_keeps_of_a_block_only_what_it_hands_to_the_next(name: str) -> None:
    program = after_passes(from_zoo(name), 1, recompute="full")
    forward = program.phase("forward")
    for layer in (f"{LAYERS[name]}{index}." for index in range(2)):
        inside = [node for node in forward if f"{facts(node).module}.".startswith(layer)]
        outputs = {ops.view_base(each) for node in set(forward) - set(inside) for each in node.all_input_nodes}
        survivors = kept(program).intersection(inside)
        assert survivors <= outputs
        # Llama's final norm keeps a float32 copy of the last block's output instead.
        is_copied = (name, layer) == ("llama", "model.layers.1.")
        assert [facts(each).value.shape[-1] for each in survivors] == ([] if is_copied else [HIDDEN])


def test_selective_repeats_no_product_with_a_weight() -> None:
    program = after_passes(from_zoo("nanogpt"), 1, recompute="selective")
    names = set(map(ops.name_of, repeated(program)))
    assert "gelu" in names
    assert names.isdisjoint({"mm", "addmm"})


@pytest.mark.parametrize(
    ("name", "mode"),
    sweep(
        [(name, mode) for name in ("nanogpt", "llama", "resnet") for mode in ("selective", "full")],
        [("nanogpt", "selective"), ("nanogpt", "full")],
    ),
)
def test_recomputation_sits_right_before_its_first_use(name: str, mode: str) -> None:
    resolution = resolved(from_zoo(name), 1, recompute=mode)
    outcomes = resolution.run_passes(from_zoo(name), 0, resolution.settled)
    (program,) = (each.program for each in outcomes if each.name == "recompute")
    again, pending = set(repeated(program)), []
    assert again
    for node in program.phase("backward"):
        if node in again:
            pending.append(node)
        else:
            needed = set(node.all_input_nodes)
            for each in reversed(pending):
                # A tuple is taken apart at once, so that its elements can be freed one by one.
                assert each in needed or each.target is operator.getitem, f"{each} is early: {node} does not need it"
                needed.update(each.all_input_nodes)
            pending = []
    assert not pending


def test_auto_repeats_nothing_until_the_budget_demands_it() -> None:
    program = traced(ZOO["nanogpt"].model(), **ZOO["nanogpt"].batch(size=8, length=32))
    needed_bytes = peak_bytes(after_passes(program, 1, recompute="none", bucket_mb=0))
    assert not repeated(after_passes(program, 1, memory_budget=needed_bytes, bucket_mb=0))
    tighter = after_passes(program, 1, memory_budget=needed_bytes - 1, bucket_mb=0)
    assert peak_bytes(tighter) < needed_bytes
    assert 0 < len(repeated(tighter)) < len(repeated(after_passes(program, 1, recompute="full")))
