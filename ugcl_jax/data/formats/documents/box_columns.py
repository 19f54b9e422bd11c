"""The columns of a table that say where its text boxes lie."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ugcl_jax.data.features.boxes import CORNERS, MAX_COORDINATE
from ugcl_jax.data.options import ReadOptions
from ugcl_jax.data.tables.headers import has_roles
from ugcl_jax.data.tables.numerals import is_number, numbers
from ugcl_jax.data.tables.spool import Mapped
from ugcl_jax.data.tables.table import Table
from ugcl_jax.errors import notify, quoted

EXTENTS = "left", "top", "width", "height"
FORMS = (
    (*CORNERS, "x2", "y2", "x3", "y3"),
    ("x1", "y1", "x2", "y2", "x3", "y3", "x4", "y4"),
    ("x0", "top", "x1", "bottom"),  # Beside these, a PDF extractor's y0 and y1 run up the page.
    CORNERS,
    EXTENTS,
    ("left", "top", "right", "bottom"),
    ("x1", "y1", "x2", "y2"),
)
"""The ways to give a box, x and y in turn. Of two that a table has, the first counts."""

_LARGEST = MAX_COORDINATE / 2
_ROWS_NAMED = 10
_FEWEST_CLIMBS = 10


class Boxes(NamedTuple):
    """The K sound boxes of a part of a table.

    Attributes:
        rows: (K,) their rows in the part.
        corners: (K, 4) x0, y0, x1, y1 as given, so perhaps inverted.
        rises: (K,) true where y grows upwards.
        pages: (K,) text.
        faults: by row, why each other box is unsound.
    """

    rows: np.ndarray
    corners: np.ndarray
    rises: np.ndarray
    pages: np.ndarray
    faults: dict[int, str]


def is_document_header(cells: list[str]) -> bool:
    """Whether `cells` name nearly all of a text box, so that an error can name what is missing."""
    is_molecular = has_roles(cells, "smiles")
    return any(_missing(cells, (*form, "text")) <= (not is_molecular) for form in FORMS)


def box_roles(headers: list[str]) -> tuple[str, ...]:
    """The form that has the most of `headers`, among those that lack one at most."""

    def fit(form: tuple[str, ...]) -> tuple[bool, int, int]:
        missing = _missing(headers, form)
        return missing <= 1, len(form) - missing, -missing

    return max(FORMS, key=fit)


class BoxColumns:
    """Reads the boxes of a table part by part, and says at the end what was wrong with them.

    Attributes:
        table: the one to take parts of, in which what is no coordinate is empty.
    """

    def __init__(self, table: Table, options: ReadOptions) -> None:
        self._roles, self._strict = box_roles(table.headers), options.strict
        self._columns = [table.require(role) for role in self._roles]
        self._page = table.find("page")
        if self._page is None and self._roles[1] == "top" and has_roles(table.headers, "doctop"):
            self._columns.append(table.require("doctop"))
        columns = [
            Mapped(_if_coordinate, cells) if at in self._columns else cells
            for at, cells in enumerate(table.columns)
        ]
        self.table = replace(table, columns=columns)
        self._noted: dict[str, tuple[list[int], int]] = {}
        self._climbs = self._descents = 0

    def read(self, part: Table, rows: np.ndarray, documents: np.ndarray) -> Boxes:
        """The boxes in these `rows` of `part`, whose `documents` are given for all its rows."""
        values = np.stack([numbers(part, at, np.inf)[rows] for at in self._columns], axis=1)
        is_sound = np.abs(values) <= _LARGEST
        faults = {}
        for at in np.flatnonzero(~is_sound.all(axis=1)):
            header = quoted(part.headers[self._columns[is_sound[at].argmin()]])
            owner = quoted(documents[rows[at]])
            faults[int(rows[at])] = (
                f"the box's {header} is empty, no number or too large, in {owner}"
            )
        for row, reason in faults.items() if self._strict else ():
            raise part.error(row, f"{reason}; correct it, or leave out --strict")
        rows, values = rows[is_sound.all(axis=1)], values[is_sound.all(axis=1)]
        corners = self._corners(values[:, : len(self._roles)])
        owners = np.unique(documents[rows].astype(str), return_inverse=True)[1]
        is_inverted, rises = corners[:, 2:] < corners[:, :2], np.zeros(len(rows), bool)
        if "bottom" in self._roles:
            rises = (2 * np.bincount(owners, is_inverted[:, 1]) > np.bincount(owners))[owners]
            is_inverted[rises, 1] = corners[rises, 3] > corners[rises, 1]
        else:
            self._count_steps(corners, owners)
        self._note("left out a box whose coordinates are not all numbers", part, list(faults))
        self._note("put an inverted box right", part, rows[is_inverted.any(axis=1)].tolist())
        if len(self._columns) > len(self._roles):
            pages = _page_numbers(values[:, -1] - values[:, 1], owners)
        else:
            pages = part.names(self._page)[rows]
        return Boxes(rows, corners, rises, pages, faults)

    def report(self) -> None:
        table = self.table
        for problem, (rows, count) in self._noted.items():
            notify(f"{table.name}, {table.places(rows, _ROWS_NAMED, count)}: {problem}")
        if self._roles == CORNERS and self._climbs >= max(_FEWEST_CLIMBS, 4 * self._descents):
            notify(
                f"{table.name}: the rows climb the page. If y grows upwards, as in a PDF, rename "
                "y0 to bottom and y1 to top"
            )

    def _corners(self, values: np.ndarray) -> np.ndarray:
        if self._roles == EXTENTS:
            return np.hstack([values[:, :2], values[:, :2] + values[:, 2:]])
        if values.shape[1] == len(CORNERS):
            return values
        points = values.reshape(len(values), 4, 2)
        return np.hstack([points.min(axis=1), points.max(axis=1)])

    def _count_steps(self, corners: np.ndarray, owners: np.ndarray) -> None:
        """Files are mostly in reading order, which tells which way y runs."""
        follows = np.diff(owners) == 0
        self._climbs += int(np.sum(follows & (corners[1:, 3] <= corners[:-1, 1])))
        self._descents += int(np.sum(follows & (corners[1:, 1] >= corners[:-1, 3])))

    def _note(self, problem: str, part: Table, rows: list[int]) -> None:
        if rows:
            first, count = self._noted.get(problem, ([], 0))
            first = [*first, *(part.start + row for row in rows)][:_ROWS_NAMED]
            self._noted[problem] = first, count + len(rows)


def _missing(headers: list[str], roles: tuple[str, ...]) -> int:
    return sum(not has_roles(headers, role) for role in roles)


def _if_coordinate(cell: str) -> str:
    try:
        return cell if "_" not in cell and abs(float(cell)) <= _LARGEST else ""
    except ValueError:
        return cell if is_number(cell) else ""


def _page_numbers(page_tops: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """(K,) text from 1 in each document, given how far down in it each box's page starts."""
    order = np.lexsort((page_tops, owners))
    is_first = np.diff(owners[order], prepend=-1) > 0
    counted = np.cumsum(is_first | (np.diff(page_tops[order], prepend=0) > 1))
    firsts = np.maximum.accumulate(np.where(is_first, counted, 0))
    return np.asarray(counted - firsts + 1)[np.argsort(order)].astype(str).astype(object)
