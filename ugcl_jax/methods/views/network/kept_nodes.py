"""What the default learner holds of single nodes: the `roll` with their labels, and a `pool`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ugcl_jax.methods.views.keeping import Examples, Pool, refilled
from ugcl_jax.methods.views.network.taught_nodes import NO_ANCHOR, Roll

NODES = "nodes"


def roll_of(extras: dict[str, Any]) -> Roll | None:
    return Roll(**extras["roll"]) if "roll" in extras else None


def pool_of(extras: dict[str, Any]) -> Pool | None:
    return Pool(**extras["pool"]) if "pool" in extras else None


def enrolled(extras: dict[str, Any], *rolls: Roll | None) -> None:
    """Put into `extras` the nodes of `rolls` that have a label, and only the labels of those."""
    given = [roll for roll in rolls if roll is not None]
    if not given:
        return
    joined = Roll._make(map(np.concatenate, zip(*given, strict=True)))
    first = np.unique(joined.keys, return_index=True)[1]
    roll, has_label = Roll._make(column[first] for column in joined), np.zeros(len(first), bool)
    for tally in extras["targets"].values():
        rows = roll.rows((examples := Examples.of(tally)).hashes)
        tally["examples"], has_label[rows[rows >= 0]] = examples.take(rows >= 0)._asdict(), True
    roll = roll._replace(
        anchors=np.where(np.isin(roll.anchors, roll.keys[~has_label]), NO_ANCHOR, roll.anchors)
    )
    extras["roll"] = Roll._make(column[has_label] for column in roll)._asdict()


def refill(
    extras: dict[str, Any],
    size: int,
    pools: list[Pool | None],
    fresh: Pool | None = None,
    units: Callable[[np.ndarray], np.ndarray] = np.asarray,
) -> None:
    """Put at most `size` nodes into the `pool` in `extras`.

    A `fresh` pool has the nodes' numbers, as `NODES`, and only those that enter get their `units`.
    """
    kept = [pool for pool in pools if pool is not None]
    if not size or not (kept or fresh):
        return
    places = np.cumsum([0, *(len(pool.ids) for pool in kept)])
    # The kept nodes count down from -1.
    numbered = [
        pool._replace(encodings={NODES: ~np.arange(start, start + len(pool.ids))[:, None]})
        for pool, start in zip(kept, places, strict=False)
    ]
    counted = ((Examples.of(tally), tally["counts"]) for tally in extras["targets"].values())
    given = [*numbered, fresh] if fresh else numbered
    pool, extras["quota"] = refilled(given, counted, size, extras.get("quota"))
    nodes, tables = pool.encodings[NODES][:, 0], [pool.encodings["units"] for pool in kept]
    if fresh:
        tables.append(units(nodes[nodes >= 0]).astype(np.float32))
    rows = np.where(nodes < 0, ~nodes, places[-1] + np.cumsum(nodes >= 0) - 1)
    extras["pool"] = pool._replace(encodings={"units": np.vstack(tables)[rows]})._asdict()
