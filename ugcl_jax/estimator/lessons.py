"""Decides which items of a dataset a lesson teaches, and keeps the account."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ugcl_jax.data.dataset import Dataset
from ugcl_jax.data.labels import natural_order
from ugcl_jax.data.streams.splits import held_out
from ugcl_jax.errors import InputError, listing, notify, quoted
from ugcl_jax.graphs.collection import among
from ugcl_jax.graphs.hashing import mix, text_hashes
from ugcl_jax.graphs.labels import Column
from ugcl_jax.graphs.units import UNITS
from ugcl_jax.methods.contract import Info
from ugcl_jax.methods.labelling import PLAIN, TargetOutputs

TOLD = "shrinkage", "shrinkage_is", "views", "estimate"
ANY_TARGET = text_hashes([""])[0]
"""With named targets, this stands for the label in a row that says only that an item was taught."""


class Selection(NamedTuple):
    """What a lesson teaches.

    Attributes:
        columns: each target's labels, empty for the items that are not taught it.
        hashes: (M, 2) what joins the model's hashes of taught items.
        counts: of the items that are taught, and of those left out.
    """

    columns: dict[str, Column]
    hashes: np.ndarray
    counts: dict[str, int]


def select(
    dataset: Dataset,
    columns: Mapping[str, Column],
    keys: np.ndarray,
    taught: np.ndarray,
    classes: Iterable[str] | None,
) -> Selection:
    """The labels among `columns` that are new, for items with these (K,) `keys`.

    An item counts once under each of its labels, however its rows fall into lessons, and a second
    label gets a warning. Background is weaker than any other label. Labelling a new field
    leaves the known ones blank, and turns former background into the field, so neither warns.
    """
    if dataset.targets and classes is not None:
        raise InputError("--classes has no meaning for named targets; leave it out")
    hidden, chosen, hashes = held_out(dataset.split, len(dataset)), {}, []
    labelled, learnt, fresh, relabelled = np.zeros((4, len(dataset)), bool)
    for name, column in columns.items():
        wanted = _wanted(replace(dataset, labels=column.labels), classes)
        pairs = np.column_stack([target_keys(keys, name), text_hashes(column.labels)])
        is_new, is_taught, is_changed = _novel(dataset, name, pairs, taught, wanted & ~hidden)
        labelled, learnt = labelled | wanted, learnt | is_taught
        fresh, relabelled = fresh | is_new, relabelled | is_changed
        chosen[name] = column._replace(labels=np.where(is_taught, column.labels, ""))
        hashes.append(pairs[is_taught])
    if not (labelled & ~hidden).any():
        flag = "--target" if dataset.targets else "--label"
        raise InputError(
            f"{dataset.name} has no labelled item to train on; check its labels and any split "
            f"column, or name the label column with {flag}"
        )
    if dataset.targets:
        hashes.append(np.column_stack([keys, np.full(len(keys), ANY_TARGET)])[learnt])
    masks = {
        "learnt": learnt,
        "skipped": labelled & ~hidden & ~fresh,
        "repeated": fresh & ~learnt,
        "relabelled": relabelled,
        "unlabelled": ~labelled,
        "held_out": labelled & hidden,
    }
    counts = {name: int(mask.sum()) for name, mask in masks.items()}
    return Selection(chosen, np.vstack(hashes), counts | {"unreadable": len(dataset.unreadable)})


def target_keys(keys: np.ndarray, name: str) -> np.ndarray:
    """(K,) what identifies the items with these `keys` as examples of one target."""
    return mix(keys + text_hashes([name])) if name else keys


def _novel(
    dataset: Dataset, name: str, hashes: np.ndarray, taught: np.ndarray, usable: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """(K,) masks: not taught before, the first of those rows, and of these the relabelled."""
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
            f"another label{f' for {quoted(name)}' * bool(name)}. Both labels now count; to drop "
            "the old one, teach a new model"
        )
    return usable & ~before, chosen, relabelled


def without_known_fields(dataset: Dataset, guesses: np.ndarray) -> Dataset:
    """`dataset` with no label on the blank boxes whose guess is a field that it does not label.

    Someone who labels a new field leaves the old ones blank, and does not mean to unteach them.
    """
    assert dataset.presumed is not None
    labels = dataset.labels.copy()
    labels[np.flatnonzero(dataset.presumed)[~among(guesses, labels.tolist())]] = ""
    return replace(dataset, labels=labels)


def distinct_ids(dataset: Dataset) -> np.ndarray:
    """(K,) the items' ids. Where they recur from graph to graph, the graph's comes first."""
    graphs = dataset.details.get("graph", dataset.details.get("document"))
    if graphs is None or len(set(dataset.ids)) == len(dataset):
        return dataset.ids
    return graphs + "/" + dataset.ids


def item_keys(dataset: Dataset, edges: bool) -> np.ndarray:
    """(K,) 64-bit hashes that identify items from one file to the next.

    With `edges`, graphs that differ only in their edges' kinds or features are different items.
    """
    if dataset.keys is not None:
        return text_hashes(dataset.keys)
    items = dataset.items()
    return UNITS[dataset.scenario].hashes(items if edges else items.without_edge_data())


def describe(
    dataset: Dataset, selection: Selection, known: Mapping[str, TargetOutputs], info: Info
) -> dict[str, Any]:
    """The record of a lesson, for a model that had the `known` targets before it."""

    def of_target(name: str, info: Info) -> dict[str, Any]:
        labels, is_numeric = selection.columns.get(name, Column(np.zeros(0, object), False))
        examples = Counter(() if is_numeric else labels[labels != ""])
        earlier = known[name].classes if name in known else ()
        if name and len(earlier) == 2 and (new := natural_order(examples.keys() - set(earlier))):
            notify(
                f"{quoted(name)} had the classes {listing(earlier)}, and now gains {listing(new)}, "
                f"so p({name}) becomes that of the predicted class"
            )
        return {
            "classes": {label: examples[label] for label in natural_order(examples)},
            "new_classes": natural_order(examples.keys() - set(earlier)),
        } | {key: info[key] for key in TOLD if key in info}

    record = {"data": dataset.name, "features": dataset.feature_note, **selection.counts}
    if not dataset.targets:
        return record | {"label": dataset.label_column} | of_target(PLAIN, info)
    learnt = {name: int(np.sum(own.labels != "")) for name, own in selection.columns.items()}
    infos = info.get("targets", {})
    # A target that has lost kept items to others is solved again, though it is not taught.
    names = dict.fromkeys([*(name for name in learnt if learnt[name]), *infos])
    targets = {n: {"learnt": learnt.get(n, 0)} | of_target(n, infos.get(n, {})) for n in names}
    return record | {"classes": {}, "new_classes": [], "targets": targets}


def records_of(lessons: Iterable[dict[str, Any]], name: str) -> list[dict[str, Any]]:
    """What the records of `lessons` say of one target."""
    if name == PLAIN:
        return list(lessons)
    return [each["targets"][name] for each in lessons if name in each.get("targets", ())]


def latest(records: list[dict[str, Any]], key: str) -> dict[str, Any]:
    """The last of a target's `views` or `estimate`, if there is any."""
    return next((record[key] for record in reversed(records) if key in record), {})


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
