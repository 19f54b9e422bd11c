"""The one sparse product, with a tuned path for each backend."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.sparse import BCSR


class Ordering(NamedTuple):
    """What the CPU's CSR kernel needs to know of a matrix whose entries are sorted by row.

    Attributes:
        row_starts: (R + 1,) where each row's entries begin. Padding entries lie past the end.
        by_column: (E,) the entries in column order, for the gradient; None if none is needed.
        column_starts: (C + 1,) where each column begins in that order.
    """

    row_starts: Any
    by_column: Any = None
    column_starts: Any = None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SparseMatrix:
    """An (R, C) matrix of E entries. Without an ordering, they may come in any order."""

    rows: Any
    columns: Any
    values: Any
    shape: tuple[int, int] = field(metadata={"static": True})
    ordering: Ordering | None = None


def multiply(matrix: SparseMatrix, dense: jax.Array) -> jax.Array:
    """`matrix @ dense`: (R, C) by (C, H) gives (R, H). Jittable.

    With an ordering, a CPU uses its CSR kernel, in reverse mode too. Other backends, and
    matrices without an ordering, use segment sums, which also serve `vmap` and forward mode.
    """
    matrix, dense = jax.tree.map(jnp.asarray, (matrix, dense))
    if matrix.ordering is None:
        return _segment_product(matrix, dense)
    return _planned_product(matrix, dense)


def _segment_product(matrix: SparseMatrix, dense: jax.Array) -> jax.Array:
    messages = matrix.values[:, None] * dense[matrix.columns]
    is_sorted = matrix.ordering is not None
    return jax.ops.segment_sum(messages, matrix.rows, matrix.shape[0], indices_are_sorted=is_sorted)


def _csr_product(matrix: SparseMatrix, dense: jax.Array) -> jax.Array:
    assert matrix.ordering is not None
    parts = matrix.values.astype(dense.dtype), matrix.columns, matrix.ordering.row_starts
    return BCSR(parts, shape=matrix.shape) @ dense


@jax.custom_vjp
def _planned_product(matrix: SparseMatrix, dense: jax.Array) -> jax.Array:
    return jax.lax.platform_dependent(matrix, dense, cpu=_csr_product, default=_segment_product)


def _forward(matrix: SparseMatrix, dense: jax.Array) -> tuple[jax.Array, Any]:
    return _planned_product(matrix, dense), (matrix, dense)


def _backward(saved: Any, cotangent: jax.Array) -> tuple[SparseMatrix, jax.Array]:
    # The kernel's own gradient falls back on gather and scatter; a second product does not.
    matrix, dense = saved
    by_values = (cotangent[matrix.rows] * dense[matrix.columns]).sum(axis=1)
    by_matrix = SparseMatrix(None, None, by_values, matrix.shape, None)
    return by_matrix, multiply(_transposed(matrix), cotangent)


_planned_product.defvjp(_forward, _backward)


def _transposed(matrix: SparseMatrix) -> SparseMatrix:
    shape = matrix.shape[1], matrix.shape[0]
    if matrix.ordering is None or matrix.ordering.by_column is None:
        return SparseMatrix(matrix.columns, matrix.rows, matrix.values, shape)
    rows, columns, values = (
        part.at[matrix.ordering.by_column].get(
            mode="promise_in_bounds", wrap_negative_indices=False
        )
        for part in (matrix.columns, matrix.rows, matrix.values)
    )
    return SparseMatrix(rows, columns, values, shape, Ordering(matrix.ordering.column_starts))
