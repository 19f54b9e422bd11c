"""The learner for the nodes of one large graph, which keeps their labels by id.

Where it can, it rebuilds the statistics from those labels and the graph as it is now. Nothing of an
earlier update then shows in them: no scale, no feature that has drifted, and no degree of a smaller
graph. A labelled node that the graph lacks counts as it was last kept. Where most are neither in
the graph nor kept, the statistics add up as they do for any other item.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from ugcl_jax.errors import InputError, notify
from ugcl_jax.exact.coreset import Coreset, Features, gather, join, positions, take
from ugcl_jax.exact.ensemble import Ensemble, EnsembleState, Statistics
from ugcl_jax.exact.tiles import parallel_map
from ugcl_jax.graphs.collection import GraphSet, Items
from ugcl_jax.methods.closed_form import labelled_nodes, ranges
from ugcl_jax.methods.closed_form.learner import Chunk, Codes, ExactLearner, Removal, merge_dicts
from ugcl_jax.methods.closed_form.node_solving import NodeSolver
from ugcl_jax.methods.closed_form.node_views import (
    ROWS,
    SURROUNDINGS,
    LargeGraphViews,
    chunks_of,
    convert_surroundings,
)
from ugcl_jax.methods.closed_form.novelty import Neighbours
from ugcl_jax.methods.closed_form.solving import Solver
from ugcl_jax.methods.closed_form.state import (
    FEATURE_BITS,
    NO_HASHES,
    ExactState,
    Labels,
    exact_state_of,
    with_extras,
)
from ugcl_jax.methods.closed_form.views import LEAST_KEPT
from ugcl_jax.methods.contract import Purpose, State, key_for
from ugcl_jax.models.params import Params

MOST_NODES = 32_768
"""The statistics are of this many labelled nodes, evenly by class. More would gain little."""

FEW_MISSING = 0.1
"""A rebuild warns if more than this share of the labelled nodes is not at hand."""


class LargeGraphLearner(ExactLearner):
    """Adds label propagation, and finds labelled nodes by their ids.

    A model of release 0.1 has one encoder and no `LargeGraphViews`. Each method leaves that to
    `ExactLearner`.
    """

    def score(self, state: State, items: Items) -> np.ndarray:
        if not isinstance(views := self.views(state.model), LargeGraphViews):
            return super().score(state, items)
        return views.score(state.model, items, labelled_nodes.locate(state, items))

    def novelty(self, state: State, items: Items) -> tuple[np.ndarray, np.ndarray]:
        if not isinstance(views := self.views(state.model), LargeGraphViews):
            return super().novelty(state, items)
        neighbours, rows = self._neighbours(state), items.graphs.features
        chunks = ((at, views.compared(state.model, rows[at])) for at in chunks_of(rows.shape[0]))
        return neighbours.node_novelty(items, labelled_nodes.locate(state, items), chunks)

    def observe_graph(self, state: State, items: Items, is_same: bool = False) -> State:
        """Take note of the graph as it is now, in which the labelled nodes may have changed.

        Raises:
            InputError: their ids are those of another graph, unless the user says it `is_same`.
        """
        if (exact := exact_state_of(state)) is None or exact.nodes is None:
            return state
        if exact.graph == (now := labelled_nodes.graph_hash(items)):
            return state
        if not is_same:
            labelled_nodes.check_same_graph(exact.nodes, items)
        nodes = labelled_nodes.add_task(exact.nodes, items.select(np.zeros(0, int)))
        exact = labelled_nodes.set_nodes(exact, nodes)._replace(graph=now)
        can_rebuild = self._can_rebuild(state, items)
        return replace(state, extras=exact.mark_stale() if can_rebuild else exact)

    def goes_by_id(self, state: State, items: Items | None) -> bool:
        if (exact := exact_state_of(state)) is None or exact.nodes is None:
            return False
        return ROWS in exact.coreset.features or self._can_rebuild(state, items)

    def remove(self, state: State, removal: Removal) -> State:
        state = super().remove(state, removal)
        if (exact := exact_state_of(state)) is None:
            return state
        return replace(state, extras=labelled_nodes.set_nodes(exact, exact.nodes))

    def common_encoder(self, state: State, other: State) -> Params:
        by_id = [self.goes_by_id(each, None) for each in (state, other) if exact_state_of(each)]
        if not any(by_id):
            return super().common_encoder(state, other)
        if not all(by_id):
            raise InputError("one is of an earlier release; first train it on its graph again")
        if len(by_id) == 2:
            labelled_nodes.check_same_nodes(state.extras.nodes, other.extras.nodes)
            models = state.model, other.model
            if len({(len(m["encoder"]["buckets"]), len(m["layout"]["edges"])) for m in models}) > 1:
                raise InputError("their graphs have other numbers of node or edge features")
        return state.model

    def empty(self, state: State) -> State:
        model = super().empty(state).model
        rebuilt = SURROUNDINGS, "layout"
        return State(state.seed, model={k: v for k, v in model.items() if k not in rebuilt})

    def winsorise_again(self, state: State, name: str, labels: Labels) -> State:
        if (exact := state.extras).nodes is None:
            return super().winsorise_again(state, name, labels)
        labels, every = labels.by_key(), np.ones(len(labels.hashes), bool)
        numbers, old, new = ranges.winsorise_again(exact.numbers[name], name, labels, every)
        exact = exact._replace(numbers=exact.numbers | {name: numbers})
        if len(old.hashes):
            moved = exact.labels[name].remove_by_key(old).join(new)
            exact = exact._replace(labels=exact.labels | {name: moved}).mark_stale()
        return replace(state, extras=exact)

    def add(
        self, state: State, task: Items, pooled: np.ndarray, encoder: Params | None = None
    ) -> tuple[State, np.ndarray]:
        if state.model is None and task.scenario == self.settings.scenario:
            _warn_of_unread(task.graphs, bool(self.settings.keep))
        return super().add(state, task, pooled, encoder)

    def _add(
        self, state: State, task: Items, classes: tuple[str, ...], pooled: np.ndarray
    ) -> tuple[State, np.ndarray]:
        if not isinstance(views := self.views(state.model), LargeGraphViews):
            return super()._add(state, task, classes, pooled)
        if self._can_rebuild(state, task):
            state = self._initialise(state, views.encode(state.model, task.graphs.features[:0]))
            hashes = labelled_nodes.node_hashes(task, task.index)
            state = self._record_labels(self._reindex(state, classes), hashes, task.labels, 1)[0]
            exact = state.extras.mark_stale()._replace(graph=labelled_nodes.graph_hash(task))
        else:
            state = super()._add(state, task, classes, pooled)[0]
            exact = state.extras
        exact = labelled_nodes.set_nodes(exact, labelled_nodes.add_task(exact.nodes, task))
        return replace(state, extras=exact), self.hashes(state, task)

    def _remove(self, state: State, removal: Removal) -> State:
        if not self.goes_by_id(state, removal.items):
            return super()._remove(state, removal)
        state = self._record_labels(state, removal.hashes, removal.labels, -1)[0]
        return replace(state, extras=state.extras.mark_stale())

    def _merge(self, state: State, other: State, model: Params) -> State:
        ours, theirs = state.extras, other.extras
        labels = merge_dicts(ours.labels, theirs.labels, Labels.join)
        exact = super()._merge(state, other, model).extras._replace(labels=labels, graph=0)
        exact = labelled_nodes.set_nodes(exact, ours.nodes, theirs.nodes)
        return replace(state, extras=exact.mark_stale() if self.goes_by_id(state, None) else exact)

    def _merge_ensembles(self, state: State, other: State, model: Params) -> EnsembleState:
        """Where labels go by id, only gather the kept nodes of both, each once, for a rebuild."""
        if not self.goes_by_id(state, None):
            return super()._merge_ensembles(state, other, model)
        ours, theirs = state.extras.coreset, _coreset_for(other, model)
        keys = np.r_[ours.keys, theirs.keys]
        rows = np.unique(keys & ~FEATURE_BITS, return_index=True)[1]
        features, responses = (
            {name: gather(first[name], second[name], rows) for name in first}
            for first, second in zip(ours[1:3], theirs[1:3], strict=True)
        )
        return EnsembleState(state.extras.statistics, Coreset(keys[rows], features, responses))

    def _solver(self, state: State, task: Items | None, refits_from: int) -> Solver:
        if not isinstance(views := self.views(state.model), LargeGraphViews):
            return super()._solver(state, task, refits_from)
        if state.extras.changes.is_stale:
            state = _rebuild(state, task, views, self.ensemble(state))
        return NodeSolver(self.settings, views, self.ensemble(state), state, refits_from, task)

    def _neighbours(self, state: State) -> Neighbours:
        """Compare with a sample of the coreset. The tokens of all of it count as seen."""
        views = self.views(state.model)
        exact = exact_state_of(state)
        ensemble = self.ensemble(state)
        if not (isinstance(views, LargeGraphViews) and exact and len(exact.ids)):
            return super()._neighbours(state)
        whole = exact.coreset
        smaller = replace(ensemble, keep=views.sample_size)
        some = smaller.join_coresets(whole.take(slice(0)), whole, 1)
        if ROWS in some.features:
            some = some._replace(features=views.compared(state.model, some.features[ROWS]))
        exact = exact.with_ensemble(EnsembleState(exact.statistics, some), NO_HASHES, exact.ids[:0])
        return Neighbours(views.similarities, exact, ensemble.objectives, whole)

    def _counts(self, state: State, name: str) -> np.ndarray:
        counts, exact = super()._counts(state, name), state.extras
        return exact.label_counts(name, len(counts)) if exact.changes.is_stale else counts

    def _chunks(self, state: State, task: Items) -> Iterator[Chunk]:
        """Encode a few nodes at a time, to bound the memory."""
        if not isinstance(views := self.views(model := state.model), LargeGraphViews):
            yield from super()._chunks(state, task)
            return
        inputs = views.inputs(model, task.graphs) if SURROUNDINGS in model else None
        for rows in chunks_of(len(task)):
            chunk = self._chunk(state, task, rows)
            more = {} if inputs is None else views.expand(model, inputs, task.index[rows])
            yield chunk._replace(features=more | chunk.features)

    def _record_labels(
        self, state: State, hashes: np.ndarray, labels: np.ndarray, sign: int
    ) -> tuple[State, Codes]:
        if not isinstance(self.views(state.model), LargeGraphViews):
            return super()._record_labels(state, hashes, labels, sign)
        # A node's label is found by its id, whatever its features are.
        keys = hashes & ~FEATURE_BITS if self.settings.keep else hashes
        state, codes = super()._record_labels(state, keys, labels, sign)
        kept = dict(state.extras.labels)
        for name, column in codes.items():
            before, given = kept.get(name, Labels()), Labels(hashes, column).take(~np.isnan(column))
            kept[name] = before.join(given) if sign > 0 else before.remove_by_key(given)
        return with_extras(state, labels=kept), codes

    def _can_rebuild(self, state: State, items: Items | None) -> bool:
        """Whether at least half of the labelled nodes are in the items' graph or are kept."""
        exact = exact_state_of(state)
        if exact is None or exact.nodes is None or self.settings.keep < LEAST_KEPT:
            return exact is None and self.settings.keep >= LEAST_KEPT
        return exact.changes.is_stale or _share_at_hand(exact, items) >= 0.5


class _Places(NamedTuple):
    """For each labelled node, its number in a graph and its row in the coreset; -1 is none."""

    nodes: np.ndarray
    kept: np.ndarray

    @classmethod
    def of(cls, exact: ExactState, task: Items | None) -> "_Places":
        assert exact.nodes is not None
        keys, coreset = exact.nodes.keys, exact.coreset
        held = coreset.keys & ~FEATURE_BITS if ROWS in coreset.features else NO_HASHES
        return cls(labelled_nodes.find_by_id(keys, task), positions(held, keys))

    @property
    def is_at_hand(self) -> np.ndarray:
        return (self.nodes >= 0) | (self.kept >= 0)


def _share_at_hand(exact: ExactState, task: Items | None) -> float:
    """The share of labelled nodes that the graph has or the model keeps; 0 if a class has none."""
    if exact.nodes is None or not len(exact.nodes.keys):
        return 1.0
    is_at_hand = _Places.of(exact, task).is_at_hand
    for name, (hashes, codes) in exact.labels.items():
        classes = codes * (name not in exact.numbers)
        if not np.isin(classes, classes[is_at_hand[exact.nodes.rows_of(hashes)]]).all():
            return 0.0
    return float(is_at_hand.mean())


def _rebuild(state: State, task: Items | None, views: LargeGraphViews, ensemble: Ensemble) -> State:
    """Make the encoders, statistics and coreset anew. Every target is then pending."""
    exact: ExactState = state.extras
    assert exact.nodes is not None
    if not (share := _share_at_hand(exact, task)):
        raise InputError("the model keeps too few of its labelled nodes; give it their graph too")
    if share < 1 - FEW_MISSING:
        notify(
            f"{1 - share:.0%} of the labelled nodes are neither in this data nor kept; their "
            "labels count again after the next update that brings their graph"
        )
    places, hashes = _Places.of(exact, task), exact.nodes.keys.copy()
    is_present, is_kept = places.nodes >= 0, places.kept >= 0
    hashes[is_kept] = exact.coreset.keys[places.kept[is_kept]]
    if task is not None:
        hashes[is_present] = labelled_nodes.node_hashes(task, places.nodes[is_present])
    labels = {
        name: Labels(hashes[exact.nodes.rows_of(earlier)], codes)
        for name, (earlier, codes) in exact.labels.items()
    }
    items = _sample(hashes[places.is_at_hand], labels, ensemble)
    chosen = _Places._make(column[positions(hashes, items.keys)] for column in places)
    model, inputs = _fit_encoders(state, task, views, chosen)
    ensemble, items = replace(ensemble, views=views.views(model)), items._replace(features=inputs)
    statistics = _accumulate(ensemble, items, partial(views.expand, model, inputs))
    coreset = ensemble.join_coresets(items.take(slice(0)), items, 1)
    ids = np.append(exact.ids, "")[chosen.kept]
    if task is not None:
        names = np.full(task.graphs.node_count + 1, "", object)
        names[task.index] = task.item_ids()
        ids = np.where(names[chosen.nodes] != "", names[chosen.nodes], ids)
    exact = exact.mark_changed(dict.fromkeys(labels, 0))._replace(
        ensemble=EnsembleState(statistics, coreset),
        ids=ids[positions(items.keys, coreset.keys)].astype(object),
        labels=labels,
        clipped=(),
    )
    return replace(state, model=model, extras=exact)


def _sample(keys: np.ndarray, labels: dict[str, Labels], ensemble: Ensemble) -> Coreset:
    """The responses of at most `MOST_NODES` of these nodes, or of as many as are kept."""
    objectives, size = ensemble.objectives, max(MOST_NODES, ensemble.keep)

    def with_responses(some: np.ndarray) -> Coreset:
        responses = {n: labels[n].responses_of(some, kind) for n, kind in objectives.items()}
        return Coreset(some, {}, responses)

    # In parts, since a join holds several tables of nodes by classes.
    parts = map(with_responses, np.array_split(keys, len(keys) // (2 * size) + 1))
    empty = with_responses(keys[:0])
    sample = reduce(partial(join, objectives=objectives, size=size), parts, empty)
    # A part may have dropped one of a node's labels under a quota that has fallen since.
    sample = join(empty._replace(quota=sample.quota), with_responses(sample.keys), objectives, size)
    return sample._replace(quota=empty.quota)


def _accumulate(ensemble: Ensemble, items: Coreset, features_of: Any) -> Statistics:
    """The statistics of `items`, in two threads. `features_of(rows)` encodes some of them."""
    copies = [kind.copies(items.responses[name]) for name, kind in ensemble.objectives.items()]
    pooled, blank = np.max(copies, axis=0), replace(ensemble, keep=0).init(features_of(slice(0)))

    def accumulate(chunks: list[slice]) -> Statistics:
        statistics = blank.statistics
        for rows in chunks:
            features, responses = features_of(rows), take(items.responses, rows)
            statistics = ensemble.accumulate(statistics, features, responses, pooled[rows], 1)
        return statistics

    chunks = list(chunks_of(len(items.keys)))
    halves = parallel_map(accumulate, filter(None, (chunks[::2], chunks[1::2])))
    return reduce(partial(ensemble.combine, sign=1), halves)


def _fit_encoders(
    state: State, task: Items | None, views: LargeGraphViews, places: _Places
) -> tuple[Params, Features]:
    """Fit the model's encoders to the nodes at `places`. Also returns those nodes' inputs."""
    kept, key = state.extras.coreset.features, key_for(State(state.seed), Purpose.WEIGHTS)
    is_present = places.nodes >= 0

    def collect(name: str, of_graph: Any) -> Any:
        """Each node's row of a table: from the graph if it is there, and else as it was kept."""
        if of_graph is None or is_present.all():
            return kept[name][places.kept] if of_graph is None else of_graph[places.nodes]
        order = np.argsort(np.argsort(~is_present, kind="stable"))
        parts = of_graph[places.nodes[is_present]], kept[name][places.kept[~is_present]]
        return gather(*parts, order)

    rows = collect(ROWS, None if task is None else task.graphs.features)
    model = views.fit_rows(key, state.model, rows, 0 if task is None else task.graphs.edge_width)
    if not is_present.all():
        kept = _coreset_for(state, model).features
    table = collect(SURROUNDINGS, None if task is None else views.surroundings(model, task.graphs))
    model[SURROUNDINGS] = views.fit_surroundings(key, table)
    return model, {ROWS: rows, SURROUNDINGS: table}


def _coreset_for(state: State, model: Params) -> Coreset:
    """A state's coreset, with its surroundings in the layout of another `model`."""
    coreset = state.extras.coreset
    table = convert_surroundings(coreset.features, state.model, model)
    return coreset._replace(features=coreset.features | {SURROUNDINGS: table})


def _warn_of_unread(graphs: GraphSet, keeps_labels: bool) -> None:
    """Say what of a first graph plays no part."""
    if graphs.edge_features is not None and not keeps_labels:
        notify("with keep = 0, analytic does not read the edge features of one large graph")
    if graphs.events is not None and not keeps_labels:
        notify("with keep = 0, analytic does not read the times of one large graph")
    elif graphs.events is not None and len(graphs.events.nodes):
        notify("in one large graph, analytic reads each node's last features only")
