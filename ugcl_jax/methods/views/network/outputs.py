"""One target's outputs in one graph, from the nodes' own opinions and the taught labels."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ugcl_jax.methods.views.network import spreading
from ugcl_jax.methods.views.network.spreading import LABEL_LOGITS, PATTERN, Spread, at_hops
from ugcl_jax.methods.views.network.taught_nodes import label_table
from ugcl_jax.methods.views.panel import Panel, Solved, mixed, target_in
from ugcl_jax.models.params import Params
from ugcl_jax.models.readouts.moments import array_module

FOLDS = 10
"""Nodes cannot be left out of the graph one by one, so a tenth at most is hidden at a time."""


@dataclass(frozen=True)
class NetworkOutputs:
    """Jittable, but for `mixes`.

    Attributes:
        part: the target's part of the model.
        own: by view, (N, C) the opinions of the nodes' own features.
        nodes: (M,) the node of each taught label, or -1; None if no label is kept.
    """

    part: Params
    spread: Spread
    own: dict[str, Any]
    nodes: Any
    hops: int
    label_hops: int

    def of(self, wanted: Any) -> Any:
        """A node that no taught label reaches has weights that were chosen without any."""
        opinions, mixes = self._smoothed(self.own, wanted), self.part["mixes"]
        outputs = mixed(mixes["features"], opinions)
        if self.nodes is None:
            return outputs
        heard, is_reached = self._heard(self.own, self.nodes, wanted)
        with_labels = mixed(mixes["all"], opinions | heard)
        return array_module(outputs).where(is_reached, with_labels, outputs)

    def mixes(
        self, panel: Panel, solved: Solved, probes: np.ndarray, taught: int
    ) -> tuple[Params, dict[str, Any]]:
        """The weights without labels and with them, and the opinions of the `probes` for the last.

        The probes are nodes, among so many `taught` ones in the graph.
        """
        folds = np.array_split(np.arange(len(probes)), max(-(-FOLDS * len(probes) // taught), 1))
        if self.nodes is None:
            # With no label kept, what the views have learnt of a node's neighbours stands in.
            parts = (self._smoothed(self._left_out(solved, probes, f), probes[f]) for f in folds)
            opinions = _joined(parts)
        else:
            own = self._left_out(solved, probes, slice(None))
            opinions = self._smoothed(own, probes)
        usual = dict.fromkeys(opinions, 1 / len(opinions))
        mixes = {"features": panel.mix(solved, opinions, usual)}
        if self.nodes is not None:
            shown = (np.where(np.isin(self.nodes, probes[f]), -1, self.nodes) for f in folds)
            each = zip(shown, folds, strict=True)
            opinions |= _joined(self._heard(own, nodes, probes[f])[0] for nodes, f in each)
            hops = range(1, self.label_hops + 1)
            usual = dict.fromkeys(opinions, 0.0) | usual
            usual |= {at_hops("labels", hop): 1 / len(hops) for hop in hops}
            mixes["all"] = panel.mix(solved, opinions, usual)
        return mixes, opinions

    def _left_out(self, solved: Solved, probes: np.ndarray, chosen: Any) -> dict[str, Any]:
        """The own opinions, where the `chosen` probes have those from without themselves."""
        own = {name: values.copy() for name, values in self.own.items()}
        for name, values in own.items():
            values[probes[chosen]] = solved.opinions[name][chosen]
        return own

    def _smoothed(self, own: dict[str, Any], wanted: Any) -> dict[str, Any]:
        smoothed = spreading.smoothed(self.spread, own, self.hops)
        return {name: values[wanted] for name, values in smoothed}

    def _heard(self, own: dict[str, Any], nodes: Any, wanted: Any) -> tuple[dict[str, Any], Any]:
        """What the labels at `nodes` say of the `wanted` ones, and whether any arrives."""
        taught, target = self.part["taught"], target_in(self.part)
        logits: Any = sum(own.values()) / len(own)
        goals = target.goals(taught["codes"], logits.shape[1]) - self.part.get("baseline", 0)
        masses = taught["masses"][target.groups(taught["codes"])][:, None]
        xp = array_module(goals, masses)
        table = label_table(nodes, xp.hstack([goals, masses, xp.ones_like(masses)]), len(logits))
        table = table / xp.maximum(table[:, -1:], 1)
        goals, masses = table[:, :-2], table[:, -2:-1]
        opinions, is_reached = {}, False
        for name, means, arrives in spreading.spread_labels(
            self.spread, goals, masses, taught["density"], self.label_hops
        ):
            opinions[name], is_reached = means[wanted], is_reached | arrives[wanted]
        if not target.is_numeric:
            centred = {name: v - v.mean(axis=1, keepdims=True) for name, v in opinions.items()}
            opinions = {name: LABEL_LOGITS * values for name, values in centred.items()}
            opinions[PATTERN] = spreading.label_pattern(self.spread, goals, logits)[wanted]
        return opinions, is_reached


def _joined(parts: Iterator[dict[str, Any]]) -> dict[str, Any]:
    listed = list(parts)
    return {name: np.concatenate([part[name] for part in listed]) for name in listed[0]}
