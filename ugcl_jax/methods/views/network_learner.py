"""The default learner for the nodes of one graph, which may grow.

Its statistics are of the nodes' own features. The graph enters only when opinions and taught
labels are spread over it, so nothing that is stored goes stale.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from ugcl_jax.errors import notify
from ugcl_jax.graphs.collection import Features, Items
from ugcl_jax.graphs.padded import GraphsTuple, dense_nodes
from ugcl_jax.methods.contract import Info, Learner, Purpose, State, check_scenario, key_for
from ugcl_jax.methods.settings import Settings
from ugcl_jax.methods.targets import target_of
from ugcl_jax.methods.views import spreading, taught_nodes
from ugcl_jax.methods.views.item_views import USUAL_SEARCH
from ugcl_jax.methods.views.keeping import Examples, distinct, evenly
from ugcl_jax.methods.views.panel import Encodings, Panel, Solved, View, influences, mixed
from ugcl_jax.methods.views.readouts import Linear, NaiveBayes
from ugcl_jax.methods.views.spreading import LABEL_LOGITS, PATTERN, Spread, at_hops
from ugcl_jax.methods.views.tally import CHUNK, baseline, examples_of, tallied
from ugcl_jax.models.encoders.ranged_features import has_own_scale
from ugcl_jax.models.encoders.row_features import RowFeatures
from ugcl_jax.models.params import Params, as_float32
from ugcl_jax.models.ranges import widened
from ugcl_jax.models.readouts.moments import array_module

VIEWS = {
    "units": View("units", Linear(USUAL_SEARCH)),
    "columns": View("columns", Linear(USUAL_SEARCH, standardise=True)),
    "direction": View("direction", Linear(USUAL_SEARCH, is_ridge=True)),
    "words": View("words", NaiveBayes(USUAL_SEARCH)),
}

FOLDS = 10
"""Labels cannot be left out one by one, so a tenth of them at most is hidden at a time."""


@dataclass(frozen=True)
class NetworkViews:
    """A node's own features, each view of them smoothed over the graph, and the taught labels.

    Attributes:
        hops: how far the views' opinions are spread.
        label_hops: how far the labels are.
        probes: at most so many taught nodes choose the shrinkages and weights.
    """

    own: RowFeatures = RowFeatures()  # noqa: RUF009 - it is frozen
    hops: int = 2
    label_hops: int = 3
    probes: int = 8192


class NetworkLearner:
    """The functions of the learner. `learn` finds the earlier nodes again in the task's graph."""

    def __init__(self, settings: Settings, parts: NetworkViews) -> None:
        self._parts, self._settings, self._target = parts, settings, target_of(settings)
        able = {name: v for name, v in VIEWS.items() if v.readout.suits(self._target, False)}
        self._panel = Panel(able, self._target, settings.shrinkage)

    def learner(self) -> Learner:
        return Learner(State, self.learn, self.predict, self.score)

    def learn(self, state: State, task: Items) -> tuple[State, Info]:
        check_scenario(self._settings.scenario, task)
        model, features = self._widened_model(state, task), task.graphs.features
        state, codes = tallied(state, task, self._target)
        extras, count = dict(state.extras), len(state.extras["counts"])
        for start in range(0, len(task), CHUNK):
            chunk = slice(start, start + CHUNK)
            encodings = self._encoded(model, features[task.index[chunk]])
            statistics = self._panel.updated(extras["statistics"], encodings, codes[chunk], count)
            extras["statistics"] = statistics

        hashes = taught_nodes.node_hashes(task)
        earlier = Examples(**extras["taught"]) if "taught" in extras else None
        fresh = examples_of(hashes[task.index], codes, self._target)
        taught = distinct(earlier, fresh, state.classes)[0]
        nodes = taught_nodes.located(taught, hashes)
        present, nodes = taught.take(nodes >= 0), nodes[nodes >= 0]
        chosen = evenly(present.groups, max(self._parts.probes, count))[0]
        share = present.copies.sum() / extras["counts"].sum()
        encodings = self._encoded(model, features[nodes[chosen]])
        solved = self._panel.solved(extras, encodings, present.take(chosen), share)

        model |= {"views": solved.weights, "baseline": baseline(state)}
        if self._settings.keep:
            extras["taught"] = taught._asdict()
            model["taught"] = taught_nodes.register(nodes, present.codes, features) | as_float32(
                density=len(nodes) / len(hashes),
                masses=np.sqrt(extras["counts"].mean() / extras["counts"]),
            )
        probes = chosen[solved.usable]
        model["mixes"], views = self._mixes(model, task, solved, nodes, probes)
        extras["choices"] = solved.choices.made
        info = solved.info | {"views": views, "unsettled": 0}
        return replace(state, model=model, extras=extras), info

    def predict(self, model: Params, graph: GraphsTuple) -> jax.Array:
        model, graph = jax.tree.map(jax.numpy.asarray, (model, dense_nodes(graph)))
        with jax.default_matmul_precision("float32"):
            own = self._panel.opinions(model["views"], self._encoded(model, graph.nodes), {})
            labels = self._registered(model, graph.nodes)
            return self._outputs(model, spreading.padded_spread(graph), own, labels, slice(None))

    def score(self, state: State, items: Items) -> np.ndarray:
        model, graphs = state.model, items.graphs
        if "taught" in model and taught_nodes.has_ids(items):
            taught = Examples(**state.extras["taught"])
            labels = taught_nodes.located(taught, taught_nodes.node_hashes(items)), taught.codes
        else:
            labels = self._registered(model, graphs.features)
        own = self._own_opinions(model, graphs.features)
        return self._outputs(model, spreading.host_spread(graphs), own, labels, items.index)

    def _widened_model(self, state: State, task: Items) -> Params:
        """Ranges come from all the graph's nodes, and so not from the order of its lessons."""
        graphs = task.graphs
        if state.model is not None:
            ranges = state.model["ranges"] and widened(state.model["ranges"], graphs.features)
            return {"encoder": state.model["encoder"], "ranges": ranges}
        if graphs.has_edge_data:
            notify("in one large graph, analytic reads the edges' weights and not their features")
        return {
            "encoder": self._parts.own.fit(key_for(state, Purpose.WEIGHTS), graphs),
            "ranges": widened(None, graphs.features) if has_own_scale(graphs) else None,
        }

    def _encoded(self, model: Params, rows: Any) -> Encodings:
        return self._parts.own.apply(model["encoder"] | {"ranges": model["ranges"]}, rows)

    def _own_opinions(self, model: Params, features: Features) -> dict[str, np.ndarray]:
        chunks = (features[start : start + CHUNK] for start in range(0, features.shape[0], CHUNK))
        parts = [self._panel.opinions(model["views"], self._encoded(model, c), {}) for c in chunks]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def _registered(self, model: Params, features: Any) -> Any:
        if "taught" not in model:
            return None
        return taught_nodes.registered(model["taught"], features), model["taught"]["codes"]

    def _outputs(
        self, model: Params, spread: Spread, own: dict[str, Any], labels: Any, wanted: Any
    ) -> Any:
        """A node that no taught label reaches has weights that were chosen without any."""
        smoothed = spreading.smoothed(spread, own, self._parts.hops)
        opinions = {name: values[wanted] for name, values in smoothed}
        outputs = mixed(model["mixes"]["features"], opinions)
        if labels is not None:
            heard, is_reached = self._label_opinions(model, spread, own, labels, wanted)
            with_labels = mixed(model["mixes"]["all"], opinions | heard)
            outputs = array_module(outputs).where(is_reached, with_labels, outputs)
        return model["baseline"] + outputs

    def _label_opinions(
        self, model: Params, spread: Spread, own: dict[str, Any], labels: Any, wanted: Any
    ) -> tuple[dict[str, Any], Any]:
        """What `labels`, as nodes and codes, say of the `wanted` ones, and whether any arrives."""
        taught, (nodes, codes) = model["taught"], labels
        logits: Any = sum(own.values()) / len(own)
        goals = self._target.goals(codes, logits.shape[1]) - model["baseline"]
        masses = taught["masses"][self._target.groups(codes)][:, None]
        xp = array_module(goals, masses)
        rows = xp.hstack([goals, masses, xp.ones_like(masses)])
        table = taught_nodes.label_table(nodes, rows, len(logits))
        table = table / xp.maximum(table[:, -1:], 1)
        goals, masses, hops = table[:, :-2], table[:, -2:-1], self._parts.label_hops
        opinions, is_reached = {}, False
        for name, means, arrives in spreading.spread_labels(
            spread, goals, masses, taught["density"], hops
        ):
            opinions[name], is_reached = means[wanted], is_reached | arrives[wanted]
        if not self._target.is_numeric:
            centred = {name: v - v.mean(axis=1, keepdims=True) for name, v in opinions.items()}
            opinions = {name: LABEL_LOGITS * values for name, values in centred.items()}
            opinions[PATTERN] = spreading.label_pattern(spread, goals, logits)[wanted]
        return opinions, is_reached

    def _mixes(
        self, model: Params, task: Items, solved: Solved, nodes: np.ndarray, probes: np.ndarray
    ) -> tuple[Params, dict[str, float]]:
        """The weights without labels and with them. `probes` are positions in `nodes`."""
        spread, wanted = spreading.host_spread(task.graphs), nodes[probes]
        own = self._own_opinions(model, task.graphs.features)
        for name, values in own.items():
            values[wanted] = solved.opinions[name]
        smoothed = spreading.smoothed(spread, own, self._parts.hops)
        opinions = {name: values[wanted] for name, values in smoothed}
        usual = dict.fromkeys(opinions, 1 / len(opinions))
        mixes = {"features": self._panel.mix(solved, opinions, usual)}
        if "taught" in model:
            for fold, heard in self._hidden_in_turn(model, spread, own, nodes, probes):
                for name, values in heard.items():
                    opinions.setdefault(name, np.zeros((len(probes), values.shape[1])))
                    opinions[name][fold] = values
            hops = range(1, self._parts.label_hops + 1)
            usual = dict.fromkeys(opinions, 0.0) | usual
            usual |= {at_hops("labels", hop): 1 / len(hops) for hop in hops}
            mixes["all"] = self._panel.mix(solved, opinions, usual)
        return mixes, influences(mixes.get("all", mixes["features"]), opinions)

    def _hidden_in_turn(
        self, model: Params, spread: Spread, own: dict[str, Any], nodes: Any, probes: np.ndarray
    ) -> Iterator[tuple[np.ndarray, dict[str, Any]]]:
        """Folds of the probes, each with what the labels of all other nodes say of it."""
        folds = max(-(-FOLDS * len(probes) // len(nodes)), 1)
        for fold in np.array_split(np.arange(len(probes)), folds):
            hidden = nodes[probes[fold]]
            shown = np.where(np.isin(nodes, hidden), -1, nodes)
            codes = model["taught"]["codes"]
            yield fold, self._label_opinions(model, spread, own, (shown, codes), hidden)[0]
