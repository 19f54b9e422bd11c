"""The commands and their arguments. Heavy modules load inside a command, so help is instant."""

import atexit
import gc
import os
from collections.abc import Callable
from difflib import get_close_matches
from enum import StrEnum
from functools import partial, wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperArgument, TyperCommand

from ugcl_jax.cli.terminal import handle_errors, note, say, say_pairs
from ugcl_jax.errors import InputError
from ugcl_jax.version import __version__

_PACKAGE = Path(__file__).parents[1]
CONFIGS = (_PACKAGE if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent) / "configs"
"""The installed configs. A wheel has them inside the package, and a checkout beside it."""
SEED_RANGE = {"min": 0, "max": 2**31 - 1}

app = typer.Typer(
    help="Continual learning on graphs: new classes, task after task, without forgetting.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


class _Command(TyperCommand):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        """The arguments as they are spelt here, without the braces that newer Typers add."""
        arguments = (each for each in self.params if isinstance(each, TyperArgument))
        return ["[OPTIONS]", *(str(each.metavar) for each in arguments)]


_command = partial(app.command, cls=_Command)


class Blank(StrEnum):
    OTHER = "other"
    UNLABELLED = "unlabelled"


class Priors(StrEnum):
    EQUAL = "equal"
    OBSERVED = "observed"


class Device(StrEnum):
    CPU = "cpu"
    GPU = "gpu"
    TPU = "tpu"


def _option(name: str, metavar: str | None, text: str, **more: Any) -> Any:
    return typer.Option(name, metavar=metavar, help=text, show_default=False, **more)


DataArgument = Annotated[
    list[str], typer.Argument(metavar="DATA...", help="Paths or catalogue names.")
]
ModelArgument = Annotated[Path, typer.Argument(metavar="MODEL", help="A model's folder.")]
OutFolder = Annotated[Path | None, _option("--out", "DIR", "Default: a new folder under runs/.")]
AsJson = Annotated[bool, _option("--json", None, "Print JSON.")]
Regression = Annotated[bool, _option("--regression", None, "Labels are numbers.")]
PriorsOption = Annotated[
    Priors | None,
    _option(
        "--priors",
        None,
        "How common the classes are. Default: as observed in training, but a plain label is chosen "
        "as if they were equal, so that a rare class is found.",
    ),
]
Methods = Annotated[
    list[str] | None, _option("--method", "NAME", "A method, or file.py:name. Repeatable.")
]
Restart = Annotated[bool, _option("--restart", None, "Discard the work in --out.")]
DeviceOption = Annotated[Device | None, _option("--device", None, "Default: the best available.")]
Distributed = Annotated[bool, _option("--distributed", None, "Join a cluster.")]

Changes = dict[str, dict[str, Any]]
"""Config values from the command line, by table and key."""

_DATA_FLAGS: dict[str, tuple[Any, str | None, str]] = {
    "set": (list[str], "KEY=VALUE", "Change a config key."),
    "label": (str, "COLUMN", "The column that holds the labels."),
    "target": (list[str], "COLUMN", "A label column with its own output. Repeatable; takes *."),
    "text": (list[str], "COLUMN", "A nodes column of free text. Repeatable."),
    "feature": (list[str], "COLUMN", "An input beside a molecule, such as a pH. Repeatable."),
    "ignore": (list[str], "COLUMN", "Drop a column. Repeatable."),
    "rename": (list[str], "OLD=NEW", "Read a header under another name. Repeatable."),
    "columns": (str, "A,B,C", "Name all the columns, replacing any header."),
    "missing": (list[str], "VALUE", "A value that means unknown, such as -1. Repeatable."),
    "bipartite": (bool, None, "The sources and targets of links are different nodes."),
    "sheet": (str, "NAME", "The sheet of a workbook."),
    "blank": (Blank, None, "What a blank label means in a document."),
    "strict": (bool, None, "Refuse unreadable rows instead of skipping."),
    "encoding": (str, "NAME", "The encoding of text files, such as cp1251."),
}
"""Each flag's type, metavar and help, by its key in `[data]`."""


def _reads_data(*left_out: str, **texts: str) -> Callable[[Any], Any]:
    """Add the flags for reading data to a command, which gets them as its first argument.

    Args:
        left_out: the flags that this command does not take.
        texts: by flag, help to show instead of the usual text.
    """
    flags = [
        Parameter(
            f"data_{key}",
            Parameter.KEYWORD_ONLY,
            default=None,
            annotation=Annotated[kind | None, _option(f"--{key}", metavar, texts.get(key, text))],
        )
        for key, (kind, metavar, text) in _DATA_FLAGS.items()
        if key not in left_out
    ]

    def decorate(command: Any) -> Any:
        @wraps(command)
        def run(**given: Any) -> None:
            from ugcl_jax.experiments.config import parse_changes

            changes = parse_changes(given.pop("data_set") or [])
            for key in _DATA_FLAGS:
                if isinstance(value := given.pop(f"data_{key}", None), list):
                    value = [*changes["data"].get(key, ()), *value]
                if value:
                    changes["data"][key] = str(value) if isinstance(value, Blank) else value
            command(changes, **given)

        parameters = [*list(signature(command).parameters.values())[1:], *flags]
        run.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {each.name: each.annotation for each in parameters}
        return run

    return decorate


def _make_deterministic(asked: bool) -> None:
    if asked:
        from ugcl_jax.cli import backend

        backend.make_deterministic()


Deterministic = Annotated[
    bool,
    _option(
        "--deterministic",
        None,
        "Repeat exactly on a GPU, more slowly.",
        callback=_make_deterministic,
    ),
]


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"ugcl {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        _option("--version", None, "Print the version.", callback=_show_version, is_eager=True),
    ] = False,
) -> None:
    pass


@_command()
def demo(out: OutFolder = None) -> None:
    """Compare methods on the molecules that RDKit ships. Works offline."""
    from ugcl_jax.cli import run_commands

    run_commands.demo(out)


@_command()
@_reads_data()
def run(
    changes: Changes,
    target: Annotated[
        str,
        typer.Argument(metavar="CONFIG.toml|DATA", help="A config, a path or a catalogue name."),
    ],
    method: Methods = None,
    seeds: Annotated[
        int | None, _option("--seeds", "N", "Run seeds 0 to N-1.", min=1, max=10_000)
    ] = None,
    seed: Annotated[
        list[int] | None, _option("--seed", "K", "Run this seed. Repeatable.", **SEED_RANGE)
    ] = None,
    out: OutFolder = None,
    restart: Restart = False,
    device: DeviceOption = None,
    deterministic: Deterministic = False,
    distributed: Distributed = False,
    regression: Regression = False,
) -> None:
    """Train methods on a stream of tasks and compare them. The same --out resumes."""
    if seeds and seed:
        raise typer.BadParameter("give either --seeds or --seed, not both")
    from ugcl_jax.cli import run_commands

    run_commands.run(
        _local_or_installed(target),
        _with_metric(changes, regression),
        methods=method or [],
        seeds=seed or range(seeds or 0),
        out=out,
        restart=restart,
        device=device,
        distributed=distributed,
    )


@_command()
@_reads_data()
def search(
    changes: Changes,
    config: Annotated[
        str, typer.Argument(metavar="CONFIG.toml", help="A config with a space to search.")
    ],
    method: Methods = None,
    out: OutFolder = None,
    restart: Restart = False,
    device: DeviceOption = None,
    deterministic: Deterministic = False,
    regression: Regression = False,
) -> None:
    """Choose settings on validation items, then test the winners. The same --out resumes."""
    from ugcl_jax.cli import run_commands

    run_commands.search(
        _local_or_installed(config),
        _with_metric(changes, regression),
        methods=method or [],
        out=out,
        restart=restart,
        device=device,
    )


@_command()
def report(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Folders of runs.")],
    out: Annotated[
        Path | None, _option("--out", "FILE", "A .html page, or a .csv, .md or .tex table.")
    ] = None,
    against: Annotated[
        str | None, _option("--against", "METHOD", "The baseline. Default: the best method.")
    ] = None,
) -> None:
    """Compare finished runs, pooling the seeds of equal configs."""
    from ugcl_jax.cli import report_command

    report_command.report(folders, out, against)


@_command()
def configs() -> None:
    """List the installed configs, which run and search take by name."""
    say_pairs({name: _first_comment(path) for name, path in _installed_configs().items()})
    say()
    say(f"Give a name to ugcl run or ugcl search, or copy its file from {CONFIGS}")


@_command()
@_reads_data()
def inspect(
    changes: Changes,
    target: Annotated[
        str, typer.Argument(metavar="DATA|MODEL", help="A path, a catalogue name or a model.")
    ],
    as_json: AsJson = False,
) -> None:
    """Describe a data set or a model."""
    from ugcl_jax.cli import model_commands

    model_commands.inspect(target, changes, as_json)


@_command()
@_reads_data()
def learn(
    changes: Changes,
    model: ModelArgument,
    data: DataArgument,
    method: Annotated[str | None, _option("--method", "NAME", "Default: analytic.")] = None,
    classes: Annotated[str | None, _option("--classes", "A,B", "Learn only these labels.")] = None,
    regression: Regression = False,
    seed: Annotated[int | None, _option("--seed", "K", "Default: 0.", **SEED_RANGE)] = None,
    replace: Annotated[
        bool, _option("--replace", None, "Replace the earlier labels of these items.")
    ] = False,
    check: Annotated[
        str | None, _option("--check", "DATA", "Print the scores on it before and after.")
    ] = None,
    positive: Annotated[
        list[str] | None,
        _option("--positive", "CLASS", "The class to rank and score, or TARGET=CLASS. Repeatable."),
    ] = None,
    like: Annotated[
        Path | None, _option("--like", "MODEL", "Start with its encoder, to merge with it later.")
    ] = None,
    deterministic: Deterministic = False,
    distributed: Distributed = False,
) -> None:
    """Create a model, or add new classes, targets or examples."""
    from ugcl_jax.cli import model_commands

    given = {"method": method or None, "seed": seed, "regression": regression or None}
    model_commands.learn(
        model,
        data,
        changes,
        {key: value for key, value in given.items() if value is not None},
        classes=classes,
        positive=positive,
        like=like,
        replace=replace,
        check=check,
        distributed=distributed,
    )


@_command()
def undo(model: ModelArgument) -> None:
    """Restore a model as it was before the last learn or merge."""
    from ugcl_jax.cli import model_commands

    model_commands.undo(model)


@_command()
@_reads_data("blank", target="Forget only this target's labels. Repeatable; takes *.")
def forget(
    changes: Changes,
    model: ModelArgument,
    data: Annotated[
        list[str] | None, typer.Argument(metavar="[DATA...]", help="Paths or catalogue names.")
    ] = None,
    ids: Annotated[Path | None, _option("--ids", "FILE", "A table of ids, or a list.")] = None,
    everything: Annotated[bool, _option("--all", None, "Even if that empties the model.")] = False,
    classes: Annotated[str | None, _option("--classes", "A,B", "Forget only these labels.")] = None,
) -> None:
    """Remove labels for good, as if they had never been learnt."""
    from ugcl_jax.cli import model_commands

    model_commands.forget(model, data or [], changes, classes, ids, everything)


@_command()
def merge(
    out: Annotated[
        Path, typer.Argument(metavar="OUT", help="A new folder, or that of one of the models.")
    ],
    models: Annotated[
        list[Path], typer.Argument(metavar="MODEL MODEL...", help="The models' folders.")
    ],
) -> None:
    """Merge models that were trained separately."""
    if len(models) < 2:
        raise typer.BadParameter("name the folder for the result, and then two models or more")
    from ugcl_jax.cli import model_commands

    model_commands.merge(out, models)


@_command()
def export(
    model: ModelArgument, out: Annotated[Path, typer.Argument(metavar="OUT", help="A new folder.")]
) -> None:
    """Write a model to share, with no record of any single item."""
    from ugcl_jax.cli import model_commands

    model_commands.export(model, out)


@_command()
@_reads_data("target")
def predict(
    changes: Changes,
    model: ModelArgument,
    data: DataArgument,
    out: Annotated[
        Path | None,
        _option("--out", "FILE", "A .csv, .jsonl, .json or .parquet; .html draws molecules."),
    ] = None,
    fields: Annotated[
        Path | None, _option("--fields", "FILE", "Write the fields found in documents.")
    ] = None,
    as_json: Annotated[bool, _option("--json", None, "Print JSON Lines, and not CSV.")] = False,
    raw: Annotated[bool, _option("--raw", None, "Leave spreadsheet formulas unescaped.")] = False,
    probabilities: Annotated[
        bool, _option("--probabilities", None, "Add the probability of every class.")
    ] = False,
    priors: PriorsOption = None,
    novelty: Annotated[
        bool, _option("--novelty", None, "Add how unusual each item is, and its nearest example.")
    ] = False,
    interval: Annotated[
        float | None, _option("--interval", "SHARE", "Add a prediction interval, such as 0.9.")
    ] = None,
    top: Annotated[
        int | None, _option("--top", "K", "List the likeliest positives, or next links.", min=1)
    ] = None,
    explain: Annotated[
        bool, _option("--explain", None, "Add reasons and the nearest examples.")
    ] = False,
    distributed: Distributed = False,
) -> None:
    """Write a model's prediction for each item."""
    from ugcl_jax.cli import model_commands

    asked: dict[str, Any] = {"probabilities": probabilities, "priors": priors and priors.value}
    asked |= {"novelty": novelty, "interval": interval, "top": top, "explain": explain}
    model_commands.predict(
        model,
        data,
        changes,
        out,
        fields,
        raw=raw,
        as_json=as_json,
        distributed=distributed,
        **asked,
    )


@_command()
@_reads_data()
def evaluate(
    changes: Changes,
    model: ModelArgument,
    data: DataArgument,
    as_json: AsJson = False,
    priors: PriorsOption = None,
) -> None:
    """Score a model on labelled data."""
    from ugcl_jax.cli import model_commands

    model_commands.evaluate(model, data, changes, as_json, priors and priors.value)


def main() -> None:
    """The `ugcl` command."""
    # Imports make a million lasting objects, which the collector would go through again and again.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    with handle_errors():
        app(prog_name="ugcl")


def _with_metric(changes: Changes, regression: bool) -> Changes:
    if regression and changes["stream"].setdefault("metric", "rmse") != "rmse":
        raise typer.BadParameter("--regression is scored by rmse; leave out --set metric")
    return changes


def _installed_configs() -> dict[str, Path]:
    paths = sorted(CONFIGS.rglob("*.toml"), key=lambda path: (path.parent, path.stem))
    return {path.relative_to(CONFIGS).as_posix(): path for path in paths}


def _local_or_installed(target: str) -> str:
    """`target`, or the installed config of that name if there is no such file."""
    name = target.replace(os.sep, "/").removeprefix("configs/")
    # Without a folder or the suffix, it may be a data set, such as `enzymes`.
    if os.path.lexists(target) or not ("/" in name or name.endswith(".toml")):
        return target
    configs = _installed_configs()
    if name in configs:
        note(f"There is no {target} here, so the installed one is used: {configs[name]}")
        return str(configs[name])
    if close := get_close_matches(name.removesuffix(".toml") + ".toml", configs, n=1, cutoff=0.9):
        raise InputError(f"there is no {target}; did you mean the installed {close[0]}?")
    return target


def _first_comment(path: Path) -> str:
    lines = path.read_text(encoding="utf-8").splitlines()
    return next((line.lstrip("# ") for line in lines if line.startswith("#")), "")
