"""One target's outputs in one graph, from the nodes' own opinions and the taught labels."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from ugcl_jax.graphs.arrays import array_module
from ugcl_jax.methods.views.network import spreading
from ugcl_jax.methods.views.network.spreading import LABEL_LOGITS, PATTERN, Spread, at_hops
from ugcl_jax.methods.views.network.taught_nodes import label_table
from ugcl_jax.methods.views.network.timing import TIMING, timing_opinion
from ugcl_jax.methods.views.panel import Panel, Solved, target_in
from ugcl_jax.models.params import Params

FOLDS = 10
"""Nodes cannot be left out of the graph one by one, so a tenth at most is hidden at a time."""


@dataclass(frozen=True)
class NetworkOutputs:
    """Jittable, but for `mixes`.

    Attributes:
        part: the target's part of the model.
        own: by view, (N, C) the opinions of the nodes' own features.
        nodes: (M,) the node of each taught label, or -1; None if no label is kept.
        timing: (N, D) when each node is active, if the edges have times.
    """

    part: Params
    spread: Spread
    own: dict[str, Any]
    nodes: Any
    hops: int
    label_hops: int
    timing: Any = None

    def of(self, wanted: Any) -> Any:
        """A node that no taught label reaches has weights that were chosen without any."""
        mixes = self.part["mixes"]

        def smoothed(weights: Params) -> Any:
            return spreading.smoothed_mix(self.spread, self.own, weights, self.hops, wanted)

        if self.nodes is None:
            return smoothed(mixes["features"])
        # Each opinion is as large as the outputs, so they are added up as they come.
        outputs, is_reached = smoothed(mixes["all"]), False
        for name, opinion, arrives in self._heard(self.nodes, wanted):
            outputs += mixes["all"].get(name, 0) * opinion
            is_reached |= arrives
            del opinion
        xp = array_module(outputs)
        if xp is np and np.all(is_reached):
            return outputs
        return xp.where(is_reached, outputs, smoothed(mixes["features"]))

    def mixes(
        self, panel: Panel, solved: Solved, probes: np.ndarray, taught: int
    ) -> tuple[Params, dict[str, Any]]:
        """The weights without labels and with them, and the opinions of the `probes` for the last.

        The probes are nodes, among so many `taught` ones in the graph.
        """
        folds = np.array_split(np.arange(len(probes)), max(-(-FOLDS * len(probes) // taught), 1))
        if self.nodes is None:
            # With no label kept, what the views have learnt of a node's neighbours stands in.
            opinions = _joined(self._smoothed_without(solved, probes, fold) for fold in folds)
        else:
            opinions = self._smoothed_without(solved, probes, slice(None))
        usual = dict.fromkeys(opinions, 1 / len(opinions))
        mixes = {"features": panel.mix(solved, opinions, usual)}
        if self.nodes is not None:
            with self._left_out(solved, probes, slice(None)):
                opinions |= _joined(self._heard_without(probes[fold]) for fold in folds)
            hops = range(1, self.label_hops + 1)
            usual = dict.fromkeys(opinions, 0.0) | usual
            usual |= {at_hops("labels", hop): 1 / len(hops) for hop in hops}
            mixes["all"] = panel.mix(solved, opinions, usual)
        return mixes, opinions

    @contextmanager
    def _left_out(self, solved: Solved, probes: np.ndarray, chosen: Any) -> Iterator[None]:
        """Meanwhile, the `chosen` probes have their own opinions from without themselves.

        They are swapped in place, as a copy of all nodes' opinions would double the memory.
        """
        nodes = probes[chosen]
        before = {name: values[nodes] for name, values in self.own.items()}
        try:
            for name, values in self.own.items():
                values[nodes] = solved.opinions[name][chosen]
            yield
        finally:
            for name, values in self.own.items():
                values[nodes] = before[name]

    def _smoothed_without(self, solved: Solved, probes: np.ndarray, chosen: Any) -> dict[str, Any]:
        opinions: dict[str, Any] = {}
        with self._left_out(solved, probes, chosen):
            for name, values in self.own.items():
                opinions.update(
                    spreading.smoothed(self.spread, name, values, self.hops, probes[chosen])
                )
        return opinions

    def _heard_without(self, hidden: np.ndarray) -> dict[str, Any]:
        shown = np.where(np.isin(self.nodes, hidden), -1, self.nodes)
        return {name: opinion for name, opinion, _ in self._heard(shown, hidden)}

    def _heard(self, nodes: Any, wanted: Any) -> Iterator[tuple[str, Any, Any]]:
        """By view, what the labels at `nodes` say of the `wanted` ones, and whether any arrives."""
        is_numeric, (goals, masses) = target_in(self.part).is_numeric, self._labels_at(nodes)
        for name, means, arrives in spreading.spread_labels(
            self.spread, goals, masses, self.part["taught"]["density"], self.label_hops, wanted
        ):
            if not is_numeric:
                means -= means.mean(axis=1, keepdims=True)
                means *= LABEL_LOGITS
            yield name, means, arrives
            del means
        if not is_numeric:
            yield PATTERN, spreading.label_pattern(self.spread, goals, self.own, wanted), False
        if self.timing is not None:
            opinion = timing_opinion(self.timing, goals, masses, wanted)
            yield TIMING, opinion * (1 if is_numeric else LABEL_LOGITS), False

    def _labels_at(self, nodes: Any) -> tuple[Any, Any]:
        """(N, C) each node's mean label or zeros, and (N, 1) how much that weighs."""
        taught, target = self.part["taught"], target_in(self.part)
        count, width = next(iter(self.own.values())).shape
        goals = target.goals(taught["codes"], width) - self.part.get("baseline", 0)
        masses = taught["masses"][target.groups(taught["codes"])][:, None]
        xp = array_module(goals, masses)
        copies = xp.maximum(label_table(nodes, xp.ones_like(masses), count), 1)
        return label_table(nodes, goals, count) / copies, label_table(nodes, masses, count) / copies


def _joined(parts: Iterator[dict[str, Any]]) -> dict[str, Any]:
    listed = list(parts)
    return {name: np.concatenate([part[name] for part in listed]) for name in listed[0]}
