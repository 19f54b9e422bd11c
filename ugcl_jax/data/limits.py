"""Limits on input, so that a small wrong file cannot ask for all the memory."""

from typing import Literal, TypeAlias

import numpy as np

from ugcl_jax.data.options import ReadOptions
from ugcl_jax.errors import InputError

Quantity: TypeAlias = Literal["bytes", "nodes", "features", "classes"]


def check_limit(quantity: Quantity, amount: int, where: str, options: ReadOptions) -> None:
    """Refuse `amount` if it is over the option `max_<quantity>`. Call this before allocating."""
    limit = getattr(options, f"max_{quantity}")
    if amount > limit:
        raise InputError(
            f"{where}: {amount:,} {quantity} is over the limit of {limit:,}; "
            f"if that is intended, raise data.max_{quantity}"
        )


def check_nodes(held: int, read: int, where: str, options: ReadOptions) -> None:
    """Refuse a source, of which `read` nodes are read so far and `held` are in memory.

    The default limit guards memory, and so lets a file of any length pass in chunks.
    """
    is_default = options.max_nodes == ReadOptions.model_fields["max_nodes"].default
    check_limit("nodes", held if is_default else read, where, options)


def check_classes(labels: np.ndarray, where: str, options: ReadOptions) -> None:
    """Refuse labels that look like measurements.

    Readers do not call this, since only the caller knows whether labels are classes or targets.
    """
    try:
        check_limit("classes", len(set(labels) - {""}), f"the labels of {where}", options)
    except InputError as error:
        raise InputError(f"{error}; for measurements, use --regression") from None
