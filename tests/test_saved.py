"""What earlier releases saved must open whole. The files under `saved/` are never made again."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tomli_w

from ugcl_jax import Model, ReadOptions
from ugcl_jax.experiments.report import read_comparisons
from ugcl_jax.storage import files as storage

SAVED = Path(__file__).parent / "saved"
MODELS = sorted(path.parent for path in SAVED.glob("format-*/models/*/model.json"))


def test_every_format_has_its_fixtures():
    formats = {f"format-{number}" for number in range(1, storage.FORMAT + 1)}
    assert {model.parents[1].name for model in MODELS} >= formats


@pytest.mark.parametrize("folder", MODELS, ids=lambda folder: folder.name)
@pytest.mark.slow
def test_a_saved_model_gives_its_predictions_and_goes_on_learning(folder, ugcl, tmp_path):
    (data,) = (folder.parents[1] / "data").glob(folder.name.partition("_")[0] + "*")
    model = Model.load(folder)
    answers = model.predict(data, priors=None if model.settings.regression else "equal").rows()
    with (folder.parents[1] / "answers" / f"{folder.name}.csv").open() as file:
        expected = list(csv.DictReader(file))
    number = "prediction" if model.settings.regression else "confidence"
    found, wanted = ([float(row[number]) for row in rows] for rows in (answers, expected))
    np.testing.assert_allclose(found, wanted, atol=5e-3)
    if not model.settings.regression:
        assert [row["prediction"] for row in answers] == [row["prediction"] for row in expected]

    copy = shutil.copytree(folder, tmp_path / "model")
    assert ugcl("learn", copy, data).status == 0
    update = Model.load(copy).lessons[-1]
    assert update["learnt"] > 0
    assert update["skipped"] == model.describe()["items"]


@pytest.mark.parametrize("folder", sorted(SAVED.glob("format-*/named/*")), ids=lambda f: f.name)
@pytest.mark.slow
def test_a_saved_model_of_named_targets_gives_its_predictions_and_goes_on_learning(folder):
    data, model = folder.parents[1] / "data/assays.csv", Model.load(folder)
    with (folder.parents[1] / "answers" / f"named_{folder.name}.csv").open() as file:
        expected = [[float(row["p(polar)"]), float(row["length"])] for row in csv.DictReader(file)]
    found = [[row["p(polar)"], row["length"]] for row in model.predict(data).rows()]
    np.testing.assert_allclose(found, expected, atol=5e-3)
    assert model.learn(data).describe()["targets"]["length"]["items"] == len(expected)


def test_a_saved_number_of_few_labels_gives_its_predictions_and_a_new_target_leaves_its_views():
    model, data = Model.load(SAVED / "format-2/sparse"), SAVED / "format-2/data/assays.csv"
    for name, expected in json.loads((SAVED / "format-2/answers/sparse.json").read_text()).items():
        np.testing.assert_allclose(model.predict(data).targets[name].labels, expected, atol=5e-3)
    more = {"smiles": [f"Br{'C' * size}I" for size in range(1, 41)], "new": [0, 1] * 20}
    later = model.learn(more, options=ReadOptions(target="new"))
    before, after = (each.state.model["ensemble"].targets["length"] for each in (model, later))
    assert later.state.extras.ensemble.coreset.responses["length"].any(axis=1).sum() < 32
    np.testing.assert_equal(after.readouts["atom counts"], before.readouts["atom counts"])


@pytest.mark.parametrize("folder", sorted(SAVED.glob("format-*/links/*")), ids=lambda f: f.name)
def test_a_saved_model_of_links_gives_its_predictions_and_knows_its_events(folder):
    data, model = folder.parents[1] / "data", Model.load(folder)
    first, later = data / f"{folder.name}.csv", data / f"later_{folder.name}.csv"
    with (folder.parents[1] / "answers" / f"links_{folder.name}.csv").open() as file:
        expected = list(csv.DictReader(file))
    number = "score" if "score" in expected[0] else "confidence"
    found = [row[number] for row in model.predict(later, priors="equal").rows()]
    np.testing.assert_allclose(found, [float(row[number]) for row in expected], atol=5e-3)
    events = model.describe()["stream"]["events"] + len(expected)
    assert model.learn(first).learn(later).describe()["stream"]["events"] == events


@pytest.mark.parametrize("folder", sorted(SAVED.glob("format-*/run")))
def test_a_saved_run_opens_and_its_config_is_still_understood(folder, ugcl, tmp_path):
    about, (run,) = storage.load(folder / "checkpoint.json")
    assert [record["method"] for record in about["finished"]] == ["gesn-slda"]
    assert (len(run["matrix"]), len(run["state"].memory)) == (1, 4)
    assert (
        ugcl("run", folder / "config.toml", "--method", "gesn-slda", "--out", tmp_path).status == 0
    )
    repeated = storage.load(tmp_path / "checkpoint.json")[0]["finished"][0]
    assert repeated["matrix"] == about["finished"][0]["matrix"]


# Format 1's own run lacks scores that its release recorded, so a run of that release stands in.
@pytest.mark.parametrize("saved", ["release-0.1.0", "format-2", "format-3"])
@pytest.mark.slow
def test_a_saved_run_resumes_and_finishes(saved, ugcl, tmp_path):
    copy = shutil.copytree(SAVED / saved / "run", tmp_path / "run")
    shutil.copytree(SAVED / "format-1" / "data", tmp_path / "data")
    assert ugcl("run", copy / "config.toml", "--out", tmp_path / "unbroken").status == 0
    changed = ugcl("run", copy / "config.toml", "--out", copy, "--set", "replay_size=3")
    assert "another config" in changed.err
    assert ugcl("run", copy / "config.toml", "--out", copy).status == 0
    resumed, unbroken = (
        storage.load(f / "checkpoint.json")[0] for f in (copy, tmp_path / "unbroken")
    )
    # The draws differ from that release's, so only what it had scored must stay.
    about, (run,) = storage.load(SAVED / saved / "run" / "checkpoint.json")
    found, expected = (
        [(r["method"], r["seed"], np.shape(r["matrix"])) for r in own["finished"]]
        for own in (resumed, unbroken)
    )
    assert found == expected
    assert resumed["finished"][len(about["finished"])]["matrix"][0] == run["matrix"][0]


@pytest.mark.parametrize("folder", sorted(SAVED.glob("format-*/finished")))
def test_a_finished_run_pools_with_todays(folder, ugcl, tmp_path):
    config = json.loads((folder / "results.json").read_text())["config"]
    config["data"]["source"] = str(folder.parent / "data" / "molecules.csv")
    (tmp_path / "c.toml").write_text(tomli_w.dumps(config))
    assert ugcl("run", tmp_path / "c.toml", "--seed", 9, "--out", tmp_path / "new").status == 0
    (comparison,) = read_comparisons([folder, tmp_path / "new"])
    assert [len(method.runs) for method in comparison.methods.values()] == [3, 3]


@pytest.mark.parametrize("folder", sorted(SAVED.glob("format-*/finished")))
def test_a_finished_run_gives_the_same_report(folder, ugcl, tmp_path):
    for name in ("report.html", "report.csv"):
        assert ugcl("report", folder, "--out", tmp_path / name).status == 0
    with (tmp_path / "report.csv").open() as now, (folder / "report.csv").open() as before:
        for found, expected in zip(csv.DictReader(now), csv.DictReader(before), strict=True):
            assert expected.items() <= found.items()


def test_a_run_from_before_dropout_pools_only_with_runs_without_it(tmp_path):
    results = json.loads((SAVED / "format-2" / "finished" / "results.json").read_text())
    label, method = next(iter(results["methods"].items()))
    for seed, added in enumerate(({}, {"dropout": 0.0}, {"dropout": 0.5})):
        own = {"runs": [method["runs"][0] | {"seed": seed}], "settings": {"width": 64} | added}
        (tmp_path / str(seed)).mkdir()
        content = json.dumps(results | {"methods": {label: method | own}})
        (tmp_path / str(seed) / "results.json").write_text(content)
    (comparison,) = read_comparisons([tmp_path])
    found = {method.label: len(method.runs) for method in comparison.methods.values()}
    assert found == {f"{label} (dropout=0)": 2, f"{label} (dropout=0.5)": 1}


def test_settings_of_speed_may_change_and_are_not_saved(ugcl, tmp_path):
    data, model = SAVED / "format-2" / "data" / "molecules.csv", tmp_path / "model"
    speed = "--set", "shapes=one", "--set", "parallel_runs=2"
    assert ugcl("learn", model, data, "--method", "gesn-slda", *speed).status == 0
    assert ugcl("learn", model, data, "--set", "shapes=buckets").status == 0
    assert ugcl("learn", tmp_path / "other", data, "--like", model, *speed).status == 0
    for folder in (model, tmp_path / "other"):
        saved = storage.about_of(folder / "model.json")["settings"]
        assert not saved.keys() & {"devices", "shapes", "parallel_runs"}
