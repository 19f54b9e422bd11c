"""What earlier releases saved must open whole. The files under `saved/` are never made again."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest

from ugcl_jax import Model
from ugcl_jax.storage import files as storage

SAVED = Path(__file__).parent / "saved"
MODELS = sorted(path.parent for path in SAVED.glob("format-*/models/*/model.json"))


def test_every_format_has_its_fixtures():
    formats = {f"format-{number + 1}" for number in range(storage.FORMAT)}
    assert {model.parents[1].name for model in MODELS} == formats


@pytest.mark.parametrize("folder", MODELS, ids=lambda folder: folder.name)
def test_a_saved_model_gives_its_answers_and_goes_on_learning(folder, ugcl, tmp_path):
    (data,) = (folder.parents[1] / "data").glob(folder.name.partition("_")[0] + "*")
    model = Model.load(folder)
    answers = model.predict(data).rows()
    with (folder.parents[1] / "answers" / f"{folder.name}.csv").open() as file:
        expected = list(csv.DictReader(file))
    number = "prediction" if model.settings.regression else "confidence"
    found, wanted = ([float(row[number]) for row in rows] for rows in (answers, expected))
    np.testing.assert_allclose(found, wanted, atol=5e-3)
    if not model.settings.regression:
        assert [row["prediction"] for row in answers] == [row["prediction"] for row in expected]

    copy = shutil.copytree(folder, tmp_path / "model")
    assert ugcl("learn", copy, data).status == 0
    lesson = Model.load(copy).lessons[-1]
    assert lesson["learnt"] > 0
    assert lesson["skipped"] == model.describe()["items"]


@pytest.mark.parametrize("folder", sorted(SAVED.glob("format-*/run")))
def test_a_saved_run_opens_and_its_config_is_still_understood(folder, ugcl, tmp_path):
    about, run = storage.load(folder / "checkpoint.json")
    assert [record["method"] for record in about["finished"]] == ["gesn-slda"]
    assert (len(run["matrix"]), len(run["state"].memory)) == (1, 4)
    assert (
        ugcl("run", folder / "config.toml", "--method", "gesn-slda", "--out", tmp_path).status == 0
    )
    repeated = storage.load(tmp_path / "checkpoint.json")[0]["finished"][0]
    assert repeated["matrix"] == about["finished"][0]["matrix"]


@pytest.mark.parametrize("folder", sorted(SAVED.glob("format-*/finished")))
def test_a_finished_run_gives_the_same_report(folder, ugcl, tmp_path):
    for name in ("report.html", "report.csv"):
        assert ugcl("report", folder, "--out", tmp_path / name).status == 0
    with (tmp_path / "report.csv").open() as now, (folder / "report.csv").open() as before:
        for found, expected in zip(csv.DictReader(now), csv.DictReader(before), strict=True):
            assert expected.items() <= found.items()
