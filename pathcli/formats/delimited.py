"""CSV and TSV, as spreadsheets and people save them.

`csv` parts the cells. The readers of pandas and pyarrow refuse rows of uneven length, and let a
stray quote swallow rows in silence.
"""

import csv
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd

from pathcli.formats.source import check_rows

HEADER_SEARCH_LINES = 20
CHUNK_CELLS = 500_000
TEXT = "string[pyarrow]"  # a tenth of the memory of Python's strings
PLAIN_NUMBER = r"-?(0|[1-9]\d{0,14})(\.\d+)?([eE][-+]?\d{1,2})?|NaN|"  # 007 is a name
DECIMAL_COMMA = r"-?(0|[1-9]\d{0,14})(,\d+)?|"


def read_delimited(path: Path, *choices: list[str]) -> pd.DataFrame:
    """Text cells, indexed by line number, under the first row that names one choice of columns."""
    with path.open(encoding="utf-8-sig") as file:
        lines = (line.replace("\N{NO-BREAK SPACE}", " ") for line in file)
        for number, line in enumerate(islice(lines, HEADER_SEARCH_LINES), start=1):
            for delimiter in ",;\t":
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
                header = [cell.strip() for cell in cells]
                if any(set(required) <= set(map(str.lower, header)) for required in choices):
                    table = _table(header, _chunks(lines, delimiter, len(header), number))
                    # Where semicolons part the cells, it is a point that parts thousands.
                    table.attrs["grouping"] = ",." if delimiter == ";" else ","
                    return table
    raise ValueError(f"no header row names the columns {' and '.join(choices[0])}")


def _chunks(
    lines: Iterable[str], delimiter: str, width: int, offset: int
) -> Iterator[pd.DataFrame]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    cells: list[str] = []
    places: list[int] = []

    def chunk() -> pd.DataFrame:
        columns = {n: pd.Series(cells[n::width], dtype=TEXT).str.strip() for n in range(width)}
        table = pd.DataFrame(columns).set_axis(offset + np.array(places, int))
        return table[(table != "").to_numpy(bool).any(axis=1)]

    try:
        for row in reader:
            if len(row) != width:
                if any(map(str.strip, row[width:])):
                    raise ValueError(
                        f"line {offset + reader.line_num} has more cells than the header"
                    )
                row = (row + [""] * width)[:width]
            cells += row
            places.append(reader.line_num)
            if len(cells) >= CHUNK_CELLS:
                check_rows(reader.line_num)
                yield chunk()
                cells, places = [], []
    except csv.Error as error:
        raise ValueError(f"line {offset + reader.line_num}: {error}; check its quotes") from error
    yield chunk()


def _table(header: list[str], chunks: Iterable[pd.DataFrame]) -> pd.DataFrame:
    names = [name.lower() for name in header]
    if repeated := sorted({name for name in names if name and names.count(name) > 1}):
        raise ValueError(f"the header names {' and '.join(repeated)} twice")
    table = pd.concat(chunks)
    # A column without a name is dropped only if it is empty: pandas saves its index that way.
    used = [bool(name) or is_filled(table[index]) for index, name in enumerate(header)]
    table.columns = [name or f"column {number}" for number, name in enumerate(header, start=1)]
    return table.rename_axis("line").loc[:, used]


def matches(column: pd.Series, pattern: str) -> bool:
    """Whether every cell does. Before 2.3.3, pandas reads `a|b` as `^a|b$` unless it is grouped."""
    return bool(column.str.fullmatch(f"(?:{pattern})").all())


def is_filled(column: pd.Series) -> bool:
    return bool((column != "").any())


def as_typed(column: pd.Series) -> pd.Series:
    """Numbers if all of its cells are plainly so, and otherwise the text."""
    if not is_filled(column):
        return column
    if matches(column, PLAIN_NUMBER):
        whole = matches(column, r"-?\d*")
        return pd.to_numeric(column, errors="coerce").astype("Int64" if whole else float)
    if "." in column.attrs.get("grouping", "") and matches(column, DECIMAL_COMMA):
        with suppress(ValueError):
            return numbers(column[column != ""]).reindex(column.index)
    return column


def numbers(column: pd.Series) -> pd.Series:
    """Finite numbers, written with a decimal point or a decimal comma."""
    values = column
    if not pd.api.types.is_numeric_dtype(column):
        text = column.astype(TEXT).fillna("")
        for mark in column.attrs.get("grouping", ","):
            marked = text[text.str.contains(mark, regex=False)]
            if len(marked) and matches(marked, rf"[1-9]\d{{0,2}}[{mark}]\d{{3}}"):
                raise ValueError(
                    f"line {marked.index[0]}: the '{mark}' in '{marked.iloc[0]}' could mark "
                    "decimals or thousands; save it comma-separated, with no thousands separators"
                )
        if all(text.str.contains(mark, regex=False).any() for mark in ",."):
            raise ValueError(f"column {column.name} mixes commas and points in its numbers")
        values = pd.to_numeric(text.str.replace(",", "."), errors="coerce")
    values = values.astype(float)
    if len(bad := column[~np.isfinite(values)]):
        place = f"{column.index.name or 'nucleus'} {bad.index[0]}"
        raise ValueError(f"{place}: {column.name} is '{bad.iloc[0]}', which is not a number")
    return values
