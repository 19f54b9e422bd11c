"""Columns of numbers and of times.

Numbers may be written `1.5`, `1,5`, `1,234.5` or `1 234,5`. Times are numbers in any unit, or
dates, which become Unix seconds.
"""

import math
import re
import warnings
from collections.abc import Collection, Iterable, Sequence
from datetime import UTC, datetime
from itertools import islice
from operator import indexOf

import numpy as np

from ugcl_jax.data.tables.cells import (
    LARGEST_NUMBER,
    PAGE_ROWS,
    SAMPLE,
    Typed,
    batched,
    is_missing,
    is_number,
    number_readings,
    plain_numbers,
)
from ugcl_jax.data.tables.table import Table
from ugcl_jax.errors import InputError, notify, quoted

EXACT = 2.0**53
"""Whole numbers up to this have a float64 each."""

LEAP = 100
"""A pause of so many times the length of what lies on either side of it is suspect."""

_TWO_WAYS = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}")
_TIMES_SAMPLE = 200
_NANOSECONDS = re.compile(r"\.\d{7}")
_DAY_AND_MONTH = re.compile(
    r"(\d\d?)(?:([./]) ?|-(?=\d\d?-\d{4}))(\d\d?)[-./] ?((?:\d\d){1,2})(?!\d)"
)
_SHORT_DATE = re.compile(r"\d\d?([-./]) ?\d\d?\1 ?(\d\d){1,2}(?![\d.])")
_MONTH = r"(?<![a-z])(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}(?![a-z])"

_WHOLE_DATE = re.compile(
    rf"\d{{4}}([-./])\d\d?\1\d\d?(?!\d)|(?=.*\d{{4}}).*{_MONTH}|\d\d?\W{_MONTH}\W\d\d",
    re.IGNORECASE,
)
"""The library would take what a date leaves out from today's."""


def numbers(table: Table, column: int, largest: float = LARGEST_NUMBER) -> np.ndarray:
    """(R,) float64, NaN where missing. Any other cell that is no finite number is an error."""
    cells = table.columns[column]
    values = plain_numbers(cells)
    # A plain 1.234 can be a thousand and more only if no cell shows that points are decimal.
    if values is None or (
        (table.delimiter or table.marks or table.whole is not None) and _could_be_grouped(cells)
    ):
        values = _localised_numbers(table, column)
    if len(too_large := np.flatnonzero(np.abs(values) > largest)):
        raise _cell_error(
            table, int(too_large[0]), column, "is too large; correct it or leave it empty"
        )
    return values


def marks_for(table: Table, columns: Iterable[int]) -> frozenset[str]:
    """The table's decimal marks that `numbers` needs for labels such as `1.200`, once cut out."""
    cells = (cell for at in columns for cell in islice(table.columns[at], SAMPLE))
    doubtful = {found[1] for found in map(_TWO_WAYS.fullmatch, cells) if found}
    shown = table.marks_shown if doubtful else frozenset()
    are_grouped = "," in doubtful and shown == {"."} and table.delimiter not in (";", "")
    return frozenset("." * are_grouped + "," * ("." in doubtful and "," in shown))


def holds_times(table: Table, column: int) -> bool:
    """Whether most of a column's first cells look like times."""
    cells = table.columns[column][:_TIMES_SAMPLE]
    return 2 * sum(is_number(cell) or is_date(cell) for cell in cells) >= len(cells)


def is_value(cell: str) -> bool:
    """Whether a cell starts as a number, a bound or a date does, which a header seldom does."""
    return bool(re.match(r"[-+<>=~$€£( ]*[.,]?\d", cell))


def is_date(cell: str) -> bool:
    return bool(_WHOLE_DATE.match(cell) or _SHORT_DATE.match(cell))


def read_times(table: Table, column: int, dayfirst: bool | None) -> np.ndarray:
    """(R,) float64. Any cell that is no time is an error that names it."""
    cells, header = table.columns[column], quoted(table.headers[column])
    sample = list(filter(None, cells[:_TIMES_SAMPLE]))
    if 2 * sum(map(is_number, sample)) > len(sample):
        values, wanted = _numeric_times(table, column), "a number, as in the other rows"
    else:
        seconds = seconds_of(dict.fromkeys(cells), dayfirst, f"{table.name}, column {header}")
        values = np.fromiter(map(seconds.__getitem__, cells), np.float64, len(cells))
        wanted = "all as dates, such as 2024-01-31 14:05:00, or all as numbers"
    if len(faulty := np.flatnonzero(np.isnan(values))):
        cell = quoted(cells[int(faulty[0])])
        raise table.error(faulty[0], f"{cell} in column {header} is no time; write {wanted}")
    is_fine = np.abs(values).max(initial=0) > EXACT or any(map(_NANOSECONDS.search, sample))
    if is_fine and len(np.unique(values)) < len(set(cells)):
        notify(
            f"{table.name}: some times differ only beyond their 16th digit, and count as one; "
            "to tell them apart, give them as numbers from a common start"
        )
    return values


def seconds_of(dates: Collection[str], dayfirst: bool | None, where: str) -> dict[str, float]:
    """Each one's Unix time, in UTC unless it has a zone; NaN for what is no date."""
    seconds = {date: _iso_seconds(date) for date in dates}
    rest = [date for date, time in seconds.items() if math.isnan(time)]
    if local := [found for found in map(_DAY_AND_MONTH.match, rest) if found]:
        dayfirst = _is_day_first(local, dayfirst, where)
        seconds |= _parse_dates([found.string for found in local], dayfirst)
    return seconds | _parse_dates(
        [d for d in rest if _WHOLE_DATE.match(d) and not _DAY_AND_MONTH.match(d)]
    )


def are_apart(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two sets of times lie so far apart that they are more likely in different units."""
    gap = max(first.min() - second.max(), second.min() - first.max())
    return bool(0 < LEAP * max(np.ptp(first), np.ptp(second)) < gap)


def format_time(time: float) -> str:
    """A time for a message, with its date if it looks like Unix seconds."""
    text = np.format_float_positional(time, trim="-")
    if not 1e8 < time < 1e10:
        return text
    return f"{text} ({datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M:%S} UTC)"


def _could_be_grouped(cells: Sequence[str]) -> bool:
    if isinstance(cells, Typed):
        return False
    return "." in "".join(cells) and all(
        "," in number_readings(cell) for cell in cells if "." in cell
    )


def _localised_numbers(table: Table, column: int) -> np.ndarray:
    cells, marks = table.columns[column], {".", ","}
    if (whole := table.whole) is not None:
        known = whole.column_marks
        if column not in known:
            pages = map(_distinct_readings, batched(whole.columns[column], PAGE_ROWS))
            known[column] = _decimal_mark(whole, column, pages, marks)
        marks = {known[column]}
    readings = _distinct_readings(cells)
    mark = _decimal_mark(table, column, [readings], marks)
    return np.array([readings[cell][mark] if cell in readings else np.nan for cell in cells])


def _distinct_readings(cells: Sequence[str]) -> dict[str, dict[str, float]]:
    return {cell: number_readings(cell) for cell in dict.fromkeys(cells) if not is_missing(cell)}


def _decimal_mark(
    table: Table, column: int, pages: Iterable[dict[str, dict[str, float]]], marks: set[str]
) -> str:
    """The one of `marks` that fits a column, whose readings come in `pages`."""
    unclear = None
    for readings in pages:
        for cell, values in readings.items():
            marks = marks & set(values)
            if not marks:
                problem = (
                    "has another decimal mark than the rows above; write them all alike"
                    if values
                    else "is not a plain number; correct it or leave it empty"
                )
                raise _cell_error(table, indexOf(table.columns[column], cell), column, problem)
            if unclear is None and len(set(values.values())) > 1:
                unclear = cell
    return min(marks) if len(marks) == 1 or unclear is None else _settle(table, column, unclear)


def _settle(table: Table, column: int, cell: str) -> str:
    """The decimal mark of a column whose own cells, such as `1,234`, fit both."""
    shown = table.marks_shown
    if "." in cell and "," not in shown:
        return "."
    if "," in cell and table.delimiter == ";" and "." not in shown:
        return ","
    if "," in cell and (table.delimiter not in (";", "") or table.marks) and len(shown) == 1:
        return min(shown)
    values = " or ".join(f"{value:g}" for value in number_readings(cell).values())
    problem = f"could be {values}; write numbers with a decimal point and no thousands separator"
    raise _cell_error(table, indexOf(table.columns[column], cell), column, problem)


def _cell_error(table: Table, row: int, column: int, problem: str) -> InputError:
    cell, header = table.columns[column][row], table.headers[column]
    within = f" in column {quoted(header)}" if header else ""
    return table.error(row, f"{quoted(cell)}{within} {problem}")


def _iso_seconds(text: str) -> float:
    """The Unix time of an ISO date, or NaN. Most dates have this form, which needs no pandas."""
    try:
        date = datetime.fromisoformat(text.replace("/", "-").replace(" UTC", "Z"))
    except ValueError:
        return np.nan
    return np.nan if text.isdigit() else date.replace(tzinfo=date.tzinfo or UTC).timestamp()


def _is_day_first(dates: list[re.Match[str]], given: bool | None, where: str) -> bool:
    """Whether all `dates` start with the day. pandas would decide silently, date by date."""
    firsts, months, lasts = ({int(date[at]) for date in dates} for at in (1, 3, 4))
    # A year changes more slowly than a day.
    if given is None and max(months) <= 12 and max(lasts) <= 31 and len(firsts) < len(lasts):
        raise InputError(
            f"{where}: {quoted(dates[0].string)} could start with the year; write dates like "
            "2024-01-31, or if it ends with the year give --set dayfirst=true or dayfirst=false"
        )
    days = {at == 1: next((d.string for d in dates if int(d[at]) > 12), None) for at in (1, 3)}
    if all(days.values()) or (given is not None and days[not given]):
        shown = " and ".join(quoted(date) for date in days.values() if date)
        raise InputError(f"{where}: the order of day and month is at odds in {shown}; correct it")
    unclear = next((date.string for date in dates if int(date[1]) != int(date[3])), None)
    if given is None and unclear and not any(days.values()):
        raise InputError(
            f"{where}: {quoted(unclear)} could start with the day or the month; write dates like "
            "2024-01-31, or give --set dayfirst=true or dayfirst=false"
        )
    return bool(given or days[True])


def _parse_dates(dates: list[str], dayfirst: bool = False) -> dict[str, float]:
    if not dates:
        return {}
    import pandas as pd

    def seconds(texts: np.ndarray, form: str | None) -> np.ndarray:
        found = pd.to_datetime(texts, format=form, dayfirst=dayfirst, utc=True, errors="coerce")
        return np.array((found - pd.Timestamp(0, tz=UTC)).total_seconds())

    with warnings.catch_warnings(action="ignore"):  # They say that no one form fits.
        # The first date's form is quick to apply, and mostly fits all.
        values = seconds(texts := np.array(dates, object), None)
        values[np.isnan(values)] = seconds(texts[np.isnan(values)], "mixed")
    return dict(zip(dates, values.tolist(), strict=True))


def _numeric_times(table: Table, column: int) -> np.ndarray:
    """(R,) a column of numbers, with NaN where a cell is no number."""
    try:
        return numbers(table, column)
    except InputError:
        are_numbers = list(map(is_number, table.columns[column]))
        if all(are_numbers):
            raise
        return np.where(are_numbers, 0, np.nan)
