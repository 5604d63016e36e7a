"""The race's results as Markdown."""

import statistics

from contenders import BASELINE, CONTENDERS
from turns import Measurement

LOSS_TOLERANCE = 1e-3


def diverged(results: dict[str, Measurement]) -> list[str]:
    """Name the contenders whose loss differs from that of the others that saw the same batches."""
    split = {name: result.loss for name, result in results.items() if CONTENDERS[name].tensor_parallel}
    averaged = {name: result.loss for name, result in results.items() if name not in split and name != BASELINE.name}
    # Rank 0 of the baseline is a single process on the batch that tensor-parallel ranks share.
    alone = results[BASELINE.name].losses[0] if BASELINE.name in results else None
    return differing(averaged, averaged.get("ddp")) + differing(split, alone)


def differing(losses: dict[str, float], expected: float | None) -> list[str]:
    if not losses:
        return []
    if expected is None:
        expected = statistics.median_low(losses.values())
    return [name for name, loss in losses.items() if not abs(loss - expected) <= LOSS_TOLERANCE]  # NaN differs too


def results_table(names: list[str], results: dict[str, Measurement]) -> str:
    header = ["System", "Median ms", "Range ms", "Times no communication", "Peak MiB per rank", "Loss", "Collectives"]
    baseline = results.get(BASELINE.name)
    wrong = diverged(results)
    rows = []
    for name in names:
        contender = CONTENDERS[name]
        if name not in results:
            rows.append([f"{contender.title} (skipped: {contender.package} is not installed)"] + [""] * len(header[1:]))
            continue
        result = results[name]
        rows.append(
            [
                contender.title,
                f"{result.median_seconds * 1000:.0f}",
                f"{min(result.step_seconds) * 1000:.0f} to {max(result.step_seconds) * 1000:.0f}",
                f"{result.median_seconds / baseline.median_seconds:.2f}" if baseline else "",
                f"{result.peak_bytes / 2**20:.0f}",
                f"{result.loss:.4f}" + (" (differs)" if name in wrong else ""),
                "" if result.collectives is None else str(result.collectives),
            ]
        )
    return markdown_table(header, rows, text_columns=1)


def speedup_table(results: dict[str, Measurement]) -> str:
    rows = [
        [
            CONTENDERS[name].title,
            CONTENDERS[rival].title,
            f"{results[rival].median_seconds / result.median_seconds:.2f}",
            f"{result.peak_bytes / results[rival].peak_bytes:.2f}",
        ]
        for name, result in results.items()
        for rival in CONTENDERS[name].rivals
        if rival in results
    ]
    return (
        markdown_table(["Ours", "Against", "Times as fast", "Times the memory"], rows, text_columns=2) if rows else ""
    )


def markdown_table(header: list[str], rows: list[list[str]], *, text_columns: int) -> str:
    """Pad the cells so that the table also reads well in a terminal, with numbers to the right."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * (width - 1) + ("-" if index < text_columns else ":") for index, width in enumerate(widths)]

    def line(cells: list[str]) -> str:
        padded = (cell.ljust(widths[i]) if i < text_columns else cell.rjust(widths[i]) for i, cell in enumerate(cells))
        return f"| {' | '.join(padded)} |"

    return "\n".join(map(line, [header, rule, *rows]))
