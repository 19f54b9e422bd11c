"""What the default learner counts and sums of all items, for each target.

A state's `extras["targets"]` holds, by name, the (C,) `counts` of items, the `total` of a number,
each view's `statistics` and the `choices` made. `extras["shared"]` holds, by view, the statistics
that owe nothing to labels. They are the large ones, and all targets share them.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ugcl_jax.errors import listing, notify
from ugcl_jax.graphs.collection import Items
from ugcl_jax.methods.contract import State
from ugcl_jax.methods.labelling import Labelling, TargetOutputs
from ugcl_jax.methods.views.keeping import Encodings, Examples
from ugcl_jax.methods.views.panel import View
from ugcl_jax.models.ranges import clipped, outlying, widened

CHUNK = 4096
"""Items whose float64 vectors are in memory at once."""

PROBES = 2048
"""With nothing kept, so many of a lesson's own items choose the shrinkages and weights."""


class Share(NamedTuple):
    """One target's share of a task: the (k,) `rows` that have it, and their labels as `codes`."""

    outputs: TargetOutputs
    rows: np.ndarray
    codes: np.ndarray

    def examples(self, hashes: np.ndarray) -> Examples:
        """Each as one copy, given (K,) hashes of all the task's items."""
        groups = self.outputs.target.groups(self.codes)
        return Examples(hashes[self.rows], groups, self.codes, np.ones(len(self.rows)))


def tallied(
    state: State,
    task: Items,
    labelling: Labelling,
    views: Mapping[str, View],
    encoded: Callable[[slice], Encodings],
) -> tuple[State, dict[str, Share]]:
    """`state` with a task in its counts and sums, and the task by target.

    `encoded` gives the encodings of a span of the task. The new state's `extras`, and each
    target's entry in them, are copies for the caller to fill.
    """
    classes = labelling.grown(state.classes, task.labels)
    outputs, shares = labelling.outputs(classes), {}
    tallies = {name: dict(tally) for name, tally in state.extras.get("targets", {}).items()}
    for name, column in labelling.columns(task.labels).items():
        rows, (target, own, columns) = np.flatnonzero(column.labels != ""), outputs[name]
        empty = {"counts": np.zeros(0), "total": 0.0, "statistics": {}, "choices": {}}
        tally, codes = tallies.setdefault(name, empty), target.encode(column.labels[rows], own)
        if target.is_numeric:
            tally["range"] = widened(tally.get("range"), codes[:, None])
            codes = _bounded(name, codes, tally["range"])
            tally["total"] += float(codes.sum())
        counts = np.bincount(target.groups(codes), minlength=len(columns)).astype(np.float64)
        counts[: len(tally["counts"])] += tally["counts"]
        tally |= {"counts": counts, "statistics": dict(tally["statistics"])}
        shares[name] = Share(outputs[name], rows, codes)

    shared = dict(state.extras.get("shared", {}))
    for start in range(0, len(task), CHUNK):
        encodings = encoded(slice(start, start + CHUNK))
        for key, view in views.items():
            vectors = view.vectors(encodings)
            shared[key] = view.readout.shared(shared.get(key, {}), vectors)
            for name, share in shares.items():
                _add(tallies[name]["statistics"], key, view, vectors, share, start)
    extras = state.extras | {"targets": tallies, "shared": shared}
    extras["checks"] = dict(state.extras.get("checks", {}))
    return replace(state, tasks=state.tasks + 1, classes=classes, extras=extras), shares


def _add(
    statistics: dict[str, Any], key: str, view: View, vectors: Any, share: Share, start: int
) -> None:
    """Add the vectors of the chunk at `start` to a target's `statistics` of one view."""
    (target, _, columns), inside = share.outputs, (share.rows - start) // CHUNK == 0
    if inside.any() and view.readout.suits(target, keeps_items=False):
        own, earlier = vectors[share.rows[inside] - start], statistics.get(key, {})
        codes = share.codes[inside]
        statistics[key] = view.readout.updated(earlier, own, codes, target, len(columns))


def _bounded(name: str, numbers: np.ndarray, ranges: dict[str, Any]) -> np.ndarray:
    is_far = outlying(ranges, numbers[:, None])[:, 0]
    if is_far.any():
        values = listing(f"{number:g}" for number in numbers[is_far])
        notify(
            f"the target {f'{name!r} of ' * bool(name)}{values} lies far outside the others "
            f"({ranges['low'][0]:g} to {ranges['high'][0]:g}), and counts as just outside them; "
            "correct it, or teach the target's logarithm"
        )
    return np.where(is_far, clipped(ranges, numbers[:, None])[:, 0], numbers)
