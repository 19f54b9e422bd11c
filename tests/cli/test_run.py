import json
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from generated import molecule_rows, start_ugcl, write_csv

from ugcl_jax.cli import backend
from ugcl_jax.experiments import folder as run_folder
from ugcl_jax.experiments.folder import Checkpoints

OWN_METHOD = """import ugcl_jax as ugcl
def mine(settings):
    return ugcl.closed_form(settings, ugcl.Reservoir(settings.units), "{}")
"""
FAST = ["--set", "epochs=2", "--set", "width=8", "--set", "units=16", "--set", "random_features=20"]
CONFIGS = Path(__file__).parents[2] / "configs"


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_csv(tmp_path / "molecules.csv", "smiles,label", molecule_rows())


def results_in(folder):
    return json.loads(Path(folder, "results.json").read_text(), parse_constant=pytest.fail)


def matrices(folder):
    return {
        name: [run["matrix"] for run in m["runs"]]
        for name, m in results_in(folder)["methods"].items()
    }


def test_a_run_writes_its_contract_and_its_config_repeats_it(ugcl, table):
    done = ugcl(
        "run",
        table,
        "--method",
        "er",
        "--method",
        "gesn-slda",
        "--seeds",
        2,
        "--set",
        "folds=2",
        *FAST,
    )
    (folder,) = Path("runs").iterdir()
    results = results_in(folder)
    assert done.status == 0
    assert re.search(r"gesn-slda +[\d.]+ ± ", done.out)
    assert all(
        word in done.out
        for word in ("74 atom features", "alcohol, amine | bromide", "2 seeded folds", "cpu")
    )
    assert "\x1b" not in done.out + done.err
    assert list(results) == ["format", "config", "protocol", "environment", "methods"]
    method = results["methods"]["er"]
    assert method.keys() >= {"ap", "ap_std", "af", "af_std", "runs"}
    contract = {"seed", "fold", "ap", "af", "matrix", "seconds", "state_bytes"}
    assert method["runs"][0].keys() >= contract
    assert [(run["seed"], run["fold"]) for run in method["runs"]] == [
        (0, 0),
        (0, 1),
        (1, 0),
        (1, 1),
    ]
    assert method["runs"][0]["matrix"][0][1] is None
    assert all(
        (folder / name).read_bytes().startswith(b"\x89PNG") for name in ("matrix.png", "curve.png")
    )
    assert ugcl("run", folder / "config.toml", "--out", "again").status == 0
    assert matrices("again") == matrices(folder)


@pytest.mark.slow
def test_ctrl_c_says_how_to_resume_and_a_new_process_ends_with_the_same_result(
    ugcl, table, monkeypatch
):
    arguments = (
        "run",
        table,
        "--method",
        "gesn-slda",
        "--method",
        "er-gs-ls",
        "--set",
        "task_sizes=2,1",
        *FAST,
    )
    ugcl(*arguments, "--out", "unbroken")
    note = Checkpoints.note

    def interrupted(self, finished, running):
        note(self, finished, running)
        if finished and any(len(run.matrix) == 2 for run in running.values()):
            raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoints, "note", interrupted)
    stopped = ugcl(*arguments, "--out", "broken")
    assert stopped.status == 130
    assert "--out broken" in stopped.err
    process = start_ugcl(*arguments, "--out", "broken", compiles_quickly=True)
    assert process.communicate() and process.returncode == 0
    logs = [
        json.loads(Path(name, "log.json").read_text())[1]["tasks"]
        for name in ("broken", "unbroken")
    ]
    assert logs[0][3]["losses"] == logs[1][3]["losses"]
    assert matrices("broken") == matrices("unbroken")


@pytest.mark.parametrize(
    "change", ["config (learner.units)", "version of the data", "package version", "method file"]
)
def test_a_changed_run_is_refused_by_name_until_restarted(ugcl, table, monkeypatch, change):
    Path("mine.py").write_text(OWN_METHOD.format("lda"))
    arguments = ["run", table, "--method", "mine.py:mine", "--out", "out", *FAST]
    assert ugcl(*arguments).status == ugcl(*arguments).status == 0
    before = Path("out/results.json").read_bytes()
    if "config" in change:
        arguments += ["--set", "units=8"]
    elif "data" in change:
        write_csv(table, "smiles,label", [*molecule_rows()[1:], ("CO", "amine")])
    elif "package" in change:
        monkeypatch.setattr(run_folder, "__version__", "99")
    else:
        Path("mine.py").write_text(OWN_METHOD.format("ridge"))
    refused = ugcl(*arguments)
    assert (refused.status, Path("out/results.json").read_bytes()) == (2, before)
    assert change in refused.err
    assert ugcl(*arguments, "--restart").status == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.csv"], "'absent.csv' is no file"),
        (["absent.toml"], "absent.toml: cannot be read"),
        (["molecules.csv", "--method", "er-gsls"], "did you mean er-gs-ls"),
        (["molecules.csv", "--method", "absent.py:mine"], "cannot be loaded"),
        (["molecules.csv", "--method", "mine.py"], "as in mine.py:recipe"),
        (["molecules.csv", "--method", "er,gem"], "--method once for each"),
        (["molecules.csv", "--set", "seeds=3"], "--seeds"),
        (["molecules.csv", "--set", "sampler=bayesian"], "under [search]"),
        (["molecules.csv", "--out", "searched"], "holds a search"),
        (["molecules.csv", "--set", "memroy=3"], "did you mean memory"),
        (["molecules.csv", "--set", 'classes=["amine"]'], "at least two classes"),
        (["molecules.csv", "--set", "max_classes=3"], "raise data.max_classes"),
        (["molecules.csv", "--set", "devices=99"], "devices is 99"),
        (["molecules.csv", "--out", "molecules.csv/out"], "cannot be written"),
        (["molecules.csv", "--out", "mine"], "holds a results.json but no run"),
        (
            ["molecules.csv", "--set", "test_share=0", "--set", "task_sizes=1"],
            "no test item to score",
        ),
        (["faulty.csv", "--strict"], "row 61"),
    ],
)
def test_a_mistake_gives_one_line_and_status_2_before_training(ugcl, table, arguments, message):
    write_csv(Path("faulty.csv"), "smiles,label", [*molecule_rows(), ("C(", "amine")])
    write_csv(Path("mine/results.json"), "precious", [])
    Path("searched/.trials").mkdir(parents=True)
    outcome = ugcl("run", *arguments)
    assert outcome.status == 2
    assert message in outcome.err
    assert outcome.err.count("\n") == 1
    assert not Path("runs").exists()


def test_a_missing_accelerator_is_an_error(ugcl, table):
    absent = "tpu" if jax.default_backend() == "gpu" else "gpu"
    outcome = ugcl("run", table, "--device", absent)
    assert (outcome.status, f"finds no {absent.upper()}" in outcome.err) == (2, True)


def test_a_cluster_is_joined_only_when_asked(ugcl, table, monkeypatch):
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda **options: calls.append(options))
    for name in backend.CLUSTER_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    assert ugcl("run", table, *FAST).status == 0
    assert calls == []
    assert ugcl("run", table, *FAST, "--distributed").status == 0
    assert [call.keys() - {"heartbeat_timeout_seconds"} for call in calls] == [set()]


def test_users_text_stays_text(ugcl, tmp_path):
    names = {"alcohol": "[red]x[/red]", "amine": "$a^{$", "thiol": "\x1b[2Jwiped"}
    rows = [(smiles, names[name]) for smiles, name in molecule_rows(names)]
    table = write_csv(tmp_path / "$\\bad{$.csv", "smiles,label", [*rows, ("C(", "$a^{$")])
    outcome = ugcl("run", table, *FAST, "--out", tmp_path / "out")
    assert outcome.status == 0
    assert "[red]x[/red]" in outcome.out
    assert "\x1b" not in outcome.out + ugcl("inspect", table).out
    assert re.search(r"warning: .*row 37", outcome.err)


def test_inspect_counts_distinct_undirected_edges(ugcl, tmp_path):
    write_csv(
        tmp_path / "nodes.csv", "id,label,x", [("a", "007", 1.5), ("b", "007", 2), ("c", "", 0)]
    )
    write_csv(tmp_path / "edges.csv", "source,target", ["ab", "ba", "ab", "cc", "cb"])
    facts = json.loads(ugcl("inspect", tmp_path, "--json", "--set", "directed=true").out)
    expected = {
        "scenario": "nodes",
        "graphs": 1,
        "nodes": 3,
        "edges": 2,
        "features": 1,
        "classes": {"007": 2},
    }
    assert facts.items() >= expected.items()


def test_help_does_not_load_jax():
    code = "import sys, ugcl_jax.cli.main; sys.exit('jax' in sys.modules or 'numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_closed_pipe_gives_no_traceback(table):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "ugcl_jax.cli", "inspect", table]
    assert subprocess.run(command, stdout=writer, stderr=subprocess.PIPE).stderr == b""
    os.close(writer)


def run_at_full_speed(*arguments):
    """Real data is more work than compiling, so it gets a process with the usual optimisations."""
    process = start_ugcl(*arguments)
    errors = process.communicate()[1]
    assert process.returncode == 0, errors


@pytest.mark.slow
def test_the_demo_tells_its_methods_apart(tmp_path):
    run_at_full_speed("demo", "--out", tmp_path)
    ap = {name: method["ap"] for name, method in results_in(tmp_path)["methods"].items()}
    scores = [ap[name] for name in ("finetune", "er-gs-ls", "gesn-slda", "analytic")]
    assert min(np.diff(scores)) > 3
    assert "flag withheld" in results_in(tmp_path)["protocol"]["features"]["source"]


@pytest.mark.slow
def test_real_enzymes_reach_their_figures(real_data, tmp_path):
    chosen = "--method", "er-gs-ls", "--method", "analytic"
    run_at_full_speed("run", CONFIGS / "enzymes.toml", *chosen, "--seeds", 2, "--out", tmp_path)
    methods = results_in(tmp_path)["methods"]
    assert methods["er-gs-ls"]["ap"] > 35
    assert methods["analytic"]["ap"] > 55
