"""Decides which items of a dataset a lesson teaches, and keeps the account."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from ugcl_jax.data.dataset import Dataset
from ugcl_jax.data.streams.splits import held_out
from ugcl_jax.data.streams.stream import natural_order
from ugcl_jax.data.tables.numerals import numbers
from ugcl_jax.data.tables.table import Table, text_array
from ugcl_jax.errors import InputError, listing, notify
from ugcl_jax.graphs.collection import among
from ugcl_jax.graphs.hashing import mix, text_hashes
from ugcl_jax.graphs.units import UNITS

LARGEST_TARGET = 1e30
TOLD = "shrinkage", "shrinkage_is", "views"


def select(
    dataset: Dataset, keys: np.ndarray, taught: np.ndarray, classes: Iterable[str] | None
) -> tuple[np.ndarray, np.ndarray, dict[str, int]]:
    """(K,) a mask of the items to teach, (K, 2) all items' hashes, and counts of the others.

    An item counts once under each of its labels, however its rows fall into lessons, and a second
    label gets a warning. Background is weaker than any other label. Labelling a new field
    leaves the known ones blank, and turns former background into the field, so neither warns.
    """
    labels = dataset.labels
    labelled = _wanted(dataset, classes)
    hidden = labelled & held_out(dataset.split, len(dataset))
    usable = labelled & ~hidden
    if not usable.any():
        raise InputError(
            f"{dataset.name} has no labelled item to train on; check its labels and any split "
            "column, or name the label column with --label"
        )
    hashes = np.column_stack([keys, text_hashes(labels)])
    pairs = mix(hashes[:, 0]) + hashes[:, 1]
    before = np.isin(pairs, mix(taught[:, 0]) + taught[:, 1])
    background = text_hashes(UNITS[dataset.scenario].background)
    is_known = np.isin(hashes[:, 0], taught[~np.isin(taught[:, 1], background), 0])
    if dataset.presumed is not None:
        before |= is_known & dataset.presumed
    chosen = _first_rows(pairs, usable & ~before)
    relabelled = chosen & (is_known | ~_first_rows(hashes[:, 0], chosen))
    if relabelled.any():
        rows = np.sort(dataset.rows[relabelled]).tolist()
        notify(
            f"{dataset.name}, row{'s' * (len(rows) > 1)} {listing(rows)}: taught before with "
            "another label. Both labels now count; to drop the old one, teach a new model"
        )
    masks = {
        "learnt": chosen,
        "skipped": usable & before,
        "repeated": usable & ~before & ~chosen,
        "relabelled": relabelled,
        "unlabelled": ~labelled,
        "held_out": hidden,
    }
    counts = {name: int(mask.sum()) for name, mask in masks.items()}
    return chosen, hashes, counts | {"unreadable": len(dataset.unreadable)}


def without_known_fields(dataset: Dataset, guesses: np.ndarray) -> Dataset:
    """`dataset` with no label on the blank boxes whose guess is a field that it does not label.

    Someone who labels a new field leaves the old ones blank, and does not mean to unteach them.
    """
    assert dataset.presumed is not None
    labels = dataset.labels.copy()
    labels[np.flatnonzero(dataset.presumed)[~among(guesses, labels.tolist())]] = ""
    return replace(dataset, labels=labels)


def item_keys(dataset: Dataset, edges: bool) -> np.ndarray:
    """(K,) 64-bit hashes that identify items from one file to the next.

    With `edges`, graphs that differ only in their edges' kinds or features are different items.
    """
    if dataset.keys is not None:
        return text_hashes(dataset.keys)
    items = dataset.items()
    return UNITS[dataset.scenario].hashes(items if edges else items.without_edge_data())


def with_numeric_labels(dataset: Dataset) -> Dataset:
    """`dataset` with labels read as a numeric column is, and one spelling for each number."""
    cells = np.full(dataset.rows.max(initial=0), "", object)
    cells[dataset.rows - 1] = dataset.labels
    table = Table(f"the regression labels of {dataset.name}", [""], [cells.tolist()])
    targets = numbers(table, 0, LARGEST_TARGET)[dataset.rows - 1].tolist()
    return replace(dataset, labels=text_array("" if math.isnan(t) else t for t in targets))


def describe(
    dataset: Dataset,
    labels: Iterable[str],
    known: tuple[str, ...],
    counts: dict[str, int],
    info: dict[str, Any],
) -> dict[str, Any]:
    """The record of a lesson that taught `labels` to a model that had the `known` classes."""
    examples = Counter(labels)
    record = {
        "data": dataset.name,
        "features": dataset.feature_note,
        **counts,
        "classes": {label: examples[label] for label in natural_order(examples)},
        "new_classes": natural_order(examples.keys() - set(known)),
    }
    return record | {key: info[key] for key in TOLD if key in info}


def class_totals(records: Iterable[dict[str, Any]]) -> dict[str, int]:
    """How many examples of each class the lessons taught."""
    totals = sum((Counter(record["classes"]) for record in records), Counter[str]())
    return {label: totals[label] for label in natural_order(totals)}


def _wanted(dataset: Dataset, classes: Iterable[str] | None) -> np.ndarray:
    if classes is None:
        return dataset.labels != ""
    wanted = {classes} if isinstance(classes, str) else set(map(str, classes))
    present = set(dataset.labels.tolist()) - {""}
    for name in natural_order(wanted - present):
        listed = listing(natural_order(present)) or "no label"
        raise InputError(f"--classes: {dataset.name} has no {name!r}; it has {listed}")
    return among(dataset.labels, [*wanted, *UNITS[dataset.scenario].background])


def _first_rows(values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """`mask` without the items whose value an earlier item in it has."""
    first = np.zeros(len(mask), bool)
    first[np.flatnonzero(mask)[np.unique(values[mask], return_index=True)[1]]] = True
    return first
