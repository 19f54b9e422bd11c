"""Edge features: one-hot kinds, their limits, and leaving out those that cannot be used."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from ugcl_jax.data.limits import check_limit
from ugcl_jax.data.options import ReadOptions
from ugcl_jax.errors import InputError, notify


def one_hot_kinds(kinds: np.ndarray, width: int) -> np.ndarray:
    """(E, width) float32 from (E,) kinds that count from 1. A kind over `width` gives zeros."""
    return (kinds[:, None] == np.arange(1, width + 1)).astype(np.float32)


def check_edge_limits(count: int, width: int, name: str, options: ReadOptions) -> None:
    """Refuse `count` edges of `width` features if they are too large once they run both ways."""
    where = f"the edge features of {name}"
    check_limit("features", width, where, options)
    check_limit("bytes", 2 * 4 * count * width, where, options)


@contextmanager
def left_out_if_faulty() -> Iterator[None]:
    """Turn an `InputError` about edge features into a warning, and skip the rest of the block.

    Most methods do not read edge features, so a fault in them must not cost the whole dataset.
    """
    try:
        yield
    except InputError as error:
        notify(f"edge features are left out: {error}")
