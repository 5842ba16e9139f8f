"""GeoJSON in gzip, with no name or time in it, so that the same nuclei give the same bytes."""

import gzip
from pathlib import Path

from pathcli.formats.content import Content
from pathcli.formats.writers.geojson import collection


def write(path: Path, content: Content) -> None:
    with path.open("wb") as file, gzip.GzipFile("", "wb", 3, file, mtime=0) as packed:
        packed.writelines(collection(content))
