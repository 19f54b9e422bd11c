"""Chooses the items to keep: by content hash and evenly by class, so in no order of lessons."""

from typing import Any, NamedTuple

import numpy as np

from ugcl_jax.graphs.hashing import mix, text_hashes


class Examples(NamedTuple):
    """K distinct labelled items.

    Attributes:
        hashes: (K,) of their content.
        groups: (K,) class numbers; zeros for a numeric target.
        codes: (K,) their labels, as the target encodes them.
        copies: (K,) how often each was taught.
    """

    hashes: np.ndarray
    groups: np.ndarray
    codes: np.ndarray
    copies: np.ndarray

    def take(self, chosen: Any) -> "Examples":
        return Examples._make(column[chosen] for column in self)


def distinct(
    earlier: Examples | None, later: Examples, classes: tuple[str, ...]
) -> tuple[Examples, np.ndarray]:
    """The examples of both, each once, in an order that their content and labels decide.

    Returns:
        The examples, and where each first stands in `earlier` followed by `later`.
    """
    joined = later
    if earlier is not None:
        joined = Examples._make(map(np.concatenate, zip(earlier, later, strict=True)))
    # Class numbers depend on the order of lessons, and names do not.
    labels = text_hashes(classes)[joined.groups] if classes else joined.codes.view(np.uint64)
    keys = mix(mix(joined.hashes) + labels)
    _, first, which = np.unique(keys, return_index=True, return_inverse=True)
    return joined.take(first)._replace(copies=np.bincount(which, joined.copies)), first


def evenly(groups: np.ndarray, size: int, most: int | None = None) -> tuple[np.ndarray, int]:
    """The positions of at most `size` items: in each of the (K,) `groups`, the first so many.

    Returns:
        The positions in order, and that quota, which `most` bounds. Room that a small class
        leaves goes to the others.
    """
    order = np.argsort(groups, kind="stable")
    ranks = np.empty(len(groups), int)
    ranks[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    quota = size if len(groups) <= size else int(np.partition(ranks, size)[size])
    quota = quota if most is None else min(quota, most)
    return np.flatnonzero(ranks < quota), quota
