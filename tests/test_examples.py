import re
import runpy
import tomllib
from pathlib import Path

import numpy as np
import pytest
from generated import CLASSES, QUICK, SCENARIOS, easy_dataset

import ugcl_jax as ugcl

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_the_new_loss_runs_unchanged_in_every_scenario(scenario):
    file = EXAMPLES / "own_loss.py"
    assert len(file.read_text().splitlines()) < 50
    learner = ugcl.make_learner(f"{file}:er_relations", scenario, **QUICK)
    run = ugcl.run_stream(learner, ugcl.make_stream(easy_dataset(scenario, CLASSES[:4])))
    assert max(run.log[-1]["losses"]["relations"]) > 0
    assert run.ap > 85


def test_the_hand_written_step_learns_without_forgetting():
    assert runpy.run_path(EXAMPLES / "own_step.py")["main"]() > 0.9


@pytest.mark.parametrize("name", ["own_module", "many_seeds", "tune_reservoir", "own_setting"])
def test_the_examples_are_short_and_use_public_names_only(name):
    text = (EXAMPLES / f"{name}.py").read_text()
    assert len(text.splitlines()) < 60
    assert re.findall("ugcl_jax.*", text) == ["ugcl_jax as ugcl"]
    assert set(re.findall(r"\bugcl\.(\w+)", text)) <= set(ugcl.__all__)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_module_of_ones_own_distils_structure_in_every_scenario(scenario):
    learner = ugcl.make_learner(f"{EXAMPLES}/own_module.py:sage", scenario, **QUICK)
    run = ugcl.run_stream(learner, ugcl.make_stream(easy_dataset(scenario, CLASSES[:4])))
    assert min(max(run.log[-1]["losses"][term]) for term in ("local", "global")) > 0
    assert run.ap > 85


def test_eight_seeds_and_three_weights_learn_a_stream_in_one_call():
    file = EXAMPLES / "many_seeds.py"
    matrices = np.asarray(runpy.run_path(str(file))["matrices"])
    assert len(file.read_text().splitlines()) < 25
    assert matrices.shape == (3, 8, 2, 2)
    assert matrices[:, :, -1].mean(axis=(1, 2)).min() > 80
    # The weight acts from the second task on, and the seed from the first.
    assert (matrices[0, :, 0, 0] == matrices[2, :, 0, 0]).all()
    assert (matrices[0, :, 1] != matrices[2, :, 1]).any()
    assert len(np.unique(matrices[0, :, -1], axis=0)) > 1


def test_a_tuned_reservoir_errs_less_on_unseen_molecules():
    names = runpy.run_path(f"{EXAMPLES}/tune_reservoir.py", run_name="__main__")
    assert names["after"] < 0.8 * names["before"]


def test_a_search_finds_a_recipes_own_setting(ugcl, tmp_path):
    assert ugcl("search", EXAMPLES / "own_setting.toml", "--out", tmp_path).status == 0
    assert tomllib.loads((tmp_path / "best.toml").read_text())["methods"][0]["calm"] == 0.001
