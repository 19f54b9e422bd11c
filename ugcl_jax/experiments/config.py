"""The config of a run: its tables, how it is read from TOML, and changes from `--set`."""

import re
import tomllib
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeAlias

from pydantic import BaseModel, ConfigDict, Field, InstanceOf

from ugcl_jax.data.catalogue import CATALOGUE, is_name
from ugcl_jax.data.options import ReadOptions
from ugcl_jax.data.streams.stream import StreamOptions, over_protocol
from ugcl_jax.errors import InputError
from ugcl_jax.graphs.collection import Scenario
from ugcl_jax.methods.recipe import Recipe, warn_of_unread
from ugcl_jax.methods.settings import DEFAULT_METHOD, Settings, as_toml, keys_of
from ugcl_jax.plugins import find_recipe
from ugcl_jax.validation import unknown_key, validated

Seed = Annotated[int, Field(ge=0, lt=2**31)]
Place: TypeAlias = tuple[int, int | None]
"""A run's seed and fold. The fold is None without folds."""
Changes: TypeAlias = dict[str, dict[str, Any]]
"""Config values from the command line, by table and key."""

MAX_SEEDS = 10_000
NOT_IN_CONFIGS = {
    "scenario": "the data decides the scenario",
    "regression": 'give --regression, or in a config set metric = "rmse" under [stream]',
    "multi_target": "give --target, or in a config set target under [data]",
}
"""Settings that follow from other input, each with what to do instead."""
IN_SEARCH_TABLE = "write it in the config, under [search]"
NOT_BY_SET = {
    "methods": "use --method",
    "seeds": "write it in the config, or give ugcl run --seeds",
} | dict.fromkeys(("sampler", "trials", "first_folds"), IN_SEARCH_TABLE)
"""Keys that `--set` refuses, each with what to do instead."""
COPYING_FAULTS = {
    r"^\s*```": "remove the code fence",
    r"[^\S \t]": "replace the unusual space with a plain one",
    r"[\u2018-\u201e]": "replace the curly quotes with straight ones",
    r"\\": "write a path with / or between single quotes",
}
"""What copying a config from a page may break, as a pattern and its remedy."""


class DataOptions(ReadOptions):
    """The `[data]` table: a path or a catalogue name, and how to read it."""

    source: Annotated[str, Field(min_length=1)]


TABLES: dict[str, type[BaseModel]] = {
    "data": DataOptions,
    "stream": StreamOptions,
    "learner": Settings,
}
TOP_KEYS = {"methods", "seeds", "search", *TABLES}


class Method(BaseModel):
    """A method under a label, with the settings in which it differs from `[learner]`.

    Its `search` table is kept as written: only `read_search` looks at it. `per_run` has further
    settings for single runs, by seed and fold, as a search chooses them.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    label: str
    recipe: InstanceOf[Recipe]
    settings: dict[str, Any] = {}
    search: Any = None
    per_run: dict[Place, dict[str, Any]] = {}

    def with_settings(self, settings: Mapping[str, Any]) -> "Method":
        """The same method with further `settings`."""
        return self.model_copy(update={"settings": self.settings | dict(settings)})


class _RunEntry(BaseModel):
    """An entry of a method's `per_run`. Its other keys are settings."""

    model_config = ConfigDict(extra="allow")

    seed: Seed
    fold: Seed | None = None


class Config(BaseModel):
    """All that a run needs. Build one with `read_config`.

    Attributes:
        changed: the keys of `[learner]` that were given on the command line.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    methods: Annotated[tuple[Method, ...], Field(min_length=1)]
    seeds: Annotated[tuple[Seed, ...], Field(min_length=1)]
    data: DataOptions
    stream: StreamOptions
    learner: dict[str, Any]
    search: Any = None
    changed: frozenset[str] = frozenset()

    def settings(self, method: Method, scenario: Scenario, **problem: bool) -> Settings:
        """The resolved settings of one of the methods, for a `Stream.problem`."""
        kind = method.recipe.settings_type
        values = _keys_known_to(self.learner, kind) | method.settings | {"scenario": scenario}
        values |= problem
        return method.recipe.resolved(validated(kind, values))

    def as_table(self, scenario: Scenario) -> dict[str, Any]:
        """The TOML form, with every value that a method reads written out."""
        learner = _keys_known_to(self.learner, Settings) | {"scenario": scenario}
        tables = {"data": self.data, "stream": self.stream, "learner": validated(Settings, learner)}
        written = {
            name: table.model_dump(mode="json", exclude_none=True, exclude=set(NOT_IN_CONFIGS))
            for name, table in tables.items()
        }
        # Empty lists are left out, as in the configs that runs of earlier releases have saved.
        written["data"] = {key: value for key, value in written["data"].items() if value != []}
        del written["data"]["allow_gaps"]  # It concerns only a saved model's updates.

        def entry(method: Method) -> dict[str, Any]:
            recipe, shared = method.recipe, written["learner"]
            resolved = {
                key: value
                for key, value in recipe.effective(self.settings(method, scenario)).items()
                # A user's recipe may give None any meaning, so it is left as it is.
                if value != shared.get(key)
                or (value is None and recipe.reads is not None)
                or key in recipe.own_keys
            }
            named = {"name": method.name, "label": method.label}
            per_run = {"per_run": self._per_run(method, scenario)} if method.per_run else {}
            return named | as_toml(method.settings | resolved, recipe.settings_type) | per_run

        return {"methods": list(map(entry, self.methods)), "seeds": list(self.seeds)} | written

    def _per_run(self, method: Method, scenario: Scenario) -> list[dict[str, Any]]:
        """`per_run` in its TOML form, with the defaults that follow from each run's settings."""
        recipe, entries = method.recipe, []
        usual = recipe.effective(self.settings(method, scenario))
        for (seed, fold), given in method.per_run.items():
            values = recipe.effective(self.settings(method.with_settings(given), scenario))
            values = given | {k: value for k, value in values.items() if value != usual.get(k)}
            place = {"seed": seed} | ({} if fold is None else {"fold": fold})
            entries.append(place | as_toml(dict(sorted(values.items())), recipe.settings_type))
        return entries

    def warn_of_unread(self, scenario: Scenario, searched: Mapping[str, Collection[str]]) -> None:
        """Warn of the settings and the `searched` keys that no method reads.

        A saved config spells out all of `[learner]`, so a key at its default gets no warning.
        """
        read, usual = {}, Settings(scenario=scenario).model_dump(mode="json")
        for method in self.methods:
            settings, keys = self.settings(method, scenario), searched.get(method.label, ())
            if "selection" in keys:  # Any may win, and "coverage" reads the most keys.
                settings = settings.model_copy(update={"selection": "coverage"})
            read[method.label] = method.recipe.keys_read(settings)
            given = {*method.settings, *(keys if method.search else ())}
            given.update(*method.per_run.values())
            warn_of_unread(given - read[method.label], [method.label])
        shared = {key for key, value in self.learner.items() if value != usual.get(key)}
        shared.update(
            self.changed, *(searched.get(m.label, ()) for m in self.methods if not m.search)
        )
        warn_of_unread(shared.difference(*read.values()), list(read))


def read_config(
    target: str | Path,
    changes: Changes | None = None,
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
        return _config(_read_toml(Path(target)), Path(target).parent, changes or {}, methods, seeds)
    except InputError as error:
        raise InputError(f"{target}: {error}") from None


def listed_seeds(given: Any, key: str = "seeds") -> Any:
    """Seeds 0 to N-1 for a count N. A list is left for a model to check."""
    if isinstance(given, list | tuple):
        return given
    if type(given) is not int or not 0 < given <= MAX_SEEDS:
        raise InputError(
            f"{key} is {given!r}, but should be a whole number from 1 to {MAX_SEEDS}, or a list"
        )
    return list(range(given))


def parse_changes(assignments: Iterable[str]) -> Changes:
    """Values by table and key, from `KEY=VALUE` or `TABLE.KEY=VALUE`.

    No key is in two tables. An unknown one may be a method's own, so it goes to `learner`, where
    `check_learner_table` will judge it.
    """
    table_of = {key: name for name, table in TABLES.items() for key in table.model_fields}
    changes: Changes = {name: {} for name in TABLES}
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
        changes[home] |= with_lists({key: _toml_value(text)}, TABLES[home])
    return changes


def with_lists(changes: Mapping[str, Any], table: type[BaseModel]) -> dict[str, Any]:
    """`changes` with a lone value in a list, where the `table` wants one."""
    fields = table.model_fields
    lists = {
        key for key in fields if any(map(str(fields[key].annotation).count, ("tuple", "list")))
    }
    return {k: [v] if k in lists and not isinstance(v, list) else v for k, v in changes.items()}


def check_changed_keys(keys: Iterable[str], declared: Iterable[str] = ()) -> None:
    """Refuse a key of `--set` that is in no table, nor `declared` by a method."""
    known = {key for table in TABLES.values() for key in table.model_fields}.union(declared)
    for key in sorted(set(keys) - known):
        raise unknown_key(key, key, known - NOT_IN_CONFIGS.keys())


def check_learner_table(
    values: Mapping[str, Any], table: str = "learner", kind: type[Settings] = Settings
) -> Settings:
    """Refuse wrong settings before the data, and with it the scenario, is known."""
    for key in NOT_IN_CONFIGS.keys() & values.keys():
        raise InputError(f"{table}.{key} cannot be set: {NOT_IN_CONFIGS[key]}")
    return validated(kind, values, table)


def place_text(seed: int, fold: int | None) -> str:
    """Such as "seed 0, fold 2"."""
    return f"seed {seed}" + ("" if fold is None else f", fold {fold}")


def _config(
    raw: dict[str, Any],
    folder: Path,
    changes: Changes,
    names: Iterable[str],
    seeds: Iterable[int],
) -> Config:
    for key in raw.keys() - TOP_KEYS:
        for name, table in TABLES.items():
            if key in table.model_fields:
                raise InputError(f"the key {key} belongs under [{name}]; move it there")
        raise unknown_key(key, key, TOP_KEYS)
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

    entries, changed = raw.get("methods", [DEFAULT_METHOD]), changes.get("learner", {})
    entries = [
        _entry(entry, folder) for entry in (entries if isinstance(entries, list) else [entries])
    ]
    by_label = {entry["label"]: entry for entry in entries}
    if len(by_label) < len(entries):
        raise InputError("methods: two have the same label; give each entry its own label")
    chosen = [by_label.get(name) or _entry(name, Path()) for name in dict.fromkeys(names)]
    files: dict[str, dict[str, Any]] = {}
    methods = [
        _method(entry, find_recipe(entry["name"], files), changed) for entry in chosen or entries
    ]
    recipes = [method.recipe for method in methods]
    if tables["learner"].keys() - keys_of(*(recipe.settings_type for recipe in recipes)):
        # The key may belong to a method of the file that --method has left out.
        recipes += [find_recipe(entry["name"], files) for entry in entries]

    values = {
        "methods": methods,
        "seeds": listed_seeds(list(seeds) or raw.get("seeds", 1)),
        "data": data,
        "stream": validated(StreamOptions, over_protocol(protocol, tables["stream"]), "stream"),
        "learner": _learner_table(tables["learner"], changed, recipes),
        "changed": frozenset(changed),
        "search": raw.get("search"),
    }
    config = validated(Config, values)
    return config.model_copy(update={"seeds": tuple(dict.fromkeys(config.seeds))})


def _entry(entry: Any, folder: Path) -> dict[str, Any]:
    """An entry of `methods` with its `name` and its `label`."""
    fields = dict(entry) if isinstance(entry, dict) else {"name": entry}
    name = fields.get("name")
    if not isinstance(name, str):
        raise InputError(f'methods: {entry!r} names no method; write "er" or {{name = "er"}}')
    file, _, function = name.rpartition(":")
    full = f"{_absolute(file, folder)}:{function}" if file.endswith(".py") else name
    return fields | {"name": full, "label": str(fields.get("label", name))}


def _method(entry: dict[str, Any], recipe: Recipe, overruled: Collection[str]) -> Method:
    named = {key: entry.get(key) for key in ("name", "label", "search")}
    named["per_run"] = _per_run(entry, recipe, overruled)
    taken = {*named, *NOT_BY_SET, *DataOptions.model_fields, *StreamOptions.model_fields}
    for key in recipe.own_keys & taken:
        raise InputError(
            f"{entry['label']} declares the setting {key}, which a config has; rename it"
        )
    fields = {key: value for key, value in entry.items() if key not in named}
    check_learner_table(fields, f"methods.{entry['label']}", recipe.settings_type)
    settings = {key: value for key, value in fields.items() if key not in overruled}
    return Method(**named, recipe=recipe, settings=settings)  # type: ignore[arg-type]


def _per_run(
    entry: dict[str, Any], recipe: Recipe, overruled: Collection[str]
) -> dict[Place, dict[str, Any]]:
    table, listed, runs = f"methods.{entry['label']}.per_run", entry.get("per_run", []), {}
    if not isinstance(listed, list) or not all(isinstance(each, dict) for each in listed):
        raise InputError(f"{table} must list tables, such as [{{ seed = 0, fold = 0, beta = 1 }}]")
    for each in listed:
        run = validated(_RunEntry, each, table)
        given = run.model_extra or {}
        check_learner_table(given, table, recipe.settings_type)
        if (run.seed, run.fold) in runs:
            raise InputError(f"{table} has two entries for one seed and fold; join them")
        if kept := {key: value for key, value in given.items() if key not in overruled}:
            runs[run.seed, run.fold] = kept
    return runs


def _learner_table(
    values: dict[str, Any], changed: Mapping[str, Any], recipes: list[Recipe]
) -> dict[str, Any]:
    """`[learner]`, checked. It may hold the own keys of any of `recipes`."""
    declared = {key for recipe in recipes for key in recipe.own_keys}
    check_changed_keys(changed, declared)
    for key in sorted(values.keys() - declared - keys_of(Settings)):
        raise unknown_key(f"learner.{key}", key, declared | keys_of(Settings))
    kinds: list[type[Settings]] = [Settings, *(recipe.settings_type for recipe in recipes)]
    for kind in dict.fromkeys(kinds):
        values = values | with_lists(_keys_known_to(changed, kind), kind)
        check_learner_table(_keys_known_to(values, kind), kind=kind)
    return values


def _keys_known_to(values: Mapping[str, Any], kind: type[Settings]) -> dict[str, Any]:
    """The `values` whose keys are fields of `kind`."""
    return {key: value for key, value in values.items() if key in kind.model_fields}


def _absolute(path: str, folder: Path) -> str:
    """`path` made absolute. One that does not exist stays as typed, for the error."""
    try:
        full = folder / Path(path).expanduser()
        return str(full.resolve()) if full.exists() or folder != Path() else path
    except (OSError, ValueError, RuntimeError):
        return path


def _read_toml(path: Path) -> dict[str, Any]:
    """The tables in a file, or an error that names the faulty line."""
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
    """The line that `error` names, with a remedy if it has one of the `COPYING_FAULTS`."""
    place = re.search(r"at line (\d+)", str(error))
    if place is None:
        return ""
    line = text.split("\n")[int(place[1]) - 1]
    hints = [hint for pattern, hint in COPYING_FAULTS.items() if re.search(pattern, line)]
    return "; ".join([f" in {line[:100]!r}", *hints[:1]])


def _toml_value(text: str) -> Any:
    """TOML where it can be read so, else a list if it has commas, else text."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return [_toml_value(part.strip()) for part in text.split(",")] if "," in text else text
