"""Turn symbolic sizes into numbers."""

from collections.abc import Mapping

import sympy

from autopar.ir.facts import Counted, Size


class Sizes:
    """Evaluates expressions at one batch and sequence size. A graph repeats few expressions many times."""

    def __init__(self, values: Mapping[sympy.Symbol, int], shares: Mapping[sympy.Symbol, float] | None = None) -> None:
        """`shares` scales the sizes that the graph counts as it runs."""
        self._shares = shares or {}
        self._values = {symbol: sympy.Integer(value) for symbol, value in values.items()}
        # A size that depends on data, such as that of `x[mask]`, is priced as one element per token.
        self._unknown = sympy.prod(list(self._values.values())[:2])
        self._known: dict[sympy.Expr, int] = {}

    def __call__(self, size: Size) -> int:
        if isinstance(size, int):
            return size
        if size not in self._known:
            values = {symbol: self._values.get(symbol, self._unknown) for symbol in size.free_symbols}
            self._known[size] = int(
                self._scaled(size).xreplace({key: sympy.Integer(value) for key, value in values.items()})
            )
        return self._known[size]

    def _scaled(self, size: sympy.Expr) -> sympy.Expr:
        if not self._shares:
            return size
        return size.replace(Counted, lambda symbol, most: sympy.ceiling(most * self._shares.get(symbol, 1)))
