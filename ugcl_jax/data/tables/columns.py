"""Node features from a table's columns: numbers as they are, text as one-hot categories.

A plan, one JSON object per column, fixes the features, so that other files give the same ones:
`{"name": "age", "fill": 41.0}` or `{"name": "city", "categories": ["oslo", "rome"]}`.
"""

from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any, TypeAlias

import numpy as np

from ugcl_jax.data.tables.headers import folded
from ugcl_jax.data.tables.numerals import is_missing, is_numeric, numbers
from ugcl_jax.data.tables.table import Table, as_name
from ugcl_jax.errors import InputError, listing, notify

ColumnPlan: TypeAlias = Sequence[Mapping[str, Any]]

MAX_CATEGORIES = 1000
FEW_CATEGORIES = 20


def plan_features(
    table: Table,
    columns: Sequence[int],
    as_text: Sequence[int] = (),
    hidden: np.ndarray | None = None,
) -> list[dict[str, Any]]:
    """How to turn `columns` into features. Those in `as_text` are categories even if numeric.

    Rows in the (R,) mask `hidden` give no median and no category, unless it hides them all.
    """
    shown = np.ones(len(table), bool) if hidden is None or hidden.all() else ~hidden
    plan: list[dict[str, Any]] = []
    free_text = []
    for column in columns:
        name, cells = table.headers[column], list(compress(table.columns[column], shown.tolist()))
        if all(map(is_missing, cells)):
            continue
        if column not in as_text and is_numeric(table.columns[column]):
            plan.append({"name": name, "fill": float(np.nanmedian(numbers(table, column)[shown]))})
            continue
        values = [value for value in _categories(cells) if value]
        categories = sorted(set(values))
        most = min(max(FEW_CATEGORIES, len(values) // 2), MAX_CATEGORIES)
        if len(categories) > most or len(categories) == len(values) > FEW_CATEGORIES // 4:
            free_text.append(name)
        else:
            plan.append({"name": name, "categories": categories})
    if free_text:
        notify(
            f"{table.name}: {listing(free_text)} not used as features, "
            "since the values are too varied to be categories"
        )
    return plan


def plan_width(plan: ColumnPlan) -> int:
    return sum(len(entry["categories"]) if "categories" in entry else 1 for entry in plan)


def describe_plan(plan: ColumnPlan) -> str:
    """A phrase such as "numbers from 'age'; categories from 'city'"."""
    kinds = {"numbers": "fill", "categories": "categories"}
    names = {kind: [entry["name"] for entry in plan if key in entry] for kind, key in kinds.items()}
    return "; ".join(f"{kind} from {listing(found, 5)}" for kind, found in names.items() if found)


def make_features(table: Table, plan: ColumnPlan) -> np.ndarray:
    """(R, F) float32 from the columns that `plan` names, wherever they stand in `table`."""
    positions: dict[str, list[int]] = {}
    for column, header in enumerate(table.headers):
        positions.setdefault(folded(header), []).append(column)
    if absent := [entry["name"] for entry in plan if folded(entry["name"]) not in positions]:
        raise InputError(
            f"{table.name} lacks {listing(absent)}, which the model uses as features; "
            "add the missing columns"
        )
    features = np.zeros((len(table), plan_width(plan)), np.float32)
    filled, unknown, start = [], [], 0
    for entry in plan:
        column, *repeats = positions[folded(entry["name"])]
        if repeats:
            raise InputError(f"{table.name} has two columns called {entry['name']!r}; rename one")
        if "categories" in entry:
            slots = {category: start + at for at, category in enumerate(entry["categories"])}
            values = _categories(table.columns[column])
            rows = [row for row, value in enumerate(values) if value in slots]
            features[rows, [slots[values[row]] for row in rows]] = 1
            if new := sorted(set(values) - set(slots) - {""}):
                unknown.append(f"{listing(new, 3)} in {entry['name']!r}")
            if gaps := values.count(""):
                filled.append(f"{gaps:,} in {entry['name']!r} with no category")
            start += len(slots)
        else:
            measured = numbers(table, column)
            features[:, start] = np.nan_to_num(measured, nan=entry["fill"])
            if gaps := int(np.isnan(measured).sum()):
                filled.append(f"{gaps:,} in {entry['name']!r} with the median {entry['fill']:g}")
            start += 1
    if filled:
        notify(f"{table.name}: filled missing values: {_first_few(filled)}")
    if unknown:
        notify(f"{table.name}: categories new to the model count as none: {_first_few(unknown)}")
    return features


def _categories(cells: Sequence[str]) -> list[str]:
    category_of = {cell: folded(as_name(cell)) for cell in set(cells)}
    return [category_of[cell] for cell in cells]


def _first_few(notes: list[str], most: int = 5) -> str:
    rest = [f"and in {len(notes) - most:,} more columns"] if len(notes) > most else []
    return "; ".join(notes[:most] + rest)
