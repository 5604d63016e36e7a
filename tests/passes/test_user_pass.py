"""Users' passes get an ordinary GraphModule, and what they leave is a program again or is refused."""

import copy
import operator

import pytest
import torch
import torch.distributed as dist

import autopar
from autopar import Cluster, Pass, Strategy
from autopar.ir import ops
from autopar.ir.facts import facts
from autopar.ir.listing import listing
from autopar.planner.degrees import with_degrees
from autopar.planner.estimator import Estimator
from autopar.planner.resolve import resolve
from autopar.planner.workload import GivenTrace
from tests.capture.test_refusals import refuse_compile
from tests.passes.programs import from_zoo
from tests.support.zoo import ZOO, loss_of

aten = torch.ops.aten
MLP = ZOO["mlp"]


def outcomes_with(*passes, model="mlp", world_size=2, **fields):
    program = from_zoo(model)
    strategy = with_degrees(Strategy(zero=3, **fields), world_size)
    resolution = resolve(strategy, Estimator(GivenTrace(program), Cluster.load(f"{world_size}xa100")), passes)
    return {each.name: each for each in resolution.run_passes(program, 0)}


def after_first(target, build):
    """A pass function that sends the first `target` node's value through what `build(graph, node)` adds."""

    def run(module, known):
        node = next(each for each in module.graph.nodes if each.target is target)
        readers = list(node.users)
        with module.graph.inserting_before(node.next):
            added = build(module.graph, node)
        for reader in readers:
            reader.replace_input_with(node, added)

    return run


def nothing(module, known):
    return None


def test_passes_run_after_the_one_they_name_in_the_order_given():
    passes = [Pass("a", "capture", nothing), Pass("b", "capture", nothing), Pass("c", "a", nothing)]
    assert list(outcomes_with(*passes))[:4] == ["capture", "a", "c", "b"]


@pytest.mark.parametrize("after", ["capture", "bucket_communication"])
def test_a_copy_with_dead_code_removed_is_the_same_program(after):
    def tidy(module, known):
        module = copy.deepcopy(module)
        module.graph.eliminate_dead_code()
        module.recompile()
        return module

    outcomes = outcomes_with(Pass("tidy", after, tidy), model="nanogpt", world_size=4, tp=2, sequence_parallel=True)
    assert listing(outcomes["tidy"].program) == listing(outcomes[after].program)


def test_facts_are_read_only_and_describe_the_node():
    seen = []
    outcomes_with(Pass("look", "capture", lambda _, known: seen.extend(known[n] for n in known if n.name == "addmm")))
    first = seen[-1]
    assert (first.module, first.phase, first.dtype) == ("first", "forward", torch.float64)
    assert (str(first.shape), dict(first.layout)) == (
        "(batch*seq, 20)",
        {"dp": "split"} | dict.fromkeys(("tp", "cp", "ep"), "replicated"),
    )
    assert "zoo.py:" in first.source
    with pytest.raises(AttributeError):
        first.module = "other"


@pytest.mark.parametrize(
    "build",
    [
        lambda graph, node: graph.call_function(aten.mul.Tensor, (node, 2)),
        lambda graph, node: graph.call_function(operator.mul, (node, 2)),
        lambda graph, node: graph.call_method("double", (graph.call_method("float", (node,)),)),
        lambda graph, node: graph.call_function(operator.getitem, (graph.call_function(torch.sort, (node,)), 0)),
    ],
    ids=["aten", "operator", "method", "tuple"],
)
def test_added_nodes_are_aten_ops_with_the_facts_of_what_they_replace(build):
    outcomes = outcomes_with(Pass("mine", "capture", after_first(aten.tanh_backward.default, build)))
    given = {node.name: node for node in outcomes["capture"].program.nodes}
    added = [node for node in outcomes["mine"].program.nodes if node.name not in given]
    assert facts(added[-1]) == facts(given["tanh_backward"])
    assert added[0].target.namespace == "aten"


def drop_gradient(module, known):
    module.graph.output_node().args = ((),)
    module.graph.erase_node(module.graph.find_nodes(op="call_function", target=ops.gradient)[0])


def adding(target, *args, to=aten.tanh.default):
    return after_first(to, lambda graph, node: graph.call_function(target, (node, *args)))


@pytest.mark.parametrize(
    ("run", "words"),
    [
        (lambda module, known: 1 / 0, "test_user_pass.py:.*ZeroDivisionError"),
        (lambda module, known: module.graph, "returned a Graph"),
        (adding(aten.mul_.Tensor, 2), "in place"),
        (adding(aten.sum.default), "does not run"),
        (adding(torch.Tensor.float, to=aten.sum.dim_IntList), "Keep the shape and dtype"),
        (adding(lambda value: None), "never run"),
        (after_first(aten.tanh.default, lambda graph, node: graph.placeholder("extra")), "placeholder"),
        (drop_gradient, "gradient node is gone"),
    ],
)
def test_a_broken_pass_is_refused_by_name(run, words):
    with pytest.raises(autopar.AutoparError, match=f"pass mine.*({words})"):
        outcomes_with(Pass("mine", "capture", run))


def fail_on_rank_one(module, known):
    assert dist.get_rank() == 0, "not here"


def refusals():
    mine, other = Pass("mine", "capture", nothing), Pass("mine", "capture", drop_gradient)
    cases = {
        "Did you mean 'capture'": [Pass("mine", "captur", nothing)],
        "Two passes": [mine, mine],
        "list of autopar.Pass": [nothing],
        "not here": [Pass("mine", "capture", fail_on_rank_one)],
        "absent": [mine] * dist.get_rank(),
        "drop_gradient": [other if dist.get_rank() else mine],
    }
    for words, passes in cases.items():
        assert words in refuse_compile(MLP, {"zero": 3}, example_inputs=MLP.batch(), passes=passes)


def test_bad_passes_are_refused_on_every_rank_with_the_model_untouched(ranks):
    ranks.run(2, refusals)


def train_with_doubled_gradient(folder):
    def double(module, known):
        assert any(node.target is aten.tanh.default for node in module.graph.nodes), "given the skeleton"
        after_first(aten.tanh_backward.default, lambda g, node: g.call_function(twice, (node,)))(module, known)

    def twice(value):
        return 2 * value

    eager = MLP.model()
    model = autopar.compile(MLP.model(), {"zero": 3}, passes=[Pass("double", "capture", double)], dump_dir=folder)
    for each in (eager, model):
        loss_of(each(**MLP.batch())).backward()
    for name, factor in (("first.weight", 2), ("head.weight", 1)):
        torch.testing.assert_close(model.get_parameter(name).grad.whole(), factor * eager.get_parameter(name).grad)
    return model.explain()


def test_a_local_pass_changes_training_and_shows_in_explain_and_dumps(ranks, tmp_path):
    assert "double:\n  nodes: 1 added, 0 removed" in ranks.run(2, train_with_doubled_gradient, tmp_path)[0]
    (diff,) = tmp_path.glob("*_double.diff")
    assert "= twice(tanh_backward)" in diff.read_text()
