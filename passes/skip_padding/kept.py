"""Write the nodes that list a sequence's kept tokens. They come first, so they may read the inputs alone."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from autopar.ir import ops
from autopar.ir.facts import Facts, Size, TensorType, counted, facts, shape
from autopar.ir.program import Builder
from autopar.kernels import masks, padding
from autopar.passes.skip_padding.needs import Need, Needs
from autopar.passes.skip_padding.tokens import TokenMap

aten = torch.ops.aten


class KeptTokens:
    def __init__(self, builder: Builder, early: Callable[[fx.Node], fx.Node], found: TokenMap, needs: Needs) -> None:
        self._builder, self._early, self._found, self._needs = builder, early, found, needs

    def _call(
        self, target: Any, args: tuple[Any, ...], sizes: Sequence[Size], dtype: torch.dtype = torch.bool
    ) -> fx.Node:
        return self._builder.call(target, args, Facts(TensorType(tuple(sizes), dtype), layouts={"dp": "split"}))

    def write(self, sequence: fx.Node, number: int) -> fx.Node:
        """A matrix with the sample and the position of each."""
        found, kept, blind = self._found, None, []
        masked = {
            (mask, shape(each.query)[2], found.sequence(each.query) is sequence): shape(each.value)
            for each, mask in self._needs.masked.items()
            if found.sequence(each.key) is sequence
        }
        for (mask, queries, is_own), (samples, _, keys, _) in masked.items():
            types = TensorType((samples, keys), torch.bool), TensorType((samples, queries), torch.bool)
            args = (mask.text, list(map(self._early, mask.leaves)), [samples, queries, keys], is_own)
            both = self._builder.call(masks.VISIBLE_KEYS, args, Facts(types, layouts={"dp": "split"}))
            seen, unseeing = (self._call(operator.getitem, (both, i), types[i].shape) for i in (0, 1))
            kept = seen if kept is None else self._call(aten.logical_or.default, (kept, seen), shape(seen))
            blind.append((unseeing, is_own))
        assert kept
        for need in dict.fromkeys(self._needs.needs[sequence]):
            kept = self._call(padding.with_tokens, (kept, *self._numbers(need, kept)), shape(kept))
        for unseeing, is_own in blind:
            kept = self._call(padding.with_samples_of, (kept, unseeing, is_own), shape(kept))
        kept = self._call(padding.at_least_one, (kept,), shape(kept))
        count = counted(f"tokens_{number}", facts(kept).value.numel)
        return self._call(aten.nonzero.default, (kept,), (count, 2), torch.int64)

    def _numbers(self, need: Need, like: fx.Node) -> tuple[fx.Node, fx.Node | None]:
        """The ops that pick rows are run on the tokens' numbers."""
        tokens = self._found.tokens[need.source]
        sizes = [size if dim in tokens.dims else 1 for dim, size in enumerate(shape(need.source))]
        numbers = self._call(padding.token_numbers, (like, sizes, *tokens.arguments), sizes, torch.int64)
        for move in need.moves:
            sizes = [*shape(move)[:-1], 1]
            if ops.is_reshape(move):
                numbers = self._call(aten.reshape.default, (numbers, sizes), sizes, torch.int64)
            elif ops.name_of(move) in ("slice", "select", "index", "index_select"):
                args = (numbers, *fx.map_arg(move.args[1:], self._early))
                numbers = self._call(move.target, args, sizes, torch.int64)
        if need.condition is None:
            return numbers, None
        condition = self._call(aten.ne.Scalar, (self._early(need.condition), need.unless), shape(need.condition))
        if need.is_per_row:
            numbers = self._call(aten.reshape.default, (numbers, sizes[:-1]), sizes[:-1], torch.int64)
        return numbers, condition
