"""Documents from a table with a row per text box."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ugcl_jax.data.dataset import Dataset
from ugcl_jax.data.features.boxes import documents_dataset
from ugcl_jax.data.limits import check_limit
from ugcl_jax.data.options import ReadOptions
from ugcl_jax.data.tables.choosing import lone_table, needed
from ugcl_jax.data.tables.headers import folded, has_roles, matches
from ugcl_jax.data.tables.label_columns import chosen_labels
from ugcl_jax.data.tables.numerals import numbers
from ugcl_jax.data.tables.table import Table
from ugcl_jax.errors import InputError, listing, notify, quoted
from ugcl_jax.graphs.collection import BACKGROUND

CORNERS = ("x0", "y0", "x1", "y1")
EXTENTS = ("left", "top", "width", "height")
TESSERACT_WORD_LEVEL = "5"


def is_document_header(cells: list[str]) -> bool:
    """Whether `cells` name most of a box, so that a missing column can be named in an error."""
    return any(sum(has_roles(cells, role) for role in box) >= 3 for box in (CORNERS, EXTENTS))


def table_documents(
    table: Table, options: ReadOptions, featuriser: Mapping[str, Any] | None = None
) -> Dataset:
    """The documents of a table."""
    roles = needed(table, "document", "text", *_box_roles(table))
    table = lone_table(table, roles, options, featuriser)
    check_limit("nodes", len(table), table.name, options)
    headers = [folded(header) for header in table.headers]
    from_tesseract = {"level", "wordnum"} <= set(headers)
    rows = np.arange(len(table))
    if from_tesseract:  # Its other rows outline pages, blocks and lines, and hold no text.
        rows = np.flatnonzero(table.names(headers.index("level")) == TESSERACT_WORD_LEVEL)
    if from_tesseract and not matches(table.headers, "document"):
        documents = np.full(len(table), Path(table.name).stem, object)
    else:
        documents = table.filled_names(table.require("document"))
    roles = needed(table, "document", "text", "page", "box", *_box_roles(table))
    columns = chosen_labels(table, options, roles)
    label = columns.label
    if columns.targets and options.blank == "other":
        raise InputError("in a named target a blank is unknown; fill it in, and leave out --blank")
    split, task = table.split(label, together=documents), table.task(label)
    labels = written = table.labels(label)[rows]
    if label is not None:
        labels = _with_background(table.name, labels, documents[rows], options)
    dataset = documents_dataset(
        table.name,
        documents[rows],
        _boxes(table)[rows],
        np.array(table.columns[table.require("text")], object)[rows],
        labels,
        ids=table.ids(table.find("box"))[rows],
        rows=rows + 1,
        pages=table.names(table.find("page"))[rows],
        split=None if split is None else split[rows],
        task=None if task is None else task[rows],
        featuriser=featuriser,
    )
    presumed = rows[(written == "") & (labels != "")] + 1
    fields = columns.fields(table, dataset.rows - 1)
    return replace(dataset, presumed=np.isin(dataset.rows, presumed), **fields)


def _box_roles(table: Table) -> tuple[str, ...]:
    return max((CORNERS, EXTENTS), key=lambda box: sum(has_roles(table.headers, r) for r in box))


def _boxes(table: Table) -> np.ndarray:
    """(R, 4) x0, y0, x1, y1, from either way of giving a box."""
    roles = _box_roles(table)
    columns = [table.require(role) for role in roles]
    boxes = np.stack([numbers(table, column) for column in columns], axis=1)
    if len(gaps := np.argwhere(np.isnan(boxes))):
        row, corner = gaps[0]
        header = quoted(table.headers[columns[corner]])
        raise table.error(row, f"the box has no {header}; fill it in or delete the row")
    if roles is EXTENTS:
        boxes[:, 2:] += boxes[:, :2]
    if len(backwards := np.argwhere(boxes[:, 2:] < boxes[:, :2])):
        row, axis = backwards[0]
        start, end = roles[axis], roles[axis + 2]
        problem = f"{end} is negative" if roles is EXTENTS else f"{end} is less than {start}"
        raise table.error(
            row, f"{problem}; a box runs from its top left corner to its bottom right one"
        )
    return boxes


def _with_background(
    name: str, labels: np.ndarray, documents: np.ndarray, options: ReadOptions
) -> np.ndarray:
    """`labels` with the blank ones that mean background filled in.

    People label one new field and leave all else blank. Without background examples, a model
    would predict that field for every box.
    """
    labels = labels.copy()
    if respelt := sorted({label for label in labels if folded(label) == BACKGROUND} - {BACKGROUND}):
        notify(f"{name}: {listing(respelt)} taken as the background label {BACKGROUND!r}")
        labels[np.isin(labels, respelt)] = BACKGROUND
    blank = labels == ""
    if options.blank == "other":
        labels[blank] = BACKGROUND
    elif options.blank is None and BACKGROUND not in labels:
        labelled = set(documents[~blank])
        blank &= np.array([document in labelled for document in documents], bool)
        if blank.any():
            notify(
                f"{name}: {blank.sum():,} blank boxes in labelled documents are taken as "
                f"background ({BACKGROUND!r}); --blank unlabelled leaves them out"
            )
        labels[blank] = BACKGROUND
    return labels
