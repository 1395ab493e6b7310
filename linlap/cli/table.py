"""Columns of numbers from a CSV table, as spreadsheets save them."""

import csv
import io
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

Row = tuple[int, list[str]]  # the line's number in the file, and its cells


@dataclass(frozen=True)
class Table:
    path: Path
    names: list[str]
    rows: list[Row]
    decimal_comma: bool

    def find(self, name: str) -> int:
        """Return the place of the column with this name, in any letter case."""
        places = [place for place, own in enumerate(self.names) if own == name]
        places = places or [p for p, own in enumerate(self.names) if _key(own) == _key(name)]
        if len(places) != 1:
            problem = "several columns" if places else "no column"
            raise ValueError(
                f"{self.path} has {problem} named {name!r}. Its columns are {self.names}."
            )
        return places[0]

    def numbers(self, names: Sequence[str]) -> Tensor:
        """Return these columns, (rows, names)."""
        places = [self.find(name) for name in names]
        values = [[self._number(row, place) for place in places] for row in self.rows]
        return torch.tensor(values, dtype=torch.float64)

    def _number(self, row: Row, place: int) -> float:
        cell = row[1][place]
        swapped = cell.translate(str.maketrans(",.", ".,")) if self.decimal_comma else cell
        if (value := _parse(swapped)) is not None:
            return value
        where = f"{self.path}, row {row[0]}, column {self.names[place]!r}"
        if not cell:
            raise ValueError(f"{where} is empty. Fill it in, or remove the row.")
        remedy = "Correct it, or leave the column out of the fit with --ignore."
        if _parse(swapped.replace(",", "")) is not None:
            switch = "leave out" if self.decimal_comma else "give"
            remedy = f"Remove thousands separators, or {switch} --decimal-comma."
        raise ValueError(f"{where}: {cell!r} is not a finite number. {remedy}")


def read_table(path: Path, expected: Sequence[str], header: bool, decimal_comma: bool) -> Table:
    """Read a table, skipping empty rows and columns, and anything above its header."""
    rows = _read_rows(path)
    width = max(len(cells) for _, cells in rows)
    used = [place for place in range(width) if any(cells[place:][:1] > [""] for _, cells in rows)]
    rows = [(line, [(cells[place:] or [""])[0] for place in used]) for line, cells in rows]
    if not header:
        return Table(path, [str(place + 1) for place in range(len(used))], rows, decimal_comma)

    start = _find_header([cells for _, cells in rows], expected)
    line, names = rows[start]
    if all(_parse(name.replace(",", ".")) is not None for name in names):
        raise ValueError(
            f"{path}, row {line} should name the columns, but holds numbers. Add a row of names, "
            "or give --no-header to call the columns 1, 2, ..."
        )
    if "" in names:
        place = names.index("")
        first = next(number for number, cells in rows if cells[place])
        raise ValueError(
            f"{path}: column {used[place] + 1} has a value in row {first}, but no name in the "
            f"header, row {line}. Name it, or remove it."
        )
    if start + 1 == len(rows):
        raise ValueError(f"{path} has no rows after its header.")
    return Table(path, names, rows[start + 1 :], decimal_comma)


def _find_header(rows: list[list[str]], expected: Sequence[str]) -> int:
    """Return the first row with an expected name, or else full of words, or else not a title."""
    wanted = {_key(name) for name in expected}
    tests: list[Callable[[list[str]], bool]] = [
        lambda cells: any(_key(cell) in wanted for cell in cells),
        lambda cells: all(cell and _parse(cell.replace(",", ".")) is None for cell in cells),
        lambda cells: sum(map(bool, cells)) > 1,
    ]
    # A header comes before any row of numbers.
    numbers = (i for i, cells in enumerate(rows) if sum(_parse(c) is not None for c in cells) > 1)
    top = rows[: next(numbers, len(rows)) + 1]
    return next((i for test in tests for i, cells in enumerate(top) if test(cells)), 0)


def _read_rows(path: Path) -> list[Row]:
    try:
        text = path.expanduser().read_text(encoding="utf-8-sig")
        # A comma comes last, since it may be a decimal mark.
        separator = next((s for s in "\t;|" if 2 * text.count(s) > text.strip().count("\n")), ",")
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except (UnicodeDecodeError, csv.Error) as error:
        raise ValueError(f"{path} is not a CSV file in UTF-8 ({error}). Save it as one.") from error
    rows = [row for row in rows if any(row[1])]
    if not rows:
        raise ValueError(f"{path} is empty.")
    return rows


def _key(name: str) -> str:
    return " ".join(name.casefold().split())


def _parse(cell: str) -> float | None:
    try:
        value = float(cell)
    except ValueError:
        return None
    return value if math.isfinite(value) else None
