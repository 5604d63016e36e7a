"""HTML in which every string is text unless `tag` made it, so that no name from a model can become markup."""

from collections.abc import Iterable, Sequence
from html import escape


class Markup(str):
    """Already escaped. Concatenating or formatting it gives a plain string, which is escaped again."""


def join(parts: Iterable[str]) -> Markup:
    return Markup("".join(each if isinstance(each, Markup) else escape(each, quote=False) for each in parts))


def tag(name: str, *children: str, **attributes: str | float) -> Markup:
    """`class_` is `class`, and `text_anchor` is `text-anchor`."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(value) if isinstance(value, str) else number(value)}"'
        for key, value in attributes.items()
    )
    return Markup(f"<{name}{written}>{join(children)}</{name}>")


def number(coordinate: float) -> str:
    return f"{coordinate:.1f}".removesuffix(".0")


def table(header: Sequence[str], rows: Iterable[Sequence[str]], style: str = "") -> Markup:
    head = tag("thead", tag("tr", *(tag("th", each) for each in header)))
    body = tag("tbody", *(tag("tr", *(tag("td", each) for each in row)) for row in rows))
    return tag("div", tag("table", head, body, class_=style), class_="scroll")


def caption(text: str) -> Markup:
    return tag("p", text, class_="caption")
