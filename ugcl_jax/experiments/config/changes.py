"""Changes to a config from `--set`."""

from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import BaseModel

from ugcl_jax.errors import InputError
from ugcl_jax.experiments.config.tables import NOT_IN_CONFIGS, TABLES
from ugcl_jax.experiments.config.toml_text import toml_value
from ugcl_jax.validation import unknown_key

IN_SEARCH_TABLE = "write it in the config, under [search]"
NOT_BY_SET = {
    "methods": "use --method",
    "seeds": "write it in the config, or give ugcl run --seeds",
} | dict.fromkeys(("sampler", "trials", "first_folds"), IN_SEARCH_TABLE)


def parse_changes(assignments: Iterable[str]) -> dict[str, dict[str, Any]]:
    """Values by table and key, from `KEY=VALUE` or `TABLE.KEY=VALUE`.

    No key is in two tables. An unknown one may be a method's own, so it goes to `learner`, where
    `check_learner_table` will judge it.
    """
    table_of = {key: name for name, table in TABLES.items() for key in table.model_fields}
    changes: dict[str, dict[str, Any]] = {name: {} for name in TABLES}
    for assignment in assignments:
        dotted, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise InputError(f"--set {assignment}: write it as KEY=VALUE")
        table, _, key = dotted.rpartition(".")
        if key in NOT_BY_SET or table.startswith("search"):
            raise InputError(f"--set {dotted}: {NOT_BY_SET.get(key, IN_SEARCH_TABLE)}")
        if key not in table_of and table not in ("", "learner"):
            raise unknown_key(dotted, key, table_of.keys() - NOT_IN_CONFIGS.keys())
        home = table_of.get(key, "learner")
        if table not in ("", home):
            raise InputError(f"unknown key {dotted!r}; did you mean {home}.{key}?")
        changes[home] |= with_lists({key: toml_value(text)}, TABLES[home])
    return changes


def with_lists(changes: Mapping[str, Any], table: type[BaseModel]) -> dict[str, Any]:
    """`changes` with a lone value in a list, where the `table` wants one."""
    fields = table.model_fields
    lists = {
        key for key in fields if any(map(str(fields[key].annotation).count, ("tuple", "list")))
    }
    return {k: [v] if k in lists and not isinstance(v, list) else v for k, v in changes.items()}


def check_changed_keys(keys: Iterable[str], own: Iterable[str] = ()) -> None:
    """Refuse a key of `--set` that is in no table, nor among some method's `own`."""
    known = {key for table in TABLES.values() for key in table.model_fields}.union(own)
    for key in sorted(set(keys) - known):
        raise unknown_key(key, key, known - NOT_IN_CONFIGS.keys())
