"""Derivatives of the reservoir's fixed point, by the implicit function theorem.

At h = f(h, theta), dh = (I - df/dh)^-1 (df/dtheta) dtheta. That system is solved by iteration too,
so reverse mode stores no step of either loop.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from ugcl_jax.graphs.sparse import SparseMatrix, multiply


@partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def differentiable(
    tolerance: float,
    max_steps: int,
    graphs: int,
    states: jax.Array,
    owners: jax.Array,
    recurrent: jax.Array,
    drive: jax.Array,
    links: SparseMatrix,
) -> jax.Array:
    """`states` as they are, with the derivatives of the fixed point of tanh(drive + links h W).

    Args:
        tolerance: a graph's derivative is done when it changes by less than this share.
        max_steps: the cap on that iteration.
        graphs: G.
        states: (N, H) the fixed point.
        owners: (N,) each node's graph.
        recurrent: (H, H) W.
        drive: (N, H).
        links: (N, N), without an ordering, so that forward mode passes through it.
    """
    return states


@differentiable.defjvp
def _tangent(
    tolerance: float, max_steps: int, graphs: int, primals: Any, tangents: Any
) -> tuple[jax.Array, jax.Array]:
    states = differentiable(tolerance, max_steps, graphs, *primals)
    _, owners, recurrent, _, links = primals
    slopes = 1 - states**2

    def activation(recurrent: jax.Array, drive: jax.Array, links: SparseMatrix) -> jax.Array:
        return drive + multiply(links, states) @ recurrent

    def residual(change: jax.Array) -> jax.Array:
        return change - slopes * (multiply(links, change) @ recurrent)

    solve = partial(_neumann_series, tolerance, max_steps, graphs, owners)
    with jax.default_matmul_precision("float32"):
        direct = slopes * jax.jvp(activation, primals[2:], tangents[2:])[1]
        return states, jax.lax.custom_linear_solve(residual, direct, solve, solve)


def _neumann_series(
    tolerance: float,
    max_steps: int,
    graphs: int,
    owners: jax.Array,
    operator: Callable[[jax.Array], jax.Array],
    target: jax.Array,
) -> jax.Array:
    """The x with `operator(x) = target`, for an operator I - J: the sum of J^k target.

    Where the terms grow, the fixed point is unstable and has no use as a function, so that graph
    gets zeros. Padding whose self-loops pile up on one node is such a graph.
    """

    def sizes(values: jax.Array) -> jax.Array:
        by_node = jnp.abs(values).max(axis=1)
        return jnp.maximum(jax.ops.segment_max(by_node, owners, graphs, indices_are_sorted=True), 0)

    first = sizes(target)

    def moving(term: jax.Array) -> jax.Array:
        return (sizes(term) > tolerance * first) & (sizes(term) * 1e-6 < first)

    def advance(carry: Any) -> Any:
        total, term, step = carry
        goes_on = moving(term)[owners, None]
        term = jnp.where(goes_on, term - operator(term), term)
        return jnp.where(goes_on, total + term, total), term, step + 1

    start = target, target, 0
    total, term, _ = jax.lax.while_loop(
        lambda carry: moving(carry[1]).any() & (carry[2] < max_steps), advance, start
    )
    return jnp.where((sizes(term) > first)[owners, None], 0, total)
