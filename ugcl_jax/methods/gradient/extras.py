"""Where a state's `extras` keep the hooks' states, and the task that each stored item came from."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ugcl_jax.errors import InputError
from ugcl_jax.graphs.collection import Items
from ugcl_jax.graphs.units import UNITS
from ugcl_jax.models.checks import described


def extras_at(extras: Any, place: Sequence[int]) -> Any:
    """Those of the strategy at a `place` in a chain."""
    for at in place:
        chained = extras.get("chain", ())
        extras = chained[at] if at < len(chained) else {}
    return extras


def with_extras(extras: Any, place: Sequence[int], values: dict[str, Any]) -> Any:
    """`extras` with `values` among those of the strategy at `place`."""
    if not values:
        return extras
    if not isinstance(extras, dict):
        raise InputError(
            "beside hooks with a state, consolidate should give a dict, but gave "
            + described(extras)
        )
    if not place:
        return extras | values
    chained = list(extras.get("chain", ()))
    chained += [{}] * (place[0] + 1 - len(chained))
    chained[place[0]] = with_extras(chained[place[0]], place[1:], values)
    return extras | {"chain": chained}


def found(extras: Any, key: str) -> Any:
    """The first value of a key, in a strategy's extras or in those that it chains; or None."""
    if not isinstance(extras, dict) or key in extras:
        return extras[key] if isinstance(extras, dict) else None
    values = (found(own, key) for own in extras.get("chain", ()))
    return next((value for value in values if value is not None), None)


def origins_of(memory: Items, extras: Any, tasks: int) -> dict[str, np.ndarray]:
    """The (K,) `hashes` of stored items, and their (K,) `origins`: task numbers from 0.

    An item that the same keys of `extras` do not list is of the task under way, number `tasks`.
    """
    earlier = [found(extras, key) for key in ("hashes", "origins")]
    known = {} if earlier[0] is None else dict(zip(*earlier, strict=True))
    # Saved models hold hashes that leave out edge data.
    hashes = UNITS[memory.scenario].hashes(memory.without_edge_data())
    return {"hashes": hashes, "origins": np.array([known.get(h, tasks) for h in hashes])}


def resized(tree: Any, like: Any) -> Any:
    """Host arrays in the shapes of `like`: those of `tree`, cut or continued by those of `like`."""

    def one(old: Any, new: Any) -> np.ndarray:
        old = np.asarray(old)
        if old.shape == new.shape:
            return old
        shared, values = tuple(map(slice, np.minimum(old.shape, new.shape))), np.array(new)
        values[shared] = old[shared]
        return values

    return jax.tree.map(one, tree, like)
