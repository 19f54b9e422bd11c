"""The taught items that had a cell clipped, with the ranges that did it.

Ranges widen, and such an item would then encode differently. It has to leave the statistics as it
entered them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ugcl_jax.methods.encoder_params import encoder_params, ranges_of
from ugcl_jax.methods.views.keeping import Encodings, gathered
from ugcl_jax.models.params import Params


class Clipped(NamedTuple):
    """A list of groups of items, each with the `ranges` of a model and the items' `hashes`.

    A hash stands as often as its item is in the shared statistics.
    """

    groups: list[dict[str, Any]]

    @classmethod
    def of(cls, *extras: dict[str, Any]) -> "Clipped":
        """Those in the `extras` of some states."""
        return cls([group for each in extras for group in each.get("clipped", ())])

    def as_taught(
        self,
        encodings: Encodings,
        hashes: np.ndarray,
        encode: Callable[[Params, np.ndarray], Encodings],
    ) -> Encodings:
        """The `encodings` of K items, where `encode(ranges, rows)` gives those of known ones."""
        for group in self.groups:
            if len(rows := np.flatnonzero(np.isin(hashes, group["hashes"]))):
                places, again = np.arange(len(hashes)), encode(group["ranges"], rows)
                places[rows] = len(hashes) + np.arange(len(rows))
                encodings = {k: gathered([v, again[k]], places) for k, v in encodings.items()}
        return encodings

    def added(
        self, model: Params, hashes: np.ndarray, pooled: np.ndarray, is_clipped: np.ndarray
    ) -> list[dict[str, Any]]:
        """The groups after a task of K items."""
        groups, is_new = [], is_clipped
        for group in self.groups:
            is_known = np.isin(hashes, group["hashes"])
            groups.append(
                group | {"hashes": np.r_[group["hashes"], hashes.repeat(pooled * is_known)]}
            )
            is_new = is_new & ~is_known
        ranges = ranges_of(encoder_params(model))
        return _filled([*groups, {"ranges": ranges, "hashes": hashes.repeat(pooled * is_new)}])

    def removed(self, hashes: np.ndarray, pooled: np.ndarray) -> list[dict[str, Any]]:
        """The groups after K rows have left."""
        groups, leaving = [], hashes.repeat(pooled)
        for group in self.groups:
            own = group["hashes"]
            for code in leaving[np.isin(leaving, own)]:
                own = np.delete(own, np.flatnonzero(own == code)[:1])
            groups.append(group | {"hashes": own})
        return _filled(groups)


def _filled(groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [group for group in groups if len(group["hashes"])]
