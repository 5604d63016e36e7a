"""The frame of the page and its style, light and dark."""

import os
from collections.abc import Mapping
from pathlib import Path

from autopar.report.markup import Markup, join, tag

_STYLE = Markup("""
:root { color-scheme: light dark; --page: #fff; --ink: #1c2128; --faint: #59636e; --rule: #d8dee4; --panel: #f4f6f8;
  --bad: #c4262e; --good: #17753a; --blue: #3b76b8; --sky: #8fbde6; --amber: #e5a23a; --green: #3f9f7c;
  --violet: #a274c4; }
@media (prefers-color-scheme: dark) {
  :root { --page: #11151b; --ink: #e3e8ee; --faint: #9aa5b1; --rule: #303843; --panel: #1a2028; --bad: #ff8078;
    --good: #62cf85; --amber: #d39634; --sky: #7facd6; } }
body { margin: 0 auto; padding: 24px 20px 60px; max-width: 1080px; background: var(--page); color: var(--ink);
  font: 15px/1.5 system-ui, sans-serif; overflow-wrap: break-word; }
h1 { font-size: 24px; margin: 0 0 4px; }
h2 { font-size: 18px; margin: 36px 0 4px; }
nav a { color: inherit; margin-right: 16px; }
.lead { white-space: pre-line; margin: 4px 0 8px; }
.caption, .aside { color: var(--faint); font-size: 14px; }
.caption { margin: 4px 0 10px; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; width: 100%; font-size: 13px; font-variant-numeric: tabular-nums; }
th, td { padding: 5px 7px; border-bottom: 1px solid var(--rule); text-align: left; vertical-align: top; }
th { color: var(--faint); font-weight: 600; vertical-align: bottom; }
td { white-space: pre-line; }
.figures th, .figures td { text-align: right; }
.figures td { white-space: nowrap; }
.figures:not(.rest) tbody tr:first-child { background: var(--panel); font-weight: 600; }
.figures svg { vertical-align: middle; }
.over { color: var(--bad); }
svg.chart { display: block; width: 100%; min-width: 720px; }
svg text { fill: var(--faint); font-size: 13px; }
svg line { stroke: var(--rule); }
svg line.budget { stroke: var(--bad); stroke-width: 1.5; stroke-dasharray: 6 4; }
svg line.divide { stroke: var(--faint); stroke-dasharray: 2 3; }
svg text.over { fill: var(--bad); }
svg circle { fill: var(--ink); }
.lane { fill: var(--panel); }
.legend { font-size: 13px; margin: 4px 0; }
.legend span { display: inline-block; margin-right: 18px; }
.legend i { display: inline-block; width: 11px; height: 11px; margin-right: 6px; background: var(--colour); }
svg path { fill: var(--colour); }
.weights, .forward { --colour: var(--blue); }
.optimizer, .backward { --colour: var(--sky); }
.gradients, .update { --colour: var(--green); }
.activations, .returning { --colour: var(--amber); }
.communication { --colour: var(--violet); }
.scratch { --colour: var(--faint); }
.later { opacity: 0.6; }
.exposed { --colour: var(--bad); }
details { border-bottom: 1px solid var(--rule); padding: 7px 0; }
summary { cursor: pointer; }
pre { font: 12px/1.45 ui-monospace, monospace; background: var(--panel); padding: 10px; overflow: auto;
  max-height: 70vh; }
pre.decisions { white-space: pre-wrap; }
ins { color: var(--good); text-decoration: none; }
del { color: var(--bad); text-decoration: none; }
""")
_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
)


def write_document(path: str | os.PathLike[str], title: str, lead: str, sections: Mapping[str, Markup]) -> None:
    links = tag("nav", *(tag("a", name, href=f"#{name.lower()}") for name in sections))
    parts = join(tag("section", tag("h2", name), content, id=name.lower()) for name, content in sections.items())
    head = tag("head", _HEAD, tag("title", title), tag("style", _STYLE))
    body = tag("body", tag("h1", title), tag("p", lead, class_="lead"), links, parts)
    page = f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(page, encoding="utf-8", errors="backslashreplace", newline="\n")
