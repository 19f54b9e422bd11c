"""`ugcl learn`, `predict`, `evaluate` and `inspect`."""

import csv
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

from ugcl_jax.cli import backend
from ugcl_jax.cli.describing import say_facts, say_lesson, say_scores
from ugcl_jax.cli.terminal import note, say_json
from ugcl_jax.data.catalogue import is_name
from ugcl_jax.data.load import load
from ugcl_jax.data.options import ReadOptions
from ugcl_jax.data.summary import summarise
from ugcl_jax.data.tables.choosing import refuse_column_options
from ugcl_jax.errors import InputError
from ugcl_jax.estimator.model import Model
from ugcl_jax.estimator.predictions import FIELD_COLUMNS
from ugcl_jax.estimator.saving import MANIFEST, is_model, saveable_recipe
from ugcl_jax.experiments.config.changes import check_changed_keys, with_lists
from ugcl_jax.experiments.config.tables import check_learner_table
from ugcl_jax.experiments.csv_text import to_csv
from ugcl_jax.experiments.wording import counted
from ugcl_jax.methods.settings import DEFAULT_METHOD, Settings
from ugcl_jax.storage import files as storage
from ugcl_jax.validation import validated

Changes: TypeAlias = dict[str, dict[str, Any]]

OWN_HEADERS = re.compile(
    rb"id,(prediction,confidence|.*,\"?p\(.*\)\"?),error|document,label,text,confidence"
)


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
            if model.settings.multi_target:  # There the flag is about this lesson's new targets.
                del asked["regression"]
            devices = asked.pop("devices", None)
            _check_unchanged(folder, model, asked | changes["data"])
            model = replace(model, settings=model.settings.model_copy(update={"devices": devices}))
            model = model.learn(data, classes=wanted, options=options, regression=regression)
        else:
            method = method or DEFAULT_METHOD
            settings = _settings(changes, saveable_recipe(method).settings_type)
            settings |= {"regression": regression, "seed": seed or 0}
            model = Model.create(data, method, classes=wanted, options=options, **settings)
        if model.lessons[-1]["learnt"]:
            model.save(folder)
    say_lesson(folder, model, exists)


def predict(
    folder: Path,
    data: str,
    changes: Changes,
    out: Path | None,
    fields: Path | None,
    raw: bool,
    **asked: Any,
) -> None:
    options = _read_options(changes)
    _check_outputs([path for path in (out, fields) if path is not None], Path(data), folder)
    # Labels play no part, so blank ones need no notice.
    options = options.model_copy(update={"blank": "unlabelled"})
    backend.start()
    predictions = Model.load(folder).predict(data, options=options, **asked)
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


def evaluate(folder: Path, data: str, changes: Changes, as_json: bool, priors: Any) -> None:
    options = _read_options(changes)
    backend.start()
    scores = Model.load(folder).evaluate(data, options=options, priors=priors)
    if as_json:
        return say_json(scores)
    return say_scores(scores)


def inspect(target: str, changes: Changes, as_json: bool) -> None:
    options = _read_options(changes)
    if not is_name(target) and is_model(target):
        refuse_column_options(f"the model in {target}", options)
        facts = Model.load(target).describe()
    else:
        facts = summarise(load(target, options))
    if as_json:
        return say_json(facts)
    return say_facts(facts)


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
        return bool(OWN_HEADERS.match(file.readline(2**20)))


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
