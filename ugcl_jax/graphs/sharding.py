"""Places arrays on devices. With several, a function of one batch runs on a shard for each."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ugcl_jax.errors import InputError
from ugcl_jax.graphs.padded import Batch
from ugcl_jax.graphs.sparse import SparseMatrix

AXIS = "shards"
RESIDENT_BYTES = 2**20
"""Arrays of at least this size are worth keeping on the device."""

_IS_LOCAL = ContextVar("is_local", default=False)


@contextmanager
def local_devices_only() -> Iterator[None]:
    """Inside it, `mesh_of` leaves out the devices of other processes, which have other data."""
    before = _IS_LOCAL.set(True)
    try:
        yield
    finally:
        _IS_LOCAL.reset(before)


def mesh_of(count: int | None = None) -> Mesh | None:
    """A mesh of the first `count` devices, by default all; None for a single one."""
    devices = jax.local_devices() if _IS_LOCAL.get() else jax.devices()
    if count is not None and count > len(devices):
        raise InputError(
            f"devices is {count}, but JAX has {len(devices)}; lower it or leave it out"
        )
    devices = devices[:count]
    return Mesh(np.array(devices), (AXIS,)) if len(devices) > 1 else None


def shard_count(mesh: Mesh | None) -> int:
    """How many batches a step has. Without a mesh, all runs on JAX's default device."""
    return 1 if mesh is None else mesh.size


def place(tree: Any, mesh: Mesh | None, axis: int | None = None) -> Any:
    """Copy host arrays to the devices: split along `axis`, or else whole to each.

    In a cluster, every process passes the same arrays.
    """
    if mesh is None:
        return jax.device_put(tree)
    spec = PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, AXIS)
    sharding = NamedSharding(mesh, spec)

    def put(leaf: Any) -> jax.Array:
        array = np.asarray(leaf)
        return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])

    return jax.tree.map(put, tree)


def keep_on_device(params: Any) -> Any:
    """`params` with their large arrays on the device, so that no small request copies them."""
    return jax.tree.map(
        lambda leaf: place(leaf, None) if leaf.nbytes >= RESIDENT_BYTES else leaf, params
    )


def map_shards(
    function: Callable[[Any, Any], Any], mesh: Mesh | None, shared: Any, shards: Any
) -> Any:
    """`function(shared, shard)` for each shard, on its own device. Jittable, and differentiable.

    Args:
        function: returns a pytree of arrays that have at least one axis.
        mesh: has one axis, named `AXIS`.
        shared: what every device needs whole, such as parameters.
        shards: a pytree whose first axis counts the devices.

    Returns:
        The results, concatenated along their first axes.
    """

    def on_one(shared: Any, shard: Any) -> Any:
        return function(shared, jax.tree.map(lambda part: part[0], shard))

    if mesh is None:
        return on_one(shared, shards)
    split = PartitionSpec(AXIS)
    # The CSR kernel has no rule for the check of varying axes.
    return jax.shard_map(
        on_one, mesh=mesh, in_specs=(PartitionSpec(), split), out_specs=split, check_vma=False
    )(shared, shards)


def replicate(tree: Any, mesh: Mesh | None) -> Any:
    """Inside `jit`, have every device hold all of `tree`, so that every process can read it."""
    if mesh is None:
        return tree
    return jax.lax.with_sharding_constraint(tree, NamedSharding(mesh, PartitionSpec()))


def join_shards(shards: Batch, item_rows: Callable[[int, int], int]) -> Batch:
    """One batch whose rows match the results of `map_shards`, so losses need not know of devices.

    Each shard's padding stays where it was, and the masks tell it from the rest.
    `item_rows(graph_slots, node_slots)` gives the number of rows that a shard's items index.
    """
    count, graph_slots = shards.graph_mask.shape
    if count == 1:
        return jax.tree.map(lambda part: part[0], shards)
    nodes = shards.graph.nodes
    node_slots = nodes.shape[-2]

    def shifted(indices: jax.Array, slots: int) -> jax.Array:
        return indices + jnp.arange(count)[:, None] * slots

    if isinstance(nodes, SparseMatrix):
        shape = count * node_slots, nodes.shape[1]
        nodes = SparseMatrix(shifted(nodes.rows, node_slots), nodes.columns, nodes.values, shape)
    graph = shards.graph._replace(
        nodes=nodes,
        senders=shifted(shards.graph.senders, node_slots),
        receivers=shifted(shards.graph.receivers, node_slots),
    )
    items = shifted(shards.items, item_rows(graph_slots, node_slots))
    batch = Batch(graph, shards.graph_mask, items, shards.labels)
    return jax.tree.map(lambda part: jax.lax.collapse(part, 0, 2), batch)
