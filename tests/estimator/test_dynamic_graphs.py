"""Graphs whose edges have times, from their files to a model's predictions."""

import jax
import numpy as np
import pandas as pd
import pytest
from timed import relays

import ugcl_jax as ugcl
from ugcl_jax.data.options import Earlier

UNTIMED = ugcl.ReadOptions(ignore="time")


def pair(edges, nodes=(("g", "a"), ("g", "b")), columns=("graph", "id")):
    return {
        "nodes": pd.DataFrame(nodes, columns=columns),
        "edges": pd.DataFrame(edges, columns=["source", "target", "time"]).assign(graph="g"),
        "graphs": pd.DataFrame({"graph": ["g"], "label": ["x"]}),
    }


@pytest.mark.parametrize("method", ["analytic", "dyngesn-slda"])
@pytest.mark.slow
def test_the_order_of_edges_is_learnt_saved_and_forgotten(method, tmp_path):
    own = {"random_features": 32} if method == "analytic" else {"leak": 0.5}
    first = ugcl.Model.create(relays(), method, **own)
    first.learn(relays(8, seed=2)).save(tmp_path)
    model, test = ugcl.Model.load(tmp_path).forget(relays(8, seed=2)), ugcl.load(relays(seed=1))
    # Only their times tell these graphs apart.
    assert model.describe()["items"] == 48
    assert model.evaluate(test)["accuracy"] > 90
    scores = model.learner.score(model.state, test.items())
    np.testing.assert_allclose(scores, first.learner.score(first.state, test.items()), atol=0.05)
    logits = jax.jit(model.learner.predict)(model.state.model, ugcl.to_graphs_tuple(test.graphs))
    np.testing.assert_allclose(logits[:48], scores, atol=0.02 * abs(scores).max())


def test_a_model_that_never_read_times_goes_on_ignoring_them():
    model = ugcl.Model.create(relays(8), random_features=32, options=UNTIMED)
    assert "timed" not in model.featuriser
    for data in (relays(), ugcl.load(relays(), featuriser=model.featuriser)):
        assert np.ptp(model.predict(data).confidence) < 1e-6
    with pytest.warns(ugcl.UgclWarning, match="'time' not used"):
        resumed = ugcl.load(relays(), ugcl.ReadOptions().following(Earlier(ignores_times=True)))
    assert resumed.graphs.events is None


def test_in_one_large_graph_the_times_of_a_nodes_edges_tell_its_class():
    rng = np.random.default_rng(0)
    sources = np.arange(200).repeat(6)
    times = rng.random(1200) + sources % 2
    edges = {"source": sources, "target": 200 + rng.integers(20, size=1200), "time": times}
    labels = [["early", "late"][at % 2] for at in range(120)] + [""] * 100
    data = {"nodes": {"id": range(220), "label": labels, "x": rng.random(220)}, "edges": edges}
    model = ugcl.Model.create(data, random_features=32)
    assert (model.predict(data).labels[120:200] == ["early", "late"] * 40).all()
    assert model.describe()["views"]["timing"] > 0.5
    items = ugcl.load(data).items()
    logits = jax.jit(model.learner.predict)(model.state.model, ugcl.to_graphs_tuple(items.graphs))
    np.testing.assert_allclose(logits[:220], model.learner.score(model.state, items), atol=0.02)


@pytest.mark.parametrize(
    ("cells", "seconds"),
    [
        (["1700000000.25", "1700000000"], [1700000000, 1700000000.25]),
        (["1700000000000001", "1700000000000000"], [1700000000000000, 1700000000000001]),
        (["1970-01-02", "1970/01/01 00:00:01.5"], [1.5, 86400]),
        (["1970-01-01T01:00:00+01:00", "1970-01-01T00:01Z"], [0, 60]),
    ],
)
def test_times_keep_their_precision(cells, seconds):
    events = ugcl.load(pair([("a", "b", cell) for cell in cells])).graphs.events
    assert events.times.tolist() == 2 * seconds


def test_a_repeated_contact_counts_and_its_reverse_does_not():
    events = ugcl.load(
        pair([("a", "b", 1), ("b", "a", 1), ("a", "b", 2), ("a", "b", 2)])
    ).graphs.events
    assert events.weights.tolist() == [1, 2, 1, 2]


def test_an_unreadable_time_names_its_cell():
    edges = [("a", "b", "2024-01-31"), ("a", "b", "2024-02-01"), ("b", "a", "2024-02-31")]
    with pytest.raises(ugcl.InputError, match=r"row 3: '2024-02-31' in column 'time'.*--ignore"):
        ugcl.load(pair(edges))
    with pytest.raises(ugcl.InputError, match="row 2: '' in column 'time' is no time"):
        ugcl.load(pair([("a", "b", cell) for cell in ("1", "", "3", "x")]))
    with pytest.warns(ugcl.UgclWarning, match="times are not used.*'late'"):
        assert ugcl.load(pair([("a", "b", "late")])).graphs.events is None


def test_a_nodes_rows_are_its_features_over_time():
    rows = [("g", "b", 9, 7.0, None), ("g", "a", 0, 2.0, 1), ("g", "b", 3, 5.0, 4)]
    columns = "graph", "id", "time", "heat", "load"
    graphs = ugcl.load(pair([("a", "b", 5)], rows, columns)).graphs
    assert graphs.features.tolist() == [[7, 4], [2, 1]]
    timeline = ugcl.to_graphs_tuple(graphs).globals["timeline"]
    assert timeline.initial[:2].tolist() == [[5, 4], [2, 1]]
    assert timeline.gaps[timeline.steps].tolist() == [0, 3, 2, 4]
    with pytest.warns(ugcl.UgclWarning, match="check their units"):
        ugcl.load(pair([("a", "b", "2024-01-31")], rows, columns))
    assert ugcl.load([pair([]), pair([("a", "b", 5)])]).graphs.events is not None
    with pytest.raises(ugcl.InputError, match="'b' has this time in row 1 too"):
        ugcl.load(pair([("a", "b", 5)], [*rows, ("g", "b", 9, 8.0, 1)], columns))


def test_tus_temporal_layout_is_read(tmp_path):
    members = {
        "A": "1, 3\n3, 1\n1, 3\n3, 1",
        "edge_attributes": "4\n4\n1700000001\n1700000001",
        "graph_indicator": "2\n1\n2",
        "graph_labels": "0\n1",
        "node_labels": "0, 0\n0, 1\n0, 0, 5, 1",
    }
    for name, text in members.items():
        (tmp_path / f"T_{name}.txt").write_text(text)
    graphs = ugcl.load(tmp_path).graphs
    assert graphs.features.tolist() == [[0, 1], [1, 0], [0, 1]]
    events = graphs.events
    assert (events.times.tolist(), events.weights.tolist()) == ([4, 1700000001] * 2, [1] * 4)
    assert (events.nodes.tolist(), events.node_times.tolist()) == ([0, 1, 2, 2], [0, 0, 0, 5])
    (tmp_path / "T_node_labels.txt").write_text("0, 0\n0, x\n0, 0, 5, 1")
    with pytest.raises(ugcl.InputError, match="row 2: 'x'"):
        ugcl.load(tmp_path)


@pytest.mark.slow
def test_infections_are_told_from_chance(real_data):
    stream = ugcl.make_stream(ugcl.load(real_data / "temporal/infectious_ct1.zip"))
    assert ugcl.run_stream(ugcl.make_learner(random_features=32), stream).ap >= 95
