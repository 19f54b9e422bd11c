"""A dataset's labels as numbers, and its named targets as classes or numbers."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from ugcl_jax.data.dataset import Dataset
from ugcl_jax.data.limits import check_classes
from ugcl_jax.data.options import ReadOptions
from ugcl_jax.data.tables.numerals import is_missing, is_number, numbers
from ugcl_jax.data.tables.table import Table, text_array
from ugcl_jax.errors import InputError, listing, notify, quoted
from ugcl_jax.graphs.labels import Column

LARGEST_TARGET = 1e30
MOST_GRADES = 10
"""A target of whole numbers is classes if it has at most so many values, and they repeat."""

_CENSORED = re.compile(r"(?:[<>]=?|[≤≥])\s*[-+\u2212]?[.,]?\d.*")
_WHOLE = re.compile(r"[-+]?\d+([.,]0+)?")
_POSITIVE = re.compile(r"1|.*\+|true|t|yes|y|pos(itive)?|active|toxic|hit|present|high")
_NEGATIVE = re.compile(
    r"0|-1?|false|f|no|n|neg(ative)?|absent|none|(in|un|non?|not)[-_ ]?(?P<of>.+)"
)


def with_numeric_labels(dataset: Dataset, strict: bool = False) -> Dataset:
    """`dataset` with labels read as a numeric column is, and one spelling for each number."""
    where = f"the regression labels of {dataset.name}"
    labels = _uncensored(dataset, dataset.labels, where, strict)
    return replace(dataset, labels=_as_numbers(dataset, labels, where))


def target_columns(
    dataset: Dataset,
    options: ReadOptions,
    regression: bool = False,
    known: Mapping[str, tuple[str, ...]] | None = None,
) -> dict[str, Column]:
    """The dataset's targets that have any value, each as classes or as numbers.

    Args:
        dataset: with `targets`.
        options: for `strict` and `max_classes`.
        regression: take new ones as numbers, whatever their values look like.
        known: by name, the classes that earlier data has given a target; none for a number.
    """
    columns, known = {}, known or {}
    for name, cells in dataset.targets.items():
        where = f"the target {quoted(name)} of {dataset.name}"
        has_numbers, is_numeric = _kind(cells, known.get(name), regression, where)
        if is_numeric or has_numbers:
            cells = text_array("" if is_missing(cell) else cell for cell in cells.tolist())
            cells = _uncensored(dataset, cells, where, options.strict)
        if is_numeric:
            cells = _as_numbers(dataset, cells, where)
        else:
            check_classes(cells, f"{quoted(name)} in {dataset.name}", options)
        if (cells != "").any():
            columns[name] = Column(cells, is_numeric)
    if blank := [name for name in dataset.targets if name not in columns]:
        notify(f"{dataset.name} has no value for {listing(blank)}")
    return columns


def check_labels(dataset: Dataset, options: ReadOptions, regression: bool) -> None:
    """Refuse the labels or targets that `options` do not allow."""
    if dataset.targets:
        target_columns(dataset, options, regression)
    elif regression:
        with_numeric_labels(dataset, options.strict)
    else:
        check_classes(dataset.labels, dataset.name, options)


def positive_class(classes: Iterable[str]) -> str | None:
    """Of two classes, the one that means yes, or else the last in order; otherwise None."""
    names = natural_order(classes)
    if len(names) != 2:
        return None

    def rank(name: str) -> int:
        word, others = name.casefold(), {other.casefold() for other in names}
        denial = _NEGATIVE.fullmatch(word)
        return bool(_POSITIVE.fullmatch(word)) - bool(denial and denial["of"] in (None, *others))

    # Among numbers, 1 is not above 2.
    return names[1] if all(map(is_number, names)) else max(reversed(names), key=rank)


def natural_order(names: Iterable[str]) -> list[str]:
    """Sorted, with numbers as numbers and before words."""
    return sorted(names, key=lambda name: (as_number(name) is None, as_number(name) or 0, name))


def as_number(text: str) -> float | None:
    """The finite number that `text` is, if any."""
    try:
        return float(text) if math.isfinite(float(text)) else None
    except ValueError:
        return None


def _kind(
    cells: np.ndarray, classes: tuple[str, ...] | None, regression: bool, where: str
) -> tuple[bool, bool]:
    """Whether a target's values are written as numbers, and whether they are measurements."""
    values = [c for c in cells.tolist() if not (is_missing(c) or _CENSORED.fullmatch(c))]
    if classes is None:
        plain = set(filter(is_number, set(values)))
        are_most = 2 * sum(value in plain for value in values) > len(values) or not values
        has_numbers = are_most or 2 * len(plain) > len(set(values))
        return has_numbers, regression or (has_numbers and _are_measurements(values))
    new = list(filter(is_number, set(values) - set(classes)))
    if classes and all(map(is_number, classes)) and _are_measurements(new):
        raise InputError(
            f"{where} holds measurements, but the model has it as classes; start a new model, and "
            "teach that target in a lesson of its own with --regression"
        )
    return all(map(is_number, classes)), not classes


def _are_measurements(values: list[str]) -> bool:
    distinct = set(values)
    most = min(MOST_GRADES, max(len(values) // 2, MOST_GRADES // 2))
    return len(distinct) > most or any(is_number(v) and not _WHOLE.fullmatch(v) for v in distinct)


def _uncensored(dataset: Dataset, cells: np.ndarray, where: str, strict: bool) -> np.ndarray:
    """`cells` without bounds such as `>10`, which say only where a value is not."""
    is_bound = np.array([bool(_CENSORED.fullmatch(cell)) for cell in cells.tolist()], bool)
    if is_bound.any():
        rows, first = np.sort(dataset.rows[is_bound]).tolist(), quoted(cells[is_bound][0])
        place = f"{where}, row{'s' * (len(rows) > 1)} {listing(rows)}"
        if strict:
            raise InputError(f"{place}: {first} is censored; correct it, or leave out --strict")
        notify(f"{place}: censored values such as {first} are left out")
    return np.where(is_bound, "", cells)


def _as_numbers(dataset: Dataset, labels: np.ndarray, where: str) -> np.ndarray:
    cells = np.full(dataset.rows.max(initial=0), "", object)
    cells[dataset.rows - 1] = labels
    values = numbers(Table(where, [""], [cells.tolist()]), 0, LARGEST_TARGET)[dataset.rows - 1]
    return text_array("" if math.isnan(value) else value for value in values.tolist())
