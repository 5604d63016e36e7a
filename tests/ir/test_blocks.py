"""Repeated blocks are found from the graph."""

from os.path import commonpath

import pytest
import torch
from torch import fx, nn

from autopar.cost_models.compute import work
from autopar.ir.blocks import Section, find_blocks
from autopar.ir.facts import facts
from autopar.ir.program import Program
from tests.passes.programs import from_zoo, traced
from tests.support.marks import sweep

BLOCKS = {
    "gpt2": ["transformer.h.0", "transformer.h.1"],
    "llama": ["model.layers.0", "model.layers.1"],
    "t5": ["encoder.block.0", "encoder.block.1", "decoder.block.0", "decoder.block.1"],
    "bert": ["bert.encoder.layer.0", "bert.encoder.layer.1"],
    "vit": ["vit.layers.0", "vit.layers.1"],
    "resnet": ["resnet.encoder.stages.0", "resnet.encoder.stages.1"],
    "mixtral": ["model.layers.0", "model.layers.1"],
    "lora_llama": ["base_model.model.model.layers.0", "base_model.model.model.layers.1"],
    "transformer_encoder": ["layers.0", "layers.1"],
    "nanogpt": ["blocks.0", "blocks.1"],
}


def is_heavy(node: fx.Node) -> bool:
    return work(node).flops != 0


def blocks_of(program: Program) -> list[Section]:
    nodes = [node for node in program.phase("forward") if node.op != "placeholder" and facts(node).value is not None]
    sections = find_blocks(nodes)
    assert [node for each in sections for node in each.nodes] == nodes
    return [each for each in sections if each.is_block]


def module_of(block: Section) -> str:
    return commonpath([facts(node).module.replace(".", "/") for node in block.nodes]).replace("/", ".")


@pytest.mark.parametrize("name", sweep(BLOCKS, ["nanogpt", "resnet"]))
def test_the_blocks_are_the_models_layers(name: str) -> None:
    found = list(map(module_of, blocks_of(from_zoo(name))))
    assert len(found) == len(BLOCKS[name])
    for module, layer in zip(found, BLOCKS[name], strict=True):
        assert f"{module}.".startswith(f"{layer}.")


def test_a_flat_chain_is_cut_into_the_square_root_of_its_products() -> None:
    chain = nn.Sequential(*(layer for _ in range(9) for layer in (nn.Linear(4, 4), nn.Tanh())))
    blocks = blocks_of(traced(chain, input=torch.ones(2, 4)))
    assert [sum(map(is_heavy, each.nodes)) for each in blocks] == [3, 3, 3]


def test_a_model_without_products_has_no_blocks() -> None:
    assert blocks_of(traced(nn.LayerNorm(4), input=torch.ones(2, 4))) == []
