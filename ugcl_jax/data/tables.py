"""The one reader of users' tables: it finds the header and hands out columns by their role."""

import re
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ugcl_jax.data.cells import Row, decode, first_rows, is_workbook, sheet_rows, text_rows
from ugcl_jax.data.files import Files, is_container
from ugcl_jax.data.headers import SPELLINGS, SPLIT_SPELLINGS, bare, folded, matches
from ugcl_jax.data.options import ReadOptions
from ugcl_jax.errors import InputError, UgclWarning

DELIMITERS = ",;\t| "
HEADER_SEARCH_ROWS = 100
_WHOLE_NUMBER = re.compile(r"(-?(?:0|[1-9][0-9]*))[.,]0+")
_DECIMAL_COMMA = re.compile(r"[-+]?[0-9]+(,[0-9]+)?([eE][-+]?[0-9]+)?")


def notify(message: str) -> None:
    warnings.warn(message, UgclWarning, stacklevel=3)


def listing(values: Iterable[object], most: int = 10) -> str:
    """The first of `values` for a one-line message, text in quotes."""
    values = list(values)
    shown = ", ".join(quoted(v) if isinstance(v, str) else str(v) for v in values[:most])
    return shown if len(values) <= most else f"{shown} and {len(values) - most:,} more"


def quoted(text: str) -> str:
    return repr(str(text) if len(text) <= 40 else text[:37] + "...")


def text_array(values: Iterable[object]) -> np.ndarray:
    return np.array([str(value) for value in values], object)


def data_files(files: Files) -> list[str]:
    """The members that could hold a user's data."""
    return files.matching(r"(?!~\$|readme|licen[cs]e)[^/]*\.(csv|tsv|txt|xlsx|smi|sdf)")


def single_file(files: Files) -> tuple[str, bytes]:
    """The name and the bytes of a file, or of the only data file in a folder or an archive."""
    if not is_container(files.path):
        return files.names[0], files.read(files.names[0])
    members = data_files(files)
    if len(members) != 1:
        raise InputError(f"{files.name} holds {len(members)} tables; give the path of one file")
    return f"{files.name}/{members[0]}", files.read(members[0])


def as_name(cell: str) -> str:
    """A label or an id as it was written, but for the `.0` that a spreadsheet adds to `3`."""
    whole = _WHOLE_NUMBER.fullmatch(cell)
    return whole[1] if whole else unicodedata.normalize("NFC", cell)


@dataclass(frozen=True, eq=False)
class Table:
    """R data rows of text under a header. Methods take a column's position.

    Attributes:
        name: the file, for messages.
        headers: one per column, as written.
        columns: each column's R stripped cells.
        lines: (R,) where each row starts in the file, or None if that means nothing.
        delimiter: what separated the cells; empty in a workbook.
    """

    name: str
    headers: list[str]
    columns: list[Sequence[str]]
    lines: Sequence[int] | None = None
    delimiter: str = ""

    def __len__(self) -> int:
        return len(self.columns[0])

    def error(self, row: int, problem: str) -> InputError:
        """An error about data row `row`, counted from 0."""
        return InputError(f"{self.name}, {self.places([row])}: {problem}")

    def places(self, rows: Sequence[int] | np.ndarray, most: int = 10) -> str:
        """Data rows, counted from 0, as a user finds them: `rows 3, 7 (lines 4, 8)`."""
        plural = "s" * (len(rows) > 1)
        place = f"row{plural} {listing((row + 1 for row in rows), most)}"
        if self.lines is None:
            return place
        return f"{place} (line{plural} {listing((self.lines[row] for row in rows), most)})"

    def find(self, role: str) -> int | None:
        """The column for `role`. Among several, only the usual spelling settles it."""
        found = matches(self.headers, role)
        usual = [at for at in found if bare(self.headers[at]) == bare(SPELLINGS[role][0])]
        if len(found) > 1 and len(usual) != 1:
            raise InputError(
                f"{self.name}: columns {listing(self.headers[at] for at in found)} could each be "
                f"the {role} column; name just one of them {SPELLINGS[role][0]!r}"
            )
        return found[0] if found else None

    def require(self, role: str) -> int:
        column = self.find(role)
        if column is None:
            raise InputError(
                f"{self.name} has no {SPELLINGS[role][0]!r} column, only {listing(self.headers)}; "
                "add it or rename one"
            )
        return column

    def label_column(self, requested: str | None) -> int | None:
        """The column that `--label` names, or else the one with a label's header."""
        if requested is None:
            found = matches(self.headers, "label")
        else:
            found = [at for at, header in enumerate(self.headers) if header == requested] or [
                at for at, header in enumerate(self.headers) if folded(header) == folded(requested)
            ]
            if not found:
                raise InputError(
                    f"{self.name} has no column {requested!r}; "
                    f"give --label one of {listing(self.headers, 30)}"
                )
        if len(found) > 1:
            candidates = [self.headers[at] for at in sorted(found)]
            way_out = "choose one with --label" if len(set(candidates)) > 1 else "rename one"
            raise InputError(
                f"{self.name}: columns {listing(candidates)} could each be the label; {way_out}"
            )
        return found[0] if found else None

    def names(self, column: int | None) -> np.ndarray:
        """(R,) a column of labels or ids; all empty for None."""
        if column is None:
            return np.full(len(self), "", object)
        cells = self.columns[column]
        name_of = {cell: as_name(cell) for cell in set(cells)}
        return np.array([name_of[cell] for cell in cells], object)

    def filled_names(self, column: int) -> np.ndarray:
        """(R,) a column of ids, none of which may be empty."""
        names = self.names(column)
        if len(empty := np.flatnonzero(names == "")):
            header = quoted(self.headers[column])
            raise self.error(empty[0], f"{header} is empty; fill it in or delete the row")
        return names

    def ids(self, column: int | None) -> np.ndarray:
        """(R,) ids, with the row's number where there is none."""
        return text_array(name or row for row, name in enumerate(self.names(column), 1))

    def labels(self, column: int | None) -> np.ndarray:
        """(R,) labels, with a warning about those that differ only in case or spacing."""
        labels = self.names(column)
        distinct = sorted(set(labels) - {""})
        if self.delimiter != "," and all(map(_DECIMAL_COMMA.fullmatch, distinct)):
            return text_array(label.replace(",", ".") for label in labels)  # Measurements.
        alike: dict[str, list[str]] = {}
        for label in distinct:
            alike.setdefault(folded(label), []).append(label)
        if doubtful := [listing(group) for group in alike.values() if len(group) > 1]:
            notify(
                f"{self.name}: labels that differ only in case or spacing count as different "
                f"classes ({' / '.join(doubtful[:5])}); spell them alike if they are one"
            )
        return labels

    def split(self, label: int | None, together: np.ndarray | None = None) -> np.ndarray | None:
        """(R,) train, valid, test or empty, if a column other than the label's fixes a split.

        Rows with the same name in `together` share the split that any of them gives.
        """
        column = self.find("split")
        if column is None or column == label:
            return None
        part_of = {word: part for part, words in SPLIT_SPELLINGS.items() for word in words}
        parts = [part_of.get(folded(cell)) if cell else "" for cell in self.columns[column]]
        if not any(parts) and bare(self.headers[column]) != "split":
            return None  # A column called "set" may well mean something else.
        if None in parts:
            row = parts.index(None)
            cell = quoted(self.columns[column][row])
            raise self.error(row, f"the split is {cell}; write train, valid or test")
        if together is not None:
            shared: dict[str, str] = {}
            for row, (group, part) in enumerate(zip(together, parts, strict=True)):
                if part and shared.setdefault(group, part) != part:
                    problem = f"{quoted(group)} is in both {shared[group]} and {part}"
                    raise self.error(row, f"{problem}; give all of its rows one split")
            parts = [shared.get(group, "") for group in together]
        return text_array(parts) if any(parts) else None

    def task(self, label: int | None) -> np.ndarray | None:
        """(R,) each row's task, if a column other than the label's deals rows to tasks."""
        column = self.find("task")
        if column is None or column == label or not any(self.columns[column]):
            return None
        return self.names(column)


class Layout(NamedTuple):
    """How to recognise a kind of table.

    Attributes:
        expected: what its header holds, to complete the sentence "A table needs ...".
        is_header: whether a row's cells are its header.
        is_data: whether a row's cells are data, for a kind whose header is optional.
    """

    expected: str
    is_header: Callable[[list[str]], bool]
    is_data: Callable[[list[str]], bool] | None = None


def parse_table(name: str, content: bytes, options: ReadOptions, layout: Layout) -> Table:
    """The table in a text file or a workbook. Without a header, columns are called 1, 2, ..."""
    workbook = is_workbook(content)
    if workbook:
        sheets = sheet_rows(name, content, options)
        readings = {title: rows[:HEADER_SEARCH_ROWS] for title, rows in sheets.items()}
    else:
        text = decode(name, content)
        readings = {d: first_rows(text, d, HEADER_SEARCH_ROWS) for d in DELIMITERS}
    starts = {key: row for key, rows in readings.items() if (row := _header(key, rows, layout))}
    has_header = bool(starts)
    if not has_header:
        starts = {key: row for key, rows in readings.items() if (row := _first_data(rows, layout))}
    if not starts:
        first = next((row.cells for rows in readings.values() for row in rows), None)
        seen = "it is empty" if first is None else f"its first row is {listing(first)}"
        raise InputError(f"{name} is in no known format: {seen}. A table needs {layout.expected}")
    if workbook:
        if len(starts) > 1:
            raise InputError(f"{name} has tables in {listing(starts)}; choose one with --sheet")
        [(title, start)] = starts.items()
        return _table(name, sheets[title], start, has_header, delimiter="")
    # Spaces also stand inside headers and titles, so they delimit only where nothing else does.
    delimiter = max(starts, key=lambda d: 1.5 if d == " " else len(starts[d].cells))
    start = starts[delimiter]
    rows = text_rows(name, text, delimiter, len(start.cells))
    return _table(name, rows, start, has_header, delimiter)


def _header(key: str, rows: list[Row], layout: Layout) -> Row | None:
    found = [row for row in rows if layout.is_header(row.cells)]
    if key == " ":
        found = [row for row in found if row is rows[0] and len(row.cells) > 1]
    # A title such as "SMILES" may stand alone above the real header.
    return next((row for row in found if sum(map(bool, row.cells)) > 1), next(iter(found), None))


def _first_data(rows: list[Row], layout: Layout) -> Row | None:
    first = next((row for row in rows if any(row.cells) and row.cells[0][:1] != "#"), None)
    return first if first and layout.is_data and layout.is_data(first.cells) else None


def _table(name: str, rows: list[Row], start: Row, has_header: bool, delimiter: str) -> Table:
    """The rows from `start` on, without empty rows, comments and repeats of the header."""
    width = len(start.cells)
    headers = start.cells if has_header else [str(at + 1) for at in range(width)]
    rows = [
        row
        for row in rows
        if row.line >= start.line
        and (any(row.cells) or width == 1)
        and not (has_header and row.cells == headers)
        and not (row.cells[0][:1] == "#" and not any(row.cells[1:]))
    ]
    cells = [row.cells[:width] + [""] * (width - len(row.cells)) for row in rows]
    columns: list[Sequence[str]] = list(zip(*cells, strict=True)) if rows else [()] * width
    # A delimiter at the end of each line adds a column that holds nothing.
    kept = [at for at in range(width) if any(columns[at]) or (has_header and headers[at])]
    table = Table(
        name,
        [headers[at] for at in kept],
        [columns[at] for at in kept],
        [row.line for row in rows],
        delimiter,
    )
    for at, row in enumerate(rows):
        if any(row.cells[width:]):
            raise table.error(
                at,
                f"{len(row.cells)} cells where {width} are expected; "
                f"put a cell that holds {delimiter!r} in quotes",
            )
    if short := [at for at, row in enumerate(rows) if kept and len(row.cells) <= kept[-1]]:
        notify(f"{name}, {table.places(short)}: too few cells; the last ones are taken as empty")
    return table
