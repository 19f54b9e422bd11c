"""Whatever its updates were, a model predicts as one trained on today's labels at once."""

import numpy as np
import pandas as pd
import pytest
from generated import RECEIPT_HEADER, molecule_rows, receipt_rows, write_csv

from ugcl_jax import InputError, Model, ReadOptions, from_arrays, from_smiles, load

pytestmark = pytest.mark.filterwarnings("ignore::ugcl_jax.errors.UgclWarning")

SMALL = {"random_features": 64}


def accounts(count, week=0, seed=0, prefix="a"):
    """A growing network whose features drift, and whose last accounts use a new channel."""
    rng, at = np.random.default_rng(seed), np.arange(400)
    kinds = rng.integers(2, size=400)
    nodes = {
        "id": [f"{prefix}{number}" for number in at],
        "balance": (rng.normal(size=400) + kinds + week) * 10**week,
        "channel": np.where((at > 150) & (kinds == 1), "app", rng.choice(["web", "shop"], 400)),
        "label": np.array(["ok", "fraud"])[kinds],
    }
    edges = pd.DataFrame(rng.integers(at[1:].repeat(2)), columns=["target"])
    edges = edges.assign(source=at[1:].repeat(2), amount=rng.gamma(2, 9, 798))[: 2 * count - 2]
    ends = {end: prefix + edges[end].astype(str) for end in ("source", "target")}
    return {"nodes": pd.DataFrame(nodes)[:count], "edges": edges.assign(**ends)}


def labelled(network, labels):
    """With these labels by id, and no others."""
    nodes = network["nodes"]
    return network | {"nodes": nodes.assign(label=nodes["id"].map(labels))}


def assert_alike(model, expected, data):
    found, wanted = (m.predict(data, probabilities=True).probabilities for m in (model, expected))
    for name, own in wanted.items():
        np.testing.assert_allclose(found[name], own, atol=2e-3)


def auc(model, data):
    return model.evaluate(data)["auc"]


@pytest.mark.parametrize("seed", range(3))
def test_a_large_graph_that_grows_and_drifts(seed, tmp_path):
    rng, labels, model = np.random.default_rng(seed), {}, None
    for week, count in enumerate((12, 100, 250, 400)):
        network = accounts(count, week, seed)
        truth = network["nodes"].set_index("id")["label"]
        new = dict(truth.drop(list(labels)).sample(frac=0.5, random_state=seed))
        mended = {name: rng.choice(["ok", "fraud"]) for name in list(labels)[week::9]}
        update = labelled(network, new | mended)
        model = model.learn(update, replace=True) if model else Model.create(update, **SMALL)
        labels |= new | mended
        if week in (1, 2):
            gone = list(labels)[::7]
            model.forget(ids=gone).save(tmp_path / str(week))
            model = Model.load(tmp_path / str(week))
            labels = {name: label for name, label in labels.items() if name not in gone}
    assert_alike(model, Model.create(labelled(network, labels), **SMALL), network)
    assert auc(model, network) > 85


def test_the_same_labels_on_a_changed_graph_are_an_update():
    before, after = accounts(200), accounts(200, week=1)
    model = Model.create(before, **SMALL)
    assert model.learn(before).state is model.state
    assert_alike(model.learn(after), Model.create(after, **SMALL), after)


def test_a_second_graph_is_refused_under_the_same_ids_and_learnt_under_its_own():
    first = accounts(300)
    model = Model.create(first, **SMALL)
    with pytest.raises(InputError, match="another graph"):
        model.learn(accounts(300, seed=1))
    with pytest.raises(InputError, match="another graph"):
        model.merge(Model.create(accounts(300, seed=1), like=model))
    both = model.learn(accounts(300, seed=1, prefix="b"))
    assert both.describe()["items"] == 600
    assert auc(both, first) > auc(model, first) - 2


def test_a_dense_graph_is_told_from_another():
    def dense(seed):
        rng = np.random.default_rng(seed)
        edges = np.argwhere(np.triu(rng.random((60, 60)) < 0.7))
        return from_arrays(edges, rng.normal(size=(60, 3)), rng.integers(2, size=60))

    with pytest.raises(InputError, match="another graph"):
        Model.create(dense(0), **SMALL).learn(dense(1))


def test_a_file_of_other_columns_does_not_take_all_its_items_labels():
    smiles = [f"{'C' * size}N" for size in range(1, 13)]
    model = Model.create({"smiles": smiles, "a": [0, 1] * 6}, options=ReadOptions(target="a"))
    with pytest.raises(InputError, match="no label of the model's targets, but 'b'"):
        model.forget({"smiles": smiles[:3], "b": [0, 1, 1]})
    assert model.forget(smiles[:3]).describe()["items"] == 9


def test_a_leaf_does_not_keep_the_value_of_its_forgotten_neighbour(tmp_path):
    network = accounts(100)
    network["nodes"].loc[7, "balance"] = 4.123456
    network["nodes"].loc[100] = "leaf", 0.0, "web", "ok"
    network["edges"].loc[len(network["edges"])] = {"source": "leaf", "target": "a7", "amount": 1}
    Model.create(network, **SMALL).forget(network, ids=["a7"]).save(tmp_path)
    stored = b"".join(file.read_bytes() for file in tmp_path.iterdir())
    assert np.float32(4.123456).tobytes() not in stored


def test_the_estimate_on_a_graph_of_noise_is_near_chance():
    rng, labels = np.random.default_rng(0), np.where(np.arange(2000) % 30, "ok", "fraud")
    network = from_arrays(rng.integers(2000, size=(4000, 2)), rng.normal(size=(2000, 1)), labels)
    assert Model.create(network, **SMALL).describe()["estimate"]["auc"] < 65


def test_a_node_with_two_targets_and_moved_features_is_forgotten():
    january, february = accounts(60), accounts(60, week=1)
    january["nodes"] = january["nodes"].rename(columns={"label": "churn"})
    february["nodes"] = february["nodes"].rename(columns={"label": "fraud"})
    model = Model.create(january, options=ReadOptions(target="churn"), **SMALL)
    model = model.learn(february, options=ReadOptions(target="fraud")).forget(ids=["a7"])
    assert [own["items"] for own in model.describe()["targets"].values()] == [59, 59]
    assert "a7" not in model.state.extras.ids


@pytest.mark.parametrize("sign", ["degree", "amount"])
def test_a_nodes_edges_tell_its_class(sign):
    rng, is_fraud = np.random.default_rng(0), np.arange(900) % 10 == 0
    sources = np.arange(900).repeat(np.where(is_fraud & (sign == "degree"), 30, 3))
    amounts = rng.gamma(9, 3, len(sources)) * np.where(
        is_fraud[sources] & (sign == "amount"), 20, 1
    )
    edges = {"source": sources, "target": rng.integers(900, size=len(sources)), "amount": amounts}
    nodes = pd.DataFrame({"id": range(900), "x": rng.normal(size=900), "label": is_fraud})
    train, asked = (
        {"nodes": nodes.assign(label=nodes.label.where(own)), "edges": edges}
        for own in (nodes.id < 600, nodes.id >= 600)
    )
    assert auc(Model.create(train, **SMALL), asked) > 97


@pytest.mark.parametrize("is_loaded", [False, True])
def test_no_file_holds_a_forgotten_nodes_category_or_extreme_value(is_loaded, tmp_path):
    network = accounts(100)
    network["nodes"].loc[7, ["balance", "channel"]] = 77.125, "ann@example.org"
    data = load(network) if is_loaded else network
    Model.create(data, **SMALL).save(tmp_path)
    Model.load(tmp_path).forget(ids=["a7"]).save(tmp_path)
    stored = b"".join(file.read_bytes() for file in tmp_path.iterdir())
    assert b"ann@" not in stored and np.float32(77.125).tobytes() not in stored
    assert auc(Model.load(tmp_path), data) > 70


def test_the_room_that_forget_has_freed_is_filled_again():
    rows = molecule_rows()
    first, later = (from_smiles(*zip(*own, strict=True)) for own in (rows[:40], rows[40:]))
    wrong = from_smiles([f"Br{'C' * size}I" for size in range(1, 61)], np.arange(60) // 3)
    clean = Model.create(first, keep=64, **SMALL)
    undone = clean.learn(wrong).forget(wrong)
    assert undone.describe()["keeps"]["vectors"] < 40
    assert_alike(undone.learn(first).learn(later), clean.learn(later), later)


def test_an_edited_output_of_predict_finds_its_own_boxes(ugcl, tmp_path):
    rows = [
        [*row[:-2], f"-${row[-2]}", row[-1]] for row in receipt_rows(range(4), background="other")
    ]
    rows[0][1:3], rows[1][-2] = (10.123456789, 1234.56789), "'=quoted"
    table, model = write_csv(tmp_path / "a.csv", RECEIPT_HEADER, rows), tmp_path / "m"
    ugcl("learn", model, table, "--set", "random_features=64")
    edited = (
        ugcl("predict", model, table).out.replace("prediction", "label").replace("total", "sum")
    )
    (tmp_path / "reviewed.csv").write_text(edited)
    ugcl("learn", model, tmp_path / "reviewed.csv", "--replace")
    facts = Model.load(model).describe()
    assert (facts["items"], facts["classes"]["sum"]) == (len(rows), 4)


def events(count=600):
    rng, hours = np.random.default_rng(0), pd.date_range("2024-01-01", periods=count, freq="h")
    ends = {end: rng.integers(30, size=count) for end in ("source", "target")}
    return pd.DataFrame(ends | {"time": hours.strftime("%Y-%m-%dT%H:%M")})


def test_a_mistyped_year_is_named_and_refused_and_a_pause_is_not():
    log = events()
    model, typo = Model.create(log[:400], **SMALL), log[400:500].copy()
    typo.loc[450, "time"] = typo.time[450].replace("2024", "2025")
    with pytest.raises(InputError, match="row 51: '2025"):
        model.learn(typo)
    with pytest.raises(InputError, match="row 451: '2025"):
        Model.create(pd.concat([log[:400], typo]), **SMALL)
    assert model.learn(typo, options=ReadOptions(allow_gaps=True)).lessons[-1]["learnt"] == 100
    assert model.learn(log[550:]).lessons[-1]["learnt"] == 50
    log.loc[9, "time"] = log.time[9].replace("2024", "2014")
    with pytest.raises(InputError, match="row 51: '2025"):
        Model.create(log[:400], **SMALL).learn(typo)


def test_a_links_label_is_corrected_later():
    log = events(300).assign(label=np.where(np.arange(300) % 7, "ok", "fraud"))
    mended = log.assign(label=log.label.mask(log.index % 20 == 1, "fraud"))
    model = Model.create(log[:200], **SMALL).learn(log[200:]).learn(mended, replace=True)
    once = Model.create(mended, **SMALL)
    assert model.describe()["classes"] == once.describe()["classes"]
    assert_alike(model, once, log)


def test_a_forgotten_extreme_number_is_in_no_file(tmp_path):
    smiles = [row[0] for row in molecule_rows()]
    for keep in (0, 64):
        data = from_smiles(smiles, [*np.linspace(1, 5, 59), 6.54321])
        model = Model.create(data, regression=True, keep=keep, **SMALL)
        model.forget(smiles[-1:]).save(tmp_path / str(keep))
        stored = b"".join(file.read_bytes() for file in (tmp_path / str(keep)).iterdir())
        assert not any(kind(6.54321).tobytes() in stored for kind in (np.float32, np.float64))


def parts(count=120, seed=0):
    """Paths whose nodes have a weight and a finish. The first few weigh next to nothing."""
    rng, owners = np.random.default_rng(seed), np.arange(count).repeat(4)
    kinds = np.r_[0, 1, rng.integers(2, size=count - 2)]
    weights = (rng.normal(size=4 * count) + kinds[owners]) * np.where(owners < 3, 1e-3, 50)
    finish = np.where((owners > 40) & (kinds[owners] == 1), "zinc", "bare")
    nodes = {"graph": owners, "id": np.tile(range(4), count), "weight": weights, "finish": finish}
    edges = {"graph": np.arange(count).repeat(3), "source": np.tile(range(3), count)}
    edges |= {"target": edges["source"] + 1, "force": rng.gamma(2, 1 + edges["graph"])}
    graphs = {"graph": range(count), "label": np.array(["sound", "weak"])[kinds]}
    return {
        "nodes": pd.DataFrame(nodes),
        "edges": pd.DataFrame(edges),
        "graphs": pd.DataFrame(graphs),
    }


def with_node_labels(tables):
    nodes = tables["nodes"]
    labels = np.where(nodes.weight > 20, "heavy", "other")
    return {"nodes": nodes.assign(label=labels), "edges": tables["edges"]}


def some(tables, graphs):
    return {name: own[own.graph.isin(graphs)] for name, own in tables.items()}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("label", [dict, with_node_labels])
@pytest.mark.slow
def test_no_first_update_fixes_the_scale_of_graphs(label, seed, tmp_path):
    tables, rng = label(parts(seed=seed)), np.random.default_rng(seed)
    ends = [3, rng.integers(4, 50), rng.integers(60, 110)]
    updates, gone = np.split(np.arange(120), ends), [1, 50]
    model = Model.create(some(tables, updates[0]), **SMALL)
    apart = Model.create(some(tables, updates[3]), like=model)
    model.learn(some(tables, updates[1])).save(tmp_path)
    model = Model.load(tmp_path).learn(some(tables, updates[2])).merge(apart)
    once = Model.create(some(tables, np.setdiff1d(range(120), gone)), **SMALL)
    assert_alike(model.forget(some(tables, gone)), once, tables)


def test_beyond_keep_a_tiny_first_update_does_no_harm():
    tables, asked = parts(400), parts(400, seed=1)
    model = Model.create(some(tables, range(3)), keep=64, **SMALL).learn(tables)
    assert model.examples is None
    assert auc(model, asked) == pytest.approx(
        auc(Model.create(tables, keep=64, **SMALL), asked), abs=1
    )


@pytest.mark.parametrize("label", [dict, with_node_labels])
def test_no_file_holds_a_forgotten_graphs_cell(label, tmp_path):
    tables = parts(40)
    tables["nodes"].loc[30, "weight"] = 277.125
    model, stored = Model.create(tables := label(tables), **SMALL), np.float32(277.125).tobytes()
    model.save(tmp_path)
    assert any(stored in file.read_bytes() for file in tmp_path.iterdir())
    if "label" in tables["nodes"]:  # One node of its graph.
        labels = tables["nodes"].label.where(tables["nodes"].index == 30)
        tables = tables | {"nodes": tables["nodes"].assign(label=labels)}
    model.forget(some(tables, [7])).save(tmp_path)
    assert not any(stored in file.read_bytes() for file in tmp_path.iterdir())


@pytest.mark.parametrize("early", [[1.0, 1.1, 60.0], [*np.linspace(1, 1.1, 20), 2.0]])
def test_which_numbers_are_outlying_goes_by_all_of_them(early):
    smiles = [row[0] for row in molecule_rows()]
    values = [*early, *np.linspace(1, 2.5, 60 - len(early))]
    first = from_smiles(smiles[: len(early)], values[: len(early)])
    model = Model.create(first, regression=True, **SMALL).learn(from_smiles(smiles, values))
    once = Model.create(from_smiles(smiles, values), regression=True, **SMALL)
    np.testing.assert_allclose(*(m.predict(smiles).labels for m in (model, once)), rtol=2e-3)


def test_a_link_is_judged_by_the_learnt_labels_of_its_ends_earlier_links():
    log = events(1500)
    log = log.assign(
        label=np.where(log.target % 5, "ok", "fraud"), way=np.where(log.index < 300, "post", "app")
    )
    model = Model.create(log[:300], **SMALL).learn(log[300:1000])
    assert auc(model, log[1000:]) > 99
    assert_alike(model, Model.create(log[:1000], **SMALL), log[1000:])
    in_classes = Model.create(log[:1000], classes=["ok"], **SMALL).learn(log[:1000])
    assert_alike(in_classes, model, log)
    # Neither a link's own label counts, nor one that ties with it or comes later.
    noise = log.assign(label=np.random.default_rng(0).choice(["a", "b"], 1500), time=log.index // 5)
    changed = noise.assign(label=noise.label.mask(noise.index >= 700, "a"))
    vectors = (Model.create(own, **SMALL).embed(noise) for own in (noise, changed))
    np.testing.assert_allclose(*(own[:705] for own in vectors), atol=1e-5)
