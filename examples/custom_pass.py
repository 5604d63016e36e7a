"""A pass of your own: keep GELU's input for backward and compute its output again, instead of keeping both.

python examples/custom_pass.py
"""

from collections.abc import Mapping
from typing import Any

import torch
from gpt import GPT, GPTConfig
from torch import fx

import autopar

aten = torch.ops.aten


def recompute_gelu(module: fx.GraphModule, facts: Mapping[fx.Node, Any]) -> None:
    """Backward reads a view of each GELU's output, for the next layer's weight gradient. Give it a fresh one."""
    graph = module.graph
    for view in graph.find_nodes(op="call_function", target=aten.view.default):
        gelu, shape = view.args
        if gelu.target is not aten.gelu.default:
            continue
        for reader in [each for each in view.users if facts[each].phase == "backward"]:
            with graph.inserting_before(reader):
                again = graph.call_function(aten.gelu.default, gelu.args, gelu.kwargs)
                reader.replace_input_with(view, graph.call_function(aten.view.default, (again, shape)))


def saved_mib(model: torch.nn.Module, tokens: torch.Tensor) -> float:
    """What one forward keeps for its backward."""
    storages = {}

    def measure(tensor: torch.Tensor) -> torch.Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(measure, lambda tensor: tensor):
        model(tokens)
    return sum(storages.values()) / 2**20


def main() -> None:
    config = GPTConfig(layers=2)
    tokens = torch.randint(config.vocab_size, (8, config.context))
    passes = [autopar.Pass("recompute_gelu", after="capture", run=recompute_gelu)]

    report = autopar.verify(GPT(config), autopar.Strategy(zero=3), tokens, world_size=2, passes=passes)
    print(report)
    for label, given in (("without the pass", []), ("with the pass", passes)):
        model = autopar.compile(GPT(config), example_inputs=tokens, passes=given)
        print(f"Kept for backward {label}: {saved_mib(model, tokens):.1f} MiB")
    raise SystemExit(0 if report.ok else 1)


if __name__ == "__main__":
    main()
