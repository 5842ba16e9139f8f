"""CSV in UTF-8, which a spreadsheet can open safely."""

from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from pathcli.formats.content import Content, digits, join_lines
from pathcli.formats.spreadsheet import csv_bytes


def write(path: Path, content: Content) -> None:
    with path.open("wb") as file:
        for index, table in enumerate(content.text_tables()):
            file.write(b"" if index else csv_bytes(table[:0]))
            file.write(_lines(table))


def _lines(table: pd.DataFrame) -> bytes:
    """Plain nuclei are joined by whole columns: pandas is slow, and pyarrow quotes all text."""
    plain = table.select_dtypes(["float64", "category"]).dropna()
    if table.empty or plain.shape != table.shape:
        return csv_bytes(table, header=False)
    columns = (_text(table[name]) for name in table)
    return join_lines(pc.binary_join_element_wise(*columns, ","), "\n") + b"\n"


def _text(column: pd.Series) -> pa.Array:
    if column.dtype != "category":
        return digits(column)
    cells = [csv_bytes(pd.DataFrame([name]), header=False)[:-1] for name in column.cat.categories]
    return pa.array(cells, pa.string()).take(column.array.codes)
