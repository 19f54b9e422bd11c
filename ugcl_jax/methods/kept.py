"""What a state holds of single items, besides their hashes."""

from ugcl_jax.methods.contract import State

_PLACES = {"vectors": ("examples", "sample"), "labels": ("taught",)}


def kept_counts(state: State) -> dict[str, int]:
    """How many items' `vectors` (or fingerprints) a built-in exact learner keeps, or `labels`."""
    return {
        kind: sum(len(state.extras[key]["hashes"]) for key in keys if key in state.extras)
        for kind, keys in _PLACES.items()
    }
