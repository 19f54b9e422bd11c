"""`ugcl learn`, `predict`, `evaluate` and `inspect`."""

import csv
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

from ugcl_jax.cli import backend
from ugcl_jax.cli.terminal import note, say, say_json, say_pairs, say_table
from ugcl_jax.data.catalogue import is_name
from ugcl_jax.data.load import load
from ugcl_jax.data.options import ReadOptions
from ugcl_jax.data.summary import summarise
from ugcl_jax.data.tables.choosing import refuse_column_options
from ugcl_jax.errors import InputError
from ugcl_jax.estimator.model import Model
from ugcl_jax.estimator.predictions import COLUMNS, FIELD_COLUMNS
from ugcl_jax.estimator.saving import MANIFEST, is_model, saveable_recipe
from ugcl_jax.experiments.config.changes import check_changed_keys, with_lists
from ugcl_jax.experiments.config.tables import check_learner_table
from ugcl_jax.experiments.csv_text import to_csv
from ugcl_jax.experiments.wording import counted, figure
from ugcl_jax.methods.settings import DEFAULT_METHOD, Settings
from ugcl_jax.storage import files as storage
from ugcl_jax.validation import validated

Changes: TypeAlias = dict[str, dict[str, Any]]

JSON_ONLY = "settings", "architecture", "views"
LEFT_OUT = {
    "skipped": "taught before",
    "repeated": "repeating another row",
    "unlabelled": "without a label to teach",
    "recognised": "blank, but like a field that the model knows",
    "held_out": "marked valid or test",
    "unreadable": "unreadable",
}


def learn(
    folder: Path,
    data: str,
    changes: Changes,
    method: str | None,
    classes: str | None,
    regression: bool,
    seed: int | None,
) -> None:
    options = _read_options(changes | {"learner": {}})
    wanted = None if classes is None else next(csv.reader([classes], skipinitialspace=True), [])
    _check_folder(folder)
    backend.start()
    with _repeatable(), storage.locked(folder):
        # The new arrays are written before the old ones are removed.
        sizes = (file.stat().st_size for file in storage.arrays_files(folder / MANIFEST))
        storage.check_writable(folder / MANIFEST, max(sizes, default=0))
        exists = is_model(folder)
        if exists:
            model = Model.load(folder)
            settings = _settings(changes, type(model.settings))
            asked = {"method": method, "seed": seed, "regression": regression or None} | settings
            devices = asked.pop("devices", None)
            _check_unchanged(folder, model, asked | changes["data"])
            model = replace(model, settings=model.settings.model_copy(update={"devices": devices}))
            model = model.learn(data, classes=wanted, options=options)
        else:
            method = method or DEFAULT_METHOD
            settings = _settings(changes, saveable_recipe(method).settings_type)
            settings |= {"regression": regression, "seed": seed or 0}
            model = Model.create(data, method, classes=wanted, options=options, **settings)
        if model.lessons[-1]["learnt"]:
            model.save(folder)
    _say_lesson(folder, model, exists)


def predict(
    folder: Path, data: str, changes: Changes, out: Path | None, fields: Path | None, raw: bool
) -> None:
    options = _read_options(changes)
    _check_outputs([path for path in (out, fields) if path is not None], Path(data), folder)
    # Labels play no part, so blank ones need no notice.
    options = options.model_copy(update={"blank": "unlabelled"})
    backend.start()
    predictions = Model.load(folder).predict(data, options=options)
    if fields is not None:
        found = predictions.fields()
        storage.write_file(fields, to_csv(found, FIELD_COLUMNS, raw).encode())
        note(f"Wrote {counted(len(found), 'field')} to {fields}")
    rows = predictions.rows()
    content = to_csv(rows, predictions.columns, raw).encode()
    if out is None:
        sys.stdout.buffer.write(content)
    else:
        storage.write_file(out, content)
        note(f"Wrote {counted(len(rows), 'row')} to {out}")


def evaluate(folder: Path, data: str, changes: Changes, as_json: bool) -> None:
    options = _read_options(changes)
    backend.start()
    scores = Model.load(folder).evaluate(data, options=options)
    if as_json:
        return say_json(scores)
    lines = {"items": f"{scores['items']:,}" + " (the test rows)" * scores["test_rows_only"]}
    if "mae" in scores:
        lines |= {
            "MAE": f"{scores['mae']:.4g}",
            "R²": "-" if scores["r2"] is None else f"{scores['r2']:.4f}",
        }
    else:
        names = {"accuracy": "accuracy", "macro accuracy": "macro_accuracy", "micro-F1": "micro_f1"}
        lines |= {name: figure(scores[key]) for name, key in names.items()}
    counts = {
        "taught": "of them were taught to the model, which flatters the scores",
        "unknown_labels": "left out, since the model does not know their label",
        "unreadable": "left out",
    }
    say_pairs(
        lines
        | {k.replace("_", " "): f"{scores[k]:,} {why}" for k, why in counts.items() if scores[k]}
    )
    if "per_class" in scores:
        say()
        rows = (
            [
                name,
                *(figure(row[key]) for key in ("precision", "recall", "f1")),
                f"{row['support']:,}",
            ]
            for name, row in scores["per_class"].items()
        )
        say_table(("class", "precision", "recall", "F1", "support"), rows)
    return None


def inspect(target: str, changes: Changes, as_json: bool) -> None:
    options = _read_options(changes)
    if not is_name(target) and is_model(target):
        refuse_column_options(f"the model in {target}", options)
        facts = Model.load(target).describe()
    else:
        facts = summarise(load(target, options))
    if as_json:
        return say_json(facts)
    if "keeps" in facts:
        facts["keeps"] = _kept(facts)
    say_pairs({key.replace("_", " "): _spelt(facts[key]) for key in facts if key not in JSON_ONLY})
    if facts.get("views"):
        say()
        heaviest = sorted(facts["views"].items(), key=lambda view: -view[1])
        say_table(("view", "weight"), ([name, f"{weight:.2f}"] for name, weight in heaviest))
    if facts["classes"]:
        say()
        say_table(("class", "items"), ([name, f"{n:,}"] for name, n in facts["classes"].items()))
    return None


def _kept(facts: dict[str, Any]) -> str:
    """What a model holds of single items."""
    keeps, vectors = facts["keeps"], facts["keeps"].get("vectors")
    way_out = "; a model made with --set keep=0 has none" * bool(facts["views"])
    if facts["stores_examples"]:
        return "examples from your data"
    if vectors:
        items = counted(vectors, "item")
        return f"vectors and labels of {items}, which can give those items away{way_out}"
    if keeps.get("labels"):
        return f"the labels of {counted(keeps['labels'], 'node')}{way_out}"
    return "nothing of any single item but its hash" if keeps else "what its method chooses to"


def _spelt(fact: Any) -> str:
    if isinstance(fact, bool):
        return "yes" if fact else "no"
    return fact if isinstance(fact, str) else f"{fact if isinstance(fact, int) else len(fact):,}"


def _settings(changes: Changes, kind: type[Settings]) -> dict[str, Any]:
    check_changed_keys(changes["learner"], kind.model_fields)
    given = with_lists(changes["learner"], kind)
    return check_learner_table(given, kind=kind).model_dump(mode="json", include=set(given))


def _read_options(changes: Changes) -> ReadOptions:
    check_changed_keys(changes["learner"])
    for table, values in changes.items():
        if values and table != "data":
            raise InputError(
                f"--set {next(iter(values))}: keys of [{table}] do not apply to this command"
            )
    return validated(ReadOptions, changes["data"], "data")


@contextmanager
def _repeatable() -> Iterator[None]:
    """On Ctrl-C, says how to go on."""
    try:
        yield
    except KeyboardInterrupt:
        note("Stopped. To teach this lesson, run the same command again; nothing is taught twice")
        raise


def _check_folder(folder: Path) -> None:
    if folder.is_file():
        raise InputError(f"{folder} is a file; name the model's folder first, and then the data")
    if folder.is_dir() and not is_model(folder):
        own = storage.arrays_files(folder / MANIFEST)  # A first save that was killed leaves these.
        if any(not path.name.startswith(".") and path not in own for path in folder.iterdir()):
            raise InputError(f"{folder} holds other files and no model; name a new folder")


def _check_outputs(outputs: list[Path], data: Path, model: Path) -> None:
    places = [path.resolve() for path in outputs]
    for path, place in zip(outputs, places, strict=True):
        is_own = _is_predictions(place)
        is_input = any(place.is_relative_to(given.resolve()) for given in (data, model))
        if (
            places.count(place) > 1
            or place == data.resolve()
            or (is_input and place.exists() and not is_own)
        ):
            raise InputError(
                f"{path}: inputs and outputs must be different files, or one would be lost"
            )
        if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".json", ".tsv", ".gz", ".zip"):
            raise InputError(f"{path}: the output is CSV, so end its name in .csv")
        storage.check_writable(path)


def _is_predictions(path: Path) -> bool:
    """Whether `path` was written by an earlier `predict`."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(64).startswith(
            tuple(",".join(names).encode() for names in (COLUMNS, FIELD_COLUMNS))
        )


def _check_unchanged(folder: Path, model: Model, asked: dict[str, Any]) -> None:
    fixed = model.settings.model_dump(mode="json") | {
        "method": model.method,
        "seed": model.state.seed,
    }
    # A featuriser's `features` may name what `auto` came to, so only the plain switches compare.
    fixed |= {key: value for key, value in model.featuriser.items() if isinstance(value, bool)}
    for key, value in asked.items():
        if value is not None and value != fixed.get(key, value):
            raise InputError(
                f"{folder} was created with {key} = {fixed[key]}, and that cannot become {value}; "
                "leave it out, or name a new folder"
            )


def _say_lesson(folder: Path, model: Model, existed: bool) -> None:
    lesson, facts = model.lessons[-1], model.describe()
    verb = "Created" if not existed else "Updated" if lesson["learnt"] else "Nothing new for"
    say(f"{verb} the {model.method} model in {folder}")
    new = set(lesson["new_classes"])

    def classes(are_new: bool) -> str:
        return ", ".join(
            f"{c} ({n:,})" for c, n in lesson["classes"].items() if (c in new) == are_new
        )

    left_out = [f"{lesson[key]:,} {why}" for key, why in LEFT_OUT.items() if lesson[key]]
    known = "a numeric target" if facts["regression"] else counted(len(facts["classes"]), "class")
    lines = {
        "features": "" if existed else lesson["features"],
        "learnt": counted(lesson["learnt"], "item"),
        "new classes": classes(are_new=True),
        "more of": classes(are_new=False),
        "skipped": ", ".join(left_out),
        "now knows": f"{known}, from {counted(facts['items'], 'item')}",
    }
    if "shrinkage" in lesson:
        why = " (the default: too few examples or classes to choose it)" * (
            lesson["shrinkage_is"] == "default"
        )
        lines["shrinkage"] = f"{lesson['shrinkage']:.2g}{why}"
    if facts["stores_examples"]:
        lines["memory"] = f"{model.method} stores examples from your data in the model's folder"
    elif facts["keeps"]:
        lines["keeps"] = _kept(facts)
    say_pairs({name: line for name, line in lines.items() if line})
