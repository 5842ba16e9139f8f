"""Another tool's nuclei, kept whole so that they can be written back with new classes."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import shapely

from pathcli.formats.content import Content, in_slices
from pathcli.formats.delimited import as_typed
from pathcli.formats.document import Document, Feature, is_geojson
from pathcli.formats.fields import (
    as_cell,
    as_feature,
    as_rows,
    making_room,
    measurements_of,
    other_properties,
    without,
)
from pathcli.formats.geojson import apart, class_of, find_nuclei
from pathcli.formats.published import MOST_TYPES
from pathcli.formats.qupath import mend
from pathcli.formats.read import PixelLengths, locate, read_table, shapes_in
from pathcli.formats.source import in_chunks, reading
from pathcli.nuclei.table import EXCLUDED, Colour, Points, points_of
from pathcli.runtime.files import PathLike, stamp


class Cells(ABC):
    points: Points

    @abstractmethod
    def fields(self) -> pd.DataFrame:
        """A row for each nucleus, with all that the input holds besides `x` and `y`."""

    @abstractmethod
    def features(self) -> Iterator[tuple[Feature, bool]]:
        """Every feature, and whether it is the next nucleus."""

    def members(self) -> dict[str, Any]:
        """What a GeoJSON document holds besides its features."""
        return {}

    def text_fields(self) -> pd.DataFrame:
        """The same, for a format without types."""
        return self.fields()


@dataclass(frozen=True)
class TypedCells(Content):
    """`typed` gives a row for each of the cells, in their order."""

    members: Mapping[str, Any]
    typed: Iterable[pd.DataFrame]
    palette: Mapping[str, Colour]
    cells: Cells

    def tables(self) -> Iterator[pd.DataFrame]:
        yield _beside(pd.concat(self.typed), self.cells.fields())

    def text_tables(self) -> Iterator[pd.DataFrame]:
        return in_slices(_beside(pd.concat(self.typed), self.cells.text_fields()))

    def features(self) -> Iterator[bytes]:
        for chunk in in_chunks(self._retyped(pd.concat(self.typed))):
            yield ",\n".join(map(json.dumps, mend(chunk))).encode()

    def _retyped(self, typed: pd.DataFrame) -> Iterator[Feature]:
        reasons = iter(typed.pop(EXCLUDED))
        names = list(typed.columns[3:])
        rows = typed.iloc[:, 2:].itertuples(index=False, name=None)
        for feature, is_nucleus in self.cells.features():
            if not is_nucleus:
                yield feature
                continue
            name, *values = next(rows)
            measured = without(feature["properties"]["measurements"], names)
            new = {
                "classification": {"name": name, "color": self.palette[name]},
                "measurements": measured | dict(zip(names, values, strict=True)),
                **({"input_class": earlier} if (earlier := class_of(feature)) else {}),
                **({EXCLUDED: reason} if (reason := next(reasons)) else {}),
            }
            # QuPath would read `type` as the kind of object.
            others = without(other_properties(feature), [*new, "type", EXCLUDED])
            yield feature | {"properties": {"objectType": "detection"} | others | new}


class FeatureCells(Cells):
    """Only the points are held. The file is read again when its features are written."""

    def __init__(self, path: Path, mpp: float | None) -> None:
        self._document, self._stamp = Document(path), stamp(path)
        nuclei = find_nuclei(self._document, False, mpp)
        self._whole = nuclei.attrs["whole"]
        self.points, self._rows = points_of(nuclei), nuclei.index.to_numpy()

    def members(self) -> dict[str, Any]:
        return self._document.members

    def features(self) -> Iterator[tuple[Feature, bool]]:
        path, flags = self._document.path, np.bincount(self._rows).astype(bool).tolist()
        with reading(path):
            if stamp(path) != self._stamp:
                raise ValueError("it changed while its nuclei were being typed; run this again")
            for row, (_, feature) in enumerate(apart(self._document, self._whole)):
                is_nucleus = row < len(flags) and flags[row]
                if is_nucleus:
                    feature["properties"]["measurements"] = measurements_of(feature)
                yield feature, is_nucleus

    def fields(self) -> pd.DataFrame:
        nuclei = (feature for feature, is_nucleus in self.features() if is_nucleus)
        tables = [pd.DataFrame(as_rows(chunk)) for chunk in in_chunks(nuclei, 2048)]
        return pd.concat(tables or [pd.DataFrame()], ignore_index=True)


class TableCells(Cells):
    def __init__(self, table: pd.DataFrame, um_per_px: PixelLengths | None) -> None:
        self.points, self._shapes = locate(table, um_per_px), shapes_in(table)
        self._from_text = table.index.name == "line"
        if not self._from_text and table.index.name not in (None, *table):
            table = table.reset_index()
        names = {str(name).lower(): name for name in table.columns}
        if "class" in names:
            table = table.rename(columns={names["class"]: "class"})
        elif "classification" in names:
            table = table.assign(**{"class": table[names["classification"]]})
        places = [names[axis] for axis in "xy" if axis in names]
        self._table = table.drop(columns=places).rename(columns=str).reset_index(drop=True)

    def fields(self) -> pd.DataFrame:
        if not self._from_text:
            return self._table
        return pd.DataFrame({n: as_typed(self._table[n]) for n in self._table}, self._table.index)

    def text_fields(self) -> pd.DataFrame:
        """1.50 stays 1.50."""
        texts = self._table.apply(lambda c: c.map(as_cell) if c.dtype == object else c)
        if self._shapes is not None and not self._from_text:
            texts[self._shapes.name] = shapely.to_wkt(self._shapes.to_numpy(), -1)
        return texts

    def features(self) -> Iterator[tuple[Feature, bool]]:
        table, shapes = self.fields(), self._shapes
        if shapes is not None:
            table = table.drop(columns=shapes.name)
        geometries = shapely.points(self.points) if shapes is None else shapes.to_numpy()
        measured = [name for name in table.select_dtypes("floating") if name.lower() != "class"]
        for part in in_slices(table):
            rows = part.astype(object).where(part.notna(), "").to_dict("index").values()
            for geometry, row in zip(shapely.to_geojson(geometries[part.index]), rows, strict=True):
                yield as_feature(geometry, row, measured), True


def read_cells(cells: PathLike | pd.DataFrame, um_per_px: PixelLengths | None) -> Cells:
    if isinstance(cells, pd.DataFrame):
        with reading("the table of cells"):
            return TableCells(cells, um_per_px)
    path = Path(cells)
    with reading(path):
        if is_geojson(path):
            return FeatureCells(path, um_per_px and um_per_px[0])
        # What a mask's types stand for is not known here, so they stay numbers.
        return TableCells(read_table(path, [str(n) for n in range(1, MOST_TYPES + 1)]), um_per_px)


def _beside(typed: pd.DataFrame, fields: pd.DataFrame) -> pd.DataFrame:
    names = making_room(fields.columns, typed.columns)
    last = typed.pop(EXCLUDED)
    return pd.concat([typed, fields.set_axis(names, axis=1), last], axis=1)
