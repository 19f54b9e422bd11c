"""The default learner where each item brings its own graph, so that its encodings never change."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np
from scipy import sparse

from ugcl_jax.errors import notify
from ugcl_jax.graphs.collection import DESCRIPTORS, GraphSet, Items
from ugcl_jax.graphs.devices import mesh_of
from ugcl_jax.graphs.padded import GraphsTuple
from ugcl_jax.methods.contract import Info, Learner, Purpose, State, check_scenario, key_for
from ugcl_jax.methods.settings import Settings
from ugcl_jax.methods.targets import target_of
from ugcl_jax.methods.views.item_views import ItemViews
from ugcl_jax.methods.views.keeping import Examples, distinct, evenly
from ugcl_jax.methods.views.panel import Encodings, Panel, influences, mixed
from ugcl_jax.methods.views.recall import recalled, remembered
from ugcl_jax.methods.views.tally import CHUNK, PROBES, baseline, examples_of, tallied
from ugcl_jax.models.encoders.ranged_features import edge_width, has_own_scale
from ugcl_jax.models.params import Params
from ugcl_jax.models.ranges import widened

LEAST_KEPT = 32
"""Fewer items than this would choose worse than a lesson's own do, and none is kept."""


def item_learner(settings: Settings, parts: ItemViews) -> Learner:
    """Every item enters the views' statistics. Up to `keep` also serve the kernels and the mix."""
    target, embed = target_of(settings), parts.embedder(mesh_of(settings.devices))
    keep = parts.most_kept(settings.keep) if settings.keep >= LEAST_KEPT else 0

    def panel_of(model: Params, keeps_items: bool) -> Panel:
        views = parts.views(model).items()
        able = {name: view for name, view in views if view.readout.suits(target, keeps_items)}
        return Panel(able, target, settings.shrinkage, parts.size_power)

    def learn(state: State, task: Items) -> tuple[State, Info]:
        check_scenario(settings.scenario, task)
        model, task = state.model, task.compact()
        if model is None:
            model = _first_model(parts, key_for(state, Purpose.WEIGHTS), task.graphs)
        task = _as_read(model, task)
        model = _widened(model, task.graphs)
        state, codes = tallied(state, task, target)
        extras, (encodings, hashes) = dict(state.extras), embed(model, task)
        fresh, count = examples_of(hashes, codes, target), len(extras["counts"])

        earlier = Examples(**extras["examples"]) if "examples" in extras else None
        examples, places = distinct(earlier, fresh, state.classes)
        chosen, extras["quota"] = evenly(examples.groups, keep, extras.get("quota"))
        keeps_items, share = len(chosen) > 0, 1.0
        if not keeps_items:
            earlier, (examples, places) = None, distinct(None, fresh, state.classes)
            chosen = evenly(examples.groups, max(PROBES, count))[0]
            share = len(task) / extras["counts"].sum()
        stored = {} if earlier is None else extras["kept"] | model["kept"]
        examples, probed = examples.take(chosen), _gathered(stored, encodings, places[chosen])

        panel = panel_of(model, keeps_items)
        for start in range(0, len(task), CHUNK):
            part = {name: vectors[start : start + CHUNK] for name, vectors in encodings.items()}
            chunk = codes[start : start + CHUNK]
            extras["statistics"] = panel.updated(extras["statistics"], part, chunk, count)
        solved = panel.solved(extras, probed, examples, share)
        mixes = {"all": panel.mix(solved, solved.opinions, panel.usual_weights())}
        if DESCRIPTORS in panel.views:
            usual = panel.usual_weights(without=DESCRIPTORS)
            mixes["undescribed"] = panel.mix(solved, solved.opinions, usual)

        # What the kernels read is part of the model, and is not stored twice.
        read = {view.encoding for view in panel.views.values() if view.readout.reads_kept}
        model = model | {"views": solved.weights, "mixes": mixes, "baseline": baseline(state)}
        model["kept"] = {name: probed[name] for name in read}
        model["recall"] = remembered(target, probed, examples) if keeps_items else {}
        extras = {key: value for key, value in extras.items() if key not in ("examples", "kept")}
        if keeps_items:
            extras["examples"] = examples._asdict()
            extras["kept"] = {name: probed[name] for name in probed.keys() - read}
        extras["choices"] = solved.choices.made
        info = solved.info | {"views": influences(mixes["all"], solved.opinions), "unsettled": 0}
        return replace(state, model=model, extras=extras), info

    def outputs(model: Params, encodings: Encodings) -> Any:
        is_whole = DESCRIPTORS in encodings or "undescribed" not in model["mixes"]
        weights = model["mixes"]["all" if is_whole else "undescribed"]
        panel = panel_of(model, keeps_items=bool(model["kept"]))
        opinions = panel.opinions(model["views"], encodings, model["kept"])
        mix = model["baseline"] + mixed(weights, opinions)
        return mix + recalled(target, model["recall"], encodings, mix.shape[1])

    def predict(model: Params, graph: GraphsTuple) -> jax.Array:
        with jax.default_matmul_precision("float32"):
            return outputs(model, parts.encode(model, jax.tree.map(jax.numpy.asarray, graph)))

    def score(state: State, items: Items) -> np.ndarray:
        encodings = embed(state.model, _as_read(state.model, items.compact()))[0]
        chunks = (slice(start, start + CHUNK) for start in range(0, len(items), CHUNK))
        parts = ({name: rows[chunk] for name, rows in encodings.items()} for chunk in chunks)
        return np.concatenate([outputs(state.model, part) for part in parts])

    return Learner(State, learn, predict, score)


def _first_model(parts: ItemViews, key: jax.Array, graphs: GraphSet) -> Params:
    def no_rows(width: int) -> Params:
        return widened(None, np.zeros((0, width), np.float32))

    return {
        "encoders": parts.fit(key, graphs),
        "ranges": no_rows(graphs.width) if has_own_scale(graphs) else None,
        "edge_ranges": no_rows(edge_width(graphs)) if graphs.parents is None else None,
        "edge_width": np.array(edge_width(graphs), np.float32),
    }


def _widened(model: Params, graphs: GraphSet) -> Params:
    changed = {}
    if model["ranges"] is not None:
        changed["ranges"] = widened(model["ranges"], graphs.features)
    if graphs.edge_features is not None and model["edge_ranges"] is not None:
        changed["edge_ranges"] = widened(model["edge_ranges"], graphs.edge_features)
    return model | changed


def _as_read(model: Params, items: Items) -> Items:
    """`items` with salts as their parents, and no edge features unlike the first lesson's."""
    graphs, expected = items.graphs.as_parents(), int(model["edge_width"])
    if edge_width(graphs) != expected:
        if graphs.adjacency.nnz:
            notify(
                f"the first lesson had {expected} edge features, but this data has "
                f"{edge_width(graphs)}, so its edges count as alike; give it the same columns"
            )
        graphs = replace(graphs, edge_features=None)
    return replace(items, graphs=graphs)


def _gathered(stored: Encodings, fresh: Encodings, places: np.ndarray) -> Encodings:
    """The rows at `places`, which count through the `stored` encodings and then the `fresh`."""
    if not stored:
        return {name: rows[places] for name, rows in fresh.items()}
    gathered = {}
    for name, rows in stored.items():
        is_old = places < rows.shape[0]
        both = rows[places[is_old]], fresh[name][places[~is_old] - rows.shape[0]]
        is_sparse = any(map(sparse.issparse, both))
        joined = sparse.vstack(both, format="csr") if is_sparse else np.vstack(both)
        gathered[name] = joined[np.argsort(np.argsort(~is_old, kind="stable"))]
    return gathered
