"""Groups classified boxes into fields."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ugcl_jax.data.dataset import Dataset
from ugcl_jax.data.features.boxes import CORNERS
from ugcl_jax.estimator.documents.geometry import Geometry, groups_of, pages_of
from ugcl_jax.estimator.documents.habits import Habit
from ugcl_jax.estimator.documents.runs import Runs
from ugcl_jax.graphs.collection import BACKGROUND, among

FIELD_COLUMNS = "document", "label", "text", "confidence", "page", *CORNERS, "best"


def fields_of(
    dataset: Dataset, labels: np.ndarray, confidence: np.ndarray, habits: Mapping[str, Habit]
) -> list[dict[str, Any]]:
    """A row of `FIELD_COLUMNS` for each field, with the `ids` of its boxes, in reading order.

    Where a label `is_single`, `best` is true for a document's surest such field; elsewhere None.
    """
    if not len(dataset):
        return []
    geometry, details = Geometry.of(dataset), dataset.details
    runs = Runs.of(geometry, labels, details["text"])
    spanning = among(labels, [name for name, habit in habits.items() if habit.spans_lines])
    stacked = runs.stacked.take(spanning[runs.stacked.earlier])
    groups = groups_of(len(labels), runs.along, runs.wrapped, stacked)
    members: dict[int, list[int]] = {}
    for box in _reading_order(dataset, geometry.boxes, groups_of(len(labels), geometry.words)):
        if labels[box] != BACKGROUND:
            members.setdefault(groups[box], []).append(box)
    assert dataset.pages is not None
    given = np.column_stack([details[name] for name in CORNERS]).astype(float).reshape(-1, 2, 2)
    fields, owners = [], dataset.items().owners
    rivals: dict[tuple[int, str], list[dict[str, Any]]] = {}
    for boxes in members.values():
        first, corners = boxes[0], given[boxes].reshape(-1, 2)
        hull = [*corners.min(axis=0).tolist(), *corners.max(axis=0).tolist()]
        field = {
            "document": details["document"][first],
            "label": labels[first],
            "text": " ".join(filter(None, details["text"][boxes])),
            "confidence": float(confidence[boxes].mean()),
            "page": dataset.pages[first] or None,
            **{k: int(v) if v.is_integer() else v for k, v in zip(CORNERS, hull, strict=True)},
            "best": None,
            "ids": dataset.ids[boxes].tolist(),
        }
        fields.append(field)
        if labels[first] in habits and habits[labels[first]].is_single:
            rivals.setdefault((owners[first], labels[first]), []).append(field)
    for each in rivals.values():
        best = max(each, key=lambda field: field["confidence"])
        for field in each:
            field["best"] = field is best
    return fields


def _reading_order(dataset: Dataset, boxes: np.ndarray, phrases: np.ndarray) -> list[int]:
    """Page by page and line by line. The words of a phrase share a line, even a slanting one."""
    middles = (np.bincount(phrases, boxes[:, 1] + boxes[:, 3]) / np.bincount(phrases))[phrases] / 2
    halves = (np.bincount(phrases, boxes[:, 3] - boxes[:, 1]) / np.bincount(phrases))[phrases] / 2
    pages, nodes = pages_of(dataset), dataset.items().index
    # Nodes run document by document and page by page, whatever the order of the input.
    starts = np.full(pages.max() + 1, len(nodes))
    np.minimum.at(starts, pages, nodes)
    lines, line, page, end = np.zeros(len(nodes), int), 0, -1, 0.0
    for box in np.lexsort((nodes, middles, starts[pages])).tolist():
        if pages[box] != page or middles[box] > end:
            line, page, end = line + 1, pages[box], middles[box] + halves[box]
        lines[box] = line
    return np.lexsort((nodes, boxes[:, 0], lines)).tolist()
