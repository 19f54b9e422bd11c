"""What a kind of item gives an exact learner: its features, and the readouts that read them.

`graph_views`, `molecule_views` and `node_views` have those of the default learner.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, TypeAlias

import numpy as np

from ugcl_jax.exact.coreset import Coreset, Features
from ugcl_jax.exact.ensemble import Ensemble
from ugcl_jax.exact.fitting import View
from ugcl_jax.exact.kernels import KernelRidge
from ugcl_jax.exact.linear import Linear
from ugcl_jax.exact.tiles import to_same_arrays
from ugcl_jax.graphs.arrays import array_module
from ugcl_jax.graphs.collection import GraphSet, Items
from ugcl_jax.methods.closed_form.features import HostSource, Source
from ugcl_jax.methods.contract import State
from ugcl_jax.methods.frozen import Frozen
from ugcl_jax.models.params import Params

Makers: TypeAlias = dict[str, Callable[[], Any]]
"""By name, what computes some features. Only those that a model reads are called."""

LEAST_KEPT = 32
"""Fewer items than this would tune worse than an update's own do, so none is kept then."""

WIDE = Linear(least=1e-8, most=10.0, standardise=True)
CAUCHY, TANIMOTO = KernelRidge(), KernelRidge(kernel="tanimoto")


class Views(ABC):
    """How an `ExactLearner` encodes one kind of item, and which readouts it gives them.

    Attributes:
        size_power: in choosing the weights, a class counts as its number of items to this power.
        tunes_on_kept: false if the leave-one-out samples come from a graph, so that the coreset
            needs only what novelty reads, and a censored label counts at its bound.
        similarities: by features, the kernels that find an item's nearest kept one.
    """

    size_power: ClassVar[float] = 0.0
    tunes_on_kept: ClassVar[bool] = True
    similarities: ClassVar[dict[str, KernelRidge]]

    @abstractmethod
    def model(self, state: State, task: Items) -> Params:
        """The state's model, or a first one, with encoders that are ready for `task`."""

    @abstractmethod
    def views(self, model: Params) -> dict[str, View]:
        """The members of the ensemble by name, the main one first."""

    @abstractmethod
    def features(self, model: Params, source: Source) -> Makers:
        """By name, functions that compute the features of a `source`. Jittable."""

    def compute(self, model: Params, source: Source, names: Any = None) -> Features:
        """Compute the features with these `names`, or all of them."""
        makers = self.features(model, source)
        return {name: make() for name, make in makers.items() if names is None or name in names}

    def blank_features(self, model: Params, coreset: Coreset) -> Features:
        """Tables as wide as the features, for a new target's statistics."""
        return coreset.features

    def totals(self, model: Params, source: Source, names: Collection[str]) -> dict[str, Any]:
        """For the targets with these `names`, the weighted sum of the views' logits."""
        targets = {name: model["ensemble"].targets[name] for name in names}
        ensemble = Ensemble(self.views(model), {})
        params = model["ensemble"]._replace(targets=targets)
        features = self.compute(model, source, ensemble.read_by(list(targets.values())))
        logits = ensemble.logits(*to_same_arrays(params, features))
        return {name: targets[name].total(by_view) for name, by_view in logits.items()}

    def outputs(self, model: Params, source: Source) -> Any:
        """(K, C) the outputs of all targets. Jittable."""
        return stack_outputs(model, self.totals(model, source, model["ensemble"].targets))

    def memorise(self, model: Params, coreset: Coreset, targets: list[str]) -> Params:
        """What a solved model stores of its coreset beside kernels, for `targets` of classes."""
        return {}

    def contents(self, model: Params, source: HostSource) -> np.ndarray:
        """(K,) hashes of all that the items' features depend on."""
        return self.hashes(source, self.compute(model, source)) + self.context(source.items)

    def hashes(self, source: HostSource, features: Features) -> np.ndarray:
        """(K,) the items' keys in the coreset, once all their `features` have been computed."""
        return np.sum([embedded.hashes for embedded in source.embedded.values()], axis=0)

    def kept(self, keep: int) -> int:
        """The size of the coreset. Without kernels, it only serves tuning and novelty."""
        return min(keep, getattr(self, "sample_size", keep)) * (keep >= LEAST_KEPT)

    def prepare(self, model: Params, items: Items) -> Items:
        """Change `items` to what the encoders are to see."""
        return items

    def context(self, items: Items) -> np.uint64:
        """A hash of what the features depend on beyond the items' own content."""
        return np.uint64(0)

    def scales_columns(self, graphs: GraphSet) -> bool:
        """Whether the encoders take the scale of a user's columns from many graphs."""
        return False

    def is_clipped(self, model: Params, items: Items) -> np.ndarray:
        """(K,) true for the items that would encode differently once ranges have widened."""
        return np.zeros(len(items), bool)

    def without_cells(self, model: Params, items: Items) -> Params:
        """Remove from `model` any single value of the `items` that it has stored."""
        return model


@dataclass(frozen=True)
class EncoderView(Views):
    """One frozen encoder with its readout."""

    frozen: Frozen
    readout: Linear
    sample_size: int

    similarities: ClassVar = {"embedding": CAUCHY}

    def model(self, state: State, task: Items) -> Params:
        return self.frozen.model(state, task)

    def views(self, model: Params) -> dict[str, View]:
        return {"embedding": View("embedding", self.readout)}

    def features(self, model: Params, source: Source) -> Makers:
        return {"embedding": partial(source.encode, self.frozen, model)}

    def kept(self, keep: int) -> int:
        return self.sample_size

    def context(self, items: Items) -> np.uint64:
        return self.frozen.context(items)


def stack_outputs(model: Params, totals: dict[str, Any]) -> Any:
    """Turn each target's summed logits into outputs, side by side as a state's classes are."""
    xp, columns, targets = array_module(totals), model["columns"], model["ensemble"].targets
    outputs = [targets[n].head.outputs(totals[n])[:, : len(columns[n])] for n in columns]
    return xp.hstack(outputs)[:, xp.argsort(xp.concatenate(list(columns.values())))]
