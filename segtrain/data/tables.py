"""CSV files as spreadsheets save them: with any of the usual separators, and perhaps a title above the header."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

from segtrain.errors import BadFile
from segtrain.runtime.files import read_text

SEPARATORS = ",;\t|"
MOST_TITLE_ROWS = 20
LONGEST_CELL = 2**31 - 1  # One mask's run lengths can pass the csv module's own limit of 128 KiB.


@dataclass(frozen=True)
class Table:
    path: str
    header: list[str]  # as `heading` spells them
    rows: list[tuple[int, list[str]]]  # each with its line number

    def column(self, *headings: str) -> int | None:
        """The first of these columns that the table has."""
        return next((self.header.index(name) for name in headings if name in self.header), None)

    def require_even_rows(self) -> None:
        """Rows shorter than the header are filled with empty cells. In a longer one, the cells may have shifted."""
        for line, cells in self.rows:
            if any(cells[len(self.header) :]):
                raise BadFile(self.path, f"line {line} has more cells than the header. Put quotes round names in it.")
            cells += [""] * (len(self.header) - len(cells))


def heading(cell: str) -> str:
    """The same for `Class ID`, `class_id` and `ClassId`."""
    return re.sub(r"[\W_]", "", cell).casefold()


def read_table(path: str, is_header: Callable[[list[str]], bool]) -> Table | None:
    """The table under the first row whose headings `is_header` accepts, if there is one."""
    text = read_text(path)
    for separator in _by_likelihood(text):
        first_rows = _parsed(path, text, separator, MOST_TITLE_ROWS)
        for position, (_, cells) in enumerate(first_rows):
            header = [heading(cell) for cell in cells]
            if is_header(header):
                rows = _parsed(path, text, separator)[position + 1 :]
                return Table(path, header, [row for row in rows if row[1] != cells])
    return None


def read_rows(path: str) -> list[tuple[int, list[str]]]:
    """The rows of a table that may have no header."""
    text = read_text(path)
    return _parsed(path, text, _by_likelihood(text)[0])


def whole_number(cell: str) -> int | None:
    """Spreadsheets and pandas may write 3 as 3.0 or 3,0."""
    found = re.fullmatch(r"([-+]?\d{1,12})([.,]0+)?", cell)
    return int(found[1]) if found else None


def _by_likelihood(text: str) -> list[str]:
    """The separators, the one in most of the first lines first. In a tie the comma comes last, as names hold it."""
    lines = text.split("\n", MOST_TITLE_ROWS)[:MOST_TITLE_ROWS]
    lines_with = {separator: sum(separator in line for line in lines) for separator in SEPARATORS}
    used = [separator for separator in reversed(SEPARATORS) if lines_with[separator]]
    return sorted(used, key=lambda separator: -lines_with[separator]) or [","]


def _parsed(path: str, text: str, separator: str, most: int | None = None) -> list[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)

    def filled_rows() -> Iterator[tuple[int, list[str]]]:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells):
                yield reader.line_num, cells

    usual_limit = csv.field_size_limit(LONGEST_CELL)
    try:
        return list(islice(filled_rows(), most))
    except csv.Error as error:
        raise BadFile(path, f"line {reader.line_num} is not valid CSV ({error}). Correct it.") from None
    finally:
        csv.field_size_limit(usual_limit)
