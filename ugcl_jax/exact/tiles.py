"""Runs the same functions inside a user's `jit` and from the host, where sizes keep changing.

Inside `jit`, a table is one tile, and a program is part of the caller's. The host cuts tables into
tiles of one size, so that each program is compiled once, whatever the number of items. It also
sees concrete values, and skips the branches that they rule out.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import cache, wraps
from typing import Any

import jax
import numpy as np
import scipy.linalg  # noqa: F401 - loads the LAPACK that XLA calls, so that it can be limited
from scipy import sparse
from threadpoolctl import ThreadpoolController

from ugcl_jax.graphs.arrays import array_module, pad_to
from ugcl_jax.graphs.batching import sparse_entries
from ugcl_jax.runtime import core_count, quick_jit, thread_map

TILE, FEWEST, FEW, MANY = 512, 8, 64, 4096
"""Rows in a tile: the usual, two sizes for small requests, and the size for accumulating sums."""

CORES_PER_THREAD = 4
"""A solve gets one BLAS thread for this many of its cores. More would only spin."""


def is_tracing(*trees: Any) -> bool:
    """Whether `trees` are being transformed, or a `jit` around the caller is being traced."""
    leaves = jax.tree.leaves(trees)
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)
    return is_traced or isinstance(jax.device_put(_on_device()), jax.core.Tracer)


def to_same_arrays(*trees: Any) -> Any:
    """Convert all arrays to JAX's if any is traced, and else to NumPy's."""
    return jax.tree.map(jax.numpy.asarray, trees) if is_tracing(trees) else to_host(trees)


def to_host(tree: Any) -> Any:
    """Copy the device's arrays in `tree` to NumPy. Traced arrays stay as they are."""

    def fetch(leaf: Any) -> Any:
        is_held = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
        return np.asarray(leaf) if is_held else leaf

    return jax.tree.map(fetch, tree)


def maybe(condition: Any) -> bool:
    """True if a scalar `condition` holds or is traced, so that its branch may be needed."""
    return isinstance(condition, jax.core.Tracer) or bool(condition)


def select(condition: Any, tree: Any, other: Any) -> Any:
    """Return `tree` if a scalar `condition` holds, and else `other`. It may be traced."""
    if isinstance(condition, jax.core.Tracer):
        return jax.tree.map(lambda *pair: jax.numpy.where(condition, *pair), tree, other)
    return tree if condition else other


def while_loop(goes_on: Callable[[Any], Any], step: Callable[[Any], Any], carry: Any) -> Any:
    """Run `lax.while_loop` under tracing, and a plain loop on the host."""
    if is_tracing(carry):
        return jax.lax.while_loop(goes_on, step, carry)
    while goes_on(carry):
        carry = step(carry)
    return carry


def first_rows(table: Any, count: Any) -> Any:
    """The first `count` rows, or all of them if that number is traced."""
    return table if isinstance(count, jax.core.Tracer) else table[: int(count)]


def program(
    function: Callable[..., Any], fetch: bool = True, optimised: bool = False
) -> Callable[..., Any]:
    """Compile `function`. It returns NumPy arrays, or without `fetch` leaves them on the device.

    Float64 arguments stay float64, whatever JAX's setting is. A TPU leaves those to its CPU.
    """

    @wraps(function)
    def precise(*arguments: Any) -> Any:
        with jax.default_matmul_precision("float32"):
            return function(*arguments)

    compiled = quick_jit(precise, optimised)

    @wraps(function)
    def call(*arguments: Any) -> Any:
        if is_tracing(leaves := jax.tree.leaves(arguments)):
            return precise(*jax.device_put(arguments))
        with ExitStack() as scope:
            if any(getattr(leaf, "dtype", None) == np.float64 for leaf in leaves):
                scope.enter_context(jax.enable_x64(True))
                if jax.default_backend() == "tpu":
                    scope.enter_context(jax.default_device(jax.local_devices(backend="cpu")[0]))
            results = compiled(*arguments)
            return to_host(results) if fetch else results

    return call


def algebra(function: Callable[..., Any], fetch: bool = True) -> Callable[..., Any]:
    """Wrap linear algebra that is written for NumPy and JAX alike.

    It is compiled under tracing and on a GPU. A CPU runs it in NumPy: compiled, it would call the
    same LAPACK, but seconds later.
    """
    compiled = program(function, fetch)

    @wraps(function)
    def call(*arguments: Any) -> Any:
        if is_tracing(arguments) or compiles_algebra():
            return compiled(*arguments)
        return function(*to_host(arguments))

    return call


def compiles_algebra() -> bool:
    """Whether `algebra` runs on the device. A TPU has no float64, and leaves it to its CPU."""
    return jax.default_backend() == "gpu"


def tiles(*tables: Any, rows: int = TILE, for_algebra: bool = False) -> Iterator[tuple[Any, ...]]:
    """Yield the same `rows` of each table at a time, padded with zeros. There is at least one tile.

    Tiles `for_algebra` are padded only where that is compiled.
    """
    if is_tracing(tables):
        yield tables
        return
    for start in range(0, max(tables[0].shape[0], 1), rows):
        if for_algebra and not compiles_algebra():
            yield tuple(table[start : start + rows] for table in tables)
        else:
            yield tuple(_tile(table, start, rows) for table in tables)


def tile_for(table: Any) -> int:
    """The size of the tiles in which to predict for the rows of `table`."""
    return next((rows for rows in (FEWEST, FEW) if table.shape[0] <= rows), TILE)


def join_tiles(parts: Iterable[Any], count: int) -> Any:
    """Concatenate tiles, and keep the first `count` rows."""
    parts = to_host(list(parts))
    return (array_module(parts).concatenate(parts) if len(parts) > 1 else parts[0])[:count]


def pad_rows(table: Any, rows: int) -> Any:
    """Pad a dense `table` with zeros to this many `rows`."""
    if isinstance(table, np.ndarray):
        return pad_to(table, rows)
    return jax.numpy.pad(table, [(0, rows - len(table))] + [(0, 0)] * (table.ndim - 1))


def parallel_map(work: Callable[[Any], Any], jobs: Iterable[Any], *read: Any) -> list[Any]:
    """Map `work` over `jobs` in threads, or in turn if any array in `read` is traced.

    That beats one job at a time on many BLAS threads, which a busy machine slows tens of times.
    """
    if is_tracing(read):
        return list(map(work, jobs))
    jobs, blas = list(jobs), _blas()
    workers = max(min(core_count(), len(jobs)), 1)
    allowed = min((library["num_threads"] for library in blas.info()), default=1)
    with blas.limit(limits=min(max(core_count() // workers // CORES_PER_THREAD, 1), allowed)):
        return list(thread_map(work, jobs, workers) if workers > 1 else map(work, jobs))


def _tile(table: Any, start: int, rows: int) -> Any:
    if not sparse.issparse(table):
        return pad_to(np.asarray(table)[start : start + rows], rows)
    part = table[start : start + rows]
    part.resize((rows, table.shape[1]))
    return sparse_entries(part, room=rows * 4 ** int(np.log2(max(part.nnz / rows, 16)) / 2 + 1))


@cache
def _on_device() -> jax.Array:
    with jax.ensure_compile_time_eval():
        return jax.device_put(False)


@cache
def _blas() -> Any:
    return ThreadpoolController().select(user_api="blas")
