"""What release 0.1.0 promised. Its own code wrote the pins, which are never made again."""

import json
import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import released
from generated import CLASSES, QUICK, SCENARIOS, easy_dataset

import ugcl_jax as ugcl
from ugcl_jax.methods import builtin
from ugcl_jax.methods.analytic import FIRST_EDITION
from ugcl_jax.storage import files, migrations
from ugcl_jax.storage.architecture import architecture_of

ROOT = Path(__file__).parents[1]
PINS = Path(__file__).parent / "saved" / "release-0.1.0"
TRAINED = (
    "finetune feature-extraction independent joint ewc mas twp gem lwf dk er-gnn er er-gs er-ls "
    "er-gs-ls gesn-naive gesn-replay gesn-lwf gesn-ewc gesn-joint"
)
INTERNAL = {"Step.sides", "Step.contexts", "Step.inputs", "Transform.source"}
"""Pinned, but of types that were never public. Without them, no user could build a `Step`."""


def pinned(name):
    return json.loads((PINS / f"{name}.json").read_text())


def test_every_public_name_flag_and_call_still_holds():
    now = released.surface()
    for name, before in pinned("surface").items():
        if name in INTERNAL or name == "Step":
            continue
        assert name in now
        before = [each for each in before or () if f"{name}.{each[0]}" not in INTERNAL]
        parameters = {each[0]: each for each in now[name] or ()}
        for place, (parameter, kind, default) in enumerate(before):
            assert parameters[parameter][1] == kind, (name, parameter)
            assert default in (None, parameters[parameter][2]), (name, parameter)
            assert kind != "POSITIONAL_OR_KEYWORD" or now[name][place][0] == parameter, name
        for added in parameters.keys() - {each[0] for each in before}:
            assert parameters[added][2] is not None or "VAR" in parameters[added][1], (name, added)


def released_program(name, today):
    """Its path, unless `today`'s text still holds all of it, and so runs it in another test."""
    path = PINS / "programs" / f"{name}.py"
    if path.read_text() in today:
        pytest.skip("the manual still has this program, and its test runs it")
    return str(path)


@pytest.mark.parametrize("page", released.PAGES)
@pytest.mark.slow
def test_its_documented_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = runpy.run_path(
        released_program(Path(page).stem.lower(), released.snippets(ROOT / page))
    )
    assert np.isfinite(names["run"].ap if "run" in names else names["logits"]).all()


def test_its_own_step_runs():
    program = released_program("own_step", (ROOT / "examples/own_step.py").read_text())
    assert runpy.run_path(program)["main"]() > 0.9


def test_its_own_loss_runs():
    program = released_program("own_loss", (ROOT / "examples/own_loss.py").read_text())
    learner = ugcl.make_learner(f"{program}:er_relations", **QUICK)
    assert ugcl.run_stream(learner, ugcl.make_stream(easy_dataset("graphs", CLASSES[:4]))).ap > 85


def test_a_key_gives_the_reservoir_that_it_gave():
    now, before = released.drawn_weights(), pinned("weights")
    assert now.keys() == before.keys()
    for name, (shape, values) in before.items():
        assert now[name] == [shape, pytest.approx(values, rel=1e-5)]


def assert_answers(name, model):
    expected = np.array(pinned("analytic")[name]["scores"])
    found = released.default_answers(name, model)
    errors = np.abs(found - expected).max(axis=1) / np.abs(expected).max()
    # Compiled otherwise, the release itself moves one molecule's scores by 0.035 on JAX 0.12.
    assert np.median(errors) < 2e-4
    assert errors.max() < 0.1


@pytest.mark.parametrize("name", released.LESSONS)
def test_analytic_at_its_default_width_answers_alike_whatever_later_defaults_are(
    name, tmp_path, monkeypatch
):
    model = released.default_model(name, edition=1)
    assert_answers(name, model)
    model.save(tmp_path / "new")
    # The arrays are too large to commit, so today's go under the release's own description.
    with monkeypatch.context() as patch, files.locked(tmp_path / "old"):
        patch.setattr(files, "FORMAT", 1)
        content = {"state": model.state, "taught": model.taught}
        files.save(tmp_path / "old" / "model.json", pinned("analytic")[name]["about"], content)

    changes = {
        "graphs": {"reservoir": ugcl.Reservoir(128, max_steps=1), "largest_counted": 2},
        "nodes": {"steps": 1},
        "nodes-in-graphs": {"neighbour_weight": 3.0},
        "links": {},
    }
    for scenario, (encoder, readout) in FIRST_EDITION.items():
        changed = replace(encoder, width=7, **changes[scenario])
        monkeypatch.setitem(FIRST_EDITION, scenario, (changed, readout))
    for folder in ("old", "new"):
        opened = ugcl.Model.load(tmp_path / folder)
        assert (opened.architecture, opened.settings) == (model.architecture, model.settings)
        assert_answers(name, opened)


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize(
    "changes",
    [{}, {"memory_per_class": 3, "selection": "coverage", "temperature": 3, "replay_size": None}],
)
def test_the_migration_fills_in_what_each_method_resolves(scenario, changes):
    settings = ugcl.Settings(scenario=scenario, readout="mlp", edition=1, **changes)
    written = settings.model_dump(mode="json", exclude={"edition", "keep"})
    for method in {*TRAINED.split(), *(case.split()[0] for case in pinned("methods"))}:
        recipe, about = builtin.RECIPES[method], {"method": method, "settings": written}
        assert migrations.effective_settings(method, scenario, written) == recipe.effective(
            settings
        )
        filled = migrations.migrated({"format": 1, "about": about, "content": None})["about"]
        assert filled["architecture"] == architecture_of(recipe.parts(recipe.resolved(settings)))
