"""Reading labelled or predicted nuclei as `x, y, class, tumour`, in slide pixels.

A blank class is unknown, and `a|b` is one of the two. `tumour` is 1, 0 or NaN.
"""

import csv
import io
import re
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from pathcli.errors import InputError
from pathcli.files import FORMULA_START
from pathcli.nuclei.geojson import read_geojson
from pathcli.nuclei.published import BRCA_SUFFIX, read_brca, read_mat

SUFFIXES = (BRCA_SUFFIX, ".csv", ".tsv", ".geojson", ".geojson.gz", ".parquet", ".mat")
HEADER_SEARCH_LINES = 20


def stem_of(path: Path) -> str | None:
    """The name of the image that a file of nuclei belongs to; None for any other file."""
    suffix = next((s for s in SUFFIXES if path.name.lower().endswith(s)), None)
    return path.name[: -len(suffix)] if suffix and not path.name.startswith(".") else None


def read_nuclei(path: Path, type_names: Sequence[str] = ()) -> pd.DataFrame:
    """`type_names` names the numbers 1, 2, ... of a .mat file."""
    name = path.name.lower()
    try:
        if name.endswith(BRCA_SUFFIX):
            table = read_brca(path)
        elif name.endswith(".mat"):
            table = read_mat(path, type_names)
        elif name.endswith(".parquet"):
            table = pd.read_parquet(path)
        elif name.endswith((".geojson", ".geojson.gz")):
            table = read_geojson(path)
        else:
            table = read_delimited(path, ["x", "y"])
        return _standardise(table)
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    except KeyError as error:
        raise InputError(f"{path} has no {error}") from error
    except (
        OSError,
        EOFError,
        ValueError,
        TypeError,
        AttributeError,
        zlib.error,
        csv.Error,
    ) as error:
        raise InputError(f"{path}: {error}") from error


def read_delimited(path: Path, required: list[str]) -> pd.DataFrame:
    """Text cells under the first row that names the required columns, indexed by line number."""
    lines = io.StringIO(path.read_text(encoding="utf-8-sig")).readlines()
    for skipped, line in enumerate(lines[:HEADER_SEARCH_LINES]):
        for delimiter in ",;\t":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            header = [cell.strip().lower() for cell in cells]
            if set(required) <= set(header):
                return _rows_under(header, lines[skipped + 1 :], delimiter, skipped + 1)
    raise ValueError(f"no header row names the columns {' and '.join(required)}")


def _rows_under(header: list[str], lines: list[str], delimiter: str, offset: int) -> pd.DataFrame:
    if repeated := sorted({name for name in header if name and header.count(name) > 1}):
        raise ValueError(f"the header names {' and '.join(repeated)} twice")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    rows = {}
    for row in reader:
        cells = [cell.strip() for cell in row]
        if any(cells[len(header) :]):
            raise ValueError(f"line {offset + reader.line_num} has more cells than the header")
        if any(cells):
            rows[offset + reader.line_num] = (cells + [""] * len(header))[: len(header)]
    table = pd.DataFrame(rows.values(), list(rows), header, dtype=object)
    return table.rename_axis("line").loc[:, [bool(name) for name in header]]


def numbers(column: pd.Series) -> pd.Series:
    """Finite numbers, written with a decimal point or a decimal comma."""
    values = column
    if not pd.api.types.is_numeric_dtype(column):
        text = column.astype(str)
        commas = text[text.str.contains(",")]
        if len(commas) and commas.str.fullmatch(r"[1-9]\d{0,2},\d{3}").all():
            raise ValueError(
                f"line {commas.index[0]}: the comma in '{commas.iloc[0]}' could mark decimals or "
                "thousands; write it with a decimal point and no separators"
            )
        if len(commas) and text.str.contains(".", regex=False).any():
            raise ValueError(f"column {column.name} mixes commas and points in its numbers")
        values = pd.to_numeric(text.str.replace(",", "."), errors="coerce")
    bad = column[~np.isfinite(values.astype(float))]
    if len(bad):
        place = f"{column.index.name or 'nucleus'} {bad.index[0]}"
        raise ValueError(f"{place}: {column.name} is '{bad.iloc[0]}', which is not a number")
    return values.astype(float)


def _standardise(table: pd.DataFrame) -> pd.DataFrame:
    table = table.rename(columns={"tumor": "tumour"})
    if "class" not in table:
        # Another name for the column must not turn typed nuclei into unknown ones.
        if "classification" in table:
            table = table.rename(columns={"classification": "class"})
        elif others := [c for c in table if re.search("class|type|label|name|categ", str(c))]:
            raise ValueError(f"no column is named class; if '{others[0]}' holds it, rename that")
    out = pd.DataFrame({"x": numbers(table["x"]), "y": numbers(table["y"])})
    names = table.get("class", pd.Series("", table.index)).astype(object).fillna("").astype(str)
    out["class"] = names.str.strip().str.replace(f"^'(?={FORMULA_START})", "", regex=True)
    stated = table.get("tumour", pd.Series("", table.index)).astype(object).fillna("").astype(str)
    out["tumour"] = numbers(stated[stated != ""].str.lower().replace({"true": "1", "false": "0"}))
    if not out["tumour"].dropna().isin([0, 1]).all():
        raise ValueError("the tumour column holds something other than 1, 0 or a blank")
    out.attrs = table.attrs
    return out.reset_index(drop=True)
