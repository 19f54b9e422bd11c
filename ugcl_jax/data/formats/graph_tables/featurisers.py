"""Graph tables beside a saved featuriser: the options that it allows, and data read without it.

The featuriser has `kind`, `columns`, `fallback` and `directed`. Featurisers are compared for
equality, so it has more keys only where they are used: `edge_columns`, a plan like `columns`;
`unweighted`, if the weights were ignored; and `timed`, if the edges' times are read.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ugcl_jax.data.dataset import Dataset
from ugcl_jax.data.formats.graph_tables.edge_columns import edge_features
from ugcl_jax.data.options import ReadOptions
from ugcl_jax.data.tables.columns import (
    dense_features,
    describe_plan,
    headed_columns,
    origin_of,
    plan_width,
)
from ugcl_jax.data.tables.headers import folded, matches
from ugcl_jax.data.tables.table import Table
from ugcl_jax.errors import InputError, quoted
from ugcl_jax.graphs.collection import Features, GraphSet


class Links(NamedTuple):
    """The E rows of an edges table: (E,) node numbers and weights."""

    senders: np.ndarray
    receivers: np.ndarray
    weights: np.ndarray | None
    directed: bool

    def graphs(self, nodes: Features, sizes: np.ndarray, edges: np.ndarray | None) -> GraphSet:
        """The graphs with these features of `nodes` and `edges`."""
        return GraphSet.from_edges(
            nodes,
            self.senders,
            self.receivers,
            sizes,
            weights=self.weights,
            edge_features=edges,
            directed=self.directed,
        )


def check_options(
    tables: Mapping[str, Table], options: ReadOptions, featuriser: Mapping[str, Any]
) -> None:
    """Refuse options that would change a model's features. `tables` lack the ignored columns."""
    texts = {folded(entry["name"]) for entry in featuriser["columns"] if "text" in entry}
    for name in options.text:
        if folded(name) not in texts:
            raise _at_odds("text", name, "does not use that column as text")
    for role, key in (("nodes", "columns"), ("edges", "edge_columns")):
        used = {folded(entry["name"]) for entry in featuriser.get(key, ())}
        lost = used - set(map(folded, tables[role].headers))
        for name in options.ignore:
            if folded(name) in lost:
                raise _at_odds("ignore", name, "uses that column as a feature")


def unused_columns(
    tables: Mapping[str, Table], featuriser: Mapping[str, Any], labels: Iterable[str]
) -> tuple[str, ...]:
    """The filled columns of the nodes and edges that have no role, and give no feature."""
    unused, timed = [], ("time",) * bool(featuriser.get("timed"))
    for table, key, roles in (
        (tables["nodes"], "columns", ("node", "graph", "label", "split", "task")),
        (tables["edges"], "edge_columns", ("source", "target", "graph", "weight")),
    ):
        used = {*map(folded, labels), *(folded(e["name"]) for e in featuriser.get(key, ()))}
        taken = {at for role in roles + timed for at in matches(table.headers, role)}
        filled = (at for at in headed_columns(table, taken) if any(table.columns[at]))
        unused += [table.headers[at] for at in filled if folded(table.headers[at]) not in used]
    return tuple(dict.fromkeys(unused))


def refuse_features_as_targets(targets: list[str], featuriser: Mapping[str, Any]) -> None:
    """A target that the model also reads as a feature would give itself away."""
    used = {folded(entry["name"]) for entry in featuriser["columns"]}
    for name in (name for name in targets if folded(name) in used):
        raise _at_odds("target", name, "uses that column as a feature")


def _at_odds(flag: str, name: str, fact: str) -> InputError:
    return InputError(
        f"--{flag} {quoted(name)}: the model {fact}, and its first lesson fixed its features; "
        f"leave out --{flag}, or start a new model"
    )


@dataclass(frozen=True, eq=False)
class SpareColumns:
    """What a dataset keeps of its tables, to serve a model that reads these columns otherwise.

    Release 0.1 took identifiers as features and read no edge column, so programs written for it
    pass datasets to models with which they agree in all but these.

    Attributes:
        identifiers: those columns of the nodes table, whose (N,) rows `order` lists by node.
        edges: the edges table without its ends.
        links: None if `edges` has no column that could be a feature.
    """

    identifiers: Table
    order: np.ndarray
    edges: Table
    links: Links | None
    options: ReadOptions

    def __call__(self, dataset: Dataset, featuriser: Mapping[str, Any]) -> Dataset:
        """`dataset` with the features of `featuriser`, or as it is if they differ in more."""
        own, wanted = dataset.featuriser, featuriser.get("columns", [])
        if own == featuriser or any(
            own.get(key) != featuriser.get(key) for key in ("kind", "directed", "unweighted")
        ):
            return dataset
        graphs, note = dataset.graphs, dataset.feature_note
        if not featuriser.get("timed"):
            graphs = replace(graphs, events=None)
        elif graphs.events is None and dataset.scenario != "nodes":
            return dataset
        uncentred = [{k: v for k, v in e.items() if k != "centred"} for e in own["columns"]]
        if uncentred != own["columns"] and all(entry in wanted for entry in uncentred):
            origins = [origin_of(e) for e in own["columns"] for _ in range(plan_width([e]))]
            graphs = replace(graphs, features=(graphs.features + np.array(origins)).astype("f4"))
            own = {**own, "columns": uncentred}
        if (own["columns"], own["fallback"]) != (wanted, featuriser["fallback"]):
            others = [entry for entry in wanted if entry["name"] not in self.identifiers.headers]
            if others != own["columns"] or others == wanted or any("text" in e for e in wanted):
                return dataset
            graphs = replace(graphs, features=self._with_identifiers(graphs, wanted, others))
            note = describe_plan(wanted)
        if own.get("edge_columns") != featuriser.get("edge_columns"):
            graphs = replace(graphs, edge_features=self._edge_features(graphs, featuriser))
        return replace(dataset, graphs=graphs, feature_note=note, featuriser=featuriser)

    def _with_identifiers(
        self, graphs: GraphSet, wanted: list[dict[str, Any]], others: list[dict[str, Any]]
    ) -> np.ndarray:
        is_own = np.repeat([e in others for e in wanted], [plan_width([e]) for e in wanted])
        features = np.empty((graphs.node_count, len(is_own)), np.float32)
        restored = [entry for entry in wanted if entry not in others]
        features[:, ~is_own] = dense_features(self.identifiers, restored)[self.order]
        if others:
            features[:, is_own] = graphs.features
        return features

    def _edge_features(self, graphs: GraphSet, featuriser: Mapping[str, Any]) -> np.ndarray | None:
        plan = featuriser.get("edge_columns", [])
        if self.links is None or not plan:  # Every edge gets the same row, so order is no matter.
            return edge_features(self.edges, graphs.adjacency.nnz, plan, self.options)
        rows = edge_features(self.edges, len(self.links.senders), plan, self.options)
        return self.links.graphs(graphs.features, graphs.sizes, rows).edge_features


def spare_columns(
    nodes: Table,
    identifiers: list[int],
    order: np.ndarray,
    edges: Table,
    links: Links,
    options: ReadOptions,
) -> SpareColumns:
    """Keeps no cell of tables that have neither identifiers nor further edge columns."""
    nodes = replace(nodes.without(set(range(len(nodes.headers))) - set(identifiers)), lines=None)
    if headed_columns(edges, {edges.find("weight")}):
        return SpareColumns(nodes, order, edges, links, options)
    return SpareColumns(nodes, order, Table(edges.name, [], []), None, options)
