"""Reading labelled or predicted nuclei as `x, y, class, tumour`, in slide pixels.

A blank class is unknown, and `a|b` is one of the two. `tumour` is 1, 0 or NaN. Where a file has
outlines, they are a column too.
"""

import csv
import io
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import shapely

from pathcli.errors import InputError
from pathcli.files import FORMULA_START
from pathcli.nuclei.geojson import find_nuclei, is_geojson, load_geojson
from pathcli.nuclei.published import BRCA_SUFFIX, read_brca, read_mat
from pathcli.nuclei.table import OUTLINE, Points

SUFFIXES = (BRCA_SUFFIX, ".csv", ".tsv", ".geojson", ".geojson.gz", ".parquet", ".mat")
HEADER_SEARCH_LINES = 20
EDGE_TOLERANCE_UM = 2.0  # published labels overshoot their images slightly
IN_PIXELS = [["x", "y"], ["centroid x px", "centroid y px"], ["centroid_x", "centroid_y"]]
IN_MICRONS = [[f"centroid {axis} {mu}m" for axis in "xy"] for mu in "\u00b5\u03bcu"]
SHAPE_COLUMNS = (OUTLINE, "geometry", "wkt")

PixelLengths = tuple[float, float]  # µm per pixel, x and y


def stem_of(path: Path) -> str | None:
    """The name of the image that a file of nuclei belongs to; None for any other file."""
    suffix = next((s for s in SUFFIXES if path.name.lower().endswith(s)), None)
    return path.name[: -len(suffix)] if suffix and not path.name.startswith(".") else None


@contextmanager
def reading(source: object) -> Iterator[None]:
    """Turns the many ways in which a label file can be wrong into one error that names it."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise InputError(f"{source} is not UTF-8 text; save it as UTF-8") from error
    except KeyError as error:
        raise InputError(f"{source} has no {error}") from error
    except (
        OSError,
        EOFError,
        ValueError,
        TypeError,
        AttributeError,
        zlib.error,
        csv.Error,
        shapely.errors.ShapelyError,
    ) as error:
        raise InputError(f"{source}: {error}") from error


def read_nuclei(
    path: Path, type_names: Sequence[str] = (), um_per_px: PixelLengths | None = None
) -> pd.DataFrame:
    """`type_names` names the numbers 1, 2, ... of a .mat file."""
    with reading(path):
        return _standardise(read_table(path, type_names), um_per_px)


def read_table(path: Path, type_names: Sequence[str] = ()) -> pd.DataFrame:
    """A file's rows, with all of its columns."""
    name = path.name.lower()
    if name.endswith(BRCA_SUFFIX):
        return read_brca(path)
    if name.endswith(".mat"):
        return read_mat(path, type_names)
    if name.endswith(".parquet"):
        return pd.read_parquet(path)
    if is_geojson(path):
        return find_nuclei(load_geojson(path)["features"])[1]
    return read_delimited(path, *IN_PIXELS, *IN_MICRONS, *([name] for name in SHAPE_COLUMNS))


def shapes_in(table: pd.DataFrame) -> pd.Series | None:
    """The table's column of shapes, as shapely, WKT or WKB, if it has one."""
    name = next((name for name in table if str(name).lower() in SHAPE_COLUMNS), None)
    if name is None or not len(table):
        return None
    values = table[name].to_numpy(object)
    if isinstance(values[0], str | bytes):
        parse = shapely.from_wkt if isinstance(values[0], str) else shapely.from_wkb
        values = parse(values, on_invalid="ignore")
    whole = shapely.is_geometry(values).all() and not shapely.is_empty(values).any()
    return pd.Series(values, table.index, name=name) if whole else None


def locate(table: pd.DataFrame, um_per_px: PixelLengths | None) -> Points:
    """Where a table's rows lie, in slide pixels."""
    names = {str(name).lower(): name for name in table}
    # QuPath can export a whole project's measurements, or all kinds of object, as one table.
    if "image" in names and len(images := table[names["image"]].unique()) > 1:
        raise ValueError(
            f"it mixes {len(images)} images, such as {images[0]}; export one at a time"
        )
    if "object type" in names and table[names["object type"]].isin(["Annotation", "Tile"]).any():
        raise ValueError("it lists annotations or tiles; export only the detections")
    for pair in (*IN_PIXELS, *IN_MICRONS):
        if set(pair) <= set(names):
            points = np.column_stack([numbers(table[names[name]]) for name in pair])
            if pair in IN_PIXELS:
                return points
            if um_per_px is None:
                raise ValueError("it is in µm, which needs the image's true pixel size; give --mpp")
            return points / um_per_px
    if (shapes := shapes_in(table)) is None:
        raise ValueError("it needs the columns x and y, or a valid geometry in every row")
    return shapely.get_coordinates(shapely.centroid(shapes.to_numpy()))


def check_inside(points: Points, size: tuple[int, int], mpp: float, source: object) -> None:
    slack = EDGE_TOLERANCE_UM / mpp
    outside = points[~((points >= -slack) & (points <= np.add(size, slack))).all(axis=1)]
    if len(outside):
        raise InputError(
            f"{source}: {len(outside)} points lie outside the {size[0]} × {size[1]} image, such as "
            f"({outside[0, 0]:g}, {outside[0, 1]:g}); give x and y in its full-resolution pixels"
        )


def read_delimited(path: Path, *choices: list[str]) -> pd.DataFrame:
    """Text cells, indexed by line number, under the first row that names one choice of columns."""
    lines = io.StringIO(path.read_text(encoding="utf-8-sig")).readlines()
    for skipped, line in enumerate(lines[:HEADER_SEARCH_LINES]):
        for delimiter in ",;\t":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            header = [cell.strip() for cell in cells]
            if any(set(required) <= set(map(str.lower, header)) for required in choices):
                return _rows_under(header, lines[skipped + 1 :], delimiter, skipped + 1)
    raise ValueError(f"no header row names the columns {' and '.join(choices[0])}")


def _rows_under(header: list[str], lines: list[str], delimiter: str, offset: int) -> pd.DataFrame:
    names = [name.lower() for name in header]
    if repeated := sorted({name for name in names if name and names.count(name) > 1}):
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
    # A column without a name is dropped only if it is empty: pandas saves its index that way.
    table.columns = [name or f"column {number}" for number, name in enumerate(header, start=1)]
    used = [bool(name) or table.iloc[:, index].any() for index, name in enumerate(header)]
    return table.rename_axis("line").loc[:, used]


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


def _standardise(table: pd.DataFrame, um_per_px: PixelLengths | None) -> pd.DataFrame:
    table = table.rename(columns=lambda name: str(name).lower()).rename(columns={"tumor": "tumour"})
    if "class" not in table:
        # Another name for the column must not turn typed nuclei into unknown ones.
        if "classification" in table:
            table = table.rename(columns={"classification": "class"})
        elif others := [c for c in table if re.search("class|type|label|name|categ", str(c))]:
            raise ValueError(f"no column is named class; if '{others[0]}' holds it, rename that")
    out = pd.DataFrame(locate(table, um_per_px), table.index, ["x", "y"])
    names = table.get("class", pd.Series("", table.index)).astype(object).fillna("").astype(str)
    out["class"] = names.str.strip().str.replace(f"^'(?={FORMULA_START})", "", regex=True)
    stated = table.get("tumour", pd.Series("", table.index)).astype(object).fillna("").astype(str)
    out["tumour"] = numbers(stated[stated != ""].str.lower().replace({"true": "1", "false": "0"}))
    if not out["tumour"].dropna().isin([0, 1]).all():
        raise ValueError("the tumour column holds something other than 1, 0 or a blank")
    if (shapes := shapes_in(table)) is not None:
        out[OUTLINE] = shapes
    out.attrs = table.attrs
    return out.reset_index(drop=True)
