"""Tables as Markdown and LaTeX, in which every name stays text."""

import re
from collections.abc import Iterable

from tabulate import tabulate

from ..models.labels import printable
from .table import Table

# tabulate's own escapes miss what LaTeX reads as the options of the line break before, and the bar.
_LATEX = str.maketrans(
    {letter: f"\\{letter}" for letter in "&%$#_{}"}
    | {letter: f"{{{letter}}}" for letter in "[]*`"}
    | {"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}"}
)


def as_markdown(tables: Iterable[Table], lines: Iterable[str]) -> str:
    def inert(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&$~#]|^[-+]|(?<=^\d)[.)]", r"\\\g<0>", printable(text))

    parts = list(map(inert, lines))
    for table in tables:
        cells = [list(map(inert, row)) for row in table.cells]
        body = tabulate(cells, list(map(inert, table.columns)), "pipe", disable_numparse=True)
        parts += [f"## {inert(table.title)}", body, *map(inert, table.notes)] if cells else []
    return "\n\n".join(parts) + "\n"


def as_latex(tables: Iterable[Table]) -> str:
    """For `\\input`. It needs no package."""

    def inert(text: str) -> str:
        return printable(text).translate(_LATEX)

    parts = []
    for table in tables:
        if cells := [list(map(inert, row)) for row in table.cells]:
            body = tabulate(cells, list(map(inert, table.columns)), "latex_raw", disable_numparse=True)
            caption = " ".join(map(inert, [f"{table.title}.", *table.notes]))
            parts.append(f"\\begin{{table}}\n\\centering\n\\caption{{{caption}}}\n{body}\n\\end{{table}}\n")
    return "\n".join(parts)
