"""Another tool's nuclei, kept whole so that they can be written back with new classes."""

import json
import math
import uuid
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import shapely

from pathcli.files import PathLike
from pathcli.nuclei.geojson import (
    Feature,
    class_of,
    find_nuclei,
    is_geojson,
    load_geojson,
    shape_of,
)
from pathcli.nuclei.read import PixelLengths, locate, read_table, reading, shapes_in
from pathcli.nuclei.table import Colour, Points, points_of
from pathcli.nuclei.write import NUCLEI, format_of, write_features, write_table

PLAIN_NUMBER = r"-?(0|[1-9]\d{0,14})(\.\d+)?([eE][-+]?\d{1,2})?|NaN|"  # 007 is a name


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

    def beside(self, typed: pd.DataFrame) -> pd.DataFrame:
        fields = self.fields()
        names = _making_room(fields.columns, typed.columns)
        return pd.concat([typed, fields.set_axis(names, axis=1)], axis=1)

    def write(
        self,
        path: Path,
        tables: Iterable[pd.DataFrame],
        palette: Mapping[str, Colour],
        provenance: Mapping[str, Any],
    ) -> None:
        typed, members = pd.concat(tables), {NUCLEI.key: provenance}
        if format_of(path) in ("csv", "parquet"):
            write_table(path, [self._tabulated(typed, format_of(path) == "csv")], members)
        else:
            members |= {
                name: value for name, value in self.members().items() if name not in members
            }
            write_features(path, map(json.dumps, self._retyped(typed, palette)), members)

    def _tabulated(self, typed: pd.DataFrame, as_text: bool) -> pd.DataFrame:
        return self.beside(typed)

    def _retyped(self, typed: pd.DataFrame, palette: Mapping[str, Colour]) -> Iterator[Feature]:
        names = list(typed.columns[3:])
        rows = zip(typed["class"], typed[names].to_numpy().tolist(), strict=True)
        for feature, is_nucleus in self.features():
            if not is_nucleus:
                yield feature
                continue
            name, values = next(rows)
            old, earlier = _other_properties(feature), class_of(feature)
            measured = feature["properties"]["measurements"]
            kept = dict(zip(_making_room(measured, names), measured.values(), strict=True))
            new = {
                "classification": {"name": name, "color": palette[name]},
                "measurements": kept | dict(zip(names, values, strict=True)),
                **({"input_class": earlier} if earlier else {}),
            }
            # QuPath would read `type` as the kind of object.
            others = dict(zip(_making_room(old, [*new, "type"]), old.values(), strict=True))
            yield feature | {"properties": {"objectType": "detection"} | others | new}


class FeatureCells(Cells):
    def __init__(self, path: Path) -> None:
        self._document = load_geojson(path)
        self._features, self._nuclei = find_nuclei(self._document.pop("features"))
        self.points = points_of(self._nuclei)
        for row in self._nuclei.index:
            properties = self._features[row]["properties"]
            properties["measurements"] = _measurements(properties.get("measurements"))

    def members(self) -> dict[str, Any]:
        return {name: value for name, value in self._document.items() if name != "type"}

    def features(self) -> Iterator[tuple[Feature, bool]]:
        nuclei = set(self._nuclei.index)
        return ((feature, row in nuclei) for row, feature in enumerate(self._features))

    def fields(self) -> pd.DataFrame:
        return pd.DataFrame([_flatten(self._features[row]) for row in self._nuclei.index])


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
        return self._table.apply(_as_numbers) if self._from_text else self._table

    def _tabulated(self, typed: pd.DataFrame, as_text: bool) -> pd.DataFrame:
        table = self.beside(typed)
        if as_text:  # 1.50 stays 1.50
            texts = self._table.apply(lambda c: c.map(_as_cell) if c.dtype == object else c)
            if self._shapes is not None and not self._from_text:
                texts[self._shapes.name] = shapely.to_wkt(self._shapes.to_numpy(), -1)
            table[table.columns[typed.shape[1] :]] = texts
        return table

    def features(self) -> Iterator[tuple[Feature, bool]]:
        table, shapes = self.fields(), self._shapes
        if shapes is not None:
            table = table.drop(columns=shapes.name)
        geometries = shapely.points(self.points) if shapes is None else shapes
        measured = [name for name in table.select_dtypes("floating") if name.lower() != "class"]
        rows = table.astype(object).where(table.notna(), "").to_dict("index").values()
        for geometry, row in zip(shapely.to_geojson(geometries), rows, strict=True):
            values = {name: row.pop(name) for name in measured}
            finite = {k: v for k, v in values.items() if v != "" and math.isfinite(v)}
            feature = {"type": "Feature", "geometry": json.loads(geometry)}
            with suppress(ValueError):  # QuPath keeps no other kind of id
                feature["id"] = str(uuid.UUID(str(row.get("Object ID") or row.get("id"))))
            plain = {name: _plain(value) for name, value in row.items()}
            yield feature | {"properties": plain | {"measurements": finite}}, True


def read_cells(cells: PathLike | pd.DataFrame, um_per_px: PixelLengths | None) -> Cells:
    if isinstance(cells, pd.DataFrame):
        with reading("the table of cells"):
            return TableCells(cells, um_per_px)
    path = Path(cells)
    with reading(path):
        if is_geojson(path):
            return FeatureCells(path)
        # What a mask's types stand for is not known here, so they stay numbers.
        return TableCells(read_table(path, [str(n) for n in range(1, 256)]), um_per_px)


def _making_room(names: Iterable[str], new: Collection[str]) -> list[str]:
    """An input's field whose name is needed gets `input_` before it, as often as it takes."""
    names, renamed = list(names), []
    if set(names).isdisjoint(new):
        return names
    taken = {*names, *new}
    wanted = {*new, *(["input_class"] if "class" in names and "class" in new else [])}
    for name in names:
        if name == "class" and name in wanted and "input_class" not in new:
            name = "input_class"
        elif name in wanted:
            while name in taken or name in wanted:
                name = f"input_{name}"
            taken.add(name)
        renamed.append(name)
    return renamed


def _measurements(given: Any) -> dict[str, Any]:
    """QuPath before 0.4 wrote a list."""
    if isinstance(given, list):
        return {entry["name"]: entry["value"] for entry in given}
    return dict(given or {})


def _other_properties(feature: Feature) -> dict[str, Any]:
    """All but the measurements and the class."""
    properties = feature["properties"]
    used = (
        "measurements",
        "classification",
        *([] if properties.get("classification") else ["class"]),
    )
    return {name: value for name, value in properties.items() if name not in used}


def _flatten(feature: Feature) -> dict[str, Any]:
    row: dict[str, Any] = {"class": earlier} if (earlier := class_of(feature)) else {}
    top = {name: value for name, value in feature.items() if name not in ("type", "properties")}
    for name in ("geometry", "nucleusGeometry"):
        with suppress(ValueError):  # a broken one stays as it was
            top[name] = shape_of(top.get(name), 0).wkt
    if top["geometry"] and feature["geometry"].get("type") == "Point":
        del top["geometry"]
    measured = feature["properties"]["measurements"]
    measured = {name: math.nan if value == "NaN" else value for name, value in measured.items()}
    for part in (top, _other_properties(feature), measured):
        row.update(zip(_making_room(part, row), map(_as_cell, part.values()), strict=True))
    return row


def _as_cell(value: Any) -> Any:
    """A list, in full, as text."""
    value = value.tolist() if isinstance(value, np.ndarray) else value
    return json.dumps(value, default=str) if isinstance(value, dict | list) else value


def _as_numbers(column: pd.Series) -> pd.Series:
    if not column.any() or not column.str.fullmatch(PLAIN_NUMBER).all():
        return column
    whole = column.str.fullmatch(r"-?\d*").all()
    return pd.to_numeric(column, errors="coerce").astype("Int64" if whole else float)


def _plain(value: Any) -> Any:
    value = _as_cell(value)
    return value if isinstance(value, str | int | float) else str(value)
