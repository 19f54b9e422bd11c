"""The commands that change no model: `ugcl predict`, `evaluate` and `inspect`."""

from contextlib import closing
from pathlib import Path
from typing import Any

from ugcl_jax.cli import backend
from ugcl_jax.cli.describing import say_facts, say_scores
from ugcl_jax.cli.options import Changes, read_options
from ugcl_jax.cli.outputs import Output, check_outputs
from ugcl_jax.cli.terminal import reading_progress, say_json
from ugcl_jax.data.catalogue import is_name
from ugcl_jax.data.load import load
from ugcl_jax.data.summary import summarise
from ugcl_jax.data.tables.choosing import refuse_column_options
from ugcl_jax.errors import notify
from ugcl_jax.estimator.cluster import Peers
from ugcl_jax.estimator.documents.fields import FIELD_COLUMNS
from ugcl_jax.estimator.model import Model
from ugcl_jax.estimator.saving import is_model
from ugcl_jax.graphs.units import UNITS


def predict(
    folder: Path,
    data: list[str],
    changes: Changes,
    out: Path | None,
    fields: Path | None,
    *,
    raw: bool,
    distributed: bool,
    **asked: Any,
) -> None:
    # Labels play no part, so blank ones need no notice.
    options = read_options(changes).model_copy(update={"blank": "unlabelled"})
    with (
        backend.started(distributed) as peers,
        closing(Output(out, raw, peers)) as rows,
        closing(Output(fields, raw, peers)) as found,
    ):
        if not peers.index:
            check_outputs([path for path in (out, fields) if path], list(map(Path, data)), folder)
        model = Model.load(folder)
        peers.agree_on_model(folder, model.folders)
        with reading_progress():
            for part in peers.share(_parts(data, model, peers)):
                for chunk in model.predict_chunks(part, options=options, **asked):
                    if fields is not None:
                        found.add(chunk.fields(), FIELD_COLUMNS)
                    rows.add(chunk.rows(), chunk.columns)
                    peers.stop_if_failed()
                rows.end_part()
                found.end_part()
        rows.gather()
        found.gather()
        if not peers.index:
            if fields is not None:
                found.publish("field")
            rows.publish("row")


def evaluate(folder: Path, data: list[str], changes: Changes, as_json: bool, priors: Any) -> None:
    options = read_options(changes)
    backend.start()
    with reading_progress():
        scores = Model.load(folder).evaluate(data, options=options, priors=priors)
    if as_json:
        return say_json(scores)
    return say_scores(scores)


def inspect(target: str, changes: Changes, as_json: bool) -> None:
    options = read_options(changes)
    if not is_name(target) and is_model(target):
        refuse_column_options(f"the model in {target}", options)
        facts = Model.load(target).describe()
    else:
        with reading_progress():
            facts = summarise(load(target, options))
    if as_json:
        return say_json(facts)
    return say_facts(facts)


def _parts(data: list[str], model: Model, peers: Peers) -> list[list[str]]:
    """The paths, in the smallest groups that a process can answer for by itself."""
    if peers.count == 1:
        return [data]
    if not UNITS[model.settings.scenario].is_one_graph:
        return [[path] for path in data]
    if not peers.index:
        notify("--distributed: a network is one graph, so the first process answers for all of it")
    return [data]
