"""Documents from a table with a row per text box."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import compress, pairwise, repeat
from pathlib import Path
from typing import Any

import numpy as np

from ugcl_jax.data.dataset import Dataset
from ugcl_jax.data.features.boxes import documents_dataset
from ugcl_jax.data.limits import check_nodes
from ugcl_jax.data.options import ReadOptions
from ugcl_jax.data.progress import report_progress
from ugcl_jax.data.tables.choosing import lone_table, needed
from ugcl_jax.data.tables.headers import folded, has_roles, matches
from ugcl_jax.data.tables.label_columns import Annotations, chosen_labels
from ugcl_jax.data.tables.numerals import numbers
from ugcl_jax.data.tables.table import Table, tally
from ugcl_jax.errors import InputError, listing, notify, quoted
from ugcl_jax.graphs.collection import BACKGROUND, among

CORNERS = ("x0", "y0", "x1", "y1")
EXTENTS = ("left", "top", "width", "height")
TESSERACT_WORD_LEVEL = "5"
CHUNK_BOXES = 2**14
_MOST_CHUNKS_TIED = 8


def is_document_header(cells: list[str]) -> bool:
    """Whether `cells` name most of a box, so that a missing column can be named in an error."""
    return any(sum(has_roles(cells, role) for role in box) >= 3 for box in (CORNERS, EXTENTS))


def table_documents(
    table: Table, options: ReadOptions, featuriser: Mapping[str, Any] | None, in_chunks: bool
) -> Iterator[Dataset]:
    """The documents of a table. A chunk is a run of rows that holds only whole documents."""
    roles = needed(table, "document", "text", *_box_roles(table))
    table = lone_table(table, roles, options, featuriser)
    headers = [folded(header) for header in table.headers]
    # Tesseract's other rows outline pages, blocks and lines, and hold no text.
    level = headers.index("level") if {"level", "wordnum"} <= set(headers) else None
    is_one = level is not None and not matches(table.headers, "document")
    document = None if is_one else table.require("document")
    stops = _stops(table, document, level) if in_chunks else [len(table)]
    spans = list(pairwise([0, *stops]))
    largest = max(stop - start for start, stop in spans)
    check_nodes(largest, len(table), table.name, options)
    roles = needed(table, "document", "text", "page", "box", *_box_roles(table))
    columns = chosen_labels(table, options, roles)
    if columns.targets and options.blank == "other":
        raise InputError("in a named target a blank is unknown; fill it in, and leave out --blank")
    annotations, background = Annotations(table, columns), None
    if columns.label is not None:
        written = compress(annotations.file.labels, _are_boxes(table, level))
        background = _Background(table.name, tally(written), options)
    for start, stop in spans:
        part = table.part(start, stop)
        rows = np.flatnonzero(list(_are_boxes(part, level)))
        if document is None:
            documents = np.full(len(part), Path(table.name).stem, object)
        else:
            documents = part.filled_names(document)
        dataset = documents_dataset(
            table.name,
            documents[rows],
            _boxes(part)[rows],
            np.array(part.columns[part.require("text")], object)[rows],
            part.names(None)[rows],
            ids=part.ids(part.find("box"))[rows],
            rows=start + rows + 1,
            pages=part.names(part.find("page"))[rows],
            featuriser=featuriser,
        )
        fields = annotations.fields(part, dataset.rows - 1 - start, together=documents)
        dataset = replace(dataset, presumed=np.zeros(len(dataset), bool), **fields)
        yield dataset if background is None else background.filled(dataset, stop == len(table))
        report_progress(table.name, stop, len(table))


def _are_boxes(table: Table, level: int | None) -> Iterable[bool]:
    if level is None:
        return repeat(True, len(table))
    return map(TESSERACT_WORD_LEVEL.__eq__, table.name_cells(level))


def _stops(table: Table, document: int | None, level: int | None) -> list[int]:
    """Where chunks end: only where no document goes on, since results keep the rows' order."""
    if document is None or len(table) <= CHUNK_BOXES:
        return [len(table)]
    names = table.name_cells(document)
    # An empty name is an error of its own, and must not tie all rows together before that.
    last_row = {name: row for row, name in enumerate(names) if name}
    stops, reach, boxes, most = [], 0, 0, 0
    for row, (name, is_box) in enumerate(zip(names, _are_boxes(table, level), strict=True)):
        if boxes >= CHUNK_BOXES and reach < row:
            stops.append(row)
            boxes = 0
        reach, boxes = max(reach, last_row.get(name, row)), boxes + is_box
        most = max(most, boxes)
    if most > _MOST_CHUNKS_TIED * CHUNK_BOXES and len(last_row) > 1:
        notify(
            f"{table.name}: {most:,} boxes are read at once, since their documents are long or "
            "their rows lie scattered; sorted by document, a file needs the least memory"
        )
    return [*(stops if boxes else stops[:-1]), len(table)]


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


class _Background:
    """Fills in the blank labels that mean background, in a file with these distinct `labels`.

    People label one new field and leave all else blank. Without background examples, a model
    would predict that field for every box.
    """

    def __init__(self, name: str, labels: Collection[str], options: ReadOptions) -> None:
        self._spellings = {label for label in labels if folded(label) == BACKGROUND}
        self._rule, self._presumed = options.blank, 0
        if respelt := sorted(self._spellings - {BACKGROUND}):
            notify(f"{name}: {listing(respelt)} taken as the background label {BACKGROUND!r}")

    def filled(self, dataset: Dataset, is_last: bool) -> Dataset:
        """A chunk with its background. The last one brings the notice about all."""
        blank, documents = dataset.labels == "", dataset.details["document"]
        if self._rule is None and not self._spellings:
            blank &= among(documents, documents[~blank])
            self._presumed += int(blank.sum())
        elif self._rule != "other":
            blank[:] = False
        if is_last and self._presumed:
            notify(
                f"{dataset.name}: {self._presumed:,} blank boxes in labelled documents are taken "
                f"as background ({BACKGROUND!r}); --blank unlabelled leaves them out"
            )
        labels = dataset.labels.copy()
        labels[blank | among(labels, self._spellings)] = BACKGROUND
        return replace(dataset, labels=labels, presumed=blank)
