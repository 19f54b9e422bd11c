"""A numeric label far outside the others counts as just outside them.

A target's tally holds the `range` of its labels. That widens, so what such a label was counted as
is noted under `bounded`, and the same amount can be taken out again.
"""

from typing import Any

import numpy as np

from ugcl_jax.errors import listing, notify
from ugcl_jax.graphs.hashing import mix
from ugcl_jax.models.ranges import clipped, outlying, united, widened, without_strays


def bounded(
    tally: dict[str, Any], name: str, hashes: np.ndarray, numbers: np.ndarray
) -> np.ndarray:
    """What the (K,) `numbers` of the items with these `hashes` count as. Updates `tally`."""
    ranges = tally["range"] = widened(tally.get("range"), numbers[:, None])
    is_far = outlying(ranges, numbers[:, None])[:, 0]
    codes = np.where(is_far, clipped(ranges, numbers[:, None])[:, 0], numbers)
    if is_far.any():
        values = listing(f"{number:g}" for number in numbers[is_far])
        notify(
            f"the target {f'{name!r} of ' * bool(name)}{values} lies far outside the others "
            f"({ranges['low'][0]:g} to {ranges['high'][0]:g}), and counts as just outside them; "
            "correct it, or teach the target's logarithm"
        )
        noted = {"keys": _keys(hashes, numbers)[is_far], "codes": codes[is_far]}
        tally["bounded"] = _joined(tally, {"bounded": noted})
    return codes


def released(
    tally: dict[str, Any], name: str, hashes: np.ndarray, numbers: np.ndarray
) -> np.ndarray:
    """What `bounded` gave for them. They leave `tally`."""
    tally["range"] = without_strays(tally["range"], numbers[:, None])
    noted, keys, codes = _joined(tally), _keys(hashes, numbers), numbers.copy()
    for row in np.flatnonzero(np.isin(keys, noted["keys"])):
        for place in np.flatnonzero(noted["keys"] == keys[row])[:1]:
            codes[row] = noted["codes"][place]
            noted = {key: np.delete(column, place) for key, column in noted.items()}
    tally["bounded"] = noted
    return codes


def merged(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    """These entries of the tally of the labels of both."""
    return {"range": united(first["range"], second["range"]), "bounded": _joined(first, second)}


def _keys(hashes: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    return mix(hashes) + numbers.view(np.uint64)


def _joined(*tallies: dict[str, Any]) -> dict[str, np.ndarray]:
    none = {"keys": np.zeros(0, np.uint64), "codes": np.zeros(0)}
    return {key: np.concatenate([t.get("bounded", none)[key] for t in tallies]) for key in none}
