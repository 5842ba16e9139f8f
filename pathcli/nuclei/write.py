"""Streaming results to GeoJSON, CSV or Parquet. A file appears only when it is whole."""

import gzip
import json
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import pandas as pd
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
    chunks, members = _in_chunks(tables), {NUCLEI.key: provenance}
    if format_of(path) == "csv":
        write_table(path, (c.drop(columns=OUTLINE, errors="ignore") for c in chunks), members)
    elif format_of(path) == "parquet":
        write_table(path, map(_with_binary_outlines, chunks), members)
    else:
        features = chain.from_iterable(_features(chunk, palette) for chunk in chunks)
        write_features(path, features, members)


def write_table(path: Path, chunks: Iterable[pd.DataFrame], members: Mapping[str, Any]) -> None:
    with replacing(path) as temporary, temporary.open("wb") as file:
        if format_of(path) == "parquet":
            _write_parquet(file, iter(chunks), members)
            return
        for index, chunk in enumerate(chunks):
            file.write(csv_bytes(chunk, header=not index))


def write_features(path: Path, features: Iterable[str], members: Mapping[str, Any]) -> None:
    """A feature a line."""
    with replacing(path) as temporary, temporary.open("wb") as file:
        if format_of(path) == "geojson.gz":
            with gzip.GzipFile("", "wb", 3, file, mtime=0) as packed:
                packed.writelines(_collection(iter(features), members))
        else:
            file.writelines(_collection(iter(features), members))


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


def _in_chunks(tables: Iterable[pd.DataFrame]) -> Iterator[pd.DataFrame]:
    waiting: list[pd.DataFrame] = []
    rows = 0
    for table in tables:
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
    import pyarrow as pa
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


def _collection(features: Iterator[str], members: Mapping[str, Any]) -> Iterator[bytes]:
    head = "".join(f"{json.dumps(name)}:{json.dumps(value)}," for name, value in members.items())
    yield f'{GEOJSON_START}{head}"features":['.encode()
    separator = "\n"
    while lines := list(islice(features, CHUNK_ROWS)):
        yield (separator + ",\n".join(lines)).encode()
        separator = ",\n"
    yield b"\n]}\n"


def _features(chunk: pd.DataFrame, palette: Mapping[str, Colour]) -> Iterator[str]:
    """Filled into a template: `json.dumps` on each is several times slower."""
    if OUTLINE in chunk:
        geometry, shapes = "%s", [shapely.to_geojson(chunk.pop(OUTLINE).to_numpy())]
    else:
        geometry, shapes = '{"type":"Point","coordinates":[%r,%r]}', [chunk["x"], chunk["y"]]
    classifications = {
        name: json.dumps({"name": name, "color": colour}, separators=(",", ":"))
        for name, colour in palette.items()
    }
    names = chunk.columns[3:]
    measurements = ",".join(json.dumps(name).replace("%", "%%") + ":%r" for name in names)
    template = (
        '{"type":"Feature","geometry":' + geometry + ',"properties":'
        '{"objectType":"detection","classification":%s,"measurements":{' + measurements + "}}}"
    )
    columns = (*shapes, chunk["class"].map(classifications), *(chunk[name] for name in names))
    return (template % row for row in zip(*(column.tolist() for column in columns), strict=True))
