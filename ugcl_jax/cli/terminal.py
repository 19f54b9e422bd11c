"""Results go to standard output; progress, warnings and errors go to standard error."""

import io
import json
import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

from ugcl_jax.errors import InputError, TrainingError, UgclWarning
from ugcl_jax.experiments.formatting import escape_controls, table_text

USER_ERROR, FAILURE = 2, 1


def say(line: str = "") -> None:
    """Print a line of results."""
    print(escape_controls(line))


def note(line: str) -> None:
    """Print a line of progress or a warning."""
    print(escape_controls(line), file=sys.stderr)


def say_json(value: Any) -> None:
    """Print results as JSON."""
    print(json.dumps(value, indent=2, allow_nan=False))


def say_pairs(pairs: dict[str, Any]) -> None:
    """Print names and values in two columns."""
    width = max(map(len, pairs))
    for name, value in pairs.items():
        say(f"{name:<{width}}  {value}")


def say_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a table of results."""
    print(table_text(header, rows))


@contextmanager
def reading_progress() -> Iterator[None]:
    """On a terminal, show a progress bar for each source that takes more than one chunk."""
    if not sys.stderr.isatty():
        yield
        return
    from rich import progress
    from rich.console import Console

    from ugcl_jax.data.load import watch_progress

    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TextColumn("{task.completed:,} of {task.total:,} rows"),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
    )

    def show(name: str, done: int, total: int) -> None:
        if done >= total:
            for row in bar.task_ids:
                bar.remove_task(row)
        else:
            bar.start()
            row = bar.task_ids[0] if bar.task_ids else bar.add_task("")
            bar.update(row, description=escape_controls(name), completed=done, total=total)
        bar.refresh()

    try:
        with watch_progress(show):
            yield
    finally:
        bar.live.stop()


@contextmanager
def on_interrupt(advice: str) -> Iterator[None]:
    """On Ctrl-C, tell the user how to continue."""
    try:
        yield
    except KeyboardInterrupt:
        note(f"Stopped. {advice}")
        raise


@contextmanager
def handle_errors() -> Iterator[None]:
    """Turn warnings and errors into single lines, and errors into exit statuses."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    shown: set[str] = set()

    def show(message: Warning | str, *details: Any, **more: Any) -> None:
        if str(message) not in shown:
            shown.add(str(message))
            note(f"warning: {message}")

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", UgclWarning)
            warnings.showwarning = show
            try:
                yield
            finally:
                sys.stdout.flush()
    except (InputError, TrainingError) as error:
        note(f"error: {error}")
        sys.exit(USER_ERROR if isinstance(error, InputError) else FAILURE)
    except BrokenPipeError:
        # The reader has gone. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(FAILURE)
    except MemoryError as error:
        _exit_for_memory(str(error))
    except OSError as error:
        note(f"error: {error}")
        sys.exit(USER_ERROR)
    except (RuntimeError, ValueError) as error:
        from ugcl_jax.runtime import memory_shortage

        if (shortage := memory_shortage(error)) is None:
            raise
        _exit_for_memory(shortage)


def _exit_for_memory(cause: str) -> NoReturn:
    detail = f" ({cause})" if cause else ""
    note(f"error: out of memory{detail}; lower width, units or random_features")
    sys.exit(FAILURE)
