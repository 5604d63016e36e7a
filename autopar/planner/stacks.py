"""Shorten a model's long lists of identical blocks, so that a repeated block is traced once."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from torch import nn

from autopar.torch_private import own_modules

KEPT = 4
"""The first and the last block often differ from the rest, and those between them may be sharded in two ways."""
_NEGLIGIBLE_BUFFER_BYTES = 2**20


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

    def renamed(self, name: str, index: int) -> str:
        """The name that a module or parameter of one block has in block `index`."""
        own = self.index_of(name)
        assert own is not None
        return self.block(index) + name.removeprefix(self.block(own))


def find_stacks(model: nn.Module) -> list[Stack]:
    """The outermost lists in which all blocks but the first are alike, and none is shared."""
    stacks: list[Stack] = []
    for path, module in model.named_modules():
        is_list = isinstance(module, nn.ModuleList | nn.Sequential) and len(module) > KEPT
        if not is_list or any(each.index_of(path) is not None for each in stacks):
            continue
        blocks = list(own_modules(module).values())
        if list(own_modules(module)) != list(map(str, range(len(blocks)))) or None in blocks:
            continue
        kinds = {
            (type(each), tuple((name, p.shape, p.dtype, p.requires_grad) for name, p in each.named_parameters()))
            for each in blocks[1:]
            if each is not None
        }
        counted = sum(len(list(each.parameters())) for each in blocks if each is not None)
        if len(kinds) == 1 and counted == len(list(module.parameters())) > 0 and _can_stand_in(list(module.children())):
            stacks.append(Stack(path, len(blocks)))
    return stacks


def _can_stand_in(blocks: list[nn.Module]) -> bool:
    """Whether the blocks left out hide nothing: no large buffers, and no settings of their own such as a window."""
    kept = {id(each) for block in blocks[:KEPT] for each in block.buffers()}
    hidden = {id(each): each.nbytes for block in blocks[KEPT:] for each in block.buffers() if id(each) not in kept}
    settings = [_settings(block) for block in blocks[1:]]
    if sum(hidden.values()) > _NEGLIGIBLE_BUFFER_BYTES or any(each.keys() != settings[0].keys() for each in settings):
        return False
    columns = ([each[key] for each in settings] for key in settings[0])
    # A number that counts up by one is the block's index.
    return all(
        all(a == b for a, b in pairwise(values))
        or all(type(a) is type(b) is int and b == a + 1 for a, b in pairwise(values))
        for values in columns
    )


def _settings(block: nn.Module) -> dict[tuple[str, type, str], Any]:
    """Floats are left out: a rate or a scale changes no shape."""
    return {
        (path, type(module), name): value
        for path, module in block.named_modules()
        for name, value in vars(module).items()
        if all(isinstance(each, int | str | None) for each in (value if isinstance(value, tuple) else (value,)))
    }


@contextmanager
def shortened(model: nn.Module, stacks: list[Stack]) -> Iterator[None]:
    lists = [own_modules(model.get_submodule(stack.path)) for stack in stacks]
    left_out = [{name: blocks.pop(name) for name in list(blocks)[KEPT:]} for blocks in lists]
    try:
        yield
    finally:
        for blocks, rest in zip(lists, left_out, strict=True):
            blocks.update(rest)
