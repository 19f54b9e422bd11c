"""The one sparse product, with a tuned path for each backend."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.sparse import BCSR

MOST_MESSAGES = 2**26
"""The most cells of edges by width that are made at once. More are made a chunk at a time."""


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

    def dense(self) -> jax.Array:
        return jnp.zeros(self.shape).at[self.rows, self.columns].add(self.values)


def multiply(matrix: SparseMatrix, dense: jax.Array) -> jax.Array:
    """`matrix @ dense`: (R, C) by (C, H) gives (R, H). Jittable.

    With an ordering, a CPU uses its CSR kernel, in reverse mode too. Other backends, and
    matrices without an ordering, use segment sums, which also serve `vmap` and forward mode.
    """
    matrix, dense = jax.tree.map(jnp.asarray, (matrix, dense))
    if matrix.ordering is None:
        return _segment_product(matrix, dense)
    return _planned_product(False, matrix, dense)


def entry_dots(matrix: SparseMatrix, left: jax.Array, right: jax.Array) -> jax.Array:
    """(E,) left[r] . right[c] at each entry (r, c), for (R, H) and (C, H) factors. Jittable.

    With an ordering, the gradient is two sparse products, and leaves out the padding entries.
    """
    return (_dots if matrix.ordering is None else _planned_dots)(matrix, left, right)


def _segment_product(matrix: SparseMatrix, dense: jax.Array) -> jax.Array:
    is_sorted = matrix.ordering is not None

    def added(sums: jax.Array, entries: Any) -> tuple[jax.Array, None]:
        rows, columns, values = entries
        messages = values[:, None] * dense[columns]
        return sums.at[rows].add(messages, indices_are_sorted=is_sorted, mode="drop"), None

    if (chunks := _in_chunks(matrix, dense.shape[1])) is None:
        messages = matrix.values[:, None] * dense[matrix.columns]
        return jax.ops.segment_sum(
            messages, matrix.rows, matrix.shape[0], indices_are_sorted=is_sorted
        )
    zeros = jnp.zeros((matrix.shape[0], dense.shape[1]), jnp.result_type(matrix.values, dense))
    # Without the checkpoint, reverse mode would store every chunk's messages.
    return jax.lax.scan(jax.checkpoint(added), zeros, chunks)[0]


def _in_chunks(matrix: SparseMatrix, width: int) -> tuple[jax.Array, ...] | None:
    """The rows, columns and values, stacked in equal chunks; None if one chunk holds them all.

    The entries that fill the last chunk lie in a row past the end.
    """
    size = len(matrix.rows)
    count = -(-size // max(MOST_MESSAGES // max(width, 1), 1))
    if count <= 1:
        return None
    parts = (matrix.rows, matrix.shape[0]), (matrix.columns, 0), (matrix.values, 0)
    return tuple(
        jnp.pad(part, (0, -size % count), constant_values=spare).reshape(count, -1)
        for part, spare in parts
    )


def _csr_product(matrix: SparseMatrix, dense: jax.Array) -> jax.Array:
    assert matrix.ordering is not None
    parts = matrix.values.astype(dense.dtype), matrix.columns, matrix.ordering.row_starts
    return BCSR(parts, shape=matrix.shape) @ dense


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _planned_product(transpose: bool, matrix: SparseMatrix, dense: jax.Array) -> jax.Array:
    matrix = _transposed(matrix) if transpose else matrix
    if matrix.ordering is None:
        return _segment_product(matrix, dense)
    return jax.lax.platform_dependent(matrix, dense, cpu=_csr_product, default=_segment_product)


def _product_forward(transpose: bool, *operands: Any) -> tuple[jax.Array, Any]:
    return _planned_product(transpose, *operands), operands


def _product_backward(transpose: bool, saved: Any, cotangent: jax.Array) -> tuple[Any, ...]:
    # The kernel's own gradient falls back on gather and scatter; a second product does not.
    matrix, dense = saved
    sides = (dense, cotangent) if transpose else (cotangent, dense)
    by_matrix = SparseMatrix(None, None, _planned_dots(matrix, *sides), matrix.shape, None)
    return by_matrix, _planned_product(not transpose, matrix, cotangent)


def _dots(matrix: SparseMatrix, left: jax.Array, right: jax.Array) -> jax.Array:
    def dots(entries: Any) -> jax.Array:
        return (left[entries[0]] * right[entries[1]]).sum(axis=1)

    if (chunks := _in_chunks(matrix, left.shape[1])) is None:
        return dots((matrix.rows, matrix.columns))
    left, right = jnp.asarray(left), jnp.asarray(right)
    return jax.lax.map(jax.checkpoint(dots), chunks[:2]).ravel()[: len(matrix.rows)]


def _dots_backward(saved: Any, cotangent: jax.Array) -> tuple[Any, ...]:
    matrix, left, right = saved
    matrix = replace(matrix, values=cotangent)
    return None, _planned_product(False, matrix, right), _planned_product(True, matrix, left)


_planned_product.defvjp(_product_forward, _product_backward)
_planned_dots = jax.custom_vjp(_dots)
_planned_dots.defvjp(lambda *operands: (_planned_dots(*operands), operands), _dots_backward)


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
