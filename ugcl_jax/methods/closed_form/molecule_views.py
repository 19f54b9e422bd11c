"""The default learner's views of molecules, and its recall of a kept molecule's own label."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from ugcl_jax.errors import InputError
from ugcl_jax.exact.coreset import Coreset, Features
from ugcl_jax.exact.fitting import View
from ugcl_jax.exact.kernels import KernelRidge
from ugcl_jax.exact.linear import Linear
from ugcl_jax.graphs.arrays import array_module, at, sums_at
from ugcl_jax.graphs.collection import SUBSTRUCTURES, TOKENS, GraphSet, Items
from ugcl_jax.graphs.hashing import mix, mix32, row_hashes
from ugcl_jax.graphs.molecules import (
    ATOM_FEATURES,
    ATOMS,
    CONDITIONS,
    DESCRIPTORS,
    PAIRS,
    Molecules,
)
from ugcl_jax.methods.closed_form.features import HostSource, Source
from ugcl_jax.methods.closed_form.graph_views import GraphViews, bit_hashes, folding
from ugcl_jax.methods.closed_form.views import CAUCHY, TANIMOTO, WIDE, Makers, Views, stack_outputs
from ugcl_jax.methods.contract import Purpose, State, key_for
from ugcl_jax.methods.settings import Settings
from ugcl_jax.models.params import Params, as_float32, host_generator
from ugcl_jax.models.temporal import append_relus

DRAWN = "atom counts as drawn"
"""Counts over all of a molecule's parts, and not only its parent, for a label that counts them."""

PROPERTIES = "properties"
"""A molecule's descriptors, and its damped atom counts."""

NAMED_DESCRIPTORS = 16
"""The first descriptors, such as logP. The others count types of atoms and bonds."""

RECALL_LOGITS = 4.0
"""The odds that a label is right are taken as about 50 to 1."""

RECALLED = {SUBSTRUCTURES, DESCRIPTORS}
"""The features that tell one molecule from another."""

ATOM_VIEWS = {ATOMS: View(ATOMS, WIDE, weight=0), DRAWN: View(DRAWN, WIDE, weight=0, rival=ATOMS)}


class RecallingViews(Views):
    """Views that `recall` a kept molecule's label when that very molecule is asked about."""

    def memorise(self, model: Params, coreset: Coreset, targets: list[str]) -> Params:
        # Under other conditions, a molecule's label says no more than a kernel makes of it.
        return {"recall": None if CONDITIONS in model else remember(coreset, targets)}

    def outputs(self, model: Params, source: Source) -> Any:
        totals = self.totals(model, source, model["ensemble"].targets)
        if model.get("recall") is not None:
            recalled = recall(model["recall"], self.compute(model, source, RECALLED))
            totals |= {name: totals[name] + logits for name, logits in recalled.items()}
        return stack_outputs(model, totals)


@dataclass(frozen=True)
class MoleculeViews(RecallingViews):
    """The fingerprint, descriptors and atom counts of a molecule's parent. No message is passed.

    Attributes:
        folded_bits: the fingerprint's width in the linear view, where items beyond `keep` count.
        units: the random ReLUs over the properties, whose weights are the model's `molecules`.
        conditions: the columns that say how a molecule was measured. They end each table that a
            kernel reads.
        has_pairs: adds a kernel on atom pairs. It pays only for a number, so a model that can
            never have one does without.
    """

    folded_bits: int
    units: int
    conditions: int = 0
    has_pairs: bool = False

    @property
    def similarities(self) -> dict[str, KernelRidge]:  # type: ignore[override]
        kernels = {SUBSTRUCTURES: TANIMOTO, PROPERTIES: CAUCHY}
        return {
            name: replace(kernel, conditions=self.conditions) for name, kernel in kernels.items()
        }

    def model(self, state: State, task: Items) -> Params:
        if state.model is not None:
            return state.model
        tables = task.graphs.take(task.index[:1]).graph_tables(with_costly=False)
        width = _properties(tables.get).shape[1] + self.conditions
        units = _random_units(key_for(state, Purpose.WEIGHTS), width, self.units)
        # The shape is static under jit.
        marks = as_float32(conditions=np.zeros(self.conditions)) if self.conditions else {}
        return {"molecules": units} | marks

    def views(self, model: Params) -> dict[str, View]:
        laplace = KernelRidge(kernel="laplace", for_classes=False, conditions=self.conditions)
        views = {
            PROPERTIES: View(PROPERTIES, Linear(), Partial(_append_units, model["molecules"])),
            "similar properties": View(PROPERTIES, self.similarities[PROPERTIES]),
            "similar descriptors": View(DESCRIPTORS, laplace),
            SUBSTRUCTURES: View(
                SUBSTRUCTURES, Linear(), folding(self.folded_bits, self.conditions)
            ),
            "similar substructures": View(SUBSTRUCTURES, self.similarities[SUBSTRUCTURES]),
        }
        if self.has_pairs:
            views["similar atom pairs"] = View(PAIRS, replace(laplace, kernel="tanimoto"))
        if self.conditions:
            views[CONDITIONS] = View(DESCRIPTORS, WIDE, _cross_conditions)
        return views | ATOM_VIEWS

    def features(self, model: Params, source: Source) -> Makers:
        def with_conditions(make: Callable[[], Any]) -> Any:
            if not self.conditions:
                return make()
            conditions = _table(source, CONDITIONS)
            return array_module(conditions).hstack([make(), conditions])

        makers = {
            SUBSTRUCTURES: partial(_table, source, SUBSTRUCTURES),
            DESCRIPTORS: partial(_named_descriptors, source),
            PROPERTIES: partial(_properties, partial(_table, source)),
        }
        if self.has_pairs:
            makers[PAIRS] = partial(_table, source, PAIRS)
        return {name: partial(with_conditions, make) for name, make in makers.items()} | {
            ATOMS: partial(_table, source, ATOMS),
            DRAWN: source.node_sums,
            TOKENS: source.tokens,
        }

    def hashes(self, source: HostSource, features: Features) -> np.ndarray:
        # Conditions are among the atoms' features.
        return mix(bit_hashes(_table(source, SUBSTRUCTURES)) + row_hashes(features[ATOMS]))


@dataclass(frozen=True)
class MoleculeGraphViews(GraphViews, RecallingViews):
    """The views of any graph, and those of a molecule's atom counts and of any descriptors.

    They serve where features are withheld or changed, and in models of format 2.
    """

    def fit(self, key: jax.Array, graphs: GraphSet) -> Params:
        encoders = super().fit(key, graphs)
        if DESCRIPTORS in graphs.tables:
            encoders[DESCRIPTORS] = _random_units(key, NAMED_DESCRIPTORS, self.descriptor_units)
        # An empty array marks molecules, and is static under jit.
        return encoders | as_float32(atoms=np.zeros(0))

    def views(self, model: Params) -> dict[str, View]:
        views = super().views(model)
        if (units := model["encoders"].get(DESCRIPTORS)) is not None:
            views[DESCRIPTORS] = View(DESCRIPTORS, Linear(), Partial(_append_units, units))
            views["similar descriptors"] = View(DESCRIPTORS, KernelRidge(for_classes=False))
        return views | ATOM_VIEWS

    def features(self, model: Params, source: Source) -> Makers:
        makers = super().features(model, source)
        if DESCRIPTORS in model["encoders"]:
            makers[DESCRIPTORS] = partial(_named_descriptors, source)
        return makers | {ATOMS: partial(_table, source, ATOMS), DRAWN: source.node_sums}


def views_of_molecules(
    settings: Settings, usual: GraphViews, model: Params | None, task: Items | None
) -> Views | None:
    """The views of a `model`, or else of a first `task`; None if it is not of molecules."""
    graphs = task.graphs if model is None and task is not None else None
    if "molecules" in (model or ()) or _has_fingerprints(graphs):
        # With few items kept, the linear view has to do the kernel's work.
        bits = usual.folded_bits * (2 if settings.keep < 2 * usual.folded_bits else 1)
        conditions = _condition_count(model or getattr(graphs, "tables", {}))
        has_pairs = settings.keep > 0 and (settings.regression or settings.multi_target)
        return MoleculeViews(bits, 2 * usual.descriptor_units, conditions, has_pairs)
    if isinstance(graphs, Molecules) or (model is not None and "atoms" in model["encoders"]):
        return MoleculeGraphViews(*(getattr(usual, each.name) for each in fields(usual)))
    return None


def remember(coreset: Coreset, targets: Collection[str]) -> Params | None:
    """Store what `recall` needs for some `targets` of classes; None unless molecules are kept."""
    if not (targets and len(coreset.keys) and coreset.features.keys() >= RECALLED):
        return None
    signatures, which = np.unique(_signatures(coreset.features), axis=0, return_inverse=True)
    votes = {
        name: sums_at(len(signatures), which.ravel(), coreset.responses[name]) for name in targets
    }
    logits = {
        n: RECALL_LOGITS * v / v.sum(axis=1, keepdims=True).clip(min=1) for n, v in votes.items()
    }
    return as_float32(signatures=signatures) | {"logits": as_float32(**logits)}


def recall(memory: Params, features: Features) -> dict[str, Any]:
    """By target, (K, C) logits to add for the labels of the very same molecule. Jittable.

    The weights are chosen for molecules that were left out. Alone, they may overrule the label of
    one that differs from a near twin, such as its mirror image.
    """
    asked, kept = _signatures(features), memory["signatures"]
    rows = array_module(asked, kept).searchsorted(kept[:, 0], asked[:, 0])
    is_same = (at(kept, rows) == asked).all(axis=1, keepdims=True)
    return {name: at(logits, rows) * is_same for name, logits in memory["logits"].items()}


def _named_descriptors(source: Source) -> Any:
    return _table(source, DESCRIPTORS)[:, :NAMED_DESCRIPTORS]


def _random_units(key: jax.Array, width: int, count: int) -> Params:
    """The weights of `count` ReLUs over `width` descriptors, for `_append_units`."""
    rng = host_generator(key)
    kernel = rng.normal(size=(width, count)) / np.sqrt(width)
    return as_float32(kernel=kernel, bias=rng.normal(size=count) / 2)


def _append_units(units: Params, descriptors: jax.Array) -> jax.Array:
    return append_relus(units, jnp.arcsinh(descriptors / 3) * 3)


def _has_fingerprints(graphs: GraphSet | None) -> bool:
    """Molecules of another width have had their features changed, which a fingerprint misses."""
    if graphs is None or SUBSTRUCTURES not in graphs.tables:
        return False
    return graphs.width == ATOM_FEATURES + _condition_count(graphs.tables)


def _condition_count(arrays: dict[str, Any]) -> int:
    return arrays[CONDITIONS].shape[-1] if CONDITIONS in arrays else 0


def _table(source: Source, name: str) -> Any:
    if (table := source.table(name)) is None:
        raise InputError(
            f"this model of molecules reads their {name}, which these graphs lack; read them "
            "from SMILES, and keep the globals that to_graphs_tuple gives"
        )
    return table


@Partial
def _cross_conditions(table: jax.Array) -> jax.Array:
    """Descriptors and conditions, and the product of each with each: an acid's slope in pH."""
    descriptors, conditions = jnp.split(table, [NAMED_DESCRIPTORS], axis=1)
    return jnp.hstack(
        [table, (descriptors[:, :, None] * conditions[:, None]).reshape(len(table), -1)]
    )


def _properties(table: Callable[[str], Any]) -> Any:
    xp = array_module(table(ATOMS))
    return xp.hstack([table(DESCRIPTORS), xp.arcsinh(table(ATOMS))])


def _signatures(features: Features) -> Any:
    """(K, 2) two hashes of 24 bits, which float32 holds exactly."""
    xp, words = array_module(features), features[SUBSTRUCTURES].astype(np.uint32)
    salts = mix32(np.arange(2 * words.shape[1], dtype=np.uint32)).reshape(2, -1) | 1
    size = xp.round(16 * features[DESCRIPTORS].sum(axis=1)).astype(np.int32).astype(np.uint32)
    hashes = [mix32((words * salt).sum(axis=1, dtype=np.uint32) + size) >> 8 for salt in salts]
    return xp.stack(hashes, axis=1).astype(np.float32)
