"""A user's table: its columns by role, as labels, ids, splits and tasks."""

import re
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ugcl_jax.data.tables.cells import tidy
from ugcl_jax.data.tables.headers import SPELLINGS, SPLIT_SPELLINGS, bare, folded, matches, named
from ugcl_jax.errors import InputError, listing, notify, quoted
from ugcl_jax.graphs.collection import among

# 1.000 and 1,000 may be a thousand, and stay as they are.
_WHOLE_NUMBER = re.compile(r"(-?(?:0|[1-9][0-9]*))[.,](?!000$)0+")
_SAVETXT_NUMBER = re.compile(r"-?[0-9]\.[0-9]{18}e\+(0[0-9]|1[0-4])")
_SHEET_ERRORS = ("#N/A", "#REF!", "#VALUE!", "#DIV/0!", "#NAME?", "#NUM!", "#NULL!")
_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}")
_DECIMAL_COMMA = re.compile(r"[-+]?[0-9]+(,[0-9]+)?([eE][-+]?[0-9]+)?")


def text_array(values: Iterable[object]) -> np.ndarray:
    return np.array([str(value) for value in values], object)


def as_cell(value: object) -> str:
    """A Python value as the text of a cell. None, NaN and pandas' NA are empty."""
    is_nan = isinstance(value, float | np.floating) and np.isnan(value)
    return "" if value is None or is_nan or str(value) == "<NA>" else tidy(str(value)).strip()


def as_name(cell: str) -> str:
    """A label or an id as it was written, but for what a spreadsheet or NumPy adds to `3`."""
    if _SAVETXT_NUMBER.fullmatch(cell) and float(cell).is_integer():
        return str(int(float(cell)))
    whole = _WHOLE_NUMBER.fullmatch(cell)
    return whole[1] if whole else cell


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

    def without(self, columns: Container[int | None]) -> "Table":
        kept = [at for at in range(len(self.headers)) if at not in columns]
        headers = [self.headers[at] for at in kept]
        return replace(self, headers=headers, columns=[self.columns[at] for at in kept])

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
            found = named(self.headers, requested)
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
        """(R,) labels, with a warning about those that are probably no class of their own."""
        labels = self.names(column)
        distinct = sorted(set(labels) - {""})
        if self._has_decimal_commas(distinct):
            return text_array(label.replace(",", ".") for label in labels)
        alike: dict[str, list[str]] = {}
        for label in distinct:
            alike.setdefault(folded(label).removesuffix("."), []).append(label)
        if doubtful := [listing(group) for group in alike.values() if len(group) > 1]:
            notify(
                f"{self.name}: labels that differ only in case, spacing or a full stop count as "
                f"different classes ({' / '.join(doubtful[:5])}); spell them alike if they are one"
            )
        if errors := [label for label in distinct if label in _SHEET_ERRORS]:
            notify(
                f"{self.name}, {self.places(np.flatnonzero(among(labels, errors)))}: "
                f"{listing(errors)} is a spreadsheet's error, but counts as a label; "
                "correct it or leave it empty"
            )
        return labels

    def _has_decimal_commas(self, labels: list[str]) -> bool:
        """Whether `labels` are measurements such as `34,14`, which regression must read."""
        if self.delimiter == "," or not all(map(_DECIMAL_COMMA.fullmatch, labels)):
            return False
        return self.delimiter == ";" or any(
            "," in x and not _THOUSANDS.fullmatch(x) for x in labels
        )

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
