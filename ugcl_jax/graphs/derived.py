"""Remembers what was worked out from a model's arrays, so that no small request repeats it."""

import weakref
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

import numpy as np

Result = TypeVar("Result")


def while_alive(function: Callable[..., Result]) -> Callable[..., Result]:
    """Caches `function` by the identity of its NumPy arguments, until one of them is freed.

    They must never change in place, and the result must not refer to them. Any other argument
    counts by its value.
    """
    results: dict[Any, Result] = {}

    @wraps(function)
    def cached(*arguments: Any) -> Result:
        key = tuple(id(each) if isinstance(each, np.ndarray) else each for each in arguments)
        if key not in results:
            results[key] = function(*arguments)
            for array in (each for each in arguments if isinstance(each, np.ndarray)):
                weakref.finalize(array, results.pop, key, None)
        return results[key]

    return cached
