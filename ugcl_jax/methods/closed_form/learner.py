"""The learner of all exact methods: it encodes items, names the classes, and calls `Ensemble`.

`documents` and `large_graph` extend it with what only their kind of item needs.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from ugcl_jax.errors import InputError
from ugcl_jax.exact.coreset import Coreset, Features, positions, take
from ugcl_jax.exact.ensemble import PLAIN, Ensemble, EnsembleParams, EnsembleState, Statistics
from ugcl_jax.exact.tiles import FEW, TILE
from ugcl_jax.graphs.collection import Items
from ugcl_jax.graphs.padded import GraphsTuple
from ugcl_jax.graphs.sharding import mesh_of
from ugcl_jax.methods.closed_form import ranges, solving
from ugcl_jax.methods.closed_form.calibration import blur_errors
from ugcl_jax.methods.closed_form.features import HostSource, PaddedSource
from ugcl_jax.methods.closed_form.novelty import Neighbours
from ugcl_jax.methods.closed_form.solving import Solver
from ugcl_jax.methods.closed_form.state import (
    NO_HASHES,
    ExactState,
    Labels,
    NumberRange,
    capacity_for,
    exact_state_of,
    is_pending,
    with_extras,
)
from ugcl_jax.methods.closed_form.views import LEAST_KEPT, EncoderView, Views
from ugcl_jax.methods.contract import Info, Learner, State, check_scenario
from ugcl_jax.methods.frozen import count_unconverged
from ugcl_jax.methods.settings import Settings
from ugcl_jax.methods.targets import labelling_of
from ugcl_jax.models.embedding import Embedder
from ugcl_jax.models.params import Params
from ugcl_jax.models.ranges import round_up

Codes: TypeAlias = dict[str, np.ndarray]
"""By target, (K,) class numbers or values, and NaN for an item without one."""

UPDATE_SAMPLES = 2048
"""With nothing kept, this many of an update's own items choose the shrinkages and weights."""

ENCODING_NOISE = 1e-6
"""An item that is encoded again differs by this share. It suits only bounded features, which no
mistyped one can dwarf."""


class Removal(NamedTuple):
    """K rows of labels to take out of a state.

    Attributes:
        labels: (K,) as they were trained on.
        hashes: (K,) of each row's item, as `add` gave them; or a node's key, if it `goes_by_id`.
        pooled: (K,) how often it is to leave the moments that all targets share.
        is_gone: (K,) true where the item has no label left.
        items: the K items; None if the state `holds` their vectors.
    """

    labels: np.ndarray
    hashes: np.ndarray
    pooled: np.ndarray
    is_gone: np.ndarray
    items: Items | None = None


class Chunk(NamedTuple):
    """Some `rows` of a task as `items`, with the `features` that they were first trained with."""

    rows: slice
    items: Items | None
    features: Features
    hashes: np.ndarray
    unconverged: int = 0


class ExactLearner:
    """Its statistics add up, so items can come in chunks, leave, and be merged.

    A state that `add`, `remove` or `merge` gives cannot predict until it has been through `solve`.

    Args:
        settings: for the scenario, the targets, `keep` and `shrinkage`.
        views_for: `views_for(model, task)` gives the views of a model, or those for a first task
            where the model is None.
    """

    def __init__(self, settings: Settings, views_for: Callable[[Any, Any], Views]) -> None:
        self.settings, self.labelling, self._views_for = settings, labelling_of(settings), views_for
        self._embedder = cache(partial(Embedder, mesh=mesh_of(settings.devices)))

    def learner(self) -> Learner:
        functions = self.learn, self.predict, self.score
        return Learner(State, *functions, novelty=self.novelty, embed=self.embed, method=self)

    def views(self, model: Params) -> Views:
        return self._views_for(model, None)

    def ensemble(self, state: State) -> Ensemble:
        """The pure functions for a state's model and classes."""
        views, outputs = self.views(state.model), self.labelling.outputs(state.classes)
        sizes = {
            name: 0 if target.is_numeric else capacity_for(len(classes))
            for name, (target, classes, _) in outputs.items()
        }
        is_alone = isinstance(views, EncoderView)
        return Ensemble(
            views.views(state.model),
            sizes,
            keep=views.kept(self.settings.keep),
            transforms=not is_alone,
            size_power=views.size_power,
            rounding=Ensemble.rounding if is_alone else ENCODING_NOISE,
        )

    # Predicting

    def predict(self, model: Params, graph: GraphsTuple) -> jax.Array:
        model, graph = jax.tree.map(jnp.asarray, (model, graph))
        with jax.default_matmul_precision("float32"):
            return jnp.asarray(self.views(model).outputs(model, PaddedSource(graph)))

    def score(self, state: State, items: Items) -> np.ndarray:
        return self.views(state.model).outputs(state.model, self._source(state.model, items))

    def embed(self, state: State, items: Items) -> np.ndarray:
        """(K, D) the vectors that the main view reads, which do not depend on labels."""
        main = next(iter(self.views(state.model).views(state.model).values()))
        return main.vectors(self._encode(state.model, items, [main.features]))

    def novelty(self, state: State, items: Items) -> tuple[np.ndarray, np.ndarray]:
        neighbours = self._neighbours(state)
        return neighbours.novelty(self._encode(state.model, items, neighbours.reads))

    def distances(self, state: State, items: Items) -> np.ndarray:
        """(K,) the distances from the kept items, by which an interval widens."""
        neighbours = self._neighbours(state)
        return neighbours.distances(self._encode(state.model, items, neighbours.reads))

    def nearest(self, state: State, items: Items, count: int) -> tuple[np.ndarray, ...]:
        """(K, count) the nearest kept items' similarities, ids, and labels by target."""
        neighbours, objectives = self._neighbours(state), self.ensemble(state).objectives
        features = self._encode(state.model, items, neighbours.reads)
        similarities, rows = neighbours.nearest(features, count)
        labels = np.array([{} for _ in rows.flat], object)
        for name, (_, classes, _) in self.labelling.outputs(state.classes).items():
            responses = neighbours.exact.coreset.responses[name][rows.ravel()]
            means = objectives[name].means(responses)[:, 0]
            for label, row, mean in zip(labels, responses, means, strict=True):
                if row.any():
                    label[name] = classes[row.argmax()] if classes else float(f"{mean:.12g}")
        return similarities, neighbours.exact.ids[rows], labels.reshape(rows.shape)

    def warm_up(self, state: State, items: Items) -> None:
        """Compile what the readouts need for more than a few items."""
        for rows in (FEW, TILE):
            self.score(state, items.select(np.zeros(rows, int)))

    # Updating

    def learn(self, state: State, task: Items) -> tuple[State, Info]:
        state = self.add(state, task, np.ones(len(task), int))[0]
        return self.solve(state, task, solving.STREAM_REFITS_FROM)

    def add(
        self, state: State, task: Items, pooled: np.ndarray, encoder: Params | None = None
    ) -> tuple[State, np.ndarray]:
        """Add a task to the statistics. Returns the state and the items' (K,) `hashes`.

        (K,) `pooled` is 0 for an item that is already in the moments that all targets share. An
        `encoder` is taken as it is, for a state without any item.
        """
        check_scenario(self.settings.scenario, task)
        classes = self.labelling.add_classes(state.classes, task.labels)
        views, task = self._views_for(state.model, task), task.compact()
        state = self.observe_graph(state, task)
        state = replace(state, model=encoder or views.model(state, task))
        return self._add(state, task, classes, pooled)

    def remove(self, state: State, removal: Removal) -> State:
        """Remove some labels, and any class or target that has none left."""
        state = self._remove(state, removal)
        unused = set()
        for name, (_, _, columns) in self.labelling.outputs(state.classes).items():
            unused |= set(columns[self._counts(state, name)[: len(columns)] <= 0].tolist())
        if len(unused) == self.labelling.width(state.classes):
            return self.empty(replace(state, model=ranges.blur_ranges(state.model)))
        classes = tuple(name for at, name in enumerate(state.classes) if at not in unused)
        return self._reindex(state, classes)

    def merge(self, state: State, other: State) -> State:
        """The state of the items of both, by the names of classes and targets.

        Raises:
            InputError: they encode items differently, or a target is of another kind.
        """
        model = self.common_encoder(state, other)
        if exact_state_of(other) is None or exact_state_of(state) is None:
            full = state if exact_state_of(other) is None else replace(other, tasks=state.tasks)
            shared = {} if self.goes_by_id(full, None) else ranges.ranges_of(model)
            return replace(full, model=full.model | shared)
        model = solving.blend_models(model, state, other)
        state, other = self._align(state, other)
        return replace(self._merge(state, other, model), model=model)

    def solve(
        self, state: State, task: Items | None, refits_from: int | None = None
    ) -> tuple[State, Info]:
        """Solve a state that has changed, so that it predicts. A large graph needs the `task`.

        A target of `refits_from` items or more is refitted after a small update, with its choices.
        """
        if not is_pending(state):
            return state, {}
        floor = refits_from or max(solving.REFITS_FROM, self.settings.keep + 1)
        return self._solver(state, task, floor).solve()

    def export(self, state: State) -> tuple[State, dict[str, Info]]:
        """A state that only predicts, and holds nothing of any single item.

        It has no kernels, recalled labels or propagated ones. Also returns a new `estimate` for
        each target that had any.
        """
        model, views = ranges.blur_ranges(state.model), self.views(state.model)
        solver = Solver(self.settings, views, self.ensemble(state), state, refits_from=0)
        targets, checks, estimates = dict(model["ensemble"].targets), dict(state.extras.checks), {}
        for name, (target, classes, _) in self.labelling.outputs(state.classes).items():
            if (labels := model.get("propagated", {}).get(name)) is not None:
                targets[name], checks[name] = targets[name]._replace(weights=labels.unreached), {}
                score = "rmse" if target.is_numeric else "macro_accuracy"
                estimates[name] = {score: float(labels.alone)} if labels.alone else {}
            elif solver.ensemble.read_by([targets[name]], kernels=True):
                targets[name], held_out = solver.solve_on_coreset(name, kernels=False)
                checks[name], info = solver.estimate(name, classes, targets[name], held_out)
                estimates[name] = info.get("estimate", {})
            if target.is_numeric:  # Its bounds follow the furthest label.
                head, sides = targets[name].head, np.array([-1, 1], np.float32)
                bounds = sides * round_up(head.bounds * [-1, 1], np.ptp(head.bounds))
                targets[name] = targets[name]._replace(head=head._replace(bounds=bounds))
        model = {key: value for key, value in model.items() if key not in ranges.OF_SINGLE_ITEMS}
        model["ensemble"] = EnsembleParams(targets, {})
        nothing = ExactState.of(EnsembleState(Statistics({}, {}, {}), Coreset(NO_HASHES, {}, {})))
        checks = {name: blur_errors(check) for name, check in checks.items()}
        return replace(state, model=model, extras=nothing._replace(checks=checks)), estimates

    # The encoder and its scales

    def common_encoder(self, state: State, other: State) -> Params:
        """The first state's model with the ranges of both; an `InputError` if they cannot merge."""
        return ranges.common_encoder(state.model, other.model)

    def empty(self, state: State) -> State:
        """A state with the same encoder, and no item."""
        return State(state.seed, model=ranges.encoder_params(state.model))

    def scales_columns(self, state: State, task: Items) -> bool:
        """Whether its encoder takes the scale of a user's columns from many graphs."""
        views = self._views_for(state.model, task)
        return views.scales_columns(task.graphs) and self.settings.keep >= LEAST_KEPT

    def encoder_for(self, state: State, items: Items) -> Params:
        """The encoder that a state without any item would have after these `items`."""
        return self._views_for(state.model, items).model(state, items)

    def is_rescaled(self, state: State, encoder: Params, items: Items) -> bool:
        """Whether an `encoder` gives any of the training `items` other vectors than they have."""
        exact = exact_state_of(state)
        return (
            exact is None
            or bool(exact.clipped)
            or not ranges.scale_alike(state.model, encoder)
            or bool(self.views(encoder).is_clipped(encoder, items).any())
        )

    def add_afresh(self, state: State, task: Items, encoder: Params) -> tuple[State, np.ndarray]:
        """Start again with another `encoder`, and `add` a `task` of all the state's labels."""
        blank = replace(state, model=encoder, extras={})
        return self.add(blank, task, np.ones(len(task), int), encoder)

    def winsorise_again(self, state: State, name: str, labels: Labels) -> State:
        """Set a number's range from all its `labels`, and winsorise the kept items' anew."""
        exact, can_move = state.extras, self.holds(state, labels.hashes)
        numbers, old, new = ranges.winsorise_again(exact.numbers[name], name, labels, can_move)
        exact = exact._replace(numbers=exact.numbers | {name: numbers})
        if len(old.hashes):
            features = take(exact.coreset.features, positions(exact.coreset.keys, old.hashes))
            after = self.ensemble(state).relabel(
                exact.ensemble, features, old.hashes, {name: old.codes}, {name: new.codes}
            )
            exact = exact.mark_changed({name: 0}, is_revised=True)._replace(ensemble=after)
        return replace(state, extras=exact)

    # What the state keeps

    def hashes(self, state: State, items: Items) -> np.ndarray:
        """(K,) hashes of all that the items' features depend on."""
        return self.views(state.model).contents(state.model, self._source(state.model, items))

    def holds(self, state: State, hashes: np.ndarray) -> np.ndarray:
        """(K,) true for the items that can be removed without being given again."""
        exact = exact_state_of(state)
        is_kept = np.isin(hashes, exact.coreset.keys if exact else NO_HASHES)
        return is_kept | self.goes_by_id(state, None)

    def has_room(self, state: State) -> bool:
        """Whether removals have left it with fewer kept items than it could have."""
        if (exact := exact_state_of(state)) is None or exact.labels:
            return False
        (statistics, coreset), ensemble = exact.ensemble, self.ensemble(state)
        return len(coreset.keys) < coreset.quota >= ensemble.keep and any(
            kind.copies(coreset.responses[name]).sum() < kind.copies(statistics.totals[name])
            for name, kind in ensemble.objectives.items()
        )

    def refill(self, state: State, task: Items) -> State:
        """Put training items back into the coreset, as far as it has room for them."""
        exact, ensemble = state.extras, self.ensemble(state)
        codes = self._codes(task.labels, state.classes)
        (chunk,) = self._chunks(state, task.compact())
        for name in exact.numbers.keys() & codes.keys():
            is_given = ~np.isnan(codes[name])
            given = Labels(chunk.hashes, codes[name]).take(is_given)
            codes[name][is_given] = ranges.release_numbers(exact.numbers[name], given)[1]
        items = ensemble.encode_items(exact.ensemble, chunk.features, codes, chunk.hashes)
        coreset = ensemble.join_coresets(exact.coreset, items, 1)
        if np.array_equal(coreset.keys, exact.coreset.keys):
            return state
        exact = exact.mark_changed(dict.fromkeys(codes, 0), is_revised=True)
        after = EnsembleState(exact.statistics, coreset)
        return replace(state, extras=exact.with_ensemble(after, chunk.hashes, task.item_ids()))

    def observe_graph(self, state: State, items: Items, is_same: bool = False) -> State:
        """Take note of the items' graph as it is now. Only a large graph can have changed."""
        return state

    def goes_by_id(self, state: State, items: Items | None) -> bool:
        """Whether a label can be removed by its item's id, whatever the features are by now."""
        return False

    # The steps that subclasses extend

    def _add(
        self, state: State, task: Items, classes: tuple[str, ...], pooled: np.ndarray
    ) -> tuple[State, np.ndarray]:
        hashes, context = [], self.views(state.model).context(task)
        for chunk in self._chunks(state, task):
            state = self._reindex(self._initialise(state, chunk.features), classes)
            state = self._update(state, chunk, task.labels[chunk.rows], pooled[chunk.rows], 1)
            hashes.append(chunk.hashes + context)
        return state, np.concatenate(hashes)

    def _remove(self, state: State, removal: Removal) -> State:
        if removal.items is None:
            coreset = state.extras.coreset
            held = take(coreset.features, positions(coreset.keys, removal.hashes))
            chunks = iter([Chunk(slice(None), None, held, removal.hashes)])
        else:
            chunks = self._chunks(state, removal.items.compact())
        for chunk in chunks:
            rows = chunk.rows
            state = self._update(state, chunk, removal.labels[rows], removal.pooled[rows], -1)
            # An item that encodes alike may keep the row.
            is_gone = np.isin(state.extras.coreset.keys, chunk.hashes[removal.is_gone[rows]])
            state = with_extras(state, ids=np.where(is_gone, "", state.extras.ids))
        return state

    def _merge(self, state: State, other: State, model: Params) -> State:
        """Merge the `extras` of two states of the same classes, for their common `model`."""
        ours, theirs, ensemble = state.extras, other.extras, self.ensemble(state)
        changes, merged = theirs.changes, self._merge_ensembles(state, other, model)
        gained = dict.fromkeys(ensemble.objectives, 0) | changes.gained
        exact = ours.mark_changed(gained, is_revised=True)
        exact = exact.with_ensemble(merged, theirs.coreset.keys, theirs.ids)
        exact = _add_samples(exact, ensemble, changes.samples, changes.unconverged, 1)
        return with_extras(
            replace(state, extras=exact),
            numbers=merge_dicts(ours.numbers, theirs.numbers, ranges.merge_numbers),
            clipped=ours.clipped + theirs.clipped,
            censored=solving.join_censored(ours.censored, theirs.censored, 1),
            checks=theirs.checks | ours.checks,
        )

    def _merge_ensembles(self, state: State, other: State, model: Params) -> EnsembleState:
        # A model of format 2 keeps no tokens.
        both = state.extras.ensemble, other.extras.ensemble
        names = [name for name in both[0].coreset.features if name in both[1].coreset.features]
        first, second = (
            EnsembleState(statistics, kept._replace(features={n: kept.features[n] for n in names}))
            for statistics, kept in both
        )
        return self.ensemble(state).merge(first, second)

    def _solver(self, state: State, task: Items | None, refits_from: int) -> Solver:
        views = self.views(state.model)
        return Solver(self.settings, views, self.ensemble(state), state, refits_from)

    def _neighbours(self, state: State) -> Neighbours:
        kernels = self.views(state.model).similarities
        return Neighbours(kernels, exact_state_of(state), self.ensemble(state).objectives)

    def _counts(self, state: State, name: str) -> np.ndarray:
        """(C,) the number of a target's labels in each class."""
        return self.ensemble(state).objectives[name].counts(state.extras.statistics.totals[name])

    def _chunks(self, state: State, task: Items) -> Iterator[Chunk]:
        """Encode a task. It is one chunk, as the encoders batch their own work."""
        yield self._chunk(state, task, slice(None))

    def _update(
        self, state: State, chunk: Chunk, labels: np.ndarray, pooled: np.ndarray, sign: int
    ) -> State:
        """Add the (K,) `labels` of a chunk, or with a `sign` of -1 remove them."""
        state, codes = self._record_labels(state, chunk.hashes, labels, sign)
        model, views, ensemble = state.model, self.views(state.model), self.ensemble(state)
        exact, hashes, items = state.extras, chunk.hashes, chunk.items
        if sign < 0:
            clipped = ranges.remove_clipped(exact.clipped, hashes.repeat(pooled))
            model = model if items is None else views.without_cells(model, items)
            model = ranges.blur_ranges(model, keeps_outliers=True)
        else:
            assert items is not None
            is_clipped = views.is_clipped(model, items).repeat(pooled)
            clipped = ranges.add_clipped(exact.clipped, model, hashes.repeat(pooled), is_clipped)
        after = ensemble.update(
            exact.ensemble, chunk.features, codes, sign, keys=hashes, pooled=pooled
        )
        ids = np.full(len(hashes), "", object) if items is None else items.item_ids()
        exact = exact.with_ensemble(after, hashes, ids)._replace(clipped=clipped)
        if views.tunes_on_kept:
            samples = None
            if not after.coreset.quota:
                samples = ensemble.encode_items(after, chunk.features, codes, hashes)
            exact = _add_samples(exact, ensemble, samples, chunk.unconverged * (sign > 0), sign)
        if views.tunes_on_kept and exact.numbers:
            censored = solving.find_censored(self.labelling.columns(labels), hashes)
            exact = exact._replace(censored=solving.join_censored(exact.censored, censored, sign))
        return replace(state, model=model, extras=exact)

    def _record_labels(
        self, state: State, hashes: np.ndarray, labels: np.ndarray, sign: int
    ) -> tuple[State, Codes]:
        """Update what depends on the labels alone. Also returns their codes, winsorised."""
        objectives, every = self.ensemble(state).objectives, self._codes(labels, state.classes)
        codes = {name: column for name, column in every.items() if not np.isnan(column).all()}
        numbers, gained = dict(state.extras.numbers), {}
        for name, column in codes.items():
            is_given = ~np.isnan(column)
            gained[name] = int(is_given.sum()) * (sign > 0)
            if objectives[name].is_number:
                given = Labels(hashes, column).take(is_given)
                usual = numbers.get(name, NumberRange())
                if sign > 0:
                    numbers[name], column[is_given] = ranges.winsorise_numbers(usual, name, given)
                else:
                    numbers[name], column[is_given] = ranges.release_numbers(usual, given)
        exact = state.extras.mark_changed(gained, is_revised=sign < 0)._replace(numbers=numbers)
        return replace(state, extras=exact), codes

    # Helpers

    def _source(self, model: Params, items: Items) -> HostSource:
        prepare = partial(self.views(model).prepare, model)
        return HostSource(items.compact(), prepare, self._embedder)

    def _encode(self, model: Params, items: Items, names: Any = None) -> Features:
        return self.views(model).compute(model, self._source(model, items), names)

    def _codes(self, labels: np.ndarray, classes: tuple[str, ...]) -> Codes:
        outputs, codes = self.labelling.outputs(classes), {}
        for name, (cells, _) in self.labelling.columns(labels).items():
            (target, names, _), is_given = outputs[name], (cells != "") | (name == PLAIN)
            codes[name] = np.full(len(cells), np.nan)
            codes[name][is_given] = target.encode(cells[is_given], names)
        return codes

    def _chunk(self, state: State, task: Items, rows: Any) -> Chunk:
        model, views, items = state.model, self.views(state.model), task.select(rows)
        features = views.compute(model, source := self._source(model, items))
        hashes = views.hashes(source, features)

        def encode_again(earlier: Params, chosen: np.ndarray) -> Features:
            return views.compute(model | earlier, self._source(model, items.select(chosen)))

        if (exact := exact_state_of(state)) is not None:
            features = ranges.clip_as_before(exact.clipped, features, hashes, encode_again)
            features = _snap_to_kept(features, hashes, exact.coreset)
        unconverged = max(map(count_unconverged, source.embedded.values()), default=0)
        return Chunk(rows, items, features, hashes, unconverged)

    def _initialise(self, state: State, features: Features) -> State:
        """Give a state without any item its `ExactState`, which has no target yet."""
        if exact_state_of(state) is not None:
            return state
        views = self.views(state.model)
        statistics, coreset = Ensemble(views.views(state.model), {}, keep=0).init(features)
        names = features if views.tunes_on_kept else views.similarities
        coreset = coreset._replace(keys=NO_HASHES, features={n: coreset.features[n] for n in names})
        return replace(state, extras=ExactState.of(EnsembleState(statistics, coreset)))

    def _align(self, state: State, other: State) -> tuple[State, State]:
        """Give both states the classes and targets of both."""
        ours, theirs = (self.labelling.outputs(each.classes) for each in (state, other))
        for name in ours.keys() & theirs.keys():
            if ours[name].target is not theirs[name].target:
                raise InputError(
                    f"the target {name!r} is a number in one and has classes in the other; train "
                    "it with --regression in both"
                )
        classes = tuple(dict.fromkeys(state.classes + other.classes))
        return self._reindex(state, classes), self._reindex(other, classes)

    def _reindex(self, state: State, classes: tuple[str, ...]) -> State:
        """Give a state other `classes`, and so perhaps other targets."""
        exact, after = state.extras, replace(state, classes=classes)
        if classes == state.classes and exact.statistics.totals:
            return state
        before, places = self.labelling.outputs(state.classes), dict[str, Any]()
        for name, (target, names, _) in self.labelling.outputs(classes).items():
            old = before[name].classes if name in before else ()
            numbers = {label: number for number, label in enumerate(old)}
            spare = [-1] * (capacity_for(len(names)) - len(names))
            found = np.array([*(numbers.get(label, -1) for label in names), *spare])
            places[name] = None if target.is_numeric else found
        features = self.views(state.model).blank_features(state.model, exact.coreset)
        blank = replace(self.ensemble(after), keep=0).init(features)
        return replace(after, extras=exact.reindex(blank, places))


def exact_learner_of(learner: Learner) -> ExactLearner | None:
    """The method behind a learner, unless it is not exact or its `learn` has been replaced."""
    method = learner.method
    return method if isinstance(method, ExactLearner) and learner.learn == method.learn else None


def merge_dicts(first: dict[str, Any], second: dict[str, Any], merge: Any) -> dict[str, Any]:
    """The entries of both, where `merge(a, b)` gives those that both have."""
    shared = {key: merge(first[key], second[key]) for key in first.keys() & second.keys()}
    return first | second | shared


def _add_samples(
    exact: ExactState, ensemble: Ensemble, more: Coreset | None, unconverged: int, sign: int
) -> ExactState:
    """Note `more` new items to tune by, and how many did not converge."""
    changes = exact.changes
    if more is not None:
        size = max(UPDATE_SAMPLES, sum(table.shape[1] for table in more.responses.values()))
        earlier = changes.samples or more.take(slice(0))
        samples = replace(ensemble, keep=size).join_coresets(earlier, more, sign)
        changes = changes._replace(samples=samples)
    return exact._replace(pending=changes._replace(unconverged=changes.unconverged + unconverged))


def _snap_to_kept(features: Features, hashes: np.ndarray, coreset: Coreset) -> Features:
    """Give a kept item its kept values where only rounding differs.

    Rounding depends on the rest of an item's batch, and would leave a residue when it is removed.
    """
    rows, snapped = positions(coreset.keys, hashes), dict(features)
    held = np.flatnonzero(rows >= 0)
    for name, table in coreset.features.items():
        if len(held) and name in features and not sparse.issparse(features[name]):
            kept, snapped[name] = table[rows[held]], np.array(features[name])
            is_close = np.isclose(snapped[name][held], kept, rtol=1e-4, atol=1e-4)
            snapped[name][held] = np.where(is_close, kept, snapped[name][held])
    return snapped
