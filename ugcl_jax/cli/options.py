"""What `--set` and the flags mean to the commands that work on a model."""

from typing import Any, TypeAlias

from ugcl_jax.data.options import ReadOptions
from ugcl_jax.errors import InputError
from ugcl_jax.experiments.config.changes import check_changed_keys, with_lists
from ugcl_jax.experiments.config.tables import check_learner_table
from ugcl_jax.methods.settings import Settings
from ugcl_jax.validation import validated

Changes: TypeAlias = dict[str, dict[str, Any]]


def given_settings(changes: Changes, kind: type[Settings]) -> dict[str, Any]:
    """The changed keys of `[learner]`, checked, in JSON values."""
    check_changed_keys(changes["learner"], kind.model_fields)
    given = with_lists(changes["learner"], kind)
    return check_learner_table(given, kind=kind).model_dump(mode="json", include=set(given))


def read_options(changes: Changes) -> ReadOptions:
    """The changed keys of `[data]`. Those of any other table are refused."""
    check_changed_keys(changes["learner"])
    for table, values in changes.items():
        if values and table != "data":
            raise InputError(
                f"--set {next(iter(values))}: keys of [{table}] do not apply to this command"
            )
    return validated(ReadOptions, changes["data"], "data")
