"""What the readers of annotation files share: a list of boxes, and its dataset."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ugcl_jax.data.dataset import Dataset, Unreadable
from ugcl_jax.data.features.boxes import MAX_COORDINATE, documents_dataset
from ugcl_jax.data.files import Files
from ugcl_jax.data.limits import check_limit
from ugcl_jax.errors import InputError, listing, notify, quoted

Hull: TypeAlias = tuple[float, float, float, float]

SPLITS = {"train": "train", "dev": "valid", "valid": "valid", "val": "valid", "test": "test"}


class Box(NamedTuple):
    """Its `hull` is None if it is unreadable."""

    document: str
    split: str
    hull: Hull | None
    text: str
    label: str
    id: str = ""


def receipt_of(name: str) -> tuple[str, str]:
    """The document and the split of `SPLIT/FOLDER/ID.ext`. Ids repeat between CORD's splits."""
    path = PurePosixPath(name)
    folder = path.parent.parent.name
    split = SPLITS.get(folder.lower(), "")
    return f"{folder}/{path.stem}" if split else path.stem, split


def hull_of(xs: Sequence[Any], ys: Sequence[Any]) -> Hull:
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
    faults = [
        Unreadable(row, box.id, f"the box is not four numbers, in {quoted(box.document)}")
        for row, box in enumerate(boxes, 1)
        if box.hull is None
    ]
    if faults and files.options.strict:
        raise InputError(f"{files.name}, word {faults[0].id}: {faults[0].reason}; correct it")
    if faults:
        names = listing(f"{boxes[fault.row - 1].document} {fault.id}" for fault in faults)
        notify(f"{files.name}: left out {names}, whose coordinates are not all numbers")
    rows = [row for row, box in enumerate(boxes, 1) if box.hull is not None]
    boxes = [boxes[row - 1] for row in rows]
    split = np.array([box.split for box in boxes], object)
    return documents_dataset(
        files.name,
        np.array([box.document for box in boxes], object),
        np.array([box.hull for box in boxes]),
        np.array([box.text for box in boxes], object),
        np.array([box.label for box in boxes], object),
        split=split if len(set(split)) > 1 else None,  # one part alone is split afresh
        ids=np.array([box.id or str(row) for row, box in zip(rows, boxes, strict=True)], object),
        rows=np.array(rows, int),
        unreadable=faults,
        featuriser=featuriser,
        **more,
    )
