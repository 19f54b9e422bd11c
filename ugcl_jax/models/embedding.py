"""Runs an encoder over host graphs, without doing any work twice."""

import hashlib
from collections import OrderedDict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import chain, groupby, islice
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from ugcl_jax.graphs.batching import BATCH_NODES, batches, fill, is_one_large_graph
from ugcl_jax.graphs.collection import Events, GraphSet, Items
from ugcl_jax.graphs.flat import Packed
from ugcl_jax.graphs.hashing import graph_hashes, quotient, shape_hashes
from ugcl_jax.graphs.indexing import take_rows
from ugcl_jax.graphs.sharding import map_shards, place, replicate, shard_count
from ugcl_jax.graphs.structure import radius_bounds
from ugcl_jax.graphs.timeline import steps_of, with_timeline
from ugcl_jax.graphs.units import UNITS
from ugcl_jax.models.encoder import Encoded, FrozenEncoder
from ugcl_jax.models.params import Params
from ugcl_jax.models.reservoir import hub_mask, with_hubs
from ugcl_jax.runtime import core_count, is_on_cpu, quick_jit, thread_map

SLAB_NODES = 65_536
"""Colours are refined for so many nodes at a time, which a CPU's cache holds."""

CACHED_BYTES = 256 * 2**20
ACCELERATOR_NODES = 65_536
MOST_AT_ONCE = 8
"""A CPU runs a batch on each of so many cores, as one batch cannot keep them busy."""


class Embedded(NamedTuple):
    """(K, D) vectors, (K,) the `Status` of each item's graph, and (K,) its content hash."""

    vectors: np.ndarray
    status: np.ndarray
    hashes: np.ndarray


class Embedder:
    """An encoder that caches its vectors of whole graphs, up to `CACHED_BYTES`.

    Later stages and folds need not compute them again. In a run each method has its own, so that
    its time does not depend on the methods before it.
    """

    def __init__(self, encoder: FrozenEncoder, mesh: Mesh | None = None) -> None:
        self.encoder, self._mesh = encoder, mesh
        self._tables: OrderedDict[bytes, dict[int, Embedded]] = OrderedDict()

    def embed(self, params: Params, items: Items) -> Embedded:
        """The vectors of `items`, with their graphs dealt among the devices."""
        items = replace(items, graphs=_as_read_by(self.encoder, items.graphs)).compact()
        if items.are_graphs:
            return self._of_graphs(params, items)
        nodes, places = np.unique(items.index, return_inverse=True)
        vectors, status = encode(self.encoder, params, items.graphs, self._mesh, nodes)
        vectors = vectors if np.array_equal(nodes, items.index) else vectors[places]
        # Saved models have ordered their samples by hashes that leave out edge kinds.
        known = replace(items, graphs=replace(items.graphs, edge_kinds=None))
        return Embedded(vectors, status[items.owners], UNITS[items.scenario].hashes(known))

    def _of_graphs(self, params: Params, items: Items) -> Embedded:
        key, hashes = fingerprint(params), graph_hashes(items.graphs)
        table = self._tables[key] = self._tables.pop(key, {})
        missing = {code: at for at, code in enumerate(hashes.tolist()) if code not in table}
        if missing:
            graphs = items.graphs.take(np.array(list(missing.values())))
            shapes = np.concatenate([shape_hashes(slab) for slab in _slabs(graphs)])
            rows = map(Embedded, *encode(self.encoder, params, graphs, self._mesh), shapes)
            table.update(zip(missing, rows, strict=True))
        columns = zip(*(table[code] for code in hashes[items.index].tolist()), strict=True)
        while sum(map(_size, self._tables.values())) > CACHED_BYTES:
            self._tables.popitem(last=False)
        return Embedded._make(map(np.array, columns))


def fingerprint(params: Params) -> bytes:
    """A digest that tells one set of an encoder's parameters from another."""
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(params):
        is_key = jax.dtypes.issubdtype(getattr(leaf, "dtype", float), jax.dtypes.prng_key)
        array = np.asarray(jax.random.key_data(leaf) if is_key else leaf)
        digest.update(array.tobytes())
    return digest.digest()


def encode(
    encoder: FrozenEncoder,
    params: Params,
    graphs: GraphSet,
    mesh: Mesh | None = None,
    nodes: np.ndarray | None = None,
) -> Encoded:
    """A vector for each of `nodes`, or else for each graph; and the status of each graph."""
    is_large = is_one_large_graph(graphs)
    if nodes is not None and is_large and (found := encoder.apply_in_chunks(params, graphs, nodes)):
        return found
    wanted = np.arange(len(graphs)) if nodes is None else nodes
    # On an accelerator, the host would take longer to find these savings than the steps do.
    counts, saves_steps = None, nodes is None and is_on_cpu()
    if saves_steps and encoder.quotient_above is not None:
        graphs, counts = _quotients(graphs, encoder.quotient_above)
    packs = batches(graphs, _batch_nodes(graphs), _by_steps(graphs))
    if (events := graphs.events) is not None:
        packs = ((members, _with_times(packed, events)) for members, packed in packs)
    if saves_steps and encoder.uses_hubs and (hubs := hub_mask(graphs)).any():
        packs = ((members, with_hubs(packed, hubs)) for members, packed in packs)
    places = np.full((len(graphs) if nodes is None else graphs.node_count) + 1, -1)
    places[wanted] = np.arange(len(wanted))
    vectors, status = None, np.zeros(len(graphs), int)
    for members, sources, result in _encoded_batches(encoder, params, packs, counts, mesh):
        if vectors is None:
            vectors = np.empty((len(wanted), result.vectors.shape[1]), np.float32)
        targets = places[members if nodes is None else sources]
        vectors[targets[targets >= 0]] = result.vectors[np.flatnonzero(targets >= 0)]
        status[members] = result.status[: len(members)]
    return Encoded(vectors, status)


def _as_read_by(encoder: FrozenEncoder, graphs: GraphSet) -> GraphSet:
    """`graphs` without the edge data that cannot change the encoder's vectors."""
    return replace(
        graphs,
        edge_kinds=graphs.edge_kinds if encoder.reads_edge_kinds else None,
        edge_features=graphs.edge_features if encoder.reads_edge_features else None,
        events=graphs.events if encoder.reads_times else None,
    )


def _batch_nodes(graphs: GraphSet) -> int:
    """A CPU's batch stays in its cache, and an accelerator's keeps it busy."""
    is_large = graphs.node_count >= ACCELERATOR_NODES and graphs.events is None
    return ACCELERATOR_NODES if is_large and not is_on_cpu() else BATCH_NODES


def _by_steps(graphs: GraphSet) -> np.ndarray:
    """An order in which a batch's graphs take about as many steps, so that none is waited for."""
    if len(graphs) <= 1:
        return np.zeros(1, int)
    if (events := graphs.events) is None:
        return np.argsort(radius_bounds(graphs), kind="stable")
    owners = steps_of(graphs.graph_of(events.receivers), events.times)[1]
    return np.argsort(np.bincount(owners, minlength=len(graphs)), kind="stable")


def _with_times(packed: Packed, events: Events) -> Packed:
    in_batch = events.of_graphs(packed.sources[packed.sources >= 0])
    return packed._replace(graph=with_timeline(packed.graph, in_batch))


def _quotients(graphs: GraphSet, larger_than: int) -> tuple[GraphSet, np.ndarray]:
    """The quotient of each graph, and how many nodes each of its nodes stands for."""
    # NumPy and SciPy release the interpreter's lock, so threads share the work.
    with ThreadPoolExecutor(core_count()) as pool:
        each = pool.map if len(graphs) > 1 else map
        parts = list(each(partial(quotient, larger_than=larger_than), _slabs(graphs)))
    counts = np.concatenate([np.bincount(part.classes) for part in parts]).astype(np.float32)
    return GraphSet.concatenate([part.graphs for part in parts]), counts


def _slabs(graphs: GraphSet) -> Iterator[GraphSet]:
    for slab in fill(graphs.sizes[:, None], np.array([SLAB_NODES]), min(len(graphs), 4096)):
        yield graphs.take(slab[slab >= 0])


def _encoded_batches(
    encoder: FrozenEncoder,
    params: Params,
    packs: Iterator[tuple[np.ndarray, Packed]],
    counts: np.ndarray | None,
    mesh: Mesh | None,
) -> Iterator[tuple[np.ndarray, np.ndarray, Encoded]]:
    """Each batch's graphs, the host node in each of its slots, and its results."""
    shards, params = shard_count(mesh), place(params, mesh)
    workers = min(core_count(), MOST_AT_ONCE) if is_on_cpu() and mesh is None else 1

    def shape(batch: Any) -> list[tuple[int, ...]]:
        return [leaf.shape for leaf in jax.tree.leaves(batch[1])]

    def groups() -> Iterator[list[Any]]:
        for _, alike in groupby(packs, shape):
            while group := list(islice(alike, shards)):
                yield group

    def encode_group(group: list[Any]) -> list[tuple[np.ndarray, np.ndarray, Encoded]]:
        # A device without a batch of its own repeats the last.
        dealt = [packed for _, packed in group + group[-1:] * (shards - len(group))]
        graph, plan, sources = jax.tree.map(lambda *parts: np.stack(parts), *dealt)
        inputs = graph, plan, None if counts is None else take_rows(counts, sources)
        inputs = inputs if mesh is None else place(inputs, mesh, axis=0)
        results = _apply(encoder, mesh, params, inputs)
        parts = zip(group, *(np.split(np.asarray(part), shards) for part in results), strict=False)
        return [(members, packed.sources, Encoded(*rest)) for (members, packed), *rest in parts]

    return chain.from_iterable(thread_map(encode_group, groups(), workers))


@partial(quick_jit, static_argnums=(0, 1))
def _apply(encoder: FrozenEncoder, mesh: Mesh | None, params: Params, shards: Any) -> Encoded:
    def on_shard(params: Params, shard: Any) -> Encoded:
        with jax.default_matmul_precision("float32"):
            return encoder.apply(params, *shard)

    return replicate(map_shards(on_shard, mesh, params, shards), mesh)


def _size(table: dict[int, Embedded]) -> int:
    return len(table) * next(iter(table.values())).vectors.nbytes if table else 0
