"""Parquet, with outlines as WKB."""

import json
from contextlib import suppress
from itertools import chain
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import shapely

from pathcli.formats.content import Content
from pathcli.nuclei.table import OUTLINE


def write(path: Path, content: Content) -> None:
    metadata = {name: json.dumps(value) for name, value in content.members.items()}
    tables = (
        pa.table({name: _column(table[name]) for name in table}, metadata=metadata)
        for table in content.tables()
    )
    first = next(tables)
    with path.open("wb") as file, pq.ParquetWriter(file, first.schema) as writer:
        for table in chain([first], tables):
            writer.write_table(table)


def _column(values: pd.Series) -> pa.Array:
    if values.name == OUTLINE and shapely.is_geometry(shapes := values.to_numpy(object)).all():
        return pa.array(shapely.to_wkb(shapes), pa.binary())
    if values.dtype != "category":
        with suppress(pa.ArrowException, OverflowError):  # a field of mixed types becomes text
            return pa.array(values)
    return pa.array(values.astype("string"), pa.string())
