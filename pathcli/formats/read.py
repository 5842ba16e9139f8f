"""Reading labelled or predicted nuclei as `x, y, class, tumour`, in slide pixels.

A blank class is unknown, and `a|b` is one of the two. `tumour` is 1, 0 or NaN. Where a file has
outlines, they are a column too.
"""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import shapely

from pathcli.errors import InputError
from pathcli.formats.delimited import TEXT, numbers, read_delimited
from pathcli.formats.document import Document, is_geojson
from pathcli.formats.geojson import find_nuclei
from pathcli.formats.published import BRCA_SUFFIX, read_brca, read_mat
from pathcli.formats.source import check_rows, reading
from pathcli.formats.spreadsheet import unescaped
from pathcli.nuclei.table import OUTLINE, Points

SUFFIXES = (BRCA_SUFFIX, ".csv", ".tsv", ".geojson", ".geojson.gz", ".parquet", ".mat")
EDGE_TOLERANCE_UM = 2.0  # published labels overshoot their images slightly
IN_PIXELS = [["x", "y"], ["centroid x px", "centroid y px"], ["centroid_x", "centroid_y"]]
MICRO = ("\u00b5", "\u03bc", "u", "â\u00b5", "¬\u00b5")  # the last two after a trip through Excel
IN_MICRONS = [[f"centroid {axis} {mu}m" for axis in "xy"] for mu in MICRO]
TOTALS = {"total", "totals", "grand total", "sum"}
SHAPE_COLUMNS = (OUTLINE, "geometry", "wkt")

PixelLengths = tuple[float, float]  # µm per pixel, x and y


def stem_of(path: Path) -> str | None:
    """The name of the image that a file of nuclei belongs to; None for any other file."""
    suffix = next((s for s in SUFFIXES if path.name.lower().endswith(s)), None)
    return path.name[: -len(suffix)] if suffix and not path.name.startswith(".") else None


def read_nuclei(
    path: Path,
    type_names: Sequence[str] = (),
    um_per_px: PixelLengths | None = None,
    outlines: bool = True,
) -> pd.DataFrame:
    """`type_names` names the numbers 1, 2, ... of a .mat file."""
    with reading(path):
        if is_geojson(path):
            table = find_nuclei(Document(path), outlines, um_per_px and um_per_px[0])
        else:
            table = read_table(path, type_names)
        return _standardise(table, um_per_px, outlines)


def read_table(path: Path, type_names: Sequence[str] = ()) -> pd.DataFrame:
    """The rows of any file but GeoJSON, with all of its columns."""
    name = path.name.lower()
    if name.endswith(BRCA_SUFFIX):
        return read_brca(path)
    if name.endswith(".mat"):
        return read_mat(path, type_names)
    if name.endswith(".parquet"):
        import pyarrow.parquet as pq

        with path.open("rb") as file:
            check_rows(pq.read_metadata(file).num_rows)
            return pd.read_parquet(file)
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
    if table.index.name == "line" and TOTALS & (_words(table[-1:]) - _words(table[:1])):
        raise ValueError(f"line {table.index[-1]} is a total, not a nucleus; delete it")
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


def _words(rows: pd.DataFrame) -> set[str]:
    return {str(cell).lower() for cell in rows.to_numpy().flat}


def check_inside(points: Points, size: tuple[int, int], mpp: float, source: object) -> None:
    slack = EDGE_TOLERANCE_UM / mpp
    outside = points[~((points >= -slack) & (points <= np.add(size, slack))).all(axis=1)]
    if len(outside):
        raise InputError(
            f"{source}: {len(outside)} points lie outside the {size[0]} × {size[1]} image, such as "
            f"({outside[0, 0]:g}, {outside[0, 1]:g}); give x and y in its full-resolution pixels"
        )


def _standardise(
    table: pd.DataFrame, um_per_px: PixelLengths | None, outlines: bool
) -> pd.DataFrame:
    table = table.rename(columns=lambda name: str(name).lower()).rename(columns={"tumor": "tumour"})
    if "class" not in table:
        # Another name for the column must not turn typed nuclei into unknown ones.
        if "classification" in table:
            table = table.rename(columns={"classification": "class"})
        elif others := [c for c in table if re.search("class|type|label|name|categ", str(c))]:
            raise ValueError(f"no column is named class; if '{others[0]}' holds it, rename that")
    out = pd.DataFrame(locate(table, um_per_px), table.index, ["x", "y"])
    names, stated = (
        table.get(name, pd.Series("", table.index)).astype(TEXT).fillna("")
        for name in ("class", "tumour")
    )
    codes, labels = pd.factorize(names)
    plain = [unescaped(label.strip()) for label in labels]
    out["class"] = np.array(plain, object)[codes]
    out["tumour"] = numbers(stated[stated != ""].str.lower().replace({"true": "1", "false": "0"}))
    if not out["tumour"].dropna().isin([0, 1]).all():
        raise ValueError("the tumour column holds something other than 1, 0 or a blank")
    if outlines and (shapes := shapes_in(table)) is not None:
        out[OUTLINE] = shapes
    out.attrs = table.attrs
    return out.reset_index(drop=True)
