"""Shorten a model's long lists of blocks, so that each kind of block is traced a few times and not all."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import nn

from autopar.torch_private import own_modules

KEPT = 4
"""The fewest. The first and the last block often differ from the rest, and those between may be sharded in two ways."""
_NEGLIGIBLE_BUFFER_BYTES = 2**20
_DEPTH = "num_hidden_layers"


@dataclass(frozen=True)
class Stack:
    """A list of blocks at the module path `path`, of which the first `kept` are traced."""

    path: str
    families: tuple[int, ...]
    """Per block, a number that it shares with those that have the same parameters."""
    kinds: tuple[int, ...]
    """Likewise with those that also have the same settings, such as an attention window."""

    @property
    def depth(self) -> int:
        return len(self.kinds)

    @cached_property
    def lead(self) -> int:
        """How many blocks at the start stand only for themselves, as the dense ones before a run of experts do."""
        later = set(self.kinds[self.depth // 2 :])
        return max(1, next(index for index, kind in enumerate(self.kinds) if kind in later))

    @cached_property
    def kept(self) -> int:
        """Enough for each kind to come before the last one, which has the parameters of the model's last."""
        firsts = (self.kinds.index(kind, self.lead) for kind in set(self.kinds[self.lead :]))
        least = max(self.lead + KEPT - 1, max(firsts, default=0) + 2)
        return next((n for n in range(least, self.depth) if self.families[n - 1] == self.families[-1]), self.depth)

    def stand_in(self, index: int) -> int:
        """The traced block that does the work of the model's block `index`."""
        if index == self.depth - 1 and self.kinds[index] == self.kinds[self.kept - 1]:
            return self.kept - 1
        return index if index < self.lead else self.kinds.index(self.kinds[index], self.lead)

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
    """The outermost lists in which a few blocks can stand for all, and none is shared."""
    stacks: list[Stack] = []
    for path, module in model.named_modules():
        is_list = isinstance(module, nn.ModuleList | nn.Sequential) and len(module) > KEPT
        if not is_list or any(each.index_of(path) is not None for each in stacks):
            continue
        blocks = list(module.children())
        counted = sum(len(list(each.parameters())) for each in blocks)
        is_plain = list(own_modules(module)) == list(map(str, range(len(blocks))))
        if not is_plain or not counted == len(list(module.parameters())) > 0:
            continue
        families = _numbered([_parameters(each) for each in blocks])
        stack = Stack(path, families, _numbered(list(zip(families, _distinctions(blocks), strict=True))))
        if stack.kept < stack.depth and _hidden_buffer_bytes(blocks, stack.kept) <= _NEGLIGIBLE_BUFFER_BYTES:
            stacks.append(stack)
    return stacks


def _numbered(keys: Sequence[Hashable]) -> tuple[int, ...]:
    numbers: dict[Hashable, int] = {}
    return tuple(numbers.setdefault(each, len(numbers)) for each in keys)


def _parameters(block: nn.Module) -> Any:
    return type(block), tuple((name, p.shape, p.dtype, p.requires_grad) for name, p in block.named_parameters())


def _hidden_buffer_bytes(blocks: list[nn.Module], kept: int) -> int:
    seen = {id(each) for block in blocks[:kept] for each in block.buffers()}
    return sum({id(b): b.nbytes for block in blocks[kept:] for b in block.buffers() if id(b) not in seen}.values())


def _distinctions(blocks: list[nn.Module]) -> list[Hashable]:
    """Each block's settings, without the numbers that count up with its index."""
    settings = [_settings(block) for block in blocks]
    offsets: dict[Any, set[int | None]] = {}
    for index, own in enumerate(settings):
        for key, value in own.items():
            offsets.setdefault(key, set()).add(value - index if type(value) is int else None)
    counters = {key for key, found in offsets.items() if len(found) == 1 and None not in found}
    return [frozenset(item for item in own.items() if item[0] not in counters) for own in settings]


def _settings(block: nn.Module) -> dict[tuple[str, type, str], Any]:
    """Floats are left out: a rate or a scale changes no shape."""
    return {
        (path, type(module), name): value
        for path, module in block.named_modules()
        for name, value in vars(module).items()
        if all(isinstance(each, int | str | None) for each in (value if isinstance(value, tuple) else (value,)))
    }


@contextmanager
def shortened(model: nn.Module, stacks: list[Stack], in_configs: bool = False) -> Iterator[None]:
    """With `in_configs`, the config of a list's owner has the new depth too, for code that counts from the end."""
    with ExitStack() as undo:
        for stack in stacks:
            blocks = own_modules(model.get_submodule(stack.path))
            undo.callback(blocks.update, {name: blocks.pop(name) for name in list(blocks)[stack.kept :]})
            config = getattr(model.get_submodule(stack.path.rpartition(".")[0]), "config", None)
            if in_configs and getattr(config, _DEPTH, None) == stack.depth:
                undo.callback(setattr, config, _DEPTH, stack.depth)
                setattr(config, _DEPTH, stack.kept)
        yield
