"""Write a mean loss as a sum over a count, since the ranks have unequal numbers of labels."""

import operator
from dataclasses import replace

import torch

from autopar.ir import ops
from autopar.ir.facts import facts
from autopar.ir.program import Builder, Program
from autopar.passes.spmd.token_rules import LOSSES, reduction_position


def with_summed_losses(program: Program) -> Program:
    builder, means = Builder(), set()
    for node in program.nodes:
        copy = builder.copy(node)
        if ops.name_of(node) in LOSSES and node.args[position := reduction_position(node)] == ops.MEAN:
            copy.update_arg(position, ops.SUM)
            means.add(node)
        elif node.target is operator.getitem and node.args[0] in means and ops.literal(node) == 0:
            known = facts(node).laid_out("tp", "replicated")
            count = builder.call(operator.getitem, (copy.args[0], 1), known, name=f"{node.name}_count")
            builder.copies[node] = builder.call(torch.ops.aten.div.Tensor, (copy, count), facts(node), name="mean")
    return replace(program, graph=builder.graph)
