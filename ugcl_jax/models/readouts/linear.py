"""LDA and ridge regression from moments, as pure functions.

Each solves with S + shrinkage * m * I, where S is a scatter matrix and m its mean eigenvalue, so
the shrinkage does not depend on the features' scale. Like the moments, they run in float64 on
NumPy arrays, and are jittable and differentiable on JAX's. In float32, a shrinkage below about
1e-6 lets rounding decide wherever S is nearly singular.
"""

from typing import Any

import jax
import numpy as np

from ugcl_jax.errors import InputError
from ugcl_jax.graphs.arrays import array_module
from ugcl_jax.models.readouts.moments import Moments


def lda(moments: Moments, shrinkage: Any) -> tuple[Any, Any]:
    """Linear discriminant analysis without priors. Jittable.

    With P the shrunk inverse of the covariance within classes, and x and mu_c measured from the
    mean of all vectors, class c scores x' P mu_c - mu_c' P mu_c / 2.

    >>> from ugcl_jax import moments_of
    >>> x = np.array([[0.0], [2.0], [10.0], [12.0]])
    >>> kernel, bias = lda(moments_of(x, np.array([0, 0, 1, 1]), 2), 0.1)
    >>> (np.array([[5.0], [7.0]]) @ kernel + bias).argmax(axis=1)
    array([0, 1])

    Returns:
        A (D, C) kernel and a (C,) bias, with scores `x @ kernel + bias`. A class without
        vectors scores -inf.
    """
    xp, seen = array_module(moments, shrinkage), moments.counts > 0
    means = xp.where(seen[:, None], moments.centred_means, 0)
    spread = xp.square(means - means.sum(axis=0) / xp.maximum(seen.sum(), 1)).mean(axis=1)
    fallback = xp.where(seen, spread, 0).sum() / xp.maximum(seen.sum(), 1)
    with jax.default_matmul_precision("float32"):
        kernel = moments.counts.sum() * _solve(moments.scatter, means.T, shrinkage, fallback)
        bias = -(kernel.T * means).sum(axis=1) / 2 - moments.centre @ kernel
    return kernel, xp.where(seen, bias, -np.inf)


def ridge(moments: Moments, shrinkage: Any, targets: int = 0) -> tuple[Any, Any]:
    """Ridge regression with an unpenalised bias. Jittable.

    Args:
        moments: of the inputs, followed by any numeric targets.
        shrinkage: times the mean eigenvalue of the inputs' total scatter, the penalty.
        targets: how many of the last columns to predict from the others; static. With 0, the
            targets are the classes, one-hot.

    Returns:
        A (D, C) kernel and a (C,) bias, with outputs `x @ kernel + bias`.
    """
    width = len(moments.origin) - targets
    if not 0 < width <= len(moments.origin):
        raise InputError(f"targets is {targets}, but the moments have {width + targets} columns")
    xp, centre = array_module(moments, shrinkage), moments.centre
    with jax.default_matmul_precision("float32"):
        cross = moments.centred_means.T * moments.counts
        scatter = moments.scatter + cross @ moments.centred_means
        mean = moments.counts / xp.maximum(moments.counts.sum(), 1)
        if targets:
            cross, mean = scatter[:width, width:], centre[width:]
        kernel = _solve(scatter[:width, :width], cross, shrinkage, 0.0)
        return kernel, mean - centre[:width] @ kernel


def _solve(scatter: Any, right: Any, shrinkage: Any, fallback: Any) -> Any:
    """Where each class is a single point the scatter is zero, and `fallback` stands in for m."""
    is_known = not isinstance(shrinkage, jax.core.Tracer)
    if isinstance(shrinkage, str) or (is_known and not shrinkage >= 0):
        raise InputError(f"shrinkage is {shrinkage!r}, but should be a number of at least 0")
    xp = array_module(scatter, shrinkage)
    size = xp.trace(scatter) / len(scatter)
    size = xp.where(size > 1e-12 * fallback, size, xp.where(fallback > 0, fallback, 1))
    penalty = xp.asarray(shrinkage * size, scatter.dtype)
    # LU, since rounding can leave the matrix just short of what Cholesky needs.
    return xp.linalg.solve(scatter + penalty * xp.eye(len(scatter), dtype=scatter.dtype), right)
