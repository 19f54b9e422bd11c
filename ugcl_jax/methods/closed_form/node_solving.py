"""Solves the targets of a large graph: the views' readouts, and then the stacking weights.

The candidates are each view after each hop, the labels after each hop, and for classes with few
labels the class means. They are weighed on labelled nodes whose own labels are hidden.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from ugcl_jax import metrics
from ugcl_jax.exact.coreset import Coreset, Features
from ugcl_jax.exact.ensemble import EnsembleParams, EnsembleState
from ugcl_jax.exact.fitting import HeldOut, Solved, TargetFit, TargetParams
from ugcl_jax.exact.propagation import (
    MEANS,
    ClassMeans,
    Edges,
    PropagatedLabels,
    Propagation,
    at_hops,
    centre,
)
from ugcl_jax.exact.stacking import LEAST_SAMPLES, MOST_SAMPLES, Tuner
from ugcl_jax.graphs.collection import GraphSet, Items
from ugcl_jax.graphs.indexing import ranks_within
from ugcl_jax.methods.closed_form import labelled_nodes
from ugcl_jax.methods.closed_form.calibration import Check
from ugcl_jax.methods.closed_form.node_views import (
    ROWS,
    SURROUNDINGS,
    LargeGraphViews,
    blur_surroundings,
    without_edges,
)
from ugcl_jax.methods.closed_form.solving import Solver
from ugcl_jax.methods.closed_form.state import Labels, Pending
from ugcl_jax.methods.contract import Info, State
from ugcl_jax.models.params import Params, as_float32

LEAST_GAIN = 0.005
"""What the surroundings must gain beside the labels, in Brier score or a number's log error.

Means over several hops can tell communities apart by noise, which holds in no later graph.
"""

FEW_SHOTS, MEANS_WEIGHT = 10, 4.0
"""The class means join in while some class has this few labels, and start from this weight.

The views of a node's own features have 1 together, and so have the propagated labels.
"""

MOST_WORK = 5e7
"""Class means take many passes, so not beyond this many features and edges times classes."""


@dataclass(frozen=True)
class NodeSolver(Solver):
    """Tunes on the labelled nodes that the `task`'s graph has.

    Without a task, as in a merge, the earlier choices stay. `propagated` collects each target's
    labels as it is solved.
    """

    views: LargeGraphViews
    task: Items | None
    propagated: dict[str, Any] = field(default_factory=dict)

    def solve(self) -> tuple[State, Info]:
        """Also store the labels. A target with no node in this graph waits for the next one."""
        state, info = super().solve()
        exact, model = state.extras, state.model
        if not self.settings.keep or exact.nodes is None:
            exact = exact._replace(nodes=None, labels={})
            return replace(state, model=model | {"propagated": {}}, extras=exact), info
        model |= {"propagated": self.propagated, "labelled": labelled_nodes.to_params(exact.nodes)}
        if SURROUNDINGS in (kept := exact.coreset.features):
            kept = kept | {SURROUNDINGS: blur_surroundings(model, kept[SURROUNDINGS])}
            ensemble = EnsembleState(exact.statistics, exact.coreset._replace(features=kept))
            exact = exact._replace(ensemble=ensemble)
        waiting = {n: 0 for n in self.exact.changes.gained if not (self._nodes_of(n) >= 0).any()}
        exact = exact._replace(pending=Pending(waiting) if waiting else None)
        return replace(state, model=model, extras=exact), info

    def solve_target(
        self, name: str, earlier: TargetParams | None
    ) -> tuple[TargetParams, HeldOut | None]:
        before = self.state.model.get("propagated", {}).get(name)
        if name not in self.exact.changes.gained:
            assert earlier is not None
            self.propagated[name] = before and self._labels(name, earlier, before)
            return earlier, None
        fit, nodes, share = self._samples(name)
        solved = fit.solve_views(self.shrinkage, share, earlier)
        labels = self._labels(name, solved.params, before) if self.settings.keep else None
        if (self._nodes_of(name) >= 0).any():
            params, held_out, labels = self._tune(name, fit, solved, nodes, earlier, labels)
        else:
            assert earlier is not None
            params, held_out = self._keep_choices(name, fit, solved, earlier)
        self.propagated[name] = labels
        return params, held_out

    def counts(self, name: str) -> np.ndarray:
        """(C,) of all a target's labels, of which the statistics may have only a sample."""
        counts = super().counts(name)
        return self.exact.label_counts(name, len(counts)) if self.settings.keep else counts

    def check(
        self, name: str, classes: tuple[str, ...], params: TargetParams, held_out: HeldOut
    ) -> tuple[Check, Info]:
        check, estimate = self.estimate(name, classes, params, held_out)
        earlier = self.exact.checks.get(name, {})
        # Without a graph, or for a number without kept nodes, the earlier check stands.
        if classes:
            stands = self.task is None and len(earlier.get("calibration", ())) == 2 + len(classes)
        else:
            stands = self.task is None or not len(self.exact.ids)
        return earlier if stands and not check else check, estimate

    @cached_property
    def _found(self) -> np.ndarray:
        """(M,) each labelled node's number in the graph, or -1."""
        nodes = self.exact.nodes
        return labelled_nodes.find_by_id(nodes.keys, self.task) if nodes else np.zeros(0, int)

    @cached_property
    def _inputs(self) -> Features:
        if self.task is None:
            return self.views.blank_inputs(self.state.model, self.exact.coreset)
        return self.views.inputs(self.state.model, self.task.graphs)

    def _rows_of(self, name: str) -> np.ndarray:
        """The place among the labelled nodes of each of a target's labels."""
        labels, nodes = self.exact.labels.get(name, Labels()), self.exact.nodes
        return np.zeros(0, int) if nodes is None else nodes.rows_of(labels.hashes)

    def _nodes_of(self, name: str) -> np.ndarray:
        """The node of the graph that has each of a target's labels, or -1."""
        return self._found[self._rows_of(name)]

    def _labels(
        self, name: str, params: TargetParams, earlier: PropagatedLabels | None
    ) -> PropagatedLabels:
        """A target's labels as they are now, with what was chosen `earlier`."""
        objective, codes = self.ensemble.objectives[name], self.exact.labels[name].codes
        if objective.is_number:
            head = params.head
            codes = objective.fitted(objective.responses(codes)) @ head.used - head.baseline
        counts = self.counts(name)
        masses = np.sqrt(counts[counts > 0].mean() / counts[counts > 0])
        now = as_float32(rows=self._rows_of(name), codes=codes, masses=masses)
        return (earlier or PropagatedLabels(**now, density=0, unreached={}))._replace(**now)

    def _samples(self, name: str) -> tuple[TargetFit, np.ndarray, float]:
        """Set up a target on a sample of its nodes. Also returns them, and the `Tuner`'s share.

        Only a node that still has the features that it was trained with can be left out.
        """
        labels, nodes = self.exact.labels.get(name, Labels()), self._nodes_of(name)
        objective, is_same = self.ensemble.objectives[name], nodes >= 0
        if self.task is not None:
            is_same &= labelled_nodes.node_hashes(self.task, nodes) == labels.hashes
        ranks = ranks_within(labels.codes[is_same] * (not objective.is_number))
        last = np.sort(np.r_[ranks, len(ranks)])[min(self.views.probes, MOST_SAMPLES, len(ranks))]
        chosen = np.flatnonzero(is_same)[ranks < max(last, 1)]
        keys, firsts = np.unique(labels.hashes[chosen], return_index=True)
        nodes = nodes[chosen[firsts]]
        features = self.views.expand(self.state.model, self._inputs, nodes)
        samples = Coreset(keys, features, {name: labels.responses_of(keys, objective)})
        fit = self.ensemble.target_fit(self.exact.ensemble, name, samples)
        share = min(is_same.sum() / objective.counts(fit.totals).sum(), 1)
        return fit, nodes[fit.rows[:MOST_SAMPLES]], share

    def _tune(
        self,
        name: str,
        fit: TargetFit,
        solved: Solved,
        samples: np.ndarray,
        earlier: TargetParams | None,
        labels: PropagatedLabels | None,
    ) -> tuple[TargetParams, HeldOut, PropagatedLabels | None]:
        """Weigh all candidates on the `samples`, and again for nodes that no label reaches."""
        assert self.task is not None
        graphs, tuner, former = self.task.graphs, solved.tuner, earlier and earlier.weights
        present, edges = int(np.sum(self._nodes_of(name) >= 0)), Edges.of_host(graphs)
        if labels is not None:
            labels = labels._replace(**as_float32(density=present / graphs.node_count))
        samples = samples[is_sample := tuner.samples.weights > 0]
        widths = {name: int(np.sum(fit.objective.counts(fit.totals) > 0))}
        alone = EnsembleParams({name: solved.params}, {})
        of_nodes = self.views.node_logits(self.state.model, alone, widths, self._inputs)[name]
        if self.exact.changes.gained.keys() <= {name, *self.propagated}:
            vars(self).pop("_inputs")  # No other target will read them, and propagation needs room.
        hops = self.views.hops, self.views.label_hops
        propagation = Propagation(solved.params, labels, edges, of_nodes, self._found, hops)
        left_out = {view: logits[is_sample] for view, logits in solved.logits.items()}
        smoothed, of_labels = (
            {key: _pad_samples(rows, solved) for key, rows in part.items()}
            for part in propagation.held_out(samples, left_out, present)
        )
        usual = {
            at_hops(v, hop): fit.views[v].weight for v in of_nodes for hop in range(hops[0] + 1)
        }
        usual = {key: weight / sum(usual.values()) for key, weight in usual.items()}
        usual |= dict.fromkeys(of_labels, 0.0)
        usual |= {at_hops("labels", hop + 1): 1 / hops[1] for hop in range(hops[1])}
        if tuner.can_choose and (responses := self._few_shot_responses(name, graphs)) is not None:
            solved, of_means = self._add_class_means(solved, responses, samples, graphs, edges)
            smoothed |= of_means
            usual |= dict.fromkeys(of_means, MEANS_WEIGHT / len(of_means))
        params, logits = solved.params, smoothed | of_labels
        if labels is None:
            weights = _weigh_rescaled(fit, tuner, logits, usual, former)
        else:
            weights = fit.weigh(tuner, logits, usual, {}, former)
        others = _without_surroundings(logits)
        if len(others) < len(logits) and tuner.can_choose:
            plain = fit.weigh(tuner, others, usual, {}, former)
            loss = tuner.loss(params._replace(weights=weights).total(logits))
            if loss > tuner.loss(params._replace(weights=plain).total(others)) - LEAST_GAIN:
                weights, logits, smoothed = plain, others, _without_surroundings(smoothed)
                params = params._replace(readouts=_without_surroundings(params.readouts))
        if labels is not None:
            unreached = fit.weigh(tuner, smoothed, usual, {}, labels.unreached)
            score = _score(fit.finish(solved, unreached, smoothed)[1], fit.objective.is_number)
            labels = labels._replace(unreached=unreached, **as_float32(alone=score))
        return *fit.finish(solved._replace(params=params), weights, logits), labels

    def _keep_choices(
        self, name: str, fit: TargetFit, solved: Solved, earlier: TargetParams
    ) -> tuple[TargetParams, HeldOut]:
        """Without a node to tune by, keep the `earlier` weights. Class means are of kept nodes."""
        none = dict.fromkeys(earlier.weights, np.zeros((0, solved.logits["units"].shape[1])))
        params, held_out = fit.finish(solved, earlier.weights, none)
        readouts, coreset = params.readouts, self.exact.coreset
        if SURROUNDINGS not in earlier.weights:
            readouts = _without_surroundings(readouts)
        if MEANS in earlier.readouts:
            rows = self.views.comparable(self.state.model, coreset.features[ROWS])
            responses = coreset.responses[name][:, self.counts(name) > 0].astype(np.float32)
            means = ClassMeans(rows, Edges.of_host(without_edges(rows))).solve(responses)
            readouts = readouts | {MEANS: earlier.readouts[MEANS] | means}
        return params._replace(readouts=readouts, tuning=earlier.tuning), held_out

    def _few_shot_responses(self, name: str, graphs: GraphSet) -> np.ndarray | None:
        """(N, C) one-hot labels of the graph's nodes, or zeros; None if class means do not suit."""
        if ROWS not in self.exact.coreset.features or name in self.exact.numbers:
            return None
        nodes, counts = self._nodes_of(name), self.counts(name)
        counts, codes = counts[counts > 0], self.exact.labels[name].codes.astype(int)
        work = (graphs.features.size + graphs.adjacency.nnz) * len(counts)
        if counts.min() > FEW_SHOTS or work > MOST_WORK:
            return None
        responses = np.zeros((graphs.node_count, len(counts)), np.float32)
        responses[nodes[nodes >= 0], codes[nodes >= 0]] = 1
        return responses if responses.any(axis=0).all() else None

    def _add_class_means(
        self,
        solved: Solved,
        responses: np.ndarray,
        samples: np.ndarray,
        graphs: GraphSet,
        edges: Edges,
    ) -> tuple[Solved, dict[str, np.ndarray]]:
        """Add the class means as a readout. Also returns the samples' logits after each hop."""
        means = ClassMeans(self.views.comparable(self.state.model, graphs.features), edges)
        by_hop = means.held_out(responses, samples, self.views.hops)
        outputs = [_pad_samples(centre(rows), solved) for rows in by_hop]
        logarithm = solved.tuner.calibration(np.mean(outputs, axis=0), None)[0]
        scale = as_float32(scale=np.exp(logarithm))
        readouts = solved.params.readouts | {MEANS: means.solve(responses) | scale}
        logits = {at_hops(MEANS, hop): rows * scale["scale"] for hop, rows in enumerate(outputs)}
        return solved._replace(params=solved.params._replace(readouts=readouts)), logits


def _weigh_rescaled(
    fit: TargetFit, tuner: Tuner, logits: Params, usual: Params, former: Params | None
) -> Params:
    """Weigh the views, each at its own best temperature if that is lower.

    Without labels to propagate, a view that says nothing of a node itself may still recall its
    neighbours. The prior would hold such faint logits down.
    """
    scales = dict.fromkeys(logits, 1.0)
    if tuner.can_choose and not tuner.head.is_number:
        scales = {n: max(np.exp(tuner.calibration(rows, None)[0]), 1) for n, rows in logits.items()}
    scaled = {name: rows * scales[name] for name, rows in logits.items()}
    before = former and {name: weight / scales.get(name, 1) for name, weight in former.items()}
    weights = fit.weigh(tuner, scaled, usual, {}, before)
    return as_float32(**{name: weight * scales[name] for name, weight in weights.items()})


def _score(held_out: HeldOut, is_number: bool) -> float:
    """The RMSE or macro accuracy of the samples; 0 if they are too few."""
    outputs, labels = held_out.outputs[held_out.is_sample], held_out.labels[held_out.is_sample]
    if len(labels) < LEAST_SAMPLES:
        return 0
    if is_number:
        return metrics.number_scores(labels, outputs[:, 0])["rmse"] or 0
    return metrics.macro_accuracy(labels, outputs.argmax(axis=1)) or 0


def _without_surroundings(by_view: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in by_view.items() if not name.startswith(SURROUNDINGS)}


def _pad_samples(rows: np.ndarray, solved: Solved) -> np.ndarray:
    """Give the `rows` of the samples that count the shape of the views' logits, with zeros."""
    table = np.zeros(solved.logits["units"].shape, np.float32)
    table[solved.tuner.samples.weights > 0, : rows.shape[1]] = rows
    return table
