"""A file of class names: lines of text, CSV, JSON or a Python literal."""

import ast
import csv
import json
import re
from pathlib import Path
from typing import Any

from ..errors import SpoofError, reported_as
from .label_tables import (
    NUMBER,
    Row,
    are_ids,
    as_index,
    count_from_zero,
    is_heading,
    is_number,
    ordered_names,
    rows_of_cells,
    rows_of_records,
    rows_of_value,
)

_DELIMITERS = "\t,;|"
_MAX_TITLE_LINES = 5
_PARSING_ERRORS = (ValueError, TypeError, SyntaxError, RecursionError, csv.Error)
# After comments and `name =`: a brace, or a bracket that does not open a line such as "[unknown]" or "[0] tench".
_LITERAL = re.compile(r"""(\s*(#|//|```).*\n)*\s*(\w+\s*=\s*)?(\{|[\[(]\s*(["'\[({#]|\d+\s*,))""")
_SEPARATOR = r"\s*[\t,;|:=]\s*|\s+-\s+|[.)\]]?\s+"
_LEADING = re.compile(
    rf"""["'\[]?(?P<cell>{NUMBER}|[\w/]+(?:[:-]\d{{3,}}(?!\d))?)["']?(?P<gap>{_SEPARATOR})(?P<rest>.*)"""
)
_TRAILING = re.compile(rf"""(?P<rest>.*?\S)(?P<gap>\s*[\t,;|:=]\s*|\s+)"?(?P<cell>{NUMBER})"?,?""")


def read_label_file(path: Path) -> list[str]:
    with reported_as(f"cannot read class names from {path}, as UTF-8", OSError, ValueError):
        text = path.expanduser().read_text(encoding="utf-8-sig").strip()
    with reported_as(f"cannot read class names from {path}", *_PARSING_ERRORS):
        rows = rows_of_value(_parsed(text)) if _LITERAL.match(text) else _rows_of_lines(text.splitlines())
        labels = ordered_names([row._replace(name=row.name.strip()) for row in rows])
    if "" in labels:
        raise SpoofError(f"{path} has no name for class {labels.index('')}: remove the blank line, or fill it")
    return labels


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError:
        statements = ast.parse(text).body
    if len(statements) != 1 or not isinstance(statements[0], ast.Expr | ast.Assign):
        raise SpoofError("it must hold one list or dict, and no other code")
    return ast.literal_eval(statements[0].value)


def _rows_of_lines(lines: list[str]) -> list[Row]:
    filled = [line for line in lines if line.strip(_DELIMITERS + ' "') and not line.lstrip().startswith("# ")]
    if records := _records_of(filled):
        return rows_of_records(records)
    filled = [line.strip() for line in filled]
    for titles in range(min(_MAX_TITLE_LINES, len(filled) // 2) + 1):
        rows = _rows_with_columns(filled[titles:])
        # Lines above are a title only if the rest are numbered from 0, and they are not.
        if rows and (titles == 0 or count_from_zero([row.number for row in rows])):
            return rows
        if _is_numbered(filled[titles:][:1]):
            break
    _refuse_partly_numbered(filled)
    return [Row(line) for line in lines]


def _records_of(lines: list[str]) -> list[dict[str, str]]:
    """The rows under a line of headings, if there is one."""
    for at, line in enumerate(lines[:_MAX_TITLE_LINES]):
        for delimiter in _DELIMITERS:
            headings = _cells(line, delimiter)
            if not (is_heading(headings) and any(map(str.strip, headings[1:]))):
                continue
            while not headings[-1]:
                headings.pop()
            records = []
            for row in lines[at + 1 :]:
                cells = _cells(row, delimiter)
                last = len(headings) - 1
                cells[last:] = [", ".join(filter(None, cells[last:]))]  # synonyms that were left unquoted
                records.append(dict(zip(headings, cells, strict=False)))
            if len(headings) > 1:
                return records
    return []


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]


def _rows_with_columns(lines: list[str]) -> list[Row]:
    """Empty unless every line has an index or an id beside its name."""
    columns: list[list[str]] = []
    gap = ""
    for pattern in (_LEADING, _LEADING, _TRAILING):
        parts = [match for line in lines if (match := pattern.fullmatch(line))]
        has_index = any(map(count_from_zero, columns))
        if parts and len(parts) == len(lines) and _is_column(parts, has_index):
            columns.append([part["cell"] for part in parts])
            lines = [part["rest"] for part in parts]
            gap = parts[0]["gap"]
    if not columns:
        return []
    return rows_of_cells([[*cells, _unquoted(name, gap)] for *cells, name in zip(*columns, lines, strict=True)])


def _is_column(parts: list[re.Match[str]], has_index: bool) -> bool:
    """Whether these words are indices or ids, and not part of names such as "20 km/h" or "digit 3"."""
    cells = [part["cell"] for part in parts]
    leading = parts[0].re is _LEADING
    if leading and are_ids(cells):
        return True
    if has_index or not all(map(is_number, cells)):
        return False
    if any(part["gap"].strip(" ") for part in parts):
        return True
    numbers = sorted(map(as_index, cells))
    from_one = numbers == list(range(1, len(numbers) + 1))  # a column too, which is then refused
    if leading:
        return numbers[0] == 0 or from_one
    names_differ = len({part["rest"] for part in parts}) > len(parts) / 2
    return names_differ and (from_one or count_from_zero(cells))


def _unquoted(name: str, gap: str) -> str:
    """What follows the index: CSV's cells, or the rest of a dict's line such as `0: 'tench',`."""
    if delimiter := next((letter for letter in gap if letter in _DELIMITERS), None):
        return ", ".join(filter(None, _cells(name, delimiter)))
    quoted = re.fullmatch(r"""(["'])(.*)\1,?\}?""", name)
    return quoted[2] if quoted else name


def _is_numbered(lines: list[str]) -> bool:
    return all((match := _LEADING.fullmatch(line)) and is_number(match["cell"]) for line in lines)


def _refuse_partly_numbered(lines: list[str]) -> None:
    """Taken as plain names, such lines would lose the order that they state."""
    numbered = [line for line in lines if _is_numbered([line])]
    odd = [line for line in lines if not _is_numbered([line])]
    if odd and len(numbered) > len(odd) and _rows_with_columns(numbered):
        raise SpoofError(f"most lines have an index and a name, but not {odd[0]!r}: mend or remove that line")
