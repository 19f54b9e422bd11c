"""The default learner where each item brings its own graph, so that its encodings never change."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from ugcl_jax.graphs.collection import DESCRIPTORS, Items, take_rows
from ugcl_jax.graphs.devices import mesh_of
from ugcl_jax.graphs.padded import GraphsTuple
from ugcl_jax.methods.contract import Info, Learner, State, check_scenario
from ugcl_jax.methods.labelling import TargetOutputs, labelling_of
from ugcl_jax.methods.settings import Settings
from ugcl_jax.methods.views.items.recall import recalled, remembered
from ugcl_jax.methods.views.items.views import ItemViews
from ugcl_jax.methods.views.keeping import Encodings, Examples, Pool, distinct, refilled
from ugcl_jax.methods.views.novelty import Likeness
from ugcl_jax.methods.views.panel import Panel, in_columns, mixed, opinions_of, target_in
from ugcl_jax.methods.views.tally import CHUNK, PROBES, Share, tallied
from ugcl_jax.models.params import Params, as_float32


class ItemLearner:
    """Every item enters the views' statistics. Up to `keep` also serve the kernels and the mix.

    A lesson solves only the targets that it teaches, and any that has lost kept items to it. Of
    such a target it leaves the views that go by sums, which other targets' items could only blur.
    """

    def __init__(self, settings: Settings, parts: ItemViews) -> None:
        self._settings, self._parts, self._labelling = settings, parts, labelling_of(settings)
        self._embed, self._keep = (
            parts.embedder(mesh_of(settings.devices)),
            parts.kept(settings.keep),
        )

    def learner(self) -> Learner:
        return Learner(State, self.learn, self.predict, self.score, novelty=self.novelty)

    def learn(self, state: State, task: Items) -> tuple[State, Info]:
        check_scenario(self._settings.scenario, task)
        task, earlier = task.compact(), _pool_of(state)
        model = self._parts.model(state, task)
        views, (encodings, hashes) = self._parts.views(model), self._embed(model, task)
        state, shares = tallied(state, task, self._labelling, views, lambda at: _cut(encodings, at))
        extras, outputs = state.extras, self._labelling.outputs(state.classes)
        fresh = Pool(hashes, task.item_ids(), np.ones(len(task)), encodings)
        pool, examples = self._refilled(extras, earlier, fresh, shares)
        keeps_items, targets, infos = extras["quota"] > 0, {}, {}
        for name, tally in extras["targets"].items():
            before, own = tally.pop("examples", None), examples[name]
            if keeps_items:
                tally["examples"] = own._asdict()
            is_whole = not before or (keeps_items and np.array_equal(before["hashes"], own.hashes))
            if name in shares or not is_whole:
                lesson = len(shares[name].rows) if name in shares else 0
                share = 1.0 if keeps_items else lesson / tally["counts"].sum()
                standing = {} if lesson else _standing(model["targets"][name], tally, before, own)
                held = pool, own, standing
                targets[name], infos[name] = self._solved(
                    extras, model, name, outputs[name], held, share
                )
            elif earlier is not None and keeps_items:
                moves = pool.rows(earlier.hashes), len(pool.hashes)
                targets[name] = self._placed(model, model["targets"][name], *moves)
            else:
                targets[name] = model["targets"][name]

        # What the kernels read is part of the model, and is not stored twice.
        read = {view.encoding for view in views.values() if view.readout.reads_kept and keeps_items}
        model = model | {"targets": targets, "kept": {name: pool.encodings[name] for name in read}}
        extras.pop("pool", None)
        if keeps_items:
            rest = {name: rows for name, rows in pool.encodings.items() if name not in read}
            extras["pool"] = pool._replace(encodings=rest)._asdict()
        return replace(state, model=model), self._labelling.info(infos) | {"unsettled": 0}

    def predict(self, model: Params, graph: GraphsTuple) -> jax.Array:
        with jax.default_matmul_precision("float32"):
            graph = jax.tree.map(jax.numpy.asarray, graph)
            return self._outputs(model, self._parts.encode(model, graph))

    def score(self, state: State, items: Items) -> np.ndarray:
        encodings = self._embed(state.model, items.compact())[0]
        chunks = (_cut(encodings, slice(at, at + CHUNK)) for at in range(0, len(items), CHUNK))
        return np.concatenate([self._outputs(state.model, chunk) for chunk in chunks])

    def novelty(self, state: State, items: Items) -> tuple[np.ndarray, np.ndarray]:
        likeness = Likeness(self._parts.likeness, _pool_of(state))
        distances, rows = likeness.nearest(self._embed(state.model, items.compact())[0])
        return likeness.novelty(distances), likeness.pool.ids[rows]

    def _refilled(
        self, extras: dict[str, Any], earlier: Pool | None, fresh: Pool, shares: Mapping[str, Share]
    ) -> tuple[Pool, dict[str, Examples]]:
        """The items to solve by, and each target's among them. Sets the `quota` in `extras`.

        If that is 0, nothing can be kept, and they are some of the lesson's own.
        """
        tallies = extras["targets"]

        def chosen(pools: list[Pool], size: int, most: int | None) -> tuple[Any, ...]:
            examples = {}
            for name, tally in tallies.items():
                own = Examples(**tally["examples"]) if "examples" in tally else None
                if name in shares:
                    kept, share = own if len(pools) > 1 else None, shares[name]
                    own = distinct(kept, share.examples(fresh.hashes), share.outputs.classes)
                examples[name] = Examples(*np.zeros((4, 0), int)) if own is None else own
            counted = ((examples[name], tally["counts"]) for name, tally in tallies.items())
            pool, quota = refilled(pools, counted, size, most)
            held = {name: own.take(pool.rows(own.hashes) >= 0) for name, own in examples.items()}
            return pool, held, quota

        pools = [fresh] if earlier is None else [earlier, fresh]
        pool, examples, extras["quota"] = chosen(pools, self._keep, extras.get("quota"))
        if not extras["quota"]:
            classes = sum(len(tally["counts"]) for tally in tallies.values())
            pool, examples, _ = chosen([fresh], max(PROBES, classes), None)
        return pool, examples

    def _solved(
        self,
        extras: dict[str, Any],
        model: Params,
        name: str,
        outputs: TargetOutputs,
        held: tuple[Pool, Examples, dict[str, Any]],
        share: float,
    ) -> tuple[Params, Info]:
        """A target's part of the model. Its choices and its check go into `extras`."""
        (pool, examples, standing), keeps_items = held, extras["quota"] > 0
        views, rows = self._parts.views(model), pool.rows(examples.hashes)
        panel = Panel.of(self._settings, views, outputs, keeps_items, self._parts.size_power)
        probed = _cut(pool.encodings, rows)
        solved = panel.solved(extras, name, probed, examples, share, standing)
        tally = extras["targets"][name]
        tally.pop("opinions", None)
        if keeps_items and self._settings.multi_target:
            summed = (key for key, view in panel.views.items() if not view.readout.reads_kept)
            places = np.where(solved.usable, np.cumsum(solved.usable) - 1, -1)
            tally["opinions"] = as_float32(
                **{k: take_rows(solved.opinions[k], places) for k in summed}
            )
        mixes = {"all": panel.mix(solved, solved.opinions, panel.usual_weights(solved))}
        if DESCRIPTORS in panel.views:
            usual = panel.usual_weights(solved, without=DESCRIPTORS)
            mixes["undescribed"] = panel.mix(solved, solved.opinions, usual)
        info = panel.conclude(extras, name, solved, mixes["all"], solved.opinions)
        recall = remembered(outputs.target, probed, examples) if keeps_items else {}
        part = panel.part(solved) | {"mixes": mixes, "recall": recall}
        return self._placed(model, part, rows, len(pool.hashes)), info

    def _placed(self, model: Params, part: Params, rows: np.ndarray, size: int) -> Params:
        """A target's part, for kept items that move to `rows` of a pool of `size`."""
        views, weights = self._parts.views(model), part["views"]
        moved = {name: views[name].readout.placed(own, rows, size) for name, own in weights.items()}
        return part | {"views": moved}

    def _outputs(self, model: Params, encodings: Encodings) -> Any:
        parts, outputs = model["targets"], {}
        opinions = opinions_of(self._parts.views(model), parts, encodings, model["kept"])
        for name, part in parts.items():
            is_whole = DESCRIPTORS in encodings or "undescribed" not in part["mixes"]
            mix = mixed(part["mixes"]["all" if is_whole else "undescribed"], opinions[name])
            outputs[name] = mix + recalled(target_in(part), part["recall"], encodings, mix.shape[1])
        return in_columns(parts, outputs)


def _standing(
    part: Params, tally: dict[str, Any], before: dict[str, Any], examples: Examples
) -> dict[str, Any]:
    """The weights of a target's views that go by sums, and their opinions of its `examples`."""
    stays = np.isin(before["hashes"], examples.hashes)
    return {key: (part["views"][key], rows[stays]) for key, rows in tally["opinions"].items()}


def _pool_of(state: State) -> Pool | None:
    if "pool" not in state.extras:
        return None
    pool = Pool(**state.extras["pool"])
    return pool._replace(encodings=pool.encodings | state.model["kept"])


def _cut(encodings: Encodings, rows: Any) -> Encodings:
    return {name: vectors[rows] for name, vectors in encodings.items()}
