"""The config of a run: a TOML file, with changes from the command line."""

import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from ugcl_jax.data.catalogue import CATALOGUE, is_name
from ugcl_jax.data.options import ReadOptions
from ugcl_jax.data.streams.stream import StreamOptions
from ugcl_jax.errors import InputError
from ugcl_jax.graphs.collection import Scenario
from ugcl_jax.methods.settings import DEFAULT_METHOD, Settings
from ugcl_jax.validation import unknown_key, validated

MAX_SEEDS = 10_000
Seed = Annotated[int, Field(ge=0, lt=2**31)]


class DataOptions(ReadOptions):
    """The `[data]` table: a path or a catalogue name, and how to read it."""

    source: Annotated[str, Field(min_length=1)]


class Method(BaseModel):
    """A method under a label, with the settings in which it differs from `[learner]`.

    Its `search` table is kept as written: only `read_search` looks at it.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    label: str
    settings: dict[str, Any] = {}
    search: Any = None


class Config(BaseModel):
    """All that a run needs. Build one with `read_config`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    methods: Annotated[tuple[Method, ...], Field(min_length=1)]
    seeds: Annotated[tuple[Seed, ...], Field(min_length=1)]
    data: DataOptions
    stream: StreamOptions
    learner: dict[str, Any]
    search: Any = None

    def settings(self, method: Method, scenario: Scenario) -> Settings:
        """The settings of one of the methods."""
        return validated(Settings, self.learner | method.settings | {"scenario": scenario})

    def as_table(self, scenario: Scenario) -> dict[str, Any]:
        """The TOML form, with the defaults spelt out, but for those that vary by method or data."""
        learner = validated(Settings, self.learner | {"scenario": scenario})
        methods = [{"name": m.name, "label": m.label} | m.settings for m in self.methods]
        tables = {"data": self.data, "stream": self.stream, "learner": learner}
        return {"methods": methods, "seeds": list(self.seeds)} | {
            name: table.model_dump(mode="json", exclude_none=True, exclude=set(NOT_IN_CONFIGS))
            for name, table in tables.items()
        }


TABLES: dict[str, type[BaseModel]] = {
    "data": DataOptions,
    "stream": StreamOptions,
    "learner": Settings,
}
NOT_IN_CONFIGS = {
    "scenario": "the data decides the scenario",
    "regression": "it belongs to ugcl learn --regression",
}
IN_SEARCH_TABLE = "write it in the config, under [search]"
NOT_BY_SET = {
    "methods": "use --method",
    "seeds": "write it in the config, or give ugcl run --seeds",
} | dict.fromkeys(("sampler", "trials", "first_folds"), IN_SEARCH_TABLE)
COPYING_FAULTS = {
    r"^\s*```": "remove the code fence",
    r"[^\S \t]": "replace the unusual space with a plain one",
    r"[\u2018-\u201e]": "replace the curly quotes with straight ones",
    r"\\": "write a path with / or between single quotes",
}


def read_config(
    target: str | Path,
    changes: Mapping[str, Mapping[str, Any]] | None = None,
    methods: Iterable[str] = (),
    seeds: Iterable[int] = (),
) -> Config:
    """The config in a TOML file, or the default one for some data.

    Args:
        target: a `.toml` file, a data path or a catalogue name. Paths in a file are relative to it.
        changes: values by table and key, which win over the file's.
        methods: replace the file's. A label from the file brings that entry's settings.
        seeds: replace the file's.
    """
    if not str(target).lower().endswith(".toml"):
        return _config({"data": {"source": str(target)}}, Path(), changes or {}, methods, seeds)
    try:
        return _config(_toml(Path(target)), Path(target).parent, changes or {}, methods, seeds)
    except InputError as error:
        raise InputError(f"{target}: {error}") from None


def parse_changes(assignments: Iterable[str]) -> dict[str, dict[str, Any]]:
    """Values by table and key, from `KEY=VALUE` or `TABLE.KEY=VALUE`.

    No key is in two tables. A value is TOML where it can be read so, and text otherwise.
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
        if key not in table_of:
            raise unknown_key(dotted, key, table_of.keys() - NOT_IN_CONFIGS.keys())
        if table not in ("", table_of[key]):
            raise InputError(f"unknown key {dotted!r}; did you mean {table_of[key]}.{key}?")
        value, wanted = _value(text), TABLES[table_of[key]].model_fields[key].annotation
        is_lone = "tuple" in str(wanted) and not isinstance(value, list)
        changes[table_of[key]][key] = [value] if is_lone else value
    return changes


def check_learner_table(values: Mapping[str, Any], table: str = "learner") -> Settings:
    """Refuse wrong settings before the data, and with it the scenario, is known."""
    for key in NOT_IN_CONFIGS.keys() & values.keys():
        raise InputError(f"{table}.{key} cannot be set: {NOT_IN_CONFIGS[key]}")
    return validated(Settings, values, table)


def listed_seeds(given: Any, key: str = "seeds") -> Any:
    """Seeds 0 to N-1 for a count N. A list is left for a model to check."""
    if isinstance(given, list | tuple):
        return given
    if type(given) is not int or not 0 < given <= MAX_SEEDS:
        raise InputError(
            f"{key} is {given!r}, but should be a whole number from 1 to {MAX_SEEDS}, or a list"
        )
    return list(range(given))


def _config(
    raw: dict[str, Any],
    folder: Path,
    changes: Mapping[str, Mapping[str, Any]],
    names: Iterable[str],
    seeds: Iterable[int],
) -> Config:
    for key in raw.keys() - Config.model_fields.keys():
        for name, table in TABLES.items():
            if key in table.model_fields:
                raise InputError(f"the key {key} belongs under [{name}]; move it there")
        raise unknown_key(key, key, Config.model_fields)
    tables = {name: raw.get(name, {}) for name in TABLES}
    for name, values in tables.items():
        if not isinstance(values, dict):
            raise InputError(f"{name} must be a table: write [{name}] with its keys below")
    tables = {name: values | dict(changes.get(name, {})) for name, values in tables.items()}

    data = validated(DataOptions, tables["data"], "data")
    protocol = CATALOGUE[data.source].protocol if data.source in CATALOGUE else {}
    if not is_name(data.source):
        base = Path() if "source" in changes.get("data", {}) else folder
        data = data.model_copy(update={"source": _absolute(data.source, base)})
    check_learner_table(tables["learner"])

    entries = raw.get("methods", [DEFAULT_METHOD])
    entries = entries if isinstance(entries, list) else [entries]
    methods = [_method(entry, folder, changes.get("learner", {})) for entry in entries]
    by_label = {method.label: method for method in methods}
    if len(by_label) < len(methods):
        raise InputError("methods: two have the same label; give each entry its own label")
    chosen = [by_label.get(name) or _method(name, Path(), {}) for name in dict.fromkeys(names)]

    values = {
        "methods": chosen or methods,
        "seeds": listed_seeds(list(seeds) or raw.get("seeds", 1)),
        "data": data,
        "stream": validated(StreamOptions, protocol | tables["stream"], "stream"),
        "learner": tables["learner"],
        "search": raw.get("search"),
    }
    config = validated(Config, values)
    return config.model_copy(update={"seeds": tuple(dict.fromkeys(config.seeds))})


def _method(entry: Any, folder: Path, overruled: Mapping[str, Any]) -> Method:
    fields = dict(entry) if isinstance(entry, dict) else {"name": entry}
    name = fields.pop("name", None)
    if not isinstance(name, str):
        raise InputError(f'methods: {entry!r} names no method; write "er" or {{name = "er"}}')
    label, search = str(fields.pop("label", name)), fields.pop("search", None)
    check_learner_table(fields, f"methods.{label}")
    file, _, function = name.rpartition(":")
    if file.endswith(".py"):
        name = f"{_absolute(file, folder)}:{function}"
    settings = {key: value for key, value in fields.items() if key not in overruled}
    return Method(name=name, label=label, settings=settings, search=search)


def _absolute(path: str, folder: Path) -> str:
    """A path that holds from anywhere. One that does not exist stays as typed, for the error."""
    try:
        full = folder / Path(path).expanduser()
        return str(full.resolve()) if full.exists() or folder != Path() else path
    except (OSError, ValueError, RuntimeError):
        return path


def _toml(path: Path) -> dict[str, Any]:
    try:
        content = path.read_bytes()
        wide = content[:2] in (b"\xff\xfe", b"\xfe\xff")
        text = re.sub(r"\r\n?", "\n", content.decode("utf-16" if wide else "utf-8-sig"))
        return tomllib.loads(text)
    except OSError as error:
        raise InputError(f"cannot be read ({error.strerror}); check the path") from None
    except UnicodeDecodeError:
        raise InputError("is not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"is not valid TOML: {error}{_faulty_line(text, error)}") from None


def _faulty_line(text: str, error: tomllib.TOMLDecodeError) -> str:
    """The line that `error` names, with the way out of the faults that copying brings."""
    place = re.search(r"at line (\d+)", str(error))
    if place is None:
        return ""
    line = text.split("\n")[int(place[1]) - 1]
    hints = [hint for pattern, hint in COPYING_FAULTS.items() if re.search(pattern, line)]
    return "; ".join([f" in {line[:100]!r}", *hints[:1]])


def _value(text: str) -> Any:
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return [_value(part) for part in text.split(",")] if "," in text else text
