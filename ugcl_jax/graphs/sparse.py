"""The one sparse product, with a tuned path for each backend."""

from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.sparse import BCSR

from ugcl_jax.graphs.arrays import at

MOST_MESSAGES = 2**26
"""The most cells of edges by width that are made at once. More are made a chunk at a time."""

CACHED_MESSAGES = 2**15
"""So many stay in a CPU's cache between being made and being added up."""

WIDEST_TABLES = {"cpu": 4, "default": 12}
"""Up to so many entries in a row, a gather for each beats the backend's general product."""


@jax.tree_util.register_static
class Widest(int):
    """The most entries in any row or column of a matrix; 0 if that is not known."""


class Ordering(NamedTuple):
    """What the quick products need to know of a matrix whose entries are sorted by row.

    Attributes:
        row_starts: (R + 1,) where each row's entries begin. Padding entries lie past the end.
        by_column: (E,) the entries in column order, for the gradient; None if none is needed.
        column_starts: (C + 1,) where each column begins in that order.
        widest: the most entries in any row or column, or 0 if unknown. Static.
    """

    row_starts: Any
    by_column: Any = None
    column_starts: Any = None
    widest: Widest = Widest(0)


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
        return jnp.zeros(self.shape, self.values.dtype).at[self.rows, self.columns].add(self.values)


def multiply(matrix: SparseMatrix, dense: jax.Array) -> jax.Array:
    """`matrix @ dense`: (R, C) by (C, H) gives (R, H). Jittable.

    With an ordering, short rows are gathered, and for longer ones a CPU uses its CSR kernel, in
    reverse mode too. All else takes segment sums. Only without an ordering is there a forward mode.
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

    def add_chunk(sums: jax.Array, entries: Any) -> tuple[jax.Array, None]:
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
    return jax.lax.scan(jax.checkpoint(add_chunk), zeros, chunks)[0]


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


def _cached_scatter(count: jax.Array, matrix: SparseMatrix, dense: jax.Array) -> jax.Array:
    """`_segment_product` of the first `count` entries, as many at a time as a cache holds."""
    size = min(max(CACHED_MESSAGES // max(dense.shape[1], 1), 1), len(matrix.rows))

    def add(chunk: jax.Array, sums: jax.Array) -> jax.Array:
        # The last chunk starts early rather than run past the end, and skips what it has seen.
        start = jnp.minimum(chunk * size, len(matrix.rows) - size)
        parts = matrix.rows, matrix.columns, matrix.values
        rows, columns, values = (jax.lax.dynamic_slice_in_dim(part, start, size) for part in parts)
        values = jnp.where(start + jnp.arange(size) >= chunk * size, values, 0)
        messages = values[:, None].astype(dense.dtype) * at(dense, columns)
        return sums.at[rows].add(messages, mode="drop", wrap_negative_indices=False)

    zeros = jnp.zeros((matrix.shape[0], dense.shape[1]), dense.dtype)
    return jax.lax.fori_loop(0, -(-count // size), add, zeros)


def _table_product(matrix: SparseMatrix, dense: jax.Array) -> jax.Array:
    """Each row's k-th entry, for one k after another: one fused kernel, and no scatter."""
    assert matrix.ordering is not None
    starts = matrix.ordering.row_starts

    def term(entries: jax.Array) -> jax.Array:
        values = jnp.where(entries < starts[1:], at(matrix.values, entries), 0)
        return values[:, None].astype(dense.dtype) * at(dense, at(matrix.columns, entries))

    return reduce(jnp.add, (term(starts[:-1] + k) for k in range(matrix.ordering.widest)))


# The kernel has no batched form, and a call for each run beats the scatter that would replace it.
@jax.custom_batching.sequential_vmap
def _csr_product(matrix: SparseMatrix, dense: jax.Array) -> jax.Array:
    assert matrix.ordering is not None
    parts = matrix.values.astype(dense.dtype), matrix.columns, matrix.ordering.row_starts
    return BCSR(parts, shape=matrix.shape) @ dense


# Under `jit`, the layers of a network share one trace.
@partial(jax.custom_vjp, nondiff_argnums=(0,))
@partial(jax.jit, static_argnums=0)
def _planned_product(transpose: bool, matrix: SparseMatrix, dense: jax.Array) -> jax.Array:
    assert matrix.ordering is not None
    count, matrix = matrix.ordering.row_starts[-1], _transposed(matrix) if transpose else matrix
    if matrix.ordering is None:
        scatter = partial(_cached_scatter, count)
        return jax.lax.platform_dependent(matrix, dense, cpu=scatter, default=_segment_product)
    products = {"cpu": _csr_product, "default": _segment_product}
    products |= {
        k: _table_product for k, most in WIDEST_TABLES.items() if 0 < matrix.ordering.widest <= most
    }
    return jax.lax.platform_dependent(matrix, dense, **products)


def _product_forward(transpose: bool, *operands: Any) -> tuple[jax.Array, Any]:
    return _planned_product(transpose, *operands), operands


def _product_backward(transpose: bool, saved: Any, cotangent: jax.Array) -> tuple[Any, ...]:
    # The kernel's own gradient falls back on gather and scatter; a second product does not.
    matrix, dense = saved
    sides = (dense, cotangent) if transpose else (cotangent, dense)
    by_matrix = SparseMatrix(None, None, _planned_dots(matrix, *sides), matrix.shape, None)
    return by_matrix, _planned_product(not transpose, matrix, cotangent)


@jax.jit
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
    ordering = Ordering(matrix.ordering.column_starts, widest=matrix.ordering.widest)
    return SparseMatrix(rows, columns, values, shape, ordering)
