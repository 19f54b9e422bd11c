"""What the readers of annotation files share: a list of boxes, and its dataset."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from ugcl_jax.data.dataset import Dataset
from ugcl_jax.data.features.boxes import MAX_COORDINATE, documents_dataset
from ugcl_jax.data.files import Files
from ugcl_jax.data.limits import check_limit
from ugcl_jax.errors import InputError


class Box(NamedTuple):
    document: str
    split: str
    hull: tuple[float, float, float, float]
    text: str
    label: str
    id: str = ""


def hull_of(xs: Sequence[Any], ys: Sequence[Any]) -> tuple[float, float, float, float]:
    xs, ys = list(map(float, xs)), list(map(float, ys))
    if len(xs) < 4 or len(xs) != len(ys) or not sum(map(abs, xs + ys)) <= MAX_COORDINATE:
        raise ValueError("not a box")
    return min(xs), min(ys), max(xs), max(ys)


@contextmanager
def malformed(where: str, expected: str) -> Iterator[None]:
    """Name the place where a record does not have the expected form."""
    try:
        yield
    except InputError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError):
        raise InputError(f"{where}: expected {expected}; mend it, or get a fresh copy") from None


def add_box(files: Files, boxes: list[Box], box: Box) -> None:
    check_limit("nodes", len(boxes) + 1, str(files.path), files.options)
    boxes.append(box)


def boxes_dataset(
    files: Files, boxes: list[Box], featuriser: Mapping[str, Any] | None, **more: Any
) -> Dataset:
    """`more` is passed on to `documents_dataset`."""
    # A folder and an archive list their members in different orders.
    boxes = sorted(boxes, key=lambda box: box.document)
    split = np.array([box.split for box in boxes], object)
    return documents_dataset(
        files.name,
        np.array([box.document for box in boxes], object),
        np.array([box.hull for box in boxes]),
        np.array([box.text for box in boxes], object),
        np.array([box.label for box in boxes], object),
        split=split if len(set(split)) > 1 else None,  # one part alone is split afresh
        ids=np.array([box.id or str(row) for row, box in enumerate(boxes, 1)], object),
        featuriser=featuriser,
        **more,
    )
