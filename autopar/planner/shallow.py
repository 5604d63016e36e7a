"""Shorten a model's long lists of identical blocks, so that a repeated block is traced once."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torch import nn

KEPT = 3
"""The first and the last block often differ from the rest, so the one between them stands for all the others."""


@dataclass(frozen=True)
class Stack:
    """A list of `depth` blocks at the module path `path`."""

    path: str
    depth: int

    def block(self, index: int) -> str:
        return f"{self.path}.{index}".lstrip(".")

    def index_of(self, name: str) -> int | None:
        """The block that a module or parameter is in."""
        prefix = f"{self.path}.".lstrip(".")
        head = name.removeprefix(prefix).partition(".")[0]
        return int(head) if name.startswith(prefix) and head.isdigit() else None

    def stand_in(self, name: str) -> tuple[str, int] | None:
        """The name in the shortened model, and which repetition of the middle block it is."""
        if (index := self.index_of(name)) is None:
            return None
        kept = 0 if index == 0 else 2 if index == self.depth - 1 else 1
        return self.block(kept) + name.removeprefix(self.block(index)), index - 1 if kept == 1 else 0


def find_stacks(model: nn.Module) -> list[Stack]:
    """The outermost lists in which all blocks but the first have the same parameters, and none is shared."""
    stacks: list[Stack] = []
    for path, module in model.named_modules():
        is_list = isinstance(module, nn.ModuleList | nn.Sequential) and len(module) > KEPT
        if not is_list or any(each.index_of(path) is not None for each in stacks):
            continue
        blocks = list(module._modules.values())
        if list(module._modules) != list(map(str, range(len(blocks)))) or None in blocks:
            continue
        kinds = {
            (type(each), tuple((name, p.shape, p.dtype, p.requires_grad) for name, p in each.named_parameters()))
            for each in blocks[1:]
            if each is not None
        }
        counted = sum(len(list(each.parameters())) for each in blocks if each is not None)
        if len(kinds) == 1 and counted == len(list(module.parameters())) > 0:
            stacks.append(Stack(path, len(blocks)))
    return stacks


@contextmanager
def shortened(model: nn.Module, stacks: list[Stack]) -> Iterator[None]:
    lists = [model.get_submodule(stack.path) for stack in stacks]
    originals = [each._modules for each in lists]
    try:
        for each, blocks in zip(lists, originals, strict=True):
            vars(each)["_modules"] = OrderedDict(list(blocks.items())[:KEPT])
        yield
    finally:
        for each, blocks in zip(lists, originals, strict=True):
            vars(each)["_modules"] = blocks
