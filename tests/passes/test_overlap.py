"""What the overlap pass puts between a start and its wait."""

from dataclasses import replace

from autopar.cost_models.prediction import predict_alone
from autopar.ir import ops
from tests.passes.programs import from_zoo, resolved


def products_under_collectives(program):
    order = list(program.nodes)
    spans = (order[order.index(start) : order.index(*start.users)] for start in program.calls(ops.start_all_reduce))
    return sum(node.target is ops.write_product for span in spans for node in span)


def test_weight_gradients_run_while_input_gradients_are_summed_and_collectives_keep_their_order():
    program = from_zoo("llama")
    resolution = resolved(program, 2, tp=2, sequence_parallel=False)
    unmoved = replace(resolution.settled, order=())
    before, after = (resolution.run_passes(program, 0, each)[-1].program for each in (unmoved, resolution.settled))
    assert products_under_collectives(before) == 0 < products_under_collectives(after)
    starts = [[node.name for node in each.nodes if node.target in ops.STARTS] for each in (before, after)]
    assert starts[0] == starts[1]
    costs = resolution.costs(program)
    assert predict_alone(after, costs).step_seconds < predict_alone(before, costs).step_seconds
