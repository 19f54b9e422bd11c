"""Defaults that must not mislead: which class, how sure, which molecule, and which number."""

import json

import numpy as np
import pandas as pd
import pytest
from rdkit import Chem
from rdkit.Chem.EnumerateStereoisomers import EnumerateStereoisomers

from ugcl_jax import (
    InputError,
    Model,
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
from ugcl_jax.data.labels import positive_class
from ugcl_jax.storage.migrations import _positives

pytestmark = pytest.mark.filterwarnings("ignore::ugcl_jax.errors.UgclWarning")

SMALL = {"random_features": 64}
AMINES, ALCOHOLS = ([f"{'C' * size}{end}" for size in range(1, 16)] for end in "NO")


def table(**columns):
    return pd.DataFrame({"smiles": AMINES + ALCOHOLS} | columns)


def halves(first, second):
    return [first] * 15 + [second] * 15


def trained(data, target, **more):
    return Model.create(data, options=ReadOptions(target=target, **more))


def noise(count=2000):
    rng = np.random.default_rng(0)
    labels = np.where(rng.random(count) < 0.04, "kestrel", "wren")
    features = rng.normal(size=(count, 2)) + 0.8 * (labels == "kestrel")[:, None]
    edges, is_train = rng.integers(count, size=(2 * count, 2)), np.arange(count) % 2 == 0
    return [
        from_arrays(edges, features, np.where(own, labels, "")) for own in (is_train, ~is_train)
    ]


@pytest.mark.parametrize(
    "pair",
    ["fraud ok", "illicit licit", "bot human", "anomaly normal", "potent weak", "blocker safe",
     "mutagen safe", "bad good", "1 0", "1 -1", "BBB+ BBB-",
     "Active Inactive", "+ -", "binder non-binder", "high low"],
)  # fmt: skip
def test_names_settle_the_positive_class_however_common_it_is(pair):
    yes, no = pair.split()
    assert positive_class({yes: 90, no: 10}) == yes == positive_class({no: 5, yes: 5})


def test_otherwise_it_is_the_rarer_and_among_three_a_name_wins():
    assert positive_class({"1": 10, "2": 90}) == "1"
    assert positive_class({"ant": 10, "bee": 90}) == "ant"
    assert positive_class({"authorized": 96, "unauthorized": 4}) == "unauthorized"
    assert positive_class({"soluble": 5, "insoluble": 5}) == "soluble"
    assert positive_class({"Active": 15, "Inactive": 13, "Inconclusive": 2}) == "Active"


def test_the_positive_class_is_named_stays_and_can_be_set(ugcl, tmp_path):
    model, data = tmp_path / "m", tmp_path / "a.csv"
    table(label=["ant"] * 5 + ["bee"] * 25).to_csv(data, index=False)
    assert "positive     ant" in ugcl("learn", model, data).out
    assert ", of ant" in ugcl("evaluate", model, data).out
    more = from_smiles([f"{'C' * size}S" for size in range(1, 40)], ["ant"] * 39)
    assert Model.load(model).learn(more).describe()["positive"] == "ant"
    assert "Updated" in ugcl("learn", model, data, "--positive", "bee").out
    assert json.loads(ugcl("evaluate", model, data, "--json").out)["positive"] == "bee"
    assert "no class 'wasp'" in ugcl("learn", model, data, "--positive", "wasp").err


def test_one_target_gets_its_own_positive_class():
    data = table(a=halves("x", "y"), b=halves("y", "x"))
    model = Model.create(data, options=ReadOptions(target="*"), positive=["a=x", "b=y"])
    row = model.predict(["CC(C)CCN"]).rows()[0]
    assert row["p(a)"] > 0.9 and row["p(b)"] > 0.9
    with pytest.raises(InputError, match="TARGET=CLASS"):
        model.learn(data, positive=["x", "y"])


def test_a_saved_model_keeps_the_positive_class_that_it_had():
    about = {"featuriser": {}, "lessons": [{"classes": {"fraud": 3, "legit": 97}}]}
    assert _positives(about) == {"": "legit"}


def test_p_of_a_target_with_three_classes_ranks_one_of_them():
    model = trained(
        table(outcome=halves("Active", "Inactive")[:28] + ["Inconclusive"] * 2), "outcome"
    )
    amine, alcohol = model.predict(["CC(C)CCCN", "CC(C)CCCO"]).rows()
    assert amine["p(outcome)"] > 0.9 > 0.1 > alcohol["p(outcome)"]


def test_calls_of_a_rare_class_are_as_confident_as_they_are_right():
    first, second = noise()
    model = Model.create(first, **SMALL)
    usual, equal = (model.predict(second, priors=priors) for priors in (None, "equal"))
    is_called = (usual.labels == "kestrel") & (second.labels != "")
    assert (usual.labels == equal.labels).all() and equal.confidence[is_called].mean() > 0.55
    right = np.mean(second.labels[is_called] == "kestrel")
    assert usual.confidence[is_called].mean() == pytest.approx(right, abs=0.06)
    scores = model.evaluate(second)
    assert scores["positive"] == "kestrel" and scores["average_precision"] < 50


def varied(count, seed=0):
    rng = np.random.default_rng(seed)
    parts = ["C", "CC", "C(C)", "O", "N", "C(=O)", "c1ccc(cc1)", "C1CCC(CC1)", "S", "C(F)"]
    return ["C" + "".join(rng.choice(parts, rng.integers(4, 9))) + "C" for _ in range(count)]


def test_an_element_that_was_never_seen_is_new():
    smiles = varied(300)
    model = Model.create(from_smiles([*smiles, "C[Te]C"], ["N" in own for own in [*smiles, ""]]))
    asked = [smiles[0] + "C", "[He]", smiles[0] + "[Po]", smiles[0] + "Br"]
    usual, *new = model.predict(asked, novelty=True).novelty
    assert usual < 0.8 and min(new) > 0.97


@pytest.mark.parametrize("column", ["city", "note"])
def test_a_category_or_a_word_that_was_never_seen_is_new(column):
    rng = np.random.default_rng(0)
    nodes = pd.DataFrame(rng.normal(size=(600, 8))).add_prefix("x").assign(id=range(600))
    nodes[column], nodes["label"] = [f"town{at % 25}" for at in range(600)], nodes.x0 > 0
    edges = pd.DataFrame(rng.integers(600, size=(1500, 2)), columns=["source", "target"])
    known = nodes.assign(label=nodes.label.where(nodes.id < 500))
    options = ReadOptions(text=["note"] * (column == "note"))
    model = Model.create({"nodes": known, "edges": edges}, options=options, **SMALL)
    known.loc[590:, column] = [f"zebu{letter}" for letter in "abcdefghij"]
    novelty = model.predict({"nodes": known, "edges": edges}, novelty=True).novelty
    assert novelty[590:].min() > 0.95 and np.mean(novelty[500:590] > 0.95) < 0.2


def test_a_graph_with_a_category_that_was_never_seen_is_new():
    def graphs(kinds):
        rows = [(g, at, kind) for g, own in enumerate(kinds) for at, kind in enumerate(own)]
        links = [(g, at, at + 1) for g, own in enumerate(kinds) for at in range(len(own) - 1)]
        labels = {"graph": range(len(kinds)), "label": [own[0] == "a" for own in kinds]}
        nodes = pd.DataFrame(rows, columns=["graph", "id", "kind"])
        edges = pd.DataFrame(links, columns=["graph", "source", "target"])
        return {"nodes": nodes, "edges": edges, "graphs": pd.DataFrame(labels)}

    kinds = np.random.default_rng(0).choice(list("abcd"), (100, 20)).tolist()
    model = Model.create(graphs(kinds), **SMALL)
    asked = graphs([[*kinds[0][:-1], last] for last in "az"])
    usual, new = model.predict(asked, novelty=True).novelty
    assert usual < 0.5 and new > 0.97


def test_an_interval_widens_with_novelty():
    smiles, rng = varied(300), np.random.default_rng(0)
    values = [own.count("c") / 6 - own.count("O") + rng.normal() / 3 for own in smiles]
    model = Model.create(from_smiles(smiles, values), regression=True)
    answers = model.predict([smiles[0] + "C", "FC(F)(F)[Si](Br)(Br)I"], interval=0.9)
    near, far = answers.high - answers.low
    assert far > 1.2 * near


def test_only_listed_counter_ions_are_dropped():
    acids = [f"{'C' * size}C(=O)[O-]" for size in range(2, 14)]
    salts = [f"{own}.[Na+]" for own in acids] + [f"{own}.{own}.[Hg+2]" for own in acids]
    model = Model.create(from_smiles(salts, ["safe"] * 12 + ["toxic"] * 12))
    asked = ["CC(=O)[O-].CC(=O)[O-].[Hg+2]", "CC(=O)[O-].[Na+]", "CC(=O)O"]
    assert model.predict(asked).labels.tolist() == ["toxic", "safe", "safe"]
    same = [
        f"CC(=O)O{rest}" for rest in ("", ".O", ".Cl", ".[K+]", ".OS(=O)(=O)O", ".[Ca+2]", ".N")
    ]
    other = [f"CC(=O)O{rest}" for rest in (".[Pb+2]", ".[Zn]", ".[C-]#N", ".[O-][Cr](=O)(=O)[O-]")]
    vectors = model.embed(same + other)
    assert [np.allclose(own, vectors[0]) for own in vectors] == [True] * 7 + [False] * 4


@pytest.mark.parametrize(
    "flat",
    ["ClC1C(Cl)C(Cl)C(Cl)C(Cl)C1Cl", "OC(=O)C(O)C(O)C(O)C(=O)O", "CC1CCC(O)CC1", "CC=CCCCCC=CC",
     "CC1CCCCCCC(C)CCCCCCC(C)CCCCCCC(C)CCCCCC1", "CC1CCCCOC(C)CCCCOC(C)CCCCOC(C)CCCCO1",
     "OC1C(O)C(O)C1O"],
)  # fmt: skip
def test_stereoisomers_are_as_many_items_as_inchi_has(flat):
    isomers = list(EnumerateStereoisomers(Chem.MolFromSmiles(flat)))
    spelt = [own for each in isomers for own in Chem.MolToRandomSmilesVect(each, 2, randomSeed=1)]
    model = Model.create(from_smiles(spelt, ["a"] * len(spelt)))
    count = len(set(map(Chem.MolToInchi, isomers)))
    assert model.describe()["items"] == count > 1
    assert model.forget(spelt[:1]).describe()["items"] == count - 1


def test_the_cis_and_the_trans_ring_get_their_own_labels():
    pair = ["C[C@H]1CC[C@@H](O)CC1", "C[C@H]1CC[C@H](O)CC1"]
    model = Model.create(from_smiles(pair + AMINES, ["a", "b"] + ["c"] * 15))
    assert model.predict(pair).labels.tolist() == ["a", "b"]


SERIES = [f"{0.1 + 0.05 * at:.2f}" for at in range(15)]


@pytest.mark.parametrize("how", ["target", "label"])
@pytest.mark.slow
def test_a_series_of_bounds_is_predicted_beyond_them(how, tmp_path):
    data, options = table(IC50=SERIES + [">30"] * 15), ReadOptions(**{how: "IC50"})
    Model.create(data, options=options, regression=True).save(tmp_path)
    answers = (model := Model.load(tmp_path)).predict(["CC(C)CCCO", "CCCCO", "CC(C)CCCN"])
    *alcohols, amine = answers.targets.get("IC50", answers).labels
    assert min(alcohols) >= 30 and amine < 3
    assert model.evaluate(data)["bounds_met"] == 100
    assert model.learn(data).lessons[-1]["skipped"] == 30
    rest = Model.create(data[:20], options=options, regression=True)
    found, wanted = (own.predict(ALCOHOLS).to_frame() for own in (model.forget(data[20:]), rest))
    np.testing.assert_allclose(found.iloc[:, 1], wanted.iloc[:, 1], rtol=0.02)
    assert not model.forget(ALCOHOLS).state.extras.censored


def test_an_upper_bound_is_fitted_too_and_a_run_scores_no_bound():
    data = table(label=[f"{7 + at % 4 / 4}" for at in range(15)] + ["< 5"] * 15)
    assert Model.create(data, regression=True).predict(["CCCCO"]).labels[0] < 5
    stream = make_stream(load(data), StreamOptions(metric="rmse", test_share=0.3))
    assert "<5.0" in stream.task(0).labels and "<5.0" not in stream.scored(0)[0].labels
    for method, more in (("analytic", {}), ("finetune", {"epochs": 1})):
        assert np.isfinite(run_stream(make_learner(method, **stream.problem, **more), stream).ap)


def export(**changes):
    columns = {"Standard Type": "IC50", "Standard Relation": halves("'='", "'>'")}
    columns |= {"Standard Value": [100.5 + 10 * at for at in range(15)] + [30] * 15}
    return table(**columns | {"Standard Units": halves("nM", "uM")} | changes)


def test_relations_and_units_are_read_and_later_data_is_converted():
    model = trained(export(), "Standard Value")
    alcohol, amine = model.predict(["CCCCO", "CCCCN"]).targets["Standard Value"].labels
    assert alcohol > 30_000 and amine == pytest.approx(130.5, rel=0.1)
    assert model.describe()["units"] == {"Standard Value": "IC50 in nM"}
    micromolar = export(**{"Standard Units": "µmol/L"})
    micromolar.loc[:14, "Standard Value"] /= 1000
    assert model.learn(micromolar).lessons[-1]["skipped"] == 30
    assert model.export().evaluate(micromolar)["rmse"] < 50
    for change in ({"Standard Units": "%"}, {"Standard Type": "Ki"}):
        with pytest.raises(InputError, match="earlier data's IC50 in nM"):
            model.learn(export(**change))
    with pytest.raises(InputError, match="--set unit=UNIT"):
        model.merge(trained(micromolar, "Standard Value"))


def test_a_mixture_that_cannot_be_converted_is_refused_with_a_way_out():
    mixed = export(**{"Standard Units": ["nM"] * 28 + ["ug.mL-1"] * 2})
    with pytest.raises(InputError, match=r"2 in 'ug.mL-1'.*--set unit=nM"):
        trained(mixed, "Standard Value")
    assert trained(mixed, "Standard Value", unit="nM").describe()["items"] == 28
    types = export(**{"Standard Type": ["IC50", "Ki"] * 15})
    with pytest.raises(InputError, match="mixes measurements of 'IC50', 'Ki'"):
        trained(types, "Standard Value")
    assert trained(types, "Standard Value", feature="Standard Type").describe()["items"] == 30
    with pytest.raises(InputError, match="'about' is no relation"):
        trained(export(**{"Standard Relation": "about"}), "Standard Value")


def test_a_unit_in_the_values_cell_does_not_make_a_class_of_each_value():
    cells = [f"{n}.5 uM" for n in range(10)] + [f"{n}nM" for n in range(100, 110)] + [">30"] * 10
    with pytest.raises(InputError, match=r"measurements with units, such as '0\.5 uM'"):
        trained(table(IC50=cells), "IC50")
    with pytest.raises(InputError, match="measurements with units"):
        Model.create(table(label=cells))
    with pytest.warns(UgclWarning, match="--regression for measurements"):
        Model.create(table(label=[f"{n}.5" for n in range(10)] + [">30"] * 20))
    assert Model.create(table(label=halves("0.5 mg", "10 mg"))).describe()["items"] == 30


def test_a_plain_relation_or_unit_qualifies_only_the_one_measurement():
    data = table(relation=halves("<", ">"), units=halves("nM", "uM"), active=halves(1, 0))
    assert trained(data, "active").describe()["targets"]["active"]["classes"] == {"0": 15, "1": 15}
    data = data.assign(IC50=np.linspace(1, 30, 30))
    assert load(data, ReadOptions(target="IC50")).targets["IC50"][-1] == ">30000.0"
    with pytest.raises(InputError, match="'relation' could belong to 'pIC50', 'IC50'"):
        trained(data.assign(pIC50=np.linspace(5, 8, 30)), "pIC50")
    pubchem = table(**{"Activity Value [uM]": 2.5, "Activity Qualifier": ">"})
    assert set(*load(pubchem, ReadOptions(target="*Value*")).targets.values()) == {">2.5"}


def test_files_in_different_units_make_one_update(tmp_path):
    for name, unit, value in (("a", "nM", 500), ("b", "uM", 0.5)):
        rows = {"smiles": AMINES if name == "a" else ALCOHOLS, "IC50": value, "IC50 units": unit}
        pd.DataFrame(rows).to_csv(tmp_path / f"{name}.csv", index=False)
    paths = sorted(tmp_path.iterdir())
    assert set(load(paths, ReadOptions(target="IC50")).targets["IC50"]) == {"500.0"}
    assert trained(paths, "IC50").predict(["CCO"]).rows()[0]["IC50"] == pytest.approx(500)


def at_two_ph():
    """Amines gain with the pH, and acids lose."""
    acids = [f"{'C' * size}C(=O)O" for size in range(1, 16)]
    rows = [
        (own, ph, at / 2 + slope * ph)
        for series, slope in ((AMINES, 0.5), (acids, -0.5))
        for at, own in enumerate(series)
        for ph in (2, 9)
    ]
    return pd.DataFrame(rows, columns=["smiles", "pH", "logD"])


def test_a_feature_is_an_input_and_part_of_the_item():
    data, options = at_two_ph(), ReadOptions(label="logD", feature="pH")
    with pytest.warns(UgclWarning, match="'pH' not used; --feature"):
        Model.create(data, options=ReadOptions(label="logD"), regression=True)
    model = Model.create(data, options=options, regression=True)
    asked = {"smiles": ["CC(C)CCCN"] * 2 + ["CC(C)CCC(=O)O"] * 2, "pH": [2, 9, 2, 9]}
    np.testing.assert_allclose(np.diff(model.predict(asked).labels)[::2], [3.5, -3.5], atol=1)
    assert model.lessons[-1]["relabelled"] == 0
    assert model.forget(data[:1]).describe()["items"] == 59
    with pytest.raises(InputError, match="no column for --feature 'pH'"):
        model.predict(["CCN"])
    with pytest.raises(InputError, match="first update fixed the features"):
        model.learn(data.assign(T=1), options=ReadOptions(feature="T"))


@pytest.mark.parametrize(("method", "more"), [("analytic", {}), ("finetune", {"epochs": 30})])
def test_any_method_reads_a_feature_of_text(method, more):
    data = pd.concat([table(cell=name, label=name == "HeLa") for name in ("HeLa", "CHO")])
    model = Model.create(data, method, options=ReadOptions(feature="cell"), **more)
    asked = {"smiles": ["CCCN"] * 2, "cell": ["hela", "CHO"]}
    assert model.predict(asked).labels.tolist() == ["True", "False"]


def test_a_target_beside_a_number_is_ambiguous():
    data = table(target=["EGFR", "HER2"] * 15, pIC50=np.linspace(5, 8, 30))
    with pytest.raises(InputError, match="'target' and 'pIC50' could each be the label"):
        Model.create(data)
    model = Model.create(data, options=ReadOptions(label="target"))
    assert len(model.predict(data).labels) == model.evaluate(data)["items"] == 30
