"""A model's answers, as rows for a table."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.sparse.csgraph import connected_components

from ugcl_jax.data.dataset import Dataset
from ugcl_jax.errors import InputError
from ugcl_jax.graphs.collection import BACKGROUND, csr

COLUMNS = "id", "prediction", "confidence", "error"
FIELD_COLUMNS = "document", "label", "text", "confidence"


@dataclass(frozen=True, eq=False)
class Predictions:
    """Answers for the K items of a dataset, in its order; `rows` restores the input's.

    Attributes:
        dataset: what was asked about.
        labels: (K,) class names, or numbers for regression.
        confidence: (K,) the chosen class's probability among the known ones; None for regression.
    """

    dataset: Dataset
    labels: np.ndarray
    confidence: np.ndarray | None

    @property
    def columns(self) -> tuple[str, ...]:
        """The keys of each of `rows`."""
        return (*COLUMNS, *self.dataset.details)

    def rows(self) -> list[dict[str, Any]]:
        """A row for each item in input order. An unreadable one has its reason under `error`."""
        dataset, empty = self.dataset, dict.fromkeys(self.columns)
        columns = {"id": dataset.ids, "prediction": self.labels, "confidence": self.confidence}
        given = {
            k: v.tolist() for k, v in (columns | dict(dataset.details)).items() if v is not None
        }
        rows = [
            empty | dict(zip(given, cells, strict=True))
            for cells in zip(*given.values(), strict=True)
        ]
        rows += [empty | {"id": fault.id, "error": fault.reason} for fault in dataset.unreadable]
        numbers = [*dataset.rows.tolist(), *(fault.row for fault in dataset.unreadable)]
        return [rows[at] for at in np.argsort(numbers, kind="stable")]

    def fields(self) -> list[dict[str, Any]]:
        """For documents, a row for each run of linked boxes with one label, in reading order."""
        details, matrix = self.dataset.details, self.dataset.graphs.adjacency
        if "text" not in details or self.confidence is None:
            raise InputError(
                f"{self.dataset.name}: fields need documents with classes; leave out --fields"
            )
        receivers = np.repeat(np.arange(len(self.labels)), np.diff(matrix.indptr))
        alike = self.labels[receivers] == self.labels[matrix.indices]
        links = csr(alike, matrix.indices.copy(), matrix.indptr.copy(), len(self.labels))
        links.eliminate_zeros()
        runs: dict[int, list[int]] = {}
        for box, run in enumerate(connected_components(links, directed=False)[1].tolist()):
            if self.labels[box] != BACKGROUND:
                runs.setdefault(run, []).append(box)
        corners = np.column_stack([details[name] for name in ("x0", "y0", "y1")]).astype(float)
        return [
            {
                "document": details["document"][boxes[0]],
                "label": self.labels[boxes[0]],
                "text": " ".join(filter(None, details["text"][_reading_order(boxes, corners)])),
                "confidence": float(self.confidence[boxes].mean()),
            }
            for boxes in runs.values()
        ]


def _reading_order(boxes: list[int], corners: np.ndarray) -> list[int]:
    """`boxes`, which run from the top, line by line and each line from the left."""
    lines: list[list[int]] = []
    for box in boxes:
        if not lines or corners[box, 1:].mean() > corners[lines[-1][0], 2]:
            lines.append([])
        lines[-1].append(box)
    return [box for line in lines for box in sorted(line, key=lambda box: corners[box, 0])]
