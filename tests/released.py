"""What a release promises, measured through public names only.

Run by the code of a release, this file writes that release's pins: `python released.py FOLDER`.
"""

import dataclasses
import inspect
import json
import re
import runpy
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import typer
from generated import CLASSES, QUICK, SCENARIOS, easy_dataset

import ugcl_jax as ugcl
from ugcl_jax.cli.main import app

DATA = Path(__file__).parent / "saved" / "format-1" / "data"
LESSONS = {
    "molecules": ("molecules.csv", {}),
    "rings": ("rings", {}),
    "network": ("network", {}),
    "receipts": ("receipts.csv", {}),
    "weights": ("weights.csv", {"regression": True}),
}
PAGES = "README.md", "docs/python.md", "docs/extending.md"


REFERENCE = runpy.run_path(str(Path(__file__).parents[1] / "docs" / "make_api.py"))


def parameters(function, internal=()):
    """Each parameter's name, kind and default."""

    def default(value):
        is_plain = value is None or isinstance(value, str | int | float | tuple)
        return None if value is inspect.Parameter.empty else repr(value) if is_plain else "object"

    listed = inspect.signature(function).parameters.values()
    return [
        [each.name, each.kind.name, default(each.default)]
        for each in listed
        if each.name not in internal
    ]


def surface():
    """The parameters of each public function, class, method and command; None for attributes."""
    found = {}
    for name in set(ugcl.__all__) - {"__version__"}:
        value = getattr(ugcl, name)
        if isinstance(value, type) and issubclass(value, BaseException):
            found[name] = None
            continue
        internal = REFERENCE["internal_attributes"](value)
        found[name] = parameters(value, internal)
        if isinstance(value, type):
            ours = (base for base in value.__mro__ if base.__module__.startswith("ugcl_jax"))
            members = {member for base in ours for member in vars(base)}
            if dataclasses.is_dataclass(value):
                members |= {field.name for field in dataclasses.fields(value)}
            for member in (each for each in members if not each.startswith(("_", "model_"))):
                own = getattr(value, member, None)
                is_marked = str(own.__doc__).startswith(REFERENCE["INTERNAL"])
                if member not in internal and not is_marked:
                    found[f"{name}.{member}"] = parameters(own) if callable(own) else None
    for name, command in typer.main.get_command(app).commands.items():
        found |= {f"ugcl {name} {flag}": None for option in command.params for flag in option.opts}
    return dict(sorted(found.items()))


def default_model(name, **edition):
    """`analytic` at its default width, after two lessons where the data has classes.

    The shrinkage is fixed: the one that so few items choose lets rounding decide the scores.
    """
    file, settings = LESSONS[name]
    if settings:
        return ugcl.Model.create(DATA / file, shrinkage=0.1, **settings, **edition)
    first = sorted(set(ugcl.load(DATA / file).labels) - {"", "other"})[:2]
    model = ugcl.Model.create(DATA / file, classes=first, shrinkage=0.1, **edition)
    return model.learn(DATA / file)


def default_answers(name, model):
    """Scores on noisy copies of the items: on the items themselves, any encoder would be sure."""
    items = ugcl.load(DATA / LESSONS[name][0], featuriser=model.featuriser).items()
    noise = np.random.default_rng(0).normal(0, 0.05, items.graphs.features.shape)
    graphs = dataclasses.replace(items.graphs, features=(items.graphs.features + noise).astype("f"))
    return model.learner.score(model.state, dataclasses.replace(items, graphs=graphs))


def drawn_weights():
    """A few values of the frozen parameters that a key gives."""
    tree = ugcl.Reservoir(32).init(jax.random.key(7), 5)
    return {
        "reservoir" + jax.tree_util.keystr(path): [list(leaf.shape), np.ravel(leaf)[:2].tolist()]
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def battery_stream(scenario):
    options = ugcl.StreamOptions(task_sizes=(2, 1, 3))
    return ugcl.make_stream(easy_dataset(scenario, CLASSES), options)


def trace_of(run):
    """The last shrinkage that an exact method chose, if it has one."""
    return {key: run.log[-1][key] for key in ("shrinkage",) if key in run.log[-1]}


def snippets(page):
    """All the Python of a page of the manual, as one program."""
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


def write_pins(folder):
    from ugcl_jax.methods.recipes import RECIPES

    def write(name, value):
        lines = (f" {json.dumps(key)}: {json.dumps(part)}" for key, part in value.items())
        (folder / name).write_text("{\n" + ",\n".join(lines) + "\n}\n")

    write("surface.json", surface())
    write("weights.json", drawn_weights())
    analytic = {}
    for name in LESSONS:
        model = default_model(name)
        with tempfile.TemporaryDirectory() as saved:
            model.save(saved)
            about = json.loads(Path(saved, "model.json").read_text())["about"]
        scores = default_answers(name, model).astype(float).round(4).tolist()
        analytic[name] = {"about": about, "scores": scores}
    write("analytic.json", analytic)
    traces = {}
    for scenario in SCENARIOS:
        for method in RECIPES:
            learner = ugcl.make_learner(method, scenario, **QUICK)
            run = ugcl.run_stream(learner, battery_stream(scenario), seed=3)
            if "losses" not in run.log[-1]:
                traces[f"{method} {scenario}"] = trace_of(run)
    write("methods.json", traces)
    root = Path(ugcl.__file__).parents[1]
    programs = {Path(page).stem.lower(): root / page for page in PAGES}
    for name, page in programs.items():
        (folder / "programs" / f"{name}.py").write_text(snippets(page))
    for example in (root / "examples").glob("*.py"):
        (folder / "programs" / example.name).write_text(example.read_text())


if __name__ == "__main__":
    Path(sys.argv[1], "programs").mkdir(parents=True)
    write_pins(Path(sys.argv[1]))
