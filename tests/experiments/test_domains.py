"""Streams by domain and by period, orders and shots, and splits that tell nothing of a test."""

import json
import zipfile
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from ugcl_jax import (
    InputError,
    ReadOptions,
    StreamOptions,
    UgclWarning,
    from_arrays,
    from_smiles,
    load,
    make_learner,
    make_stream,
    run_stream,
)

pytestmark = pytest.mark.filterwarnings("ignore::ugcl_jax.errors.UgclWarning")


def by_year():
    """In the last year, amines and alcohols have changed places."""
    rows = [
        (f"{'C' * size}{middle}C{end}", year, (end == "N") ^ (year == 2011), size)
        for year, middle in ((2010, "C"), (2009, "S"), (2011, "C(F)"))
        for size in range(1, 21)
        for end in "NO"
    ]
    return pd.DataFrame(rows, columns=["smiles", "year", "label", "size"])


@pytest.mark.parametrize("metric", [None, "roc-auc"])
def test_periods_run_in_order_and_each_is_forecast(metric):
    data = by_year()
    stream = make_stream(load(data), StreamOptions(task_by="year", metric=metric, test_share=0.3))
    assert [set(data.year[stream.stages == at]) for at in range(3)] == [{2009}, {2010}, {2011}]
    run = run_stream(make_learner("analytic", **stream.problem), stream)
    assert run.forecasts == (100, 0) and run.forecast == 50 and run.matrix[0][1] is None


def test_the_command_reports_the_forecast_and_names_items_without_a_period(ugcl, tmp_path):
    data = by_year().astype({"year": float})
    data.loc[:2, "year"] = None
    data.to_csv(path := tmp_path / "a.csv", index=False)
    given = "--label", "size", "--regression", "--set", "task_by=year", "--seeds", 1
    outcome = ugcl("run", path, *given, "--method", "majority", "--out", tmp_path / "r")
    assert "forecast" in outcome.out and "3 labelled items have no 'year'" in outcome.err
    results = json.loads((tmp_path / "r" / "results.json").read_text())
    assert len(results["methods"]["majority"]["runs"][0]["forecasts"]) == 2
    assert "forecast" in ugcl("report", tmp_path / "r", "--out", tmp_path / "r.md").out
    assert "has no 'month'" in ugcl("run", path, "--set", "task_by=month").err


def network(count=300):
    rng = np.random.default_rng(0)
    return rng.integers(count, size=(900, 2)), rng.normal(size=(count, 3)), np.arange(count) % 6


def test_domains_of_arrays_are_shuffled_by_the_seed_and_bring_their_nodes():
    dataset = from_arrays(*network(), task=np.repeat(list("abcde"), 60))
    options = StreamOptions(task_by="task", order="shuffled")
    streams = [make_stream(dataset, options, seed) for seed in range(3)]
    assert len({tuple(own.stages[::60]) for own in streams}) == 3
    assert streams[0].visible_nodes().tolist() == [60, 120, 180, 240, 300]
    with pytest.raises(InputError, match="no column 'site'"):
        make_stream(from_arrays(*network()), StreamOptions(task_by="site"))


def test_a_last_period_without_training_items_is_tested_with_the_one_before():
    split = np.where((np.arange(300) % 5 == 0) | (np.arange(300) >= 200), "test", "train")
    dataset = from_arrays(*network(), split=split, task=np.arange(300) // 100)
    stream = make_stream(dataset, StreamOptions(task_by="task"))
    assert [mask.sum() for mask in stream.scored(1)[1]] == [20, 120]


def test_tasks_by_a_column_replace_those_of_a_published_protocol():
    dataset = from_arrays(*network(), task=np.arange(300) // 100)
    dataset = replace(dataset, protocol={"task_sizes": (3,)})
    assert len(make_stream(dataset, StreamOptions(task_by="task"))) == 3


def test_a_nodes_period_can_be_a_column_that_is_no_feature():
    edges, features, labels = network()
    nodes = {"id": range(300), "x": features[:, 0], "month": np.arange(300) // 100, "label": labels}
    tables = {"nodes": pd.DataFrame(nodes), "edges": {"source": edges[:, 0], "target": edges[:, 1]}}
    dataset = load(tables, ReadOptions(ignore="month"))
    assert (dataset.graphs.width, len(make_stream(dataset, StreamOptions(task_by="month")))) == (
        1,
        3,
    )


def test_no_test_label_changes_what_a_growing_graph_shows():
    split = np.where(np.arange(300) < 200, "train", "test")
    dataset = from_arrays(*network(), split=split)
    other = replace(dataset, labels=np.r_[dataset.labels[:200], np.roll(dataset.labels[200:], 2)])

    def first_graphs(**options):
        streams = (make_stream(own, StreamOptions(**options)) for own in (dataset, other))
        return [own.task(0).graphs.features.tolist() for own in streams]

    fair, by_label = first_graphs(), first_graphs(edges="growing-by-label")
    assert fair[0] == fair[1] and by_label[0] != by_label[1]


def test_orders_shots_and_sizes_by_class():
    edges, features, _ = network()
    dataset = from_arrays(edges, features, np.repeat(list("abcd"), [20, 130, 50, 100]))
    options = {"order": "largest-first", "per_class": (30, 10, 20), "shots": 5, "test_share": 0.4}
    stream = make_stream(dataset, StreamOptions(**options))
    assert stream.task_classes == (("b", "d"), ("c", "a"))
    assert [len(stream.task(at)) for at in (0, 1)] == [60, 10]
    assert [mask.sum() for mask in stream.scored(1)[1]] == [40, 28]
    shuffled = (make_stream(dataset, StreamOptions(order="shuffled"), seed) for seed in range(4))
    assert len({own.task_classes for own in shuffled}) > 1


def test_the_fixed_scaffold_split_tests_the_rarest_whatever_the_seed():
    common = [f"{'C' * size}{ring}" for ring in ("c1ccccc1", "C1CCCCC1") for size in range(1, 9)]
    rare = ["CC1CC1", "CC1CCC1", "CC1CCCC1", "Cc1ccncc1"]
    dataset = from_smiles(common + rare, [0, 1] * 10)
    for seed in (0, 1):
        parts = make_stream(dataset, StreamOptions(split="scaffold-fixed"), seed).parts
        assert parts.tolist() == ["train"] * 16 + ["test"] * 2 + ["valid"] * 2


def test_a_link_sees_the_labels_of_earlier_training_links_only():
    rng = np.random.default_rng(0)
    log = pd.DataFrame(rng.integers(12, size=(200, 2)), columns=["source", "target"])
    log = log.assign(time=range(200), period=np.arange(200) // 100, label=rng.integers(2, size=200))
    log["split"] = np.where(log.time % 4, "train", "test")

    def changed_by(row, **options):
        other = log.assign(label=log.label.where(log.time != row, 1 - log.label))
        given = StreamOptions(**{"task_by": "period", "earlier_labels": True} | options)
        sums = [make_stream(load(own), given).dataset.graphs.node_sums() for own in (log, other)]
        return np.flatnonzero((sums[0] != sums[1]).any(axis=1))

    assert changed_by(41).min() > 41 and not len(changed_by(40))
    with pytest.raises(InputError, match="follow time"):
        changed_by(41, task_by=None, task_sizes=(1,))


def test_twitch_has_a_graph_for_each_language(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "t.zip", "w") as archive:
        for stem in ("DE/DE", "ENGB/musae_ENGB"):
            users = "id,mature,new_id\n70,True,2\n71,False,0\n72,False,1\n72,False,1\n"
            archive.writestr(f"{stem}_target.csv", users)
            archive.writestr(f"{stem}_edges.csv", "from,to\n0,2\n")
            archive.writestr(f"{stem}.json", json.dumps({"0": [5, 5], "1": [], "2": [3169]}))
    dataset = load(path)
    assert dataset.task.tolist() == ["DE"] * 3 + ["ENGB"] * 3
    assert dataset.labels.tolist() == ["False", "False", "True"] * 2
    assert np.argwhere(dataset.graphs.adjacency).tolist() == [[0, 2], [2, 0], [3, 5], [5, 3]]
    assert dataset.graphs.features.sum(axis=1).tolist() == [1, 0, 1] * 2


def test_a_benchmarks_split_is_read_beside_its_data(tmp_path, monkeypatch):
    monkeypatch.setenv("UGCL_DATA", str(tmp_path))
    (tmp_path / "HIV.csv").write_text("smiles,HIV_active\nCCO,0\njunk,1\nCCN,1\n")
    with pytest.raises(InputError, match="gz, a table of domain and split"):
        load("hiv-domains")
    columns = {"domain": [1, 1, 0], "split": ["train", "train", "test"]}
    pd.DataFrame(columns).to_csv(tmp_path / "molhiv_domains.csv.gz", index=False)
    with pytest.warns(UgclWarning):
        dataset = load("hiv-domains")
    assert (dataset.task.tolist(), dataset.split.tolist()) == (["1", "0"], ["train", "test"])
