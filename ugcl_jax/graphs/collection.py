"""Graphs, their events in time and their labelled items, on the host in NumPy and SciPy."""

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, ClassVar, Literal, NamedTuple, Self, TypeAlias

import numpy as np
from scipy import sparse

from ugcl_jax.graphs.indexing import offsets_of, ranges, take_rows

Scenario: TypeAlias = Literal["graphs", "nodes", "nodes-in-graphs", "links"]
Features: TypeAlias = np.ndarray | sparse.csr_array

BACKGROUND = "other"
"""In `nodes-in-graphs`, the label of nodes that belong to no class of interest."""

SUBSTRUCTURES, TOKENS = "substructures", "tokens"
"""The packed bits of a graph's fingerprint and categories. A reader may give them as `tables`."""


def among(labels: np.ndarray, names: Iterable[str]) -> np.ndarray:
    """(K,) true for the labels that are one of `names`; `np.isin` is quadratic on objects."""
    return np.fromiter(map(set(names).__contains__, labels.tolist()), bool, len(labels))


def csr(
    values: np.ndarray, columns: np.ndarray, starts: np.ndarray, width: int
) -> sparse.csr_array:
    """A CSR matrix with 32-bit indices where they fit, which halves a large graph's memory."""
    index = np.int32 if max(len(values), width) < 2**31 else np.int64
    parts = values, columns.astype(index, copy=False), starts.astype(index, copy=False)
    return sparse.csr_array(parts, shape=(len(starts) - 1, width))


class Changes(NamedTuple):
    """Node `nodes[c]` has the (C, F) `features[c]` from `times[c]` on."""

    nodes: np.ndarray
    times: np.ndarray
    features: np.ndarray

    def in_order(self) -> "Changes":
        """Sorted by node, and then by time. Rows that tie keep their order."""
        order = np.lexsort((self.times, self.nodes))
        return Changes._make(column[order] for column in self)

    def over(self, features: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """A copy of (N, F) `features` after the changes in `rows`, at most one for each node."""
        features = np.array(features, np.float32)
        features[self.nodes[rows]] = self.features[rows]
        return features


@dataclass(frozen=True, eq=False)
class Events:
    """E timed edges, or contacts, and C changes of features. Times are float64, in any unit.

    Attributes:
        senders, receivers, times, weights: (E,), sorted by receiver.
        nodes, node_times, features: the `Changes`, in order. A node's first row also holds before
            its time, and a node without a row never changes.
    """

    senders: np.ndarray
    receivers: np.ndarray
    times: np.ndarray
    weights: np.ndarray
    nodes: np.ndarray
    node_times: np.ndarray
    features: np.ndarray

    @classmethod
    def of(
        cls,
        senders: np.ndarray,
        receivers: np.ndarray,
        times: np.ndarray,
        weights: np.ndarray | None = None,
        changes: Changes | None = None,
        *,
        directed: bool = True,
    ) -> Self:
        """Build from rows in any order. Contacts that are listed again add up.

        Unless `directed`, each also runs backwards, and one that is listed both ways counts once.
        """
        weights = np.ones(len(times)) if weights is None else weights
        both = np.c_[weights, np.zeros(len(times))]
        if not directed:
            senders, receivers = np.r_[senders, receivers], np.r_[receivers, senders]
            times, both = np.tile(times, 2), np.r_[both, both[:, ::-1]]
        order = np.lexsort((senders, times, receivers))
        columns = senders[order], receivers[order], np.asarray(times, np.float64)[order]
        is_first = np.ones(len(order), bool)
        is_first[1:] = np.any([column[1:] != column[:-1] for column in columns], axis=0)
        sums = np.add.reduceat(both[order], np.flatnonzero(is_first))
        sums = sums[:, 0] if directed else sums.max(axis=1)
        none = Changes(np.zeros(0, int), np.zeros(0), np.zeros((0, 0), np.float32))
        senders, receivers, times = (column[is_first] for column in columns)
        return cls(
            senders, receivers, times, sums.astype(np.float32), *(changes or none).in_order()
        )

    @classmethod
    def concatenate(cls, parts: Sequence["Events"], first_nodes: np.ndarray) -> Self:
        """The events of graphs that are laid end to end, and begin at `first_nodes`."""
        moved = [
            replace(p, senders=p.senders + at, receivers=p.receivers + at, nodes=p.nodes + at)
            for p, at in zip(parts, first_nodes, strict=False)
        ]
        tables = [p.features for p in parts if len(p.nodes)] or [parts[0].features]
        names = vars(parts[0]).keys() - {"features"}
        columns = {name: np.concatenate([vars(p)[name] for p in moved]) for name in names}
        return cls(**columns, features=np.concatenate(tables))

    @property
    def changes(self) -> Changes:
        return Changes(self.nodes, self.node_times, self.features)

    def of_graphs(self, nodes: np.ndarray) -> "Events":
        """The events of whole graphs, whose `nodes` are renumbered in order and may repeat."""
        contacts, receivers = _rows_of(self.receivers, nodes)
        senders = self.senders[contacts] + receivers - self.receivers[contacts]
        return self._at(contacts, senders, receivers, nodes)

    def among(self, nodes: np.ndarray, count: int) -> "Events":
        """The events among some distinct `nodes` of all `count`, renumbered in that order."""
        numbers = np.full(count, -1)
        numbers[nodes] = np.arange(len(nodes))
        contacts, receivers = _rows_of(self.receivers, nodes)
        senders = numbers[self.senders[contacts]]
        stays = senders >= 0
        return self._at(contacts[stays], senders[stays], receivers[stays], nodes)

    def _at(
        self, contacts: np.ndarray, senders: np.ndarray, receivers: np.ndarray, nodes: np.ndarray
    ) -> "Events":
        rows, owners = _rows_of(self.nodes, nodes)
        changes = owners, self.node_times[rows], self.features[rows]
        return Events(senders, receivers, self.times[contacts], self.weights[contacts], *changes)


@dataclass(frozen=True, eq=False)
class GraphSet:
    """G graphs with N nodes in all, laid end to end.

    Attributes:
        features: (N, F) float32, dense or CSR.
        adjacency: (N, N) block-diagonal float32 CSR. Entry [v, u] weighs the edge u -> v. Its
            entries may be unsorted, so copy it before anything that sorts them in place.
        offsets: (G + 1,). Graph g owns nodes `offsets[g]:offsets[g + 1]`, perhaps none.
        edge_kinds: int8 codes from 1, one per entry of `adjacency.data`, or None.
        edge_features: (E, D) float32, a row per entry of `adjacency.data`, or None.
        events: for dynamic graphs, what happens when. The `adjacency` then has every edge that
            ever occurs, and the `features` are the last ones.
        tables: by name, a row for each graph.
        has_unit_scale: the library made the node and edge features, so they are of order one.
            A user's may be in any unit.
    """

    features: Features
    adjacency: sparse.csr_array
    offsets: np.ndarray
    edge_kinds: np.ndarray | None = None
    edge_features: np.ndarray | None = None
    events: Events | None = None
    tables: dict[str, np.ndarray] = field(default_factory=dict)

    has_unit_scale: ClassVar[bool] = False

    @classmethod
    def from_edges(
        cls,
        features: Features,
        senders: np.ndarray,
        receivers: np.ndarray,
        sizes: np.ndarray | Sequence[int] | None = None,
        *,
        weights: np.ndarray | None = None,
        kinds: np.ndarray | None = None,
        edge_features: np.ndarray | None = None,
        directed: bool = False,
        adds_weights: bool = False,
    ) -> Self:
        """Build from checked edges between node numbers 0 to N - 1; without `sizes`, one graph.

        Unless `directed`, each edge also runs backwards. An edge that is listed again counts
        once, with its largest weight, and the kind and features of the first such listing. With
        `adds_weights`, the weights of its listings in one direction are added up first.
        """
        count = features.shape[0]
        totals = weights
        if weights is not None and adds_weights:
            listings = np.asarray(senders, np.int64) * count + receivers
            edges = np.unique(listings, return_inverse=True)[1]
            totals = np.bincount(edges, weights).clip(max=np.finfo(np.float32).max)[edges]
        if weights is None and kinds is None and edge_features is None:
            # A boolean counting sort needs a fraction of the memory of the general way.
            ones = np.ones(len(senders), bool)
            ends = np.asarray(receivers, np.int32), np.asarray(senders, np.int32)
            linked = sparse.coo_array((ones, ends), shape=(count, count)).tocsr()
            linked = linked if directed else linked + linked.T
            adjacency = csr(np.ones(linked.nnz, np.float32), linked.indices, linked.indptr, count)
        else:
            source = np.arange(len(senders))
            if not directed:
                source = np.tile(source, 2)
                senders, receivers = np.r_[senders, receivers], np.r_[receivers, senders]
            listed, values = (
                np.ones(len(source)) if each is None else np.asarray(each)[source]
                for each in (weights, totals)
            )
            pairs = np.asarray(receivers, np.int64) * count + np.asarray(senders, np.int64)
            order = np.lexsort((-listed, -values, pairs))
            kept = order[np.unique(pairs[order], return_index=True)[1]]
            starts = np.searchsorted(pairs[kept], np.arange(count + 1) * count)
            adjacency = csr(values[kept].astype(np.float32), pairs[kept] % count, starts, count)
            kinds = None if kinds is None else np.asarray(kinds, np.int8)[source[kept]]
            if edge_features is not None:
                edge_features = np.asarray(edge_features, np.float32)[source[kept]]
        if sparse.issparse(features):
            features = sparse.csr_array(features, dtype=np.float32)
        else:
            features = np.ascontiguousarray(features, np.float32)
        offsets = offsets_of([count] if sizes is None else sizes)
        return cls(features, adjacency, offsets, kinds, edge_features)

    @staticmethod
    def concatenate(parts: Sequence["GraphSet"]) -> "GraphSet":
        """The graphs of all `parts`, in order, with the optional data that all have alike."""
        first_nodes = offsets_of([part.node_count for part in parts])
        blocks = [part.adjacency for part in parts]
        adjacency = csr(
            np.concatenate([block.data for block in blocks]),
            np.concatenate([b.indices + at for b, at in zip(blocks, first_nodes, strict=False)]),
            offsets_of(np.concatenate([np.diff(block.indptr) for block in blocks])),
            first_nodes[-1],
        )
        features: Features
        if any(sparse.issparse(part.features) for part in parts):
            features = sparse.vstack([sparse.csr_array(p.features) for p in parts], format="csr")
        else:
            features = np.concatenate([part.features for part in parts])
        events = [part.events for part in parts if part.events is not None]
        tables = {key: _joined([part.tables.get(key) for part in parts]) for key in parts[0].tables}
        joined = GraphSet(
            features,
            adjacency,
            offsets_of(np.concatenate([part.sizes for part in parts])),
            _joined([part.edge_kinds for part in parts]),
            _joined([part.edge_features for part in parts]),
            Events.concatenate(events, first_nodes) if len(events) == len(parts) else None,
            {name: table for name, table in tables.items() if table is not None},
        )
        return parts[0]._restore_type(joined, parts)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def node_count(self) -> int:
        return int(self.offsets[-1])

    @property
    def width(self) -> int:
        """F, the number of features."""
        return self.features.shape[1]

    @property
    def edge_width(self) -> int:
        """D, the number of edge features."""
        return 0 if self.edge_features is None else self.edge_features.shape[1]

    @property
    def has_edge_data(self) -> bool:
        return self.edge_kinds is not None or self.edge_features is not None

    def absolute_adjacency(self) -> sparse.csr_array:
        """The absolute weights. SciPy's `abs` would sort `adjacency`, but not the edge data."""
        matrix = self.adjacency
        return csr(np.abs(matrix.data), matrix.indices, matrix.indptr, self.node_count)

    @property
    def sizes(self) -> np.ndarray:
        """(G,) nodes in each graph."""
        return np.diff(self.offsets)

    def graph_of(self, nodes: np.ndarray) -> np.ndarray:
        """The graph that owns each of `nodes`."""
        return np.searchsorted(self.offsets, nodes, side="right") - 1

    def nodes_of(self, graphs: np.ndarray) -> np.ndarray:
        """The nodes of `graphs`, graph after graph."""
        return ranges(self.offsets[graphs], self.offsets[graphs + 1] - self.offsets[graphs])

    def edges_into(self, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Positions in `adjacency.data` of the edges into `nodes`, and their number per node."""
        starts = self.adjacency.indptr[nodes]
        counts = self.adjacency.indptr[nodes + 1] - starts
        return ranges(starts, counts), counts

    def take(self, graphs: np.ndarray) -> "GraphSet":
        """A copy of `graphs` in that order; a graph may repeat."""
        sizes = self.offsets[graphs + 1] - self.offsets[graphs]
        nodes = self.nodes_of(graphs)
        rows, offsets = self.adjacency[nodes], offsets_of(sizes)
        shifts = (offsets[:-1] - self.offsets[graphs]).astype(rows.indices.dtype)
        senders = rows.indices + shifts.repeat(np.diff(rows.indptr[offsets]))
        return GraphSet(
            self.features[nodes],
            csr(rows.data, senders, rows.indptr, len(nodes)),
            offsets,
            *(self.edge_data(self.edges_into(nodes)[0]) if self.has_edge_data else (None, None)),
            self.events and self.events.of_graphs(nodes),
            {name: table[graphs] for name, table in self.tables.items()},
        )

    def canonical(self) -> "GraphSet":
        """These graphs in the form that the default learner's encoders read."""
        return self

    def node_sums(self) -> np.ndarray:
        """(G, F) the sum of each graph's node features."""
        count = self.node_count
        sums = (
            csr(np.ones(count, np.float32), np.arange(count), self.offsets, count) @ self.features
        )
        return sums.toarray() if sparse.issparse(sums) else sums

    def graph_tables(self, with_costly: bool = True) -> dict[str, np.ndarray]:
        """By name, a float32 row for each graph: the `tables`, and any that a subclass derives."""
        return {name: np.asarray(table, np.float32) for name, table in self.tables.items()}

    def edge_data(self, edges: np.ndarray) -> tuple[np.ndarray | None, np.ndarray | None]:
        """The kinds and the features at positions `edges` of `adjacency.data`; zeros at -1."""
        kinds, features = (
            None if table is None else take_rows(table, edges)
            for table in (self.edge_kinds, self.edge_features)
        )
        return kinds, features

    def without_edge_data(self) -> "GraphSet":
        """The same weighted graphs, with neither kinds, features nor times on their edges."""
        return replace(self, edge_kinds=None, edge_features=None, events=None)

    def bare(self) -> "GraphSet":
        """The same graphs with no feature column, and no times."""
        return replace(self, features=np.empty((self.node_count, 0), np.float32), events=None)

    def subgraph(self, nodes: np.ndarray) -> "GraphSet":
        """The one graph that `nodes` induce, numbered in that order."""
        matrix, offsets = self.adjacency, offsets_of([len(nodes)])
        events = self.events and self.events.among(nodes, self.node_count)
        if not self.has_edge_data:
            return GraphSet(self.features[nodes], matrix[nodes][:, nodes], offsets, events=events)
        places = csr(np.arange(matrix.nnz), matrix.indices, matrix.indptr, self.node_count)
        kept = places[nodes][:, nodes]
        adjacency = csr(matrix.data[kept.data], kept.indices, kept.indptr, len(nodes))
        edge_data = self.edge_data(kept.data)
        return GraphSet(self.features[nodes], adjacency, offsets, *edge_data, events=events)

    def _restore_type(self, joined: "GraphSet", parts: Sequence["GraphSet"]) -> "GraphSet":
        """For a subclass: add its own fields to `joined`, the concatenation of `parts`."""
        return joined


@dataclass(frozen=True, eq=False)
class Items:
    """K items and the graphs that they live in. A task is its training items.

    Attributes:
        scenario: in `graphs` an item is a graph, and in `links` a small one that stands for a link;
            otherwise it is a node. Behind an encoder, a readout's items are `vectors`: rows of
            `graphs.features`, with no edges.
        graphs: all that a learner may see of the data: G graphs laid end to end, with `features`
            (N, F), dense or CSR; `width`, which is F; `sizes` (G,); and the (N, N) CSR `adjacency`,
            whose entry [v, u] weighs the edge u -> v. Copy that before anything sorts it in place.
        index: (K,) each item's graph or node number in `graphs`.
        labels: (K,) strings, empty where unknown.
        ids: (K,) the user's ids, for a learner that is to name its kept items.

    Internal:
        node_keys: in `nodes`, (N,) a hash of each node's id, by which it is known in any file.
            Without them, its number stands for it.
        sentence_width: the last so many features are a sentence encoder's vector.
    """

    scenario: Scenario | Literal["vectors"]
    graphs: GraphSet
    index: np.ndarray
    labels: np.ndarray
    _: KW_ONLY
    node_keys: np.ndarray | None = None
    ids: np.ndarray | None = None
    sentence_width: int = 0

    def __len__(self) -> int:
        return len(self.index)

    @property
    def are_graphs(self) -> bool:
        """Whether each item is a whole graph, and not a node."""
        return self.scenario in ("graphs", "links")

    @property
    def owners(self) -> np.ndarray:
        """(K,) the graph that each item is, or lies in."""
        return self.index if self.are_graphs else self.graphs.graph_of(self.index)

    def select(self, chosen: np.ndarray) -> "Items":
        """Some of the items, by mask or position, over the same graphs."""
        ids = None if self.ids is None else self.ids[chosen]
        return replace(self, index=self.index[chosen], labels=self.labels[chosen], ids=ids)

    def item_ids(self) -> np.ndarray:
        """Internal: (K,) `ids`, or empty text."""
        return np.full(len(self), "", object) if self.ids is None else self.ids

    def unlabelled(self) -> "Items":
        """The same items with their labels withheld."""
        return replace(self, labels=np.full(len(self), "", object))

    def without_edge_data(self) -> "Items":
        """Internal: the same items in graphs whose edges have only weights."""
        return replace(self, graphs=self.graphs.without_edge_data())

    def edgeless(self, features: np.ndarray, labels: np.ndarray) -> "Items":
        """K new items of this scenario: each is a node with a row of `features` and no edge."""
        none, columns = np.zeros(0, int), self.graphs.edge_features
        sizes = np.ones(len(labels), int) if self.are_graphs else None
        columns = None if columns is None else columns[:0]
        graphs = GraphSet.from_edges(features, none, none, sizes, edge_features=columns)
        return Items(self.scenario, graphs, np.arange(len(labels)), labels)

    def compact(self) -> "Items":
        """The same items with only the graphs that hold one, each graph once."""
        owners = self.owners
        kept, renumbered = np.unique(owners, return_inverse=True)
        if len(kept) == len(self.graphs):
            return self
        graphs = self.graphs.take(kept)
        if not self.are_graphs:
            renumbered = self.index - self.graphs.offsets[owners] + graphs.offsets[renumbered]
        return replace(self, graphs=graphs, index=renumbered)

    @classmethod
    def concatenate(cls, parts: Sequence["Items"]) -> Self:
        """The items of all `parts`, in order, over the graphs of all."""
        units = [len(p.graphs) if p.are_graphs else p.graphs.node_count for p in parts]
        return cls(
            parts[0].scenario,
            GraphSet.concatenate([part.graphs for part in parts]),
            np.concatenate([p.index + at for p, at in zip(parts, offsets_of(units), strict=False)]),
            np.concatenate([part.labels for part in parts]),
        )


def _rows_of(owners: np.ndarray, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows of sorted `owners` that belong to `nodes`, and each one's position in `nodes`."""
    starts = np.searchsorted(owners, nodes)
    counts = np.searchsorted(owners, nodes, "right") - starts
    return ranges(starts, counts), np.repeat(np.arange(len(nodes)), counts)


def _joined(tables: list[Any]) -> np.ndarray | None:
    """The concatenation of `tables`; None if one is missing or their widths differ."""
    shapes = {None if table is None else table.shape[1:] for table in tables}
    return np.concatenate(tables) if len(shapes) == 1 and None not in shapes else None
