"""What a result file holds, in the forms that the writers ask for."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import shapely

from pathcli.nuclei.table import OUTLINE, Colour

CHUNK_ROWS = 20_000


class Content(ABC):
    """It may be worked out as it is read, so only one of its forms is read, once."""

    members: Mapping[str, Any]  # how it was made, for a format that has room for that

    @abstractmethod
    def tables(self) -> Iterator[pd.DataFrame]:
        """At least one, which may be empty."""

    def text_tables(self) -> Iterator[pd.DataFrame]:
        """For a format without types or shapes."""
        return (table.drop(columns=OUTLINE, errors="ignore") for table in self.tables())

    @abstractmethod
    def features(self) -> Iterator[bytes]:
        """Each item is a GeoJSON feature, or several with commas between them."""


@dataclass(frozen=True)
class Listing(Content):
    """A few rows and shapes, such as the calls of regions."""

    members: Mapping[str, Any]
    rows: list[dict[str, Any]]
    annotations: Iterable[dict[str, Any]]

    def tables(self) -> Iterator[pd.DataFrame]:
        yield pd.DataFrame(self.rows).convert_dtypes()

    def features(self) -> Iterator[bytes]:
        return (json.dumps(annotation).encode() for annotation in self.annotations)


@dataclass(frozen=True)
class Detections(Content):
    """Nuclei as they are found, a table for every few tiles."""

    members: Mapping[str, Any]
    nuclei: Iterable[pd.DataFrame]
    palette: Mapping[str, Colour]

    def tables(self) -> Iterator[pd.DataFrame]:
        waiting: list[pd.DataFrame] = []
        for table in self.nuclei:
            if len(table) or not waiting:
                waiting.append(table)
            if sum(map(len, waiting)) >= CHUNK_ROWS:
                yield pd.concat(waiting)
                waiting = []
        if waiting:
            yield pd.concat(waiting)

    def features(self) -> Iterator[bytes]:
        return (self._encoded(table) for table in self.tables() if len(table))

    def _encoded(self, table: pd.DataFrame) -> bytes:
        """Whole columns are turned into text and joined: json.dumps would take a tenth of a run."""
        if OUTLINE in table:
            rings = table.pop(OUTLINE).to_numpy()
            starts = np.pad(shapely.get_num_coordinates(rings), (1, 0)).cumsum(dtype=np.int32)
            corners = pc.binary_join_element_wise(
                *map(digits, shapely.get_coordinates(rings).T), ","
            )
            joined = pc.binary_join(pa.ListArray.from_arrays(starts, corners), "],[")
            geometry = ['"Polygon","coordinates":[[[', joined, "]]]"]
        else:
            geometry = ['"Point","coordinates":[', digits(table["x"]), ",", digits(table["y"]), "]"]
        classifications = pa.array(
            json.dumps({"name": name, "color": self.palette[name]}, separators=(",", ":"))
            for name in table["class"].cat.categories
        )
        parts = ['{"type":"Feature","geometry":{"type":', *geometry]
        parts += ['},"properties":{"objectType":"detection","classification":']
        parts += [classifications.take(table["class"].array.codes), ',"measurements":{']
        for index, name in enumerate(table.iloc[:, 3:].dropna(axis=1)):
            parts += [f"{',' * bool(index)}{json.dumps(name)}:", digits(table[name])]
        return join_lines(pc.binary_join_element_wise(*parts, "}}}", ""), ",\n")


def in_slices(table: pd.DataFrame) -> Iterator[pd.DataFrame]:
    """At least one, so that an empty table keeps its header."""
    return (table.iloc[n : n + CHUNK_ROWS] for n in range(0, len(table) or 1, CHUNK_ROWS))


def digits(values: Any) -> pa.Array:
    return pa.array(np.asarray(values)).cast(pa.string())


def join_lines(lines: pa.Array, separator: str) -> bytes:
    whole = pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), separator)
    return whole[0].as_buffer().to_pybytes()
