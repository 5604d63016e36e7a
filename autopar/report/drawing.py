"""The parts that the SVG charts share: frame, axes, stacked areas and legends."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from autopar.ir.listing import format_bytes
from autopar.report.markup import Markup, join, number, tag

LEFT, RIGHT, TOP = 110, 1070, 22


def chart(description: str, height: int, *parts: str) -> Markup:
    drawn = tag("svg", *parts, viewBox=f"0 0 {RIGHT + 10} {height}", role="img", aria_label=description, class_="chart")
    return tag("div", drawn, class_="scroll")


def label(text: str, x: float, y: float, anchor: str = "middle", style: str = "") -> Markup:
    return tag("text", text, x=x, y=y, text_anchor=anchor, class_=style)


def legend(entries: Iterable[tuple[str, str]]) -> Markup:
    """From pairs of a style and its meaning."""
    return tag("div", *(tag("span", tag("i", class_=style), text) for style, text in entries), class_="legend")


def ticks(largest: float) -> list[float]:
    """Three to six round values from zero."""
    if largest <= 0:
        return [0.0]
    power = 10.0 ** math.floor(math.log10(largest / 6))
    step = next(each * power for each in (1, 2, 5, 10) if each * power * 6 >= largest)
    return [index * step for index in range(int(largest / step) + 1)]


def byte_axis(top_bytes: float, bottom: float) -> Markup:
    name = format_bytes(top_bytes).split()[1]
    unit = 1024 ** ("B", "KiB", "MiB", "GiB", "TiB").index(name)
    parts = []
    for tick in ticks(top_bytes / unit):
        y = bottom - tick * unit / top_bytes * (bottom - TOP)
        parts += [tag("line", x1=LEFT, x2=RIGHT, y1=y, y2=y), label(f"{tick:g} {name}", LEFT - 8, y + 4, "end")]
    return join(parts)


def time_axis(seconds: float, bottom: float) -> Markup:
    unit, name = (1.0, "s") if seconds >= 1 else (1e-3, "ms")
    parts = []
    for tick in ticks(seconds / unit):
        x = LEFT + tick * unit / seconds * (RIGHT - LEFT)
        parts.append(tag("line", x1=x, x2=x, y1=bottom - 6, y2=bottom, class_="divide"))
        parts.append(label(f"{tick:g} {name}", x, bottom + 14, "middle" if x < RIGHT - 30 else "end"))
    return join(parts)


def stacked(layers: Mapping[str, np.ndarray], edges: Sequence[float], bottom: float, scale: float) -> Markup:
    """Columns between `edges`, with the first layer lowest. Each is drawn from the bottom, over the taller ones."""
    tops = np.cumsum(list(layers.values()), axis=0)
    areas = [
        _area(style, edges, bottom - top * scale, bottom)
        for (style, layer), top in zip(layers.items(), tops, strict=True)
        if layer.any()
    ]
    return join(reversed(areas))


def _area(style: str, edges: Sequence[float], levels: np.ndarray, bottom: float) -> Markup:
    path, level = [f"M{number(edges[0])} {number(bottom)}"], number(bottom)
    for x, y in zip(edges, map(number, levels), strict=False):
        if y != level:
            path.append(f"H{number(x)}V{(level := y)}")
    return tag("path", d=f"{''.join(path)}H{number(edges[-1])}V{number(bottom)}Z", class_=style)


def heaviest_per_column(totals: np.ndarray, columns: int) -> list[int]:
    """The index of the largest value in each column, so that downsampling never hides a peak."""
    groups = np.array_split(np.arange(len(totals)), min(columns, len(totals)))
    return [int(each[np.argmax(totals[each])]) for each in groups]
