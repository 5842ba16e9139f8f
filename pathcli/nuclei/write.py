"""Streaming results to GeoJSON, CSV or Parquet. A file appears only when it is whole."""

import gzip
import json
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import shapely

from pathcli.files import csv_bytes, replacing
from pathcli.nuclei.table import OUTLINE, Colour

FORMATS = ("geojson", "geojson.gz", "csv", "parquet")
CHUNK_ROWS = 20_000
GEOJSON_START = '{"type":"FeatureCollection",'


class Kind(NamedTuple):
    """How a kind of result starts, so that it is known again."""

    key: str
    csv_start: str


NUCLEI = Kind("pathcli", "x,y,class,score,p_")
CALLS = Kind("pathcli_subtype", "input,region,")


def format_of(path: Path) -> str | None:
    return next((name for name in FORMATS if path.name.lower().endswith(f".{name}")), None)


def write_nuclei(
    path: Path,
    tables: Iterable[pd.DataFrame],
    palette: Mapping[str, Colour],
    provenance: Mapping[str, Any],
) -> None:
    """`tables` holds at least one table, which may be empty."""
    chunks, members = _regrouped(tables), {NUCLEI.key: provenance}
    if format_of(path) == "csv":
        with replacing(path) as temporary, temporary.open("wb") as file:
            file.writelines(_csv_lines(chunks, palette))
    elif format_of(path) == "parquet":
        write_table(path, map(_with_binary_outlines, chunks), members)
    else:
        write_features(path, (_features(c, palette) for c in chunks if len(c)), members)


def write_table(path: Path, chunks: Iterable[pd.DataFrame], members: Mapping[str, Any]) -> None:
    with replacing(path) as temporary, temporary.open("wb") as file:
        if format_of(path) == "parquet":
            _write_parquet(file, iter(chunks), members)
            return
        for index, chunk in enumerate(chunks):
            file.write(csv_bytes(chunk, header=not index))


def write_features(path: Path, features: Iterable[bytes], members: Mapping[str, Any]) -> None:
    """Each item is a feature, or several with commas between them."""
    with replacing(path) as temporary, temporary.open("wb") as file:
        if format_of(path) == "geojson.gz":
            with gzip.GzipFile("", "wb", 3, file, mtime=0) as packed:
                packed.writelines(_collection(features, members))
        else:
            file.writelines(_collection(features, members))


def is_result(path: Path, kind: Kind = NUCLEI) -> bool:
    """Whether pathcli wrote a file of this kind, which may then be replaced."""
    import pyarrow.parquet as pq

    starts = f'{GEOJSON_START}"{kind.key}":'.encode(), kind.csv_start.encode()
    try:
        if format_of(path) == "parquet":
            return kind.key.encode() in (pq.read_schema(path).metadata or {})
        with (gzip.open if format_of(path) == "geojson.gz" else open)(path, "rb") as file:
            return file.read(64).startswith(starts)
    except (OSError, EOFError, ValueError):
        return False


def in_slices(table: pd.DataFrame) -> Iterator[pd.DataFrame]:
    """At least one, so that an empty table keeps its header."""
    return (table.iloc[n : n + CHUNK_ROWS] for n in range(0, len(table) or 1, CHUNK_ROWS))


def _regrouped(tables: Iterable[pd.DataFrame]) -> Iterator[pd.DataFrame]:
    waiting: list[pd.DataFrame] = []
    rows = 0
    for table in chain.from_iterable(map(in_slices, tables)):
        if len(table) or not waiting:
            waiting.append(table)
            rows += len(table)
        if rows >= CHUNK_ROWS:
            yield pd.concat(waiting)
            waiting, rows = [], 0
    if waiting:
        yield pd.concat(waiting)


def _with_binary_outlines(chunk: pd.DataFrame) -> pd.DataFrame:
    if OUTLINE not in chunk:
        return chunk
    binary = shapely.to_wkb(chunk[OUTLINE].to_numpy())
    return chunk.assign(**{OUTLINE: pd.array(binary, "binary[pyarrow]")})


def _write_parquet(
    file: BinaryIO, chunks: Iterator[pd.DataFrame], members: Mapping[str, Any]
) -> None:
    import pyarrow.parquet as pq

    def column(values: pd.Series) -> Any:
        if isinstance(values.dtype, pd.CategoricalDtype):
            return pa.array(values.astype("string"), pa.string())
        try:
            return pa.array(values)
        except (pa.ArrowException, OverflowError):  # a field of mixed types
            return pa.array(values.astype("string"), pa.string())

    metadata = {name: json.dumps(value) for name, value in members.items()}
    tables = (pa.table({name: column(c[name]) for name in c}, metadata=metadata) for c in chunks)
    first = next(tables)
    with pq.ParquetWriter(file, first.schema) as writer:
        for table in chain([first], tables):
            writer.write_table(table)


def _collection(features: Iterable[bytes], members: Mapping[str, Any]) -> Iterator[bytes]:
    head = "".join(f"{json.dumps(name)}:{json.dumps(value)}," for name, value in members.items())
    yield f'{GEOJSON_START}{head}"features":['.encode()
    for index, some in enumerate(features):
        yield b",\n" if index else b"\n"
        yield some
    yield b"\n]}\n"


def _csv_lines(chunks: Iterable[pd.DataFrame], classes: Iterable[str]) -> Iterator[bytes]:
    cells = {name: csv_bytes(pd.DataFrame([name]), header=False).decode()[:-1] for name in classes}
    for index, chunk in enumerate(chunks):
        chunk = chunk.drop(columns=OUTLINE, errors="ignore")
        if not index:
            yield csv_bytes(chunk[:0])
        columns = [_named(chunk[n], cells) if n == "class" else _digits(chunk[n]) for n in chunk]
        if len(chunk):
            yield _one_text(pc.binary_join_element_wise(*columns, ","), "\n") + b"\n"


def _features(chunk: pd.DataFrame, palette: Mapping[str, Colour]) -> bytes:
    """Whole columns are turned into text and joined, so that nothing runs for each nucleus."""
    if OUTLINE in chunk:
        rings = chunk.pop(OUTLINE).to_numpy()
        starts = np.pad(shapely.get_num_coordinates(rings), (1, 0)).cumsum(dtype=np.int32)
        corners = pc.binary_join_element_wise(*map(_digits, shapely.get_coordinates(rings).T), ",")
        joined = pc.binary_join(pa.ListArray.from_arrays(starts, corners), "],[")
        geometry = ['"Polygon","coordinates":[[[', joined, "]]]"]
    else:
        geometry = ['"Point","coordinates":[', _digits(chunk["x"]), ",", _digits(chunk["y"]), "]"]
    classifications = {
        name: json.dumps({"name": name, "color": colour}, separators=(",", ":"))
        for name, colour in palette.items()
    }
    parts = ['{"type":"Feature","geometry":{"type":', *geometry]
    parts += ['},"properties":{"objectType":"detection","classification":']
    parts += [_named(chunk["class"], classifications), ',"measurements":{']
    for index, name in enumerate(chunk.columns[3:]):
        parts += [f"{',' * bool(index)}{json.dumps(name)}:", _digits(chunk[name])]
    return _one_text(pc.binary_join_element_wise(*parts, "}}}", ""), ",\n")


def _digits(values: Any) -> pa.Array:
    return pa.array(np.asarray(values)).cast(pa.string())


def _named(classes: pd.Series, texts: Mapping[str, str]) -> pa.Array:
    return pa.array(texts.values()).take(pd.Categorical(classes, list(texts)).codes)


def _one_text(lines: pa.Array, separator: str) -> bytes:
    whole = pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), separator)
    return whole[0].as_buffer().to_pybytes()
