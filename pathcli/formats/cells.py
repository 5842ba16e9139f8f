"""Another tool's nuclei, kept whole so that they can be written back with new classes."""

import json
import math
import uuid
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import shapely

from pathcli.formats.content import Content, in_slices
from pathcli.formats.delimited import is_filled
from pathcli.formats.document import Document, Feature, is_geojson
from pathcli.formats.geojson import apart, class_of, find_nuclei, in_chunks, shapes_of
from pathcli.formats.published import MOST_TYPES
from pathcli.formats.read import PixelLengths, locate, read_table, shapes_in
from pathcli.formats.source import reading
from pathcli.nuclei.table import Colour, Points, points_of
from pathcli.runtime.files import PathLike, stamp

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
        return map(_encoded, in_chunks(self._retyped(pd.concat(self.typed))))

    def _retyped(self, typed: pd.DataFrame) -> Iterator[Feature]:
        names = list(typed.columns[3:])
        rows = typed.iloc[:, 2:].itertuples(index=False, name=None)
        for feature, is_nucleus in self.cells.features():
            if not is_nucleus:
                yield feature
                continue
            name, *values = next(rows)
            old, earlier = _other_properties(feature), class_of(feature)
            measured = feature["properties"]["measurements"]
            kept = dict(zip(_making_room(measured, names), measured.values(), strict=True))
            new = {
                "classification": {"name": name, "color": self.palette[name]},
                "measurements": kept | dict(zip(names, values, strict=True)),
                **({"input_class": earlier} if earlier else {}),
            }
            # QuPath would read `type` as the kind of object.
            others = dict(zip(_making_room(old, [*new, "type"]), old.values(), strict=True))
            yield feature | {"properties": {"objectType": "detection"} | others | new}


class FeatureCells(Cells):
    """Only the points are held. The file is read again when its features are written."""

    def __init__(self, path: Path) -> None:
        self._document, self._stamp = Document(path), stamp(path)
        nuclei = find_nuclei(self._document, outlines=False)
        self.points, self._rows = points_of(nuclei), nuclei.index.to_numpy()

    def members(self) -> dict[str, Any]:
        return self._document.members

    def features(self) -> Iterator[tuple[Feature, bool]]:
        path, flags = self._document.path, np.bincount(self._rows).astype(bool).tolist()
        with reading(path):
            if stamp(path) != self._stamp:
                raise ValueError("it changed while its nuclei were being typed; run this again")
            for row, (_, feature) in enumerate(apart(self._document)):
                is_nucleus = row < len(flags) and flags[row]
                if is_nucleus:
                    properties = feature["properties"]
                    properties["measurements"] = _measurements(properties.get("measurements"))
                yield feature, is_nucleus

    def fields(self) -> pd.DataFrame:
        nuclei = (feature for feature, is_nucleus in self.features() if is_nucleus)
        tables = [pd.DataFrame(_flattened(chunk)) for chunk in in_chunks(nuclei)]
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
        return self._table.apply(_as_numbers) if self._from_text else self._table

    def text_fields(self) -> pd.DataFrame:
        """1.50 stays 1.50."""
        texts = self._table.apply(lambda c: c.map(_as_cell) if c.dtype == object else c)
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
                yield _as_feature(geometry, row, measured), True


def _as_feature(geometry: str, row: dict[str, Any], measured: list[str]) -> Feature:
    values = {name: row.pop(name) for name in measured}
    finite = {k: v for k, v in values.items() if v != "" and math.isfinite(v)}
    feature = {"type": "Feature", "geometry": json.loads(geometry)}
    if given := row.get("Object ID") or row.get("id"):
        with suppress(ValueError):  # QuPath keeps no other kind of id
            feature["id"] = str(uuid.UUID(str(given)))
    plain = {name: _plain(value) for name, value in row.items()}
    return feature | {"properties": plain | {"measurements": finite}}


def read_cells(cells: PathLike | pd.DataFrame, um_per_px: PixelLengths | None) -> Cells:
    if isinstance(cells, pd.DataFrame):
        with reading("the table of cells"):
            return TableCells(cells, um_per_px)
    path = Path(cells)
    with reading(path):
        if is_geojson(path):
            return FeatureCells(path)
        # What a mask's types stand for is not known here, so they stay numbers.
        return TableCells(read_table(path, [str(n) for n in range(1, MOST_TYPES + 1)]), um_per_px)


def _encoded(features: list[Feature]) -> bytes:
    return ",\n".join(map(json.dumps, features)).encode()


def _beside(typed: pd.DataFrame, fields: pd.DataFrame) -> pd.DataFrame:
    names = _making_room(fields.columns, typed.columns)
    return pd.concat([typed, fields.set_axis(names, axis=1)], axis=1)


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


def _flattened(features: list[Feature]) -> list[dict[str, Any]]:
    """Shapes become WKT. A broken one stays as it was, and a point is in `x` and `y` already."""
    for name in ("geometry", "nucleusGeometry"):
        holders = [feature for feature in features if name in feature]
        shapes = shapes_of([feature[name] for feature in holders])
        for feature, text in zip(holders, shapely.to_wkt(shapes, -1), strict=True):
            if text and name == "geometry" and feature[name]["type"] == "Point":
                del feature[name]
            elif text:
                feature[name] = text
    return [*map(_as_row, features)]


def _as_row(feature: Feature) -> dict[str, Any]:
    row: dict[str, Any] = {"class": earlier} if (earlier := class_of(feature)) else {}
    top = {name: value for name, value in feature.items() if name not in ("type", "properties")}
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
    if not is_filled(column) or not column.str.fullmatch(PLAIN_NUMBER).all():
        return column
    whole = column.str.fullmatch(r"-?\d*").all()
    return pd.to_numeric(column, errors="coerce").astype("Int64" if whole else float)


def _plain(value: Any) -> Any:
    value = _as_cell(value)
    return value if isinstance(value, str | int | float) else str(value)
