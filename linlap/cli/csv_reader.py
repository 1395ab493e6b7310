"""Columns of numbers from a CSV table, as spreadsheets save them."""

import csv
import io
import math
import re
import statistics
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import clevercsv
import torch
from torch import Tensor

Row = tuple[int, list[str]]  # the line's number in the file, and its cells
# What spreadsheets, in English and some other languages, call a row that sums up the others.
_SUMMARY = re.compile(
    r"(grand |sub-? ?)?totals?\b.*|(.* total|(sum|mean|average|avg)s?|summe|gesamt(ergebnis)?"
    r"|mittel(wert)?|somme|moyenne|suma|promedio|totale|totaal)\W*",
    re.IGNORECASE,
)
_ROUNDING = 0.005  # how far, as a share, a total in three digits may be from the sum
_SAMPLE = 100  # lines from which the separator is found
_SPLIT_NUMBER = (
    "If a comma has split a number or a text, remove it or quote the cell. For numbers such as "
    "1,5 give --decimal-comma."
)


@dataclass(frozen=True)
class Table:
    path: Path
    names: list[str]
    rows: list[Row]
    decimal_comma: bool
    labelled: set[int]  # the rows that call themselves totals or means

    def find(self, name: str) -> int:
        """Return the place of the column with this name, in any letter case."""
        places = [place for place, own in enumerate(self.names) if own == name]
        places = places or [p for p, own in enumerate(self.names) if _key(own) == _key(name)]
        if len(places) != 1:
            problem = "several columns" if places else "no column"
            joined = self.decimal_comma and len(self.names) == 1
            raise ValueError(
                f"{self.path} has {problem} named {name!r}. Its columns are {self.names}."
                + " If commas separate its columns, leave out --decimal-comma." * joined
            )
        return places[0]

    def is_empty(self, name: str) -> bool:
        place = self.find(name)
        return not any(cells[place] for _, cells in self.rows)

    def without_totals(self) -> "Table":
        """Leave out the rows that are labelled as totals or means, if their numbers agree."""
        labelled = [row for row in self.rows if row[0] in self.labelled]
        if not labelled or 2 * len(labelled) >= len(self.rows):  # such words are this table's data
            return self
        others = (cells for line, cells in self.rows if line not in self.labelled)
        columns = [
            [value for value in map(self._value, column) if value is not None]
            for column in zip(*others, strict=True)
        ]
        totals = [line for line, cells in labelled if self._sums_up(cells, columns)]
        doubtful = [line for line, _ in labelled if line not in totals]
        for lines, outcome in [
            (totals, "totals or means of the other rows, and left out"),
            (doubtful, "labelled as totals, but kept, as the sums differ. Remove what is not data"),
        ]:
            if lines:
                listed = ", ".join(map(str, lines[:10]))
                warnings.warn(f"{self.path}, row {listed}: {outcome}.", stacklevel=2)
        return replace(self, rows=[row for row in self.rows if row[0] not in totals])

    def _sums_up(self, cells: list[str], columns: list[list[float]]) -> bool:
        """Return whether each number in these cells is its column's sum or mean."""
        agree = [
            any(math.isclose(value, sum(column) / n, rel_tol=_ROUNDING) for n in (1, len(column)))
            for value, column in zip(map(self._value, cells), columns, strict=True)
            if value and column
        ]
        return bool(agree) and all(agree)

    def numbers(self, names: Sequence[str]) -> Tensor:
        """Return these columns, (rows, names)."""
        places = [self.find(name) for name in names]
        values = [[self._number(row, place) for place in places] for row in self.rows]
        return torch.tensor(values, dtype=torch.float64)

    def _with_points(self, cell: str) -> str:
        return cell.translate(str.maketrans(",.", ".,")) if self.decimal_comma else cell

    def _value(self, cell: str) -> float | None:
        return _parse(self._with_points(cell))

    def _number(self, row: Row, place: int) -> float:
        cell = row[1][place]
        if (value := self._value(cell)) is not None:
            return value
        where = f"{self.path}, row {row[0]}, column {self.names[place]!r}"
        if not cell:
            raise ValueError(f"{where} is empty. Fill it in, or remove the row.")
        remedy = "Correct it, or leave the column out of the fit with --ignore."
        if _parse(self._with_points(cell).replace(",", "")) is not None:
            switch = "leave out" if self.decimal_comma else "give"
            remedy = f"Remove thousands separators, or {switch} --decimal-comma."
        raise ValueError(f"{where}: {cell!r} is not a finite number. {remedy}")


def read_table(path: Path, expected: Sequence[str], header: bool, decimal_comma: bool) -> Table:
    """Read a table, skipping empty rows and columns, and anything above its header."""
    rows = _read_rows(path, expected, decimal_comma)
    lengths = {line: len(cells) for line, cells in rows}
    labelled = {line for line, cells in rows if any(map(_SUMMARY.fullmatch, cells))}
    start = (
        _find_header([cells for _, cells in _filled_columns(rows)[1]], expected) if header else 0
    )
    used, rows = _filled_columns(rows[start:])  # a title may be wider than the table
    if not header:
        shortest = min(lengths, key=lengths.__getitem__)
        _refuse_longer(path, lengths, lengths[shortest], f"row {shortest} has")
        return Table(path, [str(place + 1) for place in used], rows, decimal_comma, labelled)

    line, names = rows[0]
    numbered = names == ["", *map(str, range(len(names) - 1))]  # as pandas heads an array
    if all(map(_is_number, filter(None, names))) and not numbered:
        raise ValueError(
            f"{path}, row {line} should name the columns, but holds numbers. Add a row of names, "
            "or give --no-header to call the columns 1, 2, ..."
        )
    # pandas and R write their row labels first, with no name. pandas reads that as "Unnamed: 0".
    while len(names) > 1 and re.fullmatch(r"(Unnamed: 0(\.\d+)?)?", names[0]):
        if names[0] and names[0] in expected:
            break
        warnings.warn(f"{path}: column {used[0] + 1} has no name, and is left out.", stacklevel=2)
        rows, names, used = [(number, cells[1:]) for number, cells in rows], names[1:], used[1:]
    if "" in names:
        place = names.index("")
        first = next(number for number, cells in rows if cells[place])
        raise ValueError(
            f"{path}: column {used[place] + 1} has a value in row {first}, but no name in the "
            f"header, row {line}. Name it, or remove it. {_SPLIT_NUMBER}"
        )
    if len(rows) == 1:
        raise ValueError(f"{path} has no rows after its header.")
    body = {number: lengths[number] for number, _ in rows[1:]}
    _check_lengths(path, body, header=lengths[line], named=used[-1] + 1)
    return Table(path, names, rows[1:], decimal_comma, labelled)


def _filled_columns(rows: list[Row]) -> tuple[list[int], list[Row]]:
    """Return the places of the columns that hold anything, and the rows with only those."""
    used = sorted({place for _, cells in rows for place, cell in enumerate(cells) if cell})
    return used, [(line, [(cells[place:] or [""])[0] for place in used]) for line, cells in rows]


def _check_lengths(path: Path, lengths: dict[int, int], header: int, named: int) -> None:
    """Refuse a row whose cells have shifted. Separators that end every row shift nothing."""
    usual = max(statistics.multimode(lengths.values()))
    if usual <= header:
        _refuse_longer(path, lengths, max(usual, named), "the table has")
    elif len(lengths) == 1 or len(set(lengths.values())) > 1:
        _refuse_longer(path, lengths, header, "the header has")
    else:
        warnings.warn(
            f"{path}: every row ends with a separator that the header lacks, which is ignored. "
            + _SPLIT_NUMBER,
            stacklevel=3,
        )


def _refuse_longer(path: Path, lengths: dict[int, int], allowed: int, standard: str) -> None:
    for line, length in lengths.items():
        if length > allowed:
            raise ValueError(
                f"{path}, row {line} has {length} cells, where {standard} {allowed}. Give every "
                f"row the same number. {_SPLIT_NUMBER}"
            )


def _find_header(rows: list[list[str]], expected: Sequence[str]) -> int:
    """Return the row with an expected name, or else the fullest one above the numbers."""
    wanted = {_key(name) for name in expected}
    first = next((i for i, cells in enumerate(rows) if sum(map(_is_number, cells)) > 1), len(rows))
    ranks = [
        (
            any(_key(cell) in wanted for cell in cells),
            place < first and any(cells[1:]),
            sum(map(bool, cells[1:])),
        )
        for place, cells in enumerate(rows[: first + 1])
    ]
    return ranks.index(max(ranks))


def _find_separator(text: str, expected: Sequence[str], decimal_comma: bool) -> str:
    sample = "\n".join(text.strip("\n").split("\n", _SAMPLE)[:_SAMPLE]).replace("\0", "")
    candidates = ";\t|" if decimal_comma else ",;\t|"
    dialect = clevercsv.Detector().detect(sample, delimiters=list(candidates))
    found = (dialect and dialect.delimiter) or candidates[0]
    if not decimal_comma:
        return found

    # CleverCSV cannot know that 1,5 is one number. Commas separate only if that reads better.
    def recognised(separator: str) -> tuple[int, int, int]:
        rows = csv.reader(io.StringIO(sample), delimiter=separator, skipinitialspace=True)
        cells = [cell for row in rows for cell in row]
        numbers = list(filter(_is_number, cells))
        names = set(map(_key, expected)) & {_key(c) for c in cells if not _is_number(c)}
        return len(names), sum("," in number for number in numbers), len(numbers)

    return max([found, ","], key=recognised)


def _read_rows(path: Path, expected: Sequence[str], decimal_comma: bool) -> list[Row]:
    try:
        text = path.expanduser().read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not a CSV file in UTF-8 ({error}). Save it as one.") from error
    rows, line = [], 1
    try:
        separator = _find_separator(text, expected, decimal_comma)
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        for cells in reader:
            # A quote that is never closed makes one cell of the rows after it.
            for cell in cells if reader.line_num > line else []:
                pieces = cell.replace("\n", separator).split(separator)
                if "\n" in cell and len(pieces) > len(cells) and any(map(_is_number, pieces)):
                    raise csv.Error(f"it runs on to row {reader.line_num}")
            rows.append((line, [cell.strip() for cell in cells]))
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"{path}, row {line} has a quote that is not closed ({error}). Close or remove it."
        ) from error
    rows = [row for row in rows if any(row[1])]
    if not rows:
        raise ValueError(f"{path} is empty.")
    return rows


def _is_number(cell: str) -> bool:
    return _parse(cell.replace(",", ".")) is not None


def _key(name: str) -> str:
    return " ".join(name.casefold().split())


def _parse(cell: str) -> float | None:
    try:
        value = float(cell.replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return None
    return value if math.isfinite(value) else None
