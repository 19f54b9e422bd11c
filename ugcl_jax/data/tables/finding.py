"""Find the table in a file: its sheet or delimiter, its header, and the rows that are data."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, compress, islice, zip_longest
from typing import Any, NamedTuple

from ugcl_jax.data.checks import check_limit
from ugcl_jax.data.files import Files
from ugcl_jax.data.options import ReadOptions
from ugcl_jax.data.tables.advice import ROWS_COMPARED, RowTest, naming_advice
from ugcl_jax.data.tables.cells import UNKNOWN, spooled_columns, text_array
from ugcl_jax.data.tables.headers import SPELLINGS, bare, has_roles, renamed, stand_in
from ugcl_jax.data.tables.rows import Row, first_rows, from_rows, sheet_rows, workbook_or_lines
from ugcl_jax.data.tables.table import Table
from ugcl_jax.data.tables.values import is_value
from ugcl_jax.errors import InputError, listing, notify

DELIMITERS = ",;\t| "
HEADER_SEARCH_ROWS = 100

_BYTES_PER_CELL = 8
_EXTENSION = re.compile(r"\S \|[^\s|]+\|")
_VECTOR_HEADER = re.compile("feat|attr|vec|emb", re.IGNORECASE)
_ROW_NUMBER = re.compile(r'"\d+"')

_ABOUT_COLUMNS = re.compile(r"RESULT_(TYPE|DESCR|UNIT|IS_\w+|ATTR_\w+)")
"""How PubChem starts the rows under its header that describe the columns."""

_TOTAL_WORDS = ("total", "totals", "grandtotal", "sum")
_ESCAPE = re.compile(r"^'(?='*(\s*[=+\-@]|[\t\r]))")
_TAG = re.compile(r"[#%]\w+")


class TableLayout(NamedTuple):
    """How to recognise a kind of table.

    Attributes:
        expected: what its header holds, to complete the sentence "A table needs ...".
        is_header: whether a row's cells are its header.
        is_data: whether a row's cells are data, for a kind whose header is optional.
        roles: those that a table needs, for each kind that it may be, to propose `--rename`.
        names: the user's for the columns, in the place of any header.
    """

    expected: str
    is_header: Callable[[list[str]], bool]
    is_data: Callable[[list[str]], bool] | None = None
    roles: tuple[tuple[str, ...], ...] = ()
    names: tuple[str, ...] = ()

    def after(self, renames: Sequence[str]) -> "TableLayout":
        """The layout of a table whose headers are yet to get these `renames`."""
        return self._replace(is_header=lambda cells: self.is_header(renamed(cells, renames)))


def data_files(files: Files) -> list[str]:
    """The members that could hold a user's data. Excel's lock files start with `~$`."""
    return files.matching(r"(?!~\$|readme|licen[cs]e)[^/]*\.(csv|tsv|txt|xlsx|smi|sdf)")


def parquet_files(files: Files) -> list[str]:
    """The Parquet members. They are often copies of `data_files`, which therefore come first."""
    return files.matching(r"[^/]*\.parquet")


def parse_table(
    name: str, blocks: Iterable[bytes], options: ReadOptions, layout: TableLayout
) -> Table:
    """The table in a text file or a workbook. Its columns are spooled until it is `loaded`."""
    content = workbook_or_lines(name, blocks, options)
    if isinstance(content, bytes):
        return sheet_table(name, sheet_rows(name, content, options), options, layout)
    return text_table(name, content, options, layout)


def text_table(name: str, lines: Sequence[str], options: ReadOptions, layout: TableLayout) -> Table:
    """The table in the `lines` of a file. Without a header, columns are called 1, 2, ..."""
    layout = layout.after(options.rename)
    tops = {delimiter: first_rows(lines, delimiter, HEADER_SEARCH_ROWS) for delimiter in DELIMITERS}
    # Spaces also stand in titles and headers, so they delimit only where nothing else does, and
    # only from the first row on.
    if not layout.names and any(layout.is_header(row.cells) for row in tops[" "][1:]):
        del tops[" "]
    starts, has_header = _starts(name, tops, layout)

    def merit(delimiter: str) -> float:
        if delimiter == " ":
            return 1.5 * (has_header and len(tops[" "][-1].cells) > 1)
        # The bars of a CXSMILES delimit nothing.
        is_quoting = delimiter == "|" and not has_header and any(map(_EXTENSION.search, head))
        return -1 if is_quoting else len(starts[delimiter].cells)

    head = lines[:HEADER_SEARCH_ROWS]
    delimiter = max(starts, key=merit)
    start = starts[delimiter]
    if has_header:
        start = _align_header(start, tops[delimiter], head if delimiter in " \t" else ())
    width = len(start.cells)
    for at, cells in tops[delimiter]:
        if not has_header and at < start.line and len(cells) == width and _is_tagged(cells):
            notify(f"{name}, line {at}: taken for a comment; if it is data, put a header above")

    def limited(rows: Iterator[Row]) -> Iterator[Row]:
        # Short rows are padded, so a small file with a wide header can make a large table.
        most = options.max_bytes // (_BYTES_PER_CELL * width)
        yield from islice(rows, most)
        if next(rows, None):
            check_limit("bytes", _BYTES_PER_CELL * (most + 1) * width, name, options)

    def table(rows: Iterator[Row]) -> Table:
        if has_header and start.cells[:1] == ["id"] and "error" in start.cells:
            rows = map(_unescape, rows)
        return _table(name, limited(rows), start, layout.names or has_header, delimiter)

    # R writes the text NA in quotes, and a missing value without.
    quoted_na: dict[str, set[int]] = {}
    headers = layout.names or (start.cells if has_header else text_array(range(1, width + 1)))
    for at, line in ((at, line) for at, line in enumerate(lines, 1) if '"NA"' in line):
        for row in first_rows([line.replace('"NA"', "\1")], delimiter, 1):
            for header in compress(headers, (cell == "\1" for cell in row.cells)):
                quoted_na.setdefault(header, set()).add(at)
    return replace(from_rows(table, name, lines, delimiter, width), quoted_na=quoted_na)


def sheet_table(
    name: str, sheets: Mapping[str, list[Row]], options: ReadOptions, layout: TableLayout
) -> Table:
    """The table in the only one of `sheets` that has one."""
    tops = {title: rows[:HEADER_SEARCH_ROWS] for title, rows in sheets.items()}
    starts, has_header = _starts(name, tops, layout.after(options.rename))
    if len(starts) > 1:
        raise InputError(f"{name} has tables in {listing(starts)}; choose one with --sheet")
    [(title, start)] = starts.items()
    return _table(name, sheets[title], start, layout.names or has_header, delimiter="")


def unknown_table(name: str, rows: Sequence[list[str]], layout: TableLayout) -> InputError:
    """The refusal of a table that starts with these `rows`, with the names that would serve."""
    seen = f"its first row is {listing(rows[0])}" if rows else "it is empty"
    advice = naming_advice(rows, layout.roles, layout.is_data)
    return InputError(
        f"{name} is in no known format: {seen}. {advice}A table needs {layout.expected}"
    )


def _unescape(row: Row) -> Row:
    """A row that `predict` wrote, without the apostrophes that kept text from being a formula."""
    return row._replace(cells=[_ESCAPE.sub("", cell) for cell in row.cells])


def _align_header(header: Row, rows: list[Row], lines: Sequence[str]) -> Row:
    """`header` with a cell for each of the rows' cells, where it has one more or some fewer.

    A last column of features may spread over many. In `lines` with spaces or tabs, R's row numbers
    have no header, and a mark may make the header a comment.
    """
    below, width = [row.cells for row in rows if row.line > header.line][:5], len(header.cells)
    *first, last = header.cells
    extras = {len(cells) - len(first) if cells[-1] else 0 for cells in below}
    if len(extras) == 1 and min(extras) > 1 and _VECTOR_HEADER.search(last):
        return Row(header.line + 1, [*first, *(f"{last}[{at}]" for at in range(min(extras)))])
    below = below if lines else []
    are_numbered = all(map(_ROW_NUMBER.match, lines[header.line :][:5]))
    if below and are_numbered and all(len(cells) == width + 1 and cells[-1] for cells in below):
        return Row(header.line + 1, ["", *header.cells])
    if below and header.cells[0] in ("#", "%") and all(len(c) == width - 1 for c in below):
        return Row(header.line + 1, header.cells[1:])
    return header


def _starts(
    name: str, tops: dict[str, list[Row]], layout: TableLayout
) -> tuple[dict[str, Row], bool]:
    """Where the table starts in each reading that has one, and whether that row is a header."""
    if layout.names:
        return _named_starts(name, tops, layout), False
    for find in (_header, _first_data):
        if starts := {key: row for key, rows in tops.items() if (row := find(rows, layout))}:
            return starts, find is _header
    rows = max(
        map(_body, tops.values()), key=lambda rows: len(rows[0].cells) if rows else 0, default=[]
    )
    raise unknown_table(name, [row.cells for row in rows], layout)


def _named_starts(name: str, tops: dict[str, list[Row]], layout: TableLayout) -> dict[str, Row]:
    """The first row of data, in each reading that gives it a cell for each name."""
    starts, firsts, doubtful = {}, [list[str]()], None
    for key, top in tops.items():
        if not (rows := _body(top)):
            continue
        cells, below = rows[0].cells, [row.cells for row in rows[1:]]
        is_known = layout.is_header(cells) or tuple(cells) == layout.names
        is_header = is_known or _is_heading(cells, below, layout.is_data)
        first = rows[1] if is_header and below else Row(rows[0].line + is_header, cells)
        # A workbook's or a short row's last cells may be empty.
        width = max(len(first.cells), len(cells))
        if width == len(layout.names):
            starts[key] = Row(first.line, [*first.cells, *[""] * width][:width])
            if is_header and not is_known and sum(map(is_value, first.cells)) < 2:
                doubtful = cells
        firsts.append(first.cells)
    if not starts:
        widest = max(firsts, key=len)
        raise InputError(
            f"--columns gives {len(layout.names)} names, but the first row of {name} has "
            f"{len(widest)} cells ({listing(widest)}); name each column"
        )
    if doubtful:
        notify(f"{name}: --columns replaces the first row, {listing(doubtful)}")
    return starts


def _body(rows: list[Row]) -> list[Row]:
    """`rows` without comments, empty rows, and titles above wider rows."""
    rows = _uncommented(rows)
    wide = (at for at, row in enumerate(rows) if any(row.cells[1:]))
    first = next(wide, 0)
    is_titled = first and _is_heading(rows[first].cells, [r.cells for r in rows[first + 1 :]], None)
    return rows[first:] if is_titled else rows


def _uncommented(rows: list[Row]) -> list[Row]:
    """`rows` without empty ones and comments. Where other ids are hashtags, `#ai,bob` is data."""
    rows = [row for row in rows if any(row.cells)]
    plain = [row for row in rows if not _is_comment(row.cells)]
    kept = [row for row in rows if not _is_comment(row.cells) or _is_tagged(row.cells)]
    # Only a first cell above the first plain row could be the start of a comment.
    sure = (row.cells[not plain or row.line < plain[0].line :] for row in kept)
    return kept if any(map(_TAG.fullmatch, chain.from_iterable(sure))) else plain


def _is_tagged(cells: list[str]) -> bool:
    """Whether a row could be a comment, or data whose first id is a hashtag."""
    return bool(_TAG.fullmatch(cells[0])) and any(cells[1:])


def _is_comment(cells: list[str]) -> bool:
    """Whether a row is a comment, as SNAP and KONECT write them."""
    return cells[0].startswith(("#", "%", "```"))


def _header(rows: list[Row], layout: TableLayout) -> Row | None:
    def is_header(row: Row) -> bool:
        cells = row.cells
        if not layout.is_header(cells) or layout.is_data is None:
            return layout.is_header(cells)
        # Where a header is optional, a comment or a row may only mention a header's words.
        below = next(
            (r.cells for r in rows if r.line > row.line and not _is_comment(r.cells)), cells
        )
        if _is_comment(cells) and len(below) not in (len(cells), len(cells) - (cells[0] in "#%")):
            return False
        return not (stand_in(cells) and not has_roles(cells, "source") and layout.is_data(cells))

    found = list(filter(is_header, rows))

    def doubt(row: Row) -> tuple[bool, bool]:
        # A title such as "SMILES" may stand above the real header.
        return sum(map(bool, row.cells)) <= 1, bool(stand_in(row.cells))

    return min(found, key=doubt, default=None)


def _first_data(rows: list[Row], layout: TableLayout) -> Row | None:
    """The first row, if it and most of the next few are data: one alone may be so by chance."""
    sample = _uncommented(rows)[:5]
    fits = [layout.is_data is not None and layout.is_data(row.cells) for row in sample]
    return sample[0] if 2 * sum(fits) > len(fits) and fits[0] else None


def _table(
    name: str, rows: Iterable[Row], start: Row, header: bool | tuple[str, ...], delimiter: str
) -> Table:
    """The rows from `start` on, without empty rows, remarks, totals and repeats of the header.

    `header` says whether `start` is one, or gives the names to take in place of one.
    """
    width, has_header = len(start.cells), bool(header)
    headers = start.cells if has_header else [str(at + 1) for at in range(width)]
    headers = list(header) if isinstance(header, tuple) else headers
    named = max(at + 1 for at in range(width) if headers[at] or isinstance(header, tuple))

    def is_data(cells: list[str]) -> bool:
        return (
            (any(cells) or width == 1)  # In a single column, "" is an empty cell.
            and not (has_header and cells == headers)
            and not _is_remark(cells, width)
            and not (headers[0] == "PUBCHEM_RESULT_TAG" and _ABOUT_COLUMNS.fullmatch(cells[0]))
            and not (delimiter == " " and cells[0] in ("#", "%"))
        )

    def data() -> Iterator[list[Any]]:
        first, doubtful = start.line, {"", "#", "%", "`", "R", headers[0][:1]}
        for line, cells in rows:
            # A row's first letter clears nearly all of them.
            if line >= first and (cells[0][:1] not in doubtful or is_data(cells)):
                if len(cells) == named == width:
                    yield [line, width, False, *cells]
                else:
                    yield [line, len(cells), any(cells[named:]), *(cells + [""] * width)[:width]]

    lines, lengths, overflows, *columns = every = spooled_columns(data(), 3 + width)
    if _ends_in_totals(columns):
        notify(f"{name}, line {lines[-1]}: left out a row of totals")
        rest = islice(zip(*every, strict=True), len(lines) - 1)
        lines, lengths, overflows, *columns = spooled_columns(rest, len(every))
    # A delimiter at the end of each line adds a column that holds nothing.
    kept = [at for at in range(width) if (has_header and headers[at]) or any(columns[at])]
    table = Table(name, [headers[k] for k in kept], [columns[k] for k in kept], lines, delimiter)
    if not delimiter:
        return table
    if any(overflows):  # The cells before those beyond the named columns may have shifted.
        raise table.error(
            next(at for at, is_over in enumerate(overflows) if is_over),
            f"more cells than the table's {named} columns; give each column a header, "
            f"and put a cell that holds {delimiter!r} in quotes",
        )
    last = max(kept, default=-1)
    if min(lengths, default=width) <= last:
        places = table.places(at for at, length in enumerate(lengths) if length <= last)
        notify(f"{name}, {places}: too few cells; the last are taken as empty")
    return table


def _is_remark(cells: list[str], width: int) -> bool:
    """Whether a row is a comment or a Markdown fence. `#7` before empty cells is an id."""
    marks = ("#", "%", "```") if len(cells) < width else ("# ", "```")
    return cells[0].startswith(marks) and not any(cells[1:])


def _ends_in_totals(columns: Sequence[Sequence[str]]) -> bool:
    """Whether the last row is called a total and mostly holds the sums of the rows above."""
    if len(columns[0]) < 3 or bare(columns[0][-1]) not in _TOTAL_WORDS:
        return False
    filled = [cells for cells in columns[1:] if cells[-1]]
    sums = 0
    for cells in filled:
        with suppress(ValueError):
            total = _amount(cells[-1])
            above = sum(map(_amount, cells)) - total
            sums += total != 0 and math.isclose(above, total, rel_tol=1e-3)
    return 2 * sums > len(filled)


def _amount(cell: str) -> float:
    return float(cell.replace(",", ".") or 0)


def _is_heading(cells: list[str], below: Sequence[list[str]], is_data: RowTest) -> bool:
    """Whether a first row of words stands above values or molecules, or has a usual header."""
    if any(map(is_value, cells)):
        return False
    below = below[:ROWS_COMPARED]
    filled = (
        [cell for cell in column if cell not in UNKNOWN]
        for first, column in zip(cells, zip_longest(*below, fillvalue=""), strict=False)
        if first not in UNKNOWN
    )
    if any(column and all(map(is_value, column)) for column in filled):
        return True
    words = [cell for cell in cells if len(cell) > 2 and not any(cell in row for row in below)]
    is_unlike = bool(is_data and below and is_data(below[0]) and not is_data(cells))
    return is_unlike or any(has_roles(words, role) for role in SPELLINGS)
