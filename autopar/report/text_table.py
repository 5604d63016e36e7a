"""Plain aligned text, so that nothing is cut off in a narrow terminal, a pipe or a log."""

from collections.abc import Sequence


def text_table(rows: Sequence[Sequence[str]], labels: int = 0) -> str:
    """The first `labels` columns are aligned on the left."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligns = [str.ljust if index < labels else str.rjust for index in range(len(widths))]
    return "\n".join(
        "  ".join(align(cell, width) for align, cell, width in zip(aligns, row, widths, strict=True)).rstrip()
        for row in rows
    )
