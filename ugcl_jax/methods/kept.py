"""What a state holds of single items, besides their hashes."""

from ugcl_jax.methods.contract import State


def kept_counts(state: State) -> dict[str, int]:
    """How many items' `vectors` (or fingerprints) a built-in exact learner keeps, or `labels`."""
    vectors = state.extras.get("pool") or state.extras.get("sample") or {"hashes": ()}
    return {
        "vectors": len(vectors["hashes"]),
        "labels": len(state.extras.get("roll", {}).get("keys", ())),
    }
