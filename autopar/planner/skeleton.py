"""A stand-in program for decisions that must be made before the model is first called."""

import torch

from autopar.ir import ops
from autopar.ir.facts import Facts, Origin, TensorType
from autopar.ir.program import Builder, Parameter, Program

aten = torch.ops.aten


def skeleton(parameters: tuple[Parameter, ...], trains: bool = True) -> Program:
    """Reads each parameter once in construction order and makes its gradient in reverse, with no activations."""
    builder = Builder()
    types = [TensorType(each.shape, each.dtype) for each in parameters]
    weights = [
        builder.placeholder("weight", Facts(value, origin=Origin("parameter", index)))
        for index, value in enumerate(types)
    ]
    for index, weight in enumerate(weights):
        total = builder.call(aten.sum.default, (weight,), Facts(TensorType((), types[index].dtype)))
        builder.call(ops.result, (total, index), Facts())
    if not trains:
        return Program(builder.graph, parameters, is_traced=False)
    feeds = frozenset({0})
    scalar = TensorType((), torch.float32)
    tangent = builder.placeholder("tangent", Facts(scalar, "backward", origin=Origin("tangent", 0), feeds=feeds))
    for index in reversed(range(len(parameters))):
        if parameters[index].trainable:
            gradient = builder.call(
                aten.mul.Tensor, (weights[index], tangent), Facts(types[index], "backward", feeds=feeds)
            )
            builder.call(ops.gradient, (gradient, index), Facts(None, "backward", feeds=feeds))
    return Program(builder.graph, parameters, expected_results=feeds, is_traced=False)
