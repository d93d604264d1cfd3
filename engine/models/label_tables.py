"""Class names from rows that may also state each class's index, or an id such as n01440764."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ..errors import SpoofError

# Headings and keys, in lower case and without spaces or underscores.
_NAME_HEADING = re.compile(r".*name|(class|category|label)s?|description|words|title|species")
_INDEX_HEADING = re.compile(r".*(index|idx)")
_ID_HEADING = re.compile(r"|#|.*id|no\.?|.*number|code|synset|target|class|label")
# pandas writes a column of floats as 2.0, a spreadsheet as 2E+00, and NumPy as 2.000000000000000000e+00.
NUMBER = r"\d(?:\.\d+)?[eE]\+\d\d|\d+(?:\.0)?"
_SYNSET = re.compile(r"n\d{8}")
_ID = re.compile(r"/[mg]/\w+|\d{5,}|([A-Za-z]{1,8}[_:-]?)\d{3,}", re.ASCII)
_LISTS = ("id2label", "label2id", "class_to_idx", "idx_to_class", "labels", "names", "class_names", "classes")


class Row(NamedTuple):
    name: str
    number: int | None = None  # the index that it states
    identifier: str | None = None


def ordered_names(rows: Sequence[Row]) -> list[str]:
    """In the order of their stated indices. An id becomes the last synonym, so it still names its class."""
    if any(row.number is not None for row in rows):
        by_index = {row.number: row for row in rows}
        for index in range(len(rows)):
            if index not in by_index:
                raise SpoofError(
                    f"labels must pair names with indices that count from 0, but have no {index}: "
                    "renumber them, or give labels as a list (in a file, JSON) in the order of the model's outputs"
                )
        rows = [by_index[index] for index in range(len(rows))]
    return [_label(row) for row in rows]


def _label(row: Row) -> str:
    if row.identifier and row.name:
        return f"{row.name}, {row.identifier}"
    if led := re.fullmatch(rf"({_SYNSET.pattern})[\s,]+(\S.*)", row.name):
        return f"{led[2]}, {led[1]}"
    return row.name


def is_number(cell: Any) -> bool:
    return bool(re.fullmatch(NUMBER, str(cell), re.ASCII)) and float(cell).is_integer()


def as_index(cell: Any) -> int:
    return int(float(cell))


def are_ids(cells: Sequence[Any]) -> bool:
    """Distinct codes of one pattern: n01440764, /m/01g317, 03001627 or C001, but not A320 beside B737."""
    matches = [_ID.fullmatch(str(cell)) for cell in cells]
    stems = {match[1] for match in matches if match}
    return all(matches) and len(stems) == 1 and len(set(map(str, cells))) == len(cells)


def count_from_zero(cells: Sequence[Any]) -> bool:
    return all(map(is_number, cells)) and sorted(map(as_index, cells)) == list(range(len(cells)))


def is_heading(cells: Sequence[str]) -> bool:
    keys = [_plain(cell) for cell in cells]
    known = [key for key in keys if any(kind.fullmatch(key) for kind in (_NAME_HEADING, _INDEX_HEADING, _ID_HEADING))]
    return len(known) >= 2 and any(map(_NAME_HEADING.fullmatch, keys))


def rows_of_value(value: Any) -> list[Row]:
    """From a list or a mapping, as given in Python or read from a file."""
    if isinstance(value, Mapping):
        return _rows_of_mapping(value)
    if isinstance(value, str | set | frozenset) or not isinstance(value, Iterable):
        raise SpoofError(f"labels must be a list or a mapping, not a {type(value).__name__}")
    entries = list(value)
    if entries and all(isinstance(entry, Mapping) for entry in entries):
        return rows_of_records(entries)
    if entries and all(isinstance(entry, list | tuple) for entry in entries):
        return rows_of_cells(entries)
    return [Row(_joined(entry)) for entry in entries]


def _rows_of_mapping(mapping: Mapping[Any, Any]) -> list[Row]:
    for key in _LISTS:  # as in a transformers config.json
        if isinstance(mapping.get(key), Mapping | list | tuple):
            return rows_of_value(mapping[key])
    keys = list(mapping)
    values = list(mapping.values())
    by_name = all(map(is_number, values)) and not any(isinstance(value, str) for value in values)
    if all(map(is_number, keys)) and not are_ids(keys) and not (by_name and count_from_zero(values)):
        rows = rows_of_value(values)
        return [row._replace(number=as_index(key)) for key, row in zip(keys, rows, strict=True)]
    if all(map(is_number, values)):
        return [Row(str(key), as_index(value)) for key, value in mapping.items()]
    if are_ids(keys):
        return [row._replace(identifier=str(key)) for key, row in zip(keys, rows_of_value(values), strict=True)]
    raise SpoofError(f"labels must pair names with indices that count from 0, but begin with the key {keys[0]!r}")


def rows_of_cells(table: Sequence[Sequence[Any]]) -> list[Row]:
    """Columns with no headings: an index and an id, in either order before the names, or an index after them."""
    table = [list(cells) for cells in table]
    numbers: Sequence[Any] = [None] * len(table)
    ids: Sequence[Any] = [None] * len(table)
    for end in (0, 0, -1):
        if not table or any(len(cells) < 2 for cells in table):
            break
        column = [cells[end] for cells in table]
        if ids[0] is None and are_ids(column) and not count_from_zero(column):
            ids = [str(cell) for cell in column]
        elif numbers[0] is None and all(map(is_number, column)):
            numbers = [as_index(cell) for cell in column]
        else:
            continue
        table = [cells[1:] if end == 0 else cells[:-1] for cells in table]
    return [Row(_joined(cells), *stated) for cells, *stated in zip(table, numbers, ids, strict=True)]


def rows_of_records(records: Sequence[Mapping[Any, Any]]) -> list[Row]:
    """Columns with headings. Those that hold neither names, indices nor ids are left out."""
    columns = {_plain(key): [record.get(key, "") for record in records] for key in records[0]}
    numeric = [key for key, column in columns.items() if all(map(is_number, column))]
    identifying = [key for key, column in columns.items() if _ID_HEADING.fullmatch(key) and are_ids(column)]
    named = [key for key in columns if _NAME_HEADING.fullmatch(key) and key not in identifying]
    named.sort(key=lambda key: (key in numeric, not key.endswith("name"), key != "name"))
    if not named:
        raise SpoofError(f"none of the columns {', '.join(map(str, records[0]))} is headed 'name' or 'label'")
    numbers = _index_column({key: column for key, column in columns.items() if key not in (named[0], *identifying)})
    ids = columns[identifying[0]] if identifying else None
    return [
        Row(_joined(name), as_index(numbers[at]) if numbers else None, str(ids[at]) if ids else None)
        for at, name in enumerate(columns[named[0]])
    ]


def _index_column(columns: dict[str, list[Any]]) -> list[Any] | None:
    stated = [key for key in columns if _INDEX_HEADING.fullmatch(key)]
    if not stated:
        stated = [key for key in columns if _ID_HEADING.fullmatch(key) and any(map(is_number, columns[key]))]
    if len(stated) > 1 and "" in stated:
        stated.remove("")  # pandas numbers the rows of any table
    for key in stated:
        if wrong := [cell for cell in columns[key] if not is_number(cell)]:
            raise SpoofError(f"the column {key!r} has {wrong[0]!r} where a class's index should be")
    if len({tuple(map(as_index, columns[key])) for key in stated}) > 1:
        raise SpoofError(f"the columns {' and '.join(stated)} differ: head the one that the model follows 'index'")
    return columns[stated[0]] if stated else None


def _plain(heading: Any) -> str:
    return re.sub(r"[\s_-]", "", str(heading)).casefold()


def _joined(name: Any) -> str:
    if isinstance(name, list | tuple):
        return ", ".join(str(synonym) for synonym in name if synonym != "")
    return str(name)
