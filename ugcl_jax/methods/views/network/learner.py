"""The default learner for the nodes of one graph, which may grow.

Its statistics are of the nodes' own features. The graph enters only when opinions and taught
labels are spread over it, so nothing that is stored goes stale.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from ugcl_jax.errors import notify
from ugcl_jax.graphs.collection import Features, Items
from ugcl_jax.graphs.padded import GraphsTuple, dense_nodes
from ugcl_jax.methods.contract import Info, Learner, Purpose, State, check_scenario, key_for
from ugcl_jax.methods.labelling import labelling_of
from ugcl_jax.methods.settings import Settings
from ugcl_jax.methods.views.keeping import (
    LEAST_KEPT,
    Encodings,
    Examples,
    Pool,
    distinct,
    evenly,
    refilled,
)
from ugcl_jax.methods.views.network import spreading, taught_nodes
from ugcl_jax.methods.views.network.outputs import NetworkOutputs
from ugcl_jax.methods.views.network.spreading import Spread
from ugcl_jax.methods.views.network.strangeness import strangeness
from ugcl_jax.methods.views.network.taught_nodes import Roll
from ugcl_jax.methods.views.novelty import Likeness, share_below
from ugcl_jax.methods.views.panel import Panel, Solved, View, in_columns, opinions_of
from ugcl_jax.methods.views.readouts import EMBEDDING_KERNEL, USUAL_SEARCH, Linear, NaiveBayes
from ugcl_jax.methods.views.tally import CHUNK, Share, tallied
from ugcl_jax.models.encoders.row_features import RowFeatures
from ugcl_jax.models.params import Params, as_float32

VIEWS = {
    "units": View("units", Linear(USUAL_SEARCH)),
    "columns": View("columns", Linear(USUAL_SEARCH, standardise=True)),
    "direction": View("direction", Linear(USUAL_SEARCH, is_ridge=True)),
    "words": View("words", NaiveBayes(USUAL_SEARCH)),
}

LEAST_USUAL = 20
"""With fewer kept nodes in a graph, novelty goes by the nodes' own features alone."""


@dataclass(frozen=True)
class NetworkViews:
    """A node's own features, each view of them smoothed over the graph, and the taught labels.

    Attributes:
        hops: how far the views' opinions are spread.
        label_hops: how far the labels are.
        probes: at most so many taught nodes choose the shrinkages and weights.
        sample_size: the nodes whose vectors are kept, at most. They only serve novelty.
    """

    own: RowFeatures = RowFeatures()  # noqa: RUF009 - it is frozen
    hops: int = 2
    label_hops: int = 3
    probes: int = 8192
    sample_size: int = 2048


class NetworkLearner:
    """The functions of the learner. `learn` finds the earlier nodes again in the task's graph."""

    def __init__(self, settings: Settings, parts: NetworkViews) -> None:
        self._parts, self._settings, self._labelling = parts, settings, labelling_of(settings)

    def learner(self) -> Learner:
        return Learner(State, self.learn, self.predict, self.score, novelty=self.novelty)

    def learn(self, state: State, task: Items) -> tuple[State, Info]:
        check_scenario(self._settings.scenario, task)
        model, features = self._widened_model(state, task), task.graphs.features

        def encoded(chunk: slice) -> Encodings:
            return self._encoded(model, features[task.index[chunk]])

        state, shares = tallied(state, task, self._labelling, VIEWS, encoded)
        extras, targets, solutions, infos = state.extras, dict(model["targets"]), {}, {}
        roll, found = taught_nodes.with_lesson(_roll_of(state), task)
        examples = _examples(extras["targets"], shares, roll, task)
        for name, share in shares.items():
            panel = Panel.of(self._settings, VIEWS, share.outputs, keeps_items=False)
            solved, nodes = self._solved(
                extras, model, panel, name, task, examples[name], roll, found
            )
            targets[name] = panel.part(solved)
            solutions[name] = panel, solved, nodes
        if self._settings.keep:
            model["taught"], extras["roll"] = taught_nodes.register(roll), roll._asdict()
            for name, tally in extras["targets"].items():
                tally["examples"], rows = examples[name]._asdict(), roll.rows(examples[name].hashes)
                density = np.sum(found[rows] >= 0) / task.graphs.node_count
                targets[name] = _with_labels(targets[name], tally, rows, density)
            self._keep_sample(extras, model, task, examples)

        spread = spreading.host_spread(task.graphs)
        own = self._own_opinions(model, {name: targets[name] for name in shares}, features)
        for name, (panel, solved, probes) in solutions.items():
            outputs = self._network(targets[name], spread, own[name], found)
            present = int(np.sum(found[roll.rows(examples[name].hashes)] >= 0))
            mixes, opinions = outputs.mixes(panel, solved, probes, present)
            weights = mixes["all" if self._settings.keep else "features"]
            infos[name] = panel.conclude(extras, name, solved, weights, opinions)
            targets[name] |= {"mixes": mixes}
        state = replace(state, model=model | {"targets": targets})
        return state, self._labelling.info(infos) | {"unsettled": 0}

    def predict(self, model: Params, graph: GraphsTuple) -> jax.Array:
        model, graph = jax.tree.map(jax.numpy.asarray, (model, dense_nodes(graph)))
        with jax.default_matmul_precision("float32"):
            own = opinions_of(VIEWS, model["targets"], self._encoded(model, graph.nodes), {})
            found = _registered(model, graph.nodes)
            return self._outputs(model, spreading.padded_spread(graph), own, found, slice(None))

    def score(self, state: State, items: Items) -> np.ndarray:
        model, spread = state.model, spreading.host_spread(items.graphs)
        own = self._own_opinions(model, model["targets"], items.graphs.features)
        return self._outputs(model, spread, own, _found(state, items), items.index)

    def novelty(self, state: State, items: Items) -> tuple[np.ndarray, np.ndarray]:
        pool = Pool(**state.extras["pool"]) if "pool" in state.extras else None
        likeness, count = Likeness({"units": EMBEDDING_KERNEL}, pool), items.graphs.node_count
        found, pool = _found(state, items), likeness.pool
        kept = np.r_[found, -1][Roll(**state.extras["roll"]).rows(pool.hashes)]
        own = np.full(count + 1, -1)
        own[kept] = np.arange(len(kept))
        distances, rows = np.zeros(count), np.zeros(count, int)
        for chunk in (slice(at, min(at + CHUNK, count)) for at in range(0, count, CHUNK)):
            encodings = self._encoded(state.model, items.graphs.features[chunk])
            distances[chunk], rows[chunk] = likeness.nearest(encodings, own[chunk])
        ids, usual = pool.ids[rows[items.index]], kept[kept >= 0]
        if len(usual) < LEAST_USUAL:
            return likeness.novelty(distances[items.index]), ids
        is_taught = np.isin(np.arange(count), found)
        strange = strangeness(items.graphs, distances, is_taught, usual)
        return share_below(strange[items.index], strange[usual], pool.weights[kept >= 0]), ids

    def _widened_model(self, state: State, task: Items) -> Params:
        """Ranges come from all the graph's nodes, and so not from the order of its lessons."""
        graphs, model = task.graphs, state.model
        if model is None:
            if graphs.has_edge_data:
                notify(
                    "in one large graph, analytic reads the edges' weights and not their features"
                )
            key = key_for(state, Purpose.WEIGHTS)
            model = {"encoder": self._parts.own.fit(key, graphs), "targets": {}}
        return model | self._parts.own.widened(model, graphs)

    def _encoded(self, model: Params, rows: Any) -> Encodings:
        ranges = {key: model[key] for key in ("ranges", "leading_ranges")}
        return self._parts.own.apply(model["encoder"] | ranges, rows)

    def _solved(
        self,
        extras: dict[str, Any],
        model: Params,
        panel: Panel,
        name: str,
        task: Items,
        examples: Examples,
        roll: Roll,
        found: np.ndarray,
    ) -> tuple[Solved, np.ndarray]:
        """A target's views, and the nodes of their probes.

        Only a node that still has the features that it was taught with can be left out.
        """
        nodes, counts = found[roll.rows(examples.hashes)], extras["targets"][name]["counts"]
        is_same = (nodes >= 0) & (taught_nodes.node_hashes(task, nodes) == examples.hashes)
        present, nodes = examples.take(is_same), nodes[is_same]
        chosen = evenly(present.groups, max(self._parts.probes, len(counts)))
        encodings = self._encoded(model, task.graphs.features[nodes[chosen]])
        share = present.copies.sum() / counts.sum()
        solved = panel.solved(extras, name, encodings, present.take(chosen), share)
        return solved, nodes[chosen[solved.usable]]

    def _keep_sample(
        self, extras: dict[str, Any], model: Params, task: Items, examples: Mapping[str, Examples]
    ) -> None:
        """Refill the `pool` in `extras`. Only the nodes that enter it are encoded."""
        if self._settings.keep < LEAST_KEPT:
            return
        hashes, size = taught_nodes.node_hashes(task, task.index), self._parts.sample_size
        fresh = Pool(hashes, task.item_ids(), np.ones(len(task)), {"nodes": task.index[:, None]})
        pools, earlier = [fresh], Pool(**extras["pool"]) if "pool" in extras else None
        if earlier is not None:
            pools.insert(
                0, earlier._replace(encodings={"nodes": np.full((len(earlier.ids), 1), -1)})
            )
        counted = ((examples[name], tally["counts"]) for name, tally in extras["targets"].items())
        pool, extras["quota"] = refilled(
            pools, counted, min(self._settings.keep, size), extras.get("quota")
        )
        nodes = pool.encodings["nodes"][:, 0]
        units = self._encoded(model, task.graphs.features[nodes])["units"].astype(np.float32)
        if earlier is not None:
            units[nodes < 0] = earlier.encodings["units"][earlier.rows(pool.hashes[nodes < 0])]
        extras["pool"] = pool._replace(encodings={"units": units})._asdict()

    def _own_opinions(
        self, model: Params, targets: Params, features: Features
    ) -> dict[str, dict[str, np.ndarray]]:
        chunks = (features[start : start + CHUNK] for start in range(0, features.shape[0], CHUNK))
        parts = [opinions_of(VIEWS, targets, self._encoded(model, rows), {}) for rows in chunks]
        return {
            name: {view: np.concatenate([part[name][view] for part in parts]) for view in views}
            for name, views in parts[0].items()
        }

    def _network(self, part: Params, spread: Spread, own: Any, found: Any) -> NetworkOutputs:
        nodes = found[part["taught"]["rows"].astype(np.int32)] if "taught" in part else None
        return NetworkOutputs(part, spread, own, nodes, self._parts.hops, self._parts.label_hops)

    def _outputs(self, model: Params, spread: Spread, own: Any, found: Any, wanted: Any) -> Any:
        parts = model["targets"]
        each = {name: self._network(part, spread, own[name], found) for name, part in parts.items()}
        return in_columns(parts, {name: network.of(wanted) for name, network in each.items()})


def _roll_of(state: State) -> Roll | None:
    return Roll(**state.extras["roll"]) if "roll" in state.extras else None


def _examples(
    tallies: Mapping[str, Any], shares: Mapping[str, Share], roll: Roll, task: Items
) -> dict[str, Examples]:
    """By target, its kept labels of the nodes on the `roll`, with the task's."""
    hashes, examples = taught_nodes.node_hashes(task, task.index), {}
    for name, tally in tallies.items():
        if "examples" in tally:
            kept = Examples(**tally["examples"])
            examples[name] = kept.take(roll.rows(kept.hashes) >= 0)
        if name in shares:
            fresh, classes = shares[name].examples(hashes), shares[name].outputs.classes
            examples[name] = distinct(examples.get(name), fresh, classes)
    return examples


def _with_labels(part: Params, tally: dict[str, Any], rows: np.ndarray, density: float) -> Params:
    """A target's part, with the labels of its examples, which lie at `rows` of the roll."""
    masses = np.sqrt(tally["counts"].mean() / tally["counts"])
    # A target that a lesson leaves alone keeps what its weights were chosen with.
    taught = as_float32(density=density, masses=masses) | part.get("taught", {})
    return part | {"taught": taught | as_float32(rows=rows, codes=tally["examples"]["codes"])}


def _registered(model: Params, features: Any) -> Any:
    return taught_nodes.registered(model["taught"], features) if "taught" in model else None


def _found(state: State, items: Items) -> Any:
    """(M,) the node that each taught one is, or -1; None if no label is kept."""
    roll = _roll_of(state)
    if roll is not None and taught_nodes.has_ids(items):
        return taught_nodes.located(roll, items)
    return _registered(state.model, items.graphs.features)
