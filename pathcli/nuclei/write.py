"""Streaming tables of nuclei to GeoJSON, CSV or Parquet."""

import gzip
import json
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import pandas as pd

from pathcli.files import replacing, spreadsheet_text
from pathcli.nuclei.table import Colour

FORMATS = ("geojson", "geojson.gz", "csv", "parquet")
CHUNK_ROWS = 50_000
GEOJSON_START = '{"type":"FeatureCollection","pathcli":'
CSV_START = "x,y,class,score,p_"


def format_of(path: Path) -> str | None:
    return next((name for name in FORMATS if path.name.lower().endswith(f".{name}")), None)


def write_nuclei(
    path: Path,
    tables: Iterable[pd.DataFrame],
    palette: Mapping[str, Colour],
    provenance: Mapping[str, Any],
) -> None:
    """`tables` holds at least one table, which may be empty. `path` appears only when whole."""
    chunks = _in_chunks(tables)
    with replacing(path) as temporary, temporary.open("wb") as file:
        match format_of(path):
            case "csv":
                _write_csv(file, chunks)
            case "parquet":
                _write_parquet(file, chunks, provenance)
            case "geojson.gz":
                with gzip.GzipFile("", "wb", 3, file, mtime=0) as packed:
                    packed.writelines(_geojson(chunks, palette, provenance))
            case _:
                file.writelines(_geojson(chunks, palette, provenance))


def is_result(path: Path) -> bool:
    """Whether pathcli wrote a file, which may then be replaced."""
    import pyarrow.parquet as pq

    try:
        if format_of(path) == "parquet":
            return b"pathcli" in (pq.read_schema(path).metadata or {})
        with (gzip.open if format_of(path) == "geojson.gz" else open)(path, "rb") as file:
            return file.read(64).startswith((GEOJSON_START.encode(), CSV_START.encode()))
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


def _write_csv(file: BinaryIO, chunks: Iterator[pd.DataFrame]) -> None:
    for index, chunk in enumerate(chunks):
        safe = chunk.assign(**{"class": chunk["class"].map(spreadsheet_text)})
        safe.to_csv(file, header=index == 0, index=False, lineterminator="\n")


def _write_parquet(
    file: BinaryIO, chunks: Iterator[pd.DataFrame], provenance: Mapping[str, Any]
) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    first = next(chunks)
    fields = [(name, pa.string() if name == "class" else pa.float64()) for name in first.columns]
    schema = pa.schema(fields, {"pathcli": json.dumps(provenance)})
    with pq.ParquetWriter(file, schema) as writer:
        for chunk in chain([first], chunks):
            writer.write_table(pa.Table.from_pandas(chunk.astype({"class": object}), schema))


def _geojson(
    chunks: Iterator[pd.DataFrame], palette: Mapping[str, Colour], provenance: Mapping[str, Any]
) -> Iterator[bytes]:
    """A feature a line, filled into a template: `json.dumps` on each is several times slower."""
    classifications = {
        name: json.dumps({"name": name, "color": colour}, separators=(",", ":"))
        for name, colour in palette.items()
    }
    yield f'{GEOJSON_START}{json.dumps(provenance)},"features":['.encode()
    separator = "\n"
    for chunk in filter(len, chunks):
        measurements = ",".join(
            json.dumps(name).replace("%", "%%") + ":%r" for name in chunk.columns[3:]
        )
        template = (
            '{"type":"Feature","geometry":{"type":"Point","coordinates":[%r,%r]},"properties":'
            '{"objectType":"detection","classification":%s,"measurements":{' + measurements + "}}}"
        )
        filled = chunk.assign(**{"class": chunk["class"].map(classifications)})
        rows = zip(*(filled[name].tolist() for name in filled.columns), strict=True)
        yield (separator + ",\n".join(template % row for row in rows)).encode()
        separator = ",\n"
    yield b"\n]}\n"
