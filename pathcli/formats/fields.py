"""A feature's fields as a table's row, and a row as a feature. No field is lost either way."""

import json
import math
import uuid
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import shapely

from pathcli.formats.document import Feature
from pathcli.formats.geojson import class_of, shapes_of

Fields = dict[str, Any]


def making_room(names: Iterable[str], new: Collection[str]) -> list[str]:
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


def without(fields: Mapping[str, Any], names: Collection[str]) -> Fields:
    """The same values, with `names` left free."""
    return dict(zip(making_room(fields, names), fields.values(), strict=True))


def measurements_of(feature: Feature) -> Fields:
    given = feature["properties"].get("measurements")
    if isinstance(given, list):  # as QuPath wrote them before 0.4
        return {entry["name"]: entry["value"] for entry in given}
    return dict(given or {})


def other_properties(feature: Feature) -> Fields:
    """All but the measurements and the class."""
    given = feature["properties"]
    used = ("measurements", "classification", None if given.get("classification") else "class")
    return {name: value for name, value in given.items() if name not in used}


def as_rows(features: list[Feature]) -> list[Fields]:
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


def _as_row(feature: Feature) -> Fields:
    row: Fields = {"class": earlier} if (earlier := class_of(feature)) else {}
    top = {name: value for name, value in feature.items() if name not in ("type", "properties")}
    measured = {k: math.nan if v == "NaN" else v for k, v in measurements_of(feature).items()}
    for part in (top, other_properties(feature), measured):
        row.update(zip(making_room(part, row), map(as_cell, part.values()), strict=True))
    return row


def as_feature(geometry: str, row: Fields, measured: list[str]) -> Feature:
    values = {name: row.pop(name) for name in measured}
    finite = {k: v for k, v in values.items() if v != "" and math.isfinite(v)}
    feature = {"type": "Feature", "geometry": json.loads(geometry)}
    if given := row.get("Object ID") or row.get("id"):
        with suppress(ValueError):  # QuPath keeps no other kind of id
            feature["id"] = str(uuid.UUID(str(given)))
    plain = without({name: _plain(value) for name, value in row.items()}, ["measurements"])
    return feature | {"properties": plain | {"measurements": finite}}


def as_cell(value: Any) -> Any:
    """A list, in full, as text."""
    value = value.tolist() if isinstance(value, np.ndarray) else value
    return json.dumps(value, default=str) if isinstance(value, dict | list) else value


def _plain(value: Any) -> Any:
    value = as_cell(value)
    return value if isinstance(value, str | int | float) else str(value)
